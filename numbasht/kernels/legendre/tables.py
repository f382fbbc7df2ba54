"""Which orders share a recurrence, which rings pair up, and which terms of the product are negligible.

λ_lm(θ) is below 2e-16 for m > t + 4 + 11 (t cos²θ)^(1/3), with t = l sin θ.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Colatitudes, Floats, Integers
from numbasht.kernels.legendre.common import NO_ORDER, PADDING_STEPS


class GroupTable:
    """Order m becomes the scalar order μ = |m - |spin||, and `size` values of μ, two apart, form a group.

    Orders below |spin| repeat the μ of those above it, so they form groups of their own. Several spins
    use the same groups, each with its own orders in the slots.
    """

    def __init__(self, problem: Problem, size: int) -> None:
        m, s = np.arange(problem.mmax + 1), np.abs(problem.spins)[:, None]
        scalar_order = np.abs(m - s)
        slot = scalar_order // 2 % size
        keys, group = np.unique(2 * (scalar_order - 2 * slot) + (m < s), return_inverse=True)
        group = group.reshape(slot.shape)
        self.size = size
        self.bases: Integers = keys // 2
        self.orders: Integers = np.full((len(s), keys.size, size), NO_ORDER)
        self.orders[np.arange(len(s))[:, None], group, slot] = m
        self.lowest_orders: Integers = self.orders.min(axis=(0, 2))
        self.highest_orders: Integers = self.orders.max(axis=(0, 2), where=self.orders != NO_ORDER, initial=0)
        self.steps: Integers = (problem.L - self.bases + 1) // 2
        self.offsets: Integers = np.concatenate([[0], np.cumsum(self.steps + PADDING_STEPS)])

    def __len__(self) -> int:
        return self.bases.size

    @property
    def channel_size(self) -> int:
        """Complex numbers in one channel's coefficients or amplitudes."""
        return 2 * self.size * int(self.offsets[-1])

    @property
    def norms(self) -> Floats:
        """λ_mm / sin^m θ for each base order."""
        j = np.arange(1, self.bases[-1] + 1)
        squares = np.cumprod(np.concatenate([[1.0], (2 * j + 1) / (2 * j)])) / (4 * np.pi)
        return (-1.0) ** self.bases * np.sqrt(squares[self.bases])


_MARGIN, _SKIRT = 4.0, 11.0
_WORST_LOSS = 1 << 14  # roundings


def half_width(highest_order: int) -> int:
    """Room for the even orders in a row of modes: whole cache lines, and no large power of two."""
    return 8 * ((highest_order // 16 + 1) | 1)


def highest_orders(problem: Problem, cos: Floats, sin: Floats) -> Integers:
    """Return, for each ring, the highest order that is not negligible on it."""
    turning_point = (problem.L - 1) * sin
    bound = turning_point + _MARGIN + _SKIRT * np.cbrt(turning_point * cos**2) + max(map(abs, problem.spins))
    return np.minimum(bound.astype(np.int64), problem.mmax)


class PairTable:
    """Pairs from the equator to the poles. `rings[pair]` is its ring and that ring's partner, or -1.

    With `resampled`, the rings only feed a resampling in θ: any two can share an FFT, and none may drop
    an order. The kernels give `runs` of so many pairs one form of the recurrence. Where that would cost
    digits, pairs with no rings fill up the last equatorial run. A `band` is some of the pairs.
    """

    def __init__(
        self,
        problem: Problem,
        colatitudes: Colatitudes,
        resampled: bool = False,
        runs: tuple[int, ...] = (),
        band: slice | Integers | None = None,
        alias_lengths: Integers | None = None,
    ) -> None:
        count = len(colatitudes)
        if resampled:
            first = np.arange((count + 1) // 2)[::-1]
            second = np.where(2 * first + 1 == count, -1, count - 1 - first)
        else:
            by_sine, partners = np.argsort(-colatitudes.sin, kind="stable"), colatitudes.partners
            first = by_sine[((partners < 0) | (colatitudes.cos > 0))[by_sine]]
            first = first if band is None else first[band]
            second = partners[first]
        self.rings: Integers = np.stack([first, second], axis=1)
        self.cos: Floats = colatitudes.cos[first]
        self.sin: Floats = colatitudes.sin[first]
        limits = (
            np.full(len(first), problem.mmax) if resampled else highest_orders(problem, self.cos, self.sin)
        )
        self.limits: Integers = np.maximum.accumulate(limits[::-1])[::-1]
        self.half_width = half_width(problem.mmax)
        if not resampled and any(self._loses_digits(problem.L, run) for run in runs):
            gap = np.full(-self._equatorial % math.lcm(*runs), self._equatorial)
            self.rings, self.limits = np.insert(self.rings, gap, -1, 0), np.insert(self.limits, gap, -1)
            self.cos, self.sin = (np.insert(own, gap, own[gap - 1]) for own in (self.cos, self.sin))
        self.aliases_only = alias_lengths is not None
        self.floors: Integers = np.zeros_like(self.limits)
        if alias_lengths is not None:
            floors = np.maximum(alias_lengths[self.rings[:, 0]] - self.limits, 0)
            self.floors = np.where(self.rings[:, 0] >= 0, floors, NO_ORDER)

    @property
    def _equatorial(self) -> int:
        return int(np.count_nonzero(self.sin**2 >= 0.5))

    def first_polar(self, run: int) -> int:
        """Where the recurrence changes from cos²θ to sin²θ: as near to 45° as runs of this length allow."""
        if self._equatorial in (0, len(self)):
            return run * -(-self._equatorial // run)
        return run * max(1, round(self._equatorial / run))

    def _loses_digits(self, L: int, run: int) -> bool:
        """In the wrong form, a ring within x of a pole or the equator loses a factor of L / x, up to L²."""
        right, chosen = self._equatorial, self.first_polar(run)
        nearest = min(self.sin[right:chosen].min(initial=1), abs(self.cos[chosen:right]).min(initial=1))
        return bool(nearest < 0.5 and L / max(nearest, 1 / L) > _WORST_LOSS)

    def __len__(self) -> int:
        return len(self.rings)

    @property
    def channel_size(self) -> int:
        """Complex numbers in one channel's modes."""
        return 4 * self.half_width * len(self)


class Tiling(NamedTuple):
    """How a Legendre kernel cuts up its work."""

    pairs: int  # in a tile
    pairs_in_step: int  # that share one form of the recurrence
    stretches: int
    step_multiple: int  # of a stretch's length
    wake_interval: int
    by_differences: bool = False


def tile_ranges(groups: GroupTable, pairs: PairTable, tiling: Tiling) -> tuple[Integers, Integers]:
    """The first step and the length of the stretches, for each group and tile."""
    sin, cos = pairs.sin[:: tiling.pairs], pairs.cos[:: tiling.pairs]
    bases, steps = groups.bases[:, None], groups.steps[:, None]
    # The bound is a cubic in t^(1/3); this is Cardano's root.
    half, third = np.maximum(bases - _MARGIN, 0.0) / 2, _SKIRT * np.cbrt(cos**2) / 3
    root = np.sqrt(half**2 + third**3)
    degree = (np.cbrt(root + half) - np.cbrt(root - half)) ** 3 / np.maximum(sin, 1e-30)
    firsts = np.clip((degree - bases) // 2 - 1, 0, steps).astype(np.int64)
    firsts = np.maximum.accumulate(firsts, axis=1)
    lengths = -((firsts - steps) // (tiling.stretches * tiling.step_multiple)) * tiling.step_multiple
    limits = np.maximum.accumulate(pairs.limits[::-1])[::-1]  # a tile may start with no rings
    held = groups.lowest_orders[:, None] <= limits[:: tiling.pairs]
    floors = np.minimum.reduceat(pairs.floors, np.arange(0, len(pairs), tiling.pairs))
    held &= groups.highest_orders[:, None] >= floors
    return firsts, np.where(held, lengths, -1)
