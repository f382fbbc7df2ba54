"""Conjugate gradients, and the decision that they have converged.

The host sees a few scalars for each map, and judges the error of the coefficients in three ways.

- The steps' own coefficients give the smallest eigenvalue that the iteration has met, and with it an
  estimate. That can miss a mode whose eigenvalue is far smaller still.
- A prior, or weights with no holes, give a bound that can miss nothing. Without one, the iteration goes on
  until the residual is so small that such a mode would have shown.
- Rounding limits what any residual can say. So the iteration goes in rounds, each from a residual that is
  worked out afresh, and the distance that a late round moves the solution measures what rounding has left.

Where the data may leave a null space, no residual shows the error along it. The iteration takes the rounding
errors there for a mode with an eigenvalue of zero, and the steps' coefficients say how far it has moved that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbasht._devices.base import Launch
from numbasht._geometry.rings import Floats
from numbasht._operators.fitting.equations import NormalEquations
from numbasht._operators.fitting.objective import Flags
from numbasht.kernels.fitting.solver import (
    CURVATURE,
    DIRECTION_SQUARED,
    PRECONDITIONED_SQUARED,
    RHO,
    SOLUTION_SQUARED,
)

# What `tol` applies to: the coefficients, the fitted maps, or the residual of the normal equations.
COEFFICIENTS, MAPS, RESIDUAL = "coefficients", "maps", "residual"


class Rounding(NamedTuple):
    relative: float  # the error of a transform
    least_tolerance: float
    acceptable: float  # an error that counts as converged if rounding allows no less


ROUNDING = {False: Rounding(1e-15, 1e-15, 3e-7), True: Rounding(5e-7, 1e-5, 2e-4)}  # by `single`

_DEEP = 1e-8  # an estimate this small would have been spoilt by any mode that matters
_GAP_ALLOWED_FOR = 1e4  # by that depth, below the eigenvalues that have been met
_LEAST_REDUCTION = 1e-4  # of the residual, before such an estimate is believed after a warm start
_TIGHTNESS = 0.5  # The estimate takes all the error to lie in the slowest mode, which overrates it.
_DRIFT_TIGHTNESS = 0.1  # About this share of a residual's rounding error lies along a null space.
_REVIEW_INTERVAL = 10


class ConjugateGradients:
    """Iterates with one preconditioner. Each map stops when it has converged, or has stalled.

    If the preconditioner `is_inverse` of A in every mode, then no mode can hide.
    """

    def __init__(
        self,
        equations: NormalEquations,
        preconditioner: list[Launch],
        tolerance: float,
        measures: np.ndarray,
        report: Callable[[float], None],
        is_inverse: bool,
    ) -> None:
        self._equations = equations
        self._measures = measures
        self._report = report
        objective = equations.objective
        problem = equations.vectors.problem
        maps = equations.vectors.maps
        self._rounding = ROUNDING[problem.single]
        if problem.single and problem.grid.sampling == "points":
            # Interpolation errs by more than rounding, and alike in every round, so no round sees that.
            self._rounding = self._rounding._replace(acceptable=self._rounding.acceptable / 5)
        self._tolerance = max(tolerance, self._rounding.least_tolerance)
        may_hide = (measures == COEFFICIENTS) & (not is_inverse)
        self._widest_gap = np.where(may_hide, objective.gap, 1)
        self._gap = np.where(may_hide, np.maximum(objective.outliers, objective.gap / _GAP_ALLOWED_FOR), 1)
        # The certain bound overrates the error about in proportion to L.
        self._allowed_bound = 9 * self._tolerance * max(1, problem.L / 64)
        equations.use(preconditioner)
        self._smallest = np.ones(maps)  # of the preconditioned matrix's eigenvalues, so far
        self._largest = np.zeros(maps)
        self._stretch = np.zeros(maps)  # the most that a direction's L2 norm has been, over its norm in M⁻¹
        self._share = np.ones(maps)  # rho over the direction's squared norm in M⁻¹
        self._read(equations.restart())
        equations.drift = np.where(self._norm > 0, equations.drift, 0)
        self._first_rho = self._rho
        self._most_rho = 100 * np.maximum(self._rho, self._norm**2)
        if equations.is_forced:
            equations.forcing_energy = np.fmax(
                equations.forcing_energy, np.where(self._norm == 0, self._rho, 0)
            )
        self.count = 0
        self._gave_way = False
        self._interrupted = np.zeros(maps, bool)  # the maps whose last round was cut short
        self.errors = np.full(maps, np.inf)
        self.converged = np.zeros(maps, bool)
        self.stalled = np.zeros(maps, bool)

    def _read(self, scalars: Floats) -> None:
        self._rho = abs(scalars[RHO])  # Rounding can make a tiny one negative.
        self._norm = np.sqrt(scalars[SOLUTION_SQUARED])
        stretch = np.sqrt(scalars[PRECONDITIONED_SQUARED] / self._rho)
        self._stretch = np.fmax(self._stretch, np.where(self._rho > 0, stretch, 0))

    def _estimate(self) -> Floats:
        """The error's squared norm in A is at most share · rho / smallest (Meurant and Tichý, 2019)."""
        in_energy = np.sqrt(self._share * self._rho / self._smallest)
        estimate = _TIGHTNESS * in_energy * self._stretch / np.sqrt(self._smallest) / self._norm
        if (chosen := self._measures == MAPS).any():
            size = self._norm if self._equations.is_forced else np.sqrt(self._equations.data_energy)
            estimate = np.where(chosen, in_energy / np.minimum(self._norm, size), estimate)
        if (chosen := self._measures == RESIDUAL).any():
            estimate = np.where(chosen, np.sqrt(self._rho / self._first_rho), estimate)
        return np.where(self._rho == 0, 0, estimate)

    def _is_confirmed(self, estimate: Floats, candidates: Flags) -> Flags:
        """Say which of these estimates cannot have missed a mode."""
        is_deep = estimate * self._gap <= _DEEP
        is_deep &= self._rho * self._gap**2 <= _LEAST_REDUCTION**2 * self._first_rho
        confirmed = is_deep | (self._measures != COEFFICIENTS) | (self._rho == 0)
        if (candidates & ~confirmed & self._equations.objective.is_bounded).any():
            confirmed |= self._equations.error_bound() <= self._allowed_bound * self._norm
        return candidates & confirmed

    def _noise(self) -> Floats:
        """Return the rho that rounding puts into a fresh residual."""
        equations = self._equations
        energy = np.maximum(self._largest, 1) * equations.misfit_energy + equations.forcing_energy
        return self._rounding.relative**2 * energy

    def _update_spectrum(self, diagonal: list[Floats], off_diagonal: list[Floats], chosen: Flags) -> None:
        """The steps of a round give the Lanczos matrix, whose extreme eigenvalues near those of M A."""
        from scipy.linalg.lapack import dstebz

        diagonals, off_diagonals = np.array(diagonal).T, np.array(off_diagonal).T
        for index in np.flatnonzero(chosen):
            least = diagonals[index, 0]
            if len(diagonal) > 1:
                least = dstebz(diagonals[index], off_diagonals[index, :-1], 2, 0, 0, 1, 1, 1e-300, "E")[1][0]
            lost = np.finfo(float).eps * self._largest[index]
            self._smallest[index] = min(self._smallest[index], max(least, lost))

    def _remaining(self, index: int) -> float:
        """Predict how many more iterations a map needs."""
        digits = np.log(np.clip(self.errors[index], self._tolerance, 1) / self._tolerance)
        return float(np.sqrt(self._largest[index] / self._smallest[index]) * digits / 2)

    def _round(
        self, active: Flags, most: int, gives_way: Callable[[int, float], bool]
    ) -> tuple[Flags, Floats]:
        """Iterate from a fresh residual. Return which maps met the tolerance, and how far each one moved."""
        equations = self._equations
        maps = len(active)
        # Where A may be singular, iterating on rounding errors would fill its null space.
        floor = np.where(equations.objective.is_determined, 0, self._noise())
        floor = np.maximum(floor, self._rounding.relative**2 * self._rho)
        # Only a step along the null space can make rho grow this much, and no later step takes it back.
        ceiling = np.where(
            equations.objective.is_determined, np.inf, self._most_rho / self._rounding.relative
        )
        passed = np.zeros(maps, bool)
        moved = np.zeros(maps)
        carried = np.zeros(maps)
        # This is the direction's part along a null space, which starts as the residual's rounding error.
        null_residual = null_direction = np.sqrt(floor) * ~equations.objective.is_determined
        diagonal: list[Floats] = []
        off_diagonal: list[Floats] = []
        self._share = np.where(active, 1, self._share)
        self.errors = np.where(active, self._estimate(), self.errors)
        equations.activate(active := active & (self._rho > floor))
        expects_more = False
        while active.any() and self.count < most and not self._gave_way:
            before = self._rho
            self._read(scalars := equations.iterate(expects_more))
            self.count += 1
            length = before / scalars[CURVATURE]
            ratio = self._rho / before
            sound = active & (length > 0) & np.isfinite(length + ratio)
            diagonal.append(1 / length + carried)
            off_diagonal.append(np.sqrt(ratio) / length)
            carried = ratio / length
            direction = np.where(sound, np.sqrt(scalars[DIRECTION_SQUARED]), 0)
            moved += np.where(sound, length * direction, 0)
            self._stretch = np.fmax(self._stretch, direction * np.sqrt(self._share / before))
            equations.drift += np.where(sound, length * null_direction * self._stretch, 0)
            null_direction = null_residual + ratio * null_direction
            self._share = np.where(sound, self._share / (self._share + ratio), self._share)
            self._largest = np.where(sound, np.maximum(self._largest, diagonal[-1]), self._largest)

            # An eigenvalue that is out of date can only make the estimate too small.
            estimate = self._estimate()
            ended = sound & ((self._rho <= floor) | (self._rho > ceiling))
            doubtful = sound & (estimate <= self._tolerance) | ended
            is_review = self.count % _REVIEW_INTERVAL == 0 or self.count == most
            worst = int(np.argmax(np.where(sound, estimate, -1)))
            doubtful[worst] |= is_review and sound[worst]
            if doubtful.any():
                self._update_spectrum(diagonal, off_diagonal, sound if self.count == most else doubtful)
                estimate = self._estimate()
                passed |= self._is_confirmed(estimate, sound & (estimate <= self._tolerance))
            self.errors = np.where(active, np.where(sound, estimate, np.inf), self.errors)
            self._report(float(self.errors[worst]))
            expects_more = (
                bool(estimate[worst] * ratio[worst] ** 0.5 > self._tolerance) and self.count + 1 < most
            )
            self._gave_way = is_review and gives_way(self.count, self._remaining(worst))
            if ((going_on := sound & ~passed & ~ended) != active).any():
                equations.activate(active := going_on)
        self._interrupted = active
        return passed, moved

    def run(self, chosen: Flags, most: int, gives_way: Callable[[int, float], bool]) -> None:
        """Iterate on the `chosen` maps, at most `most` times.

        `gives_way(count, remaining)` says whether to leave the rest to a stronger preconditioner.
        """
        equations = self._equations
        tolerance = self._tolerance
        # The data may be at right angles to every harmonic, or the start may be the answer.
        self.converged = chosen & (self._norm == 0) & (self._rho * self._gap**2 <= self._noise())
        if (chosen & (self._norm > 0)).any():
            self.converged |= (
                chosen & (self._norm > 0) & (equations.error_bound() <= 9 * tolerance * self._norm)
            )
        self.errors[self.converged] = 0
        last_change = np.full(len(chosen), np.inf)
        while (active := chosen & ~self.converged & ~self.stalled).any():
            opening_rho = self._rho
            passed, moved = self._round(active, most, gives_way)
            carried_rho = self._rho
            self._read(equations.restart())
            change = np.where(moved > 0, moved / self._norm, 0)
            # An iteration that runs away along a null space has a small error only beside its own huge norm.
            ran_away = self._rho > self._most_rho
            passed &= ~ran_away
            self.converged |= passed & ((self._rho <= 2 * carried_rho) | (change <= 3 * tolerance))
            self._share = np.where(active, 1, self._share)
            fresh = self._estimate()
            self.converged |= self._is_confirmed(fresh, passed & ~self.converged & (fresh <= tolerance))

            improves = (change > 0) & ((change < last_change / 3) | (self._rho < opening_rho / 100))
            improves &= ~ran_away | equations.objective.is_determined
            stalled = active & ~self.converged & ~self._interrupted & ~improves
            left = np.maximum(change, self.errors * np.where(passed, 1, self._widest_gap))
            left = np.where(self._measures == COEFFICIENTS, left, self.errors)
            self.errors = np.where(stalled, np.where(ran_away, np.inf, left), self.errors)
            self.converged |= stalled & ~ran_away & (left <= max(self._rounding.acceptable, tolerance))
            self.stalled |= stalled & ~self.converged
            last_change = change
            if self.count >= most or self._gave_way:
                break
        self._reject_drifted(chosen)

    def _reject_drifted(self, chosen: Flags) -> None:
        """A solution that may have drifted along a null space fits as well, but is not that of least norm."""
        equations = self._equations
        error = _DRIFT_TIGHTNESS * equations.drift / self._norm
        allowed = max(ROUNDING[equations.vectors.problem.single].acceptable, self._tolerance)
        drifted = chosen & self.converged & (self._measures == COEFFICIENTS) & (error > allowed)
        self.converged &= ~drifted
        self.stalled |= drifted
        self.errors = np.where(drifted, error, self.errors)
