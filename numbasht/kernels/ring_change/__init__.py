"""The change of rings, which takes the modes on one set of rings to those on another.

Where it pays, the Legendre product runs on fewer *working* rings, and a banded matrix interpolates from them
to the grid's own. `resampling.py` does the same job by FFTs in θ, for the quadratures that need finer rings.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.rings import Floats
from numbasht.kernels.legendre import Rings
from numbasht.kernels.legendre.tables import PairTable
from numbasht.kernels.ring_change import cpu, cuda
from numbasht.kernels.ring_change.common import Matrix, RingChange
from numbasht.kernels.ring_change.tables import Couplings, in_tiles, round_trip
from numbasht.kernels.ring_change.working_rings import Costs
from numbasht.kernels.ring_fft import PixelRings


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


class RoundTrip:
    """From the working rings to a grid's own, through their FFTs and the adjoints, and back.

    Where no order aliases, that is one banded matrix. Only the other rings are visited.
    """

    def __init__(self, changer: Changer, weights: Floats) -> None:
        working, table, grid = changer.working, changer.own.table, changer.own.problem.grid
        ring = table.rings[:, 0]
        aliases = grid.lengths[ring] <= 2 * table.limits
        plain = np.where(aliases, 0.0, weights[ring])

        def product(*_: PairTable) -> Couplings:
            return round_trip(changer.couplings(table, working.table), plain, len(working.table))

        self._plain = Changer(working, working, product, 2 * changer.terms)
        self._aliased, self._weights, self.aliased_bytes = None, weights, 0
        if aliases.any():
            self._aliased_rings = rings = PixelRings(
                working.groups, grid.rings, band=np.flatnonzero(aliases[ring >= 0])
            )
            self._aliased = Changer(working, rings, changer.couplings, changer.terms)
            self.aliased_bytes = rings.map_bytes

    def missing_table_bytes(self) -> int:
        aliased = self._aliased.missing_table_bytes((False, True)) if self._aliased else 0
        return aliased + self._plain.missing_table_bytes((False,))

    @cached_property
    def _scales(self) -> Memory:
        assert self._aliased is not None
        return self._aliased.own.scales(self._weights)

    def launches(self, source: Memory, target: Memory, spare: Memory, maps: int) -> list[Launch]:
        """`spare` has `aliased_bytes` for each map."""
        plain = self._plain.launch(source, target, self._plain.own.ones, maps, adjoint=False)
        if (changer := self._aliased) is None:
            return [plain]
        return [
            plain,
            changer.launch(source, spare, changer.own.ones, maps, adjoint=False),
            *self._aliased_rings.alias(spare, maps),
            changer.launch(target, spare, self._scales, maps, adjoint=True, adds=True),
        ]
