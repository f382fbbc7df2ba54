"""`iter` and unweighted fits on HEALPix from a few rings, against whole transforms by ducc0 and healpy."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht import wigner
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.error_rings import alias_shares, error_rings
from numbasht._geometry.problem import make_problem
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT
from numbasht._operators.fitting import dense
from numbasht._operators.fitting.equations import NormalEquations
from numbasht._operators.routes import SphereTables
from numbasht._planner import configure
from numbasht._runtime import selection
from numbasht._runtime.call import checked_call
from numbasht.kernels.legendre.cuda import Blocks
from numbasht.kernels.ring_change.working_rings import cheapest
from tests.helpers import direct_sums, references
from tests.helpers.emulator import CARDS, emulated
from tests.helpers.peers import healpy
from tests.helpers.references import error, noise, random_flm
from tests.helpers.surveys import exact_fit


@pytest.fixture
def always(monkeypatch, empty_cache):
    """Small transforms would keep the grid's own rings."""
    monkeypatch.setattr("numbasht._operators.routes._FEW_RINGS_WORTH", np.inf)


def has_few_rings(tables, banded=False):
    return tables.round_trips(banded)[0].rings.table.aliases_only


def refined_by_ducc0(f, L, spin, mmax, iterations):
    alm, area = 0, 4 * np.pi / f.shape[-1]
    residual = f
    for _ in range(iterations + 1):
        alm = alm + area * references.ducc_adjoint(residual, L, spin, "healpix", mmax)
        residual = f - references.ducc_synthesis(alm, L, spin, "healpix", f.shape[-1:], mmax)
    return alm


def check_against_ducc0(rng, method, nside, L, tolerance=1e-12, **options):
    spin = min(L - 1, int(rng.choice([0, 0, 1, 2, rng.integers(L)])))
    mmax = int(rng.choice([L - 1, L - 1, rng.integers(L)]))
    iterations = int(rng.integers(1, 4))
    plan = numbasht.Plan(L, spin, nside, "healpix", method, layout="packed", mmax=mmax, **options)
    f = noise(rng, (2, *plan._problem.maps.shape), real=True)
    expected = refined_by_ducc0(f[1], L, spin, mmax, iterations)
    assert error(plan.forward(f, iter=iterations)[1], expected) < tolerance
    return has_few_rings(plan._tables)


@direct_sums.needs_extended_precision
@pytest.mark.parametrize("nside", [1, 3, 16, 300, 4096])
@pytest.mark.parametrize("ratio", [0.01, 0.06, 0.3, 2, 3, 3.25])
def test_the_error_rings_give_the_error_of_the_quadrature(nside, ratio):
    L = max(1, int(ratio * nside))
    ring = np.arange(1, 2 * nside + 1).astype(np.longdouble)
    in_cap = np.minimum(ring, nside)
    theta = np.where(
        ring < nside,
        2 * np.arcsin(in_cap / np.sqrt(np.longdouble(6)) / nside),
        np.arccos(np.minimum(1, (4 * nside - 2 * ring) / (3 * nside))),
    )
    weights = 4 * in_cap * direct_sums.PI / (3 * nside**2) * np.where(ring == 2 * nside, 0.5, 1)
    k = 2 * np.linspace(0, L - 1, 25).round().astype(np.longdouble)
    expected = np.cos(np.outer(k, theta)) @ weights - 2 * direct_sums.PI / (1 - k**2)
    nodes, signed_weights = error_rings(nside, L, 1e-13)
    assert len(nodes) < 400
    found = np.cos(np.outer(k, nodes)) @ signed_weights
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12 * weights.max())


@pytest.mark.parametrize("nside", [512, 2048, 8192])
def test_the_error_rings_have_small_weights_at_any_band_limit(nside):
    for L in np.unique(np.geomspace(1, 3.25 * nside, 60).astype(int)).tolist():
        assert abs(error_rings(nside, L, 1e-13)[1]).max() < 2 * np.pi / (3 * nside)


@pytest.mark.parametrize(("nside", "lmax"), [(512, 2), (512, 10), (512, 20), (1024, 30)])
def test_a_few_degrees_of_a_large_map_match_healpy(method, rng, nside, lmax):
    f = rng.normal(size=12 * nside**2)
    assert error(numbasht.healpy.map2alm(f, lmax, method=method), healpy.map2alm(f, lmax)) < 1e-12


def test_a_fit_of_a_few_degrees_to_a_large_map(method, rng):
    plan, alm = numbasht.Plan(11, 0, 512, "healpix", method, layout="packed"), references.random_alm(rng, 11)
    found = plan.solve(references.ducc_synthesis(alm, 11, 0, "healpix", plan.grid.shape), tol=1e-12)
    assert error(found.flm, alm) < 1e-12


@pytest.mark.parametrize("weight", [np.nan, 1e3])
def test_the_whole_grid_serves_if_the_error_rings_would_cost_digits(always, monkeypatch, rng, weight):
    rule = np.ones(1), np.full(1, weight)
    monkeypatch.setattr("numbasht._operators.round_trips.error_rings", lambda *sizes: rule)
    assert not check_against_ducc0(rng, "cpu", 8, 16)


@pytest.mark.parametrize("seed", range(40))
def test_any_small_problem_matches_ducc0(always, method, seed):
    rng = np.random.default_rng(seed)
    nside = int(rng.integers(1, 70))
    L = int(rng.integers(1, 3.25 * nside + 1) if seed % 2 else rng.integers(2 * nside, 3.25 * nside + 1))
    assert check_against_ducc0(rng, method, nside, L)


@pytest.mark.parametrize("seed", range(20))
def test_any_ratio_of_L_to_nside_matches_ducc0(method, seed):
    rng = np.random.default_rng(seed)
    nside = int(rng.integers(260, 700))
    check_against_ducc0(rng, method, nside, int(nside ** rng.uniform()))


@pytest.mark.parametrize("seed", range(20))
def test_problems_large_enough_for_aliases_to_cancel_match_ducc0(always, method, seed):
    rng = np.random.default_rng(seed)
    nside = int(rng.integers(70, 260))
    assert check_against_ducc0(rng, method, nside, int(rng.integers(2 * nside, 3.25 * nside + 1)))


@pytest.mark.parametrize(("nside", "L", "few"), [(12, 30, False), (400, 200, True), (96, 313, False)])
def test_the_planners_own_choices_match_ducc0(method, rng, nside, L, few):
    plan = numbasht.Plan(L, 0, nside, "healpix", method, layout="packed")
    f = noise(rng, 12 * nside**2, real=True)
    assert error(plan.forward(f, iter=1), refined_by_ducc0(f, L, 0, L - 1, 1)) < 1e-12
    assert has_few_rings(plan._tables) == few


@pytest.mark.parametrize("seed", range(6))
def test_both_sides_of_the_highest_band_limit_match_ducc0(always, method, seed):
    is_beyond = bool(seed % 2)
    nside = 8 * (1 + seed)
    L = int(3.25 * nside) + is_beyond
    assert check_against_ducc0(np.random.default_rng(seed), method, nside, L) != is_beyond


@pytest.mark.parametrize(("nside", "L", "spin"), [(40, 86, 0), (64, 158, 1), (128, 345, 2), (256, 751, 30)])
def test_the_belts_aliases_cancel_even_at_the_highest_degrees(always, method, rng, nside, L, spin):
    assert alias_shares(nside, L, 1e-13)[2 * nside] == 0
    plan = numbasht.Plan(L, spin, nside, "healpix", method, layout="packed")
    alm = references.random_alm(rng, L, spin) * (references.degrees_and_orders(L, L - 1)[0] >= L - 2)
    f = plan.inverse(alm)
    assert error(plan.forward(f, iter=1), refined_by_ducc0(f, L, spin, L - 1, 1)) < 2e-13


@pytest.mark.parametrize(
    ("nside", "L", "spin"), [(128, 384, 0), (200, 590, 2), (256, 832, 0), (300, 930, 40), (512, 1536, 0)]
)
def test_the_aliases_of_distant_orders_cancel_where_the_others_do_not(always, method, rng, nside, L, spin):
    assert alias_shares(nside, L, 1e-13).min() == 1
    plan = numbasht.Plan(L, spin, nside, "healpix", method, layout="packed")
    alm = references.random_alm(rng, L, spin) * (references.degrees_and_orders(L, L - 1)[0] >= L - 2)
    f = plan.inverse(alm)
    assert error(plan.forward(f, iter=1), refined_by_ducc0(f, L, spin, L - 1, 1)) < 3e-13
    assert plan._tables.round_trips(False)[0].rings.table.limits.max() < L - 16


@pytest.mark.parametrize(("nside", "L", "spin"), [(83, 167, 0), (101, 203, 1), (135, 288, 0), (420, 1001, 1)])
def test_a_belt_whose_aliases_all_cancel_is_left_out(always, method, rng, nside, L, spin):
    plan = numbasht.Plan(L, spin, nside, "healpix", method, layout="packed")
    f = noise(rng, plan._problem.maps.shape, real=True)
    assert error(plan.forward(f, iter=1), refined_by_ducc0(f, L, spin, L - 1, 1)) < 3e-13
    assert plan._tables.round_trips(False)[0].rings.table.limits.max() < 2 * nside


@pytest.mark.parametrize(("nside", "kept"), [(512, 1023), (1024, 500), (2048, 350)])
def test_the_belt_shrinks_at_healpys_default_once_the_grid_is_fine_enough(nside, kept):
    shares = alias_shares(nside, 3 * nside, 1e-13)
    in_belt = np.count_nonzero(shares[nside : 3 * nside - 1])
    assert in_belt == kept if nside == 512 else in_belt < kept
    np.testing.assert_array_equal(shares, shares[::-1])


def test_healpys_default_call(always, method, rng):
    maps = rng.normal(size=(3, 12 * 64**2))
    assert error(numbasht.healpy.map2alm(maps, method=method), healpy.map2alm(maps)) < 1e-13


@pytest.mark.parametrize("seed", range(4))
def test_single_precision(always, method, seed):
    assert check_against_ducc0(
        np.random.default_rng(seed), method, 50, 75 + 25 * seed, 4e-6, precision="single"
    )


@pytest.mark.parametrize("working_rings", [False, True])
@pytest.mark.parametrize(("spin", "real", "L_lower"), [(0, True, 0), (0, False, 5), (-3, False, 0)])
def test_the_2d_layout_and_the_adjoint(always, monkeypatch, method, rng, working_rings, spin, real, L_lower):
    if working_rings:
        monkeypatch.setattr("numbasht._operators.routes.cheapest", lambda *args: cheapest(*args[:3], np.inf))
    plan = numbasht.Plan(110, spin, 40, "healpix", method, real, L_lower=L_lower)
    f, flm = noise(rng, 12 * 40**2, real), random_flm(rng, 110, spin, real)
    expected = plan.forward(f)
    for _ in range(6):
        expected = expected + plan.forward(f - plan.inverse(expected))
    assert error(plan.forward(f, iter=6), expected) < 1e-13 and has_few_rings(plan._tables)
    np.testing.assert_array_equal(plan.forward(f, iter=6), plan.forward(f, iter=6))
    products = np.vdot(expected, flm), np.vdot(f, plan.forward_adjoint(flm, iter=6))
    np.testing.assert_allclose(*np.real(products), rtol=1e-11)


def test_gradients(always, jax, rng):
    from jax.test_util import check_grads

    plan = numbasht.Plan(22, 2, 8, "healpix", "cpu", layout="packed")
    f = jax.numpy.asarray(noise(rng, (2, 768), real=True))
    check_grads(lambda f: plan.forward(f, iter=2), (f,), order=1, modes=["rev"], rtol=1e-9, eps=1.0)
    assert has_few_rings(plan._tables)


@pytest.mark.parametrize("direction", [FORWARD, FORWARD_ADJOINT])
def test_bands(always, method, rng, direction):
    arguments = {"L": 100, "spin": 1, "nside": 36, "sampling": "healpix"}
    call = checked_call("harmonic", method, direction=direction, iter=2, **arguments)
    array = noise(rng, (2, *call.operator.source.shape))
    assert error(dispatch(replace(call, operator=call.operator.leaner), array), dispatch(call, array)) < 1e-13
    tables = numbasht.Plan(method=method, **arguments)._tables
    assert has_few_rings(tables, banded=True) and len(tables.round_trips(True)) > 1


def test_maps_of_several_spins(always, method, rng):
    options = {"L": 40, "N": 12, "nside": 16, "sampling": "healpix", "method": method}
    first = wigner.forward(f := noise(rng, (23, 12 * 16**2)), **options)
    expected = first + wigner.forward(f - wigner.inverse(first, **options), **options)
    assert error(wigner.forward(f, iter=1, **options), expected) < 1e-13


def test_nan_left_in_the_workspace_is_never_read(always, method, rng):
    plan = numbasht.Plan(280, 0, 100, "healpix", method, layout="packed")
    expected = plan.forward(f := noise(rng, 12 * 100**2, real=True), iter=1)
    assert np.isnan(plan.forward(np.full_like(f, np.nan), iter=1)).any()
    np.testing.assert_array_equal(plan.forward(f, iter=1), expected)


@pytest.fixture
def fits_from_few_rings(always, monkeypatch):
    """Gives a mock that counts such fits. Without the dense matrix, a wrong product would not converge."""
    monkeypatch.setattr(dense, "MOST_UNKNOWNS", 0)
    bind = NormalEquations._bind_few_rings
    with mock.patch.object(NormalEquations, bind.__name__, autospec=True, side_effect=bind) as counter:
        yield counter


@pytest.mark.parametrize("seed", range(12))
def test_an_unweighted_fit_matches_dense_algebra(fits_from_few_rings, monkeypatch, method, seed):
    rng, single = np.random.default_rng(seed), seed % 4 == 3
    nside, spin = int(rng.choice([4, 7, 8])), seed % 3
    L = int(rng.integers(nside, 2.7 * nside))
    prior = rng.uniform(0, 0.1, (2, L) if spin else L) * (np.arange(L) != 2) if seed % 2 else None
    options = {"layout": "packed", "precision": "single" if single else "double"}
    plan = numbasht.Plan(L, spin, nside, "healpix", method, **options)
    f = noise(rng, (3, *plan._problem.maps.shape), real=True)
    solution = plan.solve(f, prior=prior, tol=1e-12)
    expected = exact_fit(L, spin, plan.grid, f[2], 1, np.inf if prior is None else prior)
    assert fits_from_few_rings.called == (prior is not None or 2.4 * nside + 1 >= L)
    assert error(solution.flm[2], expected) < (1e-4 if single else 1e-11)
    monkeypatch.setattr("numbasht._operators.fitting.equations.excess_launches", lambda *args: [])
    assert abs(solution.iterations - plan.solve(f, prior=prior, tol=1e-12).iterations) <= 1


@pytest.mark.parametrize(("spin", "real", "L_lower"), [(0, True, 0), (0, False, 2), (-1, False, 0)])
def test_an_unweighted_fit_in_the_2d_layout(fits_from_few_rings, method, rng, spin, real, L_lower):
    options = {"L": 4, "spin": spin, "nside": 2, "sampling": "healpix", "reality": real, "nest": True}
    flm = random_flm(rng, 4, spin, real) * (np.arange(4) >= L_lower)[:, None]
    f = numbasht.inverse(flm, method="cpu", **options)
    solution = numbasht.Plan(method=method, L_lower=L_lower, **options).solve(f, tol=1e-8)
    assert fits_from_few_rings.called and solution.iterations < 10 and error(solution.flm, flm) < 1e-7


def test_an_unweighted_fit_in_the_emulator(fits_from_few_rings, rng):
    f, options = noise(rng, 48, real=True), {"nside": 2, "sampling": "healpix", "layout": "packed"}
    with emulated():
        found = numbasht.Plan(3, method="cuda", **options).solve(f, tol=1e-8)
    assert fits_from_few_rings.called
    assert error(found.flm, exact_fit(3, 0, numbasht.grids.healpix(2), f)) < 1e-7


def test_an_ill_conditioned_fit_converges_on_the_whole_grid(fits_from_few_rings, method, rng):
    """Near L = 3 nside the smallest eigenvalues could be lost in the few rings' error."""
    plan, alm = numbasht.Plan(72, 0, 24, "healpix", method, layout="packed"), references.random_alm(rng, 72)
    found = plan.solve(references.ducc_synthesis(alm, 72, 0, "healpix", plan.grid.shape), tol=1e-13)
    assert not fits_from_few_rings.called and error(found.flm, alm) < 1e-9


@pytest.mark.parametrize("prior", [None, 100.0])
def test_a_long_fit_in_single_precision_does_not_run_away(method, prior):
    """The expected residual is that of the whole grid's iteration. On the few rings it grew past 1."""
    f = np.random.default_rng(0).standard_normal(12 * 160**2)
    plan = numbasht.Plan(480, 0, 160, "healpix", method, layout="packed", precision="single")
    with pytest.warns(RuntimeWarning, match="did not converge"):
        found = plan.solve(f, prior=prior and np.full(480, prior), maxiter=1500)
    fitted = references.ducc_synthesis(found.flm.astype(complex), 480, 0, "healpix", f.shape)
    np.testing.assert_allclose(np.linalg.norm(f - fitted) / np.linalg.norm(f), 0.502, rtol=2e-3)


@pytest.mark.parametrize(("variances", "few"), [([0.1, 0.5], True), ([0.1, 1e4], False)])
def test_only_a_strong_prior_allows_few_rings_at_a_high_L(fits_from_few_rings, method, rng, variances, few):
    plan, f = numbasht.Plan(18, 0, 6, "healpix", method, layout="packed"), noise(rng, (2, 432), real=True)
    priors = np.outer(variances, np.ones(18))
    found = plan.solve(f, prior=priors, tol=1e-12)
    assert error(found.flm[1], exact_fit(18, 0, plan.grid, f[1], 1, priors[1])) < 1e-10
    assert fits_from_few_rings.called == few


def test_weights_or_holes_need_the_whole_grid(fits_from_few_rings, rng):
    plan, f = numbasht.Plan(8, 0, 4, "healpix", "cpu", layout="packed"), noise(rng, 192, real=True)
    seen = np.arange(192) % 7 > 0
    for found in plan.solve(f, weights=seen), plan.solve(np.where(seen, f, numbasht.healpy.UNSEEN)):
        assert error(found.flm, exact_fit(8, 0, plan.grid, f, seen)) < 1e-9
    assert not fits_from_few_rings.called


def test_the_emulated_kernels_skip_tiles_without_work(always, rng):
    """The first tile has the rings by the equator, where only the highest orders alias."""
    options = {"L": 38, "nside": 18, "sampling": "healpix", "layout": "packed"}
    f = noise(rng, 12 * 18**2, real=True)
    with emulated():
        config = numbasht.Plan(method="cuda", **options).config
        config = replace(config, synthesis=Blocks(16, 1, 2), analysis_of_few=Blocks(4, 1, 2), slabs=2)
        plan = numbasht.Plan(method="cuda", config=config, **options)
        found = plan.forward(f, iter=1)
        assert plan._tables.round_trips(False)[0].rings.lowest_orders_read()[0] > 16
    assert error(found, refined_by_ducc0(f, 38, 0, 37, 1)) < 1e-13


@pytest.mark.parametrize(
    ("L", "nside", "options", "pays"),
    [
        (4096, 2048, {}, True),
        (6144, 2048, {}, True),
        (1536, 512, {}, True),
        (7000, 2048, {}, False),
        (4096, 2048, {"ring_weights": True}, False),
        (96, 32, {}, False),
        (200, 400, {}, True),
        (30, 12, {}, False),
    ],
)
def test_the_planner_takes_them_where_they_save_work(monkeypatch, L, nside, options, pays):
    monkeypatch.setattr("numbasht._geometry.grids.ring_weights", lambda cos, lengths: np.ones_like(cos))
    problem = make_problem(L, 0, nside, "healpix", layout="packed", **options)
    with emulated("H100", run=False) as device:
        config = configure(selection.sizes_of(problem, 1), CARDS["H100"])
        assert has_few_rings(SphereTables(problem, selection.make_backend(device.ordinal, config))) == pays
