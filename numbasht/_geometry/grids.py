"""Grids as values. This is the only module that knows what a sampling's name means."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numbasht._checks import choice
from numbasht._geometry.gauss import gauss_legendre
from numbasht._geometry.ring_weights import ring_weights
from numbasht._geometry.rings import (
    Circle,
    Colatitudes,
    Floats,
    Integers,
    Quadrature,
    Resampling,
    interpolate,
)

SAMPLINGS = ("mw", "mwss", "dh", "gl", "healpix", "cc", "f1")
_SHAPED = ("gl", "cc", "f1")  # on the others, L or nside fixes the shape


@dataclass(frozen=True)
class Grid:
    """A table of rings of equally spaced pixels, and a quadrature. A map holds one ring after another.

    Its fields say which grid it is. The table is only worked out when it is needed.
    """

    sampling: str
    shape: tuple[int, ...]

    exact = False  # whether analysis inverts synthesis, so that iterating changes nothing

    @property
    def nside(self) -> int | None:
        return None

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `make_problem` that give this grid, apart from L."""
        return {"sampling": self.sampling} | ({"shape": self.shape} if self.sampling in _SHAPED else {})

    @cached_property
    def rings(self) -> Colatitudes:
        raise NotImplementedError

    @cached_property
    def lengths(self) -> Integers:
        return np.full(self.shape[0], self.shape[1])

    @cached_property
    def phi0(self) -> Floats:
        """The longitude of each ring's first pixel."""
        return np.zeros(len(self.lengths))

    @cached_property
    def shifted(self) -> Integers:
        """1 where φ₀ is half a step, which the ring FFTs allow for at no cost."""
        return (self.phi0 == np.pi / self.lengths).astype(np.int64)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def offsets(self) -> Integers:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def thetas(self) -> Floats:
        return np.arctan2(self.rings.sin, self.rings.cos)

    def largest_band_limit(self, mmax: int) -> int | None:
        """The largest L that analysis of orders up to `mmax` supports, or None if any L will do."""
        return None

    def quadrature(self, L: int) -> Quadrature:
        raise NotImplementedError


@dataclass(frozen=True)
class Tabulated(Grid):
    """Any rings. `rows` holds each one's cos θ, sin θ, length, φ₀, and the weight of a pixel."""

    rows: bytes

    @classmethod
    def of(cls, rings: Any) -> Tabulated:
        rows = np.array(rings, float) + 0.0  # no -0.0, so that equal tables have equal bytes
        cos, sin, lengths, _, _ = rows.T
        on_sphere = (sin >= 0) & (abs(cos**2 + sin**2 - 1) < 1e-14)
        if not (
            np.isfinite(rows).all() and on_sphere.all() and np.array_equal(lengths, lengths.clip(1).round())
        ):
            raise ValueError("each ring must have cos θ, sin θ, a whole number of pixels, φ₀ and a weight")
        return cls("rings", (int(lengths.sum()),), rows.tobytes())

    @property
    def arguments(self) -> dict[str, Any]:
        return {"rings": np.frombuffer(self.rows).reshape(-1, 5).tolist()}

    def _column(self, number: int) -> Floats:
        return np.frombuffer(self.rows)[number::5]

    @cached_property
    def rings(self) -> Colatitudes:
        return Colatitudes(self._column(0), self._column(1), (self.lengths, self.phi0, self._column(4)))

    @cached_property
    def lengths(self) -> Integers:
        return self._column(2).astype(np.int64)

    @cached_property
    def phi0(self) -> Floats:
        return self._column(3)

    def quadrature(self, L: int) -> Quadrature:
        return Quadrature(self.rings, self._column(4))


@dataclass(frozen=True)
class Healpix(Grid):
    weighted: bool = False  # analysed with ring weights, as healpy's `use_weights` asks

    @property
    def nside(self) -> int:
        return math.isqrt(self.size // 12)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"sampling": self.sampling, "nside": self.nside, "ring_weights": self.weighted}

    @property
    def _from_pole(self) -> Integers:
        ring = np.arange(1, 4 * self.nside)
        return np.minimum(ring, ring[::-1])

    @cached_property
    def rings(self) -> Colatitudes:
        nside, i = self.nside, self._from_pole
        # cos θ is the ratio of two whole numbers, so neither it nor sin θ suffers cancellation.
        whole = np.where(i < nside, 3 * nside * nside, 3 * nside)
        part = np.where(i < nside, whole - i * i, 4 * nside - 2 * i)
        sin = np.sqrt((whole - part) * (whole + part)) / whole
        return Colatitudes(np.sign(2 * nside - np.arange(1, 4 * nside)) * part / whole, sin)

    @cached_property
    def lengths(self) -> Integers:
        return 4 * np.minimum(self._from_pole, self.nside)

    @cached_property
    def phi0(self) -> Floats:
        into_belt = self._from_pole - self.nside
        return np.where((into_belt < 0) | (into_belt % 2 == 0), np.pi / self.lengths, 0.0)

    def quadrature(self, L: int) -> Quadrature:
        factors = ring_weights(self.rings.cos, self.lengths) if self.weighted else np.ones(len(self.rings))
        return Quadrature(self.rings, 4 * np.pi / self.size * factors)


class Rectangular(Grid):
    """A grid of shape (ntheta, nphi)."""

    exact = True

    @property
    def phi_step(self) -> float:
        return 2 * np.pi / self.shape[1]

    @property
    def band_limit_in_theta(self) -> int:
        return self.shape[0]

    def largest_band_limit(self, mmax: int) -> int:
        orders = (self.shape[1] + 1) // 2
        return self.band_limit_in_theta if mmax < orders else min(self.band_limit_in_theta, orders)


class GaussLegendre(Rectangular):
    @cached_property
    def _rule(self) -> tuple[Floats, Floats, Floats]:
        return gauss_legendre(self.shape[0])

    @cached_property
    def rings(self) -> Colatitudes:
        return Colatitudes(*self._rule[:2])

    def quadrature(self, L: int) -> Quadrature:
        return Quadrature(self.rings, self.phi_step * self._rule[2])


class Equiangular(Rectangular):
    """Clenshaw–Curtis (both poles) or Fejér (shifted) rings, analysed as ducc0's `analysis_2d` does."""

    @property
    def circle(self) -> Circle:
        poles = {"mw": 1, "mwss": 2, "cc": 2}.get(self.sampling, 0)
        return Circle(2 * self.shape[0] - poles, poles < 2)

    @cached_property
    def rings(self) -> Colatitudes:
        return self.circle.colatitudes()

    @property
    def band_limit_in_theta(self) -> int:
        return (self.circle.points + 1) // 2

    def quadrature(self, L: int) -> Quadrature:
        from scipy.fft import next_fast_len

        if not self.circle.shifted and len(self.rings) >= 2 * L:
            return Quadrature(self.rings, self.phi_step * self.circle.sine_weights(self.circle.points // 2))
        fine = Circle(4 * next_fast_len(L), False)
        return self._resampled(fine, fine.points // 2, np.zeros((2, fine.ring_count)))

    def _resampled(self, fine: Circle, degree: int, pole_response: Floats) -> Quadrature:
        weights = self.phi_step * fine.sine_weights(degree)
        return Quadrature(fine.colatitudes(), weights, Resampling(self.circle, fine, pole_response))


class DriscollHealy(Equiangular):
    def quadrature(self, L: int) -> Quadrature:
        return Quadrature(self.rings, self.phi_step * self.circle.sine_weights(2 * L - 1))


class McEwenWiaux(Equiangular):
    """MW and MWSS rings, analysed as s2fft does: by way of the MWSS rings, on twice as many."""

    def quadrature(self, L: int) -> Quadrature:
        symmetric, fine = Circle(2 * L, False), Circle(4 * L, False)
        response = np.zeros((2, fine.ring_count))
        for ring in np.flatnonzero(self.circle.on_pole):
            spike = np.arange(len(self.rings)) == ring
            on_symmetric = interpolate(spike.astype(float), self.circle, symmetric, odd=True)
            response[int(self.rings.cos[ring] < 0)] = interpolate(on_symmetric, symmetric, fine, odd=True)
        return self._resampled(fine, 2 * L - 1, response)


def make_grid(
    sampling: Any,
    L: int,
    nside: int | None = None,
    shape: tuple[int, int] | None = None,
    ring_weights: bool = False,
) -> Grid:
    if isinstance(sampling, Grid):
        return sampling
    name = choice("sampling", sampling, SAMPLINGS)
    if shape is not None:
        if name not in _SHAPED:
            raise ValueError(f"shape is for the samplings gl, cc and f1; got shape={shape} with {name}")
        if name == "cc" and shape[0] < 2:
            raise ValueError(f"shape must have at least 2 rings for sampling cc; got {shape}")
    elif name == "healpix":
        if nside is None:
            raise ValueError("nside must be given for sampling healpix; got None")
        return Healpix(name, (12 * nside * nside,), ring_weights)
    elif name in ("cc", "f1"):
        raise ValueError(f"sampling {name} needs Plan(L, sampling={name!r}, shape=(ntheta, nphi))")
    kind = {"gl": GaussLegendre, "dh": DriscollHealy, "mw": McEwenWiaux, "mwss": McEwenWiaux}.get(
        name, Equiangular
    )
    return kind(name, shape or {"mwss": (L + 1, 2 * L), "dh": (2 * L, 2 * L - 1)}.get(name, (L, 2 * L - 1)))
