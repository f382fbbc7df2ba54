"""The shapes and derivatives of a call, written once for every framework.

Derivatives are over the reals, which is PyTorch's convention. JAX conjugates on either side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_tensor
from numbasht._arrays.namespace import Array, namespace
from numbasht._checks import has_complex_dtype
from numbasht._frameworks import lensing
from numbasht._memo import memoised
from numbasht._operators.lensing import Lensing
from numbasht._operators.pixels import Bilinear
from numbasht._runtime.call import Call
from numbasht.kernels.arrays import UNSEEN, UNSEEN_TOLERANCE


def is_single(array: Array) -> bool:
    return str(array.dtype).endswith(("float32", "complex64", "f4", "c8"))  # The last two are big-endian.


def result_type(call: Call, array: Array) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the result's shape and dtype, or raise a ValueError if `array` has the wrong shape."""
    source, target = call.operator.source, call.operator.target
    single = is_single(array) if call.single is None else call.single
    return source.batch_of(tuple(array.shape)) + target.shape, target.dtype(single)


@memoised(256)
def transposed(call: Call, single: bool) -> Call:
    """Return the call's transpose. `single` is the precision of the source, and so of its gradient."""
    return replace(call, operator=call.operator.transposed, single=single)


@memoised(256)
def swapped(call: Call, single: bool) -> Call | None:
    """Return the call with its source and operand exchanged, if it is linear in both."""
    operator = call.operator.swapped
    return None if operator is None else replace(call, operator=operator, single=single)


def for_each_map(call: Call, array: Array, change: Array) -> Array:
    """Broadcast a `change` of the operand to the batch axes of the source `array`."""
    batch = call.operator.source.batch_of(tuple(array.shape))
    return namespace(change).broadcast_to(change, batch + call.operator.operands[0].shape)


@memoised(256)
def sloped(call: Call) -> tuple[Call, ...]:
    """Return the calls that differentiate the values at points in θ and in φ, if there are any."""
    return tuple(replace(call, operator=operator) for operator in call.operator.sloped)


def _gives_values(call: Call) -> bool:
    return call.operator.target is call.operator.problem.maps


def moved_with_points(
    call: Call, run: Callable[..., Array], arrays: Sequence[Array], changes: Sequence[Array | None]
) -> list[Array]:
    """Return what each change of the positions adds to the result of `run(call, *arrays)`."""
    if isinstance(call.operator, Lensing):
        return [lensing.change_with_deflection(call, run, arrays, changes[0])]
    array, *positions = arrays
    problem = call.operator.problem
    terms = []
    for slope, change in zip(sloped(call), changes, strict=True):
        if change is not None:
            if has_complex_dtype(change):  # The position is the sum of the two parts.
                change = change.real + change.imag
            if problem.components:
                change = change[(..., None, *[slice(None)] * len(problem.grid.shape))]
            terms.append(
                run(slope, *arrays) * change
                if _gives_values(call)
                else run(slope, array * change, *positions)
            )
    return terms


def slopes_at_points(
    call: Call, run: Callable[..., Array], arrays: Sequence[Array], cotangent: Array, wanted: Sequence[bool]
) -> list[Array | None]:
    """Return each map's gradient in the `wanted` positions. It is the transpose of `moved_with_points`."""
    if isinstance(call.operator, Lensing):  # A grid's own points, which follow dlm, have no gradient.
        return [lensing.deflection_gradient(call, run, arrays, cotangent), *[None] * len(arrays[2:])]
    array, *positions = arrays
    problem = call.operator.problem
    flm, values = (array, cotangent) if _gives_values(call) else (cotangent, array)
    values = values.real if has_complex_dtype(values) and not problem.maps.is_complex else values

    def product(slope: Call) -> Array:
        synthesis = slope if _gives_values(call) else transposed(slope, False)
        terms = (run(synthesis, flm, *positions) * values.conj()).real
        return terms.sum(-1 - len(problem.grid.shape)) if problem.components else terms

    return [
        product(slope) if is_wanted else None for slope, is_wanted in zip(sloped(call), wanted, strict=True)
    ]


def batched(call: Call, arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """Return a mapped call's arrays as those of one call, whose batch has the mapped axis first."""
    xp = namespace(arrays[0])
    operator = call.operator
    moved: list[Array] = []
    batch: tuple[int, ...] = ()
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    for space, array, axis in zip((operator.source, *operator.operands), arrays, axes, strict=True):
        if axis is None:
            array = array[None]
        else:
            array = array.movedim(axis, 0) if is_tensor(array) else xp.moveaxis(array, axis, 0)
        leading = space.batch_of(tuple(array.shape[1:]))
        batch = batch if moved else leading  # The source comes first, and sets the batch.
        if moved and axis is None and not leading:
            moved.append(array[0])  # One operand serves all the maps.
        else:
            aligned = array[(slice(None), *[None] * (len(batch) - len(leading)))]
            moved.append(xp.broadcast_to(aligned, (size, *batch, *space.shape)))
    return moved


def mapped(
    call: Call, run: Callable[..., Array], arrays: Sequence[Array], axes: Sequence[int | None]
) -> tuple[Array, int]:
    """Apply a call along the mapped `axes` of its arrays. Return the result and its mapped axis."""
    operator = call.operator
    if isinstance(operator, Bilinear) and not operator.adjoint and axes[0] is None:
        pairs = list(zip(arrays[1:], axes[1:], strict=True))
        if all(angles.ndim == 1 + (axis is not None) for angles, axis in pairs):
            # One map serves all the points, so they join into one list. A batch would copy the map for each.
            xp = namespace(arrays[0])
            count = next(angles.shape[axis] for angles, axis in pairs if axis is not None)
            rows = (angles.T if axis == 1 else angles for angles, axis in pairs)
            theta, phi = (xp.broadcast_to(angles, (count, operator.size)).reshape(-1) for angles in rows)
            if count:
                joined = replace(call, operator=replace(operator, size=count * operator.size))
                values = run(joined, arrays[0], theta, phi)
                return values.reshape(*values.shape[:-1], count, operator.size), values.ndim - 1
    return run(call, *batched(call, arrays, axes)), 0


def _zero_where_small(change: Array, distance: Array, bound: float) -> Array:
    return namespace(change).where(abs(distance) <= bound, 0, change)


def where_seen(
    pixels: Array, change: Array, zero_where_small: Callable[..., Array] = _zero_where_small
) -> Array:
    """Return `change`, with zero for each real number of `pixels` that is UNSEEN."""
    if pixels.dtype.itemsize < 4:  # Half precision cannot hold UNSEEN.
        return change
    if has_complex_dtype(pixels):
        real = where_seen(pixels.real, change.real, zero_where_small)
        return real + 1j * where_seen(pixels.imag, change.imag, zero_where_small)
    return zero_where_small(change, pixels - UNSEEN, UNSEEN_TOLERANCE)


def check_version(name: str, version: str, oldest: tuple[int, ...], purpose: str) -> None:
    if tuple(int(part) for part in version.split(".")[: len(oldest)]) < oldest:
        needed = ".".join(map(str, oldest))
        raise RuntimeError(f"numbasht needs {name} {needed} or later for {purpose}; got {version}")
