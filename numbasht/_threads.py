"""Choose how many threads to use, share Python work among them, and stay safe under fork and Ctrl-C."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

from numbasht._checks import integer
from numbasht._host_limits import cpu_quota

Item = TypeVar("Item")

MAX_THREADS = 4096

_chosen: int | None = None
_local = threading.local()
_locks: WeakSet[Any] = WeakSet()

# CPython's own locks are portable, and compiled code or the CUDA driver can use them without the GIL.
_allocate_c_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
free_c_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
acquire_c_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def new_held_c_lock() -> int:
    """Return the address of a new lock that is already acquired."""
    address: int | None = _allocate_c_lock()
    if not address:
        raise MemoryError("no lock could be allocated")
    acquire_c_lock(address, False)
    return address


def new_lock(reentrant: bool = True) -> Any:
    """Return a lock that starts afresh in a forked child, where the thread that held it does not exist."""
    _locks.add(lock := threading.RLock() if reentrant else threading.Lock())
    return lock


def _unlock_cached_properties() -> None:
    """Replace the locks that Python 3.11 gives them, as a thread may have held one to build a table."""
    classes = (
        value
        for name, module in list(sys.modules.items())
        if name.startswith("numbasht.")
        for value in vars(module).values()
        if isinstance(value, type)
    )
    for attribute in (attribute for owner in classes for attribute in vars(owner).values()):
        if type(attribute) is cached_property:
            vars(attribute)["lock"] = threading.RLock()


def set_num_threads(n: int) -> None:
    """Set the number of threads that CPU transforms use. Results do not depend on it.

    The default is ``NUMBASHT_NUM_THREADS``, then ``OMP_NUM_THREADS``, then the number of CPUs that
    the process may run on, or its container's CPU quota if that is less.

    Examples
    --------
    >>> import numbasht
    >>> numbasht.set_num_threads(2)
    """
    global _chosen
    _chosen = integer("n", n, 1, MAX_THREADS)


def num_threads() -> int:
    if chosen := getattr(_local, "limit", None) or _chosen:
        return chosen
    for name in "NUMBASHT_NUM_THREADS", "OMP_NUM_THREADS":
        first = os.environ.get(name, "").split(",")[0].strip()
        if first.isdecimal() and int(first) > 0:
            return min(int(first), MAX_THREADS)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, cpu_quota() or cpus)


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    """Use `count` threads for the calls that this thread makes, as a task of another scheduler should."""
    before = getattr(_local, "limit", None)
    try:
        _local.limit = count
        yield
    finally:
        _local.limit = before


@contextmanager
def postponing_ctrl_c() -> Iterator[None]:
    """Deliver any Ctrl-C only when the block ends.

    llvmlite needs this. If it is interrupted just after it frees a string, it frees that again and aborts.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # Nothing can raise here.
        return
    presses = []
    try:
        signal.signal(signal.SIGINT, lambda *press: presses.append(press))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            handler(*presses[0])


class _SharedWork:
    """Any number of threads may join in this work, until it is closed.

    A `ThreadPoolExecutor` would not do: it takes no work once the main thread has ended, and Ctrl-C would
    leave its threads writing.
    """

    def __init__(self, work: Callable[[Iterator[Any]], None], items: Iterable[Any]) -> None:
        self._work: Callable[[Iterator[Any]], None] | None = work
        self.remaining = list(items)[::-1]
        self._busy: list[threading.Lock] = []  # Each thread that has joined holds one until it leaves.
        self.errors: list[BaseException] = []

    def claim_items(self) -> Iterator[Any]:
        with suppress(IndexError):
            while True:
                yield self.remaining.pop()

    def join(self) -> None:
        busy = threading.Lock()
        with busy:
            self._busy.append(busy)
            try:
                if work := self._work:
                    work(self.claim_items())
            except BaseException as error:
                self.errors.append(error)
            del work  # It may hold the caller's arrays, which should die when the caller drops them.

    def close(self) -> None:
        """Wait for the threads that have joined. They write to the caller's arrays, so Ctrl-C waits too."""
        self._work = None
        while True:
            try:
                self.remaining.clear()
                for busy in self._busy:
                    with busy:
                        pass
                return
            except KeyboardInterrupt as interrupt:
                self.errors.insert(0, interrupt)


# Concurrent calls of `share` use these helpers. There are as many as any one has asked for.
_helpers: list[threading.Thread] = []
_starting_helpers = new_lock()
_invitations: SimpleQueue[_SharedWork] = SimpleQueue()


def _after_fork() -> None:
    global _invitations
    _invitations = SimpleQueue()
    _helpers.clear()
    for lock in _locks:
        lock._at_fork_reinit()
    if hasattr(cached_property(id), "lock"):
        _unlock_cached_properties()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _serve() -> None:
    while True:
        _invitations.get().join()


def _invite_helpers(shared: _SharedWork, count: int) -> None:
    if len(_helpers) < count:
        # No thread can start at the system's limit or at exit. The caller then does the work.
        with _starting_helpers, suppress(RuntimeError):
            while len(_helpers) < count and not sys.is_finalizing():
                helper = threading.Thread(target=_serve, name=f"numbasht_{len(_helpers)}", daemon=True)
                helper.start()
                _helpers.append(helper)
    for _ in range(min(count, len(_helpers))):
        _invitations.put(shared)


def share(work: Callable[[Iterator[Item]], None], items: Iterable[Item], threads: int) -> None:
    """Call `work` on up to `threads` threads, with iterators that deal `items` out among them.

    This is for Python code that releases the GIL, such as large copies. Kernels have teams of their own.
    """
    shared = _SharedWork(work, items)
    try:
        try:
            _invite_helpers(shared, min(threads, len(shared.remaining)) - 1)
            work(shared.claim_items())
        finally:
            shared.close()
    finally:
        shared.close()  # Ctrl-C may have struck just as the first `close` began.
    if shared.errors:
        raise shared.errors.pop(0)
