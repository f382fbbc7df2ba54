"""Applies a call to any kind of array."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import numpy as np

from numbasht._arrays.door import admitted, plain_tensor
from numbasht._arrays.memory import is_cupy, is_instance, is_tensor
from numbasht._frameworks.labels import check_labels
from numbasht._frameworks.tracking import is_tracked
from numbasht._operators.base import Operator, Tables
from numbasht._runtime.apply import apply, run
from numbasht._runtime.call import Call
from numbasht._runtime.results import Fields


def _framework(arrays: tuple[Any, ...]) -> tuple[Any, str] | None:
    """The module for an array whose memory is not simply at hand, and what to call such arrays."""
    if is_tensor(array := arrays[0]):
        if not is_tracked(arrays):
            return None
        from numbasht._frameworks import torch

        return torch, "a tensor that PyTorch differentiates or traces"
    if is_instance(array, "jax", "Array"):
        from numbasht._frameworks import jax

        return jax, "a JAX array"
    if is_instance(array, "dask.array", "Array"):
        from numbasht._frameworks import dask

        return dask, "a Dask array"
    return None


def is_concrete(*arrays: Any) -> bool:
    """Whether a call on this source and these operands runs at once, and may be given `out` or `into`."""
    return _framework(arrays) is None


def _under_autocast(tensor: Any) -> Any:
    """There half precision stands for single, and the next layer would refuse a result in double."""
    if tensor.dtype.itemsize != 2:
        return tensor
    torch = sys.modules["torch"]
    is_half = tensor.dtype.is_floating_point and tensor.device.type in ("cpu", "cuda")
    return tensor.float() if is_half and torch.is_autocast_enabled(tensor.device.type) else tensor


def dispatch(
    call: Call,
    array: Any,
    *operands: Any,
    out: Any = None,
    into: Any = None,
    stream: Any = None,
    tables: Tables | None = None,
) -> Any:
    """The result is `array`'s kind of array, on its device. Operands are of that kind too, or NumPy's.

    `into` is an `out` of numbasht's own, which may be some of the fields of each item of a batch.
    """
    out = out if into is None else Fields(into)
    if type(array) is np.ndarray or is_cupy(array):
        return run(call, (array, *operands), out, stream, tables)
    name = call.operator.source.name
    if not is_tensor(array) and call.operator.source.takes_grids:
        check_labels(call.operator.problem, array)
    arrays = (
        _under_autocast(plain_tensor(name, array)) if is_tensor(array) else admitted(name, array, stream),
        *operands,
    )
    if (framework := _framework(arrays)) is None:
        return run(call, arrays, out, stream, tables)
    module, kind_of_array = framework
    if out is not None or stream is not None:
        raise ValueError(f"{'stream' if out is None else 'out'} must be None for {kind_of_array}")
    return module.apply(call, arrays, tables)


def dispatch_now(operator: Operator, tables: Tables, array: Any, single: bool | None) -> Any:
    """For an operator that is not linear and waits for its device, so that no framework can trace it."""
    work, array = partial(apply, operator, stream=None, tables=tables), admitted(operator.source.name, array)
    if (framework := _framework((array,))) is None:
        return work((array,), single, None)
    module, kind_of_array = framework
    if is_instance(array, "jax", "Array"):
        if not module.is_traced(array):
            return module.apply_now(work, operator, (array,), single)
        kind_of_array = "a JAX tracer"
    raise TypeError(
        f"{operator.source.name} must be a concrete array, as this method is not differentiable or lazy; "
        f"got {kind_of_array}"
    )
