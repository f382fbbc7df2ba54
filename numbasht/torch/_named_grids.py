"""torch-harmonics' grids, as tables of rings: on those, analysis is the plain weighted sum at any L."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import eval_legendre, roots_jacobi

from numbasht._geometry.gauss import gauss_legendre
from numbasht._geometry.grids import Tabulated
from numbasht._geometry.rings import Circle, Floats
from numbasht.grids import Grid

Nodes = tuple[Floats, Floats, Floats]  # cos θ, sin θ and weights that add up to 2, from north to south


def _clenshaw_curtis(n: int) -> Nodes:
    circle = Circle(2 * n - 2, False)
    rings = circle.colatitudes()
    return rings.cos, rings.sin, circle.sine_weights(n - 1)


def _lobatto(n: int) -> Nodes:
    cos = np.concatenate([[1.0], roots_jacobi(n - 2, 1, 1)[0][::-1] if n > 2 else [], [-1.0]])
    return cos, np.sqrt((1 - cos) * (1 + cos)), 2 / (n * (n - 1) * eval_legendre(n - 1, abs(cos)) ** 2)


def _trapezoidal(n: int) -> Nodes:
    """Despite its name in torch-harmonics, the equal steps are in cos θ."""
    steps, ring = n - 1, np.arange(n)
    sin = 2 * np.sqrt(ring * (steps - ring)) / steps
    return (steps - 2 * ring) / steps, sin, np.where(sin == 0, 1, 2) / steps


class Rule(NamedTuple):
    nodes: Callable[[int], Nodes]
    fewest_rings: int
    default_lmax: Callable[[int], int]


RULES = {
    "equiangular": Rule(_clenshaw_curtis, 2, lambda nlat: (nlat + 1) // 2),
    "legendre-gauss": Rule(gauss_legendre, 1, lambda nlat: nlat),
    "lobatto": Rule(_lobatto, 2, lambda nlat: nlat - 1),
    "equiangular-trapezoidal": Rule(_trapezoidal, 2, lambda nlat: (nlat + 1) // 2),
}


@lru_cache(32)
def named_grid(name: str, nlat: int, nlon: int) -> Grid:
    cos, sin, weights = RULES[name].nodes(nlat)
    weights = np.pi / nlon * (weights + weights[::-1])  # only exact mirror images share their work
    rows = np.column_stack([cos, sin, np.full(nlat, nlon), np.zeros(nlat), weights])
    return Grid._of(Tabulated.of(rows, flat=False))
