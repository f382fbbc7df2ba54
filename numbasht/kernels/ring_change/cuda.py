"""A change of rings on a GPU: a product of matrices, with both operands staged in shared memory.

A warp owns 32 target pairs and 16 orders of one parity. Lane 4 g + t holds the sums of every 8th pair from
g, for every 4th order from t. That is the layout of `tiles.py`, whose A is the matrix and B the modes.
"""

from collections.abc import Callable

from numbasht._compiler import simt
from numbasht._compiler.cuda import Bounds
from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    divide,
    inline,
    load,
    local_complexes,
    local_reals,
    narrow,
    store,
)
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend
from numbasht.kernels.legendre.common import mode_index
from numbasht.kernels.legendre.cuda_tiles import TILE_PRODUCTS
from numbasht.kernels.ring_change.common import (
    ROUND,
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

PAIRS, ORDERS = 64, 32  # that a block owns
THREADS = PAIRS * ORDERS // 16
_STRIPS = PAIRS // 32  # warps that share their orders
# A staged source is a row of the matrix, and one of modes [side, order]. Their padding keeps a warp's
# loads from four sources in different banks.
_MATRIX_ROW, _MODE_ROW = PAIRS + 2, 2 * ORDERS + 1
_MODES = ROUND * _MATRIX_ROW
_BUFFER = _MODES + ROUND * _MODE_ROW
SHARED_COMPLEXES = 2 * _BUFFER
# In each round a thread stages so many values of the matrix, and one order of so many sources.
_VALUES, _SOURCES = ROUND * PAIRS // THREADS, ROUND * ORDERS // THREADS
_ROW_PARTS = 2 * _SOURCES


@inline
def _sum_at(row: int, column: int, side: int) -> int:
    """In sums[8 orders, 16 pairs, side, part, c[0:4]]; the imaginary part is 4 further on."""
    return 32 * (column >> 1) + 16 * (row >> 1) + 8 * side + 2 * (row & 1) + (column & 1)


@inline
def _by_lanes(sums: Reals, values: Complexes, modes: Complexes) -> None:
    """Add a round's share, with plain arithmetic."""
    g, t, factors = (simt.thread() >> 2) & 7, simt.thread() & 3, local_complexes(4)
    for k in range(ROUND):
        for row in range(4):
            factors[row] = load(values, _MATRIX_ROW * k + 8 * row + g)
        for column in range(4):
            for side in range(2):
                mode = load(modes, _MODE_ROW * k + ORDERS * side + 4 * column + t)
                for row in range(4):
                    factor, at = factors[row].imag if side else factors[row].real, _sum_at(row, column, side)
                    sums[at] += factor * mode.real
                    sums[at + 4] += factor * mode.imag


def _by_tiles(multiply: Callable[..., None]) -> Callable[[Reals, Complexes, Complexes], None]:
    @inline
    def accumulate(sums: Reals, values: Complexes, modes: Complexes) -> None:
        """On tensor cores. A lane ends with columns 2t and 2t + 1, so those get orders t and t + 4."""
        g, t, factors = (simt.thread() >> 2) & 7, simt.thread() & 3, local_complexes(4)
        for quad in range(ROUND // 4):
            for row in range(4):
                factors[row] = load(values, _MATRIX_ROW * (4 * quad + t) + 8 * row + g)
            own = advance(modes, _MODE_ROW * (4 * quad + t) + (g >> 1) + 4 * (g & 1))
            for octet in range(2):
                for side in range(2):
                    mode = load(own, ORDERS * side + 8 * octet)
                    for half in range(2):
                        top, bottom = factors[2 * half], factors[2 * half + 1]
                        a = (top.imag, bottom.imag) if side else (top.real, bottom.real)
                        at = _sum_at(2 * half, 2 * octet, side)
                        multiply(advance(sums, at), a[0], a[1], mode.real)
                        multiply(advance(sums, at + 4), a[0], a[1], mode.imag)

    return accumulate


@inline
def _fetch(
    args: RingChange, values: Complexes, words: tuple[int, int], channel: int, m: int, held: Complexes
) -> tuple[float, float]:
    """Start a round's loads into `held`: the matrix, and then the modes. Gives their scales."""
    for index in range(_VALUES):
        held[index] = load(values, THREADS * index)
    for index in range(_SOURCES):
        at = _VALUES + 2 * index
        held[at], held[at + 1] = source_rows(args, source_of(words[index]), channel, m)
    return args.source_scales[source_of(words[0]).pair], args.source_scales[source_of(words[1]).pair]


@inline
def _stage(
    args: RingChange, buffer: Complexes, words: tuple[int, int], scales: tuple[float, float], held: Complexes
) -> None:
    for index in range(_VALUES):
        k, pair = divide(THREADS * index + simt.thread(), PAIRS)
        store(buffer, _MATRIX_ROW * k + pair, held[index])
    k, order = divide(simt.thread(), ORDERS)
    for index in range(_SOURCES):
        at, own = _VALUES + 2 * index, advance(buffer, _MODES + _MODE_ROW * (_SOURCES * k + index) + order)
        one, other = sides_from_rows(args, source_of(words[index]), scales[index], held[at], held[at + 1])
        store(own, 0, one)
        store(own, ORDERS, other)


@inline
def _store_sums(args: RingChange, sums: Reals, channel: int, first_pair: int, first_order: int) -> None:
    pairs = args.target.pairs
    for row in range(4):
        pair = min(first_pair + 8 * row, pairs.total)  # the first empty one stands for all
        limit, scale = pairs.limits[pair], args.target_scales[pair]
        modes = advance(args.target.modes, mode_index(pairs, channel, pair, first_order))
        for column in range(4):
            at = _sum_at(row, column, 0)
            sides = complex(sums[at], sums[at + 4]), complex(sums[at + 8], sums[at + 12])
            first, second = rows_from_sides(args, scale, sides[0], sides[1])
            if first_order + 8 * column <= limit:
                store_rows(args, advance(modes, 4 * column), first, second)


def change_rings(tile_product: str | None) -> Callable[[RingChange], None]:
    accumulate = _by_lanes if tile_product is None else _by_tiles(TILE_PRODUCTS[tile_product])
    held_count = _VALUES + _ROW_PARTS
    assert _SOURCES == 2

    def kernel(args: RingChange) -> None:
        """Neighbouring blocks take neighbouring tiles, which share most of their sources.

        Two shared buffers are used in turn. Loads run a round ahead of the products, and the sources'
        words another. The tables end with room for that.
        """
        rest, number = divide(simt.block(), args.matrix.tile_count)
        rest, order_tile = divide(rest, order_tiles(args.highest_order, ORDERS))
        channel, first_order = rest >> 1, 2 * ORDERS * order_tile + (rest & 1)
        tile = tile_at(args.matrix, number)
        if first_order > last_order(args, tile):
            return
        quarter, strip = divide(simt.thread() >> 5, _STRIPS)
        k, order = divide(simt.thread(), ORDERS)
        m, sums, held = first_order + 2 * order, local_reals(64), local_complexes(held_count)
        for index in range(64):
            sums[index] = 0.0
        entry = first_entry(args, channel, first_order) + tile.first
        values = advance(args.matrix.value_pairs, PAIRS * entry + simt.thread())
        listed = advance(args.matrix.sources, tile.first + _SOURCES * k)
        words, upcoming = (listed[0], listed[1]), (listed[ROUND], listed[ROUND + 1])
        scales = _fetch(args, values, words, channel, m, held)
        left, offset = narrow(tile.end - tile.first) if first_order <= tile.source_limit else 0, 0
        while left:
            buffer = advance(simt.shared_complexes(), offset)
            _stage(args, buffer, words, scales, held)
            left, offset = narrow(left - ROUND), narrow(_BUFFER - offset)
            values, listed = advance(values, ROUND * PAIRS), advance(listed, ROUND)
            words, upcoming = upcoming, (listed[ROUND], listed[ROUND + 1])
            if left:
                scales = _fetch(args, values, words, channel, m, held)
            simt.barrier()
            accumulate(sums, advance(buffer, 32 * strip), advance(buffer, _MODES + 16 * quarter))
        pair = PAIRS * number + 32 * strip + ((simt.thread() >> 2) & 7)
        _store_sums(args, sums, channel, pair, first_order + 2 * (16 * quarter + (simt.thread() & 3)))

    return kernel


def costs(backend: CudaBackend) -> Costs:
    return Costs(PAIRS, 2.5, 100.0, 3e8) if backend.single else Costs(PAIRS, 1.15, 30.0, 1.5e8)


def dense_rings(backend: CudaBackend) -> int:
    """Return up to how many rings a grid is resampled in θ by a dense matrix, and not by FFTs."""
    return int(backend.config.dense_rings)


def launch(backend: CudaBackend, args: RingChange) -> Launch:
    tile_product = backend.config.tile_product
    on_tensor_cores = tile_product.endswith("k4") and not backend.single
    kernel = backend.kernel(change_rings, tile_product if on_tensor_cores else None)
    tiles = 2 * order_tiles(args.highest_order, ORDERS) * args.matrix.tile_count
    bounds = Bounds(THREADS, (512 if backend.single else 256) // THREADS)
    shared_bytes = backend.complex_bytes * SHARED_COMPLEXES
    return backend.device.bind(kernel, args, bounds, tiles * args.channels, THREADS, shared_bytes)
