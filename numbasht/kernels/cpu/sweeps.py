"""The sweeps between coefficients and amplitudes on a CPU. A task owns one channel of one group."""

import math
from collections.abc import Callable

from numbasht.kernels.arithmetic import scaled
from numbasht.kernels.cpu.legendre import GROUP_SIZE
from numbasht.kernels.cpu.quads import load_quad, store_quad
from numbasht.kernels.language import (
    Complexes,
    advance,
    divide,
    inline,
    load,
    local_doubles,
    store,
)
from numbasht.kernels.records import NO_ORDER, PADDING_STEPS, Sweeps, orders_of, spin_of
from numbasht.kernels.simd import load_vector, multiply_add, store_vector
from numbasht.kernels.sweeps import lowest_degree, order_rotation, rotated, spin_rotation, spin_sine_sign

CHUNK = 64  # rotations worked out at once, in a loop that vectorises
_ROW, _MASKS = 2 * GROUP_SIZE, 4 * GROUP_SIZE


@inline
def _cos_sin(squares: tuple[float, float, float]) -> tuple[float, float]:
    """C and S, with one division for both."""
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
    def sweep_orders(values: Complexes, l: int, rows: int, base: int) -> None:
        """A row is one vector. Slots that need no more sweeps get C = 0 and S = -1, which changes nothing."""
        cos, sin, masks = local_doubles(CHUNK), local_doubles(CHUNK), local_doubles(_MASKS)
        for index in range(_MASKS):
            masks[index] = 0.0 if index < _ROW else 1.0
        for done in range(GROUP_SIZE - 1):
            sweep = done if adjoint else GROUP_SIZE - 2 - done
            # `masks` is a row of zeros and a row of ones: this window has ones for the slots above `sweep`.
            active = load_vector(masks, _ROW - 2 * (sweep + 1), _ROW)
            idle = multiply_add(-1.0, active, 1.0)
            carry = waiting = load_vector(masks, 0, _ROW)  # zeros; even and odd degrees take turns
            for start in range(0, rows, CHUNK):
                for n in range(CHUNK):
                    cos[n], sin[n] = _cos_sin(order_rotation(l + travel * (start + n), base + 2 * sweep))
                for n in range(min(CHUNK, rows - start)):
                    at = stride * (start + n)
                    value = load_vector(values, at, _ROW)
                    # Adding -0.0 changes nothing, so it compiles to a bare product.
                    c, minus_s = multiply_add(cos[n], active, -0.0), multiply_add(-sin[n], active, idle)
                    store_vector(values, at, multiply_add(c, carry, multiply_add(minus_s, value, -0.0)))
                    carry, waiting = waiting, multiply_add(sin[n], carry, multiply_add(c, value, -0.0))

    @inline
    def change_basis(values: Complexes, factors: Complexes, rows: int) -> None:
        """Between λ_lm and the recurrence's p[k]. It runs against the sweeps, so it needs no carry."""
        for count in range(rows):
            row = rows - 1 - count if adjoint else count
            other = max(row - 2, 0) if adjoint else row + 2
            # An odd degree has no second term: its `drawn` is zero.
            own, drawn = load(factors, row).real, load(factors, other if adjoint else row).imag
            drawn = 0.0 if adjoint and row < 2 else drawn
            for slot in range(0, GROUP_SIZE, 4):
                value = scaled(load_quad(values, GROUP_SIZE * row + slot), own)
                neighbour = scaled(load_quad(values, GROUP_SIZE * other + slot), drawn)
                store_quad(values, GROUP_SIZE * row + slot, value + neighbour)

    @inline
    def copy_degrees(args: Sweeps, source: Complexes, target: Complexes, group: int, channel: int) -> None:
        """Copy the degrees that each column holds, and clear the rest."""
        groups, orders = args.groups, orders_of(args.groups, group, channel)
        base, rows = groups.bases[group], 2 * (groups.offsets[group + 1] - groups.offsets[group])
        for at in range(0, GROUP_SIZE * (args.L - base), 4):
            store_quad(target, at, load_quad(source, at))
        for slot in range(GROUP_SIZE):
            for row in range(min(lowest_degree(args, channel, orders[slot]), args.L) - base):
                store(target, GROUP_SIZE * row + slot, 0j)
        for at in range(GROUP_SIZE * (args.L - base), GROUP_SIZE * rows):
            store(target, at, 0j)

    def task(args: Sweeps, number: int, _thread: int) -> None:
        groups = args.groups
        group, channel = divide(number, args.channels)
        base, offset = groups.bases[group], groups.offsets[group]
        rows = 2 * (groups.offsets[group + 1] - offset - PADDING_STEPS)
        origin = 2 * GROUP_SIZE * (channel * groups.steps + offset)
        amplitudes, coefficients = advance(args.amplitudes, origin), advance(args.coefficients, origin)
        factors = advance(groups.factors, 2 * offset)
        if adjoint:
            change_basis(amplitudes, factors, rows)
            sweep_orders(amplitudes, base, rows, base)
            sweep_spin(args, amplitudes, base, rows, group, channel)
            copy_degrees(args, amplitudes, coefficients, group, channel)
        else:
            copy_degrees(args, coefficients, amplitudes, group, channel)
            top = advance(amplitudes, GROUP_SIZE * (rows - 1))
            sweep_spin(args, top, base + rows - 1, rows, group, channel)
            sweep_orders(top, base + rows - 1, rows, base)
            change_basis(amplitudes, factors, rows)

    return task
