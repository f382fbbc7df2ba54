"""The Legendre product on a CPU.

A task takes one channel of one group of 8 orders, so each step has a row of 32 real amplitudes: 8 complex
ones for the even degree, and 8 for the odd. It goes through the pairs of rings in tiles. For each, it writes
a block of the recurrence's values into the L1 cache, and multiplies that block with `cpu_tiles.py`.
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
from numbasht._geometry.rings import Integers
from numbasht.kernels.legendre.common import (
    NEVER,
    PADDING_STEPS,
    Groups,
    Legendre,
    Starts,
    load_rows,
    mode_index,
    orders_of,
    parities_from_rows,
    rows_from_parities,
    store_parts,
)
from numbasht.kernels.legendre.cpu_tiles import COLUMNS, ROWS, tile_product
from numbasht.kernels.legendre.tables import Tiling

GROUP_SIZE = COLUMNS // 4
_ODD = COLUMNS // 2  # where the odd degree starts in a row
PAIRS = 48  # in a tile
STEPS = 48  # in a block. A block and one operand stay in L1, and fewer steps were 5% slower on an EPYC.
_BLOCK_SIZE = PAIRS * STEPS
_PARTS_SIZE = PAIRS * COLUMNS
_STATE_SIZE = 3 * PAIRS
_WORTH_RESTARTING = 32  # A stretch of fewer steps gathers too little error to need its stored values.
_SIZEABLE = 2.0**-70
Recurrence = tuple[Any, Any, Any]  # vectors over some pairs: u, p[k-1] or d[k], and p[k]


@inline
def _begin_tile(args: Legendre, state: Reals, pair: int) -> None:
    """Clear the tile's recurrences. `state` has a row each for u, for p[k-1] or d[k], and for p[k]."""
    for r in range(args.starts.tile_pairs):  # With a constant bound, LLVM would break `state` into scalars.
        state[r] = args.starts.variables[pair + r]
        state[PAIRS + r] = 0.0
        state[2 * PAIRS + r] = 0.0


@inline
def _wake(starts: Starts, state: Reals, entry: int, step: int, length: int) -> int:
    """Load the recurrences that start or restart at this step, and return when the next one does."""
    stretch, within = divide(step, length)
    restarts = length >= _WORTH_RESTARTING
    soonest = step - within + length if restarts and stretch + 1 < starts.stretches else NEVER
    for r in range(starts.tile_pairs):
        wake_step = starts.wakes[entry + r]
        if wake_step > step:
            soonest = min(soonest, wake_step)
        elif wake_step == step or within == 0:
            value = load(starts.values, (entry + r) * starts.stretches + stretch)
            state[PAIRS + r], state[2 * PAIRS + r] = value.real, value.imag
    return soonest


@inline
def _is_sizeable(values: Reals, count: int) -> bool:
    """Return whether subnormal numbers are negligible beside the largest of these."""
    index = 0
    while index < count and abs(values[index]) < _SIZEABLE:
        index += 1
    return index < count


@inline
def _prefetch_modes(args: Legendre, channel: int, pair: int, m: int) -> None:
    """Each pair's modes are on another page, where the hardware will not look for them by itself."""
    if 0 <= pair < args.pairs.total and m <= args.pairs.limits[pair]:
        first = advance(args.modes, mode_index(args.pairs, channel, pair, m))
        for slot in range(0, GROUP_SIZE, 4):
            prefetch(advance(first, slot))
            prefetch(advance(first, 2 * args.pairs.half_width + slot))


def _block_filler(width: int, single: bool) -> Callable[..., None]:
    """Make the function that runs a tile's recurrences, on vectors of `width` pairs."""

    @inline
    def load_recurrence(state: Reals, r: int) -> Recurrence:
        u = load_vector(state, r, width)
        return u, load_vector(state, PAIRS + r, width), load_vector(state, 2 * PAIRS + r, width)

    @inline
    def store_recurrence(state: Reals, r: int, recurrence: Recurrence) -> None:
        store_vector(state, PAIRS + r, recurrence[1])
        store_vector(state, 2 * PAIRS + r, recurrence[2])

    @inline
    def plain_step(groups: Groups, step: int, recurrence: Recurrence) -> Recurrence:
        ab = load(groups.recurrence, step)
        u, previous, current = recurrence
        return u, current, multiply_add(multiply_add(ab.real, u, ab.imag), current, previous)

    @inline
    def difference_step(groups: Groups, step: int, recurrence: Recurrence) -> Recurrence:
        factors = load(groups.differences, 2 * step)
        ratio = load(groups.differences, 2 * step + 1).real
        u, difference, current = recurrence
        difference = multiply_add(times(factors.real, u), current, times(factors.imag, difference))
        return u, difference, multiply_add(ratio, current, difference)

    take_step = difference_step if single else plain_step

    @inline
    def record_and_step(groups: Groups, step: int, recurrence: Recurrence, row: Reals, at: int) -> Recurrence:
        following = take_step(groups, step, recurrence)
        store_vector(row, at, recurrence[2])
        return following

    @inline
    def fill_block(args: Legendre, state: Reals, block: Reals, first: int, steps: int, pairs: int) -> None:
        """Write block[step, pair] = p, for so many `steps` from the `first` in the table of coefficients."""
        for r in range(0, pairs, 3 * width):
            a = load_recurrence(state, r)
            b = load_recurrence(state, r + width)
            c = load_recurrence(state, r + 2 * width)
            for k in range(steps):
                row = advance(block, PAIRS * k + r)
                a = record_and_step(args.groups, first + k, a, row, 0)
                b = record_and_step(args.groups, first + k, b, row, width)
                c = record_and_step(args.groups, first + k, c, row, 2 * width)
            store_recurrence(state, r, a)
            store_recurrence(state, r + width, b)
            store_recurrence(state, r + 2 * width, c)

    return fill_block


def _mode_mover(adjoint: bool) -> Callable[..., None]:
    """Make the function that stores a tile's modes from `parts`, or for the `adjoint`, loads them into it.

    `parts` has a row for each pair, with the sums of the even degrees and then those of the odd ones.
    """

    @inline
    def move_as_vectors(args: Legendre, row: Reals, channel: int, pair: int, m: int) -> None:
        """Move a pair's modes for 8 orders that lie side by side, from m on."""
        first = advance(args.modes, mode_index(args.pairs, channel, pair, m))
        second = advance(first, 2 * args.pairs.half_width)
        for slot in range(0, GROUP_SIZE, 4):
            if adjoint:
                even, odd = parities_from_rows(args, pair, load_quad(first, slot), load_quad(second, slot))
                store_quad(row, 2 * slot, even)
                store_quad(row, 2 * slot + _ODD, odd)
            else:
                modes = rows_from_parities(
                    args, pair, load_quad(row, 2 * slot), load_quad(row, 2 * slot + _ODD)
                )
                store_quad(first, slot, modes[0])
                store_quad(second, slot, modes[1])

    @inline
    def move_modes(
        args: Legendre, parts: Reals, orders: Longs, channel: int, first_pair: int, pairs: int
    ) -> None:
        for pair in range(first_pair, first_pair + pairs):
            row = advance(parts, COLUMNS * (pair - first_pair))
            # Usually the slots hold m, m + 2, …, all within the pair's limit.
            if orders[0] + 2 * (GROUP_SIZE - 1) == orders[GROUP_SIZE - 1] <= args.pairs.limits[pair]:
                move_as_vectors(args, row, channel, pair, orders[0])
                continue
            for slot in range(GROUP_SIZE):
                at = advance(row, 2 * slot)
                if adjoint:
                    modes = load_rows(args.pairs, args.modes, channel, pair, orders[slot])
                    even, odd = parities_from_rows(args, pair, modes[0], modes[1])
                    at[0], at[1], at[_ODD], at[_ODD + 1] = even.real, even.imag, odd.real, odd.imag
                else:
                    even, odd = complex(at[0], at[1]), complex(at[_ODD], at[_ODD + 1])
                    store_parts(args, channel, pair, orders[slot], even, odd)

    return move_modes


def legendre(adjoint: bool, lanes: int, registers: int, single: bool) -> Callable[[Legendre, int, int], None]:
    """Make the kernel for a CPU with so many vector `registers`, of so many `lanes`."""
    # Each step waits for the last, so three vectors of recurrences run at once, as wide as the registers
    # allow. They are not one vector, as LLVM scalarises a loop's vector whose length is no power of two.
    fill_block = _block_filler(min(lanes * registers // 16, PAIRS // 3), single)
    move_modes = _mode_mover(adjoint)
    # A block is p[step, pair]. Synthesis sums over its steps, and analysis over its pairs.
    row_stride, inner_stride = (PAIRS, 1) if adjoint else (1, PAIRS)
    accumulate = tile_product(lanes, registers, row_stride, inner_stride, backwards=adjoint)

    def task(args: Legendre, number: int, _thread: int) -> None:
        groups, starts = args.groups, args.starts
        group, channel = divide(number, args.channels)
        offset = groups.offsets[group]
        orders = orders_of(groups, group, channel)
        amplitudes = advance(args.amplitude_parts, COLUMNS * (channel * groups.steps + offset))
        amplitude_count = COLUMNS * (groups.offsets[group + 1] - offset)
        state = local_reals(_STATE_SIZE)
        block = local_reals(_BLOCK_SIZE)
        parts = local_reals(_PARTS_SIZE)
        # In single precision the first terms of a sum underflow. Subnormal results are very slow, so they are
        # flushed to zero, unless the data is so small that they matter.
        flushes = (
            single and not adjoint and _is_sizeable(amplitudes, amplitude_count - COLUMNS * PADDING_STEPS)
        )
        if adjoint:
            for index in range(amplitude_count):
                amplitudes[index] = 0.0
        for tiles_done in range(starts.tiles):
            # Analysis adds the equator's terms last: they are the largest, and would cost the others digits.
            tile = starts.tiles - 1 - tiles_done if adjoint else tiles_done
            first_step = starts.firsts[group * starts.tiles + tile]
            length = starts.lengths[group * starts.tiles + tile]
            if length < 0:
                continue
            pair = PAIRS * tile
            pairs = min(PAIRS, args.pairs.total - pair)
            first_coefficient = (groups.steps if pair >= starts.polar_from else 0) + offset + first_step
            _begin_tile(args, state, pair)
            if adjoint:
                move_modes(args, parts, orders, channel, pair, pairs)
                flushes = single and _is_sizeable(parts, COLUMNS * pairs)
            else:
                for index in range(COLUMNS * starts.tile_pairs):
                    parts[index] = 0.0
            callers_mode = swap_mode(FLUSHING_MODE) if flushes else 0

            # Between products, prefetch a few of the pairs that move next. In synthesis those are this
            # tile's, and in analysis the next one's.
            next_prefetch = pair - PAIRS * adjoint
            prefetch_end = pair + PAIRS * (1 - adjoint)
            entry = group * starts.tiles * PAIRS + pair
            total_steps = starts.stretches * length
            next_wake = 0
            for block_start in range(0, total_steps, STEPS):
                steps = min(STEPS, total_steps - block_start)
                # The last product of analysis may reach past `steps`, into the padding.
                block_end = block_start + min(STEPS, steps + ROWS * adjoint)
                step = block_start
                while step < block_end:
                    if step == next_wake:
                        next_wake = _wake(starts, state, entry, step, length)
                    run = min(block_end, next_wake) - step
                    rows = advance(block, PAIRS * (step - block_start))
                    fill_block(args, state, rows, first_coefficient + step, run, pairs)
                    step += run
                block_amplitudes = advance(amplitudes, COLUMNS * (first_step + block_start))
                if adjoint:
                    for k in range(0, steps, ROWS):
                        for _ in range(min(3, prefetch_end - next_prefetch)):
                            _prefetch_modes(args, channel, next_prefetch, orders[0])
                            next_prefetch += 1
                        accumulate(
                            advance(block_amplitudes, COLUMNS * k), advance(block, PAIRS * k), parts, pairs
                        )
                else:
                    for r in range(0, pairs, ROWS):
                        for _ in range(min(2, prefetch_end - next_prefetch)):
                            _prefetch_modes(args, channel, next_prefetch, orders[0])
                            next_prefetch += 1
                        accumulate(advance(parts, COLUMNS * r), advance(block, r), block_amplitudes, steps)
            if flushes:
                swap_mode(callers_mode)
            if not adjoint:
                move_modes(args, parts, orders, channel, pair, pairs)

    return task


def group_size(backend: CpuBackend) -> int:
    """Return how many orders share a recurrence."""
    return GROUP_SIZE


def tiling(backend: CpuBackend, adjoint: bool, few: bool) -> Tiling:
    if backend.single:  # In more than 12 steps, a value could grow from too small for a float32 to matter.
        return Tiling(PAIRS, PAIRS, stretches=4, step_multiple=1, wake_interval=12, by_differences=True)
    return Tiling(PAIRS, PAIRS, stretches=1, step_multiple=1, wake_interval=STEPS)


def slabs(backend: CpuBackend, lengths: Integers, channels: int, few: bool) -> int:
    """A task sums over all the rings itself, so analysis leaves one sum."""
    return 1


def launch(backend: CpuBackend, args: Legendre, adjoint: bool, few: bool) -> Launch:
    kernel = backend.kernel(legendre, adjoint, backend.lanes, backend.config.vector_registers, backend.single)
    nanoseconds = 0.7 * args.groups.steps * args.pairs.total * args.channels
    return Tasks(kernel, args, args.groups.total * args.channels, nanoseconds)
