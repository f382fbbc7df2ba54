"""What an xarray map's coordinates say about the grid that it was given with."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._checks import warn
from numbasht._geometry.problem import Problem


def warn_if_upside_down(problem: Problem, f: Any) -> None:
    grid = problem.grid
    if not is_instance(f, "xarray", "DataArray") or grid.sampling == "points":
        return
    if len(grid.shape) != 2 or f.shape[-2:] != grid.shape or (axis := f.dims[-2]) not in f.coords:
        return
    labels = f.coords[axis]
    if str(axis).lower().startswith("lat") or "north" in str(labels.attrs.get("units")):
        heights, rise = grid.rings.cos[np.argsort(grid.offsets)], float(labels[-1]) - float(labels[0])
        if rise * (heights[-1] - heights[0]) < 0:
            warn(
                f"f's latitudes {'rise' if rise > 0 else 'fall'}, but this grid's rings run the other way; "
                "pass sampling=numbasht.grids.latlon(lat, lon) with its own coordinates"
            )
