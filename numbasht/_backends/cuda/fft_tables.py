"""How the GPU cuts each line into pieces."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from numbasht._geometry.rings import Integers
from numbasht._tables.lines import column
from numbasht._tables.passes import Schedules, Store, fft_size, scrambled_positions
from numbasht.kernels.cuda.fft import cell
from numbasht.kernels.cuda.rings import Piece
from numbasht.kernels.modes import LINE_FIELDS

_MOST_SPLITS = 8  # each piece reads the whole line


@lru_cache(1 << 15)
def split(length: int, preferred: int, most: int) -> tuple[int, int]:
    """The fewest pieces whose FFT has `preferred` points at most, or else `most`; and that FFT's size."""
    for limit in preferred, most:
        for splits in range(1, _MOST_SPLITS + 1):
            if length % splits == 0 and (size := fft_size(length // splits, limit)) <= limit:
                return splits, size
    return 1, fft_size(length)


@lru_cache(256)
def _cells(size: int) -> Integers:
    return np.array([cell(at) for at in scrambled_positions(size).tolist()])


class PieceTable:
    """`pieces` has a Line and a Piece in each row, largest FFT first. `chirps` has one for each spectrum."""

    def __init__(self, lines: Integers, preferred: int, most: int) -> None:
        self._schedules, self._cells = Schedules(every_power=False), Store(np.int32)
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
        self.passes, self.roots = self._schedules.table(), self._schedules.roots.joined()
        self.cells = self._cells.joined()

    @staticmethod
    def field(pieces: Integers, name: str) -> Integers:
        return pieces[:, LINE_FIELDS + Piece._fields.index(name)]

    def _piece(self, splits: int, size: int, length: int) -> Piece:
        bins = length // splits
        key = bins if size == bins else -(bins + (size << 20))
        if key not in self._table_at:
            if size == bins:
                self._table_at[key] = self._cells.add(_cells(size))
            else:
                self._table_at[key] = self.spectrum_points
                self.spectrum_points += size
        passes = self._schedules.offset(size, size != bins), self._schedules.offset(size, False)
        return Piece(0, splits, bins, size, *passes, self._table_at[key])
