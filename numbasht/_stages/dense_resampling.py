"""Resampling in θ by matrices, for GPUs. It also halves the rings that the Legendre product sees."""

from __future__ import annotations

from functools import cached_property

from numbasht._backends.base import Launch
from numbasht._backends.cuda.backend import CudaBackend
from numbasht._geometry.rings import Floats, Quadrature
from numbasht._stages.rings import Rings
from numbasht._tables.quadrature import in_fragments, quadrature_matrices, working_circle
from numbasht.kernels.binding import Kernel, Memory
from numbasht.kernels.cuda import resampling as kernels
from numbasht.kernels.cuda.compiler import Bounds


class DenseResampler:
    """Takes the modes on `coarse` to those on `working`, with the quadrature's weights applied."""

    map_bytes, longest_line = 0, 1

    def __init__(self, backend: CudaBackend, coarse: Rings, quadrature: Quadrature) -> None:
        self._backend, self._coarse, self._quadrature = backend, coarse, quadrature
        self._circle = working_circle(coarse.problem.L)
        self.working = Rings(coarse.coefficients, self._circle.colatitudes())
        self._uploaded: dict[bool, Memory] = {}

    @cached_property
    def _matrices(self) -> Floats:
        return quadrature_matrices(self._quadrature, self._circle, self._coarse.table, self.working.table)

    def launches(self, coarse_modes: Memory, working_modes: Memory, maps: int, adjoint: bool) -> list[Launch]:
        backend, problem = self._backend, self._coarse.problem
        sides = [self._coarse.holding(coarse_modes), self.working.holding(working_modes)]
        source, target = sides[::-1] if adjoint else sides
        rounds, tiles = (
            -(-source.pairs.total // kernels.SOURCE_PAIRS),
            -(-target.pairs.total // kernels.TARGET_PAIRS),
        )
        if adjoint not in self._uploaded:
            matrices = self._matrices.swapaxes(2, 3) if adjoint else self._matrices
            sizes = tiles * kernels.TARGET_PAIRS, (rounds + 1) * kernels.SOURCE_PAIRS
            self._uploaded[adjoint] = backend.upload(in_fragments(matrices, *sizes))
        order_tiles = problem.mmax // (2 * kernels.ORDERS) + 1
        spins = self._coarse.coefficients.spins
        args = kernels.Product(source, target, self._uploaded[adjoint], spins, rounds, tiles, order_tiles)
        kernel = Kernel(kernels.quadrature_product, (backend.config.tile_product,))
        blocks, threads = 2 * maps * problem.signs * order_tiles * tiles, kernels.THREADS
        return [
            backend.device.bind(
                kernel, args, Bounds(threads, 2), blocks, threads, kernels.shared_bytes(rounds)
            )
        ]
