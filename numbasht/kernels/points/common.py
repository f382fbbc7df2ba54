"""What both devices share of interpolation from the oversampled rings to points, and of its transpose.

The pixels of the oversampled rings are called cells. A point's value is a weighted sum over a square of
cells, `width` on a side, and the weights in each direction are its taps. The transpose is called spreading.

A point's corner is the first cell of that square. Its offset from the corner, scaled to lie between -1 and 1
in each direction, gives its taps. The points are sorted by their corners, so that neighbours in the sorted
order use the same cells. The sort key is one integer. From the highest bit down it holds:

    the row and the column of the corner's tile, which is a square of TILE × TILE cells
    the corner's strip, which is the left or the right half of the tile
    the corner's row and column within the strip
    the point's index within its chunk

Spreading must add in a fixed order, with no atomic operations. So one thread block or task spreads a whole
tile, and the tiles take four colours like a 2 × 2 checkerboard, one colour to a launch. A tile with more than
RUN points is crowded, and would hold up the others. Its points are split into runs of about that many, and
each run is first spread onto a private copy of the tile's cells, called a patch.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht._compiler.language import Complexes, Ints, Longs, Reals, advance, inline
from numbasht._geometry.points import HALO, TAPS
from numbasht.kernels.arrays import Numbers, read_real, write_complex
from numbasht.kernels.trigonometry import nearest_integer

TILE_LOG2 = 5
TILE = 1 << TILE_LOG2
STRIP_LOG2 = 4
STRIP = 1 << STRIP_LOG2
PATCH = TILE + TAPS  # the side of the square that a tile's points can touch
RUN = 2048

# The fields of a sort key start at these bits.
COLUMN_BIT = 24
ROW_BIT = 28
STRIP_BIT = 33
TILE_BIT = 34
TILE_ROW_BIT = 48

CHUNK = 1 << COLUMN_BIT  # the most points that are sorted at once
POLE_ROUNDING = 1e-7  # how far past a pole still counts as on it; π in single precision is 9e-8 too large


class Cells(NamedTuple):
    values: Reals  # [map, part, HALO + ring, column], with TAPS more columns that repeat the first ones
    rings: int
    stride: int  # from one ring to the next
    extent: int  # from one part to the next
    parts: int  # 2 for a map with real and imaginary parts, or with Q and U


class Angles(NamedTuple):
    """The colatitudes or the longitudes of a chunk of the points."""

    numbers: Numbers
    origin: int
    split: int  # 1 if each angle is the sum of two neighbouring numbers


class Placing(NamedTuple):
    """The arguments that place points among the cells. That needs double precision, as cells are narrow."""

    theta: Angles
    phi: Angles
    keys: Longs
    offsets: Numbers
    rings: int
    width: int


class SortedPoints(NamedTuple):
    """A chunk of the points."""

    keys: Longs
    offsets: Complexes  # southward and eastward; NaN for a position that is not on the sphere
    starts: Ints  # [tile + 1]: the first of each tile's points
    size: int
    tiles_down: int
    tiles_across: int


class PointValues(NamedTuple):
    """The caller's array of values at a chunk of the points. All offsets count real numbers."""

    numbers: Numbers
    origin: int
    point_stride: int
    part_stride: int
    map_stride: int


class Interpolation(NamedTuple):
    cells: Cells
    points: SortedPoints
    values: PointValues
    row_polynomials: Reals  # [power, tap], TAPS of each: the taps in terms of the offset, highest power first
    column_polynomials: Reals
    width: int
    patches: Reals  # [map, run, part, PATCH, PATCH]
    colour: int  # of the tiles that this launch spreads


class Halo(NamedTuple):
    cells: Cells
    sign: float
    over_poles: int  # 1 for the rows beyond the poles, and 0 for the columns beyond φ = 2π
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
def key_of(row: int, column: int, index: int) -> int:
    tile_and_strip = (row >> TILE_LOG2 << TILE_ROW_BIT) + (column >> STRIP_LOG2 << STRIP_BIT)
    return tile_and_strip + ((row & (TILE - 1)) << ROW_BIT) + ((column & (STRIP - 1)) << COLUMN_BIT) + index


@inline
def row_of(key: int) -> int:
    return (key >> TILE_ROW_BIT << TILE_LOG2) + ((key >> ROW_BIT) & (TILE - 1))


@inline
def column_of(key: int) -> int:
    strip = (key & ((1 << TILE_ROW_BIT) - 1)) >> STRIP_BIT
    return (strip << STRIP_LOG2) + ((key >> COLUMN_BIT) & (STRIP - 1))


@inline
def index_of(key: int) -> int:
    return key & (CHUNK - 1)


@inline
def read_angle(angles: Angles, index: int) -> float:
    at = angles.origin + (index << angles.split)
    return read_real(angles.numbers, at) + (read_real(angles.numbers, at + 1) if angles.split else 0.0)


@inline
def _corner_position(args: Placing, index: int) -> complex:
    """Return a point's row and column, less half the kernel's width. Their integer parts are its corner."""
    theta = read_angle(args.theta, index)
    phi = read_angle(args.phi, index)
    if not (-POLE_ROUNDING <= theta <= math.pi + POLE_ROUNDING and abs(phi) < math.inf):
        return complex(math.nan, math.nan)
    cells_per_radian = args.rings / math.pi
    columns = 2.0 * args.rings
    to_corner = 1 - 0.5 * args.width
    column = phi * cells_per_radian + to_corner
    column -= columns * nearest_integer(column / columns)
    column += columns if column < 0 else 0.0
    row = min(max(theta, 0.0), math.pi) * cells_per_radian + (to_corner + HALO - 0.5)
    return complex(row, column if 0 <= column < columns else 0.0)


@inline
def _cell_of(position: float) -> int:
    """A point that is not on the sphere goes to the first cell, and its NaN offset makes its value NaN."""
    return int(position) if position >= 0 else 0


@inline
def write_key(args: Placing, index: int, _row: int, _layer: int) -> None:
    position = _corner_position(args, index)
    args.keys[index] = key_of(_cell_of(position.real), _cell_of(position.imag), index)


@inline
def write_offset(args: Placing, point: int, _row: int, _layer: int) -> None:
    """This runs after the sort, so that the offsets are in the keys' order."""
    key = args.keys[point]
    position = _corner_position(args, index_of(key))
    southward = position.real - row_of(key)
    eastward = position.imag - column_of(key)
    write_complex(args.offsets, point, complex(2 * southward - 1, 2 * eastward - 1))


@inline
def find_tile_start(points: SortedPoints, tile_column: int, tile_row: int, _layer: int) -> None:
    lowest_key = key_of(tile_row * TILE, tile_column * TILE, 0)
    low, high = 0, points.size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if points.keys[middle] < lowest_key else (low, middle)
    points.starts[tile_row * points.tiles_across + tile_column] = low


@inline
def value_index(values: PointValues, key: int, map_index: int, part: int) -> int:
    first = values.origin + map_index * values.map_stride + part * values.part_stride
    return first + index_of(key) * values.point_stride


@inline
def all_cells(cells: Cells, map_index: int, part: int) -> Footprint:
    origin = advance(cells.values, (map_index * cells.parts + part) * cells.extent)
    return Footprint(origin, 0, 0, cells.rings + 2 * HALO, 2 * cells.rings + TAPS, cells.stride, cells.extent)


@inline
def run_count(points: SortedPoints) -> int:
    return (points.size + RUN - 1) // RUN


@inline
def patch_of(args: Interpolation, run: int, map_index: int, part: int) -> Footprint:
    layer = (map_index * run_count(args.points) + run) * args.cells.parts + part
    key = args.points.keys[run * RUN]
    origin = advance(args.patches, layer * PATCH * PATCH)
    return Footprint(origin, row_of(key) & -TILE, column_of(key) & -TILE, PATCH, PATCH, PATCH, PATCH * PATCH)


@inline
def tile_points(points: SortedPoints, tile: int) -> tuple[int, int]:
    """Return the range of the sorted points that lie in a tile."""
    return int(points.starts[tile]), int(points.starts[tile + 1])


@inline
def tile_runs(points: SortedPoints, tile: int) -> tuple[int, int]:
    """Return the range of the runs that start in a crowded tile, or (0, 0) for any other tile."""
    start, stop = tile_points(points, tile)
    return ((start + RUN - 1) // RUN, (stop + RUN - 1) // RUN) if stop - start > RUN else (0, 0)


@inline
def tile_of_run(points: SortedPoints, run: int) -> int:
    """Return the tile of the sorted point ``run * RUN``."""
    key = points.keys[run * RUN]
    return (row_of(key) >> TILE_LOG2) * points.tiles_across + (column_of(key) >> TILE_LOG2)


@inline
def run_points(points: SortedPoints, run: int) -> tuple[int, int]:
    """Return the range of points that a run spreads, which is empty unless its tile is crowded.

    A tile's first run also takes the tile's points before it, and its last run ends where the tile does.
    """
    start, stop = tile_points(points, tile_of_run(points, run))
    first = start if run * RUN - start < RUN else run * RUN
    return first, min(stop, (run + 1) * RUN) if stop - start > RUN else first


@inline
def coloured_tile(args: Interpolation, half_row: int, half_column: int) -> int:
    """Return the tile of this launch's colour in a 2 × 2 block. Tiles of one colour share no cell."""
    tile_row = 2 * half_row + (args.colour >> 1)
    tile_column = 2 * half_column + (args.colour & 1)
    return tile_row * args.points.tiles_across + tile_column


@inline
def clear_cells(cells: Cells, index: int, _row: int, layer: int) -> None:
    cells.values[layer * cells.extent + index] = 0.0


@inline
def copy_halo(args: Halo, column: int, row: int, layer: int) -> None:
    """Fill one cell of the halo, or in the adjoint add it back. Beyond a pole lies the opposite meridian."""
    cells = args.cells
    rings = cells.rings
    values = advance(cells.values, layer * cells.extent)
    if args.over_poles:
        halo_row = row if row < HALO else row + rings
        mirror_row = 2 * HALO - 1 - halo_row if row < HALO else 2 * (HALO + rings) - 1 - halo_row
        inside = mirror_row * cells.stride + (column + rings if column < rings else column - rings)
        outside = halo_row * cells.stride + column
    else:
        inside = row * cells.stride + column
        outside = inside + 2 * rings
    if args.adjoint:
        values[inside] += args.sign * values[outside]
    else:
        values[outside] = args.sign * values[inside]
