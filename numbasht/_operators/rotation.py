"""Rotations of coefficients, as turns about z with a quarter turn between each. See `kernels/rotation.py`."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from numbasht._backends.base import Backend, Launch
from numbasht._geometry.problem import Problem
from numbasht._operators.base import Operator
from numbasht.kernels import rotation
from numbasht.kernels.binding import Memory, Parameter
from numbasht.kernels.records import Numbers

_FRACTION_BITS = 128
_TICK = (Fraction(math.pi) + Fraction(math.sin(math.pi))) / rotation.TICKS  # the sine is what math.pi lacks

NO_TURN = rotation.Angle(0, 0.0)


def exact_angle(radians: float, right_angles: int = 0) -> rotation.Angle:
    """Their sum, without the rounding that high orders would magnify."""
    numerator, denominator = radians.as_integer_ratio()  # arithmetic on fractions outlasts a small rotation
    ticks, rest = divmod(numerator * _TICK.denominator, denominator * _TICK.numerator)
    ticks = (ticks + right_angles * rotation.TICKS // 2) % (2 * rotation.TICKS)
    return rotation.Angle(ticks, rest / (denominator * _TICK.denominator))


class Degrees:
    """The one table that all rotations up to a band limit share, and their three angles."""

    def __init__(self, L: int, backend: Backend) -> None:
        self.L, self.backend = L, backend
        self.parameters: list[Any] = [(Parameter(0), Parameter(0.0)) for _ in range(3)]

    @cached_property
    def ratios(self) -> Memory:
        """(j-1)!! / j!!, rounded once: an error shared by neighbours would build up along the recurrence."""
        one = 1 << _FRACTION_BITS
        ratios = [one, one]
        for j in range(2, 2 * self.L):
            ratios.append(ratios[j - 2] * (j - 1) // j)
        return self.backend.upload(np.array([ratio / one for ratio in ratios]))


class Turns(Operator):
    """`angles` are those of the turns about z, in the order in which they act."""

    def __init__(self, degrees: Degrees, problem: Problem, angles: tuple[rotation.Angle, ...]) -> None:
        self._degrees, self._problem, self._angles = degrees, problem, angles
        key = problem.packed, len(angles)
        super().__init__(degrees.backend, key, problem.coefficients, problem.coefficients)
        self.settings = tuple(zip(chain(*degrees.parameters), chain(*angles), strict=False))

    def workspace_bytes(self, maps: int) -> int:
        return 16 * self._problem.L * (self._problem.L + 1) * self._problem.signs * maps

    def launches(self, source: Numbers, target: Numbers, maps: int) -> list[Launch]:
        backend, L, packed = self.backend, self._problem.L, self._problem.packed
        terms, spare = (
            rotation.Terms(backend.workspace(name, self.workspace_bytes(maps) // 2), self._degrees.ratios, L)
            for name in ("terms", "spare terms")
        )
        first, *later = map(rotation.Angle._make, self._degrees.parameters[: len(self._angles)])
        launches = [
            backend.each(rotation.to_terms, rotation.Conversion(source, terms, first, packed), (L, L, maps))
        ]
        for angle in later:
            args = rotation.QuarterTurn(terms, spare, angle, maps * self._problem.signs)
            launches.append(backend.quarter_turn(args))
            terms, spare = spare, terms
        return [
            *launches,
            backend.each(
                rotation.from_terms, rotation.Conversion(target, terms, NO_TURN, packed), (L, L, maps)
            ),
        ]
