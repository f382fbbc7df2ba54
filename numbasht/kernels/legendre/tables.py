"""Which orders share a recurrence, which rings pair up, and which terms of the product are negligible.

λ_lm(θ) is below 2e-16 for m > t + 4 + 11 (t cos²θ)^(1/3), where t = l sin θ is the turning point.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Colatitudes, Floats, Integers
from numbasht.kernels.legendre.common import NO_ORDER, PADDING_STEPS

_NEGLIGIBLE = 2e-16
_MARGIN = 4.0
_AIRY_WIDTHS = 11.0
_WORST_LOSS = 1 << 14  # in units of the rounding error


class GroupTable:
    """The groups of orders that share a recurrence, and where their amplitudes lie.

    The sweeps rewrite order m as the *scalar order* μ = |m - |spin||, and `size` values of μ, two apart, form
    a group. Orders below |spin| repeat the μ of those above it, so they form groups of their own. Several
    spins use the same groups, each with its own orders in the slots.
    """

    def __init__(self, problem: Problem, size: int) -> None:
        m = np.arange(problem.mmax + 1)
        spins = np.abs(problem.spins)[:, None]
        scalar_order = np.abs(m - spins)
        slot = scalar_order // 2 % size
        base = scalar_order - 2 * slot
        keys, group = np.unique(2 * base + (m < spins), return_inverse=True)
        self.size = size
        self.bases: Integers = keys // 2
        self.orders: Integers = np.full((len(spins), keys.size, size), NO_ORDER)
        self.orders[np.arange(len(spins))[:, None], group.reshape(slot.shape), slot] = m
        self.lowest_orders: Integers = self.orders.min(axis=(0, 2))
        self.highest_orders: Integers = self.orders.max(axis=(0, 2), where=self.orders != NO_ORDER, initial=0)
        self.steps: Integers = (problem.L - self.bases + 1) // 2
        self.offsets: Integers = np.concatenate([[0], np.cumsum(self.steps + PADDING_STEPS)])

    def __len__(self) -> int:
        return self.bases.size

    @property
    def channel_size(self) -> int:
        """The number of complex numbers in one channel's coefficients or amplitudes."""
        return 2 * self.size * int(self.offsets[-1])

    @property
    def norms(self) -> Floats:
        """The constant λ_mm / sin^m θ, for the base order of each group."""
        j = np.arange(1, self.bases[-1] + 1)
        squares = np.cumprod(np.concatenate([[1.0], (2 * j + 1) / (2 * j)])) / (4 * np.pi)
        return (-1.0) ** self.bases * np.sqrt(squares[self.bases])


def half_width(highest_order: int) -> int:
    """Return the room for the even orders in a row of modes: whole cache lines, and no large power of two."""
    return 8 * ((highest_order // 16 + 1) | 1)


def highest_orders(
    problem: Problem, cos: Floats, sin: Floats, negligible: float | Floats = _NEGLIGIBLE
) -> Integers:
    """Return, for each ring, the highest order whose harmonics are not all below `negligible`."""
    turning_point = (problem.L - 1) * sin
    # The exponent of an Airy function's tail grows as the distance to the power of 3/2.
    widths = _AIRY_WIDTHS * (np.log(np.minimum(negligible, 1)) / np.log(_NEGLIGIBLE)) ** (2 / 3)
    bound = turning_point + _MARGIN + widths * np.cbrt(turning_point * cos**2)
    return np.minimum((bound + max(map(abs, problem.spins))).astype(np.int64), problem.mmax)


def _largest_from_here_on(values: NDArray[Any]) -> NDArray[Any]:
    return np.maximum.accumulate(values[::-1])[::-1]


class Aliasing(NamedTuple):
    """This restricts each ring of a table to the orders that alias on it."""

    lengths: Integers  # in pixels, for each ring. One of length 0 holds all its orders.
    limits: Integers  # the highest order that each ring needs


def _order_from_equator(sin: Floats, aliasing: Aliasing | None) -> Integers:
    """Return the rings' indices from the equator to the poles, with one exception.

    A tile runs every order that any of its rings holds. So if only some rings hold all the orders, those of
    them within 45° of the equator stay together.
    """
    rank = sin.copy()
    if aliasing and (together := (aliasing.lengths == 0) & (sin**2 >= 0.5)).any():
        rank[together] = np.sort(sin[together])[together.sum() // 2]  # `np.median` would import `numpy.ma`.
    return np.lexsort((-sin, -rank))


class PairTable:
    """The pairs of rings, from the equator to the poles, and the range of orders that each one holds.

    `rings[pair]` is a ring and its mirror image, or -1 if it has none. Its orders run from `floors` to
    `limits`. Only the limits are sure to fall from pair to pair: see `_order_from_equator`.

    Parameters
    ----------
    resampled
        The rings only feed a resampling in θ. Then any two can share an FFT, and none may drop an order.
    runs
        The kernels give so many neighbouring pairs the same form of the recurrence. Where the wrong form
        would cost digits, pairs with no rings fill up the last run that has the equator's form.
    band
        The table has only these of the pairs.
    aliasing
        The rings hold only the orders that alias.
    """

    def __init__(
        self,
        problem: Problem,
        colatitudes: Colatitudes,
        resampled: bool = False,
        runs: tuple[int, ...] = (),
        band: slice | Integers | None = None,
        aliasing: Aliasing | None = None,
    ) -> None:
        count = len(colatitudes)
        if resampled:
            first = np.arange((count + 1) // 2)[::-1]
            second = np.where(2 * first + 1 == count, -1, count - 1 - first)
            limits = np.full(len(first), problem.mmax)
        else:
            from_equator = _order_from_equator(colatitudes.sin, aliasing)
            leads_a_pair = (colatitudes.partners < 0) | (colatitudes.cos > 0)
            first = from_equator[leads_a_pair[from_equator]]
            first = first if band is None else first[band]
            second = colatitudes.partners[first]
            if aliasing:
                limits = aliasing.limits[first]
            else:
                limits = highest_orders(problem, colatitudes.cos[first], colatitudes.sin[first])
        self.rings: Integers = np.stack([first, second], axis=1)
        self.cos: Floats = colatitudes.cos[first]
        self.sin: Floats = colatitudes.sin[first]
        self.limits: Integers = _largest_from_here_on(limits)
        self.half_width = half_width(problem.mmax)
        if not resampled and any(self._loses_digits(problem.L, run) for run in runs):
            self._fill_last_equatorial_run(math.lcm(*runs))

        self.aliases_only = aliasing is not None
        self.floors: Integers = np.zeros_like(self.limits)
        if aliasing:
            floors = np.maximum(aliasing.lengths[self.rings[:, 0]] - self.limits, 0)
            self.floors = np.where(self.rings[:, 0] >= 0, floors, NO_ORDER)

    def __len__(self) -> int:
        return len(self.rings)

    @property
    def channel_size(self) -> int:
        """The number of complex numbers in one channel's modes."""
        return 4 * self.half_width * len(self)

    @property
    def _equatorial_pairs(self) -> int:
        """The number of pairs within 45° of the equator."""
        return int(np.count_nonzero(self.sin**2 >= 0.5))

    def first_polar(self, run: int) -> int:
        """Return the pair at which the recurrence changes from cos²θ to sin²θ: the run's end nearest 45°."""
        if self._equatorial_pairs in (0, len(self)):
            return run * -(-self._equatorial_pairs // run)
        return run * max(1, round(self._equatorial_pairs / run))

    def _loses_digits(self, L: int, run: int) -> bool:
        """In the wrong form, a ring within x of a pole or the equator loses a factor of L / x, up to L²."""
        ideal, chosen = self._equatorial_pairs, self.first_polar(run)
        nearest = min(self.sin[ideal:chosen].min(initial=1), abs(self.cos[chosen:ideal]).min(initial=1))
        return bool(nearest < 0.5 and L / max(nearest, 1 / L) > _WORST_LOSS)

    def _fill_last_equatorial_run(self, run: int) -> None:
        gap = np.full(-self._equatorial_pairs % run, self._equatorial_pairs)
        self.rings = np.insert(self.rings, gap, -1, axis=0)
        self.limits = np.insert(self.limits, gap, -1)
        self.cos = np.insert(self.cos, gap, self.cos[gap - 1])
        self.sin = np.insert(self.sin, gap, self.sin[gap - 1])


class Tiling(NamedTuple):
    """A tiling says how a Legendre kernel cuts up its work."""

    pairs: int  # in a tile
    pairs_with_one_form: int  # the neighbours that must all run the recurrence in cos²θ, or all in sin²θ
    stretches: int  # the runs of steps that each start from stored values
    step_multiple: int  # A stretch's length is a multiple of this.
    wake_interval: int  # A recurrence that was negligible starts only at a multiple of this many steps.
    by_differences: bool = False


def tile_ranges(groups: GroupTable, pairs: PairTable, tiling: Tiling) -> tuple[Integers, Integers]:
    """Return the first step that matters and the length of the stretches, as [group, tile].

    The length is -1 if no ring of the tile holds any of the group's orders.
    """
    tile_starts = np.arange(0, len(pairs), tiling.pairs)
    sin = _largest_from_here_on(pairs.sin)[tile_starts]
    cos = -_largest_from_here_on(-abs(pairs.cos))[tile_starts]
    bases, steps = groups.bases[:, None], groups.steps[:, None]
    # Solve the bound on m for the degree. It is a cubic in t^(1/3), and this is Cardano's root.
    half_constant = np.maximum(bases - _MARGIN, 0.0) / 2
    third_of_slope = _AIRY_WIDTHS * np.cbrt(cos**2) / 3
    root = np.sqrt(half_constant**2 + third_of_slope**3)
    turning_point = (np.cbrt(root + half_constant) - np.cbrt(root - half_constant)) ** 3
    lowest_degree = turning_point / np.maximum(sin, 1e-30)
    firsts = np.clip((lowest_degree - bases) // 2 - 1, 0, steps).astype(np.int64)
    firsts = np.maximum.accumulate(firsts, axis=1)
    lengths = -((firsts - steps) // (tiling.stretches * tiling.step_multiple)) * tiling.step_multiple
    limits = _largest_from_here_on(pairs.limits)[tile_starts]  # A tile may start with no rings.
    floors = np.minimum.reduceat(pairs.floors, tile_starts)
    held = (groups.lowest_orders[:, None] <= limits) & (groups.highest_orders[:, None] >= floors)
    return firsts, np.where(held, lengths, -1)
