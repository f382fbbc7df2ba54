"""Resampling in θ, from a grid's own rings to those of the Legendre product, by the line FFTs."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Launch
from numbasht._geometry.rings import Circle, Resampling
from numbasht.kernels.arrays import numbers
from numbasht.kernels.legendre import Rings
from numbasht.kernels.legendre.tables import half_width
from numbasht.kernels.ring_change import meridians
from numbasht.kernels.ring_fft import line_ffts
from numbasht.kernels.ring_fft.common import LineFfts, LinePixels, ModeRows
from numbasht.kernels.ring_fft.tables import circle_lines, fft_size


class _RingsOnCircle:
    """A set of rings as points of a circle."""

    def __init__(self, rings: Rings, circle: Circle, band: int, scales: tuple[float, float]) -> None:
        self.rings, self.circle, self._band, self._scales = rings, circle, band, scales
        self.circle_count = rings.problem.mmax // 2 + 1

    @cached_property
    def _points(self) -> Memory:
        return self.rings.backend.upload(self.rings.table.rings)

    @cached_property
    def _ffts(self) -> LineFfts:
        return line_ffts(self.rings.backend, circle_lines(self.circle, self.circle_count, self._band))

    def to_spectra(
        self, ring_modes: Memory, circles: Memory, mode_rows: ModeRows, maps: int, adjoint: bool
    ) -> list[Launch]:
        problem, count = self.rings.problem, self.circle_count
        meridian = meridians.Meridian(
            self.rings.holding(ring_modes), self._points, self.circle.points, self.circle.shifted
        )
        args = meridians.Winding(meridian, circles, count, self.rings.groups.spins, *self._scales)
        box = count, len(self.rings.table), maps * problem.signs
        winding = self.rings.backend.each(
            meridians.unwind if adjoint else meridians.wind, args, box, transposing=True
        )
        pixels = LinePixels(numbers(circles), True, 2 * count * self.circle.points, False)
        ffts = self._ffts(mode_rows, pixels, maps * problem.signs, not adjoint)
        return [*ffts, winding] if adjoint else [winding, *ffts]


class Resampler:
    def __init__(self, coarse: Rings, fine: Rings, resampling: Resampling) -> None:
        self._problem, self._backend, self._resampling = coarse.problem, coarse.backend, resampling
        self.fine = fine
        source, target, band = resampling.source, resampling.target, resampling.band
        self._coarse = _RingsOnCircle(coarse, source, band, (1 / source.points, 1 / source.points))
        self._fine = _RingsOnCircle(fine, target, band, (0.5, 1.0))
        self._circle_bytes = (
            self._backend.complex_bytes
            * self._fine.circle_count
            * max(source.points, target.points)
            * self._problem.signs
        )
        self._spectra_size = 4 * half_width(band) * self._fine.circle_count
        self.longest_line = max(source.points, target.points, key=fft_size)
        self.map_bytes = (
            self._circle_bytes + self._backend.complex_bytes * self._spectra_size * self._problem.signs
        )

    @cached_property
    def _taper(self) -> Memory:
        return self._backend.upload(np.asarray(self._resampling.taper))

    @cached_property
    def _pole_tables(self) -> tuple[Memory, Memory]:
        rings, source = self._fine.rings.table.rings, self._resampling.source
        response = np.where(rings >= 0, self._resampling.pole_response[:, rings], 0.0)
        locations = np.full((2, 2), -1)
        for ring in np.flatnonzero(source.on_pole):
            places = np.argwhere(self._coarse.rings.table.rings == ring)
            locations[int(source.half_steps[ring] > 0)] = places[0]
        return self._backend.upload(response), self._backend.upload(locations)

    def launches(self, coarse_modes: Memory, fine_modes: Memory, maps: int, adjoint: bool) -> list[Launch]:
        problem, backend, resampling = self._problem, self._backend, self._resampling
        channels, count = maps * problem.signs, self._fine.circle_count
        circles = backend.workspace("circles", self._circle_bytes * maps)
        memory = backend.workspace("circle spectra", backend.complex_bytes * self._spectra_size * channels)
        mode_rows = ModeRows(memory, half_width(resampling.band), self._spectra_size)
        sides = [(self._coarse, coarse_modes), (self._fine, fine_modes)]
        (source, source_modes), (target, target_modes) = sides[::-1] if adjoint else sides

        launches = source.to_spectra(source_modes, circles, mode_rows, maps, adjoint=False)
        if resampling.taper is not None:
            tapering = meridians.Tapering(
                mode_rows, self._taper, resampling.gain, self._fine.rings.groups.spins
            )
            launches.append(backend.each(meridians.taper, tapering, (resampling.band + 1, count, channels)))
        elif min(resampling.source.points, resampling.target.points) % 2 == 0:
            args = meridians.Nyquist(mode_rows, resampling.band)
            launches.append(backend.each(meridians.halve_nyquist, args, (2 * count, 1, channels)))
        launches += target.to_spectra(target_modes, circles, mode_rows, maps, adjoint=True)
        if resampling.pole_response.any():
            launches.append(self._pole_launch(coarse_modes, fine_modes, channels, adjoint))
        return launches

    def _pole_launch(self, coarse_modes: Memory, fine_modes: Memory, channels: int, adjoint: bool) -> Launch:
        coarse, fine, count = self._coarse.rings, self._fine.rings, self._fine.circle_count
        both = coarse.holding(coarse_modes), fine.holding(fine_modes)
        poles = meridians.Poles(*both, *self._pole_tables, fine.groups.spins)
        if adjoint:
            return self._backend.each(meridians.collect_poles, poles, (count, 1, channels), slow=True)
        return self._backend.each(meridians.spread_poles, poles, (count, len(fine.table), channels))
