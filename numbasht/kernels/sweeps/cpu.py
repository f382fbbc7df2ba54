"""The sweeps between coefficients and amplitudes on a CPU. A task owns one channel of one group."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
from numbasht.kernels.sweeps.common import Sweeps, lowest_degree, order_rotation, spin_sine_sign

CHUNK = 64  # rotations worked out at once, in a loop that vectorises
_ROW, _MASKS = 2 * GROUP_SIZE, 4 * GROUP_SIZE


class Roots(NamedTuple):
    """√n, 1 / √n and √(top - n), which is zero past `top`.

    The first three are [n % 2, n // 2], so that a group's slots lie side by side.
    """

    rising: Reals
    inverse: Reals
    falling: Reals
    one_rising: Reals
    one_inverse: Reals
    top: int
    half: int


def root_tables(L: int) -> tuple[list[NDArray[Any]], int, int]:
    """Those of `Roots`, and its sizes."""
    top, half = L + 1, L + 4 * GROUP_SIZE
    n = np.arange(2 * half, dtype=np.longdouble)  # so that each is rounded once
    roots = np.sqrt([n, 1 / n.clip(1), (top - n).clip(0)]).astype(float)
    return [*(roots.reshape(3, half, 2).swapaxes(1, 2).copy()), *roots[:2]], top, half


@inline
def _at(table: Reals, roots: Roots, n: int) -> Reals:
    return advance(table, (n & 1) * roots.half + (n >> 1))


@inline
def _walk(table: Reals, roots: Roots, n: int, step: int) -> tuple[Reals, Reals]:
    return _at(table, roots, n), _at(table, roots, n + step)


@inline
def _sweep_count(m: int, s: int) -> int:
    return 0 if m == NO_ORDER else min(m, s)


@inline
def _cos_sin(squares: tuple[float, float, float]) -> tuple[float, float]:
    """C and S, with one division for both."""
    unit = 1.0 / max(squares[2], 1.0)
    return math.sqrt(abs(squares[0]) * unit) if squares[1] > 0 else 1.0, math.sqrt(abs(squares[1]) * unit)


@inline
def _regroup(values: Complexes, rows: int, apart: bool) -> None:
    """Part each row's real and imaginary parts, so that they share one vector of C and S; or join them."""
    held = local_reals(_ROW)
    for row in range(rows):
        own = advance(values, GROUP_SIZE * row)
        store_vector(held, 0, load_vector(own, 0, _ROW))
        for slot in range(GROUP_SIZE):
            first = 4 * slot % _ROW + 4 * slot // _ROW if apart else slot
            store(own, slot, complex(held[first], held[first + (2 if apart else GROUP_SIZE)]))


@inline
def _rotate(values: Complexes, at: int, carry: Any, cos: Any, sin: Any) -> Any:
    """`rotated`, for one part of each slot. It gives the next carry."""
    value = load_vector(values, at, GROUP_SIZE)
    store_vector(values, at, multiply_add(cos, carry, times(-1.0, times(sin, value))))
    return multiply_add(sin, carry, times(cos, value))


def sweeps(adjoint: bool) -> Callable[[tuple[Sweeps, Roots], int, int], None]:
    travel = 1 if adjoint else -1
    stride = travel * GROUP_SIZE

    @inline
    def sweep_spin(
        args: Sweeps, roots: Roots, values: Complexes, rows: int, group: int, channel: int
    ) -> None:
        """`spin_rotation` for a whole row, with its roots from tables.

        k counts a slot's sweeps from its last. A slot that has no k-th gets C = 0 and S = -1, which changes
        nothing, and no slot has any degree below base + k.
        """
        base, orders = args.groups.bases[group], orders_of(args.groups, group, channel)
        s, sign, most = abs(spin_of(args.groups.spins, channel)), spin_sine_sign(args, channel), 0
        for slot in range(GROUP_SIZE):
            most = max(most, _sweep_count(orders[slot], s))
        if most == 0:
            return
        flags = local_reals(GROUP_SIZE)
        _regroup(values, rows, True)
        for done in range(most):
            k = done if adjoint else most - 1 - done
            for slot in range(GROUP_SIZE):
                flags[slot] = 1.0 if k < _sweep_count(orders[slot], s) else 0.0
            active = load_vector(flags, 0, GROUP_SIZE)
            idle, real, imaginary = multiply_add(1.0, active, -1.0), times(0.0, active), times(0.0, active)
            width = times(active, load_vector(_at(roots.rising, roots, base + 2 * k + 1), 0, GROUP_SIZE))
            first = k if adjoint else rows - 1
            units = _walk(roots.inverse, roots, 2 * base + first + k + 1, travel)
            lowered = _walk(roots.falling, roots, roots.top - first + k, -travel)
            for row in range(first, first + travel * (rows - k), travel):
                l = base + row
                unit, own_units = roots.one_inverse[l + k + 1], load_vector(units[0], 0, GROUP_SIZE)
                cos = times(unit * roots.one_rising[2 * l + 1], times(width, own_units))
                shared = times(sign * unit * roots.one_rising[l - k], active)
                lowering = times(load_vector(lowered[0], 0, GROUP_SIZE), own_units)
                sin = multiply_add(shared, lowering, idle)
                real = _rotate(values, GROUP_SIZE * row, real, cos, sin)
                imaginary = _rotate(values, GROUP_SIZE * row + GROUP_SIZE // 2, imaginary, cos, sin)
                units, lowered = (
                    (units[1], advance(units[0], travel)),
                    (lowered[1], advance(lowered[0], -travel)),
                )
        _regroup(values, rows, False)

    @inline
    def sweep_orders(values: Complexes, l: int, rows: int, base: int) -> None:
        """A row is one vector. Slots that need no more sweeps get C = 0 and S = -1, which changes nothing."""
        cos, sin, masks = local_reals(CHUNK), local_reals(CHUNK), local_reals(_MASKS)
        steps = local_reals(CHUNK)  # as floats, since AVX2 cannot convert a vector of long integers
        for n in range(CHUNK):
            steps[n] = travel * n
        for index in range(_MASKS):
            masks[index] = 0.0 if index < _ROW else 1.0
        for done in range(GROUP_SIZE - 1):
            sweep = done if adjoint else GROUP_SIZE - 2 - done
            # `masks` is a row of zeros and a row of ones: this window has ones for the slots above `sweep`.
            active = load_vector(masks, _ROW - 2 * (sweep + 1), _ROW)
            idle = multiply_add(-1.0, active, 1.0)
            carry = waiting = load_vector(masks, 0, _ROW)  # zeros; even and odd degrees take turns
            for start in range(0, rows, CHUNK):
                first = float(l + travel * start)
                for n in range(min(CHUNK, (rows - start + 15) & -16)):
                    cos[n], sin[n] = _cos_sin(order_rotation(first + steps[n], base + 2 * sweep))
                for n in range(min(CHUNK, rows - start)):
                    at = stride * (start + n)
                    value = load_vector(values, at, _ROW)
                    c, minus_s = times(cos[n], active), multiply_add(-sin[n], active, idle)
                    store_vector(values, at, multiply_add(c, carry, times(minus_s, value)))
                    carry, waiting = waiting, multiply_add(sin[n], carry, times(c, value))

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

    def task(both: tuple[Sweeps, Roots], number: int, _thread: int) -> None:
        args, roots = both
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
            sweep_spin(args, roots, amplitudes, rows, group, channel)
            copy_degrees(args, amplitudes, coefficients, group, channel)
        else:
            copy_degrees(args, coefficients, amplitudes, group, channel)
            sweep_spin(args, roots, amplitudes, rows, group, channel)
            sweep_orders(advance(amplitudes, GROUP_SIZE * (rows - 1)), base + rows - 1, rows, base)
            change_basis(amplitudes, factors, rows)

    return task


def upload_roots(backend: CpuBackend, L: int) -> Roots:
    tables, top, half = root_tables(L)
    return Roots._make([*map(backend.upload, tables), top, half])


def scratch_bytes(backend: CpuBackend, groups: int, channels: int, spin: int) -> int:
    """A task keeps what it needs on its stack."""
    return 0


def sweep(backend: CpuBackend, args: Sweeps, roots: Roots, adjoint: bool) -> Launch:
    nanoseconds = args.groups.steps * args.channels * (100.0 + 10.0 * args.groups.spins.largest)
    tasks = args.groups.total * args.channels
    return Tasks(backend.kernel(sweeps, adjoint), (args, roots), tasks, nanoseconds)


def pack(
    backend: CpuBackend, args: Sweeps, roots: Roots, layout: packing.PackingLayout, adjoint: bool, swept: bool
) -> list[Launch]:
    """Copy between the caller's layout and the groups' coefficients, or if `swept`, their amplitudes."""
    box = args.groups.total * GROUP_SIZE, -(-args.L // packing.RUN), args.channels // args.groups.spins.signs
    body = packing.unpack if adjoint else packing.pack
    launches = [backend.each(body, packing.Packing(args, layout), box, slow=True)]
    if swept:
        launches.append(sweep(backend, args, roots, adjoint))
    return launches[::-1] if adjoint else launches
