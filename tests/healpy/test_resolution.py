"""`harmonic_ud_grade` and `resize_alm` against healpy."""

import numpy as np
import pytest

import numbasht.healpy as ours
from tests.helpers.healpy_inputs import LMAX, NPIX, assert_same, random_alms

healpy = pytest.importorskip("healpy")

BEAM = healpy.gauss_beam(0.05, 99, pol=True)


@pytest.fixture
def tables_at_hand(monkeypatch, data_folder):
    monkeypatch.setattr("astropy.utils.data.get_pkg_data_filename", lambda name, **_: str(data_folder / name))


@pytest.mark.parametrize("fields", [0, slice(1), slice(3)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nside_out": 128, "fwhm_out": None},
        {"nside_out": 32, "fwhm_in": 0.03, "fwhm_out": 0.1, "lmax": 110},
        {"nside_out": 12, "pixwin": False, "use_pixel_weights": False},
        {"pol": False, "use_pixel_weights": False, "use_weights": True, "iter": 1, "fwhm_out": 0.2},
        {"beam_window_in": BEAM, "fwhm_in": 1, "beam_window_out": BEAM**3},
        {"pol": False, "beam_window_in": BEAM[:, 0], "beam_window_out": BEAM**3},
    ],
)
def test_the_wmap_sky(tables_at_hand, data_folder, method, fields, options):
    sky, options = (
        healpy.read_map(data_folder / "wmap_w_iqu_unseen.fits", (0, 1, 2))[fields],
        {"nside_out": 16} | options,
    )
    assert_same(
        ours.harmonic_ud_grade(sky, method=method, **options), healpy.harmonic_ud_grade(sky, **options), 1e-10
    )


@pytest.mark.parametrize(
    "options", [{}, {"lmax": 9, "mmax": 3, "pixwin": False}, {"lmax": 60, "fwhm_out": None}, {"pol": False}]
)
def test_from_coefficients(tables_at_hand, rng, options):
    alms, options = random_alms(rng, 3), options | {"nside_out": 16, "nside_in": 32, "input_type": "alm"}
    for given in alms, alms[0], list(alms):
        assert_same(
            ours.harmonic_ud_grade(given, **options), healpy.harmonic_ud_grade(given, **options), 1e-10
        )


def test_fewer_orders_with_a_beam(rng):
    """healpy misplaces the beam here."""
    sky = rng.normal(size=NPIX)
    alm = healpy.almxfl(healpy.map2alm(sky, 9, 3), healpy.gauss_beam(0.3, 9), 3)
    found = ours.harmonic_ud_grade(sky, 4, None, 9, 3, pixwin=False, fwhm_out=0.3, use_pixel_weights=False)
    assert_same(found, healpy.alm2map(alm, 4, 9, 3))


def test_nested_order_and_dtype(rng):
    sky = rng.normal(size=NPIX)
    expected = healpy.reorder(ours.harmonic_ud_grade(sky, 4), r2n=True).astype("f4")
    assert_same(
        ours.harmonic_ud_grade(healpy.reorder(sky, r2n=True), 4, nest=True, dtype="f4"), expected, 1e-6
    )


PLAIN = {"nside_out": 4, "pixwin": False, "use_pixel_weights": False, "iter": 0}


@pytest.mark.parametrize("lost", [1e-320, 0, -1])
def test_degrees_that_the_beam_has_lost_cannot_be_restored(rng, lost):
    sky, beam = rng.normal(size=NPIX), np.r_[np.ones(9), [lost] * 3]
    with pytest.raises(ValueError, match=r"vanishes at l=9.*pass lmax=8"):
        ours.harmonic_ud_grade(sky, beam_window_in=beam, **PLAIN)
    found = ours.harmonic_ud_grade(sky, beam_window_in=beam, beam_window_out=np.arange(12) < 9, **PLAIN)
    assert_same(found, healpy.harmonic_ud_grade(sky, lmax=8, **PLAIN))


def test_a_beam_that_cannot_be_inspected_gives_nan_where_it_has_lost_a_degree(rng):
    torch = pytest.importorskip("torch")
    sky, beam = torch.tensor(rng.normal(size=NPIX)), torch.tensor(np.r_[np.ones(11), 0])
    assert ours.harmonic_ud_grade(sky, beam_window_in=beam, **PLAIN).isnan().all()


def test_wide_gaussians_cancel_before_they_underflow(rng):
    sky = rng.normal(size=(3, NPIX))
    found = ours.harmonic_ud_grade(sky, fwhm_in=20, fwhm_out=np.hypot(20, 0.5), **PLAIN)
    assert_same(found, healpy.harmonic_ud_grade(sky, fwhm_out=0.5, **PLAIN), 1e-11)


@pytest.mark.parametrize("limits", [(LMAX, 5), (0, 0), (9, 2), (9, 99), (20, 3), (20, 20)])
@pytest.mark.parametrize("dtype", ["c16", "c8", "f8"])
def test_resize_alm(rng, limits, dtype):
    alms = random_alms(rng, 2, mmax=5)
    alms = (alms.real if dtype == "f8" else alms).astype(dtype)
    for given in alms, alms[0], list(alms):
        assert_same(
            found := ours.resize_alm(given, LMAX, 5, *limits), healpy.resize_alm(given, LMAX, 5, *limits), 0
        )
        assert not np.shares_memory(found[0] if isinstance(found, list) else found, alms)
