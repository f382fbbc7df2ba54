"""Mode-coupling matrices on a CPU. docs/mathematics.md derives them.

    mask's spectrum --[recur]--> G's upper triangle --[mirror]--> --[sweep_columns]--> --[sweep_rows]--> M

A matrix is held as panels of `WIDTH` columns, so that a sweep down a panel is a loop over vectors. It is
padded to whole panels, which changes nothing, as no entry depends on those of a higher degree. With
`transposed`, each kernel is its own transpose, and they run in the opposite order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler.language import Complexes, Reals, advance, divide, inline, load, local_reals, store
from numbasht._compiler.simd import (
    TRANSPOSED_SIDE,
    load_vector,
    multiply_add,
    prefetch,
    store_vector,
    times,
    transpose_tile,
)
from numbasht.kernels.arrays import Numbers, read_real, write_real
from numbasht.kernels.sweeps.common import order_rotation, spin_rotation

WIDTH_LOG2 = 4
WIDTH = 1 << WIDTH_LOG2
_SPARE = 5
_LINE = 8  # numbers in a cache line
_BLOCK = WIDTH * WIDTH


class Rotations(NamedTuple):
    """The sweeps from the base order up to scalar order s - t, and from there to the spins s >= t."""

    values: Complexes  # [sweep, l]: C and S
    side: int  # L, padded
    s: int
    t: int


class CouplingArguments(NamedTuple):
    spectra: Numbers  # [map, degree]
    matrices: Numbers  # [map, part, L, L]
    panels: Reals  # [map, part, panel, l, WIDTH]
    rows: Reals  # [map, 2, `row_size`]: the recurrence's last two
    scratch: Reals  # [thread, part, l, WIDTH]
    epsilons: Reals  # [l], at the base order
    seeds: Reals  # [l]: the factors of G's first row
    norms: Reals  # [l]: √(2l + 1)
    rotations: Rotations
    L: int
    degrees: int
    parts: int  # 2 if neither spin is 0. The second's sweeps have the opposite sines


Task = Callable[[CouplingArguments, int, int], None]


@inline
def row_size(side: int) -> int:
    """A row's 2 side - 1 entries, with zeros on both sides."""
    return 2 * side + WIDTH


@inline
def matrix_size(side: int) -> int:
    """Panels have spare rows, or at a power of 2 a row's pieces would all compete for one set of a cache."""
    return side * (side + _SPARE)


@inline
def fill_rotations(args: Rotations, l: int, sweep: int, _layer: int) -> None:
    of_orders = (args.s - args.t) >> 1
    if sweep < of_orders:
        c, s, d = order_rotation(l, ((args.s - args.t) & 1) + 2 * sweep)
    else:
        c, s, d = spin_rotation(l, args.s, args.t, of_orders + args.t - 1 - sweep)
    store(args.values, sweep * args.side + l, complex(math.sqrt(c / d), math.sqrt(s / d)))


@inline
def _matrix(args: CouplingArguments, map_: int, part: int) -> Reals:
    return advance(args.panels, (map_ * args.parts + part) * matrix_size(args.rotations.side))


@inline
def _entry(side: int, l: int, k: int) -> int:
    return ((k >> WIDTH_LOG2) * (side + _SPARE) + l) * WIDTH + (k & (WIDTH - 1))


@inline
def _map_and_column(args: CouplingArguments, number: int) -> tuple[int, int]:
    """Those of the panel that a task owns."""
    map_, panel = divide(number, args.rotations.side >> WIDTH_LOG2)
    return map_, panel * WIDTH


@inline
def _exchange(own: Reals, other: Reals, count: int, transposed: bool) -> None:
    """Copy from `other`. The transpose adds to it."""
    for i in range(count):
        if transposed:
            other[i] += own[i]
        else:
            own[i] = other[i]


@inline
def _flip(source: Reals, target: Reals) -> None:
    """Transpose a block: `WIDTH` rows of a panel."""
    for i in range(0, WIDTH, TRANSPOSED_SIDE):
        for k in range(0, WIDTH, TRANSPOSED_SIDE):
            transpose_tile(advance(source, i * WIDTH + k), advance(target, k * WIDTH + i), WIDTH)


@inline
def _step(row: Reals, older: Reals, e: Reals, a: float, b: float, first: int, stop: int) -> None:
    """The next row takes the place of `older`."""
    for k in range(first, stop):
        older[k] = a * (e[k + 1] * row[k + 1] + e[k] * row[k - 1]) - b * older[k]


@inline
def _cleared_rows(args: CouplingArguments, map_: int) -> tuple[Reals, Reals]:
    size = row_size(args.rotations.side)
    rows = advance(args.rows, 2 * size * map_)
    for i in range(2 * size):
        rows[i] = 0.0
    return advance(rows, WIDTH >> 1), advance(rows, size + (WIDTH >> 1))


@inline
def _power(args: CouplingArguments, map_: int, l: int) -> float:
    """Degrees above 2L - 2 couple no two below L."""
    is_used = 0 <= l < min(args.degrees, 2 * args.L - 1)
    return read_real(args.spectra, map_ * args.degrees + l) if is_used else 0.0


def recur(transposed: bool) -> Task:
    """A task owns a map. Row l is needed in columns l to 2 side - 2 - l."""

    def upwards(args: CouplingArguments, map_: int, _thread: int) -> None:
        side, base, e = args.rotations.side, (args.rotations.s - args.rotations.t) & 1, args.epsilons
        G, (row, older) = _matrix(args, map_, 0), _cleared_rows(args, map_)
        for k in range(base, 2 * side - 1 - base):
            power = _power(args, map_, k - 1) - _power(args, map_, k + 1) if base else _power(args, map_, k)
            row[k] = args.seeds[k] * power
        for l in range(side):
            for k in range(l & -WIDTH, side, WIDTH):  # `mirror` overwrites what falls below the diagonal
                for i in range(0, WIDTH, _LINE):
                    prefetch(advance(G, _entry(side, min(l + 1, side - 1), k) + i))
                store_vector(G, _entry(side, l, k), load_vector(older if l < base else row, k, WIDTH))
            if l >= base:
                _step(row, older, e, 1.0 / e[l + 1], e[l] / e[l + 1], l + 1, 2 * side - 2 - l)
                row, older = older, row

    def downwards(args: CouplingArguments, map_: int, _thread: int) -> None:
        side, base, e = args.rotations.side, (args.rotations.s - args.rotations.t) & 1, args.epsilons
        G, (row, older) = _matrix(args, map_, 0), _cleared_rows(args, map_)
        for l in range(side - 1, base - 1, -1):
            _step(row, older, e, 1.0 / e[l + 1], e[l + 1] / e[l + 2], l, 2 * side - 1 - l)
            row, older = older, row
            for k in range(l, side):
                row[k] += G[_entry(side, l, k)]
        for k in range(2 * side - 1):
            row[k] *= args.seeds[k]
        for l in range(args.degrees):
            power = 0.0 if l > 2 * args.L - 2 else row[l + 1] - row[l - 1] if base else row[l]
            write_real(args.spectra, map_ * args.degrees + l, power)

    return downwards if transposed else upwards


def mirror(transposed: bool) -> Task:
    """A task owns a panel's entries below the diagonal, and their mirror images."""

    def task(args: CouplingArguments, number: int, _thread: int) -> None:
        side, (map_, first) = args.rotations.side, _map_and_column(args, number)
        G, flipped = _matrix(args, map_, 0), local_reals(_BLOCK)
        for top in range(first, side, WIDTH):
            below, above = advance(G, _entry(side, top, first)), advance(G, _entry(side, first, top))
            _flip(below if transposed else above, flipped)
            for i in range(WIDTH):  # in the block on the diagonal, only part of each row
                if transposed:
                    at = i * WIDTH + (i + 1 if top == first else 0)
                    _exchange(advance(flipped, at), advance(above, at), (i + 1) * WIDTH - at, True)
                else:
                    at = i * WIDTH
                    _exchange(advance(below, at), advance(flipped, at), i if top == first else WIDTH, False)

    return task


@inline
def _sweep(rotations: Rotations, panel: Reals, part: int, transposed: bool) -> None:
    """All the sweeps, up the degrees or, if `transposed`, down them."""
    side, of_orders = rotations.side, (rotations.s - rotations.t) >> 1
    count, zeros = of_orders + rotations.t, local_reals(WIDTH)
    for i in range(WIDTH):
        zeros[i] = 0.0
    for turn in range(count):
        sweep = count - 1 - turn if transposed else turn
        gap, sign = (2, 1.0) if sweep < of_orders else (1, 1.0 if part else -1.0)
        for parity in range(gap):
            carry = load_vector(zeros, 0, WIDTH)
            for step in range(parity, side, gap):
                l = side - 1 - step if transposed else step
                rotation, value = (
                    load(rotations.values, sweep * side + l),
                    load_vector(panel, l * WIDTH, WIDTH),
                )
                cos, sin = rotation.real, sign * rotation.imag
                store_vector(panel, l * WIDTH, multiply_add(cos, carry, times(-sin, value)))
                carry = multiply_add(sin, carry, times(cos, value))


def sweep_columns(transposed: bool) -> Task:
    """A task owns a panel of each part. The second part starts as a copy of the first."""

    def task(args: CouplingArguments, number: int, _thread: int) -> None:
        side, (map_, first) = args.rotations.side, _map_and_column(args, number)
        panel = advance(_matrix(args, map_, 0), _entry(side, 0, first))
        if transposed:
            _sweep(args.rotations, panel, 0, True)
        if args.parts == 2:
            second = advance(_matrix(args, map_, 1), _entry(side, 0, first))
            if transposed:
                _sweep(args.rotations, second, 1, True)
            _exchange(second, panel, side * WIDTH, transposed)
            if not transposed:
                _sweep(args.rotations, second, 1, False)
        if not transposed:
            _sweep(args.rotations, panel, 0, False)

    return task


@inline
def _turn(matrix: Reals, strip: Reals, side: int, first: int, back: bool) -> None:
    """Copy `WIDTH` rows of a matrix into a panel that has them as its columns, or back."""
    for left in range(0, side, WIDTH):
        block, following = advance(matrix, _entry(side, first, left)), min(left + 2 * WIDTH, side - WIDTH)
        for i in range(0, _BLOCK, _LINE):
            prefetch(advance(matrix, _entry(side, first, following) + i))
        own = advance(strip, left * WIDTH)
        _flip(own if back else block, block if back else own)


@inline
def _scale(args: CouplingArguments, strips: Reals, first: int) -> None:
    """Times √((2k + 1) / (2l + 1)). Two parts give their half sum and half difference."""
    side, divisors = args.rotations.side, local_reals(WIDTH)
    for i in range(WIDTH):
        divisors[i] = 1.0 / (args.parts * args.norms[first + i])
    for k in range(side):
        factors = times(args.norms[k], load_vector(divisors, 0, WIDTH))
        a = load_vector(strips, k * WIDTH, WIDTH)
        if args.parts == 2:
            b = load_vector(strips, (side + k) * WIDTH, WIDTH)
            store_vector(strips, (side + k) * WIDTH, times(multiply_add(-1.0, b, a), factors))
            a = multiply_add(1.0, b, a)
        store_vector(strips, k * WIDTH, times(a, factors))


@inline
def _deliver(args: CouplingArguments, strips: Reals, map_: int, first: int, back: bool) -> None:
    """Copy the columns of `strips` to the caller's rows, or back."""
    L, flipped = args.L, local_reals(_BLOCK)
    for part in range(args.parts):
        for left in range(0, L, WIDTH):
            block = advance(strips, (part * args.rotations.side + left) * WIDTH)
            _flip(block, flipped)  # going back, this gives the padding's zeros
            for i in range(min(WIDTH, L - first)):
                start = ((map_ * args.parts + part) * L + first + i) * L + left
                for k in range(min(WIDTH, L - left)):
                    if back:
                        flipped[i * WIDTH + k] = read_real(args.matrices, start + k)
                    else:
                        write_real(args.matrices, start + k, flipped[i * WIDTH + k])
            if back:
                _flip(flipped, block)


def sweep_rows(transposed: bool) -> Task:
    """A task owns `WIDTH` rows of the caller's matrices."""

    def task(args: CouplingArguments, number: int, thread: int) -> None:
        side, (map_, first) = args.rotations.side, _map_and_column(args, number)
        strips = advance(args.scratch, thread * args.parts * side * WIDTH)
        if transposed:
            for i in range(args.parts * side * WIDTH):
                strips[i] = 0.0
            _deliver(args, strips, map_, first, True)
            _scale(args, strips, first)
        for part in range(args.parts):
            matrix, strip = _matrix(args, map_, part), advance(strips, part * side * WIDTH)
            if not transposed:
                _turn(matrix, strip, side, first, False)
            _sweep(args.rotations, strip, part, transposed)
            if transposed:
                _turn(matrix, strip, side, first, True)
        if not transposed:
            _scale(args, strips, first)
            _deliver(args, strips, map_, first, False)

    return task
