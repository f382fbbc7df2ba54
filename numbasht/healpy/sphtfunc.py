"""healpy's other path to its transforms. Whatever numbasht lacks is taken from healpy on first use."""

from __future__ import annotations

import functools as _functools

from numbasht.healpy import _original
from numbasht.healpy._analysis import map2alm, map2alm_lsq, map2alm_spin
from numbasht.healpy._filters import almxfl, smoothalm
from numbasht.healpy._pixel_windows import pixwin
from numbasht.healpy._resolution import harmonic_ud_grade, resize_alm
from numbasht.healpy._simulation import synalm, synfast
from numbasht.healpy._smoothing import smoothing
from numbasht.healpy._spectra import alm2cl, anafast
from numbasht.healpy._synthesis import alm2map, alm2map_der1, alm2map_spin

__all__ = [
    "alm2cl",
    "alm2map",
    "alm2map_der1",
    "alm2map_spin",
    "almxfl",
    "anafast",
    "harmonic_ud_grade",
    "map2alm",
    "map2alm_lsq",
    "map2alm_spin",
    "pixwin",
    "resize_alm",
    "smoothalm",
    "smoothing",
    "synalm",
    "synfast",
]

__getattr__ = _functools.partial(_original.borrowed, "healpy.sphtfunc")
