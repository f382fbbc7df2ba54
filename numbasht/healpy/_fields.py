"""Callers' arrays as ``[batch..., field, entry]``, in whichever library they come."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numbasht._arrays.door import admitted, host_array
from numbasht._arrays.memory import is_tensor
from numbasht._arrays.namespace import Array, constant, device_of, join, namespace, zeros
from numbasht.healpy._arguments import has_unit, truth


def _holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim > 0


def is_nested(value: Any) -> bool:
    """Whether it holds arrays or lists of its own, where a plain array holds numbers."""
    is_sequence = isinstance(value, (list, tuple)) or _holds_objects(value)
    return is_sequence and len(value) > 0 and not np.isscalar(value[0])


def first_foreign(value: Any) -> Array | None:
    """The first CuPy, PyTorch or JAX array in a nested list, or the value itself if it is one."""
    if not isinstance(value, list | tuple):
        return None if namespace(value) is np else value
    nested = (item for item in value if not isinstance(item, int | float | complex))
    return next((found for found in map(first_foreign, nested) if found is not None), None)


def as_array(name: str, value: Any) -> Array:
    """A list of arrays is stacked, units are dropped, and masked entries become zero.

    The result may be `value` itself.
    """
    if type(value) is np.ndarray and value.dtype.kind in "fc":
        return value
    value = value.tolist() if _holds_objects(value) else value
    if isinstance(value, (list, tuple)) and value and has_unit(value[0]):  # NumPy refuses a list of scalars
        value = [item.value if has_unit(item) else item for item in value]
    value = value if isinstance(value, list | tuple) else admitted(name, value)
    if (foreign := first_foreign(value)) is None:
        if hasattr(value, "__cuda_array_interface__"):
            raise TypeError(f"{name} must be a NumPy, CuPy, PyTorch or JAX array; got {type(value).__name__}")
        return host_array(name, value)
    if foreign is value:
        return value
    items = [alike(name, item, foreign) for item in value]
    if len(shapes := {tuple(item.shape) for item in items}) > 1:
        raise ValueError(f"{name} must be a list of arrays of one shape; got shapes {sorted(shapes)}")
    with device_of(foreign):
        return namespace(foreign).stack(items)


def alike(name: str, value: Any, beside: Array) -> Array:
    """`value` in the library of `beside`. Only host data is moved there."""
    array, xp = as_array(name, value), namespace(beside)
    if namespace(array) is xp:
        return array.to(beside.device) if is_tensor(array) and array.is_cpu else array
    try:
        values = host_array(name, array)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a host array or a {xp.__name__} array, like the data that it goes with; "
            f"got a {namespace(array).__name__} array"
        ) from None
    return constant(values.astype(values.dtype.newbyteorder("="), copy=False), beside)


def as_fields(name: str, value: Any) -> tuple[Array, int]:
    """The array with an axis of fields, and the number of axes that it came with."""
    array = as_array(name, value)
    if array.ndim == 0 or 0 in array.shape[-2:]:
        raise ValueError(f"{name} must be an array with at least one field; got shape {tuple(array.shape)}")
    return array[None] if array.ndim == 1 else array, array.ndim


def is_polarised(name: str, fields: Array, pol: Any) -> bool:
    if (pol := truth("pol", pol)) and fields.shape[-2] not in (1, 3):
        raise ValueError(
            f"{name} must hold 1 field, or 3 for temperature and polarisation; got shape "
            f"{tuple(fields.shape)}. Pass pol=False for scalar fields, or a batch as (N, 1 or 3, ...)"
        )
    return pol and fields.shape[-2] == 3


def check_count(name: str, fields: Array, count: int) -> None:
    if fields.shape[-2] != count:
        raise ValueError(f"{name} must have shape (..., {count}, n); got {tuple(fields.shape)}")


def without_lone_field(fields: Array) -> Array:
    return fields[0] if tuple(fields.shape[:-1]) == (1,) else fields


def as_list(fields: Array) -> Any:
    """A list of the fields, as healpy's spin functions return. A batch stays one array."""
    return [fields[row] for row in range(fields.shape[0])] if fields.ndim == 2 else fields


def nside_of(name: str, maps: Array) -> int:
    nside = math.isqrt(maps.shape[-1] // 12)
    if 12 * nside * nside != maps.shape[-1]:
        raise ValueError(f"{name} must have 12 * nside**2 pixels on its last axis; got {maps.shape[-1]}")
    return nside


def resized(values: Array, size: int) -> Array:
    """Cut, or continued with zeros, along the last axis."""
    if (missing := size - values.shape[-1]) <= 0:
        return values[..., :size]
    return join([values, zeros((*values.shape[:-1], missing), values)], -1)
