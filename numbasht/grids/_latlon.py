"""Makes a grid from the latitudes and longitudes that a file holds."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._checks import MAX_GRID_SIDE
from numbasht._geometry.grids import Tabulated
from numbasht._geometry.latitudes import (
    TOLERANCE,
    cell_areas,
    covers_globe,
    exact_weights,
    leaves_small_caps,
    longitude_tolerance,
    rounding_tolerance,
)
from numbasht._geometry.rectangular import RULES
from numbasht._geometry.rings import Floats
from numbasht._geometry.samplings import rectangular
from numbasht.grids._coordinates import real_array
from numbasht.grids._grid import Grid
from numbasht.grids._rings import check_count, check_room, table


def _wrapped(degrees: Floats) -> Floats:
    return (degrees + 180) % 360 - 180


def _start_and_direction(lon: Floats) -> tuple[float, bool] | None:
    """Return the first longitude in radians and whether the rest lie westward of it.

    The result is None unless the longitudes step evenly round the whole circle.
    """
    count = len(lon)
    step = 360 / count
    tolerance = np.minimum(longitude_tolerance(lon), step / 8)
    for direction in 1, -1:
        # Each column gives an estimate of the first longitude.
        estimates = lon[0] + _wrapped(lon - lon[0] - direction * step * np.arange(count))
        lowest, highest = (estimates - tolerance).max(), (estimates + tolerance).min()
        half_steps = round(2 * estimates.mean() / step)
        if lowest <= half_steps * step / 2 <= highest:
            return np.pi * half_steps / count, direction < 0
        if lowest <= highest:
            return float(np.radians(estimates.mean().clip(lowest, highest))), direction < 0
    return None


def _why_no_circle(lon: Floats) -> str:
    steps = _wrapped(np.diff(lon))
    step = abs(steps.mean())
    if abs(_wrapped(lon[-1] - lon[0])) <= TOLERANCE and _start_and_direction(lon[:-1]):
        return "its last column repeats its first, so drop it from lon and from the maps"
    if abs(step * len(lon) - 360) < step / 2 and np.ptp(steps) < step / 4:
        return "it is further from that than its digits explain, so rebuild it with np.linspace"
    if not step or np.ptp(steps) > 4 * TOLERANCE:
        return "its steps are uneven, so use grids.points"
    if abs(step * len(lon) - 2 * np.pi) <= 1.01 * step:
        return "it seems to be in radians, so convert lat and lon to degrees"
    return f"it covers {step * len(lon):.6g}°, so give the whole circle and pad the maps, or use grids.points"


def _rule_of(lat: Floats) -> str | None:
    """Return the nearest of the rules that these latitudes follow to the digits given, if there is one."""
    from_north = np.sort(lat)[::-1]
    tolerance = rounding_tolerance(from_north)
    misses = {}
    for rule in RULES if len(lat) > 1 else ["gl"]:
        miss = abs(90 - np.degrees(rectangular(rule, (len(lat), 1)).thetas) - from_north)
        if (miss <= tolerance).all():
            misses[rule] = miss.max()
    return min(misses, key=misses.__getitem__, default=None)


def _row_weights(from_north: Floats) -> tuple[Floats, int | None]:
    """Return the rows' weights in cos θ, and the largest L for which they are exact if they cover the globe.

    Mirror images get the same weight to the last bit, so that they can share their work.
    """
    theta, mirrored = np.radians(90 - from_north), np.radians(90 + from_north[::-1])
    if not (covers_globe(theta) or leaves_small_caps(theta)):
        return np.where(from_north >= 0, cell_areas(theta), cell_areas(mirrored)[::-1]), None
    weights, band_limit = exact_weights(theta)
    if np.allclose(theta, mirrored, rtol=0, atol=1e-15):
        weights = (weights + weights[::-1]) / 2
    return weights, band_limit


def latlon(lat: Any, lon: Any) -> Grid:
    """Return the grid of maps of shape ``(len(lat), len(lon))``, from their coordinates as a file holds them.

    Latitudes that follow a known rule, to the digits given, are taken to be that rule: Gauss's, or equal
    steps with both poles, neither or one. `forward` is then exact for about as many degrees as there are
    rows, or half as many if they stop a whole step short of a pole. Other rows that cover the globe get
    weights that are exact for as many degrees as they allow, which is at best about half their number. So do
    rows that come within 5° of both poles. Rows that leave a gap, such as a band's, get their cells' areas.

    Parameters
    ----------
    lat : array
        In degrees, rising or falling.
    lon : array
        In degrees, in equal steps round the whole circle, from any longitude and in either direction.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> grid = numbasht.grids.latlon(np.linspace(-90, 90, 181), np.arange(-180, 180))
    >>> print(numbasht.forward(np.ones((181, 360)), 180, sampling=grid)[0, 179].real.round(6))
    3.544908
    """
    lat = real_array("lat", lat, "deg")
    lon = real_array("lon", lon, "deg")
    check_count("lat", lat, MAX_GRID_SIDE)
    check_count("lon", lon, MAX_GRID_SIDE)
    if abs(lat).max() > 90 + TOLERANCE:
        raise ValueError(f"lat must be from -90 to 90 degrees; got {lat.min():.9g} to {lat.max():.9g}")
    south_first = bool(len(lat) > 1 and (np.diff(lat) > 0).all())
    if not (south_first or (np.diff(lat) < 0).all()):
        raise ValueError("lat must rise or fall throughout; for rings in any order, use grids.rings")
    if (circle := _start_and_direction(lon)) is None:
        raise ValueError(f"lon must step evenly round the whole circle; {_why_no_circle(lon)}")
    phi0, westward = circle
    nlat, nlon = len(lat), len(lon)

    if rule := _rule_of(lat):
        return Grid._of(rectangular(rule, (nlat, nlon), phi0, south_first, westward))
    if nlat > 2 and abs(lat).max() < 1.6 and _rule_of(np.degrees(lat)):
        raise ValueError("lat must be in degrees; got a whole sphere's latitudes in radians")

    check_room(nlat, nlat * nlon)
    lat = lat.clip(-90, 90)
    weights = band_limit = None
    if nlat > 1:
        from_north = slice(None, None, -1 if south_first else 1)
        row_weights, band_limit = _row_weights(lat[from_north])
        weights = 2 * np.pi * row_weights[from_north] / nlon
    rows = table(np.radians(90 - lat), np.full(nlat, nlon, float), np.full(nlat, phi0), weights)
    return Grid._of(Tabulated.of(rows, flat=False, westward=westward, band_limit=band_limit))
