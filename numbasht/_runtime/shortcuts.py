"""The quick way for a repeated call on an array that needs no conversion.

A small transform takes less time than `apply`'s checks, and most of those depend only on the array's shape,
dtype and device. So their outcome is memoised here, and a program that an earlier call bound is run at once.
Nothing is refused here: whatever is in doubt goes the long way, through `apply`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from numbasht._arrays import memory
from numbasht._devices.recycling import WORTH_KEEPING
from numbasht._memo import memoised
from numbasht._operators.base import Tables
from numbasht._runtime import plans, selection
from numbasht._runtime.call import Call
from numbasht._runtime.program import ACCESSES, program_key, rerun


class _Shortcut(NamedTuple):
    program_key: Hashable
    tables_key: str
    result_kind: memory.Kind
    source_bytes: int
    result_bytes: int


@memoised(1024)
def _shortcut(call: Call, _operator_key: str, kind: memory.Kind, has_tables: bool) -> _Shortcut | None:
    """Work out what does not change between calls on this kind of array, or return None if `apply` must run.

    `_operator_key` is only for the memo: an operator and its leaner form are equal as calls.
    """
    operator = call.operator
    source, target = operator.source, operator.target
    shape, dtype, ordinal = kind
    single = dtype.char in "fF"
    batch = source.batch_of(shape)
    if operator.operands or dtype != source.dtype(single) or not (count := math.prod(batch)):
        return None
    result_single = single if call.single is None else call.single
    result_dtype = target.dtype(result_single)
    result_bytes = count * target.size * result_dtype.itemsize
    if ordinal is None:
        transforms = count * operator.transforms
        is_too_small = call.placement == "auto" and not selection.gpu_pays(operator.problem, transforms)
        stays_on_cpu = is_too_small or call.placement == "cpu"
        if result_bytes >= WORTH_KEEPING or not stays_on_cpu:  # `apply` recycles the pages of large results.
            return None
    elif call.placement == "cpu":
        return None
    if call.ordinal not in (None, ordinal):
        return None
    return _Shortcut(
        program_key(
            operator, count, (ACCESSES[single, False, not batch], ACCESSES[result_single, False, False])
        ),
        "" if has_tables else plans.key_of(call, ordinal, count)[0],
        (batch + target.shape, result_dtype, ordinal),
        count * source.size * dtype.itemsize,
        result_bytes,
    )


def try_shortcut(call: Call, array: Any, out: Any, stream: Any, tables: Tables | None) -> Any:
    """Return the call's result, or None if nothing was done and it must go the long way."""
    array_type: type = type(array)
    library = memory.library_of_type(array_type)
    if library is None or (plain := library.plain(array)) is None:
        return None
    source, kind = plain
    if (shortcut := _shortcut(call, call.operator.key, kind, tables is not None)) is None:
        return None
    program, tables_key, result_kind, source_bytes, result_bytes = shortcut
    if tables is None and (tables := plans.lookup(call, tables_key)) is None:
        return None
    backend = tables.backend
    shape, dtype, ordinal = result_kind
    if backend.ordinal != ordinal or (ordinal is None and stream is not None):
        return None
    handle = library.stream(array) if stream is None else memory.stream_handle(stream)
    if out is None:
        if program not in backend.programs:
            return None
        try:
            result = library.empty(array, shape, dtype, handle, stream)
        except MemoryError:
            return None
        return result if rerun(backend, program, source, library.address(result), handle) else None
    if type(out) is not array_type or (plain := library.plain(out, writable=True)) is None:
        return None
    target, kind = plain
    if stream is None and library.stream(out) != handle:
        return None
    if kind != result_kind or -result_bytes < target - source < source_bytes:  # The second is an overlap.
        return None
    if not rerun(backend, program, source, target, handle):
        return None
    memory.note_written(out)
    return out
