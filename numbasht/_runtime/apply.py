"""Apply an operator to a caller's array: the one place where arrays are checked, converted and allocated."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.door import host_array, is_masked
from numbasht._arrays.memory import Library
from numbasht._backends.base import Backend
from numbasht._backends.cpu.memory import free_host_bytes
from numbasht._backends.cuda import devices
from numbasht._operators.base import Operator, Tables
from numbasht._runtime import plans, selection
from numbasht._runtime.call import Call
from numbasht._runtime.inputs import check_address, check_gpu, prepared
from numbasht._runtime.program import FORMS, Batch, replay, reserve
from numbasht._runtime.strided import may_overlap

if TYPE_CHECKING:
    from numbasht._backends.cuda.backend import CudaBackend

_WORTH_CHECKING = 64 << 20  # bytes of new host arrays; asking the system takes longer than a small transform


def run(
    call: Call, arrays: Sequence[Any], out: Any = None, stream: Any = None, tables: Tables | None = None
) -> Any:
    """For a source and operands that have come through the door. A plan brings its own `tables`."""
    operator, placement, ordinal, array = call.operator, call.placement, call.ordinal, arrays[0]
    if tables is not None:
        return apply(operator, arrays, call.single, out, stream, tables)
    library = memory.device_library(array)
    shape = library.view(array).shape if library and not hasattr(array, "shape") else tuple(array.shape)
    count = math.prod(operator.source.batch_of(shape))
    if library is not None:
        if ordinal is None and placement != "cpu":
            devices.require_gpu()
            ordinal = library.ordinal(array)
    elif placement != "auto" or selection.gpu_pays(operator.problem, count * operator.transforms):
        ordinal = selection.choose_ordinal(placement, ordinal)
    return plans.with_tables(call, ordinal, count, partial(apply, operator, arrays, call.single, out, stream))


def run_on_buffers(call: Call, ordinal: int, batch: Batch, tables: Tables | None = None) -> None:
    """For a framework's own GPU buffers, which it has checked and allocated."""

    def work(tables: Tables) -> None:
        check_gpu(call.operator.source, tables.backend, ordinal)
        replay(call.operator, tables, batch, reserve(call.operator, tables, batch.maps, False, batch.stream))

    plans.with_tables(call, ordinal if call.ordinal is None else call.ordinal, batch.maps, work, tables)


def _check_out(
    out: Any, array: Any, library: Library | None, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> None:
    if library is not None:
        alike = memory.device_library(out) is library and (
            0 in shape or library.ordinal(out) == library.ordinal(array)
        )
    elif memory.is_tensor(array):
        alike = memory.is_tensor(out) and out.device == array.device
    else:
        alike = isinstance(out, np.ndarray) and not is_masked(out)
    if not alike:
        kinds = (f"{type(each).__module__}.{type(each).__name__}" for each in (array, out))
        raise TypeError("out must be the input's kind of array, on its device: a {}; got a {}".format(*kinds))
    view, source = map(memory.host_view if library is None else library.view, (out, array))
    check_address("out", view)
    if view.shape != shape or view.dtype != dtype:
        raise ValueError(f"out must have shape {shape} and dtype {dtype}; got {view.shape} and {view.dtype}")
    alignment = dtype.alignment if library is None else dtype.itemsize
    if view.strides is not None or view.negated or view.conjugated or view.address % alignment:
        raise ValueError("out must be aligned and contiguous in C order; got a view that is not")
    if not view.writable:
        raise ValueError("out must be writable; got an array that is read-only or needs a gradient")
    if may_overlap(view, source):
        raise ValueError("out must not overlap the input")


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
            cast("CudaBackend", backend).device.wait(filling)
    source = prepared(backend, operator.source, array, library)
    inputs, single, count = [source], source.single if single is None else single, math.prod(source.batch)
    for space, operand in zip(operator.operands, arrays[1:], strict=True):
        inputs.append(own := prepared(backend, space, operand, memory.device_library(operand)))
        if own.batch not in ((), source.batch):
            raise ValueError(f"{space.name} must have no batch axes, or those of the input, {source.batch}")
    shape, dtype = source.batch + operator.target.shape, operator.target.dtype(single)
    if out is not None:
        _check_out(out, array, library, shape, dtype)

    new_bytes = count * operator.target.size * dtype.itemsize * (out is None and library is None)
    new_bytes = new_bytes if new_bytes > _WORTH_CHECKING else 0
    if on_gpu and new_bytes and new_bytes > (free := free_host_bytes()):
        raise MemoryError(f"this transform needs {new_bytes} bytes of host memory; {free} are free")
    chunk = count and reserve(
        operator, tables, count, callable(source.place), handle, 0 if on_gpu else new_bytes
    )
    if library is None:
        result = np.empty(shape, dtype) if out is None else host_array("out", out)
        target = result.ctypes.data, FORMS[single, on_gpu, False]
    else:
        result = library.empty(array, shape, dtype, handle, stream) if out is None else out
        target = library.address(result), FORMS[single, False, False]
    if count:
        places, forms = zip(*inputs, target, strict=False)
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
