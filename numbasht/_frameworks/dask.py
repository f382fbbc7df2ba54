"""One task for each chunk of the batch. A task carries only the call, and finds its tables in the cache."""

from __future__ import annotations

import itertools
import multiprocessing
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import dask
import dask.array
import numpy as np

from numbasht import _threads
from numbasht._arrays.door import admitted
from numbasht._arrays.namespace import Array
from numbasht._frameworks import rules
from numbasht._operators.base import Tables
from numbasht._runtime.apply import run
from numbasht._runtime.call import Call, from_token

# A process holds one workspace for each transform, so its tasks take turns, each with all its threads.
_running = _threads.new_lock()


def _threads_of_process() -> int:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # not on a worker
            return int(distributed.get_worker().state.nthreads)
    if multiprocessing.parent_process():  # one of a pool, which has a process for each core
        return 1
    return min(_threads.num_threads(), dask.config.get("num_workers", None) or _threads.MAX_THREADS)


def _transform(token: str, *chunks: Array) -> Array:
    with _running, _threads.limited_threads(_threads_of_process()):
        call = from_token(token)
        return run(call, [admitted(call.operator.source.name, chunk) for chunk in chunks])


def apply(call: Call, arrays: tuple[Array, ...], tables: Tables | None = None) -> Array:
    operator, array = call.operator, arrays[0]
    shape, dtype = rules.result_type(call, array)
    batch = tuple(range(len(shape) - len(operator.target.shape)))
    labels = itertools.count(len(batch))  # of the axes that are not the batch's
    inputs: list[Any] = []
    for space, each in zip(
        (operator.source, *operator.operands), map(dask.array.asanyarray, arrays), strict=True
    ):
        if each.dtype.kind not in "biufc":
            raise TypeError(f"{space.name} must hold numbers; got dtype {each.dtype}")
        own = batch[: len(space.batch_of(each.shape))]
        if any(blocks > 1 for blocks in each.numblocks[len(own) :]):
            known = [axis for axis in own if not np.isnan(each.shape[axis])]
            each = each.rechunk(dict.fromkeys(known, "auto") | dict.fromkeys(range(len(own), each.ndim), -1))
        inputs += each, own + tuple(next(labels) for _ in space.shape)
    written = {next(labels): size for size in operator.target.shape}
    on_host = isinstance(array._meta, np.ndarray)
    return dask.array.blockwise(
        partial(_transform, call.token),
        (*batch, *written),
        *inputs,
        new_axes=written,
        concatenate=True,
        token="numbasht",
        meta=np.empty_like(np.empty(0) if on_host else array._meta, dtype, shape=(0,) * len(shape)),
    )
