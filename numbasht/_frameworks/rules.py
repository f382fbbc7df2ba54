"""The shapes and derivatives of a call, written once for every framework.

Derivatives are over the reals, which is PyTorch's convention. JAX conjugates on either side.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, namespace
from numbasht._checks import has_complex_dtype
from numbasht._runtime.apply import batch_shape, dtype_of
from numbasht._runtime.call import Call
from numbasht.kernels.pixels import UNSEEN, UNSEEN_TOLERANCE

Apply = Callable[[Call, Array], Array]


def is_single(array: Array) -> bool:
    return str(array.dtype).endswith(("float32", "complex64", "f4", "c8"))  # the last two: big-endian


def result_type(call: Call, array: Array) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The result's shape and dtype, or a ValueError if `array` has the wrong shape."""
    source, target = call.linear.source, call.linear.target
    single = is_single(array) if call.single is None else call.single
    return batch_shape(source, tuple(array.shape)) + target.shape, dtype_of(target, single)


@lru_cache(256)
def _adjoint(call: Call, single: bool) -> Call:
    return replace(call, linear=call.linear.transposed, single=single)


def transpose(apply: Apply, call: Call, cotangent: Array, single: bool) -> Array:
    """The transpose of a call whose input was in `single` precision or not. It is differentiable in turn."""
    linear = call.linear
    return linear.after_adjoint(apply(_adjoint(call, single), linear.before_adjoint(cotangent)))


def _zero_where_small(change: Array, distance: Array, bound: float) -> Array:
    return namespace(change).where(abs(distance) <= bound, 0, change)


def where_seen(
    pixels: Array, change: Array, zero_where_small: Callable[..., Array] = _zero_where_small
) -> Array:
    """`change`, with zero for each real number of `pixels` that is UNSEEN."""
    if has_complex_dtype(pixels):
        real = where_seen(pixels.real, change.real, zero_where_small)
        return real + 1j * where_seen(pixels.imag, change.imag, zero_where_small)
    return zero_where_small(change, pixels - UNSEEN, UNSEEN_TOLERANCE)


def check_version(name: str, version: str, oldest: tuple[int, ...], purpose: str) -> None:
    if tuple(int(part) for part in version.split(".")[: len(oldest)]) < oldest:
        needed = ".".join(map(str, oldest))
        raise RuntimeError(f"numbasht needs {name} {needed} or later for {purpose}; got {version}")
