"""CPU launches: a kernel's tasks, and jobs of several such stages, for `native.py` to run."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from numbasht import _threads
from numbasht._compiler.binding import Arguments, Kernel, Memory
from numbasht._compiler.supply import compiled
from numbasht._devices.cpu import native
from numbasht._devices.cpu.native import (
    BUDGET,
    JOB,
    LOCKS,
    RESUME,
    SERVE,
    STAGE_WORDS,
    STAGES,
    START,
    STOP,
    THREADS,
    Team,
)

_THREAD_WORTH = 60_000  # nanoseconds of work that pay for waking one more thread
_MOST_TEAMS = 4
_INTERRUPTIBLE = 5e7  # nanoseconds after which the calling thread comes back to Python, for Ctrl-C


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _system_functions() -> tuple[int, int, int]:
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    python = ctypes.pythonapi
    return _address(python.PyThread_acquire_lock), _address(python.PyThread_release_lock), _address(give_way)


class _Team:
    """A leader, who is whichever thread runs a job, and up to `most` - 1 helpers, started on demand."""

    def __init__(self, most: int) -> None:
        self._board = (ctypes.c_int64 * (LOCKS + most))()
        record = Team(Memory(ctypes.addressof(self._board), 0), *_system_functions())
        self._arguments, self._take_part = Arguments(record), compiled(Kernel(native.take_part), record)
        self._size, self._most, self._job = 1, most, None

    def _serve(self, member: int, starter: int) -> None:
        if threading.get_native_id() != starter:
            self._take_part(self._arguments.address, SERVE, member)

    def _grow(self, size: int) -> None:
        python = ctypes.pythonapi
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", python))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
            ("PyThread_acquire_lock", python)
        )
        # No thread starts at the system's limit or at exit. The others then do the work.
        with suppress(RuntimeError):
            while self._size < size and not sys.is_finalizing():
                if not self._board[LOCKS + self._size]:
                    if not (lock := new_lock()):
                        return
                    acquire(lock, 1)
                    self._board[LOCKS + self._size] = lock
                own = threading.get_native_id()
                helper = threading.Thread(
                    target=self._serve, args=(self._size, own), name="numbasht", daemon=True
                )
                helper.start()
                if helper.native_id == own:  # gevent has made threads into coroutines, which must not block
                    self._most = self._size
                    return
                self._size += 1

    def run(self, job: Any, threads: int) -> None:
        board, address, take_part = self._board, self._arguments.address, self._take_part
        if board[THREADS]:  # a second Ctrl-C cut the last job's ending short
            take_part(address, STOP, 0)
        if self._size < min(threads, self._most):
            self._grow(min(threads, self._most))
        self._job = job
        try:
            board[JOB], board[STAGES] = ctypes.addressof(job.stages), len(job.launches)
            board[THREADS] = min(threads, self._size)
            take_part(address, START, 0)
            while board[THREADS]:
                take_part(address, RESUME, 0)
        finally:
            if board[THREADS]:  # helpers write to the caller's arrays, so none may be left running
                take_part(address, STOP, 0)
            self._job = None


class _Teams:
    """Concurrent jobs each take a team. Once `_MOST_TEAMS` have helpers, further ones run alone."""

    def __init__(self) -> None:
        self._with_helpers: list[_Team] = []
        self._alone: list[_Team] = []
        self._count = 0

    def _take(self, threads: int) -> tuple[_Team, list[_Team]]:
        if threads > 1:
            with suppress(IndexError):
                return self._with_helpers.pop(), self._with_helpers
            if self._count < _MOST_TEAMS:
                self._count += 1
                return _Team(_threads.MAX_THREADS), self._with_helpers
        with suppress(IndexError):
            return self._alone.pop(), self._alone
        return _Team(1), self._alone

    def run(self, job: Job, threads: int) -> None:
        taken, idle = self._take(threads)
        try:
            taken.run(job, threads)
        finally:
            idle.append(taken)


_teams = _Teams()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_teams.__init__)  # type: ignore[misc]


class Tasks:
    """A kernel's tasks, which threads claim in turn. Each has its own outputs, so the order is immaterial.

    `nanoseconds` is a guess at one thread's time for all of them.
    """

    def __init__(
        self,
        kernel: Kernel,
        args: Any,
        count: int,
        nanoseconds: float,
        most_threads: int = _threads.MAX_THREADS,
    ) -> None:
        self.name, self.arguments, self.count, self.nanoseconds = (
            kernel.name,
            Arguments(args),
            count,
            nanoseconds,
        )
        self.words = [0] * STAGE_WORDS
        budget = int(count * _INTERRUPTIBLE / max(nanoseconds, 1.0)) + 1
        self.words[: BUDGET + 1] = (
            _address(compiled(kernel, args)),
            self.arguments.address,
            count,
            most_threads,
            budget,
        )

    def __call__(self, stream: int) -> None:
        Job([self])(stream)


class Job:
    """Stages that run one after the other, on threads that are woken once."""

    name = "job"

    def __init__(self, launches: list[Tasks]) -> None:
        self.launches = launches
        self.stages = (ctypes.c_int64 * (STAGE_WORDS * len(launches)))()
        self.stages[:] = [word for launch in launches for word in launch.words]
        self._nanoseconds, self._widest = (
            sum(launch.nanoseconds for launch in launches),
            max(launch.count for launch in launches),
        )

    def __call__(self, stream: int) -> None:
        for launch in self.launches:
            launch.arguments.read_parameters()
        wanted = min(int(self._nanoseconds // _THREAD_WORTH), self._widest)
        _teams.run(self, 1 if wanted < 2 else min(wanted, _threads.num_threads()))
