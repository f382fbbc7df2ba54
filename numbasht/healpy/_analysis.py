"""From maps to coefficients."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.holes import masked_entries
from numbasht._arrays.namespace import Array, constant, device_of, in_precision, join, namespace, zeros
from numbasht._frameworks.rules import is_single
from numbasht._operators.base import FORWARD
from numbasht._operators.objective import check_weights
from numbasht._plan import Plan
from numbasht._runtime.call import DTYPES
from numbasht._runtime.selection import placement_of
from numbasht.healpy._arguments import bound, real, truth
from numbasht.healpy._fields import (
    alike,
    as_array,
    as_fields,
    as_list,
    is_polarised,
    nside_of,
    without_lone_field,
)
from numbasht.healpy._masks import rings_to_cut, unseen
from numbasht.healpy._pixel_weights import pixel_weights
from numbasht.healpy._placement import placed_once
from numbasht.healpy._transforms import Setting, checked_spin, make_setting, transform_fields, transform_pair
from numbasht.healpy._triangle import requested, to_analyse
from numbasht.kernels.arrays import UNSEEN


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
    """It may compute pixel weights, so callers check their other arguments first."""
    if by_pixel := truth("use_pixel_weights", use_pixel_weights):
        if truth("use_weights", use_weights):
            raise ValueError("use_weights=True needs use_pixel_weights=False, as each replaces the other")
        iterations = 0
    nside = nside_of(name, maps)
    setting = make_setting(
        nside, to_analyse(nside, lmax, mmax), nest, method, precision, iterations, use_weights
    )
    if type(gal_cut) is not int or gal_cut:
        setting = setting._replace(cut=rings_to_cut(gal_cut, nside))
    if by_pixel:
        setting = setting._replace(weights=pixel_weights(nside, datapath, setting.method, setting.single))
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
        ``(npix,)``, ``(fields, npix)``, or a batch ``(..., fields, npix)``.
    lmax, mmax : int, optional
        The highest degree, by default ``3 * nside - 1``, and the highest order, by default `lmax`.
    iter : int
        The number of refinements. Each costs two more transforms.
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
    fields, _ = as_fields("maps", maps)
    polarised = is_polarised("maps", fields, pol)
    setting = analysis_setting(
        "maps",
        fields,
        lmax,
        mmax,
        nest,
        method,
        precision,
        iter,
        use_weights,
        use_pixel_weights,
        datapath,
        gal_cut,
    )
    return without_lone_field(
        placed_once(setting, partial(transform_fields, setting, FORWARD, polarised=polarised), fields)
    )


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
    fields, _ = as_fields("maps", maps)
    setting = analysis_setting("maps", fields, lmax, mmax, nest, method, precision, iter)
    spin = checked_spin("maps", fields, spin, setting.triangle)
    return as_list(placed_once(setting, partial(transform_pair, setting, FORWARD, spin=spin), fields))


def _in_unit_range(skies: Array) -> Array:
    largest = (xp := namespace(skies)).amax(abs(skies), (-2, -1), keepdims=True)
    return skies / xp.where(largest == 0, 1, largest)


def _squared_norms(maps: Array, weights: Array | None, single: bool) -> np.ndarray[Any, Any]:
    """Of each field's seen pixels, on the host. Each sky has a unit of its own, so that none overflows."""
    with device_of(maps), np.errstate(invalid="ignore"):
        xp, holes, values = namespace(maps), unseen(maps), in_precision(maps, single).real
        if weights is not None:
            weights = in_precision(alike("weights", weights, maps), single and is_single(weights))
            roots = in_precision(_in_unit_range(xp.atleast_2d(weights)) ** 0.5, single)
            holes, values = holes | (roots == 0), values * roots
        seen = _in_unit_range(xp.where(holes, 0, values))
        return np.reshape((seen * seen).sum(-1).tolist(), tuple(maps.shape[:-1]))


def map2alm_lsq(
    maps: Any,
    lmax: int | None,
    mmax: int | None,
    pol: bool = True,
    tol: float = 1e-10,
    maxiter: int | None = 20,
    *,
    weights: Any = None,
    nest: bool = False,
    method: str = "auto",
    precision: str = "double",
) -> tuple[Any, Any, int]:
    """Find the coefficients that minimise ``norm(maps - alm2map(alms))``, by conjugate gradients.

    Unlike the refinements of `map2alm`, this converges at any `lmax`. It stops when the relative residual,
    or that of the normal equations, falls below `tol`, and warns if `maxiter` iterations are too few. In
    single precision, a `tol` below 1e-5 counts as 1e-5. The other parameters are those of `map2alm`.

    Parameters
    ----------
    weights : array, optional
        Of each pixel's squared misfit, such as a mask. They broadcast to the shape of `maps`. Pixels of
        weight zero, and UNSEEN and masked ones, are then left out, which may need a higher `maxiter`. With
        no `weights`, UNSEEN and masked pixels count as zeros, with a warning.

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
    fields, _ = as_fields("maps", maps)
    polarised = is_polarised("maps", fields, pol)
    setting = analysis_setting("maps", fields, lmax, None, nest, method, precision)
    lmax, mmax = requested(setting.triangle.lmax, mmax, 0)
    tol, maxiter = real("tol", tol), fields.shape[-1] if maxiter is None else bound("maxiter", maxiter, 1)
    nest, method, single, library = (
        setting.nest,
        setting.method,
        setting.single,
        memory.device_library(fields),
    )
    device = library.ordinal(fields) if library and placement_of(method) != "cpu" else None
    options: dict[str, Any] = {"nest": nest, "layout": "packed", "mmax": mmax, "device": device}
    options |= {"dtype": DTYPES[single], "precision": precision}
    if weights is not None:
        check_weights(weights := as_array("weights", weights), tuple(fields.shape))
    norms = _squared_norms(
        fields, weights, single
    )  # first, so that its temporaries are gone before a plan is made
    if (masked := masked_entries("maps", maps)) is not None:  # `as_fields` has made them zeros
        with device_of(fields):
            fields = namespace(fields).where(constant(masked, fields), UNSEEN, in_precision(fields, single))
    by_field = weights is not None and weights.ndim > 1 and weights.shape[-2] > 1
    parts: list[Array] = []
    residuals, iterations = np.ones(tuple(fields.shape[:-1])), 0
    for spin, chosen in [(0, slice(1)), (2, slice(1, 3))] if polarised else [(0, slice(None))]:
        if spin > lmax:
            parts.append(zeros((*fields.shape[:-2], 2, parts[0].shape[-1]), parts[0]))
            continue
        plan = Plan(lmax + 1, spin, setting.nside, "healpix", method, **options)
        own_weights = weights[..., chosen, :] if by_field else weights
        solution = plan.solve(fields[..., chosen, :], weights=own_weights, tol=tol, maxiter=maxiter)
        parts.append(solution.flm)
        residuals[..., chosen] = np.expand_dims(solution.residual, -1) if spin else solution.residual
        iterations = max(iterations, solution.iterations)
        del plan
    misfit, total = (norms * residuals**2).sum(-1), norms.sum(-1)
    return without_lone_field(join(parts)), np.sqrt(misfit / np.where(total == 0, 1, total)), iterations
