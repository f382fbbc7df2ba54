"""Trigonometric functions in double precision, for kernels that need them at every point.

They are short polynomials with no tables and no calls. The system's own functions would keep a CPU from
vectorising the loop round them, and need a stack frame on a GPU. The errors are about 2e-16.
"""

from __future__ import annotations

import math

from numbasht._compiler.language import inline

# Adding this number leaves no room for a fraction, so adding and then subtracting it rounds to an integer.
_ROUNDER = 1.5 * 2.0**52

# A right angle is the sum of these two. The first has so few bits that its multiples are exact.
_RIGHT_ANGLE_HIGH = math.floor(math.pi * 2**31) / 2**32
_RIGHT_ANGLE_LOW = (math.pi / 2 - _RIGHT_ANGLE_HIGH) + math.cos(math.pi / 2)

# Each polynomial is in x², and has its lowest power first. They stand for (cos x - 1) / x² and
# (sin x - x) / x³ up to π / 4, (arctan x - x) / x³ up to tan(π / 8), and (arcsin x - x) / x³ up to 2 / 3.
# The first two are Taylor series, and the others are Chebyshev fits.
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in range(1, 9))
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9))
_ARC_TANGENT = (
    -0.3333333333333333,
    0.19999999999995516,
    -0.14285714284665682,
    0.11111111015187018,
    -0.0909090457530649,
    0.07692183125376892,
    -0.06664510525508936,
    0.05858140904866328,
    -0.050854078345894844,
    0.03923044778479309,
    -0.019175404711104935,
    0.0,
)
_ARC_SINE = (
    0.16666666666666644,
    0.0750000000002579,
    0.044642857093738934,
    0.030381948129693487,
    0.022372014438168775,
    0.01735618314932814,
    0.013912071263129622,
    0.012111285410281463,
    0.00555921895102649,
    0.031143567235816003,
    -0.08199455016948401,
    0.2589712497875154,
    -0.49773725116211776,
    0.6813408669075758,
    -0.5511493178712347,
    0.2222439384502668,
)
_TAN_OF_PI_OVER_8 = math.sqrt(2) - 1


@inline
def nearest_integer(value: float) -> float:
    """Round a value below 2**51. The result stays a float, so NaN passes through."""
    return (value + _ROUNDER) - _ROUNDER


@inline
def _cubic(terms: tuple[float, ...], first: int, x: float) -> float:
    """Sum four terms of a polynomial. Unlike Horner's, this order lets a processor overlap the steps."""
    return (terms[first] + terms[first + 1] * x) + (terms[first + 2] + terms[first + 3] * x) * (x * x)


@inline
def cos_and_sin(angle: float) -> tuple[float, float]:
    """Return the cosine and the sine of an angle. Beyond a million radians they lose digits."""
    right_angles = nearest_integer(angle * (2 / math.pi))
    rest = (angle - right_angles * _RIGHT_ANGLE_HIGH) - right_angles * _RIGHT_ANGLE_LOW
    square = rest * rest
    eighth_power = (square * square) * (square * square)
    cos = 1.0 + square * (_cubic(_COSINE, 0, square) + _cubic(_COSINE, 4, square) * eighth_power)
    sin = rest + (rest * square) * (_cubic(_SINE, 0, square) + _cubic(_SINE, 4, square) * eighth_power)

    quadrant = right_angles - 4.0 * nearest_integer(0.25 * right_angles)  # from -2 to 2
    is_odd = abs(quadrant) == 1.0
    sign = quadrant if is_odd else 1.0 - abs(quadrant)
    return sign * (-sin if is_odd else cos), sign * (cos if is_odd else sin)


@inline
def arcsin(x: float) -> float:
    """Return the arc sine of a value between -2 / 3 and 2 / 3."""
    square = x * x
    eighth_power = (square * square) * (square * square)
    series = _cubic(_ARC_SINE, 12, square)
    for first in range(8, -1, -4):
        series = series * eighth_power + _cubic(_ARC_SINE, first, square)
    return x + (x * square) * series


@inline
def arctan2(y: float, x: float) -> float:
    """Return the angle of the point (x, y), from -π to π. It is 0 at the origin."""
    is_steep = abs(y) > abs(x)
    smaller = abs(x) if is_steep else abs(y)
    larger = abs(y) if is_steep else abs(x)

    # Within an eighth of a circle, the angle is measured from the axis or the diagonal, whichever is nearer.
    near_diagonal = smaller > _TAN_OF_PI_OVER_8 * larger
    numerator = smaller - larger if near_diagonal else smaller
    denominator = smaller + larger if near_diagonal else larger
    tangent = numerator / (1.0 if denominator == 0.0 else denominator)
    square = tangent * tangent
    eighth_power = (square * square) * (square * square)
    series = _cubic(_ARC_TANGENT, 8, square) * eighth_power + _cubic(_ARC_TANGENT, 4, square)
    series = series * eighth_power + _cubic(_ARC_TANGENT, 0, square)
    angle = (math.pi / 4 if near_diagonal else 0.0) + (tangent + (tangent * square) * series)

    angle = math.pi / 2 - angle if is_steep else angle
    angle = math.pi - angle if x < 0.0 else angle
    return -angle if y < 0.0 else angle
