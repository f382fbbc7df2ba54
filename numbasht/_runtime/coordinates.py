"""The coordinates of a ring grid's pixels, as arrays that broadcast to the shape of a map."""

from __future__ import annotations

import numpy as np

from numbasht._geometry.grids import RingGrid
from numbasht._geometry.rings import Floats
from numbasht._operators.pixels import Regrade
from numbasht._runtime.apply import run
from numbasht._runtime.call import Call


def _in_map_order(grid: RingGrid, nest: bool, ring_after_ring: Floats) -> Floats:
    if not nest:
        return ring_after_ring
    assert grid.nside is not None
    to_nested = Regrade(grid.nside, False, grid.nside, True)
    return np.asarray(run(Call(to_nested, "cpu"), [ring_after_ring]))


def by_pixel(grid: RingGrid, nest: bool, by_ring: Floats) -> Floats:
    """Give each pixel the value of its ring."""
    if len(grid.shape) == 2:
        return by_ring[np.argsort(grid.offsets), None]
    return _in_map_order(grid, nest, np.repeat(by_ring, grid.lengths))


def longitudes(grid: RingGrid, nest: bool) -> Floats:
    """Return each pixel's longitude in radians. Rows that all have the same ones give a single row."""
    circle = -2 * np.pi if grid.westward else 2 * np.pi
    phi0 = grid.phi0
    lengths = grid.lengths
    if len(grid.shape) == 2:
        first = phi0[:, None] if np.ptp(phi0) else phi0[0]
        return first + circle * np.arange(lengths[0]) / lengths[0]
    column = np.arange(grid.size) - np.repeat(grid.offsets, lengths)
    return _in_map_order(grid, nest, np.repeat(phi0, lengths) + circle * column / np.repeat(lengths, lengths))
