"""Transforms at scattered points. They are sorted in each call, so no cache holds them."""

from __future__ import annotations

import numbers
from typing import Any

from numbasht._geometry import samplings
from numbasht._operators.base import INVERSE, INVERSE_ADJOINT
from numbasht.ducc0._arguments import Values
from numbasht.ducc0._layouts import Layout
from numbasht.ducc0._transform import Pixels, checked_spin, folded, transform
from numbasht.grids._coordinates import real_array

_FINEST, _COARSEST = 1e-13, 1e-3  # the range of numbasht's own epsilon


def _pixels(loc: Any, epsilon: Any, spin: int) -> Pixels:
    loc = real_array("loc", loc, order="F")
    if loc.ndim != 2 or loc.shape[1] != 2:
        raise ValueError(f"loc must have shape (points, 2), for θ and φ; got {loc.shape}")
    if not isinstance(epsilon, numbers.Real):
        raise TypeError(f"epsilon must be a number; got {epsilon!r}")
    if not float(epsilon) > 0:
        raise ValueError(f"epsilon must be positive; got {epsilon}")
    if epsilon < _FINEST:
        raise NotImplementedError(f"epsilon must be at least {_FINEST}; got {epsilon}")
    grid = samplings.points(loc.shape[:1], 1, min(float(epsilon), _COARSEST))
    theta, phi, signs = folded(*loc.T)
    return Pixels(grid, Layout(grid.shape), signs if spin % 2 else None, (theta, phi))


def synthesis_general(
    *,
    alm: Any,
    spin: int,
    lmax: int,
    loc: Any,
    epsilon: float,
    mstart: Any = None,
    lstride: int = 1,
    mmax: int | None = None,
    nthreads: int = 1,
    map: Any = None,
    sigma_min: float = 1.1,
    sigma_max: float = 2.6,
    mode: str = "STANDARD",
    verbose: bool = False,
) -> Values:
    """`synthesis` at scattered points, giving values of shape ``(..., components, points)``.

    Parameters
    ----------
    loc : array
        ``(points, 2)``: colatitude and longitude, in radians.
    epsilon : float
        Bounds the interpolation's relative L2 error. At least 1e-13.
    sigma_min, sigma_max, verbose
        Have no effect.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> dipole, loc = [[0, np.sqrt(4 * np.pi / 3), 0]], [[0.0, 0.0], [2.0, 5.0]]
    >>> f = numbasht.ducc0.sht.synthesis_general(alm=dipole, spin=0, lmax=1, loc=loc, epsilon=1e-8)
    >>> print(f.round(4))
    [[ 1.     -0.4161]]
    """
    field, orders = checked_spin(spin, mode), (lmax, mmax, mstart, lstride)
    return transform(INVERSE, _pixels(loc, epsilon, field[0]), alm, map, field, orders, nthreads)


def adjoint_synthesis_general(
    *,
    map: Any,
    spin: int,
    lmax: int,
    loc: Any,
    epsilon: float,
    mstart: Any = None,
    lstride: int = 1,
    mmax: int | None = None,
    nthreads: int = 1,
    alm: Any = None,
    sigma_min: float = 1.1,
    sigma_max: float = 2.6,
    mode: str = "STANDARD",
    verbose: bool = False,
) -> Values:
    """`adjoint_synthesis` for the points of `synthesis_general`, such as a catalogue's.

    Examples
    --------
    >>> from numbasht.ducc0 import sht
    >>> alm = sht.adjoint_synthesis_general(map=[[1]], spin=0, lmax=1, loc=[[0, 0]], epsilon=1e-8)
    >>> print(abs(alm).round(4))
    [[0.2821 0.4886 0.    ]]
    """
    field, orders = checked_spin(spin, mode), (lmax, mmax, mstart, lstride)
    return transform(INVERSE_ADJOINT, _pixels(loc, epsilon, field[0]), alm, map, field, orders, nthreads)
