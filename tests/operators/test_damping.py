"""No step of `iter` makes the residual larger, and the step is shortened only where it has to be."""

from itertools import pairwise

import numpy as np
import pytest

import numbasht
from numbasht import grids, wigner
from numbasht._geometry.problem import make_problem
from numbasht._operators import damping
from numbasht._operators.spherical import _measured_step, refinement_step
from tests.helpers.peers import healpy
from tests.helpers.references import error, noise


def random_rings(rng):
    """Return a grid that may be too sparse, have short rings or cover a band, and its pixels' weights."""
    count = int(rng.integers(1, 30))
    low, high = np.sort(rng.uniform(0, np.pi, 2)) if rng.random() < 0.3 else (0, np.pi)
    edges = (
        np.sort(rng.uniform(low, high, count + 1))
        if rng.random() < 0.5
        else np.linspace(low, high, count + 1)
    )
    theta = (edges[:-1] + edges[1:]) / 2
    lengths = 1 + (rng.integers(1, 60) * np.sin(theta) ** rng.integers(2)).astype(int)
    weights = -2 * np.pi * np.diff(np.cos(edges)) / lengths * rng.choice([1, 1, 1.9, 2.1, 50])
    grid = grids.rings(theta, lengths, phi0=rng.uniform(0, 6, count), weights=weights)
    return {"sampling": grid}, np.repeat(weights, lengths).reshape(grid.shape)


def random_options(rng, L):
    layout = rng.choice(["2d", "packed"])
    spin = int(rng.integers(0 if layout == "packed" else 1 - L, L)) * int(rng.integers(2))
    mmax = int(rng.choice([L - 1, rng.integers(L)]))
    return {
        "L": L,
        "spin": spin,
        "mmax": mmax,
        "layout": str(layout),
        "reality": bool(not spin and rng.integers(2)),
    }


def assert_residuals_fall(rng, plan, weights, counts=(0, 1, 2, 3, 40, 41)):
    """Forty steps bring out the eigenvector that grows the fastest, if any does."""
    like = plan.inverse(np.zeros(plan._problem.coefficients.shape, complex))
    f = noise(rng, like.shape, np.isrealobj(like))
    squares = [np.sum(weights * abs(f - plan.inverse(plan.forward(f, iter=k))) ** 2) for k in counts]
    rounding = 1e-20 * np.sum(weights * abs(f) ** 2)
    for before, after in pairwise(squares):
        assert after <= before * (1 + 1e-10) + rounding


@pytest.mark.parametrize("seed", range(60))
def test_the_residual_never_grows_on_any_rings(method, seed):
    rng = np.random.default_rng(seed)
    grid, weights = random_rings(rng)
    plan = numbasht.Plan(method=method, **grid, **random_options(rng, int(rng.integers(1, 30))))
    assert_residuals_fall(rng, plan, weights)


@pytest.mark.parametrize("seed", range(30))
def test_the_residual_never_grows_on_healpix(method, seed):
    rng = np.random.default_rng(seed)
    nside = int(rng.integers(1, 13))
    L = int(rng.integers(1, 3 * nside + 1) if seed % 5 == 0 else 3.5 * nside + 2 + rng.exponential(2 * nside))
    plan = numbasht.Plan(nside=nside, sampling="healpix", method=method, **random_options(rng, L))
    assert_residuals_fall(rng, plan, 1.0)


@pytest.mark.parametrize("seed", range(20))
def test_many_steps_never_diverge_from_three_to_three_and_a_half_nside(method, seed):
    rng = np.random.default_rng(seed)
    nside = int(rng.integers(1, 13))
    L = 1 + int(rng.integers(3 * nside, int(3.5 * nside) + 1))
    plan = numbasht.Plan(nside=nside, sampling="healpix", method=method, **random_options(rng, L))
    assert_residuals_fall(rng, plan, 1.0, (0, 4, 5, 100, 101))


@pytest.mark.parametrize(
    ("nside", "lmax"), [(2, 6), (2, 7), (4, 11), (4, 12), (4, 13), (4, 14), (8, 24), (8, 28)]
)
def test_healpys_step_is_shortened_only_where_it_diverges(method, rng, nside, lmax):
    f = rng.normal(size=12 * nside**2)
    assert error(numbasht.healpy.map2alm(f, lmax, method=method), healpy.map2alm(f, lmax)) < 1e-13
    ours, theirs = (
        numbasht.healpy.map2alm(f, lmax, iter=100, method=method),
        healpy.map2alm(f, lmax, iter=100),
    )
    assert error(healpy.alm2map(ours, nside), f) < 1
    fits = (
        healpy.alm2map(healpy.map2alm(np.eye(1, f.size, i)[0], lmax, iter=0), nside) for i in range(f.size)
    )
    diverges = np.linalg.eigvalsh(list(fits))[-1] > 2
    assert (error(ours, theirs) > 1e-11) == diverges


@pytest.mark.parametrize(("nside", "lmax", "iterations"), [(128, 448, 100), (8, 23, 100), (8, 28, 3)])
def test_most_healpix_steps_need_no_measurement(nside, lmax, iterations):
    assert not damping.is_borderline(make_problem(lmax + 1, 0, nside, "healpix"), iterations)


@pytest.mark.parametrize("options", [{}, {"use_weights": True}, {"gal_cut": 20}], ids=str)
def test_noise_far_above_the_grids_band_limit_is_fitted_better_by_each_step(method, rng, options):
    f = rng.normal(size=12 * 32**2)
    fits = [numbasht.healpy.map2alm(f, 160, iter=k, method=method, **options) for k in range(4)]
    if "gal_cut" in options:
        f = f * (abs(healpy.pix2vec(32, np.arange(f.size))[2]) >= np.sin(np.radians(20)))
    residuals = [error(healpy.alm2map(alm, 32), f) for alm in fits]
    assert residuals == sorted(residuals, reverse=True) and residuals[-1] < 0.2


def test_healpys_numbers_stay_up_to_three_and_a_half_nside(method, rng):
    f = rng.normal(size=(3, 12 * 16**2))
    assert error(numbasht.healpy.map2alm(f, 56, method=method), healpy.map2alm(f, 56)) < 1e-13
    assert error(numbasht.healpy.map2alm(f, 57, method=method), healpy.map2alm(f, 57)) > 0.01


def test_a_grid_that_converges_keeps_the_full_step(method, rng):
    theta = np.linspace(0.3, 1.2, 20)
    weights = 1.8 * 2 * np.pi * np.sin(theta) * (theta[1] - theta[0]) / 40
    plan = numbasht.Plan(16, 1, sampling=grids.rings(theta, 40, weights=weights), method=method)
    first = plan.forward(f := noise(rng, plan.grid.shape))
    assert error(plan.forward(f, iter=1), first + plan.forward(f - plan.inverse(first))) < 1e-14


@pytest.mark.parametrize("seed", range(6))
def test_damped_refinement_is_linear_and_its_adjoint_is_exact(method, seed):
    rng = np.random.default_rng(seed)
    sparse = grids.rings([0.4, 1.3, 2.0], [3, 7, 5], phi0=0.2, weights=[1.0, 0.6, 0.9])
    grid = {"sampling": sparse} if seed % 2 else {"sampling": "healpix", "nside": 2}
    plan = numbasht.Plan(12, seed - 2, method=method, **grid)
    assert refinement_step(plan._problem, 3) < 0.5
    (f, g), flm = noise(rng, (2, *plan.grid.shape)), noise(rng, (12, 23))
    assert (
        error(plan.forward(f + 3j * g, iter=3), plan.forward(f, iter=3) + 3j * plan.forward(g, iter=3))
        < 1e-13
    )
    products = np.vdot(plan.forward(f, iter=3), flm), np.vdot(f, plan.forward_adjoint(flm, iter=3))
    np.testing.assert_allclose(*products, rtol=1e-12)


def test_the_step_is_the_same_in_every_layout_and_precision(any_method, rng):
    grid = grids.rings([0.4, 1.3, 2.0], [3, 7, 5], weights=[1.0, 0.6, 0.9])
    f = noise(rng, grid.shape, real=True)
    expected = numbasht.Plan(6, sampling=grid, method="cpu").forward(f, iter=2).T[5:][np.triu_indices(6)]
    plan = numbasht.Plan(6, sampling=grid, method=any_method, layout="packed", precision="single")
    assert error(plan.forward(f, iter=2), expected) < 1e-5


def test_the_wigner_transform_is_damped_too(method, rng):
    options = {"nside": 2, "sampling": "healpix", "method": method}
    f = noise(rng, (3, 48))
    fits = [wigner.inverse(wigner.forward(f, 12, 2, iter=k, **options), 12, 2, **options) for k in range(4)]
    residuals = [error(fit, f) for fit in fits]
    assert residuals == sorted(residuals, reverse=True)


@pytest.mark.parametrize(("outlier", "step"), [(1.0, 1.0), (1.9, 1.0), (2.02, 0.74), (300.0, 0.005)])
def test_lanczos_finds_one_eigenvalue_among_many(outlier, step):
    eigenvalues = np.r_[np.linspace(0, 1.7, 100_000), outlier]
    assert damping.measured_step(lambda vector: eigenvalues * vector, eigenvalues.size) == step


def test_lanczos_stops_early_on_a_good_quadrature():
    eigenvalues, products = np.linspace(0.999, 1.001, 100_000), []
    damping.measured_step(lambda vector: products.append(0) or eigenvalues * vector, eigenvalues.size)
    assert len(products) <= 3


@pytest.mark.parametrize("nside", [2, 4, 16])
def test_the_bound_on_healpix_holds_with_ring_weights(nside):
    for L in 4 * nside + 1, 5 * nside, 12 * nside:
        problem = make_problem(L, 0, nside, "healpix", layout="packed", ring_weights=True)
        assert 0.5 < refinement_step(problem, 3) / _measured_step(problem) < 1.1
