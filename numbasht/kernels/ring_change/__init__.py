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
    """Return what a change of rings costs on this device."""
    return backend.select(cpu=cpu, cuda=cuda).costs(backend)


def dense_rings(backend: Backend) -> int:
    """Return up to how many rings a grid is resampled in θ by a dense matrix, and not by FFTs."""
    return backend.select(cpu=cpu, cuda=cuda).dense_rings(backend)


class Changer:
    """A change from the `working` rings to the `outer` ones, and its adjoint.

    `couplings(outer table, working table)` gives the matrix, which has about `terms` entries in a row.
    """

    def __init__(
        self, working: Rings, outer: Rings, couplings: Callable[[PairTable, PairTable], Couplings], terms: int
    ) -> None:
        self.working = working
        self.outer = outer
        self.couplings = couplings
        self.terms = terms
        self._matrices: dict[bool, Matrix] = {}

    def missing_table_bytes(self, directions: tuple[bool, ...]) -> int:
        """Estimate what the matrices for these values of `adjoint` would add to the plan."""
        backend = self.working.backend
        missing = set(directions) - self._matrices.keys()
        terms = self.terms + change_costs(backend).tile_pairs
        return len(missing) * 2 * backend.complex_bytes * len(self.outer.table) * terms

    def _matrix(self, source: Rings, target: Rings, adjoint: bool) -> Matrix:
        if adjoint not in self._matrices:
            backend = source.backend
            couplings = self.couplings(self.outer.table, self.working.table)
            couplings = couplings.transposed if adjoint else couplings
            tile_pairs = change_costs(backend).tile_pairs
            tiles, sources, values = in_tiles(couplings, target.table, source.table, tile_pairs)
            uploaded_values = backend.upload(values)
            self._matrices[adjoint] = Matrix(
                tiles=backend.upload(tiles),
                sources=backend.upload(sources),
                values=uploaded_values,
                value_pairs=uploaded_values,
                tile_count=len(tiles),
                entries=len(sources),
                folded=couplings.folded,
            )
        return self._matrices[adjoint]

    def launch(
        self,
        working_modes: Memory,
        outer_modes: Memory,
        scales: Memory,
        maps: int,
        adjoint: bool,
        adds: bool = False,
    ) -> Launch:
        """`scales` multiply the outer rings' modes. With `adds`, the result is added to the target."""
        ends = [(self.working, working_modes, self.working.ones), (self.outer, outer_modes, scales)]
        source, source_modes, source_scales = ends[adjoint]
        target, target_modes, target_scales = ends[not adjoint]
        args = RingChange(
            source=source.holding(source_modes),
            target=target.holding(target_modes),
            source_scales=source_scales,
            target_scales=target_scales,
            matrix=self._matrix(source, target, adjoint),
            spins=source.groups.spins,
            channels=maps * source.problem.signs,
            highest_order=source.problem.mmax,
            adds=adds,
        )
        return source.backend.select(cpu=cpu, cuda=cuda).launch(source.backend, args)
