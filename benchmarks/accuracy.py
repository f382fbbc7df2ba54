"""Measure numbasht's accuracy on each backend, and write docs/accuracy.md with its plot.

    python benchmarks/accuracy.py

It needs the packages of the `dev` dependency group. `--quick` keeps to small sizes.
"""

# ruff: noqa: E402, E501

from __future__ import annotations

import argparse
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # the references are those of the tests

import ducc0
import hardware
import healpy
import numpy as np
from matplotlib.figure import Figure

import numbasht
import numbasht.healpy as hp
from tests.helpers import direct_sums, references
from tests.helpers.references import error, random_alm

Row = list[Any]
BACKENDS = {"cpu": "CPU", "cuda": "GPU"} if hardware.gpu_name() else {"cpu": "CPU"}
ITERATIONS = 0, 1, 3

# nside, lmax, and the highest iter by spin. healpy needs seconds for each pass at nside 2048.
SMALL_CASES = [(nside, lmax, {0: 3, 2: 3}) for nside in (32, 128) for lmax in (2 * nside, 3 * nside - 1)]
LARGE_CASES = [(512, 1024, {0: 3, 2: 3}), (512, 1535, {0: 3, 2: 3}), (2048, 4095, {0: 1, 2: 0})]


def table(header: list[str], rows: Iterable[Row]) -> str:
    begin, lines = time.perf_counter(), [header, ["---"] * len(header)]
    lines += [[f"{cell:.1e}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    print(f"{text}\n({time.perf_counter() - begin:.0f} s)\n", flush=True)
    numbasht.clear_cache()
    return text


def analyse(module: Any, maps: Any, spin: int, lmax: int, **options: Any) -> Any:
    if spin:
        return module.map2alm_spin(maps, spin, lmax, **options)
    return [module.map2alm(maps[0], lmax, **{"iter": 0} | options)]


def synthesise(module: Any, alms: Any, nside: int, spin: int, lmax: int, **options: Any) -> Any:
    if spin:
        return module.alm2map_spin(alms, nside, spin, lmax, **options)
    return [module.alm2map(alms[0], nside, **options)]


def largest_error(results: Any, expected: Any) -> float:
    return max(error(*pair) for pair in zip(results, expected, strict=True))


def against_healpy(rng: np.random.Generator, nside: int, lmax: int, most: dict[int, int]) -> Iterator[Row]:
    noise = rng.standard_normal((2, 12 * nside**2))
    for spin, highest in most.items():
        maps = noise[: 2 if spin else 1]
        # healpy's refinements are spelt out, so that one chain of its transforms serves every column.
        estimates = [np.array(analyse(healpy, maps, spin, lmax))]
        first_image = synthesise(healpy, estimates[0], nside, spin, lmax)
        for count in range(highest):
            image = synthesise(healpy, estimates[-1], nside, spin, lmax) if count else first_image
            estimates.append(estimates[-1] + analyse(healpy, maps - image, spin, lmax))
        for method, backend in BACKENDS.items():
            image = synthesise(hp, estimates[0], nside, spin, lmax, method=method)
            analyses = [
                largest_error(analyse(hp, maps, spin, lmax, iter=count, method=method), estimates[count])
                if count <= highest
                else "not run"
                for count in ITERATIONS
            ]
            yield [nside, lmax, spin, backend, largest_error(image, first_image), *analyses]


def round_trips(rng: np.random.Generator, L: int, spin: int) -> Row:
    alm = random_alm(rng, L, spin)
    by_library: dict[str, Row] = {name: [] for name in (*BACKENDS.values(), "ducc0")}
    for sampling in "mw", "mwss", "dh", "gl":
        for method, backend in BACKENDS.items():
            plan = numbasht.Plan(L, spin, sampling=sampling, method=method, layout="packed")
            maps = plan.inverse(alm)
            by_library[backend].append(error(plan.forward(maps), alm))
        theirs = references.ducc_synthesis(alm, L, spin, sampling, maps.shape[-2:])
        by_library["ducc0"].append(
            error(references.ducc_adjoint(theirs, L, spin, sampling, weighted=True), alm)
        )
    return [
        L,
        spin,
        *(" / ".join(f"{e:.1e}" for e in errors) for errors in zip(*by_library.values(), strict=True)),
    ]


def polar_rings(rng: np.random.Generator, nside: int, spin: int) -> Row:
    L, mmax, rings = 2 * nside, 47, 8  # higher orders are below 1e-20 on these rings
    alm = random_alm(rng, L, spin, mmax)
    (l, m), (e, b) = references.degrees_and_orders(L, mmax), -alm if spin else (alm, 0)
    flm = np.zeros((L, 2 * mmax + 1), complex)
    flm[l, mmax - m], flm[l, mmax + m] = (-1.0) ** m * np.conj(e - 1j * b), e + 1j * b
    polar = itertools.islice(direct_sums.healpix_rings(nside), rings)
    exact = direct_sums.synthesis(flm, range(-mmax, mmax + 1), spin, polar)
    results = [
        numbasht.Plan(L, spin, nside, "healpix", method, layout="packed", mmax=mmax).inverse(alm)
        for method in BACKENDS
    ]
    results.append(references.ducc_synthesis(alm, L, spin, "healpix", (12 * nside**2,), mmax))
    caps = (maps[..., : exact.size] for maps in results)
    return [nside, L - 1, spin, *(float(error(cap[0] + 1j * cap[1] if spin else cap, exact)) for cap in caps)]


def single_precision(rng: np.random.Generator, L: int, sampling: str, spin: int) -> Row:
    options = {"nside": L // 2 if sampling == "healpix" else None, "sampling": sampling, "layout": "packed"}
    alm = random_alm(rng, L, spin).astype(np.complex64)
    double = numbasht.Plan(L, spin, **options, dtype=np.float64)
    maps = double.inverse(alm)
    rounded, starts = maps.astype(np.float32), double._problem.grid.offsets
    analysed = double.forward(rounded)

    def by_ring(values: Any) -> Any:
        return np.add.reduceat((values.reshape(2 if spin else 1, -1) ** 2).sum(0), starts)

    errors = []
    for method in BACKENDS:
        plan = numbasht.Plan(L, spin, **options, method=method, precision="single")
        found = plan.inverse(alm)
        worst = np.sqrt(by_ring(found - maps) / by_ring(maps)).max()
        errors.append((error(found, maps), worst, error(plan.forward(rounded), analysed)))
    return [L, sampling, spin, *(" / ".join(f"{e:.1e}" for e in each) for each in zip(*errors, strict=True))]


def convergence(rng: np.random.Generator, nside: int, plot: Path) -> Iterator[Row]:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    limits = {"2 nside": 2 * nside, "2.5 nside": 5 * nside // 2, "3 nside - 1": 3 * nside - 1}
    for colour, (label, lmax) in enumerate(limits.items()):
        alm = random_alm(rng, lmax + 1)
        sky = hp.alm2map(alm, nside, method="cpu")
        for weights in False, True:
            found = (hp.map2alm(sky, lmax, iter=k, use_weights=weights, method="cpu") for k in range(11))
            errors = [error(each, alm) for each in found]
            name = f"lmax = {label}" + ", ring weights" * weights
            axes.semilogy(errors, ".--" if weights else "o-", color=f"C{colour}", label=name)
            yield [label, "yes" if weights else "no", *(errors[count] for count in (*ITERATIONS, 10))]
    axes.set(xlabel="iter", ylabel="Relative error of the coefficients", title=f"HEALPix, nside {nside}")
    axes.legend(fontsize="small")
    figure.savefig(plot, dpi=100)


def least_squares(rng: np.random.Generator, nside: int) -> Iterator[Row]:
    for lmax in 2 * nside, 5 * nside // 2, 3 * nside - 1:
        alm = random_alm(rng, lmax + 1)
        sky = hp.alm2map(alm, nside, method="cpu")
        found, residual, iterations = hp.map2alm_lsq(sky, lmax, lmax, maxiter=2000, method="cpu")
        yield [nside, lmax, iterations, residual, error(found, alm)]


PAGE = """\
# Accuracy

`{command}` writes this page and its plot, so edit that script to change them.
Hardware: {hardware}. References: healpy {healpy} and ducc0 {ducc0}.

Each figure is a relative error in the L2 norm, with unit Gaussians in every coefficient or pixel.
All but the last section are in double precision.

## HEALPix against healpy

The difference between `numbasht.healpy` and healpy on the same input: `alm2map` and `map2alm`, or their `_spin`
versions, where the worse of the two fields is shown. healpy's refinements are `alm += map2alm(map - alm2map(alm))`
with its own transforms. The differences include healpy's rounding errors.

{against_healpy}

## What `iter` buys on HEALPix

A sum over HEALPix pixels is not an exact integral. These are the errors of `map2alm` on a band-limited map at
nside {nside}. They belong to the grid, and healpy has the same ones.

![The error of map2alm against iter, for three band limits](convergence.png)

{convergence}

`map2alm_lsq` and `Plan.solve` converge where `iter` stalls. With `tol=1e-10`:

{least_squares}

### Choosing

| Case | Choose |
|---|---|
| lmax up to 2 nside | `iter=3` for most work. Each refinement gains almost a digit, and on a large map [costs far less than a transform](mathematics.md#from-a-few-rings). `use_weights=True` makes that more than a digit, but each then costs almost two transforms |
| lmax up to 2.5 nside | More refinements for the same error. Ring weights no longer help |
| lmax near 3 nside - 1, healpy's default | Lower `lmax` if you can. If not, use least squares, and allow hundreds of iterations or more |
| lmax above 3 nside - 1 | Least squares. Refinement stalls, and where it would diverge its [step is shortened](mathematics.md#the-length-of-the-step). Past about 3.46 nside there are more unknowns than pixels, and a small residual proves nothing |
| Noisy or masked maps | Power above `lmax` aliases into the result whatever `iter` is, so a few refinements are enough |

## Round trips on the exact grids

`forward(inverse(alm))` against `alm`, for real maps. Each cell is {libraries}.

{round_trips}

## Polar rings against extended precision

Synthesis on the 8 northernmost HEALPix rings, where the Legendre recurrence loses most, against direct sums in
`numpy.longdouble` ({bits} bits of mantissa).

{polar_rings}

## Single precision

[`precision="single"`](precision.md) against double precision, on the same float32 input. Each cell is {backends}.

{single_precision}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=ROOT / "docs", help="the folder for the page and plot")
    parser.add_argument("--quick", action="store_true", help="small sizes only")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    rng, quick, nside = np.random.default_rng(0), options.quick, 64
    cases = SMALL_CASES if quick else SMALL_CASES + LARGE_CASES
    sizes = itertools.product((64, 256) if quick else (64, 256, 1024, 2048), (0, 2, 20))
    single_cases = itertools.product((256,) if quick else (256, 1024, 4096), ("healpix", "gl"), (0, 2))
    page = PAGE.format(
        command="python benchmarks/accuracy.py" + " --quick" * quick,
        hardware=hardware.description(),
        healpy=healpy.__version__,
        ducc0=ducc0.__version__,
        nside=nside,
        libraries=" / ".join([*(f"numbasht on the {name}" for name in BACKENDS.values()), "ducc0"]),
        backends=" / ".join(f"the {name}" for name in BACKENDS.values()),
        bits=np.finfo(np.longdouble).nmant + 1,
        against_healpy=table(
            ["nside", "lmax", "Spin", "Backend", "Synthesis", *(f"Analysis, iter {k}" for k in ITERATIONS)],
            (row for case in cases for row in against_healpy(rng, *case)),
        ),
        convergence=table(
            ["lmax", "Ring weights", *(f"iter {count}" for count in (*ITERATIONS, 10))],
            convergence(rng, nside, options.output / "convergence.png"),
        ),
        least_squares=table(["nside", "lmax", "Iterations", "Residual", "Error"], least_squares(rng, 32)),
        round_trips=table(
            ["L", "Spin", "mw", "mwss", "dh", "gl"], (round_trips(rng, *size) for size in sizes)
        ),
        polar_rings=table(
            ["nside", "lmax", "Spin", *BACKENDS.values(), "ducc0"],
            (polar_rings(rng, 512 if quick else 2048, spin) for spin in (0, 2)),
        ),
        single_precision=table(
            ["L", "Sampling", "Spin", "Synthesis", "Its worst ring", "Analysis"],
            (single_precision(rng, *case) for case in single_cases),
        ),
    )
    (options.output / "accuracy.md").write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
