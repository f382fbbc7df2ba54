"""The least-squares fit behind `map2alm_lsq`."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.holes import masked_entries
from numbasht._arrays.namespace import Array, constant, device_of, in_precision, join, namespace, zeros
from numbasht._frameworks.rules import is_single
from numbasht._operators.objective import check_weights
from numbasht._plan import Plan
from numbasht._runtime.call import DTYPES
from numbasht._runtime.selection import placement_of
from numbasht.healpy._coefficients import requested, to_analyse
from numbasht.healpy._inputs import (
    alike,
    as_array,
    as_maps,
    bound,
    is_polarised,
    nside_of,
    real,
    unseen,
    without_lone_field,
)
from numbasht.healpy._transforms import make_setting
from numbasht.kernels.arrays import UNSEEN


def _in_unit_range(skies: Array) -> Array:
    largest = (xp := namespace(skies)).amax(abs(skies), (-2, -1), keepdims=True)
    return skies / xp.where(largest == 0, 1, largest)


def _squared_norms(maps: Array, weights: Array | None, single: bool) -> np.ndarray[Any, Any]:
    """Of each field's seen pixels, on the host. Each sky has a unit of its own, so that none overflows."""
    with device_of(maps), np.errstate(invalid="ignore"):
        xp, holes, values = namespace(maps), unseen(maps), in_precision(maps, single).real
        if weights is not None:
            weights = in_precision(alike("weights", weights, maps), single and is_single(weights))
            roots = in_precision(_in_unit_range(xp.atleast_2d(weights)) ** 0.5, single)
            holes, values = holes | (roots == 0), values * roots
        seen = _in_unit_range(xp.where(holes, 0, values))
        return np.reshape((seen * seen).sum(-1).tolist(), tuple(maps.shape[:-1]))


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
    """Return the results of `map2alm_lsq`, which describes the arguments."""
    fields, _ = as_maps("maps", maps)
    polarised = is_polarised("maps", fields, pol)
    nside = nside_of("maps", fields)
    setting = make_setting(nside, to_analyse(nside, lmax, None), nest, method, precision)
    lmax, mmax = requested(setting.triangle.lmax, mmax, 0)
    tol, maxiter = real("tol", tol), fields.shape[-1] if maxiter is None else bound("maxiter", maxiter, 1)
    nest, method, single, library = (
        setting.nest,
        setting.method,
        setting.single,
        memory.device_library(fields),
    )
    device = library.ordinal(fields) if library and placement_of(method) != "cpu" else None
    options: dict[str, Any] = {"nest": nest, "layout": "packed", "mmax": mmax, "device": device}
    options |= {"dtype": DTYPES[single], "precision": precision}
    if weights is not None:
        check_weights(weights := as_array("weights", weights), tuple(fields.shape))
    norms = _squared_norms(
        fields, weights, single
    )  # first, so that its temporaries are gone before a plan is made
    if (masked := masked_entries("maps", maps)) is not None:  # `as_fields` has made them zeros
        with device_of(fields):
            fields = namespace(fields).where(constant(masked, fields), UNSEEN, in_precision(fields, single))
    by_field = weights is not None and weights.ndim > 1 and weights.shape[-2] > 1
    parts: list[Array] = []
    residuals, iterations = np.ones(tuple(fields.shape[:-1])), 0
    for spin, chosen in [(0, slice(1)), (2, slice(1, 3))] if polarised else [(0, slice(None))]:
        if spin > lmax:
            parts.append(zeros((*fields.shape[:-2], 2, parts[0].shape[-1]), parts[0]))
            continue
        plan = Plan(lmax + 1, spin, setting.nside, "healpix", method, **options)
        own_weights = weights[..., chosen, :] if by_field else weights
        solution = plan.solve(fields[..., chosen, :], weights=own_weights, tol=tol, maxiter=maxiter)
        parts.append(solution.flm)
        residuals[..., chosen] = np.expand_dims(solution.residual, -1) if spin else solution.residual
        iterations = max(iterations, solution.iterations)
        del plan
    misfit, total = (norms * residuals**2).sum(-1), norms.sum(-1)
    return without_lone_field(join(parts)), np.sqrt(misfit / np.where(total == 0, 1, total)), iterations
