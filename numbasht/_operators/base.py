"""An operator binds its launches once for each batch size and precision, and replays them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from numbasht import _threads
from numbasht._backends.base import Backend, Launch
from numbasht._geometry.problem import Space
from numbasht.kernels.binding import Memory, Parameter
from numbasht.kernels.records import Numbers, numbers

_MOST_PROGRAMS = 64
_MOST_MAPS = 1 << 14  # in a chunk, which keeps the number of blocks in a launch within 32 bits

Settings = tuple[
    tuple[Parameter, float], ...
]  # the values of an operator's parameters, but for its source and target


class Buffer(NamedTuple):
    """A batch of arrays in C order, real or complex as the operator's space says.

    A source that is not yet in that form has `gather(target, first, count)` instead of an address: it
    gives the launch that writes part of the batch in double precision.
    """

    address: int
    single: bool
    on_host: bool
    gather: Callable[[Memory, int, int], Launch] | None = None


class Program(NamedTuple):
    launches: list[Launch]
    source: Memory | Parameter
    target: Memory | Parameter


class Repeated:
    name = "repeated"

    def __init__(self, launches: list[Launch], times: int) -> None:
        self.launches, self.times = launches, times

    def __call__(self, stream: int) -> None:
        for _ in range(self.times):
            for launch in self.launches:
                launch(stream)


class Operator(ABC):
    """A linear map from `source` arrays to `target` arrays. `key` tells it from others on its backend."""

    settings: Settings = ()

    def __init__(self, backend: Backend, key: Hashable, source: Space, target: Space) -> None:
        self.backend, self.key, self.source, self.target = backend, key, source, target

    @abstractmethod
    def launches(self, source: Numbers, target: Numbers, maps: int) -> list[Launch]: ...

    @abstractmethod
    def workspace_bytes(self, maps: int) -> int: ...

    def missing_table_bytes(self) -> int:
        return 0

    def _needed_bytes(self, maps: int, staged: bool) -> int:
        return self.missing_table_bytes() + self.workspace_bytes(maps) + maps * self._staging_bytes(staged)

    def _staging_bytes(self, staged: bool) -> int:
        return 8 * (self.source.parts + self.target.parts) * staged

    def _too_large(self, needed: int, free: int) -> MemoryError:
        where = "host" if self.backend.ordinal is None else f"GPU {self.backend.ordinal}"
        return MemoryError(f"this transform needs {needed} bytes of {where} memory; {free} are free")

    def reserve(self, count: int, staged: bool, other_bytes: int = 0, stream: int | None = None) -> int:
        """How many maps of a batch to take at once, or a MemoryError if even one does not fit.

        `staged` says whether the arrays go through the workspace. `other_bytes` must fit as well.
        """
        backend = self.backend
        key = self.key, count, staged
        if not other_bytes and (chunk := backend.programs.get(key)):
            return int(chunk)
        # Chunks set the order of a GPU's sums, so they must not depend on where the input lies.
        map_bytes = self.workspace_bytes(1) + self._staging_bytes(backend.ordinal is not None)
        most = min(_MOST_MAPS, max(1, backend.batch_bytes // map_bytes))
        chunk = whole = -(-count // -(-count // most))
        with backend.exclusive(backend.host_stream if stream is None else stream):
            free = backend.workspace_bytes
            if self._needed_bytes(chunk, staged) + other_bytes > free:  # asking the system is slow
                free += backend.free_bytes()
            while (needed := self._needed_bytes(chunk, staged) + other_bytes) > free:
                if chunk == 1:
                    raise self._too_large(needed, free)
                chunk = -(-chunk // 2)
            if chunk == whole:
                self._remember(key, chunk)
        return int(chunk)

    def _remember(self, key: Hashable, value: object) -> None:
        if len(self.backend.programs) >= _MOST_PROGRAMS:
            self.backend.programs.clear()
        self.backend.programs[key] = value

    def program_key(self, maps: int, source: Buffer, target: Buffer) -> tuple[Any, ...]:
        """It ends with whether the source, and the target, go through the workspace."""
        on_gpu = self.backend.ordinal is not None
        staged = source.gather is not None or (on_gpu and source.on_host), on_gpu and target.on_host
        return self.key, maps, source.single, target.single, staged

    def program(self, maps: int, source: Buffer, target: Buffer) -> Program:
        """For use inside a turn."""
        backend, key = self.backend, self.program_key(maps, source, target)
        if (program := backend.programs.get(key)) is None:
            ends = [
                backend.workspace(name, 8 * space.parts * maps) if through_workspace else Parameter()
                for name, space, through_workspace in zip(
                    ("source", "target"), (self.source, self.target), key[-1], strict=True
                )
            ]
            launches = self.launches(numbers(ends[0], source.single), numbers(ends[1], target.single), maps)
            touch = backend.first_touch(ends[1], self.target.parts * maps * (4 if target.single else 8))
            program = Program(backend.fused(touch + launches), *ends)
            self._remember(key, program)
        return program

    def _program_that_fits(self, maps: int, source: Buffer, target: Buffer) -> tuple[int, Program]:
        """After an allocation has failed: others can take memory that was free when it was reserved."""
        while True:
            self.backend.release_workspace()
            with suppress(MemoryError):
                return maps, self.program(maps, source, target)
            if maps == 1:
                self.backend.release_workspace()
                staged = source.gather is not None or (source.on_host and self.backend.ordinal is not None)
                raise self._too_large(self._needed_bytes(1, staged), self.backend.free_bytes())
            maps = -(-maps // 2)

    def run(self, source: Buffer, target: Buffer, count: int, chunk: int, stream: int) -> None:
        """Enqueue a batch on `stream`. A target on the host is complete on return."""
        backend = self.backend
        with backend.exclusive(stream):
            if backend.running:
                raise RuntimeError(
                    "this thread is already in a call on this plan, as a signal handler would be"
                )
            try:
                backend.running = True
                for parameter, value in self.settings:
                    parameter.value = value
                self._run_chunks(source, target, count, chunk, stream)
            except BaseException:
                _threads.settle()
                raise
            finally:
                backend.running = False

    def _run_chunks(self, source: Buffer, target: Buffer, count: int, chunk: int, stream: int) -> None:
        source_bytes = self.source.parts * (4 if source.single else 8)
        target_bytes = self.target.parts * (4 if target.single else 8)
        backend, first = self.backend, 0
        while first < count:
            maps = min(chunk, count - first)
            try:
                program = self.program(maps, source, target)
            except MemoryError:
                program = None  # the traceback holds buffers until this block ends
            if program is None:
                maps, program = self._program_that_fits(maps, source, target)
                chunk = maps
            launches, inlet, outlet = program
            if isinstance(inlet, Parameter):
                inlet.value = source.address + first * source_bytes
            elif source.gather is not None:
                source.gather(inlet, first, maps)(stream)
            else:
                backend.copy_in(inlet, source.address + first * source_bytes, maps * source_bytes, stream)
            if isinstance(outlet, Parameter):
                outlet.value = target.address + first * target_bytes
            for launch in launches:
                launch(stream)
            if isinstance(outlet, Memory):
                backend.copy_out(target.address + first * target_bytes, outlet, maps * target_bytes, stream)
            first += maps


def replay(
    backend: Backend, key: Hashable, settings: Settings, source: int, target: int, stream: int
) -> bool:
    """Enqueue a GPU's program, with neither end staged, on new addresses. False if `Operator.run` has to."""
    with backend.exclusive(stream):
        if backend.running or (program := backend.programs.get(key)) is None:
            return False
        try:
            backend.running = True
            launches, inlet, outlet = program
            inlet.value, outlet.value = source, target
            for parameter, value in settings:
                parameter.value = value
            for launch in launches:
                launch(stream)
        finally:
            backend.running = False
    return True
