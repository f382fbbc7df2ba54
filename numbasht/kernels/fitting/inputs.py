"""The kernels of a fit that touch the caller's arrays.

They run in double precision on every backend, so that they can bring numbers of any size into the range of
the solver's own. A fit runs them a few times, and never in its iterations.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht._compiler.language import Reals, divide, inline, scaled
from numbasht.kernels.arithmetic import alternating
from numbasht.kernels.arrays import (
    Numbers,
    Operand,
    is_unseen,
    read_complex,
    read_real,
    write_complex,
    write_real,
)
from numbasht.kernels.fitting.solver import Partition, Stack, Unknowns, dot, item_of, slot


class MapInputs(NamedTuple):
    """The caller's maps and weights. The weights repeat after `period` pixels, or are all 1 if it is 0."""

    values: Numbers
    weights: Operand
    period: int
    parts: int  # the real numbers in a pixel
    stack: Stack
    partition: Partition


class Survey(NamedTuple):
    inputs: MapInputs
    results: Reals  # [map, field, 4, thread]


class WeightLoading(NamedTuple):
    inputs: MapInputs
    scales: Reals  # [map, 2]: for the weights and for the values
    weights: Numbers
    writes: int
    results: Reals  # [map, field, 5, thread]


class Misfit(NamedTuple):
    inputs: MapInputs
    scales: Reals  # [map, 5]: for the weights, the values, the model, the result and the noise
    noise: Operand
    has_model: int
    has_noise: int
    image: Numbers  # holds the model, and receives the result
    results: Reals  # [map, field, thread]


class CoefficientCopy(NamedTuple):
    unknowns: Unknowns
    ours: Numbers
    callers: Operand
    scales: Reals  # [map]
    real: int  # whether the fields are real, so that m = 0 has no imaginary part
    width: int  # of a row, if the layout holds real fields' -m as well; otherwise 0
    action: int


LOAD, ADD_GRADIENT, STORE = range(3)


@inline
def _given_weight(inputs: MapInputs, map_index: int, field: int, pixel: int) -> float:
    if inputs.period == 0:
        return 1.0
    index = 0 if inputs.period == 1 else pixel
    if inputs.period > inputs.partition.items:
        index += field * inputs.partition.items
    return read_real(inputs.weights.numbers, map_index * inputs.weights.stride + index)


@inline
def _value(inputs: MapInputs, layer: int, pixel: int) -> complex:
    at = (layer * inputs.partition.items + pixel) * inputs.parts
    imaginary = read_real(inputs.values, at + 1) if inputs.parts == 2 else 0.0
    return complex(read_real(inputs.values, at), imaginary)


@inline
def _is_hole(value: complex) -> bool:
    return is_unseen(value.real) or is_unseen(value.imag)


@inline
def survey(args: Survey, thread: int, _row: int, layer: int) -> None:
    """Find any weight that is not allowed, the largest weight and value in use, and the number of holes."""
    inputs = args.inputs
    partition = inputs.partition
    map_index, field = divide(layer, inputs.stack.fields)
    refused = 0.0
    heaviest = 0.0
    largest = 0.0
    holes = 0.0
    for term in range(partition.terms):
        pixel = item_of(partition, thread, term)
        if pixel < partition.items:
            weight = _given_weight(inputs, map_index, field, pixel)
            value = _value(inputs, layer, pixel)
            if not 0.0 <= weight < math.inf:
                refused = weight
            elif _is_hole(value):
                holes += 1.0
            elif weight > 0.0:
                heaviest = max(heaviest, weight)
                is_finite = abs(value.real) < math.inf and abs(value.imag) < math.inf
                largest = max(largest, max(abs(value.real), abs(value.imag)) if is_finite else math.inf)
    at = 4 * layer * partition.threads + thread
    args.results[at] = refused
    args.results[at + partition.threads] = heaviest
    args.results[at + 2 * partition.threads] = largest
    args.results[at + 3 * partition.threads] = holes


@inline
def load_weights(args: WeightLoading, thread: int, _row: int, layer: int) -> None:
    """Copy the scaled weights, with zeros in the holes, and gather their statistics.

    Those are the sums of w and of w |f|², the number of positive w, the sum of their logarithms, and the
    least w.
    """
    inputs = args.inputs
    partition = inputs.partition
    map_index, field = divide(layer, inputs.stack.fields)
    origin = slot(inputs.stack, map_index, field) * partition.items
    total = 0.0
    energy = 0.0
    count = 0.0
    logarithms = 0.0
    lightest = 1.0
    for term in range(partition.terms):
        pixel = item_of(partition, thread, term)
        if pixel < partition.items:
            value = _value(inputs, layer, pixel)
            given = 0.0 if _is_hole(value) else _given_weight(inputs, map_index, field, pixel)
            weight = given * args.scales[2 * map_index]
            if args.writes:
                write_real(args.weights, origin + pixel, weight)
            lightest = min(lightest, weight)
            if given > 0.0:
                value = scaled(value, args.scales[2 * map_index + 1])
                total += weight
                energy += weight * dot(value, value)
                count += 1.0
                if weight != 1.0:
                    logarithms += math.log(max(weight, 1e-300))
    at = 5 * layer * partition.threads + thread
    args.results[at] = total
    args.results[at + partition.threads] = energy
    args.results[at + 2 * partition.threads] = count
    args.results[at + 3 * partition.threads] = logarithms
    args.results[at + 4 * partition.threads] = lightest


@inline
def weigh_misfit(args: Misfit, thread: int, _row: int, layer: int) -> None:
    """Replace the model by w (f - model) + √w noise, and add up w |f - model|²."""
    inputs = args.inputs
    partition = inputs.partition
    map_index, field = divide(layer, inputs.stack.fields)
    origin = slot(inputs.stack, map_index, field) * partition.items
    scales = 5 * map_index
    total = 0.0
    for term in range(partition.terms):
        pixel = item_of(partition, thread, term)
        if pixel < partition.items:
            value = _value(inputs, layer, pixel)
            weight = 0.0 if _is_hole(value) else _given_weight(inputs, map_index, field, pixel)
            weight *= args.scales[scales]
            for part in range(inputs.parts):
                at = (origin + pixel) * inputs.parts + part
                result = 0.0
                if weight > 0.0:
                    misfit = (value.imag if part else value.real) * args.scales[scales + 1]
                    if args.has_model:
                        misfit -= read_real(args.image, at) * args.scales[scales + 2]
                    total += weight * misfit * misfit
                    result = weight * misfit * args.scales[scales + 3]
                    if args.has_noise:
                        index = (layer * partition.items + pixel) * inputs.parts + part
                        noise = read_real(args.noise.numbers, index) * args.scales[scales + 4]
                        result += math.sqrt(weight) * noise
                write_real(args.image, at, result)
    args.results[layer * partition.threads + thread] = total


@inline
def convert(args: CoefficientCopy, entry: int, _row: int, layer: int) -> None:
    """Load the caller's coefficients, add the caller's gradient, or store the result.

    A gradient is taken with respect to each number of the caller's array, so `ADD_GRADIENT` is the transpose
    of `STORE`, divided by the number of times that the entry counts.
    """
    unknowns = args.unknowns
    size = unknowns.partition.items
    map_index, field = divide(layer, unknowns.stack.fields)
    code = unknowns.codes[entry]
    scale = args.scales[map_index]
    ours = slot(unknowns.stack, map_index, field) * size + entry
    theirs = map_index * (args.callers.stride >> 1) + field * size + entry
    m = entry % args.width - (args.width >> 1) if args.width else 0
    if args.action == STORE:
        if m >= 0:
            value = scaled(read_complex(args.ours, ours), scale) if code < 2 * unknowns.L else 0j
            write_complex(args.callers.numbers, theirs, value)
            if m > 0:
                mirrored = scaled(complex(value.real, -value.imag), alternating(m))
                write_complex(args.callers.numbers, theirs - 2 * m, mirrored)
        return
    value = 0j
    if code < 2 * unknowns.L:
        value = read_complex(args.callers.numbers, theirs)
        if args.action == ADD_GRADIENT and m > 0:
            other = read_complex(args.callers.numbers, theirs - 2 * m)
            value += scaled(complex(other.real, -other.imag), alternating(m))
        if args.real and not code & 1:
            value = complex(value.real, 0.0)
        value = scaled(value, scale)
    if args.action == ADD_GRADIENT:
        value = read_complex(args.ours, ours) + scaled(value, 0.5 if code & 1 else 1.0)
    write_complex(args.ours, ours, value)
