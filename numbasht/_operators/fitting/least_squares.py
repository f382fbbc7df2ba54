"""The operator that fits a batch of maps. It begins with the cheapest preconditioner that may do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from numbasht._devices.base import Launch
from numbasht._geometry.problem import Problem, Space
from numbasht._operators.base import FORWARD, INVERSE, INVERSE_ADJOINT, Ends, Operator
from numbasht._operators.fitting import dense, multilevel
from numbasht._operators.fitting.equations import FitTerms, NormalEquations
from numbasht._operators.fitting.iteration import COEFFICIENTS, MAPS, RESIDUAL, ConjugateGradients
from numbasht._operators.fitting.objective import Flags
from numbasht._operators.fitting.vectors import Vectors, field_groups
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic

MOST_ITERATIONS = 20_000  # if the caller sets no limit
_DENSE_ITERATIONS = 200
_PATIENCE = 30  # the iterations that a preconditioner gets before its progress is judged


class Fit(NamedTuple):
    """What stays the same from one call to the next. With `polarised`, E and B follow the scalar field."""

    problem: Problem
    tolerance: float
    most_iterations: int | None
    polarised: bool = False
    uses_values: bool = True  # or else the maps count as zero, and only mark the holes
    by_residual: bool = False  # whether the tolerance is for the residual of the normal equations

    @property
    def field_axis(self) -> tuple[int, ...]:
        return (3,) if self.polarised else self.problem.components

    @property
    def maps(self) -> Space:
        shape = self.field_axis + self.problem.grid.shape
        return replace(self.problem.maps, shape=shape, keeps_digits=True)

    @property
    def coefficients(self) -> Space:
        space = self.problem.coefficients
        return replace(space, shape=(3,) * self.polarised + space.shape, keeps_digits=True)


class MapOutcome(NamedTuple):
    residual: float
    data_norm: float
    iterations: int
    converged: bool
    error: float  # an estimate
    stalled: bool
    is_bounded: bool  # whether a prior or the weights fix every coefficient


class _Strategy:
    """Takes one chunk through the preconditioners that it needs."""

    def __init__(
        self, equations: NormalEquations, fit: Fit, has_prior: bool, report: Callable[[float], None]
    ) -> None:
        self._equations = equations
        self._fit = fit
        self._report = report
        maps = equations.vectors.maps
        self._most = fit.most_iterations or MOST_ITERATIONS
        # A forcing can push the coefficients along a null space, which the maps would not show.
        may_drift = equations.is_forced & ~equations.objective.is_determined
        self._measures = np.where(equations.is_weighted | has_prior | may_drift, COEFFICIENTS, MAPS)
        if fit.by_residual:
            self._measures = np.full(maps, RESIDUAL)
        self.count = 0
        self.errors = np.full(maps, np.inf)
        self.converged = np.zeros(maps, bool)
        self.stalled = np.zeros(maps, bool)

    @property
    def _unfinished(self) -> Flags:
        return self._equations.is_finite & ~self.converged

    def _iterate(self, preconditioner: list[Launch], chosen: Flags, worth_leaving: float = np.inf) -> None:
        """Stop early if more iterations seem to be left than a stronger preconditioner is worth."""
        iteration = ConjugateGradients(
            self._equations,
            preconditioner,
            self._fit.tolerance,
            self._measures,
            self._report,
            is_inverse=False,
        )
        iteration.run(
            chosen,
            self._most - self.count,
            lambda count, remaining: count >= _PATIENCE and remaining > worth_leaving,
        )
        self._record(iteration, chosen)

    def _record(self, iteration: ConjugateGradients, chosen: Flags) -> None:
        self.count += iteration.count
        self.converged |= iteration.converged
        self.errors[chosen] = iteration.errors[chosen]
        self.stalled[chosen] = iteration.stalled[chosen]

    def _factorise(self, chosen: Flags) -> None:
        """If even this fails where the data may not fix the answer, the tamer iterate from before is kept."""
        equations = self._equations
        vectors = equations.vectors
        before = vectors.download_coefficients(equations.solution)
        drift_before = equations.drift.copy()
        is_determined = equations.objective.is_determined
        vectors.write_coefficients(
            equations.solution, np.where((chosen & ~is_determined)[:, None], 0, before)
        )
        inverse = dense.DenseInverse(equations, chosen)
        measures = np.full(vectors.maps, COEFFICIENTS)
        iteration = ConjugateGradients(
            equations, inverse.launches(), self._fit.tolerance, measures, self._report, inverse.is_inverse
        )
        iteration.run(chosen, min(self._most - self.count, _DENSE_ITERATIONS), lambda count, remaining: False)
        self._record(iteration, chosen)
        failed = chosen & ~self.converged
        self.stalled[failed] = self.count < self._most
        if (failed := failed & ~equations.objective.is_bounded).any():
            after = vectors.download_coefficients(equations.solution)
            vectors.write_coefficients(equations.solution, np.where(failed[:, None], before, after))
            equations.drift[failed] = drift_before[failed]
            equations.restart()

    def run(self) -> None:
        equations = self._equations
        unknowns = dense.count_unknowns(equations)
        is_small = (
            unknowns <= dense.MOST_UNKNOWNS
            and not self._fit.by_residual
            and not equations.objective.is_degenerate
        )
        dense_cost = unknowns / 2 if is_small else np.inf  # in iterations

        levels = multilevel.Multilevel(equations) if multilevel.could_help(equations) else None
        preconditioner: list[Launch] = []  # the diagonal
        equations.start()
        if levels is None or levels.contrast < multilevel.LEAST_CONTRAST:
            self._iterate(preconditioner, self._unfinished, min(dense_cost, 400 if levels else np.inf))
        if levels and self._unfinished.any() and self.count < self._most:
            self._iterate(preconditioner := levels.launches(), self._unfinished, dense_cost / 2)
        if not is_small or self.count == self._most:
            return

        counts = [self.count]
        first_count = self.count
        for chosen in dense.sharing_a_matrix(equations, self._unfinished):
            self.count = first_count
            self._factorise(chosen)
            counts.append(self.count)
        self.count = max(counts)
        # The maps of a plain fit can converge where its coefficients cannot. A given limit is used up.
        goes_on = self._unfinished & ((self._measures == MAPS) | (self._fit.most_iterations is not None))
        if (goes_on := goes_on & ~equations.objective.is_bounded).any() and self.count < self._most:
            self._iterate(preconditioner, goes_on)


@dataclass(frozen=True)
class LeastSquares(Operator):
    """Minimises the objective of a `Fit`. It is not linear, waits for the device, and serves one call.

    `spaces` describes the terms that the call has, which are its operands. Each map adds to `outcomes`.
    """

    name = "least squares"
    key = None
    fit: Fit
    spaces: FitTerms
    report: Callable[[float], None]
    outcomes: list[MapOutcome] = field(default_factory=list)

    @property
    def problem(self) -> Problem:  # type: ignore[override]
        return self.fit.problem

    @cached_property
    def source(self) -> Space:
        return self.fit.maps

    @cached_property
    def target(self) -> Space:
        return self.fit.coefficients

    @cached_property
    def operands(self) -> tuple[Space, ...]:  # type: ignore[override]
        return tuple(space for space in self.spaces if space)

    @property
    def _analysis(self) -> Harmonic:
        """A transform that needs the tables and workspace of the fit's own way from maps to coefficients."""
        may_take_few_rings = self.problem.grid.nside and not self.spaces.weights
        return (
            Harmonic(self.problem, FORWARD, 1)
            if may_take_few_rings
            else Harmonic(self.problem, INVERSE_ADJOINT)
        )

    def workspace_bytes(self, tables: SphereTables, maps: int) -> int:
        reals = self.source.real_size + self.source.size + 5 * self.target.real_size
        if self.spaces.prior and self.problem.L >= multilevel.SMALLEST_L:
            fields = self.source.real_size // self.problem.grid.size if self.problem.grid.size else 1
            reals += 6 * fields * self.problem.L**2 + 5 * self.target.real_size
        transforms = self._analysis.workspace_bytes(tables, maps)
        return tables.backend.real_bytes * maps * reals + transforms * (1 + self.fit.polarised)

    def missing_table_bytes(self, tables: SphereTables) -> int:
        synthesis = Harmonic(self.problem, INVERSE)
        return synthesis.missing_table_bytes(tables) + self._analysis.missing_table_bytes(tables)

    def launches(self, tables: SphereTables, ends: Ends) -> list[Launch]:
        return [_Solving(self, tables, ends)]


@dataclass
class _Solving:
    """The one launch of a fit. What it binds depends on the data, so it binds as it goes."""

    operator: LeastSquares
    tables: SphereTables
    ends: Ends
    name: str = "conjugate_gradients"

    @np.errstate(all="ignore")
    def __call__(self, stream: int) -> None:
        fit = self.operator.fit
        spaces = self.operator.spaces
        operands = iter(self.ends.operands)
        vectors = Vectors(self.tables, field_groups(fit.problem, fit.polarised), self.ends.maps, stream)
        terms = FitTerms(*(space and next(operands) for space in spaces))
        weight_count = spaces.weights.size if spaces.weights else 0
        equations = NormalEquations(vectors, self.ends.source, terms, weight_count, fit.uses_values)
        strategy = _Strategy(equations, fit, spaces.prior is not None, self.operator.report)
        strategy.run()
        columns: tuple[np.ndarray, ...] = (
            *equations.finish(self.ends.target),
            np.full(vectors.maps, strategy.count),
            strategy.converged,
            strategy.errors,
            strategy.stalled,
            equations.objective.is_bounded,
        )
        self.operator.outcomes.extend(map(MapOutcome, *(column.tolist() for column in columns)))
