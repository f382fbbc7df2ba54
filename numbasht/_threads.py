"""The pool of threads that CPU work is shared over."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from queue import SimpleQueue
from typing import TypeVar

from numbasht._checks import integer

Item = TypeVar("Item")
MAX_THREADS = 4096

_chosen: int | None = None
_local = threading.local()


class _Job:
    """Work that any number of threads may join until it is closed."""

    def __init__(self, work: Callable[[], None], stop: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._stop = stop
        self._busy: list[threading.Lock] = []
        self.errors: list[BaseException] = []

    def join(self) -> None:
        busy = threading.Lock()
        with busy:
            self._busy.append(busy)
            try:
                if work := self._work:
                    work()
            except BaseException as error:
                self.errors.append(error)
            del work

    def close(self) -> None:
        """Its threads write to the caller's arrays, so not even Ctrl-C may leave them running."""
        self._work = None
        while True:
            try:
                self._stop()
                for busy in self._busy:
                    with busy:
                        pass
                return
            except KeyboardInterrupt as interrupt:
                self.errors.insert(0, interrupt)


class _Pool:
    """As many threads as the widest call has asked for, which concurrent calls share."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._size, self._growing = 0, threading.RLock()

    def _serve(self) -> None:
        while True:
            self._jobs.get().join()

    def offer(self, job: _Job, count: int) -> None:
        if self._size < count:
            # No thread starts at the system's limit or at exit. The caller then does the work.
            with self._growing, suppress(RuntimeError):
                while self._size < count and not sys.is_finalizing():
                    threading.Thread(target=self._serve, name=f"numbasht_{self._size}", daemon=True).start()
                    self._size += 1
        for _ in range(min(count, self._size)):
            self._jobs.put(job)


_pool = _Pool()


def _unlock_cached_properties() -> None:
    """Python 3.11 gives each a lock, which a thread may have held while it built a table."""
    classes = (
        value
        for name, module in list(sys.modules.items())
        if name.startswith("numbasht.")
        for value in vars(module).values()
        if isinstance(value, type)
    )
    for attribute in (attribute for each in classes for attribute in vars(each).values()):
        if type(attribute) is cached_property:
            vars(attribute)["lock"] = threading.RLock()


def _after_fork() -> None:
    global _pool
    _pool = _Pool()
    if hasattr(cached_property(id), "lock"):
        _unlock_cached_properties()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def set_num_threads(n: int) -> None:
    """Set the number of threads that CPU transforms use. Results do not depend on it.

    The default is ``NUMBASHT_NUM_THREADS``, then ``OMP_NUM_THREADS``, then the number of CPUs that
    the process may run on.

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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    """Use `count` threads for the calls that this thread makes, as a task of another scheduler should."""
    before, _local.limit = getattr(_local, "limit", None), count
    try:
        yield
    finally:
        _local.limit = before


@contextmanager
def helpers(work: Callable[[], None], count: int, stop: Callable[[], None]) -> Iterator[None]:
    """Run `work` on up to `count` pool threads while the caller works too, until all is taken.

    On the way out, after Ctrl-C too, `stop` tells them to take no more and they are waited for.
    """
    _local.job = job = _Job(work, stop)
    try:
        _pool.offer(job, count)
        yield
    finally:
        job.close()
        _local.job = None
    if job.errors:
        raise job.errors.pop(0)


def settle() -> None:
    """After an exception: wait for this thread's helpers, in case Ctrl-C struck as `helpers` was ending."""
    if job := getattr(_local, "job", None):
        job.close()
        _local.job = None


def share(work: Callable[[Iterator[Item]], None], items: Iterable[Item], threads: int) -> None:
    """Call `work` on each of `threads` threads, with an iterator that deals `items` out among them."""
    remaining = list(items)[::-1]
    if threads == 1:
        work(reversed(remaining))
        return

    def dealt() -> Iterator[Item]:
        with suppress(IndexError):
            while True:
                yield remaining.pop()

    with helpers(lambda: work(dealt()), min(threads, len(remaining)) - 1, remaining.clear):
        work(dealt())
