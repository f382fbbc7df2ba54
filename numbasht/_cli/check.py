"""`numbasht check`: transform a sky, time it, and compare the results with healpy's."""

from __future__ import annotations

import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy.linalg import norm

from numbasht import _threads
from numbasht._arrays.namespace import narrowed_if
from numbasht._cli.info import SLOW_FLOAT64
from numbasht._cli.skies import Sky
from numbasht._devices.cuda import devices
from numbasht._plan import Plan

_ITERATIONS = 3
_LARGEST_DIFFERENCE = 1e-9  # healpy's own errors come near this above L = 4096.
_LARGEST_RESIDUAL = 1e-4  # A band-limited sky must be this close after the last iteration.


def _row(label: str, *cells: str) -> None:
    print(f"{label:32}{''.join(f'{cell:>12}' for cell in cells)}", flush=True)


def _error_row(label: str, errors: list[float]) -> None:
    _row(label, *(f"{error:.1e}" for error in errors))


def _relative_error(result: Any, reference: Any) -> float:
    # Unlike NumPy's, SciPy's norm of a vector does not overflow, whatever the map's units.
    difference, size = (norm(array.ravel(), check_finite=False) for array in (result - reference, reference))
    return float(difference / size if size else difference)


def _duration(work: Callable[..., Any], *arguments: Any, repeats: int = 1, **options: Any) -> str:
    """Return the shortest time of `repeats` calls, as text."""
    best = np.inf
    for _ in range(repeats):
        start = time.perf_counter()
        work(*arguments, **options)
        best = min(best, time.perf_counter() - start)
    return f"{best:.1f} s" if best >= 1 else f"{1e3 * best:.1f} ms"


def _device(plan: Plan) -> str:
    if plan.backend == "cpu":
        return f"CPU, threads: {_threads.num_threads()} (`numbasht info` says why no GPU is in use)"
    from numbasht._devices.cuda import driver

    ordinal = devices.open_device(None).ordinal
    return f"GPU {ordinal}, {driver.name_of(ordinal)} (times include copies from and to the host)"


class _Field:
    """One column of the report: I, or Q and U together, with its plan and its latest results."""

    def __init__(self, sky: Sky, spin: int, precision: str = "double") -> None:
        self.name = "Q, U" if spin else "I"
        self.rows: slice = slice(-2, None) if spin else slice(1)
        self.plan = Plan(
            sky.L, spin, sky.nside, "healpix", nest=sky.nest, layout="packed", precision=precision
        )
        with np.errstate(
            over="ignore"
        ):  # The row for the difference from double precision shows any overflow.
            self.maps = narrowed_if(precision == "single", sky.maps[self.rows])
        self.alm: Any = None
        self.synthesised: Any = None

    def round_trip(self, iterations: int) -> float:
        self.alm = self.plan.forward(self.maps, iter=iterations)
        self.synthesised = self.plan.inverse(self.alm)
        return _relative_error(self.synthesised, self.maps)


def _offer_single_precision(sky: Sky, fields: list[_Field]) -> None:
    """Advise single precision on a GPU that is slow at float64, and print this card's figures for it."""
    print(f"\n{SLOW_FLOAT64}\nIn single precision")
    singles = [_Field(sky, spin, "single") for spin in sky.spins]
    for field in singles:
        field.round_trip(_ITERATIONS)
    _time_both_ways(singles)
    pairs = zip(singles, fields, strict=True)
    differences = [_relative_error(single.synthesised, double.synthesised) for single, double in pairs]
    _error_row("  difference from double", differences)


def _time_both_ways(fields: list[_Field]) -> None:
    _row("  forward", *(_duration(field.plan.forward, field.maps, repeats=3) for field in fields))
    _row("  inverse", *(_duration(field.plan.inverse, field.alm, repeats=3) for field in fields))


def _differences_from_healpy(sky: Sky, fields: list[_Field]) -> list[float]:
    """Print and return the differences of the latest analysis and synthesis from healpy's."""
    import healpy

    ring_order = healpy.ring2nest(sky.nside, np.arange(sky.maps.shape[1])) if sky.nest else slice(None)
    maps = sky.maps[:, ring_order]
    alm = np.concatenate([field.alm for field in fields])
    if 0 not in sky.spins:  # healpy refines Q and U only together with an I, so it is given a blank one.
        maps, alm = (np.pad(array, [(1, 0), (0, 0)]) for array in (maps, alm))
    their_alm = np.atleast_2d(healpy.map2alm(maps, sky.L - 1, iter=_ITERATIONS))
    their_maps = np.atleast_2d(healpy.alm2map(alm.squeeze(), sky.nside, sky.L - 1))
    forward = [_relative_error(field.alm, their_alm[field.rows]) for field in fields]
    inverse = [_relative_error(field.synthesised[:, ring_order], their_maps[field.rows]) for field in fields]
    _error_row(f"  forward, iter={_ITERATIONS}", forward)
    _error_row("  inverse", inverse)
    return forward + inverse


def run(sky: Sky) -> bool:
    """Print the report, and return whether the results are right."""
    fields = [_Field(sky, spin) for spin in sky.spins]
    print(f"Map      {sky.description}\nDegrees  0 to {sky.L - 1}\nDevice   {_device(fields[0].plan)}\n")
    _row("Time", *(field.name for field in fields))
    _row("  first round trip, with set-up", *(_duration(field.round_trip, 0) for field in fields))
    _time_both_ways(fields)

    print("Residual |f - inverse(forward(f))| / |f|")
    for iterations in range(_ITERATIONS + 1):
        residuals = [field.round_trip(iterations) for field in fields]
        _error_row(f"  iter={iterations}", residuals)
    if not sky.band_limited:
        print(f"  The residual stays large if the map has noise, a mask or degrees above {sky.L - 1}.")

    compared = find_spec("healpy") is not None
    print("Relative difference from healpy" if compared else "healpy is not installed, so is not compared.")
    differences = _differences_from_healpy(sky, fields) if compared else []
    if fields[0].plan.backend == "cuda" and devices.float64_slowdown() > 1:
        _offer_single_precision(sky, fields)

    # These comparisons are written so that a NaN fails them.
    if not all(error <= _LARGEST_DIFFERENCE for error in differences):
        passed, verdict = False, f"FAILED: the difference from healpy is above {_LARGEST_DIFFERENCE:.0e}."
    elif sky.band_limited and not all(error <= _LARGEST_RESIDUAL for error in residuals):
        passed, verdict = False, f"FAILED: the last residual is above {_LARGEST_RESIDUAL:.0e}."
    else:
        passed, verdict = True, "OK: numbasht agrees with healpy." if compared else "OK: the sky round-trips."
    print(f"\n{verdict}")
    return passed
