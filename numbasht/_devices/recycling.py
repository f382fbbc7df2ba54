"""Pools of memory blocks that are kept for the next call, since getting a new one is slower than filling it.

Large host results come from such a pool. Their pages are ordinary ones, and are never pinned: other libraries
copy from pinned memory in the background, so a caller who then changed the array would corrupt the copy.
"""

from __future__ import annotations

import ctypes
import math
import os
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._compiler.binding import Memory

WORTH_KEEPING = 4 << 20  # This is in bytes. The C library recycles smaller blocks itself.
HOST_BYTES = 4 << 30
_MOST_BLOCKS = 64
# Asked to copy an array that starts at a multiple of 64 bytes, JAX shares it instead. So a result starts
# 16 bytes after such a place, as the C library's largest blocks do.
_SHARED_ALIGNMENT = 64
_RESULT_OFFSET = 16

_pools: list[Pool] = []


def chosen_limit() -> int | None:
    """Return the bound that the user has set on each cache and pool, if there is one."""
    setting = os.environ.get("NUMBASHT_CACHE_BYTES", "")
    if setting and not setting.isdecimal():
        raise ValueError(f"NUMBASHT_CACHE_BYTES must be a whole number of bytes; got {setting!r}")
    return int(setting) if setting else None


class Pool:
    """A pool holds idle blocks, and drops the oldest when it is full.

    Finalizers use it on any thread and at any moment, so it must take no lock.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._idle: list[Memory] = []
        self.times_cleared = 0
        _pools.append(self)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._idle[:])

    def limit(self) -> int:
        chosen = chosen_limit()
        return self._most_bytes if chosen is None else min(chosen, self._most_bytes)

    def has(self, nbytes: int) -> bool:
        return any(block.nbytes == nbytes for block in self._idle[:])

    def take(self, nbytes: int) -> Any:
        """Remove and return the newest idle block of exactly that size, or return None."""
        for block in self._idle[::-1]:
            if block.nbytes == nbytes:
                with suppress(ValueError):  # Another thread took it first.
                    self._idle.remove(block)
                    return block
        return None

    def keep(self, block: Memory, limit: int) -> None:
        if block.nbytes <= limit:
            self._idle.append(block)
        while self.nbytes > limit or len(self._idle) > _MOST_BLOCKS:
            del self._idle[:1]

    def clear(self) -> None:
        self.times_cleared += 1
        self._idle.clear()


def idle_bytes() -> int:
    return sum(pool.nbytes for pool in _pools)


def clear() -> None:
    """Empty every pool. The blocks of results that are still alive will not come back either."""
    for pool in _pools:
        pool.clear()


results = Pool(HOST_BYTES)


def _give_back(block: Memory, limit: int, times_cleared: int) -> None:
    if times_cleared == results.times_cleared:
        results.keep(block, limit)


def new_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an empty host array. If it is large, its pages go to the pool when its last view is gone."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < WORTH_KEEPING or nbytes > (limit := results.limit()):
        return np.empty(shape, dtype)
    block = results.take(nbytes)
    if block is None:
        pages = np.empty(nbytes + _SHARED_ALIGNMENT, np.uint8)
        padding = (_RESULT_OFFSET - pages.ctypes.data) % _SHARED_ALIGNMENT
        block = Memory(pages.ctypes.data + padding, nbytes, pages)
    # Every view of the result refers to this buffer, so it dies with the last of them.
    buffer: Any = (ctypes.c_char * nbytes).from_address(block.address)
    buffer.block = block
    weakref.finalize(buffer, _give_back, block, limit, results.times_cleared).atexit = False
    return np.ndarray(shape, dtype, buffer)
