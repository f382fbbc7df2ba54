"""The Wigner transforms.

    flmn --[scaling]--> a set of flm for each n --[spin transforms]--> slices --[sums over γ]--> signal

The slices of a batch are one batch of maps whose spins take turns, so they share every launch.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from numbasht._checks import flag, integer
from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.problem import Problem, Space
from numbasht._operators.base import Ends, Operator
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic
from numbasht.kernels.arrays import numbers
from numbasht.kernels.rotation import wigner


class WignerTables:
    """The tables that the Wigner transforms of one size share. `sphere` has the spins of the slices."""

    def __init__(self, sphere: SphereTables, N: int) -> None:
        self.sphere, self.backend, self.N = sphere, sphere.backend, N
        self._norms = np.sqrt((2 * np.arange(sphere.problem.L) + 1) / (16 * np.pi**3))

    @cached_property
    def inverse_scales(self) -> Memory:
        return self.backend.upload(self._norms)

    @cached_property
    def forward_scales(self) -> Memory:
        return self.backend.upload(1 / (self._norms * (2 * self.N - 1)))

    @cached_property
    def roots(self) -> Memory:
        return self.backend.upload(np.exp(2j * np.pi * np.fft.fftfreq(2 * self.N - 1)))


@dataclass(frozen=True)
class Wigner(Operator):
    """`scalar` is the transform of the slice n = 0, as a complex map even if the signal is `real`."""

    name = "wigner"
    scalar: Harmonic
    N: int
    real: bool

    @classmethod
    def checked(cls, N: Any, reality: Any, **arguments: Any) -> Wigner:
        scalar, N = Harmonic.checked(spin=0, layout="2d", **arguments), integer("N", N, 1)
        if N > scalar.problem.L:
            raise ValueError(f"N must be at most L={scalar.problem.L}; got {N}")
        return cls(scalar, N, flag("reality", reality))

    @property
    def arguments(self) -> dict[str, Any]:
        shared = {
            name: value for name, value in self.scalar.arguments.items() if name not in ("spin", "layout")
        }
        return shared | {"N": self.N, "reality": self.real}

    @cached_property
    def problem(self) -> Problem:  # type: ignore[override]
        highest_spin = 0 if self.real else self.N - 1
        return replace(self.scalar.problem, spin=highest_spin, spin_count=highest_spin + self.N)

    @property
    def transforms(self) -> int:  # type: ignore[override]
        return self.problem.spin_count

    @cached_property
    def _slices(self) -> Harmonic:
        return replace(self.scalar, problem=self.problem)

    def _stacked(self, space: Space) -> Space:
        shape, origin = (2 * self.N - 1, *space.shape), f"{space.origin} and N={self.N}"
        name, is_complex = ("f", not self.real) if space.name == "f" else ("flmn", True)
        return Space(name, shape, is_complex, origin)

    @cached_property
    def source(self) -> Space:
        return self._stacked(self.scalar.source)

    @cached_property
    def target(self) -> Space:
        return self._stacked(self.scalar.target)

    @property
    def skips_unseen(self) -> bool:  # type: ignore[override]
        return self.scalar.skips_unseen

    @property
    def transposed(self) -> Wigner:
        return replace(self, scalar=self.scalar.transposed)

    @property
    def tables_key(self) -> Hashable:
        return self.name, self.problem, self.real

    def make_tables(self, backend: Backend) -> WignerTables:
        return WignerTables(SphereTables(self.problem, backend), self.N)

    def workspace_bytes(self, tables: WignerTables, maps: int) -> int:
        slices, sizes = maps * self.transforms, self.problem.coefficients.size + self.problem.maps.size
        return tables.backend.complex_bytes * sizes * slices + self._slices.workspace_bytes(
            tables.sphere, slices
        )

    def missing_table_bytes(self, tables: WignerTables) -> int:
        return self._slices.missing_table_bytes(tables.sphere)

    def launches(self, tables: WignerTables, ends: Ends) -> list[Launch]:
        (source, target, maps, _), (analyses, weighted, plain) = ends, self.scalar.direction
        backend, slices, N = tables.backend, maps * self.transforms, self.N
        flm, f = (
            wigner.Slices(
                backend.workspace(space.name, backend.complex_bytes * space.size * slices),
                space.size,
                N,
                self.real,
            )
            for space in (self.problem.coefficients, self.problem.maps)
        )
        flmn, signal, first, last = (target, source, f, flm) if analyses else (source, target, flm, f)
        scales = tables.forward_scales if weighted else tables.inverse_scales
        scaling = wigner.Scaling(flmn, flm, scales, self.problem.L, plain)
        sums, sums_box = wigner.GammaSums(signal, f, tables.roots, self.skips_unseen), (f.size, N, maps)
        spherical = self._slices.launches(
            tables.sphere, Ends(numbers(first.values), numbers(last.values), slices)
        )
        if analyses:
            scale = backend.each(wigner.from_slices, scaling, (flm.size, 1, maps * (2 * N - 1)))
            return [backend.each(wigner.analyse_gamma, sums, sums_box), *spherical, scale]
        scale = backend.each(wigner.to_slices, scaling, (flm.size, 1, slices))
        return [scale, *spherical, backend.each(wigner.synthesise_gamma, sums, sums_box)]
