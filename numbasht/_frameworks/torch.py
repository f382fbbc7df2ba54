"""One custom operator, which takes the call as its token."""

from __future__ import annotations

import math
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch

from numbasht._arrays.namespace import Array
from numbasht._frameworks import rules
from numbasht._frameworks.launcher import Launcher
from numbasht._frameworks.tracking import is_transformed, is_watched, needs_gradient
from numbasht._runtime.apply import batch_shape, dtype_of
from numbasht._runtime.call import Call, from_token, run

rules.check_version("PyTorch", torch.__version__, (2, 8), "gradients, vmap and compile")


# Unsafe in a CUDA graph, as a plan's workspace is ordered by events from outside it, and may move.
@torch.library.custom_op(
    "numbasht::apply",
    mutates_args=(),
    schema="(Tensor array, str token) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def operator(array: Array, token: str) -> Array:
    return _run(from_token(token), array)


@operator.register_fake
def _empty_result(array: Array, token: str) -> Array:
    shape, dtype = rules.result_type(from_token(token), array)
    return array.new_empty(shape, dtype=getattr(torch, dtype.name))


@operator.register_vmap
def _batched(_info: Any, axes: tuple[int, None], array: Array, token: str) -> tuple[Array, int]:
    array = array.movedim(axes[0], 0)
    batch_shape(
        from_token(token).linear.source, tuple(array.shape[1:])
    )  # the mapped axis is not the sphere's
    return operator(array, token), 0


@lru_cache(256)
def _prepared(token: str, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Launcher, Any, Any] | None:
    """With the result's shape and dtype. None unless a GPU can read such a tensor as it is, if contiguous."""
    call, like = from_token(token), SimpleNamespace(shape=shape, dtype=dtype)
    source, single = call.linear.source, rules.is_single(like)
    if call.kind == "cpu" or 0 in shape or dtype != getattr(torch, dtype_of(source, single).name):
        return None
    result_shape, kind = rules.result_type(call, like)
    launcher = Launcher(call, math.prod(shape) // source.size, single, kind.char in "fF")
    return launcher, result_shape, getattr(torch, kind.name)


def _run(call: Call, array: Array) -> Array:
    """`run`, by the short way if the tensor needs no conversion."""
    if (
        array.is_cuda
        and array.layout is torch.strided
        and not (array.is_nested or array.is_conj() or array.is_neg())
        and array.is_contiguous()
        and (address := array.data_ptr()) % array.itemsize == 0
        and (prepared := _prepared(call.token, array.shape, array.dtype))
    ):
        (launcher, shape, dtype), ordinal = prepared, array.get_device()
        try:
            out = torch.empty(shape, dtype=dtype, device=ordinal)
        except torch.cuda.OutOfMemoryError:
            return run(call, array)  # for its MemoryError
        launcher(ordinal, address, out.data_ptr(), torch._C._cuda_getCurrentRawStream(ordinal))
        return out
    return run(call, array)


def _keep(ctx: Any, call: Call, array: Array) -> None:
    ctx.call, ctx.dtype, ctx.single = call, array.dtype, array.dtype in (torch.float32, torch.complex64)
    if call.linear.skips_unseen:
        ctx.save_for_backward(array)


class _Derivatives(torch.autograd.Function):
    """`torch.func` and forward mode need this class."""

    generate_vmap_rule = True

    @staticmethod
    def forward(array: Array, token: str) -> Array:
        return operator(array, token)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Array, str], output: Array) -> None:
        array, token = inputs
        _keep(ctx, from_token(token), array)
        if ctx.call.linear.skips_unseen:
            ctx.save_for_forward(array)

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> tuple[Array, None]:
        plain = not (torch.is_grad_enabled() or is_watched(cotangent))
        gradient = rules.transpose(_run if plain else apply, ctx.call, cotangent, ctx.single)
        if gradient.dtype != ctx.dtype:
            gradient = (gradient if ctx.dtype.is_complex else gradient.real).to(ctx.dtype)
        return _where_seen(ctx, gradient, plain), None

    @staticmethod
    def jvp(ctx: Any, tangent: Array, _token: None) -> Array:
        return apply(ctx.call, _where_seen(ctx, tangent))


class _Eager(torch.autograd.Function):
    """For plain autograd. The dispatcher's way to the operator costs more than a mid-sized transform."""

    @staticmethod
    def forward(ctx: Any, array: Array, call: Call) -> Array:
        _keep(ctx, call, array)
        return _run(call, array)

    backward = staticmethod(_Derivatives.backward)


_apply_eagerly = super(torch.autograd.Function, _Eager).apply  # less the wrapper that serves `torch.func`


def _where_seen(ctx: Any, change: Array, plain: bool = False) -> Array:
    if not ctx.call.linear.skips_unseen:
        return change
    if plain:  # one launch, where `abs`, a comparison and `where` make four; the compiler cannot trace it
        return rules.where_seen(ctx.saved_tensors[0], change, torch.ops.aten.hardshrink_backward.default)
    return rules.where_seen(ctx.saved_tensors[0].detach(), change)


operator.register_autograd(_Derivatives.backward, setup_context=_Derivatives.setup_context)


@torch.compiler.allow_in_graph  # or the compiler would skip forward mode, and give zero tangents
def _apply(array: Array, token: str) -> Array:
    return _Derivatives.apply(array, token) if is_transformed() else operator(array, token)


def apply(call: Call, array: Array) -> Array:
    if is_watched(array):
        return _apply(array, call.token)
    return _apply_eagerly(array, call) if needs_gradient(array) else _run(call, array)
