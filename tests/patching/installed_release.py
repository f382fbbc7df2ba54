"""Compare the importable release of each named library with itself under `patch`, and print that as JSON.

    python -m tests.patching.installed_release healpy s2fft

A call that the release itself refuses is left out. The inputs are noise, on which conventions show.
"""

import json
import sys
import warnings
from functools import partial
from importlib import import_module
from itertools import product
from unittest import mock

import numpy as np

import numbasht
from numbasht._patching import ducc0_transforms
from tests.helpers.references import error, random_alm, random_flm


def healpy_calls(hp, rng):
    sky, alm = rng.normal(size=(3, 192)), random_alm(rng, 9, batch=(3,))
    cls = np.array([[3.0], [2.0], [1.0], [0.5]]) / np.arange(1, 10)

    def seeded(function, *args, **options):
        np.random.seed(1)  # noqa: NPY002
        return function(*args, **options)

    def rotated():
        hp.rotate_alm(result := alm[0].copy(), 0.1, 0.2, 0.3)
        return result

    # Under the patch, smaller calls of the pixel functions stay with healpy.
    pixels = np.arange(12 * 128**2)
    fine = rng.normal(size=pixels.size)
    holed = np.where(fine > 1, hp.UNSEEN, fine)
    theta, phi = rng.uniform(0, [np.pi, 2 * np.pi], (100_000, 2)).T

    return {
        "ang2pix": lambda: hp.ang2pix(128, theta, phi, True),
        "pix2ang": lambda: hp.pix2ang(128, pixels, lonlat=True),
        "vec2pix": lambda: hp.vec2pix(128, *hp.ang2vec(theta, phi).T),
        "pix2vec": lambda: hp.pix2vec(128, pixels, True),
        "ring2nest": lambda: hp.ring2nest(128, pixels),
        "nest2ring": lambda: hp.nest2ring(128, pixels),
        "reorder": lambda: hp.reorder(fine, r2n=True),
        "ud_grade": lambda: hp.ud_grade(holed, 32, power=-2).clip(-100),
        "ud_grade upwards": lambda: hp.ud_grade(sky, 128, order_out="NESTED"),
        "get_interp_weights": lambda: hp.get_interp_weights(4, theta, phi)[1],
        "get_interp_val": lambda: hp.get_interp_val(sky[0], theta, phi),
        "rotate_map_pixel": lambda: hp.Rotator(coord="GC").rotate_map_pixel(fine),
        "map2alm": lambda: hp.map2alm(sky),
        "map2alm by position": lambda: hp.map2alm(sky, 8, 5, 1, False),
        "map2alm_lsq": lambda: hp.map2alm_lsq(hp.alm2map(alm[0], 4), 8, 8, tol=1e-14)[0],
        "map2alm_spin": lambda: hp.map2alm_spin(sky[:2], 1),
        "alm2map": lambda: hp.alm2map(alm, 4, fwhm=0.2),
        "alm2map_spin": lambda: hp.alm2map_spin(alm[:2], 4, 3, 8),
        "alm2map_der1": lambda: hp.alm2map_der1(alm[0], 4),
        "anafast": lambda: hp.anafast(sky, sky[::-1], gal_cut=20),
        "alm2cl": lambda: hp.alm2cl(alm, alm[::-1]),
        "almxfl": lambda: hp.almxfl(alm[0], np.arange(5.0)),
        "smoothing": lambda: hp.smoothing(sky, 0.3),
        "smoothalm": lambda: hp.smoothalm(alm.copy(), 0.3),
        "resize_alm": lambda: hp.resize_alm(alm[0], 8, 8, 10, 4),
        "synalm": lambda: seeded(hp.synalm, cls[[0, 3, 1, 2]]),
        "synfast": lambda: seeded(hp.synfast, cls, 4, new=True, fwhm=0.2),
        "rotate_alm": rotated,
        "Rotator": lambda: hp.Rotator(coord="GC").rotate_map_alms(sky, use_pixel_weights=False),
    }


def ducc0_calls(ducc0, rng):
    def call(name, **options):
        return lambda: getattr(ducc0.sht.experimental, name)(lmax=5, **options)

    rings = ducc0.healpix.Healpix_Base(2, "RING").sht_info()
    points = {"loc": rng.uniform(0, 3, (48, 2)), "epsilon": 1e-12}
    alm = random_alm(rng, 6)
    calls = {"rotate_alm": lambda: ducc0.sht.rotate_alm(alm, 5, 0.1, 0.2, 0.3)}
    for spin in 0, 1, 2:
        source = {"alm": random_alm(rng, 6, batch=(1 + bool(spin),)), "spin": spin}
        noise = rng.normal(size=(1 + bool(spin), 12, 12))
        pixels = {"map": noise.reshape(-1, 144)[:, :48].copy(), "spin": spin}
        for name, places in ("synthesis", rings), ("synthesis_general", points):
            calls[f"{name} {spin}"] = call(name, **source, **places)
            calls[f"adjoint_{name} {spin}"] = call(f"adjoint_{name}", **pixels, **places)
        for geometry in "CC", "F1", "MW", "MWflip", "GL", "DH", "F2":
            for name in "analysis_2d", "adjoint_synthesis_2d":
                calls[f"{name} {geometry} {spin}"] = call(name, map=noise, spin=spin, geometry=geometry)
            for name in "synthesis_2d", "adjoint_analysis_2d":
                calls[f"{name} {geometry} {spin}"] = call(
                    name, ntheta=12, nphi=12, geometry=geometry, **source
                )
            calls[f"fewest rings {geometry} {spin}"] = call(
                "analysis_2d", map=noise[:, :7], spin=spin, geometry=geometry
            )
            calls[f"weights {geometry}"] = lambda name=geometry: ducc0.sht.experimental.get_gridweights(
                name, 7
            )
    return calls


def s2fft_calls(s2fft, rng):
    import_module("jax").config.update("jax_enable_x64", True)

    def call(path, name, array, *args, **options):
        return lambda: getattr(import_module(f"s2fft.{path}"), name)(array.copy(), 4, *args, **options)

    flm, calls = random_flm(rng, 4), {}
    flmn = numbasht.utils.signal_generator.generate_flmn(rng, 4, 2)
    paths = "transforms", "precompute_transforms", "base_transforms"
    for path, sampling in product(paths, ("mw", "mwss", "dh", "gl", "healpix")):
        options = {"sampling": sampling, "nside": 2}
        options |= {} if path == "base_transforms" else {"method": "numpy"}
        noise = rng.normal(size=numbasht.sampling.s2_samples.f_shape(4, sampling, 2))
        calls[f"{path} {sampling} inverse"] = call(f"{path}.spherical", "inverse", flm, **options)
        calls[f"{path} {sampling} forward"] = call(
            f"{path}.spherical", "forward", noise, reality=True, **options
        )
    healpix = {"nside": 2, "sampling": "healpix", "reality": True}
    calls["iter"] = call("transforms.spherical", "forward", rng.normal(size=48), iter=2, **healpix)
    calls["spin"] = call("transforms.spherical", "forward", rng.normal(size=(8, 7)) + 0j, 1, None, "dh")
    # The ninth parameter is `spmd` in s2fft 1.0, and `L_lower` later.
    calls["wigner"] = call("transforms.wigner", "inverse", flmn, 2, None, "mw", "numpy", False, None, 0, 1)
    calls["rotate_flms"] = call("utils.rotation", "rotate_flms", flm, (0.1, 0.2, 0.3))
    return calls


def torch_harmonics_calls(th, _rng):
    import torch

    def call(name, *args, **options):
        layer = getattr(th, name)(*args, **options)
        sides = (layer.lmax, layer.mmax) if "Inverse" in name else (layer.nlat, layer.nlon)
        dtype = torch.complex128 if "Inverse" in name else torch.float64
        return layer(torch.randn(2, *sides, dtype=dtype, generator=torch.Generator().manual_seed(0)))

    calls = {}
    for name in "RealSHT", "InverseRealSHT", "RealVectorSHT", "InverseRealVectorSHT":
        calls[f"{name} defaults"] = partial(call, name, 33, 64)
        calls[f"{name} 16 16"] = partial(call, name, 33, 64, 16, 16)
        calls[f"{name} 32 8"] = partial(call, name, 33, 64, lmax=32, mmax=8)
        grids = "equiangular", "legendre-gauss", "lobatto", "equiangular-trapezoidal"
        for grid, norm in product(grids, ("ortho", "schmidt", "four-pi")):
            calls[f"{name} {grid} {norm}"] = partial(call, name, 9, 16, 9, 9, grid, norm, norm != "four-pi")
    return calls


def compare(library):
    module = import_module(library)
    calls = globals()[f"{library}_calls"](module, np.random.default_rng(0))
    expected = {}
    for name, call in calls.items():
        try:
            expected[name] = np.asarray(call())
        except Exception:
            continue
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        at_any_size = mock.patch.object(ducc0_transforms, "_is_quicker", return_value=True)
        with at_any_size, numbasht.patch(library) as patched:
            found = {name: np.asarray(calls[name]()) for name in expected}
            description = repr(patched)
    return {
        "file": module.__file__,
        "patch": description,
        "warnings": [str(warning.message) for warning in caught if "numbasht" in str(warning.message)],
        "differences": {
            name: float(error(found[name], value)) if found[name].shape == value.shape else np.inf
            for name, value in expected.items()
        },
    }


def main():
    print(json.dumps({library: compare(library) for library in sys.argv[1:]}))


if __name__ == "__main__":
    main()
