"""The operator of the Wigner transforms, between coefficients and a signal on the rotation group.

    flmn --[scaling]--> a set of flm for each n --[spin transforms]--> slices --[sums over γ]--> signal

Slice n is the signal's Fourier coefficient in γ, which is a map of spin -n. The slices of all the signals
form one batch of maps whose spins repeat in a cycle, so they share every launch.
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
        self.sphere = sphere
        self.backend = sphere.backend
        self.N = N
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
    """A Wigner transform, in any direction.

    `scalar` is the transform of the slice n = 0, as a complex map even if the signal is `real`.
    """

    name = "wigner"
    scalar: Harmonic
    N: int
    real: bool

    @classmethod
    def checked(cls, N: Any, reality: Any, **arguments: Any) -> Wigner:
        scalar = Harmonic.checked(spin=0, layout="2d", **arguments)
        N = integer("N", N, 1)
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
        """The problem of the slices, whose spins count down from that of the lowest n."""
        highest_spin = 0 if self.real else self.N - 1
        return replace(self.scalar.problem, spin=highest_spin, spin_count=highest_spin + self.N)

    @property
    def transforms(self) -> int:  # type: ignore[override]
        return self.problem.spin_count

    @cached_property
    def _slices(self) -> Harmonic:
        return replace(self.scalar, problem=self.problem)

    def _stacked(self, space: Space) -> Space:
        """Return the space that has one of these for each n, or for each γ."""
        is_signal = space.name == "f"
        return Space(
            "f" if is_signal else "flmn",
            (2 * self.N - 1, *space.shape),
            not (is_signal and self.real),
            f"{space.origin} and N={self.N}",
        )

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
        slices = maps * self.transforms
        slice_bytes = tables.backend.complex_bytes * (self.problem.coefficients.size + self.problem.maps.size)
        return slice_bytes * slices + self._slices.workspace_bytes(tables.sphere, slices)

    def missing_table_bytes(self, tables: WignerTables) -> int:
        return self._slices.missing_table_bytes(tables.sphere)

    def _slice_buffer(self, backend: Backend, space: Space, signals: int) -> wigner.Slices:
        nbytes = backend.complex_bytes * space.size * signals * self.transforms
        return wigner.Slices(backend.workspace(space.name, nbytes), space.size, self.N, self.real)

    def launches(self, tables: WignerTables, ends: Ends) -> list[Launch]:
        backend = tables.backend
        analyses, weighted, plain = self.scalar.direction
        signals = ends.maps
        slices = signals * self.transforms
        flmn, f = (ends.target, ends.source) if analyses else (ends.source, ends.target)
        coefficients = self._slice_buffer(backend, self.problem.coefficients, signals)
        maps = self._slice_buffer(backend, self.problem.maps, signals)

        scales = tables.forward_scales if weighted else tables.inverse_scales
        scaling = wigner.Scaling(flmn, coefficients, scales, self.problem.L, plain)
        sums = wigner.GammaSums(f, maps, tables.roots, self.skips_unseen)
        sums_box = maps.size, self.N, signals
        source, target = (maps, coefficients) if analyses else (coefficients, maps)
        slice_ends = Ends(numbers(source.values), numbers(target.values), slices)
        spin_transforms = self._slices.launches(tables.sphere, slice_ends)
        if analyses:
            return [
                backend.each(wigner.analyse_gamma, sums, sums_box),
                *spin_transforms,
                backend.each(wigner.from_slices, scaling, (coefficients.size, 1, signals * (2 * self.N - 1))),
            ]
        return [
            backend.each(wigner.to_slices, scaling, (coefficients.size, 1, slices)),
            *spin_transforms,
            backend.each(wigner.synthesise_gamma, sums, sums_box),
        ]
