"""A change of rings on a CPU. A task owns some orders of one parity, and takes the tiles in turn."""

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

PAIRS, ORDERS = 24, 32
_AT_ONCE = COLUMNS // 2  # orders
_SOURCES = 32  # staged at once: with their part of the matrix and the sums, they stay in L1
_STAGED_SIDE, _SUMS_SIDE = _SOURCES * COLUMNS, PAIRS * COLUMNS
_STAGED, _SUMS = 2 * _STAGED_SIDE, 2 * _SUMS_SIDE


@inline
def _stage(args: RingChange, staged: Reals, source: Source, channel: int, first_order: int) -> None:
    pairs, scale = args.source.pairs, args.source_scales[source.pair]
    modes = advance(args.source.modes, mode_index(pairs, channel, source.pair, first_order))
    if first_order + 2 * (_AT_ONCE - 1) <= source.limit:
        for slot in range(0, _AT_ONCE, 4):
            quads = load_quad(modes, slot), load_quad(modes, 2 * pairs.half_width + slot)
            sides = sides_from_rows(args, source, scale, quads[0], quads[1])
            store_quad(staged, 2 * slot, sides[0])
            store_quad(staged, _STAGED_SIDE + 2 * slot, sides[1])
        return
    for slot in range(_AT_ONCE):
        first, second = source_rows(args, source, channel, first_order + 2 * slot)
        one, other = sides_from_rows(args, source, scale, first, second)
        at = advance(staged, 2 * slot)
        at[0], at[1], at[_STAGED_SIDE], at[_STAGED_SIDE + 1] = one.real, one.imag, other.real, other.imag


@inline
def _store_sums(args: RingChange, sums: Reals, channel: int, pair: int, first_order: int) -> None:
    pairs, scale = args.target.pairs, args.target_scales[pair]
    modes = advance(args.target.modes, mode_index(pairs, channel, pair, first_order))
    if first_order + 2 * (_AT_ONCE - 1) <= pairs.limits[pair] and not args.adds:
        for slot in range(0, _AT_ONCE, 4):
            quads = rows_from_sides(
                args, scale, load_quad(sums, 2 * slot), load_quad(sums, _SUMS_SIDE + 2 * slot)
            )
            store_quad(modes, slot, quads[0])
            store_quad(modes, 2 * pairs.half_width + slot, quads[1])
        return
    for slot in range(min((pairs.limits[pair] - first_order) // 2 + 1, _AT_ONCE)):
        at = advance(sums, 2 * slot)
        rows = rows_from_sides(
            args, scale, complex(at[0], at[1]), complex(at[_SUMS_SIDE], at[_SUMS_SIDE + 1])
        )
        store_rows(args, advance(modes, slot), rows[0], rows[1])


@inline
def _fetch_ahead(modes: Complexes, half_width: int) -> None:
    """Each pair's modes are on another page, where the hardware will not look."""
    for slot in range(0, _AT_ONCE, 4):
        prefetch(advance(modes, slot))
        prefetch(advance(modes, 2 * half_width + slot))


def change_rings(lanes: int, registers: int) -> Callable[[RingChange, int, int], None]:
    accumulate = tile_product(lanes, registers, 2, 2 * PAIRS)

    @inline
    def change_tile(args: RingChange, tile: Tile, first_pair: int, channel: int, m: int) -> None:
        staged, sums, sources = local_reals(_STAGED), local_reals(_SUMS), args.matrix.sources
        origin, target = args.source.pairs, args.target.pairs
        for index in range(_SUMS):
            sums[index] = 0.0
        last, ahead = min(first_pair + PAIRS, target.total), first_pair
        for first in range(tile.first, tile.end if m <= tile.source_limit else 0, _SOURCES):
            count = min(_SOURCES, tile.end - first)
            for k in range(count):
                _stage(args, advance(staged, COLUMNS * k), source_of(sources[first + k]), channel, m)
            values = advance(args.matrix.values, 2 * PAIRS * (first_entry(args, channel, m) + first))
            upcoming = first + count
            for part in range(2 * PAIRS // ROWS):
                side, row = part & 1, ROWS * (part >> 1)
                for entry in range(upcoming + 4 * part, min(upcoming + 4 * part + 4, args.matrix.entries)):
                    at = mode_index(origin, channel, source_of(sources[entry]).pair, m)
                    _fetch_ahead(advance(args.source.modes, at), origin.half_width)
                if ahead < last:
                    _fetch_ahead(
                        advance(args.target.modes, mode_index(target, channel, ahead, m)), target.half_width
                    )
                    ahead += 1
                own = advance(sums, _SUMS_SIDE * side + COLUMNS * row)
                accumulate(own, advance(values, 2 * row + side), advance(staged, _STAGED_SIDE * side), count)
        for pair in range(first_pair, last):
            _store_sums(args, advance(sums, COLUMNS * (pair - first_pair)), channel, pair, m)

    def task(args: RingChange, number: int, _thread: int) -> None:
        rest, order_tile = divide(number, order_tiles(args.highest_order, ORDERS))
        channel, first_order = rest >> 1, 2 * ORDERS * order_tile + (rest & 1)
        for index in range(args.matrix.tile_count):
            tile = tile_at(args.matrix, index)
            for m in range(
                first_order, min(first_order + 2 * ORDERS, last_order(args, tile) + 1), 2 * _AT_ONCE
            ):
                change_tile(args, tile, PAIRS * index, channel, m)

    return task


def costs(backend: CpuBackend) -> Costs:
    return Costs(PAIRS, 1.2, 30.0, 1e7)


def dense_rings(backend: CpuBackend) -> int:
    """A CPU always resamples in θ by FFTs, never by a dense matrix."""
    return 0


def launch(backend: CpuBackend, args: RingChange) -> Launch:
    kernel = backend.kernel(change_rings, backend.lanes, backend.config.vector_registers)
    tasks = 2 * order_tiles(args.highest_order, ORDERS) * args.channels
    return Tasks(kernel, args, tasks, 100.0 * args.matrix.entries * tasks)
