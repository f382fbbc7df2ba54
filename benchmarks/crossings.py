"""Find where numbasht overtakes ducc0 and healpy on one thread, which decides what `patch` leaves to them.

OMP_NUM_THREADS=1 python benchmarks/crossings.py

Each cell is two ratios to the library's own time: numbasht's, and that of the same call under the patch.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import ducc0
import healpy
import numpy as np

import numbasht
import numbasht.healpy

BAND_LIMITS = 32, 64, 128, 256, 512
rng = np.random.default_rng(0)


def coefficients(L: int, components: int = 1) -> np.ndarray:
    return numbasht.healpy.synalm(np.ones(L), rng=0) * np.ones((components, 1))


def band(L: int, rings: int) -> dict[str, Any]:
    lengths = np.full(rings, 2 * L, np.uint64)
    places = {"theta": np.linspace(1, 1.4, rings), "phi0": np.zeros(rings)}
    return places | {"nphi": lengths, "ringstart": np.cumsum(lengths) - lengths}


def ducc0_calls(L: int) -> dict[str, tuple[str, tuple[Any, ...], dict[str, Any]]]:
    scalar = {"alm": coefficients(L), "lmax": L - 1, "spin": 0}
    points = {"loc": np.stack(healpy.pix2ang(L // 2, np.arange(3 * L * L)), axis=-1), "epsilon": 1e-7}
    calls = {
        "HEALPix": ("synthesis", (), scalar | ducc0.healpix.Healpix_Base(L // 2, "RING").sht_info()),
        "16 rings": ("synthesis", (), scalar | band(L, 16)),
        "128 rings": ("synthesis", (), scalar | band(L, 128)),
        "points": ("synthesis_general", (), scalar | points),
        "rotation": ("rotate_alm", (coefficients(L)[0], L - 1, 0.1, 0.2, 0.3), {}),
    }
    for name, spin in {"0": 0, "2": 2, "16": 16, "L / 2": L // 2}.items():
        maps = rng.normal(size=(2 if spin else 1, L, 2 * L))
        keywords = {"map": maps, "lmax": L - 1, "spin": spin, "geometry": "GL"}
        calls[f"Gauss, spin {name}"] = "analysis_2d", (), keywords
    return calls


def healpy_calls(L: int) -> dict[str, tuple[str, tuple[Any, ...], dict[str, Any]]]:
    alm = coefficients(L)[0]
    return {
        "alm2map": ("alm2map", (alm, L // 2), {}),
        "map2alm": ("map2alm", (rng.normal(size=3 * L * L),), {}),
        "almxfl": ("almxfl", (alm, np.ones(L)), {}),
        "alm2cl": ("alm2cl", (alm,), {}),
    }


def best_seconds(functions: list[Callable[..., Any]], args: tuple[Any, ...], kwargs: Any) -> np.ndarray:
    """Time the functions in turn, so that a busy spell slows them all alike."""
    rounds = []
    start = time.perf_counter()
    while len(rounds) < 5 or time.perf_counter() - start < 0.3:
        marks = [time.thread_time()]
        for function in functions:
            function(*args, **kwargs)
            marks.append(time.thread_time())
        rounds.append(np.diff(marks))
    return np.min(rounds, axis=0)


def main() -> None:
    print(f"{'L':18}", *(f"{L:>12}" for L in BAND_LIMITS))
    for theirs, ours, calls in (
        (ducc0.sht, numbasht.ducc0.sht, ducc0_calls),
        (healpy, numbasht.healpy, healpy_calls),
    ):
        rows: dict[str, list[str]] = {}
        for L in BAND_LIMITS:
            for label, (name, args, kwargs) in calls(L).items():
                with numbasht.patch("ducc0", "healpy"):
                    patched = getattr(theirs, name)
                seconds = best_seconds([getattr(theirs, name), getattr(ours, name), patched], args, kwargs)
                rows.setdefault(label, []).append("{:6.2f}{:6.2f}".format(*seconds[1:] / seconds[0]))
        for label, cells in rows.items():
            print(f"{label:18}", *cells)


if __name__ == "__main__":
    main()
