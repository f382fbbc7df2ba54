"""A set of kernels, compiled side by side by workers and by the process that wants them."""

from __future__ import annotations

import pkgutil
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from numbasht._backends.building.turns import Turn
from numbasht._backends.building.workers import Worker
from numbasht.kernels import disk_cache
from numbasht.kernels.binding import Build
from numbasht.kernels.cpu import compiler as cpu
from numbasht.kernels.cuda import compiler as cuda

Capability = tuple[int, int] | None  # a GPU's, or None for the CPU
Workload = tuple[str, bool]  # the name of a function in `rehearsal.py`, and whether it is in single precision

_LONGEST_WAIT = 60.0  # seconds for a worker, after which this process does without it
_SLOWEST = ("ring_ffts", "sweeps", "legendre")  # to compile, on either device

_made: dict[tuple[str, str], bytes] = {}  # by workers, where the disk would not take it


def stored(build: Build) -> bytes | None:
    return disk_cache.read(build.device, build.key) or _made.get((build.device, repr(build.key)))


def store(build: Build, code: bytes) -> bytes:
    disk_cache.write(build.device, build.key, code)
    if disk_cache.read(build.device, build.key) is None:
        _made[build.device, repr(build.key)] = code
    return code


def _setting(capability: Capability) -> tuple[Any, ...]:
    """What a worker must share with this process, beyond what the keys hold."""
    sources = (disk_cache.name_of(device, ()) for device in ("cpu", "cuda"))
    return *sources, capability and cuda.linker_major()


def _rehearse(capability: Capability, workload: Workload) -> list[Build]:
    """In a worker, which may use the layers above this one."""
    return list(pkgutil.resolve_name("numbasht._cli.rehearsal:builds_of")(capability, workload))


def _warm_up(capability: Capability) -> None:
    if capability:
        cuda.trial_build(capability).run()
    else:
        cpu.warm_up()


def _largest_first(build: Build) -> list[bool]:
    """A stage's kernels stay together, as a process translates the helpers that they share only once."""
    return [not build.kernel.name.startswith(stage) for stage in _SLOWEST]


class Batch:
    """The kernels of one of `rehearsal.py`'s workloads. `turn` ends when no one works on them.

    A worker that fails is dropped. What it leaves is compiled when it is needed, which shows any error.
    """

    def __init__(self, capability: Capability, workload: Workload, turn: Turn) -> None:
        self.capability, self.workload, self._turn = capability, workload, turn
        self.builds: list[Build] = []
        self.failure: Exception | None = None  # the first
        self._queue: deque[Build] = deque()
        self._listed, self._joined = threading.Event(), False
        self._wanted: tuple[object, ...] | None = None  # the key of what this process makes meanwhile
        self._workers: list[Worker] = []
        self._threads: list[threading.Thread] = []

    def start(self, count: int) -> None:
        """With `count` workers that compile. The first lists the kernels, so it starts even if that is 0."""
        try:
            self._workers.extend(Worker() for _ in range(max(count, 1)))
            setting = _setting(self.capability)
            for number, worker in enumerate(self._workers[:]):
                job = worker, setting, number == 0, number < count
                thread = threading.Thread(target=self._direct, args=job, name="numbasht", daemon=True)
                thread.start()
                self._threads.append(thread)
        except Exception as error:  # at the system's limit, at exit, or with CUDA packages that do not load
            self.failure = error
            self.stop()

    def _direct(self, worker: Worker, setting: tuple[Any, ...], lists: bool, compiles: bool) -> None:
        try:
            if worker.call(_setting, self.capability) != setting:
                raise RuntimeError("a new process loads another numbasht, or another nvJitLink")
            if lists:
                self.builds = sorted(
                    worker.call(_rehearse, self.capability, self.workload), key=_largest_first
                )
                self._queue.extend(build for build in self.builds if stored(build) is None)
                self._listed.set()
            else:
                worker.call(_warm_up, self.capability)
            for build in self._taken(from_the_largest=True) if compiles else ():
                store(build, worker.call(build.run))
        except Exception as error:
            self.failure = self.failure or error
        finally:
            if lists:
                self._listed.set()
            worker.close()
            self._workers.remove(worker)
            if not self._workers and not self._joined:
                self._turn.end()

    def _taken(self, from_the_largest: bool) -> Iterator[Build]:
        self._listed.wait(_LONGEST_WAIT)
        with suppress(IndexError):
            while True:
                build = self._queue.popleft() if from_the_largest else self._queue.pop()
                if build.key != self._wanted:
                    yield build

    def finish(self, wanted: Build | None) -> None:
        """Work until all is done. While there is no list yet, that means compiling what is `wanted`."""
        self._joined = True
        if wanted and not self._listed.is_set():
            self._wanted = wanted.key
            store(wanted, wanted.run())
        for build in self._taken(from_the_largest=False):
            with suppress(Exception):
                store(build, build.run())
        for thread in self._threads:
            thread.join(_LONGEST_WAIT)

    def stop(self) -> None:
        self._queue.clear()
        self._listed.set()
        for worker in self._workers[:]:
            worker.kill()
        self._turn.end()
