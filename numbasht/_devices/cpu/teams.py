"""Launches on the CPU, and the teams of threads that run them.

A launch is a number of independent tasks. A job is several launches in a row, for which a team is woken only
once. This module starts the threads and lays out the job's table; `native.py` has the loop that runs it.
"""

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
from numbasht._devices.cpu.native import JOB, LAUNCHES, LOCKS, RESUME, ROW_WORDS, SERVE, START, STOP, THREADS

_THREAD_WORTH = 60_000  # This many nanoseconds of work pay for waking one more thread.
_INTERRUPTIBLE = 5e7  # After about this many nanoseconds the leader returns to Python, to notice Ctrl-C.
_MOST_TEAMS = 4  # No more teams than this get helpers. Further concurrent jobs run on their caller alone.


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _system_functions() -> tuple[int, int, int]:
    if sys.platform == "win32":
        yield_processor = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_processor = ctypes.CDLL(None).sched_yield
    acquire_lock = ctypes.pythonapi.PyThread_acquire_lock
    release_lock = ctypes.pythonapi.PyThread_release_lock
    return _address(acquire_lock), _address(release_lock), _address(yield_processor)


class _Team:
    """A team is whichever thread brings a job, and helpers that are started when a job first wants them."""

    def __init__(self, most_members: int) -> None:
        self._state = (ctypes.c_int64 * (LOCKS + most_members))()
        args = native.TeamArguments(Memory(ctypes.addressof(self._state), 0), *_system_functions())
        self._arguments = Arguments(args)
        self._take_part = compiled(Kernel(native.take_part), args)
        self._members = 1
        self._most_members = most_members
        self._job: Job | None = None  # This keeps the job's table alive while helpers may read it.

    def _serve(self, member: int, starter: int) -> None:
        if threading.get_native_id() != starter:
            self._take_part(self._arguments.address, SERVE, member)

    def _grow(self, members: int) -> None:
        starter = threading.get_native_id()
        # No thread can start at the system's limit or at exit. The existing members then do the work.
        with suppress(RuntimeError, MemoryError):
            while self._members < members and not sys.is_finalizing():
                if not self._state[LOCKS + self._members]:
                    self._state[LOCKS + self._members] = _threads.new_held_c_lock()
                helper = threading.Thread(
                    target=self._serve, args=(self._members, starter), name="numbasht", daemon=True
                )
                helper.start()
                if helper.native_id == starter:  # gevent makes threads into coroutines, which must not block.
                    self._most_members = self._members
                    return
                self._members += 1

    def run(self, job: Job, threads: int) -> None:
        state = self._state
        address = self._arguments.address
        take_part = self._take_part
        if state[THREADS]:  # A second Ctrl-C interrupted the stopping of the last job.
            take_part(address, STOP, 0)
        if self._members < min(threads, self._most_members):
            self._grow(min(threads, self._most_members))
        self._job = job
        try:
            state[JOB] = ctypes.addressof(job.table)
            state[LAUNCHES] = len(job.launches)
            state[THREADS] = min(threads, self._members)
            take_part(address, START, 0)
            while state[THREADS]:
                take_part(address, RESUME, 0)
        finally:
            if state[THREADS]:  # Helpers write to the caller's arrays, so none may be left running.
                take_part(address, STOP, 0)
            self._job = None


_idle_teams: list[_Team] = []
_idle_teams_of_one: list[_Team] = []
_team_count = 0


def _forget_teams() -> None:
    """A forked child has none of its parent's threads, so it must start teams of its own."""
    global _team_count
    _team_count = 0
    _idle_teams.clear()
    _idle_teams_of_one.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_teams)


def _take_team(threads: int) -> tuple[_Team, list[_Team]]:
    """Return a team that no other job is using, and the list to put it back in."""
    global _team_count
    if threads > 1:
        with suppress(IndexError):
            return _idle_teams.pop(), _idle_teams
        if _team_count < _MOST_TEAMS:
            team = _Team(_threads.MAX_THREADS)  # This may compile, so others may have been counted meanwhile.
            if _team_count < _MOST_TEAMS:
                _team_count += 1
                return team, _idle_teams
    with suppress(IndexError):
        return _idle_teams_of_one.pop(), _idle_teams_of_one
    return _Team(1), _idle_teams_of_one


class Tasks:
    """This launch calls a kernel `count` times, on whichever threads are free.

    Each task writes outputs of its own, so their order does not change the result. `nanoseconds` is a guess
    at one thread's time for all of them.
    """

    def __init__(
        self,
        kernel: Kernel,
        args: Any,
        count: int,
        nanoseconds: float,
        most_threads: int = _threads.MAX_THREADS,
    ) -> None:
        self.name = kernel.name
        self.arguments = Arguments(args)
        self.count = count
        self.nanoseconds = nanoseconds
        self.row = [0] * ROW_WORDS
        self.row[native.FUNCTION] = _address(compiled(kernel, args))
        self.row[native.ARGUMENTS] = self.arguments.address
        self.row[native.TASKS] = count
        self.row[native.MOST_THREADS] = most_threads
        self.row[native.BUDGET] = int(count * _INTERRUPTIBLE / max(nanoseconds, 1.0)) + 1

    def __call__(self, stream: int) -> None:
        Job([self])(stream)


class Job:
    """This launch runs several others one after another, on threads that are woken only once."""

    name = "job"

    def __init__(self, launches: list[Tasks]) -> None:
        self.launches = launches
        self.table = (ctypes.c_int64 * (ROW_WORDS * len(launches)))()
        self.table[:] = [word for launch in launches for word in launch.row]
        self._nanoseconds = sum(launch.nanoseconds for launch in launches)
        self._most_tasks = max(launch.count for launch in launches)

    def __call__(self, stream: int) -> None:
        for launch in self.launches:
            launch.arguments.read_parameters()
        useful_threads = min(int(self._nanoseconds // _THREAD_WORTH), self._most_tasks)
        threads = 1 if useful_threads < 2 else min(useful_threads, _threads.num_threads())
        team, idle = _take_team(threads)
        try:
            team.run(self, threads)
        finally:
            idle.append(team)
