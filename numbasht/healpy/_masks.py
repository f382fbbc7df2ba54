"""Pixels that count as zero: missing ones, and those in a galactic cut."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import Array, constant, device_of, indices, namespace
from numbasht._geometry.grids import make_grid
from numbasht.healpy._arguments import real
from numbasht.healpy._fields import is_nested
from numbasht.kernels.pixels import UNSEEN, UNSEEN_TOLERANCE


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


def _nested_rings(nside: int, beside: Array) -> Array:
    """The ring of each NESTED pixel, counted from 0 at the north pole."""
    height, corners = constant([0], beside), constant([0, 1, 1, 2], beside)
    for _ in range(nside.bit_length() - 1):  # above a face's southern corner, which each split doubles
        height = (2 * height[:, None] + corners).reshape(-1)
    southern_rings = (indices(0, 12, beside) // 4 + 2) * nside - 2
    return (southern_rings[:, None] - height).reshape(-1)


def cut_equator(maps: Array, gal_cut: Any, nside: int, nest: bool) -> Array:
    """With zeros within `gal_cut` degrees of the equator."""
    if gal_cut is None or (degrees := real("gal_cut", gal_cut, "deg")) <= 0:
        return maps
    grid, edge = make_grid("healpix", 1, nside), math.sin(math.radians(min(degrees, 90)))
    # Rings lie exactly at ±30°. healpy cuts the northern one and keeps the southern.
    first, stop = (int(np.sum(grid.rings.cos > z + 1e-14)) for z in (edge, -edge))
    with device_of(maps):
        if nest:
            position = _nested_rings(nside, maps)
        else:
            position = indices(0, grid.size, maps)
            first, stop = (int(grid.lengths[:ring].sum()) for ring in (first, stop))
        return namespace(maps).where((position >= first) & (position < stop), 0, maps)
