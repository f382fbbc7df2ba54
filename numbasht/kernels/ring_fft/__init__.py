"""The ring FFTs, which take the Fourier modes of each ring to its pixels, or for the adjoint, back.

They also sum the orders that alias on a short ring, and shift the phase to the ring's first pixel. A ring
whose length has a prime factor above 5 is transformed as a convolution, by Bluestein's method.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.rings import Integers
from numbasht.kernels.angles import exact_angle
from numbasht.kernels.arrays import Numbers
from numbasht.kernels.healpix import regrading
from numbasht.kernels.healpix.geometry import pixelisation
from numbasht.kernels.legendre import Rings
from numbasht.kernels.ring_fft import cpu, cuda
from numbasht.kernels.ring_fft.common import (
    Cut,
    LineFfts,
    LinePixels,
    ModeRows,
    ModesOfLines,
    PhaseShift,
    clear_cut,
    restore_order_zero,
    shift_phases,
)
from numbasht.kernels.ring_fft.tables import residual_longitudes, ring_lines


def line_ffts(backend: Backend, lines: Integers) -> LineFfts:
    """Build the tables for the FFTs of these lines, and return the function that gives their launches."""
    return backend.select(cpu=cpu, cuda=cuda).line_ffts(backend, lines)


def scratch_bytes(backend: Backend, longest_line: int) -> int:
    """Estimate what the FFTs add to the workspace."""
    return backend.select(cpu=cpu, cuda=cuda).scratch_bytes(backend, longest_line)


class PixelRings(Rings):
    """Rings that hold a grid's pixels, and so have FFTs as well as a Legendre product."""

    def fft_table_bytes(self) -> int:
        """Estimate the size of the FFTs' tables, or return 0 if they exist already.

        Each length of ring has its chirp's spectrum, and on a CPU its phases too.
        """
        if "_ffts" in vars(self):
            return 0
        bytes_per_pixel = 64 if self.backend.ordinal is None else 24  # at the peak, if no ring can be split
        # `np.unique` would make a first call wait for the import of `numpy.ma`.
        lengths = set(self.problem.grid.lengths[self.table.rings[:, 0]].tolist())
        return bytes_per_pixel * int(sum(lengths))

    @cached_property
    def _lines(self) -> Integers:
        return ring_lines(self.problem, self.table)

    @cached_property
    def _uploaded_lines(self) -> Memory:
        return self.backend.upload(self._lines)

    @cached_property
    def _ffts(self) -> LineFfts:
        return line_ffts(self.backend, self._lines)

    def _mode_rows(self, ring_modes: Memory) -> ModeRows:
        return ModeRows(ring_modes, self.table.half_width, self.table.channel_size * self.problem.signs)

    @cached_property
    def _phase_tables(self) -> tuple[Memory, Memory, Memory, int] | None:
        """The tables of a `PhaseShift` and their length, or None if the FFTs allow for every ring's φ₀."""
        longitudes = residual_longitudes(self.problem, self._lines)
        needs_shift = longitudes != 0
        if not needs_shift.any():
            return None
        angles = np.array([exact_angle(angle, 0.0, 0) for angle in longitudes[needs_shift].tolist()])
        lines = self.backend.upload(self._lines[needs_shift])
        fixed_angles = self.backend.upload(angles.real.astype(np.int64))
        remainders = self.backend.upload(angles.imag)
        return lines, fixed_angles, remainders, len(angles)

    def _align_modes(self, ring_modes: Memory, maps: int, adjoint: bool) -> list[Launch]:
        """Return the launches that adjust the modes for rings that run westward or start at any longitude."""
        mode_rows = self._mode_rows(ring_modes)
        launches = []
        if self.problem.grid.westward and not (adjoint or self.problem.real):
            all_lines = ModesOfLines(self._uploaded_lines, mode_rows)
            launches.append(self.backend.each(restore_order_zero, all_lines, (len(self._lines), 1, maps)))
        if self._phase_tables is not None:
            lines, fixed_angles, remainders, count = self._phase_tables
            shift = PhaseShift(lines, fixed_angles, remainders, mode_rows, adjoint)
            launches.append(self.backend.each(shift_phases, shift, (self.problem.mmax + 1, count, maps)))
        return launches

    def fft(
        self, ring_modes: Memory, f: Numbers, maps: int, adjoint: bool, skip_unseen: bool, cut: range
    ) -> list[Launch]:
        """Return the launches from the ring modes to the maps `f`, in RING order, or for the adjoint, back.

        The rings in `cut` count as zero.
        """
        map_stride = self.problem.signs * self.problem.grid.extent
        pixels = LinePixels(f, self.problem.interleaved, map_stride, skip_unseen, self._cut(cut))
        ffts = self._ffts(self._mode_rows(ring_modes), pixels, maps, adjoint)
        if cut and not adjoint:
            box = pixels.cut.length, self.problem.signs, maps
            ffts = [*ffts, self.backend.each(clear_cut, pixels, box)]
        alignment = self._align_modes(ring_modes, maps, adjoint)
        return ffts + alignment if adjoint else alignment + ffts

    def _cut(self, rings: range) -> Cut:
        grid = self.problem.grid
        first_pixel = int(grid.lengths[: rings.start].sum())
        end_pixel = int(grid.lengths[: rings.stop].sum())
        first_imaginary = first_pixel if self.problem.real else first_pixel + grid.size
        return Cut(first_pixel, first_imaginary, end_pixel - first_pixel)

    def reorder(self, source: Numbers, target: Numbers, maps: int, to_ring: bool) -> Launch:
        """Return the launch that copies HEALPix maps from NESTED to RING order, or the other way."""
        space = self.problem.maps
        nside = self.problem.grid.nside or 1
        source_maps = regrading.PixelMaps(source, pixelisation(nside, nest=to_ring))
        target_maps = regrading.PixelMaps(target, pixelisation(nside, nest=not to_ring))
        fields = maps * space.size // self.problem.grid.size
        return regrading.copy_launch(self.backend, source_maps, target_maps, fields, 1 + space.is_complex)
