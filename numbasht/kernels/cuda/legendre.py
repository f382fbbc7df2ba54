"""The Legendre product: a group's recurrence, run on the fly, times 8 complex columns of each parity.

The columns are the group's orders, for as many channels as fill them. Lanes run different stretches of
the recurrence from stored start values, so each p goes from its register straight into the tile product.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht.kernels.cuda import simt
from numbasht.kernels.cuda.tiles import TILE_PRODUCTS
from numbasht.kernels.language import (
    Complexes,
    Reals,
    advance,
    divide,
    inline,
    load,
    local_complexes,
    local_reals,
    narrow,
    store,
)
from numbasht.kernels.modes import load_rows, parts_from_rows, store_parts
from numbasht.kernels.records import NEVER, NO_ORDER, Groups, Legendre, orders_of

SYNTHESIS_STRETCHES, ANALYSIS_STRETCHES = 4, 8
STEPS_AT_ONCE = 2
_ROW = 36  # a warp's 32 pairs of partial sums, padded so that two rows meet different banks
_PARTIALS = 4 * _ROW * STEPS_AT_ONCE  # complex numbers that one warp of the analysis posts at once


def analysis_shared_bytes(warps: int) -> int:
    """Two buffers of complex numbers."""
    return 2 * 16 * warps * _PARTIALS


class Column(NamedTuple):
    channel: int
    order: int
    origin: int  # of its amplitudes


@inline
def block_task(groups: Groups, channels: int, parts: int) -> tuple[int, int, int]:
    """The block's group, first channel and part. The longest groups come first."""
    channels_log2 = 3 - groups.size_log2  # of the channels that fill 8 columns
    rest, part = divide(simt.block(), parts)
    group, channel_set = divide(rest, ((channels - 1) >> channels_log2) + 1)
    return group, channel_set << channels_log2, part


@inline
def column_at(groups: Groups, channels: int, group: int, first_channel: int, index: int) -> Column:
    """One of the block's 8 columns. Past the last channel it is empty, with the first one's amplitudes."""
    slot, channel = index & ((1 << groups.size_log2) - 1), first_channel + (index >> groups.size_log2)
    used = channel < channels
    channel = channel if used else first_channel
    order = orders_of(groups, group, channel)[slot] if used else NO_ORDER
    origin = ((channel * groups.steps + groups.offsets[group]) << (groups.size_log2 + 1)) + slot
    return Column(channel, order, origin)


@inline
def _variable(args: Legendre, pair: int) -> float:
    """The recurrence's u: sin²θ near the poles, and otherwise cos²θ."""
    value = (args.pairs.sin if pair >= args.starts.polar_from else args.pairs.cos)[pair]
    return value * value


@inline
def _coefficients(args: Legendre, group: int, pair: int, step: int) -> Complexes:
    form = args.groups.steps if pair >= args.starts.polar_from else 0
    return advance(args.groups.recurrence, form + args.groups.offsets[group] + step)


def _recurrences(count: int, spacing: int, stretches: int) -> tuple[Callable[..., int], Callable[..., None]]:
    """Functions for a lane's `count` recurrences: one stretch of every `spacing`-th pair.

    Their state is p[r] = (p[k-1], p[k]), held as a complex number.
    """

    @inline
    def wake(
        args: Legendre, p: Complexes, group: int, pair: int, stretch: int, length: int, step: int
    ) -> int:
        """Load the recurrences that start at this step of the stretch, and return when the next one does."""
        starts, soonest = args.starts, NEVER
        entry = group * starts.tiles * starts.tile_pairs + pair
        values, wakes = advance(starts.values, entry * stretches + stretch), advance(starts.wakes, entry)
        begin = stretch * length
        for r in range(count):
            value = load(values, spacing * r * stretches)
            when = narrow(max(narrow(wakes[spacing * r]), narrow(begin)) - begin)
            p[r] = value if when == narrow(step) else p[r]
            soonest = min(narrow(soonest), when if when > narrow(step) else NEVER)
        return soonest

    @inline
    def step_on(p: Complexes, u: Reals, ab: complex) -> None:
        for r in range(count):
            p[r] = complex(p[r].imag, (ab.real * u[r] + ab.imag) * p[r].imag + p[r].real)

    return wake, step_on


def legendre_synthesis(tile_product: str, warp_pairs: int) -> Callable[[Legendre], None]:
    multiply = TILE_PRODUCTS[tile_product]
    count, sum_count = warp_pairs // 8, warp_pairs
    wake, step_on = _recurrences(count, 8, SYNTHESIS_STRETCHES)

    @inline
    def accumulate(sums: Reals, p: Complexes, even: complex, odd: complex) -> None:
        """Add one step of all 4 stretches to sums[16 pairs, parity, part, c[0:4]]."""
        for rows in range(count // 2):
            top, bottom = p[2 * rows].imag, p[2 * rows + 1].imag
            multiply(advance(sums, 16 * rows), top, bottom, even.real)
            multiply(advance(sums, 16 * rows + 4), top, bottom, even.imag)
            multiply(advance(sums, 16 * rows + 8), top, bottom, odd.real)
            multiply(advance(sums, 16 * rows + 12), top, bottom, odd.imag)

    @inline
    def store_column(args: Legendre, column: Column, pair: int, sums: Reals) -> None:
        for r in range(count):
            at = 16 * (r >> 1) + 2 * (r & 1)  # its tile product, and the top or bottom row in that
            even, odd = complex(sums[at], sums[at + 4]), complex(sums[at + 8], sums[at + 12])
            store_parts(args, column.channel, pair + 8 * r, column.order, even, odd)

    def kernel(args: Legendre) -> None:
        """modes[pair, column] = Σ p[k](pair) amplitudes[k, column].

        A block owns a tile of pairs for one group, and a warp `warp_pairs` of them. Lane 4 g + t runs
        stretch t for every 8th pair from g, and ends with their sums for columns t and t + 4.
        """
        groups, starts = args.groups, args.starts
        group, channel, tile = block_task(groups, args.channels, starts.tiles)
        g, stretch = (simt.thread() >> 2) & 7, simt.thread() & 3
        pair = tile * starts.tile_pairs + (simt.thread() >> 5) * warp_pairs + g
        length = starts.lengths[group * starts.tiles + tile]
        if length < 0:
            return
        first = starts.firsts[group * starts.tiles + tile] + stretch * length
        row = 1 << groups.size_log2
        # A lane ends with columns 2t and 2t + 1 of the product. Feed those with t and t + 4, so that
        # neighbouring lanes write neighbouring orders.
        fed_column = (g >> 1) + 4 * (g & 1)
        origin = column_at(groups, args.channels, group, channel, fed_column).origin
        amplitudes = advance(args.amplitudes, origin + 2 * row * first)
        coefficients = _coefficients(args, group, pair, first)

        sums, p, u = local_reals(sum_count), local_complexes(count), local_reals(count)
        for index in range(sum_count):
            sums[index] = 0.0
        for r in range(count):
            p[r], u[r] = 0j, _variable(args, pair + 8 * r)
        upcoming = load(amplitudes, 0), load(amplitudes, row), load(coefficients, 0)  # always a step ahead
        step, next_wake = 0, 0
        while step < length:
            if step == next_wake:
                next_wake = wake(args, p, group, pair, stretch, length, step)
            for _ in range(STEPS_AT_ONCE):
                even, odd, ab = upcoming
                amplitudes, coefficients = advance(amplitudes, 2 * row), advance(coefficients, 1)
                upcoming = load(amplitudes, 0), load(amplitudes, row), load(coefficients, 0)
                accumulate(sums, p, even, odd)
                step_on(p, u, ab)
            step += STEPS_AT_ONCE
        store_column(args, column_at(groups, args.channels, group, channel, stretch), pair, sums)
        store_column(
            args, column_at(groups, args.channels, group, channel, stretch + 4), pair, advance(sums, 1)
        )

    return kernel


class Pending(NamedTuple):
    """Where the partial sums in shared memory belong."""

    target: Reals
    stretch_stride: int
    step_stride: int
    wanted: bool


@inline
def _clear_sums(args: Legendre, group: int, channel: int, slab_origin: int) -> None:
    groups = args.groups
    column = column_at(groups, args.channels, group, channel, simt.thread() & 7)
    row = simt.thread() >> 3
    while row < 2 * (groups.offsets[group + 1] - groups.offsets[group]):
        store(args.amplitudes, slab_origin + column.origin + (row << groups.size_log2), 0j)
        row += simt.threads() >> 3


def legendre_analysis(tile_product: str, warp_pairs: int, warps: int) -> Callable[[Legendre], None]:
    multiply = TILE_PRODUCTS[tile_product]
    # Adding up one step takes 4 warps, so a thread has a share in both steps of a round, or in one.
    count, shares = warp_pairs // 4, STEPS_AT_ONCE * 4 // warps
    assert warps in (4, 8)
    wake, step_on = _recurrences(count, 4, ANALYSIS_STRETCHES)

    @inline
    def load_column(args: Legendre, column: Column, pair: int, even: Complexes, odd: Complexes) -> None:
        for r in range(count):  # all the loads first, so that they overlap
            even[r], odd[r] = load_rows(args.pairs, args.modes, column.channel, pair + 4 * r, column.order)
        for r in range(count):
            even[r], odd[r] = parts_from_rows(args, pair + 4 * r, even[r], odd[r])

    @inline
    def sum_over_pairs(p: Complexes, even: Complexes, odd: Complexes, partial: Complexes) -> None:
        """One step. A is the modes, with imaginary parts 8 rows below real ones; B is p[pair, stretch]."""
        sums = local_reals(8)
        for index in range(8):
            sums[index] = 0.0
        for r in range(count):
            multiply(sums, even[r].real, even[r].imag, p[r].imag)
            multiply(advance(sums, 4), odd[r].real, odd[r].imag, p[r].imag)
        for index in range(4):  # 2 * parity + part; each entry holds two stretches
            store(partial, _ROW * index, complex(sums[2 * index], sums[2 * index + 1]))

    @inline
    def add_partials(partials: Complexes, pending: Pending, share: int) -> None:
        """Sum two stretches of one entry over the warps, and add them to the amplitudes."""
        own = advance(partials, 4 * _ROW * share)
        total = load(own, 0)
        for warp in range(1, warps):
            total += load(own, warp * _PARTIALS)
        target = advance(pending.target, share * pending.step_stride)
        total = total if pending.wanted else 0j  # a branch would keep these sums apart from the products
        simt.add_to(target, total.real)
        simt.add_to(advance(target, pending.stretch_stride), total.imag)

    def kernel(args: Legendre) -> None:
        """amplitudes[slab, k, column] = Σ over the slab's pairs of p[k](pair) modes[pair, column].

        A block owns one slab of one group and takes its tiles in turn, so sums always have the same
        order. A warp keeps the modes of `warp_pairs` pairs in registers. Lane 4 g + t holds column g and
        runs stretch g, for every 4th pair from t. Warps meet in two shared buffers, used in turn.
        """
        groups, starts = args.groups, args.starts
        group, channel, slab = block_task(groups, args.channels, args.slabs)
        lane, warp = simt.thread() & 31, simt.thread() >> 5
        stretch = lane >> 2
        slab_origin = (slab * args.channels * groups.steps) << (groups.size_log2 + 1)
        _clear_sums(args, group, channel, slab_origin)
        simt.barrier()
        # What this thread sums over the warps: a part, a lane's entry, a parity and, with 8 warps, a step.
        part, entry, row = simt.thread() & 1, (simt.thread() >> 1) & 31, simt.thread() >> 6
        # Entry 4 g + t holds column g, for stretches 2t and 2t + 1.
        summed = column_at(groups, args.channels, group, channel, entry >> 2)
        sums = advance(
            args.amplitude_parts, 2 * (slab_origin + summed.origin + (row << groups.size_log2)) + part
        )
        posted = advance(simt.shared_complexes(), _ROW * (2 * row + part) + entry)
        own = advance(simt.shared_complexes(), warp * _PARTIALS + lane)
        step_reals = 4 << groups.size_log2  # 2 parities of 2 parts, for each slot
        pending = Pending(sums, 0, step_reals, False)

        p, u = local_complexes(count), local_reals(count)
        even, odd = local_complexes(count), local_complexes(count)
        tile, buffer = slab, 0
        while tile < starts.tiles and starts.lengths[group * starts.tiles + tile] > 0:
            first = starts.firsts[group * starts.tiles + tile]
            length = starts.lengths[group * starts.tiles + tile]
            pair = tile * starts.tile_pairs + warp * warp_pairs + (lane & 3)
            load_column(args, column_at(groups, args.channels, group, channel, stretch), pair, even, odd)
            for r in range(count):
                p[r], u[r] = 0j, _variable(args, pair + 4 * r)
            coefficients = _coefficients(args, group, pair, first + stretch * length + (lane & 1))
            target = advance(sums, (first + 2 * (entry & 3) * length) * pending.step_stride)
            upcoming = load(coefficients, 0)
            step, next_wake = 0, 0
            while step < length:
                if step == next_wake:
                    next_wake = wake(args, p, group, pair, stretch, length, step)
                # Neighbouring lanes fetch a step's coefficients each, a whole round ahead.
                coefficients = advance(coefficients, STEPS_AT_ONCE)
                held, upcoming = upcoming, load(coefficients, 0)
                for ahead in range(STEPS_AT_ONCE):
                    if ahead < shares:  # the last round's sums, in the shadow of this round's products
                        add_partials(advance(posted, warps * _PARTIALS - buffer), pending, ahead)
                    sum_over_pairs(p, even, odd, advance(own, buffer + 4 * _ROW * ahead))
                    holder = (lane & 0b11110) + ahead  # the even lane of the two has the first step
                    step_on(p, u, complex(simt.shuffle(held.real, holder), simt.shuffle(held.imag, holder)))
                simt.barrier()
                stride = pending.step_stride
                pending = Pending(target, narrow(length * stride), stride, summed.order != NO_ORDER)
                target = advance(target, STEPS_AT_ONCE * stride)
                step, buffer = narrow(step + STEPS_AT_ONCE), narrow(warps * _PARTIALS - buffer)
            tile += args.slabs
        for share in range(shares):  # the last round's
            add_partials(advance(posted, warps * _PARTIALS - buffer), pending, share)

    return kernel
