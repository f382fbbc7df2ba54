"""A batch of the solver's arrays on a device, and the launches that act on them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend
from numbasht._geometry.layouts import degrees_and_orders
from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Floats, Integers
from numbasht._operators.base import Direction, Ends
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic
from numbasht.kernels.arrays import Operand, numbers
from numbasht.kernels.fitting import bind, solver
from numbasht.kernels.fitting import inputs as input_kernels
from numbasht.kernels.vectors import converter

_MOST_HOST_SUMS = 1 << 15  # for each field, of the partial sums that the host adds up
_GPU_TERMS = 8  # the coefficients that one thread takes

# The further tables of fits live as long as the plan's own.
_further_tables: weakref.WeakKeyDictionary[SphereTables, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


class FieldGroup(NamedTuple):
    """The fields that one transform handles: a scalar field, a complex one, or E and B."""

    problem: Problem
    first: int
    fields: int


def field_groups(problem: Problem, polarised: bool) -> list[FieldGroup]:
    """With `polarised`, E and B follow the scalar field of `problem`."""
    groups = [FieldGroup(problem, 0, 1 + bool(problem.components))]
    return groups + [FieldGroup(replace(problem, spin=2, real=False), 1, 2)] * polarised


def entry_codes(problem: Problem) -> NDArray[np.int32]:
    """Return the codes of `Unknowns`. Of real fields, the solver keeps only the orders m >= 0."""
    degrees, orders = (each.ravel() for each in degrees_and_orders(problem))
    if problem.packed:
        return (2 * degrees + (orders > 0)).astype(np.int32)
    used = (abs(orders) <= np.minimum(degrees, problem.mmax)) & ((orders >= 0) | (not problem.real))
    return np.where(used, 2 * degrees + ((orders > 0) & problem.real), 2 * problem.L).astype(np.int32)


def part_of(memory: Memory, first_byte: int) -> Memory:
    return Memory(memory.address + first_byte, memory.nbytes - first_byte, memory)


class Vectors:
    """Makes the arrays and launches for `maps` fits at once. Its arrays' names begin with `prefix`."""

    def __init__(
        self, tables: SphereTables, groups: list[FieldGroup], maps: int, stream: int, prefix: str = "fit"
    ) -> None:
        self.tables = tables
        self.groups = groups
        self.maps = maps
        self.stream = stream
        self._prefix = prefix
        self.backend = tables.backend
        self.problem = problem = groups[0].problem
        self.dtype = np.dtype(f"f{self.backend.real_bytes}")
        self.fields = sum(group.fields for group in groups)
        self.stack = solver.Stack(maps, self.fields, len(groups) - 1)
        self.entries = problem.coefficients.size // groups[0].fields
        self.pixels = problem.grid.size
        self.pixel_parts = 1 + problem.maps.is_complex
        self.is_real = problem.real or problem.packed
        codes = self.kept("codes", lambda: self.backend.upload(entry_codes(problem)))
        partition = self.partition(self.entries, 256 if self.backend.ordinal is None else _GPU_TERMS)
        self.unknowns = solver.Unknowns(codes, problem.L, self.stack, partition)
        self.scalars = self.reals("scalars", (solver.ACTIVE + 1) * maps)
        self.partial_sums = self.reals("partial sums", 4 * maps * partition.threads)
        self.beam: Memory | None = None  # [map, field, l]
        self.beam_stride = 0

    def kept(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Return a table that later fits can use again, making it if this is the first."""
        kept = _further_tables.setdefault(self.tables, {})
        if key not in kept:
            kept[key] = make()
        return kept[key]

    def reals(self, name: str, count: int) -> Memory:
        return self.backend.workspace(f"{self._prefix} {name}", self.backend.real_bytes * count)

    def coefficients(self, name: str, copies: int = 1) -> Memory:
        return self.reals(name, 2 * self.entries * self.fields * self.maps * copies)

    def image(self) -> Memory:
        return self.reals("image", self.pixels * self.pixel_parts * self.fields * self.maps)

    def upload(self, name: str, values: NDArray[Any], dtype: Any = None) -> Memory:
        values = np.ascontiguousarray(values, dtype or self.dtype)
        memory = self.backend.workspace(f"{self._prefix} {name}", values.nbytes)
        self.write(memory, values, values.dtype)
        return memory

    def write(self, memory: Memory, values: NDArray[Any], dtype: Any = None) -> None:
        values = np.ascontiguousarray(values, dtype or self.dtype)
        self.backend.copy_in(memory, values.ctypes.data, values.nbytes, self.stream)

    def download(
        self, memory: Memory, shape: tuple[int, ...], dtype: Any = None, meanwhile: list[Launch] | None = None
    ) -> Floats:
        """A GPU goes straight on to the launches of `meanwhile`, which must not write `memory`."""
        values = np.empty(shape, dtype or self.dtype)
        stream = self.stream
        if meanwhile and isinstance(self.backend, CudaBackend):
            stream = self.backend.device.download_stream
            written = self.backend.device.new_event()
            written.record(self.stream)
            written.hold_back(stream)
        self.run(meanwhile or [])
        self.backend.copy_out(values.ctypes.data, memory, values.nbytes, stream)
        return values.astype(float, copy=False)

    def slots(self) -> Integers:
        """Return where each field lies among the solver's, as [map, field]."""
        return np.array(
            [[solver.slot(self.stack, i, f) for f in range(self.fields)] for i in range(self.maps)]
        )

    def download_rows(self, memory: Memory, reals_per_field: int) -> Floats:
        """Return each map's real numbers in a row, field after field."""
        values = self.download(memory, (self.maps * self.fields, reals_per_field))
        return values[self.slots()].reshape(self.maps, -1)

    def download_coefficients(self, memory: Memory) -> Floats:
        return self.download_rows(memory, 2 * self.entries)

    def write_coefficients(self, memory: Memory, rows: Floats) -> None:
        self.write(memory, rows.reshape(self.maps * self.fields, -1)[np.argsort(self.slots().ravel())])

    def places(self, chosen: NDArray[np.bool_]) -> tuple[Integers, Floats]:
        """Return the places in a row of the `chosen` [field, l], and how often each one counts."""
        L = chosen.shape[1]
        problem = self.problem
        if problem.packed:
            orders, degrees = np.triu_indices(min(L, problem.mmax + 1), m=L)
            entries = orders * (2 * problem.L - 1 - orders) // 2 + degrees
        else:
            degrees, orders = np.indices((L, 2 * L - 1)).reshape(2, -1) - np.array([[0], [L - 1]])
            used = (abs(orders) <= np.minimum(degrees, problem.mmax)) & ((orders >= 0) | (not self.is_real))
            degrees, orders = degrees[used], orders[used]
            entries = degrees * (2 * problem.L - 1) + problem.L - 1 + orders
        has_part = np.stack([np.ones(orders.size, bool), (orders > 0) | (not self.is_real)], -1)
        field, index, part = np.nonzero(chosen[:, degrees, None] & has_part)
        return 2 * (field * self.entries + entries[index]) + part, np.where(
            self.is_real & (orders[index] > 0), 2.0, 1.0
        )

    def run(self, launches: list[Launch]) -> None:
        for launch in launches:
            launch(self.stream)

    def partition(self, items: int, terms: int) -> solver.Partition:
        """A CPU's thread reads adjacent items, and a GPU's threads read side by side."""
        terms = min(terms, items) or 1
        threads = -(-items // terms) or 1
        strides = (terms, 1) if self.backend.ordinal is None else (1, threads)
        return solver.Partition(items, threads, terms, *strides)

    def partition_for_host(self, items: int) -> solver.Partition:
        return self.partition(
            items, max(256 if self.backend.ordinal is None else 32, -(-items // _MOST_HOST_SUMS))
        )

    def by_threads(
        self, body: Callable[..., None], args: Any, partition: solver.Partition, layers: int
    ) -> Launch:
        box = partition.threads, 1, layers
        return bind(self.backend, body, args, box, slow=self.backend.ordinal is None)

    def over_unknowns(self, body: Callable[..., None], args: Any) -> Launch:
        return self.by_threads(body, args, self.unknowns.partition, self.maps)

    def add_up(self, first_row: int, rows: int) -> list[Launch]:
        """Reduce the partial sums of the launch before to these rows of the scalars."""
        return self.add_up_from(self.partial_sums, self.unknowns.partition.threads, first_row, rows)

    def add_up_from(self, terms: Memory, count: int, first_row: int, rows: int) -> list[Launch]:
        """Reduce `terms` [row, map, count] to these rows of the scalars."""
        layers = rows * self.maps
        launches: list[Launch] = []
        while count > 1 or not launches:
            fewer = -(-count // solver.FAN_IN)
            if fewer == 1:
                sums = part_of(self.scalars, first_row * self.maps * self.backend.real_bytes)
            else:
                sums = self.reals(f"sums {len(launches)}", 4 * self.maps * fewer)
            args = solver.PartialSums(terms, sums, count, fewer)
            launches.append(bind(self.backend, solver.add_up, args, (fewer, 1, layers)))
            terms, count = sums, fewer
        return launches

    def by_degree(self, name: str, matrices: Floats, keep: NDArray[Any] | None = None) -> solver.ByDegree:
        """Upload `matrices` [map, field, field, l] and `keep` [map, field, l]. One row serves all maps."""
        table = np.zeros((len(matrices), self.fields, self.fields + 1, self.problem.L + 1))
        table[:, :, :-1, :-1] = matrices
        table[:, :, -1, :-1] = 0 if keep is None else keep
        return solver.ByDegree(self.upload(name, table), table[0].size if len(table) > 1 else 0)

    def multiplier(
        self, name: str, out: Memory, source: Memory, matrices: Floats, keep: NDArray[Any] | None = None
    ) -> Launch:
        """Set `out` to `keep` times itself, plus `matrices` times `source`."""
        table = self.by_degree(name, matrices, keep)
        args = solver.ByDegreeProduct(
            self.unknowns, out, source, table, keep is not None, True, self.partial_sums
        )
        return self.over_unknowns(solver.multiply, args)

    def quadratic_form(
        self, source: Memory, table: solver.ByDegree, held: Memory | None = None
    ) -> list[Launch]:
        """Set the curvature to source · (matrix source + keep held)."""
        args = solver.ByDegreeProduct(
            self.unknowns, held, source, table, held is not None, False, self.partial_sums
        )
        return [self.over_unknowns(solver.multiply, args), *self.add_up(solver.CURVATURE, 1)]

    def copier(self, out: Memory, source: Memory) -> Launch:
        """Copy a batch of coefficients."""
        single = self.backend.single
        size = 2 * self.entries * self.fields * self.maps
        return converter(self.backend, numbers(source, single), numbers(out, single), size)

    def unit_vectors(self, out: Memory, places: Memory) -> Launch:
        args = solver.UnitVectors(out, places, 2 * self.entries, self.stack)
        return bind(self.backend, solver.unit_vectors, args, (args.size, 1, self.maps * self.fields))

    def clear(self, out: Memory) -> Launch:
        return self.unit_vectors(out, self.upload("no places", np.full(self.maps, -1), np.int64))

    def transform(
        self,
        problem: Problem,
        direction: Direction,
        coefficients: Memory,
        image: Memory,
        maps: int,
        window: Operand | None = None,
    ) -> list[Launch]:
        """Transform `maps` maps of any problem, on this backend."""
        tables = self.tables
        if problem != tables.problem:
            tables = self.kept(problem, lambda: SphereTables(problem, self.backend))
        source, target = (image, coefficients) if direction.analyses else (coefficients, image)
        operands = () if window is None else (window,)
        ends = Ends(numbers(source), numbers(target), maps, operands)
        return Harmonic(problem, direction, window=window is not None).launches(tables, ends)

    def group_in(self, memory: Memory, group: FieldGroup, reals_per_field: int) -> Memory:
        return part_of(memory, group.first * self.maps * reals_per_field * self.backend.real_bytes)

    def observe(self, direction: Direction, coefficients: Memory, image: Memory) -> list[Launch]:
        """Apply Y B, or its adjoint, to all the fields."""
        launches: list[Launch] = []
        for group in self.groups:
            first_byte = group.first * self.problem.L * self.backend.real_bytes
            beam = Operand(numbers(part_of(self.beam, first_byte)), self.beam_stride) if self.beam else None
            ends = (
                self.group_in(coefficients, group, 2 * self.entries),
                self.group_in(image, group, self.pixels * self.pixel_parts),
            )
            launches += self.transform(group.problem, direction, *ends, self.maps, beam)
        return launches

    def weigher(
        self, values: Memory, factors: Memory, pixels: int, fields: int, strides: tuple[int, int], parts: int
    ) -> Launch:
        args = solver.Weighing(values, factors, pixels * parts, parts - 1, fields, *strides)
        return bind(self.backend, solver.weigh, args, (args.size, 1, self.maps * fields))

    def weigh_image(self, weights: list[Memory]) -> list[Launch]:
        """Apply one map's `weights` to all the maps. There are some for each group of fields, or none."""
        launches = []
        for group, factors in zip(self.groups, weights, strict=False):
            strides = 0, self.pixels
            values = self.group_in(self.image(), group, self.pixels * self.pixel_parts)
            launches.append(
                self.weigher(values, factors, self.pixels, group.fields, strides, self.pixel_parts)
            )
        return launches

    def survey(self, inputs: input_kernels.MapInputs) -> Floats:
        """Return what the kernel `survey` finds, as [4, map]."""
        maps = inputs.stack.maps
        fields = inputs.stack.fields
        threads = inputs.partition.threads
        results = self.backend.workspace("fit results", 8 * 5 * maps * fields * threads)
        args = input_kernels.Survey(inputs, results)
        self.run([self.by_threads(input_kernels.survey, args, inputs.partition, maps * fields)])
        found = self.download(results, (maps, fields, 4, threads), float)
        refused = found[:, :, 0].min((1, 2))
        highest = found.max((1, 3)).T
        return np.array([np.where(refused < 0, refused, highest[0]), *highest[1:]])

    def largest(self, values: Any, maps: int, count: int) -> Floats:
        """Return the largest magnitude among each map's `count` real `Numbers`."""
        stack = solver.Stack(maps, 1, 0)
        partition = self.partition_for_host(count)
        return self.survey(input_kernels.MapInputs(values, Operand(values, 0), 0, 1, stack, partition))[2]
