"""The ring FFTs, which take the Fourier modes of each ring to its pixels, or for the adjoint, back.

They also fold the orders that alias on a short ring, and shift the phase to the ring's first pixel. A ring
whose length has a prime factor above 5 is transformed as a convolution.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.rings import Colatitudes as Colatitudes
from numbasht._geometry.rings import Floats as Floats
from numbasht._geometry.rings import Integers
from numbasht.kernels.angles import exact_angle
from numbasht.kernels.arrays import Numbers
from numbasht.kernels.arrays import numbers as numbers
from numbasht.kernels.healpix import nested
from numbasht.kernels.legendre import Rings
from numbasht.kernels.ring_fft import cpu, cuda
from numbasht.kernels.ring_fft.common import (
    Aliasing,
    Cut,
    LineFfts,
    LinePixels,
    ModeRows,
    Turning,
    alias_modes,
    clear_cut,
    restore_order_zero,
    turn_modes,
)
from numbasht.kernels.ring_fft.tables import column, ring_lines, turns_of


def line_ffts(backend: Backend, lines: Integers) -> LineFfts:
    """Build the tables for the FFTs of these lines, and return the function that gives their launches."""
    return backend.select(cpu=cpu, cuda=cuda).line_ffts(backend, lines)


def scratch_bytes(backend: Backend, longest_line: int) -> int:
    """Estimate what the FFTs add to the workspace."""
    return backend.select(cpu=cpu, cuda=cuda).scratch_bytes(backend, longest_line)


class PixelRings(Rings):
    """Rings that hold a grid's pixels, and so have FFTs as well as a Legendre product."""

    def fft_table_bytes(self) -> int:
        """Each length of ring has its chirp's spectrum, and on a CPU its phases too."""
        per_pixel = 64 if self.backend.ordinal is None else 24  # at the peak, and if no ring can be split
        if "_ffts" in vars(self):
            return 0
        return per_pixel * int(np.unique(self.problem.grid.lengths[self.table.rings[:, 0]]).sum())

    @cached_property
    def _lines(self) -> Integers:
        return ring_lines(self.problem, self.table)

    @cached_property
    def _ffts(self) -> LineFfts:
        return line_ffts(self.backend, self._lines)

    def _mode_rows(self, ring_modes: Memory) -> ModeRows:
        return ModeRows(ring_modes, self.table.half_width, self.table.channel_size * self.problem.signs)

    @cached_property
    def _turned_lines(self) -> tuple[Memory, Memory, Memory, int] | None:
        turned = (angles := turns_of(self.problem, self._lines)) != 0
        if not turned.any():
            return None
        exact = np.array([exact_angle(angle, 0.0, 0) for angle in angles[turned].tolist()])
        lines, ticks, rests = map(
            self.backend.upload, (self._lines[turned], exact.real.astype(np.int64), exact.imag)
        )
        return lines, ticks, rests, len(exact)

    @cached_property
    def _every_line(self) -> Memory:
        return self.backend.upload(self._lines)

    def _turn(self, ring_modes: Memory, maps: int, adjoint: bool) -> list[Launch]:
        """Between the rings' modes and those that the FFTs see, for any φ₀ and direction."""
        each, mode_rows, launches = self.backend.each, self._mode_rows(ring_modes), []
        if self.problem.grid.westward and not (adjoint or self.problem.real):
            box = len(self._lines), 1, maps
            launches.append(each(restore_order_zero, Aliasing(self._every_line, mode_rows), box))
        if self._turned_lines is not None:
            lines, ticks, rests, count = self._turned_lines
            args = Turning(lines, ticks, rests, mode_rows, adjoint)
            launches.append(each(turn_modes, args, (self.problem.mmax + 1, count, maps)))
        return launches

    def fft(
        self, ring_modes: Memory, f: Numbers, maps: int, adjoint: bool, skip_unseen: bool, cut: range
    ) -> list[Launch]:
        """`f` is in RING order."""
        map_stride = self.problem.signs * self.problem.grid.extent
        pixels = LinePixels(f, self.problem.interleaved, map_stride, skip_unseen, self._cut(cut))
        ffts = self._ffts(self._mode_rows(ring_modes), pixels, maps, adjoint)
        if cut and not adjoint:
            box = pixels.cut.length, self.problem.signs, maps
            ffts = [*ffts, self.backend.each(clear_cut, pixels, box)]
        turn = self._turn(ring_modes, maps, adjoint)
        return ffts + turn if adjoint else turn + ffts

    def _cut(self, rings: range) -> Cut:
        grid = self.problem.grid
        first, stop = (int(grid.lengths[:ring].sum()) for ring in (rings.start, rings.stop))
        return Cut(first, first + grid.size * (not self.problem.real), stop - first)

    def reorder(self, source: Numbers, target: Numbers, maps: int, to_ring: bool) -> Launch:
        space, nside = self.problem.maps, self.problem.grid.nside or 1
        args = nested.Reordering(source, target, nside.bit_length() - 1, 1 + space.is_complex, to_ring)
        box = nside * nside, 1, 12 * maps * space.size // self.problem.grid.size
        return self.backend.each(nested.reorder, args, box)

    @cached_property
    def _aliased_lines(self) -> tuple[Any, int, int]:
        aliased = self._lines[column(self._lines, "length") <= 2 * column(self._lines, "limit")]
        if len(aliased) == 0:
            return None, 0, 0
        return self.backend.upload(aliased), int(column(aliased, "length").max()), len(aliased)

    def alias(self, ring_modes: Memory, maps: int) -> list[Launch]:
        """`fft` and then its adjoint, divided by the ring's length. Most rings need nothing at all."""
        lines, longest, count = self._aliased_lines
        if not count:
            return []
        alias = self.backend.each(
            alias_modes, Aliasing(lines, self._mode_rows(ring_modes)), (longest, count, maps)
        )
        return [*self._turn(ring_modes, maps, False), alias, *self._turn(ring_modes, maps, True)]
