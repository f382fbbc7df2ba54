"""Tests of whether a framework tracks an array. If it does not, the kernels read its memory directly."""

from __future__ import annotations

import sys
from typing import Any

from numbasht._arrays.memory import is_instance, is_tensor


def is_transformed() -> bool:
    """Say whether the caller is inside `torch.func` or forward-mode differentiation."""
    torch = sys.modules["torch"]
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def is_watched(tensor: Any) -> bool:
    """Say whether anything but plain autograd follows the tensor, such as a compiler, tracer or `vmap`."""
    torch = sys.modules["torch"]
    return bool(
        torch.compiler.is_compiling()
        or is_transformed()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        # The batches of `autograd.grad(is_grads_batched=True)` have no storage.
        or not torch._C._has_storage(tensor)
    )


def needs_gradient(arrays: tuple[Any, ...]) -> bool:
    torch = sys.modules["torch"]
    for array in arrays:
        if isinstance(array, torch.Tensor) and array.requires_grad:
            return bool(torch.is_grad_enabled())
    return False


def is_tracked(arrays: tuple[Any, ...]) -> bool:
    """Say whether a call on this source and these operands has to go through PyTorch."""
    return needs_gradient(arrays) or is_watched(arrays[0])


def is_followed(array: Any) -> bool:
    """Say whether this is an array that JAX traces or PyTorch tracks."""
    return is_tracked((array,)) if is_tensor(array) else is_instance(array, "jax.core", "Tracer")
