"""The tables of the spherical transforms: which rings each direction passes through."""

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

_BANDS = 16  # one band's modes are then small beside the amplitudes, which cannot be split
_FEW_RINGS_WORTH = 0.8  # the largest share of a round trip's work at which its few rings are used
_FFT_COST = 150  # of a line's point, in multiply-adds of the Legendre product


class Route:
    """The rings that an operator passes through.

    A `resampler` leads from those with the `pixels` to those that are `summed` with the weights, and a
    `changer` from these to the working rings of the `legendre` product. Without it, the two are the same.
    """

    def __init__(
        self,
        pixels: PixelRings,
        weights: Floats | None = None,
        resampler: Resampler | None = None,
        changer: Changer | None = None,
    ) -> None:
        self.pixels, self._weights, self.resampler, self.changer = pixels, weights, resampler, changer
        self.summed = resampler.fine if resampler else pixels
        self.legendre = changer.working if changer else self.summed

    @cached_property
    def scales(self) -> Memory:
        return self.summed.ones if self._weights is None else self.summed.scales(self._weights)

    def round_trip(self) -> RoundTrip | WorkingRoundTrip:
        assert self._weights is not None
        grid = self.pixels.problem.grid
        ring_weights = self._weights * grid.lengths
        if self.changer:
            return WorkingRoundTrip(self.changer, ring_weights)
        return RoundTrip(self.legendre, ring_weights, grid.lengths, grid.phi0, "modes")

    def buffer_bytes(self, maps: int) -> dict[str, int]:
        """Return the size of each buffer of ring modes."""
        sizes = {"modes": self.summed.map_bytes * maps}
        if self.resampler:
            sizes["coarse modes"] = self.pixels.map_bytes * maps
        if self.changer:
            sizes["working modes"] = self.legendre.map_bytes * maps
        return sizes

    def missing_table_bytes(self, adjoint: bool) -> int:
        total = self.pixels.fft_table_bytes() + self.legendre.legendre_table_bytes((adjoint,))
        return total + (self.changer.missing_table_bytes((adjoint,)) if self.changer else 0)

    def product(
        self, amplitudes: Memory, buffers: dict[str, Memory], scales: Memory, maps: int, adjoint: bool
    ) -> list[Launch]:
        """Between the amplitudes and the modes of the summed rings."""
        if self.changer is None:
            return self.legendre.legendre(amplitudes, buffers["modes"], scales, maps, adjoint)
        working = buffers["working modes"]
        product = self.legendre.legendre(amplitudes, working, self.legendre.ones, maps, adjoint)
        change = self.changer.launch(working, buffers["modes"], scales, maps, adjoint)
        return [change, *product] if adjoint else [*product, change]


class SphereTables:
    """One problem on one backend: the tables that its operators share."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem, self.backend = problem, backend
        self.coefficients = Coefficients(problem, backend)
        self.groups = self.coefficients.groups
        self._routes: dict[tuple[bool, bool], list[Route]] = {}
        self._round_trips: dict[bool, Sequence[RoundTrip | WorkingRoundTrip]] = {}
        self._working: dict[WorkingRings, Rings] = {}
        grid = problem.grid
        self.interpolator = Interpolator(problem, grid, backend) if isinstance(grid, Scattered) else None

    @cached_property
    def _own(self) -> PixelRings:
        return PixelRings(self.groups, self.problem.grid.rings)

    @cached_property
    def _coarse(self) -> PixelRings:
        """The same rings, where the Legendre product does not run on them."""
        return PixelRings(self.groups, self.problem.grid.rings, resampled=True)

    def _changer(self, rings: Rings, colatitudes: Colatitudes, budget: float | None = None) -> Changer | None:
        """To `rings` from fewer, if that costs less than `budget`: by default, their own Legendre product."""
        budget = legendre_cost(self.problem, rings.table.sin) if budget is None else budget
        if (chosen := cheapest(self.problem, rings.table, change_costs(self.backend), budget)) is None:
            return None
        if chosen not in self._working:
            self._working[chosen] = Rings(self.groups, chosen.colatitudes())
        working = self._working[chosen]
        matrix = partial(chosen.interpolation, colatitudes)
        return Changer(working, rings, matrix, chosen.taps)

    @cached_property
    def _own_changer(self) -> Changer | None:
        return self._changer(self._own, self.problem.grid.rings)

    def _unweighted(self) -> Route:
        problem, grid = self.problem, self.problem.grid
        if isinstance(grid, Scattered):
            resampling = sharpening(grid)
            working = Rings(self.groups, resampling.target.colatitudes())
            return Route(self._coarse, None, Resampler(self._coarse, working, resampling))
        if isinstance(grid, Equiangular) and not grid.rings.mirrored:
            # These have no mirror images. From working rings that do, two real rings also share an FFT.
            saved = _FFT_COST * grid.size / 2 * problem.real
            budget = legendre_cost(problem, self._own.table.sin) + saved
            if changer := self._changer(self._coarse, grid.rings, budget):
                return Route(self._coarse, changer=changer)
        return Route(self._own, changer=self._own_changer)

    def _weighted(self) -> Route:
        grid, backend = self.problem.grid, self.backend
        quadrature = grid.quadrature(self.problem.L)
        if quadrature.resampling is None:
            return Route(self._own, quadrature.weights, changer=self._own_changer)
        coarse = self._coarse
        if grid.rings.mirrored and len(grid.rings) <= dense_rings(backend):
            working = Rings(self.groups, (circle := working_circle(self.problem.L)).colatitudes())
            matrix = cache(partial(quadrature_matrices, quadrature, circle))
            return Route(coarse, changer=Changer(working, coarse, matrix, len(working.table)))
        fine = Rings(self.groups, quadrature.rings)
        resampler = Resampler(coarse, fine, quadrature.resampling)
        return Route(coarse, quadrature.weights, resampler, self._changer(fine, quadrature.rings))

    @cached_property
    def _bands(self) -> list[PixelRings]:
        rings = self.problem.grid.rings
        pairs = len(rings) - np.count_nonzero(rings.partners >= 0) // 2
        size = -(-pairs // _BANDS)
        return [
            PixelRings(self.groups, rings, band=slice(first, first + size)) for first in range(0, pairs, size)
        ]

    def _leaner(self, weighted: bool) -> list[Route]:
        """With no working rings. A resampling needs all the rings at once."""
        (whole,) = self.routes(weighted, False)
        quadrature = self.problem.grid.quadrature(self.problem.L) if weighted else None
        weights = quadrature.weights if quadrature else None
        if whole.resampler:
            return [Route(whole.pixels, weights, whole.resampler)]
        return (
            [whole]
            if quadrature and quadrature.resampling
            else [Route(band, weights) for band in self._bands]
        )

    def routes(self, weighted: bool, banded: bool) -> list[Route]:
        """One for the whole grid, or one for each band."""
        if (weighted, banded) not in self._routes:
            whole = self._weighted if weighted else self._unweighted
            self._routes[weighted, banded] = self._leaner(weighted) if banded else [whole()]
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
