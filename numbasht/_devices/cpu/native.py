"""Run the stages of a job on a team of threads, none of which needs the GIL on the way.

Handing the GIL from thread to thread takes tens of microseconds, which on 16 cores is more than the stages
of a mid-sized transform last. So helpers live in here, asleep on locks of their own between jobs.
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

# A stage is a row of words. Its counters have cache lines of their own.
FUNCTION, ARGUMENTS, TASKS, MOST_THREADS, BUDGET, CLAIMED, DONE, STAGE_WORDS = 0, 1, 2, 3, 4, 8, 16, 24
# The team's board says what the job is. The addresses of the helpers' locks follow it.
JOB, STAGES, THREADS, STOPPED, AWAKE, LOCKS = 0, 1, 2, 3, 8, 16
SERVE, START, RESUME, STOP = range(4)


class Team(NamedTuple):
    board: Longs
    acquire: int  # C functions: CPython's for its locks, and the system's that yields the processor
    release: int
    give_way: int


@inline
def _wake_next(team: Team, member: int) -> None:
    """Each member wakes two more, as a wake-up is a system call."""
    for helper in range(2 * member + 1, min(2 * member + 3, team.board[THREADS])):
        call_function(team.release, team.board[LOCKS + helper])


@inline
def _work(team: Team, member: int) -> bool:
    """Claim tasks, stage by stage. The leader, member 0, breaks off with False when its budget is spent."""
    board = team.board
    for number in range(board[STAGES]):
        stage, ran = advance(words_at(board[JOB]), STAGE_WORDS * number), 0
        while member < stage[MOST_THREADS] and not atomic_read(advance(board, STOPPED)):
            if member == 0 and ran == stage[BUDGET]:
                return False
            task = atomic_add(advance(stage, CLAIMED), 1)
            if task >= stage[TASKS]:
                break
            call_function(stage[FUNCTION], stage[ARGUMENTS], task, member)
            atomic_add(advance(stage, DONE), 1)
            ran += 1
        while atomic_read(advance(stage, DONE)) < stage[TASKS] and not atomic_read(advance(board, STOPPED)):
            call_function(team.give_way)
    return True


def take_part() -> Callable[[Team, int, int], None]:
    def kernel(team: Team, role: int, member: int) -> None:
        """A job is over when the board's THREADS is 0. Until then the leader must RESUME or STOP it."""
        board, callers_mode = team.board, swap_mode(IEEE_MODE)
        while role == SERVE:  # if Ctrl-C led to two helpers for one lock, each wake-up still goes to just one
            call_function(team.acquire, board[LOCKS + member], 1)
            _wake_next(team, member)
            _work(team, member)
            atomic_add(advance(board, AWAKE), -1)
        if role == START:
            for number in range(board[STAGES]):
                stage = advance(words_at(board[JOB]), STAGE_WORDS * number)
                stage[CLAIMED], stage[DONE] = 0, 0
            board[STOPPED], board[AWAKE] = 0, board[THREADS] - 1
            _wake_next(team, 0)
        if role == STOP:
            atomic_add(advance(board, STOPPED), 1)
        if role == STOP or _work(team, 0):
            while atomic_read(advance(board, AWAKE)) > 0:
                call_function(team.give_way)
            board[THREADS] = 0
        swap_mode(callers_mode)

    return kernel


PAGE, HUGE_PAGE = 4 << 10, 2 << 20


class Pages(NamedTuple):
    target: Bytes
    address: int  # of `target`
    nbytes: int


def touch() -> Callable[[Pages, int, int], None]:
    """Touch the pages of a result before the stages write it, one huge page for each task.

    Threads that reach a new huge page together each have the system clear one, and all but one are wasted.
    """

    def task(args: Pages, number: int, _thread: int) -> None:
        first = number * HUGE_PAGE - (args.address & (HUGE_PAGE - 1))
        for at in range(max(first, 0), min(first + HUGE_PAGE, args.nbytes), PAGE):
            args.target[at] = 0

    return task
