"""Angular power spectra."""

from __future__ import annotations

import math
from itertools import islice
from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, as_double, device_of, indices, namespace, take, zeros
from numbasht._backends.cpu import backend as cpu
from numbasht.healpy._analysis import analyse, analysis_setting
from numbasht.healpy._arguments import bound, truth, whole
from numbasht.healpy._fields import alike, as_fields, is_polarised, without_lone_field
from numbasht.healpy._triangle import Triangle, held_by
from numbasht.kernels.binding import Memory
from numbasht.kernels.spectra import CrossSpectra, cross_spectrum

Pairs = list[tuple[int, int]]


def by_diagonals(fields: int, count: int | None) -> Pairs:
    """The first `count` spectra, or all. For T, E, B their order is TT, EE, BB, TE, EB, TB."""
    return list(islice(((i, i + offset) for offset in range(fields) for i in range(fields - offset)), count))


def _in_one_pass(first: Array, second: Array, triangle: Triangle, pairs: Pairs, degrees: int) -> Array:
    """For NumPy, whose array code would take several times as long as the transforms do on a GPU."""
    spectra = np.empty((*first.shape[:-2], len(pairs), degrees))
    inputs = (first, complex), (second, complex), (pairs, np.int64)
    arrays = *(np.require(values, dtype, ("C", "A")) for values, dtype in inputs), spectra
    memories = (Memory(array.ctypes.data, array.nbytes, array) for array in arrays)
    sizes = first.shape[-2], triangle.size, triangle.lmax + 1, triangle.mmax, len(pairs), degrees
    box = degrees, len(pairs), math.prod(first.shape[:-2])
    backend = cpu.CpuBackend(cpu.default_config())
    backend.each(cross_spectrum, CrossSpectra._make((*memories, *sizes)), box, slow=True)(0)
    return spectra


def _in_array_code(first: Array, second: Array, triangle: Triangle, pairs: Pairs, degrees: int) -> Array:
    """It stays on the arrays' device, and can be traced and differentiated. Nothing is summed by atomics."""
    xp, l = namespace(first), indices(0, degrees, first)
    m = indices(1, min(triangle.mmax + 1, degrees), first)[:, None]
    at, valid = triangle.origin(m) + l, m <= l
    a = xp.where(valid, take(first, at), 0)  # [..., field, m > 0, l]
    b = a if second is first else xp.where(valid, take(second, at), 0)
    sums = [
        first[..., i, :degrees].real * second[..., j, :degrees].real
        + 2 * (a[..., i, :, :] * b[..., j, :, :].conj()).real.sum(-2)
        for i, j in pairs
    ]
    return xp.stack(sums, -2) / (2 * l + 1)


def _spectra(first: Array, second: Array, triangle: Triangle, lmax_out: int, nspec: int | None) -> Array:
    pairs, degrees = by_diagonals(first.shape[-2], nspec), min(lmax_out, triangle.lmax) + 1
    same, first = second is first, as_double(first, is_complex=True)
    second = first if same else as_double(second, is_complex=True)
    if not pairs or 0 in first.shape:
        return zeros((*first.shape[:-2], len(pairs), degrees), first.real)
    with device_of(first):
        compute = _in_one_pass if namespace(first) is np else _in_array_code
        return compute(first, second, triangle, pairs, degrees)


def _spectrum_count(nspec: Any, lone: bool) -> int | None:
    """A lone field has its one spectrum whatever `nspec` says."""
    count = None if nspec is None else whole("nspec", nspec, 0)
    return None if lone else count


def alm2cl(
    alms1: Any,
    alms2: Any = None,
    lmax: int | None = None,
    mmax: int | None = None,
    lmax_out: int | None = None,
    nspec: int | None = None,
) -> Any:
    """The spectra ``sum_m real(a_lm conj(b_lm)) / (2 l + 1)``, with a from `alms1` and b from `alms2`.

    Parameters
    ----------
    alms1 : array or list of arrays
        ``(nalm,)``, ``(fields, nalm)``, or a batch ``(..., fields, nalm)``.
    alms2 : array or list of arrays, optional
        Of the same shape. The default is `alms1`.
    lmax, mmax : int, optional
        The limits of the input, which they cannot truncate. `mmax` is needed if it is less than `lmax`.
    lmax_out : int, optional
        The highest degree to return.
    nspec : int, optional
        Return only this many spectra.

    Returns
    -------
    float64 array
        ``(..., spectra, degrees)``, or ``(degrees,)`` for 1-D input. The spectra go by diagonals: for
        T, E, B they are TT, EE, BB, TE, EB, TB, each with its first field from `alms1`.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> hp.alm2cl(np.full(6, 2.0))
    array([4., 4., 4.])
    """
    first, axes = as_fields("alms1", alms1)
    second = first if alms2 is None else as_fields("alms2", alike("alms2", alms2, first))[0]
    if second.shape != first.shape:
        raise ValueError(
            f"alms2 must have the shape of alms1, {tuple(first.shape)}; got {tuple(second.shape)}"
        )
    triangle = held_by("alms1", first, lmax, mmax)
    lmax_out = triangle.lmax if lmax_out is None else bound("lmax_out", lmax_out, 0)
    spectra = _spectra(first, second, triangle, lmax_out, _spectrum_count(nspec, axes == 1))
    return spectra[0] if axes == 1 else spectra


def anafast(
    map1: Any,
    map2: Any = None,
    nspec: int | None = None,
    lmax: int | None = None,
    mmax: int | None = None,
    iter: int = 3,
    alm: bool = False,
    pol: bool = True,
    use_weights: bool = False,
    datapath: Any = None,
    gal_cut: float | None = 0,
    use_pixel_weights: bool = False,
    *,
    nest: bool = False,
    method: str = "auto",
) -> Any:
    """The spectra of a map, or its cross spectra with `map2`: `map2alm` and `alm2cl`, with their parameters.

    UNSEEN and masked pixels count as zero, and nothing corrects for the sky that is lost.

    Returns
    -------
    spectra : float64 array
        ``(..., spectra, lmax + 1)``, or ``(lmax + 1,)`` for one field outside a batch. For I, Q, U they are
        TT, EE, BB, TE, EB, TB.
    alm1, alm2 : complex128 arrays
        Only with ``alm=True``, and the second only with `map2`.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> cl = hp.anafast(np.ones(768), lmax=2)
    >>> (cl / (4 * np.pi)).round(6)
    array([1., 0., 0.])
    """
    maps = {"map1": (first := as_fields("map1", map1)[0])}
    if map2 is not None:
        maps["map2"] = second = as_fields("map2", alike("map2", map2, first))[0]
        compared = slice(None if lmax is None else -1)  # with lmax given, the two may differ in nside
        if second.shape[compared] != first.shape[compared]:
            raise ValueError(
                f"map2 must have the shape of map1, {tuple(first.shape)}; got {tuple(second.shape)}"
            )
    polarised, with_alms = is_polarised("map1", first, pol), truth("alm", alm)
    lone = tuple(first.shape[:-1]) == (1,)
    count, options = _spectrum_count(nspec, lone), (iter, use_weights, use_pixel_weights)
    settings = [analysis_setting(name, maps[name], lmax, mmax, nest, method, *options) for name in maps]
    alms = [analyse(*each, polarised, gal_cut) for each in zip(settings, maps.values(), strict=True)]
    triangle = settings[0].triangle
    spectra = _spectra(alms[0], alms[-1], triangle, triangle.lmax, count)
    spectra = spectra[0] if lone else spectra
    return (spectra, *map(without_lone_field, alms)) if with_alms else spectra
