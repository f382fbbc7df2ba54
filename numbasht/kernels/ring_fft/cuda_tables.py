"""How a GPU cuts each line into pieces, rows and passes, and the tables that tell its kernel so.

`cuda_pieces.py` explains those divisions. The choice among them comes from a rough model of their cost.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from numbasht._geometry.rings import Integers
from numbasht._memo import memoised
from numbasht.kernels.ring_fft.common import LINE_FIELDS
from numbasht.kernels.ring_fft.cuda_passes import (
    MIDDLE,
    MIDDLE_RADIX,
    NO_TWIDDLES,
    PASS_FIELDS,
    RADICES,
    TWIDDLES_BY_OFFSET,
    TWIDDLES_BY_SPAN,
    Padding,
    Pass,
    reciprocal,
)
from numbasht.kernels.ring_fft.tables import Concatenation, column, roots_of_unity

FEWEST_CELLS = 24  # the shortest convolution, with its padding
_MOST_SPLITS = 8  # of a convolution, as each piece reads the whole line
_CACHED_SIZES = 1 << 15

# These are costs for each point, in units where a pass costs about 1.
_READING_COST = 0.7  # for each piece that reads the point from global memory
_STAGING_COST = 1.5  # of the way into shared memory and out again
_FOUR_ROWS_COST = 0.5  # of the pass of radix 4 that is made on the way in
_SUMMING_COST = 1.5  # of adding one part of a convolution to the earlier ones


class Piece(NamedTuple):
    """One of the independent transforms into which a line of splits × rows × bins points is cut."""

    residue: int  # the piece makes the line's results residue, residue + splits, …
    splits: int
    rows: int  # 1 or 4
    bins: int  # the length of each row's transform
    size: int  # of each row's FFT: `bins` if it is direct, and anything else if it is a convolution
    parts: int  # the convolution has size × parts points, and runs one part at a time
    pitch: int  # this and the next two are the `Padding`
    last_radix_reciprocal: int
    first_stride_reciprocal: int
    passes: int  # an offset into the table of passes
    table: int  # an offset into the chirps for a convolution, or else into the results' cells
    aliases: int  # the most orders that fall on one of the piece's rows × bins points
    wraps: int  # the least w for which the order -w × rows × bins lies below all the line's orders


PIECE_FIELDS = LINE_FIELDS + len(Piece._fields)  # a row of the table has a `Line` and then a `Piece`


class Factoring(NamedTuple):
    """The fields of `Piece` that say how a line is cut."""

    splits: int
    rows: int
    bins: int
    size: int
    parts: int


@memoised(_CACHED_SIZES, weighed=False)
def _cheapest_radices(size: int) -> tuple[float, tuple[int, ...]]:
    """Return the least cost of an FFT and its radices. `size` must have no prime above 5."""
    if size == 1:
        return 0.0, ()
    options = []
    for radix in RADICES:
        if size % radix == 0:
            cost, others = _cheapest_radices(size // radix)
            options.append((cost + 0.8 + 1.5 / radix, (radix, *others)))
    return min(options)


def _has_direct_fft(size: int) -> bool:
    """Return whether `size` has no prime above 5, and so divides a high power of 2 × 3 × 5."""
    return pow(30, size.bit_length(), size) == 0


@memoised(_CACHED_SIZES, weighed=False)
def _radices(size: int) -> tuple[int, ...]:
    """Return the radices in the order of the passes. The last one is the best for the memory's banks."""
    if size % MIDDLE_RADIX == 0:
        return *sorted(_cheapest_radices(size // MIDDLE_RADIX)[1], reverse=True), MIDDLE_RADIX
    radices = sorted(_cheapest_radices(size)[1], key=lambda radix: (radix % 2, radix))
    return *sorted(radices[:-1], reverse=True), *radices[-1:]


@memoised(_CACHED_SIZES, weighed=False)
def _cost_of_passes(size: int) -> float:
    return sum(0.8 + 1.5 / radix for radix in _radices(size))


@memoised(_CACHED_SIZES, weighed=False)
def _padding(size: int, rows: int, is_convolution: bool) -> Padding:
    """Add spare cells wherever neighbouring threads would otherwise be an even number of cells apart.

    That happens in the last pass, and when they read neighbouring results: those of a direct FFT lie a first
    stride apart, and those of four rows a pitch apart.
    """
    radices = _radices(size) or (1,)
    first_radix, last_radix = radices[0], radices[-1]
    pitch = size
    last_radix_reciprocal = first_stride_reciprocal = 0
    if last_radix % 2 == 0:
        pitch += size // last_radix
        last_radix_reciprocal = reciprocal(last_radix)
    if not is_convolution and pitch // first_radix % 2 == 0 and first_radix < size:
        pitch += first_radix
        first_stride_reciprocal = reciprocal(size // first_radix)
    if rows > 1:
        pitch += (2 - pitch) % 4
    return Padding(pitch, last_radix_reciprocal, first_stride_reciprocal)


@memoised(64)
def _convolution_sizes(cells: int, rows: int) -> tuple[list[int], list[int]]:
    """Return the sizes of convolution that fit in `cells`, and for each the cheapest that is no smaller."""
    sizes = [
        size
        for size in range(MIDDLE_RADIX, cells // rows + 1, MIDDLE_RADIX)
        if _has_direct_fft(size) and rows * _padding(size, rows, True).pitch <= cells
    ]
    cheapest = [
        min(sizes[start:], key=lambda size: size * (_cost_of_passes(size) + 0.2))
        for start in range(len(sizes))
    ]
    return sizes, cheapest


def _costed_factoring(points: int, splits: int, rows: int, cells: int) -> tuple[float, Factoring] | None:
    """Return the cost for each point and the factoring of a piece of `points`, or None if it does not fit."""
    bins = points // rows
    moving_cost = _STAGING_COST + _READING_COST * splits + _FOUR_ROWS_COST * (rows > 1)
    if _has_direct_fft(bins):
        if bins > cells or rows * _padding(bins, rows, False).pitch > cells:
            return None
        return moving_cost + _cost_of_passes(bins), Factoring(splits, rows, bins, bins, 1)
    sizes, cheapest = _convolution_sizes(cells, rows)
    if not sizes:
        return None
    lags = 2 * bins - 1
    parts = -(-lags // sizes[-1])
    size = cheapest[bisect_left(sizes, lags / parts)]
    cost = parts * (moving_cost + 2 * _cost_of_passes(size) * size / bins) + _SUMMING_COST * (parts - 1)
    return cost, Factoring(splits, rows, bins, size, parts)


@memoised(_CACHED_SIZES, weighed=False)
def factoring_of(length: int, cells: int) -> Factoring:
    """Return the cheapest way to transform a line in so many cells of shared memory."""
    options: list[tuple[float, Factoring]] = []
    for splits in range(1, length + 1):
        if options and (splits > _MOST_SPLITS or min(options)[1].parts == 1):
            break
        if length % splits == 0:
            points = length // splits
            # Four rows share one chirp's spectrum, which is a quarter as long as the whole line's.
            for rows in 1, 4:
                if points % rows == 0 and (option := _costed_factoring(points, splits, rows, cells)):
                    options.append(option)
    return min(options)[1]


class PieceTable:
    """The tables of a GPU's FFTs, for blocks that have at most `cells` complex numbers of shared memory."""

    def __init__(self, lines: Integers, cells: int) -> None:
        self._passes = Concatenation(np.int64)
        self._roots = Concatenation(complex)
        self._result_cells = Concatenation(np.int32)
        self._pass_offsets: dict[tuple[int, int, bool], int] = {}
        self._root_offsets: dict[tuple[int, tuple[int, ...]], int] = {}
        self._table_offsets: dict[tuple[int, int, int], int] = {}
        self.chirp_points = 0  # the size of the table of chirps and spectra, which a kernel fills
        self.pieces = self._cut_lines(lines, cells)  # [piece, PIECE_FIELDS], largest first
        self.chirp_pieces = self._one_piece_for_each_chirp()
        self.passes = self._passes.joined().astype(np.uint32)
        self.roots = self._roots.joined()
        self.result_cells = self._result_cells.joined()

    def _cut_lines(self, lines: Integers, cells: int) -> Integers:
        lengths, length_numbers = np.unique(column(lines, "length"), return_inverse=True)
        templates = np.array([self._piece(factoring_of(length, cells)) for length in lengths.tolist()])
        pieces = np.hstack([lines, templates[length_numbers]])
        splits = field(pieces, "splits")
        pieces = np.repeat(pieces, splits, axis=0)
        field(pieces, "residue")[:] = np.arange(len(pieces)) - np.repeat(np.cumsum(splits) - splits, splits)
        points = field(pieces, "rows") * field(pieces, "bins")
        limits = column(pieces, "limit")
        field(pieces, "aliases")[:] = 2 * limits // points + 1
        field(pieces, "wraps")[:] = limits // points + 1
        return pieces[np.argsort(-cells_of(pieces), kind="stable")]

    def _one_piece_for_each_chirp(self) -> Integers:
        """Return the pieces that `fill_chirp` runs on. They have only the forward passes."""
        convolutions = self.pieces[field(self.pieces, "size") != field(self.pieces, "bins")]
        _, first_of_each = np.unique(field(convolutions, "table"), return_index=True)
        pieces = convolutions[np.sort(first_of_each)]
        field(pieces, "passes")[:] = [
            self._pass_offset(size, _padding(size, 1, True), and_back=False)
            for size in field(pieces, "size").tolist()
        ]
        return pieces

    def _piece(self, factoring: Factoring) -> Piece:
        """Return the fields that depend on a line's length alone. The others are zero."""
        _, rows, bins, size, parts = factoring
        is_convolution = size != bins
        padding = _padding(size, rows, is_convolution)
        if (bins, size, parts) not in self._table_offsets:
            if is_convolution:
                self._table_offsets[bins, size, parts] = self.chirp_points
                self.chirp_points += bins + parts * size
            else:
                result_cells = _cells_of_entries(padding, _digit_reversal(_radices(size)))
                self._table_offsets[bins, size, parts] = self._result_cells.add(result_cells)
        passes = self._pass_offset(size, padding, and_back=is_convolution)
        return Piece(0, *factoring, *padding, passes, self._table_offsets[bins, size, parts], 0, 0)

    def _pass_offset(self, size: int, padding: Padding, and_back: bool) -> int:
        """Return where an FFT's passes start in their table. With `and_back`, they make a convolution."""
        key = size, padding.first_stride_reciprocal, and_back
        if key not in self._pass_offsets:
            radices = _radices(size)
            forward, backward = [], []
            for number, radix in enumerate(radices):
                spans = math.prod(radices[:number])
                stride = math.prod(radices[number + 1 :])
                butterflies = size // radix
                cell_stride = int(_cells_of_entries(padding, np.array(stride)))
                geometry = butterflies, reciprocal(butterflies), stride, reciprocal(stride), cell_stride
                kind = TWIDDLES_BY_OFFSET if stride > 1 else NO_TWIDDLES
                forward.append(Pass(radix, kind, *geometry, self._root_offset(radix * stride, (stride,))))
                if and_back:
                    kind = MIDDLE if stride == 1 else TWIDDLES_BY_SPAN if spans > 1 else NO_TWIDDLES
                    roots = self._root_offset(radix * spans, radices[:number])
                    backward.append(Pass(radix, kind, *geometry, roots))
            passes = forward[:-1] + backward[::-1] if and_back else forward
            self._pass_offsets[key] = self._passes.add(np.array([*passes, [0] * PASS_FIELDS]))
        return self._pass_offsets[key]

    def _root_offset(self, size: int, radices: tuple[int, ...]) -> int:
        """Return where w = exp(2πi k / size) and w⁴ start in the table of roots.

        The values of k are in the order in which passes with these radices leave their results.
        """
        if (size, radices) not in self._root_offsets:
            numerators = np.outer(_digit_reversal(radices[::-1]), [2, 8])
            self._root_offsets[size, radices] = self._roots.add(roots_of_unity(numerators, size))
        return self._root_offsets[size, radices]


def _cells_of_entries(padding: Padding, index: Integers) -> Integers:
    """Return what the kernel's `cell_of` gives, for an array of entries."""
    after_butterflies = index + ((index + 1) * padding.last_radix_reciprocal >> 32)
    return after_butterflies + ((index + 1) * padding.first_stride_reciprocal >> 32)


def _digit_reversal(radices: tuple[int, ...]) -> Integers:
    """Return the entry at which passes with these radices leave each result."""
    return np.arange(math.prod(radices)).reshape(radices).T.ravel()


def field(pieces: Integers, name: str) -> Integers:
    """Return a view of one field of `Piece` for every row of a table."""
    return pieces[:, LINE_FIELDS + Piece._fields.index(name)]


def cells_of(pieces: Integers) -> Integers:
    """Return the shared memory that each piece needs for one map, in complex numbers."""
    return field(pieces, "rows") * field(pieces, "pitch")
