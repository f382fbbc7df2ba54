"""Streams, events and arrays for the emulated GPU.

Nothing runs until the host waits for it, and then only what that wait depends on. So work on the wrong
stream, or without the event that should order it, reads stale data, and a hidden wait empties a queue.
Queued work keeps no memory alive and freeing waits for nothing, so work on memory that was freed fails.
"""

import ctypes
import gc
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import count
from unittest import mock

import numpy as np

from numbasht._arrays import memory
from numbasht._compiler.binding import Memory, Parameter, leaves
from numbasht._devices.cuda import devices
from tests.helpers.emulator import EmulatedDevice, emulated

_running = threading.RLock()


class _Queue:
    def __init__(self):
        self.work, self.done = [], 0

    def run(self, end=None):
        with _running:  # the threads that stage a copy wait side by side, and the emulator runs one kernel
            collecting = gc.isenabled()
            gc.disable()  # a finalizer that waits would start the next task in the middle of this one
            try:
                while self.done < (len(self.work) if end is None else end):
                    task, self.work[self.done] = self.work[self.done], None
                    self.done += 1
                    task()
            finally:
                if collecting:
                    gc.enable()


def _unowned(args):
    if isinstance(args, tuple):
        return getattr(type(args), "_make", tuple)(map(_unowned, args))
    return Memory(args.address, args.nbytes) if isinstance(args, Memory) else args


class _Event:
    def __init__(self, queues):
        self._queues, self.wait = queues, lambda: None

    def record(self, stream):
        self.wait = partial(self._queues[stream].run, len(self._queues[stream].work))

    def hold_back(self, stream):
        self._queues[stream].work.append(self.wait)


class Graph:
    """What a stream was given during `QueuedDevice.capture`. Like queued work, it keeps no memory alive."""

    def __init__(self, device):
        self.device, self.work = device, []

    def launch(self, stream):
        self.device.queues[stream].work += self.work


class QueuedDevice(EmulatedDevice):
    """Allocations fail beyond `memory_bytes - taken`, as if another process took that much just then."""

    table_stream, host_stream, taken = 0x10000, 0x20000, 0
    upload_stream, download_stream = 0x30000, 0x40000

    def __init__(self):
        super().__init__()
        self.queues, self._graphs, self._captures = defaultdict(_Queue), {}, count()

    @contextmanager
    def capture(self, stream):
        graph, queue = Graph(self), self.queues.pop(stream, _Queue())
        self._graphs[stream] = next(self._captures), graph
        try:
            yield graph
        finally:
            assert not self.queues[stream].done, "the host waited for a stream that was being captured"
            graph.work, self.queues[stream] = self.queues[stream].work, queue
            del self._graphs[stream]

    def is_capturing(self, stream):
        return stream in self._graphs

    def capture_id(self, stream):
        return self._graphs[stream][0]

    def watch_graph(self, stream):
        graph = weakref.ref(self._graphs[stream][1])
        return lambda: graph() is None

    def new_event(self, timing=False):
        return _Event(self.queues)

    def wait(self, stream):
        self.queues[stream].run()

    def _blocks_at(self, addresses):
        """Weak references to those that are on the device."""
        blocks = list(self._blocks.items())
        return [
            weakref.ref(block) for start, block in blocks for at in addresses if 0 <= at - start < block.size
        ]

    def _enqueue(self, stream, blocks, task):
        def checked():
            assert all(block() is not None for block in blocks), "queued work uses memory that was freed"
            task()

        self.queues[stream].work.append(checked)

    def allocate(self, nbytes):
        if nbytes > self.free_bytes() - self.taken:
            raise MemoryError("the CUDA driver reported CUDA_ERROR_OUT_OF_MEMORY")
        return super().allocate(nbytes)

    def copy_in(self, target, source, nbytes, stream):
        """Pageable memory is read at once, and a pinned buffer only when the copy runs."""
        is_pinned = self._blocks_at([source])
        self.copy_out(target, source if is_pinned else ctypes.string_at(source, nbytes), nbytes, stream)

    def copy_out(self, target, source, nbytes, stream):
        blocks = self._blocks_at([end for end in (target, source) if isinstance(end, int)])
        self._enqueue(stream, blocks, partial(ctypes.memmove, target, source, nbytes))

    copy_within = copy_out

    def bind(self, kernel, args, *shape):
        launch = super().bind(kernel, _unowned(args), *shape)
        blocks = self._blocks_at([leaf.address for leaf in leaves(args) if isinstance(leaf, Memory)])
        parameters = [leaf for leaf in leaves(args) if isinstance(leaf, Parameter)]

        def run(values):
            later = [parameter.value for parameter in parameters]
            for parameter, value in zip(parameters, values, strict=True):
                parameter.value = value
            launch(0)
            for parameter, value in zip(parameters, later, strict=True):
                parameter.value = value

        def enqueue(stream):
            self._enqueue(stream, blocks, partial(run, [parameter.value for parameter in parameters]))

        enqueue.name, enqueue.args = launch.name, args  # a launch keeps its memory alive
        return enqueue


class EmulatedArray:
    """`values` is a NumPy array on the emulated device's memory."""

    def __init__(self, device, values, stream=0):
        self.device, self.values, self.stream = device, values, stream
        self.shape, self.dtype = values.shape, values.dtype

    @classmethod
    def empty(cls, device, shape, dtype, stream=0):
        block = device.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return cls(device, block.owner[: block.nbytes].view(dtype).reshape(shape), stream)

    @property
    def __cuda_array_interface__(self):
        return self.values.__array_interface__ | {"stream": self.stream or None}


class _EmulatedLibrary(memory.Library):
    def ordinal(self, array):
        return array.device.ordinal

    def plain(self, array, writable=False):
        address, shape, dtype, strides, is_writable, *_ = self.view(array)
        if address and not (strides or address % dtype.itemsize) and is_writable >= writable:
            return address, (shape, dtype, array.device.ordinal)
        return None

    def empty(self, like, shape, dtype, stream, owner=None):
        return EmulatedArray.empty(like.device, shape, dtype, stream)


@contextmanager
def queued():
    """Make `method="cuda"` use a `QueuedDevice`, and take `EmulatedArray`s."""
    device, library, of_type = QueuedDevice(), _EmulatedLibrary(), memory.library_of_type
    with (
        emulated(),
        mock.patch.object(devices, "open_device", lambda ordinal: device),
        mock.patch.object(memory, "_OTHER", library),
        mock.patch.object(
            memory, "library_of_type", lambda kind: library if kind is EmulatedArray else of_type(kind)
        ),
    ):
        try:
            yield device
        finally:
            for queue in device.queues.values():  # or a plan that is freed in a later test would run it
                queue.done = len(queue.work)
