"""The spherical transforms.

    coefficients --[sweeps]--> amplitudes --[Legendre product]--> ring modes --[ring FFT]--> map

`inverse` is that chain, and `inverse_adjoint` its adjoint. `forward` is the adjoint with quadrature
weights, on finer rings where the grid needs them, and `forward_adjoint` is the adjoint of that.
Scattered points are interpolated from a map on oversampled rings.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numbasht._backends.base import Backend, Launch
from numbasht._backends.cuda.backend import CudaBackend
from numbasht._checks import flag, integer
from numbasht._geometry.points import Scattered
from numbasht._geometry.problem import Problem, Space, make_problem
from numbasht._geometry.rings import Floats
from numbasht._operators.base import FORWARD, Direction, Ends, Operator, Repeated
from numbasht._stages.coefficients import Coefficients
from numbasht._stages.dense_resampling import DenseResampler
from numbasht._stages.points import Interpolator
from numbasht._stages.resampling import Resampler
from numbasht._stages.rings import Rings
from numbasht._tables.taps import sharpening
from numbasht.kernels.binding import Memory
from numbasht.kernels.records import numbers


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
        self.interpolator: Interpolator | None = None
        if isinstance(grid := problem.grid, Scattered):
            self.interpolator, resampling = Interpolator(problem, grid, backend), sharpening(grid)
            own = Rings(self.coefficients, grid.rings, resampled=True)
            working = Rings(self.coefficients, resampling.target.colatitudes())
            self.unweighted = Route(own, working, None, Resampler(own, working, resampling))
        else:
            self.unweighted = Route(rings := Rings(self.coefficients, grid.rings), rings)

    @cached_property
    def weighted(self) -> Route:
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


@dataclass(frozen=True)
class Harmonic(Operator):
    """`window`, `curl` and `cut` are for the packed layout, and save passes over memory."""

    name = "harmonic"
    problem: Problem
    direction: Direction
    iterations: int = 0
    window: bool = (
        False  # whether an operand [..., l], which is never differentiated, multiplies the coefficients
    )
    curl: bool = True  # whether a spin field's coefficients have B as well as E
    cut: range = range(0)  # rings that count as zero
    slopes: tuple[int, int] = 0, 0  # at points: the orders of derivatives in θ and φ

    @classmethod
    def checked(
        cls,
        direction: Any,
        iter: Any = 0,
        window: Any = False,
        curl: Any = True,
        cut_start: Any = 0,
        cut_stop: Any = 0,
        slopes: Any = (0, 0),
        **arguments: Any,
    ) -> Harmonic:
        problem, direction = (
            make_problem(**arguments),
            Direction(*(flag("direction", each) for each in direction)),
        )
        iterations = integer("iter", iter, 0)
        if direction.weighted:
            problem.check_analysis()
        iterations = iterations if direction.weighted and not problem.grid.exact else 0
        stop = integer("cut_stop", cut_stop, 0, len(problem.grid.lengths))
        window, curl, cut = (
            flag("window", window),
            flag("curl", curl),
            range(integer("cut_start", cut_start, 0, stop), stop),
        )
        if (window or cut or not curl) and not problem.packed:
            raise ValueError("window, curl and a cut need the packed layout; got the 2d layout")
        in_theta, in_phi = (integer("slopes", each, 0) for each in slopes)
        if (window or cut) if isinstance(problem.grid, Scattered) else (in_theta or in_phi):
            raise ValueError("slopes are for points, and a window or a cut for rings")
        return cls(problem, direction, iterations, window, curl, cut, (in_theta, in_phi))

    @property
    def arguments(self) -> dict[str, Any]:
        own: dict[str, Any] = {"direction": self.direction, "iter": self.iterations}
        own |= {"window": True} if self.window else {}
        own |= {} if self.curl else {"curl": False}
        own |= {"cut_start": self.cut.start, "cut_stop": self.cut.stop} if self.cut else {}
        own |= {"slopes": self.slopes} if any(self.slopes) else {}
        return own | self.problem.arguments

    @cached_property
    def _coefficients(self) -> Space:
        space = self.problem.coefficients
        return space if self.curl else replace(space, shape=(1, space.shape[-1]))

    @cached_property
    def operands(self) -> tuple[Space, ...]:  # type: ignore[override]
        if isinstance(grid := self.problem.grid, Scattered) and not grid.held:
            return tuple(Space(name, grid.shape, grid.split, "these points") for name in ("theta", "phi"))
        shape = *self._coefficients.shape[:-1], self.problem.L
        return (Space("window", shape, False, f"L={self.problem.L}"),) * self.window

    @cached_property
    def source(self) -> Space:
        return self.problem.maps if self.direction.analyses else self._coefficients

    @cached_property
    def target(self) -> Space:
        return self._coefficients if self.direction.analyses else self.problem.maps

    @property
    def skips_unseen(self) -> bool:  # type: ignore[override]
        return self.direction == FORWARD

    @property
    def transposed(self) -> Harmonic:
        return replace(self, direction=self.direction.transposed)

    @property
    def sloped(self) -> tuple[Harmonic, ...]:
        in_theta, in_phi = self.slopes
        orders = ((in_theta + 1, in_phi), (in_theta, in_phi + 1)) if len(self.operands) == 2 else ()
        return tuple(replace(self, slopes=each) for each in orders)

    @property
    def tables_key(self) -> Problem:
        return self.problem

    def make_tables(self, backend: Backend) -> SphereTables:
        return SphereTables(self.problem, backend)

    def _route(self, tables: SphereTables) -> Route:
        return tables.weighted if self.direction.weighted else tables.unweighted

    def _buffer_bytes(self, tables: SphereTables, maps: int) -> dict[str, int]:
        route, coefficients = self._route(tables), tables.coefficients.map_bytes * maps
        slabs = route.legendre.slabs(maps) if self.direction.analyses or self.iterations else 1
        sizes = {"amplitudes": coefficients * slabs, "modes": route.legendre.map_bytes * maps}
        if route.resampler:
            sizes["coarse modes"] = route.pixels.map_bytes * maps
        if self.iterations:
            sizes["first estimate"] = sizes["estimate"] = coefficients
        return sizes

    def workspace_bytes(self, tables: SphereTables, maps: int) -> int:
        problem, resampler = self.problem, self._route(tables).resampler
        others = (resampler.map_bytes if resampler else 0) + 8 * problem.maps.parts * problem.nest
        longest = max(int(problem.grid.lengths.max()), resampler.longest_line if resampler else 1)
        sizes = (
            len(tables.coefficients.table),
            maps * problem.signs,
            max(map(abs, problem.spins)),
            longest,
        )
        return (
            sum(self._buffer_bytes(tables, maps).values())
            + others * maps
            + tables.backend.scratch_bytes(*sizes)
            + (
                tables.interpolator.workspace_bytes(maps, self.direction.analyses)
                if tables.interpolator
                else 0
            )
        )

    def missing_table_bytes(self, tables: SphereTables) -> int:
        directions = (False, True) if self.iterations else (self.direction.analyses,)
        route = self._route(tables)
        of_points = tables.interpolator.missing_table_bytes() if tables.interpolator else 0
        return of_points + route.pixels.fft_table_bytes() + route.legendre.legendre_table_bytes(directions)

    def _refinement(self, tables: SphereTables, buffers: dict[str, Memory], maps: int) -> list[Launch]:
        """a += first - forward(inverse(a)), in which the ring FFTs cancel but for their aliasing.

        forward(inverse(·)) is its own adjoint, so the adjoint of `forward` refines in the same way.
        """
        coefficients, route, rings = tables.coefficients, self._route(tables), self._route(tables).legendre
        amplitudes, ring_modes = buffers["amplitudes"], buffers["modes"]
        first, estimate = buffers["first estimate"], buffers["estimate"]
        round_trip = [
            rings.legendre(amplitudes, ring_modes, rings.ones, maps, adjoint=False),
            *rings.alias(ring_modes, maps),
            rings.legendre(amplitudes, ring_modes, route.round_trip_scales, maps, adjoint=True),
            coefficients.sweep(amplitudes, amplitudes, maps, rings.slabs(maps), adjoint=True),
        ]

        def improve(current: Memory) -> list[Launch]:
            sweep = coefficients.sweep(current, amplitudes, maps, 1, adjoint=False)
            return [sweep, *round_trip, coefficients.refine(estimate, current, first, amplitudes, maps)]

        return [*improve(first), Repeated(tables.backend.fused(improve(estimate)), self.iterations - 1)]

    def launches(self, tables: SphereTables, ends: Ends) -> list[Launch]:
        source, target, maps, operands = ends
        coefficients, route, adjoint = tables.coefficients, self._route(tables), self.direction.analyses
        buffers = {
            name: tables.backend.workspace(name, size)
            for name, size in self._buffer_bytes(tables, maps).items()
        }
        amplitudes, ring_modes = buffers["amplitudes"], buffers["modes"]
        pixel_modes = buffers.get("coarse modes", ring_modes)
        # Refinement takes "first estimate" to "estimate", in either direction.
        before, after = buffers.get("first estimate", amplitudes), buffers.get("estimate", amplitudes)
        (flm, f), (outer, inner) = (
            ((target, source), (after, before)) if adjoint else ((source, target), (before, after))
        )
        pixels, to_points = f, []
        if interpolator := tables.interpolator:
            pixels = numbers(cells := tables.backend.workspace("cells", interpolator.cell_bytes * maps))
            to_points = interpolator.launches(cells, f, operands, self.slopes, maps, adjoint)
        stages = [
            [
                coefficients.pack(
                    flm,
                    outer,
                    maps,
                    adjoint,
                    self.direction.plain,
                    operands[0] if self.window else None,
                    self.curl,
                )
            ],
            self._refinement(tables, buffers, maps) if self.iterations else [],
            [
                coefficients.sweep(
                    inner, amplitudes, maps, route.legendre.slabs(maps) if adjoint else 1, adjoint
                )
            ],
            [route.legendre.legendre(amplitudes, ring_modes, route.scales, maps, adjoint)],
            route.resampler.launches(pixel_modes, ring_modes, maps, not adjoint) if route.resampler else [],
            route.pixels.fft(pixel_modes, pixels, maps, adjoint, self.skips_unseen, self.cut),
            to_points,
        ]
        return [launch for stage in (stages[::-1] if adjoint else stages) for launch in stage]
