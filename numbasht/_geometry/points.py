"""Scattered points, and the oversampled rings from which they are interpolated."""

from __future__ import annotations

import hashlib
import math
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numbasht._geometry.grids import RingGrid
from numbasht._geometry.rings import Circle, Colatitudes, Floats, Integers

TAPS = 16  # cells that a point reaches in each direction; those beyond the kernel's width weigh nothing
HALO = TAPS // 2  # rows of cells beyond each pole

# The Kaiser–Bessel kernel's width in cells, by oversampling, for epsilon = 1e-3, 1e-4, ….
_WIDTHS = {
    1.25: (6, 8, 10, 12, 14, 15),
    1.5: (5, 7, 8, 9, 11, 12, 13, 15, 16),
    2.0: (4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15),
}
_SINGLE_DIGITS, _SINGLE_OVERSAMPLING = 5, (1.5, 2.0)  # with less, the sharpening magnifies the rounding
_CELLS_PER_TAP_ROW = 0.3  # a point's time for each row of its taps, over a cell's share of the FFTs
_alive: weakref.WeakValueDictionary[str, Positions] = weakref.WeakValueDictionary()


class Positions:
    """Points that a `Grid` holds. Calls name them by `digest`, so that no cache keeps them alive."""

    def __init__(self, theta: Floats, phi: Floats, digest: str) -> None:
        self.theta, self.phi, self.digest = theta, phi, digest

    @classmethod
    def of(cls, theta: Floats, phi: Floats) -> Positions:
        """It takes the arrays, which must be in C order, for its own."""
        content = hashlib.sha256(repr(theta.shape).encode())
        for angles in theta, phi:
            content.update(angles.reshape(-1).data)
        return _alive.setdefault(content.hexdigest(), cls(theta, phi, content.hexdigest()))

    @classmethod
    def named(cls, digest: str) -> Positions:
        return _alive[digest]


def even_fast_length(at_least: float) -> int:
    from scipy.fft import next_fast_len

    return 2 * int(next_fast_len(math.ceil(at_least / 2), real=True))


@dataclass(frozen=True)
class Scattered(RingGrid):
    """Its `shape` is the points', and its rings are the oversampled ones, with a halo round their array.

    The positions are those that `held` names, or else a call's operands. With `split`, each of those is the
    sum of a complex number's two parts, as JAX may have only single precision.
    """

    L: int
    epsilon: float
    held: str | None = None
    split: bool = False
    single: bool = False  # the precision of the cells

    @property
    def description(self) -> dict[str, Any]:
        own = {"epsilon": self.epsilon, "split": self.split} | ({"held": self.held} if self.held else {})
        return {"kind": self.sampling, "shape": list(self.shape), **own}

    @cached_property
    def _kernel(self) -> tuple[float, int]:
        digits, widths = math.ceil(-math.log10(self.epsilon) - 1e-9), _WIDTHS.items()
        if self.single:
            digits, widths = (
                min(digits, _SINGLE_DIGITS),
                {own: _WIDTHS[own] for own in _SINGLE_OVERSAMPLING}.items(),
            )
        choices = [(sigma, own[digits - 3]) for sigma, own in widths if digits - 3 < len(own)]
        return min(
            choices, key=lambda each: 2 * (each[0] * self.L) ** 2 + _CELLS_PER_TAP_ROW * each[1] * self.size
        )

    @property
    def width(self) -> int:
        return self._kernel[1]

    @property
    def beta(self) -> float:
        oversampling, width = self._kernel
        return math.pi * math.sqrt((width * (1 - 0.5 / oversampling)) ** 2 - 0.8)

    @cached_property
    def circle(self) -> Circle:
        return Circle(2 * even_fast_length(max(self._kernel[0] * self.L, TAPS)), True)

    @cached_property
    def rings(self) -> Colatitudes:
        return self.circle.colatitudes()

    @cached_property
    def lengths(self) -> Integers:
        return np.full(self.circle.ring_count, self.circle.points)

    @property
    def stride(self) -> int:
        """From one ring to the next: an odd number of cache lines, so that a point's rows share no set."""
        return 8 * (-(-(self.circle.points + TAPS) // 8) | 1)

    @property
    def extent(self) -> int:
        return self.stride * (self.circle.ring_count + 2 * HALO)

    @cached_property
    def offsets(self) -> Integers:
        return self.stride * (HALO + np.arange(self.circle.ring_count))
