"""Checks scalar arguments for every public entry point, and sets the largest sizes that are accepted."""

from __future__ import annotations

import math
import operator
import os
import sys
import warnings
from typing import Any

import numpy as np

MAX_L = 65536
MAX_NSIDE = 16384
MAX_GRID_SIDE = 2 * MAX_L + 1
MAX_RINGS = 1 << 20
MAX_POINTS = 1 << 33


def warn(message: str) -> None:
    """Issue a RuntimeWarning that points at the first line outside numbasht."""
    package = os.path.dirname(__file__) + os.sep
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def integer(name: str, value: Any, lowest: int | None = None, highest: int | None = None) -> int:
    """Return `value` as a Python integer within the bounds. NumPy integers pass; floats and bools do not."""
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer; got {value!r}") from None
    if lowest is not None and value < lowest:
        raise ValueError(f"{name} must be at least {lowest}; got {value}")
    if highest is not None and value > highest:
        raise ValueError(f"{name} must be at most {highest}; got {value}")
    return int(value)


class Unsupported(NotImplementedError, ValueError):
    """Raised for a call that numbasht cannot serve, although the library that it stands in for could."""


def supported(name: str, value: int, highest: int) -> int:
    """Return `value`, unless it passes a limit that numbasht has and the library it stands in for lacks."""
    if value > highest:
        raise Unsupported(f"{name} must be at most {highest}; got {value}")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. NumPy's bools pass, and so do the integers 0 and 1."""
    if isinstance(value, bool | np.bool_) or (isinstance(value, int | np.integer) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name} must be True or False; got {value!r}")


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    """Return the one of `options` that `value` names, in any letter case."""
    if isinstance(value, str) and value.lower() in options:
        return value.lower()
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(options)}; got {value!r}")


def has_complex_dtype(value: Any) -> bool:
    """Return whether an array or a scalar of any library is complex."""
    dtype = getattr(value, "dtype", None)  # Its name is not used, as NumPy takes microseconds to spell it.
    return bool(getattr(dtype, "kind", None) == "c" or getattr(dtype, "is_complex", False))


def angle(name: str, value: Any) -> float:
    """Return `value` as a finite float. It may come as an array with no axes."""
    if type(value) is float and abs(value) < math.inf:  # torch.compile cannot trace `isfinite`.
        return value
    try:
        if getattr(value, "ndim", 0) or isinstance(value, str | bytes | bool):
            raise TypeError
        if has_complex_dtype(value) or getattr(value, "requires_grad", False):
            raise TypeError
        radians = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a concrete real number; got {value!r}") from None
    if not math.isfinite(radians):
        raise ValueError(f"{name} must be finite; got {radians}")
    return radians


def check_nest(nest: bool, nside: int) -> None:
    if nest and nside & (nside - 1):
        raise ValueError(f"nest=True needs HEALPix with nside a power of 2; got nside={nside}")
