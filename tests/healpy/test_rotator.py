"""`numbasht.healpy.Rotator` against the class that it extends."""

import inspect
import pickle

import numpy as np
import pytest

import numbasht.healpy as ours
from tests.helpers.healpy_inputs import assert_same
from tests.helpers.references import random_alm
from tests.helpers.scripts import run_script

healpy = pytest.importorskip("healpy")
units = pytest.importorskip("astropy.units")

ROTATIONS = [
    {},
    {"coord": "GE"},
    {"coord": ["C", "G"], "rot": (10, 20, 30), "inv": True},
    {"rot": (10, 180, 0)},
]


@pytest.mark.parametrize("name", ["rotate_alm", "rotate_map_alms"])
def test_signatures_are_healpys_with_keywords_added(name):
    own, theirs = (inspect.signature(getattr(hp.Rotator, name)).parameters.values() for hp in (ours, healpy))
    positional = [(each.name, each.default) for each in own if each.kind != each.KEYWORD_ONLY]
    assert positional == [(each.name, each.default) for each in theirs]


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_coefficients(method, rng, rotation):
    alms, rotator = random_alm(rng, 20, batch=(3,)), ours.Rotator(**rotation)
    expected, before = healpy.Rotator(**rotation).rotate_alm(alms), alms.copy()
    assert_same(rotator.rotate_alm(alms, method=method), expected)
    assert_same(rotator.rotate_alm(alms[0].astype(">c16"), 19, 19), expected[0])
    assert_same(rotator.rotate_alm(list(alms)), list(expected))
    np.testing.assert_array_equal(alms, before)
    assert rotator.rotate_alm(alms, inplace=True, method=method) is None
    assert_same(alms, expected)


def test_a_quantity_keeps_its_unit(rng):
    alm = random_alm(rng, 9) * units.uK
    found = ours.Rotator(coord="GC").rotate_alm(alm)
    assert_same(found.to_value("uK"), healpy.Rotator(coord="GC").rotate_alm(alm.value))


@pytest.mark.parametrize("options", [{}, {"lmax": 48}, {"use_pixel_weights": False, "lmax": 40}])
def test_maps(data_folder, method, options):
    sky = healpy.read_map(data_folder / "wmap_w_iqu_unseen.fits", (0, 1, 2))
    rotator = ours.Rotator(coord="GC")
    for maps in sky[0], sky:
        expected = healpy.Rotator(coord="GC").rotate_map_alms(maps, datapath=str(data_folder), **options)
        assert_same(rotator.rotate_map_alms(maps, method=method, **options), expected, 1e-11)
    nested = rotator.rotate_map_alms(healpy.reorder(sky, r2n=True), nest=True, **options)
    assert_same(healpy.reorder(nested, n2r=True), expected, 1e-11)


def test_all_else_is_healpys_and_derived_rotators_keep_the_class():
    from numbasht.healpy.rotator import Rotator, angdist

    assert (Rotator, angdist, ours.rotator.Rotator) == (ours.Rotator, healpy.rotator.angdist, ours.Rotator)
    own, theirs, other = (
        Rotator(rot=(1, 2, 3)),
        healpy.Rotator(rot=(1, 2, 3)),
        healpy.Rotator(rot=(40, 50, 0)),
    )
    assert isinstance(own, healpy.Rotator) and own == theirs == own != other
    np.testing.assert_array_equal([own(0.3, 0.4), own.I(1, 2)], [theirs(0.3, 0.4), theirs.I(1, 2)])
    for derive in lambda r: r.get_inverse(), lambda r: r * other, lambda r: other * r:
        assert type(derive(own)) is Rotator
        np.testing.assert_array_equal(derive(own).mat, derive(theirs).mat)
    assert type(other) is healpy.Rotator
    with pytest.raises(TypeError):
        3 * own


def test_its_methods_serve_healpys_own_rotators(rng):
    alm, rotator = random_alm(rng, 9), healpy.Rotator(coord="GC")
    assert_same(ours.Rotator.rotate_alm(rotator, alm), rotator.rotate_alm(alm))


def test_it_may_take_the_place_of_healpys_class(monkeypatch):
    own, older = ours.Rotator(rot=(1, 2, 3)), healpy.Rotator(rot=(40, 50, 0))
    expected = [own * older, older * own, own.get_inverse()]
    for module in healpy, healpy.rotator:
        monkeypatch.setattr(module, "Rotator", ours.Rotator)
    assert [own * older, older * own, own.get_inverse()] == expected


def test_a_pickle_loads_in_a_new_process():
    script = """
        import pickle, sys
        rotator = pickle.loads(bytes.fromhex(sys.argv[1]))
        import numbasht.healpy as hp
        print(type(rotator) is hp.Rotator, rotator == hp.Rotator(coord="GE"))
    """
    assert run_script(script, pickle.dumps(ours.Rotator(coord="GE")).hex()).split() == ["True", "True"]
