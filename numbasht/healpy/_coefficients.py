"""Arrays of coefficients in healpy's order: their limits, reading them, and changing them in place.

healpy stores only the orders m >= 0. Order 0 comes first, then order 1, and so on up to `mmax`. Each order
holds its degrees from l = m to `lmax`, so the stored (l, m) form a triangle.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.namespace import Array, as_complex, constant, device_of, join, take
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.dispatch import is_concrete
from numbasht.healpy._inputs import (
    alike,
    as_fields,
    bound,
    checked_lmax,
    first_foreign,
    has_unit,
    is_nested,
    is_numpy_masked,
    resized,
    truth,
)
from numbasht.kernels.arithmetic import integer_root

# Limits


class Triangle(NamedTuple):
    """The highest degree and the highest order in an array of coefficients."""

    lmax: int
    mmax: int

    @property
    def size(self) -> int:
        return int(self.origin(self.mmax)) + self.lmax + 1

    def origin(self, m: Any) -> Any:
        """Return the offset of order `m`: the coefficient (l, m) is at ``origin(m) + l``."""
        return m * (2 * self.lmax + 1 - m) // 2


def _optional_limit(name: str, value: Any) -> int | None:
    """Read a limit that the caller may leave open, with None or a negative number."""
    if value is None:
        return None
    limit = bound(name, value)
    return None if limit < 0 else limit


def requested(lmax: Any, mmax: Any, default_lmax: int) -> Triangle:
    """Return the limits of coefficients to be made. As in healpy, an `mmax` above `lmax` means all orders."""
    lmax = _optional_limit("lmax", lmax)
    mmax = _optional_limit("mmax", mmax)
    lmax = checked_lmax(default_lmax if lmax is None else lmax)
    return Triangle(lmax, lmax if mmax is None else min(mmax, lmax))


def analysis_limits(nside: int, lmax: Any, mmax: Any) -> Triangle:
    """Return the limits of an analysis. As in healpy, an `mmax` above `lmax` is an error here."""
    lmax = 3 * nside - 1 if lmax is None else checked_lmax(lmax)
    return Triangle(lmax, lmax if mmax is None else bound("mmax", mmax, 0, lmax))


def held_by(name: str, alms: Array, lmax: Any, mmax: Any) -> Triangle:
    """Return the limits of an existing array. Given limits must fit its size, and the rest follow from it."""
    size = alms.shape[-1]
    given_lmax = _optional_limit("lmax", lmax)
    given_mmax = _optional_limit("mmax", mmax)
    implied_lmax = (integer_root(8 * size + 1) - 3) // 2
    if given_mmax is not None and given_mmax < implied_lmax:
        implied_lmax = (size + given_mmax * (given_mmax + 1) // 2) // (given_mmax + 1) - 1
    triangle = requested(given_lmax, given_mmax, implied_lmax)
    if triangle.size != size:
        raise ValueError(
            f"{name} has {size} coefficients, which does not fit lmax={lmax} and mmax={mmax}: "
            f"lmax={triangle.lmax} with mmax={triangle.mmax} takes {triangle.size}. "
            "These limits describe the input, and cannot truncate it"
        )
    return triangle


def refitted(alms: Array, held: Triangle, wanted: Triangle) -> Array:
    """Copy coefficients from the `held` limits into the `wanted` ones, with zeros for any that are new."""
    # One gather does it in every array library. New coefficients read a zero that is appended to the input.
    sources = np.full(wanted.size, held.size)
    lmax = min(held.lmax, wanted.lmax)
    for m in range(min(held.mmax, wanted.mmax) + 1):
        sources[wanted.origin(m) + m : wanted.origin(m) + lmax + 1] = held.origin(m) + np.arange(m, lmax + 1)
    grows = wanted.lmax > held.lmax or wanted.mmax > held.mmax
    with device_of(alms):
        return take(resized(alms, held.size + 1 if grows else held.size), constant(sources, alms))


# Reading

# How the caller gave the coefficients: as an array with this many axes, or as a list of arrays of different
# sizes, with these limits.
GivenAs = int | list[Triangle]


def _is_ragged(value: Any) -> bool:
    if not is_nested(value):
        return False
    shapes = {(len(alm),) if isinstance(alm, (list, tuple)) else getattr(alm, "shape", ()) for alm in value}
    return len(shapes) > 1 and all(len(shape) == 1 and 0 not in shape for shape in shapes)


def _read_ragged(name: str, value: Any, lmax: Any, mmax: Any) -> tuple[Array, Triangle, GivenAs]:
    """Stack arrays of different sizes, by padding each to the limits of the largest."""
    beside = first_foreign(list(value))
    arrays = [as_complex(name, alike(name, item, beside)) for item in value]
    if any(alm.ndim != 1 for alm in arrays):
        raise ValueError(f"{name} must be a list of 1-D arrays; got {[tuple(alm.shape) for alm in arrays]}")
    triangles = [held_by(name, alm, lmax, mmax) for alm in arrays]
    largest = max(triangles)
    rows = [refitted(alm, held, largest)[None] for alm, held in zip(arrays, triangles, strict=True)]
    return join(rows), largest, triangles


def read_alms(name: str, value: Any, lmax: Any, mmax: Any) -> tuple[Array, Triangle, GivenAs]:
    """Return coefficients as ``[batch..., field, coefficient]``, their limits, and how they were given."""
    if _is_ragged(value):
        return _read_ragged(name, value, lmax, mmax)
    fields, axes = as_fields(name, value)
    return fields, held_by(name, fields, lmax, mmax), axes


def as_given(fields: Array, given_as: GivenAs) -> Any:
    """Undo `read_alms`, so that a result has the shape of the caller's input."""
    if isinstance(given_as, list):
        largest = max(given_as)
        return [refitted(row, largest, wanted) for row, wanted in zip(fields, given_as, strict=True)]
    return fields[0] if given_as == 1 else fields


# Writing in place. healpy's `inplace=True` is the one exception to the rule that inputs are never changed.


def read_inplace_flag(name: str, value: Any, inplace: Any) -> bool:
    """Read the flag `inplace`, and raise if it is set while the argument `value` cannot be changed."""
    if not truth("inplace", inplace):
        return False
    if is_nested(value):
        for item in value:
            read_inplace_flag(name, item, True)
    elif memory.is_instance(value, "jax", "Array"):
        raise TypeError(f"{name} is a JAX array, which cannot be changed in place; pass inplace=False")
    elif isinstance(value, np.ndarray) and not value.flags.writeable and has_complex_dtype(value):
        raise ValueError(f"{name} is read-only, so it cannot be changed in place; pass inplace=False")
    return True


def can_overwrite(original: Any, fields: Array, single: bool, *operands: Array) -> bool:
    """Return whether a kernel can change the caller's `original` directly, by writing to `fields`.

    That needs both to be the same contiguous memory, of the kernel's dtype, with no framework tracing them.
    """
    if not (type(original) is np.ndarray or memory.is_cupy(original) or memory.is_tensor(original)):
        return False
    if not is_concrete(fields, *operands) or 0 in fields.shape:
        return False
    library = memory.device_library(fields)
    view_of = library.view if library else memory.host_view
    view = view_of(fields)
    original_view = view_of(original)
    is_contiguous = view.strides is None
    is_aligned = view.address % view.dtype.itemsize == 0
    return (
        is_contiguous
        and is_aligned
        and not (view.negated or view.conjugated)
        and view.dtype == (np.complex64 if single else np.complex128)
        and original_view.writable
        and view.address == original_view.address
    )


def _write_to_subclass(target: Any, result: np.ndarray[Any, Any]) -> None:
    """Write the numbers of a quantity or a masked array, and leave its unit alone."""
    if not is_numpy_masked(target):
        np.asarray(target)[...] = result
        return
    # A masked entry was read as zero. It stays masked, with its hidden value, if the result is zero too.
    mask = np.asarray(target.mask)
    still_masked = mask & (result == 0)
    np.copyto(np.asarray(target), result, where=~still_masked)
    if (still_masked != mask).any():
        target.mask[...] = still_masked


def write_back(target: Any, result: Array) -> bool:
    """Copy `result` into the complex arrays of the caller's `target`.

    Return whether `target` now equals `result` to the last bit, so that it can be returned in its place.
    """
    if is_nested(target):
        return all([write_back(item, result[index]) for index, item in enumerate(target)])
    if not has_complex_dtype(target):
        return False
    is_double = bool(target.dtype.itemsize >= 16)
    if type(target) is not np.ndarray and isinstance(target, np.ndarray):
        _write_to_subclass(target, alike("the result", result, target))
        return is_double and not has_unit(target)
    with device_of(target):
        target[...] = alike("the result", result, target)
    return is_double
