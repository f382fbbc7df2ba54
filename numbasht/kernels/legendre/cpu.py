"""The Legendre product on a CPU: a block of the recurrence into L1, then a register-tiled matrix product.

A task owns one channel of one group of 8 orders, so each row of amplitudes is 32 real numbers.
"""

from collections.abc import Callable
from typing import Any

from numbasht._compiler.atomics import FLUSHING_MODE, swap_mode
from numbasht._compiler.language import Longs, Reals, advance, divide, inline, load, local_reals
from numbasht._compiler.quads import load_quad, store_quad
from numbasht._compiler.simd import load_vector, multiply_add, prefetch, store_vector, times
from numbasht._devices.base import Launch
from numbasht._devices.cpu.backend import CpuBackend
from numbasht._devices.cpu.teams import Tasks
from numbasht.kernels.legendre.common import (
    NEVER,
    PADDING_STEPS,
    Groups,
    Legendre,
    Starts,
    load_rows,
    mode_index,
    orders_of,
    parts_from_rows,
    rows_from_parts,
    store_parts,
)
from numbasht.kernels.legendre.cpu_tiles import COLUMNS, ROWS, tile_product
from numbasht.kernels.legendre.tables import Tiling

GROUP_SIZE = COLUMNS // 4
_ODD = COLUMNS // 2  # where a row's odd degrees start, after 8 complex even ones
PAIRS, STEPS = 48, 48  # a block and one operand stay in L1; fewer steps were 5% slower on an EPYC
_BLOCK, _TILE, _STATE = PAIRS * STEPS, PAIRS * COLUMNS, 3 * PAIRS
_WORTH_RESTARTING = 32  # steps of a stretch; fewer gather too little error
_SIZEABLE = 2.0**-70
State = tuple[Any, Any, Any]  # vectors of u, p[k-1] or d[k], and p[k]


@inline
def _begin_tile(args: Legendre, state: Reals, pair: int) -> None:
    """`state` holds u, p[k-1] or d[k], and p[k] for each pair of the tile."""
    for r in range(args.starts.tile_pairs):  # with a constant bound, LLVM would break `state` into scalars
        state[r], state[PAIRS + r], state[2 * PAIRS + r] = args.starts.variables[pair + r], 0.0, 0.0


@inline
def _wake(starts: Starts, state: Reals, entry: int, step: int, length: int) -> int:
    """Load the recurrences that start or restart at this step, and return when the next one does."""
    stretch, within = divide(step, length)
    restarts = length >= _WORTH_RESTARTING
    soonest = step - within + length if restarts and stretch + 1 < starts.stretches else NEVER
    for r in range(starts.tile_pairs):
        when = starts.wakes[entry + r]
        if when > step:
            soonest = min(soonest, when)
        elif when == step or within == 0:
            value = load(starts.values, (entry + r) * starts.stretches + stretch)
            state[PAIRS + r], state[2 * PAIRS + r] = value.real, value.imag
    return soonest


@inline
def _is_sizeable(values: Reals, count: int) -> bool:
    """Whether subnormal numbers are negligible beside these."""
    index = 0
    while index < count and abs(values[index]) < _SIZEABLE:
        index += 1
    return index < count


def legendre(adjoint: bool, lanes: int, registers: int, single: bool) -> Callable[[Legendre, int, int], None]:
    # Each step waits for the last, so three vectors of recurrences run at once, as wide as the registers
    # allow. They are not one vector, as LLVM scalarises a loop's vector whose length is no power of two.
    width = min(lanes * registers // 16, PAIRS // 3)
    # A block is p[step, pair]. Synthesis sums over its steps, and analysis over its pairs.
    accumulate = tile_product(lanes, registers, *((PAIRS, 1) if adjoint else (1, PAIRS)), backwards=adjoint)

    @inline
    def load_state(state: Reals, r: int) -> State:
        u = load_vector(state, r, width)
        return u, load_vector(state, PAIRS + r, width), load_vector(state, 2 * PAIRS + r, width)

    @inline
    def store_state(state: Reals, r: int, own: State) -> None:
        store_vector(state, PAIRS + r, own[1])
        store_vector(state, 2 * PAIRS + r, own[2])

    @inline
    def plain_step(groups: Groups, step: int, own: State) -> State:
        ab, (u, previous, current) = load(groups.recurrence, step), own
        return u, current, multiply_add(multiply_add(ab.real, u, ab.imag), current, previous)

    @inline
    def difference_step(groups: Groups, step: int, own: State) -> State:
        factors, ratio = load(groups.differences, 2 * step), load(groups.differences, 2 * step + 1).real
        u, difference, current = own
        difference = multiply_add(times(factors.real, u), current, times(factors.imag, difference))
        return u, difference, multiply_add(ratio, current, difference)

    take_step = difference_step if single else plain_step

    @inline
    def record_and_step(groups: Groups, step: int, own: State, row: Reals, at: int) -> State:
        following = take_step(groups, step, own)
        store_vector(row, at, own[2])
        return following

    @inline
    def run_recurrence(
        args: Legendre, state: Reals, block: Reals, first: int, steps: int, pairs: int
    ) -> None:
        for r in range(0, pairs, 3 * width):
            a, b, c = load_state(state, r), load_state(state, r + width), load_state(state, r + 2 * width)
            for k in range(steps):
                row = advance(block, PAIRS * k + r)
                a = record_and_step(args.groups, first + k, a, row, 0)
                b = record_and_step(args.groups, first + k, b, row, width)
                c = record_and_step(args.groups, first + k, c, row, 2 * width)
            store_state(state, r, a)
            store_state(state, r + width, b)
            store_state(state, r + 2 * width, c)

    @inline
    def move_row(args: Legendre, parts: Reals, channel: int, pair: int, m: int) -> None:
        """A pair's modes for 8 orders that lie side by side, from m on."""
        first = advance(args.modes, mode_index(args.pairs, channel, pair, m))
        second = advance(first, 2 * args.pairs.half_width)
        for slot in range(0, GROUP_SIZE, 4):
            if adjoint:
                even, odd = parts_from_rows(args, pair, load_quad(first, slot), load_quad(second, slot))
                store_quad(parts, 2 * slot, even)
                store_quad(parts, 2 * slot + _ODD, odd)
            else:
                rows = rows_from_parts(
                    args, pair, load_quad(parts, 2 * slot), load_quad(parts, 2 * slot + _ODD)
                )
                store_quad(first, slot, rows[0])
                store_quad(second, slot, rows[1])

    @inline
    def move_tile(
        args: Legendre, parts: Reals, orders: Longs, channel: int, first_pair: int, pairs: int
    ) -> None:
        """Between the modes and the tile's even and odd parts."""
        for pair in range(first_pair, first_pair + pairs):
            own = advance(parts, COLUMNS * (pair - first_pair))
            # Usually the slots hold m, m + 2, …, all within the pair's limit, and move as vectors.
            if orders[0] + 2 * (GROUP_SIZE - 1) == orders[GROUP_SIZE - 1] <= args.pairs.limits[pair]:
                move_row(args, own, channel, pair, orders[0])
                continue
            for slot in range(GROUP_SIZE):
                at = advance(own, 2 * slot)
                if adjoint:
                    rows = load_rows(args.pairs, args.modes, channel, pair, orders[slot])
                    even, odd = parts_from_rows(args, pair, rows[0], rows[1])
                    at[0], at[1], at[_ODD], at[_ODD + 1] = even.real, even.imag, odd.real, odd.imag
                else:
                    even, odd = complex(at[0], at[1]), complex(at[_ODD], at[_ODD + 1])
                    store_parts(args, channel, pair, orders[slot], even, odd)

    @inline
    def fetch_ahead(args: Legendre, channel: int, pair: int, m: int) -> None:
        """Each pair's modes are on another page, where the hardware will not look."""
        if 0 <= pair < args.pairs.total and m <= args.pairs.limits[pair]:
            first = advance(args.modes, mode_index(args.pairs, channel, pair, m))
            for slot in range(0, GROUP_SIZE, 4):
                prefetch(advance(first, slot))
                prefetch(advance(first, 2 * args.pairs.half_width + slot))

    def task(args: Legendre, number: int, _thread: int) -> None:
        groups, starts = args.groups, args.starts
        group, channel = divide(number, args.channels)
        offset, orders = groups.offsets[group], orders_of(groups, group, channel)
        amplitudes = advance(args.amplitude_parts, COLUMNS * (channel * groups.steps + offset))
        state, block, parts = local_reals(_STATE), local_reals(_BLOCK), local_reals(_TILE)
        size = COLUMNS * (groups.offsets[group + 1] - offset)
        # In single precision the first terms of a sum underflow, and a subnormal result is very slow.
        flushes = single and not adjoint and _is_sizeable(amplitudes, size - COLUMNS * PADDING_STEPS)
        if adjoint:
            for index in range(size):
                amplitudes[index] = 0.0
        for count in range(starts.tiles):
            # Analysis adds the equator's terms last: they are the largest, and would cost the others digits.
            tile = starts.tiles - 1 - count if adjoint else count
            first, length = (
                starts.firsts[group * starts.tiles + tile],
                starts.lengths[group * starts.tiles + tile],
            )
            if length < 0:
                continue
            pair, next_wake = PAIRS * tile, 0
            form = groups.steps if pair >= starts.polar_from else 0
            pairs = min(PAIRS, args.pairs.total - pair)
            _begin_tile(args, state, pair)
            if adjoint:
                move_tile(args, parts, orders, channel, pair, pairs)
                flushes = single and _is_sizeable(parts, COLUMNS * pairs)
            else:
                for index in range(COLUMNS * starts.tile_pairs):
                    parts[index] = 0.0
            mode = swap_mode(FLUSHING_MODE) if flushes else 0
            # Prefetch, a few between products, the pairs that move next: this tile's, or in analysis the
            # next one's.
            ahead, last = pair - PAIRS * adjoint, pair + PAIRS * (1 - adjoint)
            entry, total = group * starts.tiles * PAIRS + pair, starts.stretches * length
            for step in range(0, total, STEPS):
                steps, own = min(STEPS, total - step), advance(amplitudes, COLUMNS * (first + step))
                # The last register tile of analysis may reach past `steps`, into the padding.
                at, end = step, step + min(STEPS, steps + ROWS * adjoint)
                while at < end:
                    if at == next_wake:
                        next_wake = _wake(starts, state, entry, at, length)
                    run = min(end, next_wake) - at
                    run_recurrence(
                        args,
                        state,
                        advance(block, PAIRS * (at - step)),
                        form + offset + first + at,
                        run,
                        pairs,
                    )
                    at += run
                if adjoint:
                    for k in range(0, steps, ROWS):
                        for _ in range(min(3, last - ahead)):
                            fetch_ahead(args, channel, ahead, orders[0])
                            ahead += 1
                        accumulate(advance(own, COLUMNS * k), advance(block, PAIRS * k), parts, pairs)
                else:
                    for r in range(0, pairs, ROWS):
                        for _ in range(min(2, last - ahead)):
                            fetch_ahead(args, channel, ahead, orders[0])
                            ahead += 1
                        accumulate(advance(parts, COLUMNS * r), advance(block, r), own, steps)
            if flushes:
                swap_mode(mode)
            if not adjoint:
                move_tile(args, parts, orders, channel, pair, pairs)

    return task


def group_size(backend: CpuBackend) -> int:
    """Return how many orders share a recurrence."""
    return GROUP_SIZE


def tiling(backend: CpuBackend, adjoint: bool) -> Tiling:
    if backend.single:  # in more than 12 steps, a value could grow from too small for a float32 to matter
        return Tiling(PAIRS, PAIRS, 4, 1, 12, by_differences=True)
    return Tiling(PAIRS, PAIRS, 1, 1, STEPS)


def slabs(backend: CpuBackend, groups: int, pairs: int, channels: int) -> int:
    """A task sums over all the rings itself, so analysis leaves one sum."""
    return 1


def launch(backend: CpuBackend, args: Legendre, adjoint: bool) -> Launch:
    kernel = backend.kernel(legendre, adjoint, backend.lanes, backend.config.vector_registers, backend.single)
    nanoseconds = 0.7 * args.groups.steps * args.pairs.total * args.channels
    return Tasks(kernel, args, args.groups.total * args.channels, nanoseconds)
