"""The stages on the harmonic side."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from numbasht._backends.base import Backend, Launch
from numbasht._geometry.layouts import Square
from numbasht._geometry.problem import Problem
from numbasht._stages.precision import converter
from numbasht._tables.groups import GroupTable
from numbasht.kernels import packing, recurrence, vectors
from numbasht.kernels.binding import Memory
from numbasht.kernels.records import Groups, Numbers, Operand, Spins, Sweeps, numbers


class Coefficients:
    """Packing, the sweeps, and the sums of `iter` and of bands."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem, self.backend = problem, backend
        self.table = GroupTable(problem, backend.group_size)
        self.map_bytes = backend.complex_bytes * self.table.channel_size * problem.signs
        self._windows: dict[tuple[str, bool], Operand | None] = {}

    @cached_property
    def spins(self) -> Spins:
        spins = np.array(self.problem.spins, np.int64)
        return Spins(self.backend.upload(spins), spins.size, int(np.abs(spins).max()), self.problem.signs)

    @cached_property
    def groups_in_double(self) -> Groups:
        table, backend, steps = self.table, self.backend, int(self.table.offsets[-1])
        groups = Groups(
            spins=self.spins,
            bases=backend.upload(table.bases),
            orders=backend.upload(table.orders),
            offsets=backend.upload(table.offsets),
            recurrence=backend.table(32 * steps),
            differences=None,
            factors=backend.table(32 * steps),
            total=len(table),
            size_log2=table.size.bit_length() - 1,
            steps=steps,
        )
        args, box = recurrence.RecurrenceTable(groups), (len(table), 1, 1)
        backend.fill_tables([backend.each(recurrence.fill_recurrence, args, box, slow=True, double=True)])
        return groups

    @cached_property
    def ratios(self) -> Memory | None:
        return self.backend.table(16 * self.groups_in_double.steps) if self.backend.single else None

    @cached_property
    def groups(self) -> Groups:
        backend, wide = self.backend, self.groups_in_double
        if not backend.single:
            return wide
        differences, factors = backend.table(32 * wide.steps), backend.table(16 * wide.steps)
        args = recurrence.DifferenceTable(wide, self.ratios, numbers(differences, True))
        backend.fill_tables(
            [
                backend.each(recurrence.fill_differences, args, (wide.total, 2, 1), slow=True, double=True),
                converter(backend, numbers(wide.factors), numbers(factors, True), 4 * wide.steps),
            ]
        )
        return wide._replace(recurrence=None, differences=differences, factors=factors)

    def missing_table_bytes(self) -> int:
        return (
            0
            if "groups" in vars(self)
            else (128 if self.backend.single else 64) * int(self.table.offsets[-1])
        )

    @cached_property
    def norms(self) -> Memory:
        return self.backend.upload(self.table.norms, double=True)

    def _sweeps(self, coefficients: Memory, amplitudes: Memory, maps: int, slabs: int) -> Sweeps:
        p = self.problem
        return Sweeps(self.groups, coefficients, amplitudes, None, p.L, p.L_lower, maps * p.signs, slabs)

    def pack(
        self, layout: packing.Layout, own: Memory, maps: int, adjoint: bool, slabs: int | None = None
    ) -> list[Launch]:
        """`own` holds the groups' coefficients; or given its `slabs`, their amplitudes."""
        p, args = self.problem, self._sweeps(own, own, maps, slabs or 1)
        launches = self.backend.pack(args, layout, adjoint, slabs is not None)
        if adjoint and not layout.packed and p.mmax + 1 < p.L:
            box = p.L - p.mmax - 1, p.L, maps * layout.components
            launches.append(self.backend.each(packing.clear_orders, packing.Unused(layout, p.mmax + 1), box))
        return launches

    def sweep(self, coefficients: Memory, amplitudes: Memory, maps: int, slabs: int, adjoint: bool) -> Launch:
        """The two buffers may be one. The adjoint spoils `amplitudes`."""
        return self.backend.sweeps(self._sweeps(coefficients, amplitudes, maps, slabs), adjoint)

    def _norm_window(self, square: Square, analysed: bool) -> Operand | None:
        if (key := (square.norm, analysed)) not in self._windows:
            factors = square.by_degree(self.problem) ** (1 if analysed else -1)
            self._windows[key] = (
                None if (factors == 1).all() else Operand(numbers(self.backend.upload(factors)), 0)
            )
        return self._windows[key]

    def layout(
        self,
        flm: Numbers,
        direction: tuple[bool, bool, bool],
        window: Operand | None,
        curl: bool,
        square: Square | None,
    ) -> packing.Layout:
        p, (adjoint, weighted, plain) = self.problem, direction
        mixed, width = bool(p.components), p.L if p.packed else 2 * p.L - 1
        packed, scale = p.packed and not square, 0.5 if mixed and adjoint else 1.0
        if plain and (p.real or mixed):
            scale *= 2.0 if adjoint else 0.5
        if square:
            window, scale = (
                self._norm_window(square, weighted),
                scale / (2 if square.by_fft and weighted else 1),
            )
        has_nyquist = square and square.by_fft and not weighted and p.grid.shape[-1] == 2 * p.mmax
        return packing.Layout(
            flm,
            window or Operand(flm, 0),
            windowed=window is not None,
            stride=1 if packed else width,
            packed=packed,
            centre=width - p.L,
            component_size=p.coefficients.shape[-1] if packed else p.L * width,
            components=1 + (mixed and curl),
            real=p.real or mixed,
            mixed=mixed,
            mirrored=p.real and not p.packed and (adjoint or plain),
            plain=plain,
            scale=scale,
            odd_scale=-scale if square and not square.csphase else scale,
            halved_order=p.mmax if has_nyquist else -1,
        )

    def add(self, total: Memory, term: Memory, maps: int) -> Launch:
        size = self.table.channel_size
        return self.backend.each(
            vectors.add, vectors.Addition(total, term, size), (size, 1, maps * self.problem.signs)
        )

    def refine(self, out: Memory, estimate: Memory, first: Memory, round_trip: Memory, maps: int) -> Launch:
        size = self.table.channel_size
        args = vectors.Refinement(out, estimate, first, round_trip, size)
        return self.backend.each(vectors.refine, args, (size, 1, maps * self.problem.signs))
