"""Rotation of spherical harmonic coefficients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numbasht._arrays.conversion import plain_tensor
from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._arrays.namespace import Array, as_double, constant, indices, namespace
from numbasht._checks import angle as checked_angle
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.dispatch import dispatch
from numbasht._runtime.call import cached_call, constant_when_compiled
from numbasht._s2fft_aliases import generate_rotate_dls, refuse_table

__all__ = ["generate_rotate_dls", "rotate_flms"]


@constant_when_compiled
def _two_parts(split: bool, *angles: Any) -> tuple[float, ...]:
    """Return two numbers for each concrete angle, whose sum is that angle.

    With `split`, single precision holds the first exactly, so that JAX loses no digits without float64.
    """
    parts: tuple[float, ...] = ()
    for angle in angles:
        radians = checked_angle("each angle of rotation", angle)
        low = math.remainder(radians, math.ulp(radians) * 2**29) if split else 0.0
        parts += radians - low, low
    return parts


def _angles_operand(angles: tuple[Any, Any, Any], flm: Any) -> Array:
    """Return the angles as an array of shape (3, 2), which keeps the gradients of JAX's or PyTorch's."""
    xp = namespace(flm)
    is_jax = is_instance(flm, "jax", "Array")
    traceable = [namespace(angle) is xp for angle in angles] if is_jax or is_tensor(flm) else []
    if not any(traceable):
        return np.array(_two_parts(is_jax, *angles)).reshape(3, 2)
    concrete = (0.0 if is_array else angle for angle, is_array in zip(angles, traceable, strict=True))
    operand = constant(_two_parts(is_jax, *concrete), flm)
    places = indices(0, 6, flm)
    for which, angle in enumerate(angles):
        if not traceable[which]:
            continue
        if angle.ndim or has_complex_dtype(angle):
            raise TypeError(f"each angle of rotation must be a real number; got {angle!r}")
        angle = as_double(angle if is_jax else plain_tensor("rotation", angle).to(flm.device))
        # JAX cannot stack a constant with angles that are mapped over an explicitly sharded axis.
        operand = xp.where(places == 2 * which, angle, operand)
    return operand.reshape(3, 2)


def rotate_flms(
    flm: Any, L: int, rotation: Any, dl_array: Any = None, *, layout: str = "2d", method: str = "auto"
) -> Any:
    """Rotate fields on the sphere: ``Σ_n exp(-imα) d^l_mn(β) exp(-inγ) flm[..., l, L - 1 + n]``.

    The field is rotated by γ about z, then by β about y, and then by α about z, all of them fixed axes.

    Parameters
    ----------
    flm : array
        Coefficients of any spin, of shape ``(..., L, 2 L - 1)``. Entries with ``abs(m) > l`` are ignored.
    L : int
        The band limit: degrees run from 0 to ``L - 1``.
    rotation : (float, float, float)
        The Euler angles (α, β, γ), in radians. If `flm` is a JAX or PyTorch array they may be arrays of
        that library too, and can then be traced and differentiated.
    dl_array : None
        It holds s2fft's place for a table of d-matrices. `generate_rotate_dls` returns None for it.
    layout : {"2d", "packed"}
        "packed" takes real fields in healpy's order, ``(..., L (L + 1) / 2)``, for half the work. T, E and B
        all rotate alike. The imaginary parts at m = 0 count as zero.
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
    refuse_table("dl_array", dl_array)
    call = cached_call("rotation", method, L=L, layout=layout)
    return dispatch(call, flm, _angles_operand((alpha, beta, gamma), flm))
