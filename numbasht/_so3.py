"""The descriptions of the operators of the rotation group: Wigner transforms and rotations."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from numbasht._arrays.namespace import Array, indices, namespace
from numbasht._backends.base import Backend
from numbasht._geometry.problem import Problem, Space
from numbasht._harmonic import Harmonic
from numbasht._operators.rotation import Degrees, Turns, exact_angle
from numbasht._operators.spherical import SphereTables
from numbasht._operators.wigner import WignerTables, WignerTransform
from numbasht._runtime.call import Linear
from numbasht.kernels.rotation import Angle


@dataclass(frozen=True)
class Wigner(Linear):
    """`scalar` is the transform of the slice n = 0, as a complex map even if the signal is `real`."""

    scalar: Harmonic
    N: int
    real: bool

    @cached_property
    def _slices(self) -> Problem:
        highest_spin = 0 if self.real else self.N - 1
        return dataclasses.replace(self.scalar.problem, spin=highest_spin, spin_count=highest_spin + self.N)

    def _stacked(self, space: Space) -> Space:
        shape, origin = (2 * self.N - 1, *space.shape), f"{space.origin} and N={self.N}"
        return (
            Space("f", shape, not self.real, origin)
            if space.name == "f"
            else Space("flmn", shape, True, origin)
        )

    @cached_property
    def source(self) -> Space:
        return self._stacked(self.scalar.source)

    @cached_property
    def target(self) -> Space:
        return self._stacked(self.scalar.target)

    @property
    def adjoint(self) -> Wigner:
        return Wigner(self.scalar.adjoint, self.N, self.real)

    @property
    def key(self) -> Hashable:
        return "wigner", self._slices, self.real

    @property
    def workload(self) -> tuple[Problem, int]:
        return self._slices, self._slices.spin_count

    def build(self, backend: Backend) -> WignerTables:
        return WignerTables(SphereTables(self._slices, backend), self.N, self.real)

    def operator(self, built: WignerTables) -> WignerTransform:
        return WignerTransform(built, self.scalar.name, self.scalar.iterations, self.source, self.target)

    @property
    def skips_unseen(self) -> bool:
        return self.scalar.skips_unseen

    def _orders(self, flmn: Array) -> tuple[Array, Array]:
        L = self.scalar.problem.L
        return indices(1 - self.N, self.N, flmn)[:, None, None], indices(1 - L, L, flmn)

    def before_adjoint(self, cotangent: Array) -> Array:
        """Half of a real signal's coefficients are written as copies of the others."""
        if not self.real or self.target.name == "f":
            return cotangent
        n, m = self._orders(cotangent)
        return (
            cotangent + namespace(cotangent).flip(cotangent, (-3, -1)).conj() * (1 - 2 * ((m + n) % 2))
        ) / 2

    def after_adjoint(self, cotangent: Array) -> Array:
        """And that half is not read, as the others stand for it."""
        if not self.real or self.source.name == "f":
            return cotangent
        n, m = self._orders(cotangent)
        return cotangent * (1 + namespace(cotangent).sign(n * self.scalar.problem.L + m))


def _counted_as_read(problem: Problem, flm: Array) -> Array:
    """`after_adjoint` for an operator that reads coefficients: of a real field, m > 0 stands for -m too."""
    if problem.packed:
        return flm * (1 + (indices(0, flm.shape[-1], flm) >= problem.L))
    return flm * (1 + namespace(flm).sign(indices(1 - problem.L, problem.L, flm))) if problem.real else flm


def _shared_as_written(problem: Problem, flm: Array) -> Array:
    """`before_adjoint` for an operator that writes coefficients: a real field's m < 0 are copies."""
    if problem.packed:
        return flm * (1 + (indices(0, flm.shape[-1], flm) < problem.L)) / 2
    if not problem.real:
        return flm
    signs = 1 - 2 * (indices(1 - problem.L, problem.L, flm) % 2)
    return (flm + namespace(flm).flip(flm, (-1,)).conj() * signs) / 2


@dataclass(frozen=True)
class Rotation(Linear):
    """Of the coefficients of `problem`, which has spin 0. `angles` are those of `Turns`."""

    problem: Problem
    angles: tuple[Angle, ...]

    @classmethod
    def by_euler_angles(cls, problem: Problem, alpha: float, beta: float, gamma: float) -> Rotation:
        return cls(problem, (exact_angle(gamma, -1), exact_angle(beta), exact_angle(alpha, 1)))

    @property
    def source(self) -> Space:
        return self.problem.coefficients

    @property
    def target(self) -> Space:
        return self.problem.coefficients

    @property
    def adjoint(self) -> Rotation:
        return Rotation(self.problem, tuple(Angle(-ticks, -rest) for ticks, rest in reversed(self.angles)))

    @property
    def key(self) -> Hashable:
        return "rotation", self.problem.L

    @property
    def workload(self) -> tuple[Problem, int]:
        return self.problem, 1

    def build(self, backend: Backend) -> Degrees:
        return Degrees(self.problem.L, backend)

    def operator(self, built: Degrees) -> Turns:
        return Turns(built, self.problem, self.angles)

    def before_adjoint(self, cotangent: Array) -> Array:
        return _shared_as_written(self.problem, cotangent)

    def after_adjoint(self, cotangent: Array) -> Array:
        return _counted_as_read(self.problem, cotangent)
