"""The one transform behind every function but the rotation."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numbasht._checks import choice, integer
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.grids import RingGrid
from numbasht._geometry.problem import make_problem
from numbasht._geometry.rings import Floats
from numbasht._operators.base import Direction
from numbasht._operators.spherical import Harmonic
from numbasht._runtime.call import Call
from numbasht._runtime.plans import remembered
from numbasht._runtime.selection import placement_of
from numbasht.ducc0._arguments import Values, can_take_result, check_output, source_array, threads
from numbasht.ducc0._layouts import Layout, coefficient_layout


class Pixels(NamedTuple):
    grid: RingGrid
    layout: Layout
    factors: Floats | None = None  # they multiply a map, in either direction
    positions: tuple[Floats, ...] = ()


class _Side(NamedTuple):
    name: str
    components: int
    layout: Layout
    factors: Floats | None

    def batch_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        axes = len(self.layout.shape)
        if len(shape) <= axes or shape[-axes - 1] != self.components or not self.layout.fits(shape[-axes:]):
            raise ValueError(
                f"{self.name} must have shape (..., {self.components}, {self.layout.wanted}); got {shape}"
            )
        return shape[: -axes - 1]


def folded(theta: Floats, phi: Floats) -> tuple[Floats, Floats, Floats | None]:
    """The same places with θ in [0, π], and -1 for those beyond a pole, where the basis is reversed."""
    if not theta.size or 0 <= theta.min() <= theta.max() <= np.pi:
        return theta, phi, None
    signed = theta - 2 * np.pi * np.round(theta / (2 * np.pi))
    return (
        abs(signed).clip(max=np.pi),
        np.where(signed < 0, phi + np.pi, phi),
        np.where(signed < 0, -1.0, 1.0),
    )


def checked_spin(spin: Any, mode: Any) -> tuple[int, str]:
    spin, mode = integer("spin", spin, 0), choice("mode", mode, ("standard", "grad_only", "deriv1"))
    if spin == 0 and mode != "standard":
        raise ValueError(f"spin must be at least 1 with mode {mode.upper()}; got 0")
    return 1 if mode == "deriv1" else spin, mode


@remembered(64)
def _call(
    grid: RingGrid, direction: Direction, L: int, mmax: int, spin: int, curl: bool, placement: str
) -> Call:
    # Not `Harmonic.checked`, as ducc0's analysis lets orders alias on rings that are too short.
    problem = make_problem(L, spin, layout="packed", mmax=mmax, grid=grid.description)
    return Call(Harmonic(problem, direction, curl=curl), placement)


def _gradient_factors(lmax: int, mmax: int) -> Floats:
    by_degree = np.sqrt(np.arange(lmax + 1.0) * np.arange(1, lmax + 2))
    return np.concatenate([by_degree[m:] for m in range(mmax + 1)])


def transform(
    direction: Direction,
    pixels: Pixels,
    alm: Any,
    map: Any,
    spin_and_mode: tuple[int, str],
    orders: tuple[Any, Any, Any, Any],
    nthreads: Any,
) -> Values:
    """`orders` is lmax, mmax, mstart and lstride. Of `alm` and `map`, the output may be None."""
    (spin, mode), (lmax, mmax, runs) = spin_and_mode, coefficient_layout(*orders)
    if spin > lmax:
        raise ValueError(f"spin must be at most lmax={lmax}; got {spin}")
    curl, gradient = mode == "standard", _gradient_factors(lmax, mmax) if mode == "deriv1" else None
    ends = [
        (alm, _Side("alm", 2 if spin and curl else 1, runs, gradient)),
        (map, _Side("map", 2 if spin else 1, pixels.layout, pixels.factors)),
    ]
    (given, source), (out, target) = ends[::-1] if direction.analyses else ends
    given = source_array(source.name, given, not direction.analyses)
    batch, single = source.batch_of(given.shape), given.dtype.char in "fF"
    call = _call(pixels.grid, direction, lmax + 1, mmax, spin, curl, placement_of("auto"))
    dtype = call.operator.target.dtype(single)
    if out is not None:
        check_output(target.name, out, dtype)
        if target.batch_of(out.shape) != batch:
            raise ValueError(f"{target.name} must have the batch axes {batch}; got shape {out.shape}")

    values = source.layout.read(given)
    if source.factors is not None:
        values = np.multiply(values, source.factors, dtype=values.dtype)
    # At spin 0 the kernels take the axis of one component for a batch's.
    into = None if out is None else target.layout.view(np.asarray(out))
    into = into if into is not None and can_take_result(into, values, *pixels.positions) else None
    with threads(nthreads):
        result = dispatch(call, values, *pixels.positions, out=into)
    if target.factors is not None:
        result *= target.factors
    if out is None:
        if target.layout.is_dense:
            return result
        out = np.zeros((*batch, target.components, *target.layout.shape), dtype)
    if into is None:
        target.layout.write(np.asarray(out), result)
    return out
