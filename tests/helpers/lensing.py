"""Lensing by direct sums and Rodrigues' rotations. It shares no formula with numbasht's kernels."""

import math

import numpy as np
from scipy.spatial.transform import Rotation

from tests.helpers.direct_sums import harmonics
from tests.helpers.references import to_2d


def field_at(alms, spin, theta, phi):
    """T for one set of packed coefficients at spin 0. Otherwise Q + iU, for E and any B."""
    L = math.isqrt(2 * alms.shape[-1])
    flm = sum(factor * to_2d(alm, L) for alm, factor in zip(alms, (-1, -1j) if spin else [1], strict=False))
    orders = np.arange(1 - L, L)
    modes = sum(row * values for row, values in zip(flm, harmonics(L, orders, spin, theta), strict=True))
    return (modes.astype(complex) * np.exp(1j * np.outer(phi, orders))).sum(axis=1)


def frame(theta, phi):
    """The unit vectors outward, south and east, as [vector, point, axis]."""
    cos, sin, x, y = np.cos(theta), np.sin(theta), np.cos(phi), np.sin(phi)
    return np.array([[sin * x, sin * y, cos], [cos * x, cos * y, -sin], [-y, x, 0 * x]]).transpose(0, 2, 1)


def lensed(alm, dlm, grid):
    """[field, *grid.shape], for `alm` and `dlm` that have an axis of fields."""
    theta, phi = (np.broadcast_to(angles, grid.shape).ravel() for angles in (grid.theta, grid.phi))
    outward, south, east = frame(theta, phi)
    deflection = field_at(dlm, 1, theta, phi)[:, None]
    along_geodesic = Rotation.from_rotvec(np.cross(outward, deflection.real * south + deflection.imag * east))
    x, y, z = along_geodesic.apply(outward).T
    theta, phi = np.arctan2(np.hypot(x, y), z), np.arctan2(y, x)

    maps = [field_at(alm[:1], 0, theta, phi).real] if len(alm) != 2 else []
    if len(alm) > 1:
        _, far_south, far_east = frame(theta, phi)
        carried = along_geodesic.apply(south) + 1j * along_geodesic.apply(east)
        phase = (carried * (far_south - 1j * far_east)).sum(axis=1) / 2
        polarisation = field_at(alm[-2:], 2, theta, phi) * phase**2
        maps += polarisation.real, polarisation.imag
    return np.reshape(maps, (len(alm), *grid.shape))
