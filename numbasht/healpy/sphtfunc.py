"""The counterpart of `healpy.sphtfunc`, and the way from this package to healpy itself.

A name that numbasht lacks is taken from healpy, which is loaded only then. No transform is, so it does no
harm if `numbasht.patch` has replaced healpy's.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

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


def _import_healpy(module: str, wanted_for: str, error: type[Exception]) -> ModuleType:
    """Import one of healpy's own modules, or raise an `error` that says what it was wanted for."""
    if getattr(sys.modules.get("healpy"), "__name__", None) == __package__:
        # `from healpy import name` would swallow the message of an AttributeError.
        raise ImportError(
            f"{wanted_for} needs healpy itself, but sys.modules['healpy'] is numbasht.healpy. "
            "To run other packages on numbasht, call numbasht.patch() instead"
        )
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        raise error(
            f"{wanted_for} needs healpy, which cannot be imported ({cause}); run `pip install healpy`"
        ) from cause


def _from_healpy(module: str, name: str) -> Any:
    """Return an attribute of healpy's `module`, for the `__getattr__` of numbasht's counterpart to it."""
    # Tools probe every module for private names, which must not load healpy.
    if name.startswith("_") and name != "__version__":
        raise AttributeError(f"module 'numbasht.{module}' has no attribute {name!r}")
    return getattr(_import_healpy(module, f"numbasht.{module}.{name}", AttributeError), name)


def __getattr__(name: str) -> Any:
    return _from_healpy("healpy.sphtfunc", name)
