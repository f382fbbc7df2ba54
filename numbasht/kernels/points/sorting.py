"""A chunk of points in order of their entries, by a counting sort on one digit after another.

The sort is stable, and each block of points has counts of its own, so the order is always the same.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht._compiler.binding import Memory
from numbasht._compiler.language import Ints, Longs, inline
from numbasht._geometry.points import HALO
from numbasht.kernels.angles import ROUNDER
from numbasht.kernels.arrays import Numbers, read_real, write_complex
from numbasht.kernels.points.common import TILE, Sorted, column_of, entry_of, index_of, row_of

BLOCK = 2048
POLE_ROUNDING = 1e-7  # how far past a pole still counts as on it; π in single precision is 9e-8 too large


class Angles(NamedTuple):
    numbers: Numbers
    origin: int
    split: int  # 1 if each is the sum of two neighbouring numbers


class Placing(NamedTuple):
    """Always in double precision, as a cell may be 2e-5 radians wide."""

    theta: Angles
    phi: Angles
    entries: Longs
    offsets: Numbers
    rings: int
    width: int


class Digits(NamedTuple):
    """How a device sorts."""

    first_bit: int  # those of an entry below it stay in the order of the points
    most_bits: int


class SortingPass(NamedTuple):
    source: Longs
    target: Longs
    counts: Ints  # [block, digit]
    totals: Ints  # [digit + 1]
    size: int
    blocks: int
    digits: int
    shift: int
    bits: int


def over_totals(args: SortingPass) -> SortingPass:
    """The digits' totals are summed as one digit's counts are."""
    spare = Memory(args.totals.address + 4 * args.digits, 0, args.totals)
    return args._replace(counts=args.totals, totals=spare, blocks=args.digits, digits=1)


@inline
def _angle(angles: Angles, index: int) -> float:
    at = angles.origin + (index << angles.split)
    return read_real(angles.numbers, at) + (read_real(angles.numbers, at + 1) if angles.split else 0.0)


@inline
def _place(args: Placing, index: int) -> complex:
    """A point's position among the cells, less half the kernel's width."""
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
def _cell_of(place: float) -> int:
    return int(place) if place >= 0 else 0


@inline
def label_point(args: Placing, index: int, _row: int, _layer: int) -> None:
    place = _place(args, index)
    args.entries[index] = entry_of(_cell_of(place.real), _cell_of(place.imag), index)


@inline
def place_point(args: Placing, point: int, _row: int, _layer: int) -> None:
    entry = args.entries[point]
    place = _place(args, index_of(entry))
    down, along = place.real - row_of(entry), place.imag - column_of(entry)
    write_complex(args.offsets, point, complex(2 * down - 1, 2 * along - 1))


@inline
def digit_of(args: SortingPass, entry: int) -> int:
    return (entry >> args.shift) & ((1 << args.bits) - 1)


@inline
def running_sums(counts: Ints, size: int, stride: int, total: int) -> int:
    """Replace each count by `total` and the sum of those before it."""
    for index in range(size):
        count = counts[index * stride]
        counts[index * stride] = total
        total += count
    return total


@inline
def find_start(points: Sorted, column: int, row: int, _layer: int) -> None:
    lowest, low, high = entry_of(row * TILE, column * TILE, 0), 0, points.size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if points.entries[middle] < lowest else (low, middle)
    points.starts[row * points.tiles_across + column] = low
