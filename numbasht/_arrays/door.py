"""The one way in for a caller's arrays.

What comes out is a NumPy array, masked or not; a plain tensor; a JAX or Dask array; or an object with the
CUDA array interface. Nothing is copied that can be read where it lies.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.memory import (
    BFLOAT16,
    Own,
    check_memory,
    is_cupy,
    is_instance,
    is_tensor,
    stream_handle,
    torch_dtype,
)

_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13


def admitted(name: str, value: Any, stream: Any = None) -> Any:
    if type(value) is np.ndarray or is_cupy(value) or isinstance(value, Own):
        return value
    if is_tensor(value):
        return plain_tensor(name, value)
    if is_instance(value, "jax", "Array") or is_instance(value, "dask.array", "Array"):
        return value
    if is_instance(value, "xarray", "DataArray") and is_cupy(value.data):
        return value.data
    if hasattr(value, "__cuda_array_interface__"):
        return value
    if _has_only_dlpack(value) and value.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED):
        return _Exported(value, 0 if stream is None else stream_handle(stream))
    return host_values(name, value)


def plain_tensor(name: str, tensor: Any) -> Any:
    """With the same values and gradient."""
    torch = sys.modules["torch"]
    if not torch.compiler.is_compiling():
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return _unwrapped(name, tensor)
        if tensor.is_nested:
            torch_dtype(tensor)  # refuses it
        if tensor._is_zerotensor():
            return tensor.clone()
    return tensor


def _unwrapped(name: str, tensor: Any) -> Any:
    if is_instance(tensor, "torch.masked", "MaskedTensor"):
        return tensor.to_tensor(0)
    if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return tensor.clone()  # which waits for it
    if sys.modules["torch"]._C._len_torch_dispatch_stack():  # a tracer's stand-in, which reaches no kernel
        return tensor
    advice = "`to_local()` or `full_tensor()`" if hasattr(tensor, "to_local") else "the tensor that it holds"
    raise TypeError(f"{name} must be a plain tensor; got a {type(tensor).__name__}, so pass {advice}")


def _has_only_dlpack(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not (
        hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    )


class _Exported:
    """A device array that offers only DLPack, ready on `stream`."""

    def __init__(self, array: Any, stream: int) -> None:
        from cuda.core.utils import StridedMemoryView

        self._view = view = StridedMemoryView.from_dlpack(array, stream or 1)  # 1 is the default stream
        self.__cuda_array_interface__ = {
            "data": (view.ptr, view.readonly),
            "shape": view.shape,
            "strides": view.strides and tuple(step * view.dtype.itemsize for step in view.strides),
            "typestr": view.dtype.str,
            "stream": stream or None,
            "version": 3,
        }


def is_masked(value: Any) -> bool:
    return isinstance(value, np.ma.MaskedArray) or is_instance(value, "astropy.utils.masked", "Masked")


def _as_numpy(name: str, value: Any) -> NDArray[Any]:
    if is_instance(value, "xarray", "DataArray") and is_masked(value.data):
        value = value.data
    if isinstance(value, list | tuple):
        if all(isinstance(item, int | float | complex) for item in value):
            return np.array(value)
        return np.array([_item(name, item) for item in value])
    if _has_only_dlpack(value):
        return np.from_dlpack(value)
    dtype: Any = getattr(value, "dtype", None)
    if dtype is not None and not (hasattr(value, "__array__") or hasattr(value, "__array_interface__")):
        raise TypeError(f"NumPy cannot read a {type(value).__name__}")  # it would go entry by entry
    is_nullable = hasattr(dtype, "numpy_dtype") and hasattr(dtype, "na_value")  # pandas' own mask
    if is_nullable and dtype.kind in "biuf":
        data = value.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return np.ma.MaskedArray(data, np.asarray(value.isna()))
    array: Any = np.asanyarray(value)  # a container may give a masked array
    if is_masked(array):
        return np.ma.MaskedArray(np.asarray(getattr(array, "unmasked", array)), array.mask)
    return np.asarray(array)


def _item(name: str, item: Any) -> Any:
    if is_tensor(item) and (item.is_cuda or (item.requires_grad and sys.modules["torch"].is_grad_enabled())):
        raise TypeError("it holds tensors on a GPU or with gradients, so join them with torch.stack")
    return filled(host_values(name, item) if is_tensor(item) else _as_numpy(name, item))


def _is_short_float(dtype: np.dtype[Any]) -> bool:
    """Of another package, as JAX's bfloat16 is."""
    return dtype.kind not in "biufc" and not dtype.names and np.can_cast(dtype, np.float64)


def host_values(name: str, value: Any) -> Any:
    """Numbers in host memory, for `filled`. A CPU tensor stays one if NumPy cannot view it."""
    if is_tensor(value):
        dtype, value = torch_dtype(value := plain_tensor(name, value)), value.detach()
        check_memory(value)
        return value if dtype == BFLOAT16 or value.is_conj() or value.is_neg() else value.numpy()
    if type(value) is not np.ndarray:
        try:
            value = _as_numpy(name, value)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            kind = ValueError if isinstance(value, list | tuple) else TypeError
            raise kind(f"{name} must be an array or a regular nested list: {error}") from None
    if value.dtype.kind not in "biufc" and not _is_short_float(value.dtype):
        raise TypeError(f"{name} must hold numbers; got dtype {value.dtype}")
    return value


def filled(values: Any) -> NDArray[Any]:
    """`host_values`, or a part of them, as an ordinary array with masked entries zero."""
    if is_tensor(values):
        return (
            values.double() if torch_dtype(values) == BFLOAT16 else values.resolve_conj().resolve_neg()
        ).numpy()
    if type(values) is not np.ndarray:
        values = np.ma.filled(values, 0)
    return values.astype(np.float64) if _is_short_float(values.dtype) else values


def host_array(name: str, value: Any) -> NDArray[Any]:
    """It may share `value`'s memory."""
    return filled(host_values(name, value))
