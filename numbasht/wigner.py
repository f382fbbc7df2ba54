"""Wigner transforms: Fourier analysis on the rotation group, with s2fft's signatures and conventions.

A signal is ``f[..., γ, β, α]``: a map of the sphere in (β, α) for each angle ``γ = 2π g / (2N - 1)``. Its
coefficients are ``flmn[..., N - 1 + n, l, L - 1 + m]``, and

    f = Σ (2l + 1) / (8π²) flmn exp(imα) d^l_mn(β) exp(inγ)
"""

from __future__ import annotations

from typing import Any

from numbasht._frameworks.dispatch import dispatch
from numbasht._operators.base import FORWARD, INVERSE
from numbasht._runtime.call import cached_call

__all__ = [
    "forward",
    "forward_jax",
    "forward_jax_ssht",
    "forward_numpy",
    "forward_torch",
    "inverse",
    "inverse_jax",
    "inverse_jax_ssht",
    "inverse_numpy",
    "inverse_torch",
]


def forward(
    f: Any,
    L: int,
    N: int,
    nside: int | None = None,
    sampling: str = "mw",
    method: str = "auto",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
    *,
    iter: int = 0,
    dtype: Any = None,
    precision: str = "double",
) -> Any:
    """Analyse signals on the rotation group into Wigner coefficients.

    Parameters
    ----------
    f : array
        Of shape ``(..., *so3_samples.f_shape(L, N, sampling, nside))``. UNSEEN samples count as zero, and
        so do masked ones on HEALPix. Elsewhere a mask is an error.
    L : int
        The band limit: degrees run from 0 to ``L - 1``.
    N : int
        The band limit in γ, at most `L`: n runs from ``1 - N`` to ``N - 1``.
    nside : int, optional
        The HEALPix resolution.
    sampling : {"mw", "mwss", "dh", "gl", "healpix"}
    method : {"auto", "cuda", "cpu"}
        As for `numbasht.forward`.
    reality : bool
        Whether signals are real, which nearly halves the work.
    precomps
        s2fft's tables, which are accepted and not used.
    L_lower : int
        Degrees below this count as zero.
    iter : int
        Refinements on HEALPix. On the other samplings the quadrature is exact.
    dtype, precision
        The precision of the result and of the arithmetic, as for `numbasht.forward`.

    Returns
    -------
    array
        The input's kind of array, on the input's device, of shape ``(..., 2N - 1, L, 2L - 1)``.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> flmn = numbasht.wigner.forward(np.ones((3, 4, 7)), L=4, N=2, reality=True)
    >>> print(flmn.shape, (flmn[1, 0, 3].real / np.pi**2).round(12))
    (3, 4, 7) 8.0
    """
    sizes: dict[str, Any] = {"L": L, "N": N, "nside": nside, "sampling": sampling, "L_lower": L_lower}
    number_types = {"reality": reality, "dtype": dtype, "precision": precision}
    return dispatch(cached_call("wigner", method, direction=FORWARD, iter=iter, **sizes | number_types), f)


def inverse(
    flmn: Any,
    L: int,
    N: int,
    nside: int | None = None,
    sampling: str = "mw",
    method: str = "auto",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
    *,
    dtype: Any = None,
    precision: str = "double",
) -> Any:
    """Synthesise signals on the rotation group from Wigner coefficients.

    The other parameters are those of `forward`. Entries with ``abs(m) > l`` or ``abs(n) > l`` are ignored.
    With `reality`, so are those with n < 0, and at n = 0 those with m < 0 and the imaginary parts at m = 0.

    Returns
    -------
    array
        The input's kind of array, on the input's device: real with `reality`, and otherwise complex.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> flmn = np.zeros((3, 4, 7))
    >>> flmn[1, 0, 3] = 8 * np.pi**2
    >>> f = numbasht.wigner.inverse(flmn, L=4, N=2, nside=2, sampling="healpix", reality=True)
    >>> print(f.shape, f[0, 0].round(12))
    (3, 48) 1.0
    """
    sizes: dict[str, Any] = {"L": L, "N": N, "nside": nside, "sampling": sampling, "L_lower": L_lower}
    number_types = {"reality": reality, "dtype": dtype, "precision": precision}
    return dispatch(cached_call("wigner", method, direction=INVERSE, **sizes | number_types), flmn)


def forward_numpy(
    f: Any,
    L: int,
    N: int,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
) -> Any:
    """Call `forward` with ``method="cpu"``."""
    return forward(f, L, N, nside, sampling, "numpy", reality, L_lower=L_lower)


def inverse_numpy(
    flmn: Any,
    L: int,
    N: int,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
) -> Any:
    """Call `inverse` with ``method="cpu"``."""
    return inverse(flmn, L, N, nside, sampling, "numpy", reality, L_lower=L_lower)


def forward_jax(
    f: Any,
    L: int,
    N: int,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
) -> Any:
    """Call `forward` with ``method="auto"``. It has the name `forward_torch` too."""
    return forward(f, L, N, nside, sampling, "jax", reality, L_lower=L_lower)


def inverse_jax(
    flmn: Any,
    L: int,
    N: int,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
) -> Any:
    """Call `inverse` with ``method="auto"``. It has the name `inverse_torch` too."""
    return inverse(flmn, L, N, nside, sampling, "jax", reality, L_lower=L_lower)


def forward_jax_ssht(
    f: Any,
    L: int,
    N: int,
    L_lower: int = 0,
    sampling: str = "mw",
    reality: bool = False,
    _ssht_backend: int = 1,
) -> Any:
    """Call `forward_jax`, with its arguments in another order."""
    return forward_jax(f, L, N, None, sampling, reality, L_lower=L_lower)


def inverse_jax_ssht(
    flmn: Any,
    L: int,
    N: int,
    L_lower: int = 0,
    sampling: str = "mw",
    reality: bool = False,
    _ssht_backend: int = 1,
) -> Any:
    """Call `inverse_jax`, with its arguments in another order."""
    return inverse_jax(flmn, L, N, None, sampling, reality, L_lower=L_lower)


forward_torch, inverse_torch = forward_jax, inverse_jax
