"""What a thread of the ring FFTs does to a batch of points, which it keeps in registers.

It loads a whole batch before it needs the first. Points from `end` on are zero, and are never stored.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from numbasht._compiler.language import Complexes, Ints, conj
from numbasht._compiler.unrolling import choose, joined, read, unrolled, write
from numbasht.kernels.ring_fft.common import Rows
from numbasht.kernels.ring_fft.cuda_passes import Padding, cell, dft

BATCH = 8


class Walk(NamedTuple):
    """A batch's points, in groups of four. Neighbouring threads have neighbouring points."""

    first: int
    inner: int
    outer: int
    end: int


def _points(walk: Walk) -> Iterator[tuple[int, int, Any]]:
    for n in range(BATCH):
        point = walk.first + walk.inner * (n & 3) + walk.outer * (n >> 2)
        yield n, point, point < walk.end


def _column(rows: Rows, m: int) -> int:
    """`modes.column_of`."""
    return (m >> 1) + (m & 1) * rows.half_width


@unrolled
def read_modes(rows: Rows, walk: Walk, shift: int, lowest: int, limit: int, values: Complexes) -> None:
    """Point p has the order p + shift, or one wrap more if it comes before `lowest`."""
    for n, point, _ in _points(walk):
        m = point + choose(point < lowest, shift + walk.end, shift)
        values[n] = read(choose(m < 0, rows.minus, rows.plus), _column(rows, abs(m)), abs(m) <= limit)


@unrolled
def write_modes(rows: Rows, walk: Walk, limit: int, values: Complexes) -> None:
    """To the first row. Here the points are orders, and those below zero are left out."""
    for n, m, wanted in _points(walk):
        write(rows.plus, _column(rows, m), values[n], wanted & (m <= limit))


@unrolled
def write_opposite_modes(rows: Rows, walk: Walk, top: int, limit: int, values: Complexes) -> None:
    """To the second row, at the orders `top` - point."""
    for n, point, wanted in _points(walk):
        write(rows.minus, _column(rows, top - point), values[n], wanted & (top - limit <= point))


@unrolled
def read_parts(real: Any, imaginary: Any, walk: Walk, imaginary_end: int, values: Complexes) -> None:
    for n, at, wanted in _points(walk):
        values[n] = joined(read(real, at, wanted), read(imaginary, at, at < imaginary_end))


@unrolled
def write_parts(real: Any, imaginary: Any, walk: Walk, imaginary_end: int, values: Complexes) -> None:
    for n, at, wanted in _points(walk):
        write(real, at, values[n].real, wanted)
        write(imaginary, at, values[n].imag, at < imaginary_end)


@unrolled
def write_points(target: Complexes, walk: Walk, values: Complexes) -> None:
    for n, at, wanted in _points(walk):
        write(target, at, values[n], wanted)


@unrolled
def add_points(source: Complexes, walk: Walk, values: Complexes) -> None:
    for n, term in enumerate([read(source, at, wanted) for _, at, wanted in _points(walk)]):
        values[n] += term


@unrolled
def multiply(factors: Complexes, walk: Walk, values: Complexes) -> None:
    for n, factor in enumerate([read(factors, at, wanted) for _, at, wanted in _points(walk)]):
        values[n] *= factor


@unrolled
def put(work: Complexes, padding: Padding, bins: Walk, pitch: int, values: Complexes) -> None:
    """The points of a group go `pitch` cells apart, beside the steps of the walk."""
    for n, k, wanted in _points(bins):
        write(work, cell(padding, k) + pitch * (n & 3), values[n], wanted, shared=True)


@unrolled
def add_cells(work: Complexes, padding: Padding, bins: Walk, pitch: int, values: Complexes) -> None:
    for n, k, wanted in _points(bins):
        values[n] += read(work, cell(padding, k) + pitch * (n & 3), wanted, shared=True)


@unrolled
def take_convolved(row: Complexes, padding: Padding, bins: Walk, chirp: Complexes, values: Complexes) -> None:
    chirps = [read(chirp, k, wanted) for _, k, wanted in _points(bins)]
    for n, k, wanted in _points(bins):
        values[n] = conj(read(row, cell(padding, k), wanted, shared=True)) * chirps[n]


@unrolled
def take_scrambled(row: Complexes, cells: Ints, bins: Walk, values: Complexes) -> None:
    own = [read(cells, k, wanted) for _, k, wanted in _points(bins)]
    for n in range(BATCH):
        values[n] = row[own[n]]


@unrolled
def horner(values: Complexes, step: complex, terms: Complexes) -> None:
    for n in range(BATCH):
        values[n] = values[n] * step + terms[n]


@unrolled
def turn_first(walk: Walk, stop: int, step: complex, values: Complexes) -> None:
    for n, point, _ in _points(walk):
        values[n] = choose(point < stop, values[n] * step, values[n])


@unrolled
def negate(values: Complexes) -> None:
    for n in range(BATCH):
        values[n] = -values[n]


@unrolled
def twist(phases: Complexes, values: Complexes) -> None:
    """`phases` has that of the batch's first point, and its ratios for the walk's inner and outer steps."""
    for first in range(0, BATCH, 4):
        phase = phases[0]
        for n in range(first, first + 4):
            values[n] *= phase
            phase *= phases[1]
        phases[0] *= phases[2]


@unrolled
def first_pass(roots: Complexes, values: Complexes) -> None:
    """`roots` has the twiddle factor of the next group of four, and its ratio to the one after."""
    for first in range(0, BATCH, 4):
        v, root = dft([values[first + q] for q in range(4)]), roots[0]
        square = root * root
        for q, value in enumerate((v[0], v[1] * root, v[2] * square, v[3] * (square * root))):
            values[first + q] = value
        roots[0] *= roots[1]
