"""Packing and the sweeps, which take a caller's coefficients to the amplitudes of the Legendre product.

Packing copies from the caller's layout and precision to those of the groups of orders. A sweep is a chain of
Givens rotations along the degrees. The sweeps rewrite any spin as spin 0, and each order of a group in the
basis of the lowest one, so that the whole group can share one Legendre recurrence.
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
from numbasht.kernels.sweeps import cpu, cuda
from numbasht.kernels.sweeps.common import NO_CORRECTION, Correction, Sweeps
from numbasht.kernels.sweeps.packing import PackingLayout, UnusedOrders, clear_orders


class Coefficients:
    """The launches that work on one problem's coefficients: packing, the sweeps, and sums."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem = problem
        self.backend = backend
        self.groups = OrderGroups(problem, backend)
        self._kernels = backend.select(cpu=cpu, cuda=cuda)
        self._norm_windows: dict[tuple[str, bool], Operand | None] = {}

    @cached_property
    def _roots(self) -> Any:
        return self._kernels.upload_roots(self.backend, self.problem.L)

    def scratch_bytes(self, maps: int) -> int:
        """Estimate what the sweeps add to the workspace."""
        channels = maps * self.problem.signs
        largest_spin = max(map(abs, self.problem.spins))
        return self._kernels.scratch_bytes(self.backend, len(self.groups.table), channels, largest_spin)

    def _arguments(
        self, coefficients: Memory, amplitudes: Memory, maps: int, slabs: int, correction: Correction
    ) -> Sweeps:
        return Sweeps(
            groups=self.groups.record,
            coefficients=coefficients,
            amplitudes=amplitudes,
            carries=None,
            L=self.problem.L,
            L_lower=self.problem.L_lower,
            channels=maps * self.problem.signs,
            slabs=slabs,
            correction=correction,
        )

    def pack(
        self,
        layout: PackingLayout,
        grouped: Memory,
        maps: int,
        adjoint: bool,
        slabs: int | None = None,
        correction: Correction = NO_CORRECTION,
    ) -> list[Launch]:
        """Return the launches from the caller's array to `grouped`, or for the adjoint, back.

        If `slabs` is None, `grouped` holds the groups' coefficients. Otherwise the sweeps run too, and it
        holds their amplitudes, as the sum of so many arrays.
        """
        L, mmax = self.problem.L, self.problem.mmax
        args = self._arguments(grouped, grouped, maps, slabs or 1, correction)
        launches = self._kernels.pack(self.backend, args, self._roots, layout, adjoint, slabs is not None)
        if adjoint and not layout.packed and mmax + 1 < L:
            box = L - mmax - 1, L, maps * layout.components
            launches.append(self.backend.each(clear_orders, UnusedOrders(layout, mmax + 1), box))
        return launches

    def sweep(
        self,
        coefficients: Memory,
        amplitudes: Memory,
        maps: int,
        slabs: int,
        adjoint: bool,
        correction: Correction = NO_CORRECTION,
    ) -> Launch:
        """Return the launch from the groups' coefficients to their amplitudes, or for the adjoint, back.

        The two may be one buffer. The adjoint may overwrite `amplitudes` even if they are not.
        """
        args = self._arguments(coefficients, amplitudes, maps, slabs, correction)
        return self._kernels.sweep(self.backend, args, self._roots, adjoint)

    def _norm_window(self, square: Square, weighted: bool) -> Operand | None:
        """Return the factor for each degree that converts from or to `square.norm`, unless all are 1."""
        key = square.norm, weighted
        if key not in self._norm_windows:
            factors = square.by_degree(self.problem) ** (1 if weighted else -1)
            is_trivial = (factors == 1).all()
            self._norm_windows[key] = (
                None if is_trivial else Operand(numbers(self.backend.upload(factors)), 0)
            )
        return self._norm_windows[key]

    def layout(
        self,
        flm: Numbers,
        direction: tuple[bool, bool, bool],
        window: Operand | None,
        curl: bool,
        square: Square | None,
    ) -> PackingLayout:
        """Describe the caller's array `flm` to the kernels.

        Without `curl`, a field with spin has only its E coefficients. `square` gives the conventions of the
        [l, m] arrays that the PyTorch layers use.
        """
        problem = self.problem
        adjoint, weighted, plain = direction
        has_e_and_b = bool(problem.components)
        packed = problem.packed and not square
        row_width = problem.L if problem.packed else 2 * problem.L - 1
        scale = 0.5 if has_e_and_b and adjoint else 1.0
        if plain and (problem.real or has_e_and_b):
            scale *= 2.0 if adjoint else 0.5
        if square:
            window = self._norm_window(square, weighted)
            scale /= 2 if square.by_fft and weighted else 1
        has_nyquist = square and square.by_fft and not weighted and problem.grid.shape[-1] == 2 * problem.mmax
        return PackingLayout(
            flm,
            window or Operand(flm, 0),
            has_window=window is not None,
            stride=1 if packed else row_width,
            packed=packed,
            centre=row_width - problem.L,
            component_size=problem.coefficients.shape[-1] if packed else problem.L * row_width,
            components=1 + (has_e_and_b and curl),
            real=problem.real or has_e_and_b,
            has_e_and_b=has_e_and_b,
            mirrored=problem.real and not problem.packed and (adjoint or plain),
            plain=plain,
            even_scale=scale,
            odd_scale=-scale if square and not square.csphase else scale,
            halved_order=problem.mmax if has_nyquist else -1,
        )

    def add(self, total: Memory, term: Memory, maps: int) -> Launch:
        """Return the launch that adds one buffer of the groups' coefficients or amplitudes to another."""
        size = self.groups.table.channel_size
        args = vectors.Addition(total, term, size)
        return self.backend.each(vectors.add, args, (size, 1, maps * self.problem.signs))
