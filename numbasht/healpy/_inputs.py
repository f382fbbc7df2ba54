"""Reading the numbers, flags and maps that callers pass to `numbasht.healpy`.

Scalars are read as leniently as healpy reads them. Arrays stay in their own library and on their own
device, and get the axes ``[batch..., field, entry]``, where an entry is a pixel, a coefficient or a degree.
Each function takes the argument's `name` first, to put it in any error message.
"""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from numbasht._arrays.conversion import as_supported_array, host_array, in_native_order, is_masked, real_part
from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._arrays.namespace import Array, constant, device_of, join, namespace, zeros
from numbasht._checks import MAX_L, MAX_NSIDE, angle, flag, integer, supported
from numbasht._frameworks.labels import in_grid_order
from numbasht._frameworks.tracking import needs_gradient
from numbasht._geometry.problem import make_problem
from numbasht.kernels.arithmetic import integer_root
from numbasht.kernels.arrays import UNSEEN, UNSEEN_TOLERANCE

# Scalars


def has_unit(value: Any) -> bool:
    return is_instance(value, "astropy.units", "Quantity")


def _unwrap_scalar(name: str, value: Any, unit: str = "") -> Any:
    """Return the number in a list, array or quantity of one entry, and any other value as it is."""
    if isinstance(value, list | tuple) and len(value) == 1:
        return _unwrap_scalar(name, value[0], unit)
    if has_unit(value):
        if not value.unit.is_equivalent((unit, "")):
            expected = "an angle or a pure number" if unit else "a pure number"
            raise TypeError(f"{name} must be {expected}; got {value!r}")
        value = value.to_value(unit if value.unit.is_equivalent(unit) else "")
    # A tensor that needs a gradient would lose it here, so it is left for the caller to refuse.
    if not getattr(value, "requires_grad", False):
        with suppress(AttributeError, TypeError, ValueError, RuntimeError):
            return value.item()
    return value


def truth(name: str, value: Any) -> bool:
    """Read a flag, which may be None or any number. Text is refused, since "False" would count as true."""
    if type(value) is bool:
        return value
    value = _unwrap_scalar(name, value)
    return flag(name, bool(value) if value is None or isinstance(value, Real) else value)


def real(name: str, value: Any, unit: str = "") -> float:
    """Read a finite number. An astropy quantity is converted to `unit`."""
    if type(value) not in (float, int):
        value = _unwrap_scalar(name, value, unit)
    return angle(name, float(value) if isinstance(value, int) else value)


def whole(name: str, value: Any, lowest: int | None = None, highest: int | None = None) -> int:
    """Read an integer, or any number that equals one."""
    if type(value) is not int:
        value = _unwrap_scalar(name, value)
        if isinstance(value, Real) and value % 1 == 0:
            value = math.floor(value)
    return integer(name, value, lowest, highest)


def bound(name: str, value: Any, lowest: int | None = None, highest: int | None = None) -> int:
    """Read an upper bound. A fraction, as in ``lmax=2.5 * nside``, is rounded down."""
    if type(value) is not int:
        value = _unwrap_scalar(name, value)
        if isinstance(value, Real) and math.isfinite(value):
            value = math.floor(value)
    return integer(name, value, lowest, highest)


def checked_nside(name: str, value: Any) -> int:
    return supported(name, whole(name, value, 1), MAX_NSIDE)


def checked_lmax(value: Any) -> int:
    return supported("lmax", bound("lmax", value, 0), MAX_L - 1)


# Arrays


def _holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim > 0


def is_nested(value: Any) -> bool:
    """Return whether `value` is a sequence of arrays or lists, and not of numbers."""
    is_sequence = isinstance(value, (list, tuple)) or _holds_objects(value)
    return is_sequence and len(value) > 0 and not np.isscalar(value[0])


def first_foreign(value: Any) -> Array | None:
    """Return the first CuPy, PyTorch or JAX array in `value`, which may be one, or a nested list."""
    if not isinstance(value, list | tuple):
        return None if namespace(value) is np else value
    arrays = (item for item in value if not isinstance(item, int | float | complex))
    return next((found for found in map(first_foreign, arrays) if found is not None), None)


def as_array(name: str, value: Any) -> Array:
    """Return `value` as one NumPy, CuPy, PyTorch or JAX array, which may be `value` itself.

    A list of arrays is stacked, units are dropped, and masked entries become zero.
    """
    if type(value) is np.ndarray and value.dtype.kind in "fc":
        return value
    if _holds_objects(value):
        value = value.tolist()
    if not isinstance(value, (list, tuple)):
        value = as_supported_array(name, value)
    foreign = first_foreign(value)
    if foreign is None:
        if hasattr(value, "__cuda_array_interface__"):
            raise TypeError(f"{name} must be a NumPy, CuPy, PyTorch or JAX array; got {type(value).__name__}")
        return host_array(name, value)
    if foreign is value:
        return value
    items = [alike(name, item, foreign) for item in value]
    shapes = {tuple(item.shape) for item in items}
    if len(shapes) > 1:
        raise ValueError(f"{name} must be a list of arrays of one shape; got shapes {sorted(shapes)}")
    with device_of(foreign):
        return namespace(foreign).stack(items)


def alike(name: str, value: Any, beside: Array) -> Array:
    """Return `value` as an array of the library and device of `beside`. Only host data is moved there."""
    array = as_array(name, value)
    xp = namespace(beside)
    if namespace(array) is xp:
        return array.to(beside.device) if is_tensor(array) and array.is_cpu else array
    if is_tensor(array) and needs_gradient((array,)):
        raise TypeError(
            f"{name} needs a gradient, which a {xp.__name__} result would lose; pass the data that it goes "
            "with as a tensor too, or detach it"
        )
    try:
        values = host_array(name, array)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a host array or a {xp.__name__} array, like the data that it goes with; "
            f"got a {namespace(array).__name__} array"
        ) from None
    return constant(in_native_order(values), beside)


def in_one_library(name: str, first: Array, second: Array) -> tuple[Array, Array]:
    """Return both arrays in one library. If only one is NumPy's, it moves to the other's."""
    beside = second if namespace(first) is np else first
    return alike(name, first, beside), alike(name, second, beside)


def as_fields(name: str, value: Any) -> tuple[Array, int]:
    """Return `value` as ``[batch..., field, entry]``, and the number of axes that it came with."""
    array = as_array(name, value)
    if array.ndim == 0 or 0 in array.shape[-2:]:
        raise ValueError(f"{name} must be an array with at least one field; got shape {tuple(array.shape)}")
    return array[None] if array.ndim == 1 else array, array.ndim


def in_pixel_order(name: str, maps: Any, nest: Any) -> Any:
    """Sort an xarray, or a list of them, by its labels. Labels that contradict `nest` are refused."""
    if "xarray" not in sys.modules:
        return maps
    items = maps if isinstance(maps, (list, tuple)) and is_nested(maps) else [maps]
    labelled = next((item for item in items if is_instance(item, "xarray", "DataArray")), None)
    if labelled is None or not (labelled.ndim and labelled.size):
        return maps
    problem = make_problem(1, 0, nside_of(name, labelled), "healpix", nest=truth("nest", nest))
    return in_grid_order(name, maps, problem)


def as_maps(name: str, value: Any) -> tuple[Array, int]:
    """Read maps as `as_fields` does, and refuse complex ones."""
    fields, axes = as_fields(name, value)
    return real_part(name, fields), axes


def is_polarised(name: str, fields: Array, pol: Any) -> bool:
    """Return whether the fields are I, Q, U or T, E, B, and not scalar fields."""
    pol = truth("pol", pol)
    if pol and fields.shape[-2] not in (1, 3):
        raise ValueError(
            f"{name} must hold 1 field, or 3 for temperature and polarisation; got shape "
            f"{tuple(fields.shape)}. Pass pol=False for scalar fields, or a batch as (N, 1 or 3, ...)"
        )
    return bool(pol and fields.shape[-2] == 3)


def check_field_count(name: str, fields: Array, count: int) -> None:
    if fields.shape[-2] != count:
        raise ValueError(f"{name} must have shape (..., {count}, n); got {tuple(fields.shape)}")


def nside_of(name: str, maps: Array) -> int:
    nside = integer_root(maps.shape[-1] // 12)
    if 12 * nside * nside != maps.shape[-1]:
        raise ValueError(f"{name} must have 12 * nside**2 pixels on its last axis; got {maps.shape[-1]}")
    return nside


def resized(values: Array, size: int) -> Array:
    """Cut the last axis down to `size`, or continue it with zeros."""
    missing = size - values.shape[-1]
    if missing <= 0:
        return values[..., :size]
    return join([values, zeros((*values.shape[:-1], missing), values)], -1)


def without_lone_field(fields: Array) -> Array:
    """Drop the axis of fields if there is one field and no batch, as healpy's results do."""
    return fields[0] if tuple(fields.shape[:-1]) == (1,) else fields


def as_list(fields: Array) -> Any:
    """Return a list of the fields, as healpy's spin functions do. A batch stays one array."""
    return [fields[row] for row in range(fields.shape[0])] if fields.ndim == 2 else fields


# Missing pixels


def unseen(maps: Array) -> Array:
    """Return where the maps hold UNSEEN, healpy's mark for a pixel with no data."""
    with device_of(maps):
        can_hold_unseen = maps.dtype.itemsize >= 4
        values = maps.real if can_hold_unseen else 0.0 * (maps != 0)
        return (values <= UNSEEN + UNSEEN_TOLERANCE) & (values >= UNSEEN - UNSEEN_TOLERANCE)


def is_numpy_masked(value: Any) -> bool:
    """Return whether `value` is a masked array of NumPy or astropy, or a list that holds one."""
    return is_masked(value) or (is_nested(value) and any(map(is_numpy_masked, value)))
