"""The way into a fit: checks a caller's arrays, draws any random numbers, and chooses who runs it."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.conversion import as_supported_array, host_array, in_native_order, real_part
from numbasht._arrays.holes import masked_entries
from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._arrays.namespace import Array, constant, device_of, in_precision, namespace
from numbasht._checks import has_complex_dtype, integer
from numbasht._frameworks import rules
from numbasht._frameworks.dispatch import dispatch
from numbasht._frameworks.fitting.derivatives import prior_forcing
from numbasht._frameworks.fitting.running import FitCall, check_convergence, run_fit, term_shapes
from numbasht._frameworks.random import Key, key_numbers, normal_source
from numbasht._frameworks.tracking import is_tracked
from numbasht._operators.fitting.equations import FitTerms
from numbasht._operators.fitting.least_squares import Fit
from numbasht._operators.fitting.objective import check_prior_range, check_weight_range
from numbasht._operators.routes import SphereTables
from numbasht._runtime.call import checked_call
from numbasht.kernels.arrays import UNSEEN

Function = TypeVar("Function", bound=Callable[..., Any])


def outside_torch_compile(function: Function) -> Function:
    """Let `torch.compile` run a function between two graphs, since a fit's length is not fixed."""

    @wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments, **options)
        return function(*arguments, **options)

    return cast(Function, wrapper)


def checked_limits(tol: Any, maxiter: Any) -> tuple[float, int | None]:
    if isinstance(tol, bool) or not isinstance(tol, numbers.Real):
        raise TypeError(f"tol must be a number; got {tol!r}")
    if not 0 <= float(tol) < 1:
        raise ValueError(f"tol must be at least 0 and less than 1; got {tol}")
    return float(tol), None if maxiter is None else integer("maxiter", maxiter, 1)


def _refuse_lazy(name: str, array: Any) -> None:
    if is_instance(array, "dask.array", "Array"):
        raise TypeError(
            f"{name} must be a concrete array, as a fit is not lazy; got a Dask array, so compute it"
        )


def with_holes_marked(name: str, given: Any, maps: Any) -> Any:
    """Return `maps`, which were read from `given`, with UNSEEN in the pixels that `given` masks."""
    _refuse_lazy(name, maps)
    if (masked := masked_entries(name, given, maps if isinstance(maps, np.ma.MaskedArray) else None)) is None:
        return maps
    maps = host_array(name, maps) if namespace(maps) is np else maps
    with device_of(maps):
        return namespace(maps).where(
            constant(masked, maps), UNSEEN, in_precision(maps, rules.is_single(maps))
        )


def checked_term(name: str, value: Any, shape: tuple[int, ...], meaning: str, draws: bool = False) -> Any:
    """Return a term that broadcasts to `shape`. The solver itself checks the values of those on a device."""
    array = as_supported_array(name, value)
    _refuse_lazy(name, array)
    if name == "prior" and masked_entries(name, value, array) is not None:
        raise ValueError(
            "prior must have no masked entries; fill them with 0 to hold a degree, or inf to free it"
        )
    if isinstance(array, np.ndarray) or (is_tensor(array) and array.is_cpu and not is_tracked((array,))):
        array = host_array(name, array)
    if name != "start" and has_complex_dtype(array):
        raise TypeError(f"{name} must be real; got dtype {array.dtype}")
    given = memory.shape_of(array)
    if len(given) > len(shape) or any(
        a not in (1, b) for a, b in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} must broadcast to {shape}, {meaning}; got shape {given}")
    if isinstance(array, np.ndarray) and array.size:
        if name == "weights":
            check_weight_range(float(array.min()), float(array.max()))
        elif name == "prior":
            check_prior_range(array, draws)
        elif not np.isfinite(array).all():
            raise ValueError(f"{name} must be finite; got NaN or infinity")
    return array


def checked_terms(fit: Fit, f: Any, weights: Any, prior: Any, start: Any, draws: bool) -> FitTerms:
    batch = fit.maps.batch_of(memory.shape_of(f))
    shapes = term_shapes(fit)
    if draws and prior is None:
        raise ValueError("prior must be given for a constrained realisation, which rng asks for; got None")
    meanings = {
        "weights": (weights, "the shape of the maps"),
        "prior": (prior, f"whose last axis is the L={fit.problem.L} degrees"),
        "start": (start, "the shape of the result"),
    }
    return FitTerms(
        **{
            name: checked_term(name, value, batch + getattr(shapes, name), meaning, draws)
            for name, (value, meaning) in meanings.items()
            if value is not None
        }
    )


def _white_noise(call: FitCall, rng: Any, batch: tuple[int, ...], count: int, like: Any) -> Array:
    """Return `count` standard normal numbers for each map, in one draw, since a JAX key serves only once."""
    if not isinstance(rng, Key):
        return normal_source(rng)((*batch, count))
    # A key draws coefficients. Those of m > 0 have two independent parts, each with a variance of 1/2.
    L = math.isqrt(count) + 2
    form = {
        "given": "matrix",
        "wanted": "left",
        "weights": "noise",
        "storage": "key",
        "fields": 1,
        "pairs": 1,
    }
    drawing = checked_call("product", "auto", "float64", L=L, mmax=L - 1, degrees=L, **form)
    alm = dispatch(drawing, constant(np.full((*batch, 1, L), 2**0.5), like), key_numbers(rng, batch))[
        ..., 0, L:
    ]
    with device_of(alm):
        return namespace(alm).stack([alm.real, alm.imag], -1).reshape(*batch, L * (L - 1))[..., :count]


def _with_random_terms(call: FitCall, f: Any, terms: FitTerms, rng: Any) -> FitTerms:
    """A draw from the posterior is the fit to data with fresh noise, about a fresh draw from the prior."""
    fit = call.fit
    batch = fit.maps.batch_of(memory.shape_of(f))
    if namespace(terms.prior) is np and not isinstance(terms.prior, np.ndarray):
        raise TypeError(
            f"prior must be a NumPy, CuPy, PyTorch or JAX array with rng; got {type(terms.prior).__name__}"
        )
    normals = _white_noise(call, rng, batch, fit.maps.real_size + fit.coefficients.real_size, f)
    if namespace(terms.prior) not in (np, namespace(normals)):
        normals = constant(host_array("rng", normals), terms.prior)
    prior, slope = (constant(term, normals) if isinstance(term, np.ndarray) else term for term in terms[1:3])
    normals = normals.to(prior.device) if is_tensor(normals) else normals
    with device_of(normals):
        normals = normals * 0.5**0.5 if fit.maps.is_complex else normals  # Its two parts share a variance.
        noise, white = normals[..., : fit.maps.real_size], normals[..., fit.maps.real_size :]
        noise = noise[..., ::2] + 1j * noise[..., 1::2] if fit.maps.is_complex else noise
        white = (white[..., ::2] + 1j * white[..., 1::2]).reshape(batch + fit.coefficients.shape)
        prior = in_precision(prior[None] if prior.ndim == 0 else prior, False)
        forcing = prior_forcing(fit, white, prior, slope)
        return terms._replace(noise=noise.reshape(batch + fit.maps.shape), forcing=forcing)


def fit_arrays(
    call: FitCall, f: Any, terms: FitTerms, rng: Any = None, tables: SphereTables | None = None
) -> tuple[Any, Any]:
    """Return the coefficients and the report, for checked terms. A plan brings its own `tables`."""
    if call.fit.maps.must_be_real:
        f = real_part(call.fit.maps.name, f) if namespace(f) is not np else f
    terms = FitTerms(*map(in_native_order, terms))
    terms = terms if rng is None else _with_random_terms(call, f, terms, rng)
    arrays = f, *terms
    if any(is_instance(array, "jax.core", "Tracer") for array in arrays):
        from numbasht._frameworks.fitting.jax import fit_traced

        return fit_traced(call, in_native_order(f), terms)
    if any(is_tensor(array) and is_tracked((array,)) for array in arrays):
        from numbasht._frameworks.fitting.torch import fit_tracked

        return fit_tracked(call, in_native_order(f), terms)
    terms = FitTerms(
        *(host_array("a term", term) if is_tensor(term) and term.is_cpu else term for term in terms)
    )
    if any(is_instance(array, "jax", "Array") for array in arrays):
        from numbasht._frameworks.fitting.jax import fit_now

        return fit_now(call, f, terms, tables)
    flm, report = run_fit(call, f, terms, call.synthesis.single, tables=tables)
    check_convergence(call, flm, report)
    return flm, report
