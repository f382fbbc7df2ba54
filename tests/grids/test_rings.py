"""Tables of rings, against ducc0 and sums in extended precision."""

import ducc0
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbasht
from numbasht import grids
from tests.helpers import direct_sums
from tests.helpers.peers import healpy
from tests.helpers.references import degrees_and_orders, error, noise, random_alm, random_flm, to_2d

L = 9
# θ, the length, and φ₀.
RINGS = [
    (0.7, 12, 0.3), (np.pi - 1.2, 7, np.pi / 7), (np.pi - 0.7, 12, 0.3), (0.0, 1, 0.0), (1.0, 20, -5.0),
    (np.pi - 1.0, 20, 0.0), (0.4, 5, 2.0), (np.pi - 0.4, 6, 2.0), (1.2, 7, np.pi / 7), (0.7, 12, 0.3),
    (np.pi - 1.5, 19, 100.0),
]  # fmt: skip
TABLE = THETA, LENGTHS, PHI0 = tuple(map(np.array, zip(*RINGS, strict=True)))
WEIGHTS = (0.1 + np.sin(THETA)) / LENGTHS


def by_ducc(function, L, spin, table, **array):
    theta, lengths, phi0 = map(np.asarray, table)
    lengths, starts = lengths.astype(np.uint64), (np.cumsum(lengths) - lengths).astype(np.uint64)
    array = {name: np.atleast_2d(value) for name, value in array.items()}
    result = function(**array, lmax=L - 1, spin=spin, theta=theta, nphi=lengths, phi0=phi0, ringstart=starts)
    return result if spin else result[0]


def synthesis(alm, spin, L=L, table=TABLE):
    return by_ducc(ducc0.sht.synthesis, L, spin, table, alm=alm)


def adjoint(f, spin, L=L, table=TABLE):
    return by_ducc(ducc0.sht.adjoint_synthesis, L, spin, table, map=f)


def test_only_rings_that_are_alike_share_their_work():
    rings = grids.rings(*TABLE, WEIGHTS)._geometry.rings
    assert rings.partners.tolist() == [2, 8, 0, -1, -1, -1, -1, -1, 1, -1, -1]


@pytest.mark.parametrize("spin", [0, 2])
def test_both_directions_and_iterations(any_method, rng, spin):
    plan = numbasht.Plan(L, spin, sampling=grids.rings(*TABLE, WEIGHTS), method=any_method, layout="packed")
    f, weights = plan.inverse(alm := random_alm(rng, L, spin)), np.repeat(WEIGHTS, LENGTHS)
    assert error(f, synthesis(alm, spin)) < 1e-13
    first = adjoint(weights * (f := noise(rng, f.shape, real=True)), spin)
    assert (
        error(plan.forward(f, iter=1), first + adjoint(weights * (f - synthesis(first, spin)), spin)) < 1e-13
    )


def test_a_complex_map(method, rng):
    alms = random_alm(rng, L, batch=(2,))
    real, imaginary = to_2d(alms, L)
    f = numbasht.inverse(real + 1j * imaginary, L, sampling=grids.rings(*TABLE), method=method)
    assert error(f, synthesis(alms[0], 0) + 1j * synthesis(alms[1], 0)) < 1e-13


@st.composite
def tables(draw):
    """Just beside a pole, ducc0 loses digits with spin."""
    theta = st.sampled_from([0.0, np.pi, np.pi / 2, 1.0, np.pi - 1.0]) | st.floats(0.01, 3.13)
    ring = st.tuples(
        theta, st.sampled_from([1, 8]) | st.integers(1, 90), st.sampled_from([0.0]) | st.floats(-7, 7)
    )
    return tuple(zip(*draw(st.lists(ring, min_size=1, max_size=60)), (0.9, 5, 0.1), strict=True))


@pytest.mark.parametrize("method", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(table=tables(), L=st.integers(4, 200), spin=st.integers(0, 3))
def test_any_table_gives_what_ducc0_gives(method, table, L, spin):
    rng = np.random.default_rng(L)
    plan = numbasht.Plan(L, spin, sampling=grids.rings(*table), method=method, layout="packed")
    f = plan.inverse(alm := random_alm(rng, L, spin))
    assert error(f, synthesis(alm, spin, L, table)) < 1e-11
    assert (
        error(plan.inverse_adjoint(f := noise(rng, f.shape, real=True)), adjoint(f, spin, L, table)) < 1e-11
    )


@direct_sums.needs_extended_precision
@pytest.mark.parametrize("spin", [1, 2])
def test_rings_just_beside_the_poles(method, rng, spin):
    theta, flm = [1e-9, 1e-6, np.pi - 1e-5], random_flm(rng, 76, spin)
    rings = [(each, np.arange(5) * direct_sums.PI / 2.5) for each in theta]
    expected = direct_sums.synthesis(flm, range(-75, 76), spin, rings).reshape(3, 5)
    assert (
        error(numbasht.inverse(flm, 76, spin, sampling=grids.rings(theta, 5), method=method), expected)
        < 1e-13
    )


@direct_sums.needs_extended_precision
@pytest.mark.parametrize("others", [[], [1.5707, 1.2]], ids=["alone", "beside the equator"])
def test_a_polar_cap_keeps_its_digits(method, rng, others):
    L, orders, theta = 4096, np.arange(12), np.r_[np.arange(16) * np.pi / 8192, others]
    plan = numbasht.Plan(L, sampling=grids.rings(theta, 24), method=method, layout="packed", mmax=orders[-1])
    (l, m), flm = degrees_and_orders(L, orders[-1]), np.zeros((L, len(orders)), complex)
    flm[l, m] = (alm := random_alm(rng, L, mmax=orders[-1])) * np.where(m, 2, 1)
    rings = [(each, np.arange(24) * direct_sums.PI / 12) for each in theta]
    expected = direct_sums.synthesis(flm, orders, 0, rings).real.reshape(-1, 24)
    f = plan.inverse(alm)
    assert error(f[:16], expected[:16]) < 5e-12 and max(map(error, f[16:], expected[16:]), default=0) < 1e-11


def test_rings_between_the_two_forms_of_the_recurrence_are_skipped(any_method, rng, monkeypatch):
    monkeypatch.setattr("numbasht.kernels.legendre.tables._WORST_LOSS", 0)
    table = [0.01, 1.57, 3.0], [5, 6, 7], [0.0, 0.0, 0.1]
    plan = numbasht.Plan(5, 1, sampling=grids.rings(*table), method=any_method, layout="packed")
    assert len(plan._tables.routes(False, False)[0].legendre.table) > 3
    f = plan.inverse(alm := random_alm(rng, 5, 1))
    assert error(f, synthesis(alm, 1, 5, table)) < 1e-13
    assert error(plan.inverse_adjoint(f), adjoint(f, 1, 5, table)) < 1e-13


@pytest.mark.parametrize("rings", [range(3), range(2, 11), range(14, 0, -3)], ids=str)
def test_some_rings_of_healpix(method, rng, rings):
    starts, lengths = healpy.ringinfo(4, np.array(rings) + 1)[:2]
    pixels = np.concatenate(
        [start + np.arange(length) for start, length in zip(starts, lengths, strict=True)]
    )
    plan = numbasht.Plan(L, sampling=grids.healpix(4, rings=rings), method=method, layout="packed")
    whole = healpy.alm2map(alm := random_alm(rng, L), 4)
    assert error(plan.inverse(alm), whole[pixels]) < 1e-13
    masked = np.where(np.isin(np.arange(192), pixels), whole, 0)
    assert error(plan.forward(whole[pixels]), healpy.map2alm(masked, L - 1, iter=0)) < 1e-13


@pytest.mark.parametrize("spin", [0, 1])
def test_the_octahedral_grid_is_exact_at_cubic_truncation(method, rng, spin):
    N, lengths = 32, np.r_[20:145:4, 144:19:-4]
    theta = np.arccos(-np.polynomial.legendre.leggauss(2 * N)[0])
    f = synthesis(alm := random_alm(rng, N, spin), spin, N, (theta, lengths, 0 * theta))
    assert grids.octahedral(N) == grids.reduced_gaussian(lengths)
    assert (
        error(
            numbasht.Plan(N, spin, sampling=grids.octahedral(N), method=method, layout="packed").forward(f),
            alm,
        )
        < 1e-12
    )


@pytest.mark.parametrize(
    ("make", "arguments", "error", "message"),
    [
        (grids.rings, ([1.0, 3.2], 4), ValueError, "theta must be colatitudes in radians"),
        (grids.rings, ([-0.1], 4), ValueError, "theta must be colatitudes in radians"),
        (grids.rings, ([np.nan], 4), ValueError, "theta must be finite"),
        (grids.rings, ([], 4), ValueError, "theta must have one axis, of 1 to 1048576"),
        (grids.rings, (np.ones(2**20 + 1), 4), ValueError, "theta must have one axis, of 1 to 1048576"),
        (grids.rings, (np.ma.masked_equal([1.0, 2.0], 2), 4), ValueError, "theta must have no masked"),
        (grids.rings, ([1j], 4), TypeError, "theta must hold real numbers"),
        (grids.rings, ([1.0], 0), ValueError, "nphi must be whole numbers"),
        (grids.rings, ([1.0], 2.5), ValueError, "nphi must be whole numbers"),
        (grids.rings, ([1.0, 2.0], [4, 5, 6]), ValueError, "nphi must be one number, or one for each of 2"),
        (grids.rings, ([1.0], 4, np.inf), ValueError, "phi0 must be finite"),
        (grids.rings, ([1.0], 4, 0, -1), ValueError, "weights must not be negative"),
        (grids.rings, ([1.0, 2.0], 4, 0, np.ones((2, 4))), ValueError, "weights must be one number, or"),
        (grids.reduced_gaussian, (8,), ValueError, "nphi must have one axis"),
        (grids.octahedral, (0,), ValueError, "N must be at least 1"),
        (lambda rings: grids.healpix(2, rings=rings), (range(8),), ValueError, r"some of range\(0, 7\)"),
        (lambda rings: grids.healpix(2, rings=rings), ([1],), TypeError, "rings must be a range"),
        (lambda: grids.healpix(2, nest=True, rings=range(2)), (), ValueError, "rings needs RING order"),
        (lambda: grids.healpix(3, nest=True), (), ValueError, "nside a power of 2"),
    ],
)
def test_bad_arguments_are_named(make, arguments, error, message):
    with pytest.raises(error, match=message):
        make(*arguments)


@pytest.mark.parametrize("grid", [grids.rings([1.0], 3), grids.points([1.0, 2.0, 3.0], 0.0)], ids=repr)
def test_forward_with_no_weights_points_to_solve(grid):
    with pytest.raises(ValueError, match=r"use Plan\.solve"):
        numbasht.forward(np.ones(grid.shape), 2, sampling=grid)


def test_a_grid_too_large_for_memory_fails_before_its_table_is_made(monkeypatch):
    monkeypatch.setattr("numbasht.grids._rings.free_host_bytes", lambda: 1 << 36)
    monkeypatch.setattr("numbasht.grids._rings.table", None)
    with pytest.raises(MemoryError, match=f"needs at least {4 * 2**20 * 131073} bytes"):
        grids.rings(np.linspace(0, np.pi, 2**20), 131073)
