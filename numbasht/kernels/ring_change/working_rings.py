"""Fewer rings for the Legendre product, from which a grid's own follow by a short interpolation in θ.

The *working* rings are at θ = (j + ½) π / N, with N a little above L. A sinc under Kaiser's window of
shape β, over 2β / π (1 - L / N) of them, reproduces every frequency below L to about exp(-β) / 10.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Circle, Colatitudes, Floats
from numbasht.kernels.legendre.tables import PairTable
from numbasht.kernels.ring_change.tables import Couplings

_BETA = 31.0
_BETA_IN_SINGLE = 13.5
_OVERSAMPLINGS = 1.125, 1.16, 1.2, 1.25, 1.33, 1.42, 1.5, 1.75
_MOST_RINGS = 1 << 17  # With more, the host would take too long over the matrix.
_PI = 4 * np.arctan(np.longdouble(1))


class Costs(NamedTuple):
    """What a change of rings costs a device, in multiply-adds of its Legendre product."""

    tile_pairs: int  # the target pairs that its kernel takes at once
    per_term: float  # for each of its own multiply-adds
    per_mode: float  # for each real number that it writes
    per_launch: float


class WorkingRings(NamedTuple):
    """A choice of working rings, and of the window that interpolates between them."""

    total: int  # N
    taps: int  # the working rings that reach each of the grid's
    beta: float
    needed: range  # the northern working rings that reach the grid at all

    def colatitudes(self) -> Colatitudes:
        every = Circle(2 * self.total, True).colatitudes()
        north = np.array(self.needed)
        kept = np.r_[north, self.total - 1 - north[::-1]]
        return Colatitudes(every.cos[kept], every.sin[kept])

    def interpolation(self, rings: Colatitudes, outer: PairTable, working: PairTable) -> Couplings:
        """Return the matrix from the pairs of `working` to the pairs that `outer` makes of `rings`."""
        from scipy.special import i0

        pair, side = np.nonzero(outer.rings >= 0)
        ring = outer.rings[pair, side]
        # Only the distance from the nearer pole matters. Rounding it to a double would cost L roundings.
        angles = np.arctan2(rings.sin[ring].astype(np.longdouble), abs(rings.cos[ring]))
        positions, which = np.unique(angles * self.total / _PI - 0.5, return_inverse=True)
        nearest = np.rint(positions)[:, None]
        first = np.ceil(positions - self.taps / 2).astype(np.int64)
        j = first[:, None] + np.arange(self.taps)
        fraction = (positions[:, None] - nearest).astype(float)
        whole = nearest.astype(np.int64) - j
        offsets = fraction + whole
        sines = np.sin(np.pi * fraction) / np.pi * (1 - 2 * (whole & 1))
        sinc = np.divide(sines, offsets, out=np.ones_like(offsets), where=offsets != 0)
        even = sinc * i0(self.beta * np.sqrt(1 - (2 * offsets / self.taps) ** 2)) / i0(self.beta)
        values = np.array([even, np.where(j < 0, -even, even)])  # An odd order changes sign past the pole.

        # A tap past the pole or the equator falls on the mirror image of a northern working ring.
        past_equator = j >= self.total // 2
        pair_of = np.empty(self.total // 2, np.int64)
        held = np.flatnonzero(working.rings[:, 0] >= 0)
        pair_of[self.needed.start + working.rings[held, 0]] = held
        source = pair_of[np.where(past_equator, self.total - 1 - j, np.maximum(j, -1 - j))]
        swapped = past_equator[which] ^ (side ^ (rings.cos[ring] < 0))[:, None]
        return Couplings(pair[:, None], source[which], side[:, None], swapped, values[:, which])


def _orders(problem: Problem, sin: Floats) -> Floats:
    """Estimate how many orders each ring holds."""
    return np.minimum(problem.L * sin + 16, problem.mmax + 1)


def legendre_cost(problem: Problem, sin: Floats) -> float:
    """Estimate the multiply-adds of the Legendre product on the pairs with these sines."""
    orders = _orders(problem, sin)
    return float((orders * (2 * problem.L - orders * problem.L / (problem.L * sin + 16))).sum())


def cheapest(problem: Problem, pairs: PairTable, costs: Costs, budget: float) -> WorkingRings | None:
    """Return the working rings from which these pairs cost the least, or None if all exceed the budget."""
    if budget < costs.per_launch or 2 * len(pairs) > _MOST_RINGS:
        return None
    beta = _BETA_IN_SINGLE if problem.single else _BETA
    angles = np.arctan2(pairs.sin, abs(pairs.cos))
    firsts = np.arange(0, len(pairs), costs.tile_pairs)  # of the tiles
    spans = np.maximum.reduceat(angles, firsts) - np.minimum.reduceat(angles, firsts)
    # A tile whose first rings lie in both hemispheres lists each source twice.
    has_south = np.logical_or.reduceat(pairs.cos < 0, firsts)
    has_north = np.logical_or.reduceat(pairs.cos >= 0, firsts)
    repeats = has_south.astype(int) + has_north
    modes = 4 * costs.tile_pairs * _orders(problem, pairs.sin[firsts])
    best = None
    for oversampling in _OVERSAMPLINGS:
        total = 2 * math.ceil(oversampling * problem.L / 2)
        taps = 2 * math.ceil(beta / (np.pi * (1 - problem.L / total)))
        if total < taps + 4:
            continue
        low, high = (int(angle * total / np.pi) for angle in (angles.min(), angles.max()))
        needed = range(max(low - taps // 2 - 2, 0), min(high + taps // 2 + 2, total // 2))
        terms = repeats * (spans * total / np.pi + taps + 4)
        cost = legendre_cost(problem, np.sin((np.array(needed) + 0.5) * np.pi / total)) + costs.per_launch
        cost += float(modes @ (costs.per_term * terms + costs.per_mode))
        if cost < budget:
            budget = cost
            best = WorkingRings(total, taps, beta, needed)
    return best
