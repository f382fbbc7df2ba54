"""Other libraries doing a case's work, each with its own layout, and with numbasht's number of threads."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from numbasht._threads import num_threads

from .cases import Case

Calls = dict[str, Callable[[], Any]]


def _packed(case: Case) -> Any:
    return np.atleast_2d(replace(case, packed=True, batch=1).coefficients())


def _for_each_map(case: Case, calls: Calls) -> Calls:
    return {name: lambda call=call: [call() for _ in range(case.batch)] for name, call in calls.items()}


def ducc0(case: Case) -> Calls | None:
    """On HEALPix its "forward" is the plain adjoint."""
    from ducc0 import healpix, sht

    if case.iter:
        return None
    options = {"lmax": case.L - 1, "spin": case.spin, "nthreads": num_threads()}
    if case.nside:
        options |= healpix.Healpix_Base(case.nside, "RING").sht_info()
        inverse, forward = partial(sht.synthesis, **options), partial(sht.adjoint_synthesis, **options)
    else:
        options["geometry"] = case.sampling.upper()
        ntheta, nphi = case.shape or (case.L, 2 * case.L - 1)
        inverse = partial(sht.synthesis_2d, ntheta=ntheta, nphi=nphi, **options)
        forward = partial(sht.analysis_2d, **options)
    synthesis = partial(inverse, alm=_packed(case))
    return _for_each_map(case, {"inverse": synthesis, "forward": partial(forward, map=synthesis())})


def healpy(case: Case) -> Calls | None:
    """It takes its threads from OMP_NUM_THREADS."""
    import healpy

    if not case.nside or (case.spin and case.iter):
        return None
    alm, lmax = _packed(case).astype(complex), case.L - 1
    maps = np.random.default_rng(0).standard_normal((len(alm), 12 * case.nside**2))
    if case.spin:
        inverse = partial(healpy.alm2map_spin, list(alm), case.nside, case.spin, lmax)
        forward = partial(healpy.map2alm_spin, list(maps), case.spin, lmax)
    else:
        inverse = partial(healpy.alm2map, alm[0], case.nside, lmax)
        forward = partial(healpy.map2alm, maps[0], lmax, iter=case.iter)
    return _for_each_map(case, {"inverse": inverse, "forward": forward})


def s2fft(case: Case) -> Calls | None:
    """On JAX's default device. It compiles for each size, a minute at nside 256, so those are left out."""
    if case.shape or case.single or case.batch > 1 or (case.nside or 0) > 64 or case.L > 256:
        return None
    import jax

    jax.config.update("jax_enable_x64", True)
    import s2fft

    case = replace(case, packed=False)
    options = {name: value for name, value in case.arguments.items() if name != "precision"} | {
        "method": "jax"
    }
    flm = jax.numpy.asarray(case.coefficients())
    f = s2fft.inverse(flm, **options)
    return {
        "inverse": lambda: s2fft.inverse(flm, **options).block_until_ready(),
        "forward": lambda: s2fft.forward(f, iter=case.iter, **options).block_until_ready(),
    }


PEERS = {peer.__name__: peer for peer in (ducc0, healpy, s2fft)}


def installed() -> list[str]:
    return [name for name in PEERS if importlib.util.find_spec(name)]
