"""Least squares and Wiener filters of HEALPix maps, by the solver of `Plan.solve`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import Array, constant, device_of, join, namespace, without_gradient, zeros
from numbasht._frameworks.fitting.arguments import (
    checked_limits,
    checked_term,
    fit_arrays,
    outside_torch_compile,
    with_holes_marked,
)
from numbasht._frameworks.fitting.running import FitCall, outcomes_of, solution_of
from numbasht._frameworks.labelled_weights import maps_and_weights_in_grid_order
from numbasht._frameworks.tracking import is_followed
from numbasht._geometry.problem import PRECISIONS, make_problem
from numbasht._operators.base import INVERSE
from numbasht._operators.fitting.equations import FitTerms
from numbasht._operators.fitting.least_squares import Fit
from numbasht._runtime.call import DTYPES, cached_call
from numbasht.healpy._coefficients import analysis_limits, requested
from numbasht.healpy._filters import beam
from numbasht.healpy._inputs import (
    alike,
    as_array,
    as_maps,
    bound,
    first_foreign,
    is_nested,
    is_polarised,
    nside_of,
    real,
    resized,
    truth,
    without_lone_field,
)
from numbasht.healpy._simulation import Covariance, read_covariance
from numbasht.healpy._transforms import Setting, make_setting, transform, transform_fields


class _DefaultLimit(int):
    """healpy's default for `maxiter`. It shows in the signature, but only a caller's number limits a fit."""


DEFAULT_MAXITER = _DefaultLimit(20)


def _read_maps(maps: Any, weights: Any, nest: Any) -> tuple[Array, Any]:
    """Return the maps as fields with UNSEEN in their holes, and weights that broadcast to them."""
    items = maps if isinstance(maps, list | tuple) and is_nested(maps) else [maps]
    for item in (*items, weights):
        if is_instance(item, "xarray", "DataArray") and item.ndim and item.shape[-1] >= 12:
            problem = make_problem(1, 0, nside_of("maps", item), "healpix", nest=truth("nest", nest))
            maps, weights = maps_and_weights_in_grid_order(problem, maps, weights)
            break
    fields = with_holes_marked("maps", maps, as_maps("maps", maps)[0])
    if weights is not None:
        weights = as_array("weights", weights)
        weights = checked_term("weights", weights, tuple(fields.shape), "the shape of the maps")
    return fields, weights


def _limits(tol: Any, maxiter: Any) -> tuple[float, int | None]:
    is_given = maxiter is not None and maxiter is not DEFAULT_MAXITER
    return checked_limits(real("tol", tol), bound("maxiter", maxiter, 1) if is_given else None)


def _fit_call(
    title: str, setting: Setting, limits: tuple[float, int | None], spin: int = 0, polarised: bool = False
) -> FitCall:
    """The fit shares the cached tables of `alm2map`."""
    lmax, mmax = setting.triangle
    sizes = {"L": lmax + 1, "mmax": mmax, "spin": spin, "sampling": "healpix", "nside": setting.nside}
    options = {"layout": "packed", "dtype": DTYPES[setting.single], "precision": PRECISIONS[setting.single]}
    synthesis = cached_call(
        "harmonic", setting.method, direction=INVERSE, nest=setting.nest, **sizes, **options
    )
    synthesise = partial(transform, setting, INVERSE, spin=spin)
    if polarised:
        synthesise = partial(transform_fields, setting, INVERSE, polarised=True)
    return FitCall(Fit(synthesis.operator.problem, *limits, polarised), synthesis, synthesise, title=title)


def _some_fields(array: Any, chosen: slice) -> Any:
    """Select fields of an array that broadcasts to the maps."""
    return array[..., chosen, :] if array is not None and array.ndim > 1 and array.shape[-2] > 1 else array


def _with_empty_polarisation(alm: Array) -> Array:
    return join([alm, zeros((*alm.shape[:-2], 2, alm.shape[-1]), alm)])


@outside_torch_compile
def least_squares(
    maps: Any,
    lmax: Any,
    mmax: Any,
    pol: Any,
    tol: Any,
    maxiter: Any,
    weights: Any,
    nest: Any,
    method: Any,
    precision: Any,
) -> tuple[Any, Any, int]:
    """Do the work of `map2alm_lsq`. Temperature and polarisation are separate fits."""
    fields, weights = _read_maps(maps, weights, nest)
    polarised = is_polarised("maps", fields, pol)
    nside = nside_of("maps", fields)
    triangle = requested(analysis_limits(nside, lmax, None).lmax, mmax, 0)
    setting = make_setting(nside, triangle, nest, method, precision)
    limits = _limits(tol, maxiter)

    alms = []
    reports = []
    for spin, chosen in [(0, slice(1)), (2, slice(1, 3))] if polarised else [(0, slice(None))]:
        terms = FitTerms(weights=_some_fields(weights, chosen))
        if spin > triangle.lmax:  # A prior of zero leaves all of Q and U as the residual.
            spin = 0
            terms = terms._replace(prior=np.zeros(1))
        call = _fit_call("map2alm_lsq", setting, limits, spin)
        alm, report = fit_arrays(call, fields[..., chosen, :], terms)
        alms.append(alm)
        reports.append(report[..., None, :] if spin else report)

    report = join(reports)
    xp = namespace(report)
    outcomes = outcomes_of(report)
    largest = xp.amax(outcomes.data_norm, -1)[..., None]
    shares = (outcomes.data_norm / xp.where(largest == 0, 1, largest)) ** 2
    residual = xp.sqrt((shares * outcomes.residual**2).sum(-1) / shares.sum(-1).clip(1))
    return without_lone_field(join(alms)), residual, solution_of(None, report).iterations


def _prior_terms(covariance: Covariance, polarised: bool, L: int) -> FitTerms:
    """Split E into a multiple of T and an independent rest, whose variance takes the place of EE."""
    spectra = covariance.spectra
    xp = namespace(covariance.first)
    if (
        (polarised and covariance.fields != 3)
        or covariance.fields not in (1, 3)
        or {(1, 2), (0, 2)} & {*spectra}
    ):
        expected = "TT, EE, BB and TE" if polarised else "one spectrum, or TT, EE, BB and TE"
        raise ValueError(f"cls must be {expected}; got {len(spectra)} spectra")
    absent = zeros((*covariance.first.shape[:-1], L), covariance.first)
    pairs = (0, 0), (1, 1), (2, 2), (0, 1)
    tt, ee, bb, te = (resized(spectra[pair], L) if pair in spectra else absent for pair in pairs)
    if xp is np and not (np.isfinite([tt, ee, bb, te]).all() and np.min([tt, ee, bb], initial=0) >= 0):
        raise ValueError("cls must be finite, and TT, EE and BB must not be negative")
    if not polarised:
        return FitTerms(prior=tt[..., None, :])
    with device_of(tt):
        ee, bb, te = (each * constant(np.arange(L) >= 2, tt) for each in (ee, bb, te))
        # The derivative of te / tt divides by the square of tt, which can underflow in single precision.
        unit = without_gradient(xp.where(tt == 0, 1, tt))
        slope = (te / unit) / xp.where(tt == 0, 1, tt / unit)
        rest = xp.where((tt == 0) & (te != 0), -1, ee - slope * te)
        rest = xp.where((rest >= -1e-6 * ee) & (rest <= 1e-12 * ee), 0, rest)  # a full correlation, rounded
        if xp is np and (rest < 0).any():
            raise ValueError(
                f"cls must have TE**2 <= TT * EE; it is larger at l={np.nonzero(rest < 0)[-1][0]}"
            )
        return FitTerms(prior=xp.stack([tt, rest, bb], -2), slope=slope)


@outside_torch_compile
def wiener_filter(
    maps: Any,
    cls: Any,
    weights: Any,
    lmax: int | None = None,
    *,
    beam_window: Any = None,
    nest: bool = False,
    rng: Any = None,
    tol: float = 1e-6,
    maxiter: int | None = None,
    method: str = "auto",
    precision: str = "double",
) -> Any:
    """Find the most probable sky, given masked and noisy maps of it, or draw one from the posterior.

    The maps are taken to be the sky times `beam_window`, plus noise that is independent from pixel to pixel.
    The solver is that of `numbasht.Plan.solve`. JAX and PyTorch can differentiate the result in the maps,
    the spectra, the weights and the beam.

    Parameters
    ----------
    maps : array or list of arrays
        One map, or I, Q, U, or a batch ``(..., 1 or 3, npix)``. UNSEEN and masked pixels are left out.
    cls : array or list of arrays
        The sky's spectrum, or for I, Q, U its TT, EE, BB and TE. None stands for zeros, as does whatever is
        past a spectrum's end. A degree with no power is zero in the result.
    weights : array
        Each pixel's inverse noise variance, or zero to leave it out. They broadcast to the maps.
    lmax : int, optional
        By default the first spectrum's last degree, or ``3 * nside - 1`` if that is lower.
    beam_window : array, optional
        ``(degrees,)``, or with a column for each field, as `gauss_beam` gives. Include any pixel window.
    nest : bool
        Whether the maps and the weights are in NESTED order.
    rng : optional
        A seed, a `Key`, a NumPy, CuPy or PyTorch generator, or a JAX key. The result is then a constrained
        realisation, with a draw of its own for each sky of a batch.
    tol : float
        The result is within ``10 * tol`` of the exact one, in the relative L2 norm over all fields. Where
        rounding forbids that, it is within 1e-6, or 1e-3 in single precision.
    maxiter : int, optional
        With a number, a filter that has not converged by then is returned as it is, with a warning.
    method, precision : str
        As for `map2alm`.

    Returns
    -------
    complex128 array
        The sky's coefficients, without the beam: ``(..., fields, nalm)``, or ``(nalm,)`` for one map.

    Raises
    ------
    numbasht.ConvergenceError
        If `maxiter` is None, and the solver stalls or passes 20,000 iterations.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> cls = np.array([[1], [0.1], [0.01], [0.2]]) / (1.0 + np.arange(17)) ** 2
    >>> maps = hp.synfast(cls, 8, new=True, rng=0) + 0.01 * np.random.default_rng(1).normal(size=(3, 768))
    >>> seen = np.arange(768) >= 100
    >>> hp.wiener_filter(maps, cls, seen / 0.01**2).shape
    (3, 153)
    """
    if weights is None:
        raise TypeError("weights must be each pixel's inverse noise variance; got None")
    fields, weights = _read_maps(maps, weights, nest)
    if fields.shape[-2] not in (1, 3):
        raise ValueError(
            f"maps must be one map, I, Q, U, or a batch (..., 1 or 3, npix); got {tuple(fields.shape)}"
        )
    nside = nside_of("maps", fields)
    covariance = read_covariance(cls, True)
    triangle = requested(lmax, None, min(covariance.first.shape[-1], 3 * nside) - 1)
    setting = make_setting(nside, triangle, nest, method, precision)
    limits = _limits(tol, maxiter)
    has_three = fields.shape[-2] == 3
    L = triangle.lmax + 1
    polarised = has_three and L > 2

    terms = _prior_terms(covariance, polarised, L)._replace(weights=weights)
    by_degree = (*fields.shape[:-1], L)
    checked_term("cls", terms.prior, by_degree, "for these maps")
    # A beam that is being fitted keeps its library, as the spectra and the weights do beside NumPy's maps.
    if namespace(fields) is np and is_followed(fitted := first_foreign(beam_window)):
        fields = alike("maps", fields, fitted)
    if (window := beam(fields, triangle.lmax, has_three, 0.0, None, beam_window)) is not None:
        terms = terms._replace(beam=checked_term("beam_window", window, by_degree, "for these maps"))
    if has_three and not polarised:
        fields = fields[..., :1, :]
        terms = FitTerms(*(_some_fields(term, slice(1)) for term in terms))
    alm, _ = fit_arrays(_fit_call("wiener_filter", setting, limits, polarised=polarised), fields, terms, rng)
    return without_lone_field(_with_empty_polarisation(alm) if has_three and not polarised else alm)
