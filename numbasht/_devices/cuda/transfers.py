"""Copies between host arrays and a GPU.

The driver copies pageable memory on one thread, and a fresh array's page faults are slower still. So
large copies go in slices through pinned buffers, each with a thread of its own, unless the array is pinned.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from numbasht import _threads
from numbasht._compiler.binding import Memory
from numbasht._devices.cuda.pool import share
from numbasht._devices.recycling import is_pinned

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device, Event

_SLICE_BYTES = 2 << 20
_MOST_THREADS = 12
_ALIGNMENT = 256


class _Stagers:
    """A device's pinned buffers. They are made on demand and kept, as pinning takes milliseconds."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._idle: list[tuple[Memory, Event]] = []

    def in_slices(self, nbytes: int, move: Callable[[int, Event, int, int], None]) -> None:
        """`move(buffer, event, offset, size)`, where the event follows the buffer's last use."""
        device = self._device
        # Each slice costs turns with the GIL, so a copy that has enough for every thread takes longer ones.
        size = _SLICE_BYTES * (2 if nbytes >= 2 * _SLICE_BYTES * _MOST_THREADS else 1)

        def work(offsets: Iterator[int]) -> None:
            with device:
                try:
                    stager = pinned, done = self._idle.pop()
                except IndexError:
                    stager = pinned, done = device.allocate_pinned(2 * _SLICE_BYTES), device.new_event()
                try:
                    for offset in offsets:
                        move(pinned.address, done, offset, min(size, nbytes - offset))
                finally:
                    self._idle.append(stager)

        with self._lock:
            share(work, range(0, nbytes, size), min(_MOST_THREADS, _threads.num_threads()))


_stagers = cache(_Stagers)


def _staged_in(
    device: Device, address: int, nbytes: int, stream: int, fill: Callable[[int, int, int], Any]
) -> None:
    def move(buffer: int, done: Event, offset: int, size: int) -> None:
        done.wait()
        fill(buffer, offset, size)
        device.copy_in(address + offset, buffer, size, stream)
        done.record(stream)

    _stagers(device).in_slices(nbytes, move)


def to_device(device: Device, address: int, host_address: int, nbytes: int, stream: int) -> None:
    """The host's memory has been read on return."""
    if (pinned := is_pinned(host_address, nbytes)) or nbytes <= _SLICE_BYTES:
        device.copy_in(address, host_address, nbytes, stream)
        if pinned:
            device.wait(stream)
    else:
        _staged_in(
            device,
            address,
            nbytes,
            stream,
            lambda buffer, at, size: ctypes.memmove(buffer, host_address + at, size),
        )


def converted_to_device(
    device: Device, address: int, values: NDArray[Any], dtype: np.dtype[Any], stream: int
) -> None:
    """For `values` of one axis, with any stride and type of number."""

    def fill(buffer: int, offset: int, size: int) -> None:
        part = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(buffer)).view(dtype)
        part[:] = values[offset // dtype.itemsize :][: part.size]

    if values.dtype == dtype and values.flags.c_contiguous:
        to_device(device, address, values.ctypes.data, values.nbytes, stream)
    else:
        _staged_in(device, address, values.size * dtype.itemsize, stream, fill)


def to_host(device: Device, host_address: int, address: int, nbytes: int, stream: int) -> Event | None:
    """Copy what `stream` has written. With an event, the copy is still under way until that."""
    if nbytes <= _SLICE_BYTES:
        device.copy_out(host_address, address, nbytes, stream)
        device.wait(stream)
        return None
    if is_pinned(host_address, nbytes):
        (done := device.new_event()).record(stream)
        done.hold_back(device.download_stream)
        # A write to part of a cache line makes the host read it first.
        head = min(-host_address % _ALIGNMENT, nbytes)
        for start, size in (0, head), (head, nbytes - head):
            device.copy_out(host_address + start, address + start, size, device.download_stream)
        done.record(device.download_stream)
        return done

    def move(buffer: int, done: Event, offset: int, size: int) -> None:
        done.hold_back(stream)
        device.copy_out(buffer, address + offset, size, stream)
        done.record(stream)
        done.wait()
        ctypes.memmove(host_address + offset, buffer, size)

    device.wait(stream)
    _stagers(device).in_slices(nbytes, move)
    return None
