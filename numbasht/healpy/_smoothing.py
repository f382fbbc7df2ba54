"""`smoothing`, which convolves maps with a beam and marks their missing pixels again afterwards."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from numbasht._arrays.conversion import as_supported_array
from numbasht._arrays.holes import masked_entries
from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import Array, constant, device_of, namespace
from numbasht._frameworks.dispatch import dispatch, is_concrete
from numbasht._geometry.problem import in_single
from numbasht._operators.base import FORWARD, INVERSE
from numbasht.healpy._analysis import analysis_setting
from numbasht.healpy._coefficients import analysis_limits
from numbasht.healpy._filters import beam
from numbasht.healpy._inputs import as_maps, in_pixel_order, is_numpy_masked, is_polarised, nside_of, unseen
from numbasht.healpy._transforms import (
    Setting,
    one_pass_call,
    transform,
    transform_fields,
    transform_on_one_device,
)
from numbasht.kernels.arrays import UNSEEN


def _copy_unseen(smoothed: Array, original: Array, single: bool) -> Array:
    """Return `smoothed` with UNSEEN wherever `original` has it. A concrete array is changed in place."""
    if is_instance(smoothed, "jax", "Array"):
        from numbasht._frameworks.jax_unseen import fill_unseen  # This imports JAX.

        return fill_unseen(smoothed, original, unseen, UNSEEN)
    if not is_concrete(smoothed, original):
        return namespace(smoothed).where(unseen(original), UNSEEN, smoothed)
    # No framework is tracing these arrays, so one kernel can write UNSEEN in place.
    dispatch(one_pass_call("marks", single, size=smoothed.shape[-1]), smoothed, original, into=smoothed)
    return smoothed


def _smooth(analysis: Setting, polarised: bool, window: Array | None, fields: Array) -> Array:
    # For a single sky, UNSEEN is restored right after each spin, so that a GPU can send the intensity to the
    # host while Q and U are being smoothed. In a batch, one spin's maps are not contiguous, and below degree
    # 2 there is no step for spin 2. In those cases UNSEEN is restored at the end.
    is_one_sky = math.prod(fields.shape[:-2]) == 1
    marks_each_spin = is_one_sky and analysis.triangle.lmax >= 2

    def smooth_one_spin(maps: Array, spin: int, beam_rows: Array | None, into: Array | None) -> Array:
        alms = transform(analysis, FORWARD, maps, spin)
        # This must stay inside, as `torch.compile` in PyTorch 2.11 loses its fields at a graph break.
        synthesis = analysis._replace(iterations=0)
        smoothed = transform(synthesis, INVERSE, alms, spin, beam_rows, into)
        return _copy_unseen(smoothed, maps, analysis.single) if marks_each_spin else smoothed

    # `smooth_one_spin` does both transforms. INVERSE only says that the result has the shape of maps.
    smoothed = transform_fields(analysis, INVERSE, fields, polarised, window, smooth_one_spin)
    return smoothed if marks_each_spin else _copy_unseen(smoothed, fields, analysis.single)


def _mark_masked(smoothed: Array, mask: np.ndarray[Any, Any]) -> Array:
    if isinstance(smoothed, np.ndarray):
        np.copyto(smoothed, UNSEEN, where=mask)
        return smoothed
    with device_of(smoothed):
        return namespace(smoothed).where(constant(mask, smoothed), UNSEEN, smoothed)


def smoothing(
    map_in: Any,
    fwhm: float = 0.0,
    sigma: float | None = None,
    beam_window: Any = None,
    pol: bool = True,
    iter: int = 3,
    lmax: int | None = None,
    mmax: int | None = None,
    use_weights: bool = False,
    use_pixel_weights: bool = False,
    datapath: Any = None,
    verbose: bool = True,
    nest: bool = False,
    *,
    method: str = "auto",
    precision: str = "double",
) -> Any:
    """Convolve HEALPix maps with a beam: `map2alm`, `smoothalm` and `alm2map`, with their parameters.

    UNSEEN and masked pixels count as zero, and are UNSEEN in the result. With no beam, the maps are still
    cut off at `lmax`.

    Returns
    -------
    array
        It has the shape of `map_in`, in float64 unless `precision` is "single". It is
        NumPy's masked array if `map_in` is NumPy's or astropy's.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> noise = np.random.default_rng(0).normal(size=3072)
    >>> print(hp.smoothing(noise, fwhm=np.radians(20)).std() < 0.2)
    True
    """
    map_in = in_pixel_order("map_in", map_in, nest)
    # A container such as a netCDF variable reads its file at each access, so its values are taken once.
    values = map_in if isinstance(map_in, (list, tuple, np.ndarray)) else as_supported_array("map_in", map_in)
    fields, input_ndim = as_maps("map_in", values)
    polarised = is_polarised("map_in", fields, pol)
    lmax, mmax = analysis_limits(nside_of("map_in", fields), lmax, mmax)
    window = beam(fields, lmax, polarised, fwhm, sigma, beam_window, in_single(precision))
    quadrature = iter, use_weights, use_pixel_weights, datapath
    setting = analysis_setting("map_in", fields, lmax, mmax, nest, method, precision, *quadrature)
    smoothed = transform_on_one_device(setting, partial(_smooth, setting, polarised, window), fields, window)

    # Masked pixels were read as zeros, not as UNSEEN, so they are not marked yet.
    mask = masked_entries("map_in", map_in, None if values is map_in else values)
    if mask is not None:
        smoothed = _mark_masked(smoothed, mask)
    if isinstance(smoothed, np.ndarray) and is_numpy_masked(map_in):
        smoothed = np.ma.MaskedArray(smoothed, smoothed == UNSEEN, fill_value=UNSEEN)
    return smoothed[0] if input_ndim == 1 else smoothed
