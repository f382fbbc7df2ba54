"""The quarter turn of `kernels/rotation/common.py` on a CPU.

A task owns one degree of one channel. A vector holds rows of one parity, which take the same part of
each term.
"""

from collections.abc import Callable

from numbasht._compiler.language import divide, inline, load, local_reals
from numbasht._compiler.simd import load_vector, multiply_add, store_vector, times
from numbasht._devices.base import Launch
from numbasht._devices.cpu.backend import CpuBackend
from numbasht._devices.cpu.teams import Tasks
from numbasht.kernels.rotation.common import (
    SEED,
    QuarterTurn,
    degree_of,
    finish_row,
    scale_squared,
    shrinkage,
    starting_order,
    turning_point,
)


def quarter_turn(lanes: int, registers: int, rescales: bool) -> Callable[[QuarterTurn, int, int], None]:
    rows = lanes * registers // 8  # five such vectors stay in registers
    state_size, seed = 4 * rows, 1.0 if rescales else SEED

    @inline
    def turn_rows(args: QuarterTurn, channel: int, l: int, first: int) -> None:
        """Rows first, first + 2, …. Adding -0.0 changes nothing, so it compiles to a bare product."""
        terms, state = degree_of(args.source, channel, l), local_reals(state_size)
        for r in range(rows):
            state[r], state[rows + r], state[2 * rows + r] = 2.0 * (first + 2 * r), seed, 0.0
        twice_k, current = load_vector(state, 0, rows), load_vector(state, rows, rows)
        previous = even = odd = load_vector(state, 2 * rows, rows)
        m, settled = starting_order(l, first), int(turning_point(l, min(first + 2 * rows, l)))
        while m > 0:  # a `range` leaves LLVM short of registers here
            upper, lower = load(terms, m), load(terms, m - 1)
            even = multiply_add(upper.imag if first & 1 else upper.real, current, even)
            factor = multiply_add(scale_squared(args.source, l, m), twice_k, -0.0)
            previous = multiply_add(factor, current, multiply_add(-1.0, previous, -0.0))
            odd = multiply_add(lower.real if first & 1 else lower.imag, previous, odd)
            factor = multiply_add(scale_squared(args.source, l, m - 1), twice_k, -0.0)
            current = multiply_add(factor, previous, multiply_add(-1.0, current, -0.0))
            if rescales and m > settled:
                store_vector(state, 0, current)
                for r in range(rows):
                    state[r] = shrinkage(state[r])
                factor = load_vector(state, 0, rows)
                previous, current = times(factor, previous), times(factor, current)
                even, odd = times(factor, even), times(factor, odd)
            m -= 2
        store_vector(state, 0, previous)
        store_vector(state, rows, current)
        store_vector(state, 2 * rows, even)
        store_vector(state, 3 * rows, odd)
        for r in range(min(rows, ((l - first) >> 1) + 1)):
            sums = state[2 * rows + r], state[3 * rows + r]
            finish_row(args, channel, l, first + 2 * r, (state[r], state[rows + r]), sums)

    def task(args: QuarterTurn, number: int, _thread: int) -> None:
        from_top, channel = divide(number, args.channels)
        l = args.source.L - 1 - from_top
        for tile in range(0, l + 1, 2 * rows):
            for first in range(tile, min(tile + 2, l + 1)):
                turn_rows(args, channel, l, first)

    return task


def launch(backend: CpuBackend, args: QuarterTurn) -> Launch:
    L = args.source.L
    kernel = backend.kernel(quarter_turn, backend.lanes, backend.config.vector_registers, backend.single)
    nanoseconds = args.channels * L * L * (5.0 + 0.12 * L / backend.lanes)
    return Tasks(kernel, args, L * args.channels, nanoseconds)
