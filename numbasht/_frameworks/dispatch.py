"""Applies a call to any kind of array: at once if its memory is at hand, and else through its framework."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from numbasht._arrays.conversion import as_supported_array, is_lazy, plain_tensor, real_part
from numbasht._arrays.memory import is_cupy, is_instance, is_tensor
from numbasht._frameworks.labels import in_grid_order
from numbasht._frameworks.tracking import is_tracked
from numbasht._operators.base import Operator, Tables
from numbasht._runtime.apply import run
from numbasht._runtime.call import Call, check_unmasked
from numbasht._runtime.results import Fields


def _framework(arrays: tuple[Any, ...]) -> tuple[Any, str] | None:
    """Return the module that handles arrays whose memory is not at hand, and what messages call them."""
    if is_tensor(array := arrays[0]):
        if not is_tracked(arrays):
            return None
        from numbasht._frameworks import torch

        return torch, "a tensor that PyTorch differentiates or traces"
    if is_instance(array, "jax", "Array"):
        from numbasht._frameworks import jax

        return jax, "a JAX array"
    if is_lazy(array):
        from numbasht._frameworks import dask

        return dask, "a Dask array"
    return None


def is_concrete(*arrays: Any) -> bool:
    """Return whether a call on this source and these operands runs at once, and so may be given `out`."""
    return _framework(arrays) is None


def _under_autocast(tensor: Any) -> Any:
    """Widen half precision to single under autocast, where the next layer would refuse a result in double."""
    if tensor.dtype.itemsize != 2:
        return tensor
    torch = sys.modules["torch"]
    is_half = tensor.dtype.is_floating_point and tensor.device.type in ("cpu", "cuda")
    return tensor.float() if is_half and torch.is_autocast_enabled(tensor.device.type) else tensor


def _source_array(operator: Operator, value: Any, operands: tuple[Any, ...], out: Any, stream: Any) -> Any:
    """Return the checked source of a call, for a `value` that is neither NumPy's nor CuPy's plain array."""
    space = operator.source
    if is_tensor(value):
        if (tensor := plain_tensor(space.name, value)) is not value:
            check_unmasked(operator, value, tensor)
        return _under_autocast(tensor)
    if is_instance(value, "jax", "Array"):
        # A complex array is refused here, since its imaginary part is gone by the time that it has memory.
        return real_part(space.name, value) if space.must_be_real else value
    if space.takes_grids:
        value = in_grid_order(space.name, value, operator.problem, operands)
    # A result that is to be written somewhere is wanted now.
    if out is None and stream is None and is_instance(value, "xarray", "DataArray") and is_lazy(value):
        return value.data
    array = as_supported_array(space.name, value, stream)
    check_unmasked(operator, value, array)
    return array


def dispatch(
    call: Call,
    array: Any,
    *operands: Any,
    out: Any = None,
    into: Any = None,
    stream: Any = None,
    tables: Tables | None = None,
) -> Any:
    """Return the call's result as `array`'s kind of array, on its device.

    Operands are of that kind too, or NumPy's. `into` is an `out` that numbasht itself has made, which may be
    only some of the fields of each item of a batch.
    """
    out = out if into is None else Fields(into)
    if type(array) is np.ndarray or is_cupy(array):
        return run(call, (array, *operands), out, stream, tables)
    arrays = _source_array(call.operator, array, operands, out, stream), *operands
    if (framework := _framework(arrays)) is None:
        return run(call, arrays, out, stream, tables)
    module, kind_of_array = framework
    if out is not None or stream is not None:
        raise ValueError(f"{'stream' if out is None else 'out'} must be None for {kind_of_array}")
    return module.apply(call, arrays, tables)
