"""Resampling in θ, from a grid's own rings to those of the Legendre product, by the line FFTs."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Launch
from numbasht._geometry.rings import Resampling
from numbasht.kernels.arrays import numbers
from numbasht.kernels.legendre import Rings
from numbasht.kernels.legendre.tables import half_width
from numbasht.kernels.ring_change import meridians
from numbasht.kernels.ring_fft import line_ffts
from numbasht.kernels.ring_fft.common import LineFfts, LinePixels, ModeRows
from numbasht.kernels.ring_fft.tables import circle_lines, fft_size


class Resampler:
    """The interpolation from the `coarse` rings, which have the pixels, to the `fine` ones, and its adjoint.

    The modes are put on circles through the poles (`meridians.py`). One FFT gives their spectra in θ, and
    another evaluates those on the other set of rings.
    """

    def __init__(self, coarse: Rings, fine: Rings, resampling: Resampling) -> None:
        self._problem = problem = coarse.problem
        self._backend = coarse.backend
        self._resampling = resampling
        self._coarse = coarse
        self.fine = fine
        self._circle_count = problem.mmax // 2 + 1
        self._circle_tables: dict[Rings, tuple[Memory, LineFfts]] = {}
        lengths = resampling.source.points, resampling.target.points
        self.longest_line = max(lengths, key=fft_size)
        self._spectra_size = 4 * half_width(resampling.band) * self._circle_count  # for one channel
        self._circle_bytes = self._backend.complex_bytes * self._circle_count * max(lengths) * problem.signs
        self.map_bytes = self._circle_bytes + self._backend.complex_bytes * self._spectra_size * problem.signs

    @cached_property
    def _taper(self) -> Memory:
        return self._backend.upload(np.asarray(self._resampling.taper))

    @cached_property
    def _pole_tables(self) -> tuple[Memory, Memory]:
        """The `response` and `locations` of `meridians.Poles`."""
        fine_rings = self.fine.table.rings
        source = self._resampling.source
        response = np.where(fine_rings >= 0, self._resampling.pole_response[:, fine_rings], 0.0)
        locations = np.full((2, 2), -1)
        for ring in np.flatnonzero(source.on_pole):
            is_south = source.half_steps[ring] > 0
            locations[int(is_south)] = np.argwhere(self._coarse.table.rings == ring)[0]
        return self._backend.upload(response), self._backend.upload(locations)

    def _to_spectra(
        self,
        rings: Rings,
        ring_modes: Memory,
        circles: Memory,
        spectra: ModeRows,
        poles: meridians.Poles,
        channels: int,
        adjoint: bool,
    ) -> list[Launch]:
        """Return the launches from the modes on either set of rings to their spectra in θ, or the adjoint."""
        backend, count = self._backend, self._circle_count
        if rings is self.fine:
            circle = self._resampling.target
            scale, pole_scale = 0.5, 1.0
        else:
            circle = self._resampling.source
            scale = pole_scale = 1 / circle.points
        if rings not in self._circle_tables:
            lines = circle_lines(circle, count, self._resampling.band)
            self._circle_tables[rings] = backend.upload(rings.table.rings), line_ffts(backend, lines)
        ring_points, fft_launches = self._circle_tables[rings]
        args = meridians.Winding(
            modes=rings.holding(ring_modes),
            ring_points=ring_points,
            points=circle.points,
            shifted=circle.shifted,
            circles=circles,
            circle_count=count,
            spins=rings.groups.spins,
            scale=scale,
            pole_scale=pole_scale,
            poles=poles,
            adds_poles=rings is self.fine and bool(self._resampling.pole_response.any()),
        )
        box = count, len(rings.table), channels
        winding = backend.each(meridians.unwind if adjoint else meridians.wind, args, box, transposing=True)
        values = LinePixels(numbers(circles), True, 2 * count * circle.points, False)
        ffts = fft_launches(spectra, values, channels, not adjoint)
        return [*ffts, winding] if adjoint else [winding, *ffts]

    def launches(self, coarse_modes: Memory, fine_modes: Memory, maps: int, adjoint: bool) -> list[Launch]:
        """Return the launches from the coarse rings' modes to the fine rings', or for the `adjoint`, back."""
        backend, resampling = self._backend, self._resampling
        channels = maps * self._problem.signs
        circles = backend.workspace("circles", self._circle_bytes * maps)
        memory = backend.workspace("circle spectra", backend.complex_bytes * self._spectra_size * channels)
        spectra = ModeRows(memory, half_width(resampling.band), self._spectra_size)
        coarse = self._coarse, coarse_modes
        fine = self.fine, fine_modes
        source, target = (fine, coarse) if adjoint else (coarse, fine)
        held = self._coarse.holding(coarse_modes), self.fine.holding(fine_modes)
        poles = meridians.Poles(*held, *self._pole_tables, self.fine.groups.spins)

        launches = self._to_spectra(*source, circles, spectra, poles, channels, adjoint=False)
        if resampling.taper is not None:
            tapering = meridians.Tapering(spectra, self._taper, resampling.gain, self.fine.groups.spins)
            box = resampling.band + 1, self._circle_count, channels
            launches.append(backend.each(meridians.taper, tapering, box))
        elif min(resampling.source.points, resampling.target.points) % 2 == 0:
            nyquist = meridians.Nyquist(spectra, resampling.band)
            box = 2 * self._circle_count, 1, channels
            launches.append(backend.each(meridians.halve_nyquist, nyquist, box))
        launches += self._to_spectra(*target, circles, spectra, poles, channels, adjoint=True)
        if adjoint and resampling.pole_response.any():
            box = self._circle_count, 1, channels
            launches.append(backend.each(meridians.collect_poles, poles, box, slow=True))
        return launches
