"""One custom operator, which takes the call as its token."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch

from numbasht._arrays.door import plain_tensor
from numbasht._arrays.memory import as_torch
from numbasht._arrays.namespace import Array
from numbasht._frameworks import rules
from numbasht._frameworks.tracking import is_transformed, is_watched, needs_gradient
from numbasht._operators.base import Tables
from numbasht._runtime.apply import run
from numbasht._runtime.call import Call, from_token

rules.check_version("PyTorch", torch.__version__, (2, 8), "gradients, vmap and compile")

_NOTHING: Any = (None,)
_forward_mode = torch.autograd.forward_ad._set_fwd_grad_enabled


# With a list for the operands, `is_grads_batched` would fail. More may be added without harm to saved graphs.
@torch.library.custom_op(
    "numbasht::transform",
    mutates_args=(),
    schema="(str token, Tensor array, Tensor? first=None, Tensor? second=None) -> Tensor",
)
def operator(token: str, *arrays: Array) -> Array:
    return _run(from_token(token), arrays, None)


@operator.register_fake
def _empty_result(token: str, array: Array, *operands: Array) -> Array:
    shape, dtype = rules.result_type(from_token(token), array)
    return array.new_empty(shape, dtype=as_torch(dtype))


@operator.register_vmap
def _batched(_info: Any, axes: Any, token: str, *arrays: Array) -> tuple[Array, int]:
    return operator(token, *rules.batched(from_token(token), arrays, axes[1:])), 0


def _run(call: Call, arrays: Sequence[Array], tables: Tables | None) -> Array:
    return run(call, arrays, tables=tables)


def _keep(ctx: Any, call: Call, arrays: Sequence[Array], tables: Tables | None = None) -> None:
    array, *operands = arrays[: 1 + len(call.operator.operands)]
    ctx.call, ctx.tables, ctx.dtype = call, tables and weakref.ref(tables), array.dtype
    if operands or call.operator.skips_unseen:
        is_needed = call.operator.skips_unseen or any([each.requires_grad for each in operands])
        ctx.save_for_backward(array if is_needed else None, *operands)


def _as_dtype(gradient: Array, dtype: torch.dtype) -> Array:
    return (
        gradient if gradient.dtype == dtype else (gradient if dtype.is_complex else gradient.real).to(dtype)
    )


def _backward(ctx: Any, cotangent: Array | None) -> tuple[Array | None, ...]:
    operator, (array, *operands) = ctx.call.operator, ctx.saved_tensors or _NOTHING
    if cotangent is None:
        return (None,) * (2 + len(operands))
    cotangent = plain_tensor("a gradient", cotangent)
    plain = not (torch.is_grad_enabled() or is_watched(cotangent))
    run, moves_operands = _run if plain else apply, operands and any(ctx.needs_input_grad[2:])
    swapped = rules.swapped(ctx.call, False) if moves_operands else None
    slopes = [None] * len(operands)
    if swapped is not None:
        (operand,) = operands
        slope = run(rules.transposed(swapped, rules.is_single(operand)), (cotangent, array), None)
        slopes = [_as_dtype(slope.sum_to_size(operand.shape), operand.dtype)]
    elif moves_operands and operator.sloped:
        arrays, wanted = (array, *operands), ctx.needs_input_grad[2:4]
        found = rules.slopes_at_points(
            ctx.call, lambda call, *own: run(call, own, None), arrays, cotangent, wanted
        )
        slopes = [
            None if slope is None else slope.sum_to_size(operand.shape).to(operand)
            for slope, operand in zip(found, operands, strict=True)
        ]
    has_slopes = any([slope is not None for slope in slopes])
    if has_slopes and not ctx.needs_input_grad[1]:
        return None, None, *slopes
    transposed = rules.transposed(ctx.call, ctx.dtype in (torch.float32, torch.complex64))
    gradient = run(transposed, (cotangent, *operands), ctx.tables and ctx.tables())
    if moves_operands and not has_slopes:
        change, pull_back = torch.func.vjp(
            lambda *changes: operator.source_change(array, tuple(operands), changes),
            *map(torch.zeros_like, operands),
        )
        slopes = pull_back(gradient.to(change.dtype))
    gradient = _as_dtype(gradient, ctx.dtype)
    if operator.skips_unseen and plain:  # one launch in place of four, which the compiler cannot trace
        gradient = rules.where_seen(array, gradient, torch.ops.aten.hardshrink_backward.default)
    elif operator.skips_unseen:
        gradient = rules.where_seen(array.detach(), gradient)
    return None, gradient, *slopes


operator.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: _keep(ctx, from_token(inputs[0]), inputs[1:])
)


def _apply_to_primals(call: Call, *arrays: Array) -> Array:
    with _forward_mode(False):  # or their own tangents would be worked out again, without end
        return apply(call, arrays)


class _Derivatives(torch.autograd.Function):
    """`torch.func` and forward mode need this class."""

    generate_vmap_rule = True

    @staticmethod
    def forward(token: str, *arrays: Array) -> Array:
        return operator(token, *arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
        _keep(ctx, from_token(inputs[0]), inputs[1:])
        ctx.set_materialize_grads(False)
        if ctx.call.operator.operands or ctx.call.operator.skips_unseen:
            ctx.save_for_backward(*inputs[1:])  # `vmap` needs the two lists to be alike
            ctx.save_for_forward(*inputs[1:])

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _token: None, tangent: Array | None, *changes: Array | None) -> Array:
        operator, (array, *operands) = ctx.call.operator, ctx.saved_tensors or _NOTHING
        terms, moved, moves = [], [], any(change is not None for change in changes)
        swapped = moves and rules.swapped(ctx.call, rules.result_type(ctx.call, array)[1].char in "fF")
        with _forward_mode(True):  # PyTorch turns it off here, which would drop an outer derivative
            if tangent is not None:
                tangent = plain_tensor("a tangent", tangent)
                tangent = rules.where_seen(array.detach(), tangent) if operator.skips_unseen else tangent
            if swapped:
                change = rules.for_each_map(ctx.call, array, plain_tensor("a tangent", changes[0]))
                terms.append((swapped, (change, array)))
            elif moves and operator.sloped:
                dtype = as_torch(rules.result_type(ctx.call, array)[1])
                found = rules.moved_with_points(ctx.call, _apply_to_primals, (array, *operands), changes)
                moved = [term.to(dtype) for term in found]
            elif moves:
                pairs = zip(operands, changes, strict=True)
                given = tuple(torch.zeros_like(each) if change is None else change for each, change in pairs)
                tangent = operator.source_change(array, tuple(operands), given) + (
                    0 if tangent is None else tangent
                )
        terms += [] if tangent is None else [(ctx.call, (tangent, *operands))]
        first, *others = *moved, *starmap(apply, terms)
        with _forward_mode(True):
            return sum(others, first)


class _Eager(torch.autograd.Function):
    """For plain autograd. The dispatcher's way to the operator costs more than a mid-sized transform."""

    @staticmethod
    def forward(ctx: Any, owner: tuple[Call, Tables | None], *arrays: Array) -> Array:
        _keep(ctx, owner[0], arrays, owner[1])
        return _run(owner[0], arrays, owner[1])

    backward = staticmethod(_backward)


_apply_eagerly = super(torch.autograd.Function, _Eager).apply  # less the wrapper that serves `torch.func`


@torch.compiler.allow_in_graph  # or the compiler would skip forward mode, and give zero tangents
def _apply(token: str, *arrays: Array) -> Array:
    return _Derivatives.apply(token, *arrays) if is_transformed() else operator(token, *arrays)


def apply(call: Call, arrays: tuple[Array, ...], tables: Tables | None = None) -> Array:
    if len(arrays) > 1:
        arrays = tuple(each if isinstance(each, torch.Tensor) else torch.from_numpy(each) for each in arrays)
    if is_watched(arrays[0]):
        return _apply(call.token, *arrays)
    return _apply_eagerly((call, tables), *arrays) if needs_gradient(arrays) else _run(call, arrays, tables)
