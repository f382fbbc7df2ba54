"""The preconditioner for small problems that nothing else cures: a factorisation of the normal matrix itself.

One batch of transforms gives the matrix, and the host factorises it. It is only a preconditioner, so the
iteration still removes the rounding errors that forming the matrix brings, and still judges the result.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Launch
from numbasht._geometry.rings import Floats, Integers
from numbasht._operators.fitting.equations import NormalEquations
from numbasht._operators.fitting.iteration import ROUNDING
from numbasht._operators.fitting.objective import Flags, diagonals
from numbasht._operators.fitting.vectors import Vectors, part_of

MOST_UNKNOWNS = 9000  # real ones, whose matrix takes 650 MB
_BATCH_PIXELS = 1 << 20
_GAP = {False: 1e-9, True: 1e-2}  # by `single`: the least pivot, if those below are to count as zero


def count_unknowns(equations: NormalEquations) -> int:
    """Return the number of real unknowns, for the map that has most."""
    vectors = equations.vectors
    orders = 2 * np.minimum(np.arange(vectors.problem.L), vectors.problem.mmax) + 1
    return int((equations.objective.moves @ orders).sum(1).max()) * (1 if vectors.is_real else 2)


def _weights_of(equations: NormalEquations, index: int) -> list[Memory]:
    vectors = equations.vectors
    field_bytes = vectors.pixels * vectors.backend.real_bytes
    pairs = zip(vectors.groups, equations.weights, strict=False)
    return [part_of(weights, index * group.fields * field_bytes) for group, weights in pairs]


def sharing_a_matrix(equations: NormalEquations, chosen: Flags) -> list[Flags]:
    """Divide the chosen maps into sets that have the same weights and prior."""
    vectors, sets = equations.vectors, dict[bytes, Flags]()
    for index in map(int, np.flatnonzero(chosen)):
        digest = hashlib.sha256(
            equations.objective.precision[index].tobytes() + equations.gains[index].tobytes()
        )
        digest.update(equations.objective.beam[index * bool(vectors.beam_stride)].tobytes())
        for group, weights in zip(vectors.groups, _weights_of(equations, index), strict=False):
            digest.update(vectors.download(weights, (group.fields * vectors.pixels,)).data)
        sets.setdefault(digest.digest(), np.zeros(vectors.maps, bool))[index] = True
    return list(sets.values())


def _normal_matrix(equations: NormalEquations, index: int, places: Integers) -> Floats:
    """Return one map's A, transposed, by applying it to batches of unit vectors."""
    given, objective = equations.vectors, equations.objective
    maps = max(1, min(len(places), 64, _BATCH_PIXELS // max(given.pixels, given.entries)))
    vectors = Vectors(given.tables, given.groups, maps, given.stream, "dense")
    vectors.beam = given.beam and part_of(given.beam, index * given.beam_stride * given.backend.real_bytes)
    units, columns = vectors.coefficients("units"), vectors.coefficients("columns")
    chosen_places = vectors.upload("places", np.zeros(maps), np.int64)
    launches = vectors.backend.fused(
        [
            vectors.unit_vectors(units, chosen_places),
            *vectors.data_product(columns, units, _weights_of(equations, index), shared=True),
            vectors.multiplier(
                "matrix", columns, units, objective.precision[[index]], equations.gains[[index]]
            ),
        ]
    )
    matrix = np.empty((len(places), len(places)))
    for first in range(0, len(places), maps):
        batch = places[first : first + maps]
        vectors.write(chosen_places, np.resize(batch, maps), np.int64)
        vectors.run(launches)
        matrix[first : first + maps] = vectors.download_coefficients(columns)[: len(batch), places]
    return matrix


def _pseudo_inverse(matrix: Floats, noise: float, gap: float) -> Callable[[Floats], Floats] | None:
    """Return the solver of least norm, if the matrix is singular and its rank is beyond doubt."""
    from scipy.linalg import lapack, qr, solve_triangular

    largest = matrix.diagonal().max()
    factor, pivots, rank, _ = lapack.dpstrf(matrix.T, tol=100 * noise * largest, lower=True)
    if not 0 < rank < len(matrix) or factor[rank - 1, rank - 1] ** 2 < gap * largest:
        return None
    basis, triangle = qr(np.tril(factor[:, :rank])[np.argsort(pivots)], mode="economic", overwrite_a=True)
    return lambda rows: (
        basis @ solve_triangular(triangle, solve_triangular(triangle, basis.T @ rows), trans="T")
    )


def _shifted_inverse(matrix: Floats, noise: float) -> Callable[[Floats], Floats]:
    """Return a solver for the matrix, shifted just so far that rounding leaves it positive."""
    from scipy.linalg import cho_solve, lapack

    diagonal, shift = matrix.diagonal().copy(), noise * matrix.diagonal().max()
    while True:
        np.fill_diagonal(matrix, diagonal + shift)
        factor, failure = lapack.dpotrf(matrix.T, lower=True, clean=False)
        if not failure or not 0 < shift < np.inf:
            return lambda rows: cho_solve((factor, True), rows, check_finite=False)
        shift *= 10


class DenseInverse:
    """A launch that solves the normal equations on the host, for `chosen` maps that share their matrix."""

    name = "dense_inverse"

    def __init__(self, equations: NormalEquations, chosen: Flags) -> None:
        self._equations, self._chosen = equations, np.flatnonzero(chosen)
        objective, vectors, index = equations.objective, equations.vectors, int(self._chosen[0])
        self._places, counts = vectors.places(objective.moves[index])

        # The scales make the mean diagonal 1. Free degrees share one, which keeps the least norm.
        field, entry = np.divmod(self._places // 2, vectors.entries)
        degrees = vectors.download(vectors.unknowns.codes, (vectors.entries,), np.int32).astype(int) // 2
        scales = np.sqrt(diagonals(objective.inverse_diagonal)[index, field, degrees[entry]])
        self._before, self._after = scales * np.sqrt(counts), scales / np.sqrt(counts)
        matrix = _normal_matrix(equations, index, self._places)
        matrix *= self._before
        matrix *= self._after[:, None]

        single = vectors.problem.single
        noise, solver = ROUNDING[single].relative, None
        if not objective.is_determined[index]:
            solver = _pseudo_inverse(matrix, noise, _GAP[single] * objective.outliers[index])
        self._solve = solver or _shifted_inverse(matrix, noise)

    def __call__(self, stream: int) -> None:
        equations, where = self._equations, np.ix_(self._chosen, self._places)
        residuals = equations.vectors.download_coefficients(equations.residual)
        result = np.zeros_like(residuals)
        result[where] = self._solve(np.nan_to_num(residuals[where] * self._before).T).T * self._after
        equations.vectors.write_coefficients(equations.preconditioned, result)

    def launches(self) -> list[Launch]:
        equations, objective = self._equations, self._equations.objective
        ends = equations.preconditioned, equations.residual
        return [
            self,
            equations.vectors.multiplier("dense", *ends, 0 * objective.precision, 1.0 * objective.moves),
        ]
