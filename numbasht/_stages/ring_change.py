"""The change of rings, between the working rings of the Legendre product and a grid's own."""

from __future__ import annotations

from collections.abc import Callable

from numbasht._backends.base import Launch
from numbasht._stages.rings import Rings
from numbasht._tables.ring_change import Couplings, in_tiles
from numbasht.kernels.binding import Memory
from numbasht.kernels.ring_change import Matrix, RingChange


class Changer:
    """`couplings` gives the matrix from `working` to `own`, which has `terms` for each ring of `own`."""

    def __init__(self, working: Rings, own: Rings, couplings: Callable[[], Couplings], terms: int) -> None:
        self.working, self._own, self._couplings, self._terms = working, own, couplings, terms
        self._matrices: dict[bool, Matrix] = {}

    def missing_table_bytes(self, directions: tuple[bool, ...]) -> int:
        backend, missing = self.working.backend, set(directions) - self._matrices.keys()
        terms = self._terms + backend.change_costs.tile_pairs
        return len(missing) * 2 * backend.complex_bytes * len(self._own.table) * terms

    def _matrix(self, source: Rings, target: Rings, adjoint: bool) -> Matrix:
        if adjoint not in self._matrices:
            backend, couplings = source.backend, self._couplings()
            couplings = couplings.transposed if adjoint else couplings
            tiles, words, values = in_tiles(
                couplings, target.table, source.table, backend.change_costs.tile_pairs
            )
            tables = backend.upload(tiles), backend.upload(words), (memory := backend.upload(values)), memory
            self._matrices[adjoint] = Matrix(*tables, len(tiles), len(words), couplings.folded)
        return self._matrices[adjoint]

    def launch(
        self, working_modes: Memory, own_modes: Memory, scales: Memory, maps: int, adjoint: bool
    ) -> Launch:
        """`scales` multiply the modes of `own`."""
        ends = [(self.working, working_modes, self.working.ones), (self._own, own_modes, scales)]
        (source, source_modes, before), (target, target_modes, after) = ends[::-1] if adjoint else ends
        both, problem = (source.holding(source_modes), target.holding(target_modes)), source.problem
        tables = self._matrix(source, target, adjoint), source.coefficients.spins
        return source.backend.change_rings(
            RingChange(*both, before, after, *tables, maps * problem.signs, problem.mmax)
        )
