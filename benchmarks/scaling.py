"""Plot a round trip's time over L³ for each sampling, and the CPU's time against its threads.

python benchmarks/scaling.py cuda docs/scaling.png
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hardware
from matplotlib.figure import Figure
from suite import peers
from suite.cases import Case, median_seconds

import numbasht
from numbasht._threads import num_threads

SAMPLINGS = "healpix", "gl", "dh", "mw", "mwss"
THREADED = Case(2048, 1024, packed=True)
Curves = dict[str, list[tuple[int, float]]]


def seconds(calls: dict[str, Callable[[], Any]]) -> float:
    return sum(median_seconds(call, 0.02, fewest=3) for call in calls.values())


def by_size(backend: str) -> Curves:
    """In half octaves, so that most lengths of ring are awkward ones."""
    curves: Curves = {sampling: [] for sampling in SAMPLINGS}
    for sampling, curve in curves.items():
        for step in range(15 if backend == "cuda" else 11):
            L = 2 * round(32 * 2 ** (step / 2))
            case = Case(L, L // 2 if sampling == "healpix" else None, sampling, packed=True)
            curve.append((L, seconds(case.calls(backend))))
    return curves


def by_threads() -> Curves:
    libraries = {"numbasht": lambda case: case.calls("cpu")}
    if "ducc0" in peers.installed():
        libraries["ducc0"] = peers.ducc0
    curves: Curves = {name: [] for name in libraries}
    for power in range(num_threads().bit_length()):
        numbasht.set_num_threads(2**power)
        for name, calls in libraries.items():
            curves[name].append((2**power, seconds(calls(THREADED))))
    return curves


def draw(sizes: Curves, threads: Curves, backend: str, title: str, picture: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    left, right = figure.subplots(1, 2)
    for name, curve in sizes.items():
        left.loglog(*zip(*((L, 1e12 * time / L**3) for L, time in curve), strict=True), ".-", label=name)
    for name, curve in threads.items():
        right.loglog(*zip(*((count, 1e3 * time) for count, time in curve), strict=True), "o-", label=name)
    place = "GPU" if backend == "cuda" else "CPU"
    left.set(xlabel=f"L, on the {place} (nside = L / 2)", ylabel="inverse + forward, ps / L³")
    right.set(xlabel=f"threads of the CPU ({THREADED})", ylabel="inverse + forward, ms")
    for axes, ticks in (left, left.lines[0].get_xdata()[::2]), (right, right.lines[0].get_xdata()):
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(picture, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", choices=["cuda", "cpu"])
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    draw(by_size(options.backend), by_threads(), options.backend, hardware.description(), options.picture)


if __name__ == "__main__":
    main()
