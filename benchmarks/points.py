"""Time transforms at scattered points beside ducc0's. Prints medians of warm calls, in ms.

python benchmarks/points.py cuda                # CuPy arrays, already on the device
python benchmarks/points.py cpu --nside 512     # OMP_NUM_THREADS sets both libraries' threads
"""

from __future__ import annotations

import argparse
from functools import partial

import ducc0
import hardware
import numpy as np
from suite.cases import Case, median_seconds
from suite.grids import ACCURACIES, SPREADS, calls_at, positions

from numbasht._threads import num_threads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", choices=["cuda", "cpu"])
    parser.add_argument("--nside", type=int, default=2048, help="L is twice this")
    parser.add_argument("--spreads", nargs="+", choices=SPREADS, default=SPREADS)
    options = parser.parse_args()
    L = 2 * options.nside
    print(f"Hardware: {hardware.description()}")
    for spread in options.spreads:
        theta, phi = positions(spread, options.nside)
        for spin, epsilon in ACCURACIES.items():
            alm = np.atleast_2d(Case(L, spin=spin, packed=True).coefficients())
            common = {"spin": spin, "lmax": L - 1, "loc": np.c_[theta, phi], "epsilon": epsilon}
            synthesis = partial(ducc0.sht.synthesis_general, alm=alm, nthreads=num_threads(), **common)
            adjoint = partial(
                ducc0.sht.adjoint_synthesis_general, map=synthesis(), nthreads=num_threads(), **common
            )
            calls = calls_at(theta, phi, L, spin, options.backend) | {
                "ducc0": synthesis,
                "its adjoint": adjoint,
            }
            times = (f"{name} {1e3 * median_seconds(call, fewest=3):.4g}" for name, call in calls.items())
            print(f"{spread}, spin {spin}, epsilon {epsilon}: {', '.join(times)}", flush=True)


if __name__ == "__main__":
    main()
