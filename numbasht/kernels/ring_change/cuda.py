"""A change of rings on a GPU: a product of matrices, with both operands staged in shared memory.

A block takes one tile of 64 target pairs, and 32 orders of one parity. It goes through the tile's sources in
*rounds* of 8. Each of its four warps keeps the sums of 32 pairs and 16 orders in its registers.

Lane 4 g + t has the orders g and g + 8, and of every 8 pairs those at 2t and 2t + 1. That is the layout of
`kernels/legendre/cuda_tiles.py`, whose B is the matrix, and whose A has the modes' real parts in its top rows
and their imaginary parts in its bottom rows.
"""

from collections.abc import Callable

from numbasht._compiler import simt
from numbasht._compiler.cuda import Bounds
from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    as_uint32,
    divide,
    inline,
    load,
    local_complexes,
    local_reals,
    store,
)
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend
from numbasht.kernels.legendre.common import mode_index
from numbasht.kernels.legendre.cuda_tiles import TILE_PRODUCTS
from numbasht.kernels.ring_change.common import (
    SOURCES_AT_ONCE,
    RingChange,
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

PAIRS = 64  # in a block
ORDERS = 32
THREADS = PAIRS * ORDERS // 16
_WARP_PAIRS = 32
# A staged source is a row of the matrix, and a row of modes as [side, order]. Their padding keeps a warp's
# loads from four sources in different banks. A buffer has a round's rows of the matrix, and then its modes.
_MATRIX_ROW = PAIRS + 2
_MODE_ROW = 2 * ORDERS + 2
_MODES_ORIGIN = SOURCES_AT_ONCE * _MATRIX_ROW
_BUFFER_SIZE = _MODES_ORIGIN + SOURCES_AT_ONCE * _MODE_ROW
# In each round a thread stages so many values of the matrix, and one order of so many sources.
_THREAD_VALUES = SOURCES_AT_ONCE * PAIRS // THREADS
_THREAD_SOURCES = SOURCES_AT_ONCE * ORDERS // THREADS
_PREFETCHED = _THREAD_VALUES + 2 * _THREAD_SOURCES


@inline
def _sum_at(row: int, column: int, side: int) -> int:
    """Return the index of the real part of a lane's sum, for one of its 8 pairs and 2 orders.

    The sums are [set of 8 pairs, order, side, c[0:4] of the tile product]. The imaginary part is 2 further.
    """
    return 16 * (row >> 1) + 8 * column + 4 * side + (row & 1)


@inline
def _pair_at(row: int) -> int:
    """Return how far one of a lane's 8 pairs lies from its first."""
    return 8 * (row >> 1) + (row & 1)


@inline
def _accumulate_by_lanes(sums: Reals, values: Complexes, modes: Complexes) -> None:
    """Add a round's terms to the sums, without tensor cores."""
    g, t = (simt.thread() >> 2) & 7, simt.thread() & 3
    lane_modes = local_complexes(4)  # [order, side]
    for k in range(SOURCES_AT_ONCE):
        for index in range(4):
            lane_modes[index] = load(modes, _MODE_ROW * k + ORDERS * (index & 1) + 8 * (index >> 1) + g)
        for row in range(8):
            factors = load(values, _MATRIX_ROW * k + _pair_at(row) + 2 * t)
            for index in range(4):
                factor = factors.imag if index & 1 else factors.real
                at = _sum_at(row, index >> 1, index & 1)
                sums[at] += factor * lane_modes[index].real
                sums[at + 2] += factor * lane_modes[index].imag


def _tensor_core_accumulator(multiply: Callable[..., None]) -> Callable[[Reals, Complexes, Complexes], None]:
    @inline
    def accumulate(sums: Reals, values: Complexes, modes: Complexes) -> None:
        """Add a round's terms to the sums."""
        g, t = (simt.thread() >> 2) & 7, simt.thread() & 3
        lane_modes = local_complexes(8)  # [source t or t + 4, order, side]
        for index in range(8):
            source = 4 * (index >> 2) + t
            lane_modes[index] = load(modes, _MODE_ROW * source + ORDERS * (index & 1) + 4 * (index & 2) + g)
        factors = local_complexes(4)  # [source t or t + 4, set of 8 pairs]
        for first_row in range(0, 8, 4):
            for index in range(4):
                row = first_row + 2 * (index & 1)
                factors[index] = load(values, _MATRIX_ROW * (4 * (index >> 1) + t) + _pair_at(row) + g)
            for index in range(4):
                row = first_row + 2 * (index & 1)
                for column in range(2):
                    for side in range(2):
                        mode = lane_modes[4 * (index >> 1) + 2 * column + side]
                        factor = factors[index].imag if side else factors[index].real
                        multiply(advance(sums, _sum_at(row, column, side)), mode.real, mode.imag, factor)

    return accumulate


@inline
def _prefetch(
    args: RingChange, values: Complexes, words: tuple[int, int], channel: int, m: int, prefetched: Complexes
) -> tuple[float, float]:
    """Start to load the thread's share of a round's matrix and modes, and return its sources' scales."""
    for index in range(_THREAD_VALUES):
        prefetched[index] = load(values, THREADS * index)
    for index in range(_THREAD_SOURCES):
        at = _THREAD_VALUES + 2 * index
        prefetched[at], prefetched[at + 1] = source_rows(args, source_of(words[index]), channel, m)
    return args.source_scales[source_of(words[0]).pair], args.source_scales[source_of(words[1]).pair]


@inline
def _stage(
    args: RingChange,
    buffer: Complexes,
    words: tuple[int, int],
    scales: tuple[float, float],
    prefetched: Complexes,
) -> None:
    """Write what `_prefetch` loaded into a buffer in shared memory."""
    for index in range(_THREAD_VALUES):
        k, pair = divide(THREADS * index + simt.thread(), PAIRS)
        store(buffer, _MATRIX_ROW * k + pair, prefetched[index])
    k, order = divide(simt.thread(), ORDERS)
    for index in range(_THREAD_SOURCES):
        at = _THREAD_VALUES + 2 * index
        staged = advance(buffer, _MODES_ORIGIN + _MODE_ROW * (_THREAD_SOURCES * k + index) + order)
        source = source_of(words[index])
        one, other = sides_from_rows(args, source, scales[index], prefetched[at], prefetched[at + 1])
        store(staged, 0, one)
        store(staged, ORDERS, other)


@inline
def _store_sums(args: RingChange, sums: Reals, channel: int, first_pair: int, first_order: int) -> None:
    """Write the modes of the lane's 8 pairs and 2 orders."""
    pairs = args.target.pairs
    wanted = 0  # Bit 2 row + column says whether that pair holds that order.
    scales = local_reals(8)
    for row in range(8):  # All the loads come before any branch or store, so that they overlap.
        pair = min(first_pair + _pair_at(row), pairs.total)  # The first empty pair stands for all of them.
        limit = pairs.limits[pair]
        wanted |= ((first_order <= limit) + 2 * (first_order + 16 <= limit)) << 2 * row
        scales[row] = args.target_scales[pair]
    for row in range(8):
        for column in range(2):
            parts = advance(sums, _sum_at(row, column, 0))
            first, second = rows_from_sides(
                args, scales[row], complex(parts[0], parts[2]), complex(parts[4], parts[6])
            )
            parts[0], parts[2], parts[4], parts[6] = first.real, first.imag, second.real, second.imag
    modes = advance(args.target.modes, mode_index(pairs, channel, first_pair, first_order))
    for column in range(2):
        for row in range(8):
            parts = advance(sums, _sum_at(row, column, 0))
            if wanted >> (2 * row + column) & 1:
                target = advance(modes, 4 * pairs.half_width * _pair_at(row) + 8 * column)
                store_rows(args, target, complex(parts[0], parts[2]), complex(parts[4], parts[6]))


def change_rings(tile_product: str | None) -> Callable[[RingChange], None]:
    """Make the kernel, which uses the tensor cores if it is given a `tile_product`."""
    accumulate = (
        _tensor_core_accumulator(TILE_PRODUCTS[tile_product]) if tile_product else _accumulate_by_lanes
    )
    assert _THREAD_SOURCES == 2

    def kernel(args: RingChange) -> None:
        # Neighbouring blocks take neighbouring tiles, which share most of their sources.
        rest, tile_number = divide(simt.block(), args.matrix.tile_count)
        channel_and_parity, order_tile = divide(rest, order_tiles(args.highest_order, ORDERS))
        channel = channel_and_parity >> 1
        first_order = 2 * ORDERS * order_tile + (channel_and_parity & 1)
        tile = tile_at(args.matrix, tile_number)
        if first_order > last_order(args, tile):
            return
        order_half, pair_half = divide(simt.thread() >> 5, PAIRS // _WARP_PAIRS)  # The warp sums these.
        k, order = divide(simt.thread(), ORDERS)  # The thread stages this order of the sources 2k and 2k + 1.
        m = first_order + 2 * order
        sums = local_reals(64)
        prefetched = local_complexes(_PREFETCHED)
        for index in range(64):
            sums[index] = 0.0

        # The matrix and the modes are loaded a round ahead of the products, and the sources' words two
        # rounds ahead. The tables end with room for that.
        entry = first_entry(args, channel, first_order) + tile.first
        values = advance(args.matrix.value_pairs, PAIRS * entry + simt.thread())
        sources = advance(args.matrix.sources, tile.first + _THREAD_SOURCES * k)
        words = sources[0], sources[1]
        next_words = sources[SOURCES_AT_ONCE], sources[SOURCES_AT_ONCE + 1]
        scales = _prefetch(args, values, words, channel, m, prefetched)
        sources_left = as_uint32(tile.end - tile.first) if first_order <= tile.source_limit else 0
        buffer_offset = 0  # Two buffers alternate, so one barrier in a round is enough.
        while sources_left:
            buffer = advance(simt.shared_complexes(), buffer_offset)
            _stage(args, buffer, words, scales, prefetched)
            sources_left = as_uint32(sources_left - SOURCES_AT_ONCE)
            buffer_offset = as_uint32(_BUFFER_SIZE - buffer_offset)
            values = advance(values, SOURCES_AT_ONCE * PAIRS)
            sources = advance(sources, SOURCES_AT_ONCE)
            words = next_words
            next_words = sources[SOURCES_AT_ONCE], sources[SOURCES_AT_ONCE + 1]
            if sources_left:
                scales = _prefetch(args, values, words, channel, m, prefetched)
            simt.barrier()
            modes = advance(buffer, _MODES_ORIGIN + 16 * order_half)
            accumulate(sums, advance(buffer, _WARP_PAIRS * pair_half), modes)
        pair = PAIRS * tile_number + _WARP_PAIRS * pair_half + 2 * (simt.thread() & 3)
        lane_order = 16 * order_half + ((simt.thread() >> 2) & 7)
        _store_sums(args, sums, channel, pair, first_order + 2 * lane_order)

    return kernel


def costs(backend: CudaBackend) -> Costs:
    if backend.single:
        return Costs(PAIRS, per_term=2.5, per_mode=100.0, per_launch=3e8)
    return Costs(PAIRS, per_term=1.15, per_mode=30.0, per_launch=1.5e8)


def dense_rings(backend: CudaBackend) -> int:
    """Return up to how many rings a grid is resampled in θ by a dense matrix, and not by FFTs."""
    return int(backend.config.dense_rings)


def launch(backend: CudaBackend, args: RingChange) -> Launch:
    tile_product = backend.config.tile_product
    on_tensor_cores = tile_product.endswith("k4") and not backend.single
    kernel = backend.kernel(change_rings, tile_product if on_tensor_cores else None)
    tiles = 2 * order_tiles(args.highest_order, ORDERS) * args.matrix.tile_count
    bounds = Bounds(THREADS, (512 if backend.single else 256) // THREADS)
    shared_bytes = 2 * backend.complex_bytes * _BUFFER_SIZE
    return backend.device.bind(kernel, args, bounds, tiles * args.channels, THREADS, shared_bytes)
