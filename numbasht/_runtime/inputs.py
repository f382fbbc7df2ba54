"""Gets a caller's array to the kernels: where it lies if they can read it, or else a chunk at a time."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays.conversion import filled, host_values, is_real_to_rounding, real_part
from numbasht._arrays.memory import Library, View, device_library, torch_dtype
from numbasht._checks import warn
from numbasht._devices.base import Backend
from numbasht._geometry.problem import Space
from numbasht._runtime.program import ACCESSES, Access, Place
from numbasht._runtime.strided import copies_in_single, gatherer

_SMALL_BYTES = 1 << 18


class Input(NamedTuple):
    """One of a call's arrays, ready for its launches."""

    place: Place  # This is its address, or a function that brings each chunk.
    access: Access
    batch: tuple[int, ...]
    single: bool  # Whether its precision makes the result single by default.
    owner: Any  # This keeps the memory alive.


def check_gpu(space: Space, backend: Backend, ordinal: int | None) -> None:
    """Refuse an array on the GPU `ordinal` unless that is the backend's."""
    if backend.ordinal is None:
        raise ValueError(f"{space.name} must be a host array for the CPU backend; got one on a GPU")
    if ordinal != backend.ordinal:
        raise ValueError(
            f"{space.name} must be on the plan's GPU, {backend.ordinal}; got an array on GPU {ordinal}"
        )


def check_address(name: str, view: View) -> None:
    if not view.address and 0 not in view.shape:
        raise TypeError(f"{name} must have memory of its own; got an array at address 0")


def _without_imaginary_part(space: Space, values: np.ndarray[Any, Any]) -> Any:
    if space.must_be_real:
        return real_part(space.name, values)
    if not is_real_to_rounding(values):
        warn(f"{space.name} is complex, but this transform is of real maps: its imaginary part is ignored")
    return values.real


def _converter(backend: Backend, space: Space, values: Any, batch: tuple[int, ...], single: bool) -> Place:
    """Return a function that converts each chunk of host `values`, so that no copy of the whole is made."""
    flattens_freely = len(batch) < 2 or (isinstance(values, np.ndarray) and values.flags.c_contiguous)
    rows = values.reshape(math.prod(batch), *space.shape) if flattens_freely else None
    current: list[Any] = []  # This keeps each converted chunk alive until the next.

    def convert(destination: Any, first: int, maps: int, stream: int) -> None:
        current.clear()
        if rows is None:
            chunk = values[np.unravel_index(range(first, first + maps), batch)]
        else:
            chunk = rows[first : first + maps]
        chunk = np.require(filled(chunk), space.dtype(single), ("C", "A"))
        current.append(chunk)
        if backend.ordinal is None:
            destination.value = chunk.ctypes.data
        else:
            backend.copy_in(destination, chunk.ctypes.data, chunk.nbytes, stream)

    return convert


def _on_host(backend: Backend, space: Space, values: Any) -> Input:
    dtype = values.dtype if isinstance(values, np.ndarray) else torch_dtype(values)
    batch = space.batch_of(tuple(values.shape))
    on_gpu = backend.ordinal is not None
    single = dtype.char in "fF" or copies_in_single(backend, dtype)
    access = ACCESSES[single, on_gpu, not batch]
    if (
        type(values) is np.ndarray
        and dtype == space.dtype(single)
        and (flags := values.flags).c_contiguous
        and flags.aligned
    ):
        address = values.ctypes.data
        map_bytes = space.size * dtype.itemsize

        def copy(destination: Any, first: int, maps: int, stream: int) -> None:
            backend.copy_in(destination, address + first * map_bytes, maps * map_bytes, stream)

        return Input(copy if on_gpu else address, access, batch, single, values)
    if dtype.kind == "c" and not space.is_complex and 0 not in batch:
        values = _without_imaginary_part(space, filled(values))
    return Input(_converter(backend, space, values, batch, single), access, batch, single, values)


def prepared(backend: Backend, space: Space, array: Any, library: Library | None) -> Input:
    """Check a supported array, and say how it reaches the kernels. One on the host has no library."""
    if library is None:
        return _on_host(backend, space, host_values(space.name, array))
    view = address, shape, dtype, strides, _, negated, conjugated = library.view(array)
    batch = space.batch_of(shape)
    single = dtype.char in "fF"
    if not address:
        check_address(space.name, view)
    if backend.ordinal is None or (0 not in shape and library.ordinal(array) != backend.ordinal):
        check_gpu(space, backend, None if 0 in shape else library.ordinal(array))
    if dtype != space.dtype(single) or strides or negated or conjugated or address % dtype.itemsize:
        if space.must_be_real:
            real_part(space.name, view)  # This refuses a complex dtype, as it cannot read the values.
        access = ACCESSES[copies_in_single(backend, dtype), True, not batch]
        return Input(gatherer(backend, space, view), access, batch, single, array)
    return Input(address, ACCESSES[single, False, not batch], batch, single, array)


def operand(backend: Backend, space: Space, array: Any, batch: tuple[int, ...]) -> tuple[Any, ...]:
    """Return an operand's place and access, and then whatever keeps its memory alive.

    An operand may lie on the host even if the source does not. A small one is passed as its bytes.
    """
    single = backend.single and not space.keeps_digits
    dtype = space.dtype(single)
    is_small = type(array) is np.ndarray and array.nbytes <= _SMALL_BYTES
    if is_small and array.shape == space.shape and array.dtype in (space.dtype(False), dtype):
        return array.astype(dtype, copy=False).tobytes(), ACCESSES[single, True, True]
    ready = prepared(backend, space, array, device_library(array))
    if ready.batch not in ((), batch):
        raise ValueError(f"{space.name} must have no batch axes, or those of the input, {batch}")
    return ready
