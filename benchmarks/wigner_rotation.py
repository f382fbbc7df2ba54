"""Time the Wigner transforms and rotations through their public calls. Prints medians of warm calls.

python benchmarks/wigner_rotation.py cuda     # CuPy arrays, already on the device
python benchmarks/wigner_rotation.py cpu      # beside healpy and ducc0; OMP_NUM_THREADS sets all three
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import numbasht
import numbasht.healpy
from numbasht._threads import num_threads
from numbasht.sampling import so3_samples

rng = np.random.default_rng(0)


def report(label: str, call: Callable[[], object], wait: Callable[[], object], repeats: int) -> None:
    seconds = []
    for _ in range(1 + repeats):
        wait()
        start = time.perf_counter()
        call()
        wait()
        seconds.append(time.perf_counter() - start)
    print(f"{label:<52}{1e3 * statistics.median(seconds[1:]):10.2f} ms", flush=True)


def noise(xp: Any, shape: tuple[int, ...]) -> Any:
    return xp.random.default_rng(0).standard_normal((*shape[:-1], 2 * shape[-1])).view(complex)


def at_new_angles(rotate: Callable[..., object]) -> Callable[[], object]:
    return lambda: rotate(*rng.uniform(0, 3, 3))


def time_wigner(xp: Any, timer: Callable[..., None], L: int, N: int, reality: bool, method: str) -> None:
    flmn, options = noise(xp, so3_samples.flmn_shape(L, N)), {"method": method, "reality": reality}
    inverse = partial(numbasht.wigner.inverse, flmn, L, N, **options)
    label = f"MW, L {L}, N {N}, {'real' if reality else 'complex'}"
    timer(f"wigner.inverse, {label}", inverse)
    timer(f"wigner.forward, {label}", partial(numbasht.wigner.forward, inverse(), L, N, **options))


def on_gpu() -> None:
    import cupy

    timer = partial(report, wait=cupy.cuda.Device().synchronize, repeats=9)
    for L, N, reality in (256, 5, False), (256, 5, True), (64, 64, False):
        time_wigner(cupy, timer, L, N, reality, "cuda")
    for L in 512, 2048, 4096:
        alm = noise(cupy, (L * (L + 1) // 2,))
        timer(f"rotate_alm, L {L}", at_new_angles(partial(numbasht.healpy.rotate_alm, alm)))
    flm = noise(cupy, (2048, 4095))
    timer("rotate_flms, L 2048", at_new_angles(lambda *angles: numbasht.rotate_flms(flm, 2048, angles)))


def on_cpu() -> None:
    import ducc0
    import healpy

    timer = partial(report, wait=lambda: None, repeats=3)
    print("threads:", num_threads())
    time_wigner(np, timer, 256, 5, False, "cpu")
    for L in 32, 64, 128, 512, 1024:
        alm = noise(np, (L * (L + 1) // 2,))
        rotations = {
            "numbasht": partial(numbasht.healpy.rotate_alm, alm, method="cpu"),
            "healpy": partial(healpy.rotate_alm, alm),
            "ducc0": partial(ducc0.sht.rotate_alm, alm, L - 1, nthreads=num_threads()),
        }
        for library, rotate in rotations.items():
            timer(f"rotate_alm, L {L}, {library}", at_new_angles(rotate), repeats=max(5, 2**20 // L**2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=["cuda", "cpu"])
    {"cuda": on_gpu, "cpu": on_cpu}[parser.parse_args().device]()
