"""Time a notebook's calls of `numbasht.healpy`, with any copies to and from a GPU.

    python benchmarks/notebook.py cuda --nside 2048 256
    python benchmarks/notebook.py cpu --nside 512 --healpy

Times are in ms, the medians of warm calls. healpy's are of one call.
"""

from __future__ import annotations

import argparse
import timeit

import hardware
import numpy as np
from suite.cases import median_seconds
from suite.notebook import CALLS, PLACES, notebook_call, timed_call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", choices=["cuda", "cpu"])
    parser.add_argument("--nside", type=int, nargs="+", default=[2048], help="lmax is twice this, less 1")
    parser.add_argument("--healpy", action="store_true", help="time healpy too")
    options = parser.parse_args()
    places = [place for place, (backend, _) in PLACES.items() if backend == options.backend]
    print(f"Hardware: {hardware.description()}")
    for nside in options.nside:
        for name in CALLS:
            times = {place: median_seconds(timed_call(name, nside, place), fewest=9) for place in places}
            if options.healpy:
                import healpy

                times["healpy"] = timeit.timeit(notebook_call(name, nside, np, healpy), number=1)
            figures = (f"{place} {1e3 * seconds:.3g}" for place, seconds in times.items())
            print(f"nside {nside}, {name}: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
