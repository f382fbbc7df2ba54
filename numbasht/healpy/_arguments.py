"""Checks of scalar arguments, as lenient as healpy's callers expect."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._checks import integer


def whole(name: str, value: Any, lowest: int | None = None, highest: int | None = None) -> int:
    """An integer, or a float that equals one, as in ``lmax=2.5 * nside``."""
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return integer(name, int(value) if is_whole else value, lowest, highest)


def limit(name: str, value: Any) -> int | None:
    """A band limit, or None where the caller leaves it open with None or a negative number."""
    return None if value is None or whole(name, value) < 0 else whole(name, value)
