"""Grids and points under JAX, PyTorch and Dask, and derivatives in the positions."""

import io

import ducc0
import numpy as np
import pytest

import numbasht
from numbasht import evaluate, grids
from numbasht._frameworks.dispatch import dispatch
from numbasht._operators.base import INVERSE_ADJOINT
from numbasht._runtime.call import cached_call
from tests.helpers.references import error, noise, random_alm, random_flm

THETA, PHI = np.array([0.2, 1.5, 3.0]), np.array([6.2, 0.01, -2.0])
GRIDS = [
    grids.points(THETA, PHI),
    grids.points(THETA, PHI + 1),
    grids.rings(THETA, [1, 1, 1], PHI + 2),
    grids.latlon([-60, 0, 60], [10, -110, 130]),
]
OPTIONS = [{"spin": 0, "reality": True}, {"spin": -1}, {"spin": 2, "layout": "packed"}]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def coefficients(rng, spin, layout="2d", reality=False):
    return (
        random_alm(rng, 3, spin, batch=(2,)) if layout == "packed" else random_flm(rng, 3, spin, batch=(2,))
    )


@pytest.mark.parametrize("epsilon", [1e-4, 1e-7, 1e-10])
def test_torch_slopes_are_ducc0s_gradient(torch, rng, epsilon):
    alm, loc = random_alm(rng, 60), np.c_[rng.uniform(0.01, 3.13, 500), rng.uniform(0, 6.28, 500)]
    expected = ducc0.sht.synthesis_general(
        alm=alm[None], spin=1, lmax=59, loc=loc, epsilon=1e-12, mode="DERIV1"
    )
    theta, phi = (torch.tensor(own, requires_grad=True) for own in loc.T)
    evaluate(alm, theta, phi, 60, layout="packed", epsilon=epsilon).sum().backward()
    assert error(theta.grad.numpy(), expected[0]) < 10 * epsilon
    assert error(phi.grad.numpy(), expected[1] * np.sin(loc[:, 0])) < 10 * epsilon


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_torch_derivatives_to_second_order(torch, rng, options):
    inputs = [torch.tensor(own, requires_grad=True) for own in (coefficients(rng, **options), THETA, PHI)]

    def function(flm, theta, phi):
        return evaluate(flm, theta, phi, 3, epsilon=1e-13, **options)

    close = {"rtol": 1e-6, "atol": 1e-7, "fast_mode": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **close)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **close)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_jax_derivatives_to_second_order(jax, rng, options):
    from jax.test_util import check_grads

    inputs = tuple(map(jax.numpy.asarray, (coefficients(rng, **options), THETA, PHI)))
    function = jax.jit(lambda flm, theta, phi: evaluate(flm, theta, phi, 3, epsilon=1e-13, **options))
    check_grads(function, inputs, order=2, eps=1e-5, rtol=1e-6, atol=1e-6)


def test_jax_maps_over_positions_and_gives_nan_off_the_sphere(jax, rng):
    flm, thetas = random_flm(rng, 3), np.array([THETA, THETA[::-1], [1.0, 3.2, np.nan]])
    values = np.asarray(
        jax.vmap(lambda theta: evaluate(flm, theta, PHI, 3))(thetas[:, :] * jax.numpy.ones(3))
    )
    assert error(values[:2], [evaluate(flm, theta, PHI, 3) for theta in thetas[:2]]) < 1e-14
    assert np.isnan(values[2]).tolist() == [False, True, True]
    with pytest.raises(ValueError, match="theta must be colatitudes"):
        evaluate(flm, jax.numpy.array([3.2]), 0.0, 3)


def test_each_map_may_be_spread_from_its_own_points(any_method, rng):
    f, thetas = noise(rng, (2, 3)), np.array([THETA, THETA[::-1]])
    call = cached_call("harmonic", any_method, direction=INVERSE_ADJOINT, L=2, grid=GRIDS[0]._free_texts[0])
    expected = [
        numbasht.Plan(2, sampling=grids.points(theta, PHI), method="cpu").inverse_adjoint(own)
        for theta, own in zip(thetas, f, strict=True)
    ]
    assert error(dispatch(call, f, thetas, PHI), expected) < 1e-13


@pytest.mark.filterwarnings("error")
def test_jax_in_single_precision_keeps_the_positions_digits(jax, rng):
    flm = random_flm(rng, 400).astype("c8")
    expected = evaluate(flm, THETA, PHI, 400)
    with jax.enable_x64(False):
        assert error(evaluate(jax.numpy.asarray(flm), THETA, PHI, 400), expected) < 2e-7
        assert error(jax.jit(numbasht.Plan(400, sampling=GRIDS[0]).inverse)(flm), expected) < 2e-7
        slope = jax.grad(lambda phi: evaluate(flm, THETA, phi, 400).real.sum())(jax.numpy.zeros(3))
    assert error(slope, evaluate(1j * np.arange(-399, 400) * flm, THETA, 0, 400).real) < 1e-6


def test_jax_takes_a_grid_as_a_static_argument(jax, rng):
    flm = random_flm(rng, 3)
    loss = jax.jit(lambda flm, grid: numbasht.inverse(flm, 3, sampling=grid).real.sum(), static_argnums=1)
    for grid in GRIDS:
        expected = numbasht.Plan(3, sampling=grid).inverse_adjoint(np.ones(grid.shape))
        assert error(jax.grad(loss)(flm, grid).conj(), expected) < 1e-14


@pytest.mark.filterwarnings("error")
def test_torch_beside_numpy_arrays_as_users_hold_them(torch, rng):
    flm, expected = random_flm(rng, 3), lambda: evaluate(flm, THETA, 1.0, 3)
    assert error(evaluate(flm.astype(">c16"), torch.tensor(THETA), 1.0, 3).numpy(), expected()) < 1e-14
    tracked = evaluate(torch.tensor(flm, requires_grad=True), GRIDS[0].theta, 1.0, 3)
    assert error(tracked.detach().numpy(), expected()) < 1e-14


def test_torch_compile_tells_grids_apart(torch, rng):
    flm = torch.tensor(random_flm(rng, 3), requires_grad=True)
    compiled = torch.compile(
        lambda flm, grid: numbasht.inverse(flm, 3, sampling=grid), backend="aot_eager", fullgraph=True
    )
    for grid in GRIDS:
        assert (
            error(
                compiled(flm, grid).detach().numpy(), numbasht.inverse(flm.detach().numpy(), 3, sampling=grid)
            )
            < 1e-14
        )
    theta, phi = torch.tensor(THETA, requires_grad=True), PHI
    functions = evaluate, torch.compile(evaluate, backend="aot_eager", fullgraph=True)
    eager, traced = (torch.autograd.grad(each(flm, theta, phi, 3).real.sum(), theta)[0] for each in functions)
    assert error(traced.numpy(), eager.numpy()) < 1e-14


@pytest.mark.parametrize(
    "make", [lambda: grids.points(THETA, PHI + 0.5), lambda: GRIDS[2]], ids=["points", "rings"]
)
def test_torch_export_holds_the_grid(torch, rng, make):
    class Synthesis(torch.nn.Module):
        def forward(self, flm):
            return self.plan.inverse(flm)

    module, flm, saved = Synthesis(), torch.tensor(random_flm(rng, 3)), io.BytesIO()
    module.plan = numbasht.Plan(3, sampling=make())
    torch.export.save(torch.export.export(module, (flm,)), saved)
    expected = module(flm)
    del module.plan
    assert (
        error(torch.export.load(io.BytesIO(saved.getvalue())).module()(flm).numpy(), expected.numpy()) < 1e-14
    )


def test_dask_sends_the_grid_with_its_tasks(rng):
    flm = random_flm(rng, 3, batch=(4,))
    lazy = pytest.importorskip("dask.array").from_array(flm, (2, 3, 5))
    for grid in GRIDS:
        assert (
            error(numbasht.inverse(lazy, 3, sampling=grid).compute(), numbasht.inverse(flm, 3, sampling=grid))
            < 1e-14
        )
    assert error(evaluate(lazy, THETA, PHI, 3).compute(), evaluate(flm, THETA, PHI, 3)) < 1e-14
