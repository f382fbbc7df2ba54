"""Synthesis, from coefficients to HEALPix maps: `alm2map`, `alm2map_spin` and `alm2map_der1`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array
from numbasht._frameworks.rules import is_single
from numbasht._operators.base import INVERSE
from numbasht.healpy._coefficients import held_by, read_alms, read_inplace_flag
from numbasht.healpy._filters import apply_window, beam_and_pixel_window
from numbasht.healpy._inputs import as_fields, as_list, check_field_count, is_polarised, truth
from numbasht.healpy._transforms import (
    checked_spin,
    make_setting,
    transform_fields,
    transform_on_one_device,
    transform_scalar_and_spin,
    transform_spin_field,
)


def alm2map(
    alms: Any,
    nside: int,
    lmax: int | None = None,
    mmax: int | None = None,
    pixwin: Any = False,
    fwhm: float = 0.0,
    sigma: float | None = None,
    pol: bool = True,
    inplace: bool = False,
    verbose: bool = True,
    *,
    nest: bool = False,
    method: str = "auto",
    precision: str = "double",
) -> Any:
    """Synthesise HEALPix maps. Imaginary parts at m = 0 are ignored, as are E and B below l = 2.

    Parameters
    ----------
    alms : array or list of arrays
        ``(nalm,)``, ``(fields, nalm)``, or a batch ``(..., fields, nalm)``. In a list, lmax may differ.
    nside : int
    lmax, mmax : int, optional
        The limits of `alms`, which they cannot truncate. `mmax` is needed if it is less than `lmax`.
    pixwin : bool or array
        The pixel window: ``(degrees,)``, or a pair for temperature and polarisation. True takes that of
        `pixwin`, which needs ``lmax <= 4 * nside``.
    fwhm, sigma : float
        A Gaussian beam, as for `smoothalm`.
    pol : bool
        Whether three fields are T, E, B and give I, Q, U. Otherwise any number are scalar fields.
    inplace : bool
        Leave the beam and the pixel window multiplied into `alms`. A JAX array is a TypeError.
    verbose
        Accepted for healpy's sake, with no effect.
    nest, method, precision
        As for `map2alm`.

    Returns
    -------
    float64 array
        The shape of `alms`, with pixels on the last axis.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.alm2map([np.sqrt(4 * np.pi), 0, 0], 1).round(12)
    array([1., 1., 1., 1., 1., 1., 1., 1., 1., 1., 1., 1.])
    """
    inplace = truth("inplace", inplace)
    fields, triangle, given_as = read_alms("alms", alms, lmax, mmax)
    polarised = is_polarised("alms", fields, pol)
    setting = make_setting(nside, triangle, nest, method, precision)
    window = beam_and_pixel_window(setting, fields.shape[-2], polarised, pixwin, fwhm, sigma, fields)
    # With no window there is nothing to write, so even an array that cannot be changed is accepted.
    inplace = window is not None and read_inplace_flag("alms", alms, inplace)
    synthesise = partial(transform_fields, setting, INVERSE, polarised=polarised, window=window)
    maps = transform_on_one_device(setting, synthesise, fields, window)
    if inplace:
        apply_window(alms, fields, given_as, triangle, window, True, setting.single and is_single(fields))
    return maps[0] if given_as == 1 else maps


def alm2map_spin(
    alms: Any,
    nside: int,
    spin: int,
    lmax: int | None,
    mmax: int | None = None,
    *,
    nest: bool = False,
    method: str = "auto",
    precision: str = "double",
) -> Any:
    """Synthesise the real and imaginary parts of a spin field from gradient and curl coefficients.

    `spin` runs from 0 to `lmax`; at 0 any number of fields give minus the results of `alm2map`. The other
    parameters are as there.

    Returns
    -------
    list of two float64 arrays
        Or for a batch ``(..., 2, nalm)``, one array ``(..., 2, npix)``.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> real, imaginary = hp.alm2map_spin(np.ones((2, 45)), 4, spin=3, lmax=8)
    >>> real.shape
    (192,)
    """
    fields, _ = as_fields("alms", alms)
    setting = make_setting(nside, held_by("alms", fields, lmax, mmax), nest, method, precision)
    spin = checked_spin("alms", fields, spin, setting.triangle)
    synthesise = partial(transform_spin_field, setting, INVERSE, spin=spin)
    return as_list(transform_on_one_device(setting, synthesise, fields))


def alm2map_der1(
    alm: Any,
    nside: int,
    lmax: int | None = None,
    mmax: int | None = None,
    *,
    nest: bool = False,
    method: str = "auto",
    precision: str = "double",
) -> Any:
    """Synthesise a scalar field f with its gradient. The parameters are those of `alm2map`.

    Returns
    -------
    float64 array
        f, ∂f/∂θ and (∂f/∂φ) / sin θ, as ``(3, npix)``. A batch ``(..., 1, nalm)`` gives ``(..., 3, npix)``.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.alm2map_der1([0, np.sqrt(4 * np.pi / 3), 0], 1)[:2, 0].round(4)  # cos θ and -sin θ
    array([ 0.6667, -0.7454])
    """
    fields, _ = as_fields("alm", alm)
    check_field_count("alm", fields, 1)
    triangle = held_by("alm", fields, lmax, mmax)
    setting = make_setting(nside, triangle, nest, method, precision)
    # The gradient is the field of spin 1 whose E is √(l (l + 1)) times the coefficients, and whose B is zero.
    l = np.arange(triangle.lmax + 1.0)[None]
    windows = None, np.sqrt(l * (l + 1))

    def synthesise(alms: Array) -> Array:
        return transform_scalar_and_spin(setting, INVERSE, alms, alms, 1, windows)

    return transform_on_one_device(setting, synthesise, fields)
