"""How the kernels get at a caller's array: where it lies, or converted and copied a chunk at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays.memory import Library, host_array
from numbasht._backends.base import Backend
from numbasht._checks import warn
from numbasht._geometry.problem import Space
from numbasht._runtime.program import Form, Place
from numbasht._runtime.strided import gatherer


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


def _on_host(backend: Backend, space: Space, values: np.ndarray[Any, Any]) -> Input:
    batch, single, on_gpu = (
        space.batch_of(values.shape),
        values.dtype.char in "fF",
        backend.ordinal is not None,
    )
    dtype, held = space.dtype(single), [values]
    if not on_gpu and values.dtype == dtype and values.flags.c_contiguous and values.flags.aligned:
        return Input(values.ctypes.data, Form(single, False, not batch), batch, single, values)
    if values.dtype.kind == "c" and not space.is_complex and values.size:
        _warn_if_imaginary(space.name, values)
        values = values.real
    rows = values.reshape(-1, *space.shape) if len(batch) < 2 or values.flags.c_contiguous else None

    def fill(end: Any, first: int, maps: int, stream: int) -> None:
        held.clear()
        part = (
            values[np.unravel_index(range(first, first + maps), batch)]
            if rows is None
            else rows[first : first + maps]
        )
        held.append(part := np.require(part, dtype, ("C", "A")))
        if on_gpu:
            backend.copy_in(end, part.ctypes.data, part.nbytes, stream)
        else:
            end.value = part.ctypes.data

    return Input(fill, Form(single, on_gpu, not batch), batch, single, values)


def prepared(backend: Backend, space: Space, array: Any, library: Library | None) -> Input:
    if library is None:
        return _on_host(backend, space, host_array(space.name, array))
    view = address, shape, dtype, strides, _, negated, conjugated = library.view(array)
    batch, single = space.batch_of(shape), dtype.char in "fF"
    check_gpu(space, backend, backend.ordinal if 0 in shape else library.ordinal(array))
    if dtype != space.dtype(single) or strides or negated or conjugated or address % dtype.itemsize:
        return Input(gatherer(backend, space, view), Form(False, True, not batch), batch, single, array)
    return Input(address, Form(single, False, not batch), batch, single, array)
