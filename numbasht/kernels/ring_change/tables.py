"""The matrices of changes of rings, as lists of terms and in the form that the kernels read.

A quadrature that resamples in θ can be written as such a matrix too.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numbasht._geometry.rings import Circle, Floats, Integers, Quadrature, interpolate
from numbasht.kernels.legendre.tables import PairTable
from numbasht.kernels.ring_change.common import SOURCES_AT_ONCE, source_word

_NEGLIGIBLE = 1e-18


class Couplings(NamedTuple):
    """The terms of a matrix between pairs of rings, in arrays that broadcast. Terms in one place add up."""

    target: Integers  # a pair
    source: Integers  # a pair
    side: Integers  # which of the target's two rings
    swapped: Integers  # 1 where the term takes the source's other ring
    values: Floats  # Its first axis has the orders that are even in θ, and those that are odd.
    folded: bool = False  # whether the sides are the sum and the difference of the rings

    @property
    def transposed(self) -> Couplings:
        return self._replace(target=self.source, source=self.target, side=self.side ^ self.swapped)


def there_and_back(couplings: Couplings, weights: Floats, pairs: int) -> Couplings:
    """Return Jᵀ W J, for a matrix J from so many `pairs` that is not folded, and its targets' `weights`."""
    from scipy import sparse

    target, source, side, swapped = np.broadcast_arrays(*couplings[:4])
    rows = (2 * target + side).ravel()
    columns = (2 * source + (side ^ swapped)).ravel()
    shape = 2 * len(weights), 2 * pairs
    roots = np.sqrt(weights)[target]
    factors = [
        sparse.csr_array(((values * roots).ravel(), (rows, columns)), shape) for values in couplings.values
    ]
    even, odd = (factor.T @ factor for factor in factors)
    terms = (even + 1j * odd).tocoo()  # One complex matrix gives both parities the same pattern.
    # The product of two windows is narrower than their two widths, but for terms that rounding would lose.
    kept = abs(terms.data) > _NEGLIGIBLE * abs(terms.data).max(initial=0)
    row = terms.row[kept].astype(np.int64)
    column = terms.col[kept].astype(np.int64)
    values = np.array([terms.data[kept].real, terms.data[kept].imag])
    return Couplings(row >> 1, column >> 1, row & 1, (row ^ column) & 1, values)


def in_tiles(
    couplings: Couplings, targets: PairTable, sources: PairTable, tile_pairs: int
) -> tuple[Integers, Integers, Floats]:
    """Return the `tiles`, `sources` and `values` of a `Matrix`."""
    # A key names a tile, one of its sources, and whether that is swapped. Each key in use gets an entry.
    tile, row = np.divmod(couplings.target, tile_pairs)
    tile_count = -(-len(targets) // tile_pairs)
    keys_per_tile = 2 * len(sources)
    keys = tile * keys_per_tile + (2 * couplings.source + couplings.swapped)
    in_use = np.zeros(tile_count * keys_per_tile, bool)
    in_use[keys] = True
    used_keys = np.flatnonzero(in_use)
    tile_of_key = used_keys // keys_per_tile
    pairs, swapped = np.divmod(used_keys % keys_per_tile, 2)

    lengths = np.bincount(tile_of_key, minlength=tile_count)
    ends = np.cumsum(lengths + -lengths % SOURCES_AT_ONCE)
    firsts = np.r_[0, ends[:-1]]
    size = int(ends[-1]) + 2 * SOURCES_AT_ONCE  # A GPU reads so far ahead.
    padding_before = firsts - (np.cumsum(lengths) - lengths)
    entries = np.arange(used_keys.size) + padding_before[tile_of_key]

    words = np.zeros(size, np.int64)
    words[entries] = source_word(pairs, sources.limits[pairs], sources.rings[pairs, 1] >= 0, swapped)
    source_limits = np.full(tile_count, -1)
    np.maximum.at(source_limits, tile_of_key, sources.limits[pairs])
    target_limits = np.maximum.reduceat(targets.limits, tile_pairs * np.arange(tile_count))

    entry_of_key = np.empty(in_use.size, np.int64)
    entry_of_key[used_keys] = entries
    places = (2 * tile_pairs * entry_of_key[keys] + (2 * row + couplings.side)).ravel()
    values = [np.bincount(places, of_parity.ravel(), 2 * tile_pairs * size) for of_parity in couplings.values]
    return np.stack([firsts, ends, source_limits, target_limits], axis=1), words, np.array(values)


def working_circle(L: int) -> Circle:
    """Return rings that determine every function of degree below L, with none on a pole or the equator."""
    return Circle(2 * (L + L % 2), True)


def quadrature_matrices(
    quadrature: Quadrature, working: Circle, source: PairTable, target: PairTable
) -> Couplings:
    """Return the transpose of the matrix that weighs the grid's pairs, `source`, onto the working `target`.

    The harmonics on the quadrature's rings follow from those on the working rings, so the transpose of
    that interpolation takes the weighted modes to the working rings without changing the result.
    """
    resampling = quadrature.resampling
    assert resampling is not None
    coarse, fine = resampling.source, resampling.target
    matrices = np.empty((2, 2, len(target), len(source)))  # [odd in θ, sum or difference, ...]
    for odd in range(2):
        # This is [coarse ring, fine ring]. An odd order's values on the poles follow their own rule.
        onto_fine = interpolate(np.diag(np.where(coarse.on_pole & bool(odd), 0.0, 1.0)), coarse, fine, odd)
        if odd and coarse.on_pole.any():
            onto_fine[coarse.on_pole] = resampling.pole_response
        harmonics = interpolate(np.eye(working.ring_count)[target.rings[:, 0]], working, fine, odd)
        whole = (harmonics * quadrature.weights) @ onto_fine.T
        # The southern working rings follow by symmetry, so `whole` has only the northern ones.
        north = whole[:, source.rings[:, 0]]
        south = whole[:, coarse.ring_count - 1 - source.rings[:, 0]]
        matrices[odd] = (north + south) / 2, (north - south) / 2
    side, rows, columns = np.indices(matrices.shape[1:], sparse=True)
    return Couplings(columns, rows, side, np.zeros_like(side), matrices, folded=True)
