"""How many threads to use, and locks that a forked child finds open."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakSet

from numbasht._checks import integer

MAX_THREADS = 4096

_chosen: int | None = None
_local = threading.local()
_locks: WeakSet[Any] = WeakSet()


def new_lock(reentrant: bool = True) -> Any:
    """A thread that holds a lock does not exist in a forked child, so there every such lock starts afresh."""
    _locks.add(lock := threading.RLock() if reentrant else threading.Lock())
    return lock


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
    for lock in _locks:
        lock._at_fork_reinit()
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
