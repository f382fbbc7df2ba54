"""Compile a set of kernels side by side, in worker processes and in the process that wants them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from numbasht._compiler import cpu, cuda, disk_cache
from numbasht._compiler.binding import Build
from numbasht._compiler.claims import Claim
from numbasht._compiler.workers import Worker

Capability = tuple[int, int] | None  # a GPU's, or None for the CPU
# A worker calls this to list the kernels to compile, the slowest first. It must pickle.
Workload = Callable[[Capability], list[Build]]

_LONGEST_WAIT = 60.0  # seconds for a worker, after which this process does without it

_made: dict[tuple[str, str], bytes] = {}  # code that the disk would not take


def stored(build: Build) -> bytes | None:
    return disk_cache.read(build.device, build.key) or _made.get((build.device, repr(build.key)))


def store(build: Build, code: bytes) -> bytes:
    disk_cache.write(build.device, build.key, code)
    if disk_cache.read(build.device, build.key) is None:
        _made[build.device, repr(build.key)] = code
    return code


def _environment(capability: Capability) -> tuple[Any, ...]:
    """Return what a worker must share with this process: the kernels' source and the linker."""
    return disk_cache.name_of("cpu", ()), capability and cuda.linker_major()


def _warm_up(capability: Capability) -> None:
    if capability:
        cuda.trial_build(capability).run()
    else:
        cpu.warm_up()


class BuildBatch:
    """The kernels of one workload, while they are being compiled. `claim` is released when all have stopped.

    A worker that fails is dropped. What it leaves is compiled when it is needed, which shows any error.
    """

    def __init__(self, capability: Capability, workload: Workload, claim: Claim) -> None:
        self.capability = capability
        self._workload = workload
        self._claim = claim
        self.builds: list[Build] = []
        self.failure: Exception | None = None  # the first one
        self._queue: deque[Build] = deque()
        self._listed = threading.Event()
        self._joined = False
        self._wanted: tuple[object, ...] | None = None  # the key of what this process makes meanwhile
        self._workers: list[Worker] = []
        self._threads: list[threading.Thread] = []

    def start(self, count: int) -> None:
        """Start `count` workers. The first also lists the kernels, so it starts even if `count` is 0."""
        try:
            self._workers.extend(Worker() for _ in range(max(count, 1)))
            environment = _environment(self.capability)
            for number, worker in enumerate(self._workers[:]):
                job = worker, environment, number == 0, number < count
                thread = threading.Thread(target=self._supervise, args=job, name="numbasht", daemon=True)
                thread.start()
                self._threads.append(thread)
        except Exception as error:  # at the system's limit, at exit, or with CUDA packages that do not load
            self.failure = error
            self.stop()

    def _supervise(self, worker: Worker, environment: tuple[Any, ...], lists: bool, compiles: bool) -> None:
        try:
            if worker.call(_environment, self.capability) != environment:
                raise RuntimeError("a new process loads another numbasht, or another nvJitLink")
            if lists:
                self.builds = worker.call(self._workload, self.capability)
                self._queue.extend(build for build in self.builds if stored(build) is None)
                self._listed.set()
            else:
                worker.call(_warm_up, self.capability)
            for build in self._taken(slowest_first=True) if compiles else ():
                store(build, worker.call(build.run))
        except Exception as error:
            self.failure = self.failure or error
        finally:
            if lists:
                self._listed.set()
            worker.close()
            self._workers.remove(worker)
            if not self._workers and not self._joined:
                self._claim.release()

    def _taken(self, slowest_first: bool) -> Iterator[Build]:
        self._listed.wait(_LONGEST_WAIT)
        with suppress(IndexError):
            while True:
                build = self._queue.popleft() if slowest_first else self._queue.pop()
                if build.key != self._wanted:
                    yield build

    def finish(self, wanted: Build | None) -> None:
        """Help the workers until all is done. Until there is a list, compile the kernel that is `wanted`."""
        self._joined = True
        if wanted and not self._listed.is_set():
            self._wanted = wanted.key
            store(wanted, wanted.run())
        for build in self._taken(slowest_first=False):
            with suppress(Exception):
                store(build, build.run())
        for thread in self._threads:
            thread.join(_LONGEST_WAIT)

    def stop(self) -> None:
        self._queue.clear()
        self._listed.set()
        for worker in self._workers[:]:
            worker.kill()
        self._claim.release()
