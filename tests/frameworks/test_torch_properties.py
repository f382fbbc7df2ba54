"""Transforms inside random chains of PyTorch operations, against dense matrices from ducc0 in their place."""

from functools import cache, partial

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import numbasht
from tests.helpers import references

torch = pytest.importorskip("torch")
functional = torch.nn.functional

GRID = {"L": 4, "nside": 2, "sampling": "healpix", "reality": True}
# Each keeps the shape (2, 48) and values of order 1.
OPERATIONS = {
    "abs": torch.abs,
    "sgn": lambda x: x.sgn() + x / 2,
    "step": lambda x: x.sgn(),
    "relu": torch.relu,
    "clamp": lambda x: x.clamp(-0.3, 0.3),
    "tanh": torch.tanh,
    "square": lambda x: x * x / 2,
    "huber": lambda x: functional.huber_loss(x, x.flip(-1), reduction="none"),
    "softmax": lambda x: 10 * x.softmax(-1),
    "roll": lambda x: x.roll(5, -1),
    "negated": torch._neg_view,
    "transposed": lambda x: x.T.contiguous().T,
    "strided": lambda x: x.repeat_interleave(2, -1)[:, 1::2],
    "expanded": lambda x: x.mean(0).expand(2, 48),
    "in place": lambda x: x.clone().mul_(0.5).add_(0.1),
    "detached": lambda x: x.detach() + x / 2,
}
ON_COEFFICIENTS = {
    "none": lambda flm: flm,
    "conj": torch.conj,
    "real": torch.real,
    "imag": lambda flm: flm.conj().imag,
    "product": lambda flm: flm * flm.flip(0),
    "column-major": lambda flm: flm.mT.contiguous().mT,
}


@cache
def matrices():
    """Analysis as [pixel, l, m], and synthesis from the real and imaginary parts of the orders m >= 0."""
    analysis = np.array([references.adjoint(pixel, 4, 0, "healpix", weighted=True) for pixel in np.eye(48)])
    return analysis, analysis.conj() * 48 / (4 * np.pi) * (1 + np.sign(np.arange(-3, 4)))


def precision_of(x):
    return torch.complex64 if x.dtype in (torch.float32, torch.complex64) else torch.complex128


def dense_forward(f):
    matrix = torch.tensor(matrices()[0], device=f.device)
    return torch.tensordot(f.to(matrix.dtype), matrix, 1).to(precision_of(f))


def dense_inverse(flm):
    matrix = torch.tensor(matrices()[1], device=flm.device)
    return torch.einsum("blm,plm->bp", flm.to(matrix.dtype), matrix).real.to(precision_of(flm).to_real())


def derivatives(function, x, direction, functional_style):
    """The value, the gradient, and the Hessian times `direction`."""
    if functional_style:
        gradient, second = torch.func.vjp(torch.func.grad(function), x)
        return function(x), gradient, second(direction)[0]
    value = function(x := x.clone().requires_grad_())
    (gradient,) = torch.autograd.grad(value, x, create_graph=True)
    return value, gradient, torch.autograd.grad((gradient * direction).sum(), x)[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    links=st.lists(
        st.tuples(*map(st.sampled_from, map(list, (OPERATIONS, ON_COEFFICIENTS, OPERATIONS)))),
        min_size=1,
        max_size=2,
    ),
    functional_style=st.booleans(),
    seed=st.integers(0, 99),
)
def test_values_and_two_derivatives(method, dtype, links, functional_style, seed):
    if method == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")

    def loss(forward, inverse, start):
        x = start
        for before, between, after in links:
            flm = ON_COEFFICIENTS[between](forward(OPERATIONS[before](x)))
            # Symmetry can make a pixel exactly zero, and its sign would be that of a rounding error.
            x = OPERATIONS[after](inverse(flm) + weights / 4).to(dtype)
        return (x * weights).sum() + (start * start).sum() / 2  # so that no derivative is zero or absent

    x, direction, weights = torch.tensor(
        np.random.default_rng(seed).normal(size=(3, 2, 48)), device=method
    ).to(dtype)
    ours = partial(loss, partial(numbasht.forward, **GRID), partial(numbasht.inverse, **GRID))
    found, expected = (
        derivatives(each, x, direction, functional_style)
        for each in (ours, partial(loss, dense_forward, dense_inverse))
    )
    # Both round at the same places, so in half precision they differ by an entry's last bit at most.
    rtol = {torch.float64: 1e-12, torch.float32: 1e-5}.get(dtype, torch.finfo(dtype).eps)
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == dtype and (one - other).double().norm() <= rtol * other.double().norm()
