"""Keep memory alive, and calls in order, while a GPU still has work queued.

Launches return before they run, and the driver does not promise to wait before it frees memory. Nothing here
ever waits for the whole GPU, as that would invalidate any stream that a caller is capturing in a CUDA graph.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from threading import get_ident
from typing import TYPE_CHECKING, Any

from numbasht._compiler.binding import Memory

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device


def before_freeing(device: Device, memory: Memory, wait: Callable[[object], None]) -> Memory:
    """Return `memory`, having arranged that `wait(memory.owner)` is called when it is dropped.

    The driver frees the memory when its owner goes, which is after `wait` returns.
    """
    weakref.finalize(memory, _finalize, device, wait, memory.owner, os.getpid()).atexit = False
    return memory


def _finalize(device: Device, wait: Callable[[object], None], owner: object, process: int) -> None:
    if os.getpid() == process:  # A forked child must not call the driver.
        with suppress(RuntimeError), device:  # A context that has failed runs nothing more.
            wait(owner)


class QueuedWork:
    """This tracks one backend's work with an event, which its next call and the freeing of its memory await.

    It refers to no backend and to no memory in use, so both are still freed as soon as they are dropped.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._finished = device.new_event()
        # These are the thread and stream of the call that is queuing work. Only nested calls make several.
        self._open_calls: list[tuple[int, int]] = []
        self._last_stream: int | None = None
        self._permanent_streams = 0, device.host_stream
        self._to_free: list[object] = []

    def begin_call(self, stream: int) -> None:
        """Make `stream` wait for the earlier calls. Call `end_call` afterwards, even if this fails."""
        self._open_calls.append((get_ident(), stream))
        # Work on one stream is in order anyway. But a caller's handle may by now belong to a new stream.
        if stream != self._last_stream or stream not in self._permanent_streams:
            self._finished.hold_back(stream)

    def end_call(self, stream: int) -> None:
        try:
            self._last_stream = None
            self._finished.record(stream)
            self._last_stream = stream
        finally:
            del self._open_calls[-1:]
        if self._to_free and not self._open_calls:
            with self._device:
                self._wait()
            self._to_free.clear()

    def allocate(self, nbytes: int) -> Memory:
        return before_freeing(self._device, self._device.allocate(nbytes), self._release)

    def _release(self, owner: object) -> None:
        """Wait until `owner`'s memory is out of use. This runs on any thread, so it takes no lock."""
        # The event does not yet cover the work of a call that is still open.
        for thread, stream in self._open_calls[:]:
            if thread == get_ident():
                self._device.wait(stream)
            else:
                # Another thread may destroy its stream at any moment, so leave the waiting to `end_call`.
                self._to_free.append(owner)
                if self._open_calls:
                    return
        self._wait()

    def _wait(self) -> None:
        self._finished.wait()
        self._device.wait(self._device.table_stream)  # The filling of a table may have been interrupted.


class Capture:
    """This holds what a caller's CUDA graph needs for one backend's calls on one captured stream.

    A graph may be replayed at any time and on any stream, so it has a workspace of its own. That and the
    tables are kept until the driver has destroyed the graph.
    """

    def __init__(self, is_destroyed: Callable[[], bool]) -> None:
        self.is_destroyed = is_destroyed
        self.kept: list[object] = []
        # These stand in for the backend's buffers, their total size, and its programs.
        self.workspace: tuple[dict[str, Memory], int, dict[Hashable, Any]] = {}, 0, {}
        _captures.append(self)


_captures: list[Capture] = []


def release_destroyed_graphs() -> None:
    """Free the memory of graphs that are gone. The driver reports that on a thread that may not free any."""
    for capture in _captures[:]:
        if capture.is_destroyed():
            with suppress(ValueError):  # Another thread removed it first.
                _captures.remove(capture)
