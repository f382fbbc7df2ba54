"""Rotations of coefficients, as turns about z with a quarter turn between each. See `kernels/rotation/`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, as_double, indices, namespace, take
from numbasht._checks import flag
from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.problem import Problem, Space, make_problem
from numbasht._operators.base import Ends, Operator
from numbasht.kernels.rotation import quarter_turn
from numbasht.kernels.rotation.common import (
    TURNS,
    Conversion,
    QuarterTurn,
    Reduction,
    Terms,
    Turns,
    from_terms,
    reduce_angles,
    round_angles,
    to_terms,
)

_FRACTION_BITS = 128


class RotationTables:
    """The one table that all rotations up to a band limit share."""

    def __init__(self, L: int, backend: Backend) -> None:
        self.L, self.backend = L, backend

    @cached_property
    def ratios(self) -> Memory:
        """(j-1)!! / j!!, rounded once: an error shared by neighbours would build up along the recurrence."""
        one = 1 << _FRACTION_BITS
        ratios = [one, one]
        for j in range(2, 2 * self.L):
            ratios.append(ratios[j - 2] * (j - 1) // j)
        return self.backend.upload(np.array([ratio / one for ratio in ratios]))


@dataclass(frozen=True)
class Rotation(Operator):
    """Each of the angles α, β and γ is the sum of two numbers, as JAX may have only single precision."""

    name = "rotation"
    operands = (Space("rotation", (3, 2), False, "three Euler angles"),)
    problem: Problem
    backwards: bool = False
    in_place: bool = False

    @classmethod
    def checked(
        cls,
        L: Any,
        layout: Any = "2d",
        backwards: Any = False,
        in_place: Any = False,
        precision: Any = "double",
    ) -> Rotation:
        problem = make_problem(L, layout=layout, precision=precision)
        return cls(problem, flag("backwards", backwards), flag("in_place", in_place))

    @property
    def arguments(self) -> dict[str, Any]:
        own = {"L": self.problem.L, "layout": self.problem.arguments["layout"], "backwards": self.backwards}
        own |= {"precision": "single"} if self.problem.single else {}
        return own | ({"in_place": True} if self.in_place else {})

    @cached_property
    def source(self) -> Space:
        return self.problem.coefficients

    @cached_property
    def target(self) -> Space:
        return self.source

    @property
    def transposed(self) -> Rotation:
        return replace(self, backwards=not self.backwards)

    @property
    def tables_key(self) -> Hashable:
        return self.name, self.problem.L, self.problem.single

    def make_tables(self, backend: Backend) -> RotationTables:
        return RotationTables(self.problem.L, backend)

    def _terms_bytes(self, backend: Backend, maps: int) -> int:
        return backend.real_bytes * self.problem.L * (self.problem.L + 1) * self.problem.signs * maps

    def workspace_bytes(self, tables: RotationTables, maps: int) -> int:
        return 2 * self._terms_bytes(tables.backend, maps) + 16 * TURNS * maps

    def launches(self, tables: RotationTables, ends: Ends) -> list[Launch]:
        (source, target, maps, (angles,)), backend = ends, tables.backend
        L, signs = self.problem.L, self.problem.signs
        turns = Turns(*(backend.workspace(name, 8 * TURNS * maps) for name in ("ticks", "rests")))
        terms, spare = (
            Terms(backend.workspace(name, self._terms_bytes(backend, maps)), tables.ratios, L)
            for name in ("terms", "spare terms")
        )
        reduction = Reduction(angles, turns, self.backwards)
        own = terms, turns, self.problem.packed, self.backwards
        return [
            backend.each(
                round_angles if backend.single else reduce_angles,
                reduction,
                (TURNS, 1, maps),
            ),
            backend.each(to_terms, Conversion(source, *own), (L, L, maps)),
            quarter_turn(backend, QuarterTurn(terms, spare, turns, 1, signs, maps * signs)),
            quarter_turn(backend, QuarterTurn(spare, terms, turns, 2, signs, maps * signs)),
            backend.each(from_terms, Conversion(target, *own), (L, L, maps)),
        ]

    def source_change(self, array: Array, operands: tuple[Array, ...], changes: tuple[Array, ...]) -> Array:
        """-i ω·J, where ω is the small rotation that comes before the given one."""
        xp, axes = namespace(array), (..., *[None] * len(self.source.shape))
        order, sign = ((2, 1, 0), -1) if self.backwards else ((0, 1, 2), 1)
        (_, beta, gamma), (d_alpha, d_beta, d_gamma) = (
            [sign * angles[..., which, :].sum(-1)[axes] for which in order]
            for (angles,) in (operands, changes)
        )
        about_z = d_gamma + xp.cos(beta) * d_alpha
        across = xp.exp(-1j * gamma) * (1j * d_beta - xp.sin(beta) * d_alpha) / 2  # (ω_x + i ω_y) / 2
        l, m, counts, below, flm, above = self._neighbours(array)
        raised = xp.sqrt(((l + m) * (l - m + 1)).clip(0)) * below
        lowered = xp.sqrt(((l - m) * (l + m + 1)).clip(0)) * above
        return -1j * counts * (about_z * m * flm + across.conj() * raised + across * lowered)

    def _neighbours(self, array: Array) -> tuple[Array, ...]:
        """Each entry's l and m, how often the array counts it, and the coefficients at m - 1, m and m + 1."""
        xp, L = namespace(array), self.problem.L
        if not self.problem.packed:
            l, m = as_double(indices(0, L, array))[:, None], indices(1 - L, L, array)
            flm = xp.where(abs(m) <= l, array, 0)
            return l, m, 1, xp.roll(flm, 1, -1), flm, xp.roll(flm, -1, -1)
        at, orders = indices(0, self.source.size, array), indices(0, L, array)
        firsts = (L - orders).cumsum(0) - (L - orders)
        m = xp.searchsorted(firsts, at, side="right") - 1
        counts = 1 + (m > 0) * int(self.backwards)  # a transpose's entries stand for -m too
        flm = xp.where(m > 0, array, array.real + 0j) / counts
        above = take(flm, at + L - 1 - m)
        below = xp.where(m > 0, take(flm, (at - L + m).clip(0)), -above.conj())
        return as_double(at - firsts[m] + m), m, counts, below, flm, above
