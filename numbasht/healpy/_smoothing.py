"""Convolve maps with a beam."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays.namespace import constant, device_of, namespace
from numbasht._operators.base import FORWARD, INVERSE
from numbasht.healpy._analysis import analysis_setting
from numbasht.healpy._fields import as_fields, is_polarised
from numbasht.healpy._masks import own_mask, unseen
from numbasht.healpy._transforms import transform_fields
from numbasht.healpy._windows import beam, filtered
from numbasht.kernels.pixels import UNSEEN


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
    polarised, options = is_polarised("map_in", fields, pol), (iter, use_weights, use_pixel_weights)
    setting = analysis_setting("map_in", fields, lmax, mmax, nest, method, *options)
    window = beam(fields, setting.triangle.lmax, polarised, fwhm, sigma, beam_window)
    alms = filtered(transform_fields(setting, FORWARD, fields, polarised), setting.triangle, window)
    maps = transform_fields(setting._replace(iterations=0), INVERSE, alms, polarised)
    missing, xp = unseen(fields), namespace(maps)
    if (mask := own_mask(map_in)) is not None:
        with device_of(maps):
            missing = missing | constant(mask, maps)
    if xp.__name__ == "jax.numpy" and mask is None:
        from numbasht._frameworks.jax_unseen import fill_unseen

        maps = fill_unseen(maps, fields, unseen, UNSEEN)
    elif xp is not np:
        with device_of(maps):
            maps = xp.where(missing, UNSEEN, maps)
    elif mask is None:
        maps[missing] = UNSEEN
    else:
        maps[missing] = UNSEEN
        maps = np.ma.MaskedArray(maps, missing, fill_value=UNSEEN)
    return maps[0] if axes == 1 else maps
