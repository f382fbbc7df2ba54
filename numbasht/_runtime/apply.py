"""Apply an operator to a caller's array: the one place where arrays are checked, converted and allocated."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from numbasht._arrays import memory
from numbasht._arrays.door import host_array
from numbasht._devices.base import Backend
from numbasht._devices.cuda import devices
from numbasht._devices.recycling import new_result
from numbasht._operators.base import Operator, Tables
from numbasht._runtime import plans, results, selection, shortcuts
from numbasht._runtime.call import Call
from numbasht._runtime.inputs import check_gpu, operand, prepared
from numbasht._runtime.program import Batch, replay, reserve
from numbasht._runtime.results import Fields

if TYPE_CHECKING:
    from numbasht._devices.cuda.backend import CudaBackend


def or_leaner(work: Callable[..., Any], call: Call, *arguments: Any) -> Any:
    """The last resort, once the cache has made what room it can."""
    try:
        return work(call, *arguments)
    except MemoryError:
        if (leaner := call.operator.leaner) is None:
            raise
    return work(replace(call, operator=leaner), *arguments)


def run(
    call: Call, arrays: Sequence[Any], out: Any = None, stream: Any = None, tables: Tables | None = None
) -> Any:
    """For a source and operands that have come through the door. A plan brings its own `tables`."""
    result = shortcuts.again(call, arrays[0], out, stream, tables)
    return or_leaner(_run, call, arrays, out, stream, tables) if result is None else result


def _run(call: Call, arrays: Sequence[Any], out: Any, stream: Any, tables: Tables | None) -> Any:
    operator, placement, ordinal, array = call.operator, call.placement, call.ordinal, arrays[0]
    if tables is not None:
        return apply(operator, arrays, call.single, out, stream, tables)
    library = memory.device_library(array)
    count = math.prod(operator.source.batch_of(memory.shape_of(array)))
    if library is not None:
        if ordinal is None and placement != "cpu":
            devices.require_gpu()
            ordinal = library.ordinal(array)
    elif placement != "auto" or selection.gpu_pays(operator.problem, count * operator.transforms):
        ordinal = selection.choose_ordinal(placement, ordinal)
    return plans.with_tables(call, ordinal, count, partial(apply, operator, arrays, call.single, out, stream))


def run_on_buffers(call: Call, ordinal: int, batch: Batch, tables: Tables | None = None) -> None:
    """For a framework's own GPU buffers, which it has checked and allocated."""
    or_leaner(_run_on_buffers, call, ordinal, batch, tables)


def _run_on_buffers(call: Call, ordinal: int, batch: Batch, tables: Tables | None) -> None:
    if tables is None:
        own = ordinal if call.ordinal is None else call.ordinal
        plans.with_tables(call, own, batch.maps, partial(_run_on_buffers, call, ordinal, batch))
        return
    if ordinal != tables.backend.ordinal:
        check_gpu(call.operator.source, tables.backend, ordinal)
    replay(call.operator, tables, batch, reserve(call.operator, tables, batch.maps, False, batch.stream))


def _join(backend: Backend, stream: int) -> None:
    """Order `stream` after the backend's earlier work, and its later work after what `stream` has queued."""
    with backend.exclusive(stream):
        pass


def apply(
    operator: Operator, arrays: Sequence[Any], single: bool | None, out: Any, stream: Any, tables: Tables
) -> Any:
    """The result is the source's kind of array. With `single` None, it has the source's precision."""
    backend, array, library = tables.backend, arrays[0], memory.device_library(arrays[0])
    on_gpu, handle = backend.ordinal is not None, backend.host_stream
    if stream is not None and not on_gpu:
        raise ValueError(f"stream must be None for a plan on the CPU; got {stream!r}")
    if library is not None:
        handle = library.stream(array) if stream is None else memory.stream_handle(stream)
    elif stream is not None:  # it may still be filling a pinned array
        with backend.exclusive(filling := memory.stream_handle(stream)):
            cast("CudaBackend", backend).wait(filling)
    source = prepared(backend, operator.source, array, library)
    single, count = source.single if single is None else single, math.prod(source.batch)
    inputs: list[tuple[Any, ...]] = [source]
    for number, space in enumerate(operator.operands, 1):
        inputs.append(operand(backend, space, arrays[number], source.batch))
    target = operator.target
    shape, dtype = source.batch + target.shape, target.dtype(single)
    if is_fields := type(out) is Fields:
        out = out.array
    elif out is not None:
        results.check_out(out, array, library, shape, dtype)

    nbytes, new_bytes = count * target.size * dtype.itemsize, 0
    if out is None and library is None and (new_bytes := results.new_host_bytes(nbytes)) and on_gpu:
        results.check_host_memory(new_bytes)
    chunk = count and reserve(
        operator, tables, count, callable(source.place), handle, 0 if on_gpu else new_bytes
    )
    if library is not None:
        result = library.empty(array, shape, dtype, handle, stream) if out is None else out
    else:
        result = new_result(shape, dtype, nbytes, backend.pin) if out is None else host_array("out", out)
    if count:
        if is_fields:
            written = results.spaced(
                backend, target, (library.view if library else memory.host_view)(result), not library
            )
        else:
            written = results.whole(
                backend,
                target,
                library.address(result) if library else result.ctypes.data,
                single,
                not library,
            )
        places, forms = zip(*inputs, written, strict=False)
        outs = library.stream(out) if library and out is not None and stream is None else handle
        if outs != handle:
            _join(backend, outs)
        replay(operator, tables, Batch(places, forms, count, handle), chunk)
        if outs != handle:
            _join(backend, outs)
    if out is not None:
        memory.note_written(out)
        return out
    return sys.modules["torch"].from_numpy(result) if library is None and memory.is_tensor(array) else result
