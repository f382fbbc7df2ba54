"""The Legendre product, which takes the amplitudes of each order to its Fourier modes on each ring.

Up to 8 orders form a *group*, which shares one recurrence in the degree. The recurrence runs on the fly, and
its values multiply the group's amplitudes as one matrix product. The adjoint takes ring modes to amplitudes.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Colatitudes, Floats, Integers
from numbasht.kernels.angles import exact_angle as exact_angle
from numbasht.kernels.arrays import Numbers as Numbers
from numbasht.kernels.arrays import numbers
from numbasht.kernels.legendre import cpu, cuda, recurrence
from numbasht.kernels.legendre.common import NO_ORDER, Groups, Legendre, Pairs, RingModes, Spins, Starts
from numbasht.kernels.legendre.tables import GroupTable, PairTable, Tiling, tile_ranges
from numbasht.kernels.vectors import converter


class OrderGroups:
    """The groups of one problem's orders, with the coefficients of their recurrences on the device."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem = problem
        self.backend = backend
        self.table = GroupTable(problem, backend.select(cpu=cpu, cuda=cuda).group_size(backend))
        self.map_bytes = backend.complex_bytes * self.table.channel_size * problem.signs

    @cached_property
    def spins(self) -> Spins:
        spins = np.array(self.problem.spins, np.int64)
        return Spins(self.backend.upload(spins), spins.size, int(np.abs(spins).max()), self.problem.signs)

    @cached_property
    def record_in_double(self) -> Groups:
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
        return self.backend.table(16 * self.record_in_double.steps) if self.backend.single else None

    @cached_property
    def record(self) -> Groups:
        backend, wide = self.backend, self.record_in_double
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
            if "record" in vars(self)
            else (128 if self.backend.single else 64) * int(self.table.offsets[-1])
        )

    @cached_property
    def norms(self) -> Memory:
        return self.backend.upload(self.table.norms, double=True)


class Rings:
    """A set of rings, and the Legendre product onto them.

    The bands of a grid take turns in one workspace, so each works out its start values whenever it runs.
    """

    def __init__(
        self,
        groups: OrderGroups,
        colatitudes: Colatitudes,
        resampled: bool = False,
        band: slice | Integers | None = None,
        alias_lengths: Integers | None = None,
    ) -> None:
        self.groups = groups
        self.problem = groups.problem
        self.backend = groups.backend
        self._kernels = self.backend.select(cpu=cpu, cuda=cuda)
        runs = tuple(self.tiling(adjoint).pairs_in_step for adjoint in (False, True))
        self.table = PairTable(self.problem, colatitudes, resampled, runs, band, alias_lengths)
        self.map_bytes = self.backend.complex_bytes * self.table.channel_size * self.problem.signs
        self.is_band = band is not None
        self._starts: dict[Tiling, Starts] = {}

    def tiling(self, adjoint: bool) -> Tiling:
        return self._kernels.tiling(self.backend, adjoint)

    def _padded(self, values: Floats | Integers, fill: int = 0, double: bool = False) -> Memory:
        room = max(self.tiling(adjoint).pairs for adjoint in (False, True))
        return self.backend.upload(np.concatenate([values, np.full(room, fill, values.dtype)]), double)

    @cached_property
    def pairs(self) -> Pairs:
        table = self.table
        mirrored = self._padded((table.rings[:, 1] >= 0).astype(np.int64))
        limits = self._padded(table.limits, -1)
        return Pairs(
            self._padded(table.cos), self._padded(table.sin), limits, mirrored, len(table), table.half_width
        )

    @cached_property
    def _pairs_in_double(self) -> Pairs:
        if not self.backend.single:
            return self.pairs
        cos, sin = (self._padded(values, double=True) for values in (self.table.cos, self.table.sin))
        return self.pairs._replace(cos=cos, sin=sin)

    def holding(self, ring_modes: Memory) -> RingModes:
        return RingModes(self.pairs, ring_modes, self.problem.real)

    def scales(self, by_ring: Floats) -> Memory:
        return self._padded(by_ring[self.table.rings[:, 0]])

    @cached_property
    def ones(self) -> Memory:
        return self._padded(np.ones(len(self.table)))

    def work(self) -> int:
        """Count the steps of the recurrence that the product and its adjoint take, over all their tiles."""
        total = 0
        for tiling in map(self.tiling, (False, True)):
            _, lengths = tile_ranges(self.groups.table, self.table, tiling)
            total += tiling.pairs * tiling.stretches * int(lengths.clip(0).sum())
        return total

    def lowest_orders_read(self) -> Integers:
        """Return the lowest order that analysis reads on each pair. It reads whole tiles of whole groups."""
        groups, tiling = self.groups.table, self.tiling(adjoint=True)
        _, lengths = tile_ranges(groups, self.table, tiling)
        by_tile = np.where(lengths >= 0, groups.lowest_orders[:, None], NO_ORDER).min(axis=0)
        return np.repeat(by_tile, tiling.pairs)[: len(self.table)]

    def start_bytes(self, adjoint: bool) -> int:
        tiling = self.tiling(adjoint)
        entry_bytes = 4 + self.backend.complex_bytes * tiling.stretches
        return len(self.groups.table) * (len(self.table) + tiling.pairs) * entry_bytes

    def legendre_table_bytes(self, directions: tuple[bool, ...]) -> int:
        """About what the tables of these directions would add to the plan."""
        sizes = {self.tiling(adjoint): self.start_bytes(adjoint) for adjoint in directions}
        return 0 if self.is_band else sum(sizes[tiling] for tiling in sizes.keys() - self._starts.keys())

    def _start_table(self, tiling: Tiling) -> tuple[Starts, list[Launch]]:
        """With the launch that fills it, if that is still to do."""
        backend, groups, starts = self.backend, self.groups.table, self._starts.get(tiling)
        if starts is None:
            firsts, lengths = tile_ranges(groups, self.table, tiling)
            sizes = firsts.shape[1], tiling.pairs, tiling.stretches, tiling.wake_interval
            polar_from = self.table.first_polar(tiling.pairs_in_step)
            variables = self._padded(np.r_[self.table.cos[:polar_from], self.table.sin[polar_from:]] ** 2)
            ranges = backend.upload(firsts), backend.upload(lengths)
            starts = Starts(*ranges, None, None, variables, *sizes, polar_from)
        elif not self.is_band:
            return starts, []
        entries = len(groups) * starts.tiles * tiling.pairs
        nbytes = entries * (4 + backend.complex_bytes * tiling.stretches)
        values = backend.workspace("starts", nbytes) if self.is_band else backend.table(nbytes)
        filled = starts._replace(
            values=values, wakes=Memory(values.address + nbytes - 4 * entries, 0, values)
        )
        own, box = self.groups, (starts.tiles * tiling.pairs, len(groups), 1)
        wide = own.record_in_double, self._pairs_in_double, filled, own.norms
        args = recurrence.StartTable(
            *wide, numbers(values, backend.single), own.ratios, tiling.by_differences
        )
        fill = [backend.each(recurrence.fill_starts, args, box, slow=True, double=True)]
        if self.is_band:
            self._starts[tiling] = starts
            return filled, fill
        backend.fill_tables(fill)
        self._starts[tiling] = filled
        return filled, []

    def slabs(self, maps: int) -> int:
        table = self.table
        # Where each order is on few of the pairs, only those are there to be shared out.
        pairs_of_an_order = int((table.limits + 1 - table.floors).clip(0).sum()) // (self.problem.mmax + 1)
        pairs = max(pairs_of_an_order, 1) if table.aliases_only else len(table)
        sizes = len(self.groups.table), pairs, maps * self.problem.signs
        return 1 if self.is_band else self._kernels.slabs(self.backend, *sizes)

    def legendre(
        self, amplitudes: Memory, ring_modes: Memory, scales: Memory, maps: int, adjoint: bool
    ) -> list[Launch]:
        tables = self.groups.record, self.pairs  # first, as the start values need the groups' ratios
        starts, fill = self._start_table(self.tiling(adjoint))
        sizes = self.problem.real, maps * self.problem.signs, self.slabs(maps)
        args = Legendre(*tables, starts, amplitudes, amplitudes, ring_modes, scales, *sizes)
        return [*fill, self._kernels.launch(self.backend, args, adjoint)]
