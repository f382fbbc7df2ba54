"""The compiled loop in which a team of threads runs a job's tasks, and a kernel that touches new pages.

Handing the GIL from thread to thread takes tens of microseconds, which on 16 cores is longer than a stage of
a mid-sized transform. So the helper threads never leave this loop. Between jobs, each sleeps on its own lock.
The thread that brings a job is the team's leader, member 0, and works on it too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler.atomics import (
    IEEE_MODE,
    atomic_add,
    atomic_read,
    call_function,
    swap_mode,
    words_at,
)
from numbasht._compiler.language import Bytes, Longs, advance, inline

# A job is a table of 64-bit words, with a row for each launch. These are the columns.
FUNCTION = 0
ARGUMENTS = 1
TASKS = 2
MOST_THREADS = 3
BUDGET = 4  # The leader returns to Python after this many tasks, so that Ctrl-C is noticed.
CLAIMED = 8  # The two counters of tasks have a cache line each.
DONE = 16
ROW_WORDS = 24

# These are the words of a team's shared state.
JOB = 0  # It holds the address of the job's table.
LAUNCHES = 1
THREADS = 2  # It is 0 between jobs.
STOPPED = 3
AWAKE = 8  # It counts the helpers that have not finished with the job.
LOCKS = 16  # The addresses of the members' locks start here.

# A helper enters the loop once, to SERVE. The leader gives the other commands.
SERVE, START, RESUME, STOP = range(4)


class TeamArguments(NamedTuple):
    """These are the team's shared state, and the addresses of the C functions that the loop calls."""

    state: Longs
    acquire_lock: int
    release_lock: int
    yield_processor: int


@inline
def _wake_next(team: TeamArguments, member: int) -> None:
    """Wake two more members. A wake-up is a system call, so the team shares that work as a binary tree."""
    for helper in range(2 * member + 1, min(2 * member + 3, team.state[THREADS])):
        call_function(team.release_lock, team.state[LOCKS + helper])


@inline
def _run_tasks(team: TeamArguments, member: int) -> bool:
    """Claim and run tasks, finishing each launch before the next. Return False if the leader broke off."""
    state = team.state
    for number in range(state[LAUNCHES]):
        launch = advance(words_at(state[JOB]), ROW_WORDS * number)
        tasks_run = 0
        while member < launch[MOST_THREADS] and not atomic_read(advance(state, STOPPED)):
            if member == 0 and tasks_run == launch[BUDGET]:
                return False
            task = atomic_add(advance(launch, CLAIMED), 1)
            if task >= launch[TASKS]:
                break
            call_function(launch[FUNCTION], launch[ARGUMENTS], task, member)
            atomic_add(advance(launch, DONE), 1)
            tasks_run += 1
        while atomic_read(advance(launch, DONE)) < launch[TASKS] and not atomic_read(advance(state, STOPPED)):
            call_function(team.yield_processor)
    return True


def take_part() -> Callable[[TeamArguments, int, int], None]:
    def kernel(team: TeamArguments, command: int, member: int) -> None:
        """Do one member's share. Until THREADS is 0 again, the leader must RESUME or STOP the job."""
        state = team.state
        callers_mode = swap_mode(IEEE_MODE)
        # Ctrl-C can lead to two helpers for one lock. That is safe, as each wake-up reaches only one.
        while command == SERVE:
            call_function(team.acquire_lock, state[LOCKS + member], 1)
            _wake_next(team, member)
            _run_tasks(team, member)
            atomic_add(advance(state, AWAKE), -1)
        if command == START:
            for number in range(state[LAUNCHES]):
                launch = advance(words_at(state[JOB]), ROW_WORDS * number)
                launch[CLAIMED] = 0
                launch[DONE] = 0
            state[STOPPED] = 0
            state[AWAKE] = state[THREADS] - 1
            _wake_next(team, 0)
        if command == STOP:
            atomic_add(advance(state, STOPPED), 1)
        if command == STOP or _run_tasks(team, 0):
            while atomic_read(advance(state, AWAKE)) > 0:
                call_function(team.yield_processor)
            state[THREADS] = 0
        swap_mode(callers_mode)

    return kernel


PAGE = 4 << 10
HUGE_PAGE = 2 << 20


class Pages(NamedTuple):
    target: Bytes
    address: int  # This is `target` again, as a number.
    nbytes: int


def touch() -> Callable[[Pages, int, int], None]:
    """Touch the pages of a result before the stages write it, one huge page for each task.

    Threads that reach a new huge page together each have the system clear one, and all but one are wasted.
    """

    def task(args: Pages, number: int, _thread: int) -> None:
        first = number * HUGE_PAGE - (args.address & (HUGE_PAGE - 1))
        for offset in range(max(first, 0), min(first + HUGE_PAGE, args.nbytes), PAGE):
            args.target[offset] = 0

    return task
