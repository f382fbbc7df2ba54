"""The kernels of conjugate gradients and of their preconditioners.

Each map of a batch has its own scalars. A kernel that adds something up leaves one partial sum for each
thread, and `add_up` reduces those in a fixed order, so a fit gives the same bits every time.

The curvature p · A p needs no pass of its own. `redirect` leaves the partial sums of the prior's term, and
`weigh_direction` puts those of the data's term, Σ w |Y p|², after them.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, Ints, Longs, Reals, divide, inline, load, scaled, store

# One thread of `add_up` takes this many partial sums. Their count is often just over a power of two.
FAN_IN = 36

# The rows of the array of scalars, [row, map]. The sums of one kernel go to adjacent rows.
CURVATURE, DIRECTION_SQUARED, SOLUTION_SQUARED, RHO, PRECONDITIONED_SQUARED, PREVIOUS_RHO, ACTIVE = range(7)


class Partition(NamedTuple):
    """Thread t takes the items `t * thread_stride + k * term_stride`, for k below `terms`."""

    items: int
    threads: int
    terms: int
    thread_stride: int
    term_stride: int


class Stack(NamedTuple):
    """The order of a batch's fields in the solver's arrays.

    A transform wants its maps side by side. So if T is fitted together with E and B, all the T come first.
    """

    maps: int
    fields: int
    first_apart: int


class Unknowns(NamedTuple):
    """A batch of coefficients. An entry's code is twice its degree, plus 1 if it stands for -m as well.

    Unused entries have degree L, for which every table holds zeros.
    """

    codes: Ints
    L: int
    stack: Stack
    partition: Partition


class Weighing(NamedTuple):
    values: Reals  # [map, field, pixel, part]
    factors: Reals
    size: int  # the real numbers in a field
    is_complex: int
    fields: int
    map_stride: int  # of the factors, as is the next
    field_stride: int


class Curvature(NamedTuple):
    """The partial sums of p · A p: one for each thread of `redirect`, and then of `weigh_direction`."""

    sums: Reals  # [map, sum]
    per_map: int


class DirectionWeighing(NamedTuple):
    image: Reals  # the direction's synthesis
    weights: Reals
    has_weights: int
    is_complex: int
    gains: Reals  # [map]
    stack: Stack
    partition: Partition  # of the real numbers in a field
    curvature: Curvature


class ByDegree(NamedTuple):
    """For each map and degree, a matrix for the fields of one vector, and a factor for those of another."""

    values: Reals  # [map, field, field + 1, l]
    stride: int  # between maps


class ByDegreeProduct(NamedTuple):
    unknowns: Unknowns
    out: Complexes
    source: Complexes
    table: ByDegree
    reads_out: int
    writes_out: int
    sums: Reals  # [2, map, thread]


class Step(NamedTuple):
    unknowns: Unknowns
    solution: Complexes
    residual: Complexes
    direction: Complexes
    product: Complexes  # the data's term of A times the direction
    table: ByDegree  # which completes that product
    diagonal: Reals  # [map, field, l]
    scalars: Reals
    sums: Reals  # [4, map, thread]


class Redirection(NamedTuple):
    unknowns: Unknowns
    direction: Complexes
    source: Complexes
    diagonal: Reals  # [map, field, l]: times `source`, it gives the preconditioned residual
    scalars: Reals
    table: ByDegree  # whose matrices are the prior's term of A
    curvature: Curvature


class PartialSums(NamedTuple):
    terms: Reals  # [layer, term]
    sums: Reals  # [layer, sum]
    term_count: int
    sum_count: int


class UnitVectors(NamedTuple):
    out: Reals
    places: Longs  # [map]: the real number that is 1, counted through the map's fields; -1 for none
    size: int  # the real numbers in a field
    stack: Stack


class Transfer(NamedTuple):
    """Between some fields of the unknowns, and the coefficients of a lower band limit."""

    unknowns: Unknowns
    fine: Complexes
    coarse: Complexes  # [map, field, entry]
    entries: Longs  # where each coarse entry lies among the fine ones
    size: int
    window: Reals  # [map, l]
    first_field: int
    fields: int
    to_fine: int


class BumpFactors(NamedTuple):
    factors: Reals  # [map, pixel]
    smoothed: Reals  # [map, field, pixel]
    scalars: Reals  # [map, 3]: the weights' multiplier, the prior's term, and the least that their sum may be
    pixels: int
    fields: int


class Deflation(NamedTuple):
    vector: Reals
    corrections: Reals  # [mode, ...], each laid out as `vector` is
    places: Longs  # [mode], as for `UnitVectors`
    matrix: Reals  # [map, mode, mode]
    amounts: Reals  # [map, mode]
    modes: int
    size: int  # the real numbers in a field
    stack: Stack


@inline
def slot(stack: Stack, map_index: int, field: int) -> int:
    """Return the place of one field of one map among the solver's."""
    if field < stack.first_apart:
        return map_index
    return stack.first_apart * (stack.maps - 1 - map_index) + map_index * stack.fields + field


@inline
def item_of(partition: Partition, thread: int, term: int) -> int:
    return thread * partition.thread_stride + term * partition.term_stride


@inline
def span_of(partition: Partition, thread: int) -> tuple[int, int]:
    """Return a thread's first item, and where its items end.

    A GPU's compiler leaves a loop between these rolled. Unrolled, its registers would leave room for too few
    threads to keep the memory busy.
    """
    return item_of(partition, thread, 0), min(item_of(partition, thread, partition.terms), partition.items)


@inline
def dot(a: complex, b: complex) -> float:
    return a.real * b.real + a.imag * b.imag


@inline
def weigh(args: Weighing, index: int, _row: int, layer: int) -> None:
    map_index, field = divide(layer, args.fields)
    at = map_index * args.map_stride + field * args.field_stride + (index >> args.is_complex)
    args.values[layer * args.size + index] *= args.factors[at]


@inline
def weigh_direction(args: DirectionWeighing, thread: int, _row: int, map_index: int) -> None:
    """Apply the weights to the direction's image, and add up the data's term of the curvature."""
    partition = args.partition
    curvature = args.curvature
    total = 0.0
    for field in range(args.stack.fields):
        origin = slot(args.stack, map_index, field) * partition.items
        index, end = span_of(partition, thread)
        while index < end:
            value = weighted = args.image[origin + index]
            if args.has_weights:
                weighted = value * args.weights[(origin + index) >> args.is_complex]
                args.image[origin + index] = weighted
            total += value * weighted
            index += partition.term_stride
    place = (map_index + 1) * curvature.per_map - partition.threads + thread
    curvature.sums[place] = total * args.gains[map_index]


@inline
def _by_degree(
    unknowns: Unknowns,
    table: ByDegree,
    source: Complexes,
    held: complex,
    map_index: int,
    field: int,
    entry: int,
) -> complex:
    """Return one entry of the table's matrix times `source`, plus its factor times `held`.

    A factor of zero hides `held`, which may be anything.
    """
    stack = unknowns.stack
    size = unknowns.partition.items
    column = unknowns.L + 1
    value = load(source, slot(stack, map_index, field) * size + entry)
    at = map_index * table.stride + field * (stack.fields + 1) * column + (unknowns.codes[entry] >> 1)
    keep = table.values[at + stack.fields * column]
    value = scaled(value, table.values[at + field * column]) + (scaled(held, keep) if keep != 0.0 else 0j)
    if stack.first_apart and field < 2:  # Only T and E are ever correlated.
        partner = load(source, slot(stack, map_index, 1 - field) * size + entry)
        value += scaled(partner, table.values[at + (1 - field) * column])
    return value


@inline
def multiply(args: ByDegreeProduct, thread: int, _row: int, map_index: int) -> None:
    """Apply the table, and add up source · result and the result's squares."""
    unknowns = args.unknowns
    partition = unknowns.partition
    stack = unknowns.stack
    crossed = 0.0
    squared = 0.0
    for field in range(stack.fields):
        origin = slot(stack, map_index, field) * partition.items
        entry, end = span_of(partition, thread)
        while entry < end:
            source = load(args.source, origin + entry)
            held = load(args.out, origin + entry) if args.reads_out else 0j
            count = 2.0 if unknowns.codes[entry] & 1 else 1.0
            value = _by_degree(unknowns, args.table, args.source, held, map_index, field, entry)
            if args.writes_out:
                store(args.out, origin + entry, value)
            crossed += count * dot(source, value)
            squared += count * dot(value, value)
            entry += partition.term_stride
    args.sums[map_index * partition.threads + thread] = crossed
    args.sums[(stack.maps + map_index) * partition.threads + thread] = squared


@inline
def step(args: Step, thread: int, _row: int, map_index: int) -> None:
    """Move an active map's solution along its direction, and add up the squares of both.

    The other two sums are rho and the squares of the preconditioned residual, for a diagonal preconditioner.
    """
    unknowns = args.unknowns
    partition = unknowns.partition
    stack = unknowns.stack
    rho = args.scalars[RHO * stack.maps + map_index]
    curvature = args.scalars[CURVATURE * stack.maps + map_index]
    moves = args.scalars[ACTIVE * stack.maps + map_index] != 0.0 and curvature > 0.0
    length = rho / curvature if moves else 0.0
    direction_squared = 0.0
    solution_squared = 0.0
    new_rho = 0.0
    preconditioned_squared = 0.0
    for field in range(stack.fields):
        origin = slot(stack, map_index, field) * partition.items
        row = (map_index * stack.fields + field) * (unknowns.L + 1)
        entry, end = span_of(partition, thread)
        while entry < end:
            at = origin + entry
            code = unknowns.codes[entry]
            solution, residual = load(args.solution, at), load(args.residual, at)
            count = 2.0 if code & 1 else 1.0
            if moves:
                direction = load(args.direction, at)
                direction_squared += count * dot(direction, direction)
                solution += scaled(direction, length)
                held = load(args.product, at)
                product = _by_degree(unknowns, args.table, args.direction, held, map_index, field, entry)
                residual -= scaled(product, length)
                store(args.solution, at, solution)
                store(args.residual, at, residual)
            preconditioned = scaled(residual, args.diagonal[row + (code >> 1)])
            solution_squared += count * dot(solution, solution)
            new_rho += count * dot(residual, preconditioned)
            preconditioned_squared += count * dot(preconditioned, preconditioned)
            entry += partition.term_stride
    args.sums[map_index * partition.threads + thread] = direction_squared
    args.sums[(stack.maps + map_index) * partition.threads + thread] = solution_squared
    args.sums[(2 * stack.maps + map_index) * partition.threads + thread] = new_rho
    args.sums[(3 * stack.maps + map_index) * partition.threads + thread] = preconditioned_squared
    if thread == 0:
        args.scalars[PREVIOUS_RHO * stack.maps + map_index] = rho if moves else 0.0


@inline
def redirect(args: Redirection, thread: int, _row: int, map_index: int) -> None:
    """Make the next direction, and add up the prior's term of its curvature.

    The direction of a map which did not move is its preconditioned residual.
    """
    unknowns = args.unknowns
    partition = unknowns.partition
    stack = unknowns.stack
    previous = args.scalars[PREVIOUS_RHO * stack.maps + map_index]
    keep = args.scalars[RHO * stack.maps + map_index] / previous if previous > 0.0 else 0.0
    column = unknowns.L + 1
    total = 0.0
    for field in range(stack.fields):
        origin = slot(stack, map_index, field) * partition.items
        row = (map_index * stack.fields + field) * column
        matrix_row = map_index * args.table.stride + field * (stack.fields + 1) * column
        entry, end = span_of(partition, thread)
        while entry < end:
            code = unknowns.codes[entry]
            value, held = load(args.source, origin + entry), load(args.direction, origin + entry)
            value = scaled(value, args.diagonal[row + (code >> 1)])
            value += scaled(held, keep) if keep != 0.0 else 0j
            product = scaled(value, args.table.values[matrix_row + field * column + (code >> 1)])
            if stack.first_apart and field == 1:  # The new T is ready, so E takes both cross terms.
                partner = load(args.direction, slot(stack, map_index, 0) * partition.items + entry)
                product += scaled(partner, 2.0 * args.table.values[matrix_row + (code >> 1)])
            store(args.direction, origin + entry, value)
            total += (2.0 if code & 1 else 1.0) * dot(value, product)
            entry += partition.term_stride
    args.curvature.sums[map_index * args.curvature.per_map + thread] = total


@inline
def add_up(args: PartialSums, index: int, _row: int, layer: int) -> None:
    total = 0.0
    for number in range(FAN_IN):
        term = index + number * args.sum_count
        if term < args.term_count:
            total += args.terms[layer * args.term_count + term]
    args.sums[layer * args.sum_count + index] = total


@inline
def unit_vectors(args: UnitVectors, index: int, _row: int, layer: int) -> None:
    map_index, field = divide(layer, args.stack.fields)
    is_one = args.places[map_index] == field * args.size + index
    args.out[slot(args.stack, map_index, field) * args.size + index] = 1.0 if is_one else 0.0


@inline
def transfer(args: Transfer, index: int, _row: int, layer: int) -> None:
    """Copy windowed coefficients to a coarser level, or add that level's to the fine ones."""
    unknowns = args.unknowns
    map_index, field = divide(layer, args.fields)
    entry = args.entries[index]
    factor = args.window[map_index * (unknowns.L + 1) + (unknowns.codes[entry] >> 1)]
    fine = slot(unknowns.stack, map_index, args.first_field + field) * unknowns.partition.items + entry
    coarse = layer * args.size + index
    value = load(args.fine, fine)
    if not args.to_fine:
        store(args.coarse, coarse, scaled(value, factor))
    elif factor != 0.0:
        store(args.fine, fine, value + scaled(load(args.coarse, coarse), factor))


@inline
def bump_factors(args: BumpFactors, pixel: int, _row: int, map_index: int) -> None:
    """Invert the normal matrix's diagonal entry for the bump that is centred on this pixel."""
    seen = 0.0
    for field in range(args.fields):
        seen += args.smoothed[(map_index * args.fields + field) * args.pixels + pixel]
    entry = max(seen, 0.0) * args.scalars[3 * map_index] + args.scalars[3 * map_index + 1]
    args.factors[map_index * args.pixels + pixel] = 1.0 / max(entry, args.scalars[3 * map_index + 2])


@inline
def measure_modes(args: Deflation, mode: int, _row: int, map_index: int) -> None:
    """Multiply the vector's entries at `places` by the matrix."""
    row = (map_index * args.modes + mode) * args.modes
    total = 0.0
    for other in range(args.modes):
        field = 0
        index = args.places[other]
        while index >= args.size:
            field += 1
            index -= args.size
        total += (
            args.matrix[row + other] * args.vector[slot(args.stack, map_index, field) * args.size + index]
        )
    args.amounts[map_index * args.modes + mode] = total


@inline
def remove_modes(args: Deflation, index: int, _row: int, layer: int) -> None:
    """Subtract the measured amount of each correction."""
    stack = args.stack
    map_index, field = divide(layer, stack.fields)
    at = slot(stack, map_index, field) * args.size + index
    stride = stack.maps * stack.fields * args.size
    value = args.vector[at]
    for mode in range(args.modes):
        value -= args.amounts[map_index * args.modes + mode] * args.corrections[mode * stride + at]
    args.vector[at] = value
