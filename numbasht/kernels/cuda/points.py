"""Interpolation and spreading on a GPU. A block is one warp, which walks down a strip's points, row by row.

Each lane keeps one column of the cells that this row's points touch, the *window*, in its registers. So
a cell goes to or from memory once, however many points it serves, and every sum has a fixed order.
"""

from collections.abc import Callable

from numbasht.kernels.cuda import simt
from numbasht.kernels.language import Reals, advance, divide, inline, load, local_reals, narrow, store
from numbasht.kernels.pixels import read_real, write_real
from numbasht.kernels.points import (
    COLUMN_BIT,
    PATCH,
    ROW_BIT,
    STRIP,
    STRIP_BIT,
    TAPS,
    Footprint,
    Interpolation,
    all_cells,
    coloured_tile,
    column_of,
    patch_of,
    row_of,
    run_points,
    runs_of,
    tile_of_run,
    tile_points,
    tile_runs,
    value_index,
)

LANES = 32
BLOCK = 512  # points that a block interpolates
CROWDED = -1  # the colour under which blocks spread runs, not tiles
_NOWHERE = -1  # the entry before a walk's first, and after its last
_SLIDE = 4  # rows, beyond which it is quicker to replace the whole window

# Shared memory holds a batch of LANES points: their entries, records of their taps and offsets, their values.
_DOWN, _OFFSET, _RECORD = TAPS, 2 * TAPS, 2 * TAPS + 2
_RECORDS = 2 * LANES  # real numbers of either precision leave room for the entries
_VALUES = _RECORDS + LANES * _RECORD


def shared_bytes(real_bytes: int) -> int:
    return real_bytes * (_VALUES + LANES)


@inline
def _record(point: int) -> Reals:
    return advance(simt.shared_reals(), narrow(_RECORDS + _RECORD * point))


@inline
def _pair(point: int, at: int) -> complex:
    """Two neighbouring numbers of a record, in one load."""
    return load(advance(simt.shared_complexes(), narrow(_RECORDS // 2 + _RECORD // 2 * point)), at >> 1)


@inline
def _tap(entry: int) -> int:
    """Which of a point's taps along the ring falls on this lane's column."""
    return (simt.thread() - (entry >> COLUMN_BIT & (STRIP - 1))) & (LANES - 1)


@inline
def _slides(old: int, new: int) -> int:
    """By how many rows the window slides down, or 0 if it is replaced."""
    rows = (new >> ROW_BIT) - (old >> ROW_BIT)
    return rows if new >> STRIP_BIT == old >> STRIP_BIT and rows <= _SLIDE else 0


@inline
def _lane_column(entry: int) -> int:
    return narrow((column_of(entry) & -STRIP) + simt.thread())


@inline
def _fetch(cells: Footprint, row: int, column: int) -> float:
    """Only taps of zero lie beyond the cells."""
    row, column = min(narrow(row), narrow(cells.rows - 1)), min(column, narrow(cells.columns - 1))
    return float(cells.origin[row * narrow(cells.stride) + column])


@inline
def _add(onto: Footprint, row: int, column: int, value: float) -> None:
    row, column = narrow(row - onto.top), narrow(column - onto.left)
    if (value != 0) & (row < narrow(onto.rows)) & (column < narrow(onto.columns)):
        simt.add_to(advance(onto.origin, row * narrow(onto.stride) + column), value)


def _stager(taps: int) -> Callable[..., int]:
    @inline
    def stage(args: Interpolation, first: int, count: int) -> int:
        """Lane i brings point i, and works out tap i of all the points. Returns the lane's entry."""
        lane, powers, sums = simt.thread(), local_reals(taps), local_reals(4)
        point, is_down = first + min(lane, count - 1), lane >= TAPS
        entry, offset = args.points.entries[point], load(args.points.offsets, point)
        table = advance(args.down if is_down else args.along, TAPS * (TAPS - taps) + (lane & (TAPS - 1)))
        for power in range(taps):
            powers[power] = table[TAPS * power]
        simt.barrier()
        simt.shared_longs()[lane] = entry
        store(simt.shared_complexes(), (_RECORDS + _RECORD * lane + _OFFSET) >> 1, offset)
        simt.barrier()
        point = 0
        while narrow(point) < narrow(count):
            simt.keep_rolled()
            for n in range(4):
                at, sums[n] = _record(point + n)[_OFFSET + 1 - is_down], powers[0]
                for power in range(1, taps):
                    sums[n] = sums[n] * at + powers[power]
            for n in range(4):
                _record(point + n)[lane] = sums[n]
            point = narrow(point + 4)
        return int(entry)

    return stage


def interpolate(taps: int) -> Callable[[Interpolation], None]:
    """For kernels of up to so many taps, an even number."""
    stage, held = _stager(taps), taps + 1  # the window's last row is loaded before it is needed

    @inline
    def move(window: Reals, cells: Footprint, old: int, new: int) -> None:
        slides, top, column = _slides(old, new), row_of(new), _lane_column(new)
        if not slides:
            for row in range(held):
                window[row] = _fetch(cells, top + row, column)
            return
        while True:
            simt.keep_rolled()
            for row in range(taps):
                window[row] = window[row + 1]
            slides = narrow(slides - 1)
            if not slides:
                break
            window[taps] = _fetch(cells, top + taps - slides, column)
        window[taps] = _fetch(cells, top + taps, column)  # apart from the moves, which would wait for it

    def kernel(args: Interpolation) -> None:
        rest, part = divide(simt.block(), args.cells.parts)
        map_index, block = divide(rest, (args.points.size + BLOCK - 1) // BLOCK)
        cells, window, latest = all_cells(args.cells, map_index, part), local_reals(held), _NOWHERE
        first, stop = block * BLOCK, min((block + 1) * BLOCK, args.points.size)
        while first < stop:
            count, point = narrow(min(LANES, stop - first)), 0
            own = stage(args, first, count)
            simt.barrier()
            upcoming = simt.shared_longs()[0]
            while narrow(point) < count:
                simt.keep_rolled()
                entry, upcoming = upcoming, simt.shared_longs()[point + 1]
                if (entry ^ latest) >> ROW_BIT:
                    move(window, cells, latest, entry)
                latest, along, even, odd = entry, _record(point)[_tap(entry)], 0.0, 0.0
                for half in range(taps // 2):
                    down = _pair(point, _DOWN + 2 * half)
                    even += down.real * window[2 * half]
                    odd += down.imag * window[2 * half + 1]
                if _tap(entry) < taps:
                    _record(point)[_tap(entry)] = along * (even + odd)
                point = narrow(point + 1)
            simt.barrier()
            if simt.thread() < count:
                total = 0j
                for half in range(taps // 2):
                    total += _pair(simt.thread(), 2 * half)
                at = value_index(args.values, own, map_index, part)
                write_real(args.values.numbers, at, total.real + total.imag)
            first += LANES

    return kernel


@inline
def sum_patches(args: Interpolation, cell: int, run: int, layer: int) -> None:
    """A crowded tile's first patch takes in the others."""
    first, stop = tile_runs(args.points, tile_of_run(args.points, run))
    if run == first < stop:
        map_index, part = divide(layer, args.cells.parts)
        patch, total = patch_of(args, run, map_index, part), 0.0
        for later in range(stop - first):
            total += patch.origin[later * args.cells.parts * patch.extent + cell]
        patch.origin[cell] = total


@inline
def _add_patch(cells: Footprint, patch: Footprint) -> None:
    for cell in range(simt.thread(), PATCH * PATCH, LANES):
        row, column = divide(cell, PATCH)
        _add(cells, patch.top + row, patch.left + column, patch.origin[cell])


def spread(taps: int) -> Callable[[Interpolation], None]:
    stage = _stager(taps)

    @inline
    def move(window: Reals, onto: Footprint, old: int, new: int) -> None:
        slides, top, column = _slides(old, new), row_of(old), _lane_column(old)
        if not slides:
            for row in range(taps):
                if old != _NOWHERE:
                    _add(onto, top + row, column, window[row])
                window[row] = 0.0
            simt.barrier()  # other lanes may add to those cells next
        while slides:
            simt.keep_rolled()
            _add(onto, top, column, window[0])
            for row in range(taps - 1):
                window[row] = window[row + 1]
            window[taps - 1], top, slides = 0.0, top + 1, narrow(slides - 1)

    @inline
    def walk(args: Interpolation, onto: Footprint, first: int, stop: int, map_index: int, part: int) -> None:
        window, latest, values = local_reals(taps), _NOWHERE, advance(simt.shared_reals(), _VALUES)
        while first < stop:
            count, point = narrow(min(LANES, stop - first)), 0
            at = value_index(
                args.values, args.points.entries[min(first + simt.thread(), stop - 1)], map_index, part
            )
            value = read_real(args.values.numbers, at)
            stage(args, first, count)
            values[simt.thread()] = value
            simt.barrier()
            upcoming = simt.shared_longs()[0]
            while narrow(point) < count:
                simt.keep_rolled()
                entry, upcoming = upcoming, simt.shared_longs()[point + 1]
                if (entry ^ latest) >> ROW_BIT:
                    move(window, onto, latest, entry)
                latest, weight = entry, _record(point)[_tap(entry)] * values[point]
                weight = weight if _tap(entry) < taps else 0.0
                for half in range(taps // 2):
                    down = _pair(point, _DOWN + 2 * half)
                    window[2 * half] += down.real * weight
                    window[2 * half + 1] += down.imag * weight
                point = narrow(point + 1)
            first += LANES
        move(window, onto, latest, _NOWHERE)

    def kernel(args: Interpolation) -> None:
        """A block spreads a run onto its patch, or else a tile onto the cells."""
        points, (rest, part) = args.points, divide(simt.block(), args.cells.parts)
        if args.colour == CROWDED:
            map_index, run = divide(rest, runs_of(points))
            (first, stop), onto = run_points(points, run), patch_of(args, run, map_index, part)
            for cell in range(simt.thread(), PATCH * PATCH if first < stop else 0, LANES):
                onto.origin[cell] = 0.0
        else:
            rest, half_column = divide(rest, points.tiles_across >> 1)
            map_index, half_row = divide(rest, points.tiles_down >> 1)
            tile, onto = coloured_tile(args, half_row, half_column), all_cells(args.cells, map_index, part)
            (first, stop), runs = tile_points(points, tile), tile_runs(points, tile)
            if runs[1]:
                _add_patch(onto, patch_of(args, runs[0], map_index, part))
                return
        walk(args, onto, first, stop, map_index, part)

    return kernel
