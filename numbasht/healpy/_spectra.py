"""Angular power spectra, of coefficients with `alm2cl` and of maps with `anafast`."""

from __future__ import annotations

from typing import Any

from numbasht._arrays.namespace import Array
from numbasht._frameworks.dispatch import dispatch
from numbasht._operators.base import FORWARD
from numbasht.healpy._analysis import analysis_setting
from numbasht.healpy._coefficients import Triangle, held_by
from numbasht.healpy._inputs import (
    alike,
    as_fields,
    as_maps,
    in_pixel_order,
    is_polarised,
    truth,
    whole,
    without_lone_field,
)
from numbasht.healpy._transforms import product, run_on_one_device, transform_fields


def _read_nspec(nspec: Any, is_lone_field: bool) -> int | None:
    """Return how many spectra the caller wants, or None for all. A lone field always gives its one."""
    count = None if nspec is None else whole("nspec", nspec, 0)
    return None if is_lone_field else count


def _cross_spectra(
    first: Array, second: Array, triangle: Triangle, lmax_out: int, nspec: int | None, single: bool
) -> Array:
    """Return the first `nspec` spectra by diagonals, but at least one, as a kernel's result is not empty."""
    field_count = first.shape[-2]
    pair_count = field_count * (field_count + 1) // 2
    call = product(
        triangle,
        single,
        given="right",
        wanted="matrix",
        weights="spectrum",
        fields=field_count,
        pairs=pair_count if nspec is None else max(1, min(nspec, pair_count)),
        degrees=min(lmax_out, triangle.lmax) + 1,
    )
    return dispatch(call, first, second)


def _in_healpys_shape(spectra: Array, nspec: int | None, is_lone_field: bool) -> Array:
    if is_lone_field:
        return spectra[0]
    return spectra[..., :0, :] if nspec == 0 else spectra


def alm2cl(
    alms1: Any,
    alms2: Any = None,
    lmax: int | None = None,
    mmax: int | None = None,
    lmax_out: int | None = None,
    nspec: int | None = None,
) -> Any:
    """Return ``sum_m real(a_lm conj(b_lm)) / (2 l + 1)``, with a from `alms1` and b from `alms2`.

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
    is_lone_field = axes == 1
    nspec = _read_nspec(nspec, is_lone_field)
    spectra = _cross_spectra(first, second, triangle, lmax_out, nspec, single=False)
    return _in_healpys_shape(spectra, nspec, is_lone_field)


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
    """Return the spectra of a map, or its cross spectra with `map2`.

    This is `map2alm` and then `alm2cl`, with their parameters. UNSEEN and masked pixels count as zero, so
    a cut sky gives its pseudo-spectra, which `numbasht.coupling_matrix` relates to the full sky's.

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
    first, _ = as_maps("map1", in_pixel_order("map1", map1, nest))
    maps = {"map1": first}
    if map2 is not None:
        second, _ = as_maps("map2", alike("map2", in_pixel_order("map2", map2, nest), first))
        compared_axes = slice(None if lmax is None else -1)  # With lmax given, the two may differ in nside.
        if second.shape[compared_axes] != first.shape[compared_axes]:
            raise ValueError(
                f"map2 must have the shape of map1, {tuple(first.shape)}; got {tuple(second.shape)}"
            )
        maps["map2"] = second
    polarised = is_polarised("map1", first, pol)
    returns_alms = truth("alm", alm)
    is_lone_field = tuple(first.shape[:-1]) == (1,)
    nspec = _read_nspec(nspec, is_lone_field)
    quadrature = iter, use_weights, use_pixel_weights, datapath, gal_cut
    settings = [
        analysis_setting(name, sky, lmax, mmax, nest, method, precision, *quadrature)
        for name, sky in maps.items()
    ]
    triangle = settings[0].triangle

    def analyse(*skies: Array) -> list[Array]:
        alms = [
            transform_fields(setting, FORWARD, sky, polarised)
            for setting, sky in zip(settings, skies, strict=True)
        ]
        spectra = _cross_spectra(alms[0], alms[-1], triangle, triangle.lmax, nspec, settings[0].single)
        return [spectra, *alms] if returns_alms else [spectra]

    spectra, *alms = run_on_one_device(settings[0], analyse, *maps.values())
    spectra = _in_healpys_shape(spectra, nspec, is_lone_field)
    return (spectra, *map(without_lone_field, alms)) if returns_alms else spectra
