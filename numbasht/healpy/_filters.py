"""Multiply coefficients by a function of the degree."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array
from numbasht.healpy import _in_place
from numbasht.healpy._arguments import truth
from numbasht.healpy._coefficients import Form, as_given, read_alms
from numbasht.healpy._fields import resized
from numbasht.healpy._products import filtered
from numbasht.healpy._triangle import Triangle
from numbasht.healpy._windows import as_window, beam


def apply_window(
    original: Any,
    fields: Array,
    form: Form,
    triangle: Triangle,
    window: Array,
    inplace: bool,
    single: bool = False,
) -> Any:
    """To the `fields` of the caller's `original`."""
    if inplace and _in_place.can_overwrite(original, fields, single, window):
        filtered(fields, triangle, window, single, in_place=True)
        return original
    result = as_given(filtered(fields, triangle, window, single), form)
    return original if inplace and _in_place.write_back(original, result) else result


def almxfl(alm: Any, fl: Any, mmax: int | None = None, inplace: bool = False) -> Any:
    """Multiply the coefficients of each degree l by ``fl[l]``.

    Parameters
    ----------
    alm : array
        ``(..., nalm)``.
    fl : array
        Real or complex, and taken as zero past its end. Any leading axes broadcast to those of `alm`.
    mmax : int, optional
        The highest order in `alm`, if that is less than the highest degree.
    inplace : bool
        Write the result into `alm` as well, if that is a complex array. A JAX array is a TypeError.

    Returns
    -------
    complex128 array

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.almxfl(np.ones(6, complex), [1, 2]).real
    array([1., 2., 0., 2., 0., 0.])
    """
    inplace = _in_place.wanted("alm", alm, inplace)
    fields, triangle, form = read_alms("alm", alm, None, mmax)
    axes, window = 1 if form == 1 else fields.ndim, as_window("fl", fl, fields)
    window, leading = window[None] if window.ndim == 0 else window, tuple(fields.shape[:-1])
    pairs = zip(tuple(window.shape[:-1])[::-1], leading[::-1], strict=False)
    if window.ndim > axes or any(own not in (1, other) for own, other in pairs):
        raise ValueError(
            f"fl must be 1-D, or its leading axes must broadcast to those of alm, {leading[: axes - 1]}; "
            f"got shape {tuple(window.shape)}"
        )
    return apply_window(alm, fields, form, triangle, resized(window, triangle.lmax + 1), inplace)


def smoothalm(
    alms: Any,
    fwhm: float = 0.0,
    sigma: float | None = None,
    beam_window: Any = None,
    pol: bool = True,
    mmax: int | None = None,
    verbose: bool = True,
    inplace: bool = True,
) -> Any:
    """Multiply coefficients by a beam. By default this changes `alms`, as it does in healpy.

    Parameters
    ----------
    alms : array or list of arrays
        ``(nalm,)``, ``(fields, nalm)``, or a batch ``(..., fields, nalm)``. In a list, lmax may differ.
    fwhm : float
        A Gaussian beam's full width at half maximum, in radians.
    sigma : float, optional
        Its standard deviation in radians, which replaces `fwhm`.
    beam_window : array, optional
        Replaces the Gaussian: ``(degrees,)``, or with a column for each field, as from ``gauss_beam``.
    pol : bool
        Whether the fields after the first have spin 2, whose Gaussian is larger by ``exp(2 sigma**2)``.
    mmax : int, optional
        The highest order in `alms`, if that is less than the highest degree.
    verbose
        Accepted for healpy's sake, with no effect.
    inplace : bool
        Write the result into `alms` as well, if that holds complex arrays. A JAX array is a TypeError.

    Returns
    -------
    complex128 array
        Or `alms` itself, if it holds the result and has no unit. Sets of different sizes give a list.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.smoothalm(np.ones(3, complex), sigma=1.0).real.round(4)
    array([1.    , 0.3679, 0.3679])
    """
    inplace = _in_place.wanted("alms", alms, inplace)
    fields, triangle, form = read_alms("alms", alms, None, mmax)
    window = beam(fields, triangle.lmax, truth("pol", pol), fwhm, sigma, beam_window)
    window = np.ones(triangle.lmax + 1) if window is None else window  # still a new array
    return apply_window(alms, fields, form, triangle, window, inplace)
