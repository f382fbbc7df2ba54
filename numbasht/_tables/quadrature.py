"""A resampled quadrature as matrices, from a grid's own rings to about L working rings."""

from __future__ import annotations

import numpy as np

from numbasht._geometry.rings import Circle, Quadrature, interpolate
from numbasht._tables.pairs import PairTable
from numbasht._tables.ring_change import Couplings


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
