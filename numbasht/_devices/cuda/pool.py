"""The threads that share a large copy.

A `ThreadPoolExecutor` takes no work once the main thread has ended, and Ctrl-C leaves its threads writing.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")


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


def share(work: Callable[[Iterator[Item]], None], items: Iterable[Item], threads: int) -> None:
    """Call `work` on each of `threads` threads, with an iterator that deals `items` out among them."""
    remaining = list(items)[::-1]

    def dealt() -> Iterator[Item]:
        with suppress(IndexError):
            while True:
                yield remaining.pop()

    job = _Job(lambda: work(dealt()), remaining.clear)
    try:
        try:
            _pool.offer(job, min(threads, len(remaining)) - 1)
            work(dealt())
        finally:
            job.close()
    finally:
        job.close()  # in case Ctrl-C struck just as the first began
    if job.errors:
        raise job.errors.pop(0)
