"""Interpolation and spreading on a GPU.

A thread block is one warp. It takes sorted points one after the other, and so walks down a strip row by row.
The points of one row of a strip touch at most 32 columns of cells, which are called the window. Each lane
keeps one of those columns in its registers, and slides it down as the row changes. So a cell is read or
written once, however many points it serves, and every sum has a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable

from numbasht._compiler import simt
from numbasht._compiler.binding import Kernel
from numbasht._compiler.cuda import Bounds
from numbasht._compiler.language import Reals, advance, as_uint32, divide, inline, load, local_reals, store
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend
from numbasht._geometry.points import TAPS
from numbasht.kernels.arrays import read_real, write_real
from numbasht.kernels.points.common import (
    COLUMN_BIT,
    PATCH,
    ROW_BIT,
    RUN,
    STRIP,
    STRIP_BIT,
    Footprint,
    Interpolation,
    all_cells,
    coloured_tile,
    column_of,
    patch_of,
    row_of,
    run_count,
    run_points,
    tile_of_run,
    tile_points,
    tile_runs,
    value_index,
)

FIRST_SORTED_BIT = ROW_BIT  # the window needs the rows of a strip in order, but not the columns of a row
BLOCK_POINTS = 512  # the points that one warp interpolates

_LANES = 32
_COMPILED_WIDTHS = 8, 12, 16  # a narrower kernel runs as the next of these, with zeros for the other taps
_WARPS_PER_MULTIPROCESSOR = 16
_LONGEST_SLIDE = 4  # beyond this many rows it is quicker to replace the whole window
_NO_KEY = -1  # stands for the point before a warp's first, and after its last
_CROWDED_RUNS = -1  # in place of a colour, this has the warps spread runs onto patches

# Shared memory holds a batch of 32 points: their keys, a record for each, and for spreading their values.
# A record is the taps of the point's columns, the taps of its rows, and its offset. These count real numbers.
_ROW_TAPS = TAPS
_OFFSET = 2 * TAPS
_RECORD_SIZE = 2 * TAPS + 2
_RECORDS = 2 * _LANES  # this leaves room for the keys in either precision
_VALUES = _RECORDS + _LANES * _RECORD_SIZE


@inline
def _record(point: int) -> Reals:
    return advance(simt.shared_reals(), as_uint32(_RECORDS + _RECORD_SIZE * point))


@inline
def _read_pair(point: int, at: int) -> complex:
    """Read two neighbouring numbers of a record with one load."""
    return load(
        advance(simt.shared_complexes(), as_uint32(_RECORDS // 2 + _RECORD_SIZE // 2 * point)), at >> 1
    )


@inline
def _lane_tap(key: int) -> int:
    """Return which of a point's column taps falls on this lane's column."""
    return (simt.thread() - (key >> COLUMN_BIT & (STRIP - 1))) & (_LANES - 1)


@inline
def _lane_column(key: int) -> int:
    """Return the column of cells that this lane holds in a point's window."""
    return as_uint32((column_of(key) & -STRIP) + simt.thread())


@inline
def _rows_to_slide(old_key: int, new_key: int) -> int:
    """Return how far the window slides down between two points, or 0 if it must be replaced."""
    rows = (new_key >> ROW_BIT) - (old_key >> ROW_BIT)
    return rows if new_key >> STRIP_BIT == old_key >> STRIP_BIT and rows <= _LONGEST_SLIDE else 0


@inline
def _read_cell(cells: Footprint, row: int, column: int) -> float:
    """Past the edge this reads the nearest cell, which does no harm because the taps there are zero."""
    row = min(as_uint32(row), as_uint32(cells.rows - 1))
    column = min(column, as_uint32(cells.columns - 1))
    return float(cells.origin[row * as_uint32(cells.stride) + column])


@inline
def _add_to_cell(onto: Footprint, row: int, column: int, value: float) -> None:
    row = as_uint32(row - onto.top)
    column = as_uint32(column - onto.left)
    if (value != 0) & (row < as_uint32(onto.rows)) & (column < as_uint32(onto.columns)):
        simt.add_to(advance(onto.origin, row * as_uint32(onto.stride) + column), value)


def _batch_loader(taps: int) -> Callable[..., int]:
    @inline
    def load_batch(args: Interpolation, first: int, count: int) -> int:
        """Fill shared memory with a batch's keys and records, and return the key of this lane's point.

        Lane i loads point i. It then evaluates the polynomial of tap i for all the points, four at a time.
        """
        lane = simt.thread()
        coefficients = local_reals(taps)
        sums = local_reals(4)
        point = first + min(lane, count - 1)
        is_row_tap = lane >= TAPS
        key = args.points.keys[point]
        offset = load(args.points.offsets, point)
        polynomials = args.row_polynomials if is_row_tap else args.column_polynomials
        polynomial = advance(polynomials, TAPS * (TAPS - taps) + (lane & (TAPS - 1)))
        for power in range(taps):
            coefficients[power] = polynomial[TAPS * power]

        simt.barrier()
        simt.shared_longs()[lane] = key
        store(simt.shared_complexes(), (_RECORDS + _RECORD_SIZE * lane + _OFFSET) >> 1, offset)
        simt.barrier()

        point = 0
        while as_uint32(point) < as_uint32(count):
            simt.keep_rolled()
            for n in range(4):
                x = _record(point + n)[_OFFSET + 1 - is_row_tap]
                sums[n] = coefficients[0]
                for power in range(1, taps):
                    sums[n] = sums[n] * x + coefficients[power]
            for n in range(4):
                _record(point + n)[lane] = sums[n]
            point = as_uint32(point + 4)
        return int(key)

    return load_batch


def interpolate(taps: int) -> Callable[[Interpolation], None]:
    """Return the interpolation kernel for up to this many taps, which must be an even number."""
    load_batch = _batch_loader(taps)
    window_rows = taps + 1  # the last row is loaded one step before it is needed

    @inline
    def move_window(window: Reals, cells: Footprint, old_key: int, new_key: int) -> None:
        slides = _rows_to_slide(old_key, new_key)
        top = row_of(new_key)
        column = _lane_column(new_key)
        if not slides:
            for row in range(window_rows):
                window[row] = _read_cell(cells, top + row, column)
            return
        while True:
            simt.keep_rolled()
            for row in range(taps):
                window[row] = window[row + 1]
            slides = as_uint32(slides - 1)
            if not slides:
                break
            window[taps] = _read_cell(cells, top + taps - slides, column)
        # Inside the loop, the moves between registers would wait for this load.
        window[taps] = _read_cell(cells, top + taps, column)

    def kernel(args: Interpolation) -> None:
        """For each point, a lane sums its column. Then lane i adds up the columns of point i."""
        rest, part = divide(simt.block(), args.cells.parts)
        map_index, block = divide(rest, (args.points.size + BLOCK_POINTS - 1) // BLOCK_POINTS)
        cells = all_cells(args.cells, map_index, part)
        window = local_reals(window_rows)
        previous_key = _NO_KEY
        first = block * BLOCK_POINTS
        stop = min((block + 1) * BLOCK_POINTS, args.points.size)
        while first < stop:
            count = as_uint32(min(_LANES, stop - first))
            lane_key = load_batch(args, first, count)
            simt.barrier()

            point = 0
            next_key = simt.shared_longs()[0]
            while as_uint32(point) < count:
                simt.keep_rolled()
                key = next_key
                next_key = simt.shared_longs()[point + 1]
                if (key ^ previous_key) >> ROW_BIT:
                    move_window(window, cells, previous_key, key)
                previous_key = key
                column_tap = _record(point)[_lane_tap(key)]
                even_rows = 0.0
                odd_rows = 0.0
                for half in range(taps // 2):
                    row_taps = _read_pair(point, _ROW_TAPS + 2 * half)
                    even_rows += row_taps.real * window[2 * half]
                    odd_rows += row_taps.imag * window[2 * half + 1]
                if _lane_tap(key) < taps:  # the column's term takes the place of its tap
                    _record(point)[_lane_tap(key)] = column_tap * (even_rows + odd_rows)
                point = as_uint32(point + 1)
            simt.barrier()

            if simt.thread() < count:
                total = 0j
                for half in range(taps // 2):
                    total += _read_pair(simt.thread(), 2 * half)
                at = value_index(args.values, lane_key, map_index, part)
                write_real(args.values.numbers, at, total.real + total.imag)
            first += _LANES

    return kernel


@inline
def sum_patches(args: Interpolation, cell: int, run: int, layer: int) -> None:
    """Add all of a crowded tile's patches into its first."""
    first, stop = tile_runs(args.points, tile_of_run(args.points, run))
    if run == first < stop:
        map_index, part = divide(layer, args.cells.parts)
        patch = patch_of(args, run, map_index, part)
        total = 0.0
        for later in range(stop - first):
            total += patch.origin[later * args.cells.parts * patch.extent + cell]
        patch.origin[cell] = total


@inline
def _add_patch(cells: Footprint, patch: Footprint) -> None:
    for cell in range(simt.thread(), PATCH * PATCH, _LANES):
        row, column = divide(cell, PATCH)
        _add_to_cell(cells, patch.top + row, patch.left + column, patch.origin[cell])


def spread(taps: int) -> Callable[[Interpolation], None]:
    """Return the spreading kernel for up to this many taps. Its window holds sums to add to the cells."""
    load_batch = _batch_loader(taps)

    @inline
    def move_window(window: Reals, onto: Footprint, old_key: int, new_key: int) -> None:
        slides = _rows_to_slide(old_key, new_key)
        top = row_of(old_key)
        column = _lane_column(old_key)
        if not slides:
            for row in range(taps):
                if old_key != _NO_KEY:
                    _add_to_cell(onto, top + row, column, window[row])
                window[row] = 0.0
            simt.barrier()  # other lanes may add to those cells next
        while slides:
            simt.keep_rolled()
            _add_to_cell(onto, top, column, window[0])
            for row in range(taps - 1):
                window[row] = window[row + 1]
            window[taps - 1] = 0.0
            top += 1
            slides = as_uint32(slides - 1)

    @inline
    def spread_points(
        args: Interpolation, onto: Footprint, first: int, stop: int, map_index: int, part: int
    ) -> None:
        window = local_reals(taps)
        previous_key = _NO_KEY
        values = advance(simt.shared_reals(), _VALUES)
        while first < stop:
            count = as_uint32(min(_LANES, stop - first))
            lane_key = args.points.keys[min(first + simt.thread(), stop - 1)]
            value = read_real(args.values.numbers, value_index(args.values, lane_key, map_index, part))
            load_batch(args, first, count)
            values[simt.thread()] = value
            simt.barrier()

            point = 0
            next_key = simt.shared_longs()[0]
            while as_uint32(point) < count:
                simt.keep_rolled()
                key = next_key
                next_key = simt.shared_longs()[point + 1]
                if (key ^ previous_key) >> ROW_BIT:
                    move_window(window, onto, previous_key, key)
                previous_key = key
                weight = _record(point)[_lane_tap(key)] * values[point]
                weight = weight if _lane_tap(key) < taps else 0.0
                for row in range(taps):  # Blackwell's compiler would not unroll a loop over six pairs.
                    row_taps = _read_pair(point, _ROW_TAPS + (row & ~1))
                    window[row] += (row_taps.imag if row & 1 else row_taps.real) * weight
                point = as_uint32(point + 1)
            first += _LANES
        move_window(window, onto, previous_key, _NO_KEY)

    def kernel(args: Interpolation) -> None:
        """A warp spreads a run onto its patch, or a tile onto the cells."""
        points = args.points
        rest, part = divide(simt.block(), args.cells.parts)
        if args.colour == _CROWDED_RUNS:
            map_index, run = divide(rest, run_count(points))
            first, stop = run_points(points, run)
            onto = patch_of(args, run, map_index, part)
            for cell in range(simt.thread(), PATCH * PATCH if first < stop else 0, _LANES):
                onto.origin[cell] = 0.0
        else:
            rest, half_column = divide(rest, points.tiles_across >> 1)
            map_index, half_row = divide(rest, points.tiles_down >> 1)
            tile = coloured_tile(args, half_row, half_column)
            onto = all_cells(args.cells, map_index, part)
            first, stop = tile_points(points, tile)
            first_run, stop_run = tile_runs(points, tile)
            if stop_run:
                _add_patch(onto, patch_of(args, first_run, map_index, part))
                return
        spread_points(args, onto, first, stop, map_index, part)

    return kernel


def launches(backend: CudaBackend, args: Interpolation, maps: int, adjoint: bool) -> list[Launch]:
    """Return the launches that interpolate to a chunk of sorted points, or that spread from them."""
    points = args.points
    layers = maps * args.cells.parts
    taps = next(width for width in _COMPILED_WIDTHS if width >= args.width)

    def bind(kernel: Kernel, warps: int, colour: int = 0) -> Launch:
        bounds = Bounds(_LANES, _WARPS_PER_MULTIPROCESSOR)
        shared_bytes = backend.real_bytes * (_VALUES + _LANES)
        coloured = args._replace(colour=colour)
        return backend.device.bind(kernel, coloured, bounds, warps * layers, _LANES, shared_bytes)

    if not adjoint:
        return [bind(backend.kernel(interpolate, taps), -(-points.size // BLOCK_POINTS))]
    kernel = backend.kernel(spread, taps)
    spreading = []
    if points.size >= RUN:
        spreading.append(bind(kernel, run_count(points), _CROWDED_RUNS))
        spreading.append(backend.each(sum_patches, args, (PATCH**2, run_count(points), layers)))
    for colour in range(4):
        spreading.append(bind(kernel, points.tiles_down * points.tiles_across // 4, colour))
    return spreading
