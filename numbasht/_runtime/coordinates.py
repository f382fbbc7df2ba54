"""The coordinates of a ring grid's pixels, as arrays that broadcast to the shape of a map."""

from __future__ import annotations

import numpy as np

from numbasht._geometry.grids import RingGrid
from numbasht._geometry.rings import Floats
from numbasht._runtime import selection
from numbasht.kernels.arrays import numbers
from numbasht.kernels.healpix import nested


def _in_map_order(grid: RingGrid, nest: bool, ring_after_ring: Floats) -> Floats:
    if not nest:
        return ring_after_ring
    assert grid.nside is not None
    backend = selection.make_backend(None, selection.cpu.default_config())
    result = np.empty_like(ring_after_ring)
    # The CPU's backend uploads without a copy, so the kernel writes into `result`.
    source = numbers(backend.upload(ring_after_ring))
    target = numbers(backend.upload(result))
    arguments = nested.Reordering(source, target, grid.nside.bit_length() - 1, 1, False)
    backend.fill_tables([backend.each(nested.reorder, arguments, (grid.nside**2, 1, 12))])
    return result


def by_pixel(grid: RingGrid, nest: bool, by_ring: Floats) -> Floats:
    """Give each pixel the value of its ring."""
    if len(grid.shape) == 2:
        return by_ring[np.argsort(grid.offsets), None]
    return _in_map_order(grid, nest, np.repeat(by_ring, grid.lengths))


def longitudes(grid: RingGrid, nest: bool) -> Floats:
    """Return each pixel's longitude in radians. Rows that all have the same ones give a single row."""
    circle = -2 * np.pi if grid.westward else 2 * np.pi
    phi0, lengths = grid.phi0, grid.lengths
    if len(grid.shape) == 2:
        first = phi0[:, None] if np.ptp(phi0) else phi0[0]
        return first + circle * np.arange(lengths[0]) / lengths[0]
    column = np.arange(grid.size) - np.repeat(grid.offsets, lengths)
    return _in_map_order(grid, nest, np.repeat(phi0, lengths) + circle * column / np.repeat(lengths, lengths))
