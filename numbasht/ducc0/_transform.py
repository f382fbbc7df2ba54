"""The one transform behind every function of `numbasht.ducc0.sht` but the rotation."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numbasht._checks import choice, integer
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.grids import RingGrid
from numbasht._geometry.problem import make_problem
from numbasht._geometry.rings import Floats
from numbasht._memo import memoised
from numbasht._operators.base import Direction
from numbasht._operators.spherical import Harmonic
from numbasht._runtime.call import Call
from numbasht._runtime.selection import placement_of
from numbasht.ducc0._arguments import Values, check_output, source_array
from numbasht.ducc0._layouts import CallerLayout, coefficient_layout, copy_entries


class Side(NamedTuple):
    """The caller's coefficients or maps, whichever of them is the input."""

    name: str
    components: int
    layout: CallerLayout
    factors: Floats | None  # They multiply the entries, in either direction.

    def batch_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Check an array's shape, and return its leading axes."""
        axes = len(self.layout.shape)
        if len(shape) <= axes or shape[-axes - 1] != self.components or not self.layout.fits(shape[-axes:]):
            wanted = f"(..., {self.components}, {self.layout.shape_in_words})"
            raise ValueError(f"{self.name} must have shape {wanted}; got {shape}")
        return shape[: -axes - 1]


def map_side(spin: int, layout: CallerLayout, factors: Floats | None) -> Side:
    return Side("map", 2 if spin else 1, layout, factors)


def folded(theta: Floats, phi: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the same places with θ in [0, π], and a sign: -1 beyond a pole, where the basis is reversed."""
    signed = theta - 2 * np.pi * np.round(theta / (2 * np.pi))
    is_beyond = signed < 0
    return abs(signed).clip(max=np.pi), np.where(is_beyond, phi + np.pi, phi), np.where(is_beyond, -1.0, 1.0)


def checked_spin(spin: Any, mode: Any) -> tuple[int, str]:
    """Return the spin of the maps, and the mode in lower case."""
    spin = integer("spin", spin, 0)
    mode = choice("mode", mode, ("standard", "grad_only", "deriv1"))
    if spin == 0 and mode != "standard":
        raise ValueError(f"spin must be at least 1 with mode {mode.upper()}; got 0")
    return 1 if mode == "deriv1" else spin, mode


@memoised(64)
def _call(
    grid: RingGrid, direction: Direction, L: int, mmax: int, spin: int, curl: bool, placement: str
) -> Call:
    # This skips `Harmonic.checked`, because ducc0's analysis lets orders alias on rings that are too short.
    problem = make_problem(L, spin, layout="packed", mmax=mmax, grid=grid.description)
    return Call(Harmonic(problem, direction, curl=curl, knows_unseen=False), placement)


def _gradient_factors(lmax: int, mmax: int) -> Floats:
    """Return √(l (l + 1)) for each packed coefficient, which turns a scalar field into its gradient's E."""
    by_degree = np.sqrt(np.arange(lmax + 1.0) * np.arange(1, lmax + 2))
    return np.concatenate([by_degree[m:] for m in range(mmax + 1)])


def _read(side: Side, given: Values, batch: tuple[int, ...]) -> Values:
    """Return the input as the kernels take it, which is a view if it can be."""
    packed = side.layout.contiguous_view(given)
    if packed is None or side.factors is not None:
        packed = np.empty((*batch, side.components, *side.layout.packed_shape), given.dtype)
        copy_entries(side.layout, given, packed, side.factors, to_caller=False)
    return packed


def transform(
    direction: Direction,
    grid: RingGrid,
    maps: Side,
    alm: Any,
    map: Any,
    spin_and_mode: tuple[int, str],
    orders: tuple[Any, Any, Any, Any],
    positions: tuple[Floats, ...] = (),
) -> Values:
    """Transform `alm` into `map`, or `map` into `alm`, and return the output, which may be given as None.

    `orders` holds lmax, mmax, mstart and lstride. `positions` holds θ and φ if the grid is one of points.
    """
    spin, mode = spin_and_mode
    lmax, mmax, alm_layout = coefficient_layout(*orders)
    if spin > lmax:
        raise ValueError(f"spin must be at most lmax={lmax}; got {spin}")
    curl = mode == "standard"
    alm_factors = _gradient_factors(lmax, mmax) if mode == "deriv1" else None
    coefficients = Side("alm", 2 if spin and curl else 1, alm_layout, alm_factors)
    source, target = (maps, coefficients) if direction.analyses else (coefficients, maps)
    given, out = (map, alm) if direction.analyses else (alm, map)

    given = source_array(source.name, given, is_complex=not direction.analyses)
    batch = source.batch_of(given.shape)
    call = _call(grid, direction, lmax + 1, mmax, spin, curl, placement_of("auto"))
    dtype = call.operator.target.dtype(given.dtype.char in "fF")
    if out is not None:
        check_output(target.name, out, dtype)
        if target.batch_of(out.shape) != batch:
            raise ValueError(f"{target.name} must have the batch axes {batch}; got shape {out.shape}")

    values = _read(source, given, batch)
    direct = None if out is None else target.layout.contiguous_view(np.asarray(out))
    if direct is not None and np.may_share_memory(direct, values):
        direct = None
    # At spin 0 the kernels take the axis of one component for a batch's.
    result = dispatch(call, values, *positions, out=direct)
    if out is None:
        is_dense = target.layout.is_dense
        out = result if is_dense else np.zeros((*batch, target.components, *target.layout.shape), dtype)
    if target.factors is not None or (direct is None and out is not result):
        copy_entries(target.layout, np.asarray(out), result, target.factors, to_caller=True)
    return out
