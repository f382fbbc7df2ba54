"""The tables and buffers that the stages share, and the arguments of the stages that both devices have.

A *channel* is one set of orders m >= 0: a real map has one, a complex map two (m and -m). A *pair* is
a ring and its mirror image, if it has one. A *step* k of a recurrence covers two degrees.

    coefficients, amplitudes   complex [channel, 2 * step + parity, slot]   steps of all groups, end to end
    modes                   complex [channel, pair, 2, column]           see `modes.py`
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht.kernels.binding import Memory, Parameter
from numbasht.kernels.language import Complexes, Ints, Longs, Reals, Singles, advance, divide, inline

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


class Numbers(NamedTuple):
    """A caller's array, which may be `single` in a kernel for double. The pointers are one address."""

    reals: Reals
    complexes: Complexes
    singles: Singles
    single: int


def numbers(memory: Memory | Parameter, single: bool = False) -> Numbers:
    return Numbers(memory, memory, memory, int(single))


class Operand(NamedTuple):
    """A further array of a call."""

    numbers: Numbers
    stride: int  # real numbers from one map's to the next one's; 0 if all maps share it


class Sweeps(NamedTuple):
    groups: Groups
    coefficients: Complexes
    amplitudes: Complexes  # [slab, channel, ...]
    carries: Complexes  # scratch
    L: int
    L_lower: int
    channels: int
    slabs: int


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
