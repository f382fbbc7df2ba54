"""Packing and the sweeps, which take a caller's coefficients to the amplitudes of the Legendre product.

Packing copies from the caller's layout and precision to those of the groups of orders. The sweeps are chains
of plane rotations along the degrees. They rewrite any spin as spin 0, and each order of a group in the basis
of the lowest one.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.layouts import Square
from numbasht._geometry.problem import Problem
from numbasht.kernels import vectors
from numbasht.kernels.arrays import Numbers, Operand, numbers
from numbasht.kernels.legendre import OrderGroups
from numbasht.kernels.legendre import recurrence as recurrence
from numbasht.kernels.legendre.common import Groups as Groups
from numbasht.kernels.legendre.common import Spins as Spins
from numbasht.kernels.legendre.tables import GroupTable as GroupTable
from numbasht.kernels.sweeps import cpu, cuda, packing
from numbasht.kernels.sweeps.common import Sweeps
from numbasht.kernels.vectors import converter as converter


class Coefficients:
    """Packing, the sweeps, and the sums of `iter` and of bands."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem, self.backend = problem, backend
        self.groups = OrderGroups(problem, backend)
        self._kernels = backend.select(cpu=cpu, cuda=cuda)
        self._windows: dict[tuple[str, bool], Operand | None] = {}

    @cached_property
    def _roots(self) -> Any:
        return self._kernels.upload_roots(self.backend, self.problem.L)

    def scratch_bytes(self, maps: int) -> int:
        """Estimate what the sweeps add to the workspace."""
        channels = maps * self.problem.signs
        largest_spin = max(map(abs, self.problem.spins))
        return self._kernels.scratch_bytes(self.backend, len(self.groups.table), channels, largest_spin)

    def _sweeps(self, coefficients: Memory, amplitudes: Memory, maps: int, slabs: int) -> Sweeps:
        p = self.problem
        return Sweeps(
            self.groups.record, coefficients, amplitudes, None, p.L, p.L_lower, maps * p.signs, slabs
        )

    def pack(
        self, layout: packing.PackingLayout, own: Memory, maps: int, adjoint: bool, slabs: int | None = None
    ) -> list[Launch]:
        """`own` holds the groups' coefficients; or given its `slabs`, their amplitudes."""
        p, args = self.problem, self._sweeps(own, own, maps, slabs or 1)
        launches = self._kernels.pack(self.backend, args, self._roots, layout, adjoint, slabs is not None)
        if adjoint and not layout.packed and p.mmax + 1 < p.L:
            box = p.L - p.mmax - 1, p.L, maps * layout.components
            launches.append(self.backend.each(packing.clear_orders, packing.Unused(layout, p.mmax + 1), box))
        return launches

    def sweep(self, coefficients: Memory, amplitudes: Memory, maps: int, slabs: int, adjoint: bool) -> Launch:
        """The two buffers may be one. The adjoint spoils `amplitudes`."""
        args = self._sweeps(coefficients, amplitudes, maps, slabs)
        return self._kernels.sweep(self.backend, args, self._roots, adjoint)

    def _norm_window(self, square: Square, analysed: bool) -> Operand | None:
        if (key := (square.norm, analysed)) not in self._windows:
            factors = square.by_degree(self.problem) ** (1 if analysed else -1)
            self._windows[key] = (
                None if (factors == 1).all() else Operand(numbers(self.backend.upload(factors)), 0)
            )
        return self._windows[key]

    def layout(
        self,
        flm: Numbers,
        direction: tuple[bool, bool, bool],
        window: Operand | None,
        curl: bool,
        square: Square | None,
    ) -> packing.PackingLayout:
        p, (adjoint, weighted, plain) = self.problem, direction
        mixed, width = bool(p.components), p.L if p.packed else 2 * p.L - 1
        packed, scale = p.packed and not square, 0.5 if mixed and adjoint else 1.0
        if plain and (p.real or mixed):
            scale *= 2.0 if adjoint else 0.5
        if square:
            window, scale = (
                self._norm_window(square, weighted),
                scale / (2 if square.by_fft and weighted else 1),
            )
        has_nyquist = square and square.by_fft and not weighted and p.grid.shape[-1] == 2 * p.mmax
        return packing.PackingLayout(
            flm,
            window or Operand(flm, 0),
            windowed=window is not None,
            stride=1 if packed else width,
            packed=packed,
            centre=width - p.L,
            component_size=p.coefficients.shape[-1] if packed else p.L * width,
            components=1 + (mixed and curl),
            real=p.real or mixed,
            mixed=mixed,
            mirrored=p.real and not p.packed and (adjoint or plain),
            plain=plain,
            scale=scale,
            odd_scale=-scale if square and not square.csphase else scale,
            halved_order=p.mmax if has_nyquist else -1,
        )

    def add(self, total: Memory, term: Memory, maps: int) -> Launch:
        size = self.groups.table.channel_size
        return self.backend.each(
            vectors.add, vectors.Addition(total, term, size), (size, 1, maps * self.problem.signs)
        )

    def refine(self, out: Memory, estimate: Memory, first: Memory, round_trip: Memory, maps: int) -> Launch:
        size = self.groups.table.channel_size
        args = vectors.Refinement(out, estimate, first, round_trip, size)
        return self.backend.each(vectors.refine, args, (size, 1, maps * self.problem.signs))
