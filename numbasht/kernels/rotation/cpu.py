"""The product with Wigner's Δ on a CPU. `common.py` gives the recurrence that makes its rows.

A task takes one degree of one channel. Each lane of a vector runs the recurrence of one row. The rows of a
vector have one parity, so they all take the same part, real or imaginary, of each coefficient.
"""

from collections.abc import Callable

from numbasht._compiler.language import divide, inline, load, local_reals
from numbasht._compiler.simd import load_vector, multiply_add, store_vector, times
from numbasht._devices.base import Launch
from numbasht._devices.cpu.backend import CpuBackend
from numbasht._devices.cpu.teams import Tasks
from numbasht.kernels.rotation.common import (
    SEED,
    DeltaProduct,
    finish_row,
    orders_of_degree,
    rescaling,
    scale_squared,
    starting_order,
    turning_point,
)


def delta_product(lanes: int, registers: int, rescales: bool) -> Callable[[DeltaProduct, int, int], None]:
    """Return the task, for a CPU with so many vector registers. Single precision needs `rescales`."""
    rows = lanes * registers // 8  # five vectors of this length stay in registers
    buffer_size = 4 * rows
    seed = 1.0 if rescales else SEED

    @inline
    def multiply_rows(args: DeltaProduct, channel: int, l: int, first: int) -> None:
        """Multiply the coefficients by the rows k = first, first + 2, …."""
        coefficients = orders_of_degree(args.source, channel, l)
        buffer = local_reals(buffer_size)  # the lanes of a vector are reached through memory
        for r in range(rows):
            buffer[r] = 2.0 * (first + 2 * r)
            buffer[rows + r] = seed
            buffer[2 * rows + r] = 0.0
        twice_k = load_vector(buffer, 0, rows)
        current = load_vector(buffer, rows, rows)
        previous = even = odd = load_vector(buffer, 2 * rows, rows)
        m = starting_order(l, first)
        end_of_growth = int(turning_point(l, min(first + 2 * rows, l)))
        while m > 0:  # a `range` leaves LLVM short of registers here
            # Adding -0.0 changes nothing, so those calls compile to bare products.
            upper, lower = load(coefficients, m), load(coefficients, m - 1)
            even = multiply_add(upper.imag if first & 1 else upper.real, current, even)
            factor = multiply_add(scale_squared(args.source, l, m), twice_k, -0.0)
            previous = multiply_add(factor, current, multiply_add(-1.0, previous, -0.0))
            odd = multiply_add(lower.real if first & 1 else lower.imag, previous, odd)
            factor = multiply_add(scale_squared(args.source, l, m - 1), twice_k, -0.0)
            current = multiply_add(factor, previous, multiply_add(-1.0, current, -0.0))
            if rescales and m > end_of_growth:
                store_vector(buffer, 0, current)
                for r in range(rows):
                    buffer[r] = rescaling(buffer[r])
                factor = load_vector(buffer, 0, rows)
                previous, current = times(factor, previous), times(factor, current)
                even, odd = times(factor, even), times(factor, odd)
            m -= 2
        store_vector(buffer, 0, previous)
        store_vector(buffer, rows, current)
        store_vector(buffer, 2 * rows, even)
        store_vector(buffer, 3 * rows, odd)
        for r in range(min(rows, ((l - first) >> 1) + 1)):
            sums = buffer[2 * rows + r], buffer[3 * rows + r]
            finish_row(args, channel, l, first + 2 * r, (buffer[r], buffer[rows + r]), sums)

    def task(args: DeltaProduct, number: int, _thread: int) -> None:
        degrees_from_top, channel = divide(number, args.channels)  # the longest tasks come first
        l = args.source.L - 1 - degrees_from_top
        for tile_start in range(0, l + 1, 2 * rows):
            for first in range(tile_start, min(tile_start + 2, l + 1)):
                multiply_rows(args, channel, l, first)

    return task


def launch(backend: CpuBackend, args: DeltaProduct) -> Launch:
    L = args.source.L
    kernel = backend.kernel(delta_product, backend.lanes, backend.config.vector_registers, backend.single)
    nanoseconds = args.channels * L * L * (5.0 + 0.12 * L / backend.lanes)
    return Tasks(kernel, args, L * args.channels, nanoseconds)
