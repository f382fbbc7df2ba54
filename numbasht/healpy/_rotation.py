"""Rotation of coefficients: `rotate_alm`, and the parts of it that `Rotator` uses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbasht._arrays.conversion import host_array
from numbasht._arrays.memory import is_cupy, is_tensor
from numbasht._arrays.namespace import Array
from numbasht._checks import choice, has_complex_dtype
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.problem import PRECISIONS, in_single
from numbasht._runtime.call import DTYPES, cached_call
from numbasht._runtime.selection import METHODS
from numbasht.healpy._coefficients import Triangle, as_given, can_overwrite, read_alms, write_back
from numbasht.healpy._inputs import as_array, is_nested, real
from numbasht.kernels.angles import in_two_singles

_ORTHOGONALITY_TOLERANCE = 2e-3  # This accepts a matrix that was printed with three decimals.


def _check_writable(alm: Any) -> None:
    """Raise unless `alm` can hold its own rotation, since `rotate_alm` returns nothing."""
    if is_nested(alm):
        for item in alm:
            _check_writable(item)
    elif not (isinstance(alm, np.ndarray) or is_tensor(alm) or is_cupy(alm)):
        raise TypeError(
            f"alm is rotated in place, so it must be a NumPy, CuPy or PyTorch array, or a list of them; got "
            f"{type(alm).__name__}. numbasht.rotate_flms(..., layout='packed') returns a new array"
        )
    elif not has_complex_dtype(alm):
        raise TypeError(f"alm is rotated in place, so it must be complex; got dtype {alm.dtype}")
    elif isinstance(alm, np.ndarray) and not alm.flags.writeable:
        raise ValueError("alm is rotated in place, so it must be writable; got a read-only array")


def euler_angles(matrix: Any) -> tuple[float, float, float]:
    """Return (phi, theta, psi) of the rotation matrix ``Rz(phi) Ry(theta) Rz(psi)``."""
    r = host_array("matrix", as_array("matrix", matrix))
    if r.shape != (3, 3) or r.dtype.kind == "c":
        raise ValueError(f"matrix must be real with shape (3, 3); got dtype {r.dtype} and shape {r.shape}")
    r = r.astype(float)
    is_orthogonal = np.isfinite(r).all() and np.abs(r @ r.T - np.eye(3)).max() < _ORTHOGONALITY_TOLERANCE
    if not (is_orthogonal and np.linalg.det(r) > 0):
        raise ValueError(f"matrix must be a rotation, orthogonal with determinant 1; got {r.tolist()}")
    phi = math.atan2(r[1, 2], r[0, 2])
    theta = math.atan2(math.hypot(r[0, 2], r[1, 2]), r[2, 2])
    # Near theta = 0 only phi + psi is well defined, and near π only phi - psi. So psi comes from those.
    if r[2, 2] >= 0:
        return phi, theta, math.atan2(r[1, 0] - r[0, 1], r[0, 0] + r[1, 1]) - phi
    return phi, theta, phi - math.atan2(-r[1, 0] - r[0, 1], r[1, 1] - r[0, 0])


def prepare_rotation(
    triangle: Triangle, angles: tuple[float, float, float], method: Any, single: bool, in_place: bool = False
) -> Callable[[Array], Array]:
    """Check a rotation by (phi, theta, psi), and return the function that applies it to coefficients."""
    lmax, mmax = triangle
    if mmax != lmax:
        raise ValueError(f"mmax must equal lmax={lmax}, as a rotation mixes all orders; got {mmax}")
    # The kernel reads each angle as the sum of two numbers, so that single precision loses none of it.
    if single:
        reduced = [math.atan2(math.sin(angle), math.cos(angle)) for angle in angles]
        angle_parts = np.array([in_two_singles(angle) for angle in reduced], np.float32)
    else:
        angle_parts = np.array([(angle, 0.0) for angle in angles])
    call = cached_call(
        "rotation",
        choice("method", method, METHODS),
        L=lmax + 1,
        layout="packed",
        dtype=DTYPES[single],
        precision=PRECISIONS[single],
        in_place=in_place,
    )
    return lambda fields: dispatch(call, fields, angle_parts, into=fields if in_place else None)


def rotate_alm(
    alm: Any,
    psi: float = 0.0,
    theta: float = 0.0,
    phi: float = 0.0,
    matrix: Any = None,
    lmax: int | None = None,
    mmax: int | None = None,
    *,
    method: str = "auto",
    precision: str = "double",
) -> None:
    """Rotate coefficients in place: by `psi` about z, by `theta` about y, and then by `phi` about z.

    Parameters
    ----------
    alm : complex array or list of them
        ``(..., nalm)``. T, E and B all rotate alike, and those in a list may differ in lmax. The imaginary
        parts at m = 0 count as zero. A JAX array cannot be changed, and is a TypeError.
    psi, theta, phi : float
        In radians, about fixed axes.
    matrix : array of shape (3, 3), optional
        The rotation ``Rz(phi) Ry(theta) Rz(psi)``, which replaces the angles. It needs three decimals.
    lmax, mmax : int, optional
        They describe `alm`. A rotation mixes all orders, so `mmax` must equal `lmax`.
    method : {"auto", "cuda", "cpu"}
        As for `numbasht.forward`.
    precision : {"double", "single"}
        That of the arithmetic. `alm` keeps its dtype.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> alm = np.array([0, np.sqrt(2), 0], complex)
    >>> hp.rotate_alm(alm, theta=np.pi / 2)
    >>> print(alm.real.round(12) + 0)
    [ 0.  0. -1.]
    """
    if matrix is None:
        angles = real("phi", phi, "rad"), real("theta", theta, "rad"), real("psi", psi, "rad")
    else:
        angles = euler_angles(matrix)
    _check_writable(alm)
    fields, triangle, given_as = read_alms("alm", alm, lmax, mmax)
    single = in_single(precision)
    in_place = can_overwrite(alm, fields, single)
    rotated = prepare_rotation(triangle, angles, method, single, in_place)(fields)
    if not in_place:
        write_back(alm, as_given(rotated, given_as))


def rotated_copy(alm: Any, matrix: Any, lmax: Any, mmax: Any, method: Any, precision: Any) -> Any:
    """Return rotated coefficients. A list gives a list, and NumPy's subclasses keep their unit or mask."""
    if is_nested(alm):
        return [rotated_copy(item, matrix, lmax, mmax, method, precision) for item in alm]
    single = in_single(precision)
    if isinstance(alm, np.ndarray) and type(alm) is not np.ndarray:
        copy = alm.astype(np.complex64 if single else np.complex128)
        rotate_alm(copy, matrix=matrix, lmax=lmax, mmax=mmax, method=method, precision=precision)
        return copy
    fields, triangle, given_as = read_alms("alm", alm, lmax, mmax)
    rotate = prepare_rotation(triangle, euler_angles(matrix), method, single)
    return as_given(rotate(fields), given_as)
