"""The way from a framework's own GPU buffers to the kernels, for one call and one size of batch.

It is kept short because the GPU waits for it, and because Python runs several times slower when two threads
take turns at it, as PyTorch's do.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import NamedTuple

from numbasht._backends.base import Backend
from numbasht._operators.base import Buffer, Operator, Settings, replay
from numbasht._runtime import plans
from numbasht._runtime.apply import check_gpu
from numbasht._runtime.call import Call, cache_entry, lent_operator


class _Bound(NamedTuple):
    """Where a program lies. This holds no memory, so plans and the cache are freed as ever."""

    backend: weakref.ref[Backend]
    program_key: Hashable
    settings: Settings
    cache_key: Hashable


class Launcher:
    """For buffers that are known to hold `count` of the call's arrays, in C order and in these precisions."""

    def __init__(self, call: Call, count: int, single_in: bool, single_out: bool) -> None:
        self._call, self._count, self._single_in, self._single_out = call, count, single_in, single_out
        self._bound: dict[int, _Bound] = {}

    def __call__(self, ordinal: int, source: int, target: int, stream: int) -> None:
        if bound := self._bound.get(ordinal):
            reference, program_key, settings, cache_key = bound
            if (backend := reference()) and replay(backend, program_key, settings, source, target, stream):
                if cache_key:
                    plans.note_used(cache_key)
                return
        self._bind(
            ordinal, Buffer(source, self._single_in, False), Buffer(target, self._single_out, False), stream
        )

    def _bind(self, ordinal: int, source: Buffer, target: Buffer, stream: int) -> None:
        call, count, cache_key = self._call, self._count, None

        def run(operator: Operator) -> None:
            check_gpu(operator, ordinal)
            operator.run(source, target, count, operator.reserve(count, False, 0, stream), stream)
            key = operator.program_key(
                count, source, target
            )  # a batch that went in chunks has no such program
            self._bound[ordinal] = _Bound(weakref.ref(operator.backend), key, operator.settings, cache_key)

        if lent := lent_operator(call):
            run(lent)
        else:
            cache_key, make = cache_entry(call, ordinal if call.ordinal is None else call.ordinal, count)
            plans.run_cached(cache_key, make, lambda built: run(call.linear.operator(built)))
