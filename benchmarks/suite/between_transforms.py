"""The steps between transforms: HEALPix's pixel functions beside healpy's, and lensing beside lenspyx."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import numbasht
import numbasht.healpy as hp
from numbasht._threads import num_threads

from .cases import array_module, imported, synchronised
from .transforms import sized


class PixelFunctions:
    """Every pixel's index, a whole map, or as many random directions as pixels, but 10⁸ at nside 2048."""

    param_names = ("function", "nside", "backend")
    params = (
        sized(
            *("ang2pix", "vec2pix", "pix2ang", "pix2vec", "ring2nest", "nest2ring"),
            *("get_interp_weights", "get_interp_val", "reorder", "ud_grade", "rotate_map_pixel"),
        ),
        sized(32, 512, 2048),
        sized("cpu", "cuda", "healpy"),
    )
    timeout = 600

    def setup(self, function: str, nside: int, backend: str) -> None:
        library = imported("healpy") if backend == "healpy" else hp
        device = "cuda" if backend == "cuda" else "cpu"
        xp = array_module(device)
        rng = xp.random.default_rng(0)
        pixels = 12 * nside**2
        points = 10**8 if nside == 2048 else pixels

        def directions() -> tuple[Any, Any]:
            return xp.arccos(2 * rng.random(points) - 1), 2 * np.pi * rng.random(points)

        if function in ("ang2pix", "get_interp_weights"):
            call = partial(getattr(library, function), nside, *directions())
        elif function == "vec2pix":
            call = partial(library.vec2pix, nside, *rng.standard_normal((3, points)))
        elif function == "get_interp_val":
            call = partial(library.get_interp_val, rng.random(pixels), *directions())
        elif function == "reorder":
            call = partial(library.reorder, rng.random(pixels), r2n=True)
        elif function == "ud_grade":
            call = partial(library.ud_grade, rng.random(pixels), nside // 4)
        elif function == "rotate_map_pixel":
            call = partial(library.Rotator(coord="GC").rotate_map_pixel, rng.random(pixels))
        else:
            call = partial(getattr(library, function), nside, xp.arange(pixels))
        self.call = synchronised(call, device)
        self.call()

    def time_call(self, function: str, nside: int, backend: str) -> None:
        self.call()


class Lensing:
    """T, Q and U at lmax = 2 nside - 1 and epsilon = 1e-7, with deflections of a few arcminutes."""

    param_names = ("nside", "backend")
    params = (sized(64, 512, 2048), sized("cpu", "cuda", "cuda from NumPy", "lenspyx"))
    timeout = 600

    def setup(self, nside: int, backend: str) -> None:
        device = "cuda" if backend.startswith("cuda") else "cpu"
        xp = array_module(device)
        ell = np.arange(2 * nside)
        alm = np.array([hp.synalm(1.0 * (ell >= 2), rng=seed) for seed in range(3)])
        dlm = hp.synalm(3e-7 * (ell >= 1) / (10.0 + ell) ** 2, rng=3)
        if backend == "lenspyx":
            geometry = "healpix", {"nside": nside}
            call = partial(imported("lenspyx").alm2lenmap, alm, dlm, geometry, nthreads=num_threads())
        else:
            arrays = map(xp.asarray, (alm, dlm)) if backend == "cuda" else (alm, dlm)
            call = partial(numbasht.lens, *arrays, numbasht.grids.healpix(nside), method=device)
        self.call = synchronised(call, device)
        self.call()

    def time_lens(self, nside: int, backend: str) -> None:
        self.call()
