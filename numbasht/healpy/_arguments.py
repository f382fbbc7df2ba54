"""Scalar arguments as plain Python values, read as leniently as healpy's callers expect."""

from __future__ import annotations

import math
from contextlib import suppress
from numbers import Real
from typing import Any

from numbasht._arrays.memory import is_instance
from numbasht._checks import MAX_L, MAX_NSIDE, angle, flag, integer, supported


def has_unit(value: Any) -> bool:
    return is_instance(value, "astropy.units", "Quantity")


def _plain(name: str, value: Any, unit: str = "") -> Any:
    """The number in a list, array or quantity of one entry. Anything else is left to be refused."""
    if isinstance(value, list | tuple) and len(value) == 1:
        return _plain(name, value[0], unit)
    if has_unit(value):
        if not value.unit.is_equivalent((unit, "")):
            raise TypeError(f"{name} must be {'an angle or ' * bool(unit)}a pure number; got {value!r}")
        value = value.to_value(unit if value.unit.is_equivalent(unit) else "")
    if not getattr(value, "requires_grad", False):
        with suppress(AttributeError, TypeError, ValueError, RuntimeError):
            return value.item()
    return value


def truth(name: str, value: Any) -> bool:
    """None or any number. Not text, as healpy would take "False" for True."""
    if type(value) is bool:
        return value
    value = _plain(name, value)
    return flag(name, bool(value) if value is None or isinstance(value, Real) else value)


def real(name: str, value: Any, unit: str = "") -> float:
    """A finite number. A quantity is converted to `unit`."""
    if type(value) is not float:
        value = _plain(name, value, unit) if type(value) is not int else value
        value = float(value) if isinstance(value, int) else value
    return angle(name, value)


def whole(name: str, value: Any, lowest: int | None = None, highest: int | None = None) -> int:
    """An integer, or any number that equals one."""
    if type(value) is not int:
        value = _plain(name, value)
        value = math.floor(value) if isinstance(value, Real) and value % 1 == 0 else value
    return integer(name, value, lowest, highest)


def bound(name: str, value: Any, lowest: int | None = None, highest: int | None = None) -> int:
    """The largest integer that does not exceed `value`, as in ``lmax=2.5 * nside``."""
    if type(value) is not int:
        value = _plain(name, value)
        value = math.floor(value) if isinstance(value, Real) and math.isfinite(value) else value
    return integer(name, value, lowest, highest)


def checked_nside(name: str, value: Any) -> int:
    return supported(name, whole(name, value, 1), MAX_NSIDE)


def checked_lmax(value: Any) -> int:
    return supported("lmax", bound("lmax", value, 0), MAX_L - 1)


def limit(name: str, value: Any) -> int | None:
    """A band limit, or None where the caller leaves it open with None or a negative number."""
    return None if value is None or (checked := bound(name, value)) < 0 else checked
