"""Random harmonic coefficients. The same seed gives the same numbers as in s2fft."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from numbasht._checks import flag, integer
from numbasht.sampling._arguments import band_limit
from numbasht.sampling.s2_samples import flm_shape
from numbasht.sampling.so3_samples import flmn_shape

__all__ = ["generate_flm", "generate_flmn"]

_Complexes = NDArray[np.complex128]


def generate_flm(
    rng: np.random.Generator, L: int, L_lower: int = 0, spin: int = 0, reality: bool = False
) -> _Complexes:
    """Draw spherical harmonic coefficients whose real and imaginary parts are standard normal.

    Those with m = 0 are always real.

    Parameters
    ----------
    rng : numpy.random.Generator
    L : int
        The band limit.
    L_lower, spin : int
        Degrees below `L_lower` or below ``abs(spin)`` are zero.
    reality : bool
        Whether to give order -m the value (-1)^m conj(order m), as a real map has.

    Returns
    -------
    ndarray, shape (L, 2L - 1)

    Examples
    --------
    >>> flm = generate_flm(np.random.default_rng(0), 4, reality=True)
    >>> print(flm.shape, flm[2, 3 - 1] == -flm[2, 3 + 1].conj())
    (4, 7) True
    """
    L, L_lower, reality = _checked_arguments(rng, L, L_lower, reality)
    lowest = max(L_lower, abs(integer("spin", spin, -L, L)))
    flm = np.zeros(flm_shape(L), complex)
    negative, zero, positive = _by_order(flm)
    _draw(rng, [zero[lowest:].real])
    _draw(rng, _rows(positive, lowest))
    if reality:
        _mirror(positive, negative, lowest, 0)
    else:
        _draw(rng, _rows(negative, lowest))
    return flm


def generate_flmn(
    rng: np.random.Generator, L: int, N: int = 1, L_lower: int = 0, reality: bool = False
) -> _Complexes:
    """Draw Wigner coefficients whose real and imaginary parts are standard normal.

    Parameters
    ----------
    rng : numpy.random.Generator
    L, N : int
        The band limits in l and in n.
    L_lower : int
        Degrees below it, or below ``abs(n)``, are zero.
    reality : bool
        Whether to give (-m, -n) the value (-1)^(m + n) conj((m, n)), as a real signal has.

    Returns
    -------
    ndarray, shape (2N - 1, L, 2L - 1)

    Examples
    --------
    >>> generate_flmn(np.random.default_rng(0), L=4, N=2).shape
    (3, 4, 7)
    """
    L, L_lower, reality = _checked_arguments(rng, L, L_lower, reality)
    N = band_limit(N, "N")
    flmn = np.zeros(flmn_shape(L, N), complex)
    for n in range(1 - N, N):
        lowest = max(L_lower, abs(n))
        negative, zero, positive = _by_order(flmn[N - 1 + n])
        if not reality:
            for rows in ([zero[lowest:]], _rows(positive, lowest), _rows(negative, lowest)):
                _draw(rng, rows)
            continue
        opposite_negative, opposite_zero, _ = _by_order(flmn[N - 1 - n])
        if n == 0:
            _draw(rng, [zero[lowest:].real])
        elif n > 0:
            _draw(rng, [zero[lowest:]])
            opposite_zero[lowest:] = (-1) ** n * zero[lowest:].conj()
        _draw(rng, _rows(positive, lowest))
        _mirror(positive, opposite_negative, lowest, n)
    return flmn


def _checked_arguments(rng: object, L: int, L_lower: int, reality: bool) -> tuple[int, int, bool]:
    if not hasattr(rng, "standard_normal"):
        raise TypeError(f"rng must be a generator such as numpy.random.default_rng(seed); got {rng!r}")
    L = band_limit(L)
    return L, integer("L_lower", L_lower, 0, L), flag("reality", reality)


def _by_order(flm: _Complexes) -> tuple[_Complexes, _Complexes, _Complexes]:
    """Return views of the orders m < 0, m = 0 and m > 0, with |m| rising along a row."""
    L = len(flm)
    return flm[:, : L - 1][:, ::-1], flm[:, L - 1], flm[:, L:]


def _rows(orders: _Complexes, lowest: int) -> list[_Complexes]:
    """Return views of the orders with 0 < |m| ≤ l, for each degree l from `lowest` up."""
    return [orders[l, :l] for l in range(lowest, len(orders))]


def _draw(rng: np.random.Generator, rows: Sequence[NDArray[np.inexact]]) -> None:
    """Fill every real part, and then every imaginary part: s2fft's order of draws."""
    for part in [row.real for row in rows] + [row.imag for row in rows if row.dtype.kind == "c"]:
        part[:] = rng.standard_normal(part.size)


def _mirror(positive: _Complexes, negative: _Complexes, lowest: int, n: int) -> None:
    """Give the negative orders the values that a real signal's symmetry implies."""
    signs = (-1.0) ** (n + np.arange(1, len(positive)))
    for source, target in zip(_rows(positive, lowest), _rows(negative, lowest), strict=True):
        target[:] = signs[: source.size] * source.conj()
