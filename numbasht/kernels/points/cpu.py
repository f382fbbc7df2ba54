"""Sorting points, interpolating to them and spreading from them on a CPU. A point's taps form one vector."""

from __future__ import annotations

from typing import Any

from numbasht._compiler.language import Reals, advance, inline, load, local_reals
from numbasht._compiler.simd import load_vector, multiply_add, prefetch, store_vector
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.points import TAPS
from numbasht.kernels.arrays import read_real, write_real
from numbasht.kernels.points.common import (
    PATCH,
    RUN,
    TILE_BIT,
    TILE_ROW_BIT,
    Footprint,
    Interpolation,
    all_cells,
    coloured_tile,
    column_of,
    patch_of,
    row_of,
    run_points,
    runs_of,
    tile_points,
    tile_runs,
    value_index,
)
from numbasht.kernels.points.sorting import BLOCK, Digits, SortingPass, digit_of, over_totals, running_sums


@inline
def count_block(args: SortingPass, block: int, _row: int, _layer: int) -> None:
    counts = advance(args.counts, block * args.digits)
    for digit in range(args.digits):
        counts[digit] = 0
    for point in range(block * BLOCK, min((block + 1) * BLOCK, args.size)):
        counts[digit_of(args, args.source[point])] += 1


@inline
def sum_blocks(args: SortingPass, digit: int, _row: int, _layer: int) -> None:
    args.totals[digit] = running_sums(advance(args.counts, digit), args.blocks, args.digits, 0)


@inline
def move_block(args: SortingPass, block: int, _row: int, _layer: int) -> None:
    counts = advance(args.counts, block * args.digits)
    for point in range(block * BLOCK, min((block + 1) * BLOCK, args.size)):
        entry = args.source[point]
        digit = digit_of(args, entry)
        args.target[args.totals[digit] + counts[digit]] = entry
        counts[digit] += 1


_AHEAD = 8  # points


@inline
def _taps(args: Interpolation, point: int, down: Reals) -> Any:
    """Those along the ring. The others go to `down`."""
    offset, first = load(args.points.offsets, point), TAPS - args.width
    by_row, by_column = (
        load_vector(args.down, TAPS * first, TAPS),
        load_vector(args.along, TAPS * first, TAPS),
    )
    for power in range(first + 1, TAPS):
        by_row = multiply_add(offset.real, by_row, load_vector(args.down, TAPS * power, TAPS))
        by_column = multiply_add(offset.imag, by_column, load_vector(args.along, TAPS * power, TAPS))
    store_vector(down, 0, by_row)
    return by_column


@inline
def _total(vector: Any) -> float:
    terms = local_reals(TAPS)
    store_vector(terms, 0, vector)
    store_vector(terms, 0, multiply_add(1.0, load_vector(terms, 0, 8), load_vector(terms, 8, 8)))
    store_vector(terms, 0, multiply_add(1.0, load_vector(terms, 0, 4), load_vector(terms, 4, 4)))
    return float((terms[0] + terms[2]) + (terms[1] + terms[3]))


@inline
def _corner(cells: Footprint, entry: int) -> Reals:
    return advance(cells.origin, (row_of(entry) - cells.top) * cells.stride + column_of(entry) - cells.left)


@inline
def _fetch_ahead(args: Interpolation, point: int, map_index: int) -> None:
    """A later point's value, and some of the next tile's cells, which a CPU cannot foresee."""
    cells, numbers = args.cells, args.values.numbers
    entry = args.points.entries[min(point + _AHEAD, args.points.size - 1)]
    corner = row_of(entry) * cells.stride + min(column_of(entry) + PATCH - 8, 2 * cells.rings)
    for part in range(cells.parts):
        own, at = all_cells(cells, map_index, part).origin, value_index(args.values, entry, map_index, part)
        prefetch(advance(own, corner))
        prefetch(advance(own, corner + (args.width - 1) * cells.stride))
        if numbers.single:
            prefetch(advance(numbers.singles, at))
        else:
            prefetch(advance(numbers.reals, at))


@inline
def interpolate(args: Interpolation, point: int, _row: int, map_index: int) -> None:
    cells, entry, down = all_cells(args.cells, map_index, 0), args.points.entries[point], local_reals(TAPS)
    _fetch_ahead(args, point, map_index)
    along, corner = _taps(args, point, down), _corner(cells, entry)
    for part in range(args.cells.parts):
        own = advance(corner, part * cells.extent)
        sums = multiply_add(down[0], load_vector(own, 0, TAPS), 0.0)
        for row in range(1, TAPS):  # with a constant bound, the loop is unrolled
            if row < args.width:
                sums = multiply_add(down[row], load_vector(own, row * cells.stride, TAPS), sums)
        value = _total(multiply_add(along, sums, 0.0))
        write_real(args.values.numbers, value_index(args.values, entry, map_index, part), value)


@inline
def _spread(args: Interpolation, onto: Footprint, first: int, stop: int, map_index: int) -> None:
    down = local_reals(TAPS)
    for point in range(first, stop):
        entry = args.points.entries[point]
        _fetch_ahead(args, point, map_index)
        along, corner = _taps(args, point, down), _corner(onto, entry)
        for part in range(args.cells.parts):
            value = read_real(args.values.numbers, value_index(args.values, entry, map_index, part))
            own, terms = advance(corner, part * onto.extent), multiply_add(value, along, 0.0)
            for row in range(TAPS):
                if row < args.width:
                    before = load_vector(own, row * onto.stride, TAPS)
                    store_vector(own, row * onto.stride, multiply_add(down[row], terms, before))


@inline
def spread_run(args: Interpolation, run: int, _row: int, map_index: int) -> None:
    first, stop = run_points(args.points, run)
    if first < stop:
        patch = patch_of(args, run, map_index, 0)
        for index in range(args.cells.parts * patch.extent):
            patch.origin[index] = 0.0
        _spread(args, patch, first, stop, map_index)


@inline
def _add_patch(cells: Footprint, patch: Footprint) -> None:
    for row in range(min(PATCH, cells.rows - patch.top)):
        target = advance(cells.origin, (patch.top + row) * cells.stride + patch.left)
        for column in range(min(PATCH, cells.columns - patch.left)):
            target[column] += patch.origin[row * PATCH + column]


@inline
def spread_tile(args: Interpolation, half_column: int, half_row: int, map_index: int) -> None:
    tile = coloured_tile(args, half_row, half_column)
    (first, stop), runs = tile_points(args.points, tile), tile_runs(args.points, tile)
    for run in range(runs[0], runs[1]):
        for part in range(args.cells.parts):
            _add_patch(all_cells(args.cells, map_index, part), patch_of(args, run, map_index, part))
    if not runs[1]:
        _spread(args, all_cells(args.cells, map_index, 0), first, stop, map_index)


DIGITS = Digits(TILE_BIT, TILE_ROW_BIT - TILE_BIT)


def sorting_pass(backend: Backend, args: SortingPass) -> list[Launch]:
    return [
        backend.each(count_block, args, (args.blocks, 1, 1), slow=True, double=True),
        backend.each(sum_blocks, args, (args.digits, 1, 1), slow=True, double=True),
        backend.each(sum_blocks, over_totals(args), (1, 1, 1), slow=True, double=True),
        backend.each(move_block, args, (args.blocks, 1, 1), slow=True, double=True),
    ]


def interpolation(backend: Backend, args: Interpolation, maps: int, adjoint: bool) -> list[Launch]:
    order = args.points
    if not adjoint:
        return [backend.each(interpolate, args, (order.size, 1, maps))]
    runs, tiles = runs_of(order), (order.tiles_across // 2, order.tiles_down // 2, maps)
    crowded = [backend.each(spread_run, args, (runs, 1, maps), slow=True)] if order.size >= RUN else []
    return crowded + [
        backend.each(spread_tile, args._replace(colour=colour), tiles, slow=True) for colour in range(4)
    ]
