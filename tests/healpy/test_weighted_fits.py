"""`map2alm_lsq` with weights, and with holes."""

import numpy as np
import pytest

import numbasht.healpy as ours
from tests.helpers.references import error, random_alm, to_packed
from tests.operators.test_fitting import fit_2d, fit_polarisation, uneven_weights

healpy = pytest.importorskip("healpy")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    "hide",
    [
        lambda sky, mask: np.where(mask, sky, ours.UNSEEN),
        lambda sky, mask: np.ma.MaskedArray(sky, mask == 0),
        lambda sky, mask: [np.ma.MaskedArray(sky, mask == 0)],
    ],
)
def test_a_sky_under_the_wmap_mask(method, rng, data_folder, hide):
    alm, mask = random_alm(rng, 17), healpy.read_map(data_folder / "wmap_mask.fits")
    sky, options = healpy.alm2map(alm, 32), {"method": method}
    for maps, weights in (hide(sky, mask), None), (hide(sky, mask), 1), (sky * mask, mask):
        found, residual, _ = ours.map2alm_lsq(maps, 16, 16, weights=weights, **options)
        assert type(found) is np.ndarray and error(found, alm) < 1e-9 and residual < 1e-10


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("shape", [(108,), (1, 108), (3, 108)])
def test_polarised_noise_against_dense_algebra(method, rng, shape, library):
    maps, weights = rng.normal(size=(3, 108)), uneven_weights(rng, shape)
    each = np.broadcast_to(weights, maps.shape)
    given = pytest.importorskip(library).asarray(np.where(each > 0, maps, np.nan))
    alms, residual, _ = ours.map2alm_lsq(given, 4, 4, tol=1e-13, maxiter=200, weights=weights, method=method)
    t = to_packed(fit_2d(maps[0], each[0], np.inf, 5)[0])
    expected = np.array([t, *fit_polarisation(maps[1:], each[1:], np.inf, 5, 2, "healpix")[0]])
    assert error(np.asarray(alms), expected) < 1e-11
    assert residual == pytest.approx(
        error(each**0.5 * healpy.alm2map(expected, 3), each**0.5 * maps), rel=1e-11
    )


@pytest.mark.parametrize("weights", [np.ones((2, 12)), np.ones(11), [[1], [1], [-1]], np.inf, np.nan, 1j])
def test_wrong_weights_are_named(runs, weights):
    with pytest.raises((ValueError, TypeError), match=r"^weights must"):
        ours.map2alm_lsq(np.ones((3, 12)), 2, 2, weights=weights)
    assert runs == []


def test_a_masked_array_among_tensors_keeps_its_holes(rng):
    maps, masked = rng.normal(size=(2, 48)), np.arange(48) < 5
    given = [np.ma.MaskedArray(maps[0], masked), pytest.importorskip("torch").tensor(maps[1])]
    alms = ours.map2alm_lsq(given, 2, 2, pol=False, tol=1e-13, weights=1)[0]
    assert error(alms[0].numpy(), to_packed(fit_2d(maps[0], 1.0 * ~masked, np.inf, 3)[0])) < 1e-11


def test_a_limit_applies_only_if_it_was_given(method, rng):
    sky = healpy.alm2map(alm := random_alm(rng, 48), 16)
    found, _, iterations = ours.map2alm_lsq(sky, 47, 47, method=method)
    assert iterations > 20 and error(found, alm) < 1e-8
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert ours.map2alm_lsq(sky, 47, 47, maxiter=20, method=method)[2] == 20
