"""What an xarray map's coordinates say about the grid and the weights that it was given with."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._checks import warn
from numbasht._geometry.grids import RingGrid
from numbasht._geometry.problem import Problem


def _degrees(f: Any, axis: int, name: str, unit: str) -> Any:
    """The coordinates along an axis, if its name or its unit is of this kind."""
    labels = f.coords[dimension] if (dimension := f.dims[axis]) in f.coords else None
    if labels is None or labels.dtype.kind not in "iuf" or "rad" in (units := str(labels.attrs.get("units"))):
        return None
    return np.asarray(labels, float) if str(dimension).lower().startswith(name) or unit in units else None


def _disagreement(grid: RingGrid, f: Any) -> str | None:
    lat, lon = _degrees(f, -2, "lat", "north"), _degrees(f, -1, "lon", "east")
    if _degrees(f, -1, "lat", "north") is not None:
        return "last axis is latitude, where the grid has longitude; transpose it, and"
    heights = grid.rings.cos[np.argsort(grid.offsets)]
    if lat is not None and (lat[-1] - lat[0]) * (heights[-1] - heights[0]) < 0:
        return f"latitudes {'rise' if lat[-1] > lat[0] else 'fall'}, but the grid's rings run the other way;"
    step = (-360 if grid.westward else 360) / grid.shape[1]
    own = np.degrees(grid.phi0[0]) + step * np.arange(grid.shape[1])
    if lon is not None and abs((lon - own + 180) % 360 - 180).max() > abs(step) / 4:
        return f"longitudes are not the grid's, which run from {own[0]:g}° in steps of {step:g}°;"
    return None


def check_labels(problem: Problem, f: Any) -> None:
    grid = problem.grid
    is_labelled = is_instance(f, "xarray", "DataArray") and grid.sampling != "points" and len(grid.shape) == 2
    if is_labelled and f.shape[-2:] == grid.shape and (reason := _disagreement(grid, f)):
        warn(f"f's {reason} pass sampling=numbasht.grids.latlon(lat, lon) with its own coordinates")


def aligned(weights: Any, f: Any) -> Any:
    """Labelled weights go with a labelled map by their axes' names and coordinates, as they do in xarray."""
    if all(is_instance(each, "xarray", "DataArray") for each in (weights, f)) and {*weights.dims} <= {
        *f.dims
    }:
        return weights.reindex_like(f).variable.set_dims(f.dims).data
    return weights
