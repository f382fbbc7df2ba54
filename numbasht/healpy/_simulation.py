"""Gaussian random fields."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, constant, device_of, namespace, narrowed_if
from numbasht._operators.base import INVERSE
from numbasht.healpy._arguments import truth, whole
from numbasht.healpy._covariance import Covariance, by_diagonals, read_covariance
from numbasht.healpy._fields import alike, first_foreign
from numbasht.healpy._key import Key, key_numbers
from numbasht.healpy._placement import placed
from numbasht.healpy._products import coloured, repeated
from numbasht.healpy._random import fill_with_normals, is_numpys, normal_source
from numbasht.healpy._transforms import make_setting, new_fields, transform_fields
from numbasht.healpy._triangle import Triangle, requested
from numbasht.healpy._windows import instrument, times


def _batch_shape(batch: Any) -> tuple[int, ...]:
    sizes = () if batch is None else batch if isinstance(batch, list | tuple) else (batch,)
    return tuple(whole("batch", size, 0) for size in sizes)


def _draw(
    covariance: Covariance,
    factor: Array,
    triangle: Triangle,
    rng: Any,
    batch: Any,
    single: bool,
    in_place: bool = False,
) -> tuple[Array, Array, str]:
    """The source, operand and storage for `coloured`. The source is on the device where the work is done.

    Drawing `in_place` spares the host an array, but takes longer. A generator always draws in double
    precision, since in single it would give another sky.
    """
    shape = *_batch_shape(batch), *covariance.first.shape[:-1]
    for_each, factor = (*shape, factor.shape[-2]), narrowed_if(single, factor)
    if isinstance(rng, Key):
        numbers = narrowed_if(single, key_numbers(rng, shape))
        return alike("cls", repeated(factor, for_each), covariance.like), numbers, "key"
    factor, rows = factor if factor.ndim == 2 else repeated(factor, for_each), (*shape, covariance.fields)
    if in_place and is_numpys(rng) and namespace(covariance.like) is np:
        fill_with_normals(normals := new_fields(factor, (*rows, triangle.size), np.dtype(complex)), rng)
        return normals, factor, "complex"
    # Field by field: all the real parts, then all the imaginary parts, which is healpy's order.
    normals = normal_source(rng)((*rows, 2, triangle.size)).reshape(*rows, 2 * triangle.size)
    normals = narrowed_if(single, normals)
    normals = alike("rng", normals, covariance.like) if namespace(normals) is np else normals
    return normals, factor if namespace(factor) is np else alike("cls", factor, normals), "planar"


def _as_observed(factor: Array, fields: int, window: Array | None) -> Array:
    """The factor of the fields times their windows."""
    if window is not None and len(window) > 1:
        with device_of(window):
            window = window[constant([row for _, row in by_diagonals(fields)], window)]
    return factor if window is None else times(factor, window)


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
        A seed, a `Key`, a NumPy, CuPy or PyTorch generator, or a JAX key. The default is NumPy's global
        state, so that after ``np.random.seed`` the realisation is healpy's.
    batch : int or tuple of ints, optional
        The shape of a batch of realisations.

    Returns
    -------
    complex128 array
        ``(..., fields, nalm)``, or ``(nalm,)`` for one 1-D spectrum outside a batch. It belongs to the
        library and device of `rng`, or if that is NumPy's or a `Key`, to those of `cls`.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.synalm(np.ones(9), rng=0).shape, hp.synalm(np.ones(9), rng=0, batch=5).shape
    ((45,), (5, 1, 45))
    """
    covariance = read_covariance(cls, truth("new", new))
    longest = max(spectrum.shape[-1] for spectrum in covariance.spectra.values())
    triangle = requested(lmax, mmax, longest - 1)
    source, operand, storage = _draw(
        covariance, covariance.cholesky(triangle.lmax + 1), triangle, rng, batch, single=False, in_place=True
    )
    alms = coloured(source, operand, triangle, covariance.fields, storage, False)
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
    precision: str = "double",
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
    setting = make_setting(nside, triangle, nest, method, precision)
    fields = covariance.fields
    follows_cls = isinstance(rng, Key) or is_numpys(rng)
    beside = covariance.like if follows_cls else first_foreign(pixwin)
    window = instrument(setting, fields, polarised, pixwin, fwhm, sigma, beside)
    factor = _as_observed(covariance.cholesky(triangle.lmax + 1), fields, window)
    source, operand, storage = _draw(covariance, factor, triangle, rng, batch, setting.single)

    def work(source: Array, operand: Array) -> list[Array]:
        alms = coloured(source, operand, triangle, fields, storage, setting.single)
        return [transform_fields(setting, INVERSE, alms, polarised), *[alms] * with_alms]

    results = placed(setting, work, source, operand)
    results = [each[0] if covariance.lone and each.ndim == 2 else each for each in results]
    return tuple(results) if with_alms else results[0]
