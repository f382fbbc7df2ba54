"""The stage from a map on oversampled rings to scattered points, and its adjoint.

It is the last step of a non-uniform FFT. The points go through in chunks, each of which is sorted and then
interpolated. `common.py` explains the layout, and `lensing.py` finds the points for a lensed sky.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.points import HALO, TAPS, Positions, Scattered
from numbasht._geometry.problem import Problem
from numbasht.kernels.arrays import Numbers, Operand, numbers
from numbasht.kernels.points import common, cpu, cuda
from numbasht.kernels.points.common import (
    CHUNK,
    PATCH,
    RUN,
    TILE_BIT,
    TILE_LOG2,
    TILE_ROW_BIT,
    Angles,
    Cells,
    PointValues,
    SortedPoints,
)
from numbasht.kernels.points.sorting import RadixSort
from numbasht.kernels.points.tables import tap_polynomials


def _even_tile_count(cells: int) -> int:
    """Return enough tiles to cover the cells. An even number gives each of the four colours as many."""
    return 2 * ((cells >> (TILE_LOG2 + 1)) + 1)


class Interpolator:
    """Makes the launches between a problem's cells and its points, and keeps the tables that they need."""

    def __init__(self, problem: Problem, grid: Scattered, backend: Backend) -> None:
        self._problem = problem
        self._grid = grid
        self._backend = backend
        self._kernels = backend.select(cpu=cpu, cuda=cuda)
        self._rings = grid.circle.ring_count
        self._tiles_down = _even_tile_count(self._rings + HALO)
        self._tiles_across = _even_tile_count(2 * self._rings)
        self._polynomials: dict[int, Memory] = {}  # by the order of the derivative
        first_bit = self._kernels.FIRST_SORTED_BIT
        within_row_of_tiles = first_bit, self._tiles_across << (TILE_BIT - first_bit)
        self._radix_sort = RadixSort(backend, [within_row_of_tiles, (TILE_ROW_BIT, self._tiles_down)])
        self.cell_bytes = backend.real_bytes * problem.signs * grid.extent  # for one map

    def at(self, problem: Problem) -> Interpolator:
        """Return the interpolator for another number of points on the same rings."""
        if problem == self._problem or not isinstance(problem.grid, Scattered):
            return self
        other = Interpolator(problem, problem.grid, self._backend)
        other._polynomials = self._polynomials
        return other

    @property
    def chunks(self) -> list[range]:
        size = self._grid.size
        return [range(first, min(first + CHUNK, size)) for first in range(0, size, CHUNK)]

    def _sorted_bytes(self, size: int) -> dict[str, int]:
        return {
            "keys": 8 * size,
            "offsets": self._backend.complex_bytes * size,
            "tile starts": 4 * (self._tiles_down + 1) * self._tiles_across,
        }

    def _patch_bytes(self, maps: int) -> int:
        runs = min(self._grid.size, CHUNK) // RUN + 1
        return self._backend.real_bytes * PATCH**2 * self._problem.signs * maps * runs

    def workspace_bytes(self, maps: int, adjoint: bool) -> int:
        """Return the workspace that is needed besides the cells."""
        size = min(self._grid.size, CHUNK)
        sorting = 0
        if not self._grid.held:
            sorting = sum(self._sorted_bytes(size).values()) + self._radix_sort.count_bytes(size)
        return sorting + (self._patch_bytes(maps) if adjoint else 0)

    def missing_table_bytes(self) -> int:
        if not self._grid.held or "_sorted_grid_points" in vars(self):
            return 0
        angles = 16 * min(self._grid.size, CHUNK)
        return angles + sum(sum(self._sorted_bytes(len(chunk)).values()) for chunk in self.chunks)

    def _sort(
        self, theta: Angles, phi: Angles, size: int, allocate: Callable[[str, int], Memory]
    ) -> tuple[SortedPoints, list[Launch]]:
        backend = self._backend
        keys, offsets, starts = (allocate(*item) for item in self._sorted_bytes(size).items())
        counts = allocate("counts", self._radix_sort.count_bytes(size))
        offset_numbers = numbers(offsets, backend.single)
        placing = common.Placing(theta, phi, keys, offset_numbers, self._rings, self._grid.width)
        # The offsets are written last, so until then their memory is the sort's second buffer.
        unsorted = placing._replace(keys=self._radix_sort.input_buffer(keys, offsets))
        points = SortedPoints(keys, offsets, starts, size, self._tiles_down, self._tiles_across)
        tiles = self._tiles_across, self._tiles_down + 1, 1
        return points, [
            backend.each(common.write_key, unsorted, (size, 1, 1), double=True),
            *self._radix_sort.launches(keys, offsets, counts, size),
            backend.each(common.write_offset, placing, (size, 1, 1), double=True),
            backend.each(common.find_tile_start, points, tiles, double=True),
        ]

    def sort(self, theta: Angles, phi: Angles, size: int) -> tuple[SortedPoints, list[Launch]]:
        """Return a chunk of points in the workspace, and the launches that sort them into it."""
        return self._sort(
            theta, phi, size, lambda name, nbytes: self._backend.workspace(f"points' {name}", nbytes)
        )

    @cached_property
    def _sorted_grid_points(self) -> list[SortedPoints]:
        """The points that a `Grid` holds are sorted once, into tables."""
        backend = self._backend
        positions = Positions.named(str(self._grid.held))

        def allocate(name: str, nbytes: int) -> Memory:
            return backend.allocate(nbytes) if name == "counts" else backend.table(nbytes)

        chunks = []
        for chunk in self.chunks:
            theta, phi = (
                Angles(
                    numbers(backend.upload(angles.reshape(-1)[chunk.start : chunk.stop], double=True)), 0, 0
                )
                for angles in (positions.theta, positions.phi)
            )
            backend.table_bytes -= 16 * len(chunk)  # the angles are freed as soon as they are sorted
            points, launches = self._sort(theta, phi, len(chunk), allocate)
            backend.fill_tables(launches)
            chunks.append(points)
        return chunks

    def _sorted_chunk(
        self, chunk: range, positions: tuple[Operand, ...], map_index: int
    ) -> tuple[SortedPoints, list[Launch]]:
        if self._grid.held:
            return self._sorted_grid_points[chunk.start // CHUNK], []
        split = int(self._grid.split)
        theta, phi = (
            Angles(angles.numbers, map_index * angles.stride + (chunk.start << split), split)
            for angles in positions
        )
        return self.sort(theta, phi, len(chunk))

    def _tap_polynomials(self, derivatives: int) -> Memory:
        if derivatives not in self._polynomials:
            self._polynomials[derivatives] = self._backend.upload(tap_polynomials(self._grid, derivatives))
        return self._polynomials[derivatives]

    def cells(self, memory: Memory, parts: int, first_map: int = 0) -> Cells:
        """Describe the cells in `memory`, from that map on."""
        skipped = first_map * parts * self._grid.extent * self._backend.real_bytes
        values = Memory(memory.address + skipped, 0, memory)
        return Cells(values, self._rings, self._grid.stride, self._grid.extent, parts)

    def chunk_launches(
        self,
        cells: Cells,
        points: SortedPoints,
        values: PointValues,
        maps: int,
        adjoint: bool,
        slopes: tuple[int, int] = (0, 0),
    ) -> list[Launch]:
        """Return the launches between the cells and the values at one chunk of sorted points."""
        patches = self._backend.workspace("patches", self._patch_bytes(maps)) if adjoint else None
        by_row, by_column = map(self._tap_polynomials, slopes)
        args = common.Interpolation(cells, points, values, by_row, by_column, self._grid.width, patches, 0)
        return list(self._kernels.launches(self._backend, args, maps, adjoint))

    def halo_launches(self, cells: Cells, spin: int, maps: int, adjoint: bool) -> list[Launch]:
        """Return the launches that fill the halo before interpolation, or add it back after spreading."""
        layers = cells.parts * maps
        over_poles = common.Halo(cells, (-1.0) ** spin, True, adjoint)
        round_the_ring = common.Halo(cells, 1.0, False, adjoint)
        launches = [
            self._backend.each(common.copy_halo, over_poles, (2 * self._rings, 2 * HALO, layers)),
            self._backend.each(common.copy_halo, round_the_ring, (TAPS, self._rings + 2 * HALO, layers)),
        ]
        return launches[::-1] if adjoint else launches

    def clearing_launch(self, cells: Cells, maps: int) -> Launch:
        return self._backend.each(common.clear_cells, cells, (cells.extent, 1, cells.parts * maps))

    def launches(
        self,
        memory: Memory,
        f: Numbers,
        positions: tuple[Operand, ...],
        slopes: tuple[int, int],
        maps: int,
        adjoint: bool,
    ) -> list[Launch]:
        """Return all the launches between the cells in `memory` and the values `f`.

        `slopes` are the orders of derivatives in θ and φ.
        """
        space = self._problem.maps
        parts = self._problem.signs
        point_stride, part_stride = (2, 1) if space.is_complex else (1, self._grid.size)
        maps_per_sort = 1 if any(angles.stride for angles in positions) else maps

        launches = []
        for first_map in range(0, maps, maps_per_sort):
            for chunk in self.chunks:
                points, sorting = self._sorted_chunk(chunk, positions, first_map)
                origin = first_map * space.real_size + chunk.start * point_stride
                values = PointValues(f, origin, point_stride, part_stride, space.real_size)
                cells = self.cells(memory, parts, first_map)
                launches += sorting + self.chunk_launches(
                    cells, points, values, maps_per_sort, adjoint, slopes
                )

        cells = self.cells(memory, parts)
        halo = self.halo_launches(cells, self._problem.spin, maps, adjoint)
        return [self.clearing_launch(cells, maps), *launches, *halo] if adjoint else halo + launches
