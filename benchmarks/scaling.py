"""Plot the time of a HEALPix round trip against nside, and the CPU's speed against its threads.

python benchmarks/scaling.py docs/scaling.png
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

THREADED = Case(2048, 1024)
STYLES = {"numbasht, GPU": "C0o-", "numbasht, CPU": "C1s-", "ducc0": "C7^--"}


def milliseconds(calls: dict[str, Callable[[], Any]]) -> float:
    return 1e3 * sum(median_seconds(call, 0.05, fewest=3) for call in calls.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture", type=Path)
    picture = parser.parse_args().picture
    libraries = {"numbasht, CPU": lambda case: case.calls("cpu")}
    if "ducc0" in peers.installed():
        libraries["ducc0"] = peers.ducc0
    figure, most = Figure(figsize=(10, 4), layout="constrained"), num_threads()
    by_size, by_threads = figure.subplots(1, 2)
    figure.suptitle(hardware.description(), fontsize="medium")
    on_gpu = {"numbasht, GPU": lambda case: case.calls("cuda")} if hardware.gpu_name() else {}
    for name, calls in (on_gpu | libraries).items():
        nsides = [2**power for power in range(5, 14 if name in on_gpu else 12)]
        times = [milliseconds(calls(Case(2 * nside, nside))) for nside in nsides]
        numbasht.clear_cache()
        by_size.loglog(nsides, times, STYLES[name], label=name)
        print(name, "by nside:", *(f"{nside}: {time:.4g}" for nside, time in zip(nsides, times, strict=True)))
    counts = [2**power for power in range(most.bit_length())]
    for name, calls in libraries.items():
        times = []
        for count in counts:
            numbasht.set_num_threads(count)
            times.append(milliseconds(calls(THREADED)))
        by_threads.loglog(counts, times, STYLES[name], label=name)
        print(
            name, "by threads:", *(f"{count}: {time:.4g}" for count, time in zip(counts, times, strict=True))
        )
    for axes, label, ticks in (
        (by_size, "nside (L = 2 nside)", by_size.lines[0].get_xdata()),
        (by_threads, f"threads ({THREADED})", counts),
    ):
        axes.set(xlabel=label, ylabel="inverse + forward, ms")
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main()
