"""Least squares by conjugate gradients on the normal equations (CGLS).

The vectors stay on the plan's device. Only norms come to the host, which decides when each map is done.
Of the grid it needs only synthesis and its adjoint.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.layouts import degrees_and_orders
from numbasht._geometry.problem import Problem, Space
from numbasht._geometry.rings import Floats
from numbasht._operators.base import INVERSE, INVERSE_ADJOINT, Direction, Ends, Operator, Repeated
from numbasht._operators.objective import Objective, preconditioner
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic
from numbasht.kernels import vectors
from numbasht.kernels.arrays import Numbers, numbers

_TERMS, _MOST_SUMS = 64, 1 << 16
# In double and in single: a relative residual that is lost in rounding. Going on makes the iterates diverge.
_ROUNDING = 1e-15, 5e-7
SINGLE_TOLERANCE = 1e-5  # the least that transforms in single precision can be held to
_STARTS = 3

Flags = NDArray[np.bool_]


class _Vector:
    """A batch of arrays in the workspace. Its norm counts the entries after `counted_once` twice."""

    def __init__(
        self, backend: Backend, name: str, space: Space, maps: int, components: int = 1, counted_once: int = 0
    ) -> None:
        self._backend, self._maps, self._size = backend, maps, space.parts
        self._box, self._is_complex = (space.parts, 1, maps), space.is_complex
        self.memory = backend.workspace(name, backend.real_bytes * space.parts * maps)
        self.numbers = numbers(self.memory)
        self._scalars = backend.workspace("scalars", 2 * backend.real_bytes * maps)
        size = space.parts // components
        terms = max(_TERMS, -(-size // _MOST_SUMS))
        count = -(-size // terms)
        self._sums = np.empty((maps, components * count), f"f{backend.real_bytes}")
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
        return self._sums.sum(axis=1, dtype=float)

    def update(self, keep: Floats | float, step: Floats | float, direction: _Vector, stream: int) -> None:
        """Set this to keep * this + step * direction."""
        if direction.memory not in self._updates:
            args = vectors.Update(self.memory, direction.memory, self._scalars, self._size)
            self._updates[direction.memory] = self._backend.each(vectors.update, args, self._box)
        scalars = np.empty((self._maps, 2), self._sums.dtype)
        scalars[:, 0], scalars[:, 1] = keep, step
        self._backend.copy_in(self._scalars, scalars.ctypes.data, scalars.nbytes, stream)
        self._updates[direction.memory](stream)

    def fill(self, values: Floats, stream: int) -> None:
        values = np.ascontiguousarray(values, self._sums.dtype)
        self._backend.copy_in(self.memory, values.ctypes.data, values.nbytes, stream)

    def loader(self, source: Numbers, skip_unseen: bool = True) -> Launch:
        args = vectors.Copy(self.numbers, source, self._size, skip_unseen)
        return self._backend.each(vectors.copy, args, self._box)

    def storer(self, target: Numbers) -> Launch:
        return self._backend.each(
            vectors.copy, vectors.Copy(target, self.numbers, self._size, False), self._box
        )

    def weigher(self, factors: _Vector, source: _Vector, keep: float = 0.0, step: float = 1.0) -> Launch:
        """A launch that sets this to keep * this + step * factors * source, for real `factors`."""
        args = vectors.Weighing(
            self.memory, source.memory, factors.memory, keep, step, self._size, self._is_complex
        )
        return self._backend.each(vectors.weigh, args, self._box)


def _ratio(a: Floats | float, b: Floats, where: Flags | bool = True) -> Floats:
    return np.where(where & (b != 0), a / b, 0.0)


class _Descent:
    """One chunk's iteration on |b - A x|², where

        flm = scales x,    A = [roots inverse scales; dampings],    b = [roots f; 0].

    `roots` are those of the weights, and the other two come with a prior. `misfit` is |b - A x|², of which
    `map_misfit` is the first block's part. `slope` is |Aᴴ(b - A x)|², and `gain` nears |A|².
    """

    def __init__(self, sphere: SphereTables, ends: Ends, objective: Objective) -> None:
        backend, problem, (source, target, maps, _) = sphere.backend, sphere.problem, ends
        self._problem, self._objective, self._maps = problem, objective, maps
        metric = (problem.signs, 2 * problem.L) if problem.packed else (1, 0)  # m > 0 stands for -m too
        self._residual, self._image = residual, image = [
            _Vector(backend, name, problem.maps, maps) for name in ("residual", "image")
        ]
        self._solution, self._direction, self._gradient = solution, direction, gradient = [
            _Vector(backend, name, problem.coefficients, maps, *metric)
            for name in ("solution", "direction", "gradient")
        ]

        def transform(direction: Direction, read: _Vector, written: _Vector) -> list[Launch]:
            return Harmonic(problem, direction).launches(sphere, Ends(read.numbers, written.numbers, maps))

        def factors(name: str, space: Space) -> _Vector:
            return _Vector(backend, name, replace(space, is_complex=False), maps)

        # `image` is spare while the gradient is found, and `gradient` while the image is.
        is_weighted, has_prior = objective.weights is not None, objective.prior is not None
        find_gradient = transform(INVERSE_ADJOINT, image if is_weighted else residual, gradient)
        find_image = transform(INVERSE, gradient if has_prior else direction, image)
        load, store = [residual.loader(source)], [solution.storer(target)]
        if is_weighted:
            self._roots = roots = factors("weights", problem.maps)
            holes = vectors.Holes(roots.memory, source, problem.maps.size, problem.maps.is_complex)
            self._leave_out_unseen = backend.each(vectors.leave_out_unseen, holes, (holes.pixels, 1, maps))
            load.append(residual.weigher(roots, residual))
            find_image.append(image.weigher(roots, image))
            find_gradient.insert(0, image.weigher(roots, residual))
        else:
            self._load_with_unseen = image.loader(source, skip_unseen=False)
        self._damped = None
        if has_prior:
            self._damped = damped = _Vector(backend, "damped", problem.coefficients, maps, *metric)
            self._scales, self._dampings = scales, dampings = [
                factors(name, problem.coefficients) for name in ("scales", "dampings")
            ]
            self._clear_solution = solution.weigher(scales, solution, step=0.0)
            find_image.insert(0, gradient.weigher(scales, direction))
            find_image.append(damped.weigher(dampings, direction))
            find_gradient += [
                damped.weigher(dampings, solution),
                gradient.weigher(scales, gradient),
                gradient.weigher(dampings, damped, keep=1.0, step=-1.0),
            ]
            store.insert(0, solution.weigher(scales, solution))
        self._find_gradient, self._find_image, self._load, self._store = (
            Repeated(backend.fused(launches), 1) for launches in (find_gradient, find_image, load, store)
        )

    def _penalty(self, stream: int) -> Floats | float:
        """The second block's squared norm, for the image or the residual that was last worked on."""
        return 0.0 if self._damped is None else self._damped.squared_norms(stream)

    def _measure(self, stream: int) -> None:
        self._find_gradient(stream)
        self.map_misfit = self._residual.squared_norms(stream)
        self.misfit = self.map_misfit + self._penalty(stream)
        self.slope = self._gradient.squared_norms(stream)

    def _set_factors(self, first: int, stream: int) -> None:
        problem, (roots, prior) = self._problem, self._objective.of_maps(range(first, first + self._maps))
        total_weight = np.full(self._maps, float(problem.maps.size))
        if roots is not None:
            self._roots.fill(roots, stream)
            self._leave_out_unseen(stream)
            total_weight = self._roots.squared_norms(stream)
        if prior is not None:
            degrees, _ = degrees_and_orders(problem)
            by_degree = preconditioner(prior, total_weight / prior.shape[1])  # Q and U share a pixel
            for vector, values in zip((self._scales, self._dampings), by_degree, strict=True):
                vector.fill(values.take(degrees, axis=-1), stream)
            self._clear_solution(stream)

    def _zeroes_unseen(self, stream: int) -> bool:
        """Whether the maps just loaded have UNSEEN pixels that count as data."""
        if self._objective.weights is not None:
            return False
        self._load_with_unseen(stream)
        self._image.update(1.0, -1.0, self._residual, stream)
        return bool((self._image.squared_norms(stream) > 0).any())

    def _normalise(self, stream: int) -> None:
        """Powers of 2 take the data's norm near 1, so that no square leaves the range of numbers."""
        top = 126 if self._problem.single else 1022
        size, leap = self._residual.squared_norms(stream), 2.0 ** (5 * top // 8)
        rough = np.where(size < 1 / leap, leap, np.where(size > leap, 1 / leap, 1.0))
        if (rough != 1).any():
            self._residual.update(0.0, rough, self._residual, stream)
            size = self._residual.squared_norms(stream)
        self._scale = np.clip(np.ldexp(rough, -(np.frexp(size)[1] // 2)), 2.0**-top, 2.0**top)
        self._residual.update(0.0, self._scale / rough, self._residual, stream)

    def start(self, first: int, stream: int) -> None:
        """`first` is the chunk's place in the batch."""
        self._set_factors(first, stream)
        self._load(stream)
        self.zeroes_unseen, self.gain = self._zeroes_unseen(stream), np.zeros(self._maps)
        self._normalise(stream)
        self._measure(stream)
        self._direction.update(0.0, 1.0, self._gradient, stream)
        self._solution.update(0.0, 0.0, self._gradient, stream)  # zero, or NaN for data that hold one

    def advance(self, active: Flags, stream: int) -> None:
        self._find_image(stream)
        curvature = self._image.squared_norms(stream) + self._penalty(stream)
        step, before = _ratio(self.slope, curvature, active), self.slope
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
    zeroes_unseen: bool = False


@dataclass(frozen=True)
class LeastSquares(Operator):
    """Minimises its `objective`. It is not linear, and serves one call."""

    name, key = "least squares", None
    problem: Problem
    objective: Objective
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
        parts = 2 * self.source.parts + 3 * self.target.parts
        parts += 0 if self.objective.weights is None else self.source.size
        parts += 0 if self.objective.prior is None else self.target.parts + 2 * self.target.size
        transforms = Harmonic(self.problem, INVERSE_ADJOINT).workspace_bytes(tables, maps)
        return tables.backend.real_bytes * maps * parts + transforms

    def missing_table_bytes(self, tables: SphereTables) -> int:
        return sum(
            Harmonic(self.problem, each).missing_table_bytes(tables) for each in (INVERSE, INVERSE_ADJOINT)
        )

    def launches(self, tables: SphereTables, ends: Ends) -> list[Launch]:
        return [_Named(partial(self._solve, _Descent(tables, ends, self.objective)))]

    @np.errstate(all="ignore")
    def _solve(self, descent: _Descent, stream: int) -> None:
        descent.start(len(self.outcome.residuals), stream)
        data, first_slope, count = descent.misfit, descent.slope, 0
        bound, floor = self.tolerance**2, _ROUNDING[self.problem.single] ** 2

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
                self.report(float(np.sqrt(_ratio(descent.map_misfit, data, active).max())))
            descent.restart(stream)
            # For data at right angles to every harmonic, the first slope is itself only rounding.
            level = descent.slope <= bound * np.maximum(first_slope, descent.gain * descent.misfit)
            converged = np.isfinite(data) & ((descent.misfit <= bound * data) | level)
            if count == self.most_iterations and self.objective.prior is not None:
                converged &= ~unfinished()  # what only a weak prior fixes is the last to show in the slope
            if count == self.most_iterations or not (~converged & unfinished()).any():
                break
        descent.finish(stream)
        self.outcome.iterations = max(self.outcome.iterations, count)
        self.outcome.residuals += np.sqrt(_ratio(descent.map_misfit, data)).tolist()
        self.outcome.converged += converged.tolist()
        self.outcome.zeroes_unseen |= descent.zeroes_unseen


class _Named:
    name = "conjugate_gradients"

    def __init__(self, function: Callable[[int], None]) -> None:
        self._function = function

    def __call__(self, stream: int) -> None:
        self._function(stream)
