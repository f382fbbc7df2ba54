"""Rounded, irregular and partial latitudes, and the band limits that reduced and irregular grids hold."""

import pickle
import re

import numpy as np
import pytest

import numbasht
from numbasht import grids
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.rectangular import RULES
from numbasht._geometry.samplings import rectangular
from numbasht._runtime.call import checked_call, from_token
from tests.grids.test_rings import adjoint, synthesis
from tests.helpers.references import error, random_alm

HALF_CELLS = np.r_[-89.5, np.arange(-88, 89, 2), 89.5]  # as in GEOS-Chem
LON = 2.5 * np.arange(144)


def gauss(count):
    return np.degrees(np.arcsin(np.polynomial.legendre.leggauss(count)[0]))


def true_map(alm, L, spin, lat, nlon):
    table = np.radians(90 - lat), np.full(len(lat), nlon), np.zeros(len(lat))
    return synthesis(alm, spin, L, table).reshape(*alm.shape[:-1], len(lat), nlon)


def packed(L, grid, spin=0, **options):
    return numbasht.Plan(L, spin, sampling=grid, layout="packed", **options)


def stated_limit(grid, L, spin=0, **options):
    f = np.zeros((2,) * bool(spin) + grid.shape)
    with pytest.raises(ValueError, match=r"L must be at most \d+ .*Plan\.solve") as caught:
        packed(L, grid, spin).forward(f, **options)
    return int(re.search(r"\d+", str(caught.value))[0])


@pytest.mark.parametrize(
    ("lat", "L"),
    [(HALF_CELLS, 43), (gauss(64).round(2), 64), (gauss(96).round(1), 72)],
    ids=["half cells", "two decimals", "one decimal"],
)
def test_a_constant_comes_back(method, lat, L):
    plan = packed(L, grids.latlon(lat, LON), method=method)
    np.testing.assert_allclose(plan.inverse(plan.forward(np.full(plan.grid.shape, 288.0))), 288, rtol=1e-12)


def test_an_irregular_grid_refuses_what_it_cannot_hold():
    grid = grids.latlon(HALF_CELLS, LON)
    assert stated_limit(grid, 90) == stated_limit(pickle.loads(pickle.dumps(grid)), 47) == 46
    assert stated_limit(grid, 90, iter=3) == 72
    with pytest.raises(ValueError, match=r"at most 46 .* iter converges at this one"):
        numbasht.forward(np.ones(grid.shape), 60, sampling=grid)
    with pytest.raises(ValueError, match="at most 46"):
        numbasht.Plan(60, sampling=grid).forward_adjoint(np.ones((60, 119)))


@pytest.mark.parametrize(
    ("lat", "L", "iterations"),
    [
        (HALF_CELLS, 72, 8),
        (np.delete(np.linspace(-90, 90, 91), 30), 54, 35),
        (np.degrees(np.arcsin((np.arange(180) + 0.5) / 90 - 1)), 26, 45),
    ],
    ids=["half cells", "a missing row", "equal areas"],
)
def test_iter_converges_past_the_exact_weights(rng, lat, L, iterations):
    plan, alm = packed(L, grids.latlon(lat, LON)), random_alm(rng, L)
    assert stated_limit(plan.grid, L) < L
    assert error(plan.forward(true_map(alm, L, 0, lat, 144), iter=iterations), alm) < 1e-9


@pytest.mark.parametrize("seed", range(24))
def test_any_global_latitudes_are_exact_up_to_their_limit(seed):
    rng = np.random.default_rng(seed)
    count, jitter, spin = rng.integers(8, 70), rng.choice([0.03, 0.15, 0.45]), seed % 3
    even = (np.arange(count) + 0.5 + rng.uniform(-jitter, jitter, count)) * 2 / count - 1
    stretched = even + rng.uniform(-0.1, 0.1) * np.sin(np.pi * even)
    lat = 90 * stretched[:: rng.choice([1, -1])]
    grid = grids.latlon(lat, LON)
    L = stated_limit(grid, 72)
    assert count // 4 <= L <= (count + 1) // 2 and grid.weights.min() > 0
    alm = random_alm(rng, L, spin)
    assert error(packed(L, grid, spin).forward(true_map(alm, L, spin, lat, 144)), alm) < 1e-11


def test_lobatto_latitudes_get_all_that_they_allow():
    inner = np.polynomial.legendre.Legendre.basis(23).deriv().roots().real
    assert stated_limit(grids.latlon(np.degrees(np.arcsin(np.r_[-1, inner, 1])), LON), 40) == 23


def test_mirror_images_still_share_their_work():
    assert np.count_nonzero(grids.latlon(HALF_CELLS, LON)._geometry.rings.partners >= 0) == 90


@pytest.mark.parametrize("seed", range(8))
def test_rounded_coordinates_are_their_rule(seed):
    rng = np.random.default_rng(seed)
    for rule in RULES:
        decimals, dtype = rng.integers(1, 5), rng.choice(["f4", "f8"])
        nlat, nlon = rng.integers(8, 400, 2)
        lat = 90 - np.degrees(rectangular(rule, (nlat, 1)).thetas)[:: rng.choice([1, -1])]
        lon = rng.choice([0, -180]) + 360 / nlon * (np.arange(nlon) + rng.choice([0, 0.5]))
        rounded = grids.latlon(lat.round(decimals).astype(dtype), lon.round(decimals).astype(dtype))
        assert rounded == grids.latlon(lat, lon) and f" {rule} " in repr(rounded)


@pytest.mark.parametrize(
    "lat", [np.r_[-89.9, -88:89:2, 89.9], np.arange(-84, 85, 8), gauss(64).round(2) + 0.01]
)
def test_latitudes_that_rounding_cannot_explain_stay_where_they_are(lat):
    np.testing.assert_allclose(90 - np.degrees(grids.latlon(lat, LON).theta[:, 0]), lat, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "bands",
    [
        [(-89, -37, 2), (37, 89, 2)],
        [(-89, -61, 2), (-4.5, 4.5, 1), (61, 89, 2)],
        [(-50, -46, 2), (0, 0, 2), (20, 24, 2), (70, 70, 2)],
        [(-89.5, 10.5, 1), (13.5, 89.5, 1)],
        [(-84, 84, 1)],
        [(-60, 89, 1)],
    ],
    ids=str,
)
@pytest.mark.parametrize("direction", [1, -1])
def test_gaps_keep_no_area(bands, direction):
    lat = np.concatenate([np.arange(first, last + 0.1, step) for first, last, step in bands])
    edges = np.radians([(first - step / 2, last + step / 2) for first, last, step in bands])
    grid = grids.latlon(lat[::direction], LON)
    np.testing.assert_allclose(144 * grid.weights.sum(), 2 * np.pi * np.diff(np.sin(edges)).sum(), rtol=1e-13)
    plan, f = packed(80, grid), np.ones(grid.shape)
    assert error(plan.forward(f), plan.inverse_adjoint(grid.weights * f)) < 1e-14


@pytest.mark.parametrize(
    ("first", "last", "step", "L"), [(-88, 88, 1, 40), (89.5, -89.5, -0.25, 72), (-85, 90, 1, 16)]
)
def test_small_caps_get_exact_weights(rng, first, last, step, L):
    lat = np.arange(first, last + step / 2, step)
    grid, alm = grids.latlon(lat, LON), random_alm(rng, L)
    assert grid.weights.min() > 0
    plan = packed(8, grid)
    np.testing.assert_allclose(plan.inverse(plan.forward(np.full(grid.shape, 288.0))), 288, rtol=1e-11)
    assert error(packed(L, grid).forward(true_map(alm, L, 0, lat, 144)), alm) < 1e-11


@pytest.mark.parametrize(("first", "last", "step", "limit"), [(-88, 88, 1, 54), (90, -85, -1, 20)])
def test_past_the_exact_weights_of_small_caps_only_iter_gives_an_answer(rng, first, last, step, limit):
    lat = np.arange(first, last + step / 2, step)
    grid, L = grids.latlon(lat, LON), limit + 1
    assert stated_limit(grid, L) == limit
    alm = random_alm(rng, L)
    assert error(packed(L, grid).forward(true_map(alm, L, 0, lat, 144), iter=40), alm) < 1e-11


def reduced_table(lengths):
    return np.radians(90 + gauss(len(lengths))), lengths, np.zeros(len(lengths))


@pytest.mark.parametrize("spin", [0, 1, 2, 12])
def test_the_octahedral_grid_states_a_limit_that_it_holds(rng, spin):
    grid, table = grids.octahedral(64), reduced_table(np.r_[20:273:4, 272:19:-4])
    for iterations, lowest, tolerance in (0, 96, 1e-3), (40, 108, 3e-2):
        L = stated_limit(grid, 128, spin, iter=iterations)
        alm = random_alm(rng, L, spin)
        assert lowest <= L or spin > 2
        assert (
            error(packed(L, grid, spin).forward(synthesis(alm, spin, L, table), iter=iterations), alm)
            < tolerance
        )


@pytest.mark.parametrize("N", [48, 320])
def test_a_linear_reduced_grid_holds_its_own_truncation(rng, N):
    """Like ECMWF's classic grids, it has little more than 2 L sin θ pixels on a ring."""
    theta = np.radians(90 + gauss(2 * N))
    lengths = np.minimum(4 * N * np.sin(theta) + 15, 4 * N).astype(int)
    plan, alm = packed(2 * N, grids.reduced_gaussian(lengths)), random_alm(rng, 2 * N)
    assert error(plan.forward(synthesis(alm, 0, 2 * N, reduced_table(lengths))), alm) < 1e-3
    assert stated_limit(plan.grid, 2 * N + 1, iter=3) == 2 * N


def test_few_orders_need_only_short_rings(rng):
    plan, alm = packed(128, grids.octahedral(64), mmax=9), random_alm(rng, 128, mmax=9)
    assert error(plan.forward(plan.inverse(alm)), alm) < 1e-12


def test_the_plain_sum_stays_for_those_who_ask_and_for_saved_programs(rng):
    grid, lengths = grids.octahedral(64), np.r_[20:273:4, 272:19:-4]
    plan, f = packed(128, grid), rng.normal(size=grid.shape)
    expected = adjoint(grid.weights * f, 0, 128, reduced_table(lengths))
    with pytest.raises(ValueError, match=r"inverse_adjoint\(grid\.weights \* f\)"):
        plan.forward(f)
    assert error(plan.inverse_adjoint(grid.weights * f), expected) < 1e-12
    saved = checked_call("harmonic", "cpu", direction=(1, 1, 0), L=128, grid=grid._text, layout="packed")
    assert error(dispatch(from_token(saved.token), f), expected) < 1e-12
