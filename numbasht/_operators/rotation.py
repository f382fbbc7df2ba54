"""The operator that rotates coefficients by Euler angles. `kernels/rotation/` explains the method."""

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
from numbasht.kernels.rotation import delta_product
from numbasht.kernels.rotation.common import (
    ANGLES,
    AngleReduction,
    Conversion,
    DeltaProduct,
    ScaledCoefficients,
    ZAngles,
    reduce_angles,
    round_angles,
    scale_coefficients,
    unscale_coefficients,
)

_FRACTION_BITS = 128  # of the fixed-point numbers in which the table is worked out


class RotationTables:
    """The one table that all rotations up to a band limit share."""

    def __init__(self, L: int, backend: Backend) -> None:
        self.L = L
        self.backend = backend

    @cached_property
    def ratios(self) -> Memory:
        """The ratios (j-1)!! / j!! for j < 2 L.

        Each is rounded only once, as an error that neighbours shared would build up along the recurrence.
        """
        one = 1 << _FRACTION_BITS
        ratios = [one, one]
        for j in range(2, 2 * self.L):
            ratios.append(ratios[j - 2] * (j - 1) // j)
        return self.backend.upload(np.array([ratio / one for ratio in ratios]))


@dataclass(frozen=True)
class Rotation(Operator):
    """A rotation by the Euler angles α, β and γ, which are its operand.

    Each angle is the sum of two numbers, as JAX may have only single precision. `backwards` gives the
    transpose, which is the inverse rotation.
    """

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
        layout = self.problem.arguments["layout"]
        arguments = {"L": self.problem.L, "layout": layout, "backwards": self.backwards}
        if self.problem.single:
            arguments["precision"] = "single"
        if self.in_place:
            arguments["in_place"] = True
        return arguments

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

    def _scaled_bytes(self, backend: Backend, maps: int) -> int:
        """Return the size of one buffer of scaled coefficients."""
        return backend.real_bytes * self.problem.L * (self.problem.L + 1) * self.problem.signs * maps

    def workspace_bytes(self, tables: RotationTables, maps: int) -> int:
        return 2 * self._scaled_bytes(tables.backend, maps) + 16 * ANGLES * maps

    def launches(self, tables: RotationTables, ends: Ends) -> list[Launch]:
        source, target, maps, (euler_angles,) = ends
        backend = tables.backend
        L = self.problem.L
        signs = self.problem.signs
        angles = ZAngles(
            units=backend.workspace("angle units", 8 * ANGLES * maps),
            remainders=backend.workspace("angle remainders", 8 * ANGLES * maps),
        )
        first, second = (
            ScaledCoefficients(backend.workspace(name, self._scaled_bytes(backend, maps)), tables.ratios, L)
            for name in ("scaled coefficients", "rotated coefficients")
        )
        reduction = AngleReduction(euler_angles, angles, self.backwards)
        conversion = Conversion(source, first, angles, self.problem.packed, plain=self.backwards)
        return [
            backend.each(round_angles if backend.single else reduce_angles, reduction, (ANGLES, 1, maps)),
            backend.each(scale_coefficients, conversion, (L, L, maps)),
            delta_product(backend, DeltaProduct(first, second, angles, 1, signs, maps * signs)),
            delta_product(backend, DeltaProduct(second, first, angles, 2, signs, maps * signs)),
            backend.each(unscale_coefficients, conversion._replace(flm=target), (L, L, maps)),
        ]

    def source_change(self, array: Array, operands: tuple[Array, ...], changes: tuple[Array, ...]) -> Array:
        """Return the change of the coefficients that has the effect of small `changes` of the angles.

        Those changes amount to a small rotation ω before the given one, whose generator is -i ω·J.
        """
        xp = namespace(array)
        _, beta, gamma = self._euler_angles(operands[0])
        d_alpha, d_beta, d_gamma = self._euler_angles(changes[0])
        omega_z = d_gamma + xp.cos(beta) * d_alpha
        omega_xy = xp.exp(-1j * gamma) * (1j * d_beta - xp.sin(beta) * d_alpha) / 2  # (ω_x + i ω_y) / 2
        l, m, multiplicity, below, flm, above = self._neighbours(array)
        raised = xp.sqrt(((l + m) * (l - m + 1)).clip(0)) * below
        lowered = xp.sqrt(((l - m) * (l + m + 1)).clip(0)) * above
        return -1j * multiplicity * (omega_z * m * flm + omega_xy.conj() * raised + omega_xy * lowered)

    def _euler_angles(self, operand: Array) -> list[Array]:
        """Return α, β and γ of the rotation that is applied, shaped to broadcast with the coefficients."""
        new_axes = (..., *[None] * len(self.source.shape))
        order = (2, 1, 0) if self.backwards else (0, 1, 2)
        sign = -1 if self.backwards else 1
        return [sign * operand[..., number, :].sum(-1)[new_axes] for number in order]

    def _neighbours(self, array: Array) -> tuple[Array, ...]:
        """Return each entry's l, m and multiplicity, and the coefficients of the orders m - 1, m and m + 1.

        The multiplicity is 2 where an entry stands for -m too, as it does in a packed array's transpose.
        """
        xp = namespace(array)
        L = self.problem.L
        if not self.problem.packed:
            l = as_double(indices(0, L, array))[:, None]
            m = indices(1 - L, L, array)
            flm = xp.where(abs(m) <= l, array, 0)
            return l, m, 1, xp.roll(flm, 1, -1), flm, xp.roll(flm, -1, -1)
        index = indices(0, self.source.size, array)
        degree_counts = L - indices(0, L, array)  # of each order
        order_starts = degree_counts.cumsum(0) - degree_counts
        m = xp.searchsorted(order_starts, index, side="right") - 1
        multiplicity = 1 + (m > 0) * int(self.backwards)
        flm = xp.where(m > 0, array, array.real + 0j) / multiplicity
        above = take(flm, index + L - 1 - m)
        below = xp.where(m > 0, take(flm, (index - L + m).clip(0)), -above.conj())
        return as_double(index - order_starts[m] + m), m, multiplicity, below, flm, above
