"""Analysis, from HEALPix maps to coefficients: `map2alm`, `map2alm_spin` and `map2alm_lsq`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array
from numbasht._geometry.samplings import make_grid
from numbasht._memo import memoised
from numbasht._operators.base import FORWARD
from numbasht._runtime.call import constant_when_compiled
from numbasht.healpy._coefficients import analysis_limits
from numbasht.healpy._fitting import DEFAULT_MAXITER, least_squares
from numbasht.healpy._inputs import (
    as_list,
    as_maps,
    in_pixel_order,
    is_polarised,
    nside_of,
    real,
    truth,
    without_lone_field,
)
from numbasht.healpy._pixel_weights import pixel_weights
from numbasht.healpy._transforms import (
    Setting,
    checked_spin,
    make_setting,
    transform_fields,
    transform_on_one_device,
    transform_spin_field,
)


@memoised(64)
def _find_equatorial_rings(degrees: float, nside: int) -> tuple[int, int]:
    heights = make_grid("healpix", 1, nside).rings.cos
    edge = math.sin(math.radians(min(degrees, 90)))
    # Rings lie exactly at ±30°. healpy cuts the northern one and keeps the southern.
    return int(np.sum(heights > edge + 1e-14)), int(np.sum(heights > 1e-14 - edge))


@constant_when_compiled
def _equatorial_rings(degrees: float, nside: int) -> tuple[int, int]:
    """Return the start and stop of the rings that lie within `degrees` of the equator."""
    return _find_equatorial_rings(degrees, nside)


def analysis_setting(
    name: str,
    maps: Array,
    lmax: Any,
    mmax: Any,
    nest: Any,
    method: Any,
    precision: Any,
    iterations: Any = 0,
    use_weights: Any = False,
    use_pixel_weights: Any = False,
    datapath: Any = None,
    gal_cut: Any = 0,
) -> Setting:
    """Check the options of `map2alm`, for any function that analyses the argument `name`.

    This may take seconds to compute pixel weights, so callers check their other arguments first.
    """
    use_pixel_weights = truth("use_pixel_weights", use_pixel_weights)
    if use_pixel_weights:
        if truth("use_weights", use_weights):
            raise ValueError("use_weights=True needs use_pixel_weights=False, as each replaces the other")
        iterations = 0
    nside = nside_of(name, maps)
    triangle = analysis_limits(nside, lmax, mmax)
    setting = make_setting(nside, triangle, nest, method, precision, iterations, use_weights)
    is_uncut = gal_cut is None or (type(gal_cut) is int and gal_cut == 0)
    if not is_uncut and (cut_degrees := real("gal_cut", gal_cut, "deg")) > 0:
        setting = setting._replace(cut=_equatorial_rings(cut_degrees, nside))
    if use_pixel_weights:
        weights = pixel_weights(nside, datapath, setting.method, setting.single)
        setting = setting._replace(pixel_weights=weights)
    return setting


def map2alm(
    maps: Any,
    lmax: int | None = None,
    mmax: int | None = None,
    iter: int = 3,
    pol: bool = True,
    use_weights: bool = False,
    datapath: Any = None,
    gal_cut: float | None = 0,
    use_pixel_weights: bool = False,
    verbose: bool = True,
    *,
    nest: bool = False,
    method: str = "auto",
    precision: str = "double",
) -> Any:
    """Analyse HEALPix maps into coefficients. UNSEEN and masked pixels count as zero.

    Parameters
    ----------
    maps : array or list of arrays
        Real, as ``(npix,)``, ``(fields, npix)``, or a batch ``(..., fields, npix)``.
    lmax, mmax : int, optional
        The highest degree, by default ``3 * nside - 1``, and the highest order, by default `lmax`.
    iter : int
        The number of refinements. Each costs up to two more transforms, and none makes the residual larger.
    pol : bool
        Whether three fields are I, Q, U and give T, E, B. Otherwise any number are scalar fields.
    use_weights : bool
        Use ring weights, which are computed. nside must be a power of 2, from 2 to 8192.
    datapath : path, optional
        A folder of HEALPix's tables. If it has the pixel weights, they are read.
    gal_cut : float
        Pixels within this many degrees of the equator count as zero.
    use_pixel_weights : bool
        Use pixel weights, and no refinements. They make the result accurate up to ``lmax = 1.5 * nside``,
        and are computed on first use and kept on disk.
    verbose
        Accepted for healpy's sake, with no effect.
    nest : bool
        Whether the maps are in NESTED order.
    method : {"auto", "cuda", "cpu"}
        "auto" runs a device array on its own GPU, and a host array on a GPU where one is usable and pays.
    precision : {"double", "single"}
        That of the arithmetic and of the results. "single" gives complex64 coefficients and float32 maps and
        spectra, with a relative error of about 1e-5 or less. On most GPUs it is many times as fast.

    Returns
    -------
    complex128 array
        ``(..., fields, nalm)``, or ``(nalm,)`` for one field outside a batch.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> alm = hp.map2alm(np.ones(768), lmax=8)
    >>> print(alm.shape, alm[0].real.round(5))
    (45,) 3.54491
    """
    fields, _ = as_maps("maps", in_pixel_order("maps", maps, nest))
    polarised = is_polarised("maps", fields, pol)
    quadrature = iter, use_weights, use_pixel_weights, datapath, gal_cut
    setting = analysis_setting("maps", fields, lmax, mmax, nest, method, precision, *quadrature)
    analyse = partial(transform_fields, setting, FORWARD, polarised=polarised)
    return without_lone_field(transform_on_one_device(setting, analyse, fields))


def map2alm_spin(
    maps: Any,
    spin: int,
    lmax: int | None = None,
    mmax: int | None = None,
    *,
    iter: int = 0,
    nest: bool = False,
    method: str = "auto",
    precision: str = "double",
) -> Any:
    """Analyse the real and imaginary parts of a spin field into gradient and curl coefficients.

    `spin` runs from 0 to `lmax`; at 0 any number of fields give minus the results of `map2alm`. The other
    parameters are as there, but by default nothing is refined.

    Returns
    -------
    list of two complex128 arrays
        Or for a batch ``(..., 2, npix)``, one array ``(..., 2, nalm)``.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> gradient, curl = hp.map2alm_spin(np.ones((2, 768)), 1, lmax=8, iter=3)
    >>> gradient.shape
    (45,)
    """
    fields, _ = as_maps("maps", in_pixel_order("maps", maps, nest))
    setting = analysis_setting("maps", fields, lmax, mmax, nest, method, precision, iter)
    spin = checked_spin("maps", fields, spin, setting.triangle)
    analyse = partial(transform_spin_field, setting, FORWARD, spin=spin)
    return as_list(transform_on_one_device(setting, analyse, fields))


def map2alm_lsq(
    maps: Any,
    lmax: int | None,
    mmax: int | None,
    pol: bool = True,
    tol: float = 1e-10,
    maxiter: int | None = DEFAULT_MAXITER,
    *,
    weights: Any = None,
    nest: bool = False,
    method: str = "auto",
    precision: str = "double",
) -> tuple[Any, Any, int]:
    """Find the coefficients that minimise ``norm(maps - alm2map(alms))``, by conjugate gradients.

    Unlike the refinements of `map2alm`, this works at any `lmax`. UNSEEN and masked pixels are left out. It
    is the solver of `numbasht.Plan.solve`, which describes `tol`. The other parameters are those of
    `map2alm`.

    Parameters
    ----------
    maxiter : int or None
        If a number is given, a fit that has not converged by then is returned as it is, with a warning.
        Otherwise it goes on, even past healpy's 20, until it converges or raises `numbasht.ConvergenceError`.
        Near ``lmax = 3 * nside - 1`` that takes thousands of iterations from nside 64 up.
    weights : array, optional
        Of each pixel's squared misfit, such as a mask. They broadcast to the shape of `maps`. A pixel whose
        weight is zero is left out.

    Returns
    -------
    alms : complex128 array
    residual : float, or a NumPy array of the batch's shape
        That norm over ``norm(maps)``, for all fields together, and with the weights.
    iterations : int

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> alm, residual, iterations = hp.map2alm_lsq(np.ones(768), 16, 16)
    >>> print(alm[0].real.round(8), residual < 1e-10)
    3.5449077 True
    """
    return least_squares(maps, lmax, mmax, pol, tol, maxiter, weights, nest, method, precision)
