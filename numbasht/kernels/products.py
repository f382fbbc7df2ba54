"""Element kernels for filters, for the colouring of random numbers, and for power spectra.

All three are derivatives of one trilinear form, so each one's gradients are the others:

    Σ_pairs Σ_lm weight(l, m) Re(conj(left[i, lm]) matrix[pair, l] right[j, lm])

`multiply` gives the derivative by `left` or by `right`, which is the matrix times the other's coefficients.
`sum_slab` and then `add_slabs` give that by `matrix`, which is the cross-spectra of the two.

Coefficients are in the packed layout. The pairs (i, j) of fields, with i >= j, are numbered diagonal by
diagonal, starting with the main one.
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

RUN = 1024  # the consecutive degrees that a CPU multiplies in one call
SUM_RUN = 128  # and those that it sums in one call
SLAB = 64  # the orders in each partial sum of a spectrum
LANES_LOG2 = 5  # on a GPU, 32 neighbouring threads take 32 degrees, and the next 32 take the next pair


class Table(NamedTuple):
    """An array [set, row, entry], where a row is a field or a pair. Steps count real or complex entries."""

    numbers: Numbers
    set_step: int
    row_step: int
    is_complex: int
    imaginary_step: int  # if the array is real and this is not 0, imaginary parts lie that much further on


class Weights(NamedTuple):
    """The form's weight(l, m)."""

    off_axis: float  # the weight of m > 0; that of m = 0 is 1
    real_axis: int  # whether the imaginary parts of `right` at m = 0 count as zero
    averaged: int  # whether to divide by 2 l + 1


class ProductSizes(NamedTuple):
    L: int
    mmax: int
    fields: int
    pairs: int  # of the matrix, which is zero beyond them
    degrees: int  # likewise


class Multiplication(NamedTuple):
    source: Table  # [set, field, coefficient]
    matrix: Table  # [set, pair, degree]
    target: Table  # [set, field, coefficient]
    sizes: ProductSizes
    weights: Weights
    adjoint: int  # whether the source is `left` and the target is `right`
    span: int  # the fields that one thread writes: one, or all of them if the matrix mixes them


class Summation(NamedTuple):
    left: Table  # [set, field, coefficient]
    right: Table  # [set, field, coefficient]
    matrix: Table  # [set, pair, degree]: the result
    sizes: ProductSizes
    weights: Weights
    partial_sums: Reals  # [set, slab, real or imaginary part, pair, degree]
    slabs: int


@inline
def origin(L: int, m: int) -> int:
    """Return the index that degree 0 of order m would have in the packed layout."""
    return (m * (2 * L - 1 - m)) >> 1


@inline
def _row_start(table: Table, set_index: int, row: int) -> int:
    return set_index * table.set_step + row * table.row_step


@inline
def _read(table: Table, index: int) -> complex:
    if table.is_complex:
        return read_complex(table.numbers, index)
    imaginary = read_real(table.numbers, index + table.imaginary_step) if table.imaginary_step else 0.0
    return complex(read_real(table.numbers, index), imaginary)


@inline
def _write(table: Table, index: int, value: complex) -> None:
    if table.is_complex:
        write_complex(table.numbers, index, value)
        return
    write_real(table.numbers, index, value.real)
    if table.imaginary_step:
        write_real(table.numbers, index + table.imaginary_step, value.imag)


@inline
def _add_pair(
    args: Multiplication, source: int, matrix: int, target: int, l: int, m: int, run: int, is_first: bool
) -> None:
    """Add one pair's products to the target, for `run` degrees from l on. The first pair overwrites it.

    `source`, `matrix` and `target` are the indices that degree 0 would have in those three tables.
    """
    weights = args.weights
    stop = l + 1 if run == 1 else min(l + run, args.sizes.L)
    weight = weights.off_axis if m else 1.0
    is_real = m == 0 and weights.real_axis != 0
    any_single = args.source.numbers.single | args.matrix.numbers.single | args.target.numbers.single
    usual_types = args.source.is_complex & args.target.is_complex and not (
        any_single | args.matrix.is_complex
    )
    if run > 1 and is_first and usual_types and not (is_real or weights.averaged):
        # This does what the loop below would, but it has no branches, so it vectorises.
        values = args.source.numbers.complexes
        factors = args.matrix.numbers.reals
        products = args.target.numbers.complexes
        end = min(stop, args.sizes.degrees)
        while l < end:
            store(products, target + l, scaled(load(values, source + l), weight * factors[matrix + l]))
            l += 1
    while l < stop:
        term = 0j
        if l < args.sizes.degrees:
            factor = _read(args.matrix, matrix + l)
            value = _read(args.source, source + l)
            value = complex(value.real, 0.0) if is_real and not args.adjoint else value
            product = (conj(factor) if args.adjoint else factor) * value
            term = scaled(product, weight / (2 * l + 1) if weights.averaged else weight)
            term = complex(term.real, 0.0) if is_real and args.adjoint else term
        _write(args.target, target + l, term if is_first else term + _read(args.target, target + l))
        l += 1


@inline
def _multiply(args: Multiplication, run_index: int, m: int, layer: int, run: int) -> None:
    """Write one run of the degrees of order m, for one field or for all the fields of a set.

    The fields go from the last to the first, so that `left` can overwrite `right`.
    """
    sizes = args.sizes
    l = m + run_index * run
    if l >= sizes.L:
        return
    set_index, first_field = divide(layer, sizes.fields) if args.span == 1 else (layer, 0)
    field = first_field + args.span
    order_origin = origin(sizes.L, m)
    while field > first_field:
        field -= 1
        pair = other_field = field  # the main diagonal comes first
        diagonal_length = sizes.fields
        target = _row_start(args.target, set_index, field) + order_origin
        if pair >= sizes.pairs:
            for degree in range(l, l + 1 if run == 1 else min(l + run, sizes.L)):
                _write(args.target, target + degree, 0j)
        while 0 <= other_field < sizes.fields and pair < sizes.pairs:
            source = _row_start(args.source, set_index, other_field) + order_origin
            matrix = _row_start(args.matrix, set_index, pair)
            _add_pair(args, source, matrix, target, l, m, run, other_field == field)
            # Go on to this field's pair on the next diagonal.
            pair += diagonal_length if args.adjoint else diagonal_length - 1
            other_field += 1 if args.adjoint else -1
            diagonal_length -= 1


@inline
def multiply_run(args: Multiplication, run_index: int, m: int, layer: int) -> None:
    """Multiply `RUN` degrees of one order, as a CPU does."""
    _multiply(args, run_index, m, layer, RUN)


@inline
def multiply(args: Multiplication, degrees_above_m: int, m: int, layer: int) -> None:
    """Multiply one coefficient, as a GPU does."""
    _multiply(args, degrees_above_m, m, layer, 1)


@inline
def _fields_of(pair: int, fields: int) -> tuple[int, int]:
    """Return the fields (i, j) of a pair."""
    later_pairs = ((fields * (fields + 1)) >> 1) - 1 - pair
    later_diagonals = (integer_root(8 * later_pairs + 1) - 1) >> 1
    j = later_diagonals - later_pairs + ((later_diagonals * (later_diagonals + 1)) >> 1)
    return j + fields - 1 - later_diagonals, j


@inline
def _partial_sum(args: Summation, set_index: int, slab: int, entry: int) -> Reals:
    size = (1 + args.matrix.is_complex) * args.sizes.pairs * args.sizes.degrees
    return advance(args.partial_sums, (set_index * args.slabs + slab) * size + entry)


@inline
def _sum_slab(args: Summation, totals: Complexes, run: int, pair: int, first_degree: int, layer: int) -> None:
    """Store one pair's sums over one slab of orders, for `run` degrees from `first_degree` on."""
    sizes = args.sizes
    set_index, slab = divide(layer, args.slabs)
    stop = min(first_degree + run, sizes.degrees)
    first_order = slab * SLAB
    if stop <= max(first_order, first_degree):
        return
    i, j = _fields_of(pair, sizes.fields)
    left = _row_start(args.left, set_index, i) + first_degree
    right = _row_start(args.right, set_index, j) + first_degree
    for k in range(run):
        totals[k] = 0j
    m = max(first_order, 1)  # order 0 has a different weight, and is added last
    last_order = min(stop - 1, sizes.mmax, first_order + SLAB - 1)
    order_origin = origin(sizes.L, m)
    while m <= last_order:
        for k in range(run):
            if run == 1 or m <= first_degree + k < stop:
                left_value = read_complex(args.left.numbers, left + order_origin + k)
                totals[k] += left_value * conj(_read(args.right, right + order_origin + k))
        m += 1
        order_origin += sizes.L - m
    sums = _partial_sum(args, set_index, slab, pair * sizes.degrees + first_degree)
    for k in range(run):
        if first_degree + k < stop:
            total = scaled(totals[k], args.weights.off_axis)
            if slab == 0:
                a, b = _read(args.left, left + k), _read(args.right, right + k)
                total += scaled(a, b.real) if args.weights.real_axis else a * conj(b)
            sums[k] = total.real
            if args.matrix.is_complex:
                sums[sizes.pairs * sizes.degrees + k] = total.imag


@inline
def sum_slab(args: Summation, column: int, _row: int, layer: int) -> None:
    """Sum one degree of one pair over a slab, as a GPU does.

    Neighbouring threads read neighbouring coefficients, and the pairs share them through the cache.
    """
    tile, pair = divide(column >> LANES_LOG2, args.sizes.pairs)
    l = (tile << LANES_LOG2) + (column & ((1 << LANES_LOG2) - 1))
    _sum_slab(args, local_complexes(1), 1, pair, l, layer)


@inline
def sum_slab_run(args: Summation, pair: int, run_index: int, layer: int) -> None:
    """Sum `SUM_RUN` degrees of one pair over a slab, as a CPU does, since it prefetches along an order."""
    _sum_slab(args, local_complexes(SUM_RUN), SUM_RUN, pair, run_index * SUM_RUN, layer)


@inline
def add_slabs(args: Summation, entry: int, part: int, set_index: int) -> None:
    """Add up the partial sums of the real or imaginary part of one entry [pair, degree] of the matrix."""
    size = args.sizes.pairs * args.sizes.degrees
    l = divide(entry, args.sizes.degrees)[1]
    total = 0.0
    slab = 0
    while slab < args.slabs and slab * SLAB <= l:
        total += _partial_sum(args, set_index, slab, part * size + entry)[0]
        slab += 1
    index = (set_index * size + entry) * (1 + args.matrix.is_complex) + part
    write_real(args.matrix.numbers, index, total / (2 * l + 1) if args.weights.averaged else total)
