"""The launches of the GPU's Legendre product."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numbasht._backends.base import Launch
from numbasht._backends.cuda.config import Blocks, slabs_to_fill
from numbasht._tables.pairs import Tiling
from numbasht.kernels.cuda import legendre
from numbasht.kernels.cuda.compiler import Bounds
from numbasht.kernels.records import Legendre

if TYPE_CHECKING:
    from numbasht._backends.cuda.backend import CudaBackend

_WAKE_INTERVAL = 16  # in so many steps no recurrence grows from below 2**-100 to more than 2**-28


def _blocks(backend: CudaBackend, adjoint: bool) -> Blocks:
    """A product in single precision takes 16 pairs, which a configuration made for double may not fill."""
    blocks = backend.config.analysis if adjoint else backend.config.synthesis
    return blocks._replace(warp_pairs=-(-blocks.warp_pairs // 16) * 16) if backend.single else blocks


def tiling(backend: CudaBackend, adjoint: bool) -> Tiling:
    blocks = _blocks(backend, adjoint)
    stretches, steps = (
        (legendre.ANALYSIS_STRETCHES, legendre.ANALYSIS_STEPS)
        if adjoint
        else (legendre.SYNTHESIS_STRETCHES, legendre.SYNTHESIS_STEPS)
    )
    lane_pairs = blocks.warp_pairs * stretches // 32
    return Tiling(blocks.pairs, lane_pairs, stretches, steps, _WAKE_INTERVAL, backend.single)


def slabs(backend: CudaBackend, groups: int, pairs: int, channels: int) -> int:
    blocks = _blocks(backend, True)
    wanted = slabs_to_fill(backend.limits, blocks, backend.column_sets(groups, channels))
    return min(backend.config.slabs, wanted, -(-pairs // blocks.pairs))


def launch(backend: CudaBackend, args: Legendre, adjoint: bool) -> Launch:
    config, shape, single = backend.config, _blocks(backend, adjoint), backend.single
    if adjoint:
        factory, parts = legendre.legendre_analysis, args.slabs
        buffer = legendre.analysis_buffer(single, shape.warps)
    else:
        factory, parts, buffer = (
            legendre.legendre_synthesis,
            args.starts.tiles,
            legendre.synthesis_buffer(single),
        )
    product = config.half_product if single else config.tile_product
    kernel = backend.kernel(factory, product, shape.warp_pairs, shape.warps)
    blocks, threads = backend.column_sets(args.groups.total, args.channels) * parts, 32 * shape.warps
    shared = 2 * backend.complex_bytes * buffer
    return backend.device.bind(kernel, args, Bounds(threads, shape.resident), blocks, threads, shared)
