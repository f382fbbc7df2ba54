"""Computes HEALPix's ring weights: the least change to equal ones that integrates polynomials in cos θ."""

from __future__ import annotations

import numpy as np

from numbasht._geometry.rings import Floats, Integers

# This is the highest degree that is integrated exactly, by nside. With it the weights are HEALPix's own.
EXACT_DEGREES = {
    2: 2, 4: 8, 8: 24, 16: 48, 32: 100, 64: 226, 128: 454, 256: 768,
    512: 1700, 1024: 3500, 2048: 6144, 4096: 12288, 8192: 24576,
}  # fmt: skip


def _even_cosines(cos: Floats, degree: int) -> Floats:
    """Return cos(k θ) for even k, as ``[k / 2, ring]``.

    These span the even polynomials, and on HEALPix's rings they are nearly orthogonal.
    """
    table = np.empty((degree // 2 + 1, cos.size))
    before, current = cos, np.ones_like(cos)
    for k in range(degree + 1):
        if k % 2 == 0:
            table[k // 2] = current
        before, current = current, 2 * cos * current - before
    return table


def _least_norm(matrix: Floats, target: Floats) -> Floats:
    """Return the shortest x with matrix @ x = target, by Craig's conjugate gradients.

    `einsum` keeps out of BLAS, whose sums depend on the number of threads.
    """
    solution, direction = np.zeros((2, matrix.shape[1]))
    residual = target
    misfit = np.sum(target**2)
    goal = 1e-28 * misfit
    momentum = 0.0
    while misfit > goal:
        direction = np.einsum("kr,k->r", matrix, residual) + momentum * direction
        step = misfit / np.sum(direction**2)
        solution += step * direction
        residual = residual - step * np.einsum("kr,r->k", matrix, direction)
        previous_misfit = misfit
        misfit = np.sum(residual**2)
        momentum = misfit / previous_misfit
    return solution


def ring_weights(cos: Floats, lengths: Integers) -> Floats:
    """Return the factor on each ring's pixel area, for the rings of an nside in `EXACT_DEGREES`."""
    nside = (cos.size + 1) // 4
    pixels = 2.0 * lengths[: 2 * nside]  # Each northern ring counts for its mirror image too.
    pixels[-1] /= 2
    cosines = _even_cosines(cos[: 2 * nside], EXACT_DEGREES[nside])
    integrals = pixels.sum() / (1 - (2.0 * np.arange(len(cosines))) ** 2)
    north = 1 + _least_norm(cosines, integrals - np.einsum("kr,r->k", cosines, pixels)) / pixels
    return np.concatenate([north, north[-2::-1]])
