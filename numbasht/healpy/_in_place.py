"""healpy's `inplace=True`: the one exception to the rule that inputs are never written to."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import Array, device_of
from numbasht._checks import flag, has_complex_dtype
from numbasht.healpy._fields import alike


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and not np.isscalar(value[0])


def wanted(name: str, value: Any, inplace: Any) -> bool:
    """The flag, once it is clear that `value` may be written to."""
    if not flag("inplace", inplace):
        return False
    if _is_nested(value):
        return all([wanted(name, item, True) for item in value])
    if is_instance(value, "jax", "Array"):
        raise TypeError(f"{name} is a JAX array, which cannot be changed in place; pass inplace=False")
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        raise ValueError(f"{name} is read-only, so it cannot be changed in place; pass inplace=False")
    return True


def write_back(target: Any, result: Array) -> bool:
    """Into the complex arrays of `target`. Returns whether it now holds all of `result` to the last bit."""
    if _is_nested(target):
        return all([write_back(item, result[index]) for index, item in enumerate(target)])
    if not has_complex_dtype(target):
        return False
    with device_of(target):
        target[...] = alike("the result", result, target)
    return bool(target.dtype.itemsize >= 16)
