"""What a new process pays before its first result."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

from .cases import array_module, quick

_SCRIPT = """
import sys, time
import numpy as np
import numbasht
flm = np.ones((128, 255), complex)
begin = time.perf_counter()
numbasht.inverse(flm, 128, nside=64, sampling="healpix", reality=True, method=sys.argv[1])
print(time.perf_counter() - begin)
"""


def first_call_seconds(backend: str, cache: str) -> float:
    """After the imports, with the compiled kernels kept in the folder `cache`."""
    environment = os.environ | {"NUMBASHT_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", _SCRIPT, backend], env=environment))


class FirstCall:
    param_names = ("compile cache", "backend")
    params = (["empty"] if quick() else ["empty", "filled"], ["cpu", "cuda"])
    unit, timeout = "seconds", 600

    def setup(self, state: str, backend: str) -> None:
        array_module(backend)

    def track_seconds(self, state: str, backend: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            compiling = first_call_seconds(backend, cache)
            return compiling if state == "empty" else first_call_seconds(backend, cache)
