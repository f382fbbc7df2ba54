"""The sweeps between coefficients and weights on a CPU. A task owns one channel of one group."""

import math
from collections.abc import Callable

from numbasht.kernels.arithmetic import scaled
from numbasht.kernels.cpu.legendre import GROUP_SIZE
from numbasht.kernels.language import (
    Complexes,
    Doubles,
    advance,
    divide,
    inline,
    load,
    local_complexes,
    local_doubles,
    store,
)
from numbasht.kernels.records import NO_ORDER, PADDING_STEPS, Sweeps, orders_of, spin_of
from numbasht.kernels.rotations import lowest_degree, order_rotation, rotated, spin_rotation, spin_sine_sign

CHUNK = 64  # rotations worked out at once, in a loop that vectorises
_CARRIES = 2 * GROUP_SIZE


@inline
def _cos_sin(squares: tuple[float, float, float]) -> tuple[float, float]:
    unit = 1.0 / max(squares[2], 1.0)
    return math.sqrt(abs(squares[0]) * unit) if squares[1] > 0 else 1.0, math.sqrt(abs(squares[1]) * unit)


def sweeps(adjoint: bool) -> Callable[[Sweeps, int, int], None]:
    travel = 1 if adjoint else -1
    stride = travel * GROUP_SIZE

    @inline
    def sweep_spin(args: Sweeps, values: Complexes, l: int, rows: int, group: int, channel: int) -> None:
        """`values` points at the first row in the order of travel, whose degree is l."""
        cos, sin = local_doubles(CHUNK), local_doubles(CHUNK)
        s, sign = abs(spin_of(args.groups.spins, channel)), spin_sine_sign(args, channel)
        for slot in range(GROUP_SIZE):
            m = orders_of(args.groups, group, channel)[slot]
            count = 0 if m == NO_ORDER else min(m, s)
            for done in range(count):
                sweep, carry = count - 1 - done if adjoint else done, 0j
                for start in range(0, rows, CHUNK):
                    for n in range(CHUNK):
                        cos[n], sin[n] = _cos_sin(spin_rotation(l + travel * (start + n), m, s, sweep))
                    for n in range(min(CHUNK, rows - start)):
                        at = (start + n) * stride + slot
                        value, carry = rotated(load(values, at), carry, cos[n], sign * sin[n])
                        store(values, at, value)

    @inline
    def rotate_column(values: Complexes, carries: Complexes, cos: Doubles, sin: Doubles, rows: int) -> None:
        first, second = carries[0], carries[1]
        for n in range(0, rows, 2):
            value, first = rotated(load(values, n * stride), first, cos[n], sin[n])
            store(values, n * stride, value)
            value, second = rotated(load(values, (n + 1) * stride), second, cos[n + 1], sin[n + 1])
            store(values, (n + 1) * stride, value)
        carries[0], carries[1] = first, second

    @inline
    def sweep_orders(values: Complexes, l: int, rows: int, base: int) -> None:
        cos, sin, carries = local_doubles(CHUNK), local_doubles(CHUNK), local_complexes(_CARRIES)
        for done in range(GROUP_SIZE - 1):
            sweep = done if adjoint else GROUP_SIZE - 2 - done
            for index in range(_CARRIES):
                carries[index] = 0j
            for start in range(0, rows, CHUNK):
                for n in range(CHUNK):
                    cos[n], sin[n] = _cos_sin(order_rotation(l + travel * (start + n), base + 2 * sweep))
                for slot in range(sweep + 1, GROUP_SIZE):
                    column = advance(values, start * stride + slot)
                    rotate_column(column, advance(carries, 2 * slot), cos, sin, min(CHUNK, rows - start))

    @inline
    def change_basis(values: Complexes, factors: Complexes, rows: int) -> None:
        """Between λ_lm and the recurrence's p[k]. It runs against the sweeps, so it needs no carry."""
        for count in range(rows):
            row = rows - 1 - count if adjoint else count
            other = max(row - 2, 0) if adjoint else row + 2
            own, drawn = load(factors, row).real, load(factors, other if adjoint else row).imag
            drawn = 0.0 if adjoint and row < 2 else drawn
            for slot in range(GROUP_SIZE):
                value, neighbour = (
                    load(values, GROUP_SIZE * row + slot),
                    load(values, GROUP_SIZE * other + slot),
                )
                store(values, GROUP_SIZE * row + slot, scaled(value, own) + scaled(neighbour, drawn))

    @inline
    def copy_degrees(args: Sweeps, source: Complexes, target: Complexes, group: int, channel: int) -> None:
        """Copy the degrees that each column holds, and clear the rest."""
        groups, lowest = args.groups, local_doubles(GROUP_SIZE)
        base = groups.bases[group]
        for slot in range(GROUP_SIZE):
            lowest[slot] = lowest_degree(args, channel, orders_of(groups, group, channel)[slot])
        for row in range(2 * (groups.offsets[group + 1] - groups.offsets[group])):
            for slot in range(GROUP_SIZE):
                at, held = GROUP_SIZE * row + slot, lowest[slot] <= base + row < args.L
                store(target, at, load(source, at) if held else 0j)

    def task(args: Sweeps, number: int, _thread: int) -> None:
        groups = args.groups
        group, channel = divide(number, args.channels)
        base, offset = groups.bases[group], groups.offsets[group]
        rows = 2 * (groups.offsets[group + 1] - offset - PADDING_STEPS)
        origin = 2 * GROUP_SIZE * (channel * groups.steps + offset)
        weights, coefficients = advance(args.weights, origin), advance(args.coefficients, origin)
        factors = advance(groups.factors, 2 * offset)
        if adjoint:
            change_basis(weights, factors, rows)
            sweep_orders(weights, base, rows, base)
            sweep_spin(args, weights, base, rows, group, channel)
            copy_degrees(args, weights, coefficients, group, channel)
        else:
            copy_degrees(args, coefficients, weights, group, channel)
            top = advance(weights, GROUP_SIZE * (rows - 1))
            sweep_spin(args, top, base + rows - 1, rows, group, channel)
            sweep_orders(top, base + rows - 1, rows, base)
            change_basis(weights, factors, rows)

    return task
