"""The normal equations of one chunk of a batch, on the device, in units that keep every number near 1."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Launch
from numbasht._geometry.rings import Floats
from numbasht._operators.base import INVERSE, INVERSE_ADJOINT
from numbasht._operators.fitting.objective import (
    Flags,
    Objective,
    WeightStatistics,
    check_prior_range,
    check_weight_range,
    diagonals,
)
from numbasht._operators.fitting.vectors import Vectors, part_of
from numbasht._operators.spherical import excess_launches
from numbasht.kernels.arrays import Numbers, Operand, numbers
from numbasht.kernels.fitting import bind, solver
from numbasht.kernels.fitting import inputs as input_kernels
from numbasht.kernels.vectors import converter

_GPU_PIXEL_TERMS = 16  # the real numbers of an image that one thread weighs
_MOST_CONTRAST_ON_FEW_RINGS = 100  # At 2e4, a fit in single precision took nearly twice the iterations.


class FitTerms(NamedTuple):
    """What a fit may be given besides its maps. Each is None, or an array, or what stands for one."""

    weights: Any = None
    prior: Any = None  # [field, l]
    slope: Any = None  # [l]: see `Objective`
    beam: Any = None  # [field, l]
    start: Any = None
    forcing: Any = None  # coefficients g: the fit then minimises its objective - 2 g · x, over the reals
    noise: Any = None  # white noise for each pixel, of which 1 / √w times is added to the maps


class NormalEquations:
    """Holds the vectors of conjugate gradients, and advances them with any preconditioner.

    `terms` holds `Operand`s. Without `uses_values`, the maps count as zero and only mark the holes.
    """

    def __init__(
        self, vectors: Vectors, maps: Numbers, terms: FitTerms, weight_count: int, uses_values: bool
    ) -> None:
        self.vectors = vectors
        self._terms = terms
        partition = vectors.partition_for_host(vectors.pixels)
        weights = terms.weights or Operand(maps, 0)
        self._inputs = input_kernels.MapInputs(
            maps, weights, weight_count, vectors.pixel_parts, vectors.stack, partition
        )
        self._results = vectors.backend.workspace(
            "fit results", 8 * 5 * vectors.maps * vectors.fields * partition.threads
        )
        self.solution, self.residual, self.direction, self.product, self.preconditioned = map(
            vectors.coefficients, ("solution", "residual", "direction", "product", "preconditioned")
        )
        self._active = part_of(vectors.scalars, solver.ACTIVE * vectors.maps * vectors.backend.real_bytes)
        self.is_zero = True  # whether the solution is, so that it needs no synthesis
        self._has_product = False
        self.is_forced = terms.forcing is not None
        self.forcing_energy = np.zeros(vectors.maps)  # its rho, once a preconditioner has measured it
        self.drift = np.zeros(vectors.maps)  # how far rounding may have moved the solution along a null space
        self.objective = self._make_objective(self._load_weights(uses_values))
        self._choose_units()
        self._bind()

    def _over_pixels(self, body: Any, args: Any) -> Launch:
        vectors = self.vectors
        return vectors.by_threads(body, args, self._inputs.partition, vectors.maps * vectors.fields)

    def _load_weights(self, uses_values: bool) -> WeightStatistics:
        vectors = self.vectors
        refused, heaviest, largest, holes = vectors.survey(self._inputs)
        check_weight_range(refused.min(), refused.max())
        self.is_finite = np.isfinite(largest) | (not uses_values)
        self.is_weighted = (holes > 0) | (self._terms.weights is not None)
        self._weight_unit = np.where(heaviest > 0, heaviest.clip(1e-307), 1)
        self._value_unit = np.where(np.isfinite(largest) & (largest > 0), largest.clip(1e-307), 1)
        self._value_scale = uses_values / self._value_unit

        writes = bool(self.is_weighted.any())
        layers = vectors.maps * vectors.fields
        self._all_weights = memory = vectors.reals("weights", vectors.pixels * layers if writes else 1)
        self.weights = [vectors.group_in(memory, group, vectors.pixels) for group in vectors.groups if writes]
        scales = vectors.upload("weight scales", np.c_[1 / self._weight_unit, self._value_scale], float)
        args = input_kernels.WeightLoading(self._inputs, scales, self._ours(memory), writes, self._results)
        vectors.run([self._over_pixels(input_kernels.load_weights, args)])
        shape = vectors.maps, vectors.fields, 5, self._inputs.partition.threads
        found = vectors.download(self._results, shape, float)
        total, energy, count, logarithms = np.moveaxis(found[:, :, :4].sum(-1), -1, 0)
        self._energy = energy.sum(1)
        return WeightStatistics(total, count, logarithms, found[:, :, 4].min(-1))

    def weights_of(self, index: int) -> list[Memory]:
        """Return where one map's weights lie, for each group of fields."""
        vectors = self.vectors
        field_bytes = vectors.pixels * vectors.backend.real_bytes
        pairs = zip(vectors.groups, self.weights, strict=False)
        return [part_of(weights, index * group.fields * field_bytes) for group, weights in pairs]

    def download_weights(self, index: int) -> Floats:
        vectors = self.vectors
        if not self.weights:
            return np.ones(vectors.fields * vectors.pixels)
        pairs = zip(vectors.groups, self.weights_of(index), strict=True)
        return np.concatenate(
            [vectors.download(each, (group.fields * vectors.pixels,)) for group, each in pairs]
        )

    def _ours(self, memory: Memory) -> Numbers:
        """Describe one of the solver's arrays to a kernel in double precision."""
        return numbers(memory, self.vectors.backend.single)

    def _by_degree(self, operand: Operand, shape: tuple[int, ...]) -> Floats:
        """Bring a few numbers for each degree to the host, where the tables are worked out."""
        vectors = self.vectors
        size = math.prod(shape)
        maps = vectors.maps if operand.stride else 1
        memory = vectors.backend.workspace("fit spectra", 8 * size * maps)
        vectors.run([converter(vectors.backend, operand.numbers, numbers(memory), size, maps)])
        return vectors.download(memory, (maps, *shape), float)

    def _make_objective(self, statistics: WeightStatistics) -> Objective:
        vectors = self.vectors
        terms = self._terms
        shape = vectors.fields, vectors.problem.L
        prior = np.full(shape, np.inf) if terms.prior is None else self._by_degree(terms.prior, shape)
        check_prior_range(prior, terms.noise is not None)
        slope = None if terms.slope is None else self._by_degree(terms.slope, shape[1:])
        beam = np.ones((1, *shape))
        if terms.beam is not None:
            beam = self._by_degree(terms.beam, shape)
            vectors.beam = vectors.upload("beam", beam)
            vectors.beam_stride = terms.beam.stride
        self.is_finite &= np.isfinite(beam).all((1, 2)) & (slope is None or np.isfinite(slope).all(-1))
        spins = [group.problem.spin for group in vectors.groups for _ in range(group.fields)]
        variances = prior * self._weight_unit[:, None, None]
        return Objective(vectors.problem, spins, statistics, variances, slope, beam)

    def _largest(self, operand: Operand) -> Floats:
        vectors = self.vectors
        count = 2 * vectors.fields * vectors.entries
        return vectors.largest(operand.numbers, vectors.maps if operand.stride else 1, count)

    def _choose_units(self) -> None:
        """The unit of the solution is about the size to be expected of its largest coefficients."""
        objective = self.objective
        terms = self._terms
        self._forcing_scale = objective.gain / self._weight_unit
        density = objective.density.max(1) * abs(objective.beam).max((1, 2))
        unit = np.sqrt(self._energy * objective.gain * density) * self._value_unit
        if terms.noise is not None:
            unit = np.maximum(unit, np.sqrt(self._forcing_scale))
        elif terms.forcing is not None:
            self.is_finite &= np.isfinite(largest := self._largest(terms.forcing))
            unit = np.maximum(unit, self._forcing_scale * largest)
        self._unit = np.where(np.isfinite(unit) & (unit > 0), unit.clip(1e-307), 1)
        # This takes a sum of w |f|² over scaled values to the units of xᴴ A x.
        self._energy_scale = objective.gain * (self._value_unit / self._unit) ** 2
        self.data_energy = self._energy * self._energy_scale

    def _converter(self, action: int, ours: Memory, callers: Operand, scales: Floats) -> Launch:
        vectors = self.vectors
        problem = vectors.problem
        width = 2 * problem.L - 1 if problem.real and not problem.packed else 0
        uploaded = vectors.upload(f"conversion scales {action}", scales, float)
        args = input_kernels.CoefficientCopy(
            vectors.unknowns, self._ours(ours), callers, uploaded, vectors.is_real, width, action
        )
        box = vectors.entries, 1, vectors.maps * vectors.fields
        return bind(vectors.backend, input_kernels.convert, args, box)

    def _bind_curvature(self) -> Launch:
        """Prepare the curvature's sums, and return the launch that weighs the direction's image."""
        vectors = self.vectors
        terms = 256 if vectors.backend.ordinal is None else _GPU_PIXEL_TERMS
        partition = vectors.partition(vectors.pixels * vectors.pixel_parts, terms)
        count = vectors.unknowns.partition.threads + partition.threads
        self._curvature = solver.Curvature(vectors.reals("curvature sums", vectors.maps * count), count)
        self._find_curvature = vectors.add_up_from(self._curvature.sums, count, solver.CURVATURE, 1)
        args = solver.DirectionWeighing(
            image=vectors.image(),
            weights=self._all_weights,
            has_weights=bool(self.weights),
            is_complex=vectors.pixel_parts - 1,
            gains=vectors.upload("gains", self.objective.gain),
            stack=vectors.stack,
            partition=partition,
            curvature=self._curvature,
        )
        return vectors.by_threads(solver.weigh_direction, args, partition, vectors.maps)

    def _fold_tied_fields(self, gradient: Memory) -> list[Launch]:
        """Where E is tied to T, return the launch that moves E's part of a gradient into T's.

        The preconditioner only sees that sum. Apart, the two parts stay large as it goes to zero, and their
        rounding would keep rho from falling. The kernel writes T before E, so it can work in place.
        """
        if not self.objective.is_degenerate:
            return []
        tie = self.objective.tie
        fields = self.vectors.fields
        matrices = np.eye(fields)[:, :, None] * np.ones_like(tie)[:, None, None]
        matrices[:, 0, 1] = tie
        matrices[:, 1, 1] = tie == 0
        return [self.vectors.multiplier("tied fields", gradient, gradient, matrices)]

    def _excess_launches(self) -> list[Launch]:
        """Return the launches from the direction to its round trip's excess, if the fit can use them.

        In a mode that the grid hardly sees, the excess cancels the identity. The rest may then be negative,
        and the iteration would run away. So the eigenvalues must be known to lie well above zero.
        """
        vectors = self.vectors
        objective = self.objective
        if self.weights or vectors.beam or len(vectors.groups) > 1:
            return []
        if not (objective.is_bounded & (objective.worst_contrast <= _MOST_CONTRAST_ON_FEW_RINGS)).all():
            return []
        return excess_launches(vectors.tables, numbers(self.direction), numbers(self.product), vectors.maps)

    def _bind_few_rings(self, excess: list[Launch]) -> None:
        """On HEALPix, Yᴴ Y is the identity plus a round trip's excess, over a pixel's area.

        So `product` holds just the excess, and the table adds the identity. No iteration visits the pixels.
        Restarts still do, so the few rings' small error does not reach the answer.
        """
        vectors = self.vectors
        factors = self.gains * vectors.pixels / (4 * np.pi)
        matrices = self.objective.precision + np.eye(vectors.fields)[:, :, None] * factors[:, None]
        self._normal_table = vectors.by_degree("normal matrix", matrices, factors)
        self._find_product = vectors.backend.fused(excess)
        self._find_curvature = vectors.quadratic_form(self.direction, self._normal_table, self.product)

    def _bind(self) -> None:
        """Binding costs more than a small transform, so a restart uses the transforms of an iteration."""
        vectors = self.vectors
        objective = self.objective
        terms = self._terms
        excess = self._excess_launches()  # These need the most workspace, so the others can share theirs.
        image = vectors.image()
        synthesis = vectors.observe(INVERSE, self.direction, image)
        adjoint = vectors.observe(INVERSE_ADJOINT, self.product, image)
        weighing = self._bind_curvature()
        self.gains = objective.gain[:, None, None] * objective.moves
        if excess:
            self._bind_few_rings(excess)
        else:
            self._normal_table = vectors.by_degree("normal matrix", objective.precision, self.gains)
            self._find_product = vectors.backend.fused(
                [*synthesis, weighing, *adjoint, *self._fold_tied_fields(self.product)]
            )

        ratio = self._unit / self._value_unit
        noise_scale = np.sqrt(objective.gain * self._forcing_scale) / self._unit
        scales = np.c_[1 / self._weight_unit, self._value_scale, ratio, objective.gain / ratio, noise_scale]
        misfit = input_kernels.Misfit(
            inputs=self._inputs,
            scales=vectors.upload("misfit scales", scales, float),
            noise=terms.noise or self._inputs.weights,
            has_model=True,
            has_noise=terms.noise is not None,
            image=self._ours(image),
            results=self._results,
        )
        self._find_misfit = [
            vectors.copier(self.direction, self.solution),
            *synthesis,
            self._over_pixels(input_kernels.weigh_misfit, misfit),
        ]
        self._find_first_misfit = [
            self._over_pixels(input_kernels.weigh_misfit, misfit._replace(has_model=False))
        ]
        self._find_residual = [*adjoint, vectors.copier(self.residual, self.product)]
        if terms.forcing is not None:
            scale = self._forcing_scale / self._unit
            self._find_residual.append(
                self._converter(input_kernels.ADD_GRADIENT, self.residual, terms.forcing, scale)
            )
        self._find_residual.append(
            vectors.multiplier("prior", self.residual, self.solution, -objective.precision, objective.moves)
        )
        self._find_residual += self._fold_tied_fields(self.residual)

    @cached_property
    def _bound_form(self) -> tuple[list[Launch], Floats]:
        """Return the launches that find r · C r, and the scale by which C was divided."""
        bound = np.where(self.objective.is_bounded[:, None, None, None], self.objective.bound, 0)
        scale = diagonals(bound).max((1, 2)).clip(1e-300)
        table = self.vectors.by_degree("bound", bound / scale[:, None, None, None])
        return self.vectors.quadratic_form(self.residual, table), scale

    def diagonal_preconditioner(self, keep: Floats | None = None) -> Launch:
        """Every preconditioner ends with a `multiplier`, whose partial sums are those of rho = r · M r."""
        matrices = self.objective.inverse_diagonal
        return self.vectors.multiplier("diagonal", self.preconditioned, self.residual, matrices, keep)

    def start(self) -> None:
        """A start that the data might not determine would stay in the answer, so it is passed over."""
        vectors = self.vectors
        objective = self.objective
        start = self._terms.start
        self.is_zero = start is None or not objective.is_determined.any()
        if self.is_zero:
            vectors.run([vectors.clear(self.solution)])
            return
        if not np.isfinite(largest := self._largest(start)).all():
            raise ValueError("start must be finite; got NaN or infinity")
        # One that is far too large would only cost digits. Correlated fields must begin in the prior's range.
        is_useful = objective.is_determined & (largest < 1e4 * self._unit) & (not objective.is_degenerate)
        is_useful &= (self.data_energy > 0) | self.is_forced  # Otherwise the answer is zero.
        identity = np.eye(vectors.fields)[:, :, None] * objective.moves[:, None]
        vectors.run(
            [
                self._converter(input_kernels.LOAD, self.product, start, is_useful / self._unit),
                vectors.multiplier("start", self.solution, self.product, identity),
            ]
        )

    def use(self, preconditioner: list[Launch]) -> None:
        """`preconditioner` takes `residual` to `preconditioned`. If it is empty, the diagonal is used.

        The step and the new direction then apply that themselves, unless it mixes the fields.
        """
        vectors = self.vectors
        if not preconditioner and self._terms.slope is not None:
            preconditioner = [self.diagonal_preconditioner()]
        factors = np.zeros((vectors.maps, vectors.fields, vectors.problem.L + 1))
        factors[..., :-1] = 1 if preconditioner else diagonals(self.objective.inverse_diagonal)
        diagonal = vectors.upload("plain diagonal", factors)
        ends = self.solution, self.residual, self.direction, self.product
        step = solver.Step(
            vectors.unknowns, *ends, self._normal_table, diagonal, vectors.scalars, vectors.partial_sums
        )
        source = self.preconditioned if preconditioner else self.residual
        redirection = solver.Redirection(
            vectors.unknowns,
            self.direction,
            source,
            diagonal,
            vectors.scalars,
            self._normal_table,
            self._curvature,
        )
        self._step = [
            vectors.over_unknowns(solver.step, step),
            *vectors.add_up(solver.DIRECTION_SQUARED, 2 if preconditioner else 4),
            *preconditioner,
            *(vectors.add_up(solver.RHO, 2) if preconditioner else []),
            vectors.over_unknowns(solver.redirect, redirection),
        ]
        self._iterate = vectors.backend.fused([*self._find_curvature, *self._step])

    def activate(self, active: Flags) -> None:
        self.vectors.write(self._active, active)

    def _scalars(self, meanwhile: list[Launch] | None = None) -> Floats:
        vectors = self.vectors
        return vectors.download(vectors.scalars, (solver.PREVIOUS_RHO, vectors.maps), meanwhile=meanwhile)

    def iterate(self, expects_more: bool) -> Floats:
        """Take one step for the active maps, and return the scalars.

        If the caller `expects_more`, a GPU begins the next step's transforms while the host judges this one.
        """
        vectors = self.vectors
        vectors.run(self._iterate if self._has_product else [*self._find_product, *self._iterate])
        self._has_product = expects_more and vectors.backend.ordinal is not None
        self.is_zero = False
        return self._scalars(self._find_product if self._has_product else None)

    def restart(self) -> Floats:
        """Work the residual out afresh, since the one that `iterate` carries drifts by rounding."""
        vectors = self.vectors
        self.activate(np.zeros(vectors.maps, bool))
        vectors.run(self._find_first_misfit if self.is_zero else self._find_misfit)
        vectors.run([*self._find_residual, *self._step])
        self._has_product = False
        shape = vectors.maps, vectors.fields * self._inputs.partition.threads
        self._misfit = vectors.download(self._results, shape, float).sum(1)
        self.misfit_energy = self._misfit * self._energy_scale
        return self._scalars()

    def error_bound(self) -> Floats:
        """Return a bound on the norm of the error that is certain, but for rounding, or else infinity.

        If A⁻¹ <= C, then |A⁻¹ r|² <= |C| r · C r.
        """
        launches, scale = self._bound_form
        self.vectors.run(launches)
        bound = scale * np.sqrt(self._scalars()[solver.CURVATURE] * len(self.vectors.groups))
        return np.where(self.objective.is_bounded, bound, np.inf)

    def finish(self, target: Numbers) -> tuple[Floats, Floats]:
        """Store the solution. Return the relative misfit at the last restart, and the norm of the data."""
        vectors = self.vectors
        callers = Operand(target, 2 * vectors.fields * vectors.entries)
        unit = np.where(self.is_finite, self._unit, np.nan)
        vectors.run([self._converter(input_kernels.STORE, self.solution, callers, unit)])
        misfit = np.where(self._energy == 0, 0, np.sqrt(self._misfit / self._energy))
        norm = np.sqrt(self._energy * self._weight_unit) * self._value_unit
        return np.where(self.is_finite, misfit, np.nan), norm
