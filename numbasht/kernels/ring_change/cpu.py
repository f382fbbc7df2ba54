"""A change of rings on a CPU.

A task takes some orders of one parity through all the tiles. It copies a few sources' modes side by side into
the L1 cache, and multiplies them with the matrix by the Legendre product's inner loop.
"""

from collections.abc import Callable

from numbasht._compiler.language import Complexes, Reals, advance, divide, inline, local_reals
from numbasht._compiler.quads import load_quad, store_quad
from numbasht._compiler.simd import prefetch
from numbasht._devices.base import Launch
from numbasht._devices.cpu.backend import CpuBackend
from numbasht._devices.cpu.teams import Tasks
from numbasht.kernels.legendre.common import mode_index
from numbasht.kernels.legendre.cpu_tiles import COLUMNS, ROWS, tile_product
from numbasht.kernels.ring_change.common import (
    RingChange,
    Source,
    Tile,
    first_entry,
    last_order,
    order_tiles,
    rows_from_sides,
    sides_from_rows,
    source_of,
    source_rows,
    store_rows,
    tile_at,
)
from numbasht.kernels.ring_change.working_rings import Costs

PAIRS = 24  # in a tile
ORDERS = 32  # in a task
_ORDERS_AT_ONCE = COLUMNS // 2
_SOURCES = 32  # So many are staged at once. With their part of the matrix and the sums, they stay in L1.
_STAGED_SIDE = _SOURCES * COLUMNS
_SUMS_SIDE = PAIRS * COLUMNS
_STAGED = 2 * _STAGED_SIDE
_SUMS = 2 * _SUMS_SIDE


@inline
def _stage(args: RingChange, staged: Reals, source: Source, channel: int, first_order: int) -> None:
    """Copy a source's two sides into `staged`, for some orders of one parity."""
    pairs = args.source.pairs
    scale = args.source_scales[source.pair]
    modes = advance(args.source.modes, mode_index(pairs, channel, source.pair, first_order))
    if first_order + 2 * (_ORDERS_AT_ONCE - 1) <= source.limit:
        for slot in range(0, _ORDERS_AT_ONCE, 4):
            quads = load_quad(modes, slot), load_quad(modes, 2 * pairs.half_width + slot)
            sides = sides_from_rows(args, source, scale, quads[0], quads[1])
            store_quad(staged, 2 * slot, sides[0])
            store_quad(staged, _STAGED_SIDE + 2 * slot, sides[1])
        return
    for slot in range(_ORDERS_AT_ONCE):
        first, second = source_rows(args, source, channel, first_order + 2 * slot)
        one, other = sides_from_rows(args, source, scale, first, second)
        at = advance(staged, 2 * slot)
        at[0], at[1], at[_STAGED_SIDE], at[_STAGED_SIDE + 1] = one.real, one.imag, other.real, other.imag


@inline
def _store_sums(args: RingChange, sums: Reals, channel: int, pair: int, first_order: int) -> None:
    """Write a target's modes for some orders of one parity, from the sums of its two sides."""
    pairs = args.target.pairs
    scale = args.target_scales[pair]
    modes = advance(args.target.modes, mode_index(pairs, channel, pair, first_order))
    if first_order + 2 * (_ORDERS_AT_ONCE - 1) <= pairs.limits[pair] and not args.adds:
        for slot in range(0, _ORDERS_AT_ONCE, 4):
            sides = load_quad(sums, 2 * slot), load_quad(sums, _SUMS_SIDE + 2 * slot)
            quads = rows_from_sides(args, scale, sides[0], sides[1])
            store_quad(modes, slot, quads[0])
            store_quad(modes, 2 * pairs.half_width + slot, quads[1])
        return
    for slot in range(min((pairs.limits[pair] - first_order) // 2 + 1, _ORDERS_AT_ONCE)):
        at = advance(sums, 2 * slot)
        one, other = complex(at[0], at[1]), complex(at[_SUMS_SIDE], at[_SUMS_SIDE + 1])
        rows = rows_from_sides(args, scale, one, other)
        store_rows(args, advance(modes, slot), rows[0], rows[1])


@inline
def _prefetch_modes(modes: Complexes, half_width: int) -> None:
    """Each pair's modes are on another page, where the hardware will not look for them by itself."""
    for slot in range(0, _ORDERS_AT_ONCE, 4):
        prefetch(advance(modes, slot))
        prefetch(advance(modes, 2 * half_width + slot))


def change_rings(lanes: int, registers: int) -> Callable[[RingChange, int, int], None]:
    """Make the kernel for a CPU with so many vector `registers`, of so many `lanes`."""
    accumulate = tile_product(lanes, registers, row_stride=2, inner_stride=2 * PAIRS)

    @inline
    def change_tile(args: RingChange, tile: Tile, first_pair: int, channel: int, m: int) -> None:
        """Write a tile's modes for the orders m, m + 2, … that go at once."""
        staged = local_reals(_STAGED)  # [side, source, order, part]
        sums = local_reals(_SUMS)  # [side, target, order, part]
        sources = args.matrix.sources
        source_pairs, target_pairs = args.source.pairs, args.target.pairs
        for index in range(_SUMS):
            sums[index] = 0.0
        end_pair = min(first_pair + PAIRS, target_pairs.total)
        next_prefetch = first_pair
        for first in range(tile.first, tile.end if m <= tile.source_limit else 0, _SOURCES):
            count = min(_SOURCES, tile.end - first)
            for k in range(count):
                _stage(args, advance(staged, COLUMNS * k), source_of(sources[first + k]), channel, m)
            values = advance(args.matrix.values, 2 * PAIRS * (first_entry(args, channel, m) + first))
            for product in range(2 * PAIRS // ROWS):
                # Before each product, prefetch four of the next sources and one of the targets.
                upcoming = first + count + 4 * product
                for entry in range(upcoming, min(upcoming + 4, args.matrix.entries)):
                    at = mode_index(source_pairs, channel, source_of(sources[entry]).pair, m)
                    _prefetch_modes(advance(args.source.modes, at), source_pairs.half_width)
                if next_prefetch < end_pair:
                    at = mode_index(target_pairs, channel, next_prefetch, m)
                    _prefetch_modes(advance(args.target.modes, at), target_pairs.half_width)
                    next_prefetch += 1
                side = product & 1
                row = ROWS * (product >> 1)
                row_sums = advance(sums, _SUMS_SIDE * side + COLUMNS * row)
                accumulate(
                    row_sums, advance(values, 2 * row + side), advance(staged, _STAGED_SIDE * side), count
                )
        for pair in range(first_pair, end_pair):
            _store_sums(args, advance(sums, COLUMNS * (pair - first_pair)), channel, pair, m)

    def task(args: RingChange, number: int, _thread: int) -> None:
        channel_and_parity, order_tile = divide(number, order_tiles(args.highest_order, ORDERS))
        channel = channel_and_parity >> 1
        first_order = 2 * ORDERS * order_tile + (channel_and_parity & 1)
        for index in range(args.matrix.tile_count):
            tile = tile_at(args.matrix, index)
            end_order = min(first_order + 2 * ORDERS, last_order(args, tile) + 1)
            for m in range(first_order, end_order, 2 * _ORDERS_AT_ONCE):
                change_tile(args, tile, PAIRS * index, channel, m)

    return task


def costs(backend: CpuBackend) -> Costs:
    return Costs(PAIRS, per_term=1.2, per_mode=30.0, per_launch=1e7)


def dense_rings(backend: CpuBackend) -> int:
    """A CPU always resamples in θ by FFTs, never by a dense matrix."""
    return 0


def launch(backend: CpuBackend, args: RingChange) -> Launch:
    kernel = backend.kernel(change_rings, backend.lanes, backend.config.vector_registers)
    tasks = 2 * order_tiles(args.highest_order, ORDERS) * args.channels
    return Tasks(kernel, args, tasks, 100.0 * args.matrix.entries * tasks)
