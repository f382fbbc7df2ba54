"""The tables of the spherical transforms: which rings each direction passes through."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from numbasht._backends.base import Backend
from numbasht._backends.cuda.backend import CudaBackend
from numbasht._geometry.points import Scattered
from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Floats
from numbasht._stages.coefficients import Coefficients
from numbasht._stages.dense_resampling import DenseResampler
from numbasht._stages.points import Interpolator
from numbasht._stages.resampling import Resampler
from numbasht._stages.rings import Rings
from numbasht._tables.taps import sharpening
from numbasht.kernels.binding import Memory

_BANDS = 16  # one band's modes are then small beside the amplitudes, which cannot be split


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

    def over(self, rings: Rings) -> Route:
        return Route(rings, rings, self._weights)


class SphereTables:
    """One problem on one backend: the tables that its operators share."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem, self.backend = problem, backend
        self.coefficients = Coefficients(problem, backend)
        self._routes: dict[tuple[bool, bool], list[Route]] = {}
        self.interpolator: Interpolator | None = None
        if isinstance(grid := problem.grid, Scattered):
            self.interpolator, resampling = Interpolator(problem, grid, backend), sharpening(grid)
            own = Rings(self.coefficients, grid.rings, resampled=True)
            working = Rings(self.coefficients, resampling.target.colatitudes())
            self._unweighted = Route(own, working, None, Resampler(own, working, resampling))
        else:
            self._unweighted = Route(rings := Rings(self.coefficients, grid.rings), rings)

    def _weighted(self) -> Route:
        grid = self.problem.grid
        quadrature = grid.quadrature(self.problem.L)
        if quadrature.resampling is None:
            return Route(self._unweighted.pixels, self._unweighted.legendre, quadrature.weights)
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

    @cached_property
    def _bands(self) -> list[Rings]:
        rings = self.problem.grid.rings
        pairs = len(rings) - np.count_nonzero(rings.partners >= 0) // 2
        size = -(-pairs // _BANDS)
        return [
            Rings(self.coefficients, rings, band=slice(first, first + size))
            for first in range(0, pairs, size)
        ]

    def routes(self, weighted: bool, banded: bool) -> list[Route]:
        """One for the whole grid, or one for each band. A resampling needs all the rings at once."""
        if (weighted, False) not in self._routes:
            self._routes[weighted, False] = [self._weighted() if weighted else self._unweighted]
        if (weighted, banded) not in self._routes:
            (whole,) = self._routes[weighted, False]
            self._routes[weighted, banded] = (
                [whole] if whole.resampler else list(map(whole.over, self._bands))
            )
        return self._routes[weighted, banded]
