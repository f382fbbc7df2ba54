"""Rotation of spherical harmonic coefficients."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.namespace import Array, as_complex, constant, indices, namespace
from numbasht._checks import angle as checked_angle
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.problem import make_problem
from numbasht._operators.rotation import NO_TURN
from numbasht._runtime import selection
from numbasht._runtime.apply import batch_shape
from numbasht._runtime.call import Call, constant_when_compiled, memoised
from numbasht._s2fft_aliases import generate_rotate_dls
from numbasht._so3 import Rotation

__all__ = ["generate_rotate_dls", "rotate_flms"]


@memoised
def _remembered_call(kind: str, L: Any, *angles: float) -> Call:
    """Without angles, the bare quarter turn."""
    problem = make_problem(L)
    return Call(
        Rotation.by_euler_angles(problem, *angles) if angles else Rotation(problem, (NO_TURN, NO_TURN)), kind
    )


@constant_when_compiled
def _call(method: Any, L: Any, *angles: Any) -> Call:
    checked = (checked_angle("each angle of rotation", angle) for angle in angles)
    return _remembered_call(selection.placement_of(method), L, *checked)


def _turned_about_z(flm: Array, angle: Any, quarters: int) -> Array:
    """By `angle` and a number of right angles, which are exact."""
    xp, L = namespace(flm), flm.shape[-2]
    m = np.arange(1 - L, L)
    exact = np.array([1, -1j, -1, 1j])[m * quarters % 4]
    if namespace(angle) is not xp:
        phases = constant(exact * np.exp(-1j * m * checked_angle("each angle of rotation", angle)), flm)
    elif angle.ndim or has_complex_dtype(angle):
        raise TypeError(f"each angle of rotation must be a real number; got {angle!r}")
    else:
        angle = angle.to(flm.device, xp.float64) if memory.is_tensor(angle) else angle.astype(float)
        phases = constant(exact, flm) * xp.exp(-1j * (indices(1 - L, L, flm) * angle))
    turned = flm * phases
    return turned.to(flm.dtype) if memory.is_tensor(flm) else turned.astype(flm.dtype)


def rotate_flms(flm: Any, L: int, rotation: Any, dl_array: Any = None, *, method: str = "auto") -> Any:
    """Rotate fields on the sphere: ``Σ_n exp(-imα) d^l_mn(β) exp(-inγ) flm[..., l, L - 1 + n]``.

    The field turns by γ about z, then by β about y, and then by α about z, all of them fixed axes.

    Parameters
    ----------
    flm : array
        Coefficients of any spin, of shape ``(..., L, 2 L - 1)``. Entries with ``abs(m) > l`` are ignored.
    L : int
        The band limit: degrees run from 0 to ``L - 1``.
    rotation : (float, float, float)
        The Euler angles (α, β, γ), in radians. If `flm` is a JAX or PyTorch array they may be arrays of
        that library too, and can then be traced and differentiated.
    dl_array
        Accepted for s2fft's sake, with no effect.
    method : {"auto", "cuda", "cpu"}
        As for `numbasht.forward`.

    Returns
    -------
    array
        The input's kind of array, on the input's device. It is complex64 for float32 and complex64 input,
        and complex128 for all else.

    Examples
    --------
    A dipole along z, tipped over to lie along x:

    >>> import numpy as np, numbasht
    >>> flm = np.zeros((2, 3))
    >>> flm[1, 1] = np.sqrt(2)
    >>> print(numbasht.rotate_flms(flm, 2, (0, np.pi / 2, 0))[1].real.round(12) + 0)
    [ 1.  0. -1.]
    """
    try:
        alpha, beta, gamma = rotation
    except (TypeError, ValueError):
        raise TypeError(f"rotation must be three angles (alpha, beta, gamma); got {rotation!r}") from None
    tensor_angles = memory.is_tensor(alpha) or memory.is_tensor(beta) or memory.is_tensor(gamma)
    if not (memory.is_instance(flm, "jax", "Array") or (tensor_angles and memory.is_tensor(flm))):
        return dispatch(_call(method, L, alpha, beta, gamma), flm)
    # To these libraries a call's own angles would be constants, compiled in and without a gradient.
    quarter_turn, flm = _call(method, L), as_complex("flm", flm)
    if tuple(flm.shape[-2:]) != (L, 2 * L - 1):  # `torch.compile` cannot look inside a call
        batch_shape(quarter_turn.linear.source, tuple(flm.shape))
    flm = dispatch(quarter_turn, _turned_about_z(flm, gamma, -1))
    flm = dispatch(quarter_turn, _turned_about_z(flm, beta, 0))
    return _turned_about_z(flm, alpha, 1)
