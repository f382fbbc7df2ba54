"""The quarter turn of `kernels/rotation/common.py` on a GPU.

A block is one warp, and owns a tile of 128 rows of one degree of one channel. A thread owns four of them,
32 apart, which therefore take the same part of each term. The lanes stage 32 pairs of steps at a time in
shared memory, so the inner loop makes two loads for 24 multiplications.
"""

from collections.abc import Callable

from numbasht._compiler import simt
from numbasht._compiler.cuda import Bounds
from numbasht._compiler.language import Complexes, advance, divide, inline, load, local_reals, store
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend
from numbasht.kernels.rotation.common import (
    SEED,
    QuarterTurn,
    degree_of,
    finish_row,
    scale_squared,
    shrinkage,
    starting_order,
    turning_point,
)

THREADS, ROWS = 32, 4
TILE = THREADS * ROWS
SHARED_BYTES = 16 * 3 * THREADS


@inline
def tiles_of(L: int) -> int:
    return (L + TILE - 1) // TILE


@inline
def _stage(args: QuarterTurn, staged: Complexes, channel: int, l: int, m: int) -> None:
    """For the steps from m and m - 1: their s², and the parts of their terms for even and for odd rows."""
    terms = degree_of(args.source, channel, l)
    upper, lower = load(terms, m), load(terms, m - 1)
    store(staged, 0, complex(scale_squared(args.source, l, m), scale_squared(args.source, l, m - 1)))
    store(staged, 1, complex(upper.real, lower.imag))
    store(staged, 2, complex(upper.imag, lower.real))


def quarter_turn(rescales: bool) -> Callable[[QuarterTurn], None]:
    seed = 1.0 if rescales else SEED

    def kernel(args: QuarterTurn) -> None:
        rest, tile = divide(simt.block(), tiles_of(args.source.L))
        from_top, channel = divide(rest, args.channels)
        l, lane, staged = args.source.L - 1 - from_top, simt.thread(), simt.shared_complexes()
        if TILE * tile > l:
            return
        first, own_parts = TILE * tile + lane, advance(staged, 1 + (lane & 1))
        previous, current = local_reals(ROWS), local_reals(ROWS)
        even, odd, twice_k = local_reals(ROWS), local_reals(ROWS), local_reals(ROWS)
        for r in range(ROWS):
            previous[r], current[r], even[r], odd[r] = 0.0, seed, 0.0, 0.0
            twice_k[r] = 2.0 * (first + THREADS * r)
        m, settled = starting_order(l, TILE * tile), int(turning_point(l, min(TILE * (tile + 1), l)))
        while m > 0:
            if m > 2 * lane:
                _stage(args, advance(staged, 3 * lane), channel, l, m - 2 * lane)
            simt.barrier()
            for pair in range(min(THREADS, (m + 1) >> 1)):
                squares, parts = load(staged, 3 * pair), load(own_parts, 3 * pair)
                for r in range(ROWS):
                    even[r] += parts.real * current[r]
                    previous[r] = squares.real * twice_k[r] * current[r] - previous[r]
                    odd[r] += parts.imag * previous[r]
                    current[r] = squares.imag * twice_k[r] * previous[r] - current[r]
                if rescales and m > settled:
                    for r in range(ROWS):
                        factor = shrinkage(current[r])
                        previous[r], current[r] = factor * previous[r], factor * current[r]
                        even[r], odd[r] = factor * even[r], factor * odd[r]
            simt.barrier()
            m -= 2 * THREADS
        for r in range(ROWS):
            if first + THREADS * r <= l:
                finish_row(
                    args, channel, l, first + THREADS * r, (previous[r], current[r]), (even[r], odd[r])
                )

    return kernel


def launch(backend: CudaBackend, args: QuarterTurn) -> Launch:
    L = args.source.L
    kernel = backend.kernel(quarter_turn, backend.single)
    blocks = L * tiles_of(L) * args.channels
    return backend.device.bind(kernel, args, Bounds(THREADS, 16), blocks, THREADS, SHARED_BYTES)
