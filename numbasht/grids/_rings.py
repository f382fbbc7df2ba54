"""Makes the grids that are tables of rings: any rings, reduced Gaussian grids, and parts of HEALPix."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._checks import MAX_GRID_SIDE, MAX_NSIDE, MAX_RINGS, integer
from numbasht._geometry.gauss import gauss_legendre
from numbasht._geometry.grids import Tabulated
from numbasht._geometry.problem import make_problem
from numbasht._geometry.rings import Floats
from numbasht._host_limits import free_host_bytes
from numbasht.grids._coordinates import check_colatitudes, real_array
from numbasht.grids._grid import Grid

_ANGLE_ROUNDING = 1e-15  # radians
_WEIGHT_ROUNDING = 1e-14  # relative
_LONG_TABLE = 1 << 14  # A table of more rings takes seconds to describe and to plan for.


def check_count(name: str, values: Floats, most: int = MAX_RINGS) -> None:
    if values.ndim != 1 or not 1 <= len(values) <= most:
        raise ValueError(f"{name} must have one axis, of 1 to {most} entries; got shape {values.shape}")


def check_room(rings: int, pixels: int) -> None:
    """Refuse a long table at once if not even one map on it, in single precision, would fit in memory."""
    if rings > _LONG_TABLE and 4 * pixels > (free := free_host_bytes()):
        raise MemoryError(f"a map on this grid needs at least {4 * pixels} bytes of memory; {free} are free")


def _for_each_ring(name: str, values: Floats, count: int) -> Floats:
    if values.shape not in ((), (1,), (count,), (count, 1)):
        raise ValueError(
            f"{name} must be one number, or one for each of {count} rings; got shape {values.shape}"
        )
    return np.broadcast_to(values.reshape(-1), count).copy()


def _lengths(nphi: Any) -> Floats:
    lengths = real_array("nphi", nphi, "")
    if (wrong := lengths[lengths != lengths.round().clip(1, MAX_GRID_SIDE)]).size:
        raise ValueError(f"nphi must be whole numbers from 1 to {MAX_GRID_SIDE}; got {wrong[0]:g}")
    return lengths


def table(theta: Floats, lengths: Floats, phi0: Floats, weights: Floats | None) -> Floats:
    """Return the rows of a `Tabulated` grid.

    Rings that are mirror images but for rounding become exact ones, which halves their work.
    """
    theta = theta.clip(0, np.pi)
    half_step = np.pi / lengths
    phi0 = np.where(abs(phi0 - half_step) <= _ANGLE_ROUNDING * half_step, half_step, phi0)
    columns = [np.cos(theta), np.sin(theta), lengths, phi0]
    rows = np.column_stack(columns if weights is None else [*columns, weights])
    north, south = np.flatnonzero(theta < np.pi / 2), np.flatnonzero(theta > np.pi / 2)
    if north.size:
        north = north[np.argsort(theta[north], kind="stable")]
        images = np.pi - theta[south]
        nearest = north[np.searchsorted(theta[north], images - _ANGLE_ROUNDING).clip(max=north.size - 1)]
        alike = np.isclose(rows[south, 2:], rows[nearest, 2:], rtol=_WEIGHT_ROUNDING, atol=0).all(axis=1)
        alike &= abs(theta[nearest] - images) <= _ANGLE_ROUNDING
        rows[south[alike]] = rows[nearest[alike]]
        rows[south[alike], 0] *= -1
    return rows


def rings(theta: Any, nphi: Any, phi0: Any = 0.0, weights: Any = None) -> Grid:
    """Return a grid of any rings of equally spaced pixels, in any order.

    Parameters
    ----------
    theta : array
        Each ring's colatitude, from 0 to π radians.
    nphi : int or array
        The pixels in a ring. With one number a map has shape ``(len(theta), nphi)``. With one for each ring
        it is flat, ring after ring.
    phi0 : float or array
        The longitude of a ring's first pixel, in radians.
    weights : float or array, optional
        The weight of one pixel on each ring. `forward` is the weighted sum, so it needs them.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> band = numbasht.grids.rings(np.radians([80, 81, 82]), 360)
    >>> numbasht.inverse(np.ones((8, 15)), 8, sampling=band).shape
    (3, 360)
    """
    theta = np.atleast_1d(real_array("theta", theta))
    check_count("theta", theta)
    check_colatitudes(theta)
    count = len(theta)
    nphi = _lengths(nphi)
    lengths = _for_each_ring("nphi", nphi, count)
    check_room(count, int(lengths.sum()))
    phi0 = _for_each_ring("phi0", real_array("phi0", phi0), count)
    if weights is not None:
        weights = _for_each_ring("weights", real_array("weights", weights, "sr"), count)
        if weights.min() < 0:
            raise ValueError(f"weights must not be negative; got {weights.min()}")
    return Grid._of(Tabulated.of(table(theta, lengths, phi0, weights), flat=nphi.ndim > 0))


def reduced_gaussian(nphi: Any) -> Grid:
    """Return Gauss–Legendre rings of these lengths, from north to south, each starting at longitude 0.

    Maps are flat, as in a GRIB file, whose ``pl`` array is `nphi`. `forward` refuses an L that the rings are
    too few or too short to hold.

    Examples
    --------
    >>> import numbasht
    >>> numbasht.grids.reduced_gaussian([8, 12, 12, 8]).shape
    (40,)
    """
    lengths = _lengths(nphi)
    check_count("nphi", lengths, MAX_GRID_SIDE)
    check_room(len(lengths), int(lengths.sum()))
    cos, sin, weights = gauss_legendre(len(lengths))
    rows = np.column_stack([cos, sin, lengths, np.zeros_like(cos), 2 * np.pi * weights / lengths])
    return Grid._of(Tabulated.of(rows))


def octahedral(N: int) -> Grid:
    """Return the reduced Gaussian grid O\\ *N*, whose ring i from either pole has ``16 + 4 i`` pixels.

    `forward` is exact to rounding for ``L <= N``, and takes up to about ``1.5 N``.

    Examples
    --------
    >>> import numbasht
    >>> numbasht.grids.octahedral(96).shape
    (40320,)
    """
    lengths = 16 + 4 * np.arange(1, integer("N", N, 1, (MAX_GRID_SIDE - 16) // 4) + 1)
    return reduced_gaussian(np.concatenate([lengths, lengths[::-1]]))


def healpix(nside: int, *, nest: bool = False, rings: range | None = None) -> Grid:
    """Return the HEALPix grid, or some of its rings.

    Parameters
    ----------
    nside : int
    nest : bool
        Whether maps are in NESTED order.
    rings : range, optional
        Counted from 0 at the north pole, up to ``4 * nside - 2``. A map then holds only their pixels, in RING
        order.

    Examples
    --------
    >>> import numbasht
    >>> numbasht.grids.healpix(4, rings=range(3)).shape
    (24,)
    """
    problem = make_problem(1, 0, integer("nside", nside, 1, MAX_NSIDE), "healpix", nest=nest)
    whole = problem.grid
    if rings is None:
        return Grid._of(whole, problem.nest)
    all_rings = range(len(whole.lengths))
    if not isinstance(rings, range):
        raise TypeError(f"rings must be a range; got {rings!r}")
    if not rings or rings[0] not in all_rings or rings[-1] not in all_rings:
        raise ValueError(f"rings must be some of {all_rings}; got {rings}")
    if problem.nest:
        raise ValueError("rings needs RING order; got nest=True")
    if rings == all_rings:
        return Grid._of(whole)
    columns = whole.rings.cos, whole.rings.sin, whole.lengths, whole.phi0, whole.quadrature(1).weights
    return Grid._of(Tabulated.of(np.column_stack(columns)[np.array(rings)]))
