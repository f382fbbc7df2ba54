"""Blocks of memory that are kept for the next call, as getting a new one takes longer than filling it."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._compiler.binding import Memory

Pin = Callable[[Memory], Callable[[], None]]

WORTH_KEEPING = 4 << 20  # bytes; the C library recycles smaller blocks itself
HOST_BYTES = 4 << 30
_PAGE, _MOST_BLOCKS = 4096, 64
_OFFSET = 16  # as malloc's. JAX would share an array that is better aligned, where it is asked to copy it


def chosen_limit() -> int | None:
    setting = os.environ.get("NUMBASHT_CACHE_BYTES", "")
    if setting and not setting.isdecimal():
        raise ValueError(f"NUMBASHT_CACHE_BYTES must be a whole number of bytes; got {setting!r}")
    return int(setting) if setting else None


class Pool:
    """Idle blocks, the oldest first. Finalizers call it on any thread, so it takes no lock."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._idle: list[Memory] = []
        _pools.append(self)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._idle[:])

    def limit(self) -> int:
        return self._most_bytes if (chosen := chosen_limit()) is None else min(chosen, self._most_bytes)

    def take(self, nbytes: int) -> Any:
        """An idle block of that size, or None."""
        for block in self._idle[::-1]:
            if block.nbytes == nbytes:
                with suppress(ValueError):  # another thread took it
                    self._idle.remove(block)
                    return block
        return None

    def keep(self, block: Memory, limit: int) -> None:
        if block.nbytes <= limit:
            self._idle.append(block)
        while self.nbytes > limit or len(self._idle) > _MOST_BLOCKS:
            del self._idle[:1]

    def clear(self) -> None:
        self._idle.clear()


_pools: list[Pool] = []


def idle_bytes() -> int:
    return sum(pool.nbytes for pool in _pools)


class HostBlock(Memory):
    """Whole pages of the process's own memory, so a forked child gets a copy."""

    def __init__(self, nbytes: int) -> None:
        pages = np.empty(nbytes + 3 * _PAGE, np.uint8)
        super().__init__(-(-pages.ctypes.data // _PAGE) * _PAGE + _OFFSET, nbytes, pages)
        self.pin: Callable[[], None] | None = (
            None  # keeps it registered with the driver, and waits for copies
        )
        self.may_be_read = False  # by a copy that its last owner queued
        self.era = _era


_results, _era = Pool(HOST_BYTES), 0
_pinned: list[weakref.ref[HostBlock]] = []


def _pinned_blocks() -> list[HostBlock]:
    return [block for reference in _pinned[:] if (block := reference())]


def clear() -> None:
    """Blocks that are in use will not come back either."""
    global _era
    _era += 1
    for pool in _pools:
        pool.clear()


def _before_fork() -> None:
    """A fork would copy the idle pinned blocks, and on an old Linux part the others from their pages."""
    global _era
    _era += 1
    _results.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


def _give_back(block: HostBlock, limit: int) -> None:
    if block.era == _era:
        block.may_be_read = block.pin is not None
        _results.keep(block, limit)


def settle(blocks: Sequence[Any] | None = None) -> None:
    """Other libraries' copies from pageable memory are over on return, and from a pinned result they are not.

    This waits for the whole GPU, so a caller that is about to queue work does it first, for all idle blocks.
    """
    chosen: Sequence[Any] = _results._idle[:] if blocks is None else blocks
    for block in chosen:
        if block.may_be_read:
            block.pin()
            block.may_be_read = False


def has_idle_result(nbytes: int) -> bool:
    return any(block.nbytes == nbytes for block in _results._idle[:])


def new_result(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int, pin: Pin | None) -> NDArray[Any]:
    """An array whose block comes back when its last view is gone.

    A block is pinned only on its second use, as that takes longer than it saves on results that are kept.
    """
    if nbytes < WORTH_KEEPING or nbytes > (limit := _results.limit()):
        return np.empty(shape, dtype)
    if (block := _results.take(nbytes)) is None:
        block = HostBlock(nbytes)
    elif pin and not block.pin and nbytes + sum(each.nbytes for each in _pinned_blocks()) <= 2 * HOST_BYTES:
        with suppress(RuntimeError, MemoryError):  # the system may forbid it
            block.pin = pin(Memory(block.address - _OFFSET, nbytes + _OFFSET, block.owner))
            _pinned.append(weakref.ref(block, _pinned.remove))
    settle([block])
    lease: Any = (ctypes.c_char * nbytes).from_address(block.address)
    lease.block = block
    weakref.finalize(lease, _give_back, block, limit).atexit = False
    return np.ndarray(shape, dtype, lease)


def is_pinned(address: int, nbytes: int) -> bool:
    for reference in _pinned[:]:
        if (block := reference()) and 0 <= address - block.address <= block.nbytes - nbytes:
            return block.era == _era
    return False
