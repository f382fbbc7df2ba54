"""Interpolation from an oversampled grid to points, and its transpose, which has no atomic sums.

A point's *place* is its position among the cells, less half the kernel's width: the whole parts are the first
row and column that it touches, and the fractions give its taps. `sorting.py` has put the points in order of
tile.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numbasht.kernels.language import Complexes, Ints, Longs, Reals, advance, inline, load, local_reals
from numbasht.kernels.pixels import read_real, write_real
from numbasht.kernels.records import Numbers
from numbasht.kernels.simd import load_vector, multiply_add, prefetch, store_vector

TAPS = 16  # along a ring; those beyond the kernel's width are zero
HALO = TAPS // 2  # rows beyond each pole
TILE_LOG2 = 5
PATCH = (1 << TILE_LOG2) + TAPS  # the side of what a tile's points touch
RUN = 4096  # so many points of one tile are spread apart from the rest, so that a crowded tile is shared out
_AHEAD = 8  # points
INDEX_BITS, DIGIT_BITS = 24, 16  # an entry is a tile's row, its column, and a point's index in its chunk


class Cells(NamedTuple):
    values: Reals  # [map, part, HALO + ring, column], with TAPS more columns that repeat the first
    rings: int
    stride: int
    extent: int
    parts: int


class Sorted(NamedTuple):
    """A chunk of the points."""

    entries: Longs
    places: Complexes
    starts: Ints  # [tile + 1]: the first of each tile's points
    size: int
    tiles_across: int


class Values(NamedTuple):
    """The caller's array. Offsets are in real numbers."""

    numbers: Numbers
    origin: int
    point_stride: int
    part_stride: int
    map_stride: int


class Interpolation(NamedTuple):
    cells: Cells
    points: Sorted
    values: Values
    down: Reals  # [width, TAPS]: each tap as a polynomial in 2 fraction - 1, highest power first
    along: Reals
    width: int
    patches: Reals  # [map, run, part, PATCH, PATCH]
    colour: int  # the parities of the rows and columns of the tiles that spread at once


class Halo(NamedTuple):
    cells: Cells
    sign: float
    over_poles: int
    adjoint: int


class Footprint(NamedTuple):
    """Where `spread` adds."""

    origin: Reals  # of row 0 and column 0
    top: int
    left: int
    stride: int
    extent: int


@inline
def cell_of(place: float) -> int:
    """A position that is not on the sphere has a place of NaN, and so have its taps."""
    return int(place) if place >= 0 else 0


@inline
def _taps(args: Interpolation, place: complex, down: Reals) -> Any:
    """Those along the ring. The others go to `down`."""
    x, y = 2 * (place.real - cell_of(place.real)) - 1, 2 * (place.imag - cell_of(place.imag)) - 1
    by_row, by_column = load_vector(args.down, 0, TAPS), load_vector(args.along, 0, TAPS)
    for power in range(1, args.width):
        by_row = multiply_add(x, by_row, load_vector(args.down, TAPS * power, TAPS))
        by_column = multiply_add(y, by_column, load_vector(args.along, TAPS * power, TAPS))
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
def _value_index(args: Interpolation, point: int, map_index: int) -> int:
    values, index = args.values, args.points.entries[point] & ((1 << INDEX_BITS) - 1)
    return values.origin + map_index * values.map_stride + index * values.point_stride


@inline
def _fetch_ahead(args: Interpolation, point: int, map_index: int) -> None:
    """A later point's value, and some of the next tile's cells, which a CPU cannot foresee."""
    cells, values, later = args.cells, args.values, min(point + _AHEAD, args.points.size - 1)
    place, at = load(args.points.places, later), _value_index(args, later, map_index)
    corner = cell_of(place.real) * cells.stride + min(cell_of(place.imag) + PATCH - 8, 2 * cells.rings)
    for part in range(cells.parts):
        own = advance(cells.values, (map_index * cells.parts + part) * cells.extent + corner)
        prefetch(own)
        prefetch(advance(own, (args.width - 1) * cells.stride))
        prefetch(
            advance(values.numbers.singles, (at + part * values.part_stride) << (1 - values.numbers.single))
        )


@inline
def interpolate(args: Interpolation, point: int, _row: int, map_index: int) -> None:
    cells, place, down = args.cells, load(args.points.places, point), local_reals(TAPS)
    _fetch_ahead(args, point, map_index)
    along, at = _taps(args, place, down), _value_index(args, point, map_index)
    corner = cell_of(place.real) * cells.stride + cell_of(place.imag)
    for part in range(cells.parts):
        own = advance(cells.values, (map_index * cells.parts + part) * cells.extent + corner)
        sums = multiply_add(down[0], load_vector(own, 0, TAPS), 0.0)
        for row in range(1, TAPS):  # with a constant bound, a GPU keeps `down` in registers
            if row < args.width:
                sums = multiply_add(down[row], load_vector(own, row * cells.stride, TAPS), sums)
        value = _total(multiply_add(along, sums, 0.0))
        write_real(args.values.numbers, at + part * args.values.part_stride, value)


@inline
def _spread(args: Interpolation, onto: Footprint, first: int, stop: int, map_index: int) -> None:
    down = local_reals(TAPS)
    for point in range(first, stop):
        place = load(args.points.places, point)
        _fetch_ahead(args, point, map_index)
        along, at = _taps(args, place, down), _value_index(args, point, map_index)
        corner = (cell_of(place.real) - onto.top) * onto.stride + cell_of(place.imag) - onto.left
        for part in range(args.cells.parts):
            value = read_real(args.values.numbers, at + part * args.values.part_stride)
            own, terms = advance(onto.origin, part * onto.extent + corner), multiply_add(value, along, 0.0)
            for row in range(TAPS):
                if row < args.width:
                    before = load_vector(own, row * onto.stride, TAPS)
                    store_vector(own, row * onto.stride, multiply_add(down[row], terms, before))


@inline
def _patch(args: Interpolation, run: int, map_index: int) -> Reals:
    runs = args.points.size // RUN
    return advance(args.patches, (map_index * runs + run) * args.cells.parts * PATCH * PATCH)


@inline
def spread_run(args: Interpolation, run: int, _row: int, map_index: int) -> None:
    """Onto the run's own patch, if all its points share a tile."""
    tile = args.points.entries[run * RUN] >> INDEX_BITS
    if tile == args.points.entries[(run + 1) * RUN - 1] >> INDEX_BITS:
        patch = _patch(args, run, map_index)
        for index in range(args.cells.parts * PATCH * PATCH):
            patch[index] = 0.0
        top, left = (tile >> DIGIT_BITS) << TILE_LOG2, (tile & ((1 << DIGIT_BITS) - 1)) << TILE_LOG2
        _spread(
            args, Footprint(patch, top, left, PATCH, PATCH * PATCH), run * RUN, (run + 1) * RUN, map_index
        )


@inline
def _add_patch(cells: Cells, own: Reals, patch: Reals, top: int, left: int) -> None:
    for part in range(cells.parts):
        for row in range(min(PATCH, cells.rings + 2 * HALO - top)):
            target = advance(own, part * cells.extent + (top + row) * cells.stride + left)
            for column in range(min(PATCH, 2 * cells.rings + TAPS - left)):
                target[column] += patch[(part * PATCH + row) * PATCH + column]


@inline
def spread_tile(args: Interpolation, half_column: int, half_row: int, map_index: int) -> None:
    """A tile's points and patches, in their order. Tiles of one colour touch no cell in common."""
    cells, points = args.cells, args.points
    row, column = 2 * half_row + (args.colour >> 1), 2 * half_column + (args.colour & 1)
    own = advance(cells.values, map_index * cells.parts * cells.extent)
    tile = row * points.tiles_across + column
    point, stop = int(points.starts[tile]), int(points.starts[tile + 1])
    while point < stop:
        end = min(stop, (point // RUN + 1) * RUN)
        if end - point == RUN:
            _add_patch(
                cells, own, _patch(args, point // RUN, map_index), row << TILE_LOG2, column << TILE_LOG2
            )
        else:
            _spread(args, Footprint(own, 0, 0, cells.stride, cells.extent), point, end, map_index)
        point = end


@inline
def clear_cells(cells: Cells, index: int, _row: int, part: int) -> None:
    cells.values[part * cells.extent + index] = 0.0


@inline
def halo(args: Halo, column: int, row: int, part: int) -> None:
    """Fill one cell of the halo, or add it back. Beyond a pole lies the opposite meridian."""
    cells, rings = args.cells, args.cells.rings
    own = advance(cells.values, part * cells.extent)
    if args.over_poles:
        outer = row if row < HALO else row + rings
        mirror = 2 * HALO - 1 - outer if row < HALO else 2 * (HALO + rings) - 1 - outer
        inside = mirror * cells.stride + (column + rings if column < rings else column - rings)
        outside = outer * cells.stride + column
    else:
        inside = row * cells.stride + column
        outside = inside + 2 * rings
    if args.adjoint:
        own[inside] += args.sign * own[outside]
    else:
        own[outside] = args.sign * own[inside]
