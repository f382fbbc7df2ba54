"""One problem's stages on any backend. Each builds its tables on first use, and returns steps."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from numbasht._backends.base import Backend, LineFfts, Step
from numbasht._grids import Colatitudes, Floats, Integers
from numbasht._layouts import Problem
from numbasht._tables.groups import GroupTable
from numbasht._tables.lines import column, ring_lines
from numbasht._tables.pairs import PairTable, Tiling, first_polar_pair, tile_ranges
from numbasht.kernels import modes, nested, packing, recurrence, vectors
from numbasht.kernels.binding import Memory, Port
from numbasht.kernels.cuda.quadrature import TARGET_PAIRS
from numbasht.kernels.meridians import RingModes
from numbasht.kernels.records import Groups, Legendre, Numbers, Pairs, Spins, Starts, Sweeps


def numbers(memory: Memory | Port, single: bool = False) -> Numbers:
    return Numbers(memory, memory, memory, int(single))


class Coefficients:
    """The stages on the harmonic side: packing, the sweeps, and sums."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem, self.backend = problem, backend
        self.table = GroupTable(problem, backend.group_size)
        self.map_bytes = 16 * self.table.channel_size * problem.signs

    @cached_property
    def spins(self) -> Spins:
        spins = np.array(self.problem.spins, np.int64)
        return Spins(self.backend.upload(spins), spins.size, int(np.abs(spins).max()), self.problem.signs)

    @cached_property
    def groups(self) -> Groups:
        table, backend, steps = self.table, self.backend, int(self.table.offsets[-1])
        groups = Groups(
            spins=self.spins,
            bases=backend.upload(table.bases),
            orders=backend.upload(table.orders),
            offsets=backend.upload(table.offsets),
            recurrence=backend.table(32 * steps),
            factors=backend.table(32 * steps),
            total=len(table),
            size_log2=table.size.bit_length() - 1,
            steps=steps,
        )
        args = recurrence.RecurrenceTable(groups)
        backend.fill_tables([backend.each(recurrence.fill_recurrence, args, (len(table), 1, 1), slow=True)])
        return groups

    @cached_property
    def _origins(self) -> Memory:
        return self.backend.upload(self.table.origins)

    def pack(self, flm: Numbers, coefficients: Memory, maps: int, adjoint: bool, plain: bool) -> Step:
        p, table = self.problem, self.table
        component_size = p.coefficients.size // (2 if p.components else 1)
        layout = p.L, p.mmax, p.L_lower, p.packed, component_size, plain
        args = packing.Packing(
            flm, coefficients, self.spins, self._origins, table.channel_size, table.size, *layout
        )
        orders = p.L if adjoint and not p.packed else p.mmax + 1
        return self.backend.each(packing.unpack if adjoint else packing.pack, args, (orders, p.L, maps))

    def sweep(self, coefficients: Memory, weights: Memory, maps: int, slabs: int, adjoint: bool) -> Step:
        """The two buffers may be one. The adjoint spoils `weights`."""
        p = self.problem
        sizes = p.L, p.L_lower, maps * p.signs, slabs
        return self.backend.sweeps(Sweeps(self.groups, coefficients, weights, None, *sizes), adjoint)

    def refine(self, out: Memory, estimate: Memory, first: Memory, round_trip: Memory, maps: int) -> Step:
        size = self.table.channel_size
        args = vectors.Refinement(out, estimate, first, round_trip, size)
        return self.backend.each(vectors.refine, args, (size, 1, maps * self.problem.signs))


class Rings:
    """The stages on one set of rings: the Legendre product, and for a grid's own rings, their FFTs."""

    def __init__(self, coefficients: Coefficients, colatitudes: Colatitudes, resampled: bool = False) -> None:
        self.coefficients, self.problem, self.backend = (
            coefficients,
            coefficients.problem,
            coefficients.backend,
        )
        self.table = PairTable(self.problem, colatitudes, resampled)
        self.map_bytes = 16 * self.table.channel_size * self.problem.signs
        self._starts: dict[Tiling, Starts] = {}

    def _padded(self, values: Floats | Integers, fill: int = 0) -> Memory:
        room = max(TARGET_PAIRS, *(self.backend.tiling(adjoint).pairs for adjoint in (False, True)))
        return self.backend.upload(np.concatenate([values, np.full(room, fill, values.dtype)]))

    @cached_property
    def pairs(self) -> Pairs:
        table = self.table
        mirrored = self._padded((table.rings[:, 1] >= 0).astype(np.int64))
        limits = self._padded(table.limits, -1)
        return Pairs(
            self._padded(table.cos), self._padded(table.sin), limits, mirrored, len(table), table.half_width
        )

    def holding(self, ring_modes: Memory) -> RingModes:
        return RingModes(self.pairs, ring_modes, self.problem.real)

    def scales(self, by_ring: Floats) -> Memory:
        return self._padded(by_ring[self.table.rings[:, 0]])

    @cached_property
    def ones(self) -> Memory:
        return self._padded(np.ones(len(self.table)))

    def legendre_table_bytes(self, directions: tuple[bool, ...]) -> int:
        """About what the tables of these directions would add to the plan."""
        groups = self.coefficients.table
        total = 0 if self._starts else 64 * int(groups.offsets[-1])
        for tiling in {self.backend.tiling(adjoint) for adjoint in directions} - self._starts.keys():
            total += len(groups) * (len(self.table) + tiling.pairs) * (4 + 16 * tiling.stretches)
        return total

    def fft_table_bytes(self) -> int:
        """Each length of ring has its chirp's spectrum, and on a CPU its phases too."""
        per_pixel = 64 if self.backend.ordinal is None else 24  # at the peak, and if no ring can be split
        return 0 if "_ffts" in vars(self) else per_pixel * int(np.unique(self.problem.grid.lengths).sum())

    def _start_table(self, tiling: Tiling) -> Starts:
        if tiling not in self._starts:
            backend, groups = self.backend, self.coefficients.table
            firsts, lengths = tile_ranges(groups, self.table, tiling)
            tiles, entries = firsts.shape[1], firsts.size * tiling.pairs
            starts = Starts(
                backend.upload(firsts),
                backend.upload(lengths),
                backend.table(4 * entries),
                backend.table(16 * entries * tiling.stretches),
                tiles,
                tiling.pairs,
                tiling.stretches,
                tiling.wake_interval,
                first_polar_pair(self.table, tiling),
            )
            args = recurrence.StartTable(
                self.coefficients.groups, self.pairs, starts, backend.upload(groups.norms)
            )
            box = tiles * tiling.pairs, len(groups), 1
            backend.fill_tables([backend.each(recurrence.fill_starts, args, box, slow=True)])
            self._starts[tiling] = starts
        return self._starts[tiling]

    def slabs(self, maps: int) -> int:
        return self.backend.slabs(len(self.coefficients.table), len(self.table), maps * self.problem.signs)

    def legendre(self, weights: Memory, ring_modes: Memory, scales: Memory, maps: int, adjoint: bool) -> Step:
        tables = self.coefficients.groups, self.pairs, self._start_table(self.backend.tiling(adjoint))
        sizes = self.problem.real, maps * self.problem.signs, self.slabs(maps)
        return self.backend.legendre(Legendre(*tables, weights, weights, ring_modes, scales, *sizes), adjoint)

    @cached_property
    def _lines(self) -> Integers:
        return ring_lines(self.problem, self.table)

    @cached_property
    def _ffts(self) -> LineFfts:
        return self.backend.line_ffts(self._lines)

    def _spectra(self, ring_modes: Memory) -> modes.Spectra:
        return modes.Spectra(ring_modes, self.table.half_width, self.map_bytes // 16)

    def fft(self, ring_modes: Memory, f: Numbers, maps: int, adjoint: bool, skip_unseen: bool) -> list[Step]:
        space, nest = self.problem.maps, self.problem.nest
        in_ring_order = numbers(self.backend.workspace("ring order", 8 * space.parts * maps)) if nest else f
        pixels = modes.Pixels(in_ring_order, space.is_complex, space.parts, skip_unseen)
        ffts = self._ffts(self._spectra(ring_modes), pixels, maps, adjoint)
        if nest and adjoint:
            return [self._reorder(f, in_ring_order, maps, to_ring=True), *ffts]
        return [*ffts, self._reorder(in_ring_order, f, maps, to_ring=False)] if nest else ffts

    def _reorder(self, source: Numbers, target: Numbers, maps: int, to_ring: bool) -> Step:
        space, nside = self.problem.maps, self.problem.nside or 1
        args = nested.Reordering(source, target, nside.bit_length() - 1, 1 + space.is_complex, to_ring)
        box = nside * nside, 1, 12 * maps * space.size // self.problem.grid.size
        return self.backend.each(nested.reorder, args, box)

    @cached_property
    def _aliased_lines(self) -> tuple[Any, int, int]:
        aliased = self._lines[column(self._lines, "length") <= 2 * column(self._lines, "limit")]
        if len(aliased) == 0:
            return None, 0, 0
        return self.backend.upload(aliased), int(column(aliased, "length").max()), len(aliased)

    def alias(self, ring_modes: Memory, maps: int) -> list[Step]:
        """`fft` and then its adjoint, divided by the ring's length. Most rings need nothing at all."""
        lines, longest, count = self._aliased_lines
        args = modes.Aliasing(lines, self._spectra(ring_modes))
        return [self.backend.each(modes.alias_modes, args, (longest, count, maps))] if count else []
