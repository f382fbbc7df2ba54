"""The tables of the spherical transforms, and the choice of the rings that each direction passes through."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property, partial

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.points import Scattered
from numbasht._geometry.problem import Problem
from numbasht._geometry.rectangular import Equiangular
from numbasht._geometry.rings import Colatitudes, Floats
from numbasht._operators.round_trips import RoundTrip, WorkingRoundTrip, on_few_rings
from numbasht.kernels.legendre import Rings
from numbasht.kernels.points import Interpolator
from numbasht.kernels.points.tables import sharpening
from numbasht.kernels.ring_change import Changer, change_costs, dense_rings
from numbasht.kernels.ring_change.resampling import Resampler
from numbasht.kernels.ring_change.tables import quadrature_matrices, working_circle
from numbasht.kernels.ring_change.working_rings import WorkingRings, cheapest, legendre_cost
from numbasht.kernels.ring_fft import PixelRings
from numbasht.kernels.sweeps import Coefficients

_BANDS = 16  # One band's modes are then small beside the amplitudes, which cannot be split.
_FFT_COST = 150  # of one point of an FFT, in multiply-adds of the Legendre product
_FEW_RINGS_WORTH = 0.8  # `iter` takes its few rings if they cost less than this share of the whole grid.


class Route:
    """The sets of rings between a map and its amplitudes. Often all three are the same.

    `pixels` are the rings that hold the map. A `resampler` may lead from those to the rings that are `summed`
    with the quadrature's weights. A `changer` may lead on to fewer rings, for the `legendre` product.
    """

    def __init__(
        self,
        pixels: PixelRings,
        weights: Floats | None = None,
        resampler: Resampler | None = None,
        changer: Changer | None = None,
    ) -> None:
        self.pixels = pixels
        self._weights = weights
        self.resampler = resampler
        self.changer = changer
        self.summed = resampler.fine if resampler else pixels
        self.legendre = changer.working if changer else self.summed

    @cached_property
    def _scales(self) -> Memory:
        return self.summed.ones if self._weights is None else self.summed.scales(self._weights)

    def buffer_bytes(self, maps: int) -> dict[str, int]:
        """Return the size of each buffer of ring modes."""
        sizes = {"modes": self.summed.map_bytes * maps}
        if self.resampler:
            sizes["coarse modes"] = self.pixels.map_bytes * maps
        if self.changer:
            sizes["working modes"] = self.legendre.map_bytes * maps
        return sizes

    def missing_table_bytes(self, adjoint: bool) -> int:
        total = self.pixels.fft_table_bytes() + self.legendre.missing_start_bytes((adjoint,))
        return total + (self.changer.missing_table_bytes((adjoint,)) if self.changer else 0)

    def launches(
        self, amplitudes: Memory, buffers: dict[str, Memory], maps: int, adjoint: bool
    ) -> list[Launch]:
        """Return the launches from the amplitudes to the `pixels`' modes, or for the `adjoint`, back."""
        modes = buffers["modes"]
        if self.changer:
            working_modes = buffers["working modes"]
            stages = [
                self.legendre.product(amplitudes, working_modes, self.legendre.ones, maps, adjoint),
                [self.changer.launch(working_modes, modes, self._scales, maps, adjoint)],
            ]
        else:
            stages = [self.legendre.product(amplitudes, modes, self._scales, maps, adjoint)]
        if self.resampler:
            stages.append(self.resampler.launches(buffers["coarse modes"], modes, maps, not adjoint))
        return in_order(stages, adjoint)

    def round_trip(self) -> RoundTrip | WorkingRoundTrip:
        assert self._weights is not None
        grid = self.pixels.problem.grid
        ring_weights = self._weights * grid.lengths
        if self.changer:
            return WorkingRoundTrip(self.changer, ring_weights)
        return RoundTrip(self.legendre, ring_weights, grid.lengths, grid.phi0, "modes")


def in_order(stages: list[list[Launch]], adjoint: bool) -> list[Launch]:
    """Join stages that are listed in the order of synthesis. The `adjoint` runs them from last to first."""
    return [launch for stage in (reversed(stages) if adjoint else stages) for launch in stage]


class SphereTables:
    """The tables that the operators of one problem share on one backend. Each is built when first used."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem = problem
        self.backend = backend
        self.coefficients = Coefficients(problem, backend)
        self.groups = self.coefficients.groups
        grid = problem.grid
        self.interpolator = Interpolator(problem, grid, backend) if isinstance(grid, Scattered) else None
        self._routes: dict[tuple[bool, bool], list[Route]] = {}
        self._round_trips: dict[bool, Sequence[RoundTrip | WorkingRoundTrip]] = {}
        self._working_rings: dict[WorkingRings, Rings] = {}

    def routes(self, weighted: bool, banded: bool) -> list[Route]:
        """Return one route for the whole grid, or if memory is short, one for each band of its rings."""
        if (weighted, banded) not in self._routes:
            whole = self._weighted_route if weighted else self._unweighted_route
            self._routes[weighted, banded] = self._banded_routes(weighted) if banded else [whole()]
        return self._routes[weighted, banded]

    def round_trips(self, banded: bool) -> Sequence[RoundTrip | WorkingRoundTrip]:
        """Return the cheapest trips whose sum is forward(inverse(·)), or its excess over the identity."""
        if banded not in self._round_trips:
            routes = self.routes(True, banded)
            band_pairs = len(routes[0].legendre.table) if banded else None
            few = on_few_rings(self.groups, band_pairs, "working modes" if routes[0].changer else "modes")
            whole_work = sum(route.legendre.work() for route in routes)
            pays = few and sum(trip.rings.work() for trip in few) < _FEW_RINGS_WORTH * whole_work
            self._round_trips[banded] = few if pays else [route.round_trip() for route in routes]
        return self._round_trips[banded]

    @cached_property
    def _grid_rings(self) -> PixelRings:
        return PixelRings(self.groups, self.problem.grid.rings)

    @cached_property
    def _coarse_rings(self) -> PixelRings:
        """The grid's rings again, paired for routes on which the Legendre product never runs on them."""
        return PixelRings(self.groups, self.problem.grid.rings, resampled=True)

    @cached_property
    def _grid_changer(self) -> Changer | None:
        return self._changer(self._grid_rings, self.problem.grid.rings)

    @cached_property
    def _bands(self) -> list[PixelRings]:
        rings = self.problem.grid.rings
        pairs = len(rings) - np.count_nonzero(rings.partners >= 0) // 2
        size = -(-pairs // _BANDS)
        bands = [slice(first, first + size) for first in range(0, pairs, size)]
        return [PixelRings(self.groups, rings, band=band) for band in bands]

    def _changer(self, rings: Rings, colatitudes: Colatitudes, budget: float | None = None) -> Changer | None:
        """Return a change to `rings` from fewer working rings, if that is within the budget.

        By default the budget is the cost of the Legendre product on `rings` themselves.
        """
        budget = legendre_cost(self.problem, rings.table.sin) if budget is None else budget
        chosen = cheapest(self.problem, rings.table, change_costs(self.backend), budget)
        if chosen is None:
            return None
        if chosen not in self._working_rings:
            self._working_rings[chosen] = Rings(self.groups, chosen.colatitudes())
        couplings = partial(chosen.interpolation, colatitudes)
        return Changer(self._working_rings[chosen], rings, couplings, chosen.taps)

    def _unweighted_route(self) -> Route:
        problem = self.problem
        grid = problem.grid
        if isinstance(grid, Scattered):
            resampling = sharpening(grid)
            working = Rings(self.groups, resampling.target.colatitudes())
            return Route(self._coarse_rings, resampler=Resampler(self._coarse_rings, working, resampling))
        if isinstance(grid, Equiangular) and not grid.rings.mirrored:
            # These rings have no mirror images. From working rings that do, two real rings also share an FFT.
            saved = _FFT_COST * grid.size / 2 * problem.real
            budget = legendre_cost(problem, self._grid_rings.table.sin) + saved
            if changer := self._changer(self._coarse_rings, grid.rings, budget):
                return Route(self._coarse_rings, changer=changer)
        return Route(self._grid_rings, changer=self._grid_changer)

    def _weighted_route(self) -> Route:
        grid = self.problem.grid
        quadrature = grid.quadrature(self.problem.L)
        if quadrature.resampling is None:
            return Route(self._grid_rings, quadrature.weights, changer=self._grid_changer)
        coarse = self._coarse_rings
        if grid.rings.mirrored and len(grid.rings) <= dense_rings(self.backend):
            # The resampling and the weights together are one dense change of rings.
            circle = working_circle(self.problem.L)
            working = Rings(self.groups, circle.colatitudes())
            couplings = cache(partial(quadrature_matrices, quadrature, circle))
            return Route(coarse, changer=Changer(working, coarse, couplings, len(working.table)))
        fine = Rings(self.groups, quadrature.rings)
        resampler = Resampler(coarse, fine, quadrature.resampling)
        return Route(coarse, quadrature.weights, resampler, self._changer(fine, quadrature.rings))

    def _banded_routes(self, weighted: bool) -> list[Route]:
        """Save memory by doing without working rings, and by going in bands unless θ is resampled."""
        (whole,) = self.routes(weighted, False)
        quadrature = self.problem.grid.quadrature(self.problem.L) if weighted else None
        weights = quadrature.weights if quadrature else None
        if whole.resampler:
            return [Route(whole.pixels, weights, whole.resampler)]
        if quadrature and quadrature.resampling:
            return [whole]
        return [Route(band, weights) for band in self._bands]
