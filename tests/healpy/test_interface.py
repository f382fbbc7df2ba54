"""`numbasht.healpy` as a module: its names, batches and refusals."""

import inspect
import re
import sys

import numpy as np
import pytest

import numbasht.healpy as ours
from tests.helpers.healpy_inputs import LMAX, NPIX, NSIDE, assert_same, random_alms
from tests.helpers.scripts import run_script

healpy = pytest.importorskip("healpy")

FUNCTIONS = [name for name in ours.__all__ if inspect.isfunction(getattr(ours, name))]


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "wiener_filter"])
def test_signatures_are_healpys_with_keywords_added(name):
    own, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (ours, healpy))
    assert getattr(ours, name).__module__.startswith("numbasht.")
    positional = [(each.name, each.default) for each in own if each.kind != each.KEYWORD_ONLY]
    assert positional == [(each.name, each.default) for each in theirs]


def test_other_names_come_from_healpy():
    from numbasht.healpy import nside2npix

    assert (nside2npix, ours.Alm, ours.UNSEEN) == (healpy.nside2npix, healpy.Alm, healpy.UNSEEN)
    assert ours.__version__ == healpy.__version__
    assert not hasattr(ours, "no_such_name")


def test_sphtfunc_has_the_same_functions():
    from numbasht.healpy.sphtfunc import gauss_beam, map2alm

    assert (gauss_beam, map2alm) == (healpy.gauss_beam, ours.map2alm)
    shared = [name for name in FUNCTIONS if hasattr(healpy.sphtfunc, name)]
    assert [getattr(ours.sphtfunc, name) for name in ours.sphtfunc.__all__] == [
        getattr(ours, name) for name in shared
    ]


WITHOUT_HEALPY = """
import sys
import numpy as np, numbasht
hp = numbasht.healpy
assert not hasattr(hp, "__wrapped__") and "healpy" not in sys.modules
sys.modules["healpy"] = sys.modules["astropy"] = sys.modules["tqdm"] = None
from numbasht.healpy import *
maps = hp.smoothing(hp.synfast(np.ones((4, 9)), 4, new=True, rng=0, pixwin=True), 0.1, use_weights=True)
print(hp.anafast(hp.harmonic_ud_grade(maps, 2), gal_cut=10, nest=True).shape)
for attempt in lambda: hp.read_map, lambda: hp.Rotator, lambda: hp.sphtfunc.Alm:
    try:
        attempt()
    except AttributeError as error:
        print(error)
"""


def test_it_works_without_healpy():
    shape, *messages = run_script(WITHOUT_HEALPY, NUMBASHT_METHOD="cpu").splitlines()
    assert shape == "(6, 6)"
    for name, message in zip(("read_map", "Rotator", "sphtfunc.Alm"), messages, strict=True):
        assert re.match(f"numbasht.healpy.{name} needs healpy.*pip install healpy", message)


@pytest.mark.parametrize(
    "statement",
    ["import healpy; healpy.read_map", "from healpy import nside2npix", "ours.Rotator", "ours.sphtfunc.Alm"],
)
def test_aliasing_the_module_is_an_error_that_names_patch(monkeypatch, statement):
    monkeypatch.setitem(sys.modules, "healpy", ours)
    with pytest.raises(ImportError, match=r"numbasht\.patch\(\)"):
        exec(statement)
    assert ours.map2alm(np.ones(12)).shape == (6,)


def test_nothing_calls_healpys_transforms(monkeypatch, rng):
    """So they may be replaced with numbasht's."""
    rotator, maps = ours.Rotator(coord="GE"), rng.normal(size=NPIX)

    def results():
        coarse = ours.harmonic_ud_grade(rotator.rotate_map_alms(maps), 4)
        return ours.alm2map(rotator.rotate_alm(ours.map2alm(coarse)), 3, pixwin=True)

    expected = results()
    for owner in healpy, healpy.sphtfunc, healpy.Rotator:
        for name in [*FUNCTIONS, "rotate_map_alms"]:
            monkeypatch.setattr(owner, name, None, raising=False)
    np.testing.assert_array_equal(results(), expected)


# The function, whether it takes maps, the numbers of fields to try, and the other arguments.
BATCHED = [
    ("map2alm", True, (1, 3), {"gal_cut": 10}),
    ("map2alm", True, (2,), {"pol": False}),
    ("map2alm_spin", True, (2,), {"spin": 1}),
    ("anafast", True, (1, 3), {}),
    ("smoothing", True, (1, 3), {"fwhm": 0.2}),
    ("alm2map", False, (1, 3), {"nside": NSIDE, "fwhm": 0.2}),
    ("alm2map_spin", False, (2,), {"nside": NSIDE, "spin": 3, "lmax": LMAX}),
    ("alm2map_der1", False, (1,), {"nside": NSIDE}),
    ("harmonic_ud_grade", True, (1, 3), {"nside_out": 4, "pixwin": False, "use_pixel_weights": False}),
    ("resize_alm", False, (1, 2), {"lmax": LMAX, "mmax": LMAX, "lmax_out": 20, "mmax_out": 3}),
    ("alm2cl", False, (1, 2), {}),
    ("smoothalm", False, (1, 3), {"fwhm": 0.2, "inplace": False}),
]


@pytest.mark.parametrize(
    ("name", "takes_maps", "counts", "options"), BATCHED, ids=[row[0] for row in BATCHED]
)
def test_axes_before_the_fields_are_a_batch(rng, name, takes_maps, counts, options):
    for count in counts:
        batch = rng.normal(size=(2, 3, count, NPIX)) if takes_maps else random_alms(rng, 2, 3, count)

        def alone(fields):
            return np.atleast_2d(getattr(healpy, name)(fields if len(fields) > 1 else fields[0], **options))

        expected = np.array([[alone(fields) for fields in row] for row in batch])
        assert_same(getattr(ours, name)(batch, **options), expected)
        assert getattr(ours, name)(batch[:0], **options).shape == expected[:0].shape


def test_a_batch_of_least_squares(rng):
    batch = rng.normal(size=(2, 3, NPIX))
    alms, residuals, _ = ours.map2alm_lsq(batch, 8, 8)
    their_alms, their_residuals, _ = zip(*(healpy.map2alm_lsq(maps, 8, 8) for maps in batch), strict=True)
    assert_same((alms, residuals), (np.array(their_alms), np.array(their_residuals)), 1e-8)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_refinement_is_healpys_while_that_is_stable_and_never_diverges(rng):
    sky = rng.normal(size=NPIX)
    assert_same(ours.map2alm(sky, lmax=28), healpy.map2alm(sky, lmax=28))
    fits = [ours.alm2map(ours.map2alm(sky, lmax=40, iter=count), 8) for count in range(4)]
    assert (np.diff([np.linalg.norm(fit - sky) for fit in fits]) < 0).all()


MAP, ALM, CL = np.ones(NPIX), np.ones(45, complex), np.ones(9)
READ_ONLY = np.broadcast_to(ALM, (3, 45))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ours.map2alm(MAP[1:]), ValueError, r"maps must have 12 \* nside\*\*2 pixels.*767"),
        (lambda: ours.map2alm([]), ValueError, "maps must be an array with at least one field"),
        (lambda: ours.map2alm(1.0), ValueError, "maps must be an array with at least one field"),
        (lambda: ours.map2alm("sky.fits"), TypeError, "maps must hold numbers"),
        (lambda: ours.map2alm([MAP, MAP[1:], MAP]), ValueError, "maps must be an array or a regular"),
        (
            lambda: ours.map2alm([MAP, MAP]),
            ValueError,
            r"maps must hold 1 field, or 3.*\(2, 768\).*pol=False",
        ),
        (lambda: ours.map2alm(MAP, 5, 6), ValueError, "mmax must be at most 5; got 6"),
        (lambda: ours.map2alm(MAP, -1), ValueError, "lmax must be at least 0"),
        (lambda: ours.map2alm(MAP, np.inf), TypeError, "lmax must be an integer"),
        (lambda: ours.map2alm(MAP, [2, 3]), TypeError, "lmax must be an integer"),
        (lambda: ours.map2alm(MAP, iter=1.5), TypeError, "iter must be an integer"),
        (lambda: ours.map2alm(MAP, pol="False"), TypeError, "pol must be True or False"),
        (lambda: ours.map2alm(MAP, pol=np.ones(2)), TypeError, "pol must be True or False"),
        (lambda: ours.map2alm_spin([MAP, MAP], 1.5), TypeError, "spin must be an integer"),
        (lambda: ours.map2alm_spin([MAP] * 3, 1), ValueError, r"maps must have shape \(..., 2, n\)"),
        (lambda: ours.smoothing(MAP, CL), TypeError, "fwhm must be a concrete real number"),
        (lambda: ours.smoothalm([ALM, ALM[1:]]), ValueError, "alms has 44 coefficients"),
        (lambda: ours.smoothalm([[ALM], [ALM, ALM]]), ValueError, "alms must be a list of 1-D arrays"),
        (lambda: ours.alm2map(READ_ONLY, 4, fwhm=1, inplace=True), ValueError, "alms is read-only"),
        (lambda: ours.alm2cl([ALM, ALM], nspec=-1), ValueError, "nspec must be at least 0"),
        (lambda: ours.map2alm(MAP, iter=-1), ValueError, "iter must be at least 0"),
        (lambda: ours.map2alm(MAP, gal_cut=np.nan), ValueError, "gal_cut must be finite"),
        (lambda: ours.map2alm(MAP, method="gpu"), ValueError, "method must be one of"),
        (lambda: ours.map2alm(np.ones(108), nest=True), ValueError, "nest=True needs.*nside=3"),
        (lambda: ours.map2alm(np.ones(108), use_weights=True), ValueError, "use_weights=True needs.*nside=3"),
        (lambda: ours.map2alm(np.ones(108), use_weights=True), NotImplementedError, "use_weights=True needs"),
        (lambda: ours.alm2map(ALM, 32768), NotImplementedError, "nside must be at most 16384"),
        (lambda: ours.alm2map(ALM, 32768), ValueError, "nside must be at most 16384"),
        (lambda: ours.synalm(CL, 70000, 0), NotImplementedError, "lmax must be at most 65535"),
        (
            lambda: ours.anafast(MAP, use_weights=1, use_pixel_weights=1),
            ValueError,
            "use_pixel_weights=False",
        ),
        (lambda: ours.smoothing(MAP, use_pixel_weights=True, datapath=3), TypeError, "datapath must be"),
        (lambda: ours.pixwin(4, datapath=__file__), ValueError, "datapath must be a folder"),
        (lambda: ours.pixwin(0), ValueError, "nside must be at least 1"),
        (lambda: ours.pixwin(4, lmax=-1), ValueError, "lmax must be at least 0"),
        (lambda: ours.resize_alm(ALM, 5, 5, 3, 3), ValueError, "alm has 45 coefficients"),
        (lambda: ours.resize_alm(ALM, 8, 8, -1, 3), ValueError, "lmax_out must be at least 0"),
        (lambda: ours.harmonic_ud_grade(MAP, 0), ValueError, "nside_out must be at least 1"),
        (lambda: ours.harmonic_ud_grade(MAP, 2, lmax=9), ValueError, "lmax must be at most 8.*pixwin=False"),
        (lambda: ours.harmonic_ud_grade(MAP, 2, fwhm_in=-1), ValueError, "fwhm_in must be at least 0"),
        (lambda: ours.harmonic_ud_grade(MAP, 4, beam_window_out=CL), ValueError, "beam_window_out.*lmax=11"),
        (lambda: ours.harmonic_ud_grade([MAP] * 3, 2, beam_window_in=CL), ValueError, "and polarisation"),
        (lambda: ours.harmonic_ud_grade(MAP, 2, dtype="short float"), TypeError, "dtype must be"),
        (lambda: ours.harmonic_ud_grade(MAP, 2, input_type="cl"), ValueError, "input_type must be one of"),
        (lambda: ours.harmonic_ud_grade(ALM, 2, input_type="alm"), ValueError, "nside_in must be given"),
        (lambda: ours.Rotator().rotate_alm(ALM[:17], 8, 1), ValueError, "mmax must equal lmax=8"),
        (lambda: ours.Rotator().rotate_map_alms(MAP, mmax=3), ValueError, "mmax must equal lmax=23"),
        (lambda: ours.map2alm_spin(MAP, 1), ValueError, r"maps must have shape \(..., 2, n\)"),
        (lambda: ours.map2alm_spin([MAP, MAP], -1), ValueError, "spin must be at least 0"),
        (lambda: ours.map2alm_spin([MAP, MAP], 3, 2), ValueError, "spin must be at most lmax=2"),
        (lambda: ours.map2alm_lsq(MAP, 4, 4, maxiter=0), ValueError, "maxiter must be at least 1"),
        (lambda: ours.anafast(MAP, [MAP] * 3), ValueError, "map2 must have the shape of map1"),
        (lambda: ours.anafast(MAP, MAP[:192]), ValueError, "map2 must have the shape of map1"),
        (lambda: ours.alm2map(ALM[1:], 4), ValueError, "alms has 44 coefficients"),
        (lambda: ours.alm2map(ALM, 4, lmax=5), ValueError, "cannot truncate"),
        (lambda: ours.alm2map(ALM, 0), ValueError, "nside must be at least 1"),
        (lambda: ours.alm2map([ALM, ALM], 4), ValueError, "alms must hold 1 field, or 3"),
        (lambda: ours.alm2map(ALM, 4, fwhm="5"), TypeError, "fwhm must be a concrete real number"),
        (lambda: ours.alm2map(ALM, 4, pixwin=[CL] * 3), ValueError, "pixwin must be True, False, or"),
        (lambda: ours.alm2map_der1([ALM, ALM], 4), ValueError, r"alm must have shape \(..., 1, n\)"),
        (lambda: ours.alm2cl(ALM, lmax=5), ValueError, "alms1 has 45 coefficients.*lmax=5"),
        (lambda: ours.alm2cl(ALM, ALM[:36]), ValueError, "alms2 must have the shape of alms1"),
        (lambda: ours.almxfl(ALM, [CL, CL]), ValueError, "fl must be 1-D"),
        (lambda: ours.smoothalm(READ_ONLY, 0.1), ValueError, "alms is read-only.*inplace=False"),
        (lambda: ours.smoothalm(ALM, beam_window=[CL] * 3), ValueError, "beam_window must have shape"),
        (lambda: ours.synalm([CL] * 5), ValueError, "cls must hold 4 spectra.*got 5"),
        (lambda: ours.synalm([None] * 4), ValueError, "cls must hold a spectrum"),
        (lambda: ours.synalm(1.0), ValueError, "cls must be a spectrum"),
        (lambda: ours.synalm(CL + 1j), TypeError, "cls must be real"),
        (lambda: ours.synalm(CL, rng="seed"), TypeError, "rng must be a seed"),
        (lambda: ours.synalm(CL, batch=-1), ValueError, "batch must be at least 0"),
        (lambda: ours.synfast([CL] * 3, 4), ValueError, "unless pol=False; got 2 fields"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
