"""What a backend has queued on a GPU. The next turn waits for it, and so does freeing memory."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from threading import get_ident
from typing import TYPE_CHECKING

from numbasht._compiler.binding import Memory

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device


class QueuedWork:
    """It holds no memory and no backend, so both are still freed as soon as they are dropped."""

    def __init__(self, device: Device) -> None:
        self._device, self._finished, self._process = device, device.new_event(), os.getpid()
        self._turns: list[tuple[int, int]] = []  # thread and stream; several only if they nest
        self._last: int | None = None
        self._lasting = 0, device.host_stream

    def begin_turn(self, stream: int) -> None:
        """Call `end_turn` even if this fails."""
        self._turns.append((get_ident(), stream))
        # Work on one stream is in order anyway. But a caller's handle may by now be a new stream's.
        if stream != self._last or stream not in self._lasting:
            self._finished.hold_back(stream)

    def end_turn(self, stream: int) -> None:
        try:
            self._last = None
            self._finished.record(stream)
            self._last = stream
        finally:
            del self._turns[-1:]

    def allocate(self, nbytes: int) -> Memory:
        memory = self._device.allocate(nbytes)
        weakref.finalize(memory, self._wait_before_freeing, memory.owner).atexit = False
        return memory

    def _wait_before_freeing(self, _owner: object) -> None:
        """The finalizer keeps `_owner` until this returns. It runs on any thread, so it takes no lock."""
        if os.getpid() != self._process:
            return
        device = self._device
        with suppress(RuntimeError), device:  # a context that has failed runs nothing more
            for thread, stream in self._turns[:]:  # whose work the event does not cover yet
                if thread == get_ident():
                    device.wait(stream)
                else:  # another thread's stream may be destroyed at any moment
                    device.wait_for_all_streams()
            self._finished.wait()
            device.wait(device.table_stream)  # in case filling a table was interrupted
