"""Pixel weights and pixel windows: computing them once, and using the weights."""

from __future__ import annotations

from functools import partial

import numpy as np

import numbasht.healpy as hp
from numbasht.healpy import _pixel_weights, _pixel_windows

from .cases import array_module, synchronised
from .transforms import BACKENDS, sized


class PixelWeights:
    param_names = ("nside", "backend")
    params = (sized(32, 64, 128, 512, 2048), BACKENDS)
    timeout = 600

    def setup(self, nside: int, backend: str) -> None:
        xp = array_module(backend)
        _pixel_weights.computed(min(nside, 65), backend)  # loads the kernels
        self.alm = xp.asarray(hp.synalm(np.ones(3 * nside // 2 + 1), rng=0))
        sky = hp.alm2map(self.alm, nside, method=backend)
        self.analyse = partial(hp.map2alm, sky, 3 * nside // 2, use_pixel_weights=True, method=backend)
        self.call = synchronised(self.analyse, backend)
        self.call()

    def time_computing(self, nside: int, backend: str) -> None:
        _pixel_weights.computed(nside, backend)

    def time_map2alm(self, nside: int, backend: str) -> None:
        self.call()

    def track_error(self, nside: int, backend: str) -> float:
        return float((abs(self.analyse() - self.alm) ** 2).sum() / (abs(self.alm) ** 2).sum()) ** 0.5


class PixelWindows:
    param_names = ("nside",)
    params = (sized(32, 2048),)

    def time_computing(self, nside: int) -> None:
        _pixel_windows._moments(nside)
