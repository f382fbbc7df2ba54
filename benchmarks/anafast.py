"""Time `anafast` of a NumPy I, Q, U map, beside healpy's in the same run.

    python benchmarks/anafast.py --nside 2048

numbasht's time is the median of warm calls, with the copies to and from a GPU. healpy runs once.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import hardware
import healpy
import numpy as np

import numbasht


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    begin = time.perf_counter()
    result = work()
    return time.perf_counter() - begin, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nside", type=int, default=2048, help="lmax is twice this, less 1")
    parser.add_argument("--method", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--without-healpy", action="store_true", help="time numbasht alone")
    options = parser.parse_args()
    maps = np.random.default_rng(0).standard_normal((3, 12 * options.nside**2))
    settings = {"lmax": 2 * options.nside - 1, "iter": 3}
    print(f"anafast of I, Q, U at nside {options.nside}, lmax {settings['lmax']}, iter 3")
    print(f"Hardware: {hardware.description()}")

    ours = partial(numbasht.healpy.anafast, maps, **settings, method=options.method)
    first, spectra = timed(ours)
    times = [timed(ours)[0] for _ in range(options.repeats)]
    median = statistics.median(times)
    print(f"numbasht: {median:.3f} s (from {min(times):.3f} to {max(times):.3f}); first call {first:.1f} s")
    analysis, alms = timed(partial(numbasht.healpy.map2alm, maps, **settings, method=options.method))
    summing, _ = timed(partial(numbasht.healpy.alm2cl, alms))
    print(f"  its parts, once: map2alm {analysis:.3f} s, alm2cl {summing:.3f} s", flush=True)
    if not options.without_healpy:
        theirs, expected = timed(partial(healpy.anafast, maps, **settings))
        difference = (abs(spectra - expected).max(axis=1) / abs(expected).max(axis=1)).max()
        print(f"healpy {healpy.__version__}: {theirs:.3f} s, which is {theirs / median:.1f} times as long")
        print(f"The spectra differ by at most {difference:.0e} of their peaks")


if __name__ == "__main__":
    main()
