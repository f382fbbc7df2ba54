"""Functions of the degree that multiply coefficients: beams and pixel windows, as ``[1 or field, l]``.

Those that are known on the host stay there, as NumPy arrays.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, device_of, in_precision, join, namespace, narrowed_if
from numbasht.healpy._arguments import real, truth
from numbasht.healpy._fields import alike, as_array, first_foreign, resized
from numbasht.healpy._pixel_windows import pixel_windows
from numbasht.healpy._transforms import Setting

_FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))


def for_fields(pair: Array, polarised: bool) -> Array:
    """From rows for temperature and polarisation: those for T, E and B, or one for all scalar fields."""
    return join([pair[:2], pair[1:2]]) if polarised else pair[:1]


def as_window(name: str, value: Any, beside: Array, single: bool = False) -> Array:
    window = as_array(name, value) if first_foreign(value) is None else alike(name, value, beside)
    return in_precision(window, single)


def gaussian(fields: int, lmax: int, polarised: bool, fwhm: Any, sigma: Any) -> Array | None:
    """The beam, or None if it has no width."""
    width = real("fwhm", fwhm, "rad") / _FWHM_PER_SIGMA if sigma is None else real("sigma", sigma, "rad")
    if width == 0:
        return None
    l, spin = np.arange(lmax + 1), np.array([0] + [2] * (fields - 1) * polarised)[:, None]
    return np.exp(-0.5 * width**2 * (l * (l + 1.0) - spin**2))


def beam(
    alms: Array, lmax: int, polarised: bool, fwhm: Any, sigma: Any, beam_window: Any, single: bool = False
) -> Array | None:
    """`beam_window` takes the Gaussian's place. It is one window, or has a column for each field."""
    if beam_window is None:
        return gaussian(alms.shape[-2], lmax, polarised, fwhm, sigma)
    window, fields = as_window("beam_window", beam_window, alms, single), alms.shape[-2]
    if window.ndim == 1:
        return resized(window[None], lmax + 1)
    if window.ndim != 2 or not fields <= window.shape[1] <= max(fields, 4):
        raise ValueError(
            f"beam_window must have shape (degrees,) or (degrees, {fields}); got {tuple(window.shape)}"
        )
    return resized(window.T[:fields], lmax + 1)


def _pixel_window(setting: Setting, polarised: bool, pixwin: Any, beside: Array) -> Array | None:
    """`pixwin` is a flag, one window, or a pair for temperature and polarisation."""
    lmax, nside = setting.triangle.lmax, setting.nside
    if pixwin is None or isinstance(pixwin, (int, float)) or getattr(pixwin, "ndim", None) == 0:
        if not truth("pixwin", pixwin):
            return None
        pixwin = pixel_windows(nside)[:, : 3 * nside]
    window = as_window("pixwin", pixwin, beside, setting.single)
    if window.ndim == 1:
        return resized(window[None], lmax + 1)
    if window.ndim != 2 or window.shape[0] != 2:
        raise ValueError(
            f"pixwin must be True, False, or of shape (degrees,) or (2, degrees); got {tuple(window.shape)}"
        )
    return resized(for_fields(window, polarised), lmax + 1)


def times(first: Array, second: Array) -> Array:
    """Either may be a NumPy array beside another library's."""
    beside = second if namespace(first) is np else first
    with device_of(beside):
        return alike("a window", first, beside) * alike("a window", second, beside)


def instrument(
    setting: Setting, fields: int, polarised: bool, pixwin: Any, fwhm: Any, sigma: Any, beside: Array
) -> Array | None:
    """The beam times the pixel window, or None if there is neither."""
    own = gaussian(fields, setting.triangle.lmax, polarised, fwhm, sigma)
    pixel = _pixel_window(setting, polarised, pixwin, beside)
    return own if pixel is None else pixel if own is None else times(narrowed_if(setting.single, own), pixel)
