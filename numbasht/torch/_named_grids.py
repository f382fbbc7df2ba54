"""torch-harmonics' named grids, as tables of rings, on which analysis is the plain weighted sum at any L."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import eval_legendre, roots_jacobi

from numbasht._geometry.gauss import gauss_legendre
from numbasht._geometry.grids import Tabulated
from numbasht._geometry.rings import Circle, Floats
from numbasht._memo import memoised
from numbasht.grids import Grid

# These are cos θ, sin θ and weights that add up to 2, from north to south.
Nodes = tuple[Floats, Floats, Floats]


def _clenshaw_curtis(n: int) -> Nodes:
    circle = Circle(2 * n - 2, False)
    rings = circle.colatitudes()
    return rings.cos, rings.sin, circle.sine_weights(n - 1)


def _lobatto(n: int) -> Nodes:
    cos = np.concatenate([[1.0], roots_jacobi(n - 2, 1, 1)[0][::-1] if n > 2 else [], [-1.0]])
    return cos, np.sqrt((1 - cos) * (1 + cos)), 2 / (n * (n - 1) * eval_legendre(n - 1, abs(cos)) ** 2)


def _trapezoidal(n: int) -> Nodes:
    """Return nodes at equal steps in cos θ, though torch-harmonics calls this grid equiangular."""
    steps = n - 1
    ring = np.arange(n)
    sin = 2 * np.sqrt(ring * (steps - ring)) / steps
    return (steps - 2 * ring) / steps, sin, np.where(sin == 0, 1, 2) / steps


class Rule(NamedTuple):
    """A quadrature rule. Both of its functions take the number of rings."""

    nodes: Callable[[int], Nodes]
    fewest_rings: int
    default_lmax: Callable[[int], int]


RULES = {
    "equiangular": Rule(_clenshaw_curtis, 2, lambda nlat: (nlat + 1) // 2),
    "legendre-gauss": Rule(gauss_legendre, 1, lambda nlat: nlat),
    "lobatto": Rule(_lobatto, 2, lambda nlat: nlat - 1),
    "equiangular-trapezoidal": Rule(_trapezoidal, 2, lambda nlat: (nlat + 1) // 2),
}


@memoised(32)
def named_grid(name: str, nlat: int, nlon: int) -> Grid:
    cos, sin, weights = RULES[name].nodes(nlat)
    # Only rings that are exact mirror images share their work, so the weights are made symmetric.
    weights = np.pi / nlon * (weights + weights[::-1])
    rows = np.column_stack([cos, sin, np.full(nlat, nlon), np.zeros(nlat), weights])
    return Grid._of(Tabulated.of(rows, flat=False))
