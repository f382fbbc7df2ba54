"""Describes sets of colatitudes, and the quadratures that sum over them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Colatitudes:
    """The colatitudes of rings in any order.

    `traits` are further columns, such as the rings' lengths. A ring and its mirror image in the equator share
    their work only if they agree in all of those.
    """

    cos: Floats
    sin: Floats
    traits: tuple[Floats | Integers, ...] = ()

    def __len__(self) -> int:
        return self.cos.size

    @cached_property
    def partners(self) -> Integers:
        """The index of each ring's exact mirror image in the equator, or -1 if it has none."""
        partners = np.full(len(self), -1)
        unpaired = defaultdict[tuple[float, ...], list[int]](list)
        columns = (column.tolist() for column in (self.cos, self.sin, *self.traits))
        for ring, (cos, *others) in enumerate(zip(*columns, strict=True)):
            if cos and (images := unpaired.get((-cos, *others))):
                partners[ring] = image = images.pop()
                partners[image] = ring
            else:
                unpaired[cos, *others].append(ring)
        return partners

    @property
    def mirrored(self) -> bool:
        """Say whether every ring off the equator has a mirror image."""
        return bool(np.all((self.partners >= 0) | (self.cos == 0)))


@dataclass(frozen=True)
class Circle:
    """A meridian continued past both poles, sampled at θ = 2π (p + shifted / 2) / points."""

    points: int
    shifted: bool

    @property
    def ring_count(self) -> int:
        """The number of samples from the north pole to the south."""
        return (self.points - self.shifted) // 2 + 1

    @property
    def half_steps(self) -> Integers:
        """Each ring's θ in units of π / points."""
        return 2 * np.arange(self.ring_count) + self.shifted

    @property
    def on_pole(self) -> NDArray[np.bool_]:
        return self.half_steps % self.points == 0

    def colatitudes(self) -> Colatitudes:
        steps = self.half_steps
        points = self.points
        return Colatitudes(
            cos=np.sin(np.pi * (points - 2 * steps) / (2 * points)),
            sin=np.sin(np.pi * np.minimum(steps, points - steps) / points),
        )

    def sine_weights(self, degree: int) -> Floats:
        """Return weights for ∫ g sin θ dθ, from the Fourier series of |sin θ| cut off at `degree`."""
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
    With a `taper`, frequency k of order m is multiplied by `gain` taper[k] taper[m].
    """

    source: Circle
    target: Circle
    pole_response: Floats
    taper: Floats | None = None
    gain: float = 1.0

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


def interpolate(values: Floats, source: Circle, target: Circle, odd: int) -> Floats:
    """Interpolate values on the rings of `source`, along the last axis, to the rings of `target`.

    The values are continued past the poles as an even or an `odd` function. Those on a pole stay as given.
    """
    half_step_samples = np.zeros((*values.shape[:-1], 2 * source.points))
    half_step_samples[..., -source.half_steps] = -values if odd else values
    half_step_samples[..., source.half_steps] = values
    fewer = min(source.points, target.points)
    spectrum = np.fft.rfft(half_step_samples)[..., : fewer // 2 + 1] / source.points
    if fewer % 2 == 0:
        spectrum[..., -1] /= 2  # The Nyquist term is shared with its negative frequency.
    return np.fft.irfft(spectrum, 2 * target.points, norm="forward")[..., target.half_steps]
