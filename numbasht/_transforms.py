"""`forward` and `inverse`, which transform in one call and have s2fft's signatures."""

from __future__ import annotations

from typing import Any

from numbasht._frameworks.dispatch import dispatch
from numbasht._operators.base import FORWARD, INVERSE
from numbasht._runtime.call import cached_call, call_with
from numbasht.grids import Grid


def _transform(array: Any, method: Any, sampling: Any, nest: Any, **arguments: Any) -> Any:
    """Transform `array` on a named sampling or a `Grid`. The other `arguments` are `Harmonic.checked`'s."""
    if not isinstance(sampling, Grid):
        names = "sampling", "nest", *arguments
        return dispatch(call_with("harmonic", method, names, sampling, nest, *arguments.values()), array)
    grid, positions = sampling._for(array)
    call = cached_call("harmonic", method, grid=grid, nest=sampling._is_nested(nest), **arguments)
    return dispatch(call, array, *positions)


def forward(
    f: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str | Grid = "mw",
    method: str = "auto",
    reality: bool = False,
    precomps: Any = None,
    spmd: bool = False,
    L_lower: int = 0,
    iter: int | None = None,
    *,
    nest: bool = False,
    dtype: Any = None,
    precision: str = "double",
) -> Any:
    """Analyse maps into spherical harmonic coefficients ``flm[..., l, L - 1 + m]``.

    Plans are kept in a cache, so only the first call at a size builds tables.

    Parameters
    ----------
    f : array
        Maps, with any leading batch axes. A DataArray is read by its latitudes and longitudes. UNSEEN pixels
        count as zero, and so do masked ones on HEALPix. On other grids masked pixels are an error.
    L : int
        The band limit: degrees run from 0 to ``L - 1``.
    spin : int
        Of either sign, with ``abs(spin) < L``.
    nside : int, optional
        The HEALPix resolution, which need not be a power of 2. Other samplings ignore it.
    sampling : {"mw", "mwss", "dh", "gl", "healpix"} or Grid
        A name, in any letter case, or one of `numbasht.grids`.
    method : {"auto", "cuda", "cpu"}
        "auto" runs a device array on its own GPU, and a host array on a GPU where one is usable and
        pays. Of s2fft's names, "numpy" is "cpu"; "jax", "torch", "jax_ssht" and "jax_healpy" are "auto";
        and "jax_cuda" takes a usable GPU at any size, and otherwise the CPU. The environment variable
        ``NUMBASHT_METHOD`` replaces any method but "cuda", "cpu" and "numpy".
    reality : bool
        Whether maps are real, which halves the work. It needs spin 0.
    precomps, spmd
        Accepted for s2fft's sake, with no effect.
    L_lower : int
        Degrees below this count as zero.
    iter : int, optional
        Refinements as in healpy, with no effect where the quadrature is exact. The default is 0, or 3 with
        ``method="jax_healpy"``.
    nest : bool
        Whether HEALPix maps are in NESTED order.
    dtype : {float32, float64}, optional
        The result's precision. By default it is single for float32 and complex64 input or with
        ``precision="single"``, and otherwise double.
    precision : {"double", "single"}
        That of the arithmetic, whatever the arrays hold. "single" has a relative error of about 1e-5 or
        less. On most GPUs it is many times as fast.

    Returns
    -------
    array
        The input's kind of array, on the input's device, of shape ``(..., L, 2 L - 1)``.

    Raises
    ------
    ValueError, TypeError
        For a bad argument, which the message names, before any kernel runs.
    MemoryError
        If the transform is too large for its device. The message gives the bytes needed and free.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> flm = numbasht.forward(np.ones(768), 8, nside=8, sampling="healpix", reality=True)
    >>> print(flm.shape, flm[0, 7].real.round(6))
    (8, 15) 3.544908
    """
    if iter is None:
        iter = 3 if isinstance(method, str) and method.lower() == "jax_healpy" else 0
    return _transform(
        f,
        method,
        sampling,
        nest,
        direction=FORWARD,
        iter=iter,
        dtype=dtype,
        L=L,
        spin=spin,
        nside=nside,
        reality=reality,
        L_lower=L_lower,
        precision=precision,
    )


def inverse(
    flm: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str | Grid = "mw",
    method: str = "auto",
    reality: bool = False,
    precomps: Any = None,
    spmd: bool = False,
    L_lower: int = 0,
    *,
    nest: bool = False,
    dtype: Any = None,
    precision: str = "double",
) -> Any:
    """Synthesise maps from spherical harmonic coefficients ``flm[..., l, L - 1 + m]``.

    The other parameters are those of `forward`. Entries with ``abs(m) > l`` or ``l < abs(spin)`` are
    ignored; with `reality`, so are those with m < 0 and the imaginary parts at m = 0.

    Returns
    -------
    array
        The input's kind of array, on the input's device: real with `reality`, and otherwise complex.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> flm = np.zeros((4, 7))
    >>> flm[0, 3] = np.sqrt(4 * np.pi)
    >>> print(numbasht.inverse(flm, 4, nside=1, sampling="healpix", reality=True).round(12))
    [1. 1. 1. 1. 1. 1. 1. 1. 1. 1. 1. 1.]
    """
    return _transform(
        flm,
        method,
        sampling,
        nest,
        direction=INVERSE,
        dtype=dtype,
        L=L,
        spin=spin,
        nside=nside,
        reality=reality,
        L_lower=L_lower,
        precision=precision,
    )
