"""Makes a grid of scattered points."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._geometry import samplings
from numbasht._geometry.points import Positions
from numbasht.grids._coordinates import check_colatitudes, real_array
from numbasht.grids._grid import Grid


def common_shape(theta: Any, phi: Any) -> tuple[int, ...]:
    """Return the shape to which the two broadcast, without reading an array that may be traced."""
    shapes = []
    for name, angles in ("theta", theta), ("phi", phi):
        knows_shape = isinstance(angles, float) or hasattr(angles, "shape")
        shapes.append(tuple(np.shape(angles if knows_shape else real_array(name, angles))))
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"phi must have theta's shape, {shapes[0]}; got {shapes[1]}") from None


def points(theta: Any, phi: Any, *, epsilon: float = 1e-10) -> Grid:
    """Return a grid of scattered points, which a plan sorts once. If they change, use `numbasht.evaluate`.

    They have no quadrature, so go from values to coefficients by `Plan.solve` or `Plan.inverse_adjoint`.

    Parameters
    ----------
    theta, phi : array
        Colatitudes from 0 to π, and any longitudes, in radians. They broadcast to the grid's shape, and
        are copied.
    epsilon : float
        Bounds the interpolation's relative L2 error. From 1e-13 to 1e-3; in single precision, anything
        below 1e-5 counts as 1e-5.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> grid = numbasht.grids.points([0.0, 2.0], [0.0, 5.0])
    >>> dipole = np.array([[0, 0, 0], [0, np.sqrt(4 * np.pi / 3), 0]])
    >>> print(numbasht.inverse(dipole, 2, sampling=grid, reality=True).round(8))
    [ 1.         -0.41614684]
    """
    geometry = samplings.points(common_shape(theta, phi) or (1,), 1, epsilon)
    theta = real_array("theta", theta)
    phi = real_array("phi", phi)
    check_colatitudes(theta)
    # Adding zero makes the copy, and leaves no -0.0, so that equal points have equal bytes.
    copies = (np.add(np.broadcast_to(angles, geometry.shape), 0.0, order="C") for angles in (theta, phi))
    return Grid._of(geometry, positions=Positions.of(*copies))
