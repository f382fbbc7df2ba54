"""The (l, m) that an array of coefficients holds, in healpy's order: m after m, each from l = m to lmax."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numbasht._arrays.namespace import Array
from numbasht.healpy._arguments import bound, checked_lmax, limit


class Triangle(NamedTuple):
    lmax: int
    mmax: int

    @property
    def size(self) -> int:
        return int(self.origin(self.mmax)) + self.lmax + 1

    def origin(self, m: Any) -> Any:
        """Where degree 0 of order m would be."""
        return m * (2 * self.lmax + 1 - m) // 2


def requested(lmax: Any, mmax: Any, default_lmax: int) -> Triangle:
    """Of coefficients to be drawn. As in healpy, an `mmax` above `lmax` means all orders."""
    lmax, mmax = limit("lmax", lmax), limit("mmax", mmax)
    lmax = checked_lmax(default_lmax if lmax is None else lmax)
    return Triangle(lmax, lmax if mmax is None else min(mmax, lmax))


def to_analyse(nside: int, lmax: Any, mmax: Any) -> Triangle:
    lmax = 3 * nside - 1 if lmax is None else checked_lmax(lmax)
    return Triangle(lmax, lmax if mmax is None else bound("mmax", mmax, 0, lmax))


def held_by(name: str, alms: Array, lmax: Any, mmax: Any) -> Triangle:
    """The limits describe the array, so they must fit its size. Those that are not given follow from it."""
    size, given_lmax, given_mmax = alms.shape[-1], limit("lmax", lmax), limit("mmax", mmax)
    full_lmax = (math.isqrt(8 * size + 1) - 3) // 2
    if given_mmax is not None and given_mmax < full_lmax:
        full_lmax = (size + given_mmax * (given_mmax + 1) // 2) // (given_mmax + 1) - 1
    triangle = requested(given_lmax, given_mmax, full_lmax)
    if triangle.size != size:
        raise ValueError(
            f"{name} has {size} coefficients, which does not fit lmax={lmax} and mmax={mmax}: "
            f"lmax={triangle.lmax} with mmax={triangle.mmax} takes {triangle.size}. "
            "These limits describe the input, and cannot truncate it"
        )
    return triangle
