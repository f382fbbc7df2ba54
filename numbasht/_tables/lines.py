"""The lines that the FFTs run over, as rows of `kernels.modes.Line`."""

from __future__ import annotations

import numpy as np

from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Circle, Floats, Integers
from numbasht._tables.pairs import PairTable, half_width
from numbasht.kernels.modes import Line


def _table(**columns: Integers | int) -> Integers:
    """Longest lines first, so that the short ones fill the gaps at the end."""
    table = np.stack(np.broadcast_arrays(*(columns[name] for name in Line._fields)), axis=1).astype(np.int64)
    return table[np.argsort(-table[:, 0], kind="stable")]


def column(lines: Integers, name: str) -> Integers:
    return lines[:, Line._fields.index(name)]


def ring_lines(problem: Problem, pairs: PairTable) -> Integers:
    grid, width = problem.grid, 2 * pairs.half_width
    if problem.real:
        pair = np.flatnonzero(pairs.rings[:, 0] >= 0)
        ring, partner = pairs.rings[pair].T
        plus, minus = 2 * pair * width, (2 * pair + 1) * width
        real_part, imaginary_part = grid.offsets[ring], np.where(partner < 0, -1, grid.offsets[partner])
    else:
        row = np.flatnonzero(pairs.rings.ravel() >= 0)
        pair, ring = row // 2, pairs.rings.ravel()[row]
        plus, minus = row * width, row * width + pairs.channel_size
        real_part = grid.offsets[ring] * (1 + problem.interleaved)
        imaginary_part = real_part + (1 if problem.interleaved else grid.extent)
    if grid.westward:  # a ring read backwards has its orders' signs changed
        plus, minus = minus, plus
    return _table(
        length=grid.lengths[ring],
        shifted=grid.shifted[ring],
        limit=pairs.limits[pair],
        plus=plus,
        minus=minus,
        real_part=real_part,
        imaginary_part=imaginary_part,
    )


def turns_of(problem: Problem, lines: Integers) -> Floats:
    """What remains of each line's φ₀, beyond the half step that its FFT allows for."""
    grid = problem.grid
    in_order, first_pixels = np.argsort(grid.offsets), column(lines, "real_part") // (1 + problem.interleaved)
    ring = in_order[np.searchsorted(grid.offsets, first_pixels, sorter=in_order)]
    return np.where(grid.shifted, 0.0, grid.turns)[ring]


def circle_lines(circle: Circle, count: int, band: int) -> Integers:
    index, width = np.arange(count), 2 * half_width(band)
    return _table(
        length=circle.points,
        shifted=int(circle.shifted),
        limit=band,
        plus=2 * index * width,
        minus=(2 * index + 1) * width,
        real_part=2 * index * circle.points,
        imaginary_part=2 * index * circle.points + 1,
    )
