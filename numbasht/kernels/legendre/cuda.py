"""How a GPU cuts the Legendre product into blocks, and launches its two kernels."""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.cuda import Bounds
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend, Limits
from numbasht._geometry.rings import Integers
from numbasht.kernels.legendre import cuda_analysis, cuda_synthesis
from numbasht.kernels.legendre.common import Legendre
from numbasht.kernels.legendre.tables import Tiling

_WAKE_INTERVAL = 16  # In so many steps, no recurrence grows from below 2**-100 to more than 2**-28.
_MOST_SLABS_OF_FEW = 2  # On a few rings, reading a third would take longer than it saves.


class Blocks(NamedTuple):
    """The shape of a Legendre kernel's blocks."""

    warp_pairs: int  # the pairs of rings that a warp takes at once
    warps: int
    resident: int  # the blocks on a multiprocessor, which sets how many registers a thread may have
    column_sets: int = 1  # the sets of 8 columns that share a recurrence: 1, or in synthesis 2

    @property
    def pairs(self) -> int:
        return self.warp_pairs * self.warps


def slabs_to_fill(limits: Limits, analysis: Blocks, blocks: int) -> int:
    """Return a bound on `slabs` from the number of `blocks` of analysis alone, which the planner knows.

    The longest block takes three times the mean, so there should be three times as many as can be resident.
    """
    return -(-3 * limits.multiprocessors * analysis.resident // blocks)


def group_size(backend: CudaBackend) -> int:
    """Return how many orders share a recurrence."""
    return int(backend.config.group_size)


def _column_blocks(backend: CudaBackend, blocks: Blocks, groups: int, channels: int) -> int:
    """Return how many blocks it takes to cover the orders of all channels."""
    return groups * -(-channels * group_size(backend) // (8 * blocks.column_sets))


def _block_shape(backend: CudaBackend, adjoint: bool, few: bool) -> Blocks:
    """Return the shape for a direction, on a whole grid's rings or on a `few`."""
    config = backend.config
    blocks = (config.analysis_of_few if few else config.analysis) if adjoint else config.synthesis
    # A product in single precision takes 16 pairs, which a configuration made for double may not fill.
    return blocks._replace(warp_pairs=-(-blocks.warp_pairs // 16) * 16) if backend.single else blocks


def tiling(backend: CudaBackend, adjoint: bool, few: bool) -> Tiling:
    blocks = _block_shape(backend, adjoint, few)
    kernel = cuda_analysis if adjoint else cuda_synthesis
    lane_pairs = blocks.warp_pairs * kernel.STRETCHES // 32
    return Tiling(
        blocks.pairs, lane_pairs, kernel.STRETCHES, kernel.ROUND_STEPS, _WAKE_INTERVAL, backend.single
    )


def slabs(backend: CudaBackend, lengths: Integers, channels: int, few: bool) -> int:
    """Return how many separate sums analysis leaves, each over a share of the pairs.

    `lengths` is the work of each [group, tile]. There are enough slabs for the longest group to end with the
    rest, and no more, as the sweeps must read them all.
    """
    blocks = _block_shape(backend, adjoint=True, few=few)
    by_group = lengths.sum(axis=1)
    total = int(by_group.sum()) * _column_blocks(backend, blocks, 1, channels)
    wanted = -(-int(by_group.max()) * backend.limits.multiprocessors * blocks.resident // max(total, 1))
    tiles = -(-int(by_group.max()) // max(int(lengths.max()), 1))
    return max(1, min(int(backend.config.slabs), wanted, tiles, _MOST_SLABS_OF_FEW if few else tiles))


def launch(backend: CudaBackend, args: Legendre, adjoint: bool, few: bool) -> Launch:
    shape = _block_shape(backend, adjoint, few)
    product = backend.config.half_product if backend.single else backend.config.tile_product
    column_blocks = _column_blocks(backend, shape, args.groups.total, args.channels)
    if adjoint:
        kernel = backend.kernel(cuda_analysis.legendre_analysis, product, shape.warp_pairs, shape.warps)
        blocks = column_blocks * args.slabs
        buffer_size = cuda_analysis.buffer_size(shape.warps)
    else:
        kernel = backend.kernel(
            cuda_synthesis.legendre_synthesis, product, shape.warp_pairs, shape.warps, shape.column_sets
        )
        blocks = column_blocks * args.starts.tiles
        buffer_size = cuda_synthesis.buffer_size(backend.single, shape.column_sets)
    threads = 32 * shape.warps
    shared_bytes = 2 * backend.complex_bytes * buffer_size
    kernel_args = cuda_analysis.with_strides(args) if adjoint else args
    bounds = Bounds(threads, shape.resident)
    return backend.device.bind(kernel, kernel_args, bounds, blocks, threads, shared_bytes)
