"""Applies a described operator to any kind of array. `_linear` says how to describe one."""

from __future__ import annotations

from functools import partial
from typing import Any

from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._frameworks.tracking import is_tracked
from numbasht._operators.base import Operator
from numbasht._runtime.apply import apply
from numbasht._runtime.call import Call, run


def _framework(array: Any) -> tuple[Any, str] | None:
    """The module for an array whose memory is not simply at hand, and what to call such arrays."""
    if is_tensor(array):
        if not is_tracked(array):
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


def dispatch(call: Call, array: Any, out: Any = None, stream: Any = None) -> Any:
    """The result is the input's kind of array, on its device."""
    if (framework := _framework(array)) is None:
        return run(call, array, out, stream)
    module, kind_of_array = framework
    if out is not None or stream is not None:
        raise ValueError(f"{'stream' if out is None else 'out'} must be None for {kind_of_array}")
    return module.apply(call, array)


def dispatch_now(operator: Operator, array: Any, single: bool | None) -> Any:
    """For an operator that is not linear and waits for its device, so that no framework can trace it."""
    if (framework := _framework(array)) is None:
        return apply(operator, array, single)
    module, kind_of_array = framework
    if is_instance(array, "jax", "Array"):
        if not module.is_traced(array):
            return module.apply_now(partial(apply, operator), operator.source, operator.target, array, single)
        kind_of_array = "a JAX tracer"
    raise TypeError(
        f"{operator.source.name} must be a concrete array, as this method is not differentiable or lazy; "
        f"got {kind_of_array}"
    )
