import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from numbasht._geometry.samplings import make_grid

EPS = np.finfo(float).eps


def healpix(nside):
    return make_grid("healpix", 1, nside)


@pytest.mark.parametrize("nside", [1, 2, 3, 4, 5, 6, 7, 12, 100, 1023, 2048, 16384])
def test_healpix_rings_match_ducc0(nside):
    rings = pytest.importorskip("ducc0").healpix.Healpix_Base(nside, "RING").sht_info()
    grid = healpix(nside)
    assert_array_equal(grid.lengths, rings["nphi"])
    assert_array_equal(grid.offsets, rings["ringstart"])
    assert_allclose(grid.thetas, rings["theta"], rtol=1e-14)
    assert_allclose(grid.phi0, rings["phi0"], rtol=2 * EPS)


@pytest.mark.parametrize("nside", [1, 2, 3, 5, 6, 16])
def test_healpix_pixel_centres_match_healpy(nside):
    grid = healpix(nside)
    theta, phi = pytest.importorskip("healpy").pix2ang(nside, np.arange(grid.size))
    ring = np.repeat(np.arange(len(grid.rings)), grid.lengths)
    steps = np.arange(grid.size) - grid.offsets[ring] + grid.shifted[ring] / 2
    assert_allclose(grid.thetas[ring], theta, rtol=1e-14)
    assert_allclose(2 * np.pi * steps / grid.lengths[ring], phi, rtol=1e-14)


def test_offsets_pass_the_range_of_int32():
    grid = healpix(16384)
    assert grid.offsets[-1] == 3221225468
    assert grid.size == 3221225472


def test_healpix_sines_keep_their_digits_near_the_poles():
    mp = pytest.importorskip("mpmath")
    nside, rings = 16384, [1, 2, 3, 1000, 16383]
    with mp.workdps(40):
        exact = [float(mp.sin(mp.acos(1 - mp.mpf(i * i) / (3 * nside**2)))) for i in rings]
    assert_allclose(healpix(nside).rings.sin[np.subtract(rings, 1)], exact, rtol=2 * EPS)


@pytest.mark.parametrize("L", [1, 2, 7, 8, 257])
@pytest.mark.parametrize("sampling", ["mw", "mwss", "dh", "gl"])
def test_rectangular_grids_match_ssht(sampling, L):
    theta, phi = pytest.importorskip("pyssht").sample_positions(L, Method=sampling.upper())
    grid = make_grid(sampling, L)
    assert grid.shape == (theta.size, phi.size)
    assert_allclose(grid.thetas, theta, rtol=0, atol=1e-13)
    assert_array_equal(grid.offsets, phi.size * np.arange(theta.size))
    assert (grid.lengths == phi.size).all()
    assert not grid.shifted.any()


@pytest.mark.parametrize("ntheta", [2, 3, 8, 721])
@pytest.mark.parametrize("sampling", ["cc", "f1"])
def test_equiangular_rings_and_weights(sampling, ntheta):
    grid = make_grid(sampling, 1, shape=(ntheta, 4))
    ring = np.arange(ntheta)
    assert_allclose(
        grid.thetas / np.pi, {"cc": ring / (ntheta - 1), "f1": (ring + 0.5) / ntheta}[sampling], rtol=4 * EPS
    )
    expected = pytest.importorskip("ducc0").sht.get_gridweights(sampling.upper(), ntheta)
    assert_allclose(2 * np.pi * grid.circle.sine_weights(ntheta - 1), expected, rtol=0, atol=4e-14 / ntheta)


@pytest.mark.parametrize("L", [5, 6])
@pytest.mark.parametrize("sampling", ["mw", "mwss", "dh", "gl", "healpix"])
def test_rings_are_exact_mirror_images_when_they_say_so(sampling, L):
    rings = make_grid(sampling, L, nside=L).rings
    assert rings.mirrored == (sampling != "mw")
    assert rings.mirrored == np.array_equal([rings.cos, rings.sin], [-rings.cos[::-1], rings.sin[::-1]])
