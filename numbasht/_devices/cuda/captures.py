"""Calls that a caller captures in a CUDA graph.

A graph may be replayed at any time and on any stream, so it gets a workspace of its own. That and the tables
are kept until the driver has destroyed the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from numbasht._compiler.binding import Memory


class Capture:
    """One backend's calls on one stream of a capture, which the graph runs in order."""

    def __init__(self, is_destroyed: Callable[[], bool]) -> None:
        self.is_destroyed = is_destroyed
        self.kept: list[object] = []
        self.workspace: tuple[dict[str, Memory], int, dict[Hashable, Any]] = {}, 0, {}
        _captures.append(self)


_captures: list[Capture] = []


def release_destroyed() -> None:
    """The driver says when a graph is gone on a thread that may not free memory, so this has to ask."""
    for capture in _captures[:]:
        if capture.is_destroyed():
            with suppress(ValueError):  # another thread saw it too
                _captures.remove(capture)
