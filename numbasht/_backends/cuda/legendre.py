"""The launches of the GPU's Legendre product."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numbasht._backends.base import Launch
from numbasht._backends.cuda.config import slabs_to_fill
from numbasht._tables.pairs import Tiling
from numbasht.kernels.cuda import legendre
from numbasht.kernels.cuda.compiler import Bounds
from numbasht.kernels.records import Legendre

if TYPE_CHECKING:
    from numbasht._backends.cuda.backend import CudaBackend


def tiling(backend: CudaBackend, adjoint: bool) -> Tiling:
    blocks = backend.config.analysis if adjoint else backend.config.synthesis
    stretches = legendre.ANALYSIS_STRETCHES if adjoint else legendre.SYNTHESIS_STRETCHES
    return Tiling(blocks.pairs, blocks.warp_pairs, stretches, legendre.STEPS_AT_ONCE, legendre.STEPS_AT_ONCE)


def slabs(backend: CudaBackend, groups: int, pairs: int, channels: int) -> int:
    config = backend.config
    wanted = slabs_to_fill(backend.limits, config.analysis, backend.column_sets(groups, channels))
    return min(config.slabs, wanted, -(-pairs // config.analysis.pairs))


def launch(backend: CudaBackend, args: Legendre, adjoint: bool) -> Launch:
    config = backend.config
    shape, product = config.analysis if adjoint else config.synthesis, config.tile_product
    if adjoint:
        kernel = backend.kernel(legendre.legendre_analysis, product, shape.warp_pairs, shape.warps)
        parts, shared = args.slabs, legendre.analysis_shared_bytes(shape.warps)
    else:
        kernel = backend.kernel(legendre.legendre_synthesis, product, shape.warp_pairs)
        parts, shared = args.starts.tiles, 0
    blocks, threads = backend.column_sets(args.groups.total, args.channels) * parts, 32 * shape.warps
    return backend.device.bind(kernel, args, Bounds(threads, shape.resident), blocks, threads, shared)
