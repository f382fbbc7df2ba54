"""Time an operator's launches, and find and remember the configuration that is fastest on this card."""

from __future__ import annotations

import dataclasses
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from numbasht._compiler import disk_cache
from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._devices.cuda.backend import CudaBackend, limits_of
from numbasht._geometry.problem import Problem
from numbasht._operators.base import FORWARD, INVERSE, Ends, Operator, Tables
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic
from numbasht._planner import CudaConfig, candidates
from numbasht._runtime.program import choose_chunk
from numbasht._version import __version__
from numbasht.kernels import vectors
from numbasht.kernels.arrays import numbers
from numbasht.kernels.legendre.cuda import Blocks

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device

FORMAT = 1
_NOISE_PERIOD = 1 << 16
_WORTH_CHANGING = 0.98  # A smaller gain is within the noise.


def _one_run(backend: Backend, launches: list[Launch], stream: int) -> list[float]:
    if isinstance(backend, CudaBackend):
        events = [backend.device.new_event(timing=True) for _ in range(len(launches) + 1)]
        for launch in launches:  # This keeps the card busy, so that the host's launch time is not counted.
            launch(stream)
        events[0].record(stream)
        for launch, event in zip(launches, events[1:], strict=True):
            launch(stream)
            event.record(stream)
        events[-1].wait()
        return [end.seconds_since(start) for start, end in pairwise(events)]
    times = [time.perf_counter()]
    for launch in launches:
        launch(stream)
        times.append(time.perf_counter())
    return list(np.diff(times))


def _fill_with_noise(backend: Backend, memory: Memory, stream: int) -> None:
    """Fill memory with copies of a short run of noise. Zeros would draw less power, and run faster."""
    width = backend.real_bytes
    period = min(memory.nbytes // width, _NOISE_PERIOD)
    noise = np.random.default_rng(0).normal(size=period).astype(f"f{width}")
    backend.copy_in(memory, noise.ctypes.data, noise.nbytes, stream)
    rest = Memory(memory.address + noise.nbytes, 0)
    whole, remainder = divmod(memory.nbytes // width - noise.size, noise.size)
    for layers, size in (whole, noise.size), (1, remainder):
        if layers and size:
            backend.each(vectors.repeat, vectors.Repetition(rest, memory, size), (size, 1, layers))(stream)
        rest = Memory(rest.address + width * size * layers, 0)


def launch_times(
    operator: Operator, tables: Tables, maps: int = 1, repeats: int = 5
) -> list[tuple[str, float]]:
    """Return each launch's name and median time in seconds, on noise in the backend's precision."""
    backend = tables.backend
    stream = backend.host_stream
    with backend.exclusive(stream):
        source = backend.allocate(backend.real_bytes * operator.source.real_size * maps)
        target = backend.allocate(backend.real_bytes * operator.target.real_size * maps)
        _fill_with_noise(backend, source, stream)
        launches = operator.launches(tables, Ends(numbers(source), numbers(target), maps))
        runs = [_one_run(backend, launches, stream) for _ in range(repeats + 1)][1:]
    return [
        (launch.name, float(median)) for launch, median in zip(launches, np.median(runs, axis=0), strict=True)
    ]


def _key(problem: Problem, device: Device, batch: int) -> tuple[object, ...]:
    """Return a record's key. The disk cache adds a digest of the kernels, so any change retires it."""
    return "tuned", FORMAT, __version__, device.name, problem, batch


def remembered(problem: Problem, device: Device, batch: int) -> CudaConfig | None:
    """Return the winner of an earlier tuning, or None if its record is missing, stale or damaged."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        stored = json.loads(disk_cache.read("cuda", _key(problem, device, batch)) or b"")
        if stored["format"] == FORMAT:
            fields = stored["config"]
            shapes = {name: Blocks(*value) for name, value in fields.items() if isinstance(value, list)}
            return CudaConfig(**fields | shapes)
    return None


def seconds(problem: Problem, device: Device, batch: int, config: CudaConfig) -> float:
    """Return the card's time for one map's inverse and, if the grid allows it, forward transform."""
    sphere = SphereTables(problem, CudaBackend(device, config, problem.single))
    total = 0.0
    for direction in (INVERSE,) if problem.no_analysis else (INVERSE, FORWARD):
        operator = Harmonic(problem, direction)
        maps = choose_chunk(operator, sphere, batch, True, device.host_stream)
        times = launch_times(operator, sphere, maps, repeats=9 if problem.L < 2048 else 1)
        total += sum(duration for _, duration in times) / maps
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
            if (trial_time := seconds(problem, device, batch, config)) < _WORTH_CHANGING * best_time:
                best = config
                best_time = trial_time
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
