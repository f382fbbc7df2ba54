"""The Wigner transforms.

    flmn --[scaling]--> a set of flm for each n --[spin transforms]--> slices --[sums over γ]--> signal

The slices of a batch are one batch of maps whose spins take turns, so they share every launch. The four
operators are named as in `spherical.py`.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from numbasht._backends.base import Launch
from numbasht._geometry.problem import Space
from numbasht._operators.base import Operator
from numbasht._operators.spherical import SphereTables, Transform
from numbasht.kernels import wigner
from numbasht.kernels.binding import Memory
from numbasht.kernels.records import Numbers, numbers


class WignerTables:
    """The tables that the Wigner transforms of one size share. `sphere` has the spins of the slices."""

    def __init__(self, sphere: SphereTables, N: int, real: bool) -> None:
        self.sphere, self.backend, self.N, self.real = sphere, sphere.backend, N, real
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


class WignerTransform(Operator):
    def __init__(self, group: WignerTables, name: str, iterations: int, source: Space, target: Space) -> None:
        self._group, self._name, self._problem = group, name, group.sphere.problem
        self._spherical = Transform(group.sphere, name, iterations)
        super().__init__(group.backend, ("wigner", self._spherical.key), source, target)

    def _slice_bytes(self, space: Space, maps: int) -> int:
        return 16 * space.size * self._problem.spin_count * maps

    def workspace_bytes(self, maps: int) -> int:
        problem = self._problem
        own = self._slice_bytes(problem.coefficients, maps) + self._slice_bytes(problem.maps, maps)
        return own + self._spherical.workspace_bytes(maps * problem.spin_count)

    def missing_table_bytes(self) -> int:
        return self._spherical.missing_table_bytes()

    def launches(self, source: Numbers, target: Numbers, maps: int) -> list[Launch]:
        group, problem, each = self._group, self._problem, self.backend.each
        flm, f = (
            wigner.Slices(
                self.backend.workspace(f"slices of {space.name}", self._slice_bytes(space, maps)),
                space.size,
                group.N,
                group.real,
            )
            for space in (problem.coefficients, problem.maps)
        )
        scales = group.forward_scales if self._name.startswith("forward") else group.inverse_scales
        slices, gamma_box = maps * problem.spin_count, (f.size, group.N, maps)
        if self._name in ("inverse", "forward_adjoint"):
            return [
                each(wigner.to_slices, wigner.Scaling(source, flm, scales, problem.L), (flm.size, 1, slices)),
                *self._spherical.launches(numbers(flm.values), numbers(f.values), slices),
                each(wigner.synthesise_gamma, wigner.GammaSums(target, f, group.roots, False), gamma_box),
            ]
        all_slices = maps * (2 * group.N - 1)
        return [
            each(
                wigner.analyse_gamma,
                wigner.GammaSums(source, f, group.roots, self._name == "forward"),
                gamma_box,
            ),
            *self._spherical.launches(numbers(f.values), numbers(flm.values), slices),
            each(
                wigner.from_slices, wigner.Scaling(target, flm, scales, problem.L), (flm.size, 1, all_slices)
            ),
        ]
