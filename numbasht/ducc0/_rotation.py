"""ducc0's rotation of coefficients, which unlike healpy's leaves its input unchanged."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._checks import angle, integer
from numbasht._frameworks.dispatch import dispatch
from numbasht._runtime.call import cached_call
from numbasht.ducc0._arguments import Values, check_output, source_array, thread_limit
from numbasht.ducc0._layouts import checked_lmax
from numbasht.grids._coordinates import in_units
from numbasht.healpy._coefficients import Triangle


def _size(lmax: int, name: str, mmax: Any) -> int:
    return Triangle(lmax, lmax if mmax is None else integer(name, mmax, 0, lmax)).size


def rotate_alm(
    alm: Any,
    lmax: int,
    psi: float,
    theta: float,
    phi: float,
    nthreads: int = 1,
    *,
    mmax_in: int | None = None,
    mmax_out: int | None = None,
    out: Any = None,
) -> Values:
    """Rotate by `psi` about z, by `theta` about y, and then by `phi` about z, in radians about fixed axes.

    Parameters
    ----------
    alm : complex array
        ``(..., entries)``, in healpy's order. The imaginary parts at m = 0 count as zero.
    mmax_in, mmax_out : int, optional
        The highest order in `alm`, and in the result. Both default to `lmax`.
    out : array, optional
        For the result. It may be `alm`.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> print(numbasht.ducc0.sht.rotate_alm([0, np.sqrt(2), 0], 1, 0, np.pi / 2, 0).real.round(12) + 0)
    [ 0.  0. -1.]
    """
    named = ("phi", phi), ("theta", theta), ("psi", psi)
    angles = np.array([(angle(name, in_units(name, value, "rad")), 0.0) for name, value in named])
    alm = source_array("alm", alm, is_complex=True)
    lmax = checked_lmax(lmax)
    size_in = _size(lmax, "mmax_in", mmax_in)
    size_out = _size(lmax, "mmax_out", mmax_out)
    full_size = _size(lmax, "mmax", lmax)
    if alm.shape[-1:] != (size_in,):
        raise ValueError(f"alm must have shape (..., {size_in}) for this lmax and mmax_in; got {alm.shape}")
    batch = alm.shape[:-1]
    if out is not None:
        check_output("out", out, alm.dtype)
        if out.shape != (*batch, size_out):
            raise ValueError(f"out must have shape {(*batch, size_out)}; got {out.shape}")
    if size_in < full_size:
        alm = np.concatenate([alm, np.zeros((*batch, full_size - size_in), alm.dtype)], axis=-1)
    with thread_limit(nthreads):
        rotated = dispatch(cached_call("rotation", "auto", L=lmax + 1, layout="packed"), alm, angles)
    if out is None:
        return rotated if size_out == full_size else rotated[..., :size_out].copy()
    np.asarray(out)[...] = rotated[..., :size_out]
    return out
