"""Checks the coordinates that a caller gives for a grid, and converts them to NumPy and to one unit."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from numbasht._arrays.conversion import filled, host_values
from numbasht._arrays.memory import is_cupy, is_instance, is_tensor
from numbasht._arrays.namespace import Array
from numbasht._geometry.rings import Floats
from numbasht.kernels.points.common import POLE_ROUNDING


def in_units(name: str, value: Any, unit: str) -> Any:
    """Convert `value` to `unit` if it states one, as astropy's objects and an xarray's attributes can."""
    if is_instance(value, "xarray", "DataArray"):
        stated = str(value.attrs.get("units")).lower()[:3]
        value = value.data
        if {stated, unit} == {"deg", "rad"}:
            convert = np.radians if unit == "rad" else np.degrees
            return convert(real_array(name, value, stated))
    is_column = is_instance(value, "astropy.table", "Column")
    if not (is_column or is_instance(value, "astropy.units", "Quantity")) or value.unit is None:
        return value
    if not value.unit.is_equivalent(unit):
        raise ValueError(f"{name} must be in a unit like {unit}; got {value.unit}")
    return real_array(name, value.data if is_column else value.value) * value.unit.to(unit)


def real_array(name: str, value: Any, unit: str = "rad", order: Literal["C", "F"] = "C") -> Floats:
    """Return `value` as finite, contiguous float64 numbers in `unit`, which may share its memory."""
    if (is_tensor(value) and value.requires_grad) or is_instance(value, "jax.core", "Tracer"):
        raise TypeError(f"{name} must be concrete, as a grid has no gradient; use numbasht.evaluate")
    if is_tensor(value):
        value = value.cpu()
    elif is_cupy(value):
        value = value.get()
    values = host_values(name, in_units(name, value, unit))
    if np.ma.is_masked(values):
        raise ValueError(f"{name} must have no masked entries")
    values = filled(values)
    if values.dtype.kind in "bc":
        raise TypeError(f"{name} must hold real numbers; got dtype {values.dtype}")
    angles: Floats = np.asarray(values, float, order=order)
    check_finite(name, angles)
    return angles


def check_finite(name: str, values: Array) -> None:
    if 0 not in values.shape and not np.isfinite([float(values.min()), float(values.max())]).all():
        raise ValueError(f"{name} must be finite; got NaN or infinity")


def check_colatitudes(theta: Array) -> None:
    if 0 in theta.shape:
        return
    low, high = float(theta.min()), float(theta.max())
    if low < -POLE_ROUNDING or high > np.pi + POLE_ROUNDING:
        raise ValueError(
            f"theta must be colatitudes in radians, from 0 in the north to π; got {low:.9g} to {high:.9g}"
        )
