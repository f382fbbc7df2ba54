"""The Givens rotations that rewrite harmonics of any spin and order as those of spin 0 and a lower order.

A *sweep* runs down the degrees of one order's coefficients v, with a *carry* r that starts at zero. Its
adjoint runs up them with the same formula:

    out[l] = C r - S v[l]        r = C v[l] + S r

Order m of spin s takes min(m, s) spin sweeps to reach spin 0, at the *scalar order* |m - s|. Each order sweep
then lowers that by 2. A spin sweep passes its carry to the next degree, and an order sweep to the next but
one. "The sweeps" in docs/mathematics.md derives C and S.

A *column* is the coefficients of one order of one channel. `kernels/legendre/common.py` defines channels and
groups of orders, and says how their coefficients and amplitudes are stored.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, inline, load, scaled
from numbasht.kernels.legendre.common import Groups, spin_of


class Correction(NamedTuple):
    """The end of a step of `iter`, which the adjoint sweeps apply to their result on its way to memory.

    That result is a round trip of the last estimate. The arrays are laid out as the groups' coefficients.
    """

    first_estimate: Complexes
    estimate: Complexes
    estimate_share: float  # 1, or 0 if the round trip gives only its excess over the estimate
    step: float  # its length, or 0 for no correction


NO_CORRECTION = Correction(None, None, 0.0, 0.0)


class Sweeps(NamedTuple):
    groups: Groups
    coefficients: Complexes  # [channel, degree of each group, slot]
    amplitudes: Complexes  # [slab, channel, degree of each group, slot]
    carries: Complexes  # [block, spin sweep, column]: scratch for a GPU
    L: int
    L_lower: int  # the degrees below this are zero
    channels: int
    slabs: int  # the partial sums that analysis on a GPU leaves, which the adjoint adds up
    correction: Correction


@inline
def corrected(correction: Correction, index: int, round_trip: complex) -> complex:
    """Return one coefficient of the next estimate: the last one, plus a multiple of the analysed residual."""
    residual = load(correction.first_estimate, index) - round_trip
    kept = scaled(load(correction.estimate, index), correction.estimate_share)
    return kept + scaled(residual, correction.step)


@inline
def order_rotation(l: float, order: int) -> tuple[float, float, float]:
    """Return (c, s, d), with C² = c / d and S² = s / d, for the sweep from `order` + 2 to `order`.

    Below the sweep's lowest degree, n = -1 gives C = 1 and S = 0.
    """
    twice = float(2 * order)
    n = float(l) - 0.5 * twice - 2.0
    n = n if n > -1.0 else -1.0
    return (twice + 2) * (2 * n + twice + 5), (n + 1) * (n + 2), (n + twice + 3) * (n + twice + 4)


@inline
def spin_rotation(l: int, m: int, s: int, sweep: int) -> tuple[float, float, float]:
    """Return (c, s, d) as `order_rotation` does, for one of the min(m, s) sweeps of order m and spin s."""
    n = float(max(l - max(m, s) + sweep, -1))
    b = float(m + s - 2 - 2 * sweep)
    mu = float(abs(m - s))
    return (b + 1) * (2 * n + mu + b + 3), (n + 1) * (n + mu + 1), (n + b + 2) * (n + mu + b + 2)


@inline
def rotated(value: complex, carry: complex, cos: float, sin: float) -> tuple[complex, complex]:
    """Return the output and the next carry of one rotation."""
    return scaled(carry, cos) - scaled(value, sin), scaled(value, cos) + scaled(carry, sin)


@inline
def has_negative_orders(args: Sweeps, channel: int) -> bool:
    """Return whether this is the second channel of a complex map, which holds the orders -m."""
    return (channel & (args.groups.spins.signs - 1)) == 1


@inline
def spin_sine_sign(args: Sweeps, channel: int) -> float:
    """Return the sign of S in a channel's spin sweeps, which changes with that of the spin or the order."""
    return -1.0 if (spin_of(args.groups.spins, channel) < 0) != has_negative_orders(args, channel) else 1.0


@inline
def lowest_degree(args: Sweeps, channel: int, m: int) -> int:
    """Return the first degree that a column holds. It is L or more if the column is empty, as m = -0 is."""
    lowest = max(m, abs(spin_of(args.groups.spins, channel)), args.L_lower)
    return args.L if m == 0 and has_negative_orders(args, channel) else lowest
