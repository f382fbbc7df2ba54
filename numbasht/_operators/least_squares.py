"""Least squares by conjugate gradients on the normal equations (CGLS).

The vectors stay on the plan's device. Only norms come to the host, which decides when each map is done.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from numbasht._backends.base import Backend, Launch
from numbasht._geometry.problem import Problem, Space
from numbasht._geometry.rings import Floats
from numbasht._operators.base import INVERSE, INVERSE_ADJOINT, Direction, Ends, Operator, Repeated
from numbasht._operators.spherical import Harmonic, SphereTables
from numbasht.kernels import vectors
from numbasht.kernels.binding import Memory
from numbasht.kernels.records import Numbers, numbers

_TERMS, _MOST_SUMS = 64, 1 << 16
_ROUNDING = 1e-15  # a relative residual that is lost in rounding; going on past it makes the iterates diverge
_STARTS = 3

Flags = NDArray[np.bool_]


class _Vector:
    """A batch of arrays in the workspace. Its norm counts the entries after `counted_once` twice."""

    def __init__(
        self, backend: Backend, name: str, space: Space, maps: int, components: int = 1, counted_once: int = 0
    ) -> None:
        self._backend, self._maps, self._size = backend, maps, space.parts
        self.memory = backend.workspace(name, 8 * space.parts * maps)
        self.numbers = numbers(self.memory)
        self._scalars = backend.workspace("scalars", 16 * maps)
        size = space.parts // components
        terms = max(_TERMS, -(-size // _MOST_SUMS))
        count = -(-size // terms)
        self._sums = np.empty((maps, components * count))
        self._device_sums = backend.workspace(f"sums of {name}", self._sums.nbytes)
        strides = (terms, 1) if backend.ordinal is None else (1, count)  # a GPU's threads read side by side
        args = vectors.Squares(
            self.memory, self._device_sums, size, count, terms, *strides, counted_once or size
        )
        self._sum_squares = backend.each(vectors.sum_squares, args, (count, 1, components * maps))
        self._updates: dict[Memory, Launch] = {}

    def squared_norms(self, stream: int) -> Floats:
        self._sum_squares(stream)
        self._backend.copy_out(self._sums.ctypes.data, self._device_sums, self._sums.nbytes, stream)
        return self._sums.sum(axis=1)

    def update(self, keep: Floats | float, step: Floats | float, direction: _Vector, stream: int) -> None:
        """Set this to keep * this + step * direction."""
        if direction.memory not in self._updates:
            args = vectors.Update(self.memory, direction.memory, self._scalars, self._size)
            box = self._size, 1, self._maps
            self._updates[direction.memory] = self._backend.each(vectors.update, args, box)
        scalars = np.empty((self._maps, 2))
        scalars[:, 0], scalars[:, 1] = keep, step
        self._backend.copy_in(self._scalars, scalars.ctypes.data, scalars.nbytes, stream)
        self._updates[direction.memory](stream)

    def copier(self, outside: Numbers, inwards: bool) -> Launch:
        """A launch that copies a caller's maps in, with UNSEEN as zero, or this vector out."""
        ends = (self.numbers, outside) if inwards else (outside, self.numbers)
        args = vectors.Copy(*ends, self._size, inwards)
        return self._backend.each(vectors.copy, args, (self._size, 1, self._maps))


def _ratio(a: Floats | float, b: Floats, where: Flags | bool = True) -> Floats:
    return np.where(where & (b != 0), a / b, 0.0)


class _Descent:
    """One chunk's iteration. `misfit` is |f - A x|², `slope` is |Aᴴ(f - A x)|², and `gain` nears |A|²."""

    def __init__(self, sphere: SphereTables, ends: Ends) -> None:
        backend, problem, (source, target, maps, _) = sphere.backend, sphere.problem, ends
        metric = (problem.signs, 2 * problem.L) if problem.packed else (1, 0)  # m > 0 stands for -m too
        self._residual, self._image = (
            _Vector(backend, name, problem.maps, maps) for name in ("residual", "image")
        )
        self._solution, self._direction, self._gradient = (
            _Vector(backend, name, problem.coefficients, maps, *metric)
            for name in ("solution", "direction", "gradient")
        )

        def transform(direction: Direction, read: _Vector, written: _Vector) -> Launch:
            launches = Harmonic(problem, direction).launches(
                sphere, Ends(read.numbers, written.numbers, maps)
            )
            return Repeated(backend.fused(launches), 1)

        self._find_gradient = transform(INVERSE_ADJOINT, self._residual, self._gradient)
        self._find_image = transform(INVERSE, self._direction, self._image)
        self._load, self._store = self._residual.copier(source, True), self._solution.copier(target, False)
        self.gain = np.zeros(maps)

    def _measure(self, stream: int) -> None:
        self._find_gradient(stream)
        self.misfit, self.slope = self._residual.squared_norms(stream), self._gradient.squared_norms(stream)

    def start(self, stream: int) -> None:
        self._load(stream)
        # Powers of 2 keep the squares of very large or very small data within range.
        size = self._residual.squared_norms(stream)
        self._scale = np.where(size < 1e-200, 2.0**600, np.where(size > 1e200, 2.0**-600, 1.0))
        self._residual.update(0.0, self._scale, self._residual, stream)
        self._measure(stream)
        self._direction.update(0.0, 1.0, self._gradient, stream)
        self._solution.update(0.0, 0.0, self._gradient, stream)  # zero, or NaN for data that hold one

    def advance(self, active: Flags, stream: int) -> None:
        self._find_image(stream)
        step, before = _ratio(self.slope, self._image.squared_norms(stream), active), self.slope
        self._solution.update(1.0, step, self._direction, stream)
        self._residual.update(1.0, -step, self._image, stream)
        self._measure(stream)
        self._direction.update(_ratio(self.slope, before, active), 1.0, self._gradient, stream)
        self.gain = np.maximum(self.gain, _ratio(1.0, step, active))

    def restart(self, stream: int) -> None:
        """Work the residual out afresh: the one that `advance` carries along drifts by rounding."""
        self._direction.update(0.0, 1.0, self._solution, stream)
        self._find_image(stream)
        self._load(stream)
        self._residual.update(self._scale, -1.0, self._image, stream)
        self._measure(stream)
        self._direction.update(0.0, 1.0, self._gradient, stream)

    def finish(self, stream: int) -> None:
        self._solution.update(0.0, 1 / self._scale, self._solution, stream)
        self._store(stream)


@dataclass
class Outcome:
    """What one call's chunks have found so far."""

    residuals: list[float] = field(default_factory=list)
    converged: list[bool] = field(default_factory=list)
    iterations: int = 0


@dataclass(frozen=True)
class LeastSquares(Operator):
    """Minimises norm(f - inverse(flm)). It is not linear, and serves one call."""

    name, key = "least squares", None
    problem: Problem
    tolerance: float
    most_iterations: int
    report: Callable[[float], None]
    outcome: Outcome

    @property
    def source(self) -> Space:
        return self.problem.maps

    @property
    def target(self) -> Space:
        return self.problem.coefficients

    def workspace_bytes(self, tables: SphereTables, maps: int) -> int:
        own = 8 * maps * (2 * self.source.parts + 3 * self.target.parts)
        return own + Harmonic(self.problem, INVERSE_ADJOINT).workspace_bytes(tables, maps)

    def missing_table_bytes(self, tables: SphereTables) -> int:
        return sum(
            Harmonic(self.problem, each).missing_table_bytes(tables) for each in (INVERSE, INVERSE_ADJOINT)
        )

    def launches(self, tables: SphereTables, ends: Ends) -> list[Launch]:
        return [_Named(partial(self._solve, _Descent(tables, ends)))]

    @np.errstate(all="ignore")
    def _solve(self, descent: _Descent, stream: int) -> None:
        descent.start(stream)
        data, first_slope, count = descent.misfit, descent.slope, 0
        bound, floor = self.tolerance**2, _ROUNDING**2

        def unfinished() -> Flags:
            # Data that fit exactly must go on to a small misfit, though their slope gets small sooner.
            steepest = descent.gain * descent.misfit
            enough = np.maximum(bound * np.minimum(first_slope, steepest), floor * steepest)
            return (descent.misfit > max(bound, floor) * data) & (descent.slope > enough)

        converged = np.zeros(data.shape, bool)
        for _ in range(_STARTS):
            while count < self.most_iterations and (active := ~converged & unfinished()).any():
                descent.advance(active, stream)
                count += 1
                self.report(float(np.sqrt(_ratio(descent.misfit, data, active).max())))
            descent.restart(stream)
            # For data at right angles to every harmonic, the first slope is itself only rounding.
            level = descent.slope <= bound * np.maximum(first_slope, descent.gain * descent.misfit)
            converged = np.isfinite(data) & ((descent.misfit <= bound * data) | level)
            if count == self.most_iterations or not (~converged & unfinished()).any():
                break
        descent.finish(stream)
        self.outcome.iterations = max(self.outcome.iterations, count)
        self.outcome.residuals += np.sqrt(_ratio(descent.misfit, data)).tolist()
        self.outcome.converged += converged.tolist()


class _Named:
    name = "conjugate_gradients"

    def __init__(self, function: Callable[[int], None]) -> None:
        self._function = function

    def __call__(self, stream: int) -> None:
        self._function(stream)
