"""Angles reduced to whole ticks and a remainder, so that a multiple by any order loses no digits."""

from __future__ import annotations

import math

import numpy as np

from numbasht._compiler.language import conj, fma, inline
from numbasht.kernels.arithmetic import Wide, half_turns, wide_product, wide_sum

TICKS = 1 << 44  # in a half turn; times any order, two of those fit in 64 bits
_TURN = 2 * math.pi, 2 * math.sin(math.pi)  # the sine is what math.pi lacks
_TICK = _TURN[0] / (2 * TICKS), _TURN[1] / (2 * TICKS)
ROUNDER = 1.5 * 2.0**52  # adding it leaves no room for a fraction


def in_two_singles(value: float) -> Wide:
    high = float(np.float32(value))
    return high, value - high


_TICKS_IN_RADIAN = in_two_singles(TICKS / math.pi)


@inline
def _nearest_multiple(radians: Wide, unit: Wide) -> tuple[float, Wide]:
    """How many units that is, and what remains."""
    count = (radians[0] / unit[0] + ROUNDER) - ROUNDER
    rest = wide_sum((fma(-count, unit[0], radians[0]), 0.0), (radians[1], 0.0))
    return count, wide_sum(rest, wide_product((-count, 0.0), (unit[1], 0.0)))


@inline
def exact_angle(high: float, low: float, right_angles: int) -> complex:
    """The sum of all three, as a table holds it: ticks, and then radians that come to less than a tick."""
    if not abs(high + low) < math.inf:
        return complex(0.0, math.nan)
    radians = wide_sum((high, 0.0), (low, 0.0))
    while abs(radians[0]) > 8.0:
        radians = _nearest_multiple(radians, _TURN)[1]
    ticks, rest = _nearest_multiple(radians, _TICK)
    if rest[0] < 0:
        ticks, rest = ticks - 1, wide_sum(rest, _TICK)
    return complex(ticks + right_angles * (TICKS >> 1), rest[0])


@inline
def rounded_ticks(high: float, low: float) -> int:
    """For single precision, where two numbers hold an angle of about a turn to a tick."""
    ticks = wide_product((high, low), _TICKS_IN_RADIAN)
    return int(ticks[0]) + int(ticks[1])


@inline
def phase_of(ticks: int, rest: float, m: int) -> complex:
    """exp(-i m angle), given the two parts of an `exact_angle`."""
    return conj(half_turns(m * ticks & (2 * TICKS - 1), TICKS) * complex(1.0, m * rest))
