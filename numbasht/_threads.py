"""The pool of threads that CPU work is shared over."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from numbasht._checks import integer

Item = TypeVar("Item")
MAX_THREADS = 4096

_chosen: int | None = None
_local = threading.local()


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(MAX_THREADS, "numbasht")  # threads start only when none is idle


_pool: ThreadPoolExecutor
_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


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
    """Run `work` on `count` pool threads while the caller does its own share.

    On the way out, after Ctrl-C too, `stop` tells them to take no more and they are waited for.
    """
    futures: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # no thread starts once the interpreter is exiting
            for _ in range(count):
                futures.append(_pool.submit(work))
        yield
    finally:
        stop()
        _wait_for([future for future in futures if not future.cancel()])


def _wait_for(futures: list[Future[None]]) -> None:
    """They write to the caller's arrays, so not even Ctrl-C may leave them running."""
    interrupt = None
    for future in futures:
        while not future.done():
            try:
                future.exception()
            except KeyboardInterrupt as error:
                interrupt = error
    if interrupt:
        raise interrupt
    for future in futures:
        future.result()


def share(work: Callable[[Iterator[Item]], None], items: Iterable[Item], threads: int) -> None:
    """Call `work` on each of `threads` threads, with an iterator that deals `items` out among them."""
    remaining = list(items)[::-1]

    def dealt() -> Iterator[Item]:
        with suppress(IndexError):
            while True:
                yield remaining.pop()

    with helpers(lambda: work(dealt()), min(threads, len(remaining)) - 1, remaining.clear):
        work(dealt())
