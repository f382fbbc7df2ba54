"""Element kernels that copy, add and take norms of whole arrays. Each map of a batch has its own scalars."""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, Reals, inline, load, store
from numbasht._devices.base import Backend, Launch
from numbasht.kernels.arrays import Numbers, is_unseen, read_real, seen_part, write_real


class Refinement(NamedTuple):
    out: Complexes
    estimate: Complexes
    first_estimate: Complexes
    round_trip: Complexes
    size: int


class Addition(NamedTuple):
    total: Complexes
    term: Complexes
    size: int


class Copy(NamedTuple):
    out: Numbers
    source: Numbers
    size: int
    skip_unseen: int
    gap: int = 0  # between the maps of `out`


class Update(NamedTuple):
    """out = keep * out + step * direction, where keep = 0 ignores what `out` held."""

    out: Reals
    direction: Reals
    scalars: Reals  # [map, 2]: keep, step
    size: int


class Weighing(NamedTuple):
    """out = keep * out + step * factors * source, where a term with a zero is not read."""

    out: Reals
    source: Reals
    factors: Reals
    keep: float
    step: float
    size: int
    is_complex: int  # then two real numbers share a factor


class Holes(NamedTuple):
    factors: Reals  # [map, pixel]
    maps: Numbers
    pixels: int
    is_complex: int


class Squares(NamedTuple):
    """Partial sums of squares. Sum i takes `terms` entries, `term_stride` apart, from i * sum_stride."""

    values: Reals
    sums: Reals
    size: int
    sum_count: int
    terms: int
    sum_stride: int
    term_stride: int
    counted_once: int  # the entries after these count twice


@inline
def add(args: Addition, index: int, _row: int, channel: int) -> None:
    at = channel * args.size + index
    store(args.total, at, load(args.total, at) + load(args.term, at))


@inline
def refine(args: Refinement, index: int, _row: int, channel: int) -> None:
    at = channel * args.size + index
    store(args.out, at, load(args.estimate, at) + (load(args.first_estimate, at) - load(args.round_trip, at)))


@inline
def copy(args: Copy, index: int, _row: int, map_index: int) -> None:
    value = read_real(args.source, map_index * args.size + index)
    write_real(
        args.out, map_index * (args.size + args.gap) + index, seen_part(value) if args.skip_unseen else value
    )


@inline
def update(args: Update, index: int, _row: int, map_index: int) -> None:
    at, keep, step = (
        map_index * args.size + index,
        args.scalars[2 * map_index],
        args.scalars[2 * map_index + 1],
    )
    args.out[at] = (keep * args.out[at] if keep != 0 else 0.0) + step * args.direction[at]


@inline
def weigh(args: Weighing, index: int, _row: int, map_index: int) -> None:
    at = map_index * args.size + index
    factor = args.step * args.factors[at >> args.is_complex]
    kept = args.keep * args.out[at] if args.keep != 0 else 0.0
    args.out[at] = kept + (factor * args.source[at] if factor != 0 else 0.0)


@inline
def leave_out_unseen(args: Holes, pixel: int, _row: int, map_index: int) -> None:
    at = map_index * args.pixels + pixel
    for part in range(1 + args.is_complex):
        if is_unseen(read_real(args.maps, (at << args.is_complex) + part)):
            args.factors[at] = 0.0


@inline
def sum_squares(args: Squares, number: int, _row: int, layer: int) -> None:
    total = 0.0
    for term in range(args.terms):
        index = number * args.sum_stride + term * args.term_stride
        if index < args.size:
            value = args.values[layer * args.size + index]
            total += value * value * (1.0 if index < args.counted_once else 2.0)
    args.sums[layer * args.sum_count + number] = total


class Repetition(NamedTuple):
    out: Reals
    source: Reals
    size: int


@inline
def repeat(args: Repetition, index: int, _row: int, layer: int) -> None:
    args.out[layer * args.size + index] = args.source[index]


def converter(backend: Backend, source: Numbers, target: Numbers, size: int, maps: int = 1) -> Launch:
    """`size` counts the real numbers of one map."""
    return backend.each(copy, Copy(target, source, size, False), (size, 1, maps), double=True)
