"""Windows, which are functions of the degree l that multiply coefficients: `almxfl` and `smoothalm`.

A beam and a pixel window are both windows. Inside the package a window is ``[field, l]``, or has one row
that serves all fields. None stands for a window of ones. A window that is known on the host stays a NumPy
array, even if the coefficients are on a GPU.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, device_of, in_precision, join, narrowed_if
from numbasht._checks import Unsupported
from numbasht.healpy._coefficients import (
    GivenAs,
    Triangle,
    as_given,
    can_overwrite,
    read_alms,
    read_inplace_flag,
    write_back,
)
from numbasht.healpy._inputs import alike, as_array, first_foreign, in_one_library, real, resized, truth
from numbasht.healpy._pixel_windows import pixel_windows
from numbasht.healpy._transforms import Setting, filtered

_FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))


def for_fields(windows: Array, polarised: bool) -> Array:
    """Turn a temperature row and a polarisation row into rows for T, E and B, or one for scalar fields."""
    return join([windows[:2], windows[1:2]]) if polarised else windows[:1]


def as_window(name: str, value: Any, beside: Array, single: bool = False) -> Array:
    """Read a caller's window. Unless it is NumPy's, it must suit the library of the data, `beside`."""
    window = as_array(name, value) if first_foreign(value) is None else alike(name, value, beside)
    return in_precision(window, single)


def multiply_windows(first: Array, second: Array) -> Array:
    first, second = in_one_library("a window", first, second)
    with device_of(first):
        return first * second


def gaussian(field_count: int, lmax: int, polarised: bool, fwhm: Any, sigma: Any) -> Array | None:
    """Return a Gaussian beam, or None if it has no width. With `polarised`, all but one field have spin 2."""
    width = real("fwhm", fwhm, "rad") / _FWHM_PER_SIGMA if sigma is None else real("sigma", sigma, "rad")
    if width == 0:
        return None
    l = np.arange(lmax + 1)
    spins = np.array([0] + [2] * (field_count - 1) if polarised else [0])[:, None]
    return np.exp(-0.5 * width**2 * (l * (l + 1.0) - spins**2))


def beam(
    fields: Array, lmax: int, polarised: bool, fwhm: Any, sigma: Any, beam_window: Any, single: bool = False
) -> Array | None:
    """Return the caller's `beam_window` if there is one, and otherwise the Gaussian."""
    count = fields.shape[-2]
    if beam_window is None:
        return gaussian(count, lmax, polarised, fwhm, sigma)
    window = as_window("beam_window", beam_window, fields, single)
    if window.ndim == 1:
        return resized(window[None], lmax + 1)
    # healpy's `gauss_beam` gives four columns, of which the last is for TE and is not needed.
    if window.ndim != 2 or not count <= window.shape[1] <= max(count, 4):
        raise ValueError(
            f"beam_window must have shape (degrees,) or (degrees, {count}); got {tuple(window.shape)}"
        )
    return resized(window.T[:count], lmax + 1)


def _pixel_window(setting: Setting, polarised: bool, pixwin: Any, beside: Array) -> Array | None:
    """Read `pixwin`, which is a flag, one window, or a pair for temperature and polarisation."""
    lmax = setting.triangle.lmax
    is_flag = pixwin is None or isinstance(pixwin, (int, float)) or getattr(pixwin, "ndim", None) == 0
    if is_flag:
        if not truth("pixwin", pixwin):
            return None
        if lmax > 4 * setting.nside:
            raise Unsupported(
                f"pixwin=True needs lmax to be at most {4 * setting.nside}, where the pixel window ends; got "
                f"{lmax}. To drop the higher degrees, pass pixwin=pixwin(nside, pol=True, lmax=4 * nside)"
            )
        pixwin = pixel_windows(setting.nside)
    window = as_window("pixwin", pixwin, beside, setting.single)
    if window.ndim == 1:
        return resized(window[None], lmax + 1)
    if window.ndim != 2 or window.shape[0] != 2:
        raise ValueError(
            f"pixwin must be True, False, or of shape (degrees,) or (2, degrees); got {tuple(window.shape)}"
        )
    return resized(for_fields(window, polarised), lmax + 1)


def beam_and_pixel_window(
    setting: Setting, field_count: int, polarised: bool, pixwin: Any, fwhm: Any, sigma: Any, beside: Array
) -> Array | None:
    """Return the Gaussian beam times the pixel window, or None if the caller asked for neither."""
    beam_window = gaussian(field_count, setting.triangle.lmax, polarised, fwhm, sigma)
    pixel_window = _pixel_window(setting, polarised, pixwin, beside)
    if pixel_window is None:
        return beam_window
    if beam_window is None:
        return pixel_window
    return multiply_windows(narrowed_if(setting.single, beam_window), pixel_window)


def apply_window(
    original: Any,
    fields: Array,
    given_as: GivenAs,
    triangle: Triangle,
    window: Array,
    inplace: bool,
    single: bool = False,
) -> Any:
    """Multiply coefficients by a window. `read_alms` made the next three arguments from `original`."""
    if inplace and can_overwrite(original, fields, single, window):
        filtered(fields, triangle, window, single, in_place=True)
        return original
    result = as_given(filtered(fields, triangle, window, single), given_as)
    return original if inplace and write_back(original, result) else result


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
    inplace = read_inplace_flag("alm", alm, inplace)
    fields, triangle, given_as = read_alms("alm", alm, None, mmax)
    window = as_window("fl", fl, fields)
    if window.ndim == 0:
        window = window[None]
    leading = () if given_as == 1 else tuple(fields.shape[:-1])
    sizes = zip(tuple(window.shape[:-1])[::-1], leading[::-1], strict=False)
    if window.ndim > len(leading) + 1 or any(of_window not in (1, of_alm) for of_window, of_alm in sizes):
        raise ValueError(
            f"fl must be 1-D, or its leading axes must broadcast to those of alm, {leading}; "
            f"got shape {tuple(window.shape)}"
        )
    return apply_window(alm, fields, given_as, triangle, resized(window, triangle.lmax + 1), inplace)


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
    inplace = read_inplace_flag("alms", alms, inplace)
    fields, triangle, given_as = read_alms("alms", alms, None, mmax)
    window = beam(fields, triangle.lmax, truth("pol", pol), fwhm, sigma, beam_window)
    if window is None:
        window = np.ones(triangle.lmax + 1)  # With `inplace=False` the result must still be a new array.
    return apply_window(alms, fields, given_as, triangle, window, inplace)
