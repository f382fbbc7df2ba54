"""The kernels that make mode-coupling matrices, on a CPU. docs/mathematics.md derives them.

    mask's spectrum --[recur]--> G's upper triangle --[mirror]--> G --[sweep_columns, sweep_rows]--> M

G is the symmetric coupling matrix of a field of spin 0 or 1, and each of its rows follows from the last two.
Sweeps of Givens rotations (`sweeps/common.py`) along both its axes then lead to the spins s >= t. If t > 0,
there are two *parts*, whose sweeps have opposite sines. Their half sum and half difference are the results.

A matrix is stored as *panels* of `WIDTH` columns, so that a sweep down a panel is a loop over vectors. It is
padded to whole panels, which changes nothing, as no entry depends on those of a higher degree. With
`transposed`, each kernel applies its transpose, and they run in the opposite order.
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
_BLOCK_SIZE = WIDTH * WIDTH  # a block is `WIDTH` rows of a panel
_CACHE_LINE = 8  # numbers
# Without these rows after each panel, a side that is a power of 2 would put a row in a single cache set.
_SPARE_ROWS = 5


class Rotations(NamedTuple):
    """The order sweeps from order 0 or 1 up to s - t, followed by the spin sweeps from there to s and t."""

    values: Complexes  # [sweep, l]: C and S
    side: int  # L, padded to whole panels
    s: int
    t: int


class CouplingArguments(NamedTuple):
    spectra: Numbers  # [mask, degree]
    matrices: Numbers  # [mask, part, L, L]
    panels: Reals  # [mask, part, panel, l, WIDTH]
    rows: Reals  # [mask, 2, `row_size`]: the recurrence's last two rows
    scratch: Reals  # [thread, part, l, WIDTH]
    epsilons: Reals  # [l]: the factors of the recurrence
    seeds: Reals  # [l]: the factors of G's first row
    norms: Reals  # [l]: √(2l + 1)
    rotations: Rotations
    L: int
    degrees: int  # of each spectrum
    parts: int


Task = Callable[[CouplingArguments, int, int], None]


@inline
def row_size(side: int) -> int:
    """Return the room for the 2 side - 1 entries of a row of the recurrence, with zeros on both sides."""
    return 2 * side + WIDTH


@inline
def matrix_size(side: int) -> int:
    """Return the room for all the panels of one matrix."""
    return side * (side + _SPARE_ROWS)


@inline
def _order_sweep_count(rotations: Rotations) -> int:
    return (rotations.s - rotations.t) >> 1


@inline
def _base_order(rotations: Rotations) -> int:
    """Return the order, 0 or 1, of the functions that G couples."""
    return (rotations.s - rotations.t) & 1


@inline
def fill_rotations(args: Rotations, l: int, sweep: int, _layer: int) -> None:
    """Store C and S for one degree of one sweep."""
    order_sweeps = _order_sweep_count(args)
    if sweep < order_sweeps:
        c, s, d = order_rotation(l, _base_order(args) + 2 * sweep)
    else:
        c, s, d = spin_rotation(l, args.s, args.t, order_sweeps + args.t - 1 - sweep)
    store(args.values, sweep * args.side + l, complex(math.sqrt(c / d), math.sqrt(s / d)))


@inline
def _matrix(args: CouplingArguments, mask: int, part: int) -> Reals:
    return advance(args.panels, (mask * args.parts + part) * matrix_size(args.rotations.side))


@inline
def _entry_index(side: int, l: int, k: int) -> int:
    """Return where row l and column k lie in the panels of a matrix."""
    return ((k >> WIDTH_LOG2) * (side + _SPARE_ROWS) + l) * WIDTH + (k & (WIDTH - 1))


@inline
def _mask_and_first_degree(args: CouplingArguments, task_number: int) -> tuple[int, int]:
    """Return a task's mask, and the first of its `WIDTH` columns or rows."""
    mask, panel = divide(task_number, args.rotations.side >> WIDTH_LOG2)
    return mask, panel * WIDTH


@inline
def _copy(target: Reals, source: Reals, count: int, transposed: bool) -> None:
    """Copy `source` to `target`. The transpose of that adds `target` to `source`."""
    for i in range(count):
        if transposed:
            source[i] += target[i]
        else:
            target[i] = source[i]


@inline
def _transpose_block(source: Reals, target: Reals) -> None:
    for i in range(0, WIDTH, TRANSPOSED_SIDE):
        for k in range(0, WIDTH, TRANSPOSED_SIDE):
            transpose_tile(advance(source, i * WIDTH + k), advance(target, k * WIDTH + i), WIDTH)


@inline
def _next_row(row: Reals, older: Reals, epsilons: Reals, a: float, b: float, first: int, stop: int) -> None:
    """Overwrite `older` with the recurrence's next row, in the columns from `first` to `stop`."""
    for k in range(first, stop):
        older[k] = a * (epsilons[k + 1] * row[k + 1] + epsilons[k] * row[k - 1]) - b * older[k]


@inline
def _cleared_rows(args: CouplingArguments, mask: int) -> tuple[Reals, Reals]:
    """Fill the recurrence's two rows with zeros, and return the address of column 0 in each."""
    size = row_size(args.rotations.side)
    rows = advance(args.rows, 2 * size * mask)
    for i in range(2 * size):
        rows[i] = 0.0
    return advance(rows, WIDTH >> 1), advance(rows, size + (WIDTH >> 1))


@inline
def _power(args: CouplingArguments, mask: int, l: int) -> float:
    """Return the mask's power at degree l, or 0 above 2 L - 2, which couples no two degrees below L."""
    is_used = 0 <= l < min(args.degrees, 2 * args.L - 1)
    return read_real(args.spectra, mask * args.degrees + l) if is_used else 0.0


def recur(transposed: bool) -> Task:
    """Return the task that makes the upper triangle of one mask's G.

    Each row is an entry shorter at both ends than the last, so row l has the columns l to 2 side - 2 - l.
    """

    def upwards(args: CouplingArguments, mask: int, _thread: int) -> None:
        side = args.rotations.side
        base = _base_order(args.rotations)
        e = args.epsilons
        G = _matrix(args, mask, 0)
        row, older = _cleared_rows(args, mask)
        for k in range(base, 2 * side - 1 - base):
            power = _power(args, mask, k - 1) - _power(args, mask, k + 1) if base else _power(args, mask, k)
            row[k] = args.seeds[k] * power
        for l in range(side):
            for k in range(l & -WIDTH, side, WIDTH):  # `mirror` overwrites what falls below the diagonal
                for i in range(0, WIDTH, _CACHE_LINE):
                    prefetch(advance(G, _entry_index(side, min(l + 1, side - 1), k) + i))
                store_vector(G, _entry_index(side, l, k), load_vector(older if l < base else row, k, WIDTH))
            if l >= base:
                _next_row(row, older, e, 1.0 / e[l + 1], e[l] / e[l + 1], l + 1, 2 * side - 2 - l)
                row, older = older, row

    def downwards(args: CouplingArguments, mask: int, _thread: int) -> None:
        side = args.rotations.side
        base = _base_order(args.rotations)
        e = args.epsilons
        G = _matrix(args, mask, 0)
        row, older = _cleared_rows(args, mask)
        for l in range(side - 1, base - 1, -1):
            _next_row(row, older, e, 1.0 / e[l + 1], e[l + 1] / e[l + 2], l, 2 * side - 1 - l)
            row, older = older, row
            for k in range(l, side):
                row[k] += G[_entry_index(side, l, k)]
        for k in range(2 * side - 1):
            row[k] *= args.seeds[k]
        for l in range(args.degrees):
            power = 0.0 if l > 2 * args.L - 2 else row[l + 1] - row[l - 1] if base else row[l]
            write_real(args.spectra, mask * args.degrees + l, power)

    return downwards if transposed else upwards


def mirror(transposed: bool) -> Task:
    """Return the task that fills one panel of G below the diagonal, from the upper triangle."""

    def task(args: CouplingArguments, number: int, _thread: int) -> None:
        side = args.rotations.side
        mask, first_column = _mask_and_first_degree(args, number)
        G = _matrix(args, mask, 0)
        block = local_reals(_BLOCK_SIZE)
        for first_row in range(first_column, side, WIDTH):
            below = advance(G, _entry_index(side, first_row, first_column))
            above = advance(G, _entry_index(side, first_column, first_row))
            on_diagonal = first_row == first_column  # then only part of each row is copied
            _transpose_block(below if transposed else above, block)
            for i in range(WIDTH):
                if transposed:
                    start = i * WIDTH + (i + 1 if on_diagonal else 0)
                    _copy(advance(block, start), advance(above, start), (i + 1) * WIDTH - start, True)
                else:
                    start = i * WIDTH
                    _copy(advance(below, start), advance(block, start), i if on_diagonal else WIDTH, False)

    return task


@inline
def _sweep_panel(rotations: Rotations, panel: Reals, part: int, transposed: bool) -> None:
    """Run all the sweeps on a panel, up the degrees or, if `transposed`, down them."""
    side = rotations.side
    order_sweeps = _order_sweep_count(rotations)
    sweep_count = order_sweeps + rotations.t
    zeros = local_reals(WIDTH)
    for i in range(WIDTH):
        zeros[i] = 0.0
    for done in range(sweep_count):
        sweep = sweep_count - 1 - done if transposed else done
        gap = 2 if sweep < order_sweeps else 1  # between the degrees that a carry links
        sign = 1.0 if sweep < order_sweeps or part else -1.0
        for parity in range(gap):
            carry = load_vector(zeros, 0, WIDTH)
            for step in range(parity, side, gap):
                l = side - 1 - step if transposed else step
                rotation = load(rotations.values, sweep * side + l)
                value = load_vector(panel, l * WIDTH, WIDTH)
                cos, sin = rotation.real, sign * rotation.imag
                store_vector(panel, l * WIDTH, multiply_add(cos, carry, times(-sin, value)))
                carry = multiply_add(sin, carry, times(cos, value))


def sweep_columns(transposed: bool) -> Task:
    """Return the task that sweeps one panel of each part. The second part starts as a copy of the first."""

    def task(args: CouplingArguments, number: int, _thread: int) -> None:
        side = args.rotations.side
        mask, first_column = _mask_and_first_degree(args, number)
        panel = advance(_matrix(args, mask, 0), _entry_index(side, 0, first_column))
        if transposed:
            _sweep_panel(args.rotations, panel, 0, True)
        if args.parts == 2:
            second_panel = advance(_matrix(args, mask, 1), _entry_index(side, 0, first_column))
            if transposed:
                _sweep_panel(args.rotations, second_panel, 1, True)
            _copy(second_panel, panel, side * WIDTH, transposed)
            if not transposed:
                _sweep_panel(args.rotations, second_panel, 1, False)
        if not transposed:
            _sweep_panel(args.rotations, panel, 0, False)

    return task


@inline
def _rows_to_panel(matrix: Reals, panel: Reals, side: int, first_row: int, back: bool) -> None:
    """Copy `WIDTH` rows of a matrix to a panel that has them as its columns, or back."""
    for first_column in range(0, side, WIDTH):
        matrix_block = advance(matrix, _entry_index(side, first_row, first_column))
        later_column = min(first_column + 2 * WIDTH, side - WIDTH)
        for i in range(0, _BLOCK_SIZE, _CACHE_LINE):
            prefetch(advance(matrix, _entry_index(side, first_row, later_column) + i))
        panel_block = advance(panel, first_column * WIDTH)
        _transpose_block(panel_block if back else matrix_block, matrix_block if back else panel_block)


@inline
def _normalise(args: CouplingArguments, panels: Reals, first_row: int) -> None:
    """Multiply by √((2k + 1) / (2l + 1)), and replace two parts by their half sum and half difference."""
    side = args.rotations.side
    row_factors = local_reals(WIDTH)
    for i in range(WIDTH):
        row_factors[i] = 1.0 / (args.parts * args.norms[first_row + i])
    for k in range(side):
        factors = times(args.norms[k], load_vector(row_factors, 0, WIDTH))
        a = load_vector(panels, k * WIDTH, WIDTH)
        if args.parts == 2:
            b = load_vector(panels, (side + k) * WIDTH, WIDTH)
            store_vector(panels, (side + k) * WIDTH, times(multiply_add(-1.0, b, a), factors))
            a = multiply_add(1.0, b, a)
        store_vector(panels, k * WIDTH, times(a, factors))


@inline
def _copy_to_caller(args: CouplingArguments, panels: Reals, mask: int, first_row: int, back: bool) -> None:
    """Copy the columns of a panel for each part to the rows of the caller's matrices, or back."""
    L = args.L
    block = local_reals(_BLOCK_SIZE)
    for part in range(args.parts):
        for first_column in range(0, L, WIDTH):
            panel_block = advance(panels, (part * args.rotations.side + first_column) * WIDTH)
            _transpose_block(panel_block, block)  # on the way back, this supplies the padding's zeros
            for i in range(min(WIDTH, L - first_row)):
                start = ((mask * args.parts + part) * L + first_row + i) * L + first_column
                for k in range(min(WIDTH, L - first_column)):
                    if back:
                        block[i * WIDTH + k] = read_real(args.matrices, start + k)
                    else:
                        write_real(args.matrices, start + k, block[i * WIDTH + k])
            if back:
                _transpose_block(block, panel_block)


def sweep_rows(transposed: bool) -> Task:
    """Return the task that sweeps along `WIDTH` rows, and writes them to the caller's matrices."""

    def task(args: CouplingArguments, number: int, thread: int) -> None:
        side = args.rotations.side
        mask, first_row = _mask_and_first_degree(args, number)
        panels = advance(args.scratch, thread * args.parts * side * WIDTH)
        if transposed:
            for i in range(args.parts * side * WIDTH):
                panels[i] = 0.0
            _copy_to_caller(args, panels, mask, first_row, True)
            _normalise(args, panels, first_row)
        for part in range(args.parts):
            matrix = _matrix(args, mask, part)
            panel = advance(panels, part * side * WIDTH)
            if not transposed:
                _rows_to_panel(matrix, panel, side, first_row, False)
            _sweep_panel(args.rotations, panel, part, transposed)
            if transposed:
                _rows_to_panel(matrix, panel, side, first_row, True)
        if not transposed:
            _normalise(args, panels, first_row)
            _copy_to_caller(args, panels, mask, first_row, False)

    return task
