"""The Legendre product's tables and arguments, and the way both devices store the ring modes that it gives.

A *channel* is one set of orders m >= 0: a real map has one, and a complex map two (m and -m). A *pair* is
a ring and its mirror image in the equator, if it has one. A *step* k of a recurrence covers two degrees, an
even and an odd one. The *amplitudes* are the numbers that multiply the recurrence's values p[k].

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
    as_uint32,
    conj,
    divide,
    inline,
    load,
    scaled,
    store,
    times_i,
)

PADDING_STEPS = 20  # zero steps after each group, which the Legendre kernels may run into
NO_ORDER = 1 << 30  # the order of an empty slot, above every ring's limit
NEVER = 1 << 30  # the step at which a recurrence starts, if it stays negligible


class Spins(NamedTuple):
    """The spins through which the maps of a batch cycle. Only Wigner transforms have more than one."""

    values: Longs
    total: int
    largest: int  # in magnitude
    signs: int  # the channels of one map


@inline
def spin_number(spins: Spins, channel: int) -> int:
    """Return the index of a channel's spin in `spins.values`."""
    return 0 if spins.total == 1 else divide(channel >> (spins.signs - 1), spins.total)[1]


@inline
def spin_of(spins: Spins, channel: int) -> int:
    return spins.values[spin_number(spins, channel)]


class Groups(NamedTuple):
    """The groups of orders that share a recurrence, and its coefficients.

    The sweeps rewrite each order of any spin as a *scalar order* of spin 0. Slot j of a group holds the order
    whose scalar order is base + 2 j, and the recurrence is that of the base.
    """

    spins: Spins
    bases: Longs  # [group]
    orders: Longs  # [spin, group, slot]
    offsets: Longs  # [group + 1]: each group's first step, counting the padding of those before it
    recurrence: (
        Complexes  # [form, step]: (a, b). Form 0 is the recurrence in cos²θ, and form 1 that in sin²θ.
    )
    differences: Complexes  # [form, step, 2]: in single precision, (a, -1 / ρ_(k-1)) and (ρ_k, 0)
    factors: Complexes  # [2 * step + parity]: an amplitude's multiples of the coefficients of l and l + 2
    total: int  # the number of groups
    size_log2: int  # of the slots in a group
    steps: int  # of all groups together


@inline
def orders_of(groups: Groups, group: int, channel: int) -> Longs:
    """Point to the orders in a group's slots."""
    row = spin_number(groups.spins, channel) * groups.total + group
    return advance(groups.orders, row << groups.size_log2)


class Pairs(NamedTuple):
    """The pairs of rings in the order of a `PairTable`, padded with empty ones to whole tiles."""

    cos: Reals
    sin: Reals
    limits: Longs  # the highest order that is not negligible, or -1 for an empty pair
    mirrored: Longs  # 1 if the pair has both rings
    total: int  # without the padding
    half_width: int  # of a row of modes


class Starts(NamedTuple):
    """Where each recurrence starts, so that the hot loops need no scaling and skip what is negligible.

    A *tile* is the pairs that a kernel takes at once. Its steps before `firsts` are negligible, and the rest
    are cut into equal *stretches* of `lengths` steps. A pair's recurrence counts as zero until it *wakes*, so
    many steps after the tile's first. `values` holds its state at the first step of each stretch at which it
    is awake: (p[k-1], p[k]), or in single precision (d[k], p[k]).
    """

    firsts: Longs  # [group, tile]
    lengths: Longs  # [group, tile]: -1 if no ring of the tile holds any of the orders
    wakes: Ints  # [group, padded pair]
    values: Complexes  # [group, padded pair, stretch]
    variables: Reals  # [padded pair]: u, which is cos²θ or sin²θ, rounded just once
    tiles: int
    tile_pairs: int
    stretches: int
    wake_interval: int  # Pairs wake only at multiples of this many steps.
    polar_from: int  # The pairs from here on use the form in sin²θ.


class Legendre(NamedTuple):
    """The arguments of the Legendre kernels."""

    groups: Groups
    pairs: Pairs
    starts: Starts
    amplitudes: Complexes  # [slab, channel, 2 * step + parity, slot]
    amplitude_parts: Reals  # the same memory, as real numbers
    modes: Complexes
    pair_scales: Reals  # [pair]: the factors of the modes, such as quadrature weights
    real: int  # whether the maps are real
    channels: int
    slabs: int  # Analysis on a GPU may leave several sums, each over a share of the tiles.


@inline
def column_of(m: int, half_width: int) -> int:
    """Return the place of an order in a row of modes."""
    return as_uint32((as_uint32(m) >> 1) + (m & 1) * half_width)


@inline
def mode_index(pairs: Pairs, channel: int, pair: int, m: int) -> int:
    """Return the index of a mode in a pair's first row. The second row is 2 * half_width further on."""
    return (channel * pairs.total + pair) * 4 * pairs.half_width + column_of(m, pairs.half_width)


@inline
def rows_from_rings(north: complex, south: complex, real: int) -> tuple[complex, complex]:
    """Return what a pair's two rows store, given a mode on each of its rings."""
    if real:
        return north + times_i(south), conj(north) + times_i(conj(south))
    return north, south


@inline
def rings_from_rows(first: complex, second: complex, real: int, scale: float) -> tuple[complex, complex]:
    """Undo `rows_from_rings`, and multiply by `scale`."""
    if real:
        first, second, scale = first + conj(second), times_i(conj(second) - first), 0.5 * scale
    return scaled(first, scale), scaled(second, scale)


@inline
def rows_from_parities(args: Legendre, pair: int, even: complex, odd: complex) -> tuple[complex, complex]:
    """Return what a pair's two rows store, given the sums over the even and over the odd degrees."""
    scale = args.pair_scales[pair]
    even = scaled(even, scale)
    odd = scaled(odd, scale * args.pairs.cos[pair])
    north = even + odd
    south = even - odd if args.pairs.mirrored[pair] else scaled(even, 0.0)
    return rows_from_rings(north, south, args.real)


@inline
def store_parts(args: Legendre, channel: int, pair: int, m: int, even: complex, odd: complex) -> None:
    """Write `rows_from_parities` to the modes, if the pair holds this order."""
    pairs = args.pairs
    if m <= pairs.limits[pair]:
        first, second = rows_from_parities(args, pair, even, odd)
        at = mode_index(pairs, channel, pair, m)
        store(args.modes, at, first)
        store(args.modes, at + 2 * pairs.half_width, second)


@inline
def load_rows(pairs: Pairs, modes: Complexes, channel: int, pair: int, m: int) -> tuple[complex, complex]:
    """Return an order's modes in a pair's two rows, or zeros if the pair does not hold it."""
    first, second = 0j, 0j
    if m <= pairs.limits[pair]:
        at = mode_index(pairs, channel, pair, m)
        first, second = load(modes, at), load(modes, at + 2 * pairs.half_width)
    return first, second


@inline
def parities_from_rows(args: Legendre, pair: int, first: complex, second: complex) -> tuple[complex, complex]:
    """Return what the even and odd degrees multiply in analysis: the adjoint of `rows_from_parities`."""
    north, south = rings_from_rows(first, second, args.real, args.pair_scales[pair])
    south = south if args.pairs.mirrored[pair] else scaled(north, 0.0)
    return north + south, scaled(north - south, args.pairs.cos[pair])


class RingModes(NamedTuple):
    """A buffer of modes, with the pairs that they belong to."""

    pairs: Pairs
    modes: Complexes
    real: int
