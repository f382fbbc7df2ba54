"""What the devices share of interpolation from an oversampled grid to points, and of its transpose.

A point's *corner* is the first cell that it touches. Its *offset* from there, between -1 and 1 in each
direction, gives its taps. Its *entry* is one integer, by which the points are sorted. From the highest bit
down, that holds the corner's tile (row, then column), its strip, its row and column in the strip, and the
point's index in its chunk.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, Ints, Longs, Reals, advance, inline
from numbasht._geometry.points import HALO, TAPS
from numbasht.kernels.arrays import Numbers

TILE_LOG2, STRIP_LOG2 = 5, 4
TILE, STRIP = 1 << TILE_LOG2, 1 << STRIP_LOG2  # a tile is square, and a strip is its left or right half
PATCH = TILE + TAPS  # the side of what a tile's points touch
RUN = 2048  # a tile with more points is *crowded*, and is shared out: each run of them spreads onto a patch
COLUMN_BIT, ROW_BIT, STRIP_BIT, TILE_BIT, TILE_ROW_BIT = 24, 28, 33, 34, 48  # an entry's fields start here
CHUNK = 1 << COLUMN_BIT


class Cells(NamedTuple):
    values: Reals  # [map, part, HALO + ring, column], with TAPS more columns that repeat the first
    rings: int
    stride: int
    extent: int
    parts: int


class Sorted(NamedTuple):
    """A chunk of the points."""

    entries: Longs
    offsets: Complexes  # down, and along the ring; NaN for a position that is not on the sphere
    starts: Ints  # [tile + 1]: the first of each tile's points
    size: int
    tiles_down: int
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
    down: Reals  # [power, tap], TAPS of each: polynomials in the offset, highest power first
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
    """A rectangle of the cells, or a patch that stands for one."""

    origin: Reals
    top: int
    left: int
    rows: int
    columns: int
    stride: int
    extent: int  # from one part to the next


@inline
def entry_of(row: int, column: int, index: int) -> int:
    tile = (row >> TILE_LOG2 << TILE_ROW_BIT) + (column >> STRIP_LOG2 << STRIP_BIT)
    return tile + ((row & (TILE - 1)) << ROW_BIT) + ((column & (STRIP - 1)) << COLUMN_BIT) + index


@inline
def row_of(entry: int) -> int:
    return (entry >> TILE_ROW_BIT << TILE_LOG2) + ((entry >> ROW_BIT) & (TILE - 1))


@inline
def column_of(entry: int) -> int:
    strip = (entry & ((1 << TILE_ROW_BIT) - 1)) >> STRIP_BIT
    return (strip << STRIP_LOG2) + ((entry >> COLUMN_BIT) & (STRIP - 1))


@inline
def index_of(entry: int) -> int:
    return entry & (CHUNK - 1)


@inline
def value_index(values: Values, entry: int, map_index: int, part: int) -> int:
    own = values.origin + map_index * values.map_stride + part * values.part_stride
    return own + index_of(entry) * values.point_stride


@inline
def all_cells(cells: Cells, map_index: int, part: int) -> Footprint:
    own = advance(cells.values, (map_index * cells.parts + part) * cells.extent)
    return Footprint(own, 0, 0, cells.rings + 2 * HALO, 2 * cells.rings + TAPS, cells.stride, cells.extent)


@inline
def runs_of(points: Sorted) -> int:
    return (points.size + RUN - 1) // RUN


@inline
def patch_of(args: Interpolation, run: int, map_index: int, part: int) -> Footprint:
    layer, entry = (map_index * runs_of(args.points) + run) * args.cells.parts, args.points.entries[run * RUN]
    own = advance(args.patches, (layer + part) * PATCH * PATCH)
    return Footprint(own, row_of(entry) & -TILE, column_of(entry) & -TILE, PATCH, PATCH, PATCH, PATCH * PATCH)


@inline
def tile_points(points: Sorted, tile: int) -> tuple[int, int]:
    return int(points.starts[tile]), int(points.starts[tile + 1])


@inline
def tile_runs(points: Sorted, tile: int) -> tuple[int, int]:
    """The range of those that start in a tile, if it is crowded."""
    start, stop = tile_points(points, tile)
    return ((start + RUN - 1) // RUN, (stop + RUN - 1) // RUN) if stop - start > RUN else (0, 0)


@inline
def tile_of_run(points: Sorted, run: int) -> int:
    entry = points.entries[run * RUN]
    return (row_of(entry) >> TILE_LOG2) * points.tiles_across + (column_of(entry) >> TILE_LOG2)


@inline
def run_points(points: Sorted, run: int) -> tuple[int, int]:
    """Its share of the tile in which it starts: none, unless that is crowded."""
    start, stop = tile_points(points, tile_of_run(points, run))
    first = start if run * RUN - start < RUN else run * RUN
    return first, min(stop, (run + 1) * RUN) if stop - start > RUN else first


@inline
def coloured_tile(args: Interpolation, half_row: int, half_column: int) -> int:
    """Tiles of one colour touch no cell in common."""
    return (
        (2 * half_row + (args.colour >> 1)) * args.points.tiles_across + 2 * half_column + (args.colour & 1)
    )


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
