"""The operator behind `coupling_matrix`, from a mask's spectrum to its mode-coupling matrices.

The matrices are linear in the spectrum, so JAX and PyTorch differentiate them through the operator's
transpose. The kernels are in `kernels/coupling.py`, and run only on a CPU.
"""

from __future__ import annotations

import os
from collections.abc import Hashable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from numbasht._checks import MAX_L, flag, integer
from numbasht._compiler.binding import Kernel, Memory
from numbasht._devices.base import Backend, Launch
from numbasht._devices.cpu.teams import Tasks
from numbasht._geometry.problem import Space, make_problem
from numbasht._operators.base import Ends, Operator
from numbasht.kernels import coupling


class CouplingTables:
    """The kernels' constants for the spins s >= t, and for a band limit that is padded up to `side`."""

    def __init__(self, side: int, s: int, t: int, backend: Backend) -> None:
        self.side = side
        self.s, self.t = s, t
        self.backend = backend
        self.sweeps = (s - t) // 2 + t  # This many chains of plane rotations lead from spin 0 to these spins.

    @cached_property
    def factors(self) -> list[Memory]:
        """Return the recurrence's coefficients, the factors of its first row, and √(2 l + 1)."""
        l = np.arange(2.0 * self.side)
        order = (self.s - self.t) % 2  # The recurrence is that of the Legendre functions of this order.
        epsilons = np.sqrt((l * l - order).clip(0) / abs(4 * l * l - 1))
        seeds = np.sqrt(1.5 * l * (l + 1) / (2 * l + 1) if order else 2 * l + 1) / (4 * np.pi)
        norms = np.sqrt(2 * l[: self.side] + 1)
        return [self.backend.upload(table) for table in (epsilons, seeds, norms)]

    @cached_property
    def rotations(self) -> coupling.Rotations:
        backend = self.backend
        args = coupling.Rotations(backend.table(16 * self.side * self.sweeps), self.side, self.s, self.t)
        if self.sweeps:
            backend.fill_tables([backend.each(coupling.fill_rotations, args, (self.side, self.sweeps, 1))])
        return args


@dataclass(frozen=True)
class Coupling(Operator):
    """Maps `degrees` entries of a mask's spectrum to its matrices for the spins s >= t.

    With `backwards`, it is the transpose of that.
    """

    name = "coupling"
    problem = make_problem(1)  # A placeholder, since there is no device or configuration to choose.
    L: int
    degrees: int
    s: int
    t: int
    backwards: bool = False

    @classmethod
    def checked(cls, L: Any, degrees: Any, s: Any, t: Any, backwards: Any = False) -> Coupling:
        L = integer("L", L, 1, MAX_L)
        t, s = sorted(integer("each of spins", spin, 0, L - 1) for spin in (s, t))
        return cls(L, integer("degrees", degrees, 1), s, t, flag("backwards", backwards))

    @property
    def arguments(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def _matrix_count(self) -> int:
        """Return 2 if both fields have spin: one matrix keeps E and B apart, and the other mixes them."""
        return 2 if self.t else 1

    @property
    def _side(self) -> int:
        """Return the band limit, rounded up to whole panels of columns."""
        return -(-self.L // coupling.WIDTH) * coupling.WIDTH

    @cached_property
    def _spaces(self) -> tuple[Space, Space]:
        shape = (2, self.L, self.L) if self.t else (self.L, self.L)
        return Space("mask_cl", (self.degrees,), False, "its length"), Space("M", shape, False, f"L={self.L}")

    @property
    def source(self) -> Space:
        return self._spaces[int(self.backwards)]

    @property
    def target(self) -> Space:
        return self._spaces[1 - self.backwards]

    @property
    def transposed(self) -> Coupling:
        return replace(self, backwards=not self.backwards)

    @property
    def tables_key(self) -> Hashable:
        return self.name, self._side, self.s, self.t

    def make_tables(self, backend: Backend) -> CouplingTables:
        if backend.ordinal is not None:
            raise ValueError("mask_cl must be a host array, as coupling matrices are computed on the CPU")
        return CouplingTables(self._side, self.s, self.t, backend)

    def _threads(self, maps: int) -> int:
        return min(maps * self._side // coupling.WIDTH, os.cpu_count() or 1)

    def _buffers(self, maps: int) -> dict[str, int]:
        side = self._side
        return {
            "panels": 8 * maps * self._matrix_count * coupling.matrix_size(side),
            "rows": 16 * maps * coupling.row_size(side),
            "scratch": 8 * self._threads(maps) * self._matrix_count * side * coupling.WIDTH,
        }

    def workspace_bytes(self, tables: CouplingTables, maps: int) -> int:
        return sum(self._buffers(maps).values())

    def missing_table_bytes(self, tables: CouplingTables) -> int:
        return 0 if tables.backend.table_bytes else 8 * tables.side * (5 + 2 * tables.sweeps)

    def launches(self, tables: CouplingTables, ends: Ends) -> list[Launch]:
        backend = tables.backend
        maps = ends.maps
        sizes = self._buffers(maps)
        spectra, matrices = (ends.target, ends.source) if self.backwards else (ends.source, ends.target)
        memory = [*(backend.workspace(name, nbytes) for name, nbytes in sizes.items()), *tables.factors]
        args = coupling.CouplingArguments._make(
            [spectra, matrices, *memory, tables.rotations, self.L, self.degrees, self._matrix_count]
        )
        panels = maps * self._side // coupling.WIDTH
        entries = sizes["panels"] // 8
        # Each step has its kernel, its number of tasks, and a rough cost in nanoseconds for a matrix entry.
        steps = (
            (coupling.recur, maps, 1.0),
            (coupling.mirror, panels, 1.0),
            (coupling.sweep_columns, panels, 0.3 * tables.sweeps),
            (coupling.sweep_rows, panels, 3.0 + 0.3 * tables.sweeps),
        )
        stages: list[Launch] = [
            Tasks(Kernel(factory, (self.backwards,)), args, count, nanoseconds * entries, self._threads(maps))
            for factory, count, nanoseconds in steps
        ]
        touch = backend.first_touch(args.panels, sizes["panels"])
        return touch + (stages[::-1] if self.backwards else stages)
