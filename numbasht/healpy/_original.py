"""The way to healpy itself, which is loaded only when something of its own is wanted."""

from __future__ import annotations

from typing import Any


def from_healpy(name: str, wanted_for: str, error: type[Exception]) -> Any:
    try:
        import healpy
    except ImportError as cause:
        raise error(
            f"{wanted_for} needs healpy, which cannot be imported ({cause}); run `pip install healpy`"
        ) from cause
    return getattr(healpy, name)
