"""The small kernels that turn ring modes into functions round a meridian, which FFTs then resample in θ.

A *circle* is a meridian continued past both poles. On it, an order is even or odd in θ as m + spin is. So two
neighbouring orders can share one circle: it holds even + odd at θ, and even - odd at -θ. To *wind* is to put
the modes on their circles.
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


class Poles(NamedTuple):
    """The odd orders' values on the poles of `coarse`, and what they add to the rings of `fine`."""

    coarse: RingModes
    fine: RingModes
    response: Reals  # [pole, fine ring]
    locations: Longs  # [pole, 2]: its pair in `coarse`, or -1, and which of that pair's rings it is
    spins: Spins


class Winding(NamedTuple):
    """The arguments of `wind` and `unwind`."""

    modes: RingModes
    ring_points: Longs  # [pair, 2]: each ring's point on the circle, or -1
    points: int  # on a circle
    shifted: int  # 1 if the first point is half a step from the pole
    circles: Complexes  # [channel, circle, point]
    circle_count: int
    spins: Spins
    scale: float
    pole_scale: float  # for a ring on a pole, which is one point of the circle and not two
    poles: Poles
    adds_poles: int  # whether `unwind` adds their response


class Nyquist(NamedTuple):
    """The arguments of `halve_nyquist`."""

    mode_rows: ModeRows
    frequency: int


class Tapering(NamedTuple):
    """The arguments of `taper`."""

    mode_rows: ModeRows
    factors: Reals  # by frequency, in θ or φ
    gain: float
    spins: Spins


@inline
def read_rings(source: RingModes, channel: int, pair: int, m: int) -> tuple[complex, complex]:
    """Return an order's modes on a pair's north and south rings."""
    first, second = load_rows(source.pairs, source.modes, channel, pair, m)
    north, south = rings_from_rows(first, second, source.real, 1.0)
    return north, south if source.pairs.mirrored[pair] else 0j


@inline
def write_rings(target: RingModes, channel: int, pair: int, m: int, rings: tuple[complex, complex]) -> None:
    """Write an order's modes on a pair's north and south rings, if the pair holds that order."""
    pairs = target.pairs
    if m <= pairs.limits[pair]:
        first, second = rows_from_rings(rings[0], rings[1], target.real)
        at = mode_index(pairs, channel, pair, m)
        store(target.modes, at, first)
        store(target.modes, at + 2 * pairs.half_width, second)


@inline
def _order(spins: Spins, channel: int, circle: int, odd: int) -> int:
    """Return whichever of the circle's orders, 2 circle and 2 circle + 1, is `odd` in θ, or else even."""
    return 2 * circle + (odd ^ (spin_of(spins, channel) & 1))


@inline
def _opposite(args: Winding, point: int) -> int:
    """Return the point at -θ. A pole is its own opposite."""
    return args.points - args.shifted - point if point + args.shifted else 0


@inline
def _wind_ring(args: Winding, origin: int, point: int, even: complex, odd: complex) -> None:
    opposite = _opposite(args, point)
    if point == opposite:  # An odd order has no place on a pole, so `_from_poles` deals with it.
        store(args.circles, origin + point, scaled(even, args.pole_scale))
    elif point >= 0:
        store(args.circles, origin + point, scaled(even + odd, args.scale))
        store(args.circles, origin + opposite, scaled(even - odd, args.scale))


@inline
def _unwind_ring(args: Winding, origin: int, point: int) -> tuple[complex, complex]:
    if point < 0:
        return 0j, 0j
    opposite = _opposite(args, point)
    here, there = load(args.circles, origin + point), load(args.circles, origin + opposite)
    if point == opposite:
        return scaled(here, args.pole_scale), 0j
    return scaled(here + there, args.scale), scaled(here - there, args.scale)


@inline
def _from_poles(args: Poles, channel: int, pair: int, m: int) -> tuple[complex, complex]:
    """Return what an odd order's values on the poles add to a pair. They are zero in band-limited maps."""
    north, south = 0j, 0j
    for pole in range(2):
        if args.locations[2 * pole] >= 0:
            rings = read_rings(args.coarse, channel, args.locations[2 * pole], m)
            value = rings[1] if args.locations[2 * pole + 1] else rings[0]
            at = 2 * (pole * args.fine.pairs.total + pair)
            north += scaled(value, args.response[at])
            south += scaled(value, args.response[at + 1])
    return north, south


@inline
def wind(args: Winding, circle: int, pair: int, channel: int) -> None:
    """Put one pair's modes of two orders on their circle."""
    origin = (channel * args.circle_count + circle) * args.points
    even = read_rings(args.modes, channel, pair, _order(args.spins, channel, circle, 0))
    odd = read_rings(args.modes, channel, pair, _order(args.spins, channel, circle, 1))
    _wind_ring(args, origin, args.ring_points[2 * pair], even[0], odd[0])
    _wind_ring(args, origin, args.ring_points[2 * pair + 1], even[1], odd[1])


@inline
def unwind(args: Winding, circle: int, pair: int, channel: int) -> None:
    """Take one pair's modes of two orders from their circle. This is the adjoint of `wind`."""
    origin = (channel * args.circle_count + circle) * args.points
    north = _unwind_ring(args, origin, args.ring_points[2 * pair])
    south = _unwind_ring(args, origin, args.ring_points[2 * pair + 1])
    from_poles = 0j, 0j
    if args.adds_poles:
        from_poles = _from_poles(args.poles, channel, pair, _order(args.spins, channel, circle, 1))
    for odd in range(2):
        m = _order(args.spins, channel, circle, odd)
        rings = (north[1] + from_poles[0], south[1] + from_poles[1]) if odd else (north[0], south[0])
        if args.modes.real and m == 0:  # Its neighbour on the circle leaves rounding errors behind.
            rings = complex(rings[0].real, 0.0), complex(rings[1].real, 0.0)
        write_rings(args.modes, channel, pair, m, rings)


@inline
def halve_nyquist(args: Nyquist, row: int, _row: int, channel: int) -> None:
    """A circle's highest frequency is also its negative, so each of the two gets half."""
    mode_rows = args.mode_rows
    at = channel * mode_rows.map_stride + 2 * row * mode_rows.half_width
    at += column_of(args.frequency, mode_rows.half_width)
    store(mode_rows.modes, at, scaled(load(mode_rows.modes, at), 0.5))


@inline
def taper(args: Tapering, frequency: int, circle: int, channel: int) -> None:
    """Scale one frequency of a circle. Its even and odd parts are two orders, with different factors."""
    mode_rows = args.mode_rows
    factor = 0.5 * args.gain * args.factors[frequency]
    plus = channel * mode_rows.map_stride + 4 * circle * mode_rows.half_width
    plus += column_of(frequency, mode_rows.half_width)
    minus = plus + 2 * mode_rows.half_width
    here, there = load(mode_rows.modes, plus), load(mode_rows.modes, minus)
    even = scaled(here + there, factor * args.factors[_order(args.spins, channel, circle, 0)])
    odd = scaled(here - there, factor * args.factors[_order(args.spins, channel, circle, 1)])
    store(mode_rows.modes, plus, even + odd)
    store(mode_rows.modes, minus, even - odd)


@inline
def collect_poles(args: Poles, circle: int, _row: int, channel: int) -> None:
    """Write an odd order's values on the poles. This is the adjoint of `_from_poles`."""
    fine = args.fine
    m = _order(args.spins, channel, circle, 1)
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
