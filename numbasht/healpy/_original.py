"""The way to healpy itself, which is loaded only when something of its own is wanted.

No transform comes this way, so it does no harm if healpy's have been replaced with numbasht's.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any


def healpys(module: str, wanted_for: str, error: type[Exception]) -> ModuleType:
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


def borrowed(module: str, name: str) -> Any:
    """The `__getattr__` of numbasht's counterpart to healpy's `module`."""
    # Tools probe every module for private names, which must not load healpy.
    if name.startswith("_") and name != "__version__":
        raise AttributeError(f"module 'numbasht.{module}' has no attribute {name!r}")
    return getattr(healpys(module, f"numbasht.{module}.{name}", AttributeError), name)
