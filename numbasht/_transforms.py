"""The one-call functions, with s2fft's signatures."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from numbasht import _arrays, _cache, _selection
from numbasht._layouts import Problem, make_problem
from numbasht._operators.apply import apply
from numbasht._operators.spherical import Sphere, Transform
from numbasht._plan import checked_iterations

_remembered_problem = lru_cache(256, typed=True)(make_problem)


def _problem(L: Any, spin: Any, nside: Any, sampling: Any, reality: Any, L_lower: Any, nest: Any) -> Problem:
    try:
        return _remembered_problem(L, spin, nside, sampling, reality, L_lower=L_lower, nest=nest)
    except TypeError:  # perhaps only unhashable; if not, this gives the message
        return make_problem(L, spin, nside, sampling, reality, L_lower=L_lower, nest=nest)


def transform(
    problem: Problem, name: str, array: Any, kind: str, iterations: int = 0, single: bool | None = None
) -> Any:
    """One of a plan's four linear methods, on the backend that `kind` of method takes for this array."""
    space = problem.maps if name in ("forward", "inverse_adjoint") else problem.coefficients
    if (library := _arrays.device_library(array)) is not None:
        batch = (
            array.size
            if isinstance(getattr(array, "size", None), int)
            else np.prod(library.view(array).shape)
        )
        batch = max(1, int(batch) // space.size)
        ordinal = None if kind == "cpu" else library.ordinal(array)
    else:
        array = array if _arrays.is_tensor(array) else _arrays.host_array(space.name, array)
        batch = max(1, int(np.prod(array.shape)) // space.size)
        stay = kind == "auto" and not _selection.gpu_pays(problem, batch)
        ordinal = None if stay else _selection.choose_ordinal(kind, None)
    config = _selection.default_config(problem, ordinal, batch)
    return _cache.run_cached(
        (problem, ordinal, config),
        lambda: Sphere(problem, _selection.make_backend(ordinal, config)),
        lambda sphere: apply(Transform(sphere, name, iterations), array, single),
    )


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
    kind, problem = _selection.method_kind(method), _problem(L, spin, nside, sampling, reality, L_lower, nest)
    iterations = (3 if method.lower() == "jax_healpy" else 0) if iter is None else iter
    return transform(
        problem, "forward", f, kind, checked_iterations(problem, iterations), _arrays.is_single(dtype)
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
    kind, problem = _selection.method_kind(method), _problem(L, spin, nside, sampling, reality, L_lower, nest)
    return transform(problem, "inverse", flm, kind, 0, _arrays.is_single(dtype))
