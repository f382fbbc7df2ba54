"""One custom operator, which takes the call as its token."""

from __future__ import annotations

from typing import Any

import torch

from numbasht._foreign import Array
from numbasht._frameworks import rules
from numbasht._frameworks.tracking import is_transformed, is_watched, needs_gradient
from numbasht._linear import Call, from_token, run
from numbasht._operators.apply import batch_shape

rules.check_version("PyTorch", torch.__version__, (2, 8), "gradients, vmap and compile")


# Unsafe in a CUDA graph, as a plan's workspace is ordered by events from outside it, and may move.
@torch.library.custom_op(
    "numbasht::apply",
    mutates_args=(),
    schema="(Tensor array, str token) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def operator(array: Array, token: str) -> Array:
    return run(from_token(token), array)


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


class _Derivatives(torch.autograd.Function):
    """`torch.func` and forward mode need this class."""

    generate_vmap_rule = True

    @staticmethod
    def forward(array: Array, token: str) -> Array:
        return operator(array, token)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Array, str], output: Array) -> None:
        array, token = inputs
        ctx.call, ctx.dtype, ctx.single = from_token(token), array.dtype, rules.is_single(array)
        if ctx.call.linear.skips_unseen:
            ctx.save_for_backward(array)
            ctx.save_for_forward(array)

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> tuple[Array, None]:
        gradient = rules.transpose(apply, ctx.call, cotangent, ctx.single)
        if gradient.dtype != ctx.dtype:
            gradient = (gradient if ctx.dtype.is_complex else gradient.real).to(ctx.dtype)
        return _where_seen(ctx, gradient), None

    @staticmethod
    def jvp(ctx: Any, tangent: Array, _token: None) -> Array:
        return apply(ctx.call, _where_seen(ctx, tangent))


class _Eager(torch.autograd.Function):
    """For plain autograd. The dispatcher's way to the operator costs more than a mid-sized transform."""

    @staticmethod
    def forward(ctx: Any, array: Array, token: str) -> Array:
        result = run(from_token(token), array)
        _Derivatives.setup_context(ctx, (array, token), result)
        return result

    backward = staticmethod(_Derivatives.backward)


def _where_seen(ctx: Any, change: Array) -> Array:
    if not ctx.call.linear.skips_unseen:
        return change
    pixels = ctx.saved_tensors[0].detach()
    if is_watched(change):
        return rules.where_seen(pixels, change)
    # One launch, where `abs`, a comparison and `where` make four. The compiler cannot trace it.
    return rules.where_seen(pixels, change, torch.ops.aten.hardshrink_backward.default)


operator.register_autograd(_Derivatives.backward, setup_context=_Derivatives.setup_context)


@torch.compiler.allow_in_graph  # or the compiler would skip forward mode, and give zero tangents
def _apply(array: Array, token: str) -> Array:
    return _Derivatives.apply(array, token) if is_transformed() else operator(array, token)


def apply(call: Call, array: Array) -> Array:
    if is_watched(array):
        return _apply(array, call.token)
    return _Eager.apply(array, call.token) if needs_gradient(array) else run(call, array)
