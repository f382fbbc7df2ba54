"""Weights for integrating a map over the sphere."""

from __future__ import annotations

import numpy as np

from numbasht._checks import integer
from numbasht._geometry.rings import Floats
from numbasht._geometry.samplings import make_grid
from numbasht.sampling._arguments import grid_arguments

__all__ = ["quad_weights", "quad_weights_transform"]


def quad_weights(
    L: int | None = None, sampling: str = "mw", spin: int = 0, nside: int | None = None
) -> Floats:
    """Return the weight of one pixel on each ring of a map.

    At spin 0, the weighted sum of a map of band limit `L` is its integral: exactly, except on HEALPix.

    Parameters
    ----------
    L : int, optional
        The band limit. Every sampling but HEALPix needs it.
    sampling : {"mw", "mwss", "dh", "gl", "healpix"}
    spin : int
        Matters only on "mw" and "mwss", and only whether it is odd.
    nside : int, optional
        The HEALPix resolution.

    Returns
    -------
    ndarray, shape (ntheta,)

    Examples
    --------
    >>> area = (quad_weights(4)[:, None] * np.ones((4, 7))).sum()
    >>> print(round(area / np.pi, 12))
    4.0
    """
    sampling, L, nside = grid_arguments(sampling, L, nside)
    odd = integer("spin", spin) % 2
    grid = make_grid(sampling, L, nside)
    quadrature = grid.quadrature(L)
    if quadrature.resampling is None:
        return quadrature.weights
    circle = quadrature.resampling.source
    weights = circle.sine_weights(L - 1)
    if odd:
        # Off the poles, a function that is odd in θ meets only the sin θ term of the measure.
        weights = np.where(circle.on_pole, weights, 2 * np.pi * grid.rings.sin / circle.points)
    return 2 * np.pi / grid.lengths * weights


def quad_weights_transform(L: int, sampling: str = "mwss", spin: int = 0, nside: int = 0) -> Floats:
    """Return the weight of one pixel on each ring that the forward transform sums over.

    These are `quad_weights`, except on "mw" and "mwss", whose maps are first interpolated to
    2L + 1 equally spaced rings from pole to pole.

    Parameters
    ----------
    L : int
        The band limit.
    sampling : {"mwss", "mw", "dh", "gl", "healpix"}
    spin : int
        These weights are the same for every spin.
    nside : int
        The HEALPix resolution.

    Returns
    -------
    ndarray
        One weight for each ring, from north to south.

    Examples
    --------
    >>> quad_weights_transform(4).shape, quad_weights_transform(4, "gl").shape
    ((9,), (4,))
    """
    integer("spin", spin)
    sampling, L, resolution = grid_arguments(sampling, L, nside or None)
    return make_grid(sampling, L, resolution).quadrature(L).weights
