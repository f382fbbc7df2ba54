"""Copy between ordinary host arrays and a GPU, at close to the speed of the bus.

The driver copies pageable memory on one thread, and a fresh array's page faults are slower still. So a large
copy is cut into slices, which several threads move through pinned staging buffers. While one thread's slice
is on the bus, the others are copying theirs within the host.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from numbasht import _threads
from numbasht._compiler.binding import Memory
from numbasht._devices.cuda.queued_work import before_freeing

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device, Event

_DIRECT_BYTES = 2 << 20  # A copy of up to this size is left to the driver.
_BUFFER_BYTES = 4 << 20
_MOST_THREADS = 12


# Pinning takes milliseconds, so the buffers are kept. Each has an event that follows its last use.
_idle_buffers: defaultdict[Device, list[tuple[Memory, Event]]] = defaultdict(list)


def release_buffers() -> None:
    _idle_buffers.clear()


def _new_buffer(device: Device) -> tuple[Memory, Event]:
    last_use = device.new_event()
    return before_freeing(device, device.allocate_pinned(_BUFFER_BYTES), lambda _: last_use.wait()), last_use


def _in_slices(device: Device, nbytes: int, move: Callable[[int, Event, int, int], None]) -> None:
    """Call `move(buffer address, event, offset, size)` for every slice of a copy, on several threads."""
    idle = _idle_buffers[device]
    threads = min(_MOST_THREADS, _threads.num_threads())
    # Each slice passes the GIL round several times, so a copy with enough for every thread takes longer ones.
    size = _BUFFER_BYTES if nbytes >= _BUFFER_BYTES * _MOST_THREADS else _BUFFER_BYTES // 2

    def move_slices(offsets: Iterator[int]) -> None:
        with device:
            try:
                buffer, last_use = idle.pop()
            except IndexError:
                buffer, last_use = _new_buffer(device)
            try:
                for offset in offsets:
                    move(buffer.address, last_use, offset, min(size, nbytes - offset))
            finally:
                if len(idle) < _MOST_THREADS:
                    idle.append((buffer, last_use))

    _threads.share(move_slices, range(0, nbytes, size), threads)


def _upload_in_slices(
    device: Device, address: int, nbytes: int, stream: int, fill: Callable[[int, int, int], Any]
) -> None:
    """Queue an upload, each slice of which `fill(buffer address, offset, size)` provides."""

    def move(buffer: int, last_use: Event, offset: int, size: int) -> None:
        last_use.wait()
        fill(buffer, offset, size)
        device.copy_in(address + offset, buffer, size, stream)
        last_use.record(stream)

    _in_slices(device, nbytes, move)


def to_device(device: Device, address: int, host_address: int, nbytes: int, stream: int) -> None:
    """Queue a copy to the GPU, after which the user's changes to the host's memory do not reach it.

    Calls on the streams for host arrays wait for the GPU before they return to the user. Others do not.
    """

    def fill(buffer: int, offset: int, size: int) -> None:
        ctypes.memmove(buffer, host_address + offset, size)

    if nbytes > _DIRECT_BYTES:
        _upload_in_slices(device, address, nbytes, stream, fill)
    elif stream in (device.host_stream, device.upload_stream):
        device.copy_in(address, host_address, nbytes, stream)
    else:
        # The driver reads pageable memory at once, but would read memory that the caller has pinned later.
        pageable = np.frombuffer(ctypes.string_at(host_address, nbytes), np.uint8)
        device.copy_in(address, pageable.ctypes.data, nbytes, stream)


def converted_to_device(
    device: Device, address: int, values: NDArray[Any], dtype: np.dtype[Any], stream: int
) -> None:
    """Queue a copy of `values` as `dtype`. They have one axis, with any stride and any type of number."""

    def fill(buffer: int, offset: int, size: int) -> None:
        staged = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(buffer)).view(dtype)
        first = offset // dtype.itemsize
        staged[:] = values[first : first + staged.size]

    if values.dtype == dtype and values.flags.c_contiguous:
        to_device(device, address, values.ctypes.data, values.nbytes, stream)
    else:
        _upload_in_slices(device, address, values.size * dtype.itemsize, stream, fill)


def to_host(device: Device, host_address: int, address: int, nbytes: int, stream: int) -> None:
    """Copy to the host what `stream` has written, and wait for it."""

    def move(buffer: int, last_use: Event, offset: int, size: int) -> None:
        last_use.hold_back(stream)  # An upload on another stream may still be reading the buffer.
        device.copy_out(buffer, address + offset, size, stream)
        last_use.record(stream)
        last_use.wait()
        ctypes.memmove(host_address + offset, buffer, size)

    if nbytes <= _DIRECT_BYTES:
        device.copy_out(host_address, address, nbytes, stream)
        device.wait(stream)
    else:
        device.wait(stream)  # Otherwise every thread would spin until the kernels end.
        _in_slices(device, nbytes, move)
