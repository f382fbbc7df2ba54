"""healpy's transform functions, on a GPU or a CPU: ``import numbasht.healpy as hp``.

The functions in `__all__` are numbasht's own and need no healpy. Any other name, such as ``read_map`` or
``mollview``, is taken from healpy on first use.

They take NumPy, CuPy, PyTorch and JAX arrays, and return the same kind on the same device. An array's last
axis holds pixels, coefficients or degrees. The axis before it holds the fields, as in healpy: with
``pol=True``, three fields are I, Q, U. Any axes before these two are a batch, and a batch's results always
keep the axis of fields. So N temperature maps have the shape ``(N, 1, npix)``.
"""

from __future__ import annotations

from typing import Any

from numbasht.healpy._analysis import map2alm, map2alm_lsq, map2alm_spin
from numbasht.healpy._filters import almxfl, smoothalm
from numbasht.healpy._key import Key
from numbasht.healpy._original import from_healpy as _from_healpy
from numbasht.healpy._rotation import rotate_alm
from numbasht.healpy._simulation import synalm, synfast
from numbasht.healpy._smoothing import smoothing
from numbasht.healpy._spectra import alm2cl, anafast
from numbasht.healpy._synthesis import alm2map, alm2map_der1, alm2map_spin
from numbasht.kernels.pixels import UNSEEN

__all__ = [
    "UNSEEN",
    "Key",
    "alm2cl",
    "alm2map",
    "alm2map_der1",
    "alm2map_spin",
    "almxfl",
    "anafast",
    "map2alm",
    "map2alm_lsq",
    "map2alm_spin",
    "rotate_alm",
    "smoothalm",
    "smoothing",
    "synalm",
    "synfast",
]


def __getattr__(name: str) -> Any:
    # Tools probe every module for private names, which must not load healpy.
    if name.startswith("_") and name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _from_healpy(name, f"{__name__}.{name}", AttributeError)
