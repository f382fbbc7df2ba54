"""The one lookup from a call to its tables: a live plan's, or else those kept in a cache."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from numbasht._devices import recycling
from numbasht._devices.base import Backend
from numbasht._devices.cuda import captures
from numbasht._memo import clear_memos, memoised
from numbasht._operators.base import Tables
from numbasht._runtime import selection
from numbasht._runtime.call import Call
from numbasht._threads import new_lock

_HOST_BYTES = 4 << 30
_GPU_SHARE = 8  # an eighth of the card
_MOST_ENTRIES = 128

_entries: dict[str, Tables] = {}  # least recently used first
_of_plans: dict[str, list[weakref.ref[Tables]]] = {}
_lock = new_lock()


remembered = memoised


def _default_limit(backends: list[Backend]) -> int:
    """The two newest with tables always fit, or a loop over I, Q and U would plan twice in each round."""
    device = getattr(backends[0], "device", None)
    share = _HOST_BYTES if device is None else device.memory_bytes // _GPU_SHARE
    with_tables = [rank for rank, backend in enumerate(backends) if backend.table_bytes][:2]
    return max(share, sum(backend.nbytes for backend in backends[: max(with_tables, default=0) + 1]))


def _trim(newest: Tables) -> None:
    """Keep the entries on `newest`'s device that fit, the most recently used first."""
    limit, ordinal = recycling.chosen_limit(), newest.backend.ordinal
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


@memoised(256)
def key_of(call: Call, ordinal: int | None, count: int) -> tuple[str, selection.Config]:
    operator = call.operator
    config = selection.config_named(call.config) or selection.default_config(
        operator.problem, ordinal, max(1, count) * operator.transforms
    )
    return repr((operator.tables_key, ordinal, config)), config


def offer(call: Call, tables: Tables) -> None:
    """A traced call is only text. While a plan lives, those of equal plans use its tables."""
    references = _of_plans.setdefault(key_of(call, call.ordinal, 1)[0], [])
    references.append(weakref.ref(tables, references.remove))


def kept(call: Call, key: str) -> Tables | None:
    """A live plan's tables, or the cache's, which become its most recent."""
    for reference in _of_plans.get(key, ())[:] if call.config else ():
        if tables := reference():
            return tables
    with _lock:
        if (tables := _entries.pop(key, None)) is not None:
            _entries[key] = tables
    return tables


def with_tables(call: Call, ordinal: int | None, count: int, work: Callable[[Tables], Any]) -> Any:
    """`work` on the tables for `count` arrays. If memory runs out, the cache makes room for a second try."""
    key, config = key_of(call, ordinal, count)
    with _lock:
        if (tables := kept(call, key)) is None:
            recycling.chosen_limit()  # a bad setting is refused before any work
            tables = _entries[key] = call.operator.make_tables(
                selection.make_backend(ordinal, config, call.operator.problem.single)
            )
        is_a_plans = _entries.get(key) is not tables
    if is_a_plans:
        return work(tables)
    before = tables.backend.nbytes
    try:
        try:
            return work(tables)
        except MemoryError:
            if len(_entries) == 1 and not recycling.idle_bytes():
                raise
        recycling.clear()
        with _lock:
            _entries.clear()
            _entries[key] = tables
        return work(tables)
    finally:
        if tables.backend.nbytes != before or not before:
            _trim(tables)


def cached_bytes() -> int:
    with _lock:
        return sum(entry.backend.nbytes for entry in _entries.values())


def clear_cache() -> None:
    """Drop the plans that the one-call functions keep, and the blocks kept for results.

    A `Plan` that you made holds its own memory until it is deleted.

    Examples
    --------
    >>> import numbasht
    >>> numbasht.clear_cache()
    """
    with _lock:
        _entries.clear()
    clear_memos()
    captures.release_destroyed()
    recycling.clear()


clear_cache.__module__ = "numbasht"  # for its pickles
