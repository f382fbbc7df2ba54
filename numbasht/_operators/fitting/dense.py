"""The preconditioner for small problems that nothing else cures: a factorisation of the normal matrix itself.

One batch of transforms gives the matrix, and the host factorises it. It is only a preconditioner, so the
iteration still removes the rounding errors that forming the matrix brings, and still judges the result.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import numpy as np

from numbasht._devices.base import Launch
from numbasht._geometry.rings import Floats, Integers
from numbasht._operators.base import INVERSE, INVERSE_ADJOINT
from numbasht._operators.fitting.equations import NormalEquations
from numbasht._operators.fitting.iteration import ROUNDING
from numbasht._operators.fitting.objective import Flags, diagonals
from numbasht._operators.fitting.vectors import Vectors, part_of

MOST_UNKNOWNS = 9000  # real ones, whose matrix takes 650 MB
_BATCH_PIXELS = 1 << 20
_GAP = {False: 1e-9, True: 1e-2}  # by `single`: the least pivot, if those below are to count as zero

Solver = Callable[[Floats], Floats]


def count_unknowns(equations: NormalEquations) -> int:
    """Return the number of real unknowns, for the map that has most."""
    vectors = equations.vectors
    orders = 2 * np.minimum(np.arange(vectors.problem.L), vectors.problem.mmax) + 1
    return int((equations.objective.moves @ orders).sum(1).max()) * (1 if vectors.is_real else 2)


def sharing_a_matrix(equations: NormalEquations, chosen: Flags) -> list[Flags]:
    """Divide the chosen maps into sets that have the same weights, prior and beam."""
    objective = equations.objective
    sets = dict[bytes, Flags]()
    beams = np.broadcast_to(objective.beam, objective.moves.shape)
    for index in map(int, np.flatnonzero(chosen)):
        tables = objective.precision[index], equations.gains[index], beams[index]
        digest = hashlib.sha256(
            b"".join(each.tobytes() for each in (*tables, equations.download_weights(index)))
        )
        sets.setdefault(digest.digest(), np.zeros(len(chosen), bool))[index] = True
    return list(sets.values())


def _images(
    equations: NormalEquations, index: int, places: Integers, kept: Integers, of_maps: bool
) -> Floats:
    """Apply one map's A, or `of_maps` its Y B, to each unit vector. Return the `kept` numbers as a row."""
    given = equations.vectors
    objective = equations.objective
    maps = max(1, min(len(places), 64, _BATCH_PIXELS // max(given.pixels, given.entries)))
    vectors = Vectors(given.tables, given.groups, maps, given.stream, "dense")
    vectors.beam = given.beam and part_of(given.beam, index * given.beam_stride * given.backend.real_bytes)
    units = vectors.coefficients("units")
    chosen_places = vectors.upload("places", np.zeros(maps), np.int64)
    results = vectors.image()
    size = vectors.pixels * vectors.pixel_parts
    product = vectors.observe(INVERSE, units, results)
    if not of_maps:
        results = vectors.coefficients("columns")
        size = 2 * vectors.entries
        product += [
            *vectors.weigh_image(equations.weights_of(index)),
            *vectors.observe(INVERSE_ADJOINT, results, vectors.image()),
            vectors.multiplier(
                "matrix", results, units, objective.precision[[index]], equations.gains[[index]]
            ),
        ]
    launches = vectors.backend.fused([vectors.unit_vectors(units, chosen_places), *product])
    matrix = np.empty((len(places), len(kept)))
    for first in range(0, len(places), maps):
        batch = places[first : first + maps]
        vectors.write(chosen_places, np.resize(batch, maps), np.int64)
        vectors.run(launches)
        matrix[first : first + maps] = vectors.download_rows(results, size)[: len(batch), kept]
    return matrix


def _pseudo_inverse(matrix: Floats, least_pivot: float, gap: float) -> Solver | None:
    """Return the solver of least norm, if the matrix is singular and its rank is beyond doubt."""
    from scipy.linalg import lapack, qr, solve_triangular

    largest = matrix.diagonal().max()
    factor, pivots, rank, _ = lapack.dpstrf(matrix.T, tol=least_pivot * largest, lower=True)
    if not 0 < rank < len(matrix) or factor[rank - 1, rank - 1] ** 2 < gap * largest:
        return None
    basis, triangle = qr(np.tril(factor[:, :rank])[np.argsort(pivots)], mode="economic", overwrite_a=True)
    return lambda rows: (
        basis @ solve_triangular(triangle, solve_triangular(triangle, basis.T @ rows), trans="T")
    )


def _cholesky(matrix: Floats, noise: float) -> tuple[Floats, bool]:
    """Return the upper factor, and whether rounding has left it its small eigenvalues.

    The matrix is shifted just so far that it is positive.
    """
    from scipy.linalg import lapack

    diagonal = matrix.diagonal().copy()
    shift = noise * diagonal.max()
    while True:
        np.fill_diagonal(matrix, diagonal + shift)
        factor, failure = lapack.dpotrf(matrix.T, clean=False)
        if not failure or not 0 < shift < np.inf:
            return factor, lapack.dpocon(factor, 1.0)[0] > 10 * shift
        shift *= 10


def _weighted_harmonics(
    equations: NormalEquations, index: int, places: Integers, scales: Floats
) -> Floats | None:
    """Return the rows whose products give the data's term of the matrix. They hold twice as many digits.

    Give None if there are too many pixels for that.
    """
    weights = equations.download_weights(index).repeat(equations.vectors.pixel_parts)
    if len(equations.vectors.groups) > 1 or np.count_nonzero(weights) * len(places) > MOST_UNKNOWNS**2:
        return None
    kept = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]  # QR needs heavy pixels first.
    design = _images(equations, index, places, kept, of_maps=True)
    design *= np.sqrt(equations.objective.gain[index] * weights[kept])
    design *= scales[:, None]
    return design


class DenseInverse:
    """A launch that solves the normal equations on the host, for `chosen` maps that share their matrix."""

    name = "dense_inverse"

    def __init__(self, equations: NormalEquations, chosen: Flags) -> None:
        self._equations = equations
        self._chosen = np.flatnonzero(chosen)
        objective = equations.objective
        vectors = equations.vectors
        index = int(self._chosen[0])
        self._places, counts = vectors.places(objective.moves[index])
        field, entry = np.divmod(self._places // 2, vectors.entries)
        degree = (
            vectors.download(vectors.unknowns.codes, (vectors.entries,), np.int32)[entry].astype(int) // 2
        )

        # The scales make the mean diagonal 1. Free degrees share one, which keeps the least norm.
        scales = np.sqrt(diagonals(objective.inverse_diagonal)[index, field, degree])
        self._before, self._after = scales * np.sqrt(counts), scales / np.sqrt(counts)
        self.is_inverse = False  # whether the factorisation resolves every mode
        self._solve = self._factorise(index, scales**2 * diagonals(objective.precision)[index, field, degree])

    def _least_norm(self, index: int, matrix: Floats, prior_term: Floats, gap: float) -> Solver | None:
        single = self._equations.vectors.problem.single
        noise = 100 * ROUNDING[single].relative
        if not single:
            return _pseudo_inverse(matrix, noise, gap)
        # A matrix from single precision cannot tell a weak mode from a null one, but the harmonics can.
        design = _weighted_harmonics(self._equations, index, self._places, self._after)
        if design is None:
            return None
        return _pseudo_inverse(design @ design.T + np.diag(prior_term), noise**2, gap)

    def _factorise(self, index: int, prior_term: Floats) -> Solver:
        from scipy.linalg import cho_solve, lapack, qr

        equations = self._equations
        objective = equations.objective
        single = equations.vectors.problem.single
        noise = ROUNDING[single].relative
        matrix = _images(equations, index, self._places, self._places, of_maps=False)
        matrix *= self._before
        matrix *= self._after[:, None]
        gap = _GAP[single] * objective.outliers[index]
        # A prior that is lost in rounding would pass for a null space.
        may_be_singular = not objective.is_determined[index] and objective.worst_contrast[index] * gap < 1
        if may_be_singular and (solver := self._least_norm(index, matrix, prior_term, gap)):
            return solver
        largest = matrix.diagonal().max()
        damping = np.sqrt(prior_term + noise**2 * largest)
        factor, self.is_inverse = _cholesky(matrix, noise)
        del matrix
        design = None if self.is_inverse else _weighted_harmonics(equations, index, self._places, self._after)
        if design is not None:
            damped = np.hstack([design, np.diag(damping)]).T
            factor = np.asfortranarray(qr(damped, mode="raw", overwrite_a=True, check_finite=False)[1])
            self.is_inverse = lapack.dpocon(factor, 1.0)[0] > (100 * noise) ** 2 * largest
        return lambda rows: cho_solve((factor, False), rows, check_finite=False)

    def __call__(self, stream: int) -> None:
        equations = self._equations
        where = np.ix_(self._chosen, self._places)
        residuals = equations.vectors.download_coefficients(equations.residual)
        result = np.zeros_like(residuals)
        result[where] = self._solve(np.nan_to_num(residuals[where] * self._before).T).T * self._after
        equations.vectors.write_coefficients(equations.preconditioned, result)

    def launches(self) -> list[Launch]:
        equations = self._equations
        objective = equations.objective
        ends = equations.preconditioned, equations.residual
        return [
            self,
            equations.vectors.multiplier("dense", *ends, 0 * objective.precision, objective.moves),
        ]
