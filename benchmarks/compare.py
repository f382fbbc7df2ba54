"""Time numbasht beside the peers that are installed, with each stage's time and share of its ceiling.

    python benchmarks/compare.py cuda    # CuPy arrays, already on the device
    python benchmarks/compare.py cpu

Times are medians of warm public calls, in ms, inverse / forward. A stage's ceiling is the time that its
useful work would take at this machine's best rate of matrix products (the Legendre product) or copies (the
rest). Shares are given in double precision.
"""

from __future__ import annotations

import argparse
import timeit
from collections import Counter
from collections.abc import Callable
from typing import Any

import hardware
import numpy as np
from suite import peers
from suite.cases import CPU_CASES, GPU_CASES, Case, array_module, median_seconds, synchronised

import numbasht
from numbasht import _threads
from numbasht._operators.base import FORWARD, INVERSE
from numbasht._operators.spherical import Harmonic
from numbasht._runtime.tuning import launch_times

STAGES = {
    "pack": "packing and sweeps",
    "sweeps": "packing and sweeps",
    "clear_orders": "packing and sweeps",
    "legendre": "Legendre",
    "change_rings": "change of rings",
    "ring_ffts": "ring FFTs",
}


def best_seconds(call: Callable[[], Any], backend: str) -> float:
    return min(timeit.repeat(synchronised(call, backend), number=1, repeat=7))


def flop_rate(backend: str) -> float:
    size = 8192 if backend == "cuda" else 3072
    matrix = array_module(backend).random.default_rng(0).standard_normal((size, size))
    return 2 * size**3 / best_seconds(lambda: matrix @ matrix, backend)


def copy_seconds(nbytes: float, backend: str) -> float:
    """To move that many, read plus written. A CPU thread copies its share alone, through its caches."""
    xp, share = array_module(backend), 1 << 30 if backend == "cuda" else nbytes / _threads.num_threads()
    source, target = xp.ones((2, int(share) // 16))
    seconds = best_seconds(lambda: xp.copyto(target, source), backend)
    return seconds * nbytes / share if backend == "cuda" else seconds


def stage_lines(case: Case, backend: str, flops: float) -> list[str]:
    plan = numbasht.Plan(**case.arguments, method=backend, batch=case.batch)
    sphere, lines = plan._tables, []
    problem, channels = sphere.problem, case.batch * sphere.problem.signs
    count = case.L * (case.L + 1) / 2 * channels
    for name, direction in ("inverse", INVERSE), ("forward", FORWARD):
        (route,) = sphere.routes(name == "forward", False)
        # Only m < L sin θ counts, on both rings of each pair.
        own, working = (2 * rings.table.sin.sum() for rings in (route.pixels, route.legendre))
        written = problem.coefficients.size * case.batch if name == "forward" else count
        moved = {
            "packing and sweeps": 16 * (count + written),
            "change of rings": 16 * (own + working) * case.L * channels,
            "ring FFTs": 16 * own * case.L * channels + 8 * problem.maps.real_size * case.batch,
        }
        floors = {stage: copy_seconds(nbytes, backend) for stage, nbytes in moved.items()}
        floors["Legendre"] = 2 * working * count / flops
        seconds: Counter[str] = Counter()
        resampling = False
        for step, time in launch_times(Harmonic(problem, direction), sphere, case.batch):
            stage = next((label for word, label in STAGES.items() if word in step), None)
            resampling = stage is None or (resampling and stage == "ring FFTs")
            seconds["resampling in θ" if resampling else stage] += time
        parts = (
            f"{stage} {1e3 * time:.3f}"
            + (f" ({floors[stage] / time:.0%})" if stage in floors and not case.single else "")
            for stage, time in seconds.items()
        )
        lines.append(f"    {name}: {', '.join(parts)}")
    return [*lines, f"    the plan holds {plan.nbytes / 1e9:.2f} GB"]


def timings(libraries: dict[str, dict[str, Callable[[], Any]]], case: Case, rounds: int) -> list[str]:
    """The libraries take turns, so that a machine whose speed drifts treats them alike."""
    columns: dict[str, list[str]] = {library: [] for library in libraries}
    for name in ["forward"] if case.iter else ["inverse", "forward"]:
        turns = [
            [median_seconds(calls[name], 0.05, 1) for calls in libraries.values()] for _ in range(rounds)
        ]
        for library, seconds in zip(libraries, np.median(turns, axis=0), strict=True):
            columns[library].append(f"{1e3 * seconds:.4g}")
    return [f"{library} {' / '.join(figures)}" for library, figures in columns.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", choices=["cuda", "cpu"])
    parser.add_argument("--cases", type=int, nargs="+", metavar="N", help="their numbers (default: all)")
    parser.add_argument("--peers", nargs="*", choices=peers.installed(), default=peers.installed())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    try:
        array_module(options.backend)
    except NotImplementedError as error:
        parser.exit(1, f"{error}\n")
    flops, bandwidth = flop_rate(options.backend), (1 << 30) / copy_seconds(1 << 30, options.backend)
    print(f"Hardware: {hardware.description()}")
    print(f"Ceilings: {flops / 1e12:.3g} TFLOP/s in a matrix product, {bandwidth / 1e9:.0f} GB/s in a copy")
    for number, case in enumerate(GPU_CASES if options.backend == "cuda" else CPU_CASES, 1):
        if options.cases and number not in options.cases:
            continue
        libraries = {"numbasht": case.calls(options.backend)}
        libraries |= {name: calls for name in options.peers if (calls := peers.PEERS[name](case))}
        results = timings(libraries, case, options.rounds)
        del libraries
        numbasht.clear_cache()
        stages = [] if case.iter else stage_lines(case, options.backend, flops)
        print(f"{number}. {case}: {'; '.join(results)}", *stages, sep="\n", flush=True)


if __name__ == "__main__":
    main()
