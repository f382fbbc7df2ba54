"""Copy arrays that the kernels cannot use where they lie, because of their strides or their type of number.

A gather converts part of an input into a contiguous buffer. A scatter writes a buffer to a strided result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbasht._arrays.memory import BFLOAT16, View
from numbasht._compiler.binding import Memory
from numbasht._devices.base import Backend
from numbasht._geometry.problem import Space
from numbasht.kernels import gathering, vectors
from numbasht.kernels.arrays import numbers

_KINDS = {
    **dict.fromkeys(map(np.dtype, "?BHILQ"), gathering.UNSIGNED),
    **dict.fromkeys(map(np.dtype, "bhilq"), gathering.SIGNED),
    **dict.fromkeys(map(np.dtype, "efdFD"), gathering.FLOAT),
    BFLOAT16: gathering.BRAIN_FLOAT,
}


def _axes(view: View) -> list[tuple[int, int]]:
    """Return each axis's size and stride, fastest first, with axes merged where they can be."""
    if view.strides is None:
        return [(math.prod(view.shape), view.dtype.itemsize)]
    axes: list[tuple[int, int]] = []
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size != 1:
            axes.append((size, stride))
    return axes


def _extent(view: View) -> tuple[int, int]:
    """Return the lowest address of an array that is not empty, and the first one past it."""
    low = view.address
    high = view.address + view.dtype.itemsize
    for size, stride in _axes(view):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def may_overlap(first: View, second: View) -> bool:
    low, high = _extent(first)
    other_low, other_high = _extent(second)
    return low < other_high and other_low < high and 0 not in first.shape and 0 not in second.shape


def copies_in_single(backend: Backend, dtype: np.dtype[Any]) -> bool:
    """Return whether an input that has to be converted anyway is converted to single precision."""
    return backend.single and dtype.char not in "dD"


def gatherer(backend: Backend, space: Space, view: View) -> Callable[[Memory, int, int, int], None]:
    """Return the function that gathers a chunk of this array into a buffer, or refuse the array."""
    dtype = view.dtype
    axes = _axes(view)
    kind = _KINDS.get(dtype, gathering.BRAIN_FLOAT if dtype.name == "bfloat16" else None)
    if kind is None:
        raise TypeError(
            f"{space.name} must hold booleans, integers or floats of 16 to 64 bits in native byte order; "
            f"got dtype {dtype}"
        )
    parts = 1 + (dtype.kind == "c")
    part_bytes = dtype.itemsize // parts
    if view.address % part_bytes or any(stride % part_bytes for _, stride in axes):
        raise ValueError(f"{space.name} must be aligned to {part_bytes} bytes; pass a contiguous copy")
    if len(axes) > gathering.MAX_AXES:
        raise ValueError(
            f"{space.name} must have at most {gathering.MAX_AXES} separately strided axes; got {len(axes)}, "
            "so pass a contiguous copy"
        )
    sizes, strides = zip(*axes, *[(1, 0)] * (gathering.MAX_AXES - len(axes)), strict=True)
    lowest = Memory(_extent(view)[0], 0)
    sign = -1.0 if view.negated else 1.0
    # The kernel has a pointer of each type that it may read, and all point to the same bytes.
    source = lowest, lowest, lowest, view.address - lowest.address, sizes, strides
    double = not copies_in_single(backend, dtype)
    number_format = kind, part_bytes, parts, sign, -sign if view.conjugated else sign

    def gather(target: Memory, first: int, maps: int, stream: int) -> None:
        args = gathering.Gathering(
            *source, *number_format, target, 1 + space.is_complex, first * space.size, space.size
        )
        backend.each(gathering.gather, args, (space.size, 1, maps), double=double)(stream)

    return gather


def map_stride(space: Space, view: View) -> int:
    """Return the bytes from one map to the next, in a batch whose maps are contiguous and evenly spaced."""
    *map_axes, (_, stride) = _axes(view)
    assert map_axes == [(space.size, view.dtype.itemsize)] * (space.size > 1)
    return stride


def scatterer(backend: Backend, space: Space, view: View) -> Callable[[Memory, int, int, int], None]:
    """Return the function that copies a chunk from a buffer to such a batch."""
    stride = map_stride(space, view)
    single = view.dtype.char in "fF"
    gap = stride // (4 if single else 8) - space.real_size

    def scatter(source: Memory, first: int, maps: int, stream: int) -> None:
        target = Memory(view.address + first * stride, 0)
        args = vectors.Copy(numbers(target, single), numbers(source, single), space.real_size, False, gap)
        backend.each(vectors.copy, args, (space.real_size, 1, maps), double=not single)(stream)

    return scatter
