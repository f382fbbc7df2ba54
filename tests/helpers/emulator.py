"""A stand-in GPU that runs the CUDA kernels' own Python source, with a greenlet for each thread.

Numba's simulator has no warp shuffles or tensor-core instructions, and its barriers take milliseconds.
Here both follow the PTX manual, every access is bounds-checked, fresh memory holds NaNs, and successive
blocks run their threads in opposite orders, so that a missing barrier shows. In single
precision, numbers are rounded only when they are stored.
"""

import bisect
import contextvars
import ctypes
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import get_args, get_origin
from unittest import mock

import numpy as np
from greenlet import getcurrent, greenlet

from numbasht._compiler import simt
from numbasht._compiler.binding import Memory, Parameter
from numbasht._compiler.language import field_types
from numbasht._compiler.translation import narrowed
from numbasht._devices.cuda import devices
from numbasht._devices.cuda.backend import Limits

CARDS = {
    "T4": Limits((7, 5), 40, 64 * 1024, 16),
    "A100": Limits((8, 0), 108, 163 * 1024, 1),
    "RTX 4090": Limits((8, 9), 128, 99 * 1024, 32),
    "H100": Limits((9, 0), 132, 227 * 1024, 1),
}


class Pointer:
    def __init__(self, values, offset=0):
        self.values, self.offset = values, offset

    def __getitem__(self, index):
        if isinstance(index, slice):
            return Pointer(self.values, self.offset + index.start)
        if self.offset + index < 0:
            raise IndexError(self.offset + index)
        return self.values.item(self.offset + index)

    def __setitem__(self, index, value):
        if self.offset + index < 0:
            raise IndexError(self.offset + index)
        self.values[self.offset + index] = value


def _typed(raw, dtype):
    return raw[: raw.size - raw.size % np.dtype(dtype).itemsize].view(dtype)


def _meet(kind, *payload):
    return getcurrent().parent.switch((kind, payload))


def _shuffle(requests):
    return [requests[lane][0] for _, lane in requests]


def _ballot(requests):
    return [sum(bool(vote) << lane for lane, (vote,) in enumerate(requests))] * 32


def _mma(requests):
    operands = np.array(requests)
    a, b = operands[:, :-1].reshape(8, 4, -1), operands[:, -1].reshape(8, 4)
    return list(np.einsum("gkh,nk->ghn", a, b).reshape(8, -1, 4, 2).transpose(0, 2, 1, 3).reshape(32, -1))


def _accumulate(c, *operands):
    products = _meet(_mma, *operands)
    c[: products.size] += products


def _add_to(pointer, value):
    pointer[0] += value


def _mma_halves(requests):
    words = np.array(requests).view(float).astype(np.float32)
    terms = words.view(np.float16).astype(float).reshape(8, 4, 3, -1)
    products = np.einsum("gthk,ntk->ghn", terms[:, :, :2], terms[:, :, 2]).astype(np.float32)
    return list(products.reshape(8, 2, 4, 2).transpose(0, 2, 1, 3).reshape(32, 4))


def _accumulate_halves(c, *operands):
    c[:4] += _meet(_mma_halves, *operands)


def _advance_warp(lanes, order):
    """Run a warp until each lane has ended or is at the barrier. Returns whether any is still alive."""
    replies = [None] * 32
    while True:
        requests = [None] * 32
        for lane in order(range(32)):
            if not lanes[lane].dead:
                requests[lane] = lanes[lane].switch(replies[lane])
        kinds = {request and request[0] for request in requests}
        if kinds <= {None, "barrier"}:
            return "barrier" in kinds
        assert len(kinds) == 1, "the lanes of a warp diverged at a collective instruction"
        replies = kinds.pop()([request[1] for request in requests])


def _run_grid(function, args, blocks, threads, shared_bytes, single=False):
    block, shared = 0, None
    stand_ins = {
        "thread": lambda: getcurrent().index,
        "threads": lambda: threads,
        "block": lambda: block,
        "blocks": lambda: blocks,
        "barrier": lambda: _meet("barrier"),
        "staggered_barrier": lambda: _meet("barrier"),
        "shared_longs": lambda: Pointer(_typed(shared, np.int64)),
        "shared_reals": lambda: Pointer(_typed(shared, np.float32 if single else float)),
        "shared_complexes": lambda: Pointer(_typed(shared, np.complex64 if single else complex)),
        "shuffle": lambda value, lane: _meet(_shuffle, value, lane),
        "ballot": lambda vote: _meet(_ballot, vote),
        "add_to": _add_to,
        "prefetch": lambda pointer: pointer[0],
        "mma_halves_16x8x8": _accumulate_halves,
        "mma_halves_16x8x16": _accumulate_halves,
        "rough_inverse_root": lambda value: float(np.float64(value) ** -0.5 * (1 + 2.0**-22)),
        "mma_8x8x4": _accumulate,
        "mma_16x8x4": _accumulate,
    }
    with mock.patch.multiple(simt, **stand_ins), np.errstate(all="ignore"):
        for block in range(blocks):
            shared, order = np.full(shared_bytes, 0xFF, np.uint8), reversed if block % 2 else iter
            workers = [greenlet(lambda _: function(args)) for _ in range(threads)]
            for index, worker in enumerate(workers):
                worker.index, worker.gr_context = index, contextvars.copy_context()
            warps = [workers[first : first + 32] for first in range(0, threads, 32)]
            while any([_advance_warp(lanes, order) for lanes in order(warps)]):
                pass


class Event:
    def record(self, stream=None):
        """Launches finish before they return, so there is nothing to order."""

    hold_back = wait = record


class EmulatedDevice(nullcontext):
    """What `_devices.cuda.driver.Device` offers. `bound` lists every launch that was prepared."""

    table_stream = host_stream = upload_stream = download_stream = 0
    memory_bytes = 16 << 30
    _ordinals = iter(range(1000, 1 << 30))

    def __init__(self, card="H100", run=True):
        super().__init__()
        self.name, self.ordinal, self.run = f"emulated {card}", next(self._ordinals), run
        self.capability, self.multiprocessors, self.shared_bytes, self.float64_slowdown = CARDS[card]
        self._blocks, self.bound = weakref.WeakValueDictionary(), []

    def new_event(self, timing=False):
        return Event()

    def chained(self, launches):
        return launches

    def is_current(self):
        return True

    def is_capturing(self, stream):
        return False

    def wait(self, stream):
        pass

    def free_bytes(self):
        return self.memory_bytes - sum(block.size for block in self._blocks.values())

    def allocate(self, nbytes):
        block = np.full(max(nbytes, 16), 0xFF, np.uint8) if self.run else np.empty(max(nbytes, 16), np.uint8)
        self._blocks[block.ctypes.data] = block
        return Memory(block.ctypes.data, nbytes, block)

    allocate_pinned = allocate

    def copy_in(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)

    copy_out = copy_in

    def _resolved(self, value, annotation, single=False):
        resolved = partial(self._resolved, single=single)
        if isinstance(value, Parameter):
            value = Memory(value.value, 0) if hasattr(annotation, "__metadata__") else value.value
        if hasattr(annotation, "__metadata__"):
            if value is None:
                return Pointer(np.empty(0))
            starts = sorted(self._blocks)
            start = starts[bisect.bisect_right(starts, value.address) - 1]
            kind = annotation.__metadata__[0]
            values = _typed(self._blocks[start], (narrowed(kind) if single else kind).name)
            return Pointer(values, (value.address - start) // values.itemsize)
        if get_origin(annotation) is tuple:
            return tuple(map(resolved, value, get_args(annotation)))
        if annotation is tuple:
            return tuple(resolved(part, type(part)) for part in value)
        if issubclass(annotation, tuple):
            return annotation(*map(resolved, value, field_types(annotation)))
        assert (annotation is float) == isinstance(value, float), "a word would be read as the wrong type"
        return annotation(value)

    def bind(self, kernel, args, bounds, blocks, threads, shared):
        assert 0 < blocks < 2**31
        assert threads % 32 == 0 and 0 < threads <= bounds.threads <= 1024
        assert shared <= self.shared_bytes
        self.bound.append((kernel, args, bounds))

        def launch(stream):
            if self.run:
                own = self._resolved(args, type(args), kernel.single)
                _run_grid(kernel.build(), own, blocks, threads, shared, kernel.single)

        launch.name = kernel.name
        return launch


@contextmanager
def emulated(card="H100", run=True):
    """Make `method="cuda"` use an emulated card. With `run=False` launches are prepared and then skipped."""
    device = EmulatedDevice(card, run)
    with mock.patch.multiple(
        devices,
        _obstacle=lambda: (None, False),
        open_device=lambda ordinal: device,
        float64_slowdown=lambda: device.float64_slowdown,
    ):
        yield device
