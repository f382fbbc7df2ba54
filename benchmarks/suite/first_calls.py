"""What a new process pays before its first result."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

from .cases import array_module, quick
from .transforms import BACKENDS, sized

_SCRIPT = """
import sys, time
import numpy as np
import numbasht
from numbasht import healpy as hp
method, flm, spectra = sys.argv[1], np.ones((128, 255), complex), np.ones((4, 513)) * [[2], [2], [2], [1]]
begin = time.perf_counter()
{}
print(time.perf_counter() - begin)
"""


def seconds(calls: str, backend: str, cache: str) -> float:
    """After the imports, with the compiled kernels kept in the folder `cache`."""
    command = [sys.executable, "-c", _SCRIPT.format(calls), backend]
    return float(subprocess.check_output(command, env=os.environ | {"NUMBASHT_CACHE_DIR": cache}))


class FirstCall:
    param_names = ("compile cache", "backend")
    params = (sized("filled", "empty"), BACKENDS)
    unit, timeout = "seconds", 600
    calls = 'numbasht.inverse(flm, 128, nside=64, sampling="healpix", reality=True, method=method)'

    def setup(self, state: str, backend: str) -> None:
        array_module(backend)

    def track_seconds(self, state: str, backend: str) -> float:
        if quick():  # only to see that it runs
            return seconds(self.calls, backend, os.environ.get("NUMBASHT_CACHE_DIR", ""))
        with tempfile.TemporaryDirectory() as cache:
            compiling = seconds(self.calls, backend, cache)
            return compiling if state == "empty" else seconds(self.calls, backend, cache)


class FirstNotebook(FirstCall):
    """I, Q and U at nside 256, in NumPy arrays."""

    calls = """
sky = hp.synfast(spectra, 256, new=True, method=method)
smooth = hp.smoothing(sky, fwhm=0.02, lmax=512, method=method)
hp.anafast(smooth, lmax=512, method=method)
"""
