"""The product with Wigner's Δ on a GPU. `common.py` gives the recurrence that makes its rows.

A block is one warp, and takes a tile of 128 rows of one degree of one channel. Each thread runs the
recurrences of four rows in its registers, and sums their products with the coefficients as it goes. Its rows
are 32 apart, so they have one parity, and take the same part, real or imaginary, of each coefficient.

All the rows need the same factors and coefficients. So the lanes load those of 64 orders into shared memory
together, and the inner loop then makes two loads for 24 multiplications.
"""

from collections.abc import Callable

from numbasht._compiler import simt
from numbasht._compiler.cuda import Bounds
from numbasht._compiler.language import Complexes, advance, divide, inline, load, local_reals, store
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend
from numbasht.kernels.rotation.common import (
    SEED,
    DeltaProduct,
    finish_row,
    orders_of_degree,
    rescaling,
    scale_squared,
    starting_order,
    turning_point,
)

THREADS = 32
ROWS_PER_THREAD = 4
TILE_ROWS = THREADS * ROWS_PER_THREAD
SHARED_BYTES = 16 * 3 * THREADS  # complex [pair of orders, 3], which `_share_two_orders` fills


@inline
def _tile_count(L: int) -> int:
    return (L + TILE_ROWS - 1) // TILE_ROWS


@inline
def _share_two_orders(args: DeltaProduct, target: Complexes, channel: int, l: int, m: int) -> None:
    """Store three pairs of numbers for the orders m and m - 1.

    The first is their s². The second is the parts of their coefficients that an even row takes, and the
    third is those that an odd row takes.
    """
    coefficients = orders_of_degree(args.source, channel, l)
    upper, lower = load(coefficients, m), load(coefficients, m - 1)
    store(target, 0, complex(scale_squared(args.source, l, m), scale_squared(args.source, l, m - 1)))
    store(target, 1, complex(upper.real, lower.imag))
    store(target, 2, complex(upper.imag, lower.real))


def delta_product(rescales: bool) -> Callable[[DeltaProduct], None]:
    """Return the kernel. Single precision needs `rescales`, as a row outgrows its range."""
    seed = 1.0 if rescales else SEED

    def kernel(args: DeltaProduct) -> None:
        degree_and_channel, tile = divide(simt.block(), _tile_count(args.source.L))
        degrees_from_top, channel = divide(degree_and_channel, args.channels)  # the longest come first
        l = args.source.L - 1 - degrees_from_top
        lane = simt.thread()
        shared = simt.shared_complexes()
        if TILE_ROWS * tile > l:
            return
        first_row = TILE_ROWS * tile + lane
        shared_parts = advance(shared, 1 + (lane & 1))
        previous = local_reals(ROWS_PER_THREAD)  # q_(m+1)
        current = local_reals(ROWS_PER_THREAD)  # q_m
        even = local_reals(ROWS_PER_THREAD)  # the sum over even l + m
        odd = local_reals(ROWS_PER_THREAD)
        twice_k = local_reals(ROWS_PER_THREAD)
        for r in range(ROWS_PER_THREAD):
            previous[r], current[r] = 0.0, seed
            even[r], odd[r] = 0.0, 0.0
            twice_k[r] = 2.0 * (first_row + THREADS * r)

        m = starting_order(l, TILE_ROWS * tile)
        end_of_growth = int(turning_point(l, min(TILE_ROWS * (tile + 1), l)))
        while m > 0:
            if m > 2 * lane:
                _share_two_orders(args, advance(shared, 3 * lane), channel, l, m - 2 * lane)
            simt.barrier()
            for pair in range(min(THREADS, (m + 1) >> 1)):
                squares = load(shared, 3 * pair)
                parts = load(shared_parts, 3 * pair)
                for r in range(ROWS_PER_THREAD):
                    even[r] += parts.real * current[r]
                    previous[r] = squares.real * twice_k[r] * current[r] - previous[r]
                    odd[r] += parts.imag * previous[r]
                    current[r] = squares.imag * twice_k[r] * previous[r] - current[r]
                if rescales and m > end_of_growth:
                    for r in range(ROWS_PER_THREAD):
                        factor = rescaling(current[r])
                        previous[r], current[r] = factor * previous[r], factor * current[r]
                        even[r], odd[r] = factor * even[r], factor * odd[r]
            simt.barrier()
            m -= 2 * THREADS

        for r in range(ROWS_PER_THREAD):
            k = first_row + THREADS * r
            if k <= l:
                finish_row(args, channel, l, k, (previous[r], current[r]), (even[r], odd[r]))

    return kernel


def launch(backend: CudaBackend, args: DeltaProduct) -> Launch:
    L = args.source.L
    kernel = backend.kernel(delta_product, backend.single)
    blocks = L * _tile_count(L) * args.channels
    return backend.device.bind(kernel, args, Bounds(THREADS, 16), blocks, THREADS, SHARED_BYTES)
