"""Memoisation with bounds on its entries and its bytes. `numbasht.clear_cache` empties every such memo."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache, update_wrapper
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from functools import _lru_cache_wrapper as Memo

Result = TypeVar("Result")

MEMO_BYTES = 32 << 20
_ALWAYS_ROOM_FOR = 4  # entries of any size, so that a loop over a few large ones computes each only once

_memos: list[Memo[Any]] = []


def _reachable_bytes(root: object) -> int:
    """Estimate the memory that `root` keeps alive, through containers and this package's own objects."""
    total = 0
    seen = set()
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        total += value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)
        if isinstance(value, tuple | list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
        elif type(value).__module__.startswith("numbasht."):
            pending += getattr(value, "__dict__", {}).values()
    return total


def memoised(
    entries: int, typed: bool = False, weighed: bool = True
) -> Callable[[Callable[..., Result]], Memo[Result]]:
    """Return an `lru_cache` decorator whose memo starts afresh once it has taken in `MEMO_BYTES`.

    Both arguments and results count, since either may hold a grid's table. Only a miss weighs anything, so
    a hit is as quick as `lru_cache`'s own. Entries that are a few numbers each need not be `weighed`: their
    count bounds them, and weighing one takes longer than computing it.
    """

    def decorate(function: Callable[..., Result]) -> Memo[Result]:
        held_bytes = 0

        def compute(*arguments: Any, **options: Any) -> Result:
            nonlocal held_bytes
            result = function(*arguments, **options)
            new_bytes = _reachable_bytes((arguments, options, result))
            count = memo.cache_info().currsize
            if count >= _ALWAYS_ROOM_FOR and held_bytes + new_bytes > MEMO_BYTES:
                memo.cache_clear()
                count = 0
            held_bytes = held_bytes + new_bytes if count else new_bytes
            return result

        memo = lru_cache(entries, typed)(compute if weighed else function)
        update_wrapper(memo, function)
        _memos.append(memo)
        return memo

    return decorate


def clear_memos() -> None:
    for memo in _memos:
        memo.cache_clear()
