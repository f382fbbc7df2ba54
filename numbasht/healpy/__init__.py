"""healpy's transforms and pixel functions, on a GPU or a CPU: ``import numbasht.healpy as hp``.

The functions in `__all__` are numbasht's own and need no healpy. ``Rotator`` is a subclass of healpy's.
Any other name, such as ``read_map`` or ``mollview``, is taken from healpy on first use.

They take NumPy, CuPy, PyTorch and JAX arrays, and return the same kind on the same device. An array's last
axis holds pixels, coefficients or degrees. The axis before it holds the fields, as in healpy: with
``pol=True``, three fields are I, Q, U. Any axes before these two are a batch, and a batch's results always
keep the axis of fields. So N temperature maps have the shape ``(N, 1, npix)``.
"""

from __future__ import annotations

import importlib
from typing import Any

from numbasht._frameworks.random import Key
from numbasht.healpy._fitting import wiener_filter
from numbasht.healpy._pixel_lookups import (
    ang2pix,
    get_interp_weights,
    nest2ring,
    pix2ang,
    pix2vec,
    ring2nest,
    vec2pix,
)
from numbasht.healpy._pixel_maps import get_interp_val, reorder, ud_grade
from numbasht.healpy._rotation import rotate_alm
from numbasht.healpy.sphtfunc import (
    _from_healpy,
    _import_healpy,
    alm2cl,
    alm2map,
    alm2map_der1,
    alm2map_spin,
    almxfl,
    anafast,
    harmonic_ud_grade,
    map2alm,
    map2alm_lsq,
    map2alm_spin,
    pixwin,
    resize_alm,
    smoothalm,
    smoothing,
    synalm,
    synfast,
)
from numbasht.kernels.arrays import UNSEEN

__all__ = [
    "UNSEEN",
    "Key",
    "alm2cl",
    "alm2map",
    "alm2map_der1",
    "alm2map_spin",
    "almxfl",
    "anafast",
    "ang2pix",
    "get_interp_val",
    "get_interp_weights",
    "harmonic_ud_grade",
    "map2alm",
    "map2alm_lsq",
    "map2alm_spin",
    "nest2ring",
    "pix2ang",
    "pix2vec",
    "pixwin",
    "reorder",
    "resize_alm",
    "ring2nest",
    "rotate_alm",
    "smoothalm",
    "smoothing",
    "synalm",
    "synfast",
    "ud_grade",
    "vec2pix",
    "wiener_filter",
]


def __getattr__(name: str) -> Any:
    if name not in ("Rotator", "rotator"):
        return _from_healpy("healpy", name)
    # Without healpy, `hasattr` must give False, where importing the module would be an ImportError.
    _import_healpy("healpy", f"{__name__}.{name}", AttributeError)
    rotator = importlib.import_module(f"{__name__}.rotator")
    return rotator if name == "rotator" else rotator.Rotator
