"""Pixels that count as zero: missing ones, and those in a galactic cut."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import Array, device_of
from numbasht._geometry.samplings import make_grid
from numbasht._runtime.call import constant_when_compiled
from numbasht.healpy._arguments import real
from numbasht.healpy._fields import is_nested
from numbasht.kernels.arrays import UNSEEN, UNSEEN_TOLERANCE


def unseen(maps: Array) -> Array:
    with device_of(maps):
        values = maps.real if maps.dtype.itemsize >= 4 else 0.0 * (maps != 0)  # too narrow to hold UNSEEN
        return (values <= UNSEEN + UNSEEN_TOLERANCE) & (values >= UNSEEN - UNSEEN_TOLERANCE)


def own_mask(value: Any) -> np.ndarray[Any, Any] | None:
    """Of NumPy's or astropy's masked array, or of a list that holds one, and otherwise None."""
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.getmaskarray(value)
    if is_instance(value, "astropy.utils.masked", "Masked"):
        return np.asarray(value.mask)
    if not is_nested(value):
        return None
    masks = [own_mask(item) for item in value]
    known = next((mask for mask in masks if mask is not None), None)
    return None if known is None else np.stack([np.zeros_like(known) if m is None else m for m in masks])


@lru_cache(64)
def _count_rings(degrees: float, nside: int) -> tuple[int, int]:
    heights, edge = make_grid("healpix", 1, nside).rings.cos, math.sin(math.radians(min(degrees, 90)))
    # Rings lie exactly at ±30°. healpy cuts the northern one and keeps the southern.
    return int(np.sum(heights > edge + 1e-14)), int(np.sum(heights > 1e-14 - edge))


@constant_when_compiled
def _rings_within(degrees: float, nside: int) -> tuple[int, int]:
    return _count_rings(degrees, nside)


def rings_to_cut(gal_cut: Any, nside: int) -> tuple[int, int]:
    """The first ring within `gal_cut` degrees of the equator, and the first one after those."""
    if gal_cut is None or (degrees := real("gal_cut", gal_cut, "deg")) <= 0:
        return 0, 0
    return _rings_within(degrees, nside)
