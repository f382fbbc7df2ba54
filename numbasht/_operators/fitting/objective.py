"""What a fit knows before it iterates: checks of its arguments, and the normal matrix's tables by degree."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbasht._geometry.problem import Problem
from numbasht._geometry.rectangular import Rectangular
from numbasht._geometry.rings import Floats

Flags = NDArray[np.bool_]

# On a global grid that resolves L, no eigenvalue of Yᴴ Y is below this share of their mean, pixels / 4π.
_LEAST_EIGENVALUE = 0.4


def check_weight_range(least: float, greatest: float) -> None:
    if not least >= 0:
        raise ValueError(f"weights must not be negative or NaN; got {least}")
    if not math.isfinite(greatest):
        raise ValueError("weights must be finite; got inf")


def check_prior_range(prior: Floats, draws: bool) -> None:
    if prior.size and not prior.min() >= 0:
        raise ValueError(f"prior must not be negative or NaN; got {float(prior.min())}")
    if draws and prior.size and not np.isfinite(prior.max()):
        raise ValueError("prior must be finite for a constrained realisation, which rng asks for; got inf")


class WeightStatistics(NamedTuple):
    """Arrays [map, field] about the weights, once each map's largest is 1 and its holes are 0."""

    total: Floats
    positive: Floats  # how many are
    logarithms: Floats  # the sum over those
    least: Floats

    @property
    def outliers(self) -> Floats:
        """Return the mean of the positive weights over their geometric mean, for each map.

        It is large if a few pixels outweigh the rest, which hides the rest from the residual.
        """
        count = np.maximum(self.positive.sum(1), 1)
        return np.maximum(self.total.sum(1) / count / np.exp(self.logarithms.sum(1) / count), 1)


def _resolves(problem: Problem) -> bool:
    grid = problem.grid
    if grid.nside:
        return 2.4 * grid.nside + 1 >= problem.L
    return isinstance(grid, Rectangular) and grid.largest_band_limit(problem.mmax) >= problem.L


def _pixels_to_fix(problem: Problem, degrees: Floats) -> Floats:
    """Return how many pixels it takes to be sure that no field of so many degrees vanishes on them all.

    Such a field vanishes on fewer whole rings than it has degrees, and on few pixels of any other ring.
    """
    grid = problem.grid
    if grid.sampling == "points":
        return np.where(degrees > 0, np.inf, 0)
    if grid.nside:
        return degrees * 4 * grid.nside
    return np.where(degrees > 0, (degrees + 2) * max(grid.lengths.max(), 2 * len(grid.lengths)), 0)


def _diagonal_matrices(diagonal: Floats) -> Floats:
    maps, fields, L = diagonal.shape
    matrices = np.zeros((maps, fields, fields, L))
    matrices[:, range(fields), range(fields)] = diagonal
    return matrices


def _posterior(precision: Floats, data: Floats, slope: Floats | None) -> Floats:
    """Return the inverse of Λ + `data` for each degree, as [map, field, field, l]."""
    matrices = _diagonal_matrices(1 / (precision + data))
    if slope is not None:
        unconstrained = 1 - data[:, 1] * matrices[:, 1, 1]
        matrices[:, 0, 0] = 1 / (precision[:, 0] + data[:, 0] + slope**2 * data[:, 1] * unconstrained)
        matrices[:, 0, 1] = matrices[:, 1, 0] = slope * unconstrained * matrices[:, 0, 0]
        matrices[:, 1, 1] += slope * unconstrained * matrices[:, 0, 1]
    return matrices


def diagonals(matrices: Floats) -> Floats:
    return np.einsum("mffl->mfl", matrices)


class Objective:
    """The normal matrix by degree, scaled so that its smallest diagonal entry is 1.

    Scaled, it is `gain` B Yᴴ w Y B + `precision`. The matrices have the axes [map, field, field, l].

    `variances` are the prior's, in the unit of the weights. With a `slope`, the fields are T, E and B, and
    the second variance is that of E - slope T, which is independent of T.
    """

    def __init__(
        self,
        problem: Problem,
        spins: list[int],
        weights: WeightStatistics,
        variances: Floats,
        slope: Floats | None,
        beam: Floats,
    ) -> None:
        degrees = np.arange(problem.L)
        spin_of_field = np.abs(spins)
        self.exists = degrees >= spin_of_field[:, None]
        self.beam = beam
        self.outliers = weights.outliers

        # A degree's |sYlm|² average 1 / 4π at every point. So wherever the pixels lie, the diagonal of
        # Yᴴ w Y averages Σ w / 4π over each degree. Q and U share their harmonics, and so their statistics.
        shares = spin_of_field[:, None] == spin_of_field
        density = weights.total @ (shares / shares.sum(0)) / (4 * np.pi)
        least, count = (
            np.where(shares, each[:, None], np.inf).min(-1) for each in (weights.least, weights.positive)
        )
        data = density[..., None] * beam**2
        certain_data = least[..., None] * beam**2 * problem.grid.size / (4 * np.pi)
        certain_data *= _LEAST_EIGENVALUE * _resolves(problem)

        precision = np.where(self.exists & (degrees >= problem.L_lower), 1 / variances, np.inf)
        precision[precision + data == 0] = np.inf  # with neither data nor a prior, zero has the least norm
        self.gain = (1 / (precision + data)).max((1, 2))
        self.gain[self.gain == 0] = 1
        gain = self.gain[:, None, None]
        precision *= gain
        precision[precision > (1e30 if problem.single else 1e200)] = np.inf  # too small to matter, or to hold
        held = np.isinf(precision)
        if slope is not None:
            slope = np.where(held[:, 0] | ~self.exists[1], 0, slope)

        self.density = self.gain[:, None] * density
        self.inverse_diagonal = _posterior(precision, gain * data, slope)
        self.moves = diagonals(self.inverse_diagonal) > 0
        self.precision = _diagonal_matrices(np.where(held, 0, precision))
        # Where T and E are fully correlated, E is tied to T by this factor. Elsewhere it is 0.
        self.tie = np.zeros_like(held[:, 0], float) if slope is None else np.where(held[:, 1], slope, 0)
        self.is_degenerate = bool(self.tie.any())
        if slope is not None:
            self.precision[:, 0, 1] = self.precision[:, 1, 0] = -slope * self.precision[:, 1, 1]
            self.precision[:, 0, 0] += slope**2 * self.precision[:, 1, 1]

        # This bounds A⁻¹ from above, wherever it is finite.
        self.bound = _posterior(precision, gain * certain_data, slope)
        self.unbounded = ~np.isfinite(diagonals(self.bound))
        self.is_bounded = np.array(~self.unbounded.any((1, 2)))
        free_degrees = np.where(self.unbounded, degrees + 1, 0).max(-1)
        self.is_determined = (count >= _pixels_to_fix(problem, free_degrees)).all(1)

        # This is the most by which the diagonal can overrate a mode that lies in a hole.
        ratios = diagonals(self.bound) / diagonals(self.inverse_diagonal)
        self.worst_contrast = np.where(self.moves & ~self.unbounded, ratios, 1).max((1, 2))

        # Slow modes hide behind a gap in the spectrum. Outliers among the weights open one, and so does a
        # weak prior if the data miss some modes altogether.
        sees_all = (count >= _pixels_to_fix(problem, np.array(problem.L))).all(1)
        self.gap = np.maximum(self.outliers, np.where(sees_all, 1, self.worst_contrast))
