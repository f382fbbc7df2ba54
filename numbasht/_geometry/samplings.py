"""Makes grids from a sampling's name or from plain data, and the reverse."""

from __future__ import annotations

import math
import numbers
from typing import Any

from numbasht._checks import MAX_GRID_SIDE, MAX_NSIDE, MAX_POINTS, angle, choice, flag, integer
from numbasht._geometry.grids import Healpix, RingGrid, Tabulated
from numbasht._geometry.points import Scattered
from numbasht._geometry.rectangular import RULES, DriscollHealy, McEwenWiaux, Rectangular

SAMPLINGS = ("mw", "mwss", "dh", "gl", "healpix", "cc", "f1")
_SHAPED = ("gl", "cc", "f1")  # These take a `shape`. On the others, L or nside fixes it.
_RECTANGULAR = RULES | {"dh": DriscollHealy, "mw": McEwenWiaux, "mwss": McEwenWiaux}


def grid_shape(shape: Any) -> tuple[int, int]:
    try:
        ntheta, nphi = shape
    except (TypeError, ValueError):
        raise TypeError(f"shape must be a pair (ntheta, nphi); got {shape!r}") from None
    return integer("shape[0]", ntheta, 1, MAX_GRID_SIDE), integer("shape[1]", nphi, 1, MAX_GRID_SIDE)


def _shape_for(name: str, L: int) -> tuple[int, int]:
    return {"mwss": (L + 1, 2 * L), "dh": (2 * L, 2 * L - 1)}.get(name, (L, 2 * L - 1))


def make_grid(
    sampling: Any,
    L: int,
    nside: int | None = None,
    shape: tuple[int, int] | None = None,
    ring_weights: bool = False,
) -> RingGrid:
    """Return the grid that a sampling's name stands for."""
    name = choice("sampling", sampling, SAMPLINGS)
    if shape is not None:
        if name not in _SHAPED:
            raise ValueError(f"shape is for the samplings gl, cc and f1; got shape={shape} with {name}")
        if name == "cc" and shape[0] < 2:
            raise ValueError(f"shape must have at least 2 rings for sampling cc; got {shape}")
    elif name == "healpix":
        if nside is None:
            raise ValueError("nside must be given for sampling healpix; got None")
        return Healpix(name, (12 * nside * nside,), ring_weights)
    elif name in ("cc", "f1"):
        raise ValueError(f"sampling {name} needs Plan(L, sampling={name!r}, shape=(ntheta, nphi))")
    return _RECTANGULAR[name](name, shape or _shape_for(name, L))


def arguments_of(grid: RingGrid, L: int) -> dict[str, Any]:
    """Return the arguments of `make_problem` that give this grid, by its sampling's name if that will do."""
    name = grid.sampling
    if isinstance(grid, Healpix):
        return {"sampling": name, "nside": grid.nside, "ring_weights": grid.weighted}
    if name in SAMPLINGS:
        shape: dict[str, Any] = {"shape": grid.shape} if name in _SHAPED else {}
        if make_grid(name, L, **shape) == grid:
            return {"sampling": name, **shape}
    return {"grid": grid.description}


def points(shape: Any, L: int, epsilon: Any, held: Any = None, split: Any = False) -> Scattered:
    shape = tuple(integer("each side of theta", side, 0) for side in shape)
    if math.prod(shape) > MAX_POINTS:
        raise ValueError(f"theta must hold at most {MAX_POINTS} points; got shape {shape}")
    if isinstance(epsilon, bool) or not isinstance(epsilon, numbers.Real):
        raise TypeError(f"epsilon must be a number; got {epsilon!r}")
    epsilon = float(epsilon)
    if not 0.999999e-13 <= epsilon <= 1.000001e-3:  # It may have been rounded to float32.
        raise ValueError(f"epsilon must be from 1e-13 to 1e-3; got {epsilon}")
    epsilon = min(max(epsilon, 1e-13), 1e-3)
    return Scattered("points", shape, L, epsilon, held and str(held), flag("split", split))


def rectangular(
    kind: Any, shape: Any, phi0: Any = 0.0, south_first: Any = False, westward: Any = False
) -> Rectangular:
    kind = choice("kind", kind, tuple(_RECTANGULAR))
    shape = grid_shape(shape)
    if shape[0] < 2 and kind not in ("gl", "f1", "f2", "mw", "south_pole"):
        raise ValueError(f"shape must have at least 2 rings for {kind}; got {shape}")
    phi0 = angle("phi0", phi0) + 0.0  # Adding zero removes -0.0, so equal grids have equal descriptions.
    south_first = flag("south_first", south_first)
    return _RECTANGULAR[kind](kind, shape, phi0, south_first, westward=flag("westward", westward))


def described(L: int, kind: Any, **fields: Any) -> RingGrid:
    """Return the grid whose `description` has this `kind` and these fields."""
    if kind == "rings":
        return Tabulated.of(**fields)
    if kind == "points":
        return points(L=L, **fields)
    if kind == "healpix":
        return make_grid(kind, L, integer("nside", fields["nside"], 1, MAX_NSIDE))
    return rectangular(kind, **fields)
