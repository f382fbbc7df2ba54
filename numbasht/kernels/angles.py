"""Angles in fixed point, whose multiples by any order can be reduced modulo 2π with no loss of digits.

An angle is an integer number of units of π / 2⁴⁴, plus a remainder in radians that is less than one unit.
"""

from __future__ import annotations

import math

import numpy as np

from numbasht._compiler.language import conj, fma, inline
from numbasht.kernels.arithmetic import Wide, exp_i_pi, wide_product, wide_sum

UNITS_IN_PI = 1 << 44  # twice this, times any order, fits in 64 bits
ROUNDER = 1.5 * 2.0**52  # adding it rounds a double to a whole number

_TWO_PI = 2 * math.pi, 2 * math.sin(math.pi)  # the sine is the rounding error of math.pi
_UNIT = _TWO_PI[0] / (2 * UNITS_IN_PI), _TWO_PI[1] / (2 * UNITS_IN_PI)


def in_two_singles(value: float) -> Wide:
    """Split a double into its nearest float32 and the rest."""
    high = float(np.float32(value))
    return high, value - high


_UNITS_IN_RADIAN = in_two_singles(UNITS_IN_PI / math.pi)


@inline
def _nearest_multiple(radians: Wide, divisor: Wide) -> tuple[float, Wide]:
    """Return the nearest whole number to the quotient, and the remainder."""
    count = (radians[0] / divisor[0] + ROUNDER) - ROUNDER
    remainder = wide_sum((fma(-count, divisor[0], radians[0]), 0.0), (radians[1], 0.0))
    return count, wide_sum(remainder, wide_product((-count, 0.0), (divisor[1], 0.0)))


@inline
def exact_angle(high: float, low: float, right_angles: int) -> complex:
    """Convert high + low + right_angles π / 2 to fixed point, and return complex(units, remainder).

    An angle that is not finite gets a remainder of NaN.
    """
    if not abs(high + low) < math.inf:
        return complex(0.0, math.nan)
    radians = wide_sum((high, 0.0), (low, 0.0))
    while abs(radians[0]) > 8.0:
        radians = _nearest_multiple(radians, _TWO_PI)[1]
    units, remainder = _nearest_multiple(radians, _UNIT)
    if remainder[0] < 0:
        units -= 1
        remainder = wide_sum(remainder, _UNIT)
    return complex(units + right_angles * (UNITS_IN_PI >> 1), remainder[0])


@inline
def rounded_angle(high: float, low: float) -> int:
    """Convert high + low to whole units in single precision, which is accurate to a unit up to about 2π."""
    units = wide_product((high, low), _UNITS_IN_RADIAN)
    return int(units[0]) + int(units[1])


@inline
def phase_of(units: int, remainder: float, m: int) -> complex:
    """Return exp(-i m angle), given the two parts of the angle that `exact_angle` gives."""
    return conj(exp_i_pi(m * units & (2 * UNITS_IN_PI - 1), UNITS_IN_PI) * complex(1.0, m * remainder))
