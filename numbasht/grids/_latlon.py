"""A grid from the coordinates in a file."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._checks import MAX_GRID_SIDE, warn
from numbasht._geometry.grids import Tabulated
from numbasht._geometry.rectangular import RULES
from numbasht._geometry.rings import Floats
from numbasht._geometry.samplings import rectangular
from numbasht.grids._coordinates import real_array
from numbasht.grids._grid import Grid
from numbasht.grids._rings import check_count, table

_TOLERANCE = 1e-3  # degrees
_NEAR_MISS = 0.02  # of a step


def _wrapped(degrees: Floats) -> Floats:
    return (degrees + 180) % 360 - 180


def _circle(lon: Floats) -> tuple[float, bool] | None:
    """The first longitude in radians and whether they run westward, if they step evenly round the circle."""
    count = len(lon)
    step = 360 / count
    tolerance = min(_TOLERANCE, step / 8)
    for direction in 1, -1:
        firsts = lon[0] + _wrapped(lon - lon[0] - direction * step * np.arange(count))
        half_steps = round(2 * firsts.mean() / step)
        if abs(firsts - half_steps * step / 2).max() <= tolerance:
            return np.pi * half_steps / count, direction < 0
        if np.ptp(firsts) <= 2 * tolerance:
            return float(np.radians(firsts.mean())), direction < 0
    return None


def _why_no_circle(lon: Floats) -> str:
    steps = _wrapped(np.diff(lon))
    step = abs(steps.mean())
    if abs(_wrapped(lon[-1] - lon[0])) <= _TOLERANCE and _circle(lon[:-1]):
        return "its last column repeats its first, so drop it from lon and from the maps"
    if abs(step * len(lon) - 360) < step / 2 and np.ptp(steps) < step / 4:
        return f"it is further than {_TOLERANCE}° from that, as if rounded, so rebuild it with np.linspace"
    if not step or np.ptp(steps) > 4 * _TOLERANCE:
        return "its steps are uneven, so use grids.points"
    if abs(step * len(lon) - 2 * np.pi) <= 1.01 * step:
        return "it seems to be in radians, so convert lat and lon to degrees"
    return f"it covers {step * len(lon):.6g}°, so give the whole circle and pad the maps, or use grids.points"


def _nearest_rule(lat: Floats) -> tuple[str, float]:
    """With the largest distance from it, in degrees."""
    kinds, theta = tuple(RULES) if len(lat) > 1 else ("gl",), np.radians(90 - np.sort(lat)[::-1])
    misses = {kind: abs(rectangular(kind, (len(lat), 1)).thetas - theta).max() for kind in kinds}
    nearest = min(kinds, key=misses.__getitem__)
    return nearest, float(np.degrees(misses[nearest]))


def _zone_areas(theta: Floats) -> Floats:
    """Cells meet half way between rings, and the outer ones reach as far on their other side."""
    middles = (theta[1:] + theta[:-1]) / 2
    edges = np.concatenate([[2 * theta[0] - middles[0]], middles, [2 * theta[-1] - middles[-1]]]).clip(
        0, np.pi
    )
    return 4 * np.pi * abs(np.sin((edges[1:] + edges[:-1]) / 2) * np.sin(np.diff(edges) / 2))


def latlon(lat: Any, lon: Any) -> Grid:
    """The grid of maps of shape ``(len(lat), len(lon))``, with their coordinates as a file holds them.

    Latitudes within 0.001° of a known rule are taken for it, and `forward` is then exact: Gauss's, or equal
    steps with both poles, neither or one. Any others, such as a band's, get their cells' areas as weights.
    Exact analysis takes about as many degrees as there are rings, or half as many if they stop a whole step
    short of a pole.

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
    check_count("lat", lat := real_array("lat", lat, "deg"), MAX_GRID_SIDE)
    check_count("lon", lon := real_array("lon", lon, "deg"), MAX_GRID_SIDE)
    if abs(lat).max() > 90 + _TOLERANCE:
        raise ValueError(f"lat must be from -90 to 90 degrees; got {lat.min():.9g} to {lat.max():.9g}")
    if not ((south_first := bool(len(lat) > 1 and (np.diff(lat) > 0).all())) or (np.diff(lat) < 0).all()):
        raise ValueError("lat must rise or fall throughout; for rings in any order, use grids.rings")
    if (circle := _circle(lon)) is None:
        raise ValueError(f"lon must step evenly round the whole circle; {_why_no_circle(lon)}")
    (phi0, westward), theta = circle, np.radians(90 - lat.clip(-90, 90))
    kind, miss = _nearest_rule(lat)
    if miss <= _TOLERANCE:
        return Grid._of(rectangular(kind, (len(lat), len(lon)), phi0, south_first, westward))
    if len(lat) > 2 and abs(lat).max() < 1.6 and _nearest_rule(np.degrees(lat))[1] <= _TOLERANCE:
        raise ValueError("lat must be in degrees; got a whole sphere's latitudes in radians")
    if miss < _NEAR_MISS * 180 / len(lat):
        warn(
            f"lat is {miss:.1g}° from a rule on which forward is exact, as if rounded, so its cells' areas "
            "are the weights; rebuild it with np.linspace, or from the Gauss-Legendre nodes"
        )
    weights = None
    if len(lat) > 1:
        # From the nearer pole, so that mirror images get the same weight to the last bit.
        weights = np.where(
            lat >= 0, _zone_areas(theta), _zone_areas(np.radians(90 + lat.clip(-90, 90)))
        ) / len(lon)
    rows = table(theta, np.full(len(lat), len(lon), float), np.full(len(lat), phi0), weights)
    return Grid._of(Tabulated.of(rows, flat=False, westward=westward))
