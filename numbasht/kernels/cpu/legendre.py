"""The Legendre product on a CPU: a block of the recurrence into L1, then a register-tiled matrix product.

A task owns one channel of one group of 8 orders, so each row of weights is 32 real numbers.
"""

from collections.abc import Callable

from numbasht.kernels.cpu.simd import load_vector, multiply_add, store_vector
from numbasht.kernels.language import Doubles, Longs, advance, divide, inline, load, local_doubles
from numbasht.kernels.modes import load_rows, parts_from_rows, store_parts
from numbasht.kernels.records import NEVER, Legendre, orders_of

GROUP_SIZE, COLUMNS = 8, 32
ROWS = 6  # of a register tile
PAIRS, STEPS = 48, 24  # with both operands, a block of this size fits in 32 KB
_BLOCK, _TILE, _STATE = PAIRS * STEPS, PAIRS * COLUMNS, 3 * PAIRS


@inline
def _begin_tile(args: Legendre, state: Doubles, pair: int) -> None:
    """`state` holds u, p[k-1] and p[k] for each pair of the tile."""
    source = args.pairs.sin if pair >= args.starts.polar_from else args.pairs.cos
    for r in range(PAIRS):
        state[r], state[PAIRS + r], state[2 * PAIRS + r] = source[pair + r] * source[pair + r], 0.0, 0.0


@inline
def _wake(args: Legendre, state: Doubles, entry: int, step: int) -> int:
    """Load the recurrences that start at this step, and return when the next one does."""
    soonest = NEVER
    for r in range(PAIRS):
        when = args.starts.wakes[entry + r]
        if when == step:
            value = load(args.starts.values, entry + r)
            state[PAIRS + r], state[2 * PAIRS + r] = value.real, value.imag
        elif when > step:
            soonest = min(soonest, when)
    return soonest


def legendre(adjoint: bool, lanes: int, registers: int) -> Callable[[Legendre, int], None]:
    panel = (
        lanes * registers // 8
    )  # columns at once: with 6 rows, the sums fill three quarters of the registers
    side_by_side = PAIRS if lanes == 8 else 16 if lanes * registers == 64 else 8
    row_stride, inner_stride = (PAIRS, 1) if adjoint else (1, PAIRS)

    @inline
    def run_recurrence(args: Legendre, state: Doubles, block: Doubles, first: int, steps: int) -> None:
        for r in range(0, PAIRS, side_by_side):
            u = load_vector(state, r, side_by_side)
            previous = load_vector(state, PAIRS + r, side_by_side)
            current = load_vector(state, 2 * PAIRS + r, side_by_side)
            for k in range(steps):
                ab = load(args.groups.recurrence, first + k)
                store_vector(block, PAIRS * k + r, current)
                previous, current = (
                    current,
                    multiply_add(multiply_add(ab.real, u, ab.imag), current, previous),
                )
            store_vector(state, PAIRS + r, previous)
            store_vector(state, 2 * PAIRS + r, current)

    @inline
    def accumulate(sums: Doubles, p: Doubles, factors: Doubles, count: int) -> None:
        """sums[6, 32] += p[6, count] factors[count, 32]."""
        for column in range(0, COLUMNS, panel):
            s0, s1 = load_vector(sums, column, panel), load_vector(sums, column + COLUMNS, panel)
            s2, s3 = (
                load_vector(sums, column + 2 * COLUMNS, panel),
                load_vector(sums, column + 3 * COLUMNS, panel),
            )
            s4, s5 = (
                load_vector(sums, column + 4 * COLUMNS, panel),
                load_vector(sums, column + 5 * COLUMNS, panel),
            )
            for j in range(count):
                row, own = load_vector(factors, COLUMNS * j + column, panel), advance(p, inner_stride * j)
                s0, s1 = multiply_add(own[0], row, s0), multiply_add(own[row_stride], row, s1)
                s2, s3 = (
                    multiply_add(own[2 * row_stride], row, s2),
                    multiply_add(own[3 * row_stride], row, s3),
                )
                s4, s5 = (
                    multiply_add(own[4 * row_stride], row, s4),
                    multiply_add(own[5 * row_stride], row, s5),
                )
            store_vector(sums, column, s0)
            store_vector(sums, column + COLUMNS, s1)
            store_vector(sums, column + 2 * COLUMNS, s2)
            store_vector(sums, column + 3 * COLUMNS, s3)
            store_vector(sums, column + 4 * COLUMNS, s4)
            store_vector(sums, column + 5 * COLUMNS, s5)

    @inline
    def load_tile(args: Legendre, parts: Doubles, orders: Longs, channel: int, pair: int) -> None:
        for r in range(PAIRS):
            for slot in range(GROUP_SIZE):
                even, odd = 0j, 0j
                if adjoint:
                    rows = load_rows(args, channel, pair + r, orders[slot])
                    even, odd = parts_from_rows(args, pair + r, rows[0], rows[1])
                own = advance(parts, COLUMNS * r + 2 * slot)
                own[0], own[1], own[16], own[17] = even.real, even.imag, odd.real, odd.imag

    @inline
    def store_tile(args: Legendre, parts: Doubles, orders: Longs, channel: int, pair: int) -> None:
        for r in range(PAIRS):
            for slot in range(GROUP_SIZE):
                own, m = advance(parts, COLUMNS * r + 2 * slot), orders[slot]
                store_parts(args, channel, pair + r, m, complex(own[0], own[1]), complex(own[16], own[17]))

    def task(args: Legendre, number: int) -> None:
        groups, starts = args.groups, args.starts
        group, channel = divide(number, args.channels)
        offset, orders = groups.offsets[group], orders_of(groups, group, channel)
        weights = advance(args.weight_parts, COLUMNS * (channel * groups.steps + offset))
        state, block, parts = local_doubles(_STATE), local_doubles(_BLOCK), local_doubles(_TILE)
        if adjoint:
            for index in range(COLUMNS * (groups.offsets[group + 1] - offset)):
                weights[index] = 0.0
        for tile in range(starts.tiles):
            first, length = (
                starts.firsts[group * starts.tiles + tile],
                starts.lengths[group * starts.tiles + tile],
            )
            if length < 0:
                break
            pair, next_wake = PAIRS * tile, 0
            form = groups.steps if pair >= starts.polar_from else 0
            _begin_tile(args, state, pair)
            load_tile(args, parts, orders, channel, pair)
            for step in range(0, length, STEPS):
                if step == next_wake:
                    next_wake = _wake(args, state, group * starts.tiles * PAIRS + pair, step)
                steps, own = min(STEPS, length - step), advance(weights, COLUMNS * (first + step))
                if adjoint:
                    run_recurrence(args, state, block, form + offset + first + step, min(STEPS, steps + ROWS))
                    for k in range(0, steps, ROWS):
                        accumulate(advance(own, COLUMNS * k), advance(block, PAIRS * k), parts, PAIRS)
                else:
                    run_recurrence(args, state, block, form + offset + first + step, steps)
                    for r in range(0, PAIRS, ROWS):
                        accumulate(advance(parts, COLUMNS * r), advance(block, r), own, steps)
            if not adjoint:
                store_tile(args, parts, orders, channel, pair)

    return task
