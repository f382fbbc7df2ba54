"""`Plan.solve` on hard problems: it gives dense algebra's answer, or says that it cannot."""

import pickle
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

import numbasht
import numbasht.healpy as hp
from numbasht import grids
from numbasht._frameworks.fitting import running
from numbasht._operators.fitting import dense, least_squares, multilevel
from tests.helpers import references, surveys
from tests.helpers.references import error, noise, random_alm
from tests.helpers.surveys import exact_fit, survey

FEW_PIXELS = 475, 481, 1115  # seeds whose weak prior alone fixes most modes, far below those of the data
NULL_SPACES = 467, 598, 958, 1345, 2827  # seeds in single precision whose rounding blurs a null space

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def packed_plan(L, grid, method, spin=0, **options):
    return numbasht.Plan(L, spin, sampling=grid, method=method, layout="packed", **options)


@pytest.fixture
def without_dense(monkeypatch):
    """So that a problem small enough for dense algebra tests the iteration that large ones get."""
    monkeypatch.setattr(dense, "MOST_UNKNOWNS", 0)


def galactic_cut(nside, method):
    """The CMB's large scales with 30 µK arcmin of noise at nside 16, far below the signal at every degree."""
    plan, rng = packed_plan(2 * nside + 1, grids.healpix(nside), method), np.random.default_rng(0)
    l, seen = np.arange(plan.L), abs(np.cos(plan.grid.theta)) > 0.26
    cl, sigma = 6e3 * (l > 1) / (l * (l + 1) + 1e-9), 0.14 * nside / 16
    sky = plan.inverse(hp.synalm(cl, rng=rng)) + sigma * rng.normal(size=seen.size)
    return plan, sky, seen / sigma**2, cl


@cache
def galactic_cut_filtered(nside):
    plan, sky, weights, cl = galactic_cut(nside, "cpu")
    return exact_fit(plan.L, 0, plan.grid, sky, weights, cl, surveys.symmetry_classes(plan.L))


@pytest.mark.parametrize(("nside", "tol"), [(16, 1e-3), (16, 1e-10), (32, 1e-10)])
def test_a_galactic_cut_at_realistic_noise(method, nside, tol):
    plan, sky, weights, cl = galactic_cut(nside, method)
    solution = plan.solve(sky, weights=weights, prior=cl, tol=tol)
    assert solution.converged and error(solution.flm, galactic_cut_filtered(nside)) < 10 * tol


def test_a_loose_tolerance_is_honest_without_the_factorisation(method, without_dense):
    plan, sky, weights, cl = galactic_cut(16, method)
    assert error(plan.solve(sky, weights=weights, prior=cl, tol=1e-3).flm, galactic_cut_filtered(16)) < 1e-2


def polarised_patch(nside, method):
    """E and lensing's B on a seventh of the sky, with 2 µK arcmin of noise."""
    plan, rng = packed_plan(2 * nside + 1, grids.healpix(nside), method, 2), np.random.default_rng(0)
    l, theta, sigma = np.arange(plan.L), plan.grid.theta, 2 / 55 * nside / 64
    prior = np.array([4e-2 / (1 + (l / 4) ** 4) + 1e-4 + 6e-8 * l**2 / (1 + (l / 100) ** 4), 2e-6 + 0 * l])
    seen = (np.cos(theta) > 0.6) & (np.sin(theta) * np.cos(plan.grid.phi) > -0.3)
    qu = plan.inverse(random_alm(rng, plan.L, 2) * np.sqrt(prior[:, plan.degrees] / 2))
    return plan, qu + sigma * rng.normal(size=qu.shape), seen / sigma**2, prior


def test_q_and_u_on_a_patch(method, without_dense):
    plan, qu, weights, prior = polarised_patch(8, method)
    found = plan.solve(qu, weights=weights, prior=prior).flm
    assert error(found, exact_fit(17, 2, plan.grid, qu, weights, prior)) < 1e-9


@pytest.mark.gpu
def test_q_and_u_on_a_patch_too_large_for_dense_algebra():
    """The normal matrix is at least 1 / prior, so a residual from ducc0 bounds the error."""
    plan, qu, weights, prior = polarised_patch(64, "cuda")
    alm, variance = plan.solve(qu, weights=weights, prior=prior).flm, prior[:, plan.degrees]
    misfit = weights * (qu - references.ducc_synthesis(alm, 129, 2, "healpix", plan.grid.shape))
    residual = references.ducc_adjoint(misfit, 129, 2, "healpix") - alm / variance
    assert np.sqrt(2 * prior.max() * np.sum(variance * abs(residual) ** 2)) < 1e-6 * np.linalg.norm(alm)


def test_a_noiseless_field_over_the_oceans(method, rng):
    plan = packed_plan(32, grids.latlon(np.arange(-88, 89, 4), np.arange(0, 360, 4)), method)
    lat, lon = np.broadcast_arrays(90 - np.degrees(plan.grid.theta), np.degrees(plan.grid.phi))
    land = ((abs(lat - 40) < 30) & (lon < 135)) | ((abs(lat) < 34) & (lon < 42)) | (lat < -70)
    land |= ((abs(lat - 44) < 24) & (abs(lon - 260) < 25)) | ((abs(lat + 18) < 26) & (abs(lon - 300) < 14))
    f = plan.inverse(alm := random_alm(rng, 32))
    found = plan.solve(np.ma.MaskedArray(f, land)).flm
    assert error(found, alm) < 3 * error(exact_fit(32, 0, plan.grid, f, ~land), alm) < 1e-6


def test_one_pixel_that_outweighs_all_the_others(method, rng):
    grid, alm, is_heavy = grids.healpix(16), random_alm(rng, 32), np.arange(3072) == 1000
    f = references.ducc_synthesis(alm, 32, 0, "healpix", grid.shape)
    for precision, weight, bound in ("double", 1e24, 1e-6), ("single", 1e12, 1e-3):
        plan = packed_plan(32, grid, method, precision=precision)
        with suppress(numbasht.ConvergenceError):  # Rounding may or may not allow an answer.
            assert error(plan.solve(f, weights=np.where(is_heavy, weight, 1)).flm, alm) < bound
    assert error(packed_plan(32, grid, method).solve(f, weights=np.where(is_heavy, 1e16, 1)).flm, alm) < 1e-6


def test_half_the_sky_far_deeper_in_single_precision(method, rng):
    plan, cl = packed_plan(32, grids.healpix(16), method, precision="single"), (1.0 + np.arange(32)) ** -2
    weights = np.where(plan.grid.theta < np.pi / 2, 1e6, 1)
    f = plan.inverse(hp.synalm(cl, rng=rng)) + rng.normal(size=weights.shape) / weights**0.5
    assert (
        error(plan.solve(f, weights=weights, prior=cl).flm, exact_fit(32, 0, plan.grid, f, weights, cl))
        < 1e-3
    )


@pytest.mark.parametrize("factorises", [True, False])
def test_no_converged_result_is_outside_its_bound(method, monkeypatch, factorises):
    """Random masks, depths, priors, spins, grids, tolerances and precisions. Some fits cannot converge."""
    if not factorises:
        monkeypatch.setattr(dense, "MOST_UNKNOWNS", 0)
        monkeypatch.setattr(least_squares, "MOST_ITERATIONS", 400)
    seeds, converged = [*range(40 * factorises, 40 * factorises + 40), *FEW_PIXELS, *NULL_SPACES], 0
    for seed in seeds:
        options, arguments = surveys.random_fit(seed)
        with suppress(numbasht.ConvergenceError):
            found = numbasht.Plan(**options, method=method, layout="packed").solve(**arguments).flm
            prior = np.inf if arguments["prior"] is None else arguments["prior"]
            geometry = options["L"], options["spin"], options["sampling"]
            expected = exact_fit(*geometry, arguments["f"], arguments["weights"], prior)
            rounding = 1e-3 if options["precision"] == "single" else 1e-6
            assert np.linalg.norm(found - expected) <= max(10 * arguments["tol"], rounding) * np.linalg.norm(
                expected
            ), seed
            converged += 1
    assert converged > (0.8 if factorises else 0.5) * len(seeds)


@pytest.mark.parametrize(
    ("nside", "sky", "b_over_e", "lowest_degree", "most"),
    [
        (64, "galaxy", None, 0, 69),
        (64, "galaxy", None, 2, 69),
        (128, "galaxy", None, 0, 85),
        (64, "patch", None, 0, 111),
        (64, "galaxy", 1, 0, 66),
        (64, "galaxy", 0.01, 0, 130),
        (64, "whole", None, 0, 86),
    ],
)
def test_a_survey_takes_few_iterations(method, rng, nside, sky, b_over_e, lowest_degree, most):
    """A diagonal takes 85 iterations on the whole sky, and 450 to 2500 on the others.

    The prior and the least weight bound the normal matrix, so ducc0's residual bounds the error, if loosely.
    """
    weights, prior = survey(nside, sky, b_over_e)
    L, spin, prior = 2 * nside, 0 if b_over_e is None else 2, prior * (np.arange(2 * nside) >= lowest_degree)
    plan = packed_plan(L, grids.healpix(nside), method, spin)
    f = plan.inverse(random_alm(rng, L, spin) * np.sqrt(prior[..., plan.degrees] / 2))
    solution = plan.solve(f, weights=weights, prior=prior, tol=1e-6)
    assert solution.iterations <= most
    misfit = weights * (f - references.ducc_synthesis(solution.flm, L, spin, "healpix", plan.grid.shape))
    variance = prior[..., plan.degrees]
    residual = references.ducc_adjoint(misfit, L, spin, "healpix") - solution.flm / np.where(
        variance, variance, 1
    )
    bound = variance / (1 + variance * 0.5 * weights.min() * weights.size / (4 * np.pi))
    assert np.sqrt(bound.max() * np.sum(bound * abs(residual) ** 2)) < 1e-4 * np.linalg.norm(solution.flm)


@pytest.mark.parametrize(
    ("spin", "options", "grid"),
    [
        (0, {"reality": True}, grids.healpix(8, nest=True)),
        (0, {"L_lower": 2}, grids.latlon(np.linspace(-90, 90, 19), np.arange(0, 360, 10))),
        (-1, {}, grids.points(np.arccos(np.linspace(-1, 1, 700)), 2.4 * np.arange(700), epsilon=1e-13)),
    ],
)
def test_the_levels_serve_every_layout_and_grid(method, rng, monkeypatch, spin, options, grid):
    plan, prior = (
        numbasht.Plan(16, spin, sampling=grid, method=method, **options),
        1e5 * (1.0 + np.arange(16)) ** -5,
    )
    f, weights = (
        noise(rng, (2, *grid.shape), "reality" in options),
        np.cos(grid.theta) > np.reshape([0.2, -0.1], (2, *[1] * len(grid.shape))),
    )
    monkeypatch.setattr(dense, "MOST_UNKNOWNS", 0)
    solution = plan.solve(f, weights=weights, prior=prior)
    monkeypatch.setattr(multilevel, "SMALLEST_L", 17)
    diagonal = plan.solve(f, weights=weights, prior=prior)
    assert error(solution.flm, diagonal.flm) < 1e-9 and solution.iterations < diagonal.iterations / 2


def test_a_hole_with_no_prior_raises_with_the_last_iterate(method, rng):
    plan, f = packed_plan(20, grids.healpix(10), method), noise(rng, 1200, real=True)
    seen = np.arange(1200) < 300
    with pytest.raises(
        numbasht.ConvergenceError, match=r"wide hole: lower the band limit, give a finite prior"
    ) as caught:
        plan.solve(f, weights=seen)
    solution = pickle.loads(pickle.dumps(caught.value)).solution
    assert isinstance(caught.value, RuntimeError) and not solution.converged
    assert solution.residual == pytest.approx(error(plan.inverse(solution.flm)[seen], f[seen]), rel=1e-9)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert plan.solve(f, weights=seen, maxiter=400).iterations == 400


def test_the_limit_on_the_iterations_raises(method, monkeypatch, without_dense):
    plan, sky, weights, cl = galactic_cut(8, method)
    monkeypatch.setattr(least_squares, "MOST_ITERATIONS", 20)
    with pytest.raises(numbasht.ConvergenceError, match=r"in 20 iterations.*give a larger maxiter"):
        plan.solve(sky, weights=weights, prior=cl)


def test_a_start_changes_the_cost_and_not_the_answer(method, rng):
    plan, (weights, prior) = packed_plan(32, grids.healpix(16), method), survey(16, "galaxy")
    f, prior = plan.inverse(hp.synalm(prior, rng=rng)), prior * (np.arange(32) > 1)
    arguments = {"weights": weights, "prior": prior, "tol": 1e-8}
    cold = plan.solve(f, **arguments)
    rough = plan.solve(f, **arguments | {"tol": 1e-4}).flm
    for start, most in (
        (cold.flm, 0.1 * cold.iterations),
        (rough, 0.7 * cold.iterations),
        (noise(rng, 528), 99),
        (1e30, 99),
    ):
        warm = plan.solve(f, start=start, **arguments)
        assert warm.iterations <= most and error(warm.flm, cold.flm) < 1e-7
        assert not warm.flm[plan.degrees < 2].any() and not warm.flm[:32].imag.any()


def test_a_start_does_not_delay_a_map_of_zeros(method, rng):
    solution = packed_plan(8, grids.healpix(4), method).solve(
        np.zeros(192), prior=1, start=random_alm(rng, 8)
    )
    assert solution.iterations == 0 and not solution.flm.any()


def test_a_start_leaves_the_least_norm(method, rng):
    plan, f = packed_plan(6, grids.healpix(1), method), noise(rng, 12, real=True)
    assert error(plan.solve(f, weights=1, start=random_alm(rng, 6)).flm, exact_fit(6, 0, plan.grid, f)) < 1e-9


def whitened(draws, mean, precision):
    """Return draws of real unknowns as standard normal numbers, if they have this mean and precision."""
    return (draws - mean) @ np.linalg.cholesky(precision)


def assert_standard_normal(samples):
    count, size = samples.shape
    assert abs(samples.mean(0)).max() < 4.5 / count**0.5
    assert abs(samples.T @ samples / count - np.eye(size)).max() < 6 / count**0.5


@pytest.mark.parametrize("source", [lambda: 3, lambda: hp.Key(3)], ids=["seed", "Key"])
@pytest.mark.parametrize(("spin", "layout"), [(0, "packed"), (1, "packed"), (0, "real"), (0, "complex")])
def test_constrained_realisations_have_the_posteriors_spread(method, rng, spin, layout, source):
    L, grid, count = 3, grids.healpix(1), 3000
    weights, prior = rng.uniform(0.5, 3, 12) * (np.arange(12) > 4), rng.uniform(0.2, 2, (2, L) if spin else L)
    f = noise(rng, (2, 12) if spin else 12, real=layout != "complex")
    options = {"layout": "packed"} if layout == "packed" else {"reality": layout == "real"}
    plan = numbasht.Plan(L, spin, sampling=grid, method=method, **options)
    draws = plan.solve(
        np.broadcast_to(f, (count, *f.shape)), weights=weights, prior=prior, rng=source(), tol=1e-6
    ).flm
    if layout == "complex":  # The real part is a real field with half the variance.
        draws, f, weights, prior = (draws + references.mirrored(draws)) / 2, f.real, 2 * weights, prior / 2
    draws = draws if layout == "packed" else references.to_packed(draws)

    field, entry, value = surveys.unit_coefficients(L, spin)
    unknowns = (draws.reshape(count, -1, 6)[:, field, entry] / value).real
    design, by_row = surveys.design(L, spin, grid), np.broadcast_to(weights, f.shape).ravel()
    precision = design.T * by_row @ design + np.diag(1 / surveys.variances(prior, L, spin))
    mean = np.linalg.solve(precision, design.T @ (by_row * f.ravel()))
    assert_standard_normal(whitened(unknowns, mean, precision))


def test_a_seed_repeats_and_needs_a_finite_prior(method, rng):
    plan, f = packed_plan(4, grids.healpix(2), method), noise(rng, 48, real=True)
    first, again, other = (plan.solve(f, prior=1, rng=seed) for seed in (0, 0, 1))
    assert np.array_equal(first.flm, again.flm) and error(other.flm, first.flm) > 0.1
    assert first.residual == pytest.approx(error(plan.inverse(first.flm), f), rel=1e-12)
    for prior in None, [1, 1, np.inf, 1]:
        with pytest.raises(ValueError, match=r"^prior must be (given|finite) for a constrained realisation"):
            plan.solve(f, prior=prior, rng=0)


def test_a_slow_fit_shows_a_bar_only_in_a_terminal(rng, monkeypatch, capsys):
    pytest.importorskip("tqdm")
    plan, f = packed_plan(8, grids.healpix(4), "cpu"), noise(rng, 192, real=True)
    monkeypatch.setattr(running, "_QUIET_SECONDS", 0)
    plan.solve(f)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    plan.solve(f, progress=False)
    assert capsys.readouterr().err == ""
    plan.solve(f)
    assert "estimated error" in capsys.readouterr().err
