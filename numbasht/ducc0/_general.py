"""ducc0's transforms at scattered points. The points are sorted in each call, so no cache holds them."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from numbasht._geometry import samplings
from numbasht._geometry.rings import Floats
from numbasht._operators.base import INVERSE, INVERSE_ADJOINT, Direction
from numbasht._threads import num_threads, share
from numbasht.ducc0._arguments import Values, thread_limit
from numbasht.ducc0._layouts import PIECE, whole_array
from numbasht.ducc0._transform import checked_spin, folded, map_side, transform
from numbasht.grids._coordinates import real_array

# numbasht's own epsilon lies between these two.
_FINEST = 1e-13
_COARSEST = 1e-3


def _checked_epsilon(epsilon: Any) -> float:
    if not isinstance(epsilon, numbers.Real):
        raise TypeError(f"epsilon must be a number; got {epsilon!r}")
    if not float(epsilon) > 0:
        raise ValueError(f"epsilon must be positive; got {epsilon}")
    if epsilon < _FINEST:
        raise NotImplementedError(f"epsilon must be at least {_FINEST}; got {epsilon}")
    return min(float(epsilon), _COARSEST)


def _positions(loc: Any) -> tuple[Floats, Floats, Floats | None]:
    """Return contiguous θ and φ, with `folded`'s signs if any point lies beyond a pole.

    Each thread checks a piece as it copies it, while that is in its cache.
    """
    if type(loc) is not np.ndarray or loc.dtype.kind != "f":
        loc = real_array("loc", loc)
    if loc.ndim != 2 or loc.shape[1] != 2:
        raise ValueError(f"loc must have shape (points, 2), for θ and φ; got {loc.shape}")
    theta, phi = np.empty(loc.shape[::-1])
    pieces_beyond_a_pole = []

    def copy_and_check(starts: Iterator[int]) -> None:
        for start in starts:
            piece = slice(start, start + PIECE)
            theta[piece] = loc[piece, 0]
            phi[piece] = loc[piece, 1]
            lowest, highest = theta[piece].min(), theta[piece].max()
            if not np.isfinite([lowest, highest, phi[piece].min(), phi[piece].max()]).all():
                raise ValueError("loc must be finite; got NaN or infinity")
            if lowest < 0 or highest > np.pi:
                pieces_beyond_a_pole.append(piece)

    share(copy_and_check, range(0, len(loc), PIECE), num_threads())
    if not pieces_beyond_a_pole:
        return theta, phi, None
    signs = np.ones(len(loc))
    for piece in pieces_beyond_a_pole:
        theta[piece], phi[piece], signs[piece] = folded(theta[piece], phi[piece])
    return theta, phi, signs


def _transform_at_points(
    direction: Direction,
    alm: Any,
    map: Any,
    spin_and_mode: tuple[int, str],
    orders: tuple[Any, Any, Any, Any],
    nthreads: Any,
    loc: Any,
    epsilon: Any,
) -> Values:
    spin = spin_and_mode[0]
    with thread_limit(nthreads):
        theta, phi, signs = _positions(loc)
        grid = samplings.points(theta.shape, 1, _checked_epsilon(epsilon))
        maps = map_side(spin, whole_array(grid.shape), signs if spin % 2 else None)
        return transform(direction, grid, maps, alm, map, spin_and_mode, orders, (theta, phi))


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
    """Evaluate a field as `synthesis` does, at scattered points.

    The result has the shape ``(..., components, points)``.

    Parameters
    ----------
    loc : array
        ``(points, 2)``: colatitude and longitude, in radians.
    epsilon : float
        Bounds the interpolation's relative L2 error. At least 1e-13.
    sigma_min, sigma_max, verbose
        ducc0's options for tuning and printing, which are accepted and not used.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> dipole, loc = [[0, np.sqrt(4 * np.pi / 3), 0]], [[0.0, 0.0], [2.0, 5.0]]
    >>> f = numbasht.ducc0.sht.synthesis_general(alm=dipole, spin=0, lmax=1, loc=loc, epsilon=1e-8)
    >>> print(f.round(4))
    [[ 1.     -0.4161]]
    """
    orders = lmax, mmax, mstart, lstride
    return _transform_at_points(INVERSE, alm, map, checked_spin(spin, mode), orders, nthreads, loc, epsilon)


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
    """Apply the adjoint of `synthesis_general`, as to the values in a catalogue.

    Examples
    --------
    >>> from numbasht.ducc0 import sht
    >>> alm = sht.adjoint_synthesis_general(map=[[1]], spin=0, lmax=1, loc=[[0, 0]], epsilon=1e-8)
    >>> print(abs(alm).round(4))
    [[0.2821 0.4886 0.    ]]
    """
    orders = lmax, mmax, mstart, lstride
    return _transform_at_points(
        INVERSE_ADJOINT, alm, map, checked_spin(spin, mode), orders, nthreads, loc, epsilon
    )
