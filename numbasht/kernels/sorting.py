"""A chunk of points in order of tile, by a counting sort on its column and then its row.

The sort is stable, and each block of points has counts of its own, so the order is always the same.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht.kernels.angles import ROUNDER
from numbasht.kernels.language import Ints, Longs, advance, inline, store
from numbasht.kernels.pixels import read_real
from numbasht.kernels.points import DIGIT_BITS, HALO, INDEX_BITS, TILE_LOG2, Sorted, cell_of
from numbasht.kernels.records import Numbers

BLOCK = 2048
POLE_ROUNDING = 1e-7  # how far past a pole still counts as on it; π in single precision is 9e-8 too large


class Angles(NamedTuple):
    numbers: Numbers
    origin: int
    split: int  # 1 if each is the sum of two neighbouring numbers


class Placing(NamedTuple):
    theta: Angles
    phi: Angles
    points: Sorted
    rings: int
    width: int


class Pass(NamedTuple):
    source: Longs
    target: Longs
    counts: Ints  # [block, digit]
    totals: Ints  # [digit]
    size: int
    blocks: int
    digits: int
    shift: int


@inline
def _angle(angles: Angles, index: int) -> float:
    at = angles.origin + (index << angles.split)
    return read_real(angles.numbers, at) + (read_real(angles.numbers, at + 1) if angles.split else 0.0)


@inline
def _place(args: Placing, index: int) -> complex:
    theta, phi = _angle(args.theta, index), _angle(args.phi, index)
    if not (-POLE_ROUNDING <= theta <= math.pi + POLE_ROUNDING and abs(phi) < math.inf):
        return complex(math.nan, math.nan)
    cells_per_radian, columns, lead = args.rings / math.pi, 2.0 * args.rings, 1 - 0.5 * args.width
    column = phi * cells_per_radian + lead
    column -= columns * ((column / columns + ROUNDER) - ROUNDER)
    column += columns if column < 0 else 0.0
    row = min(max(theta, 0.0), math.pi) * cells_per_radian + (lead + HALO - 0.5)
    return complex(row, column if 0 <= column < columns else 0.0)


@inline
def label_point(args: Placing, index: int, _row: int, _layer: int) -> None:
    place = _place(args, index)
    tile = (cell_of(place.real) >> TILE_LOG2 << DIGIT_BITS) + (cell_of(place.imag) >> TILE_LOG2)
    args.points.entries[index] = (tile << INDEX_BITS) + index


@inline
def place_point(args: Placing, point: int, _row: int, _layer: int) -> None:
    store(args.points.places, point, _place(args, args.points.entries[point] & ((1 << INDEX_BITS) - 1)))


@inline
def _digit(args: Pass, entry: int) -> int:
    return (entry >> args.shift) & ((1 << DIGIT_BITS) - 1)


@inline
def count_block(args: Pass, block: int, _row: int, _layer: int) -> None:
    counts = advance(args.counts, block * args.digits)
    for digit in range(args.digits):
        counts[digit] = 0
    for point in range(block * BLOCK, min((block + 1) * BLOCK, args.size)):
        counts[_digit(args, args.source[point])] += 1


@inline
def _running_sums(counts: Ints, size: int, stride: int) -> int:
    """Replace each count by the sum of those before it."""
    total = 0
    for index in range(size):
        count = counts[index * stride]
        counts[index * stride] = total
        total += count
    return total


@inline
def sum_blocks(args: Pass, digit: int, _row: int, _layer: int) -> None:
    args.totals[digit] = _running_sums(advance(args.counts, digit), args.blocks, args.digits)


@inline
def sum_digits(args: Pass, _column: int, _row: int, _layer: int) -> None:
    _running_sums(args.totals, args.digits, 1)


@inline
def move_block(args: Pass, block: int, _row: int, _layer: int) -> None:
    counts = advance(args.counts, block * args.digits)
    for point in range(block * BLOCK, min((block + 1) * BLOCK, args.size)):
        entry = args.source[point]
        digit = _digit(args, entry)
        args.target[args.totals[digit] + counts[digit]] = entry
        counts[digit] += 1


@inline
def find_start(points: Sorted, column: int, row: int, _layer: int) -> None:
    lowest, low, high = ((row << DIGIT_BITS) + column) << INDEX_BITS, 0, points.size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if points.entries[middle] < lowest else (low, middle)
    points.starts[row * points.tiles_across + column] = low
