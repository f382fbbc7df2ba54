"""Describes scattered points, and the oversampled rings from which they are interpolated."""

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

# A point reaches this many cells along each axis. Those beyond the kernel's width have no weight.
TAPS = 16
HALO = TAPS // 2  # This many rows of cells lie beyond each pole.

# For each oversampling, these are the Kaiser–Bessel kernel's widths in cells for epsilon = 1e-3, 1e-4, ….
_WIDTHS = {
    1.25: (6, 8, 10, 12, 14, 15),
    1.5: (5, 7, 8, 9, 11, 12, 13, 15, 16),
    2.0: (4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15),
}
_SINGLE_DIGITS = 5
_SINGLE_OVERSAMPLING = 1.5, 2.0  # With less, dividing by the kernel's transform magnifies the rounding.
_CELLS_PER_TAP_ROW = 0.3  # One row of a point's taps takes as long as the FFTs do for this many cells.
_alive: weakref.WeakValueDictionary[str, Positions] = weakref.WeakValueDictionary()


class Positions:
    """The points that a `Grid` holds. Calls name them by `digest`, so that no cache keeps them alive."""

    def __init__(self, theta: Floats, phi: Floats, digest: str) -> None:
        self.theta, self.phi = theta, phi
        self.digest = digest

    @classmethod
    def of(cls, theta: Floats, phi: Floats) -> Positions:
        """Return the one object for these points. It keeps the arrays, which must be in C order."""
        content = hashlib.sha256(repr(theta.shape).encode())
        for angles in theta, phi:
            content.update(angles.reshape(-1).data)
        digest = content.hexdigest()
        return _alive.setdefault(digest, cls(theta, phi, digest))

    @classmethod
    def named(cls, digest: str) -> Positions:
        return _alive[digest]


def even_fast_length(at_least: float) -> int:
    """Return the shortest even length, of at least this, whose FFT is fast."""
    from scipy.fft import next_fast_len

    return 2 * int(next_fast_len(math.ceil(at_least / 2), real=True))


@dataclass(frozen=True)
class Scattered(RingGrid):
    """Scattered points. `shape` is theirs, but the rings are the oversampled ones, whose pixels are *cells*.

    The positions are the `Positions` whose digest is `held`, or else a call's operands. With `split`, each of
    those is the sum of a complex number's two parts, as JAX may have only single precision.
    """

    L: int
    epsilon: float
    held: str | None = None
    split: bool = False
    single: bool = False  # Whether the cells are in single precision.

    @property
    def description(self) -> dict[str, Any]:
        fields = {
            "kind": self.sampling,
            "shape": list(self.shape),
            "epsilon": self.epsilon,
            "split": self.split,
        }
        return fields | {"held": self.held} if self.held else fields

    @cached_property
    def _kernel(self) -> tuple[float, int]:
        """The oversampling and the kernel's width that reach `epsilon` in the least time."""
        digits = math.ceil(-math.log10(self.epsilon) - 1e-9)
        if self.single:
            digits = min(digits, _SINGLE_DIGITS)
        choices = [
            (oversampling, _WIDTHS[oversampling][digits - 3])
            for oversampling in (_SINGLE_OVERSAMPLING if self.single else _WIDTHS)
            if digits - 3 < len(_WIDTHS[oversampling])
        ]

        def cost(choice: tuple[float, int]) -> float:
            oversampling, width = choice
            return 2 * (oversampling * self.L) ** 2 + _CELLS_PER_TAP_ROW * width * self.size

        return min(choices, key=cost)

    @property
    def width(self) -> int:
        return self._kernel[1]

    @property
    def beta(self) -> float:
        """The Kaiser–Bessel kernel's shape parameter."""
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
        """The distance from one ring to the next, in cells.

        It is an odd number of cache lines, so that a point's rows do not compete for one set of the cache.
        """
        return 8 * (-(-(self.circle.points + TAPS) // 8) | 1)

    @property
    def extent(self) -> int:
        return self.stride * (self.circle.ring_count + 2 * HALO)

    @cached_property
    def offsets(self) -> Integers:
        return self.stride * (HALO + np.arange(self.circle.ring_count))
