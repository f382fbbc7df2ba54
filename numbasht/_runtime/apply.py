"""Apply an operator to a caller's array: the one place where arrays are checked, converted and allocated."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.memory import Library, View
from numbasht._backends.cpu.memory import free_host_bytes
from numbasht._checks import warn
from numbasht._geometry.problem import Space
from numbasht._operators.base import Buffer, Operator
from numbasht._runtime.strided import gatherer, may_overlap

if TYPE_CHECKING:
    from numbasht._backends.cuda.backend import CudaBackend

_DTYPES = {
    (is_complex, single): np.dtype("dfDF"[2 * is_complex + single])
    for is_complex in (0, 1)
    for single in (0, 1)
}
_WORTH_CHECKING = 64 << 20  # bytes of new host arrays; asking the system takes longer than a small transform


def dtype_of(space: Space, single: bool) -> np.dtype[Any]:
    return _DTYPES[space.is_complex, single]


def batch_shape(space: Space, shape: tuple[int, ...]) -> tuple[int, ...]:
    axes = len(space.shape)
    if shape[-axes:] != space.shape:
        expected = ", ".join(map(str, space.shape))
        raise ValueError(f"{space.name} must have shape (..., {expected}) for {space.origin}; got {shape}")
    return shape[:-axes]


def apply(
    operator: Operator, array: Any, single: bool | None = None, out: Any = None, stream: Any = None
) -> Any:
    """The result is the input's kind of array, in single precision if `single` or else the input says so."""
    backend, library = operator.backend, memory.device_library(array)
    if stream is not None and backend.ordinal is None:
        raise ValueError(f"stream must be None for a plan on the CPU; got {stream!r}")
    if library is not None:
        result = _on_device(operator, library, array, single, out, stream)
    else:
        if stream is not None:  # it may still be filling a pinned array
            with backend.exclusive(handle := memory.stream_handle(stream)):
                cast("CudaBackend", backend).device.wait(handle)
        result = _on_host(operator, array, single, out)
    if out is not None:
        memory.note_written(out)
    return result


def check_gpu(operator: Operator, ordinal: int) -> None:
    if ordinal != (own := operator.backend.ordinal):
        name = operator.source.name
        raise ValueError(f"{name} must be on the plan's GPU, {own}; got an array on GPU {ordinal}")


def _check_out(out: View, source: View, shape: tuple[int, ...], dtype: np.dtype[Any], alignment: int) -> None:
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(f"out must have shape {shape} and dtype {dtype}; got {out.shape} and {out.dtype}")
    if out.strides is not None or out.negated or out.conjugated or out.address % alignment:
        raise ValueError("out must be aligned and contiguous in C order; got a view that is not")
    if not out.writable:
        raise ValueError("out must be writable; got an array that is read-only or needs a gradient")
    if may_overlap(out, source):
        raise ValueError("out must not overlap the input")


def _wrong_kind_of_out(array: Any, out: Any) -> TypeError:
    kinds = (f"{type(each).__module__}.{type(each).__name__}" for each in (array, out))
    return TypeError("out must be the input's kind of array, on its device: a {}; got a {}".format(*kinds))


def _warn_if_imaginary(name: str, values: np.ndarray[Any, Any]) -> None:
    rounding = 1e-5 if values.dtype.char == "F" else 1e-11
    real, imaginary = (max(part.max(), -part.min()) for part in (values.real, values.imag))
    if imaginary > rounding * real:
        warn(f"{name} is complex, but this transform is of real maps: its imaginary part is ignored")


def _reserve_for_host(operator: Operator, count: int, new_bytes: int) -> int:
    """`Operator.reserve`, with room for the host arrays that the call makes."""
    new_bytes = new_bytes if new_bytes > _WORTH_CHECKING else 0
    if operator.backend.ordinal is None:
        return operator.reserve(count, False, new_bytes)
    if new_bytes and new_bytes > (free := free_host_bytes()):
        raise MemoryError(f"this transform needs {new_bytes} bytes of host memory; {free} are free")
    return operator.reserve(count, True)


def _on_host(operator: Operator, array: Any, single: bool | None, out: Any) -> Any:
    source, target, is_tensor = operator.source, operator.target, memory.is_tensor(array)
    values = memory.host_array(source.name, array)
    batch, single_in = batch_shape(source, values.shape), values.dtype.char in "fF"
    single = single_in if single is None else single
    count, shape = math.prod(batch), batch + target.shape
    dtype, dtype_in = dtype_of(target, single), dtype_of(source, single_in)
    if out is not None:
        is_numpy = isinstance(out, np.ndarray) and not isinstance(out, np.ma.MaskedArray)
        if not (memory.is_tensor(out) and out.device == array.device if is_tensor else is_numpy):
            raise _wrong_kind_of_out(array, out)
        original = array if is_tensor or isinstance(array, np.ndarray) else values
        _check_out(memory.host_view(out), memory.host_view(original), shape, dtype, dtype.alignment)

    ready = values.dtype == dtype_in and values.flags.c_contiguous and values.flags.aligned
    map_bytes = target.size * dtype.itemsize * (out is None) + source.size * dtype_in.itemsize * (not ready)
    chunk = _reserve_for_host(operator, count, count * map_bytes) if count else 0
    result = np.empty(shape, dtype) if out is None else memory.host_array("out", out)
    if count:
        if not ready:
            if values.dtype.kind == "c" and not source.is_complex:
                _warn_if_imaginary(source.name, values)
                values = values.real
            values = np.require(values, dtype_in, ("C", "A"))
        buffers = Buffer(values.ctypes.data, single_in, True), Buffer(result.ctypes.data, single, True)
        operator.run(*buffers, count, chunk, operator.backend.host_stream)
    if out is not None:
        return out
    return sys.modules["torch"].from_numpy(result) if is_tensor else result


def _on_device(
    operator: Operator, library: Library, array: Any, single: bool | None, out: Any, stream: Any
) -> Any:
    source, target, ordinal = operator.source, operator.target, operator.backend.ordinal
    if ordinal is None:
        raise ValueError(f"{source.name} must be a host array for the CPU backend; got one on a GPU")
    view = address, shape_in, dtype_in, strides, _, negated, conjugated = library.view(array)
    batch, single_in = batch_shape(source, shape_in), dtype_in.char in "fF"
    single = single_in if single is None else single
    count, shape, dtype = math.prod(batch), batch + target.shape, _DTYPES[target.is_complex, single]
    if count:  # an empty array may not know its device
        check_gpu(operator, library.ordinal(array))
    handle = library.stream(array) if stream is None else memory.stream_handle(stream)
    if out is not None:
        if memory.device_library(out) is not library or (count and library.ordinal(out) != ordinal):
            raise _wrong_kind_of_out(array, out)
        _check_out(library.view(out), view, shape, dtype, dtype.itemsize)

    convert = dtype_in != _DTYPES[source.is_complex, single_in]
    if convert or strides or negated or conjugated or address % dtype_in.itemsize:
        buffer = Buffer(0, False, False, gatherer(operator.backend, source, view))
    else:
        buffer = Buffer(address, single_in, False)
    chunk = operator.reserve(count, buffer.gather is not None, 0, handle) if count else 0
    if out is None:
        out = library.empty(array, shape, dtype, handle, stream)
    if count:
        operator.run(buffer, Buffer(library.address(out), single, False), count, chunk, handle)
    return out
