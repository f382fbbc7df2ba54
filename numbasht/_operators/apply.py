"""Apply an operator to a caller's array: the one place where arrays are checked, converted and allocated."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from numbasht import _arrays
from numbasht._arrays import BFLOAT16, Library, View
from numbasht._backends.base import Step
from numbasht._backends.cpu import free_host_bytes
from numbasht._checks import warn
from numbasht._layouts import Space
from numbasht._operators.base import Buffer, Operator
from numbasht.kernels import gathering
from numbasht.kernels.binding import Memory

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
    if stream is not None:
        stream = _arrays.stream_handle(stream)
        if operator.backend.ordinal is None:
            raise ValueError("stream must be None for a plan on the CPU")
    if (library := _arrays.device_library(array)) is None:
        return _on_host(operator, array, single, out, stream)
    return _on_device(operator, library, array, single, out, stream)


def _check_out(out: View, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(f"out must have shape {shape} and dtype {dtype}; got {out.shape} and {out.dtype}")
    if out.strides is not None or out.negated or out.conjugated or not out.writable:
        raise ValueError("out must be writable, aligned and contiguous in C order; got a view that is not")


def _wrong_kind_of_out(array: Any, out: Any) -> TypeError:
    kinds = (f"{type(each).__module__}.{type(each).__name__}" for each in (array, out))
    return TypeError("out must be the input's kind of array, on its device: a {}; got a {}".format(*kinds))


def _warn_if_imaginary(name: str, values: np.ndarray[Any, Any]) -> None:
    rounding = 1e-5 if values.dtype.char == "F" else 1e-11
    if np.abs(values.imag).max() > rounding * np.abs(values.real).max():
        warn(f"{name} is complex, but this transform is of real maps: its imaginary part is ignored")


def _host_out(array: Any, out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """`out` as a NumPy array on the same memory."""
    lazy = False
    if _arrays.is_tensor(array) and _arrays.is_tensor(out) and out.device == array.device:
        lazy = out.is_conj() or out.is_neg() or _arrays.torch_dtype(out) == BFLOAT16
    elif _arrays.is_tensor(array) or not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
        raise _wrong_kind_of_out(array, out)
    result = _arrays.host_array("out", out)
    flags = result.flags
    strides = None if flags.c_contiguous and flags.aligned else result.strides
    _check_out(View(0, result.shape, result.dtype, strides, flags.writeable and not lazy), shape, dtype)
    original = array.data if isinstance(array, np.ma.MaskedArray) else array
    if _arrays.is_tensor(array):
        original = array.detach().conj() if array.is_conj() else array
    if np.may_share_memory(result, _arrays.host_array("the input", original)):
        raise ValueError("out must not overlap the input")
    return result


def _on_host(operator: Operator, array: Any, single: bool | None, out: Any, stream: int | None) -> Any:
    source, target, on_gpu = operator.source, operator.target, operator.backend.ordinal is not None
    values = _arrays.host_array(source.name, array)
    batch, single_in = batch_shape(source, values.shape), values.dtype.char in "fF"
    single = single_in if single is None else single
    count, shape, dtype, dtype_in = (
        math.prod(batch),
        batch + target.shape,
        dtype_of(target, single),
        dtype_of(source, single_in),
    )
    result = None if out is None else _host_out(array, out, shape, dtype)
    flags = values.flags
    ready = values.dtype == dtype_in and flags.c_contiguous and flags.aligned
    new_bytes = count * (
        target.size * dtype.itemsize * (out is None) + source.size * dtype_in.itemsize * (not ready)
    )
    new_bytes = new_bytes if new_bytes > _WORTH_CHECKING else 0
    if on_gpu and new_bytes and new_bytes > (free := free_host_bytes()):
        raise MemoryError(f"this transform needs {new_bytes} bytes of host memory; {free} are free")
    chunk = operator.reserve(count, on_gpu, 0 if on_gpu else new_bytes) if count else 0
    result = np.empty(shape, dtype) if result is None else result
    if count:
        if not ready:
            if values.dtype.kind == "c" and not source.is_complex:
                _warn_if_imaginary(source.name, values)
                values = values.real
            values = np.require(values, dtype_in, ("C", "A"))
        buffers = Buffer(values.ctypes.data, single_in, True), Buffer(result.ctypes.data, single, True)
        operator.run(*buffers, count, chunk, operator.backend.host_stream if stream is None else stream)
    if out is not None:
        return out
    return sys.modules["torch"].from_numpy(result) if _arrays.is_tensor(array) else result


def _axes(view: View) -> list[tuple[int, int]]:
    """Sizes and strides, fastest first, with axes merged where they can be."""
    if view.strides is None:
        return [(math.prod(view.shape), view.dtype.itemsize)]
    axes: list[tuple[int, int]] = []
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, stride))
    return axes


def _extent(view: View) -> tuple[int, int]:
    spans = [(size - 1) * stride for size, stride in _axes(view)]
    return view.address + sum(min(span, 0) for span in spans), view.address + sum(
        max(span, 0) for span in spans
    ) + view.dtype.itemsize


def _gatherer(operator: Operator, view: View) -> Callable[[Memory, int, int], Step]:
    space, dtype, axes = operator.source, view.dtype, _axes(view)
    parts = 1 + (dtype.kind == "c")
    part_bytes = dtype.itemsize // parts
    if len(axes) > gathering.MAX_AXES or any(
        at % part_bytes for at in (view.address, *(step for _, step in axes))
    ):
        raise ValueError(f"{space.name} is misaligned or has too many strided axes; pass a contiguous copy")
    kinds = {
        "b": gathering.UNSIGNED,
        "u": gathering.UNSIGNED,
        "i": gathering.SIGNED,
        "V": gathering.BRAIN_FLOAT,
    }
    sizes, strides = zip(*axes, *[(1, 0)] * (gathering.MAX_AXES - len(axes)), strict=True)
    lowest = Memory(_extent(view)[0], 0)
    sign = -1.0 if view.negated else 1.0
    source = lowest, lowest, lowest, view.address - lowest.address, sizes, strides
    form = kinds.get(dtype.kind, gathering.FLOAT), part_bytes, parts, sign, -sign if view.conjugated else sign

    def gather(target: Memory, first: int, maps: int) -> Step:
        args = gathering.Gathering(
            *source, *form, target, 1 + space.is_complex, first * space.size, space.size
        )
        return operator.backend.each(gathering.gather, args, (space.size, 1, maps))

    return gather


def _on_device(
    operator: Operator, library: Library, array: Any, single: bool | None, out: Any, stream: int | None
) -> Any:
    source, target, ordinal = operator.source, operator.target, operator.backend.ordinal
    if ordinal is None:
        raise ValueError(f"{source.name} must be a host array for the CPU backend; got one on a GPU")
    if (own := library.ordinal(array)) != ordinal:
        raise ValueError(f"{source.name} must be on the plan's GPU, {ordinal}; got an array on GPU {own}")
    view = library.view(array)
    kind = view.dtype.kind
    if (kind not in "biufc" and view.dtype != BFLOAT16) or not view.dtype.isnative or view.dtype.char in "gG":
        raise TypeError(f"{source.name} must hold numbers in the GPU's own format; got dtype {view.dtype}")
    batch, single_in = batch_shape(source, view.shape), view.dtype.char in "fF"
    single = single_in if single is None else single
    count, shape, dtype = math.prod(batch), batch + target.shape, dtype_of(target, single)
    stream = library.stream(array) if stream is None else stream
    if out is not None:
        if _arrays.device_library(out) is not library or library.ordinal(out) != ordinal:
            raise _wrong_kind_of_out(array, out)
        result = library.view(out)
        _check_out(
            result._replace(writable=result.writable and result.address % dtype.itemsize == 0), shape, dtype
        )
        if count and max(_extent(view)[0], _extent(result)[0]) < min(_extent(view)[1], _extent(result)[1]):
            raise ValueError("out must not overlap the input")
    if count == 0:
        return library.empty(array, shape, dtype, stream) if out is None else out
    plain = view.strides is None and not (
        view.negated or view.conjugated or view.address % view.dtype.itemsize
    )
    if plain and view.dtype == dtype_of(source, single_in):
        buffer = Buffer(view.address, single_in, False)
    else:
        buffer = Buffer(0, False, False, _gatherer(operator, view))
    chunk = operator.reserve(count, buffer.gather is not None)
    out = library.empty(array, shape, dtype, stream) if out is None else out
    operator.run(buffer, Buffer(library.view(out).address, single, False), count, chunk, stream)
    return out
