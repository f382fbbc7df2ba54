"""Convolve maps with a beam."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import Array, constant, device_of, namespace
from numbasht._frameworks.dispatch import is_concrete
from numbasht._geometry.problem import in_single
from numbasht._operators.base import FORWARD, INVERSE, Direction
from numbasht.healpy._analysis import analysis_setting
from numbasht.healpy._fields import as_fields, is_polarised, nside_of
from numbasht.healpy._masks import own_mask, unseen
from numbasht.healpy._placement import placed_once
from numbasht.healpy._products import mark_unseen
from numbasht.healpy._transforms import Setting, transform, transform_fields
from numbasht.healpy._triangle import to_analyse
from numbasht.healpy._windows import beam
from numbasht.kernels.arrays import UNSEEN


def _marked(maps: Array, fields: Array, single: bool) -> Array:
    if is_instance(maps, "jax", "Array"):
        from numbasht._frameworks.jax_unseen import fill_unseen

        return fill_unseen(maps, fields, unseen, UNSEEN)
    if not is_concrete(maps, fields):
        return namespace(maps).where(unseen(fields), UNSEEN, maps)
    mark_unseen(maps, fields, single)
    return maps


def _smoothed(setting: Setting, fields: Array, polarised: bool, window: Array | None) -> Array:
    """One sky's I is finished before Q and U are begun, so that it can leave a GPU while they come in."""
    each_marks = math.prod(fields.shape[:-2]) == 1 and setting.triangle.lmax >= 2

    def step(
        _: Setting, direction: Direction, own: Array, spin: int, factors: Any, into: Any = None
    ) -> Array:
        alms = transform(setting, FORWARD, own, spin)
        maps = transform(setting._replace(iterations=0), direction, alms, spin, factors, into)
        return _marked(maps, own, setting.single) if each_marks else maps

    maps = transform_fields(setting, INVERSE, fields, polarised, window, step)
    return maps if each_marks else _marked(maps, fields, setting.single)


def _masked(maps: Array, mask: np.ndarray[Any, Any]) -> Array:
    if isinstance(maps, np.ndarray):
        np.copyto(maps, UNSEEN, where=mask)
        return np.ma.MaskedArray(maps, maps == UNSEEN, fill_value=UNSEEN)
    with device_of(maps):
        return namespace(maps).where(constant(mask, maps), UNSEEN, maps)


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
    float64 array
        Of the shape of `map_in`, and NumPy's masked array if that is masked, by NumPy or by astropy.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> noise = np.random.default_rng(0).normal(size=3072)
    >>> print(hp.smoothing(noise, fwhm=np.radians(20)).std() < 0.2)
    True
    """
    fields, axes = as_fields("map_in", map_in)
    polarised, options = is_polarised("map_in", fields, pol), (iter, use_weights, use_pixel_weights, datapath)
    lmax, mmax = to_analyse(nside_of("map_in", fields), lmax, mmax)
    window = beam(fields, lmax, polarised, fwhm, sigma, beam_window, in_single(precision))
    setting = analysis_setting("map_in", fields, lmax, mmax, nest, method, precision, *options)
    maps = placed_once(setting, lambda own: _smoothed(setting, own, polarised, window), fields, window)
    if (mask := own_mask(map_in)) is not None:
        maps = _masked(maps, mask)
    return maps[0] if axes == 1 else maps
