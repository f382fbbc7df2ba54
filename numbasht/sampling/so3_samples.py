"""Shapes and coefficient layouts on the rotation group.

`N` is the band limit in the third index: n runs from -(N - 1) to N - 1. Samplings and kinds of array
are those of `s2_samples`.
"""

from __future__ import annotations

from typing import Any

from numbasht._arrays.namespace import Array
from numbasht._geometry.rings import Integers
from numbasht.sampling import s2_samples
from numbasht.sampling._arguments import band_limit, coefficients

__all__ = [
    "elmn2ind",
    "f_shape",
    "flmn_1d_to_3d",
    "flmn_3d_to_1d",
    "flmn_shape",
    "flmn_shape_1d",
    "fnab_shape",
]


def f_shape(L: int, N: int, sampling: str = "mw", nside: int | None = None) -> tuple[int, ...]:
    """Return the shape of a signal: a map of the sphere in (β, α) for each of 2N - 1 angles γ.

    Examples
    --------
    >>> f_shape(4, 2), f_shape(4, 2, "healpix", nside=2)
    ((3, 4, 7), (3, 48))
    """
    return (2 * band_limit(N, "N") - 1, *s2_samples.f_shape(L, sampling, nside))


def flmn_shape(L: int, N: int) -> tuple[int, int, int]:
    """Return the shape of the 3-D layout, which holds (l, m, n) at ``flmn[N - 1 + n, l, L - 1 + m]``.

    Examples
    --------
    >>> flmn_shape(4, 2)
    (3, 4, 7)
    """
    return (2 * band_limit(N, "N") - 1, *s2_samples.flm_shape(L))


def flmn_shape_1d(L: int, N: int) -> int:
    """Return the length of the 1-D layout.

    Examples
    --------
    >>> flmn_shape_1d(4, 2)
    48
    """
    return flmn_shape(L, N)[0] * s2_samples.ncoeff(L)


def fnab_shape(L: int, N: int, sampling: str = "mw", nside: int | None = None) -> tuple[int, int, int]:
    """Return the shape that holds `s2_samples.ftm_shape` for each of the 2N - 1 values of n.

    Examples
    --------
    >>> fnab_shape(4, 2, "mwss")
    (3, 5, 8)
    """
    return (2 * band_limit(N, "N") - 1, *s2_samples.ftm_shape(L, sampling, nside))


def elmn2ind(el: int | Integers, m: int | Integers, n: int | Integers, L: int, N: int) -> Any:
    """Return the index of (`el`, `m`, `n`) in the 1-D layout. Any of the three may be an array.

    Examples
    --------
    >>> elmn2ind(2, -1, 0, L=4, N=2)
    21
    """
    return (band_limit(N, "N") - 1 + n) * s2_samples.ncoeff(L) + s2_samples.elm2ind(el, m)


def flmn_3d_to_1d(flmn_3d: Array, L: int, N: int) -> Array:
    """Convert coefficients from the 3-D layout to the 1-D one.

    Parameters
    ----------
    flmn_3d : array, shape (..., 2N - 1, L, 2L - 1)
        Entries with abs(m) > l are ignored.
    L, N : int
        The band limits.

    Returns
    -------
    array, shape (..., (2N - 1) L²)
        With (l, m, n) at index (N - 1 + n) L² + l² + l + m.

    Examples
    --------
    >>> import numpy as np
    >>> flmn_3d_to_1d(np.ones((3, 4, 7)), L=4, N=2).shape
    (48,)
    """
    slices = s2_samples.flm_2d_to_1d(coefficients("flmn_3d", flmn_3d, flmn_shape(L, N)), L)
    *batch, count, size = slices.shape
    return slices.reshape((*batch, count * size))


def flmn_1d_to_3d(flmn_1d: Array, L: int, N: int) -> Array:
    """Convert coefficients from the 1-D layout to the 3-D one.

    Parameters
    ----------
    flmn_1d : array, shape (..., (2N - 1) L²)
        With (l, m, n) at index (N - 1 + n) L² + l² + l + m.
    L, N : int
        The band limits.

    Returns
    -------
    array, shape (..., 2N - 1, L, 2L - 1)
        Zero where abs(m) > l.

    Examples
    --------
    >>> import numpy as np
    >>> flmn_1d_to_3d(np.ones(48), L=4, N=2).shape
    (3, 4, 7)
    """
    count = flmn_shape(L, N)[0]
    size = s2_samples.ncoeff(L)
    flmn_1d = coefficients("flmn_1d", flmn_1d, (count * size,))
    return s2_samples.flm_1d_to_2d(flmn_1d.reshape((*flmn_1d.shape[:-1], count, size)), L)
