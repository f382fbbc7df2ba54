"""The tables and workspace behind the one-call functions, kept for the next call."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from numbasht._backends.base import Backend

_HOST_BYTES = 4 << 30
_GPU_SHARE = 8  # an eighth of the card
_MOST_ENTRIES = 128


class Tables(Protocol):
    backend: Backend


Held = TypeVar("Held", bound=Tables)

_entries: dict[Hashable, Any] = {}  # least recently used first
_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def _chosen_limit() -> int | None:
    setting = os.environ.get("NUMBASHT_CACHE_BYTES", "")
    if setting and not setting.isdecimal():
        raise ValueError(f"NUMBASHT_CACHE_BYTES must be a whole number of bytes; got {setting!r}")
    return int(setting) if setting else None


def _default_limit(backends: list[Backend]) -> int:
    """The two newest always fit, or a loop over scalar and polarised maps would plan twice in each round."""
    device = getattr(backends[0], "device", None)
    share = _HOST_BYTES if device is None else device.memory_bytes // _GPU_SHARE
    return max(share, sum(backend.nbytes for backend in backends[:2]))


def fetch(key: Hashable, make: Callable[[], Held]) -> Held:
    with _lock:
        if (entry := _entries.pop(key, None)) is None:
            _chosen_limit()  # a bad setting is refused before any work
            entry = make()
        _entries[key] = entry
    return entry


def note_used(key: Hashable) -> None:
    with _lock:
        if (entry := _entries.pop(key, None)) is not None:
            _entries[key] = entry


def trim(newest: Tables) -> None:
    """Keep the entries on `newest`'s device that fit, the most recently used first."""
    limit, ordinal = _chosen_limit(), newest.backend.ordinal
    with _lock:
        here = [(key, entry.backend) for key, entry in _entries.items() if entry.backend.ordinal == ordinal]
        here.reverse()
        if here and limit is None:
            limit = _default_limit([backend for _, backend in here])
        room, dropped = limit or 0, []  # freed on return, so that no thread waits on the lock for a GPU
        for rank, (key, backend) in enumerate(here):
            if backend.nbytes > room or rank >= _MOST_ENTRIES:
                dropped.append(_entries.pop(key))
            else:
                room -= backend.nbytes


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


clear_cache.__module__ = "numbasht"  # for its pickles
