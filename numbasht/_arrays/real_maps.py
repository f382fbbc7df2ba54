"""Checks for inputs that would otherwise lose information silently: imaginary parts and units."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._checks import has_complex_dtype


def is_real_to_rounding(values: np.ndarray[Any, Any]) -> bool:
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


def real_maps(name: str, array: Any) -> Any:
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
            f"{name} must hold real maps; got dtype {array.dtype}. Pass the real and imaginary parts of a "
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
