"""The change of rings, which takes the modes on one set of rings to those on another.

Where it pays, the Legendre product runs on fewer *working* rings, and a banded matrix interpolates from them
to the grid's own. `resampling.py` does the same job by FFTs in θ, for the quadratures that need finer rings.
"""

from __future__ import annotations

from collections.abc import Callable

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht.kernels.legendre import Rings
from numbasht.kernels.legendre.tables import PairTable
from numbasht.kernels.ring_change import cpu, cuda
from numbasht.kernels.ring_change.common import Matrix, RingChange
from numbasht.kernels.ring_change.tables import Couplings, in_tiles
from numbasht.kernels.ring_change.working_rings import Costs


def change_costs(backend: Backend) -> Costs:
    return backend.select(cpu=cpu, cuda=cuda).costs(backend)


def dense_rings(backend: Backend) -> int:
    """Return up to how many rings a grid is resampled in θ by a dense matrix, and not by FFTs."""
    return backend.select(cpu=cpu, cuda=cuda).dense_rings(backend)


class Changer:
    """`couplings(own, working)` is the matrix from the second table to the first, with `terms` in a row."""

    def __init__(
        self, working: Rings, own: Rings, couplings: Callable[[PairTable, PairTable], Couplings], terms: int
    ) -> None:
        self.working, self.own, self.couplings, self.terms = working, own, couplings, terms
        self._matrices: dict[bool, Matrix] = {}

    def missing_table_bytes(self, directions: tuple[bool, ...]) -> int:
        backend, missing = self.working.backend, set(directions) - self._matrices.keys()
        terms = self.terms + change_costs(backend).tile_pairs
        return len(missing) * 2 * backend.complex_bytes * len(self.own.table) * terms

    def _matrix(self, source: Rings, target: Rings, adjoint: bool) -> Matrix:
        if adjoint not in self._matrices:
            backend, couplings = source.backend, self.couplings(self.own.table, self.working.table)
            couplings = couplings.transposed if adjoint else couplings
            tiles, words, values = in_tiles(
                couplings, target.table, source.table, change_costs(backend).tile_pairs
            )
            tables = backend.upload(tiles), backend.upload(words), (memory := backend.upload(values)), memory
            self._matrices[adjoint] = Matrix(*tables, len(tiles), len(words), couplings.folded)
        return self._matrices[adjoint]

    def launch(
        self,
        working_modes: Memory,
        own_modes: Memory,
        scales: Memory,
        maps: int,
        adjoint: bool,
        adds: bool = False,
    ) -> Launch:
        """`scales` multiply the modes of `own`."""
        ends = [(self.working, working_modes, self.working.ones), (self.own, own_modes, scales)]
        (source, source_modes, before), (target, target_modes, after) = ends[::-1] if adjoint else ends
        both, problem = (source.holding(source_modes), target.holding(target_modes)), source.problem
        tables = self._matrix(source, target, adjoint), source.groups.spins
        args = RingChange(*both, before, after, *tables, maps * problem.signs, problem.mmax, adds)
        return source.backend.select(cpu=cpu, cuda=cuda).launch(source.backend, args)
