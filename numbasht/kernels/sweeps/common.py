"""The plane rotations that rewrite any spin and order in the basis of a nearby scalar order.

A sweep runs down the degrees with a carried value r, and its adjoint runs up them with the same formula:

    out[l] = C r - S v[l]        r = C v[l] + S r

A spin sweep carries r to the next degree, an order sweep to the next but one. Each function returns
(c, s, d), with C² = c / d and S² = s / d. Below a sweep's lowest degree C = 1 and S = 0, which n = -1 gives.
docs/mathematics.md derives them.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import (
    Complexes,
    inline,
    scaled,
)
from numbasht.kernels.legendre.common import (
    Groups,
    spin_of,
)


class Sweeps(NamedTuple):
    groups: Groups
    coefficients: Complexes
    amplitudes: Complexes  # [slab, channel, ...]
    carries: Complexes  # scratch
    L: int
    L_lower: int
    channels: int
    slabs: int


@inline
def order_rotation(l: float, order: int) -> tuple[float, float, float]:
    """At degree l of the sweep from scalar order `order` + 2 to `order`."""
    twice = float(2 * order)
    n = float(l) - 0.5 * twice - 2.0
    n = n if n > -1.0 else -1.0
    return (twice + 2) * (2 * n + twice + 5), (n + 1) * (n + 2), (n + twice + 3) * (n + twice + 4)


@inline
def spin_rotation(l: int, m: int, s: int, sweep: int) -> tuple[float, float, float]:
    """At degree l of one of the min(m, s) sweeps that take order m and spin s to scalar order |m - s|."""
    n, b, mu = float(max(l - max(m, s) + sweep, -1)), float(m + s - 2 - 2 * sweep), float(abs(m - s))
    return (b + 1) * (2 * n + mu + b + 3), (n + 1) * (n + mu + 1), (n + b + 2) * (n + mu + b + 2)


@inline
def rotated(value: complex, carry: complex, cos: float, sin: float) -> tuple[complex, complex]:
    """The output and the next carry."""
    return scaled(carry, cos) - scaled(value, sin), scaled(value, cos) + scaled(carry, sin)


@inline
def negative_orders(args: Sweeps, channel: int) -> bool:
    """Whether this is the second channel of a complex map."""
    return (channel & (args.groups.spins.signs - 1)) == 1


@inline
def spin_sine_sign(args: Sweeps, channel: int) -> float:
    """S changes sign with the spin, and again with the order."""
    return -1.0 if (spin_of(args.groups.spins, channel) < 0) != negative_orders(args, channel) else 1.0


@inline
def lowest_degree(args: Sweeps, channel: int, m: int) -> int:
    """The first degree that a column holds; L or more if it is empty, as m = -0 is."""
    lowest = max(m, abs(spin_of(args.groups.spins, channel)), args.L_lower)
    return args.L if m == 0 and negative_orders(args, channel) else lowest
