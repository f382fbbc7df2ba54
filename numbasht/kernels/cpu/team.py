"""Run the stages of a job on a team of threads, none of which needs the GIL on the way.

Handing the GIL from thread to thread takes tens of microseconds, which on 16 cores is more than the stages
of a mid-sized transform last. So helpers live in here, asleep on locks of their own between jobs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from numbasht.kernels.language import I32, I64, Longs, advance, compiles, inline

# A stage is a row of words. Its counters have cache lines of their own.
FUNCTION, ARGUMENTS, TASKS, MOST_THREADS, BUDGET, CLAIMED, DONE, STAGE_WORDS = 0, 1, 2, 3, 4, 8, 16, 24
# The team's board says what the job is. The addresses of the helpers' locks follow it.
JOB, STAGES, THREADS, STOPPED, AWAKE, LOCKS = 0, 1, 2, 3, 8, 16
SERVE, START, RESUME, STOP = range(4)
_IS_X86, _IS_ARM = (
    binding.get_process_triple().startswith(names) for names in ("x86_64", ("aarch64", "arm64"))
)
_IEEE_MODE = 0x1F80 if _IS_X86 else 0  # rounding to nearest, with no flush to zero, which XLA turns on
FLUSHING_MODE = _IEEE_MODE | (0x8040 if _IS_X86 else 1 << 24)  # subnormal numbers count as zero


class Team(NamedTuple):
    board: Longs
    acquire: int  # C functions: CPython's for its locks, and the system's that yields the processor
    release: int
    give_way: int


def _native(*args: int) -> int:
    raise RuntimeError("this function only exists inside a compiled kernel")


def _add(counter: Longs, amount: int) -> int:
    """Atomically. Returns the value before."""
    return _native()


@compiles(_add, lambda counter, amount: types.int64(counter, types.int64))
def _add_atomically(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.atomic_rmw("add", *args, "acq_rel")


def _read(counter: Longs) -> int:
    """What the thread that changed it wrote before is then visible too."""
    return _native()


@compiles(_read, lambda counter: types.int64(counter))
def _read_atomically(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load_atomic(args[0], "acquire", 8)


def _call(function: int, *args: Any) -> int:
    return _native()


@compiles(_call, lambda *args: types.void(*map(types.unliteral, args)))
def _call_address(context: Any, builder: Any, signature: Any, args: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64] * (len(args) - 1))
    builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])


def _words_at(address: int) -> Longs:
    return _native()


@compiles(_words_at, lambda address: types.CPointer(types.int64)(types.int64))
def _pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.inttoptr(args[0], context.get_value_type(signature.return_type))


def swap_mode(mode: int) -> int:
    """Set this thread's floating-point mode, which it inherited from its maker. Returns the one before."""
    return _native()


@compiles(swap_mode, lambda mode: types.int64(types.int64))
def _swap_control_register(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    def call(name: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

    if _IS_X86:
        word = cgutils.alloca_once(builder, I32)
        call("llvm.x86.sse.stmxcsr", ir.VoidType(), word)
        before = builder.zext(builder.load(word), I64)
        builder.store(builder.trunc(args[0], I32), word)
        call("llvm.x86.sse.ldmxcsr", ir.VoidType(), word)
    elif _IS_ARM:
        before = call("llvm.aarch64.get.fpcr", I64)
        call("llvm.aarch64.set.fpcr", ir.VoidType(), args[0])
    else:
        before = args[0]
    return before


@inline
def _wake_next(team: Team, member: int) -> None:
    """Each member wakes two more, as a wake-up is a system call."""
    for helper in range(2 * member + 1, min(2 * member + 3, team.board[THREADS])):
        _call(team.release, team.board[LOCKS + helper])


@inline
def _work(team: Team, member: int) -> bool:
    """Claim tasks, stage by stage. The leader, member 0, breaks off with False when its budget is spent."""
    board = team.board
    for number in range(board[STAGES]):
        stage, ran = advance(_words_at(board[JOB]), STAGE_WORDS * number), 0
        while member < stage[MOST_THREADS] and not _read(advance(board, STOPPED)):
            if member == 0 and ran == stage[BUDGET]:
                return False
            task = _add(advance(stage, CLAIMED), 1)
            if task >= stage[TASKS]:
                break
            _call(stage[FUNCTION], stage[ARGUMENTS], task, member)
            _add(advance(stage, DONE), 1)
            ran += 1
        while _read(advance(stage, DONE)) < stage[TASKS] and not _read(advance(board, STOPPED)):
            _call(team.give_way)
    return True


def take_part() -> Callable[[Team, int, int], None]:
    def kernel(team: Team, role: int, member: int) -> None:
        """A job is over when the board's THREADS is 0. Until then the leader must RESUME or STOP it."""
        board, callers_mode = team.board, swap_mode(_IEEE_MODE)
        while role == SERVE:  # if Ctrl-C led to two helpers for one lock, each wake-up still goes to just one
            _call(team.acquire, board[LOCKS + member], 1)
            _wake_next(team, member)
            _work(team, member)
            _add(advance(board, AWAKE), -1)
        if role == START:
            for number in range(board[STAGES]):
                stage = advance(_words_at(board[JOB]), STAGE_WORDS * number)
                stage[CLAIMED], stage[DONE] = 0, 0
            board[STOPPED], board[AWAKE] = 0, board[THREADS] - 1
            _wake_next(team, 0)
        if role == STOP:
            _add(advance(board, STOPPED), 1)
        if role == STOP or _work(team, 0):
            while _read(advance(board, AWAKE)) > 0:
                _call(team.give_way)
            board[THREADS] = 0
        swap_mode(callers_mode)

    return kernel
