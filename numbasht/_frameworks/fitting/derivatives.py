"""The slope of a fit's objective, in array code that JAX and PyTorch can differentiate.

At the solution the slope is zero in every direction, whatever the inputs. So a change of the inputs moves the
solution by A⁻¹ times the change that it makes to the slope, which is one more fit.
"""

from __future__ import annotations

import numpy as np

from numbasht._arrays.namespace import Array, constant, device_of, join, namespace, take, without_gradient
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.fitting.running import FitCall, term_shapes
from numbasht._geometry.layouts import degrees_and_orders
from numbasht._operators.fitting.equations import FitTerms
from numbasht._operators.fitting.least_squares import Fit
from numbasht.kernels.arrays import UNSEEN, UNSEEN_TOLERANCE


def linearised(call: FitCall, terms: FitTerms, forcing: Array) -> tuple[FitCall, FitTerms]:
    """Return the fit whose solution is A⁻¹ `forcing`."""
    call = call._replace(fit=call.fit._replace(uses_values=False), title=f"the derivative of {call.title}")
    return call, terms._replace(start=None, noise=None, forcing=forcing)


def _by_entry(fit: Fit, table: Array) -> Array:
    """Spread an array over the degrees to one over the coefficients."""
    table = namespace(table).broadcast_to(table, (*table.shape[:-1], fit.problem.L))
    return take(table, constant(degrees_and_orders(fit.problem)[0], table))


def _power(values: Array, exponent: float) -> Array:
    """Return a power of the positive, finite values, and zero with no slope for the others."""
    xp = namespace(values)
    usable = (values > 0) & xp.isfinite(values)
    values = xp.where(usable, values, 1)
    unit = without_gradient(values)  # The plain power's derivative can overflow in single precision.
    return xp.where(usable, (values / unit) ** exponent * unit**exponent, 0)


def _root_precision(fit: Fit, prior: Array) -> Array:
    """Return the factor by which each coefficient enters the prior's term. Packed m > 0 count twice."""
    factors = _by_entry(fit, _power(prior, -0.5))
    if not fit.problem.packed:
        return factors
    return join([factors[..., : fit.problem.L], 2**0.5 * factors[..., fit.problem.L :]], -1)


def _less_multiple(fit: Fit, flm: Array, slope: Array | None, changed: int, other: int) -> Array:
    """Subtract `slope` times one of T and E from the other."""
    if slope is None:
        return flm
    rows = [flm[..., field, :] for field in range(3)]
    rows[changed] = rows[changed] - _by_entry(fit, slope) * rows[other]
    return namespace(flm).stack(rows, -2)


def prior_forcing(fit: Fit, white: Array, prior: Array, slope: Array | None) -> Array:
    """Colour white coefficients so that their covariance is the prior's term of the normal matrix."""
    with device_of(white), np.errstate(divide="ignore"):
        return _less_multiple(fit, white * _root_precision(fit, prior), slope, 0, 1)


def _dot(left: Array, right: Array) -> Array:
    return (left.conj() * right).real.sum()


def descent_along(call: FitCall, direction: Array, flm: Array, f: Array, terms: FitTerms) -> Array:
    """Return how fast half the objective falls along `direction`, at `flm`. It is linear in `direction`."""
    fit = call.fit
    xp = namespace(flm)
    assert call.synthesise is not None
    beam = 1 if terms.beam is None else _by_entry(fit, terms.beam)
    f = f.real if has_complex_dtype(f) and not fit.maps.is_complex else f
    seen = xp.isfinite(f)
    for part in (f.real, f.imag) if has_complex_dtype(f) else (f,):
        seen = seen & (abs(part - UNSEEN) > UNSEEN_TOLERANCE)
    weights = xp.where(seen, xp.ones_like(f.real) if terms.weights is None else terms.weights, 0)
    pull = weights * (xp.where(seen, f, 0) * fit.uses_values - call.synthesise(beam * flm))
    if terms.noise is not None:
        pull = pull + _power(weights, 0.5) * terms.noise
    total = _dot(call.synthesise(beam * direction), pull)
    if terms.prior is not None:
        root = _root_precision(fit, terms.prior)
        total = total - _dot(
            *(root * _less_multiple(fit, each, terms.slope, 1, 0) for each in (direction, flm))
        )
    return total if terms.forcing is None else total + _dot(direction, terms.forcing)


def with_all_axes(fit: Fit, terms: FitTerms, batch_axes: int) -> FitTerms:
    """Give each term as many axes as it broadcasts to, so that `vmap` can put one more in front."""
    return FitTerms(
        *(
            None if term is None else term[(None,) * (batch_axes + len(shape) - term.ndim)]
            for term, shape in zip(terms, term_shapes(fit), strict=True)
        )
    )
