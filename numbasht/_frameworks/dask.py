"""One task for each chunk of the batch. A task carries only the call, and finds its tables in the cache."""

from __future__ import annotations

import multiprocessing
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial

import dask
import dask.array
import numpy as np

from numbasht import _threads
from numbasht._arrays.namespace import Array
from numbasht._frameworks import rules
from numbasht._runtime.call import Call, from_token, run

# A process holds one workspace for each transform, so its tasks take turns, each with all its threads.
_turn = threading.Lock()


def _threads_of_process() -> int:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # not on a worker
            return int(distributed.get_worker().state.nthreads)
    if multiprocessing.parent_process():  # one of a pool, which has a process for each core
        return 1
    return min(_threads.num_threads(), dask.config.get("num_workers", None) or _threads.MAX_THREADS)


def _transform(token: str, chunk: Array) -> Array:
    with _turn, _threads.limited_threads(_threads_of_process()):
        return run(from_token(token), chunk)


def apply(call: Call, array: Array) -> Array:
    source, target = call.linear.source, call.linear.target
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{source.name} must hold numbers; got dtype {array.dtype}")
    shape, dtype = rules.result_type(call, array)
    batch = tuple(range(len(shape) - len(target.shape)))
    read = tuple(range(len(batch), array.ndim))
    written = tuple(range(array.ndim, array.ndim + len(target.shape)))
    if any(array.numblocks[axis] > 1 for axis in read):
        known = [axis for axis in batch if not np.isnan(shape[axis])]
        array = array.rechunk(dict.fromkeys(known, "auto") | dict.fromkeys(read, -1))
    on_host = isinstance(array._meta, np.ndarray)
    # A plan's configuration suits the machine that made it, and a worker may be another.
    token = replace(call, config=None, owner=None).token
    return dask.array.blockwise(
        partial(_transform, token),
        batch + written,
        array,
        batch + read,
        new_axes=dict(zip(written, target.shape, strict=True)),
        concatenate=True,
        token="numbasht",
        meta=np.empty_like(np.empty(0) if on_host else array._meta, dtype, shape=(0,) * len(shape)),
    )
