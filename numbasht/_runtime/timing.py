"""Time each launch of an operator, for the tuner and the benchmarks."""

from __future__ import annotations

import time
from itertools import pairwise

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend, Launch
from numbasht._devices.cuda.backend import CudaBackend
from numbasht._operators.base import Ends, Operator, Tables
from numbasht.kernels import vectors
from numbasht.kernels.arrays import numbers

_NOISE_PERIOD = 1 << 16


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
        source = backend.allocate(backend.real_bytes * operator.source.parts * maps)
        target = backend.allocate(backend.real_bytes * operator.target.parts * maps)
        _fill_with_noise(backend, source, stream)
        launches = operator.launches(tables, Ends(numbers(source), numbers(target), maps))
        runs = [_one_run(backend, launches, stream) for _ in range(repeats + 1)][1:]
    return [
        (launch.name, float(seconds))
        for launch, seconds in zip(launches, np.median(runs, axis=0), strict=True)
    ]
