"""Applies a call to a Dask array, with one task for each chunk of the batch.

A task carries only the call's token. The process that runs it finds the tables in its cache, or makes them.
"""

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
from numbasht._arrays.conversion import as_supported_array
from numbasht._arrays.namespace import Array
from numbasht._frameworks import rules
from numbasht._operators.base import Tables
from numbasht._runtime.apply import run
from numbasht._runtime.call import Call, check_unmasked, from_token

# A process has one workspace for each transform, so its tasks run one at a time, with all its threads.
_task_lock = _threads.new_lock()


def _threads_of_process() -> int:
    """Return the number of threads that Dask's scheduler has given this process."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # This process is not a worker.
            return int(distributed.get_worker().state.nthreads)
    if multiprocessing.parent_process():
        return 1  # It belongs to a pool, which has a process for each core.
    return min(_threads.num_threads(), dask.config.get("num_workers", None) or _threads.MAX_THREADS)


def _transform(token: str, *chunks: Array) -> Array:
    with _task_lock, _threads.limited_threads(_threads_of_process()):
        call = from_token(token)
        arrays = [as_supported_array(call.operator.source.name, chunk) for chunk in chunks]
        check_unmasked(call.operator, chunks[0], arrays[0])
        return run(call, arrays)


def _with_whole_spheres(array: Array, batch_axes: int) -> Array:
    """Rechunk `array`, if need be, so that only its batch axes are split."""
    if all(blocks == 1 for blocks in array.numblocks[batch_axes:]):
        return array
    of_known_size = [axis for axis in range(batch_axes) if not np.isnan(array.shape[axis])]
    return array.rechunk(
        dict.fromkeys(of_known_size, "auto") | dict.fromkeys(range(batch_axes, array.ndim), -1)
    )


def apply(call: Call, arrays: tuple[Array, ...], tables: Tables | None = None) -> Array:
    """Return the lazy result. A plan's `tables` are not used, since the tasks may run in other processes."""
    operator = call.operator
    source = arrays[0]
    shape, dtype = rules.result_type(call, source)

    # `blockwise` matches axes by their indices. Only the batch's are shared between the arrays.
    batch_indices = tuple(range(len(shape) - len(operator.target.shape)))
    unused_indices = itertools.count(len(batch_indices))
    inputs: list[Any] = []
    for space, value in zip((operator.source, *operator.operands), arrays, strict=True):
        array = dask.array.asanyarray(value)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{space.name} must hold numbers; got dtype {array.dtype}")
        batch_axes = len(space.batch_of(array.shape))
        indices = batch_indices[:batch_axes] + tuple(next(unused_indices) for _ in space.shape)
        inputs += _with_whole_spheres(array, batch_axes), indices
    new_axes = {next(unused_indices): size for size in operator.target.shape}

    like_a_chunk = np.empty(0) if isinstance(source._meta, np.ndarray) else source._meta
    return dask.array.blockwise(
        partial(_transform, call.token),
        (*batch_indices, *new_axes),
        *inputs,
        new_axes=new_axes,
        concatenate=True,
        token="numbasht",
        meta=np.empty_like(like_a_chunk, dtype, shape=(0,) * len(shape)),
    )
