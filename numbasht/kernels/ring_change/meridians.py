"""Turn ring modes into functions round a meridian, so that the line FFTs can resample them in θ.

Continued past the poles, an order is even or odd in θ as m + spin is. Neighbouring orders therefore
share one circle: it holds even + odd at θ, and even - odd at -θ.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, Longs, Reals, inline, load, scaled, store
from numbasht.kernels.legendre.common import (
    RingModes,
    Spins,
    column_of,
    load_rows,
    mode_index,
    rings_from_rows,
    rows_from_rings,
    spin_of,
)
from numbasht.kernels.ring_fft.common import ModeRows


class Meridian(NamedTuple):
    """A set of rings as points of a circle."""

    modes: RingModes
    rings: Longs  # [pair, 2]: each ring's point, or -1
    points: int
    shifted: int


class Winding(NamedTuple):
    meridian: Meridian
    circles: Complexes  # [channel, circle, point]
    circle_count: int
    spins: Spins
    scale: float
    pole_scale: float


class Nyquist(NamedTuple):
    mode_rows: ModeRows
    frequency: int


class Tapering(NamedTuple):
    mode_rows: ModeRows
    factors: Reals  # by frequency, in θ or φ
    gain: float
    spins: Spins


class Poles(NamedTuple):
    """The odd orders' values on the poles of `coarse`, and what they add to the rings of `fine`."""

    coarse: RingModes
    fine: RingModes
    response: Reals  # [pole, fine ring]
    locations: Longs  # [pole, 2]: its pair in `coarse`, or -1, and its row
    spins: Spins


@inline
def read_rings(own: RingModes, channel: int, pair: int, m: int) -> tuple[complex, complex]:
    return rings_of(own, pair, load_rows(own.pairs, own.modes, channel, pair, m))


@inline
def rings_of(own: RingModes, pair: int, rows: tuple[complex, complex]) -> tuple[complex, complex]:
    north, south = rings_from_rows(rows[0], rows[1], own.real)
    return north, south if own.pairs.mirrored[pair] else 0j


@inline
def write_rings(own: RingModes, channel: int, pair: int, m: int, rings: tuple[complex, complex]) -> None:
    pairs = own.pairs
    if m <= pairs.limits[pair]:
        first, second = rows_from_rings(rings[0], rings[1], own.real)
        at = mode_index(pairs, channel, pair, m)
        store(own.modes, at, first)
        store(own.modes, at + 2 * pairs.half_width, second)


@inline
def _order(spins: Spins, channel: int, circle: int, odd: int) -> int:
    """Of the circle's orders, 2 circle and 2 circle + 1, the one that is odd in θ, or the even one."""
    return 2 * circle + (odd ^ (spin_of(spins, channel) & 1))


@inline
def _opposite(meridian: Meridian, point: int) -> int:
    """The point at -θ. A pole is its own."""
    return meridian.points - meridian.shifted - point if point + meridian.shifted else 0


@inline
def _wind_ring(args: Winding, origin: int, point: int, even: complex, odd: complex) -> None:
    opposite = _opposite(args.meridian, point)
    if point == opposite:  # an odd order has no place on a pole; see `spread_poles`
        store(args.circles, origin + point, scaled(even, args.pole_scale))
    elif point >= 0:
        store(args.circles, origin + point, scaled(even + odd, args.scale))
        store(args.circles, origin + opposite, scaled(even - odd, args.scale))


@inline
def _unwind_ring(args: Winding, origin: int, point: int) -> tuple[complex, complex]:
    if point < 0:
        return 0j, 0j
    opposite = _opposite(args.meridian, point)
    here, there = load(args.circles, origin + point), load(args.circles, origin + opposite)
    if point == opposite:
        return scaled(here, args.pole_scale), 0j
    return scaled(here + there, args.scale), scaled(here - there, args.scale)


@inline
def wind(args: Winding, circle: int, pair: int, channel: int) -> None:
    """Put one pair's modes of two orders on their circle."""
    meridian, origin = args.meridian, (channel * args.circle_count + circle) * args.meridian.points
    even = read_rings(meridian.modes, channel, pair, _order(args.spins, channel, circle, 0))
    odd = read_rings(meridian.modes, channel, pair, _order(args.spins, channel, circle, 1))
    _wind_ring(args, origin, meridian.rings[2 * pair], even[0], odd[0])
    _wind_ring(args, origin, meridian.rings[2 * pair + 1], even[1], odd[1])


@inline
def unwind(args: Winding, circle: int, pair: int, channel: int) -> None:
    """The adjoint of `wind`."""
    meridian, origin = args.meridian, (channel * args.circle_count + circle) * args.meridian.points
    north = _unwind_ring(args, origin, meridian.rings[2 * pair])
    south = _unwind_ring(args, origin, meridian.rings[2 * pair + 1])
    for odd in range(2):
        m = _order(args.spins, channel, circle, odd)
        rings = (north[1], south[1]) if odd else (north[0], south[0])
        if meridian.modes.real and m == 0:  # its neighbour on the circle leaves rounding errors behind
            rings = complex(rings[0].real, 0.0), complex(rings[1].real, 0.0)
        write_rings(meridian.modes, channel, pair, m, rings)


@inline
def halve_nyquist(args: Nyquist, row: int, _row: int, channel: int) -> None:
    """A circle's highest frequency is also its negative, so each of the two gets half."""
    mode_rows = args.mode_rows
    at = channel * mode_rows.map_stride + 2 * row * mode_rows.half_width
    at += column_of(args.frequency, mode_rows.half_width)
    store(mode_rows.modes, at, scaled(load(mode_rows.modes, at), 0.5))


@inline
def taper(args: Tapering, frequency: int, circle: int, channel: int) -> None:
    """A circle's two orders have factors of their own, and are the even and odd parts of its spectrum."""
    mode_rows, factor = args.mode_rows, 0.5 * args.gain * args.factors[frequency]
    plus = channel * mode_rows.map_stride + 4 * circle * mode_rows.half_width
    plus += column_of(frequency, mode_rows.half_width)
    minus = plus + 2 * mode_rows.half_width
    here, there = load(mode_rows.modes, plus), load(mode_rows.modes, minus)
    even = scaled(here + there, factor * args.factors[_order(args.spins, channel, circle, 0)])
    odd = scaled(here - there, factor * args.factors[_order(args.spins, channel, circle, 1)])
    store(mode_rows.modes, plus, even + odd)
    store(mode_rows.modes, minus, even - odd)


@inline
def spread_poles(args: Poles, circle: int, pair: int, channel: int) -> None:
    """Add what `wind` left out: an odd order's values on the poles, zero in band-limited maps."""
    fine, m = args.fine, _order(args.spins, channel, circle, 1)
    north, south = read_rings(fine, channel, pair, m)
    for pole in range(2):
        if args.locations[2 * pole] >= 0:
            rings = read_rings(args.coarse, channel, args.locations[2 * pole], m)
            value = rings[1] if args.locations[2 * pole + 1] else rings[0]
            north += scaled(value, args.response[2 * (pole * fine.pairs.total + pair)])
            south += scaled(value, args.response[2 * (pole * fine.pairs.total + pair) + 1])
    write_rings(fine, channel, pair, m, (north, south))


@inline
def collect_poles(args: Poles, circle: int, _row: int, channel: int) -> None:
    """The adjoint of `spread_poles`."""
    fine, m = args.fine, _order(args.spins, channel, circle, 1)
    for pole in range(2):
        if args.locations[2 * pole] >= 0:
            total = 0j
            for pair in range(fine.pairs.total):
                north, south = read_rings(fine, channel, pair, m)
                at = 2 * (pole * fine.pairs.total + pair)
                total += scaled(north, args.response[at]) + scaled(south, args.response[at + 1])
            north, south = read_rings(args.coarse, channel, args.locations[2 * pole], m)
            rings = (north, total) if args.locations[2 * pole + 1] else (total, south)
            write_rings(args.coarse, channel, args.locations[2 * pole], m, rings)
