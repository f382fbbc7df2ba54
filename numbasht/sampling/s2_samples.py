"""Sample positions, shapes and coefficient layouts on the sphere.

`sampling` is one of "mw", "mwss", "dh", "gl" and "healpix", in any letter case. HEALPix needs `nside`;
the others need the band limit `L`, which is one more than the highest degree.

The layout conversions take NumPy, CuPy, PyTorch and JAX arrays with any leading axes. Each returns a new
array of the same kind on the same device: complex64 from single precision, and otherwise complex128.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numbasht._checks import MAX_NSIDE, angle, choice, flag, integer
from numbasht._geometry.rings import Floats, Integers
from numbasht._geometry.samplings import make_grid
from numbasht._memo import memoised
from numbasht.healpy import ang2pix
from numbasht.sampling._arguments import band_limit, grid_arguments, real_numbers
from numbasht.sampling._layouts import (
    elm2ind,
    flm_1d_to_2d,
    flm_2d_to_1d,
    flm_2d_to_hp,
    flm_hp_to_2d,
    flm_shape,
    hp_getidx,
    ind2elm,
    lm2lm_hp,
    ncoeff,
)

__all__ = [
    "elm2ind",
    "f_shape",
    "flm_1d_to_2d",
    "flm_2d_to_1d",
    "flm_2d_to_hp",
    "flm_hp_to_2d",
    "flm_shape",
    "ftm_shape",
    "hp_ang2pix",
    "hp_getidx",
    "ind2elm",
    "lm2lm_hp",
    "ncoeff",
    "nphi_equiang",
    "nphi_equitorial_band",
    "nphi_ring",
    "ntheta",
    "ntheta_extension",
    "p2phi_equiang",
    "p2phi_ring",
    "phis_equiang",
    "phis_ring",
    "ring_phase_shift_hp",
    "t2theta",
    "thetas",
]


def f_shape(L: int | None = None, sampling: str = "mw", nside: int | None = None) -> tuple[int, ...]:
    """Return the shape of a map: (ntheta, nphi), or (12 nside²,) on HEALPix.

    Examples
    --------
    >>> f_shape(4), f_shape(sampling="healpix", nside=2)
    ((4, 7), (48,))
    """
    return make_grid(*grid_arguments(sampling, L, nside)).shape


def ntheta(L: int | None = None, sampling: str = "mw", nside: int | None = None) -> int:
    """Return the number of rings.

    Examples
    --------
    >>> ntheta(4, "dh"), ntheta(sampling="healpix", nside=2)
    (8, 7)
    """
    return len(make_grid(*grid_arguments(sampling, L, nside)).rings)


def thetas(L: int | None = None, sampling: str = "mw", nside: int | None = None) -> Floats:
    """Return the colatitude of each ring in radians, from north to south.

    Examples
    --------
    >>> np.degrees(thetas(3))
    array([ 36., 108., 180.])
    """
    return make_grid(*grid_arguments(sampling, L, nside)).thetas


def t2theta(t: int | Integers, L: int | None = None, sampling: str = "mw", nside: int | None = None) -> Any:
    """Return the colatitude of ring `t`, or of an array of rings: ``thetas(L, sampling, nside)[t]``.

    Examples
    --------
    >>> print(np.degrees(t2theta(1, L=3)))
    108.0
    """
    colatitudes = thetas(L, sampling, nside)
    rings = real_numbers("t", t)
    if not np.isin(rings, np.arange(len(colatitudes))).all():
        raise ValueError(f"t must hold whole numbers from 0 to {len(colatitudes) - 1}; got {t}")
    return colatitudes[rings.astype(int)]


def ntheta_extension(L: int, sampling: str = "mw") -> int:
    """Return the number of points round a whole meridian, on "mw" or "mwss".

    Examples
    --------
    >>> ntheta_extension(4), ntheta_extension(4, "mwss")
    (7, 8)
    """
    return nphi_equiang(L, choice("sampling", sampling, ("mw", "mwss")))


def ftm_shape(L: int, sampling: str = "mw", nside: int | None = None) -> tuple[int, int]:
    """Return the shape in which s2fft holds ring modes: a row for each ring, and 2L - 1 or 2L columns.

    Examples
    --------
    >>> ftm_shape(4), ftm_shape(4, "healpix", nside=2)
    ((4, 7), (7, 8))
    """
    shape = f_shape(L, sampling, nside)
    return ntheta(L, sampling, nside), shape[1] if len(shape) == 2 else 2 * band_limit(L)


def nphi_equiang(L: int, sampling: str = "mw") -> int:
    """Return the number of samples on every ring. For HEALPix, see `nphi_ring`.

    Examples
    --------
    >>> nphi_equiang(4), nphi_equiang(4, "mwss")
    (7, 8)
    """
    shape = make_grid(sampling, band_limit(L), nside=1).shape
    if len(shape) == 1:
        raise ValueError(
            f"sampling must have rings of one length; got {sampling!r}: use nphi_ring or phis_ring"
        )
    return shape[1]


def phis_equiang(L: int, sampling: str = "mw") -> Floats:
    """Return the longitudes on every ring, in radians. For HEALPix, see `phis_ring`.

    Examples
    --------
    >>> np.degrees(phis_equiang(2, "mwss"))
    array([  0.,  90., 180., 270.])
    """
    return _longitudes(nphi_equiang(L, sampling), shifted=False)


def p2phi_equiang(L: int, p: int | Integers, sampling: str = "mw") -> Any:
    """Return the longitude of sample `p` on every ring, or of an array of samples.

    Examples
    --------
    >>> print(np.degrees(p2phi_equiang(2, 1, "mwss")))
    90.0
    """
    return _longitudes(nphi_equiang(L, sampling), False, real_numbers("p", p))


def nphi_equitorial_band(nside: int) -> int:
    """Return the number of pixels on HEALPix's longest rings. The spelling is s2fft's.

    Examples
    --------
    >>> nphi_equitorial_band(2)
    8
    """
    return 4 * integer("nside", nside, 1, MAX_NSIDE)


def nphi_ring(t: int, nside: int | None = None) -> int:
    """Return the number of pixels on HEALPix ring `t`, which counts from 0 in the north.

    Examples
    --------
    >>> [nphi_ring(t, nside=2) for t in range(7)]
    [4, 8, 8, 8, 8, 8, 4]
    """
    return _healpix_ring(t, nside)[0]


def phis_ring(t: int, nside: int) -> Floats:
    """Return the longitudes in radians on HEALPix ring `t`, which counts from 0 in the north.

    Examples
    --------
    >>> np.degrees(phis_ring(0, nside=2))
    array([ 45., 135., 225., 315.])
    """
    return _longitudes(*_healpix_ring(t, nside))


def p2phi_ring(t: int, p: int | Integers, nside: int) -> Any:
    """Return the longitude of pixel `p` on HEALPix ring `t`, or of an array of pixels.

    Examples
    --------
    >>> print(np.degrees(p2phi_ring(0, 1, nside=2)))
    135.0
    """
    return _longitudes(*_healpix_ring(t, nside), real_numbers("p", p))


def ring_phase_shift_hp(L: int, t: int, nside: int, forward: bool = False, reality: bool = False) -> Any:
    """Return exp(imφ) at the first pixel of HEALPix ring `t`, or with `forward` its conjugate.

    The orders run up to L - 1, from 0 with `reality` and otherwise from 1 - L.

    Examples
    --------
    >>> np.angle(ring_phase_shift_hp(2, 0, nside=2), deg=True).round(12)
    array([-45.,   0.,  45.])
    """
    L = band_limit(L)
    m = np.arange(0 if flag("reality", reality) else 1 - L, L)
    return np.exp((-1j if flag("forward", forward) else 1j) * m * p2phi_ring(t, 0, nside))


def hp_ang2pix(nside: int, theta: float, phi: float) -> int:
    """Return the HEALPix pixel, in RING order, that holds one point.

    For arrays, use `numbasht.healpy.ang2pix`.

    Examples
    --------
    >>> hp_ang2pix(2, 0.1, 2.0)
    1
    """
    nside = integer("nside", nside, 1, MAX_NSIDE)
    theta = angle("theta", theta)
    if not 0 <= theta <= math.pi:
        raise ValueError(f"theta must be from 0 to π; got {theta}")
    return int(ang2pix(nside, theta, angle("phi", phi)))


def _longitudes(count: int, shifted: bool, samples: Floats | None = None) -> Floats:
    return np.pi * (2.0 * (np.arange(count) if samples is None else samples) + shifted) / count


# Scripts ask about one ring after another, so the last grid is kept.
_last_grid = memoised(1)(make_grid)


def _healpix_ring(t: int, nside: int | None) -> tuple[int, bool]:
    """Return the length of a ring, and whether its first pixel lies half a step from longitude 0."""
    grid = _last_grid("healpix", 1, integer("nside", nside, 1, MAX_NSIDE))
    t = integer("t", t, 0, len(grid.rings) - 1)
    return int(grid.lengths[t]), bool(grid.shifted[t])
