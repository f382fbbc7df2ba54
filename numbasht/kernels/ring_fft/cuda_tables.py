"""How the GPU cuts each line into pieces and rows, and the tables of their passes."""

from __future__ import annotations

import math
from bisect import bisect_left
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from numbasht._geometry.rings import Integers
from numbasht.kernels.ring_fft.common import LINE_FIELDS
from numbasht.kernels.ring_fft.cuda_passes import (
    ABOVE,
    BARE,
    PASS_FIELDS,
    RADICES,
    TURN,
    TURN_RADIX,
    WITHIN,
    Padding,
    Pass,
    reciprocal,
)
from numbasht.kernels.ring_fft.cuda_pieces import Piece
from numbasht.kernels.ring_fft.tables import Store, column, half_turns

FEWEST_CELLS = 24  # the shortest convolution, with its padding
_MOST_SPLITS = 8  # of a convolution, as each piece reads the whole line
# Costs for each point, where a pass has about 1.
_READING, _STAGING, _FIRST_PASS, _SUMMING = 0.7, 1.5, 0.5, 1.5


@cache
def _factors(size: int) -> tuple[float, tuple[int, ...]]:
    """The cheapest radices, and their cost, which is infinite if `size` has a prime above 5."""
    if size == 1:
        return 0.0, ()
    options = [
        (_factors(size // radix)[0] + 0.8 + 1.5 / radix, (radix, *_factors(size // radix)[1]))
        for radix in RADICES
        if size % radix == 0
    ]
    return min(options, default=(math.inf, ()))


@cache
def _radices(size: int) -> tuple[int, ...]:
    """The last is the one whose padding leaves the fewest conflicts between banks."""
    if size % TURN_RADIX == 0:
        return *sorted(_factors(size // TURN_RADIX)[1], reverse=True), TURN_RADIX
    radices = sorted(_factors(size)[1], key=lambda radix: (radix % 2, radix))
    return *sorted(radices[:-1], reverse=True), *radices[-1:]


@cache
def _cost(size: int) -> float:
    return sum(0.8 + 1.5 / radix for radix in _radices(size))


class Shape(NamedTuple):
    splits: int
    rows: int
    bins: int
    size: int
    parts: int


@cache
def _padding(size: int, rows: int, chirped: bool) -> Padding:
    """Neighbouring results of a plain FFT lie a first stride apart, and those of four rows a pitch."""
    first, *_, last = (_radices(size) or (1,)) * 2
    cells, per_group, per_stride = size, 0, 0
    if last % 2 == 0:
        cells, per_group = cells + size // last, reciprocal(last)
    if not chirped and cells // first % 2 == 0 and first < size:
        cells, per_stride = cells + first, reciprocal(size // first)
    return Padding(cells + (2 - cells) % 4 * (rows > 1), per_group, per_stride)


def _cells(shape: Shape) -> int:
    return shape.rows * _padding(shape.size, shape.rows, shape.size != shape.bins).pitch


@cache
def _convolutions(cells: int, rows: int) -> tuple[list[int], list[int]]:
    """The sizes that fit, and for each the cheapest that is no smaller."""
    sizes = [
        size
        for size in range(TURN_RADIX, cells // rows + 1, TURN_RADIX)
        if _factors(size)[0] < math.inf and rows * _padding(size, rows, True).pitch <= cells
    ]
    cheapest = [min(sizes[at:], key=lambda size: size * (_cost(size) + 0.2)) for at in range(len(sizes))]
    return sizes, cheapest


def _shaped(points: int, splits: int, rows: int, cells: int) -> tuple[float, Shape] | None:
    """The cost for each point of a line with pieces of so many points, if they fit."""
    bins, staging = points // rows, _STAGING + _READING * splits + _FIRST_PASS * (rows > 1)
    if _factors(bins)[0] < math.inf:
        shape = Shape(splits, rows, bins, bins, 1)
        return (staging + _cost(bins), shape) if bins <= cells and _cells(shape) <= cells else None
    sizes, cheapest = _convolutions(cells, rows)
    if not sizes:
        return None
    parts = -(-(2 * bins - 1) // sizes[-1])
    size = cheapest[bisect_left(sizes, (2 * bins - 1) / parts)]
    cost = parts * (staging + 2 * _cost(size) * size / bins) + _SUMMING * (parts - 1)
    return cost, Shape(splits, rows, bins, size, parts)


@lru_cache(1 << 15)
def shape_of(length: int, cells: int) -> Shape:
    """The cheapest way to transform a line in so many cells of shared memory."""
    options: list[tuple[float, Shape]] = []
    for splits in range(1, length + 1):
        if options and (splits > _MOST_SPLITS or min(options)[1].parts == 1):
            break
        if length % splits == 0:
            points = length // splits
            own = (_shaped(points, splits, rows, cells) for rows in (1, 4) if points % rows == 0)
            # Four rows share a chirp's spectrum, which is a quarter as long as the whole line's.
            options += filter(None, own)
    return min(options)[1]


class PieceTable:
    """`pieces` has a Line and a Piece in each row, largest first. `chirps` has one for each spectrum."""

    def __init__(self, lines: Integers, cells: int) -> None:
        self._passes, self._roots, self._cells = Store(np.int64), Store(complex), Store(np.int32)
        self._passes_at: dict[tuple[int, int, bool], int] = {}
        self._roots_at: dict[tuple[int, tuple[int, ...]], int] = {}
        self._table_at: dict[tuple[int, int, int], int] = {}
        self.chirp_points = 0
        lengths, kind = np.unique(column(lines, "length"), return_inverse=True)
        kinds = np.array([self._piece(shape_of(length, cells)) for length in lengths.tolist()])
        splits = kinds[kind, Piece._fields.index("splits")]
        pieces = np.repeat(np.hstack([lines, kinds[kind]]), splits, axis=0)
        field(pieces, "residue")[:] = np.arange(len(pieces)) - np.repeat(np.cumsum(splits) - splits, splits)
        points, limits = field(pieces, "rows") * field(pieces, "bins"), column(pieces, "limit")
        field(pieces, "aliases")[:], field(pieces, "wraps")[:] = (
            2 * limits // points + 1,
            limits // points + 1,
        )
        self.pieces: Integers = pieces[np.argsort(-cells_of(pieces), kind="stable")]
        chirped = self.pieces[field(self.pieces, "size") != field(self.pieces, "bins")]
        self.chirps: Integers = chirped[np.sort(np.unique(field(chirped, "table"), return_index=True)[1])]
        field(self.chirps, "passes")[:] = [
            self._schedule(size, _padding(size, 1, True), False)
            for size in field(self.chirps, "size").tolist()
        ]
        self.passes = self._passes.joined().astype(np.uint32)
        self.roots, self.cells = self._roots.joined(), self._cells.joined()

    def _piece(self, shape: Shape) -> Piece:
        _, rows, bins, size, parts = shape
        chirped = size != bins
        padding = _padding(size, rows, chirped)
        if (bins, size, parts) not in self._table_at:
            self._table_at[bins, size, parts] = (
                self.chirp_points if chirped else self._cells.add(_cell(padding, _scrambled(_radices(size))))
            )
            self.chirp_points += chirped * (bins + parts * size)
        return Piece(
            0,
            *shape,
            *padding,
            self._schedule(size, padding, chirped),
            self._table_at[bins, size, parts],
            0,
            0,
        )

    def _schedule(self, size: int, padding: Padding, there_and_back: bool) -> int:
        key = size, padding.per_stride, there_and_back
        if key not in self._passes_at:
            radices, there, back = _radices(size), [], []
            for done, radix in enumerate(radices):
                above, stride = math.prod(radices[:done]), math.prod(radices[done + 1 :])
                sizes = size // radix, reciprocal(size // radix), stride, reciprocal(stride)
                place = *sizes, int(_cell(padding, np.array(stride)))
                roots = self._twiddles(radix * stride, (stride,))
                there.append(Pass(radix, WITHIN if stride > 1 else BARE, *place, roots))
                if there_and_back:
                    kind = TURN if stride == 1 else ABOVE if above > 1 else BARE
                    back.append(Pass(radix, kind, *place, self._twiddles(radix * above, radices[:done])))
            passes = there[:-1] + back[::-1] if there_and_back else there
            self._passes_at[key] = self._passes.add(np.array([*passes, [0] * PASS_FIELDS]))
        return self._passes_at[key]

    def _twiddles(self, size: int, radices: tuple[int, ...]) -> int:
        """The first roots of that order, as passes with these radices would leave them."""
        if (size, radices) not in self._roots_at:
            powers = np.outer(_scrambled(radices[::-1]), [2, 8])
            self._roots_at[size, radices] = self._roots.add(half_turns(powers, size))
        return self._roots_at[size, radices]


def _cell(padding: Padding, index: Integers) -> Integers:
    return index + ((index + 1) * padding.per_group >> 32) + ((index + 1) * padding.per_stride >> 32)


def _scrambled(radices: tuple[int, ...]) -> Integers:
    """Where each result lies after passes with these radices."""
    return np.arange(math.prod(radices)).reshape(radices).T.ravel()


def field(pieces: Integers, name: str) -> Integers:
    return pieces[:, LINE_FIELDS + Piece._fields.index(name)]


def cells_of(pieces: Integers) -> Integers:
    return field(pieces, "rows") * field(pieces, "pitch")
