"""Fits on HEALPix: Wiener filters of a masked survey, and plain least squares."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import numbasht
import numbasht.healpy as hp

from .cases import array_module, synchronised
from .transforms import BACKENDS, sized

# The spin, B's prior over E's, and the part of the sky that is seen.
SURVEYS = {
    "cut sky": (0, 1, "galaxy"),
    "patch": (0, 1, "patch"),
    "no holes": (0, 1, "whole"),
    "Q and U": (2, 1, "galaxy"),
    "Q and U, weak B": (2, 0.01, "galaxy"),
}


def survey_weights(nside: int, sky: str) -> Any:
    """The depth is uneven, and all but the whole sky have nside / 2 holes of a few pixels' radius."""
    grid, rng = numbasht.grids.healpix(nside), np.random.default_rng(1)
    theta, phi = grid.theta, grid.phi
    x, y, z = np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)
    depth = 1 / np.sqrt(1.002 - (0.5 * y + 0.866 * z) ** 2)
    if sky == "whole":
        return depth**2 / np.mean(depth**2) * 4 * np.pi / z.size
    galaxy = 0.15 + 0.2 * np.clip(x, 0, 1) ** 2 + 0.05 * np.sin(7 * phi)
    seen = (z > 0.6) & (x > -0.3) if sky == "patch" else abs(z) > galaxy
    for centre in rng.normal(size=(nside // 2, 3)):
        (a, b, c), radius = centre / np.linalg.norm(centre), rng.uniform(2, 8) / nside
        near = slice(*np.searchsorted(theta, np.arccos(c) + np.array([-radius, radius])))
        seen[near] &= a * x[near] + b * y[near] + c * z[near] < np.cos(radius)
    return seen * depth / depth.mean() * 4 * np.pi / z.size


class WienerFilter:
    param_names = ("survey", "nside", "backend")
    params = (sized(*SURVEYS), sized(64, 128, 256, 512, 1024, 2048), BACKENDS)
    timeout = 1200

    def setup(self, survey: str, nside: int, backend: str) -> None:
        spin, b_over_e, sky = SURVEYS[survey]
        if nside > (2048 if backend == "cuda" else 512) or (nside > 128 and survey != "cut sky"):
            raise NotImplementedError("too slow to be worth it")
        xp, L = array_module(backend), 2 * nside
        l, weights = np.arange(L), survey_weights(nside, sky)
        spectrum = 7 * (L / (l + 1.0)) ** 2 * np.exp(-((l / (0.35 * L)) ** 2))
        prior = np.outer([1, b_over_e], spectrum) if spin else spectrum
        plan = numbasht.Plan(L, spin, nside, "healpix", backend, layout="packed")
        alm = hp.synalm([*prior, None] if spin else prior, new=True, rng=hp.Key(1))
        f = plan.inverse(alm)
        f += np.random.default_rng(0).normal(size=f.shape) / np.sqrt(np.where(weights > 0, weights, 1))
        solve = partial(plan.solve, xp.asarray(f), weights=xp.asarray(weights), prior=prior, tol=1e-6)
        self.call = synchronised(solve, backend)
        self.iterations = self.call().iterations

    def time_filter(self, survey: str, nside: int, backend: str) -> None:
        self.call()

    def track_iterations(self, survey: str, nside: int, backend: str) -> int:
        return self.iterations


class LeastSquares:
    """A fit to noise, with no weights."""

    param_names = ("nside", "L over nside", "backend")
    params = (sized(32, 512, 2048), sized(2.0, 2.5), BACKENDS)
    timeout = 1200

    def setup(self, nside: int, ratio: float, backend: str) -> None:
        f = array_module(backend).asarray(np.random.default_rng(0).normal(size=12 * nside**2))
        plan = numbasht.Plan(int(ratio * nside), 0, nside, "healpix", backend, layout="packed")
        self.call = synchronised(partial(plan.solve, f), backend)
        self.call()

    def time_solve(self, nside: int, ratio: float, backend: str) -> None:
        self.call()
