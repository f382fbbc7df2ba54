"""Copies between host arrays and a GPU.

The driver copies pageable memory on one thread, and a fresh array's page faults are slower still. So
large copies go in slices through pinned buffers, each with a thread of its own.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from numbasht import _threads
from numbasht._backends.cuda.pool import share
from numbasht.kernels.binding import Memory

if TYPE_CHECKING:
    from numbasht.kernels.cuda.driver import Device, Event

_SLICE_BYTES = 2 << 20
_MOST_THREADS = 12


class _Stagers:
    """A device's pinned buffers. They are made on demand and kept, as pinning takes milliseconds."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._idle: list[tuple[Memory, Event]] = []

    def copy(self, address: int, host_address: int, nbytes: int, stream: int, to_device: bool) -> None:
        device = self._device

        def work(offsets: Iterator[int]) -> None:
            with device:
                try:
                    stager = pinned, done = self._idle.pop()
                except IndexError:
                    stager = pinned, done = device.allocate_pinned(_SLICE_BYTES), device.new_event()
                try:
                    for offset in offsets:
                        size = min(_SLICE_BYTES, nbytes - offset)
                        if to_device:
                            done.wait()
                            ctypes.memmove(pinned.address, host_address + offset, size)
                            device.copy_in(address + offset, pinned.address, size, stream)
                            done.record(stream)
                        else:
                            done.hold_back(stream)
                            device.copy_out(pinned.address, address + offset, size, stream)
                            done.record(stream)
                            done.wait()
                            ctypes.memmove(host_address + offset, pinned.address, size)
                finally:
                    self._idle.append(stager)

        with self._lock:
            share(work, range(0, nbytes, _SLICE_BYTES), min(_MOST_THREADS, _threads.num_threads()))


_stagers = cache(_Stagers)


def to_device(device: Device, address: int, host_address: int, nbytes: int, stream: int) -> None:
    if nbytes <= _SLICE_BYTES:
        device.copy_in(address, host_address, nbytes, stream)
    else:
        _stagers(device).copy(address, host_address, nbytes, stream, True)


def to_host(device: Device, host_address: int, address: int, nbytes: int, stream: int) -> None:
    """Returns when the copy is complete."""
    if nbytes <= _SLICE_BYTES:
        device.copy_out(host_address, address, nbytes, stream)
        device.wait(stream)
    else:
        device.wait(stream)
        _stagers(device).copy(address, host_address, nbytes, stream, False)
