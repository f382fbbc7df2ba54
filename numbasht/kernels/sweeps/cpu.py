"""The sweeps between coefficients and amplitudes on a CPU.

A task takes one channel of one group, and works on it in place. A *row* is one degree of all the group's
slots, and a vector holds a row, so the slots are swept side by side. A slot that sits a sweep out gets C = 0
and S = -1, which leaves it as it is.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    divide,
    inline,
    load,
    local_reals,
    scaled,
    store,
)
from numbasht._compiler.quads import load_quad, store_quad
from numbasht._compiler.simd import load_vector, multiply_add, store_vector, times
from numbasht._devices.base import Launch
from numbasht._devices.cpu.backend import CpuBackend
from numbasht._devices.cpu.teams import Tasks
from numbasht.kernels.legendre.common import NO_ORDER, PADDING_STEPS, orders_of, spin_of
from numbasht.kernels.legendre.cpu import GROUP_SIZE
from numbasht.kernels.sweeps import packing
from numbasht.kernels.sweeps.common import Sweeps, corrected, lowest_degree, order_rotation, spin_sine_sign

_ROTATIONS_AT_ONCE = 64  # their C and S are worked out together, in a loop that vectorises
_ROW_REALS = 2 * GROUP_SIZE
_TWO_ROWS_REALS = 2 * _ROW_REALS


class SquareRoots(NamedTuple):
    """Tables of square roots, from which the spin sweeps make C and S.

    The first three are [n % 2, n // 2]. A group's orders are two apart, so their entries lie side by side.
    """

    roots_by_parity: Reals  # √n
    inverses_by_parity: Reals  # 1 / √n
    falling_by_parity: Reals  # √(top - n), or zero past `top`
    roots: Reals  # [n]: √n
    inverses: Reals  # [n]: 1 / √n
    top: int
    half_length: int


@inline
def _entry_by_parity(table: Reals, tables: SquareRoots, n: int) -> Reals:
    return advance(table, (n & 1) * tables.half_length + (n >> 1))


@inline
def _next_two_entries(table: Reals, tables: SquareRoots, n: int, step: int) -> tuple[Reals, Reals]:
    return _entry_by_parity(table, tables, n), _entry_by_parity(table, tables, n + step)


@inline
def _spin_sweep_count(m: int, s: int) -> int:
    return 0 if m == NO_ORDER else min(m, s)


@inline
def _cos_and_sin(squares: tuple[float, float, float]) -> tuple[float, float]:
    """Return C and S from what `order_rotation` gives, with one division for both."""
    c, s, d = squares
    inverse = 1.0 / max(d, 1.0)
    return math.sqrt(abs(c) * inverse) if s > 0 else 1.0, math.sqrt(abs(s) * inverse)


@inline
def _shuffle_parts(values: Complexes, rows: int, separate: bool) -> None:
    """Put each row's real parts before its imaginary parts, or else interleave them again."""
    reals = local_reals(_ROW_REALS)
    for row in range(rows):
        slots = advance(values, GROUP_SIZE * row)
        store_vector(reals, 0, load_vector(slots, 0, _ROW_REALS))
        for slot in range(GROUP_SIZE):
            first = 4 * slot % _ROW_REALS + 4 * slot // _ROW_REALS if separate else slot
            store(slots, slot, complex(reals[first], reals[first + (2 if separate else GROUP_SIZE)]))


@inline
def _rotate_half_row(values: Complexes, index: int, carry: Any, cos: Any, sin: Any) -> Any:
    """Rotate the real or the imaginary parts of a row in place, and return the next carry."""
    value = load_vector(values, index, GROUP_SIZE)
    store_vector(values, index, multiply_add(cos, carry, times(-1.0, times(sin, value))))
    return multiply_add(sin, carry, times(cos, value))


@inline
def _copy_degrees(args: Sweeps, source: Complexes, target: Complexes, group: int, channel: int) -> None:
    """Copy the degrees that each of a group's columns holds, and clear the rest of `target`."""
    groups = args.groups
    orders = orders_of(groups, group, channel)
    base = groups.bases[group]
    padded_rows = 2 * (groups.offsets[group + 1] - groups.offsets[group])
    for index in range(0, GROUP_SIZE * (args.L - base), 4):
        store_quad(target, index, load_quad(source, index))
    for slot in range(GROUP_SIZE):
        for row in range(min(lowest_degree(args, channel, orders[slot]), args.L) - base):
            store(target, GROUP_SIZE * row + slot, 0j)
    for index in range(GROUP_SIZE * (args.L - base), GROUP_SIZE * padded_rows):
        store(target, index, 0j)


def sweeps(adjoint: bool) -> Callable[[tuple[Sweeps, SquareRoots], int, int], None]:
    """Return the task that takes one group from coefficients to amplitudes, or for the adjoint, back."""
    direction = 1 if adjoint else -1  # along the degrees
    row_step = direction * GROUP_SIZE

    @inline
    def sweep_spin(
        args: Sweeps, tables: SquareRoots, values: Complexes, rows: int, group: int, channel: int
    ) -> None:
        """Run the spin sweeps. Each slot has a different C and S, which its two parts share.

        With k counting a slot's sweeps from its last, and μ for its scalar order, `spin_rotation` becomes

            C = √((μ + 2k + 1) (2l + 1)) / D        S = ±√((l - k) (l - k - μ)) / D

        where D = √((l + k + 1) (l + k + 1 + μ)). No slot has any degree below base + k.
        """
        base = args.groups.bases[group]
        orders = orders_of(args.groups, group, channel)
        spin = abs(spin_of(args.groups.spins, channel))
        sign = spin_sine_sign(args, channel)
        sweep_count = 0
        for slot in range(GROUP_SIZE):
            sweep_count = max(sweep_count, _spin_sweep_count(orders[slot], spin))
        if sweep_count == 0:
            return
        flags = local_reals(GROUP_SIZE)
        _shuffle_parts(values, rows, True)
        for done in range(sweep_count):
            k = done if adjoint else sweep_count - 1 - done
            for slot in range(GROUP_SIZE):
                flags[slot] = 1.0 if k < _spin_sweep_count(orders[slot], spin) else 0.0
            active = load_vector(flags, 0, GROUP_SIZE)
            idle_sin = multiply_add(1.0, active, -1.0)
            real_carry = imaginary_carry = times(0.0, active)
            order_roots = _entry_by_parity(tables.roots_by_parity, tables, base + 2 * k + 1)
            cos_factor = times(active, load_vector(order_roots, 0, GROUP_SIZE))
            first_row = k if adjoint else rows - 1
            # Successive rows alternate between the two halves of a table, so each has two pointers.
            above = _next_two_entries(
                tables.inverses_by_parity, tables, 2 * base + first_row + k + 1, direction
            )
            below = _next_two_entries(
                tables.falling_by_parity, tables, tables.top - first_row + k, -direction
            )
            for row in range(first_row, first_row + direction * (rows - k), direction):
                l = base + row
                row_inverse = tables.inverses[l + k + 1]
                slot_inverses = load_vector(above[0], 0, GROUP_SIZE)  # 1 / √(l + k + 1 + μ)
                cos = times(row_inverse * tables.roots[2 * l + 1], times(cos_factor, slot_inverses))
                sin_of_row = times(sign * row_inverse * tables.roots[l - k], active)
                sin_of_slots = times(load_vector(below[0], 0, GROUP_SIZE), slot_inverses)
                sin = multiply_add(sin_of_row, sin_of_slots, idle_sin)
                index = GROUP_SIZE * row
                real_carry = _rotate_half_row(values, index, real_carry, cos, sin)
                imaginary_carry = _rotate_half_row(values, index + GROUP_SIZE // 2, imaginary_carry, cos, sin)
                above = above[1], advance(above[0], direction)
                below = below[1], advance(below[0], -direction)
        _shuffle_parts(values, rows, False)

    @inline
    def sweep_orders(values: Complexes, first_degree: int, rows: int, base: int) -> None:
        """Run the order sweeps, from the row that `values` points to. All the slots share one C and S."""
        cos = local_reals(_ROTATIONS_AT_ONCE)
        sin = local_reals(_ROTATIONS_AT_ONCE)
        masks = local_reals(_TWO_ROWS_REALS)  # a row of zeros, and then a row of ones
        offsets = local_reals(_ROTATIONS_AT_ONCE)  # floats, as AVX2 cannot convert a vector of long integers
        for n in range(_ROTATIONS_AT_ONCE):
            offsets[n] = direction * n
        for index in range(_TWO_ROWS_REALS):
            masks[index] = 0.0 if index < _ROW_REALS else 1.0
        for done in range(GROUP_SIZE - 1):
            sweep = done if adjoint else GROUP_SIZE - 2 - done
            active = load_vector(masks, _ROW_REALS - 2 * (sweep + 1), _ROW_REALS)  # the slots above `sweep`
            idle = multiply_add(-1.0, active, 1.0)
            # The even and the odd degrees each have a carry, and the two change places at every row.
            carry = other_carry = load_vector(masks, 0, _ROW_REALS)
            for start in range(0, rows, _ROTATIONS_AT_ONCE):
                l = float(first_degree + direction * start)
                for n in range(min(_ROTATIONS_AT_ONCE, (rows - start + 15) & -16)):
                    cos[n], sin[n] = _cos_and_sin(order_rotation(l + offsets[n], base + 2 * sweep))
                for n in range(min(_ROTATIONS_AT_ONCE, rows - start)):
                    index = row_step * (start + n)
                    value = load_vector(values, index, _ROW_REALS)
                    c = times(cos[n], active)
                    minus_s = multiply_add(-sin[n], active, idle)
                    store_vector(values, index, multiply_add(c, carry, times(minus_s, value)))
                    carry, other_carry = other_carry, multiply_add(sin[n], carry, times(c, value))

    @inline
    def change_basis(values: Complexes, factors: Complexes, rows: int) -> None:
        """Convert between multiples of λ_lm and multiples of the Legendre recurrence's p[k].

        Each row draws on the one two away. This runs towards that row, so it is read before it changes.
        """
        for count in range(rows):
            row = rows - 1 - count if adjoint else count
            other_row = max(row - 2, 0) if adjoint else row + 2
            row_factor = load(factors, row).real
            other_factor = load(factors, other_row if adjoint else row).imag  # zero for an odd row
            other_factor = 0.0 if adjoint and row < 2 else other_factor
            for slot in range(0, GROUP_SIZE, 4):
                value = scaled(load_quad(values, GROUP_SIZE * row + slot), row_factor)
                other_value = scaled(load_quad(values, GROUP_SIZE * other_row + slot), other_factor)
                store_quad(values, GROUP_SIZE * row + slot, value + other_value)

    def task(arguments: tuple[Sweeps, SquareRoots], number: int, _thread: int) -> None:
        args, tables = arguments
        groups = args.groups
        group, channel = divide(number, args.channels)
        base = groups.bases[group]
        first_step = groups.offsets[group]
        rows = 2 * (groups.offsets[group + 1] - first_step - PADDING_STEPS)
        origin = 2 * GROUP_SIZE * (channel * groups.steps + first_step)
        amplitudes = advance(args.amplitudes, origin)
        coefficients = advance(args.coefficients, origin)
        factors = advance(groups.factors, 2 * first_step)
        if adjoint:
            change_basis(amplitudes, factors, rows)
            sweep_orders(amplitudes, base, rows, base)
            sweep_spin(args, tables, amplitudes, rows, group, channel)
            if args.correction.step:
                for index in range(GROUP_SIZE * (args.L - base)):
                    store(
                        amplitudes, index, corrected(args.correction, origin + index, load(amplitudes, index))
                    )
            _copy_degrees(args, amplitudes, coefficients, group, channel)
        else:
            _copy_degrees(args, coefficients, amplitudes, group, channel)
            sweep_spin(args, tables, amplitudes, rows, group, channel)
            sweep_orders(advance(amplitudes, GROUP_SIZE * (rows - 1)), base + rows - 1, rows, base)
            change_basis(amplitudes, factors, rows)

    return task


def upload_roots(backend: CpuBackend, L: int) -> SquareRoots:
    """Make the tables of square roots for a band limit."""
    top = L + 1
    half_length = L + 4 * GROUP_SIZE
    n = np.arange(2 * half_length, dtype=np.longdouble)  # so that each root is rounded only once
    tables = np.sqrt([n, 1 / n.clip(1), (top - n).clip(0)]).astype(float)
    by_parity = tables.reshape(3, half_length, 2).swapaxes(1, 2).copy()
    return SquareRoots._make([*map(backend.upload, [*by_parity, *tables[:2]]), top, half_length])


def scratch_bytes(backend: CpuBackend, groups: int, channels: int, spin: int) -> int:
    """Return 0, as a task keeps what it needs on its stack."""
    return 0


def sweep(backend: CpuBackend, args: Sweeps, roots: SquareRoots, adjoint: bool) -> Launch:
    """Return the launch between the groups' coefficients and their amplitudes."""
    nanoseconds = args.groups.steps * args.channels * (100.0 + 10.0 * args.groups.spins.largest)
    tasks = args.groups.total * args.channels
    return Tasks(backend.kernel(sweeps, adjoint), (args, roots), tasks, nanoseconds)


def pack(
    backend: CpuBackend,
    args: Sweeps,
    roots: SquareRoots,
    layout: packing.PackingLayout,
    adjoint: bool,
    with_sweeps: bool,
) -> list[Launch]:
    """Return the launches between the caller's array and the groups' coefficients, or their amplitudes."""
    chunks = -(-args.L // packing.DEGREES_PER_CALL)
    box = args.groups.total * GROUP_SIZE, chunks, args.channels // args.groups.spins.signs
    launches = [backend.each(packing.unpack if adjoint else packing.pack, (args, layout), box, slow=True)]
    if with_sweeps:
        launches.append(sweep(backend, args, roots, adjoint))
    return launches[::-1] if adjoint else launches
