"""The one-call functions, with s2fft's signatures."""

from __future__ import annotations

from typing import Any

from numbasht._arrays import memory
from numbasht._checks import integer
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.problem import Problem, make_problem
from numbasht._harmonic import Harmonic, checked_iterations
from numbasht._runtime import selection
from numbasht._runtime.call import Call, constant_when_compiled, memoised, remembered


@memoised
def _problem_call(problem: Problem, name: str, kind: str, iterations: int, single: bool | None) -> Call:
    return Call(Harmonic(problem, name, iterations), kind, single)


def transform(
    problem: Problem, name: str, array: Any, kind: str, iterations: int = 0, single: bool | None = None
) -> Any:
    """One of a plan's four linear methods, on the backend that `kind` of method takes for this array."""
    return dispatch(_problem_call(problem, name, kind, iterations, single), array)


@remembered
def _remembered_call(
    name: str, kind: str, iterations: Any, dtype: Any, L_lower: Any, nest: Any, *arguments: Any
) -> Call:
    problem = make_problem(*arguments, L_lower=L_lower, nest=nest)
    return Call(Harmonic(problem, name, integer("iter", iterations, 0)), kind, memory.is_single(dtype))


@constant_when_compiled
def _call(name: str, method: Any, iterations: Any, *arguments: Any) -> Call:
    kind = selection.placement_of(method)
    if iterations is None:
        iterations = 3 if method.lower() == "jax_healpy" else 0
    call = _remembered_call(name, kind, iterations, *arguments)
    if iterations:
        checked_iterations(call.linear.workload[0], iterations)
    return call


def forward(
    f: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    method: str = "auto",
    reality: bool = False,
    precomps: Any = None,
    spmd: bool = False,
    L_lower: int = 0,
    iter: int | None = None,
    *,
    nest: bool = False,
    dtype: Any = None,
) -> Any:
    """Analyse maps into spherical harmonic coefficients ``flm[..., l, L - 1 + m]``.

    Parameters
    ----------
    f : array
        Maps, with any leading batch axes. UNSEEN and masked pixels count as zero.
    L : int
        The band limit: degrees run from 0 to ``L - 1``.
    spin : int
        Of either sign, with ``abs(spin) < L``.
    nside : int, optional
        The HEALPix resolution, which need not be a power of 2.
    sampling : {"mw", "mwss", "dh", "gl", "healpix"}
    method : {"auto", "cuda", "cpu"}
        "auto" runs a device array on its own GPU, and a host array on a GPU where one is usable and
        pays. s2fft's names are accepted too.
    reality : bool
        Whether maps are real, which halves the work. It needs spin 0.
    precomps, spmd
        Accepted for s2fft's sake, with no effect.
    L_lower : int
        Degrees below this count as zero.
    iter : int, optional
        Refinements on HEALPix, as in healpy. The default is 0, or 3 with ``method="jax_healpy"``.
    nest : bool
        Whether HEALPix maps are in NESTED order.
    dtype : {float32, float64}, optional
        The result's precision. By default it is single for float32 and complex64 input, and double for
        all else. Arithmetic is always in float64.

    Returns
    -------
    array
        The input's kind of array, on the input's device, of shape ``(..., L, 2 L - 1)``.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> flm = numbasht.forward(np.ones(768), 8, nside=8, sampling="healpix", reality=True)
    >>> print(flm.shape, flm[0, 7].real.round(6))
    (8, 15) 3.544908
    """
    return dispatch(
        _call("forward", method, iter, dtype, L_lower, nest, L, spin, nside, sampling, reality), f
    )


def inverse(
    flm: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    method: str = "auto",
    reality: bool = False,
    precomps: Any = None,
    spmd: bool = False,
    L_lower: int = 0,
    *,
    nest: bool = False,
    dtype: Any = None,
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
    return dispatch(_call("inverse", method, 0, dtype, L_lower, nest, L, spin, nside, sampling, reality), flm)
