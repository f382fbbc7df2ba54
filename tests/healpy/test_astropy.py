"""astropy's units and masks, and NumPy's masks beside them."""

import numpy as np
import pytest

import numbasht.healpy as ours
from tests.helpers.healpy_inputs import LMAX, NPIX, NSIDE, assert_same, random_alms, spectra
from tests.helpers.references import degrees_and_orders

healpy = pytest.importorskip("healpy")
u, table, masked = (pytest.importorskip(f"astropy.{name}") for name in ("units", "table", "utils.masked"))

IN_PLACE = {
    "smoothalm": lambda hp, alm: hp.smoothalm(alm, 0.2),
    "almxfl": lambda hp, alm: hp.almxfl(alm, spectra(1)[0] * u.K, inplace=True),
    "alm2map": lambda hp, alm: hp.alm2map(alm, NSIDE, fwhm=0.2, inplace=True),
    "rotate_alm": lambda hp, alm: hp.rotate_alm(alm, 1, 2, 3),
}
L, M = degrees_and_orders(LMAX + 1, None)


@pytest.fixture
def alm(rng):
    values = random_alms(rng)
    return np.where(M == 0, values.real, values)


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_quantity_changes_in_place_and_keeps_its_unit(alm, name):
    own, theirs = alm * u.uK, alm
    result, expected = IN_PLACE[name](ours, own), IN_PLACE[name](healpy, theirs)
    if name != "rotate_alm":
        assert_same(result, expected)
    assert own.unit == u.uK
    assert_same(own.value, theirs)


def test_angles_are_converted(alm, rng):
    maps, width = rng.normal(size=NPIX), np.radians(10)
    assert_same(ours.smoothing(maps, 600 * u.arcmin), healpy.smoothing(maps, width))
    assert_same(ours.alm2map(alm, NSIDE, sigma=[10] * u.deg), healpy.alm2map(alm, NSIDE, sigma=width))
    assert_same(ours.map2alm(maps, gal_cut=width * u.rad), healpy.map2alm(maps, gal_cut=10))
    expected = alm.copy()
    healpy.rotate_alm(expected, width, 2 * width, 3)
    ours.rotate_alm(alm, 10 * u.deg, 20 * u.deg, 3 * u.rad)
    assert_same(alm, expected)


def test_other_units_are_refused(alm):
    with pytest.raises(TypeError, match=r"fwhm must be an angle or a pure number.* m"):
        ours.smoothalm(alm, 1 * u.m)
    with pytest.raises(TypeError, match=r"nside must be a pure number.* deg"):
        ours.alm2map(alm, 8 * u.deg)


MASKED = {
    "numpy": lambda values, mask: np.ma.array(values, mask=mask),
    "hard": lambda values, mask: np.ma.array(values, mask=mask, hard_mask=True),
    "Table": lambda values, mask: table.MaskedColumn(values, mask=mask, unit="uK"),
    "Masked": lambda values, mask: masked.Masked(values, mask),
    "QTable": lambda values, mask: table.QTable([table.MaskedColumn(values, "T", mask, unit="uK")])["T"],
}


@pytest.mark.parametrize("kind", MASKED)
def test_smoothing_marks_masked_pixels(method, rng, kind):
    maps, mask = rng.normal(size=(3, NPIX)), rng.random((3, NPIX)) < 0.3
    mask[1] = False
    hidden = np.where(mask, ours.UNSEEN, maps)
    given = [MASKED[kind](maps[0], mask[0]), maps[1], MASKED[kind](maps[2], mask[2])]
    assert_same(ours.smoothing(given, 0.2, method=method), healpy.smoothing(healpy.ma(hidden), 0.2))
    result = ours.smoothing(given[0], 0.2, method=method)
    assert_same(result, healpy.smoothing(healpy.ma(hidden[0]), 0.2))
    assert not np.shares_memory(result.mask, given[0].mask)


@pytest.mark.parametrize("kind", MASKED)
@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place_keeps_masked_degrees_and_what_they_hide(alm, kind, name):
    given, theirs = MASKED[kind](alm.copy(), L < 2), alm.copy()
    IN_PLACE[name](ours, given)
    IN_PLACE[name](healpy, theirs)
    np.testing.assert_array_equal(given.mask, L < 2)
    assert_same(np.asarray(given), np.where(L < 2, alm, theirs))


@pytest.mark.parametrize("kind", MASKED)
def test_a_rotation_unmasks_the_entries_that_it_fills(alm, kind):
    given, expected = MASKED[kind](alm.copy(), M == 1), np.where(M == 1, 0, alm)
    ours.rotate_alm(given, 1, 2, 3)
    healpy.rotate_alm(expected, 1, 2, 3)
    assert not given.mask.any()
    assert_same(np.asarray(given), expected)
