"""The few array operations that differ between NumPy, CuPy, PyTorch and JAX, so that code is written once.

No library is imported here: an array can only come from one that is loaded already.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from numbasht._arrays.conversion import as_supported_array, host_array

Array = Any

# Each entry names a package, its array class, and its module of NumPy-like functions.
_LIBRARIES = (("cupy", "ndarray", "cupy"), ("torch", "Tensor", "torch"), ("jax", "Array", "jax.numpy"))


def namespace(array: object) -> Any:
    """Return the module whose functions act on `array`: cupy, torch, jax.numpy, or else numpy."""
    for package, array_class, functions in () if type(array) is np.ndarray else _LIBRARIES:
        if isinstance(array, getattr(sys.modules.get(package), array_class, ())):
            return sys.modules[functions]
    return np


def device_of(array: Array) -> AbstractContextManager[object]:
    """Return a context for work on `array`. CuPy alone computes on the current device, not the array's."""
    return array.device if _belongs_to("cupy", array) else nullcontext()


def constant(values: ArrayLike, beside: Array) -> Array:
    """Return host `values` as the same kind of array as `beside`, and on its device."""
    xp = namespace(beside)
    values = np.asarray(values)
    if _belongs_to("torch", beside):
        return xp.as_tensor(values.copy(), device=beside.device)  # PyTorch refuses negative strides.
    with device_of(beside):
        return xp.asarray(values)


def as_complex(name: str, value: Any) -> Array:
    """Return the argument `name` as a complex array of its library, in single precision if it came so."""
    value = as_supported_array(name, value)
    xp = namespace(value)
    if xp is np:
        if hasattr(value, "__cuda_array_interface__"):
            raise TypeError(f"{name} must be a NumPy, CuPy, PyTorch or JAX array; got {type(value).__name__}")
        value = host_array(name, value)
    if _belongs_to("torch", value):
        return value.to(xp.complex64 if value.dtype in (xp.float32, xp.complex64) else xp.complex128)
    # Python's `complex` means double precision, or the best that JAX is configured for.
    with device_of(value):
        return value.astype(np.complex64 if value.dtype.char in "fF" else complex, copy=False)


def in_precision(array: Array, single: bool) -> Array:
    """Return `array`, real or complex, in that precision. For JAX, double is the best that is enabled."""
    xp = namespace(array)
    if _belongs_to("torch", array):
        real, complex_ = (xp.float32, xp.complex64) if single else (xp.float64, xp.complex128)
        return array.to(complex_ if array.is_complex() else real)
    kinds = (np.float32, np.complex64) if single else (float, complex)
    with device_of(array):
        return array.astype(kinds[array.dtype.kind == "c"], copy=False)


def as_double(array: Array) -> Array:
    return in_precision(array, False)


def narrowed_if(single: bool, array: Array) -> Array:
    """Return `array` in single precision if `single`. Kernels in double precision take it as it is."""
    return in_precision(array, True) if single else array


def without_gradient(array: Array) -> Array:
    """Return `array` as a constant, through which no derivative passes."""
    if _belongs_to("torch", array):
        return array.detach()
    return sys.modules["jax"].lax.stop_gradient(array) if _belongs_to("jax.numpy", array) else array


def take(array: Array, index: Array) -> Array:
    """Return `array[..., index]` in C order. `index` is an integer array of that library, within bounds."""
    if _belongs_to("torch", array):
        return array[..., index].contiguous()
    return namespace(array).take(array, index, axis=-1)


def indices(first: int, stop: int, beside: Array) -> Array:
    """Return a range of integers made on `beside`'s device, so that none is copied there or compiled in."""
    if _belongs_to("torch", beside):
        return namespace(beside).arange(first, stop, device=beside.device)
    return first + namespace(beside).arange(stop - first)  # Given a start, an older JAX makes a table.


def join(parts: Sequence[Array], axis: int = -2) -> Array:
    with device_of(parts[0]):
        return parts[0] if len(parts) == 1 else namespace(parts[0]).concatenate(list(parts), axis=axis)


def zeros(shape: tuple[int, ...], beside: Array) -> Array:
    """Return zeros of `beside`'s library, device and dtype."""
    xp = namespace(beside)
    with device_of(beside):
        if hasattr(beside, "new_zeros"):
            return beside.new_zeros(shape)
        return xp.zeros(shape, beside.dtype)


def _belongs_to(package: str, array: object) -> bool:
    return bool(namespace(array).__name__ == package)
