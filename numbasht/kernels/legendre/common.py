"""The Legendre product's tables and arguments, and the way both devices store the ring modes that it gives.

A *channel* is one set of orders m >= 0: a real map has one, and a complex map two (m and -m). A *pair* is
a ring and its mirror image in the equator, if it has one. A *step* k of a recurrence covers two degrees.

    coefficients, amplitudes   complex [channel, 2 * step + parity, slot]   steps of all groups, end to end
    modes                      complex [channel, pair, 2, column]

For a complex map, a pair's two rows of modes are its north and south rings. For a real map they are Z_m and
Z_-m, the modes of north + i south. A row has the even orders first and then the odd ones, so that a group's
orders lie side by side.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import (
    Complexes,
    Ints,
    Longs,
    Reals,
    advance,
    conj,
    divide,
    inline,
    load,
    narrow,
    scaled,
    store,
    times_i,
)

PADDING_STEPS = 20  # zero steps after each group, which the Legendre kernels may run into
NO_ORDER = 1 << 30  # the order of an empty slot, above every ring's limit
NEVER = 1 << 30  # the waking step of a recurrence that stays negligible


class Spins(NamedTuple):
    """The maps of a batch take these spins in turn. Only Wigner transforms have more than one."""

    values: Longs
    total: int
    largest: int  # in magnitude
    signs: int  # channels for each map


@inline
def spin_number(spins: Spins, channel: int) -> int:
    return 0 if spins.total == 1 else divide(channel >> (spins.signs - 1), spins.total)[1]


@inline
def spin_of(spins: Spins, channel: int) -> int:
    return spins.values[spin_number(spins, channel)]


class Groups(NamedTuple):
    """Orders that share a recurrence. Slot j holds the order whose scalar order is base + 2 j."""

    spins: Spins
    bases: Longs  # [group]
    orders: Longs  # [spin, group, slot]
    offsets: Longs  # [group + 1]: the first step, padding included
    recurrence: Complexes  # [form, step]: (a, b) for cos²θ, then for sin²θ
    differences: Complexes  # [form, step, 2]: in single precision, (a, -1 / ρ_(k-1)) and (ρ_k, 0)
    factors: Complexes  # [2 * step + parity]: what a degree gives to its own amplitude, and takes from l + 2
    total: int
    size_log2: int
    steps: int  # of all groups together


@inline
def orders_of(groups: Groups, group: int, channel: int) -> Longs:
    return advance(
        groups.orders, (spin_number(groups.spins, channel) * groups.total + group) << groups.size_log2
    )


class Pairs(NamedTuple):
    """Ring pairs from the equator to the poles, padded with empty ones to whole tiles."""

    cos: Reals
    sin: Reals
    limits: Longs  # the highest order that is not negligible; -1 for padding
    mirrored: Longs
    total: int  # without the padding
    half_width: int  # of a row of modes


class Starts(NamedTuple):
    """Where each recurrence starts, so that the hot loops need no scaling and skip what is negligible.

    A tile of pairs runs `stretches` stretches of `lengths` steps, from step `firsts` on. A pair is zero
    until `wakes` steps after that. `values` holds (p[k-1], p[k]) at a stretch's first step awake, or by
    differences (d[k], p[k]).
    """

    firsts: Longs  # [group, tile]
    lengths: Longs  # [group, tile]: -1 if no ring of the tile holds any of the orders
    wakes: Ints  # [group, padded pair]
    values: Complexes  # [group, padded pair, stretch]
    variables: Reals  # [padded pair]: u, rounded just once
    tiles: int
    tile_pairs: int
    stretches: int
    interval: int  # pairs wake only at multiples of this many steps
    polar_from: int  # pairs from here on use the sin²θ form


class Legendre(NamedTuple):
    groups: Groups
    pairs: Pairs
    starts: Starts
    amplitudes: Complexes
    amplitude_parts: Reals  # the same address
    modes: Complexes
    pair_scales: Reals  # multiply the modes: quadrature weights, or ones
    real: int
    channels: int
    slabs: int


@inline
def column_of(m: int, half_width: int) -> int:
    return narrow((narrow(m) >> 1) + (m & 1) * half_width)


@inline
def mode_index(pairs: Pairs, channel: int, pair: int, m: int) -> int:
    """Of a pair's first row; the second is 2 * half_width further on."""
    return (channel * pairs.total + pair) * 4 * pairs.half_width + column_of(m, pairs.half_width)


@inline
def rows_from_rings(north: complex, south: complex, real: int) -> tuple[complex, complex]:
    if real:
        return north + times_i(south), conj(north) + times_i(conj(south))
    return north, south


@inline
def rings_from_rows(first: complex, second: complex, real: int) -> tuple[complex, complex]:
    if real:
        return scaled(first + conj(second), 0.5), scaled(times_i(conj(second) - first), 0.5)
    return first, second


@inline
def rows_from_parts(args: Legendre, pair: int, even: complex, odd: complex) -> tuple[complex, complex]:
    """A pair's modes, given the sums of the even and of the odd degrees."""
    scale = args.pair_scales[pair]
    even, odd = scaled(even, scale), scaled(odd, scale * args.pairs.cos[pair])
    return rows_from_rings(
        even + odd, even - odd if args.pairs.mirrored[pair] else scaled(even, 0.0), args.real
    )


@inline
def store_parts(args: Legendre, channel: int, pair: int, m: int, even: complex, odd: complex) -> None:
    pairs = args.pairs
    if m <= pairs.limits[pair]:
        first, second = rows_from_parts(args, pair, even, odd)
        at = mode_index(pairs, channel, pair, m)
        store(args.modes, at, first)
        store(args.modes, at + 2 * pairs.half_width, second)


@inline
def load_rows(pairs: Pairs, modes: Complexes, channel: int, pair: int, m: int) -> tuple[complex, complex]:
    first, second = 0j, 0j
    if m <= pairs.limits[pair]:
        at = mode_index(pairs, channel, pair, m)
        first, second = load(modes, at), load(modes, at + 2 * pairs.half_width)
    return first, second


@inline
def parts_from_rows(args: Legendre, pair: int, first: complex, second: complex) -> tuple[complex, complex]:
    """With `load_rows`, the adjoint of `store_parts`."""
    north, south = rings_from_rows(first, second, args.real)
    south = south if args.pairs.mirrored[pair] else scaled(north, 0.0)
    scale = args.pair_scales[pair]
    return scaled(north + south, scale), scaled(north - south, scale * args.pairs.cos[pair])


class RingModes(NamedTuple):
    pairs: Pairs
    modes: Complexes
    real: int
