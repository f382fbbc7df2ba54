"""Time candidate configurations on the card at hand, and remember the fastest."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from numbasht._compiler import disk_cache
from numbasht._devices.cuda.backend import CudaBackend, limits_of
from numbasht._geometry.problem import Problem
from numbasht._operators.base import FORWARD, INVERSE
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic
from numbasht._planner import CudaConfig, candidates
from numbasht._runtime.program import reserve
from numbasht._runtime.timing import launch_times
from numbasht._version import __version__
from numbasht.kernels.legendre.cuda import Blocks

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device

FORMAT = 1
_WORTH_CHANGING = 0.98  # A smaller gain is within the noise.


def _key(problem: Problem, device: Device, batch: int) -> tuple[object, ...]:
    """Return a record's key. The disk cache adds a digest of the kernels, so any change retires it."""
    return "tuned", FORMAT, __version__, device.name, problem, batch


def remembered(problem: Problem, device: Device, batch: int) -> CudaConfig | None:
    """Return the winner of an earlier tuning, or None if its record is missing, stale or damaged."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        stored = json.loads(disk_cache.read("cuda", _key(problem, device, batch)) or b"")
        if stored["format"] == FORMAT:
            fields = stored["config"]
            return CudaConfig(**fields | {name: Blocks(*fields[name]) for name in ("synthesis", "analysis")})
    return None


def seconds(problem: Problem, device: Device, batch: int, config: CudaConfig) -> float:
    """Return the card's time for one map's inverse and, if the grid allows it, forward transform."""
    sphere = SphereTables(problem, CudaBackend(device, config, problem.single))
    total = 0.0
    for direction in (INVERSE,) if problem.no_analysis else (INVERSE, FORWARD):
        operator = Harmonic(problem, direction)
        maps = reserve(operator, sphere, batch, True, device.host_stream)
        times = launch_times(operator, sphere, maps, repeats=9 if problem.L < 2048 else 1)
        total += sum(time for _, time in times) / maps
    return total


def search(
    problem: Problem, device: Device, batch: int, start: CudaConfig, report: Callable[[int, int], None]
) -> tuple[CudaConfig, float, float]:
    """Vary one field of `start` at a time, and return the winner, its time, and the time of `start`."""
    trials: list[dict[str, Any]] = [
        {name: value}
        for name, values in candidates(limits_of(device)).items()
        for value in values
        if value != getattr(start, name)
    ]
    report(0, len(trials))
    best = start
    best_time = start_time = seconds(problem, device, batch, start)
    for done, trial in enumerate(trials, 1):
        config = dataclasses.replace(best, **trial)
        with suppress(MemoryError):
            if (time := seconds(problem, device, batch, config)) < _WORTH_CHANGING * best_time:
                best = config
                best_time = time
        report(done, len(trials))
    return best, best_time, start_time


def _progress_bar(done: int, total: int) -> None:
    bar = "#" * done + "." * (total - done)
    end = "\n" if done == total else ""
    print(f"\rtuning [{bar}] {done}/{total}", end=end, file=sys.stderr, flush=True)


def tune(problem: Problem, device: Device, batch: int, start: CudaConfig) -> tuple[CudaConfig, float, float]:
    """Run `search` behind a progress bar, and keep the winner in the disk cache."""
    result = search(problem, device, batch, start, _progress_bar)
    content = json.dumps({"format": FORMAT, "config": dataclasses.asdict(result[0])})
    disk_cache.write("cuda", _key(problem, device, batch), content.encode())
    return result
