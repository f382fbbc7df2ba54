"""Lensing, which synthesises fields at deflected pixels. It is linear in the fields, and dlm is an operand.

    dlm --[synthesis of spin 1]--> deflection --> each pixel's source direction --[one sort]--+
    alm --[synthesis on oversampled rings]--> cells --[interpolation]--> values <-------------+
    values --[parallel transport]--> maps

The directions exist only for one chunk of the pixels at a time.
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from numbasht._checks import flag, integer
from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.points import Scattered
from numbasht._geometry.problem import PRECISIONS, Problem, Space, make_problem
from numbasht._geometry.rings import Floats
from numbasht._operators.base import INVERSE, Ends, Operator
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic
from numbasht.kernels.arrays import Numbers, numbers
from numbasht.kernels.points import Interpolator, lensing
from numbasht.kernels.points.common import CHUNK, Angles, Cells, PointValues, SortedPoints


class LensedField(NamedTuple):
    """One field of the result: a scalar or an E, B pair of the source, after any spin derivatives.

    `spins` starts with the source's spin, and has the spin after each derivative. So (2,) is polarisation
    itself, and (2, 3) is ð of it. Only derivatives with respect to the deflection need more than one.
    """

    first_field: int  # in the source
    spins: tuple[int, ...]

    @property
    def parts(self) -> int:
        """The number of real maps that it takes in the result."""
        return 2 if self.spins[-1] else 1

    @property
    def source_parts(self) -> int:
        """The number of the source's fields that it reads. The gradient of a scalar has no B."""
        return 2 if all(self.spins) else 1

    def window(self, L: int) -> Floats:
        """Return the factor by which the derivatives multiply each degree, without their signs."""
        degrees = np.arange(L)
        window = np.ones(L)
        for step in pairwise(self.spins):
            window *= np.sqrt(np.maximum((degrees - min(step)) * (degrees + max(step)), 0))
        return window

    @property
    def raised(self) -> LensedField:
        return LensedField(self.first_field, (*self.spins, self.spins[-1] + 1))

    @property
    def lowered(self) -> list[LensedField]:
        """Its derivative of lower spin. At spin 0 that is a scalar from E, and then one from any B."""
        spin = self.spins[-1] - 1
        count = self.source_parts if spin == 0 else 1
        return [LensedField(self.first_field + part, (*self.spins, spin)) for part in range(count)]


class LensingTables:
    """The tables of the deflection's synthesis and of each spin's. They share one backend's workspace."""

    def __init__(self, problem: Problem, deflection: Problem, backend: Backend) -> None:
        assert isinstance(problem.grid, Scattered)
        self.problem = problem
        self.backend = backend
        self.deflection = SphereTables(deflection, backend)
        self.interpolator = Interpolator(replace(problem, real=False), problem.grid, backend)
        self._by_spin: dict[int, SphereTables] = {}
        self._windows: dict[tuple[int, ...], Memory] = {}

    def of_spin(self, spin: int) -> SphereTables:
        """Return tables whose transforms end at the cells, as the spins share the steps after that."""
        if spin not in self._by_spin:
            tables = SphereTables(replace(self.problem, spin=spin, real=spin == 0), self.backend)
            tables.interpolator = None
            self._by_spin[spin] = tables
        return self._by_spin[spin]

    def window(self, field: LensedField) -> Memory:
        if field.spins not in self._windows:
            self._windows[field.spins] = self.backend.upload(field.window(self.problem.L))
        return self._windows[field.spins]

    @cached_property
    def rings(self) -> tuple[Memory, Memory, list[lensing.RingChunk]]:
        starts, angles = lensing.ring_tables(self.deflection.problem.grid)
        return (
            self.backend.upload(starts),
            self.backend.upload(angles, double=True),
            lensing.ring_chunks(starts),
        )


@dataclass(frozen=True)
class Lensing(Operator):
    """The source is packed coefficients, and the target is flat maps, in RING order on HEALPix.

    The operands are dlm and, if the grid is scattered points, their θ and φ.
    """

    name = "lensing"
    problem: Problem  # the synthesis of one field at as many points as the grid has
    deflection: Harmonic  # the synthesis of the deflection on the grid
    source_fields: int
    fields: tuple[LensedField, ...]
    adjoint: bool = False
    one_at_a_time: bool = False  # for want of memory, the fields share their cells, and each sorts afresh

    @classmethod
    def checked(
        cls,
        L: Any,
        epsilon: Any,
        grid: Any,
        deflection_L: Any,
        curl: Any,
        source_fields: Any,
        fields: Any,
        adjoint: Any = False,
        precision: Any = "double",
    ) -> Lensing:
        options = {"layout": "packed", "precision": precision}
        deflection = Harmonic(
            make_problem(deflection_L, 1, grid=grid, **options), INVERSE, curl=flag("curl", curl)
        )
        points = {"kind": "points", "shape": [deflection.problem.grid.size], "epsilon": epsilon}
        problem = make_problem(L, grid=points, **options)
        source_fields = integer("source_fields", source_fields, 1, 3)
        lensed = []
        for first, spins in json.loads(fields) if isinstance(fields, str) else fields:
            field = LensedField(first, tuple(integer("spin", spin, 0, problem.L - 1) for spin in spins))
            integer("first_field", first, 0, source_fields - field.source_parts)
            lensed.append(field)
        return cls(problem, deflection, source_fields, tuple(lensed), flag("adjoint", adjoint))

    @property
    def arguments(self) -> dict[str, Any]:
        assert isinstance(self.problem.grid, Scattered)
        return {
            "L": self.problem.L,
            "epsilon": self.problem.grid.epsilon,
            "grid": self.deflection.problem.grid.description,
            "deflection_L": self.deflection.problem.L,
            "curl": self.deflection.curl,
            "source_fields": self.source_fields,
            "fields": self.fields,
            "adjoint": self.adjoint,
            "precision": PRECISIONS[self.problem.single],
        }

    @cached_property
    def key(self) -> str:
        return repr((self.name, self.arguments, self.one_at_a_time))

    @property
    def transforms(self) -> int:  # type: ignore[override]
        return self.maps.shape[0]

    @cached_property
    def _coefficients(self) -> Space:
        shape = self.source_fields, self.problem.coefficients.size
        return Space("alm", shape, True, f"lmax={self.problem.L - 1}")

    @cached_property
    def maps(self) -> Space:
        shape = sum(field.parts for field in self.fields), self.problem.grid.size
        return Space("the lensed maps", shape, False, "this grid")

    @property
    def source(self) -> Space:
        return self.maps if self.adjoint else self._coefficients

    @property
    def target(self) -> Space:
        return self._coefficients if self.adjoint else self.maps

    @cached_property
    def operands(self) -> tuple[Space, ...]:  # type: ignore[override]
        return replace(self.deflection.source, name="dlm"), *self.deflection.operands

    @property
    def transposed(self) -> Lensing:
        return replace(self, adjoint=not self.adjoint)

    @property
    def leaner(self) -> Lensing | None:
        if self.one_at_a_time:
            return None
        return replace(self, one_at_a_time=True, deflection=self.deflection.leaner or self.deflection)

    @property
    def sloped(self) -> tuple[Lensing, ...]:
        """One operator, which lenses all the fields that `_frameworks/lensing.py` needs for a derivative."""
        needed = []
        for field in self.fields:
            needed.append(field.raised)
            if field.spins[-1] > 0:
                needed += field, *field.lowered
        # A spin above the highest degree has no harmonics. If that leaves nothing, any field will do.
        kept = [field for field in needed if field.spins[-1] < self.problem.L] or self.fields
        return (replace(self, fields=tuple(dict.fromkeys(kept))),)

    @property
    def tables_key(self) -> Hashable:
        return self.name, self.problem, self.deflection.problem

    def make_tables(self, backend: Backend) -> LensingTables:
        return LensingTables(self.problem, self.deflection.problem, backend)

    def synthesis(self, tables: LensingTables, field: LensedField) -> tuple[Harmonic, SphereTables]:
        """Return the transform between a field's coefficients and its cells, and its tables."""
        sphere = tables.of_spin(field.spins[-1])
        synthesis = Harmonic(sphere.problem, INVERSE)
        return synthesis.transposed if self.adjoint else synthesis, sphere

    def buffer_bytes(self, backend: Backend, maps: int) -> dict[str, int]:
        pixels = self.problem.grid.size
        chunk = min(pixels, CHUNK)
        parts = [field.parts for field in self.fields]
        cell_parts = max(parts) if self.one_at_a_time else sum(parts)
        return {
            "deflection": backend.real_bytes * 2 * pixels * maps,
            "one field": backend.complex_bytes * max(parts) * self.problem.coefficients.size * maps,
            "fields' cells": backend.real_bytes * cell_parts * self.problem.grid.extent * maps,
            "deflected theta": 8 * chunk,
            "deflected phi": 8 * chunk,
            "phases' real parts": 8 * chunk,
            "phases' imaginary parts": 8 * chunk,
            "transported values": backend.complex_bytes * chunk * maps if self.adjoint else 16,
        }

    def _transforms(self, tables: LensingTables) -> list[tuple[Harmonic, SphereTables]]:
        return [
            (self.deflection, tables.deflection),
            *(self.synthesis(tables, field) for field in self.fields),
        ]

    def workspace_bytes(self, tables: LensingTables, maps: int) -> int:
        return (
            max(transform.workspace_bytes(sphere, maps) for transform, sphere in self._transforms(tables))
            + sum(self.buffer_bytes(tables.backend, maps).values())
            + tables.interpolator.workspace_bytes(maps, self.adjoint)
        )

    def missing_table_bytes(self, tables: LensingTables) -> int:
        by_tables = {sphere: transform for transform, sphere in self._transforms(tables)}
        return sum(transform.missing_table_bytes(sphere) for sphere, transform in by_tables.items())

    def launches(self, tables: LensingTables, ends: Ends) -> list[Launch]:
        # A buffer that grows leaves the launches that were already bound with the old one, which would then
        # stay alive beside it. So the first pass only brings every buffer to its full size.
        _LensingLaunches(self, tables, ends).all()
        return _LensingLaunches(self, tables, ends).all()


class _LensingLaunches:
    """The buffers of one batch, from which its launches are made."""

    def __init__(self, operator: Lensing, tables: LensingTables, ends: Ends) -> None:
        self.operator = operator
        self.tables = tables
        self.ends = ends
        self.backend = tables.backend
        sizes = operator.buffer_bytes(self.backend, ends.maps)
        self.buffers = {name: self.backend.workspace(name, nbytes) for name, nbytes in sizes.items()}
        self.coefficients: Numbers = ends.target if operator.adjoint else ends.source
        self.maps: Numbers = ends.source if operator.adjoint else ends.target
        self.phases = self.buffers["phases' real parts"], self.buffers["phases' imaginary parts"]
        self.deflections = ends.maps if ends.operands[0].stride else 1
        parts = [field.parts for field in operator.fields]
        self.first_part = dict(zip(operator.fields, accumulate(parts, initial=0), strict=False))

    def all(self) -> list[Launch]:
        operator = self.operator
        dlm, *positions = self.ends.operands
        ends = Ends(dlm.numbers, numbers(self.buffers["deflection"]), self.deflections, tuple(positions))
        launches = operator.deflection.launches(self.tables.deflection, ends)
        if operator.adjoint:
            box = operator.target.size * self.ends.maps, 1, 1
            launches.append(self.backend.each(lensing.clear_fields, self.coefficients, box))

        groups = [(field,) for field in operator.fields] if operator.one_at_a_time else [operator.fields]
        for fields in groups:
            synthesis = [launch for field in fields for launch in self._synthesis(field)]
            interpolation = self._interpolation(fields)
            if operator.adjoint:
                clear = self.tables.interpolator.clearing_launch
                launches += [clear(self._cells(field), self.ends.maps) for field in fields]
                launches += interpolation + synthesis
            else:
                launches += synthesis + interpolation
        return launches

    def _read_in_double(self, array: Numbers) -> Numbers:
        """Return an array of the backend's kernels as a kernel for double precision must read it."""
        return numbers(array.reals, self.backend.single or bool(array.single))

    def _cells(self, field: LensedField, first_map: int = 0) -> Cells:
        memory = self.buffers["fields' cells"]
        parts_before = 0 if self.operator.one_at_a_time else self.first_part[field] * self.ends.maps
        start = self.tables.interpolator.cells(memory, 1, parts_before).values
        return self.tables.interpolator.cells(start, field.parts, first_map)

    def _synthesis(self, field: LensedField) -> list[Launch]:
        """Return the launches between the caller's coefficients and a field's cells."""
        operator = self.operator
        maps = self.ends.maps
        L = operator.problem.L
        transform, sphere = operator.synthesis(self.tables, field)
        copy = self.buffers["one field"]
        cells = self._cells(field)
        window = self.tables.window(field)
        args = lensing.FieldCopy(
            self.coefficients,
            copy,
            window,
            L,
            operator.source_fields,
            field.first_field,
            field.source_parts,
            field.parts,
        )
        halo = self.tables.interpolator.halo_launches(cells, field.spins[-1], maps, operator.adjoint)
        if operator.adjoint:
            analysis = transform.launches(sphere, Ends(numbers(cells.values), numbers(copy), maps))
            return [*halo, *analysis, self.backend.each(lensing.add_to_fields, args, (L, L, maps))]
        synthesis = transform.launches(sphere, Ends(numbers(copy), numbers(cells.values), maps))
        return [self.backend.each(lensing.take_fields, args, (L, L, maps)), *synthesis, *halo]

    def _deflected_chunks(self, map_index: int) -> Iterator[tuple[range, Launch]]:
        """Yield each chunk of the pixels, with the launch that writes its directions and phases."""
        backend = self.backend
        grid = self.operator.deflection.problem.grid

        def deflecting(chunk: range) -> lensing.Deflecting:
            field = numbers(self.buffers["deflection"], backend.single)
            origin = 2 * map_index * grid.size + chunk.start
            directions = self.buffers["deflected theta"], self.buffers["deflected phi"]
            return lensing.Deflecting(field, origin, grid.size, *directions, *self.phases)

        if isinstance(grid, Scattered):
            split = int(grid.split)
            for chunk in self.tables.interpolator.chunks:
                theta, phi = (
                    Angles(angles.numbers, chunk.start << split, split) for angles in self.ends.operands[1:]
                )
                points = lensing.DeflectingPoints(deflecting(chunk), theta, phi)
                yield chunk, backend.each(lensing.deflect_point, points, (len(chunk), 1, 1), double=True)
        else:
            starts, angles, chunks = self.tables.rings
            for rings in chunks:
                launch = lensing.ring_deflection_launch(
                    backend, deflecting(rings.pixels), starts, angles, rings
                )
                yield rings.pixels, launch

    def _interpolation(self, fields: tuple[LensedField, ...]) -> list[Launch]:
        """Return the launches between these fields' cells and the caller's maps."""
        theta = Angles(numbers(self.buffers["deflected theta"]), 0, 0)
        phi = Angles(numbers(self.buffers["deflected phi"]), 0, 0)
        launches = []
        for first_map in range(self.deflections):
            for chunk, deflecting in self._deflected_chunks(first_map):
                points, sorting = self.tables.interpolator.sort(theta, phi, len(chunk))
                launches += [deflecting, *sorting]
                for field in fields:
                    launches += self._field_at_chunk(field, first_map, chunk, points)
        return launches

    def _field_at_chunk(
        self, field: LensedField, first_map: int, chunk: range, points: SortedPoints
    ) -> list[Launch]:
        adjoint = self.operator.adjoint
        maps = self.ends.maps // self.deflections
        parts, pixels = self.operator.maps.shape
        origin = (first_map * parts + self.first_part[field]) * pixels + chunk.start
        in_maps = PointValues(self.maps, origin, 1, pixels, parts * pixels)

        # The adjoint must not change the caller's maps, so it rotates them into a buffer.
        spin = field.spins[-1]
        values = in_maps
        if adjoint and spin:
            values = PointValues(
                numbers(self.buffers["transported values"]), 0, 1, len(chunk), 2 * len(chunk)
            )
        cells = self._cells(field, first_map)
        interpolation = self.tables.interpolator.chunk_launches(cells, points, values, maps, adjoint)
        if not spin:
            return interpolation
        source, target = (
            side._replace(numbers=self._read_in_double(side.numbers)) for side in (in_maps, values)
        )
        args = lensing.Transport(source, target, *self.phases, spin, adjoint)
        transport = self.backend.each(lensing.transport, args, (len(chunk), 1, maps), double=True)
        return [transport, *interpolation] if adjoint else [*interpolation, transport]
