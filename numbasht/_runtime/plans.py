"""Find the tables for a call that does not bring its own, and keep them for the next such call.

The one-call functions share a cache, which drops the least recently used tables beyond a bound for each
device. A call that JAX or PyTorch traced from a `Plan` uses that plan's tables for as long as it lives.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from numbasht._devices import recycling
from numbasht._devices.base import Backend
from numbasht._devices.cuda import queued_work, transfers
from numbasht._host_limits import trim_heap
from numbasht._memo import clear_memos, memoised
from numbasht._operators.base import Tables
from numbasht._runtime import selection
from numbasht._runtime.call import Call
from numbasht._threads import new_lock

_HOST_BYTES = 4 << 30
_GPU_SHARE = 8  # A GPU's tables may fill an eighth of the card.
_MOST_ENTRIES = 128

_entries: dict[str, Tables] = {}  # The least recently used come first.
_live_plans: dict[str, list[weakref.ref[Tables]]] = {}
_lock = new_lock()


def _default_limit(backends: list[Backend]) -> int:
    """Return the bound on the bytes of these backends, which are of one device and come newest first.

    The two newest that have tables always fit, or a loop over I, Q and U would plan twice in each round.
    """
    device = getattr(backends[0], "device", None)
    share = _HOST_BYTES if device is None else device.memory_bytes // _GPU_SHARE
    with_tables = [rank for rank, backend in enumerate(backends) if backend.table_bytes][:2]
    return max(share, sum(backend.nbytes for backend in backends[: max(with_tables, default=0) + 1]))


def _trim(newest: Tables) -> None:
    """Keep the entries on `newest`'s device that fit, the most recently used first."""
    limit = recycling.chosen_limit()
    ordinal = newest.backend.ordinal
    dropped = []  # They are freed on return, so that no thread holds the lock while it waits for a GPU.
    with _lock:
        here = [(key, entry.backend) for key, entry in _entries.items() if entry.backend.ordinal == ordinal]
        here.reverse()
        if here and limit is None:
            limit = _default_limit([backend for _, backend in here])
        room = limit or 0
        for rank, (key, backend) in enumerate(here):
            if backend.nbytes > room or rank >= _MOST_ENTRIES:
                dropped.append(_entries.pop(key))
            else:
                room -= backend.nbytes


@memoised(256)
def key_of(call: Call, ordinal: int | None, count: int) -> tuple[str, selection.Config]:
    """Return the key and the configuration of the tables for `count` arrays on that device."""
    operator = call.operator
    config = selection.config_named(call.config) or selection.default_config(
        operator.problem, ordinal, max(1, count) * operator.transforms
    )
    return repr((operator.tables_key, ordinal, config)), config


def offer(call: Call, tables: Tables) -> None:
    """Let traced calls use a plan's tables. Such a call is only text, so it cannot refer to the plan."""
    key, _ = key_of(call, call.ordinal, 1)
    references = _live_plans.setdefault(key, [])

    def withdraw(reference: weakref.ref[Tables]) -> None:
        references.remove(reference)
        if not references:
            _live_plans.pop(key, None)

    references.append(weakref.ref(tables, withdraw))


def lookup(call: Call, key: str) -> Tables | None:
    """Return a live plan's tables, or else the cache's, which then become its most recent."""
    for reference in _live_plans.get(key, ())[:] if call.config else ():  # Only a plan's calls name a config.
        if tables := reference():
            return tables
    with _lock:
        if (tables := _entries.pop(key, None)) is not None:
            _entries[key] = tables
    return tables


def with_tables(call: Call, ordinal: int | None, count: int, work: Callable[[Tables], Any]) -> Any:
    """Return `work(tables)` for `count` arrays. If memory runs out, empty the cache and try once more."""
    key, config = key_of(call, ordinal, count)
    with _lock:
        if (tables := lookup(call, key)) is None:
            recycling.chosen_limit()  # This refuses a bad setting before any work is done.
            backend = selection.make_backend(ordinal, config, call.operator.problem.single)
            tables = _entries[key] = call.operator.make_tables(backend)
        belong_to_a_plan = _entries.get(key) is not tables
    if belong_to_a_plan:
        return work(tables)
    bytes_before = tables.backend.nbytes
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
        if tables.backend.nbytes != bytes_before or not bytes_before:
            _trim(tables)


def cached_bytes() -> int:
    with _lock:
        return sum(entry.backend.nbytes for entry in _entries.values())


def clear_cache() -> None:
    """Give back the memory that numbasht keeps between calls: cached plans, tables and idle buffers.

    Compiled kernels stay loaded. A `Plan` that you made holds its own memory until it is deleted.

    Examples
    --------
    >>> import numbasht
    >>> numbasht.clear_cache()
    """
    with _lock:
        _entries.clear()
    clear_memos()
    queued_work.release_destroyed_graphs()
    transfers.release_buffers()
    recycling.clear()
    trim_heap()


clear_cache.__module__ = "numbasht"  # Pickles and the docs then name the public path.
