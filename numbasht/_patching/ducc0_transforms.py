"""The functions that replace ducc0's inside ducc0. Each leaves to the original the calls that it does faster.

The limits were measured against ducc0 0.42 on one thread, by `benchmarks/crossings.py`.
"""

from __future__ import annotations

import functools
from typing import Any

from numbasht._patching.stand_ins import Function
from numbasht._runtime.selection import takes_gpu

# On a CPU, a smaller transform is over before our time in Python has been made up.
_LOWEST_L = 256
# The sweeps cost the same however few the rings are, and their cost grows with the spin.
_FEWEST_RINGS = 128
_HIGHEST_SPIN = 16


def _ring_count(arguments: dict[str, Any]) -> int | None:
    """Return the number of rings that a call names, or None if it has no rings."""
    if "theta" in arguments and "nphi" in arguments:
        return len(arguments["theta"])
    if "geometry" in arguments:
        return arguments.get("ntheta") or arguments["map"].shape[-2]
    return None


def _is_quicker(arguments: dict[str, Any]) -> bool:
    """Say whether numbasht is the quicker for a call with these keywords."""
    L = arguments["lmax"] + 1
    rings = _ring_count(arguments)
    # Points and rotations take about as much work as L rings do.
    if takes_gpu(int(L), pixels=2 * int(L) * int(rings or L)):
        return True
    return (
        "loc" not in arguments  # ducc0 sorts and interpolates as quickly on a CPU, or more so.
        and L >= _LOWEST_L
        and (rings is None or rings >= _FEWEST_RINGS)
        and arguments.get("spin", 0) <= _HIGHEST_SPIN
    )


def _where_it_pays(function: Function) -> Function:
    """Make a transform leave to ducc0 the calls at which that is quicker, by returning NotImplemented."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            # Only `rotate_alm` takes arguments by position.
            pays = _is_quicker(dict(zip(("alm", "lmax"), args, strict=False)) | kwargs)
        except (AttributeError, LookupError, TypeError):
            pays = True  # The arguments are not what ducc0 takes. Ours will convert them, or name the fault.
        return function(*args, **kwargs) if pays else NotImplemented

    return call


def replacements() -> dict[Any, dict[str, Function]]:
    """Return the replacements by name, for each of ducc0's modules."""
    import ducc0

    from numbasht.ducc0 import sht

    # The quadrature weights are no transform, so nothing is gained by replacing them.
    transforms = {
        name: _where_it_pays(getattr(sht, name)) for name in sht.__all__ if name != "get_gridweights"
    }
    experimental = {name: transforms[name] for name in transforms.keys() & sht.experimental.__all__}
    return {ducc0.sht: transforms, ducc0.sht.experimental: experimental}
