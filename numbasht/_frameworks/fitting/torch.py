"""Fits of tensors that PyTorch differentiates or maps. The derivative of a fit is one more fit."""

from __future__ import annotations

from typing import Any

import torch

from numbasht._arrays.conversion import host_array, plain_tensor
from numbasht._arrays.namespace import Array, constant, in_precision
from numbasht._frameworks import rules
from numbasht._frameworks.fitting.derivatives import descent_along, linearised, with_all_axes
from numbasht._frameworks.fitting.running import FitCall, check_convergence, run_fit
from numbasht._frameworks.tracking import is_transformed
from numbasht._operators.fitting.equations import FitTerms


def _input_slopes(
    call: FitCall, direction: Array, flm: Array, inputs: tuple[Any, ...], chosen: list[int]
) -> Any:
    """Differentiate the descent along `direction` in the chosen inputs, which are the maps and the terms."""

    def descent(f: Array, *terms: Any) -> Array:
        return descent_along(call, direction, flm, f, FitTerms(*terms))

    return torch.func.grad(descent, tuple(chosen))(*inputs)


def _solve_linearised(call: FitCall, inputs: tuple[Any, ...], forcing: Array) -> Array:
    call, terms = linearised(call, FitTerms(*inputs[1:]), forcing)
    return _Solve.apply(call, inputs[0].detach(), *terms)[0]


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(call: FitCall, f: Array, *terms: Any) -> tuple[Array, Array]:
        at_hand = (term if term is None or term.is_cuda else host_array("a term", term) for term in terms)
        flm, report = run_fit(call, f.detach(), FitTerms(*at_hand), call.synthesis.single)
        check_convergence(call, flm, report)
        return flm, torch.from_numpy(report)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Array, Array]) -> None:
        ctx.call = inputs[0]
        ctx.mark_non_differentiable(outputs[1])
        ctx.save_for_backward(outputs[0], *inputs[1:])
        ctx.save_for_forward(outputs[0], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, cotangent: Array, _report: Any) -> tuple[Array | None, ...]:
        flm, *inputs = ctx.saved_tensors
        direction = _solve_linearised(ctx.call, tuple(inputs), plain_tensor("a gradient", cotangent))
        chosen = [number for number, wanted in enumerate(ctx.needs_input_grad[1:]) if wanted]
        slopes = dict(
            zip(chosen, _input_slopes(ctx.call, direction, flm, tuple(inputs), chosen), strict=True)
        )
        return None, *map(slopes.get, range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, _call: None, *tangents: Any) -> tuple[Array, None]:
        flm, *inputs = ctx.saved_tensors
        chosen = [number for number, tangent in enumerate(tangents) if tangent is not None]

        # Forward mode cannot be nested, so two reverse passes stand in for it.
        def change_of_descent(direction: Array) -> Array:
            slopes = _input_slopes(ctx.call, direction, flm, tuple(inputs), chosen)
            pairs = zip(slopes, chosen, strict=True)
            return sum((slope.conj() * tangents[number]).real.sum() for slope, number in pairs)

        push = torch.func.grad(change_of_descent)(torch.zeros_like(flm))
        return _solve_linearised(ctx.call, tuple(inputs), push), None

    @staticmethod
    def vmap(info: Any, axes: Any, call: FitCall, *inputs: Any) -> Any:
        f, *terms = (
            None if array is None else array[None] if axis is None else array.movedim(axis, 0)
            for array, axis in zip(inputs, axes[1:], strict=True)
        )
        assert f is not None
        return _Solve.apply(call, f.expand(info.batch_size, *f.shape[1:]), *terms), (0, 0)


def fit_tracked(call: FitCall, f: Any, terms: FitTerms) -> tuple[Array, Any]:
    """Fit arrays of which PyTorch tracks at least one."""
    like = next(array for array in (f, *terms) if isinstance(array, torch.Tensor))

    def as_tensor(name: str, array: Any) -> Array:
        array = array if isinstance(array, torch.Tensor) else constant(host_array(name, array), like)
        return in_precision(array, rules.is_single(array))

    f = as_tensor("f", f)
    terms = FitTerms(
        *(
            None if term is None else as_tensor(name, term).to(f.device)
            for name, term in terms._asdict().items()
        )
    )
    terms = with_all_axes(call.fit, terms, len(call.fit.maps.batch_of(tuple(f.shape))))
    flm, report = _Solve.apply(call, f, *terms)
    return flm, report if is_transformed() else report.numpy()
