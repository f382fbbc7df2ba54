"""Rounding errors, against sums in extended precision and against ducc0's own."""

import itertools

import numpy as np
import pytest

import numbasht
from tests.helpers import direct_sums, references
from tests.helpers.direct_sums import Extended, needs_extended_precision
from tests.helpers.references import error, noise, random_alm, random_flm

EXACT_SAMPLINGS = ["mw", "mwss", "dh", "gl"]


def test_the_direct_sums_follow_the_conventions():
    theta = np.array([0.3, 2.0])
    _, spin_1 = direct_sums.harmonics(2, [0], 1, theta)
    *_, spin_2 = direct_sums.harmonics(3, [2], 2, theta)
    assert error(spin_1[:, 0], np.sqrt(3 / (8 * np.pi)) * np.sin(theta)) < 1e-15
    assert error(spin_2[:, 0], np.sqrt(5 / np.pi) * (1 - np.cos(theta)) ** 2 / 8) < 1e-15


@needs_extended_precision
@pytest.mark.parametrize("spin", [0, 1, -2, 5])
@pytest.mark.parametrize(
    ("sampling", "grid"),
    [
        *((sampling, {}) for sampling in EXACT_SAMPLINGS),
        ("healpix", {"nside": 3}),
        ("healpix", {"nside": 8}),
        ("cc", {"shape": (9, 14)}),
        ("f1", {"shape": (30, 41)}),
    ],
)
def test_against_direct_sums(method, rng, sampling, grid, spin):
    L = 19
    plan = numbasht.Plan(L, spin, sampling=sampling, method=method, **grid)
    flm = random_flm(rng, L, spin)
    f = plan.inverse(flm)
    if sampling == "healpix":
        rings = list(direct_sums.healpix_rings(**grid))
    else:
        rings = direct_sums.rectangular_rings(sampling, *f.shape)
    assert error(f.ravel(), direct_sums.synthesis(flm, range(1 - L, L), spin, rings)) < 1e-14
    f = noise(rng, f.shape)
    assert error(plan.inverse_adjoint(f), direct_sums.adjoint_synthesis(f, L, spin, rings)) < 1e-14


@needs_extended_precision
@pytest.mark.parametrize("spin", [0, 2])
def test_polar_rings_at_high_degree(method, rng, spin):
    L, nside, mmax = 4096, 2048, 47  # higher orders are below 1e-20 on these rings
    alm = random_alm(rng, L, spin, mmax)
    maps = numbasht.Plan(L, spin, nside, "healpix", method, layout="packed", mmax=mmax).inverse(alm)

    l, m = references.degrees_and_orders(L, mmax)
    e, b = -alm if spin else (alm, 0)
    flm = np.zeros((L, 2 * mmax + 1), complex)
    flm[l, mmax - m] = (-1.0) ** m * (np.conj(e) + 1j * np.conj(b))
    flm[l, mmax + m] = e + 1j * b
    rings = itertools.islice(direct_sums.healpix_rings(nside), 8)
    expected = direct_sums.synthesis(flm, range(-mmax, mmax + 1), spin, rings)
    polar = maps[..., : expected.size]
    assert error(polar[0] + 1j * polar[1] if spin else polar, expected) < 5e-12


@needs_extended_precision
def test_recurrences_that_start_below_the_smallest_double(method):
    l, m, nside = 2500, 850, 16
    *_, known = direct_sums.harmonics(l + 1, [m], 0, [Extended("0.35")])
    assert abs(known.item() - 1.433536738745) < 1e-12

    degrees, orders = references.degrees_and_orders(l + 1, m)
    alm = np.where((degrees == l) & (orders == m), 0.5 + 0j, 0)
    f = numbasht.Plan(l + 1, 0, nside, "healpix", method, layout="packed", mmax=m).inverse(alm)
    flm = (np.arange(l + 1) == l)[:, None]
    expected = direct_sums.synthesis(flm, [m], 0, direct_sums.healpix_rings(nside)).real
    seventh_ring = slice(84, 112)  # at θ = 0.359, where sin(θ)^m is 1e-386
    assert error(f, expected) < 1e-12
    assert error(f[seventh_ring], expected[seventh_ring]) < 1e-12


def assert_round_trip_is_as_good_as_ducc0s(rng, method, sampling, L, spin):
    alm = random_alm(rng, L, spin)
    plan = numbasht.Plan(L, spin, sampling=sampling, method=method, layout="packed")
    maps = plan.inverse(alm)
    their_maps = references.ducc_synthesis(alm, L, spin, sampling, maps.shape[-2:])
    their_alm = references.ducc_adjoint(their_maps, L, spin, sampling, weighted=True)
    assert error(maps, their_maps) < 1e-14 * L
    assert error(plan.forward(maps), alm) < 2 * error(their_alm, alm)


@pytest.mark.parametrize("sampling", EXACT_SAMPLINGS)
@pytest.mark.parametrize(
    ("L", "spin"), [(64, 0), (64, 1), (64, 20), (256, 0), (256, 2), (256, 20), (1024, 0)]
)
def test_round_trip_error_is_at_most_twice_ducc0s(method, rng, sampling, L, spin):
    assert_round_trip_is_as_good_as_ducc0s(rng, method, sampling, L, spin)


@pytest.mark.gpu
@pytest.mark.parametrize(("sampling", "spin"), [("mw", 0), ("mwss", 2), ("dh", 0), ("gl", 20)])
def test_round_trip_error_at_L_2048(rng, sampling, spin):
    assert_round_trip_is_as_good_as_ducc0s(rng, "cuda", sampling, 2048, spin)


@pytest.fixture
def cupy():
    """With the card's memory returned before and after."""
    module = pytest.importorskip("cupy")
    numbasht.clear_cache()
    module.get_default_memory_pool().free_all_blocks()
    yield module
    module.get_default_memory_pool().free_all_blocks()


@pytest.mark.gpu
@pytest.mark.parametrize(("sampling", "spin"), [("mw", 0), ("mwss", 2), ("dh", 0), ("gl", 2)])
def test_round_trip_at_L_8192(cupy, rng, sampling, spin):
    L = 8192
    if cupy.cuda.Device().mem_info[1] < 38e9:
        pytest.skip("this size needs a card of 40 GB")
    # Noise with a prime period, so that no two orders are alike.
    period, size = 1_000_003, L * (2 * L - 1)
    flm = cupy.tile(cupy.asarray(noise(rng, period)), size // period + 1)[:size].reshape(L, 2 * L - 1)
    lowest_degree = np.maximum(abs(np.arange(1 - L, L)), spin)
    flm *= cupy.asarray(np.arange(L)[:, None]) >= cupy.asarray(lowest_degree)
    plan = numbasht.Plan(L, spin, sampling=sampling, method="cuda")
    back = plan.forward(plan.inverse(flm))
    back -= flm
    wrong, whole = (float((abs(each) ** 2).sum()) for each in (back, flm))
    assert np.sqrt(wrong / whole) < 2e-12


@pytest.mark.gpu
@pytest.mark.parametrize("spin", [0, 2])
def test_nside_2048_against_ducc0(rng, spin):
    L, nside = 4096, 2048
    plan = numbasht.Plan(L, spin, nside, "healpix", "cuda", layout="packed")
    alm = random_alm(rng, L, spin)
    maps = references.ducc_synthesis(alm, L, spin, "healpix", (12 * nside**2,))
    assert error(plan.inverse(alm), maps) < 1e-10
    assert error(plan.forward(maps), references.ducc_adjoint(maps, L, spin, "healpix", weighted=True)) < 1e-10
