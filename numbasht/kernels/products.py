"""The derivatives of the form  Σ_pairs Σ_lm weight(l, m) Re(conj(left[i, lm]) matrix[pair, l] right[j, lm]).

Coefficients are in the packed layout. The pairs (i, j), i >= j, go by diagonals, the main one first.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    conj,
    divide,
    inline,
    load,
    local_complexes,
    scaled,
    store,
)
from numbasht.kernels.arithmetic import integer_root
from numbasht.kernels.arrays import Numbers, read_complex, read_real, write_complex, write_real

RUN, SUM_RUN = 1024, 128  # degrees that a CPU multiplies, and sums, in one call
SLAB = 64  # orders that one thread sums
LANES_LOG2 = 5  # neighbouring threads take this many degrees, and then the same ones of the next pair


class Table(NamedTuple):
    """An array [set, row, entry]. Steps count its own numbers, real or complex."""

    numbers: Numbers
    set_step: int
    row_step: int
    is_complex: int
    imaginary_step: int  # if it is real and this is not 0, imaginary parts lie that much further on


class Weights(NamedTuple):
    off_axis: float  # of m > 0
    real_axis: int  # whether `right`'s imaginary parts at m = 0 count as zero
    averaged: int  # whether to divide by 2 l + 1


class ProductSizes(NamedTuple):
    L: int
    mmax: int
    fields: int
    pairs: int
    degrees: int  # of the matrix, which is zero beyond them


class Multiplication(NamedTuple):
    source: Table
    matrix: Table
    target: Table
    sizes: ProductSizes
    weights: Weights
    adjoint: int  # from left to right
    span: int  # the fields that one thread writes: one, or all of them if they mix


class Summation(NamedTuple):
    left: Table
    right: Table
    matrix: Table
    sizes: ProductSizes
    weights: Weights
    partial_sums: Reals  # [set, slab, part, pair, degree]
    slabs: int


@inline
def origin(L: int, m: int) -> int:
    """Where degree 0 of order m would be."""
    return (m * (2 * L - 1 - m)) >> 1


@inline
def _start(table: Table, number: int, row: int) -> int:
    return number * table.set_step + row * table.row_step


@inline
def _read(table: Table, at: int) -> complex:
    if table.is_complex:
        return read_complex(table.numbers, at)
    imaginary = read_real(table.numbers, at + table.imaginary_step) if table.imaginary_step else 0.0
    return complex(read_real(table.numbers, at), imaginary)


@inline
def _write(table: Table, at: int, value: complex) -> None:
    if table.is_complex:
        write_complex(table.numbers, at, value)
        return
    write_real(table.numbers, at, value.real)
    if table.imaginary_step:
        write_real(table.numbers, at + table.imaginary_step, value.imag)


@inline
def _add_term(
    args: Multiplication, source: int, matrix: int, target: int, l: int, m: int, run: int, first: bool
) -> None:
    """One pair's share of a run of degrees from l on. The offsets are those of degree 0."""
    weights, stop = args.weights, l + 1 if run == 1 else min(l + run, args.sizes.L)
    weight, real = weights.off_axis if m else 1.0, m == 0 and weights.real_axis != 0
    mixed = args.source.numbers.single | args.matrix.numbers.single | args.target.numbers.single
    usual = args.source.is_complex & args.target.is_complex and not (mixed | args.matrix.is_complex)
    if (
        run > 1 and first and usual and not (real or weights.averaged)
    ):  # the same, with no branches in the loop
        values, factors, products = (
            args.source.numbers.complexes,
            args.matrix.numbers.reals,
            args.target.numbers.complexes,
        )
        end = min(stop, args.sizes.degrees)
        while l < end:
            store(products, target + l, scaled(load(values, source + l), weight * factors[matrix + l]))
            l += 1
    while l < stop:
        term = 0j
        if l < args.sizes.degrees:
            factor, value = _read(args.matrix, matrix + l), _read(args.source, source + l)
            value = complex(value.real, 0.0) if real and not args.adjoint else value
            term = scaled(
                (conj(factor) if args.adjoint else factor) * value,
                weight / (2 * l + 1) if weights.averaged else weight,
            )
            term = complex(term.real, 0.0) if real and args.adjoint else term
        _write(args.target, target + l, term if first else term + _read(args.target, target + l))
        l += 1


@inline
def _multiply(args: Multiplication, column: int, m: int, layer: int, run: int) -> None:
    """It goes from the last field to the first, so that `left` may take the place of `right`."""
    sizes, l = args.sizes, m + column * run
    if l >= sizes.L:
        return
    number, lowest = divide(layer, sizes.fields) if args.span == 1 else (layer, 0)
    field, at = lowest + args.span, origin(sizes.L, m)
    while field > lowest:
        field -= 1
        pair, other, length, target = field, field, sizes.fields, _start(args.target, number, field) + at
        if pair >= sizes.pairs:
            for degree in range(l, l + 1 if run == 1 else min(l + run, sizes.L)):
                _write(args.target, target + degree, 0j)
        while 0 <= other < sizes.fields and pair < sizes.pairs:
            source, matrix = _start(args.source, number, other) + at, _start(args.matrix, number, pair)
            _add_term(args, source, matrix, target, l, m, run, other == field)
            pair += length if args.adjoint else length - 1  # the same field's, on the next diagonal
            other += 1 if args.adjoint else -1
            length -= 1


@inline
def multiply_run(args: Multiplication, column: int, m: int, layer: int) -> None:
    _multiply(args, column, m, layer, RUN)


@inline
def multiply(args: Multiplication, column: int, m: int, layer: int) -> None:
    """For a GPU, which needs fewer registers if the run is a constant."""
    _multiply(args, column, m, layer, 1)


@inline
def _fields_of(pair: int, fields: int) -> tuple[int, int]:
    after = ((fields * (fields + 1)) >> 1) - 1 - pair
    shorter = (integer_root(8 * after + 1) - 1) >> 1  # the diagonals after this pair's
    right = shorter - after + ((shorter * (shorter + 1)) >> 1)
    return right + fields - 1 - shorter, right


@inline
def _partial_sum(args: Summation, number: int, slab: int, entry: int) -> Reals:
    size = (1 + args.matrix.is_complex) * args.sizes.pairs * args.sizes.degrees
    return advance(args.partial_sums, (number * args.slabs + slab) * size + entry)


@inline
def _sum_slab(args: Summation, totals: Complexes, run: int, pair: int, first: int, layer: int) -> None:
    """For a run of degrees from `first` on."""
    sizes, (number, slab) = args.sizes, divide(layer, args.slabs)
    stop, lowest = min(first + run, sizes.degrees), slab * SLAB
    if stop <= max(lowest, first):
        return
    i, j = _fields_of(pair, sizes.fields)
    left, right = _start(args.left, number, i) + first, _start(args.right, number, j) + first
    for k in range(run):
        totals[k] = 0j
    m, last = max(lowest, 1), min(stop - 1, sizes.mmax, lowest + SLAB - 1)
    at = origin(sizes.L, m)
    while m <= last:
        for k in range(run):
            if run == 1 or m <= first + k < stop:
                totals[k] += read_complex(args.left.numbers, left + at + k) * conj(
                    _read(args.right, right + at + k)
                )
        m += 1
        at += sizes.L - m
    own = _partial_sum(args, number, slab, pair * sizes.degrees + first)
    for k in range(run):
        if first + k < stop:
            total = scaled(totals[k], args.weights.off_axis)
            if slab == 0:
                a, b = _read(args.left, left + k), _read(args.right, right + k)
                total += scaled(a, b.real) if args.weights.real_axis else a * conj(b)
            own[k] = total.real
            if args.matrix.is_complex:
                own[sizes.pairs * sizes.degrees + k] = total.imag


@inline
def sum_slab(args: Summation, column: int, _row: int, layer: int) -> None:
    """Neighbouring threads read neighbouring coefficients, and the pairs share them through the cache."""
    tile, pair = divide(column >> LANES_LOG2, args.sizes.pairs)
    l = (tile << LANES_LOG2) + (column & ((1 << LANES_LOG2) - 1))
    _sum_slab(args, local_complexes(1), 1, pair, l, layer)


@inline
def sum_slab_run(args: Summation, pair: int, row: int, layer: int) -> None:
    """For a CPU, which fetches ahead only along an order."""
    _sum_slab(args, local_complexes(SUM_RUN), SUM_RUN, pair, row * SUM_RUN, layer)


@inline
def add_slabs(args: Summation, entry: int, part: int, number: int) -> None:
    size, l = args.sizes.pairs * args.sizes.degrees, divide(entry, args.sizes.degrees)[1]
    total, slab = 0.0, 0
    while slab < args.slabs and slab * SLAB <= l:
        total += _partial_sum(args, number, slab, part * size + entry)[0]
        slab += 1
    at = (number * size + entry) * (1 + args.matrix.is_complex) + part
    write_real(args.matrix.numbers, at, total / (2 * l + 1) if args.weights.averaged else total)
