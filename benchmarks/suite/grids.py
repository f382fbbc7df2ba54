"""Scattered points, and parts of the sky."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import numbasht

from .cases import Case, array_module, synchronised
from .transforms import BACKENDS, sized

ACCURACIES = {0: 1e-10, 2: 1e-7}  # by spin
SPREADS = ("lensed", "random", "clustered")


def positions(spread: str, nside: int) -> tuple[Any, Any]:
    """As many as HEALPix has pixels: beside those, anywhere, or all in one square degree."""
    rng, pixels = np.random.default_rng(0), numbasht.grids.healpix(nside)
    first, second = rng.random((2, *pixels.shape))
    if spread == "lensed":
        return (pixels.theta + 1e-3 * (first - 0.5)).clip(0, np.pi), (pixels.phi + 1e-3 * second) % (
            2 * np.pi
        )
    if spread == "random":
        return np.arccos(2 * first - 1), 2 * np.pi * second
    return np.radians(80 + first), np.radians(second)


def calls_at(theta: Any, phi: Any, L: int, spin: int, backend: str) -> dict[str, Callable[[], Any]]:
    xp, epsilon = array_module(backend), ACCURACIES[spin]
    grid, options = (
        numbasht.grids.points(theta, phi, epsilon=epsilon),
        {"method": backend, "layout": "packed"},
    )
    plan, alm = (
        numbasht.Plan(L, spin, sampling=grid, **options),
        Case(L, spin=spin, packed=True).coefficients(xp),
    )
    calls = {
        "inverse": partial(plan.inverse, alm),
        "adjoint": partial(plan.inverse_adjoint, plan.inverse(alm)),
        "evaluate": partial(
            numbasht.evaluate, alm, xp.asarray(theta), xp.asarray(phi), L, spin, epsilon=epsilon, **options
        ),
    }
    return {name: synchronised(call, backend) for name, call in calls.items()}


class Points:
    param_names = ("nside", "spin", "spread", "call", "backend")
    params = (
        sized(32, 512, 2048),
        sized(0, 2),
        sized(*SPREADS),
        ("inverse", "adjoint", "evaluate"),
        BACKENDS,
    )
    timeout = 900

    def setup(self, nside: int, spin: int, spread: str, call: str, backend: str) -> None:
        array_module(backend)
        self.call = calls_at(*positions(spread, nside), 2 * nside, spin, backend)[call]
        self.call()

    def time_points(self, nside: int, spin: int, spread: str, call: str, backend: str) -> None:
        self.call()


class Band:
    """A share of HEALPix's rings, about the equator."""

    param_names = ("nside", "share", "backend")
    params = (sized(32, 512, 2048), sized(0.1, 0.5, 1.0), BACKENDS)
    timeout = 600

    def setup(self, nside: int, share: float, backend: str) -> None:
        left_out = round((1 - share) * 2 * nside)
        grid = numbasht.grids.healpix(nside, rings=range(left_out, 4 * nside - 1 - left_out))
        alm = Case(2 * nside, packed=True).coefficients(array_module(backend))
        plan = numbasht.Plan(2 * nside, sampling=grid, method=backend, layout="packed")
        self.call = synchronised(partial(plan.inverse, alm), backend)
        self.call()

    def time_inverse(self, nside: int, share: float, backend: str) -> None:
        self.call()
