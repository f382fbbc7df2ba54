"""Spectra as the covariance of several fields at each degree."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays.memory import is_cupy
from numbasht._arrays.namespace import Array, as_double, device_of, namespace, zeros
from numbasht._checks import has_complex_dtype
from numbasht.healpy._fields import alike, as_array, first_foreign, resized

Entries = dict[tuple[int, int], Array]


def by_diagonals(fields: int) -> list[tuple[int, int]]:
    """The order of spectra: for T, E, B it is TT, EE, BB, TE, EB, TB."""
    return [(i, i + offset) for offset in range(fields) for i in range(fields - offset)]


class Covariance(NamedTuple):
    spectra: Entries  # [..., l] for fields i <= j, in the caller's order; those left out are zero
    fields: int
    lone: bool  # given as one bare spectrum
    like: Array  # of the library and device that the spectra came in

    @property
    def first(self) -> Array:
        return next(iter(self.spectra.values()))

    def cholesky(self, degrees: int) -> Array:
        """The lower factor, by diagonals. As in healpy, a field with no variance left adds no numbers."""
        spectra = self.spectra
        if self.fields <= 3 and all(type(each) is np.ndarray and each.ndim == 1 for each in spectra.values()):
            return _kept_factor(
                tuple((pair, each.tobytes()) for pair, each in spectra.items()), self.fields, degrees
            )
        return self.factorised(degrees)

    def factorised(self, degrees: int) -> Array:
        xp, factor = namespace(self.first), Entries()
        absent = zeros((*self.first.shape[:-1], degrees), self.first)
        with device_of(absent):
            for j in range(self.fields):
                for i in range(j, self.fields):
                    given = resized(self.spectra[j, i], degrees) if (j, i) in self.spectra else absent
                    rest: Array = given - sum(factor[i, k] * factor[j, k] for k in range(j))
                    if i == j:
                        spent = rest <= 0
                        root = xp.sqrt(xp.where(spent, 1, rest))
                    factor[i, j] = xp.where(spent, 0, rest / root)
            return xp.stack([factor[i, j] for j, i in by_diagonals(self.fields)], -2)


@lru_cache(4)
def _kept_factor(spectra: tuple[tuple[tuple[int, int], bytes], ...], fields: int, degrees: int) -> Array:
    """Simulations draw from the same spectra again and again, and a GPU would wait for this each time."""
    entries = {pair: np.frombuffer(values) for pair, values in spectra}
    return Covariance(entries, fields, False, None).factorised(degrees)


def _rows(cls: Any) -> tuple[list[Array | None], bool]:
    if isinstance(cls, np.ndarray) and cls.dtype == object:
        cls = list(cls)
    if isinstance(cls, list | tuple) and any(row is None or not np.isscalar(row) for row in cls):
        beside = first_foreign(cls)
        rows = [None if row is None else alike("cls", row, beside) for row in cls]
        if all(row is None or row.ndim == 1 for row in rows):
            return rows, False
    array = as_array("cls", cls)
    if array.ndim == 0:
        raise ValueError(f"cls must be a spectrum or a list of spectra; got {cls!r}")
    if array.ndim == 1:
        return [array], True
    return [array[..., row, :] for row in range(array.shape[-2])], False


def _from_cupy(cls: Any) -> Any:
    """CuPy would take longer to launch the factor's dozens of operations than a small sky takes to draw."""
    if isinstance(cls, list | tuple):
        return [_from_cupy(item) for item in cls]
    return cls.get() if is_cupy(cls) else cls


def read_covariance(cls: Any, by_diagonal: bool) -> Covariance:
    like = first_foreign(cls)
    rows, lone = _rows(_from_cupy(cls) if is_cupy(like) else cls)
    fields = 3 if len(rows) == 4 else (math.isqrt(8 * len(rows) + 1) - 1) // 2
    pairs = by_diagonals(fields)[: len(rows)]  # four spectra leave out EB and TB
    if len(pairs) != len(rows):
        raise ValueError(f"cls must hold 4 spectra, or n (n + 1) / 2 for n fields; got {len(rows)}")
    ordered = zip(pairs if by_diagonal else sorted(pairs), rows, strict=True)
    spectra = {pair: as_double(row) for pair, row in ordered if row is not None and row.shape[-1]}
    if not spectra:
        raise ValueError("cls must hold a spectrum that is neither None nor empty; got none")
    if any(map(has_complex_dtype, spectra.values())):
        raise TypeError("cls must be real; got complex spectra")
    return Covariance(spectra, fields, lone, next(iter(spectra.values())) if like is None else like)
