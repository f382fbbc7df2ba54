"""Turns whatever a caller passes as an array into one of the few kinds that the package handles.

Those are a NumPy array, masked or not; a plain tensor; a JAX or Dask array; and an object with the CUDA array
interface. Nothing is copied that can be read where it lies.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.memory import (
    BFLOAT16,
    InternalArray,
    check_memory,
    is_cupy,
    is_instance,
    is_tensor,
    stream_handle,
    torch_dtype,
)
from numbasht._checks import has_complex_dtype

_DLPACK_CUDA = 2
_DLPACK_MANAGED = 13


def as_supported_array(name: str, value: Any, stream: Any = None) -> Any:
    """Return the argument `name` as one of the kinds of array above. A lazy DataArray is read into memory."""
    if type(value) is np.ndarray or is_cupy(value) or isinstance(value, InternalArray):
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
        return _DLPackArray(value, 0 if stream is None else stream_handle(stream))
    return host_values(name, value)


def is_lazy(value: Any) -> bool:
    """Return whether `value` is a Dask array, or a DataArray that holds one."""
    if is_instance(value, "xarray", "DataArray"):
        # Without chunks, asking for `data` would read the array from its file.
        return value.chunks is not None and is_instance(value.data, "dask.array", "Array")
    return is_instance(value, "dask.array", "Array")


def plain_tensor(name: str, tensor: Any) -> Any:
    """Return an ordinary tensor with the values and the gradient of `tensor`, which may be of a subclass."""
    torch = sys.modules["torch"]
    if not torch.compiler.is_compiling():
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return _unwrapped(name, tensor)
        if tensor.is_nested:
            torch_dtype(tensor)  # This raises the error for a nested tensor.
        if tensor._is_zerotensor():
            return tensor.clone()
    return tensor


def _unwrapped(name: str, tensor: Any) -> Any:
    if is_instance(tensor, "torch.masked", "MaskedTensor"):
        return tensor.to_tensor(0)
    if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return tensor.clone()  # Cloning waits for the collective.
    if sys.modules["torch"]._C._len_torch_dispatch_stack():
        return tensor  # It is a tracer's stand-in, which reaches no kernel.
    advice = "`to_local()` or `full_tensor()`" if hasattr(tensor, "to_local") else "the tensor that it holds"
    raise TypeError(f"{name} must be a plain tensor; got a {type(tensor).__name__}, so pass {advice}")


def _numpy_can_read(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def _has_only_dlpack(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not _numpy_can_read(value)


class _DLPackArray:
    """Gives the CUDA array interface to a device array that offers only DLPack. It is ready on `stream`."""

    def __init__(self, array: Any, stream: int) -> None:
        from cuda.core.utils import StridedMemoryView

        self._view = view = StridedMemoryView.from_dlpack(array, stream or 1)  # 1 is the default stream.
        self.__cuda_array_interface__ = {
            "data": (view.ptr, view.readonly),
            "shape": view.shape,
            "strides": view.strides and tuple(step * view.dtype.itemsize for step in view.strides),
            "typestr": view.dtype.str,
            "stream": stream or None,
            "version": 3,
        }


def is_masked(value: Any) -> bool:
    """Return whether `value` is NumPy's or astropy's kind of masked array, even if it masks nothing."""
    is_numpys = is_instance(value, "numpy.ma", "MaskedArray")  # To name `np.ma` would import it.
    return is_numpys or is_instance(value, "astropy.utils.masked", "Masked")


def _as_numpy(name: str, value: Any) -> NDArray[Any]:
    """Return an ordinary array, or NumPy's masked array if `value` has a mask of any library's."""
    if is_instance(value, "xarray", "DataArray") and is_masked(value.data):
        value = value.data
    if isinstance(value, list | tuple):
        return _stacked(name, value)
    if _has_only_dlpack(value):
        return np.from_dlpack(value)
    dtype: Any = getattr(value, "dtype", None)
    if dtype is not None and not _numpy_can_read(value):
        raise TypeError(f"NumPy cannot read a {type(value).__name__}")  # It would go entry by entry.
    has_pandas_mask = hasattr(dtype, "numpy_dtype") and hasattr(dtype, "na_value")
    if has_pandas_mask and dtype.kind in "biuf":
        data = value.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return np.ma.MaskedArray(data, np.asarray(value.isna()))
    array: Any = np.asanyarray(value)  # A container, such as a netCDF variable, may give a masked array.
    if is_masked(array):
        return np.ma.MaskedArray(np.asarray(getattr(array, "unmasked", array)), array.mask)
    return np.asarray(array)


def _stacked(name: str, items: Sequence[Any]) -> NDArray[Any]:
    if all(isinstance(item, int | float | complex) for item in items):
        return np.array(items)
    check_same_unit(name, items)
    arrays = [_tensor_in_list(name, item) if is_tensor(item) else _as_numpy(name, item) for item in items]
    values = np.array([filled(array) for array in arrays])
    if any(map(np.ma.is_masked, arrays)):
        return np.ma.MaskedArray(values, np.array([np.ma.getmaskarray(array) for array in arrays]))
    return values


def _tensor_in_list(name: str, tensor: Any) -> NDArray[Any]:
    if tensor.is_cuda or (tensor.requires_grad and sys.modules["torch"].is_grad_enabled()):
        raise TypeError("it holds tensors on a GPU or with gradients, so join them with torch.stack")
    values = host_array(name, tensor)
    if is_instance(tensor, "torch.masked", "MaskedTensor"):
        return np.ma.MaskedArray(values, ~tensor.get_mask().numpy())
    return values


def _is_foreign_float(dtype: np.dtype[Any]) -> bool:
    """Return whether this is a short float that another package has added to NumPy, as JAX's bfloat16 is."""
    return dtype.kind not in "biufc" and not dtype.names and np.can_cast(dtype, np.float64)


def host_values(name: str, value: Any) -> Any:
    """Return numbers in host memory that `filled` accepts. A CPU tensor stays one if NumPy cannot view it."""
    if is_tensor(value):
        value = plain_tensor(name, value)
        dtype = torch_dtype(value)
        value = value.detach()
        check_memory(value)
        return value if dtype == BFLOAT16 or value.is_conj() or value.is_neg() else value.numpy()
    if type(value) is not np.ndarray:
        try:
            value = _as_numpy(name, value)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            if str(error).startswith(f"{name} must"):
                raise  # One of a list's items has been refused already, by a message that names the argument.
            kind = ValueError if isinstance(value, list | tuple) else TypeError
            raise kind(f"{name} must be an array or a regular nested list: {error}") from None
    if value.dtype.kind not in "biufc" and not _is_foreign_float(value.dtype):
        raise TypeError(f"{name} must hold numbers; got dtype {value.dtype}")
    return value


def filled(values: Any) -> NDArray[Any]:
    """Return what `host_values` gave, or a part of it, as an ordinary array whose masked entries are zero."""
    if is_tensor(values):
        readable = values.double() if torch_dtype(values) == BFLOAT16 else values.resolve_conj().resolve_neg()
        return readable.numpy()
    if type(values) is not np.ndarray:
        values = np.ma.filled(values, 0)
    return values.astype(np.float64) if _is_foreign_float(values.dtype) else values


def host_array(name: str, value: Any) -> NDArray[Any]:
    """Return `value` as an ordinary NumPy array, which may share its memory. Masked entries become zero."""
    return filled(host_values(name, value))


def in_native_order(array: Any) -> Any:
    """Return any array in the machine's byte order. JAX and PyTorch refuse the order of FITS files."""
    is_swapped = isinstance(array, np.ndarray) and not array.dtype.isnative
    return array.astype(array.dtype.newbyteorder("=")) if is_swapped else array


def is_real_to_rounding(values: NDArray[Any]) -> bool:
    """Return whether the imaginary part of a complex array is no more than its real part's rounding."""
    rounding = 1e-5 if values.dtype.char == "F" else 1e-11
    # NaN fails each comparison, so a NaN in the real part cannot hide the other pixels' imaginary parts.
    # Above 1e30 lies UNSEEN, which says nothing of the map's scale.
    real = np.abs(values.real)
    largest = real.max(initial=0, where=real < 1e30)
    return bool(((np.abs(values.imag) <= rounding * largest) | np.isnan(real)).all())


def _is_readable_tensor(array: Any) -> bool:
    if not is_tensor(array) or not array.is_cpu or array.requires_grad:
        return False
    torch = sys.modules["torch"]
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def real_part(name: str, array: Any) -> Any:
    """Return `array` if it is real, or its real part if it is on the host and only rounding is lost.

    Any other complex array is refused. Reading one that is traced is impossible, and reading one on a GPU
    would make the caller wait.
    """
    if not has_complex_dtype(array):
        return array
    if isinstance(array, np.ndarray):
        is_real = is_real_to_rounding(np.ma.filled(array, 0))
    elif _is_readable_tensor(array):
        is_real = is_real_to_rounding(array.numpy(force=True))
    else:
        is_real = False
    if not is_real:
        raise TypeError(
            f"{name} must be real; got dtype {array.dtype}. Pass the real and imaginary parts of a "
            "spin field, such as Q and U, as two maps, or pass `.real` to drop the imaginary part"
        )
    return array.real


def check_same_unit(name: str, items: Sequence[Any]) -> None:
    """Refuse a list that holds one kind of astropy quantity in two units, since the units are dropped."""
    if "astropy.units" not in sys.modules:
        return
    units = list(dict.fromkeys(item.unit for item in items if is_instance(item, "astropy.units", "Quantity")))
    for position, unit in enumerate(units):
        for other in units[:position]:
            if unit != other and unit.is_equivalent(other):
                raise ValueError(f"{name} must be in one unit; got {other} and {unit}, so convert with `.to`")
