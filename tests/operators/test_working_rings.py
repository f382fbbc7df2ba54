"""The Legendre product on fewer rings than a grid has, with a change of rings after it."""

import numpy as np
import pytest

import numbasht
from numbasht import grids
from numbasht._geometry.problem import make_problem
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import refinement_step
from numbasht._planner import configure
from numbasht._runtime import selection
from numbasht.kernels.ring_change.working_rings import cheapest
from tests.grids.test_rings import adjoint, synthesis
from tests.helpers import direct_sums, references
from tests.helpers.emulator import CARDS, emulated
from tests.helpers.references import degrees_and_orders, error, noise, random_alm, random_flm


@pytest.fixture
def always(monkeypatch):
    """Small transforms would not use them."""
    monkeypatch.setattr("numbasht._operators.routes.cheapest", lambda *args: cheapest(*args[:3], np.inf))


def changes(plan, weighted=False):
    return plan._tables.routes(weighted, False)[0].changer is not None


@pytest.mark.parametrize(
    ("sampling", "spin", "real"),
    [("healpix", 0, True), ("healpix", -3, False), ("mw", 0, True), ("mw", 1, False), ("dh", 2, False)],
)
def test_every_direction_matches_ducc0(always, method, rng, sampling, spin, real):
    L, nside = 150, 75 if sampling == "healpix" else None
    plan = numbasht.Plan(L, spin, nside, sampling, method, real)
    assert changes(plan) and changes(plan, weighted=True)
    flms = random_flm(rng, L, spin, real, batch=(2,))
    maps = plan.inverse(flms)
    assert error(maps[1], references.inverse(flms[1], spin, sampling, maps.shape[1:])) < 1e-13
    f = noise(rng, maps.shape[1:], real)
    assert error(plan.inverse_adjoint(f), references.adjoint(f, L, spin, sampling)) < 1e-13
    expected = references.forward(maps[0], L, spin, sampling, 2) if nside else flms[0]
    assert error(plan.forward(maps[0], iter=2), expected) < 1e-13
    products = np.vdot(plan.forward(f, iter=1), flms[0]), np.vdot(f, plan.forward_adjoint(flms[0], iter=1))
    np.testing.assert_allclose(*np.real(products), rtol=1e-11)


@pytest.mark.parametrize(
    "theta",
    [np.r_[0, np.pi, np.pi / 2, 1, 1, np.pi - 1, np.linspace(3.1, 0.02, 70)], np.linspace(2.0, 2.1, 30)],
    ids=["anywhere", "a southern band"],
)
def test_any_rings_match_ducc0(always, method, rng, theta):
    L, table = 400, (theta, 1 + np.arange(theta.size) // 6, np.full(theta.size, 0.3))
    plan = numbasht.Plan(L, 1, sampling=grids.rings(*table), method=method, layout="packed", mmax=L - 1)
    f = plan.inverse(alm := random_alm(rng, L, 1))
    assert changes(plan) and error(f, synthesis(alm, 1, L, table)) < 1e-12
    assert error(plan.inverse_adjoint(f), adjoint(f, 1, L, table)) < 1e-12
    working = plan._tables.routes(False, False)[0].legendre.table
    assert (working.sin.min() > 0.5) == (theta.min() > 1)


@pytest.mark.parametrize(("card", "sampling", "spin"), [("H100", "healpix", 0), ("T4", "mw", 1)])
def test_the_emulated_kernel_matches_ducc0(always, rng, card, sampling, spin):
    L, nside = 32, 33 if sampling == "healpix" else None
    with emulated(card):
        plan = numbasht.Plan(L, spin, nside, sampling, "cuda", layout="packed", mmax=2)
        f = plan.inverse(alm := random_alm(rng, L, spin, 2))
        found = plan.inverse_adjoint(g := noise(rng, f.shape, real=True))
    assert changes(plan)
    assert error(f, references.ducc_synthesis(alm, L, spin, sampling, f.shape[bool(spin) :], 2)) < 1e-13
    assert error(found, references.ducc_adjoint(g, L, spin, sampling, 2)) < 1e-13


def refined(plan, f, count):
    """Through the pixels."""
    flm = plan.forward(f)
    for _ in range(count):
        flm = flm + refinement_step(plan._problem) * plan.forward(f - plan.inverse(flm))
    return flm


def turned_rings(length):
    theta = np.linspace(0.02, 3.1, 131)
    weights = 2 * np.pi * np.sin(theta) * (theta[1] - theta[0]) / length
    return {"sampling": grids.rings(theta, length, phi0=theta, weights=weights)}


@pytest.mark.filterwarnings("ignore:iter diverges")
@pytest.mark.parametrize(("spin", "real"), [(0, True), (-2, False)])
@pytest.mark.parametrize(
    "grid",
    [{"sampling": "healpix", "nside": 32}, turned_rings(140), turned_rings(100), turned_rings(5)],
    ids=["the poles and the equator alias", "no ring does", "the middle does", "all do"],
)
def test_refinement_stays_on_them(always, method, rng, grid, spin, real):
    plan = numbasht.Plan(65, spin, method=method, reality=real, **grid)
    f = noise(rng, (2, *plan.grid.shape), real)
    assert changes(plan, weighted=True) and error(plan.forward(f, iter=2), refined(plan, f, 2)) < 1e-13


def test_the_emulated_kernel_adds_the_aliased_rings(always, rng):
    options, f = {"layout": "packed", "mmax": 2}, noise(rng, 12 * 33**2, real=True)
    with emulated():
        plan = numbasht.Plan(32, 0, 33, "healpix", "cuda", **options)
        found = plan.forward(f, iter=1)
    expected = refined(numbasht.Plan(32, 0, 33, "healpix", "cpu", **options), f, 1)
    assert changes(plan, weighted=True) and error(found, expected) < 1e-14


@direct_sums.needs_extended_precision
def test_they_cost_no_digits(always, method, rng):
    L, orders, theta = 4096, np.arange(6), np.r_[np.arange(8) * np.pi / 8192, 0.7, 1.5707, 2.9]
    plan = numbasht.Plan(L, sampling=grids.rings(theta, 12), method=method, layout="packed", mmax=orders[-1])
    (l, m), flm = degrees_and_orders(L, orders[-1]), np.zeros((L, len(orders)), complex)
    flm[l, m] = (alm := random_alm(rng, L, mmax=orders[-1])) * np.where(m, 2, 1)
    rings = [(each, np.arange(12) * direct_sums.PI / 6) for each in theta]
    expected = direct_sums.synthesis(flm, orders, 0, rings).real.reshape(-1, 12)
    f = plan.inverse(alm)
    assert (
        changes(plan) and error(f[:8], expected[:8]) < 5e-12 and max(map(error, f[8:], expected[8:])) < 1e-11
    )


def test_nan_stays_in_its_map(always, method, rng):
    plan, alms = numbasht.Plan(64, 0, 32, "healpix", method, layout="packed"), random_alm(rng, 64, batch=(3,))
    clean, alms[1, 70] = plan.inverse(alms), np.nan
    maps = plan.inverse(alms)
    np.testing.assert_array_equal(maps[::2], clean[::2])
    assert np.isfinite(plan.forward(maps)).all(axis=1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("L", "nside", "sampling", "pays"),
    [
        (4096, 2048, "healpix", True),
        (4096, None, "mw", True),
        (4096, None, "dh", True),
        (4096, None, "gl", False),
        (8192, 2048, "healpix", False),
        (128, 64, "healpix", False),
    ],
)
def test_the_planner_takes_them_where_a_grid_has_rings_to_spare(L, nside, sampling, pays):
    problem = make_problem(L, 0, nside, sampling, layout="packed")
    with emulated("H100", run=False) as device:
        config = configure(selection.sizes_of(problem, 1), CARDS["H100"])
        (route,) = SphereTables(problem, selection.make_backend(device.ordinal, config)).routes(False, False)
    assert (route.changer is not None) == pays
