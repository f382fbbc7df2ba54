"""How the GPU cuts each line into pieces, and the passes of each piece's FFT."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from numbasht._grids import Integers
from numbasht._tables.lines import column
from numbasht.kernels.cuda.fft import FORWARD, TRANSPOSED, TURN, cell
from numbasht.kernels.cuda.rings import Piece
from numbasht.kernels.modes import LINE_FIELDS

_MOST_SPLITS = 8  # each piece reads the whole line


@cache
def radices(size: int) -> tuple[int, ...] | None:
    """The passes of a plain FFT, ending with those of radix 8, or None if `size` has a prime above 5."""
    factors = []
    for prime in 5, 3:
        while size % prime == 0:
            factors.append(prime)
            size //= prime
    if size & (size - 1):
        return None
    eights, rest = divmod(size.bit_length() - 1, 3)
    return (*factors, *([1 << rest] if rest else []), *[8] * eights)


def fft_size(bins: int, most: float = math.inf) -> int:
    """`bins` itself, or the cheapest convolution for it, of at most `most` points if there is one."""
    if radices(bins) is not None:
        return bins
    sizes = [odd << max(3, ((2 * bins - 2) // odd).bit_length()) for odd in (1, 3, 5)]
    return min(sizes, key=lambda size: (size > most, size * (len(radices(size) or ()) + 1)))


def split(length: int, preferred: int, most: int) -> tuple[int, int]:
    """The fewest pieces whose FFT has `preferred` points at most, or else `most`; and that FFT's size."""
    for limit in preferred, most:
        for splits in range(1, _MOST_SPLITS + 1):
            if length % splits == 0 and (size := fft_size(length // splits, limit)) <= limit:
                return splits, size
    return 1, fft_size(length)


class FftTable:
    """`pieces` has a Line and a Piece in each row, largest FFT first. `chirps` has one for each spectrum."""

    def __init__(self, lines: Integers, preferred: int, most: int) -> None:
        self._passes: list[tuple[int, int, int, int]] = []
        self._roots, self._cells = [np.ones(1, complex)], [np.zeros(1, np.int64)]
        self._roots_at: dict[tuple[int, int], int] = {}
        self._passes_at: dict[tuple[int, bool], int] = {}
        self._table_at: dict[int, int] = {}
        self.spectrum_points = 0
        lengths, kind = np.unique(column(lines, "length"), return_inverse=True)
        kinds = np.array([self._piece(*split(n, preferred, most), n) for n in lengths.tolist()])
        splits = kinds[kind, Piece._fields.index("splits")]
        pieces = np.repeat(np.hstack([lines, kinds[kind]]), splits, axis=0)
        self.field(pieces, "residue")[:] = np.arange(len(pieces)) - np.repeat(
            np.cumsum(splits) - splits, splits
        )
        self.pieces: Integers = pieces[np.argsort(-self.field(pieces, "size"), kind="stable")]
        chirped = self.pieces[self.field(self.pieces, "size") != self.field(self.pieces, "bins")]
        self.chirps: Integers = chirped[
            np.sort(np.unique(self.field(chirped, "table"), return_index=True)[1])
        ]
        self.passes = np.array(self._passes, np.int64)
        self.roots, self.cells = (
            np.concatenate(self._roots),
            np.concatenate(self._cells).astype(np.int32),
        )

    @staticmethod
    def field(pieces: Integers, name: str) -> Integers:
        return pieces[:, LINE_FIELDS + Piece._fields.index(name)]

    def _piece(self, splits: int, size: int, length: int) -> Piece:
        bins = length // splits
        key = bins if size == bins else -(bins + (size << 20))
        if key not in self._table_at:
            if size == bins:
                self._table_at[key] = sum(map(len, self._cells))
                self._cells.append(np.array([cell(at) for at in _scrambled_positions(size).tolist()]))
            else:
                self._table_at[key] = self.spectrum_points
                self.spectrum_points += size
        passes = self._schedule(size, size != bins), self._schedule(size, False)
        return Piece(0, splits, bins, size, *passes, self._table_at[key])

    def _schedule(self, size: int, convolution: bool) -> int:
        if (size, convolution) not in self._passes_at:
            self._passes_at[size, convolution] = 4 * len(self._passes)
            passes = [(radix, stride, self._twiddles(radix, stride)) for radix, stride in _strides(size)]
            kinds = [FORWARD] * len(passes)
            if convolution:
                kinds = [*kinds[:-1], TURN, *[TRANSPOSED] * (len(passes) - 1)]
                passes += passes[-2::-1]
            self._passes += [(*step, kind) for step, kind in zip(passes, kinds, strict=True)]
            self._passes.append((0, 0, 0, 0))
        return self._passes_at[size, convolution]

    def _twiddles(self, radix: int, stride: int) -> int:
        if (radix, stride) not in self._roots_at:
            self._roots_at[radix, stride] = sum(map(len, self._roots))
            self._roots.append(np.exp(2j * np.pi * np.arange(stride) / (radix * stride)))
        return self._roots_at[radix, stride]


def _strides(size: int) -> list[tuple[int, int]]:
    factors = radices(size) or ()
    return [(radix, math.prod(factors[index + 1 :])) for index, radix in enumerate(factors)]


def _scrambled_positions(size: int) -> Integers:
    positions, rest = np.zeros(size, np.int64), np.arange(size)
    for radix, stride in _strides(size):
        positions += rest % radix * stride
        rest //= radix
    return positions
