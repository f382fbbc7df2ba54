"""Change the band limit of coefficients, or the resolution of maps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._arrays.namespace import Array, device_of, namespace
from numbasht._checks import choice, warn
from numbasht._geometry.rings import Floats
from numbasht._operators.base import FORWARD, INVERSE, Direction
from numbasht.healpy._analysis import analysis_setting
from numbasht.healpy._arguments import checked_nside, real, truth, whole
from numbasht.healpy._coefficients import read_alms, refitted
from numbasht.healpy._fields import as_fields, as_list, is_polarised, nside_of, without_lone_field
from numbasht.healpy._pixel_windows import pixel_windows
from numbasht.healpy._placement import placed_once
from numbasht.healpy._transforms import Setting, make_setting, transform, transform_fields
from numbasht.healpy._triangle import held_by, requested, to_analyse
from numbasht.healpy._windows import as_window, for_fields, gaussian, times

_FWHM_AT_NSIDE_1 = math.radians(160 / 60) * 64  # Planck's scale: 160 arcminutes at nside 64
_SMALLEST_BEAM = float(np.finfo(float).tiny)  # below it, the reciprocal overflows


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


def _beam(side: str, fwhm: Any, window: Any, fields: Array, lmax: int, polarised: bool) -> Array:
    """``[1 or field, l]``. E and B share a window's second column."""
    if window is None:
        if (width := real(f"fwhm_{side}", fwhm, "rad")) < 0:
            raise ValueError(f"fwhm_{side} must be at least 0; got {width}")
        beam = gaussian(fields.shape[-2], lmax, polarised, width, None)
        return np.ones((1, lmax + 1)) if beam is None else beam
    given = as_window(f"beam_window_{side}", window, fields)
    columns = given[:, None] if given.ndim == 1 else given
    if columns.ndim != 2 or columns.shape[0] <= lmax or columns.shape[1] <= polarised:
        raise ValueError(
            f"beam_window_{side} must have a row for each degree to lmax={lmax}"
            f"{', and columns for temperature and polarisation' * polarised}; got shape {tuple(given.shape)}"
        )
    return for_fields(columns.T[:, : lmax + 1], polarised)


def _reciprocal(beam: Array) -> Array:
    """Zero where the beam has left nothing to restore."""
    xp = namespace(beam)
    with device_of(beam):
        lost = beam.real < _SMALLEST_BEAM if xp is np else beam.real <= 0
        if xp is np and lost[:, 2:].any():
            warn(
                f"the input beam vanishes at {lost.any(0).sum()} degrees, which are set to zero; "
                "pass a lower lmax or a narrower beam"
            )
        return xp.where(lost, 0.0, 1 / xp.where(lost, 1.0, beam))


def _pixel_ratio(nside_in: int, nside_out: int, lmax: int, datapath: Any) -> Floats:
    if lmax > (highest := 4 * min(nside_in, nside_out)):
        raise ValueError(
            f"lmax must be at most {highest}, where the pixel window ends, unless pixwin=False; got {lmax}"
        )
    before, after = (pixel_windows(nside, datapath)[:, : lmax + 1] for nside in (nside_in, nside_out))
    return after / np.where(before > 0, before, 1)


def _checked_dtype(dtype: Any, beside: Array) -> Any:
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
    from_maps = choice("input_type", input_type, ("map", "alm")) == "map"
    if from_maps:
        nside_in = nside_of("map_in", fields := as_fields("map_in", map_in)[0])
    elif nside_in is None:
        raise ValueError('nside_in must be given with input_type="alm"; got None')
    else:
        fields, held, _ = read_alms("map_in", map_in, None, None)
    nside_in, nside_out = checked_nside("nside_in", nside_in), checked_nside("nside_out", nside_out)
    polarised, dtype = is_polarised("map_in", fields, pol), _checked_dtype(dtype, fields)
    lmax, mmax = triangle = to_analyse(min(nside_in, nside_out), lmax, mmax)
    synthesis = make_setting(nside_out, triangle, nest, method, precision)
    fwhm_out = _FWHM_AT_NSIDE_1 / nside_out if fwhm_out is None else fwhm_out
    window = times(
        _beam("out", fwhm_out, beam_window_out, fields, lmax, polarised),
        _reciprocal(_beam("in", fwhm_in, beam_window_in, fields, lmax, polarised)),
    )
    if truth("pixwin", pixwin):
        ratio = _pixel_ratio(nside_in, nside_out, lmax, datapath if from_maps else None)
        window = times(window, for_fields(ratio, polarised))
    if from_maps:
        options = 3 if iter is None else iter, use_weights, use_pixel_weights, datapath
        first = analysis_setting("map_in", fields, lmax, mmax, nest, method, precision, *options)
    else:
        first, fields = synthesis, refitted(fields, held, triangle)

    def step(_: Setting, direction: Direction, own: Array, spin: int, *rest: Any) -> Array:
        return transform(
            synthesis, direction, transform(first, FORWARD, own, spin) if from_maps else own, spin, *rest
        )

    def work(own: Array) -> Array:
        return transform_fields(synthesis, INVERSE, own, polarised, window, step)

    maps = without_lone_field(placed_once(first, work, fields, window))
    with device_of(maps):
        return (
            maps if dtype is None else maps.to(dtype) if is_tensor(maps) else maps.astype(dtype, copy=False)
        )
