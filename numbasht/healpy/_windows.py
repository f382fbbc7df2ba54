"""Functions of the degree that multiply coefficients: beams and pixel windows, as ``[field, l]``."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, as_double, constant, device_of
from numbasht.healpy._arguments import real, truth
from numbasht.healpy._fields import alike, resized
from numbasht.healpy._original import from_healpy
from numbasht.healpy._triangle import Triangle

_FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))


def _spins(fields: int, polarised: bool) -> list[int]:
    return [0] + [2 * polarised] * (fields - 1)


def gaussian(alms: Array, lmax: int, polarised: bool, fwhm: Any, sigma: Any) -> Array | None:
    """The beam in the library of `alms`, or None if it has no width."""
    width = real("fwhm", fwhm, "rad") / _FWHM_PER_SIGMA if sigma is None else real("sigma", sigma, "rad")
    if width == 0:
        return None
    l, spin = np.arange(lmax + 1), np.array(_spins(alms.shape[-2], polarised))[:, None]
    return constant(np.exp(-0.5 * width**2 * (l * (l + 1) - spin**2)), alms)


def beam(alms: Array, lmax: int, polarised: bool, fwhm: Any, sigma: Any, beam_window: Any) -> Array | None:
    """`beam_window` takes the Gaussian's place. It is one window, or has a column for each field."""
    if beam_window is None:
        return gaussian(alms, lmax, polarised, fwhm, sigma)
    window, fields = as_double(alike("beam_window", beam_window, alms)), alms.shape[-2]
    if window.ndim == 1:
        return resized(window[None], lmax + 1)
    if window.ndim != 2 or not fields <= window.shape[1] <= max(fields, 4):
        raise ValueError(
            f"beam_window must have shape (degrees,) or (degrees, {fields}); got {tuple(window.shape)}"
        )
    return resized(window.T[:fields], lmax + 1)


def pixel_window(alms: Array, lmax: int, polarised: bool, pixwin: Any, nside: int) -> Array | None:
    """`pixwin` is a flag, one window, or a pair for temperature and polarisation."""
    if pixwin is None or isinstance(pixwin, (int, float)) or getattr(pixwin, "ndim", None) == 0:
        if not truth("pixwin", pixwin):
            return None
        pixwin = from_healpy("pixwin", "pixwin=True", ImportError)(nside, pol=True)
    window = as_double(alike("pixwin", pixwin, alms))
    if window.ndim == 1:
        return resized(window[None], lmax + 1)
    if window.ndim != 2 or window.shape[0] != 2:
        raise ValueError(
            f"pixwin must be True, False, or of shape (degrees,) or (2, degrees); got {tuple(window.shape)}"
        )
    rows = constant(np.array(_spins(alms.shape[-2], polarised)) // 2, alms)
    with device_of(alms):
        return resized(window[rows], lmax + 1)


def filtered(alms: Array, triangle: Triangle, *windows: Array | None) -> Array:
    """Multiplied by all the windows that are not None. With none of those, `alms` itself."""
    if not (present := [window for window in windows if window is not None]):
        return alms
    with device_of(alms):
        return as_double(alms, is_complex=True) * triangle.spread(math.prod(present[1:], start=present[0]))
