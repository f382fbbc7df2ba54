"""A preconditioner that sees the mask.

In a hole the normal matrix is the prior's term alone, which acts like a Laplacian, and no diagonal can see
that. So this adds to the diagonal one term for each scale L, L / 2, L / 4, …:

    b Yᴴ (area / d) Y b

Y is synthesis on a Gauss grid of that scale, and b a Gaussian window. So each pixel stands for a bump, and d
is the normal matrix's diagonal entry for that bump: the prior's term, plus the weights smoothed by its
square.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Launch
from numbasht._geometry.layouts import degrees_and_orders
from numbasht._geometry.points import even_fast_length
from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Floats, Integers
from numbasht._geometry.samplings import make_grid
from numbasht._operators.base import FORWARD, INVERSE, INVERSE_ADJOINT, Repeated
from numbasht._operators.fitting.equations import NormalEquations
from numbasht._operators.fitting.objective import Flags, Objective, diagonals
from numbasht._operators.fitting.vectors import FieldGroup, entry_codes, part_of
from numbasht.kernels.arrays import numbers
from numbasht.kernels.fitting import bind, solver

SMALLEST_L = 16
LEAST_CONTRAST = 60  # Below this the diagonal is quicker, as its iterations cost half as much.
_DIAGONAL_SHARE = 0.35  # The levels do much of the diagonal's work, too.
_LOW_DEGREES = 4  # Each mode below these that the prior suppresses costs a vector.
_SCALES_PER_WIDTH = 4


class Family(NamedTuple):
    """The bumps of all scales that serve some fields of a group.

    With spin, a bump of Q or U holds E and B alike, so it suits only the smaller of their priors. A bump of E
    or B alone is local only as a derivative of a scalar one, and is transformed as that scalar.
    """

    group: FieldGroup
    first: int
    fields: int
    precision: Floats  # [map, l]: the prior's, or infinity where the bumps have no part

    @property
    def derivatives(self) -> int:
        return self.group.problem.spin if self.fields < self.group.fields else 0


def _gauss_problem(like: Problem, L: int, rings: int, spin: int, packed: bool) -> Problem:
    grid = make_grid("gl", L, shape=(rings, even_fast_length(2 * rings)))
    real = spin == 0 if packed else like.real
    return Problem(L, spin, grid, real, 0, min(like.mmax, L - 1), packed, False, like.single)


def _entries_within(coarse: Problem, L: int) -> Integers:
    """Return where each coefficient lies in the same layout for a higher band limit."""
    l, m = (each.ravel() for each in degrees_and_orders(coarse))
    return m * (2 * L - 1 - m) // 2 + l if coarse.packed else l * (2 * L - 1) + L - 1 + m


def _signal_share(objective: Objective, precision: Floats) -> Floats:
    """Return how much of each degree's diagonal entry the data provide, as [map, field, l]."""
    data = objective.density[..., None] * objective.beam**2
    return np.nan_to_num(data / (data + precision))


def _bump_precision(objective: Objective) -> tuple[Floats, Flags]:
    """Return the prior that shapes the bumps, and the low degrees [field, l] that they must not touch.

    A window with no monopole or dipole would give each bump a tail round the whole sphere. So the windows go
    smoothly through such degrees, and `_bind_deflation` takes them out again.
    """
    may_be_null = objective.unbounded & ~objective.is_determined[:, None, None]
    precision = np.where(objective.moves & ~may_be_null, diagonals(objective.precision), np.inf)
    share = _signal_share(objective, precision)
    excluded = np.zeros((precision.shape[1], _LOW_DEGREES), bool)
    for l in reversed(range(_LOW_DEGREES)):
        dips = (share[..., l] < 0.1 * share[..., l + 1]) & objective.exists[:, l]
        excluded[:, l] = dips.any(0)
        precision[..., l] = np.where(dips, precision[..., l + 1], precision[..., l])
        share[..., l] = np.where(dips, share[..., l + 1], share[..., l])
    return precision, excluded


def could_help(equations: NormalEquations) -> bool:
    objective = equations.objective
    problem = equations.vectors.problem
    if problem.L < SMALLEST_L or objective.is_degenerate or not equations.weights:
        return False
    return bool((objective.worst_contrast > LEAST_CONTRAST).any())


class Multilevel:
    """The levels for one chunk. `contrast` is the most by which the diagonal overrates any bump."""

    def __init__(self, equations: NormalEquations) -> None:
        self._equations = equations
        self._vectors = equations.vectors
        self._levels: list[Launch] = []
        self._count = 0
        self.contrast = 0.0
        precision, self._excluded = _bump_precision(equations.objective)
        self._share = _signal_share(equations.objective, precision)
        for group, weights in zip(self._vectors.groups, equations.weights, strict=True):
            self._analyse_weights(group, weights)
            for family in self._families(group, precision):
                for scale in self._scales(family):
                    self._add_level(family, scale)

    def _families(self, group: FieldGroup, precision: Floats) -> list[Family]:
        fields = range(group.first, group.first + group.fields)
        shared = precision[:, fields].max(1)
        families = [Family(group, group.first, group.fields, shared)]
        for field in fields:
            if ((2 * precision[:, field] < shared) & (self._share[:, field] > 0.5)).any():
                families.append(Family(group, field, 1, precision[:, field]))
        return [family for family in families if np.isfinite(family.precision).any()]

    def _scales(self, family: Family) -> list[float]:
        L = self._vectors.problem.L
        spin = abs(family.group.problem.spin)
        scales = [L / 2**level for level in range(int(np.log2(L / 3)) + 1)]
        # Where the signal still exceeds the noise at L, the sharpest bumps must be sharper.
        share = self._share[:, family.first : family.first + family.fields, -1].min(1)
        return [2.0 * L] * bool((share > 0.5).any()) + [scale for scale in scales if scale >= spin]

    def _analyse_weights(self, group: FieldGroup, weights: Memory) -> None:
        """Each field's weights are taken as a real map of their own."""
        vectors = self._vectors
        problem = vectors.problem
        scalar = Problem(
            problem.L, 0, problem.grid, True, 0, problem.mmax, True, problem.nest, problem.single
        )
        size = scalar.coefficients.size
        self._weights = self._equations.product  # which is spare until the iteration begins
        vectors.run(
            vectors.transform(scalar, INVERSE_ADJOINT, self._weights, weights, vectors.maps * group.fields)
        )
        codes = vectors.unknowns.codes
        if not problem.packed:
            codes = vectors.kept("packed codes", lambda: vectors.backend.upload(entry_codes(scalar)))
        stack = solver.Stack(vectors.maps, group.fields, 0)
        self._weights_layout = solver.Unknowns(codes, problem.L, stack, vectors.partition(size, 1))

    def _restriction(
        self, source: Memory, layout: solver.Unknowns, fields: range, coarse: Problem, window: Floats
    ) -> solver.Transfer:
        """Describe the copy of some `fields` of `source`, times a window, to the coefficients of `coarse`."""
        vectors = self._vectors
        L = layout.L
        key = "entries", coarse.L, coarse.packed
        entries = vectors.kept(key, lambda: vectors.backend.upload(_entries_within(coarse, L)))
        table = np.zeros((vectors.maps, L + 1))
        table[:, : window.shape[-1]] = window
        self._count += 1
        return solver.Transfer(
            unknowns=layout,
            fine=source,
            coarse=vectors.coefficients("level"),
            entries=entries,
            size=coarse.coefficients.size // (1 + bool(coarse.components)),
            window=vectors.upload(f"window {self._count}", table),
            first_field=fields.start,
            fields=len(fields),
            to_fine=False,
        )

    def _launch_transfer(self, args: solver.Transfer) -> Launch:
        return bind(
            self._vectors.backend, solver.transfer, args, (args.size, 1, self._vectors.maps * args.fields)
        )

    def _factors(self, family: Family, rings: int, width: float, prior_term: Floats) -> Memory:
        """Return 1 / d for each pixel of the level's grid. A Gaussian stands for the square of the bump."""
        vectors = self._vectors
        objective = self._equations.objective
        group = family.group
        smoothing = _gauss_problem(vectors.problem, min(2 * rings, vectors.problem.L), rings, 0, True)
        l = np.arange(smoothing.L)
        pixels = smoothing.grid.size
        square = np.exp(-l * (l + 1) * (1 + family.derivatives) / (2 * width) ** 2)
        transfer = self._restriction(
            self._weights, self._weights_layout, range(group.fields), smoothing, square
        )
        smoothed = vectors.reals("level image", vectors.maps * group.fields * pixels * vectors.pixel_parts)
        factors = vectors.reals(f"factors {self._count}", vectors.maps * pixels)
        density = objective.density[:, group.first]
        least = np.maximum(density * (1e-5 if vectors.problem.single else 1e-8), 1e-30)
        scalars = vectors.upload("bump scalars", np.c_[objective.gain / group.fields, prior_term, least])
        args = solver.BumpFactors(factors, smoothed, scalars, pixels, group.fields)
        vectors.run(
            [
                self._launch_transfer(transfer),
                *vectors.transform(
                    smoothing, INVERSE, transfer.coarse, smoothed, vectors.maps * group.fields
                ),
                bind(vectors.backend, solver.bump_factors, args, (pixels, 1, vectors.maps)),
            ]
        )
        greatest = vectors.largest(numbers(factors, vectors.problem.single), vectors.maps, pixels)
        self.contrast = max(self.contrast, float((greatest * (density + prior_term)).max()))
        return factors

    def _add_level(self, family: Family, scale: float) -> None:
        vectors = self._vectors
        equations = self._equations
        problem = family.group.problem
        L = min(problem.L, int(scale) + 1)
        width = scale / _SCALES_PER_WIDTH
        l = np.arange(L)
        bump = np.exp(-(((l + 0.5) / width) ** 2) / 2) * (l >= abs(problem.spin))
        for order in range(family.derivatives):
            bump *= np.sqrt(np.maximum(0, (l - order) * (l + order + 1.0))) / L
        # Degrees at which the prior outweighs the data are left to the diagonal.
        beam = equations.objective.beam[:, family.first, :L]
        precision = family.precision[:, :L]
        density = equations.objective.density[:, family.first, None]
        window = np.nan_to_num(
            bump / bump.max() * np.sqrt(density / (density * beam**2 + precision)), posinf=0
        )
        power = (2 * l + 1) * window**2
        observed = (power * beam**2).sum(1)
        if not observed.any():
            return
        prior_term = (power * np.where(window > 0, precision, 0)).sum(1) / observed.clip(1e-300)
        factors = self._factors(family, L, width, np.where(observed > 0, prior_term, 1).clip(max=1e30))

        level = _gauss_problem(problem, L, L, 0 if family.derivatives else problem.spin, problem.packed)
        fields = range(family.first, family.first + family.fields)
        down = self._restriction(equations.residual, vectors.unknowns, fields, level, window)
        pixels = level.grid.size
        parts = vectors.pixel_parts
        image = vectors.reals("level image", vectors.maps * family.fields * pixels * parts)
        self._levels += [
            self._launch_transfer(down),
            *vectors.transform(level, INVERSE, down.coarse, image, vectors.maps),
            vectors.weigher(image, factors, pixels, family.fields, (pixels, 0), parts),
            *vectors.transform(level, FORWARD, down.coarse, image, vectors.maps),
            self._launch_transfer(down._replace(fine=equations.preconditioned, to_fine=True)),
        ]

    def _bind_deflation(self, levels: list[Launch]) -> list[Launch]:
        """Confine the levels' sum M to the modes other than the excluded ones, Z.

        The inverse of a block of a matrix is a Schur complement of its inverse: M - M Z (Zᵀ M Z)⁻¹ Zᵀ M.
        """
        vectors = self._vectors
        equations = self._equations
        places, _ = vectors.places(self._excluded)
        if not (modes := len(places)):
            return []
        backend = vectors.backend
        maps = vectors.maps
        size = 2 * vectors.entries
        reals = maps * vectors.fields * size
        args = solver.Deflation(
            vector=equations.preconditioned,
            corrections=vectors.coefficients("corrections", modes),
            places=vectors.upload("excluded places", places, np.int64),
            matrix=vectors.upload("excluded matrix", np.tile(np.eye(modes), (maps, 1, 1))),
            amounts=vectors.reals("excluded amounts", maps * modes),
            modes=modes,
            size=size,
            stack=vectors.stack,
        )
        measure = bind(backend, solver.measure_modes, args, (modes, 1, maps))
        block = np.empty((maps, modes, modes))
        for mode, place in enumerate(places):
            unit = vectors.unit_vectors(
                equations.residual, vectors.upload("places", np.full(maps, place), np.int64)
            )
            correction = part_of(args.corrections, mode * reals * backend.real_bytes)
            vectors.run([unit, *levels, vectors.copier(correction, args.vector), measure])
            block[:, :, mode] = vectors.download(args.amounts, (maps, modes))
        vectors.write(args.matrix, np.linalg.pinv(np.nan_to_num(block)))
        return [
            measure,
            bind(backend, solver.remove_modes, args, (size, 1, maps * vectors.fields)),
        ]

    def launches(self) -> list[Launch]:
        vectors = self._vectors
        equations = self._equations
        levels = [vectors.clear(equations.preconditioned), *self._levels]
        deflation = self._bind_deflation([Repeated(vectors.backend.fused(levels), 1)])
        keep = equations.objective.moves / _DIAGONAL_SHARE
        keep[..., :_LOW_DEGREES] *= ~self._excluded
        return [*levels, *deflation, equations.diagonal_preconditioner(keep)]
