"""Time GLASS and lenspyx, which must be installed, with or without numbasht.patch. Prints seconds.

python benchmarks/packages.py                   # on healpy and ducc0
python benchmarks/packages.py --patch           # on numbasht, which takes a GPU if there is one

OMP_NUM_THREADS sets every library's threads. Nothing is downloaded: healpy reads tables that numbasht wrote.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import hardware
import numpy as np
from astropy.io import fits
from astropy.utils import data

import numbasht
from numbasht._threads import num_threads
from numbasht.healpy._pixel_weights import pixel_weights
from numbasht.healpy._pixel_windows import pixel_windows

SHELLS = 5


def write_tables(folder: Path, nside: int) -> None:
    weights, (scalar, polarised) = pixel_weights(nside, None, "auto"), pixel_windows(nside)
    tables = {
        f"full_weights/healpix_full_weights_nside_{nside:04d}.fits": {"COMPRESSED PIXEL WEIGHTS": weights},
        f"pixel_window_functions/pixel_window_n{nside:04d}.fits": {"T": scalar, "P": polarised},
    }
    for name, columns in tables.items():
        (folder / name).parent.mkdir()
        table = fits.BinTableHDU.from_columns([fits.Column(key, "D", array=columns[key]) for key in columns])
        table.header["NSIDE"] = nside
        table.writeto(folder / name)


def spectrum(lmax: int) -> np.ndarray:
    l = np.arange(lmax + 1)
    return (l > 1) / (l + 10.0) ** 2


def glass_shear(nside: int, lmax: int) -> Callable[[], np.ndarray]:
    """Correlated lognormal shells, and the shear of their sum."""
    import glass

    fields = [glass.grf.Lognormal()] * SHELLS
    gls = [1e-2 * spectrum(lmax) * 0.3 ** (i - j) for i, j in glass.spectra_indices(SHELLS)]

    def simulate() -> np.ndarray:
        kappa = sum(glass.generate(fields, gls, nside, ncorr=2, rng=np.random.default_rng(0)))
        return glass.from_convergence(kappa, lmax, shear=True)[0]

    return simulate


def lensed_cmb(nside: int, lmax: int) -> Callable[[], np.ndarray]:
    """T, Q and U, deflected by a few arcminutes, at the default epsilon of 1e-7."""
    import lenspyx

    *alm, deflection = (numbasht.healpy.synalm(spectrum(lmax), rng=seed) for seed in range(4))
    deflection, geometry = 1e-3 * deflection, ("healpix", {"nside": nside})
    return lambda: lenspyx.alm2lenmap(alm, deflection, geometry, nthreads=num_threads())[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--patch", action="store_true")
    parser.add_argument("--nside", type=int, default=1024, help="lmax is twice this")
    options = parser.parse_args()
    print(f"Hardware: {hardware.description()}")
    data.conf.allow_internet = False
    warnings.filterwarnings("error", "numbasht falls back")
    if options.patch:
        numbasht.patch("healpy", "ducc0")
    with tempfile.TemporaryDirectory() as folder:
        write_tables(Path(folder), options.nside)
        os.environ["HEALPY_DATAPATH"] = folder
        for name, prepare in ("GLASS", glass_shear), ("lenspyx", lensed_cmb):
            call, times = prepare(options.nside, 2 * options.nside), []
            norm = np.linalg.norm(call())
            for _ in range(3):
                begin = time.perf_counter(), time.process_time()
                call()
                times.append((time.perf_counter() - begin[0], time.process_time() - begin[1]))
            wall, cpu = np.min(times, axis=0)
            print(f"{name}: best of 3 warm calls {wall:.3g}, CPU time {cpu:.3g}; the map's norm {norm:.10g}")


if __name__ == "__main__":
    main()
