"""The Legendre product, which takes the amplitudes of each order to its Fourier modes on each ring.

Up to 8 orders form a *group*, which shares one recurrence in the degree. The recurrence runs on the fly, and
its values multiply the group's amplitudes as one matrix product. The adjoint takes ring modes to amplitudes.
This module puts the tables on a device and binds the launches. `common.py` describes those tables.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Colatitudes, Floats, Integers
from numbasht.kernels.arrays import numbers
from numbasht.kernels.legendre import cpu, cuda, recurrence
from numbasht.kernels.legendre.common import NO_ORDER, Groups, Legendre, Pairs, RingModes, Spins, Starts
from numbasht.kernels.legendre.tables import Aliasing, GroupTable, PairTable, Tiling, tile_ranges
from numbasht.kernels.vectors import converter

BOTH_DIRECTIONS = False, True  # the values of `adjoint`
_WAKE_BYTES = 4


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
        """The tables in double precision. Those in single precision and the start values come from them."""
        table, backend = self.table, self.backend
        steps = int(table.offsets[-1])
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
        box = len(table), 1, 1
        backend.fill_tables([backend.each(recurrence.fill_recurrence, groups, box, slow=True, double=True)])
        return groups

    @cached_property
    def ratios(self) -> Memory | None:
        """The ratios ρ of the recurrence by differences, in single precision. `record` fills them."""
        return self.backend.table(16 * self.record_in_double.steps) if self.backend.single else None

    @cached_property
    def record(self) -> Groups:
        """The tables as kernels take them, in the backend's precision."""
        backend, in_double = self.backend, self.record_in_double
        if not backend.single:
            return in_double
        differences = backend.table(32 * in_double.steps)
        factors = backend.table(16 * in_double.steps)
        args = recurrence.DifferenceTable(in_double, self.ratios, numbers(differences, True))
        box = in_double.total, 2, 1
        backend.fill_tables(
            [
                backend.each(recurrence.fill_differences, args, box, slow=True, double=True),
                converter(backend, numbers(in_double.factors), numbers(factors, True), 4 * in_double.steps),
            ]
        )
        return in_double._replace(recurrence=None, differences=differences, factors=factors)

    @cached_property
    def norms(self) -> Memory:
        return self.backend.upload(self.table.norms, double=True)

    def missing_table_bytes(self) -> int:
        if "record" in vars(self):
            return 0
        step_bytes = 128 if self.backend.single else 64
        return step_bytes * int(self.table.offsets[-1])


class Rings:
    """A set of rings, and the Legendre product onto them. `PairTable` explains the options.

    A `band` keeps no start values. All the bands of a grid share one buffer for those, and each fills it
    whenever it runs.
    """

    def __init__(
        self,
        groups: OrderGroups,
        colatitudes: Colatitudes,
        resampled: bool = False,
        band: slice | Integers | None = None,
        aliasing: Aliasing | None = None,
    ) -> None:
        self.groups = groups
        self.problem = groups.problem
        self.backend = groups.backend
        self._kernels = self.backend.select(cpu=cpu, cuda=cuda)
        self._few = band is not None or aliasing is not None
        runs = tuple(self._tiling(adjoint).pairs_with_one_form for adjoint in BOTH_DIRECTIONS)
        self.table = PairTable(self.problem, colatitudes, resampled, runs, band, aliasing)
        self.map_bytes = self.backend.complex_bytes * self.table.channel_size * self.problem.signs
        self.is_band = band is not None
        self._starts: dict[Tiling, Starts] = {}

    def _tiling(self, adjoint: bool) -> Tiling:
        return self._kernels.tiling(self.backend, adjoint, self._few)

    def _upload_padded(self, by_pair: Floats | Integers, fill: int = 0, double: bool = False) -> Memory:
        """Upload a value for each pair, with enough empty pairs after them to fill the last tile."""
        room = max(self._tiling(adjoint).pairs for adjoint in BOTH_DIRECTIONS)
        return self.backend.upload(np.concatenate([by_pair, np.full(room, fill, by_pair.dtype)]), double)

    @cached_property
    def pairs(self) -> Pairs:
        table = self.table
        return Pairs(
            cos=self._upload_padded(table.cos),
            sin=self._upload_padded(table.sin),
            limits=self._upload_padded(table.limits, fill=-1),
            mirrored=self._upload_padded((table.rings[:, 1] >= 0).astype(np.int64)),
            total=len(table),
            half_width=table.half_width,
        )

    @cached_property
    def _pairs_in_double(self) -> Pairs:
        if not self.backend.single:
            return self.pairs
        cos = self._upload_padded(self.table.cos, double=True)
        sin = self._upload_padded(self.table.sin, double=True)
        return self.pairs._replace(cos=cos, sin=sin)

    def holding(self, ring_modes: Memory) -> RingModes:
        """Describe a buffer of these rings' modes to a kernel."""
        return RingModes(self.pairs, ring_modes, self.problem.real)

    def scales(self, by_ring: Floats) -> Memory:
        """Upload a factor for the modes of each pair, given one for each ring."""
        return self._upload_padded(by_ring[self.table.rings[:, 0]])

    @cached_property
    def ones(self) -> Memory:
        """The `scales` that change nothing."""
        return self._upload_padded(np.ones(len(self.table)))

    def work(self) -> int:
        """Count the steps of the recurrence that the product and its adjoint take, over all their tiles."""
        total = 0
        for tiling in map(self._tiling, BOTH_DIRECTIONS):
            _, lengths = tile_ranges(self.groups.table, self.table, tiling)
            total += tiling.pairs * tiling.stretches * int(lengths.clip(0).sum())
        return total

    def lowest_orders_read(self) -> Integers:
        """Return the lowest order that analysis reads on each pair. It reads whole tiles of whole groups."""
        groups, tiling = self.groups.table, self._tiling(adjoint=True)
        _, lengths = tile_ranges(groups, self.table, tiling)
        by_tile = np.where(lengths >= 0, groups.lowest_orders[:, None], NO_ORDER).min(axis=0)
        return np.repeat(by_tile, tiling.pairs)[: len(self.table)]

    def start_bytes(self, adjoint: bool) -> int:
        """Return a bound on the size of the start values for one direction."""
        tiling = self._tiling(adjoint)
        entry_bytes = _WAKE_BYTES + self.backend.complex_bytes * tiling.stretches
        return len(self.groups.table) * (len(self.table) + tiling.pairs) * entry_bytes

    def missing_start_bytes(self, directions: tuple[bool, ...]) -> int:
        """Estimate what the start values for these directions would add to the plan."""
        sizes = {self._tiling(adjoint): self.start_bytes(adjoint) for adjoint in directions}
        return 0 if self.is_band else sum(sizes[tiling] for tiling in sizes.keys() - self._starts.keys())

    def _starts_without_values(self, tiling: Tiling) -> Starts:
        table = self.table
        firsts, lengths = tile_ranges(self.groups.table, table, tiling)
        polar_from = table.first_polar(tiling.pairs_with_one_form)
        return Starts(
            firsts=self.backend.upload(firsts),
            lengths=self.backend.upload(lengths),
            wakes=None,
            values=None,
            variables=self._upload_padded(np.r_[table.cos[:polar_from], table.sin[polar_from:]] ** 2),
            tiles=firsts.shape[1],
            tile_pairs=tiling.pairs,
            stretches=tiling.stretches,
            wake_interval=tiling.wake_interval,
            polar_from=polar_from,
        )

    def _start_table(self, tiling: Tiling) -> tuple[Starts, list[Launch]]:
        """Return the start values, and for a band, the launch that must fill them first."""
        if tiling in self._starts and not self.is_band:
            return self._starts[tiling], []
        backend, groups = self.backend, self.groups
        unfilled = self._starts.get(tiling) or self._starts_without_values(tiling)
        padded_pairs = unfilled.tiles * tiling.pairs
        entries = len(groups.table) * padded_pairs
        value_bytes = entries * backend.complex_bytes * tiling.stretches
        nbytes = value_bytes + entries * _WAKE_BYTES
        values = backend.workspace("starts", nbytes) if self.is_band else backend.table(nbytes)
        starts = unfilled._replace(values=values, wakes=Memory(values.address + value_bytes, 0, values))
        args = recurrence.StartTable(
            groups=groups.record_in_double,
            pairs=self._pairs_in_double,
            starts=starts,
            norms=groups.norms,
            values=numbers(values, backend.single),
            ratios=groups.ratios,
            by_differences=tiling.by_differences,
        )
        box = padded_pairs, len(groups.table), 1
        fill = [backend.each(recurrence.fill_starts, args, box, slow=True, double=True)]
        if self.is_band:
            self._starts[tiling] = unfilled
            return starts, fill
        backend.fill_tables(fill)
        self._starts[tiling] = starts
        return starts, []

    @cached_property
    def _analysis_lengths(self) -> Integers:
        return tile_ranges(self.groups.table, self.table, self._tiling(adjoint=True))[1].clip(0)

    def slabs(self, maps: int) -> int:
        """Return how many arrays of amplitudes analysis leaves, each a sum over some of the pairs."""
        if self.is_band:
            return 1
        return self._kernels.slabs(self.backend, self._analysis_lengths, maps * self.problem.signs, self._few)

    def product(
        self, amplitudes: Memory, ring_modes: Memory, scales: Memory, maps: int, adjoint: bool
    ) -> list[Launch]:
        """Return the launches from amplitudes to ring modes, or for the `adjoint`, back."""
        groups = self.groups.record  # This comes first, as it fills the ratios that the start values need.
        starts, fill = self._start_table(self._tiling(adjoint))
        args = Legendre(
            groups=groups,
            pairs=self.pairs,
            starts=starts,
            amplitudes=amplitudes,
            amplitude_parts=amplitudes,
            modes=ring_modes,
            pair_scales=scales,
            real=self.problem.real,
            channels=maps * self.problem.signs,
            slabs=self.slabs(maps),
        )
        return [*fill, self._kernels.launch(self.backend, args, adjoint, self._few)]
