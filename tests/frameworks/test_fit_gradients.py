"""Fits under JAX and PyTorch. Derivatives are checked against differences of NumPy fits."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import numbasht
import numbasht.healpy as hp
from numbasht import grids
from numbasht._frameworks.fitting.running import FitCall
from numbasht._operators.fitting.equations import FitTerms
from numbasht._operators.fitting.least_squares import Fit, MapOutcome
from numbasht._runtime.call import from_token
from tests.helpers.emulated_streams import EmulatedArray, queued
from tests.helpers.references import error, noise

HEALPIX = {"L": 4, "nside": 2, "sampling": "healpix"}
PLANS = {
    "real": HEALPIX | {"reality": True},
    "complex": {"L": 3, "spin": -1, "sampling": "dh"},
    "E and B": HEALPIX | {"spin": 2, "layout": "packed"},
    "points": {
        "L": 3,
        "layout": "packed",
        "sampling": grids.points(np.linspace(0.1, 3, 30), 2.4 * np.arange(30)),
    },
}
KINDS = [*PLANS, "wiener_filter"]


def example(kind, rng, method="cpu"):
    """Return a fit as a function of its arrays, those arrays, and changes of them. One pixel is a hole."""
    if kind == "wiener_filter":
        cls = np.outer([2, 1, 0.5, 0.7], [1, 0.8, 0.5, 0.3])
        arrays = [noise(rng, (3, 48), real=True), rng.uniform(0.5, 2, 48), cls, np.linspace(1, 0.5, 4)]

        def fit(maps, weights, cls, beam):
            return hp.wiener_filter(maps, cls, weights, beam_window=beam, rng=5, tol=1e-13, method=method)

    else:
        plan = numbasht.Plan(**PLANS[kind], method=method)
        f = plan.inverse(noise(rng, (2, *plan._problem.coefficients.shape)))
        f = f + noise(rng, f.shape, np.isrealobj(f))
        arrays = [f, rng.uniform(0.5, 2, f.shape[1:]), rng.uniform(0.1, 1, plan.L)]

        def fit(f, weights, prior):
            return plan.solve(f, weights=weights, prior=prior, tol=1e-13).flm

    arrays[0].flat[3] = hp.UNSEEN
    return fit, arrays, [noise(rng, array.shape, np.isrealobj(array)) for array in arrays]


def difference(function, arrays, changes, step=1e-6):
    ahead, behind = (
        function(*(a + sign * step * c for a, c in zip(arrays, changes, strict=True))) for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)


def loss_of(fit, probe):
    return lambda *arrays: (abs(fit(*arrays) - probe) ** 2).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_jax_traces_and_differentiates(jax, rng, kind):
    fit, arrays, changes = example(kind, rng)
    expected = fit(*arrays)
    loss = loss_of(fit, noise(rng, expected.shape))

    @jax.jit
    def derivatives(*arrays):
        return jax.jvp(fit, arrays, tuple(changes)), jax.grad(loss, range(len(arrays)))(*arrays)

    (flm, change), gradients = derivatives(*arrays)
    assert error(flm, expected) < 1e-12 and error(change, difference(fit, arrays, changes)) < 1e-7
    slope = sum((gradient * each).real.sum() for gradient, each in zip(gradients, changes, strict=True))
    assert slope == pytest.approx(difference(loss, arrays, changes), rel=1e-6)
    assert np.ravel(gradients[0])[3] == 0


def test_jax_maps_and_differentiates_twice(jax, rng):
    plan, f = numbasht.Plan(**PLANS["real"], method="cpu"), noise(rng, 48, real=True)
    amplitudes = np.array([0.1, 1, 3])

    def power(amplitude):
        flm = plan.solve(f, weights=np.arange(48) > 9, prior=amplitude * np.arange(4.0), tol=1e-13).flm
        return (flm * flm.conj()).real.sum()

    found = jax.jit(jax.vmap(jax.hessian(power)))(amplitudes)
    expected = [(power(a + 1e-4) - 2 * power(a) + power(a - 1e-4)) / 1e-8 for a in amplitudes]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert jax.grad(power)(1.0) == pytest.approx(difference(power, [1.0], [1.0]), rel=1e-7)


def gradient_with(framework, function):
    """Return the derivative at 1 of a function of a number and of what makes that framework's arrays."""
    if framework.__name__ == "jax":
        return float(framework.grad(function)(1.0, framework.numpy.asarray))
    one = framework.ones((), dtype=framework.float64, requires_grad=True)
    return float(framework.autograd.grad(function(one, framework.as_tensor), one)[0])


@pytest.fixture(params=["jax", "torch"])
def framework(request):
    return request.getfixturevalue("jax") if request.param == "jax" else pytest.importorskip("torch")


@pytest.mark.parametrize("fitted", ["beam", "spectrum"])
def test_one_term_is_fitted_to_fixed_data_from_a_fits_file(framework, rng, fitted):
    maps, weights = rng.normal(size=48).astype(">f8"), rng.uniform(1, 2, 48).astype(">f4")

    def power(factor, convert):
        terms = {"beam": np.linspace(1, 0.5, 4), "spectrum": np.ones(4)}
        terms[fitted] = factor * convert(terms[fitted])
        alm = hp.wiener_filter(maps, terms["spectrum"], weights, beam_window=terms["beam"], tol=1e-13)
        return (alm.real**2).sum()

    expected = difference(partial(power, convert=np.asarray), [1.0], [1.0])
    assert gradient_with(framework, power) == pytest.approx(expected, rel=1e-7)


def test_a_frameworks_generator_takes_a_prior_from_a_fits_file(framework, rng):
    plan, f = numbasht.Plan(**PLANS["real"], method="cpu"), noise(rng, 48, real=True)

    def draw(dtype):
        source = (
            framework.random.key(0) if framework.__name__ == "jax" else framework.Generator().manual_seed(0)
        )
        return np.asarray(plan.solve(f, prior=np.ones(4, dtype), rng=source).flm)

    np.testing.assert_array_equal(draw(">f8"), draw("f8"))


def test_gradients_in_single_precision_do_not_depend_on_the_units(framework, rng):
    maps, cls = rng.normal(size=(3, 48)), np.outer([1, 0.1, 0.01, 0.2], np.ones(4))

    def power(factor, convert, unit, dtype):
        data, spectra, weights = (
            convert(np.asarray(each, dtype)) for each in (maps * unit**0.5, cls * unit, 1 / unit)
        )
        return ((hp.wiener_filter(data, factor * spectra, weights).real / unit**0.5) ** 2).sum()

    expected = difference(partial(power, convert=np.asarray, unit=1, dtype="f8"), [1.0], [1.0], 1e-2)
    found = gradient_with(framework, partial(power, unit=1e-28, dtype="f4"))
    assert found == pytest.approx(expected, rel=1e-3)


def test_a_traced_solution_has_all_its_fields_and_never_hides_a_failure(jax, rng):
    plan, f = numbasht.Plan(**PLANS["real"], method="cpu"), noise(rng, (2, 48), real=True)
    found, expected = jax.jit(plan.solve)(f), plan.solve(f)
    assert found.converged.tolist() == [True, True] and found.iterations == expected.iterations
    np.testing.assert_allclose(found.residual, expected.residual, rtol=1e-12)
    draw = jax.jit(lambda key: plan.solve(f, prior=1, rng=key).flm)
    assert error(draw(jax.random.key(0)), plan.solve(f, prior=1, rng=jax.random.key(0)).flm) < 1e-9
    assert error(draw(jax.random.key(0)), draw(jax.random.key(1))) > 0.1
    with pytest.raises(RuntimeError, match="solve of 2 of the 2 maps did not converge"):
        jax.block_until_ready(jax.jit(plan.solve)(f * np.nan))
    with pytest.raises(RuntimeError, match="weights must not be negative"):
        jax.block_until_ready(jax.jit(lambda weights: plan.solve(f, weights=weights))(-1.0))
    alm, residual, _ = jax.jit(partial(hp.map2alm_lsq, lmax=3, mmax=3))(f[0])
    assert error(alm, hp.map2alm_lsq(f[0], 3, 3)[0]) < 1e-12 and residual == pytest.approx(
        expected.residual[0], rel=1e-9
    )


@pytest.mark.gpu
def test_jax_on_a_gpu(jax, rng):
    fit, arrays, changes = example("E and B", rng, "cuda")
    with jax.default_device(jax.devices("gpu")[0]):
        flm, change = jax.jit(partial(jax.jvp, fit))(tuple(arrays), tuple(changes))
        eager = fit(*map(jax.numpy.asarray, arrays))
    assert error(np.asarray(flm), fit(*arrays)) < 1e-12 and error(np.asarray(eager), fit(*arrays)) < 1e-12
    assert error(np.asarray(change), difference(fit, arrays, changes)) < 1e-7


@pytest.mark.parametrize("kind", KINDS)
def test_torch_differentiates(method, rng, kind):
    torch = pytest.importorskip("torch")
    fit, arrays, changes = example(kind, rng, method)
    probe, tensor = noise(rng, fit(*arrays).shape), partial(torch.tensor, device=method)
    leaves = [tensor(array, requires_grad=True) for array in arrays]
    loss_of(fit, tensor(probe))(*leaves).backward()
    slope = sum(
        (leaf.grad.cpu().numpy().conj() * each).real.sum() for leaf, each in zip(leaves, changes, strict=True)
    )
    assert slope == pytest.approx(difference(loss_of(fit, probe), arrays, changes), rel=1e-6)
    change = torch.func.jvp(fit, tuple(map(tensor, arrays)), tuple(map(tensor, changes)))[1]
    assert error(change.cpu().numpy(), difference(fit, arrays, changes)) < 1e-7


def test_torch_maps_compiles_and_differentiates_twice(rng):
    torch = pytest.importorskip("torch")
    plan, f = numbasht.Plan(**PLANS["real"], method="cpu"), torch.tensor(noise(rng, 48, real=True))
    priors = torch.tensor(rng.uniform(0.1, 1, (3, 4)), requires_grad=True)

    def fit(prior):
        return plan.solve(f, weights=np.arange(48) > 9, prior=prior, tol=1e-13).flm

    def power(prior):
        return torch.view_as_real(fit(prior)).square().sum()

    expected = torch.stack([fit(prior) for prior in priors])
    torch.testing.assert_close(torch.func.vmap(fit)(priors), expected, rtol=0, atol=1e-12)
    assert torch.autograd.gradgradcheck(power, priors[0], rtol=1e-5, atol=1e-7)
    gradients = [
        torch.autograd.grad(each(priors[0]), priors)[0]
        for each in (power, torch.compile(power, backend="eager"))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-12, atol=0)
    assert isinstance(plan.solve(f, prior=priors[0]).residual, np.floating)


@pytest.mark.parametrize("weights", [None, 2])
def test_the_gradient_of_a_fit_of_least_norm(rng, weights):
    torch = pytest.importorskip("torch")
    plan = numbasht.Plan(6, nside=1, sampling="healpix", method="cpu", layout="packed")
    f = torch.tensor(noise(rng, 12, real=True), requires_grad=True)
    assert torch.autograd.gradcheck(lambda f: plan.solve(f, weights=weights).flm, f, rtol=1e-5, atol=1e-7)


def test_the_callback_on_the_emulated_gpus_buffers(jax, rng, monkeypatch):
    from numbasht._frameworks.fitting.jax import _callback

    monkeypatch.setattr("numbasht._devices.cuda.devices.ordinal_of", lambda address: device.ordinal)

    f, weights = noise(rng, (1, 12), real=True), rng.uniform(0.5, 2, (2, 12))  # as `vmap` over weights gives
    expected = numbasht.Plan(1, 0, 1, "healpix", "cpu", layout="packed").solve(f[[0, 0]], weights=weights)
    with queued() as device:
        plan = numbasht.Plan(1, 0, 1, "healpix", "cuda", layout="packed")
        kinds = (
            ((1, 12), float),
            ((2, 12), float),
            ((2, 1), complex),
            ((2, len(MapOutcome._fields)), np.float32),
        )
        maps, given, flm, report = (EmulatedArray.empty(device, *kind, stream=0x30000) for kind in kinds)
        maps.values[:], given.values[:] = f, weights
        call = FitCall(Fit(plan._problem, 1e-10, None), from_token(plan._token))
        _callback(call, True, SimpleNamespace(stream=0x30000), (flm, report), maps, FitTerms(weights=given))
    assert error(flm.values, expected.flm) < 1e-12
    np.testing.assert_allclose(report.values[:, 0], expected.residual, rtol=1e-6)
