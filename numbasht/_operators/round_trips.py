"""Synthesis followed by analysis, from amplitudes to amplitudes. Each step of `iter` makes one such trip.

It is always a Legendre product, something cheap on the ring modes, and the product's adjoint. What varies is
the table of rings. It may be the grid's own, or the fewer working rings. On HEALPix it may also be the *few
rings* that give just the *excess* of the round trip over the identity: those that measure the quadrature's
error in θ, and the grid's own for the orders that alias.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Launch
from numbasht._geometry.error_rings import (
    LARGEST_L_OVER_NSIDE,
    alias_shares,
    belt_ring_weight,
    error_rings,
    highest_uncancelled_order,
)
from numbasht._geometry.grids import Healpix
from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Colatitudes, Floats, Integers
from numbasht.kernels.legendre import BOTH_DIRECTIONS, OrderGroups, Rings
from numbasht.kernels.legendre.tables import Aliasing, PairTable, highest_orders
from numbasht.kernels.refinement import RingAliases
from numbasht.kernels.ring_change import Changer
from numbasht.kernels.ring_change.tables import Couplings, there_and_back

_TOLERANCE = 1e-13  # of the few rings: for their weights, and for the orders that they leave out
_TOLERANCE_IN_SINGLE = 1e-7


class RoundTrip:
    """A round trip on one table of rings, whose modes go in the buffer of the given name.

    `ring_weights`, `lengths` and `phi0` have an entry for each ring. A weight is that of a whole ring.
    """

    def __init__(
        self, rings: Rings, ring_weights: Floats, lengths: Integers, phi0: Floats, buffer: str
    ) -> None:
        self.rings = rings
        self._ring_weights = ring_weights
        self._aliasing = RingAliases(rings, lengths, phi0)
        self._buffer = buffer

    @cached_property
    def _scales(self) -> Memory:
        return self.rings.scales(self._ring_weights)

    def buffer_bytes(self, maps: int) -> dict[str, int]:
        return {self._buffer: self.rings.map_bytes * maps}

    def missing_table_bytes(self) -> int:
        return self.rings.missing_start_bytes(BOTH_DIRECTIONS)

    def launches(self, source: Memory, target: Memory, buffers: dict[str, Memory], maps: int) -> list[Launch]:
        rings = self.rings
        ring_modes = buffers[self._buffer]
        return [
            *rings.product(source, ring_modes, rings.ones, maps, adjoint=False),
            *self._aliasing.launches(ring_modes, maps),
            *rings.product(target, ring_modes, self._scales, maps, adjoint=True),
        ]


class WorkingRoundTrip:
    """A round trip that stays on the working rings of a `changer`, except where orders alias.

    Through the grid's other rings, the way there and back is one banded matrix.
    """

    def __init__(self, changer: Changer, ring_weights: Floats) -> None:
        self.rings = working = changer.working
        table = changer.outer.table
        grid = working.problem.grid
        ring = table.rings[:, 0]
        aliases = grid.lengths[ring] <= 2 * table.limits
        unaliased_weights = np.where(aliases, 0.0, ring_weights[ring])

        def unaliased_matrix(*_: PairTable) -> Couplings:
            return there_and_back(
                changer.couplings(table, working.table), unaliased_weights, len(working.table)
            )

        self._unaliased = Changer(working, working, unaliased_matrix, 2 * changer.terms)
        self._aliased = None
        self._ring_weights = ring_weights
        if aliases.any():
            aliased_rings = Rings(working.groups, grid.rings, band=np.flatnonzero(aliases[ring >= 0]))
            self._aliased = Changer(working, aliased_rings, changer.couplings, changer.terms)
            self._aliasing = RingAliases(aliased_rings, grid.lengths, grid.phi0)

    @cached_property
    def _aliased_scales(self) -> Memory:
        assert self._aliased is not None
        return self._aliased.outer.scales(self._ring_weights)

    def _result_offset(self, maps: int) -> int:
        """The buffer "modes" holds the amplitudes or the aliased rings' modes, and then the trip's result."""
        amplitude_bytes = self.rings.groups.map_bytes * self.rings.slabs(maps)
        return maps * max(amplitude_bytes, self._aliased.outer.map_bytes if self._aliased else 0)

    def buffer_bytes(self, maps: int) -> dict[str, int]:
        return {"modes": self._result_offset(maps) + self.rings.map_bytes * maps}

    def missing_table_bytes(self) -> int:
        total = self.rings.missing_start_bytes(BOTH_DIRECTIONS) + self._unaliased.missing_table_bytes(
            (False,)
        )
        return total + (self._aliased.missing_table_bytes(BOTH_DIRECTIONS) if self._aliased else 0)

    def launches(self, source: Memory, target: Memory, buffers: dict[str, Memory], maps: int) -> list[Launch]:
        rings = self.rings
        before = buffers["working modes"]
        spare = buffers["modes"]
        after = Memory(spare.address + self._result_offset(maps), rings.map_bytes * maps, spare)
        launches = rings.product(source, before, rings.ones, maps, adjoint=False)
        launches.append(self._unaliased.launch(before, after, rings.ones, maps, adjoint=False))
        if aliased := self._aliased:
            launches += [
                aliased.launch(before, spare, aliased.outer.ones, maps, adjoint=False),
                *self._aliasing.launches(spare, maps),
                aliased.launch(after, spare, self._aliased_scales, maps, adjoint=True, adds=True),
            ]
        return launches + rings.product(target, after, rings.ones, maps, adjoint=True)


def _highest_needed_order(
    problem: Problem, nside: int, theta: Floats, weights: Floats, tolerance: float
) -> int:
    """Return the highest order that the few rings need, given the error rings' `theta` and `weights`.

    The belt's aliases cancel above some order, provided that it has died out where the belt ends.
    """
    uncancelled = highest_uncancelled_order(nside, problem.L, max(map(abs, problem.spins)), tolerance)
    rings, junction = problem.grid.rings, slice(nside - 1, nside)
    at_junction = highest_orders(problem, rings.cos[junction], rings.sin[junction], tolerance)
    # An error ring multiplies two harmonics of one order, which are both small, by a weight that may be tiny.
    negligible = np.sqrt(tolerance / np.maximum(abs(weights) / belt_ring_weight(nside), tolerance))
    on_error_rings = highest_orders(problem, np.cos(theta), abs(np.sin(theta)), negligible)
    return int(max(uncancelled, *at_junction, *on_error_rings))


def on_few_rings(groups: OrderGroups, band_pairs: int | None, buffer: str) -> list[RoundTrip]:
    """Return trips whose sum is a round trip's excess over the identity, or none if the grid has no such.

    With `band_pairs`, there is one for each band of so many pairs of rings.
    """
    problem = groups.problem
    grid = problem.grid
    if not isinstance(grid, Healpix) or grid.weighted or LARGEST_L_OVER_NSIDE * grid.nside < problem.L:
        return []
    tolerance = _TOLERANCE_IN_SINGLE if problem.single else _TOLERANCE
    theta, weights = error_rings(grid.nside, problem.L, tolerance)
    if not abs(weights).max() < belt_ring_weight(grid.nside):  # Their cancellation would cost digits.
        return []
    highest_order = _highest_needed_order(problem, grid.nside, theta, weights, tolerance)

    def limits(rings: Colatitudes) -> Integers:
        return np.minimum(highest_orders(problem, rings.cos, rings.sin, tolerance), highest_order)

    aliases = grid.lengths <= 2 * limits(grid.rings)
    belt_aliases = aliases[2 * grid.nside - 1]
    shares = alias_shares(grid.nside, problem.L, tolerance) if belt_aliases else np.ones(len(aliases))
    aliases &= shares > 0

    def column(of_error_rings: Floats, of_grid: Floats, mirror_sign: int = 1) -> Floats:
        return np.concatenate([of_error_rings, mirror_sign * of_error_rings, of_grid[aliases]])

    # The error rings have no pixels, and so no aliases.
    lengths = column(np.zeros_like(theta), grid.lengths.astype(float)).astype(np.int64)
    phi0 = column(np.zeros_like(theta), grid.phi0)
    ring_weights = column(weights, shares * grid.weights * grid.lengths)
    cos = column(np.cos(theta), grid.rings.cos, mirror_sign=-1)
    colatitudes = Colatitudes(cos, column(abs(np.sin(theta)), grid.rings.sin), (lengths, ring_weights))
    aliasing = Aliasing(lengths, limits(colatitudes))
    pairs = (len(colatitudes) + 1) // 2
    bands = (
        [slice(first, first + band_pairs) for first in range(0, pairs, band_pairs)] if band_pairs else [None]
    )
    return [
        RoundTrip(
            Rings(groups, colatitudes, band=band, aliasing=aliasing), ring_weights, lengths, phi0, buffer
        )
        for band in bands
    ]
