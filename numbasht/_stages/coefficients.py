"""The stages on the harmonic side."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from numbasht._backends.base import Backend, Launch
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
        differences, factors, plain = (backend.table(size * wide.steps) for size in (32, 16, 16))
        args = recurrence.DifferenceTable(wide, self.ratios, numbers(differences, True))
        backend.fill_tables(
            [
                backend.each(recurrence.fill_differences, args, (wide.total, 2, 1), slow=True, double=True),
                converter(backend, numbers(wide.factors), numbers(factors, True), 4 * wide.steps),
                converter(backend, numbers(wide.recurrence), numbers(plain, True), 4 * wide.steps),
            ]
        )
        return wide._replace(recurrence=plain, differences=differences, factors=factors)

    def missing_table_bytes(self) -> int:
        return (
            0
            if "groups" in vars(self)
            else (128 if self.backend.single else 64) * int(self.table.offsets[-1])
        )

    @cached_property
    def norms(self) -> Memory:
        return self.backend.upload(self.table.norms, double=True)

    @cached_property
    def _origins(self) -> Memory:
        return self.backend.upload(self.table.origins)

    def pack(
        self,
        flm: Numbers,
        coefficients: Memory,
        maps: int,
        adjoint: bool,
        plain: bool,
        window: Operand | None,
        curl: bool,
    ) -> Launch:
        p, table = self.problem, self.table
        component_size = p.coefficients.size // (2 if p.components else 1)
        layout = p.L, p.mmax, p.L_lower, p.packed, component_size, 2 if p.components and curl else 1, plain
        windowing = window is not None, window or Operand(flm, 0)
        args = packing.Packing(
            flm, coefficients, self.spins, self._origins, table.channel_size, table.size, *layout, *windowing
        )
        orders = p.L if adjoint and not p.packed else p.mmax + 1
        return self.backend.each(packing.unpack if adjoint else packing.pack, args, (orders, p.L, maps))

    def sweep(self, coefficients: Memory, amplitudes: Memory, maps: int, slabs: int, adjoint: bool) -> Launch:
        """The two buffers may be one. The adjoint spoils `amplitudes`."""
        p = self.problem
        sizes = p.L, p.L_lower, maps * p.signs, slabs
        return self.backend.sweeps(Sweeps(self.groups, coefficients, amplitudes, None, *sizes), adjoint)

    def add(self, total: Memory, term: Memory, maps: int) -> Launch:
        size = self.table.channel_size
        return self.backend.each(
            vectors.add, vectors.Addition(total, term, size), (size, 1, maps * self.problem.signs)
        )

    def refine(self, out: Memory, estimate: Memory, first: Memory, round_trip: Memory, maps: int) -> Launch:
        size = self.table.channel_size
        args = vectors.Refinement(out, estimate, first, round_trip, size)
        return self.backend.each(vectors.refine, args, (size, 1, maps * self.problem.signs))
