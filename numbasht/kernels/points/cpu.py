"""Interpolation and spreading on a CPU, where one row of a point's cells is one vector."""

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
    Footprint,
    Interpolation,
    all_cells,
    coloured_tile,
    column_of,
    patch_of,
    row_of,
    run_count,
    run_points,
    tile_points,
    tile_runs,
    value_index,
)

FIRST_SORTED_BIT = TILE_BIT  # a tile's cells fit in the cache, so the order within a tile does not matter
_PREFETCH_DISTANCE = 8  # in points


@inline
def _evaluate_taps(args: Interpolation, point: int, row_taps: Reals) -> Any:
    """Write the taps of a point's rows to `row_taps`, and return those of its columns as a vector."""
    offset = load(args.points.offsets, point)
    first_power = TAPS - args.width
    by_row = load_vector(args.row_polynomials, TAPS * first_power, TAPS)
    by_column = load_vector(args.column_polynomials, TAPS * first_power, TAPS)
    for power in range(first_power + 1, TAPS):
        by_row = multiply_add(offset.real, by_row, load_vector(args.row_polynomials, TAPS * power, TAPS))
        by_column = multiply_add(
            offset.imag, by_column, load_vector(args.column_polynomials, TAPS * power, TAPS)
        )
    store_vector(row_taps, 0, by_row)
    return by_column


@inline
def _sum_of_lanes(vector: Any) -> float:
    terms = local_reals(TAPS)
    store_vector(terms, 0, vector)
    store_vector(terms, 0, multiply_add(1.0, load_vector(terms, 0, 8), load_vector(terms, 8, 8)))
    store_vector(terms, 0, multiply_add(1.0, load_vector(terms, 0, 4), load_vector(terms, 4, 4)))
    return float((terms[0] + terms[2]) + (terms[1] + terms[3]))


@inline
def _corner(cells: Footprint, key: int) -> Reals:
    return advance(cells.origin, (row_of(key) - cells.top) * cells.stride + column_of(key) - cells.left)


@inline
def _prefetch(args: Interpolation, point: int, map_index: int) -> None:
    """Fetch a later point's value and some of the next tile's cells, which the hardware cannot predict."""
    cells = args.cells
    numbers = args.values.numbers
    key = args.points.keys[min(point + _PREFETCH_DISTANCE, args.points.size - 1)]
    in_next_tile = row_of(key) * cells.stride + min(column_of(key) + PATCH - 8, 2 * cells.rings)
    for part in range(cells.parts):
        origin = all_cells(cells, map_index, part).origin
        at = value_index(args.values, key, map_index, part)
        prefetch(advance(origin, in_next_tile))
        prefetch(advance(origin, in_next_tile + (args.width - 1) * cells.stride))
        if numbers.single:
            prefetch(advance(numbers.singles, at))
        else:
            prefetch(advance(numbers.reals, at))


@inline
def interpolate(args: Interpolation, point: int, _row: int, map_index: int) -> None:
    cells = all_cells(args.cells, map_index, 0)
    key = args.points.keys[point]
    row_taps = local_reals(TAPS)
    _prefetch(args, point, map_index)
    column_taps = _evaluate_taps(args, point, row_taps)
    first_corner = _corner(cells, key)
    for part in range(args.cells.parts):
        corner = advance(first_corner, part * cells.extent)
        column_sums = multiply_add(row_taps[0], load_vector(corner, 0, TAPS), 0.0)
        for row in range(1, TAPS):  # with a constant bound, the loop is unrolled
            if row < args.width:
                column_sums = multiply_add(
                    row_taps[row], load_vector(corner, row * cells.stride, TAPS), column_sums
                )
        value = _sum_of_lanes(multiply_add(column_taps, column_sums, 0.0))
        write_real(args.values.numbers, value_index(args.values, key, map_index, part), value)


@inline
def _spread(args: Interpolation, onto: Footprint, first: int, stop: int, map_index: int) -> None:
    row_taps = local_reals(TAPS)
    for point in range(first, stop):
        key = args.points.keys[point]
        _prefetch(args, point, map_index)
        column_taps = _evaluate_taps(args, point, row_taps)
        first_corner = _corner(onto, key)
        for part in range(args.cells.parts):
            value = read_real(args.values.numbers, value_index(args.values, key, map_index, part))
            corner = advance(first_corner, part * onto.extent)
            terms = multiply_add(value, column_taps, 0.0)
            for row in range(TAPS):
                if row < args.width:
                    before = load_vector(corner, row * onto.stride, TAPS)
                    store_vector(corner, row * onto.stride, multiply_add(row_taps[row], terms, before))


@inline
def spread_run(args: Interpolation, run: int, _row: int, map_index: int) -> None:
    """Spread one run of a crowded tile's points onto its patch."""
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
    """Spread a tile's points onto the cells, or add its patches to them if it is crowded."""
    tile = coloured_tile(args, half_row, half_column)
    first_run, stop_run = tile_runs(args.points, tile)
    for run in range(first_run, stop_run):
        for part in range(args.cells.parts):
            _add_patch(all_cells(args.cells, map_index, part), patch_of(args, run, map_index, part))
    if not stop_run:
        first, stop = tile_points(args.points, tile)
        _spread(args, all_cells(args.cells, map_index, 0), first, stop, map_index)


def launches(backend: Backend, args: Interpolation, maps: int, adjoint: bool) -> list[Launch]:
    """Return the launches that interpolate to a chunk of sorted points, or that spread from them."""
    points = args.points
    if not adjoint:
        return [backend.each(interpolate, args, (points.size, 1, maps), nanoseconds=30.0)]
    spreading = []
    if points.size >= RUN:
        spreading.append(backend.each(spread_run, args, (run_count(points), 1, maps), slow=True))
    tiles = points.tiles_across // 2, points.tiles_down // 2, maps
    for colour in range(4):
        spreading.append(backend.each(spread_tile, args._replace(colour=colour), tiles, slow=True))
    return spreading
