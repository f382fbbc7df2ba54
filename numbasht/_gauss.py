"""Gauss–Legendre nodes and weights."""

import numpy as np
from numpy.typing import NDArray


def gauss_legendre(n: int) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """cos θ, sin θ and weight of the n nodes, north first."""
    cos, weights = np.polynomial.legendre.leggauss(n)
    return cos[::-1], np.sqrt((1 - cos) * (1 + cos)), weights
