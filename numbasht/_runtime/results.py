"""Where a call's result goes: a new array of the input's kind, or the caller's own."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.door import is_masked
from numbasht._arrays.memory import Library, View
from numbasht._compiler.binding import Memory
from numbasht._devices import recycling
from numbasht._devices.base import Backend
from numbasht._geometry.problem import Space
from numbasht._host_memory import free_host_bytes
from numbasht._runtime.inputs import check_address
from numbasht._runtime.program import FORMS, Form, Place
from numbasht._runtime.strided import map_stride, may_overlap, scatterer

_WORTH_CHECKING = 64 << 20  # bytes of new host arrays; asking the system takes longer than a small transform


class Fields(NamedTuple):
    """As `out`: some of the fields of each item of a batch, which are numbasht's own and need no checks."""

    array: Any


def check_out(
    out: Any, array: Any, library: Library | None, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> None:
    if library is not None:
        alike = memory.device_library(out) is library and (
            0 in shape or library.ordinal(out) == library.ordinal(array)
        )
    elif memory.is_tensor(array):
        alike = memory.is_tensor(out) and out.device == array.device
    else:
        alike = isinstance(out, np.ndarray) and not is_masked(out)
    if not alike:
        kinds = (f"{type(each).__module__}.{type(each).__name__}" for each in (array, out))
        raise TypeError("out must be the input's kind of array, on its device: a {}; got a {}".format(*kinds))
    view, source = map(memory.host_view if library is None else library.view, (out, array))
    check_address("out", view)
    if view.shape != shape or view.dtype != dtype:
        raise ValueError(f"out must have shape {shape} and dtype {dtype}; got {view.shape} and {view.dtype}")
    alignment = dtype.alignment if library is None else dtype.itemsize
    if view.strides is not None or view.negated or view.conjugated or view.address % alignment:
        raise ValueError("out must be aligned and contiguous in C order; got a view that is not")
    if not view.writable:
        raise ValueError("out must be writable; got an array that is read-only or needs a gradient")
    if may_overlap(view, source):
        raise ValueError("out must not overlap the input")


def new_host_bytes(nbytes: int) -> int:
    """Those that a result of this size must find free."""
    return nbytes if nbytes > _WORTH_CHECKING and not recycling.has_idle_result(nbytes) else 0


def check_host_memory(nbytes: int) -> None:
    if nbytes and nbytes > (free := free_host_bytes()):
        raise MemoryError(f"this transform needs {nbytes} bytes of host memory; {free} are free")


def whole(backend: Backend, space: Space, address: int, single: bool, on_host: bool) -> tuple[Place, Form]:
    if not on_host or backend.ordinal is None:
        return address, FORMS[single, False, False]
    nbytes = space.parts * (4 if single else 8)

    def copy(end: Memory, first: int, maps: int, stream: int) -> Any:
        return backend.start_copy_out(address + first * nbytes, end, maps * nbytes, stream)

    return copy, FORMS[single, True, False]


def spaced(backend: Backend, space: Space, view: View, on_host: bool) -> tuple[Place, Form]:
    single, nbytes = view.dtype.char in "fF", space.size * view.dtype.itemsize
    if view.strides is None:
        return whole(backend, space, view.address, single, on_host)

    def copy_each(end: Memory, first: int, maps: int, stream: int) -> None:
        for number in range(maps):
            address = view.address + (first + number) * map_stride(space, view)
            backend.copy_out(address, Memory(end.address + number * nbytes, nbytes), nbytes, stream)

    crosses = on_host and backend.ordinal is not None
    return copy_each if crosses else scatterer(backend, space, view), FORMS[single, True, False]
