"""The maps that `numbasht check` transforms, and the seeded sky that it takes by default."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from numbasht._geometry.rings import Floats
from numbasht._plan import Plan


class Sky(NamedTuple):
    """HEALPix maps, with what the report says about them."""

    maps: Floats  # [I], [Q, U] or [I, Q, U], with missing pixels set to zero
    nest: bool
    description: str
    band_limited: bool  # whether it has no power from degree `L` on, so that a round trip must recover it

    @property
    def nside(self) -> int:
        return math.isqrt(self.maps.shape[1] // 12)

    @property
    def L(self) -> int:
        return max(2 * self.nside, 3)  # Spin 2 needs a band limit of 3.

    @property
    def spins(self) -> tuple[int, ...]:
        return {1: (0,), 2: (2,), 3: (0, 2)}[len(self.maps)]


def built_in(nside: int = 256) -> Sky:
    """Draw a polarised sky with a falling spectrum. It is made on the CPU, so that it can check a GPU."""
    rng = np.random.default_rng(1)
    L = 2 * nside
    m, l = np.triu_indices(L)
    alm = (rng.normal(size=(3, l.size)) + 1j * (m > 0) * rng.normal(size=(3, l.size))) / (l + 1)
    intensity, polarisation = (Plan(L, spin, nside, "healpix", "cpu", layout="packed") for spin in (0, 2))
    maps = np.concatenate([intensity.inverse(alm[:1]), polarisation.inverse(alm[1:] / 10)])
    return Sky(maps, False, f"built-in sky: I, Q, U; nside {nside}; RING", band_limited=True)
