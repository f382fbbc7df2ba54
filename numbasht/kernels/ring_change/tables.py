"""The matrices that change rings, in the form that the kernels read, and a resampled quadrature as one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numbasht._geometry.rings import Circle, Floats, Integers, Quadrature, interpolate
from numbasht.kernels.legendre.tables import PairTable
from numbasht.kernels.ring_change.common import ROUND, source_word

_NEGLIGIBLE = 1e-18


class Couplings(NamedTuple):
    """The terms of a matrix, in arrays that broadcast. Terms with the same place add up."""

    target: Integers  # pairs
    source: Integers
    side: Integers  # the target's
    swapped: Integers  # 1 where the source's is the other
    values: Floats  # with a first axis for even and odd in θ
    folded: bool = False

    @property
    def transposed(self) -> Couplings:
        return self._replace(target=self.source, source=self.target, side=self.side ^ self.swapped)


def round_trip(couplings: Couplings, weights: Floats, pairs: int) -> Couplings:
    """Jᵀ W J on so many source `pairs`, for a J that is not folded, and the `weights` of its target pairs."""
    from scipy import sparse

    target, source, side, swapped = np.broadcast_arrays(*couplings[:4])
    rows, columns = (2 * target + side).ravel(), (2 * source + (side ^ swapped)).ravel()
    shape, roots = (2 * len(weights), 2 * pairs), np.sqrt(weights)[target]
    factors = (sparse.csr_array(((own * roots).ravel(), (rows, columns)), shape) for own in couplings.values)
    even, odd = (factor.T @ factor for factor in factors)
    terms = (even + 1j * odd).tocoo()
    # The product of two windows is narrower than their two widths, but for terms that rounding would lose.
    kept = abs(terms.data) > _NEGLIGIBLE * abs(terms.data).max(initial=0)
    row, column, values = terms.row[kept].astype(np.int64), terms.col[kept].astype(np.int64), terms.data[kept]
    return Couplings(row >> 1, column >> 1, row & 1, (row ^ column) & 1, np.array([values.real, values.imag]))


def in_tiles(
    couplings: Couplings, targets: PairTable, sources: PairTable, tile_pairs: int
) -> tuple[Integers, Integers, Floats]:
    """The `tiles`, `sources` and `values` of a `Matrix`."""
    tile, row = np.divmod(couplings.target, tile_pairs)
    count, width = -(-len(targets) // tile_pairs), 2 * len(sources)
    keys, used = tile * width + (2 * couplings.source + couplings.swapped), np.zeros(count * width, bool)
    used[keys] = True
    listed = np.flatnonzero(used)
    owners, (pairs, swapped) = listed // width, np.divmod(listed % width, 2)
    lengths = np.bincount(owners, minlength=count)
    ends = np.cumsum(lengths + -lengths % ROUND)
    firsts, size = np.r_[0, ends[:-1]], int(ends[-1]) + 2 * ROUND
    entries = np.arange(listed.size) + (firsts - (np.cumsum(lengths) - lengths))[owners]

    words, source_limits = np.zeros(size, np.int64), np.full(count, -1)
    words[entries] = source_word(pairs, sources.limits[pairs], sources.rings[pairs, 1] >= 0, swapped)
    np.maximum.at(source_limits, owners, sources.limits[pairs])
    target_limits = np.maximum.reduceat(targets.limits, tile_pairs * np.arange(count))
    entry_of = np.empty(used.size, np.int64)
    entry_of[listed] = entries
    places = (2 * tile_pairs * entry_of[keys] + (2 * row + couplings.side)).ravel()
    values = [np.bincount(places, own.ravel(), 2 * tile_pairs * size) for own in couplings.values]
    return np.stack([firsts, ends, source_limits, target_limits], axis=1), words, np.array(values)


def working_circle(L: int) -> Circle:
    """It determines every function of degree below L, with no ring on a pole or the equator."""
    return Circle(2 * (L + L % 2), True)


def quadrature_matrices(
    quadrature: Quadrature, working: Circle, source: PairTable, target: PairTable
) -> Couplings:
    """The transpose of what takes the pairs of `source`, the grid's, to those of `target`.

    The harmonics on the quadrature's rings follow from those on the working rings, so the transpose of
    that interpolation takes the weighted modes to the working rings without changing the result.
    """
    resampling = quadrature.resampling
    assert resampling is not None
    own, fine = resampling.source, resampling.target
    matrices = np.empty((2, 2, len(target), len(source)))  # [odd in θ, sum or difference, ...]
    for odd in range(2):
        # [own ring, fine ring]. An odd order's values on the poles follow their own rule.
        onto_fine = interpolate(np.diag(np.where(own.on_pole & bool(odd), 0.0, 1.0)), own, fine, odd)
        if odd and own.on_pole.any():
            onto_fine[own.on_pole] = resampling.pole_response
        harmonics = interpolate(np.eye(working.ring_count)[target.rings[:, 0]], working, fine, odd)
        whole = (harmonics * quadrature.weights) @ onto_fine.T
        # The southern working rings follow by symmetry, so `whole` has only the northern ones.
        north = whole[:, source.rings[:, 0]]
        south = whole[:, own.ring_count - 1 - source.rings[:, 0]]
        matrices[odd] = (north + south) / 2, (north - south) / 2
    side, rows, columns = np.indices(matrices.shape[1:], sparse=True)
    return Couplings(columns, rows, side, np.zeros_like(side), matrices, folded=True)
