"""Least squares by conjugate gradients on the normal equations (CGLS).

The vectors stay on the plan's device. Only norms come to the host, which decides when each map is done.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from numbasht._backends.base import Backend, Step
from numbasht._backends.stages import numbers
from numbasht._grids import Floats
from numbasht._layouts import Space
from numbasht._operators.base import Operator, Repeated
from numbasht._operators.spherical import Sphere, Transform
from numbasht.kernels import vectors
from numbasht.kernels.binding import Memory
from numbasht.kernels.records import Numbers

_TERMS, _MOST_SUMS = 64, 1 << 16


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

    def squared_norms(self, stream: int) -> Floats:
        self._sum_squares(stream)
        self._backend.copy_out(self._sums.ctypes.data, self._device_sums, self._sums.nbytes, stream)
        return self._sums.sum(axis=1)

    def updater(self, direction: Memory) -> Callable[[Floats | float, Floats | float, int], None]:
        """A function (keep, step, stream) that sets this to keep * this + step * direction."""
        args = vectors.Update(self.memory, direction, self._scalars, self._size)
        launch = self._backend.each(vectors.update, args, (self._size, 1, self._maps))

        def update(keep: Floats | float, step: Floats | float, stream: int) -> None:
            scalars = np.empty((self._maps, 2))
            scalars[:, 0], scalars[:, 1] = keep, step
            self._backend.copy_in(self._scalars, scalars.ctypes.data, scalars.nbytes, stream)
            launch(stream)

        return update


def _ratio(a: Floats, b: Floats, where: np.ndarray) -> Floats:
    with np.errstate(all="ignore"):
        return np.where(where & (b != 0), a / b, 0.0)


class LeastSquares(Operator):
    """Minimises norm(f - inverse(flm)). It serves one call, and gathers that call's figures."""

    def __init__(
        self, sphere: Sphere, tolerance: float, most_iterations: int, report: Callable[[float], None]
    ) -> None:
        problem = sphere.problem
        super().__init__(sphere.backend, "least squares", problem.maps, problem.coefficients)
        self._problem, self._tolerance, self._most, self._report = problem, tolerance, most_iterations, report
        self._synthesis, self._adjoint = Transform(sphere, "inverse"), Transform(sphere, "inverse_adjoint")
        self.residuals: list[float] = []
        self.converged: list[bool] = []
        self.iterations = 0

    def workspace_bytes(self, maps: int) -> int:
        return self._adjoint.workspace_bytes(maps) + 8 * maps * (
            2 * self.source.parts + 3 * self.target.parts
        )

    def missing_table_bytes(self) -> int:
        return self._synthesis.missing_table_bytes() + self._adjoint.missing_table_bytes()

    def _remember(self, key: object, value: object) -> None:
        """Its steps hold this call's settings, so they are not kept."""

    def steps(self, source: Numbers, target: Numbers, maps: int) -> list[Step]:
        backend, problem = self.backend, self._problem
        metric = (problem.signs, 2 * problem.L) if problem.packed else (1, 0)  # m > 0 stands for -m too
        residual, image = (_Vector(backend, name, self.source, maps) for name in ("residual", "image"))
        solution, direction, gradient = (
            _Vector(backend, name, self.target, maps, *metric)
            for name in ("solution", "direction", "gradient")
        )
        find_gradient = Repeated(self._adjoint.steps(residual.numbers, gradient.numbers, maps), 1)
        find_image = Repeated(self._synthesis.steps(direction.numbers, image.numbers, maps), 1)
        move_solution, move_residual = solution.updater(direction.memory), residual.updater(image.memory)
        turn = direction.updater(gradient.memory)

        def iterate(stream: int) -> None:
            find_gradient(stream)
            turn(0.0, 1.0, stream)
            move_solution(0.0, 0.0, stream)
            data = misfit = residual.squared_norms(stream)
            first_slope = slope = gradient.squared_norms(stream)
            gain, bound, count = np.zeros(maps), self._tolerance**2, 0
            # Against gain * misfit, not the first slope: that would stop early on data that fit exactly.
            while (
                count < self._most
                and (active := (misfit > bound * data) & (slope > bound * gain * misfit)).any()
            ):
                find_image(stream)
                step = _ratio(slope, image.squared_norms(stream), active)
                move_solution(1.0, step, stream)
                move_residual(1.0, -step, stream)
                find_gradient(stream)
                misfit, before, slope = residual.squared_norms(stream), slope, gradient.squared_norms(stream)
                turn(_ratio(slope, before, active), 1.0, stream)
                gain, count = np.maximum(gain, _ratio(np.ones(maps), step, active)), count + 1
                self._report(float(np.sqrt(_ratio(misfit, data, active).max())))
            self.iterations = max(self.iterations, count)
            self.residuals += np.sqrt(_ratio(misfit, data, np.ones(maps, bool))).tolist()
            self.converged += (
                np.isfinite(data) & ((misfit <= bound * data) | (slope <= bound * first_slope))
            ).tolist()

        def copy(out: Numbers, values: Numbers, space: Space, skip_unseen: bool) -> Step:
            args = vectors.Copy(out, values, space.parts, skip_unseen)
            return backend.each(vectors.copy, args, (space.parts, 1, maps))

        load, store = (
            copy(residual.numbers, source, self.source, True),
            copy(target, solution.numbers, self.target, False),
        )
        return [load, _Named(iterate), store]


class _Named:
    name = "conjugate_gradients"

    def __init__(self, function: Callable[[int], None]) -> None:
        self._function = function

    def __call__(self, stream: int) -> None:
        self._function(stream)
