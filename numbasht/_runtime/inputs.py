"""How the kernels get at a caller's array: where it lies, or converted and copied a chunk at a time."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays.door import filled, host_values
from numbasht._arrays.memory import Library, View, device_library, torch_dtype
from numbasht._checks import warn
from numbasht._devices.base import Backend
from numbasht._geometry.problem import Space
from numbasht._runtime.program import FORMS, Form, Place
from numbasht._runtime.strided import copies_in_single, gatherer

_SMALL_BYTES = 1 << 18


class Input(NamedTuple):
    place: Place
    form: Form
    batch: tuple[int, ...]
    single: bool
    owner: Any  # of the memory


def check_gpu(space: Space, backend: Backend, ordinal: int | None) -> None:
    if backend.ordinal is None:
        raise ValueError(f"{space.name} must be a host array for the CPU backend; got one on a GPU")
    if ordinal != backend.ordinal:
        raise ValueError(
            f"{space.name} must be on the plan's GPU, {backend.ordinal}; got an array on GPU {ordinal}"
        )


def _warn_if_imaginary(name: str, values: np.ndarray[Any, Any]) -> None:
    rounding = 1e-5 if values.dtype.char == "F" else 1e-11
    real, imaginary = (max(part.max(), -part.min()) for part in (values.real, values.imag))
    if imaginary > rounding * real:
        warn(f"{name} is complex, but this transform is of real maps: its imaginary part is ignored")


def _converter(backend: Backend, space: Space, values: Any, batch: tuple[int, ...], single: bool) -> Place:
    is_flat = len(batch) < 2 or (isinstance(values, np.ndarray) and values.flags.c_contiguous)
    rows = values.reshape(math.prod(batch), *space.shape) if is_flat else None
    held: list[Any] = []  # until the next chunk

    def fill(end: Any, first: int, maps: int, stream: int) -> None:
        held.clear()
        part = (
            values[np.unravel_index(range(first, first + maps), batch)]
            if rows is None
            else rows[first : first + maps]
        )
        held.append(part := np.require(filled(part), space.dtype(single), ("C", "A")))
        if backend.ordinal is None:
            end.value = part.ctypes.data
        else:
            backend.copy_in(end, part.ctypes.data, part.nbytes, stream)

    return fill


def _on_host(backend: Backend, space: Space, values: Any) -> Input:
    dtype = values.dtype if isinstance(values, np.ndarray) else torch_dtype(values)
    batch, on_gpu = space.batch_of(tuple(values.shape)), backend.ordinal is not None
    single = dtype.char in "fF" or copies_in_single(backend, dtype)
    if (
        type(values) is np.ndarray
        and dtype == space.dtype(single)
        and (flags := values.flags).c_contiguous
        and flags.aligned
    ):
        address, nbytes = values.ctypes.data, space.size * dtype.itemsize

        def copy(end: Any, first: int, maps: int, stream: int) -> None:
            backend.copy_in(end, address + first * nbytes, maps * nbytes, stream)

        return Input(copy if on_gpu else address, FORMS[single, on_gpu, not batch], batch, single, values)
    if dtype.kind == "c" and not space.is_complex and 0 not in batch:
        _warn_if_imaginary(space.name, values := filled(values))
        values = values.real
    return Input(
        _converter(backend, space, values, batch, single),
        FORMS[single, on_gpu, not batch],
        batch,
        single,
        values,
    )


def operand(backend: Backend, space: Space, array: Any, batch: tuple[int, ...]) -> tuple[Any, ...]:
    """Its place and form, and what keeps its memory. It may lie on the host even if the source does not."""
    single = backend.single and not space.keeps_digits
    is_small, dtype = type(array) is np.ndarray and array.nbytes <= _SMALL_BYTES, space.dtype(single)
    if is_small and array.shape == space.shape and array.dtype in (space.dtype(False), dtype):
        return array.astype(dtype, copy=False).tobytes(), FORMS[single, True, True]
    own = prepared(backend, space, array, device_library(array))
    if own.batch not in ((), batch):
        raise ValueError(f"{space.name} must have no batch axes, or those of the input, {batch}")
    return own


def check_address(name: str, view: View) -> None:
    if not view.address and 0 not in view.shape:
        raise TypeError(f"{name} must have memory of its own; got an array at address 0")


def prepared(backend: Backend, space: Space, array: Any, library: Library | None) -> Input:
    """For an array that has come through the door."""
    if library is None:
        return _on_host(backend, space, host_values(space.name, array))
    view = address, shape, dtype, strides, _, negated, conjugated = library.view(array)
    batch, single = space.batch_of(shape), dtype.char in "fF"
    if not address:
        check_address(space.name, view)
    if backend.ordinal is None or (0 not in shape and library.ordinal(array) != backend.ordinal):
        check_gpu(space, backend, None if 0 in shape else library.ordinal(array))
    if dtype != space.dtype(single) or strides or negated or conjugated or address % dtype.itemsize:
        form = FORMS[copies_in_single(backend, dtype), True, not batch]
        return Input(gatherer(backend, space, view), form, batch, single, array)
    return Input(address, FORMS[single, False, not batch], batch, single, array)
