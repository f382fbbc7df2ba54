"""healpy's `inplace=True`: the one exception to the rule that inputs are never written to."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import Array, device_of
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.dispatch import is_concrete
from numbasht.healpy._arguments import has_unit, truth
from numbasht.healpy._fields import alike, is_nested
from numbasht.healpy._masks import own_mask


def wanted(name: str, value: Any, inplace: Any) -> bool:
    """The flag, once it is clear that `value` may be written to."""
    if not truth("inplace", inplace):
        return False
    if is_nested(value):
        return all([wanted(name, item, True) for item in value])
    if is_instance(value, "jax", "Array"):
        raise TypeError(f"{name} is a JAX array, which cannot be changed in place; pass inplace=False")
    if isinstance(value, np.ndarray) and not value.flags.writeable and has_complex_dtype(value):
        raise ValueError(f"{name} is read-only, so it cannot be changed in place; pass inplace=False")
    return True


def _write_beneath(target: Any, result: np.ndarray[Any, Any]) -> None:
    """Past a subclass's unit and mask. Masked entries stand for zero, and stay as they are if that holds."""
    if (mask := own_mask(target)) is None:
        np.asarray(target)[...] = result
        return
    hidden = mask & (result == 0)
    np.copyto(np.asarray(target), result, where=~hidden)
    if (hidden != mask).any():
        target.mask[...] = hidden


def write_back(target: Any, result: Array) -> bool:
    """Into the complex arrays of `target`. Returns whether it can now stand for `result`, to the last bit."""
    if is_nested(target):
        return all([write_back(item, result[index]) for index, item in enumerate(target)])
    if not has_complex_dtype(target):
        return False
    if type(target) is not np.ndarray and isinstance(target, np.ndarray):
        _write_beneath(target, alike("the result", result, target))
        return target.dtype.itemsize >= 16 and not has_unit(target)
    with device_of(target):
        target[...] = alike("the result", result, target)
    return bool(target.dtype.itemsize >= 16)


def can_overwrite(original: Any, fields: Array, single: bool, *operands: Array) -> bool:
    """Whether `fields` is the memory of the caller's `original`, in the form that kernels write."""
    if not (type(original) is np.ndarray or memory.is_cupy(original) or memory.is_tensor(original)):
        return False
    if not is_concrete(fields, *operands) or 0 in fields.shape:
        return False
    library = memory.device_library(fields)
    own, theirs = map(library.view if library else memory.host_view, (fields, original))
    is_plain = own.strides is None and not (own.negated or own.conjugated or own.address % own.dtype.itemsize)
    return is_plain and own.dtype == "DF"[single] and theirs.writable and own.address == theirs.address
