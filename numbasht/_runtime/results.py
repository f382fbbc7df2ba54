"""Check the array that is to take a call's result, and tell a program how to write to it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.conversion import is_masked
from numbasht._arrays.memory import Library, View
from numbasht._compiler.binding import Memory
from numbasht._devices import recycling
from numbasht._devices.base import Backend
from numbasht._geometry.problem import Space
from numbasht._host_limits import free_host_bytes
from numbasht._runtime.inputs import check_address
from numbasht._runtime.program import ACCESSES, Access, Place
from numbasht._runtime.strided import map_stride, may_overlap, scatterer

# Asking the system takes longer than a small transform, so results up to this many bytes are assumed to fit.
_WORTH_CHECKING = 64 << 20


class Fields(NamedTuple):
    """This marks an `out` that numbasht made itself, and that needs no checks.

    It may be a slice with some of the fields of each item of a batch, such as Q and U out of I, Q and U.
    """

    array: Any


def check_out(
    out: Any, array: Any, library: Library | None, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> None:
    """Refuse an `out` that cannot take a result of this shape and dtype from the input `array`."""
    if library is not None:
        alike = memory.device_library(out) is library and (
            0 in shape or library.ordinal(out) == library.ordinal(array)
        )
    elif memory.is_tensor(array):
        alike = memory.is_tensor(out) and out.device == array.device
    else:
        alike = isinstance(out, np.ndarray) and not is_masked(out)
    if not alike:
        kinds = (f"{kind.__module__}.{kind.__name__}" for kind in (type(array), type(out)))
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
    """Return the bytes that must be free for a host result of this size: none if it is small or recycled."""
    return nbytes if nbytes > _WORTH_CHECKING and not recycling.results.has(nbytes) else 0


def check_host_memory(nbytes: int) -> None:
    if nbytes and nbytes > (free := free_host_bytes()):
        raise MemoryError(f"this transform needs {nbytes} bytes of host memory; {free} are free")


def contiguous_target(
    backend: Backend, space: Space, address: int, single: bool, on_host: bool
) -> tuple[Place, Access]:
    """Return the place and form of a result in C order. A GPU stages one that is on the host."""
    if not on_host or backend.ordinal is None:
        return address, ACCESSES[single, False, False]
    map_bytes = space.real_size * (4 if single else 8)

    def download(buffer: Memory, first: int, maps: int, stream: int) -> None:
        backend.copy_out(address + first * map_bytes, buffer, maps * map_bytes, stream)

    return download, ACCESSES[single, True, False]


def strided_target(backend: Backend, space: Space, view: View, on_host: bool) -> tuple[Place, Access]:
    """Return the place and form of a result whose maps are each contiguous, and evenly spaced."""
    single = view.dtype.char in "fF"
    if view.strides is None:
        return contiguous_target(backend, space, view.address, single, on_host)
    map_bytes = space.size * view.dtype.itemsize

    def download(buffer: Memory, first: int, maps: int, stream: int) -> None:
        for number in range(maps):
            address = view.address + (first + number) * map_stride(space, view)
            one_map = Memory(buffer.address + number * map_bytes, map_bytes)
            backend.copy_out(address, one_map, map_bytes, stream)

    needs_download = on_host and backend.ordinal is not None
    return download if needs_download else scatterer(backend, space, view), ACCESSES[single, True, False]
