"""The tables and workspace behind the one-call functions, kept for the next call."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from numbasht._backends.base import Backend

DEFAULT_BYTES = 4 << 30
_MOST_ENTRIES = 128


class Holder(Protocol):
    backend: Backend


Held = TypeVar("Held", bound=Holder)

_entries: dict[Hashable, Any] = {}  # least recently used first
_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def _limit() -> int:
    setting = os.environ.get("NUMBASHT_CACHE_BYTES", "")
    if setting and not setting.isdecimal():
        raise ValueError(f"NUMBASHT_CACHE_BYTES must be a whole number of bytes; got {setting!r}")
    return int(setting) if setting else DEFAULT_BYTES


def fetch(key: Hashable, make: Callable[[], Held]) -> Held:
    with _lock:
        entry = _entries.pop(key, None)
        _entries[key] = entry = make() if entry is None else entry
    return entry


def trim(newest: Holder) -> None:
    """Drop the least recently used entries on a device until they fit. The newest always stays."""
    with _lock:
        others = [
            (key, entry)
            for key, entry in _entries.items()
            if entry is not newest and entry.backend.ordinal == newest.backend.ordinal
        ]
        excess = newest.backend.nbytes + sum(entry.backend.nbytes for _, entry in others) - _limit()
        for key, entry in others:
            if excess <= 0 and len(_entries) <= _MOST_ENTRIES:
                break
            excess -= entry.backend.nbytes
            del _entries[key]


def run_cached(key: Hashable, make: Callable[[], Held], work: Callable[[Held], Any]) -> Any:
    """`work` on the entry for `key`. If memory runs out, the other entries make room for a second try."""
    entry = fetch(key, make)
    before = entry.backend.nbytes
    try:
        try:
            return work(entry)
        except MemoryError:
            if len(_entries) == 1:
                raise
        clear_cache()
        return work(fetch(key, lambda: entry))
    finally:
        if entry.backend.nbytes != before or not before:
            trim(entry)


def cached_bytes() -> int:
    with _lock:
        return sum(entry.backend.nbytes for entry in _entries.values())


def clear_cache() -> None:
    """Drop the plans that the one-call functions keep, and free their memory.

    A `Plan` that you made holds its own memory until it is deleted.

    Examples
    --------
    >>> import numbasht
    >>> numbasht.clear_cache()
    """
    with _lock:
        _entries.clear()
