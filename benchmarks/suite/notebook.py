"""The calls of a notebook: `numbasht.healpy` on NumPy arrays and on device arrays."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import numbasht

from .cases import array_module, imported, synchronised
from .transforms import sized

# The backend, and whether the arrays are on its device.
PLACES = {"cpu": ("cpu", False), "NumPy on a GPU": ("cuda", False), "CuPy": ("cuda", True)}
CALLS = [
    "alm2map",
    "map2alm",
    "alm2map TEB",
    "anafast IQU",
    "smoothing IQU",
    "almxfl",
    "alm2cl TEB",
    "synfast IQU",
]


def notebook_call(
    name: str, nside: int, xp: Any, hp: Any = numbasht.healpy, **method: str
) -> Callable[[], Any]:
    """At lmax 2 nside - 1, with no iterations, on an input that numbasht did not allocate."""
    lmax, (function, _, fields) = 2 * nside - 1, name.partition(" ")
    leading, call, rng = (3,) if fields else (), getattr(hp, function), np.random.default_rng(0)
    if function == "synfast":
        cls = xp.asarray(np.outer([2, 1, 1, 0.5], 1 / np.arange(1, lmax + 2)))
        return partial(call, cls, nside, new=True, **method, **({"rng": hp.Key(0)} if method else {}))
    if function in ("map2alm", "anafast", "smoothing"):
        beam = {"fwhm": 2 / nside} if function == "smoothing" else {}
        return partial(
            call, xp.asarray(rng.random((*leading, 12 * nside**2))), lmax=lmax, iter=0, **beam, **method
        )
    alms = xp.asarray(rng.random((*leading, (lmax + 1) * (lmax + 2))).view(complex))
    if function == "alm2map":
        return partial(call, alms, nside, fwhm=2 / nside * bool(fields), **method)
    return partial(call, alms, rng.random(lmax + 1)) if function == "almxfl" else partial(call, alms)


def timed_call(name: str, nside: int, place: str) -> Callable[[], Any]:
    backend, on_device = PLACES[place]
    xp = array_module(backend)
    return synchronised(notebook_call(name, nside, xp if on_device else np, method=backend), backend)


class Notebook:
    param_names = ("call", "nside", "arrays")
    params = (CALLS, sized(64, 256, 2048), sized(*PLACES))
    timeout = 600

    def setup(self, name: str, nside: int, place: str) -> None:
        if place == "cpu" and nside > 1024:
            raise NotImplementedError("minutes on a small machine")
        self.call = timed_call(name, nside, place)
        self.call()
        self.call()

    def time_call(self, name: str, nside: int, place: str) -> None:
        self.call()


class HealpysDefaults:
    """The calls as most people type them, which have lmax = 3 nside - 1 and three iterations."""

    param_names = ("call", "nside", "arrays")
    params = (
        ["map2alm", "anafast IQU", "smoothing IQU"],
        sized(64, 512, 1024, 2048),
        sized("cpu", "CuPy", "healpy"),
    )
    timeout = 600

    def setup(self, name: str, nside: int, place: str) -> None:
        if place != "CuPy" and nside > 1024 and (os.cpu_count() or 1) < 16:
            raise NotImplementedError("minutes on a small machine")
        backend = "cuda" if place == "CuPy" else "cpu"
        function, _, fields = name.partition(" ")
        shape = (3, 12 * nside**2) if fields else 12 * nside**2
        maps = array_module(backend).random.default_rng(0).standard_normal(shape)
        beam = {"fwhm": 2 / nside} if function == "smoothing" else {}
        if place == "healpy":
            call = partial(getattr(imported("healpy"), function), maps, **beam)
        else:
            call = partial(getattr(numbasht.healpy, function), maps, method=backend, **beam)
        self.call = synchronised(call, backend)
        self.call()
        self.call()

    def time_call(self, name: str, nside: int, place: str) -> None:
        self.call()
