"""The grids of shape (ntheta, nphi) whose colatitudes follow a known rule, so that analysis is exact."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numbasht._geometry.gauss import gauss_legendre
from numbasht._geometry.grids import RingGrid
from numbasht._geometry.rings import (
    Circle,
    Colatitudes,
    Floats,
    Integers,
    Quadrature,
    Resampling,
    interpolate,
)


@dataclass(frozen=True)
class Rectangular(RingGrid):
    """A grid whose rings are all alike. `rings` runs from north to south, whichever way a map holds them."""

    first_phi: float = 0.0
    south_first: bool = False

    exact = True

    @property
    def description(self) -> dict[str, Any]:
        orientation = {"phi0": self.first_phi, "south_first": self.south_first, "westward": self.westward}
        return {"kind": self.sampling, "shape": list(self.shape), **orientation}

    @cached_property
    def lengths(self) -> Integers:
        return np.full(self.shape[0], self.shape[1])

    @cached_property
    def phi0(self) -> Floats:
        return np.full(self.shape[0], self.first_phi)

    @cached_property
    def offsets(self) -> Integers:
        return self.shape[1] * np.arange(self.shape[0])[:: -1 if self.south_first else 1]

    @property
    def phi_step(self) -> float:
        return 2 * np.pi / self.shape[1]

    @property
    def band_limit_in_theta(self) -> int:
        """The largest L for which the rule is exact, if the rings are long enough."""
        return self.shape[0]

    def largest_band_limit(self, mmax: int, spin: int = 0, refined: bool = False) -> int:
        orders = (self.shape[1] + 1) // 2
        return self.band_limit_in_theta if mmax < orders else min(self.band_limit_in_theta, orders)


class GaussLegendre(Rectangular):
    @cached_property
    def _rule(self) -> tuple[Floats, Floats, Floats]:
        return gauss_legendre(self.shape[0])

    @cached_property
    def rings(self) -> Colatitudes:
        return Colatitudes(*self._rule[:2])

    @cached_property
    def weights(self) -> Floats:
        return self.phi_step * self._rule[2]


class Equiangular(Rectangular):
    """Rings in equal steps that go on round the meridian. Analysis gives what ducc0's `analysis_2d` does."""

    @property
    def circle(self) -> Circle:
        north = self.sampling in ("cc", "mwss", "north_pole")
        south = self.sampling in ("cc", "mwss", "south_pole", "mw")
        return Circle(2 * self.shape[0] - north - south, not north)

    @cached_property
    def rings(self) -> Colatitudes:
        return self.circle.colatitudes()

    @cached_property
    def weights(self) -> Floats:
        return self.phi_step * self.circle.sine_weights(self.circle.points // 2)

    @property
    def band_limit_in_theta(self) -> int:
        return (self.circle.points + 1) // 2

    def quadrature(self, L: int) -> Quadrature:
        from scipy.fft import next_fast_len

        # With both poles and enough rings, Clenshaw and Curtis's weights are exact as they stand.
        if self.circle.on_pole.sum() == 2 and len(self.rings) >= 2 * L:
            return Quadrature(self.rings, self.weights)
        fine = Circle(4 * next_fast_len(L), False)
        return self._resampled(fine, fine.points // 2, np.zeros((2, fine.ring_count)))

    def _resampled(self, fine: Circle, degree: int, pole_response: Floats) -> Quadrature:
        weights = self.phi_step * fine.sine_weights(degree)
        return Quadrature(fine.colatitudes(), weights, Resampling(self.circle, fine, pole_response))


class DriscollHealy(Equiangular):
    """The rings of sampling "dh", which are enough for a weighted sum with no resampling."""

    @property
    def band_limit_in_theta(self) -> int:
        return self.shape[0] // 2

    def quadrature(self, L: int) -> Quadrature:
        return Quadrature(self.rings, self.phi_step * self.circle.sine_weights(self.shape[0] - 1))


class McEwenWiaux(Equiangular):
    """MW and MWSS rings. As in s2fft, analysis resamples to the MWSS rings, and then to twice as many."""

    def quadrature(self, L: int) -> Quadrature:
        grid_L = self.band_limit_in_theta
        symmetric = Circle(2 * grid_L, False)
        fine = Circle(4 * grid_L, False)
        response = np.zeros((2, fine.ring_count))
        for ring in np.flatnonzero(self.circle.on_pole):
            spike = np.arange(len(self.rings)) == ring
            on_symmetric = interpolate(spike.astype(float), self.circle, symmetric, odd=True)
            response[int(self.rings.cos[ring] < 0)] = interpolate(on_symmetric, symmetric, fine, odd=True)
        return self._resampled(fine, 2 * grid_L - 1, response)


class Interior(Rectangular):
    """Rings in equal steps from pole to pole, less one pole or both.

    They take Fejér's second rule, which gives the poles no weight.
    """

    @property
    def _steps(self) -> int:
        return self.shape[0] + (self.sampling == "f2")

    @property
    def _kept(self) -> slice:
        """The grid's rings, among all of those from pole to pole."""
        first = 0 if self.sampling == "f2_north" else 1
        return slice(first, first + self.shape[0])

    @cached_property
    def rings(self) -> Colatitudes:
        pole_to_pole = Circle(2 * self._steps, False).colatitudes()
        return Colatitudes(pole_to_pole.cos[self._kept], pole_to_pole.sin[self._kept])

    @cached_property
    def weights(self) -> Floats:
        steps = self._steps
        spectrum = np.zeros(2 * steps)
        spectrum[1:steps:2] = 1 / np.arange(1, steps, 2)
        square_wave = abs(np.fft.rfft(spectrum).imag[self._kept])
        return self.phi_step * 4 / steps * self.rings.sin * square_wave

    @property
    def band_limit_in_theta(self) -> int:
        return self._steps // 2


# A file's latitudes may follow these rules. "north_pole" ends half a step short of the south pole, and
# "f2_north" a whole step short.
RULES: dict[str, type[Rectangular]] = {
    "gl": GaussLegendre,
    **dict.fromkeys(("cc", "f1", "north_pole", "south_pole"), Equiangular),
    **dict.fromkeys(("f2", "f2_north", "f2_south"), Interior),
}
