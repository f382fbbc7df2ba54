"""`wiener_filter`, against dense algebra on ducc0's harmonics."""

import numpy as np
import pytest
from scipy.linalg import block_diag

import numbasht
import numbasht.healpy as hp
from numbasht._operators.fitting import dense
from tests.helpers import references, surveys
from tests.helpers.references import error
from tests.operators.test_convergence import assert_standard_normal, whitened

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def spectra(L, correlation=0.6):
    l = np.arange(L)
    tt, ee, bb = np.outer([3e3, 100, 2], (l + 1.0) ** -3 * (l > 1))
    return np.array([tt, ee, bb, correlation * np.cos(l) * np.sqrt(tt * ee)])


def posterior(maps, cls, weights, beams):
    """Return the mean and the covariance of the real unknowns of T, and then of E and B."""
    L, grid = cls.shape[-1], numbasht.grids.healpix(int((maps.shape[-1] // 12) ** 0.5))
    scalar, spin = surveys.unit_coefficients(L, 0), surveys.unit_coefficients(L, 2)
    field, entry, value = (
        np.concatenate(pair) for pair in zip(scalar, (spin[0] + 1, *spin[1:]), strict=True)
    )
    l = references.degrees_and_orders(L)[0][entry]
    by_field = np.array(
        [[cls[0], cls[3], 0 * cls[0]], [cls[3], cls[1], 0 * cls[0]], [0 * cls[0]] * 2 + [cls[2]]]
    )
    signal = by_field[field[:, None], field, l] * ((entry[:, None] == entry) & (value[:, None] == value))
    design = block_diag(surveys.design(L, 0, grid), surveys.design(L, 2, grid)) * beams[l, field]
    # In terms of white unknowns the problem is well posed even where the signal's covariance is singular.
    powers, modes = np.linalg.eigh(signal)
    root, by_row = modes * np.sqrt(powers.clip(0)), np.broadcast_to(weights, maps.shape).ravel() ** 0.5
    basis, triangle = np.linalg.qr(np.vstack([by_row[:, None] * design @ root, np.eye(len(l))]))
    spread = root @ np.linalg.inv(triangle)
    return spread @ (by_row * maps.ravel() @ basis[: maps.size]), spread @ spread.T


def as_alms(x, L):
    return np.concatenate([surveys.packed(x[: L * L], L, 0), surveys.packed(x[L * L :], L, 2)])


def observed(rng, nside, L):
    """Return maps, weights with a wider cut for temperature than for polarisation, and beams."""
    height = np.cos(numbasht.grids.healpix(nside).theta)
    weights = np.array([height > 0.3, height > -0.2, height > -0.2]) * rng.uniform(0.5, 2, (3, height.size))
    beams = np.exp(-np.outer((np.arange(L) / L) ** 2, [1, 2, 2, 1.5]))
    return hp.synfast(spectra(L), nside, new=True, rng=rng) + rng.normal(size=weights.shape), weights, beams


@pytest.mark.parametrize("factorises", [True, False])
def test_i_q_u_with_te_and_a_beam(method, rng, monkeypatch, factorises):
    monkeypatch.setattr(dense, "MOST_UNKNOWNS", 9000 * factorises)
    (maps, weights, beams), cls = observed(rng, 8, 16), spectra(16) * (1e4 if factorises else 10)
    expected = as_alms(posterior(maps, cls, weights, beams)[0], 16)
    found = hp.wiener_filter(
        np.where(weights > 0, maps, np.nan), cls, weights, beam_window=beams, method=method
    )
    assert found.dtype == np.complex128 and error(found, expected) < 1e-5


def test_the_emulated_gpu_and_single_precision(any_method, rng):
    (maps, weights, beams), cls = observed(rng, 1, 3), spectra(3) / 100
    expected = as_alms(posterior(maps, cls, weights, beams)[0], 3)
    found = hp.wiener_filter(
        maps, cls, weights, beam_window=beams, tol=1e-2, method=any_method, precision="single"
    )
    assert found.dtype == np.complex64 and error(found, expected) < 0.1


@pytest.mark.parametrize("slope", [1, 0.37])
def test_a_full_correlation_and_a_batch_with_its_own_spectra(method, rng, slope):
    maps, weights, beams = observed(rng, 3, 6)
    tied = np.ones((4, 6)) * [[1], [slope**2], [1], [slope]]
    cls, skies = np.array([tied, spectra(6)]), np.array([maps, -2 * maps])
    found = hp.wiener_filter(skies, cls, weights, beam_window=beams, tol=1e-10, method=method)
    for alms, sky, each in zip(found, skies, cls, strict=True):
        assert error(alms, as_alms(posterior(sky, each, weights, beams)[0], 6)) < 1e-9


def test_one_map_is_the_plans_fit(method, rng):
    maps, weights, _ = observed(rng, 4, 8)
    order, cl = numbasht.healpy.nest2ring(4, np.arange(192)), spectra(12)[0]
    expected = surveys.exact_fit(8, 0, numbasht.grids.healpix(4), maps[0], 2.0 * (weights[0] > 0), cl[:8])
    holed = np.where(weights[0] > 0, maps[0], hp.UNSEEN)
    assert (
        error(hp.wiener_filter(holed[order], cl, 2, 7, nest=True, tol=1e-10, method=method), expected) < 1e-9
    )
    assert hp.wiener_filter(holed, cl, 2, method=method).shape == (78,)
    alms = hp.wiener_filter(maps, np.ones((4, 2)), weights, method=method)
    assert alms.shape == (3, 3) and alms[0].all() and not alms[1:].any()


def test_constrained_realisations_have_the_posteriors_spread(method, rng):
    (maps, weights, beams), L, count = observed(rng, 2, 4), 4, 2000
    cls = np.outer([1, 0.5, 0.2, 0.6], np.ones(L))
    mean, covariance = posterior(maps, cls, weights / 10, beams)
    skies = np.broadcast_to(maps, (count, 3, 48))
    draws = hp.wiener_filter(skies, cls, weights / 10, beam_window=beams, rng=1, method=method)
    parts = [
        (draws[:, :1], *surveys.unit_coefficients(L, 0)),
        (draws[:, 1:], *surveys.unit_coefficients(L, 2)),
    ]
    unknowns = np.hstack([(alms[:, field, entry] / value).real for alms, field, entry, value in parts])
    assert_standard_normal(whitened(unknowns, mean, np.linalg.inv(covariance)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"maps": np.ones((2, 12))}, "maps must be one map"),
        ({"cls": np.ones(3)}, "cls must be TT, EE, BB and TE"),
        ({"cls": np.ones((6, 3))}, "cls must be TT, EE, BB and TE; got 6"),
        ({"cls": -np.ones((4, 3))}, "cls must be finite, and TT"),
        (
            {"cls": np.outer([1, 1, 1, 2], np.ones(3))},
            r"cls must have TE\*\*2 <= TT \* EE; it is larger at l=2",
        ),
        ({"cls": np.ones((5, 4, 3))}, "cls must broadcast"),
        ({"weights": -1}, "weights must not be negative"),
        ({"weights": np.ones(48)}, "weights must broadcast"),
        ({"beam_window": [1, np.nan, 1]}, "beam_window must be finite"),
        ({"tol": 2}, "tol must"),
    ],
)
def test_wrong_arguments_are_named(runs, changes, words):
    with pytest.raises(ValueError, match=f"^{words}"):
        hp.wiener_filter(**{"maps": np.ones((3, 12)), "cls": np.ones((4, 3)), "weights": 1} | changes)
    assert runs == []
