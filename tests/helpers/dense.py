"""Synthesis as a dense matrix, from ducc0, for problems small enough to solve by linear algebra."""

from functools import cache

import numpy as np

from tests.helpers import references


def map_shape(sampling, L, nside=None):
    if sampling == "healpix":
        return (12 * nside * nside,)
    return {"mwss": (L + 1, 2 * L), "dh": (2 * L, 2 * L - 1)}.get(sampling, (L, 2 * L - 1))


def valid_entries(L, spin=0, L_lower=0, mmax=None):
    l, m = np.ogrid[:L, 1 - L : L]
    return (l >= np.maximum(abs(m), max(abs(spin), L_lower))) & (abs(m) <= (L if mmax is None else mmax))


@cache
def harmonics(L, spin, sampling, shape):
    """`[l, L - 1 + m, pixel]`, with zeros where there is no harmonic."""
    table = np.zeros((L, 2 * L - 1, np.prod(shape)), complex)
    for l, column in np.argwhere(valid_entries(L, spin)):
        flm = np.zeros((L, 2 * L - 1), complex)
        flm[l, column] = 1
        table[l, column] = references.inverse(flm, spin, sampling, shape).ravel()
    table.flags.writeable = False
    return table
