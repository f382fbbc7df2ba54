"""The stage from the oversampled rings' cells to scattered points, a chunk of the points at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.points import HALO, TAPS, Positions, Scattered
from numbasht._geometry.problem import Problem
from numbasht.kernels.arrays import Numbers, Operand, numbers
from numbasht.kernels.points import cpu, cuda, sorting
from numbasht.kernels.points.common import (
    CHUNK,
    PATCH,
    RUN,
    TILE_BIT,
    TILE_LOG2,
    TILE_ROW_BIT,
    Cells,
    Halo,
    Interpolation,
    Sorted,
    Values,
    clear_cells,
    halo,
)
from numbasht.kernels.points.sorting import Angles
from numbasht.kernels.points.tables import tap_polynomials


def _digits(lowest: int, values: int, most_bits: int) -> list[tuple[int, int, int]]:
    """A field of so many values as the fewest digits: each one's values, first bit and bits."""
    total = (values - 1).bit_length()
    bits = -(-total // -(-total // most_bits))
    return [(min(1 << bits, ((values - 1) >> at) + 1), lowest + at, bits) for at in range(0, total, bits)]


class Interpolator:
    def __init__(self, problem: Problem, grid: Scattered, backend: Backend) -> None:
        self._problem, self._grid, self._backend = problem, grid, backend
        self._rings = grid.circle.ring_count
        # Whole blocks of 2 x 2, so that each colour has as many tiles.
        self._down, self._across = (
            2 * ((cells >> TILE_LOG2 + 1) + 1) for cells in (self._rings + HALO, 2 * self._rings)
        )
        self._taps: dict[int, Memory] = {}
        self._kernels = backend.select(cpu=cpu, cuda=cuda)
        first_bit, most_bits = self._kernels.DIGITS
        self._digits = _digits(first_bit, self._across << (TILE_BIT - first_bit), most_bits)
        self._digits += _digits(TILE_ROW_BIT, self._down, most_bits)
        self.cell_bytes = backend.real_bytes * problem.signs * grid.extent

    def at(self, problem: Problem) -> Interpolator:
        """For another number of points on the same rings."""
        if problem == self._problem or not isinstance(problem.grid, Scattered):
            return self
        other = Interpolator(problem, problem.grid, self._backend)
        other._taps = self._taps
        return other

    @property
    def _chunks(self) -> list[range]:
        return [
            range(first, min(first + CHUNK, self._grid.size)) for first in range(0, self._grid.size, CHUNK)
        ]

    def _sorted_bytes(self, size: int) -> tuple[int, int, int]:
        return 8 * size, self._backend.complex_bytes * size, 4 * (self._down + 1) * self._across

    def _count_bytes(self, size: int) -> int:
        return 4 * (max(self._digits)[0] * (-(-size // sorting.BLOCK) + 1) + 1)

    def _patch_bytes(self, maps: int) -> int:
        runs = min(self._grid.size, CHUNK) // RUN + 1
        return self._backend.real_bytes * PATCH**2 * self._problem.signs * maps * runs

    def workspace_bytes(self, maps: int, adjoint: bool) -> int:
        """Beside the cells."""
        size = min(self._grid.size, CHUNK)
        order = 0 if self._grid.held else sum(self._sorted_bytes(size)) + self._count_bytes(size)
        return order + adjoint * self._patch_bytes(maps)

    def missing_table_bytes(self) -> int:
        if not self._grid.held or "_held" in vars(self):
            return 0
        angles = 16 * min(self._grid.size, CHUNK)
        return angles + sum(sum(self._sorted_bytes(len(chunk))) for chunk in self._chunks)

    def _sort(
        self, theta: Angles, phi: Angles, size: int, memory: Callable[[str, int], Memory]
    ) -> tuple[Sorted, list[Launch]]:
        backend, blocks = self._backend, -(-size // sorting.BLOCK)
        entries, offsets, starts = map(memory, ("entries", "offsets", "starts"), self._sorted_bytes(size))
        totals = memory("counts", self._count_bytes(size))
        placing = sorting.Placing(
            theta, phi, entries, numbers(offsets, backend.single), self._rings, self._grid.width
        )
        # The passes go to and fro between these two, and must end in the entries.
        source, target = (offsets, entries) if len(self._digits) % 2 else (entries, offsets)
        launches = [
            backend.each(sorting.label_point, placing._replace(entries=source), (size, 1, 1), double=True)
        ]
        for digits, shift, bits in self._digits:
            counts = Memory(totals.address + 4 * (digits + 1), 0, totals)
            launches += self._kernels.sorting_pass(
                backend,
                sorting.SortingPass(source, target, counts, totals, size, blocks, digits, shift, bits),
            )
            source, target = target, source
        order = Sorted(entries, offsets, starts, size, self._down, self._across)
        return order, [
            *launches,
            backend.each(sorting.place_point, placing, (size, 1, 1), double=True),
            backend.each(sorting.find_start, order, (self._across, self._down + 1, 1), double=True),
        ]

    @cached_property
    def _held(self) -> list[Sorted]:
        backend, positions, chunks = self._backend, Positions.named(str(self._grid.held)), []

        def memory(name: str, nbytes: int) -> Memory:
            return backend.allocate(nbytes) if name == "counts" else backend.table(nbytes)

        for chunk in self._chunks:
            theta, phi = (
                Angles(
                    numbers(backend.upload(angles.reshape(-1)[chunk.start : chunk.stop], double=True)), 0, 0
                )
                for angles in (positions.theta, positions.phi)
            )
            backend.table_bytes -= 16 * len(chunk)  # they go as soon as they are sorted
            order, launches = self._sort(theta, phi, len(chunk), memory)
            backend.fill_tables(launches)
            chunks.append(order)
        return chunks

    def _ordered(
        self, chunk: range, positions: tuple[Operand, ...], map_index: int
    ) -> tuple[Sorted, list[Launch]]:
        if self._grid.held:
            return self._held[chunk.start // CHUNK], []
        split = int(self._grid.split)
        theta, phi = (
            Angles(own.numbers, map_index * own.stride + (chunk.start << split), split) for own in positions
        )
        return self._sort(
            theta, phi, len(chunk), lambda name, nbytes: self._backend.workspace(f"points' {name}", nbytes)
        )

    def _polynomials(self, slope: int) -> Memory:
        if slope not in self._taps:
            self._taps[slope] = self._backend.upload(tap_polynomials(self._grid, slope))
        return self._taps[slope]

    def launches(
        self,
        memory: Memory,
        f: Numbers,
        positions: tuple[Operand, ...],
        slopes: tuple[int, int],
        maps: int,
        adjoint: bool,
    ) -> list[Launch]:
        """Between the cells in `memory` and `f`. `slopes` are the orders of derivatives in θ and φ."""
        backend, grid, space, parts = self._backend, self._grid, self._problem.maps, self._problem.signs
        cells = Cells(memory, self._rings, grid.stride, grid.extent, parts)
        patches = backend.workspace("patches", self._patch_bytes(maps)) if adjoint else None
        taps, launches = [self._polynomials(slope) for slope in slopes], []
        strides = (2, 1) if space.is_complex else (1, grid.size)
        at_once = 1 if any(own.stride for own in positions) else maps  # each map may have points of its own
        for first in range(0, maps, at_once):
            own = cells._replace(values=Memory(memory.address + first * self.cell_bytes, 0, memory))
            for chunk in self._chunks:
                order, sort = self._ordered(chunk, positions, first)
                values = Values(f, first * space.parts + chunk.start * strides[0], *strides, space.parts)
                args = Interpolation(own, order, values, taps[0], taps[1], grid.width, patches, 0)
                launches += sort + self._kernels.interpolation(backend, args, at_once, adjoint)
        sign = (-1.0) ** self._problem.spin
        halos = [
            backend.each(
                halo,
                Halo(cells, sign, True, adjoint),
                (2 * self._rings, 2 * HALO, parts * maps),
            ),
            backend.each(
                halo,
                Halo(cells, 1.0, False, adjoint),
                (TAPS, self._rings + 2 * HALO, parts * maps),
            ),
        ]
        if adjoint:
            return [
                backend.each(clear_cells, cells, (grid.extent, 1, parts * maps)),
                *launches,
                *halos[::-1],
            ]
        return halos + launches
