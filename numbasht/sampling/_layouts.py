"""The layouts of coefficients: their indices, and the conversions between them."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, constant, device_of, namespace, take
from numbasht._geometry.rings import Integers
from numbasht.sampling._arguments import band_limit, coefficients


def flm_shape(L: int) -> tuple[int, int]:
    """Return the shape of the 2-D layout, which holds degree l and order m at ``flm[l, L - 1 + m]``.

    Examples
    --------
    >>> flm_shape(4)
    (4, 7)
    """
    L = band_limit(L)
    return L, 2 * L - 1


def ncoeff(L: int) -> int:
    """Return the number of coefficients below degree `L`, which is the length of the 1-D layout.

    Examples
    --------
    >>> ncoeff(4)
    16
    """
    return band_limit(L) ** 2


def elm2ind(el: int | Integers, m: int | Integers) -> Any:
    """Return the index of degree `el` and order `m` in the 1-D layout. Either may be an array.

    Examples
    --------
    >>> elm2ind(2, -1)
    5
    """
    return el * (el + 1) + m


def ind2elm(ind: int | Integers) -> tuple[int, int] | tuple[Integers, Integers]:
    """Return the degree and order at an index of the 1-D layout, or at an array of them.

    Examples
    --------
    >>> ind2elm(5)
    (2, -1)
    """
    index = np.asarray(ind)
    if index.dtype.kind not in "iu":
        raise TypeError(f"ind must be an integer or an array of them; got dtype {index.dtype}")
    index = index.astype(np.int64)
    if (index < 0).any():
        raise ValueError(f"ind must be at least 0; got {index.min()}")
    el = np.sqrt(index).astype(np.int64)
    m = index - elm2ind(el, 0)
    return (el, m) if index.ndim else (int(el), int(m))


def hp_getidx(L: int, el: int | Integers, m: int | Integers) -> Any:
    """Return the index of degree `el` and order `m` ≥ 0 in healpy's layout. Either may be an array.

    Examples
    --------
    >>> hp_getidx(4, 2, 1)
    5
    """
    return m * (2 * band_limit(L) - 1 - m) // 2 + el


def flm_2d_to_1d(flm_2d: Array, L: int) -> Array:
    """Convert coefficients from the 2-D layout to the 1-D one.

    Parameters
    ----------
    flm_2d : array, shape (..., L, 2L - 1)
        Entries with abs(m) > l are ignored.
    L : int
        The band limit.

    Returns
    -------
    array, shape (..., L²)
        Indexed by `elm2ind`.

    Examples
    --------
    >>> flm_2d_to_1d([[0, 1, 0], [2, 3, 4]], 2)
    array([1.+0.j, 2.+0.j, 3.+0.j, 4.+0.j])
    """
    L, width = flm_shape(L)
    flm_2d = coefficients("flm_2d", flm_2d, (L, width))
    l = np.arange(L)
    return _gather_runs(flm_2d, starts=l * width + L - 1 - l, lengths=2 * l + 1, step=1)


def flm_1d_to_2d(flm_1d: Array, L: int) -> Array:
    """Convert coefficients from the 1-D layout to the 2-D one.

    Parameters
    ----------
    flm_1d : array, shape (..., L²)
        Indexed by `elm2ind`.
    L : int
        The band limit.

    Returns
    -------
    array, shape (..., L, 2L - 1)
        Zero where abs(m) > l.

    Examples
    --------
    >>> flm_1d_to_2d([1, 2, 3, 4], 2)
    array([[0.+0.j, 1.+0.j, 0.+0.j],
           [2.+0.j, 3.+0.j, 4.+0.j]])
    """
    L = band_limit(L)
    flm_1d = coefficients("flm_1d", flm_1d, (ncoeff(L),))
    return _fill_triangle([flm_1d], by_degree=elm2ind(np.arange(L), 0), by_order=np.arange(1 - L, L))


def flm_2d_to_hp(flm_2d: Array, L: int) -> Array:
    """Convert the coefficients of a real map from the 2-D layout to healpy's.

    Parameters
    ----------
    flm_2d : array, shape (..., L, 2L - 1)
        Only entries with 0 ≤ m ≤ l are read.
    L : int
        The band limit, which is healpy's lmax + 1.

    Returns
    -------
    array, shape (..., L (L + 1) / 2)
        Indexed by `hp_getidx`.

    Examples
    --------
    >>> flm_2d_to_hp([[0, 1, 0], [3j, 2, 3j]], 2)
    array([1.+0.j, 2.+0.j, 0.+3.j])
    """
    L, width = flm_shape(L)
    flm_2d = coefficients("flm_2d", flm_2d, (L, width))
    m = np.arange(L)
    return _gather_runs(flm_2d, starts=m * width + L - 1 + m, lengths=L - m, step=width)


def flm_hp_to_2d(flm_hp: Array, L: int) -> Array:
    """Convert the coefficients of a real map from healpy's layout to the 2-D one.

    Parameters
    ----------
    flm_hp : array, shape (..., L (L + 1) / 2)
        Indexed by `hp_getidx`.
    L : int
        The band limit, which is healpy's lmax + 1.

    Returns
    -------
    array, shape (..., L, 2L - 1)
        Order -m is (-1)^m times the conjugate of order m.

    Examples
    --------
    >>> flm_hp_to_2d([1, 2, 3 + 4j], 2)
    array([[ 0.+0.j,  1.+0.j,  0.+0.j],
           [-3.+4.j,  2.+0.j,  3.+4.j]])
    """
    L = band_limit(L)
    size = L * (L + 1) // 2
    m = np.arange(1 - L, L)
    flm_hp = coefficients("flm_hp", flm_hp, (size,))
    signs = np.repeat(np.resize(np.array([1, -1], np.int8), L), np.arange(L, 0, -1))
    with device_of(flm_hp):
        mirrored = flm_hp.conj() * constant(signs, flm_hp)
    return _fill_triangle([flm_hp, mirrored], np.arange(L), hp_getidx(L, 0, abs(m)) + size * (m < 0))


def lm2lm_hp(flm: Array, L: int) -> Array:
    """Convert the coefficients of a real map from the 1-D layout to healpy's.

    Examples
    --------
    >>> lm2lm_hp([1, 3j, 2, 3j], 2)
    array([1.+0.j, 2.+0.j, 0.+3.j])
    """
    return flm_2d_to_hp(flm_1d_to_2d(coefficients("flm", flm, (ncoeff(L),)), L), L)


def _gather_runs(flm_2d: Array, starts: Integers, lengths: Integers, step: int) -> Array:
    """Gather runs of entries that lie `step` apart in the flattened 2-D layout, and join them end to end."""
    *batch, L, width = flm_2d.shape
    index = np.arange(0, step * lengths.sum(), step)
    index += np.repeat(starts - step * (np.cumsum(lengths) - lengths), lengths)
    with device_of(flm_2d):
        return take(flm_2d.reshape((*batch, L * width)), constant(index, flm_2d))


def _fill_triangle(parts: list[Array], by_degree: Array, by_order: Array) -> Array:
    """Return the 2-D layout whose (l, m) is `by_degree[l] + by_order[L - 1 + m]` of the joined parts."""
    first = parts[0]
    L = len(by_degree)
    xp = namespace(first)
    l = constant(np.arange(L, dtype=np.int32), first)
    m = constant(np.arange(1 - L, L, dtype=np.int32), first)
    with device_of(first):
        # Entries with |m| > l all read one zero, placed in front.
        source = xp.concatenate([xp.zeros_like(first[..., :1]), *parts], axis=-1)
        index = constant(by_degree + 1, first)[:, None] + constant(by_order, first)
        index *= abs(m) <= l[:, None]
        return take(source, index)


# A pickle names a function's module, which must be a public one.
for _function in (
    flm_shape,
    ncoeff,
    elm2ind,
    ind2elm,
    hp_getidx,
    flm_2d_to_1d,
    flm_1d_to_2d,
    flm_2d_to_hp,
    flm_hp_to_2d,
    lm2lm_hp,
):
    _function.__module__ = "numbasht.sampling.s2_samples"
