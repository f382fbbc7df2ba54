"""Angular power spectra."""

from __future__ import annotations

from typing import Any

from numbasht._arrays.namespace import Array
from numbasht._operators.base import FORWARD
from numbasht.healpy._analysis import analysis_setting
from numbasht.healpy._arguments import truth, whole
from numbasht.healpy._fields import alike, as_fields, is_polarised, without_lone_field
from numbasht.healpy._placement import placed
from numbasht.healpy._products import cross_spectra
from numbasht.healpy._transforms import transform_fields
from numbasht.healpy._triangle import Triangle, held_by


def _spectra(
    first: Array, second: Array, triangle: Triangle, lmax_out: int, nspec: int | None, single: bool
) -> Array:
    """For `nspec` 0 there is still one, as an operator's result cannot be empty."""
    count = first.shape[-2] * (first.shape[-2] + 1) // 2
    count = count if nspec is None else max(1, min(nspec, count))
    return cross_spectra(first, second, triangle, count, min(lmax_out, triangle.lmax) + 1, single)


def _shaped(spectra: Array, nspec: int | None, lone: bool) -> Array:
    return spectra[0] if lone else spectra[..., :0, :] if nspec == 0 else spectra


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
    lmax_out = triangle.lmax if lmax_out is None else whole("lmax_out", lmax_out, 0)
    count = _spectrum_count(nspec, axes == 1)
    return _shaped(_spectra(first, second, triangle, lmax_out, count, False), count, axes == 1)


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
    precision: str = "double",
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
    count, options = _spectrum_count(nspec, lone), (iter, use_weights, use_pixel_weights, datapath, gal_cut)
    settings = [
        analysis_setting(name, maps[name], lmax, mmax, nest, method, precision, *options) for name in maps
    ]
    triangle = settings[0].triangle

    def work(*skies: Array) -> list[Array]:
        alms = [
            transform_fields(own, FORWARD, sky, polarised) for own, sky in zip(settings, skies, strict=True)
        ]
        return [
            _spectra(alms[0], alms[-1], triangle, triangle.lmax, count, settings[0].single),
            *alms * with_alms,
        ]

    spectra, *alms = placed(settings[0], work, *maps.values())
    spectra = _shaped(spectra, count, lone)
    return (spectra, *map(without_lone_field, alms)) if with_alms else spectra
