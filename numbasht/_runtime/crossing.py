"""Several calls on a GPU for host arrays, which cross the bus once each way.

A field goes up when a call first needs it, while the GPU works on those before. It comes down once it is
written, while the GPU works on those after, and the next part of the batch goes up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.memory import Library, Own, View
from numbasht._compiler.binding import Memory
from numbasht._devices import recycling
from numbasht._devices.cuda import devices, transfers
from numbasht._runtime import results

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device, Event

_PART_BYTES = 128 << 20  # of a batch's largest array that cross at a time, unless one item has more
_GPU_SHARE = 8


@cache
def _pool(device: Device) -> recycling.Pool:
    return recycling.Pool(device.memory_bytes // _GPU_SHARE)


class _Block:
    """The memory of an array [item, field, entry]. Its fields move one by one only if it has one item."""

    def __init__(self, trip: _Trip, shape: tuple[int, ...], dtype: np.dtype[Any], host: Any = None) -> None:
        self.trip, self.shape, self.dtype, self._host = trip, shape, dtype, host
        self.field_bytes, self._address, self._sent = shape[2] * dtype.itemsize, 0, 0
        self.output: Any = None  # where it goes on the host, if it is a result
        self._absent = set(range(shape[1]) if host is not None else ())
        self.written: dict[int, Event] = {}

    def address(self, fields: range) -> int:
        """These are there for what `host_stream` does next."""
        device = self.trip.device
        self._address = self._address or self.trip.allocate(math.prod(self.shape) * self.dtype.itemsize)
        if absent := self._absent.intersection(fields):
            whole = self.shape[0] > 1
            for field in [0] if whole else sorted(absent):
                values = self._host.reshape(-1) if whole else self._host[0, field]
                address = self._address + field * self.field_bytes
                transfers.converted_to_device(device, address, values, self.dtype, device.upload_stream)
            self._absent -= self._absent if whole else absent
            self.trip.event(device.upload_stream).hold_back(device.host_stream)
        return self._address

    def send(self, host_address: int, stop: int) -> None:
        """The fields before `stop` that have not left yet."""
        fields, device, items = range(self._sent, stop), self.trip.device, self.shape[0]
        address, finished = self.address(fields), self.trip.event(device.host_stream)
        for event, run in groupby(
            self.written.get(field, finished) if items == 1 else finished for field in fields
        ):
            first, count = self._sent * self.field_bytes, len(list(run))
            event.hold_back(device.download_stream)
            nbytes = count * items * self.field_bytes
            transfers.to_host(device, host_address + first, address + first, nbytes, device.download_stream)
            self._sent += count


class _Residents(Library):
    def ordinal(self, array: Resident) -> int:
        return array.block.trip.device.ordinal

    def view(self, array: Resident) -> View:
        block, (items, fields, _) = array.block, array.block.shape
        address = block.address(array.fields) + array.fields.start * block.field_bytes
        dense = items == 1 or len(array.fields) == fields
        strides = None if dense else (fields * block.field_bytes, block.field_bytes, array.dtype.itemsize)
        return View(address, array.shape, array.dtype, strides)

    def stream(self, array: Resident) -> int:
        return array.block.trip.device.host_stream

    def empty(
        self, like: Resident, shape: tuple[int, ...], dtype: np.dtype[Any], *_: Any, **__: Any
    ) -> Resident:
        return Resident(_Block(like.block.trip, shape, np.dtype(dtype)))


class Resident(Own):
    """An array [item, field, entry] on the GPU, during a crossing. It can only be cut by fields."""

    library, ndim = _Residents(), 3

    def __init__(self, block: _Block, fields: range | None = None) -> None:
        self.block, self.fields, self.dtype = (
            block,
            range(block.shape[1]) if fields is None else fields,
            block.dtype,
        )
        self.shape = block.shape[0], len(self.fields), block.shape[2]

    def __getitem__(self, index: tuple[Any, slice, slice]) -> Resident:
        assert index[::2] == (..., slice(None))
        return Resident(self.block, self.fields[index[1]])

    def note_written(self) -> None:
        trip = self.block.trip
        self.block.written |= dict.fromkeys(self.fields, trip.event(trip.device.host_stream))


class _Trip:
    """One part of a batch. Its memory goes back only when all its work is done, so an idle block has none."""

    def __init__(self, device: Device, batch: tuple[int, ...]) -> None:
        self.device, self.batch = device, batch
        self.outputs: list[NDArray[Any]] = []  # kept while copies may be writing to them
        self._memory: list[Memory] = []
        self._ends: list[Event] = []

    def allocate(self, nbytes: int) -> int:
        self._memory.append(memory := _pool(self.device).take(nbytes) or self.device.allocate(nbytes))
        return int(memory.address)

    def event(self, stream: int) -> Event:
        (event := self.device.new_event()).record(stream)
        return event

    def arrival(self, host: NDArray[Any]) -> Resident:
        dtype = np.dtype(
            host.dtype.char if host.dtype.char in "fFD" else "D" if host.dtype.kind == "c" else "d"
        )
        return Resident(_Block(self, host.shape, dtype, host))

    def close(self) -> None:
        streams = self.device.upload_stream, self.device.host_stream, self.device.download_stream
        self._ends = self._ends or [self.event(stream) for stream in streams]

    def finish(self) -> None:
        self.close()
        for event in self._ends:
            event.wait()
        pool = _pool(self.device)
        while self._memory:
            pool.keep(self._memory.pop(), pool.limit())


def crossing(
    work: Callable[..., Sequence[Resident]], arrays: Sequence[NDArray[Any]], ordinal: int, item_bytes: int
) -> list[NDArray[Any]]:
    """`work(*residents)` on each part of arrays [batch..., field, entry], whose batch is not empty.

    `item_bytes` is about the size of one item's largest array.
    """
    devices.check_not_forked()
    device, batch = devices.open_device(ordinal), arrays[0].shape[:-2]
    count, step = math.prod(batch), max(1, _PART_BYTES // item_bytes)
    trips: list[_Trip] = []
    outputs: list[NDArray[Any]] = []
    recycling.settle()
    with device:
        try:
            for first in range(0, count, step):
                trips.append(trip := _Trip(device, batch))
                residents = work(
                    *(trip.arrival(_items(each, first, min(first + step, count))) for each in arrays)
                )
                outputs = outputs or [_output(each.block) for each in residents]
                for output, resident in zip(outputs, residents, strict=True):
                    resident.block.send(
                        output.ctypes.data + first * output.nbytes // count, resident.shape[1]
                    )
                trip.close()
                if len(trips) > 1:
                    trips[0].finish()
                    del trips[0]
        finally:
            _finish_all(trips)
    return outputs


def leave_early(array: Any) -> None:
    """For the first fields of a result, when they are final. A batch's parts overlap without this."""
    if isinstance(array, Resident) and math.prod(array.block.trip.batch) == 1:
        array.block.send(_output(array.block).ctypes.data, array.fields.stop)


def _finish_all(trips: list[_Trip]) -> None:
    """Copies are writing to the results' blocks, so not even Ctrl-C may leave them running."""
    interrupts = []
    while trips:
        try:
            trips[-1].finish()
            trips.pop()
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)
    if interrupts:
        raise interrupts.pop()


def _items(array: NDArray[Any], first: int, stop: int) -> NDArray[Any]:
    if array.ndim <= 3 or array.flags.c_contiguous:
        return array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])[first:stop]
    return array[np.unravel_index(range(first, stop), array.shape[:-2])]


def _output(block: _Block) -> NDArray[Any]:
    if block.output is None:
        nbytes = math.prod(shape := block.trip.batch + block.shape[1:]) * block.dtype.itemsize
        results.check_host_memory(results.new_host_bytes(nbytes))
        block.output = recycling.new_result(shape, block.dtype, nbytes, block.trip.device.pin)
        block.trip.outputs.append(block.output)
    return block.output
