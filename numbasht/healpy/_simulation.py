"""Gaussian random fields."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, device_of, indices, namespace
from numbasht._operators.base import INVERSE
from numbasht.healpy._arguments import truth, whole
from numbasht.healpy._covariance import Covariance, read_covariance
from numbasht.healpy._fields import alike
from numbasht.healpy._random import normal_source
from numbasht.healpy._synthesis import as_observed
from numbasht.healpy._transforms import make_setting, transform_fields
from numbasht.healpy._triangle import Triangle, requested


def _batch_shape(batch: Any) -> tuple[int, ...]:
    sizes = () if batch is None else batch if isinstance(batch, list | tuple) else (batch,)
    return tuple(whole("batch", size, 0) for size in sizes)


def _draw(covariance: Covariance, triangle: Triangle, rng: Any, batch: Any) -> Array:
    """Field by field: all the real parts, then all the imaginary parts, which is healpy's order."""
    shape = *_batch_shape(batch), *covariance.first.shape[:-1], covariance.fields, 2, triangle.size
    normals = normal_source(rng)(shape)
    beside = covariance.first if namespace(normals) is np else normals
    normals, xp = alike("rng", normals, beside), namespace(beside)
    factor = covariance.cholesky(triangle.lmax + 1)

    def term(i: int, j: int) -> Array:
        return triangle.spread(alike("cls", factor[i, j], beside)) * white[..., j, :]

    with device_of(beside):
        real, imaginary = normals[..., 0, :], normals[..., 1, :]
        zonal = indices(0, triangle.size, beside) <= triangle.lmax
        white = xp.where(zonal, real, (real + 1j * imaginary) * math.sqrt(0.5))
        alms = [sum((term(i, j) for j in range(i)), term(i, i)) for i in range(covariance.fields)]
        return xp.stack(alms, -2)


def synalm(
    cls: Any,
    lmax: int | None = None,
    mmax: int | None = None,
    new: bool = False,
    verbose: bool = True,
    *,
    rng: Any = None,
    batch: int | tuple[int, ...] | None = None,
) -> Any:
    """Draw the coefficients of Gaussian fields with the given spectra.

    Parameters
    ----------
    cls : array or list of arrays
        One spectrum, ``n (n + 1) / 2`` for n fields, or four for T, E, B with no EB or TB. None stands for
        zeros, as does whatever is past a spectrum's end. A batch ``(..., spectra, degrees)`` gives one
        realisation for each.
    lmax, mmax : int, optional
        By default the longest spectrum's last degree, and all orders.
    new : bool
        True takes spectra by diagonals, as `anafast` returns them: TT, EE, BB, TE, EB, TB. False takes
        them by rows: TT, TE, TB, EE, EB, BB.
    verbose
        Accepted for healpy's sake, with no effect.
    rng : optional
        A seed, a NumPy, CuPy or PyTorch generator, or a JAX key. The default is NumPy's global state, so
        that after ``np.random.seed`` the realisation is healpy's. Code that is traced, as by ``jax.jit``,
        needs its own framework's key or generator to draw anew, and otherwise warns unless this is a seed.
    batch : int or tuple of ints, optional
        The shape of a batch of realisations.

    Returns
    -------
    complex128 array
        ``(..., fields, nalm)``, or ``(nalm,)`` for one 1-D spectrum outside a batch. It belongs to the
        library and device of `rng`, or if that is NumPy's, to those of `cls`.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.synalm(np.ones(9), rng=0).shape, hp.synalm(np.ones(9), rng=0, batch=5).shape
    ((45,), (5, 1, 45))
    """
    covariance = read_covariance(cls, truth("new", new))
    longest = max(spectrum.shape[-1] for spectrum in covariance.spectra.values())
    alms = _draw(covariance, requested(lmax, mmax, longest - 1), rng, batch)
    return alms[0] if covariance.lone and alms.ndim == 2 else alms


def synfast(
    cls: Any,
    nside: int,
    lmax: int | None = None,
    mmax: int | None = None,
    alm: bool = False,
    pol: bool = True,
    pixwin: Any = False,
    fwhm: float = 0.0,
    sigma: float | None = None,
    new: bool = False,
    verbose: bool = True,
    *,
    rng: Any = None,
    batch: int | tuple[int, ...] | None = None,
    nest: bool = False,
    method: str = "auto",
) -> Any:
    """Draw Gaussian maps with the given spectra: `synalm` and `alm2map`, with their parameters.

    By default `lmax` is the first spectrum's last degree, or ``3 * nside - 1`` if that is lower.

    Returns
    -------
    maps : float64 array
        ``(..., fields, npix)``, or ``(npix,)`` for one 1-D spectrum outside a batch.
    alms : complex128 array
        Only with ``alm=True``. They include the beam and the pixel window.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.synfast(np.ones((4, 17)), 8, new=True, rng=0, batch=10).shape
    (10, 3, 768)
    """
    covariance, with_alms = read_covariance(cls, truth("new", new)), truth("alm", alm)
    if (pol := truth("pol", pol)) and covariance.fields not in (1, 3):
        raise ValueError(f"cls must be of 1 field or of 3, unless pol=False; got {covariance.fields} fields")
    polarised, nside = pol and covariance.fields == 3, whole("nside", nside, 1)
    triangle = requested(lmax, mmax, min(covariance.first.shape[-1], 3 * nside) - 1)
    setting = make_setting(nside, triangle, nest, method)
    alms = as_observed(setting, _draw(covariance, triangle, rng, batch), polarised, pixwin, fwhm, sigma)
    maps = transform_fields(setting, INVERSE, alms, polarised)
    if covariance.lone and maps.ndim == 2:
        maps, alms = maps[0], alms[0]
    return (maps, alms) if with_alms else maps
