"""`coupling_matrix`, which says how a mask mixes the degrees of a sky's spectrum."""

from __future__ import annotations

from typing import Any

from numbasht._arrays.conversion import as_supported_array
from numbasht._arrays.memory import device_library
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.dispatch import dispatch
from numbasht._runtime.call import cached_call


def coupling_matrix(mask_cl: Any, L: int, spins: tuple[int, int] = (0, 0)) -> Any:
    """Return the matrix M for which ``M @ C`` is the expected spectrum of a masked sky whose own is C.

    It is computed on the CPU, in O(L²) operations and in double precision.

    Parameters
    ----------
    mask_cl : array, shape (..., degrees)
        The mask's spectrum, or the cross spectrum of two fields' masks, on the host. It runs from degree 0
        to at least ``2 L - 2``, though a constant mask needs only degree 0. On HEALPix, take
        ``anafast(mask, lmax=2 * L - 2, iter=0)``: M is then exact for masked maps analysed with ``iter=0``.
    L : int
        The band limit: degrees run from 0 to ``L - 1``.
    spins : (int, int)
        Those of the two fields, in either order and from 0 to ``L - 1``: (0, 0) for TT, (0, 2) for TE and
        TB, and (2, 2) for EE, BB and EB.

    Returns
    -------
    array
        The input's kind of array, in single precision only if that was. Its shape is ``(..., L, L)``, or
        ``(..., 2, L, L)`` if neither spin is 0. Then the masked EE is ``M[0] @ EE + M[1] @ BB``, and the
        masked BB is ``M[0] @ BB + M[1] @ EE``. Rows and columns below the larger spin are zero.

    Examples
    --------
    A mask that is 1 everywhere couples nothing:

    >>> import numpy as np, numbasht
    >>> print(numbasht.coupling_matrix([4 * np.pi], 3).round(12) + 0)
    [[1. 0. 0.]
     [0. 1. 0.]
     [0. 0. 1.]]
    """
    try:
        s, t = spins
    except (TypeError, ValueError):
        raise TypeError(f"spins must be two integers, such as (0, 2); got {spins!r}") from None
    mask_cl = as_supported_array("mask_cl", mask_cl)
    if device_library(mask_cl):
        raise ValueError("mask_cl must be a host array, as coupling matrices are computed on the CPU")
    if has_complex_dtype(mask_cl):
        raise TypeError(f"mask_cl must be a real spectrum; got dtype {mask_cl.dtype}")
    if not mask_cl.ndim or not mask_cl.shape[-1]:
        raise ValueError(f"mask_cl must have a last axis of degrees; got shape {tuple(mask_cl.shape)}")
    degrees = mask_cl.shape[-1]
    call = cached_call("coupling", "cpu", L=L, degrees=degrees, s=s, t=t)
    if 1 < degrees < 2 * L - 1:
        raise ValueError(
            f"mask_cl must reach degree 2 L - 2 = {2 * L - 2}, as all of those couple the sky's degrees; it "
            f"ends at {degrees - 1}. Take anafast(mask, lmax={2 * L - 2}, iter=0), or pad mask_cl with zeros "
            "if the mask has no power there"
        )
    return dispatch(call, mask_cl)


coupling_matrix.__module__ = "numbasht"  # Pickles name this public path.
