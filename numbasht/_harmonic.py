"""The description of the spherical transforms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from numbasht._backends.base import Backend
from numbasht._checks import integer, warn
from numbasht._geometry.problem import Problem, Space
from numbasht._operators.spherical import SphereTables, Transform
from numbasht._runtime.call import Linear


def checked_iterations(problem: Problem, iterations: object) -> int:
    count = integer("iter", iterations, 0)
    if count and problem.nside and 3 * problem.nside < problem.L:
        warn(
            f"iter diverges or stalls for L above 3 * nside (L={problem.L}, nside={problem.nside}); "
            "use iter=0, a lower L, or Plan.solve"
        )
    return count


@dataclass(frozen=True)
class Harmonic(Linear):
    """`name` is that of one of a plan's four linear methods."""

    problem: Problem
    name: str
    iterations: int = 0
    plain: bool = False  # the plain transpose of `adjoint`

    def __post_init__(self) -> None:
        if self.name.startswith("forward"):
            self.problem.check_analysis()

    @property
    def _analyses(self) -> bool:
        return self.name in ("forward", "inverse_adjoint")

    @cached_property
    def source(self) -> Space:
        return self.problem.maps if self._analyses else self.problem.coefficients

    @cached_property
    def target(self) -> Space:
        return self.problem.coefficients if self._analyses else self.problem.maps

    @property
    def adjoint(self) -> Harmonic:
        direction, _, adjoint = self.name.partition("_")
        return Harmonic(self.problem, direction if adjoint else f"{direction}_adjoint", self.iterations)

    @property
    def transposed(self) -> Harmonic:
        return replace(self.adjoint, plain=not self.plain)

    @property
    def key(self) -> Problem:
        return self.problem

    @property
    def workload(self) -> tuple[Problem, int]:
        return self.problem, 1

    def build(self, backend: Backend) -> SphereTables:
        return SphereTables(self.problem, backend)

    def operator(self, built: SphereTables) -> Transform:
        return Transform(built, self.name, self.iterations, self.plain)

    @property
    def skips_unseen(self) -> bool:
        return self.name == "forward" and not self.plain
