"""ducc0's transforms on any rings, whose pixels may lie anywhere along a map's last axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._checks import MAX_GRID_SIDE, MAX_RINGS, integer, supported
from numbasht._geometry.grids import Tabulated
from numbasht._geometry.rings import Floats, Integers
from numbasht._memo import memoised
from numbasht._operators.base import INVERSE, INVERSE_ADJOINT
from numbasht.ducc0._arguments import Values, for_each_ring, indices, ring_factors, thread_limit
from numbasht.ducc0._layouts import CallerLayout, strided_runs
from numbasht.ducc0._transform import Side, checked_spin, folded, map_side, transform
from numbasht.grids._coordinates import real_array
from numbasht.grids._rings import table


@memoised(16)
def _grid_in_memory_order(
    angles: tuple[bytes, bytes], nphi: bytes, ringstart: bytes, pixstride: int
) -> tuple[Tabulated, CallerLayout, Integers, Floats]:
    """Return the grid, its pixels' layout, the caller's index of each of its rings, and `folded`'s signs.

    The grid lists the rings in the order in which they lie in memory, which usually saves a copy.
    """
    theta, phi0, signs = folded(*map(np.frombuffer, angles))
    lengths = np.frombuffer(nphi, np.int64)
    starts = np.frombuffer(ringstart, np.int64)
    supported("the number of rings", len(lengths), MAX_RINGS)
    integer("nphi", lengths.min(), 1)
    supported("nphi", int(lengths.max()), MAX_GRID_SIDE)
    order = np.argsort(starts if pixstride > 0 else -starts, kind="stable")
    layout = strided_runs(starts[order], lengths[order], pixstride, ("ringstart", "pixstride"))
    grid = Tabulated.of(table(theta[order], lengths[order].astype(float), phi0[order], None))
    return grid, layout, order, signs


def _grid_and_maps(
    theta: Any, nphi: Any, phi0: Any, ringstart: Any, pixstride: Any, ringfactor: Any, spin: int
) -> tuple[Tabulated, Side]:
    theta = real_array("theta", theta)
    if theta.ndim != 1 or not (count := len(theta)):
        raise ValueError(f"theta must have one axis, and at least one ring; got shape {theta.shape}")
    grid, layout, order, signs = _grid_in_memory_order(
        (theta.tobytes(), for_each_ring("phi0", real_array("phi0", phi0), count).tobytes()),
        for_each_ring("nphi", indices("nphi", nphi), count).tobytes(),
        for_each_ring("ringstart", indices("ringstart", ringstart), count).tobytes(),
        integer("pixstride", pixstride),
    )
    factors = ring_factors(ringfactor, count)
    if spin % 2 and signs.min() < 0:
        factors = signs if factors is None else signs * factors
    return grid, map_side(spin, layout, None if factors is None else np.repeat(factors[order], grid.lengths))


def synthesis(
    *,
    alm: Any,
    theta: Any,
    lmax: int,
    mstart: Any = None,
    nphi: Any,
    phi0: Any,
    ringstart: Any,
    ringfactor: Any = None,
    spin: int,
    lstride: int = 1,
    pixstride: int = 1,
    nthreads: int = 1,
    map: Any = None,
    mmax: int | None = None,
    mode: str = "STANDARD",
    theta_interpol: bool = False,
) -> Values:
    """Evaluate a real field, or the two components of one with spin, on any rings.

    Parameters
    ----------
    alm : complex array
        ``(..., components, entries)``. With spin and the standard mode, the components are E and B.
        Otherwise there is one.
    theta, nphi, phi0 : array
        For each ring: its colatitude, its number of pixels, and the longitude of the first, in radians.
    ringstart, pixstride : array and int
        Pixel p of ring r is entry ``ringstart[r] + p * pixstride`` of a map.
    lmax, mmax : int
        The highest degree and order. `mmax` follows from `mstart` if that is given, and else from `lmax`.
    mstart, lstride : array and int
        Coefficient (l, m) is entry ``mstart[m] + l * lstride``. The defaults give healpy's order.
    ringfactor : array, optional
        Multiplies each ring's pixels.
    spin : int
        From 0 to `lmax`.
    nthreads : int
        The most CPU threads to use, within `numbasht.set_num_threads`'s. 0 takes all of those.
    map : array, optional
        ``(..., components, entries)``, for the result. Entries that are on no ring keep their values.
    mode : {"STANDARD", "GRAD_ONLY", "DERIV1"}
        The second takes E alone. The third takes a scalar field f, with ``spin=1``, and gives ∂f/∂θ and
        ∂f/∂φ / sin θ.
    theta_interpol : bool
        ducc0's option for speed, which is accepted and not used.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> rings = {"theta": [0.0, 2.0], "nphi": [1, 2], "phi0": [0.0, 0.0], "ringstart": [0, 1]}
    >>> dipole = [[0, np.sqrt(4 * np.pi / 3), 0]]
    >>> print(numbasht.ducc0.sht.synthesis(alm=dipole, lmax=1, spin=0, **rings).round(4))
    [[ 1.     -0.4161 -0.4161]]
    """
    spin, mode = checked_spin(spin, mode)
    grid, maps = _grid_and_maps(theta, nphi, phi0, ringstart, pixstride, ringfactor, spin)
    with thread_limit(nthreads):
        return transform(INVERSE, grid, maps, alm, map, (spin, mode), (lmax, mmax, mstart, lstride))


def adjoint_synthesis(
    *,
    map: Any,
    theta: Any,
    lmax: int,
    mstart: Any = None,
    nphi: Any,
    phi0: Any,
    ringstart: Any,
    ringfactor: Any = None,
    spin: int,
    lstride: int = 1,
    pixstride: int = 1,
    nthreads: int = 1,
    alm: Any = None,
    mmax: int | None = None,
    mode: str = "STANDARD",
    theta_interpol: bool = False,
) -> Values:
    """Sum the pixels against the conjugate harmonics. With weights as `ringfactor`, that is a quadrature.

    The parameters are those of `synthesis`, and `alm` may be given for the result.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> ring = {"theta": [1.0], "nphi": [2], "phi0": [0.0], "ringstart": [0], "ringfactor": [2 * np.pi]}
    >>> print(numbasht.ducc0.sht.adjoint_synthesis(map=[[1, 1]], lmax=0, spin=0, **ring).real.round(4))
    [[3.5449]]
    """
    spin, mode = checked_spin(spin, mode)
    grid, maps = _grid_and_maps(theta, nphi, phi0, ringstart, pixstride, ringfactor, spin)
    with thread_limit(nthreads):
        return transform(INVERSE_ADJOINT, grid, maps, alm, map, (spin, mode), (lmax, mmax, mstart, lstride))
