"""Run a function of several transforms on a GPU, for host arrays that cross the bus only once each way.

`numbasht.healpy.smoothing` is such a function: its coefficients never need to reach the host. The function is
handed `GpuFields` in place of its NumPy arrays, and the transforms take those for device arrays.

Copies overlap with the kernels. A field is uploaded when a transform first needs it, while the GPU works on
earlier ones. It is downloaded once the transform that writes it has ended, while the GPU works on later ones.
A large batch goes in parts, each of which is downloaded while the GPU works on the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.memory import InternalArray, View
from numbasht._compiler.binding import Memory
from numbasht._devices import recycling
from numbasht._devices.cuda import devices, transfers
from numbasht._devices.cuda.queued_work import before_freeing
from numbasht._runtime import results

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device, Event

_PART_BYTES = 128 << 20  # A part's largest array has at most this size, unless one item has more.
_POOL_SHARE = 8  # The pool of idle blocks may fill an eighth of the card.


@cache
def _pool(device: Device) -> recycling.Pool:
    return recycling.Pool(device.memory_bytes // _POOL_SHARE)


def _allocate(device: Device, nbytes: int) -> Memory:
    def wait(_owner: object) -> None:
        """A block that is dropped after an error may still have work queued."""
        for stream in device.upload_stream, device.host_stream, device.download_stream:
            device.wait(stream)

    return _pool(device).take(nbytes) or before_freeing(device, device.allocate(nbytes), wait)


def _event_after(device: Device, stream: int) -> Event:
    event = device.new_event()
    event.record(stream)
    return event


class _Storage:
    """This is the GPU memory of one array [item, field, entry], which is allocated on first use.

    The fields of a lone item are copied one by one. Those of several items are interleaved, so they all go
    together. `blocks` is the list that owns the memory of this part of the batch.
    """

    def __init__(
        self,
        device: Device,
        blocks: list[Memory],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        host_values: Any = None,
    ) -> None:
        self.device = device
        self.blocks = blocks
        self.shape = shape
        self.dtype = dtype
        self.field_bytes = shape[2] * dtype.itemsize
        self.written: dict[int, Event] = {}  # Each field's event follows the last call that wrote it.
        self._address = 0
        self._host_values = host_values
        self._not_uploaded = set() if host_values is None else set(range(shape[1]))

    def address_with(self, fields: range) -> int:
        """Return the array's address, having made `host_stream` wait for the upload of these fields."""
        device = self.device
        if not self._address:
            self.blocks.append(_allocate(device, math.prod(self.shape) * self.dtype.itemsize))
            self._address = self.blocks[-1].address
        if missing := self._not_uploaded.intersection(fields):
            if self.shape[0] > 1:
                self._upload(self._host_values.reshape(-1), 0)
                self._not_uploaded.clear()
            else:
                for field in sorted(missing):
                    self._upload(self._host_values[0, field], field * self.field_bytes)
                self._not_uploaded -= missing
            _event_after(device, device.upload_stream).hold_back(device.host_stream)
        return self._address

    def _upload(self, values: NDArray[Any], offset: int) -> None:
        device = self.device
        transfers.converted_to_device(
            device, self._address + offset, values, self.dtype, device.upload_stream
        )

    def download(self, host_address: int, finished: Event) -> None:
        """Copy the whole array to the host. `finished` follows all the work on this part of the batch."""
        items, fields, _ = self.shape
        stream = self.device.download_stream
        ready = [self.written.get(field, finished) if items == 1 else finished for field in range(fields)]
        offset = 0
        for event, neighbours in groupby(ready):
            nbytes = len(list(neighbours)) * items * self.field_bytes
            event.hold_back(stream)
            transfers.to_host(self.device, host_address + offset, self._address + offset, nbytes, stream)
            offset += nbytes


class GpuFields(InternalArray):
    """This is an array [item, field, entry] on the GPU. It can be sliced only by fields."""

    ndim = 3

    def __init__(self, storage: _Storage, fields: range | None = None) -> None:
        self.storage = storage
        self.fields = range(storage.shape[1]) if fields is None else fields
        self.shape = storage.shape[0], len(self.fields), storage.shape[2]
        self.dtype = storage.dtype
        self.ordinal = storage.device.ordinal
        self.stream = storage.device.host_stream

    def __getitem__(self, index: tuple[Any, slice, slice]) -> GpuFields:
        assert index[::2] == (..., slice(None))
        return GpuFields(self.storage, self.fields[index[1]])

    def locate(self) -> View:
        items, all_fields, _ = self.storage.shape
        field_bytes = self.storage.field_bytes
        address = self.storage.address_with(self.fields) + self.fields.start * field_bytes
        is_contiguous = items == 1 or len(self.fields) == all_fields
        strides = None if is_contiguous else (all_fields * field_bytes, field_bytes, self.dtype.itemsize)
        return View(address, self.shape, self.dtype, strides)

    def new_empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuFields:
        return GpuFields(_Storage(self.storage.device, self.storage.blocks, shape, np.dtype(dtype)))

    def note_written(self) -> None:
        self.storage.written |= dict.fromkeys(self.fields, _event_after(self.storage.device, self.stream))


def _on_gpu(device: Device, blocks: list[Memory], array: NDArray[Any], items: range) -> GpuFields:
    """Return these items of a host batch, to be uploaded on demand as floats or complex numbers."""
    batch = array.shape[:-2]
    if len(batch) <= 1 or array.flags.c_contiguous:
        values = array.reshape(math.prod(batch), *array.shape[-2:])[items.start : items.stop]
    else:  # Reshaping would copy the whole batch.
        values = array[np.unravel_index(items, batch)]
    in_double = "D" if array.dtype.kind == "c" else "d"
    dtype = np.dtype(array.dtype.char if array.dtype.char in "fF" else in_double)
    return GpuFields(_Storage(device, blocks, values.shape, dtype, values))


def _host_result(batch: tuple[int, ...], storage: _Storage) -> NDArray[Any]:
    shape = batch + storage.shape[1:]
    results.check_host_memory(results.new_host_bytes(math.prod(shape) * storage.dtype.itemsize))
    return recycling.new_result(shape, storage.dtype)


def run_pipelined(
    work: Callable[..., Sequence[GpuFields]], arrays: Sequence[NDArray[Any]], ordinal: int, item_bytes: int
) -> list[NDArray[Any]]:
    """Return `work(*arrays)` as host arrays, computed on a GPU for one part of the batch at a time.

    The arrays have shape [batch..., field, entry], with a batch that is not empty. `item_bytes` is about the
    size of one item's largest array.
    """
    devices.check_not_forked()
    device = devices.open_device(ordinal)
    pool = _pool(device)
    batch = arrays[0].shape[:-2]
    count = math.prod(batch)
    part_items = max(1, _PART_BYTES // item_bytes)
    outputs: list[NDArray[Any]] = []
    # Two parts are under way at most, and they use these lists alternately.
    blocks_of_parts: tuple[list[Memory], list[Memory]] = [], []

    def queue(first: int) -> Callable[[], None]:
        """Queue the part that starts at item `first`, and return the function that collects its results."""
        blocks = blocks_of_parts[first // part_items % 2]
        items = range(first, min(first + part_items, count))
        computed = work(*(_on_gpu(device, blocks, array, items) for array in arrays))
        for fields in computed:
            fields.locate()  # A result may be an input that nothing has uploaded yet.
        finished = _event_after(device, device.host_stream)
        if not outputs:
            outputs.extend(_host_result(batch, fields.storage) for fields in computed)

        def collect() -> None:
            for output, fields in zip(outputs, computed, strict=True):
                fields.storage.download(output.ctypes.data + first * output.nbytes // count, finished)
            finished.wait()  # The next user of a pooled block waits for nothing.
            while blocks:
                pool.keep(blocks.pop(), pool.limit())

        return collect

    with device:
        try:
            collect_previous = queue(0)
            for first in range(part_items, count, part_items):
                collect_next = queue(first)
                collect_previous()
                collect_previous = collect_next
            collect_previous()
        finally:
            for blocks in blocks_of_parts:  # A traceback would otherwise keep them.
                blocks.clear()
    return outputs
