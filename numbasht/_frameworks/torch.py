"""How PyTorch differentiates, batches, compiles and exports any call.

Every call goes through one custom operator, whose first argument is the call's token.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from numbasht._arrays.conversion import plain_tensor
from numbasht._arrays.memory import as_torch
from numbasht._arrays.namespace import Array
from numbasht._frameworks import rules
from numbasht._frameworks.tracking import is_transformed, is_watched, needs_gradient
from numbasht._operators.base import Tables
from numbasht._runtime.apply import run
from numbasht._runtime.call import Call, from_token

rules.check_version("PyTorch", torch.__version__, (2, 8), "gradients, vmap and compile")

# A function such as `apply`, which takes a call, its arrays and any tables.
Runner = Callable[[Call, tuple[Array, ...], Tables | None], Array]

_NOTHING_SAVED: Any = (None,)
_forward_mode = torch.autograd.forward_ad._set_fwd_grad_enabled


# With a list for the operands, `is_grads_batched` would fail. More may be added without harm to saved graphs.
@torch.library.custom_op(
    "numbasht::transform",
    mutates_args=(),
    schema="(str token, Tensor array, Tensor? first=None, Tensor? second=None, Tensor? third=None) -> Tensor",
)
def operator(token: str, *arrays: Array) -> Array:
    return _run_untracked(from_token(token), arrays, None)


@operator.register_fake
def _empty_result(token: str, array: Array, *operands: Array) -> Array:
    shape, dtype = rules.result_type(from_token(token), array)
    return array.new_empty(shape, dtype=as_torch(dtype))


@operator.register_vmap
def _batched(_info: Any, axes: Any, token: str, *arrays: Array) -> tuple[Array, int]:
    def run(call: Call, *inputs: Array) -> Array:
        return operator(call.token, *inputs)

    return rules.mapped(from_token(token), run, arrays, axes[1:])


def _run_untracked(call: Call, arrays: Sequence[Array], tables: Tables | None) -> Array:
    return run(call, arrays, tables=tables)


def _save_for_backward(ctx: Any, call: Call, arrays: Sequence[Array], tables: Tables | None = None) -> None:
    """Save what `_backward` needs. The source is kept only if a derivative depends on it."""
    array, *operands = arrays[: 1 + len(call.operator.operands)]
    ctx.call = call
    ctx.tables = tables and weakref.ref(tables)
    ctx.dtype = array.dtype
    if operands or call.operator.skips_unseen:
        is_needed = call.operator.skips_unseen or any([operand.requires_grad for operand in operands])
        ctx.save_for_backward(array if is_needed else None, *operands)


def _as_dtype(gradient: Array, dtype: torch.dtype) -> Array:
    if gradient.dtype == dtype:
        return gradient
    return (gradient if dtype.is_complex else gradient.real).to(dtype)


def _operand_gradients(
    ctx: Any, runner: Runner, cotangent: Array, array: Array, operands: list[Array]
) -> list[Array | None] | None:
    """Return the operands' gradients, or None if they have to be derived from the source's gradient."""
    if (swapped := rules.swapped(ctx.call, False)) is not None:
        (operand,) = operands
        gradient = runner(rules.transposed(swapped, rules.is_single(operand)), (cotangent, array), None)
        return [_as_dtype(gradient.sum_to_size(operand.shape), operand.dtype)]
    if not ctx.call.operator.sloped:
        return None
    wanted = ctx.needs_input_grad[2 : 2 + len(operands)]
    gradients = rules.slopes_at_points(
        ctx.call, lambda call, *arrays: runner(call, arrays, None), (array, *operands), cotangent, wanted
    )
    return [
        None if gradient is None else gradient.sum_to_size(operand.shape).to(operand)
        for gradient, operand in zip(gradients, operands, strict=True)
    ]


def _backward(ctx: Any, cotangent: Array | None) -> tuple[Array | None, ...]:
    """Return the gradients of the token, which is None, of the source, and of each operand."""
    operator = ctx.call.operator
    array, *operands = ctx.saved_tensors or _NOTHING_SAVED
    if cotangent is None:
        return (None,) * (2 + len(operands))
    cotangent = plain_tensor("a gradient", cotangent)
    is_tracked = torch.is_grad_enabled() or is_watched(cotangent)
    runner: Runner = apply if is_tracked else _run_untracked

    operand_gradients: Sequence[Array | None] | None = [None] * len(operands)
    if operands and any(ctx.needs_input_grad[2:]):
        operand_gradients = _operand_gradients(ctx, runner, cotangent, array, operands)
        if operand_gradients is not None and not ctx.needs_input_grad[1]:
            return None, None, *operand_gradients
    transposed = rules.transposed(ctx.call, ctx.dtype in (torch.float32, torch.complex64))
    gradient = runner(transposed, (cotangent, *operands), ctx.tables and ctx.tables())
    if operand_gradients is None:
        change, pull_back = torch.func.vjp(
            lambda *changes: operator.source_change(array, tuple(operands), changes),
            *map(torch.zeros_like, operands),
        )
        operand_gradients = pull_back(gradient.to(change.dtype))

    gradient = _as_dtype(gradient, ctx.dtype)
    if operator.skips_unseen and is_tracked:
        gradient = rules.where_seen(array.detach(), gradient)
    elif operator.skips_unseen:
        # This takes one launch in place of four, but the compiler cannot trace it.
        gradient = rules.where_seen(array, gradient, torch.ops.aten.hardshrink_backward.default)
    return None, gradient, *operand_gradients


operator.register_autograd(
    _backward,
    setup_context=lambda ctx, inputs, output: _save_for_backward(ctx, from_token(inputs[0]), inputs[1:]),
)


def _apply_to_primals(call: Call, *arrays: Array) -> Array:
    # In forward mode, the arrays' own tangents would be worked out again, without end.
    with _forward_mode(False):
        return apply(call, arrays)


class _Derivatives(torch.autograd.Function):
    """The operator as `torch.func` and forward mode need it, which a custom operator alone does not serve."""

    generate_vmap_rule = True

    @staticmethod
    def forward(token: str, *arrays: Array) -> Array:
        return operator(token, *arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
        _save_for_backward(ctx, from_token(inputs[0]), inputs[1:])
        ctx.set_materialize_grads(False)
        if ctx.call.operator.operands or ctx.call.operator.skips_unseen:
            # `vmap` needs the same tensors to be saved for both modes.
            ctx.save_for_backward(*inputs[1:])
            ctx.save_for_forward(*inputs[1:])

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _token: None, tangent: Array | None, *changes: Array | None) -> Array:
        """Return the result's tangent, from the source's `tangent` and the operands' `changes`."""
        operator = ctx.call.operator
        array, *operands = ctx.saved_tensors or _NOTHING_SAVED
        pending_calls = []
        terms = []
        # PyTorch turns forward mode off here, which would drop an outer derivative.
        with _forward_mode(True):
            if tangent is not None:
                tangent = plain_tensor("a tangent", tangent)
                tangent = rules.where_seen(array.detach(), tangent) if operator.skips_unseen else tangent
            if any(change is not None for change in changes):
                dtype = rules.result_type(ctx.call, array)[1]
                if swapped := rules.swapped(ctx.call, dtype.char in "fF"):
                    change = rules.for_each_map(ctx.call, array, plain_tensor("a tangent", changes[0]))
                    pending_calls.append((swapped, (change, array)))
                elif operator.sloped:
                    moves = rules.moved_with_points(ctx.call, _apply_to_primals, (array, *operands), changes)
                    terms = [term.to(as_torch(dtype)) for term in moves]
                else:
                    all_changes = tuple(
                        torch.zeros_like(operand) if change is None else change
                        for operand, change in zip(operands, changes, strict=True)
                    )
                    equivalent = operator.source_change(array, tuple(operands), all_changes)
                    tangent = equivalent if tangent is None else equivalent + tangent
        if tangent is not None:
            pending_calls.append((ctx.call, (tangent, *operands)))
        first, *others = *terms, *(apply(call, arrays) for call, arrays in pending_calls)
        with _forward_mode(True):
            return sum(others, first)


class _Eager(torch.autograd.Function):
    """A call under plain autograd. It skips the operator, whose dispatch outlasts a mid-sized transform."""

    @staticmethod
    def forward(ctx: Any, call_and_tables: tuple[Call, Tables | None], *arrays: Array) -> Array:
        call, tables = call_and_tables
        _save_for_backward(ctx, call, arrays, tables)
        return _run_untracked(call, arrays, tables)

    backward = staticmethod(_backward)


# This is `_Eager.apply` without the wrapper that serves `torch.func`.
_apply_eagerly = super(torch.autograd.Function, _Eager).apply


# If the compiler traced into this function, it would skip forward mode and give zero tangents.
@torch.compiler.allow_in_graph
def _apply_watched(token: str, *arrays: Array) -> Array:
    return _Derivatives.apply(token, *arrays) if is_transformed() else operator(token, *arrays)


def apply(call: Call, arrays: tuple[Array, ...], tables: Tables | None = None) -> Array:
    """Apply `call` to a tensor and its operands, by the quickest way that keeps PyTorch's tracking."""
    if len(arrays) > 1:
        arrays = tuple(array if torch.is_tensor(array) else torch.from_numpy(array) for array in arrays)
    if is_watched(arrays[0]):
        return _apply_watched(call.token, *arrays)
    if needs_gradient(arrays):
        return _apply_eagerly((call, tables), *arrays)
    return _run_untracked(call, arrays, tables)
