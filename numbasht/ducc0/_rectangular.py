"""ducc0's transforms on its named geometries, whose maps have the axes (θ, φ)."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._checks import MAX_GRID_SIDE, Unsupported, angle, choice, integer, supported
from numbasht._geometry.rectangular import Rectangular
from numbasht._geometry.rings import Floats
from numbasht._geometry.samplings import rectangular
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT, INVERSE, INVERSE_ADJOINT, Direction
from numbasht.ducc0._arguments import Values, ring_factors, source_array, thread_limit
from numbasht.ducc0._layouts import checked_lmax, whole_array
from numbasht.ducc0._transform import checked_spin, map_side, transform
from numbasht.grids._coordinates import in_units

# numbasht's name for each of ducc0's geometries.
_KINDS = {
    "cc": "cc",
    "f1": "f1",
    "mw": "south_pole",
    "mwflip": "north_pole",
    "gl": "gl",
    "dh": "f2_north",
    "f2": "f2",
}


def _grid(geometry: Any, ntheta: Any, nphi: Any, phi0: Any = 0.0) -> Rectangular:
    name = choice("geometry", geometry, tuple(_KINDS))
    ntheta = supported("ntheta", integer("ntheta", ntheta, 2 if name == "cc" else 1), MAX_GRID_SIDE)
    nphi = supported("nphi", integer("nphi", nphi, 1), MAX_GRID_SIDE)
    if ntheta == 1 and name in ("mwflip", "dh"):
        raise NotImplementedError(f"ntheta must be at least 2 for geometry {geometry}; got 1")
    return rectangular(_KINDS[name], (ntheta, nphi), angle("phi0", in_units("phi0", phi0, "rad")))


def _transform_2d(
    direction: Direction,
    alm: Any,
    map: Any,
    spin_and_mode: tuple[int, str],
    orders: tuple[Any, Any, Any, Any],
    nthreads: Any,
    geometry: Any,
    phi0: Any,
    ringfactor: Any,
    sides: tuple[Any, Any] = (None, None),
) -> Values:
    if direction.analyses:
        map = source_array("map", map, is_complex=False)
    if map is not None:
        if len(shape := np.shape(map)) < 3:
            raise ValueError(f"map must have shape (..., components, ntheta, nphi); got {shape}")
        sides = shape[-2] if sides[0] is None else sides[0], shape[-1] if sides[1] is None else sides[1]
    elif sides[0] is None or sides[1] is None:
        raise ValueError("ntheta and nphi must both be given if map is not")
    grid = _grid(geometry, *sides, phi0)
    if direction.weighted and (lmax := checked_lmax(orders[0])) >= grid.band_limit_in_theta:
        # Older releases of ducc0 answer such a call, so `patch` must be able to hand it back.
        raise Unsupported(
            f"lmax must be at most {grid.band_limit_in_theta - 1} to analyse {grid.shape[0]} rings of "
            f"geometry {geometry}; got {lmax}"
        )
    factors = ring_factors(ringfactor, grid.shape[0])
    maps = map_side(spin_and_mode[0], whole_array(grid.shape), None if factors is None else factors[:, None])
    with thread_limit(nthreads):
        return transform(direction, grid, maps, alm, map, spin_and_mode, orders)


def synthesis_2d(
    *,
    alm: Any,
    spin: int,
    lmax: int,
    geometry: str,
    ntheta: int | None = None,
    nphi: int | None = None,
    mmax: int | None = None,
    nthreads: int = 1,
    map: Any = None,
    mode: str = "STANDARD",
    phi0: float = 0.0,
    ringfactor: Any = None,
    mstart: Any = None,
    lstride: int = 1,
) -> Values:
    """Evaluate a field on a named geometry, giving maps of shape ``(..., components, ntheta, nphi)``.

    Parameters
    ----------
    geometry : {"CC", "F1", "MW", "MWflip", "GL", "DH", "F2"}
        Where the rings lie, from north to south.
    ntheta, nphi : int, optional
        By default they are those of `map`.
    phi0 : float
        The longitude of the first column, in radians.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> dipole = [[0, np.sqrt(4 * np.pi / 3), 0]]
    >>> f = numbasht.ducc0.sht.synthesis_2d(alm=dipole, spin=0, lmax=1, geometry="CC", ntheta=4, nphi=3)
    >>> print(f[0, :, 0].round(4))
    [ 1.   0.5 -0.5 -1. ]
    """
    spin_and_mode = checked_spin(spin, mode)
    orders = lmax, mmax, mstart, lstride
    return _transform_2d(
        INVERSE, alm, map, spin_and_mode, orders, nthreads, geometry, phi0, ringfactor, (ntheta, nphi)
    )


def adjoint_synthesis_2d(
    *,
    map: Any,
    spin: int,
    lmax: int,
    geometry: str,
    mmax: int | None = None,
    nthreads: int = 1,
    alm: Any = None,
    mode: str = "STANDARD",
    phi0: float = 0.0,
    ringfactor: Any = None,
    mstart: Any = None,
    lstride: int = 1,
) -> Values:
    """Apply the adjoint of `synthesis_2d`, whose parameters it takes.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> numbasht.ducc0.sht.adjoint_synthesis_2d(map=np.ones((2, 4, 7)), spin=2, lmax=3, geometry="GL").shape
    (2, 10)
    """
    spin_and_mode = checked_spin(spin, mode)
    orders = lmax, mmax, mstart, lstride
    return _transform_2d(
        INVERSE_ADJOINT, alm, map, spin_and_mode, orders, nthreads, geometry, phi0, ringfactor
    )


def analysis_2d(
    *,
    map: Any,
    spin: int,
    lmax: int,
    geometry: str,
    mmax: int | None = None,
    nthreads: int = 1,
    alm: Any = None,
    phi0: float = 0.0,
    ringfactor: Any = None,
    mstart: Any = None,
    lstride: int = 1,
) -> Values:
    """Undo `synthesis_2d`, exactly if ``nphi > 2 * mmax``. `ringfactor` multiplies the map here too.

    It needs ``lmax + 1`` rings, but ``lmax + 2`` on CC, ``2 * lmax + 1`` on F2 and ``2 * lmax + 2`` on DH.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> alm = numbasht.ducc0.sht.analysis_2d(map=np.ones((1, 4, 7)), spin=0, lmax=3, geometry="F1")
    >>> print(alm[0, 0].real.round(4))
    3.5449
    """
    spin_and_mode = checked_spin(spin, "STANDARD")
    orders = lmax, mmax, mstart, lstride
    return _transform_2d(FORWARD, alm, map, spin_and_mode, orders, nthreads, geometry, phi0, ringfactor)


def adjoint_analysis_2d(
    *,
    alm: Any,
    spin: int,
    lmax: int,
    geometry: str,
    ntheta: int | None = None,
    nphi: int | None = None,
    mmax: int | None = None,
    nthreads: int = 1,
    map: Any = None,
    phi0: float = 0.0,
    ringfactor: Any = None,
    mstart: Any = None,
    lstride: int = 1,
) -> Values:
    """Apply the adjoint of `analysis_2d`, with the parameters of `synthesis_2d`.

    Examples
    --------
    >>> from numbasht.ducc0 import sht
    >>> sht.adjoint_analysis_2d(alm=[[1]], spin=0, lmax=0, geometry="GL", ntheta=2, nphi=3).shape
    (1, 2, 3)
    """
    spin_and_mode = checked_spin(spin, "STANDARD")
    orders = lmax, mmax, mstart, lstride
    sides = ntheta, nphi
    return _transform_2d(
        FORWARD_ADJOINT, alm, map, spin_and_mode, orders, nthreads, geometry, phi0, ringfactor, sides
    )


def get_gridweights(geometry: str, ntheta: int) -> Floats:
    """Return each whole ring's quadrature weight. They add up to 4π. MW and MWflip have none.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> print(numbasht.ducc0.sht.get_gridweights("CC", 3) / (2 * np.pi / 3))
    [1. 4. 1.]
    """
    choice("geometry", geometry, ("cc", "f1", "gl", "dh", "f2"))
    return np.array(_grid(geometry, ntheta, 1).weights)
