"""Scattered points, against ducc0 and sums in extended precision."""

import astropy.units as u
import ducc0
import numpy as np
import pytest
import xarray
from astropy.table import Column
from hypothesis import given, settings
from hypothesis import strategies as st

import numbasht
from numbasht import grids
from numbasht._runtime import plans
from numbasht.kernels.points.common import RUN
from tests.helpers import direct_sums
from tests.helpers.references import degrees_and_orders, error, noise, random_alm, random_flm


def scattered(rng, count):
    theta, phi = np.arccos(rng.uniform(-1, 1, count)), rng.uniform(0, 2 * np.pi, count)
    theta[:2], phi[2:4] = (0, np.pi), (0, 2 * np.pi)
    return theta, phi


def by_ducc(function, L, spin, theta, phi, **array):
    array = {name: np.atleast_2d(value) for name, value in array.items()}
    result = function(**array, lmax=L - 1, spin=spin, loc=np.c_[theta, phi], epsilon=3e-13)
    return result if spin else result[0]


def exactly(flm, spin, theta, phi):
    rings = [(own, np.array([angle], direct_sums.Extended)) for own, angle in zip(theta, phi, strict=True)]
    return direct_sums.synthesis(flm, range(1 - len(flm), len(flm)), spin, rings)


@pytest.mark.parametrize("method", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(L=st.integers(4, 150), spin=st.integers(0, 3), digits=st.integers(3, 12), count=st.integers(50, 20000))
def test_both_directions_are_within_epsilon_of_ducc0(method, L, spin, digits, count):
    theta, phi = scattered(rng := np.random.default_rng(count), count)
    grid = grids.points(theta, phi, epsilon=(epsilon := 10.0**-digits))
    plan = numbasht.Plan(L, spin, sampling=grid, method=method, layout="packed")
    f = plan.inverse(alm := random_alm(rng, L, spin))
    assert error(f, by_ducc(ducc0.sht.synthesis_general, L, spin, theta, phi, alm=alm)) < epsilon
    back = plan.inverse_adjoint(g := noise(rng, f.shape, real=True))
    assert error(back, by_ducc(ducc0.sht.adjoint_synthesis_general, L, spin, theta, phi, map=g)) < epsilon
    twice = np.where(degrees_and_orders(L)[1], 2, 1)
    assert abs(np.vdot(f, g) - np.vdot(alm, twice * back).real) < 1e-12 * np.linalg.norm(f) * np.linalg.norm(
        g
    )


@direct_sums.needs_extended_precision
@pytest.mark.parametrize("spin", [0, -1, 2])
def test_complex_maps_at_the_least_epsilon(method, rng, spin):
    (theta, phi), flm = scattered(rng, 200), random_flm(rng, 20, spin)
    f = numbasht.evaluate(flm, theta, phi - 7, 20, spin, epsilon=1e-13, method=method)
    assert error(f, exactly(flm, spin, theta, phi - 7)) < 1e-13


def test_a_batch_in_chunks_of_points(any_method, rng, monkeypatch):
    monkeypatch.setattr("numbasht.kernels.points.CHUNK", 4)
    (theta, phi), flm = scattered(rng, 7), random_flm(rng, 3, 1, batch=(2,))
    plan = numbasht.Plan(3, 1, sampling=grids.points(theta, phi, epsilon=1e-6), method=any_method)
    f, g = plan.inverse(flm), noise(rng, (2, 7))
    assert error(f, [exactly(own, 1, theta, phi) for own in flm]) < 1e-6
    assert (numbasht.evaluate(flm, theta, phi, 3, 1, epsilon=1e-6, method=any_method) == f).all()
    np.testing.assert_allclose(np.vdot(f, g), np.vdot(flm, plan.inverse_adjoint(g)), rtol=1e-12)


@pytest.mark.parametrize("spin", [0, 2])
def test_a_clustered_catalogue_repeats_bit_for_bit(method, rng, spin):
    theta, phi = scattered(rng, 9 * RUN + 5)
    for third, centre in enumerate([(1.0, 3.0), (3.13, 6.27)]):
        chosen = slice(10 + third, None, 3)
        theta[chosen], phi[chosen] = (own + rng.uniform(0, 0.01, theta[chosen].size) for own in centre)
    grid, f = grids.points(theta, phi), noise(rng, (2, 2, theta.size), real=True)
    results, before = [], numbasht._threads.num_threads()
    try:
        for threads in 1, 2, 7:
            numbasht.set_num_threads(threads)
            results.append(
                numbasht.Plan(40, spin, sampling=grid, method=method, layout="packed").inverse_adjoint(f)
            )
    finally:
        numbasht.set_num_threads(before)
    assert (results[0] == results[1:]).all()
    last = (-1,) if spin else (-1, -1)
    expected = by_ducc(ducc0.sht.adjoint_synthesis_general, 40, spin, theta, phi, map=f[last])
    assert error(results[0][last], expected) < 1e-10


def test_positions_as_users_hold_them(rng):
    flm, theta, phi = random_flm(rng, 5, real=True), np.float32([0.5, np.pi, 2]), np.array([1, 2, -3])
    expected = exactly(flm, 0, np.minimum(theta.astype(float), np.pi), phi).real
    forms = [(theta, phi), (theta.astype(">f8"), list(phi)), (theta * u.rad, np.degrees(phi) * u.deg)]
    forms += [
        (theta, Column(np.degrees(phi), unit="deg")),
        (theta, xarray.DataArray(np.degrees(phi) * u.deg)),
    ]
    forms += [(Column(theta), xarray.DataArray(np.degrees(phi), attrs={"units": "degrees_east"}))]
    assert numbasht.evaluate(flm, -4e-14, 0, 5) == numbasht.evaluate(flm, 0, 0, 5)
    for own in *forms, (np.repeat(theta, 2)[::2], np.ma.array(phi)):
        assert error(numbasht.evaluate(flm, *own, 5, reality=True), expected) < 1e-10
        assert error(numbasht.inverse(flm, 5, sampling=grids.points(*own), reality=True), expected) < 1e-10
    assert error(numbasht.evaluate(flm, 0.5, 1, 5, reality=True), expected[0]) < 1e-10
    assert numbasht.evaluate(flm.astype("c8"), theta, phi, 5).dtype == np.complex64


def test_a_fit_with_fewer_points_than_unknowns_is_dense_algebra(method, rng):
    (theta, phi), (l, m), f = scattered(rng, 40), np.mgrid[:8, -7:8], noise(rng, 40)
    plan, prior = (
        numbasht.Plan(8, sampling=grids.points(theta, phi, epsilon=1e-13), method=method),
        (1.0 + l) ** -3,
    )
    sph_harm_y = pytest.importorskip("scipy", minversion="1.15").special.sph_harm_y
    harmonics = np.where(abs(m) <= l, sph_harm_y(l, m, theta[:, None, None], phi[:, None, None]), 0).reshape(
        40, -1
    )
    spread = prior.reshape(-1, 1) * harmonics.conj().T
    expected = spread @ np.linalg.solve(harmonics @ spread + np.eye(40) / 100, f)
    assert error(plan.solve(f, weights=100, prior=prior[:, 0]).flm.ravel(), expected) < 1e-8
    expected = spread @ np.linalg.solve(harmonics @ spread + np.eye(40) / 1e14, f)
    assert error(plan.solve(f, weights=1e14, prior=prior[:, 0]).flm.ravel(), expected) < 1e-6


def test_a_new_number_of_points_needs_no_new_tables(method, rng, empty_cache):
    flm = random_flm(rng, 20)
    for count in 9, 30, 5:
        theta, phi = scattered(rng, count)
        assert (
            error(numbasht.evaluate(flm, theta, phi, 20, method=method), exactly(flm, 0, theta, phi)) < 1e-10
        )
    assert len(plans._entries) == 1


def test_no_points_at_all(any_method):
    plan = numbasht.Plan(2, sampling=grids.points([], []), method=any_method)
    assert plan.inverse(np.ones((3, 2, 3))).shape == (3, 0)
    assert not plan.inverse_adjoint(np.ones(0)).any()
    assert numbasht.evaluate(np.ones((2, 3)), [], [], 2, method=any_method).shape == (0,)


@pytest.mark.parametrize(
    ("theta", "phi", "epsilon", "message"),
    [
        ([3.15], [0], 1e-10, "theta must be colatitudes"),
        ([-1e-6], [0], 1e-10, "theta must be colatitudes"),
        ([1, np.nan], [0, 0], 1e-10, "theta must be finite"),
        ([[1], [1, 2]], 0, 1e-10, "theta must be an array or a regular nested list"),
        ([1], [np.inf], 1e-10, "phi must be finite"),
        ([1, 2], [1, 2, 3], 1e-10, r"phi must have theta's shape, \(2,\)"),
        ([1], [0], 1e-14, "epsilon must be from 1e-13 to 1e-3"),
        ([1], [0], np.nan, "epsilon must be from 1e-13 to 1e-3"),
        (np.broadcast_to(1.0, 2**33 + 1), 0.0, 1e-10, "theta must hold at most 8589934592 points"),
    ],
)
def test_bad_points_are_named(runs, theta, phi, epsilon, message):
    with pytest.raises(ValueError, match=message):
        grids.points(theta, phi, epsilon=epsilon)
    with pytest.raises(ValueError, match=message):
        numbasht.evaluate(np.ones((2, 3)), theta, phi, 2, epsilon=epsilon)
    assert runs == []
