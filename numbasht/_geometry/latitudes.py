"""Coordinates as files hold them: how far rounding has moved them, and weights where they follow no rule.

`theta` is always two or more colatitudes in radians, from north to south. Weights are for an integral over
cos θ, so those of a whole sphere add up to 2.
"""

from __future__ import annotations

import numpy as np

from numbasht._geometry.gauss import gauss_legendre
from numbasht._geometry.rings import Floats

TOLERANCE = 1e-3  # Coordinates this many degrees apart are the same, as GRIB 1 keeps no more digits.
_FLOAT32_ERROR = 4e-5  # Single precision moves a longitude by less than this many degrees.

# A step is a gap if it is this many times the steps round it. One missing row is no gap, and two are.
_GAP_RATIO = 2.9
_NEARBY_STEPS = 5
_SMALL_CAP = np.radians(5 + TOLERANCE)  # Rows that come this close to both poles are global data, not a band.
_EXACT = 1e-11  # An error this small in the integral of a Legendre polynomial counts as rounding.


def rounding_tolerance(degrees: Floats, step: float | None = None) -> Floats:
    """Return how far each coordinate may lie from its true value, judged by the decimals that it has.

    Rounding is trusted up to an eighth of the `step`, by default the mean one, since beyond that the known
    rules could not be told apart. Whole degrees count as having one decimal.
    """
    if step is None:
        step = np.ptp(degrees) / (degrees.size - 1) if degrees.size > 1 else 0.0
    tolerance = np.zeros(degrees.shape)
    for decimals in 2, 1:
        is_rounded = abs(degrees - degrees.round(decimals)) <= _FLOAT32_ERROR
        tolerance[is_rounded] = 0.5 * 10.0**-decimals + _FLOAT32_ERROR
    return np.maximum(np.minimum(tolerance, step / 8), TOLERANCE)


def longitude_tolerance(degrees: Floats) -> Floats:
    """Return `rounding_tolerance` for a row of longitudes.

    Rounding would leave their steps uneven, so equal steps are taken to be exact.
    """
    steps = np.diff(np.sort(degrees % 360))
    if len(steps) < 2 or np.ptp(steps) <= 2 * _FLOAT32_ERROR:
        return np.full(len(degrees), TOLERANCE)
    return rounding_tolerance(degrees)


def _lower_median(steps: Floats) -> float:
    """Return a median that is one of the steps, and so is no mixture of a step and a gap."""
    return float(np.quantile(steps, 0.5, method="lower"))


def _cell_edges(theta: Floats) -> tuple[Floats, Floats, bool]:
    """Return θ at the top and at the bottom of each row's cells, and whether the rows have a gap.

    Cells meet half way between rows. Beside a gap, and at either end, a cell is as tall as those near it.
    """
    steps = np.diff(theta)
    before, after = steps.copy(), steps.copy()
    for index in np.flatnonzero(steps > _GAP_RATIO * _lower_median(steps)):
        earlier = steps[max(index - _NEARBY_STEPS, 0) : index]
        later = steps[index + 1 : index + 1 + _NEARBY_STEPS]
        before[index] = _lower_median(earlier if earlier.size else later)
        after[index] = _lower_median(later if later.size else earlier)
    is_wide = steps > _GAP_RATIO * np.maximum(before, after)

    # Steps that grow steadily, as an equal-area grid's do towards the poles, are wide but are no gaps.
    ordinary = np.pad(np.where(is_wide, 0, steps), 1)
    is_gap = is_wide & (steps > _GAP_RATIO * np.maximum(ordinary[:-2], ordinary[2:]))

    middles = (theta[1:] + theta[:-1]) / 2
    bottoms = np.where(is_gap, theta[:-1] + before / 2, middles)
    tops = np.where(is_gap, theta[1:] - after / 2, middles)
    first_top = 2 * theta[0] - bottoms[0]
    last_bottom = 2 * theta[-1] - tops[-1]
    return np.r_[first_top, tops], np.r_[bottoms, last_bottom], bool(is_gap.any())


def covers_globe(theta: Floats) -> bool:
    """Return whether the rows leave no gap, between them or across a pole."""
    tops, bottoms, has_gap = _cell_edges(theta)
    usual_step = _lower_median(np.diff(theta))
    across_poles = 2 * np.array([theta[0], np.pi - theta[-1]])
    beside_poles = np.maximum((bottoms - tops)[[0, -1]], usual_step)
    return not has_gap and bool((across_poles <= _GAP_RATIO * beside_poles).all())


def leaves_small_caps(theta: Floats) -> bool:
    """Return whether the rows would cover the globe, but for a few degrees round a pole or both."""
    has_gap = _cell_edges(theta)[2]
    return not has_gap and max(theta[0], np.pi - theta[-1]) <= _SMALL_CAP and not covers_globe(theta)


def cell_areas(theta: Floats) -> Floats:
    """Return the area of each row's cells, over 2π."""
    tops, bottoms, _ = _cell_edges(theta)
    tops, bottoms = tops.clip(min=0), bottoms.clip(max=np.pi)
    return 2 * np.sin((tops + bottoms) / 2) * np.sin((bottoms - tops) / 2)


def _exact_band_limit(cos: Floats, weights: Floats) -> int:
    """Return the largest L for which the weights integrate every Legendre polynomial up to degree 2L - 2."""
    previous, polynomial = np.ones_like(cos), cos
    degree = 1
    while degree < 2 * len(cos) and abs(np.sum(weights * polynomial)) <= _EXACT:
        following = ((2 * degree + 1) * cos * polynomial - degree * previous) / (degree + 1)
        previous, polynomial = polynomial, following
        degree += 1
    return (degree + 1) // 2


def exact_weights(theta: Floats) -> tuple[Floats, int]:
    """Return positive weights for rows that cover the globe, and the largest L for which they are exact.

    Let q_k be the polynomials in cos θ that are orthonormal under the cells' areas. The least change to the
    areas that integrates all degrees up to D is areas · Σ q_k ∫q_k, summed over k ≤ D. The highest D that
    leaves every weight positive is taken. With D + 1 rows, these are the interpolatory weights.
    """
    count = len(theta)
    cos = np.cos(theta)
    areas = cell_areas(theta)
    # The recurrence runs on Gauss's nodes too, which give the integrals.
    gauss_cos, _, gauss_weights = gauss_legendre(count // 2 + 1)
    nodes = np.concatenate([cos, gauss_cos])
    previous = np.zeros_like(nodes)
    polynomial = np.full_like(nodes, areas.sum() ** -0.5)
    weights = best = areas * 2 / areas.sum()
    norm = 0.0
    for _ in range(1, count):
        centre = np.sum(areas * cos * polynomial[:count] ** 2)
        following = (nodes - centre) * polynomial - norm * previous
        norm = np.sqrt(np.sum(areas * following[:count] ** 2))
        previous, polynomial = polynomial, following / norm
        weights = weights + areas * polynomial[:count] * np.sum(gauss_weights * polynomial[count:])
        if weights.min() > 0:
            best = weights
        elif np.sum(weights**2 / areas) > 4 / areas.min():
            break  # No positive weights are this far from the areas, and higher degrees only go further.
    return best, _exact_band_limit(cos, best)
