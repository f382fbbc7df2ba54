"""Grids as data. This is the only module that knows what a sampling's name means."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from numbasht._checks import choice
from numbasht._geometry.gauss import gauss_legendre
from numbasht._geometry.ring_weights import ring_weights

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

SAMPLINGS = ("mw", "mwss", "dh", "gl", "healpix", "cc", "f1")


@dataclass(frozen=True, eq=False)
class Colatitudes:
    """Rings from north to south. If `mirrored`, the last ring is the first one's mirror image."""

    cos: Floats
    sin: Floats
    mirrored: bool = True

    def __len__(self) -> int:
        return self.cos.size


@dataclass(frozen=True)
class Circle:
    """A meridian continued past both poles, sampled at θ = 2π (p + shifted / 2) / points."""

    points: int
    shifted: bool

    @property
    def ring_count(self) -> int:
        return (self.points - self.shifted) // 2 + 1

    @property
    def half_steps(self) -> Integers:
        """Each ring's θ in units of π / points."""
        return 2 * np.arange(self.ring_count) + self.shifted

    @property
    def on_pole(self) -> NDArray[np.bool_]:
        return self.half_steps % self.points == 0

    def colatitudes(self) -> Colatitudes:
        steps, points = self.half_steps, self.points
        return Colatitudes(
            cos=np.sin(np.pi * (points - 2 * steps) / (2 * points)),
            sin=np.sin(np.pi * np.minimum(steps, points - steps) / points),
            mirrored=points % 2 == 0,
        )

    def sine_weights(self, degree: int) -> Floats:
        """Weights for ∫ g sin θ dθ, from the Fourier series of |sin θ| cut off at `degree`."""
        k = np.arange(0, degree + 1, 2)
        terms = np.where((k == 0) | (2 * k == self.points), 2.0, 4.0) / (1.0 - k * k)
        spectrum = np.zeros(2 * self.points)
        spectrum[k] = terms
        series = np.fft.rfft(spectrum).real[self.half_steps]
        return np.where(self.on_pole, 1.0, 2.0) * series / self.points


@dataclass(frozen=True, eq=False)
class Resampling:
    """Trigonometric interpolation in θ, from a grid's own rings to those of its quadrature.

    An order that is odd in θ should vanish on the poles. Where it does not, `pole_response[pole, ring]`
    is what a unit value on the north (0) or south (1) pole adds to each target ring.
    """

    source: Circle
    target: Circle
    pole_response: Floats

    @property
    def band(self) -> int:
        """The highest frequency in θ that both circles hold."""
        return min(self.source.points, self.target.points) // 2


@dataclass(frozen=True, eq=False)
class Quadrature:
    """The rings that analysis sums over, and the weight of a pixel on each."""

    rings: Colatitudes
    weights: Floats
    resampling: Resampling | None = None


class Grid:
    """Rings of equally spaced pixels. The first pixel of a `shifted` ring is half a step from φ = 0."""

    shape: tuple[int, ...]
    rings: Colatitudes
    lengths: Integers
    shifted: NDArray[np.bool_]
    nside: int | None = None

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @cached_property
    def offsets(self) -> Integers:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def thetas(self) -> Floats:
        return np.arctan2(self.rings.sin, self.rings.cos)

    @property
    def exact(self) -> bool:
        """Whether analysis inverts synthesis, so that iterating changes nothing."""
        return self.nside is None

    def largest_band_limit(self, mmax: int) -> int | None:
        """The largest L that analysis of orders up to `mmax` supports, or None if any L will do."""
        return None

    def quadrature(self, L: int) -> Quadrature:
        raise NotImplementedError


class Healpix(Grid):
    def __init__(self, nside: int) -> None:
        self.nside, self.shape = nside, (12 * nside * nside,)
        ring = np.arange(1, 4 * nside)
        i = np.minimum(ring, 4 * nside - ring)
        cap = i < nside
        # cos θ is the ratio of two whole numbers, so neither it nor sin θ suffers cancellation.
        whole = np.where(cap, 3 * nside * nside, 3 * nside)
        part = np.where(cap, whole - i * i, 4 * nside - 2 * i)
        sin = np.sqrt((whole - part) * (whole + part)) / whole
        self.rings = Colatitudes(np.sign(2 * nside - ring) * part / whole, sin)
        self.lengths = 4 * np.minimum(i, nside)
        self.shifted = cap | ((i - nside) % 2 == 0)

    def quadrature(self, L: int) -> Quadrature:
        return Quadrature(self.rings, np.full(len(self.rings), 4 * np.pi / self.size))


class WeightedHealpix(Healpix):
    """Analysed with ring weights, as healpy's `use_weights` asks."""

    def quadrature(self, L: int) -> Quadrature:
        return Quadrature(self.rings, 4 * np.pi / self.size * ring_weights(self.rings.cos, self.lengths))


class Rectangular(Grid):
    """A grid of shape (ntheta, nphi)."""

    def __init__(self, rings: Colatitudes, nphi: int) -> None:
        self.rings, self.shape = rings, (len(rings), nphi)
        self.lengths = np.full(len(rings), nphi)
        self.shifted = np.zeros(len(rings), bool)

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
    def __init__(self, ntheta: int, nphi: int) -> None:
        cos, sin, self.weights = gauss_legendre(ntheta)
        super().__init__(Colatitudes(cos, sin), nphi)

    def quadrature(self, L: int) -> Quadrature:
        return Quadrature(self.rings, self.phi_step * self.weights)


class Equiangular(Rectangular):
    """Clenshaw–Curtis (both poles) or Fejér (shifted) rings, analysed as ducc0's `analysis_2d` does."""

    def __init__(self, circle: Circle, nphi: int) -> None:
        self.circle = circle
        super().__init__(circle.colatitudes(), nphi)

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


def interpolate(values: Floats, source: Circle, target: Circle, odd: int) -> Floats:
    """Continue ring values (the last axis) round the circle, poles as given, and evaluate on other rings."""
    half_step_samples = np.zeros((*values.shape[:-1], 2 * source.points))
    half_step_samples[..., -source.half_steps] = -values if odd else values
    half_step_samples[..., source.half_steps] = values
    fewer = min(source.points, target.points)
    spectrum = np.fft.rfft(half_step_samples)[..., : fewer // 2 + 1] / source.points
    if fewer % 2 == 0:
        spectrum[..., -1] /= 2  # the Nyquist term is shared with its negative frequency
    return np.fft.irfft(spectrum, 2 * target.points, norm="forward")[..., target.half_steps]


def sampling_name(sampling: object) -> str:
    return choice("sampling", sampling, SAMPLINGS)


def map_shape(
    sampling: str, L: int, nside: int | None = None, shape: tuple[int, int] | None = None
) -> tuple[int, ...]:
    """The shape of one map, checked but without building the grid."""
    name = sampling_name(sampling)
    if shape is not None:
        if name not in ("gl", "cc", "f1"):
            raise ValueError(f"shape is for the samplings gl, cc and f1; got shape={shape} with {name}")
        if name == "cc" and shape[0] < 2:
            raise ValueError(f"shape must have at least 2 rings for sampling cc; got {shape}")
        return shape
    if name == "healpix":
        if nside is None:
            raise ValueError("nside must be given for sampling healpix; got None")
        return (12 * nside * nside,)
    if name in ("cc", "f1"):
        raise ValueError(f"sampling {name} needs Plan(L, sampling={name!r}, shape=(ntheta, nphi))")
    return {"mwss": (L + 1, 2 * L), "dh": (2 * L, 2 * L - 1)}.get(name, (L, 2 * L - 1))


def make_grid(sampling: str, L: int, nside: int | None = None, shape: tuple[int, int] | None = None) -> Grid:
    name, size = sampling_name(sampling), map_shape(sampling, L, nside, shape)
    if name == "healpix":
        assert nside is not None
        return Healpix(nside)
    ntheta, nphi = size
    if name == "gl":
        return GaussLegendre(ntheta, nphi)
    kind, circle = {
        "mw": (McEwenWiaux, Circle(2 * ntheta - 1, True)),
        "mwss": (McEwenWiaux, Circle(2 * ntheta - 2, False)),
        "dh": (DriscollHealy, Circle(2 * ntheta, True)),
        "cc": (Equiangular, Circle(2 * ntheta - 2, False)),
        "f1": (Equiangular, Circle(2 * ntheta, True)),
    }[name]
    return kind(circle, nphi)
