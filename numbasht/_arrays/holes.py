"""Finds the entries that a caller's array masks, which the kernels would read as zeros."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.conversion import as_supported_array
from numbasht._arrays.memory import is_instance


def masked_entries(name: str, value: Any, array: Any = None) -> NDArray[np.bool_] | None:
    """Return the mask of `value`, in its shape, or None if nothing is masked.

    `array` is what `as_supported_array` gave for `value`, if it has been called. That saves reading the
    data again.
    """
    is_list = isinstance(value, list | tuple) or (type(value) is np.ndarray and value.dtype.kind == "O")
    if is_list and array is None:
        # The items may be of several libraries, which `as_supported_array` would refuse to stack.
        masks = [None if np.isscalar(item) else masked_entries(name, item) for item in value]
        if (known := next((mask for mask in masks if mask is not None), None)) is None:
            return None
        return np.stack([np.zeros_like(known) if mask is None else mask for mask in masks])
    if is_instance(value, "torch.masked", "MaskedTensor"):
        mask = ~value.get_mask().cpu().numpy()
    else:
        array = as_supported_array(name, value) if array is None else array
        mask = array.mask if is_instance(array, "numpy.ma", "MaskedArray") else np.False_
    return mask if mask.any() else None
