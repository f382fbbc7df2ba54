"""Where a caller keeps one component's coefficients or pixels, and how they get to and from the kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from numbasht._checks import MAX_L, integer, supported
from numbasht._geometry.rings import Integers
from numbasht._runtime.plans import remembered
from numbasht.ducc0._arguments import Values, indices
from numbasht.healpy._coefficients import Triangle


@dataclass(frozen=True)
class Layout:
    """The last axes have this shape, and are in the kernels' own order."""

    shape: tuple[int, ...]

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape == self.shape

    @property
    def wanted(self) -> str:
        return ", ".join(map(str, self.shape))

    @property
    def is_dense(self) -> bool:
        """Whether the kernels' own array is one of the caller's layout."""
        return True

    def view(self, array: Values) -> Values | None:
        """The entries in the kernels' order, if that takes no copy."""
        return array

    def read(self, array: Values) -> Values:
        return array

    def write(self, array: Values, values: Values) -> None:
        array[...] = values


@dataclass(frozen=True)
class Runs(Layout):
    """Orders or rings, each a slice of the last axis. What lies between or after them is never touched."""

    slices: tuple[tuple[slice, slice], ...]  # in the caller's array, and in the kernels'

    @classmethod
    def of(cls, starts: Integers, lengths: Integers, stride: int, names: tuple[str, str]) -> Runs:
        if stride == 0:
            raise NotImplementedError(f"{names[1]} must not be 0")
        runs: list[list[int]] = []
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            if runs and start == runs[-1][0] + stride * runs[-1][1]:
                runs[-1][1] += length
            else:
                runs.append([start, length])
        ends = [end for start, length in runs for end in (start, start + stride * (length - 1))]
        if min(ends) < 0:
            raise ValueError(f"{names[0]} and {names[1]} must give no negative index; got {min(ends)}")
        slices, done = [], 0
        for start, length in runs:
            stop = start + stride * length
            slices.append((slice(start, None if stop < 0 else stop, stride), slice(done, done + length)))
            done += length
        return cls((max(ends) + 1,), tuple(slices))

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape >= self.shape

    @property
    def wanted(self) -> str:
        return f"{self.shape[0]} or more"

    @property
    def is_dense(self) -> bool:
        return self.slices[0][0] == slice(0, self.shape[0], 1) and len(self.slices) == 1

    def view(self, array: Values) -> Values | None:
        return array[..., self.slices[0][0]] if len(self.slices) == 1 else None

    def read(self, array: Values) -> Values:
        parts = [array[..., own] for own, _ in self.slices]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def write(self, array: Values, values: Values) -> None:
        for own, packed in self.slices:
            array[..., own] = values[..., packed]


@remembered(16)
def _orders(lmax: int, mmax: int, mstart: bytes | None, lstride: int) -> Runs:
    m = np.arange(mmax + 1)
    origins = Triangle(lmax, mmax).origin(m) if mstart is None else np.frombuffer(mstart, np.int64)
    return Runs.of(origins + m * lstride, lmax + 1 - m, lstride, ("mstart", "lstride"))


def checked_lmax(lmax: Any) -> int:
    return supported("lmax", integer("lmax", lmax, 0), MAX_L - 1)


def coefficient_layout(lmax: Any, mmax: Any, mstart: Any, lstride: Any) -> tuple[int, int, Runs]:
    """With the checked `lmax` and `mmax`. Entry (l, m) is at ``mstart[m] + l * lstride``."""
    lmax = checked_lmax(lmax)
    mmax = None if mmax is None else integer("mmax", mmax, 0, lmax)
    if mstart is not None:
        count = len(mstart := indices("mstart", mstart))
        if not 1 <= count <= lmax + 1 or mmax not in (None, count - 1):
            wanted = f"1 to lmax + 1 = {lmax + 1}" if mmax is None else f"mmax + 1 = {mmax + 1}"
            raise ValueError(f"mstart must have {wanted} entries; got {count}")
        mmax, mstart = count - 1, mstart.tobytes()
    mmax = lmax if mmax is None else mmax
    return lmax, mmax, _orders(lmax, mmax, mstart, integer("lstride", lstride))
