"""Fits of JAX arrays. A traced fit runs in a callback on XLA's buffers. Its derivative is a fit too."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.namespace import Array, in_precision
from numbasht._devices.cuda import devices
from numbasht._frameworks import jax as transforms
from numbasht._frameworks import rules
from numbasht._frameworks.fitting.derivatives import descent_along, linearised, with_all_axes
from numbasht._frameworks.fitting.running import FitCall, check_convergence, run_fit, spread
from numbasht._operators.fitting.equations import FitTerms
from numbasht._operators.fitting.least_squares import MapOutcome
from numbasht._operators.routes import SphereTables


def fit_now(call: FitCall, f: Any, terms: FitTerms, tables: SphereTables | None = None) -> tuple[Any, Any]:
    """Fit arrays of which some are JAX's, and none is traced."""
    owners: list[Any] = []
    reports = []

    def at_hand(term: Any) -> Any:
        if not isinstance(term, jax.Array):
            return term
        if call.synthesis.placement == "cpu" or not transforms.is_on_one_gpu(term):
            return np.asarray(term)
        with jax.ensure_compile_time_eval():
            owners.append(term.reshape(-1))
        return transforms.lend(owners[-1], term.shape)

    def work(arrays: tuple[Any, ...], single: bool | None, out: Any) -> Any:
        flm, report = run_fit(call, arrays[0], FitTerms(*map(at_hand, terms)), single, out, tables=tables)
        reports.append(report)
        return flm

    if isinstance(f, jax.Array):
        flm = transforms.apply_now(work, call.fit.maps, call.fit.coefficients, (f,), call.synthesis.single)
    else:
        flm = work((f,), call.synthesis.single, None)
    check_convergence(call, flm, reports[0])
    return flm, reports[0]


def _buffer(buffer: Any, on_gpu: bool) -> Any:
    if not on_gpu:
        return np.asarray(buffer)
    interface = buffer.__cuda_array_interface__
    view = memory.View(interface["data"][0], tuple(interface["shape"]), np.dtype(interface["typestr"]), None)
    return memory.InternalArray(view, devices.ordinal_of(view.address))


def _callback(call: FitCall, on_gpu: bool, context: Any, outputs: Any, f: Any, terms: FitTerms) -> None:
    flm, report = (_buffer(each, on_gpu) for each in outputs)
    f = _buffer(f, on_gpu)
    terms = FitTerms(*(None if term is None else _buffer(term, on_gpu) for term in terms))
    f = spread(f, report.shape[:-1] + call.fit.maps.shape)  # `vmap` may map the terms and not the maps
    stream = context.stream if on_gpu else None
    found = run_fit(call, f, terms, rules.is_single(outputs[0]), flm, stream)[1]
    check_convergence(call, None, found)
    if not on_gpu:
        with np.errstate(over="ignore"):
            report[...] = found
        return
    view = report.locate()
    found = np.ascontiguousarray(found, view.dtype)
    with (gpu := devices.open_device(report.ordinal)):
        gpu.copy_in(view.address, found.ctypes.data, found.nbytes, context.stream)
        gpu.wait(context.stream)


def _fit_later(call: FitCall, single: bool, f: Array, terms: FitTerms) -> tuple[Array, Array]:
    transforms.require_callbacks()
    batch = call.fit.maps.batch_of(f.shape)
    target = call.fit.coefficients
    results = (
        jax.ShapeDtypeStruct(batch + target.shape, target.dtype(single)),
        jax.ShapeDtypeStruct((*batch, len(MapOutcome._fields)), jax.dtypes.canonicalize_dtype(float)),
    )
    if not f.size:
        return jnp.zeros_like(results[0]), jnp.zeros_like(results[1])
    cpu, cuda = (
        transforms.buffer_callback(partial(_callback, call, on_gpu), results, vmap_method="expand_dims")
        for on_gpu in (False, True)
    )
    return jax.lax.platform_dependent(f, terms, cpu=cpu, cuda=cuda)


def _differentiable(call: FitCall, single: bool) -> Any:
    @jax.custom_jvp
    def solve(f: Array, terms: FitTerms) -> tuple[Array, Array]:
        if any(map(transforms.is_traced, (f, *terms))):
            return _fit_later(call, single, f, terms)
        flm, report = fit_now(call, f, terms)
        return flm, jnp.asarray(report)

    @solve.defjvp
    def derivative(primals: Any, tangents: Any) -> Any:
        f, terms = primals
        flm, report = solve(*primals)

        # JAX's gradients are the conjugates of those over the reals, which makes these two maps symmetric.
        def descent(call: FitCall, flm: Array, f: Array, terms: FitTerms) -> Array:
            return jax.grad(descent_along, 1)(call, jnp.zeros_like(flm), flm, f, terms)

        def product(change: Array) -> Array:
            linear_call, linear_terms = linearised(call, terms, None)
            return -descent(linear_call, change, f, linear_terms)

        def inverse(_product: Any, forcing: Array) -> Array:
            linear_call, linear_terms = linearised(call, terms, forcing.conj())
            return _fit_later(linear_call, single, f, linear_terms)[0]

        push = jax.jvp(partial(descent, call, flm), primals, tangents)[1]
        change = jax.lax.custom_linear_solve(product, push, inverse, symmetric=True)
        return (flm, report), (change, jnp.zeros_like(report))

    return solve


def fit_traced(call: FitCall, f: Any, terms: FitTerms) -> tuple[Array, Any]:
    """Fit arrays of which JAX traces at least one."""
    f, single = transforms.conformed(call.fit.maps, jnp.asarray(f), call.synthesis.single)
    arrays = (None if term is None else jnp.asarray(term) for term in terms)
    terms = FitTerms(
        *(None if term is None else in_precision(term, rules.is_single(term)) for term in arrays)
    )
    terms = with_all_axes(call.fit, terms, len(call.fit.maps.batch_of(f.shape)))
    flm, report = _differentiable(call, single)(f, terms)
    return flm, jax.lax.stop_gradient(report)
