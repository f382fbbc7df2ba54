"""Sorting points, interpolating to them and spreading from them on a GPU. Every block is one warp.

In a pass of the counting sort, a warp takes a block of entries and counts in shared memory. To interpolate
or spread, it walks down a strip's points, row by row. Each lane keeps in its registers one column of the
cells that this row's points touch, the *window*. So a cell goes to or from memory once, however many points
it serves, and every sum has a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from numbasht._compiler import simt
from numbasht._compiler.binding import Kernel
from numbasht._compiler.cuda import Bounds
from numbasht._compiler.language import Reals, advance, divide, inline, load, local_reals, narrow, store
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
    run_points,
    runs_of,
    tile_of_run,
    tile_points,
    tile_runs,
    value_index,
)
from numbasht.kernels.points.sorting import BLOCK, Digits, SortingPass, digit_of, over_totals, running_sums

LANES = 32
MOST_BITS = 9  # of a digit


@inline
def _peers(digit: int, is_held: bool) -> int:
    """The lanes that hold an entry with this digit, as bits."""
    peers = simt.ballot(is_held)
    for bit in range(MOST_BITS):
        ones = simt.ballot(digit >> bit & 1 != 0)
        peers &= ones if digit >> bit & 1 else ~ones
    return peers


def rank_entries(moves: bool) -> Callable[[SortingPass], None]:
    def kernel(args: SortingPass) -> None:
        """Count each digit's entries from zero; or from where they go, and move them there."""
        lane, ranks, counts = (
            simt.thread(),
            simt.shared_longs(),
            advance(args.counts, simt.block() * args.digits),
        )
        for digit in range(lane, args.digits, LANES):
            ranks[digit] = args.totals[digit] + counts[digit] if moves else 0
        first, stop = simt.block() * BLOCK, min((simt.block() + 1) * BLOCK, args.size)
        entry = args.source[min(first + lane, stop - 1)]
        while first < stop:
            upcoming, is_held = args.source[min(first + LANES + lane, stop - 1)], first + lane < stop
            digit = narrow(digit_of(args, entry))
            peers = _peers(digit, is_held)
            simt.barrier()
            rank = ranks[digit] + simt.count_bits(peers & ((1 << lane) - 1))
            simt.barrier()
            if peers >> lane == 1:  # the last of them
                ranks[digit] = rank + 1
            if moves and is_held:
                args.target[rank] = entry
            entry, first = upcoming, first + LANES
        if not moves:
            simt.barrier()
            for digit in range(lane, args.digits, LANES):
                counts[digit] = ranks[digit]

    return kernel


def sum_counts() -> Callable[[SortingPass], None]:
    def kernel(args: SortingPass) -> None:
        """A block sums one digit's counts, and each lane a stretch of them."""
        lane, sums, length = simt.thread(), simt.shared_longs(), (args.blocks + LANES - 1) // LANES
        first, total = min(lane * length, args.blocks), 0
        counts, size = (
            advance(args.counts, first * args.digits + simt.block()),
            min(length, args.blocks - first),
        )
        for index in range(size):
            total += counts[index * args.digits]
        sums[lane], before = total, 0
        simt.barrier()
        for other in range(lane):
            before += sums[other]
        total = running_sums(counts, size, args.digits, before)
        if lane == LANES - 1:
            args.totals[simt.block()] = total

    return kernel


BLOCK_POINTS = 512  # points that a block interpolates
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
        map_index, block = divide(rest, (args.points.size + BLOCK_POINTS - 1) // BLOCK_POINTS)
        cells, window, latest = all_cells(args.cells, map_index, part), local_reals(held), _NOWHERE
        first, stop = block * BLOCK_POINTS, min((block + 1) * BLOCK_POINTS, args.points.size)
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


DIGITS = Digits(ROW_BIT, MOST_BITS)
_TAPS = 8, 12, 16  # the widths that have kernels of their own
_RESIDENT = 16


def sorting_pass(backend: CudaBackend, args: SortingPass) -> list[Launch]:
    def bind(kernel: Kernel, own: SortingPass, blocks: int) -> Launch:
        lanes = LANES
        return backend.device.bind(kernel, own, Bounds(lanes, 1), blocks, lanes, 8 * max(args.digits, lanes))

    return [
        bind(Kernel(rank_entries, (False,)), args, args.blocks),
        bind(Kernel(sum_counts), args, args.digits),
        bind(Kernel(sum_counts), over_totals(args), 1),
        bind(Kernel(rank_entries, (True,)), args, args.blocks),
    ]


def interpolation(backend: CudaBackend, args: Interpolation, maps: int, adjoint: bool) -> list[Launch]:
    order, layers = args.points, maps * args.cells.parts
    taps = next(taps for taps in _TAPS if taps >= args.width)

    def bind(kernel: Kernel, colour: int, blocks: int) -> Launch:
        own, shared = args._replace(colour=colour), shared_bytes(backend.real_bytes)
        bounds = Bounds(LANES, _RESIDENT)
        return backend.device.bind(kernel, own, bounds, blocks * layers, LANES, shared)

    if not adjoint:
        return [bind(backend.kernel(interpolate, taps), 0, -(-order.size // BLOCK_POINTS))]
    spread_colour = partial(bind, backend.kernel(spread, taps))
    launches: list[Launch] = []
    if order.size >= RUN:
        runs = runs_of(order)
        launches += (
            spread_colour(CROWDED, runs),
            backend.each(sum_patches, args, (PATCH**2, runs, layers)),
        )
    return launches + [
        spread_colour(colour, order.tiles_down * order.tiles_across // 4) for colour in range(4)
    ]
