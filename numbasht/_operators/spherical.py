"""The spherical transforms.

    coefficients --[sweeps]--> weights --[Legendre product]--> ring modes --[ring FFT]--> map

`inverse` is that chain, and `inverse_adjoint` its adjoint. `forward` is the adjoint with quadrature
weights, on finer rings where the grid needs them, and `forward_adjoint` is the adjoint of that.
"""

from __future__ import annotations

from functools import cached_property

from numbasht._backends.base import Backend, Launch
from numbasht._backends.cuda.backend import CudaBackend
from numbasht._geometry.grids import Floats
from numbasht._geometry.problem import Problem
from numbasht._operators.base import Operator, Repeated
from numbasht._stages.coefficients import Coefficients
from numbasht._stages.dense_resampling import DenseResampler
from numbasht._stages.resampling import Resampler
from numbasht._stages.rings import Rings
from numbasht.kernels.binding import Memory
from numbasht.kernels.records import Numbers


class Route:
    """The rings that an operator passes through: those with the pixels, and those of the Legendre product."""

    def __init__(
        self,
        pixels: Rings,
        legendre: Rings,
        weights: Floats | None = None,
        resampler: Resampler | DenseResampler | None = None,
    ) -> None:
        self.pixels, self.legendre, self._weights, self.resampler = pixels, legendre, weights, resampler

    @cached_property
    def scales(self) -> Memory:
        return self.legendre.ones if self._weights is None else self.legendre.scales(self._weights)

    @cached_property
    def round_trip_scales(self) -> Memory:
        assert self._weights is not None
        return self.legendre.scales(self._weights * self.legendre.problem.grid.lengths)


class SphereTables:
    """One problem on one backend: the tables that its operators share."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem, self.backend = problem, backend
        self.coefficients = Coefficients(problem, backend)
        rings = Rings(self.coefficients, problem.grid.rings)
        self.unweighted = Route(rings, rings)

    @cached_property
    def weighted(self) -> Route:
        self.problem.check_analysis()
        grid = self.problem.grid
        quadrature = grid.quadrature(self.problem.L)
        if quadrature.resampling is None:
            return Route(self.unweighted.pixels, self.unweighted.legendre, quadrature.weights)
        coarse, backend = Rings(self.coefficients, grid.rings, resampled=True), self.backend
        if (
            isinstance(backend, CudaBackend)
            and grid.rings.mirrored
            and len(grid.rings) <= backend.config.dense_rings
        ):
            dense = DenseResampler(backend, coarse, quadrature)
            return Route(coarse, dense.working, None, dense)
        fine = Rings(self.coefficients, quadrature.rings)
        return Route(coarse, fine, quadrature.weights, Resampler(coarse, fine, quadrature.resampling))


class Transform(Operator):
    """`name` is one of the four in the module's docstring. `plain` is explained in `kernels/packing.py`."""

    def __init__(self, sphere: SphereTables, name: str, iterations: int = 0, plain: bool = False) -> None:
        problem = sphere.problem
        self.sphere, self._iterations = sphere, 0 if problem.grid.exact else iterations
        self._analyses, self._skip_unseen = (
            name in ("forward", "inverse_adjoint"),
            name == "forward" and not plain,
        )
        self._plain = plain
        self._route = sphere.weighted if name.startswith("forward") else sphere.unweighted
        spaces = (
            (problem.maps, problem.coefficients) if self._analyses else (problem.coefficients, problem.maps)
        )
        super().__init__(sphere.backend, (id(sphere), name, self._iterations, plain), *spaces)

    def _buffer_bytes(self, maps: int) -> dict[str, int]:
        route, coefficients = self._route, self.sphere.coefficients.map_bytes * maps
        slabs = route.legendre.slabs(maps) if self._analyses or self._iterations else 1
        sizes = {"weights": coefficients * slabs, "modes": route.legendre.map_bytes * maps}
        if route.resampler:
            sizes["coarse modes"] = route.pixels.map_bytes * maps
        if self._iterations:
            sizes["first estimate"] = sizes["estimate"] = coefficients
        return sizes

    def workspace_bytes(self, maps: int) -> int:
        problem, resampler = self.sphere.problem, self._route.resampler
        others = (resampler.map_bytes if resampler else 0) + 8 * problem.maps.parts * problem.nest
        longest = max(int(problem.grid.lengths.max()), resampler.longest_line if resampler else 1)
        sizes = (
            len(self.sphere.coefficients.table),
            maps * problem.signs,
            max(map(abs, problem.spins)),
            longest,
        )
        return sum(self._buffer_bytes(maps).values()) + others * maps + self.backend.scratch_bytes(*sizes)

    def missing_table_bytes(self) -> int:
        directions = (False, True) if self._iterations else (self._analyses,)
        return self._route.pixels.fft_table_bytes() + self._route.legendre.legendre_table_bytes(directions)

    def _refinement(self, buffers: dict[str, Memory], maps: int) -> list[Launch]:
        """a += first - forward(inverse(a)), in which the ring FFTs cancel but for their aliasing.

        forward(inverse(·)) is its own adjoint, so the adjoint of `forward` refines in the same way.
        """
        coefficients, route, rings = self.sphere.coefficients, self._route, self._route.legendre
        weights, ring_modes = buffers["weights"], buffers["modes"]
        first, estimate = buffers["first estimate"], buffers["estimate"]
        round_trip = [
            rings.legendre(weights, ring_modes, rings.ones, maps, adjoint=False),
            *rings.alias(ring_modes, maps),
            rings.legendre(weights, ring_modes, route.round_trip_scales, maps, adjoint=True),
            coefficients.sweep(weights, weights, maps, rings.slabs(maps), adjoint=True),
        ]

        def improve(current: Memory) -> list[Launch]:
            sweep = coefficients.sweep(current, weights, maps, 1, adjoint=False)
            return [sweep, *round_trip, coefficients.refine(estimate, current, first, weights, maps)]

        return [*improve(first), Repeated(self.backend.fused(improve(estimate)), self._iterations - 1)]

    def launches(self, source: Numbers, target: Numbers, maps: int) -> list[Launch]:
        coefficients, route, adjoint = self.sphere.coefficients, self._route, self._analyses
        buffers = {
            name: self.backend.workspace(name, size) for name, size in self._buffer_bytes(maps).items()
        }
        weights, ring_modes = buffers["weights"], buffers["modes"]
        pixel_modes = buffers.get("coarse modes", ring_modes)
        # Refinement takes "first estimate" to "estimate", in either direction.
        before, after = buffers.get("first estimate", weights), buffers.get("estimate", weights)
        (flm, f), (outer, inner) = (
            ((target, source), (after, before)) if adjoint else ((source, target), (before, after))
        )
        stages = [
            [coefficients.pack(flm, outer, maps, adjoint, self._plain)],
            self._refinement(buffers, maps) if self._iterations else [],
            [coefficients.sweep(inner, weights, maps, route.legendre.slabs(maps) if adjoint else 1, adjoint)],
            [route.legendre.legendre(weights, ring_modes, route.scales, maps, adjoint)],
            route.resampler.launches(pixel_modes, ring_modes, maps, not adjoint) if route.resampler else [],
            route.pixels.fft(pixel_modes, f, maps, adjoint, self._skip_unseen),
        ]
        return [launch for stage in (stages[::-1] if adjoint else stages) for launch in stage]
