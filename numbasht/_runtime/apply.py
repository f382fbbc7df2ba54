"""Apply an operator to a caller's arrays. Every call that has its data at hand comes through here.

`run` chooses the device and finds the tables. `apply` then checks the arrays, allocates the result, and
replays the operator's launches. The source is the array that is transformed, and operands are any others that
the operator reads, such as a window.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from numbasht._arrays import memory
from numbasht._arrays.conversion import host_array
from numbasht._devices.base import Backend
from numbasht._devices.cuda import devices
from numbasht._devices.recycling import new_result
from numbasht._operators.base import Operator, Tables
from numbasht._runtime import plans, results, selection, shortcuts
from numbasht._runtime.call import Call
from numbasht._runtime.inputs import check_gpu, operand, prepared
from numbasht._runtime.program import Batch, choose_chunk, replay
from numbasht._runtime.results import Fields

if TYPE_CHECKING:
    from numbasht._devices.cuda.backend import CudaBackend


def or_leaner(work: Callable[..., Any], call: Call, *arguments: Any) -> Any:
    """Return `work(call, *arguments)`. If memory runs out, try the operator's slower form that needs less."""
    try:
        return work(call, *arguments)
    except MemoryError:
        if (leaner := call.operator.leaner) is None:
            raise
    return work(replace(call, operator=leaner), *arguments)


def run(
    call: Call, arrays: Sequence[Any], out: Any = None, stream: Any = None, tables: Tables | None = None
) -> Any:
    """Return the call's result for a source and operands that are plain arrays. A plan brings `tables`."""
    result = shortcuts.try_shortcut(call, arrays[0], out, stream, tables)
    return or_leaner(_run, call, arrays, out, stream, tables) if result is None else result


def _run(call: Call, arrays: Sequence[Any], out: Any, stream: Any, tables: Tables | None) -> Any:
    operator = call.operator
    if tables is not None:
        return apply(operator, arrays, call.single, out, stream, tables)
    array = arrays[0]
    placement = call.placement
    ordinal = call.ordinal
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
    """Run a call on buffers of GPU `ordinal` that a framework has checked and allocated itself."""
    or_leaner(_run_on_buffers, call, ordinal, batch, tables)


def _run_on_buffers(call: Call, ordinal: int, batch: Batch, tables: Tables | None) -> None:
    if tables is None:
        tables_ordinal = ordinal if call.ordinal is None else call.ordinal
        plans.with_tables(call, tables_ordinal, batch.maps, partial(_run_on_buffers, call, ordinal, batch))
        return
    if ordinal != tables.backend.ordinal:
        check_gpu(call.operator.source, tables.backend, ordinal)
    chunk = choose_chunk(call.operator, tables, batch.maps, False, batch.stream)
    replay(call.operator, tables, batch, chunk)


def _order_with(backend: Backend, stream: int) -> None:
    """Order `stream` after the backend's earlier work, and its later work after what `stream` has queued."""
    with backend.exclusive(stream):
        pass


def apply(
    operator: Operator, arrays: Sequence[Any], single: bool | None, out: Any, stream: Any, tables: Tables
) -> Any:
    """Return the result as the source's kind of array. With `single` None, it has the source's precision."""
    backend = tables.backend
    array = arrays[0]
    library = memory.device_library(array)  # It is None for an array on the host.
    on_gpu = backend.ordinal is not None

    # Choose the stream. `stream` is the caller's object, and `handle` is the driver's number for it.
    if stream is not None and not on_gpu:
        raise ValueError(f"stream must be None for a plan on the CPU; got {stream!r}")
    if library is not None:
        handle = library.stream(array) if stream is None else memory.stream_handle(stream)
    else:
        handle = backend.host_stream
        if stream is not None:  # The caller's stream may still be filling a host array that they pinned.
            with backend.exclusive(filling := memory.stream_handle(stream)):
                cast("CudaBackend", backend).wait(filling)

    # Check the arrays.
    source = prepared(backend, operator.source, array, library)
    inputs: list[tuple[Any, ...]] = [source]
    for number, space in enumerate(operator.operands, 1):
        inputs.append(operand(backend, space, arrays[number], source.batch))
    if single is None:
        single = source.single
    count = math.prod(source.batch)
    target = operator.target
    shape = source.batch + target.shape
    dtype = target.dtype(single)
    if out_is_internal := type(out) is Fields:
        out = out.array
    elif out is not None:
        results.check_out(out, array, library, shape, dtype)

    # See that everything fits, and only then allocate the result.
    host_bytes = 0
    if out is None and library is None:
        host_bytes = results.new_host_bytes(count * target.size * dtype.itemsize)
        if on_gpu:
            results.check_host_memory(host_bytes)
    staged = callable(source.place)
    chunk = choose_chunk(operator, tables, count, staged, handle, 0 if on_gpu else host_bytes) if count else 0
    if library is not None:
        result = library.empty(array, shape, dtype, handle, stream) if out is None else out
    else:
        result = new_result(shape, dtype) if out is None else host_array("out", out)

    if count:
        if out_is_internal:
            view = library.view(result) if library else memory.host_view(result)
            written = results.strided_target(backend, target, view, not library)
        else:
            address = library.address(result) if library else result.ctypes.data
            written = results.contiguous_target(backend, target, address, single, not library)
        places, forms = zip(*inputs, written, strict=False)  # Each starts with its place and its form.
        out_stream = library.stream(out) if library and out is not None and stream is None else handle
        if out_stream != handle:
            _order_with(backend, out_stream)
        replay(operator, tables, Batch(places, forms, count, handle), chunk)
        if out_stream != handle:
            _order_with(backend, out_stream)
    if out is not None:
        memory.note_written(out)
        return out
    return sys.modules["torch"].from_numpy(result) if library is None and memory.is_tensor(array) else result
