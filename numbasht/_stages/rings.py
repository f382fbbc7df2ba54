"""The stages on a set of rings."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from numbasht._backends.base import Launch, LineFfts
from numbasht._geometry.rings import Colatitudes, Floats, Integers
from numbasht._stages.coefficients import Coefficients
from numbasht._tables.lines import column, ring_lines, turns_of
from numbasht._tables.pairs import PairTable, Tiling, tile_ranges
from numbasht.kernels import modes, nested, recurrence
from numbasht.kernels import pixels as pixel_kernels
from numbasht.kernels.angles import exact_angle
from numbasht.kernels.binding import Memory
from numbasht.kernels.meridians import RingModes
from numbasht.kernels.pixels import Cut, Pixels
from numbasht.kernels.records import Legendre, Numbers, Pairs, Starts, numbers


class Rings:
    """The Legendre product, and for a grid's own rings, their FFTs.

    The bands of a grid take turns in one workspace, so each works out its start values whenever it runs.
    """

    def __init__(
        self,
        coefficients: Coefficients,
        colatitudes: Colatitudes,
        resampled: bool = False,
        band: slice | Integers | None = None,
    ) -> None:
        self.coefficients, self.problem, self.backend = (
            coefficients,
            coefficients.problem,
            coefficients.backend,
        )
        runs = tuple(self.backend.tiling(adjoint).pairs_in_step for adjoint in (False, True))
        self.table = PairTable(self.problem, colatitudes, resampled, runs, band)
        self.map_bytes = self.backend.complex_bytes * self.table.channel_size * self.problem.signs
        self.is_band = band is not None
        self._starts: dict[Tiling, Starts] = {}

    def _padded(self, values: Floats | Integers, fill: int = 0, double: bool = False) -> Memory:
        room = max(self.backend.tiling(adjoint).pairs for adjoint in (False, True))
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

    def start_bytes(self, tiling: Tiling) -> int:
        entry_bytes = 4 + self.backend.complex_bytes * tiling.stretches
        return len(self.coefficients.table) * (len(self.table) + tiling.pairs) * entry_bytes

    def legendre_table_bytes(self, directions: tuple[bool, ...]) -> int:
        """About what the tables of these directions would add to the plan."""
        missing = {self.backend.tiling(adjoint) for adjoint in directions} - self._starts.keys()
        return 0 if self.is_band else sum(map(self.start_bytes, missing))

    def fft_table_bytes(self) -> int:
        """Each length of ring has its chirp's spectrum, and on a CPU its phases too."""
        per_pixel = 64 if self.backend.ordinal is None else 24  # at the peak, and if no ring can be split
        if "_ffts" in vars(self):
            return 0
        return per_pixel * int(np.unique(self.problem.grid.lengths[self.table.rings[:, 0]]).sum())

    def _start_table(self, tiling: Tiling) -> tuple[Starts, list[Launch]]:
        """With the launch that fills it, if that is still to do."""
        backend, groups, starts = self.backend, self.coefficients.table, self._starts.get(tiling)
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
        own, box = self.coefficients, (starts.tiles * tiling.pairs, len(groups), 1)
        wide = own.groups_in_double, self._pairs_in_double, filled, own.norms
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
        sizes = len(self.coefficients.table), len(self.table), maps * self.problem.signs
        return 1 if self.is_band else self.backend.slabs(*sizes)

    def legendre(
        self, amplitudes: Memory, ring_modes: Memory, scales: Memory, maps: int, adjoint: bool
    ) -> list[Launch]:
        tables = self.coefficients.groups, self.pairs  # first, as the start values need the groups' ratios
        starts, fill = self._start_table(self.backend.tiling(adjoint))
        sizes = self.problem.real, maps * self.problem.signs, self.slabs(maps)
        args = Legendre(*tables, starts, amplitudes, amplitudes, ring_modes, scales, *sizes)
        return [*fill, self.backend.legendre(args, adjoint)]

    @cached_property
    def _lines(self) -> Integers:
        return ring_lines(self.problem, self.table)

    @cached_property
    def _ffts(self) -> LineFfts:
        return self.backend.line_ffts(self._lines)

    def _mode_rows(self, ring_modes: Memory) -> modes.ModeRows:
        return modes.ModeRows(ring_modes, self.table.half_width, self.table.channel_size * self.problem.signs)

    @cached_property
    def _turned_lines(self) -> tuple[Memory, Memory, Memory, int] | None:
        turned = (angles := turns_of(self.problem, self._lines)) != 0
        if not turned.any():
            return None
        exact = np.array([exact_angle(angle, 0.0, 0) for angle in angles[turned].tolist()])
        lines, ticks, rests = map(
            self.backend.upload, (self._lines[turned], exact.real.astype(np.int64), exact.imag)
        )
        return lines, ticks, rests, len(exact)

    @cached_property
    def _every_line(self) -> Memory:
        return self.backend.upload(self._lines)

    def _turn(self, ring_modes: Memory, maps: int, adjoint: bool) -> list[Launch]:
        """Between the rings' modes and those that the FFTs see, for any φ₀ and direction."""
        each, mode_rows, launches = self.backend.each, self._mode_rows(ring_modes), []
        if self.problem.grid.westward and not (adjoint or self.problem.real):
            box = len(self._lines), 1, maps
            launches.append(each(modes.restore_order_zero, modes.Aliasing(self._every_line, mode_rows), box))
        if self._turned_lines is not None:
            lines, ticks, rests, count = self._turned_lines
            args = modes.Turning(lines, ticks, rests, mode_rows, adjoint)
            launches.append(each(modes.turn_modes, args, (self.problem.mmax + 1, count, maps)))
        return launches

    def fft(
        self, ring_modes: Memory, f: Numbers, maps: int, adjoint: bool, skip_unseen: bool, cut: range
    ) -> list[Launch]:
        """`f` is in RING order."""
        map_stride = self.problem.signs * self.problem.grid.extent
        pixels = Pixels(f, self.problem.interleaved, map_stride, skip_unseen, self._cut(cut))
        ffts = self._ffts(self._mode_rows(ring_modes), pixels, maps, adjoint)
        if cut and not adjoint:
            box = pixels.cut.length, self.problem.signs, maps
            ffts = [*ffts, self.backend.each(pixel_kernels.clear_cut, pixels, box)]
        turn = self._turn(ring_modes, maps, adjoint)
        return ffts + turn if adjoint else turn + ffts

    def _cut(self, rings: range) -> Cut:
        grid = self.problem.grid
        first, stop = (int(grid.lengths[:ring].sum()) for ring in (rings.start, rings.stop))
        return Cut(first, first + grid.size * (not self.problem.real), stop - first)

    def reorder(self, source: Numbers, target: Numbers, maps: int, to_ring: bool) -> Launch:
        space, nside = self.problem.maps, self.problem.grid.nside or 1
        args = nested.Reordering(source, target, nside.bit_length() - 1, 1 + space.is_complex, to_ring)
        box = nside * nside, 1, 12 * maps * space.size // self.problem.grid.size
        return self.backend.each(nested.reorder, args, box)

    @cached_property
    def _aliased_lines(self) -> tuple[Any, int, int]:
        aliased = self._lines[column(self._lines, "length") <= 2 * column(self._lines, "limit")]
        if len(aliased) == 0:
            return None, 0, 0
        return self.backend.upload(aliased), int(column(aliased, "length").max()), len(aliased)

    def alias(self, ring_modes: Memory, maps: int) -> list[Launch]:
        """`fft` and then its adjoint, divided by the ring's length. Most rings need nothing at all."""
        lines, longest, count = self._aliased_lines
        if not count:
            return []
        alias = self.backend.each(
            modes.alias_modes, modes.Aliasing(lines, self._mode_rows(ring_modes)), (longest, count, maps)
        )
        return [*self._turn(ring_modes, maps, False), alias, *self._turn(ring_modes, maps, True)]
