"""A grid's arguments, as checked arrays of its own."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from numbasht._arrays.door import filled, host_values
from numbasht._arrays.memory import is_cupy, is_instance, is_tensor
from numbasht._arrays.namespace import Array
from numbasht._geometry.rings import Floats
from numbasht.kernels.points.sorting import POLE_ROUNDING


def in_units(name: str, value: Any, unit: str) -> Any:
    """astropy's quantities and columns say what their unit is, and so may an xarray's attributes."""
    if is_instance(value, "xarray", "DataArray"):
        own, value = str(value.attrs.get("units")).lower()[:3], value.data
        if {own, unit} == {"deg", "rad"}:
            return (np.radians if unit == "rad" else np.degrees)(real_array(name, value, own))
    is_column = is_instance(value, "astropy.table", "Column")
    if not (is_column or is_instance(value, "astropy.units", "Quantity")) or value.unit is None:
        return value
    if not value.unit.is_equivalent(unit):
        raise ValueError(f"{name} must be in a unit like {unit}; got {value.unit}")
    return real_array(name, value.data if is_column else value.value) * value.unit.to(unit)


def real_array(name: str, value: Any, unit: str = "rad", order: Literal["C", "F"] = "C") -> Floats:
    """Finite, contiguous float64 numbers. It may share `value`'s memory."""
    if (is_tensor(value) and value.requires_grad) or is_instance(value, "jax.core", "Tracer"):
        raise TypeError(f"{name} must be concrete, as a grid has no gradient; use numbasht.evaluate")
    value = value.cpu() if is_tensor(value) else value.get() if is_cupy(value) else value
    values = host_values(name, in_units(name, value, unit))
    if np.ma.is_masked(values):
        raise ValueError(f"{name} must have no masked entries")
    if (values := filled(values)).dtype.kind in "bc":
        raise TypeError(f"{name} must hold real numbers; got dtype {values.dtype}")
    check_finite(name, values := np.asarray(values, float, order=order))
    return values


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
