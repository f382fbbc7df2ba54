"""The step length of `iter`, which is shortened on grids where the full step would diverge.

With M = forward(inverse(·)), a step of length s multiplies each eigenvector's share of the residual by
1 - s λ. So the residual cannot grow while s λ <= 2 for the largest eigenvalue λ of M. The step depends on
the grid, the band limit and `iter` alone, never on the map, so refinement stays linear.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Floats

_DAMPED_PRODUCT = 1.5  # s λ for a shortened step. It allows for an estimate of λ that is a quarter too low.
_LARGEST_UNDAMPED = 1.95  # Lanczos's estimate approaches λ from below.
_MOST_LANCZOS_STEPS = 30
_HEALPY_ITERATIONS = 3  # healpy's default, which is too few steps for a λ just above 2 to do harm
_LARGEST_MEASURED_NSIDE = 64  # From here on, λ passes 2 by at most 0.0002 up to lmax = 3.5 nside.
_UNLIKELY = 1e-4  # the chance that a random vector hides an eigenvector


def _shortened_step(largest_eigenvalue: float) -> float:
    """Keep two digits, so that rounding errors in the eigenvalue do not reach the results."""
    return float(f"{_DAMPED_PRODUCT / largest_eigenvalue:.2g}")


def is_borderline(problem: Problem, iterations: int) -> bool:
    """Return whether λ on HEALPix must be measured, as it may be far enough above 2 for `iter` to diverge."""
    nside = problem.grid.nside
    assert nside is not None
    is_near_two = 3 * nside <= problem.L - 1 <= 3.5 * nside
    return is_near_two and nside <= _LARGEST_MEASURED_NSIDE and iterations > _HEALPY_ITERATIONS


def healpix_step(problem: Problem) -> float:
    """Return healpy's step up to lmax = 3.5 nside, where λ reaches 2, and a shorter one beyond.

    λ tends to the diagonal of M, which is L² / 4π times a pixel's weight. Adding 2.5 nside to L makes
    that a bound, as measured for spins from 0 to 0.6 L.
    """
    nside = problem.grid.nside
    assert nside is not None
    lmax = problem.L - 1
    if lmax <= 3.5 * nside:
        return 1.0
    pixel_weight = problem.grid.quadrature(problem.L).weights.max()
    return _shortened_step(pixel_weight * (problem.L + 2.5 * nside) ** 2 / (4 * np.pi))


def measured_step(multiply: Callable[[Floats], Floats], size: int, borderline: bool = False) -> float:
    """Find the step by Lanczos's method. `multiply` applies M, as a symmetric matrix, to `size` numbers.

    The Lanczos polynomial of M has norm 1 on the random start. Once it is huge at the limit for a full step,
    an eigenvector beyond the limit could only be hidden in that start by an unlikely chance. On a grid that
    resolves the band limit, this takes a few products. A `borderline` step is shortened only if λ is seen to
    pass 2, so that healpy's numbers stay wherever they are stable. That takes a closer look.
    """
    from scipy.linalg import eigvalsh_tridiagonal

    limit = 2 + 1e-9 if borderline else _LARGEST_UNDAMPED
    vector = np.random.default_rng(0).standard_normal(size)
    vector /= math.sqrt(np.sum(vector**2))
    previous = np.zeros(size)
    diagonal: list[float] = []
    beside_diagonal = [0.0]
    polynomial, previous_polynomial = 1.0, 0.0
    for _ in range(_MOST_LANCZOS_STEPS * (3 if borderline else 1)):
        product = multiply(vector) - beside_diagonal[-1] * previous
        diagonal.append(float(np.sum(vector * product)))
        product -= diagonal[-1] * vector
        norm = math.sqrt(np.sum(product**2))
        largest = eigvalsh_tridiagonal(diagonal, beside_diagonal[1:])[-1]
        if norm <= 1e-10 * largest:  # The vectors so far span every eigenvector that the start holds.
            break
        following = (limit - diagonal[-1]) * polynomial - beside_diagonal[-1] * previous_polynomial
        previous_polynomial, polynomial = polynomial, following / norm
        if largest <= limit and polynomial * _UNLIKELY > math.sqrt(size):
            break
        beside_diagonal.append(norm)
        previous, vector = vector, product / norm
    return 1.0 if largest <= limit else _shortened_step(largest)
