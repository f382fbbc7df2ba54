"""Changing the band limit of coefficients with `resize_alm`, or the nside of maps, `harmonic_ud_grade`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._arrays.namespace import Array, constant, device_of, namespace
from numbasht._checks import Unsupported, choice
from numbasht._geometry.rings import Floats
from numbasht._operators.base import FORWARD, INVERSE
from numbasht.healpy._analysis import analysis_setting
from numbasht.healpy._coefficients import analysis_limits, held_by, read_alms, refitted, requested
from numbasht.healpy._filters import as_window, for_fields, gaussian, multiply_windows
from numbasht.healpy._inputs import (
    as_fields,
    as_list,
    as_maps,
    checked_nside,
    in_one_library,
    in_pixel_order,
    is_polarised,
    nside_of,
    real,
    truth,
    whole,
    without_lone_field,
)
from numbasht.healpy._pixel_windows import pixel_windows
from numbasht.healpy._transforms import make_setting, transform, transform_fields, transform_on_one_device

_FWHM_AT_NSIDE_1 = math.radians(160 / 60) * 64  # Planck's convention is 160 arcminutes at nside 64.
_SMALLEST_BEAM = float(np.finfo(float).tiny)  # Dividing by anything smaller would overflow.


def resize_alm(alm: Any, lmax: int, mmax: int, lmax_out: int, mmax_out: int) -> Any:
    """Copy coefficients into other limits, dropping those beyond and filling up with zeros.

    Parameters
    ----------
    alm : array or list of arrays
        ``(nalm,)``, ``(fields, nalm)``, or a batch ``(..., fields, nalm)``.
    lmax, mmax : int
        The limits of `alm`.
    lmax_out, mmax_out : int
        Those of the result.

    Returns
    -------
    array
        Of the dtype of `alm`. Several fields outside a batch give a list.

    Examples
    --------
    >>> import numbasht.healpy as hp
    >>> hp.resize_alm([1.0, 2.0, 3.0], 1, 1, 2, 2)
    array([1., 2., 0., 3., 0., 0.])
    """
    fields, axes = as_fields("alm", alm)
    wanted = requested(whole("lmax_out", lmax_out, 0), whole("mmax_out", mmax_out, 0), 0)
    result = refitted(fields, held_by("alm", fields, lmax, mmax), wanted)
    return result[0] if axes == 1 else as_list(result)


def _read_fwhm(name: str, fwhm: Any) -> float:
    width = real(name, fwhm, "rad")
    if width < 0:
        raise ValueError(f"{name} must be at least 0; got {width}")
    return width


def _read_beam(side: str, fwhm: Any, window: Any, fields: Array, lmax: int, polarised: bool) -> Array:
    """Return the beam of one `side`, "in" or "out". E and B share the second column of a `window`."""
    if window is None:
        beam = gaussian(fields.shape[-2], lmax, polarised, _read_fwhm(f"fwhm_{side}", fwhm), None)
        return np.ones((1, lmax + 1)) if beam is None else beam
    given = as_window(f"beam_window_{side}", window, fields)
    columns = given[:, None] if given.ndim == 1 else given
    if columns.ndim != 2 or columns.shape[0] <= lmax or columns.shape[1] < (2 if polarised else 1):
        also = ", and columns for temperature and polarisation" if polarised else ""
        raise ValueError(
            f"beam_window_{side} must have a row for each degree to lmax={lmax}{also}; "
            f"got shape {tuple(given.shape)}"
        )
    return for_fields(columns.T[:, : lmax + 1], polarised)


def _without_common_width(fwhm_in: Any, fwhm_out: Any) -> tuple[float, float]:
    """Return the narrowest two Gaussians with the same ratio, so that wide ones do not give 0 / 0."""
    excess = _read_fwhm("fwhm_out", fwhm_out) ** 2 - _read_fwhm("fwhm_in", fwhm_in) ** 2
    return math.sqrt(max(-excess, 0.0)), math.sqrt(max(excess, 0.0))


def _beam_ratio(beam_in: Array, beam_out: Array) -> Array:
    """Return ``beam_out / beam_in``, and refuse to restore a degree that the input beam has removed."""
    beam_in, beam_out = in_one_library("a beam", beam_in, beam_out)
    xp = namespace(beam_in)
    with device_of(beam_in):
        is_lost = beam_in.real < _SMALLEST_BEAM if xp is np else beam_in.real <= 0
        # Beams often leave out the monopole and dipole, which polarisation does not have at all.
        is_above_dipole = constant(np.arange(beam_in.shape[-1]) > 1, beam_in)
        is_needed = is_lost & (beam_out != 0) & is_above_dipole
        if xp is np and is_needed.any():
            degree = is_needed.nonzero()[1].min()
            raise Unsupported(
                f"the input beam, of fwhm_in or beam_window_in, vanishes at l={degree}, so it cannot be "
                f"divided out; pass lmax={degree - 1}, or a beam_window_out that is zero there too"
            )
        ratio = xp.where(is_lost, 0.0, beam_out / xp.where(is_lost, 1.0, beam_in))
        # Other libraries' beams may be traced or on a GPU, where they cannot be inspected.
        return xp.where(is_needed, math.nan, ratio)


def _pixel_window_ratio(nside_in: int, nside_out: int, lmax: int, datapath: Any) -> Floats:
    highest = 4 * min(nside_in, nside_out)
    if lmax > highest:
        raise ValueError(
            f"lmax must be at most {highest}, where the pixel window ends, unless pixwin=False; got {lmax}"
        )
    window_in = pixel_windows(nside_in, datapath)[:, : lmax + 1]
    window_out = pixel_windows(nside_out, datapath)[:, : lmax + 1]
    return window_out / np.where(window_in > 0, window_in, 1)  # Polarisation's are zero below l = 2.


def _read_dtype(dtype: Any, beside: Array) -> Any:
    """Return `dtype` as the library of `beside` spells it."""
    if dtype is None or (is_tensor(beside) and is_instance(dtype, "torch", "dtype")):
        return dtype
    try:
        dtype = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype must be a data type, or None; got {dtype!r}") from None
    return getattr(namespace(beside), dtype.name) if is_tensor(beside) else dtype


def harmonic_ud_grade(
    map_in: Any,
    nside_out: int,
    nside_in: int | None = None,
    lmax: int | None = None,
    mmax: int | None = None,
    iter: int | None = None,
    pol: bool = True,
    pixwin: bool = True,
    fwhm_in: float = 0,
    fwhm_out: float | None = 0,
    beam_window_in: Any = None,
    beam_window_out: Any = None,
    use_weights: bool = False,
    datapath: Any = None,
    use_pixel_weights: bool = True,
    dtype: Any = None,
    input_type: str = "map",
    *,
    nest: bool = False,
    method: str = "auto",
    precision: str = "double",
) -> Any:
    """Resample HEALPix maps by way of their coefficients, exchanging one beam and pixel window for another.

    UNSEEN and masked pixels count as zero. The parameters that are not listed are those of `map2alm`.

    Parameters
    ----------
    map_in : array or list of arrays
        Maps, or with ``input_type="alm"`` coefficients that have all their orders.
    nside_out : int
    nside_in : int, optional
        Needed with coefficients, and ignored with maps.
    lmax, mmax : int, optional
        What is kept: by default ``3 * nside - 1`` of the coarser grid, and all orders.
    iter : int, optional
        3 by default. Pixel weights take none.
    pixwin : bool
        Exchange the pixel windows.
    fwhm_in, fwhm_out : float
        The Gaussian beams to take out and to put in, in radians. None for `fwhm_out` means 160 arcminutes
        times ``64 / nside_out``.
    beam_window_in, beam_window_out : array, optional
        They replace the Gaussians: ``(degrees,)``, or with columns for temperature and polarisation.
    dtype : optional
        Of the result, in place of that of `precision`.
    input_type : {"map", "alm"}

    Returns
    -------
    array
        ``(..., fields, npix)``, or ``(npix,)`` for one field outside a batch.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.harmonic_ud_grade(np.ones(768), 1).round(12)
    array([1., 1., 1., 1., 1., 1., 1., 1., 1., 1., 1., 1.])
    """
    takes_maps = choice("input_type", input_type, ("map", "alm")) == "map"
    if takes_maps:
        fields, _ = as_maps("map_in", in_pixel_order("map_in", map_in, nest))
        nside_in = nside_of("map_in", fields)
    elif nside_in is None:
        raise ValueError('nside_in must be given with input_type="alm"; got None')
    else:
        fields, held, _ = read_alms("map_in", map_in, None, None)
    nside_in = checked_nside("nside_in", nside_in)
    nside_out = checked_nside("nside_out", nside_out)
    polarised = is_polarised("map_in", fields, pol)
    dtype = _read_dtype(dtype, fields)
    triangle = analysis_limits(min(nside_in, nside_out), lmax, mmax)
    lmax, mmax = triangle
    synthesis = make_setting(nside_out, triangle, nest, method, precision)

    if fwhm_out is None:
        fwhm_out = _FWHM_AT_NSIDE_1 / nside_out
    if beam_window_in is None and beam_window_out is None:
        fwhm_in, fwhm_out = _without_common_width(fwhm_in, fwhm_out)
    beam_in = _read_beam("in", fwhm_in, beam_window_in, fields, lmax, polarised)
    beam_out = _read_beam("out", fwhm_out, beam_window_out, fields, lmax, polarised)
    window = _beam_ratio(beam_in, beam_out)
    if truth("pixwin", pixwin):
        pixel_ratio = _pixel_window_ratio(nside_in, nside_out, lmax, datapath if takes_maps else None)
        window = multiply_windows(window, for_fields(pixel_ratio, polarised))

    resample = partial(transform_fields, synthesis, INVERSE, polarised=polarised, window=window)
    if takes_maps:
        quadrature = 3 if iter is None else iter, use_weights, use_pixel_weights, datapath
        analysis = analysis_setting("map_in", fields, lmax, mmax, nest, method, precision, *quadrature)

        def resample_one_spin(maps: Array, spin: int, window_rows: Array | None, into: Array | None) -> Array:
            alms = transform(analysis, FORWARD, maps, spin)
            return transform(synthesis, INVERSE, alms, spin, window_rows, into)

        result = transform_on_one_device(analysis, partial(resample, step=resample_one_spin), fields, window)
    else:
        result = transform_on_one_device(synthesis, resample, refitted(fields, held, triangle), window)

    result = without_lone_field(result)
    if dtype is None:
        return result
    with device_of(result):
        return result.to(dtype) if is_tensor(result) else result.astype(dtype, copy=False)
