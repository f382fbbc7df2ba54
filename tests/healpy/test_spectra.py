"""`numbasht.healpy`'s spectra, filters and simulations, against healpy."""

import tracemalloc

import numpy as np
import pytest

import numbasht.healpy as ours
from tests.helpers.healpy_inputs import LMAX, NPIX, NSIDE, assert_same, random_alms, spectra
from tests.helpers.references import degrees_and_orders

healpy = pytest.importorskip("healpy")


def seeded(function, *args, **options):
    """The result, and the next random number, which shows how many were drawn."""
    np.random.seed(7)  # noqa: NPY002
    return function(*args, **options), np.random.random(1)  # noqa: NPY002


@pytest.mark.parametrize("leading", [(), (1,), (2,), (3,), (4,)])
@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"lmax_out": 5}, {"lmax_out": 99}, {"mmax": 3}, {"lmax": LMAX, "mmax": 0}], ids=str
)
def test_alm2cl(rng, leading, cross, options):
    alms = random_alms(rng, 1 + cross, *leading, mmax=options.get("mmax"))
    assert_same(ours.alm2cl(*alms, **options), healpy.alm2cl(*alms, **options))


def test_alm2cl_on_several_threads(rng):
    alms = random_alms(rng, 3, lmax=400)
    assert_same(ours.alm2cl(alms), healpy.alm2cl(alms))


def test_almxfl_in_several_runs_of_degrees(rng):
    alm, fl = random_alms(rng, lmax=1100, mmax=80), rng.normal(size=1090)
    assert_same(ours.almxfl(alm, fl, 80), healpy.almxfl(alm, fl, 80))


def test_in_place_on_views_that_kernels_cannot_write(rng):
    both = random_alms(rng, 2).T.copy()
    expected = healpy.smoothalm(both[:, 0].copy(), 0.3), both[:, 1].copy()
    ours.smoothalm(both[:, 0], 0.3)
    assert_same(tuple(both.T), expected)


def test_nspec_counts_spectra_and_never_degrees(rng):
    maps, alms = rng.normal(size=(3, NPIX)), random_alms(rng, 3)
    for nspec in 0, 1, 4, 9:
        assert_same(ours.alm2cl(alms, nspec=nspec), healpy.alm2cl(alms, nspec=nspec))
        assert_same(ours.anafast(maps, nspec=nspec), healpy.anafast(maps, nspec=nspec))
    assert_same(ours.alm2cl(alms[0], nspec=1), healpy.alm2cl(alms[0]))
    assert_same(ours.anafast(maps[0], nspec=1), healpy.anafast(maps[0]))


def test_a_few_spectra_of_many_fields_need_no_table_of_all_pairs(rng):
    alms = random_alms(rng, 3000, lmax=2)
    assert_same(ours.alm2cl(alms, nspec=2), healpy.alm2cl(alms[:2], nspec=2))
    tracemalloc.start()
    try:
        ours.alm2cl(alms, nspec=2)
        assert tracemalloc.get_traced_memory()[1] < alms.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("leading", [(), (1,), (3,)])
@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"alm": True, "lmax": 12, "mmax": 5, "iter": 1}, {"pol": False, "gal_cut": 25, "use_weights": True}],
    ids=str,
)
def test_anafast(method, rng, leading, cross, options):
    maps = rng.normal(size=(1 + cross, *leading, NPIX))
    assert_same(ours.anafast(*maps, **options, method=method), healpy.anafast(*maps, **options))


def test_cross_spectra_of_two_resolutions(rng):
    maps = rng.normal(size=NPIX), rng.normal(size=192)
    assert_same(ours.anafast(*maps, lmax=8), healpy.anafast(*maps, lmax=8))


def test_wmap_spectra_match_the_fortran_anafast(method, data_folder):
    from astropy.io import fits

    maps = ours.ma(ours.read_map(data_folder / "wmap_w_iqu.fits", field=(0, 1, 2), dtype=np.float64))
    maps.mask = np.broadcast_to(ours.read_map(data_folder / "wmap_mask.fits") == 0, maps.shape)
    maps[0] -= maps[0].mean()
    table = fits.getdata(data_folder / "wmap_w_cl_fortran.fits")
    expected = np.array([table.field(column) for column in (0, 1, 2, 3, 5, 4)], float)
    assert_same(ours.anafast(maps, lmax=64, method=method), expected, 2e-7)


def test_smoothing_the_masked_wmap_map(method, data_folder):
    maps = ours.read_map(data_folder / "wmap_w_iqu_unseen.fits", field=(0, 1, 2))
    assert_same(ours.smoothing(maps, 0.1, method=method), healpy.smoothing(maps.astype(float), 0.1))


@pytest.mark.parametrize("fl", [np.arange(30.0), [1, 2, 3], np.arange(17) * (1 + 2j), 2.0, np.ones(9, ">f4")])
@pytest.mark.parametrize("mmax", [None, 4])
@pytest.mark.parametrize("inplace", [False, True])
def test_almxfl(rng, fl, mmax, inplace):
    alm = random_alms(rng, mmax=mmax)
    theirs = alm.copy()
    result = ours.almxfl(alm, fl, mmax, inplace)
    assert_same(result, healpy.almxfl(theirs, np.array(fl, complex, ndmin=1), mmax, inplace))
    assert_same(alm, theirs)
    assert (result is alm) == inplace


def test_almxfl_with_a_function_for_each_field(rng):
    alms, fl = random_alms(rng, 2, 3), rng.normal(size=(3, 12))
    expected = [[healpy.almxfl(*pair) for pair in zip(fields, fl, strict=True)] for fields in alms]
    assert_same(ours.almxfl(alms, fl), np.array(expected))


@pytest.mark.parametrize("leading", [(), (1,), (2,), (3,), (4,)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"inplace": False},
        {"fwhm": 0.3},
        {"fwhm": 0.3, "inplace": False, "mmax": 5},
        {"fwhm": 0.3, "sigma": 0.2, "pol": False},
        {"fwhm": 0.3, "beam_window": np.linspace(1, 0, 9)},
    ],
    ids=lambda options: "-".join(options),
)
def test_smoothalm(rng, leading, options):
    alms = random_alms(rng, *leading, mmax=options.get("mmax"))
    theirs = alms.copy()
    result = ours.smoothalm(alms, **options)
    assert_same(result, healpy.smoothalm(theirs, **options))
    assert_same(alms, theirs)
    assert np.shares_memory(result, alms) == options.get("inplace", True)


def test_smoothalm_in_place_on_lists_and_single_precision(rng):
    alms = random_alms(rng, 3).astype(np.complex64)
    expected = healpy.smoothalm(alms.astype(complex), 0.3)
    listed = list(alms.astype(complex))
    assert ours.smoothalm(listed, 0.3) is listed
    assert_same(listed, list(expected))
    assert_same(ours.smoothalm(alms, 0.3), expected)
    assert_same(alms, expected.astype(np.complex64), 1e-7)


def test_the_beam_that_gauss_beam_gives_for_polarisation(rng):
    alms, beam = random_alms(rng, 3), ours.gauss_beam(0.3, LMAX, pol=True)
    assert_same(ours.smoothalm(alms.copy(), beam_window=beam), healpy.smoothalm(alms.copy(), 0.3))
    assert_same(ours.smoothalm(alms[0].copy(), beam_window=beam), healpy.smoothalm(alms[0].copy(), 0.3))


TT, EE, BB, TE, EB, TB = spectra(6)
ONES = np.ones(LMAX + 1)
SPECTRA = {
    "one": TT,
    "one in a list": [TT],
    "floats": TT.tolist(),
    "two fields": spectra(3),
    "four": spectra(4),
    "six": spectra(6),
    "four fields": [TT, EE, BB, TT, *[TB] * 6],
    "ragged": [TT[:9], EE[:5], BB, None],
    "no temperature": [None, EE, BB[:12], None],
    "fully correlated": [ONES, 4 * ONES, 0 * ONES, 2 * ONES],
    "the same, rounded": [TT, 3 * TT, 0 * TT, 1.7321 * TT],
    "negative by rounding": np.r_[-1e-17, TT],
}


def in_order(name, options):
    """The spectra by diagonals, as `SPECTRA` has them, or by rows, as `new=False` takes them."""
    cls = SPECTRA[name]
    if options.get("new") or np.isscalar(cls[0]):
        return cls
    fields = {1: 1, 3: 2, 4: 3, 6: 3, 10: 4}[len(cls)]
    pairs = [(i, i + offset) for offset in range(fields) for i in range(fields - offset)][: len(cls)]
    rows = [cls[pairs.index(pair)] for pair in sorted(pairs)]
    return np.array(rows) if isinstance(cls, np.ndarray) else rows


IMPOSSIBLE = {
    "negative": [TT - 0.2],
    "a negative power": [TT, EE, -BB, TE, EB, TB],
    "too correlated": [TT, EE, BB, 5 * TE, EB, TB],
    "correlated with nothing": [0 * TT, EE, BB, TE],
    "in the other order": [TT, TE, TB, EE, EB, BB],
}


@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_spectra_that_no_sky_has_are_refused_before_any_number_is_drawn(name):
    rng = np.random.default_rng(0)
    for cls in IMPOSSIBLE[name], np.array([IMPOSSIBLE[name]] * 2):
        with pytest.raises(ValueError, match=r"^cls must .* at l=\d"):
            ours.synfast(cls, NSIDE, new=True, rng=rng)
    assert rng.random() == np.random.default_rng(0).random()
    on_device = pytest.importorskip("torch").tensor(np.array(IMPOSSIBLE[name]))
    assert ours.synalm(on_device, new=True, rng=0).isnan().any()


@pytest.mark.parametrize("lmax", [2, 30])
def test_the_measured_spectra_of_any_sky_are_possible(rng, lmax):
    """At the lowest degrees they are singular, as there are fewer orders than fields."""
    alms = np.array([ours.synalm(np.ones(lmax + 1), rng=rng) for _ in range(5)]) * 10.0 ** rng.uniform(
        -6, 6, (5, 1)
    )
    assert np.isfinite(ours.synalm(healpy.alm2cl(alms), new=True, rng=0)).all()


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize(
    "options", [{}, {"new": True}, {"lmax": 25, "new": True}, {"lmax": 6, "mmax": 9}], ids=str
)
def test_synalm_gives_healpys_realisation(name, options):
    cls = in_order(name, options)
    assert_same(seeded(ours.synalm, cls, **options), seeded(healpy.synalm, cls, **options))


def test_fewer_orders_than_degrees():
    """healpy writes past the end of its array here, so this follows the rule that it draws by."""
    l, m = degrees_and_orders(LMAX + 1, 3)
    normals = np.random.RandomState(7).standard_normal((3, 2, l.size))
    white = np.where(m == 0, normals[:, 0], (normals[:, 0] + 1j * normals[:, 1]) / np.sqrt(2))
    factors = np.linalg.cholesky(np.array([[TT, TE, TB], [TE, EE, EB], [TB, EB, BB]]).T)
    expected = np.einsum("nij,jn->in", factors[l], white)
    assert_same(seeded(ours.synalm, spectra(6), mmax=3, new=True)[0], expected)
    maps, _ = seeded(ours.synfast, spectra(6), NSIDE, mmax=3, new=True)
    assert_same(maps, healpy.alm2map(np.ascontiguousarray(expected), NSIDE, LMAX, 3))


@pytest.mark.parametrize("name", ["one", "four", "six", "ragged", "no temperature"])
@pytest.mark.parametrize(
    "options",
    [
        {"nside": NSIDE},
        {"nside": 4, "new": True, "alm": True, "fwhm": 0.3},
        {"nside": 3, "new": True, "alm": True, "sigma": 0.1, "pol": False},
        {"nside": 4, "lmax": 20, "alm": True},
    ],
    ids=str,
)
def test_synfast_gives_healpys_realisation(name, options):
    cls = in_order(name, options)
    assert_same(seeded(ours.synfast, cls, **options), seeded(healpy.synfast, cls, **options))


def test_synfast_options_beyond_healpys(method):
    window = np.linspace(1, 0.2, LMAX + 1)
    maps, alms = ours.synfast(TT, NSIDE, alm=True, pixwin=window, rng=3, nest=True, method=method)
    assert_same(alms, healpy.almxfl(ours.synalm(TT, rng=np.random.default_rng(3)), window))
    assert_same(maps, healpy.reorder(healpy.alm2map(alms, NSIDE), r2n=True))


def test_a_generator_leaves_the_global_state_alone():
    expected, _ = seeded(healpy.synalm, spectra(6), new=True)
    result, following = seeded(ours.synalm, spectra(6), new=True, rng=np.random.RandomState(7))
    assert_same(result, expected)
    assert following == seeded(lambda: None)[1]


def test_a_batch_of_realisations_is_that_of_successive_calls():
    models = np.array([spectra(4), 2 * spectra(4)])

    def one_by_one():
        return np.array([[healpy.synfast(cls, NSIDE, new=True) for cls in models] for _ in range(3)])

    assert_same(seeded(ours.synfast, models, NSIDE, new=True, batch=3), seeded(one_by_one))
    assert ours.synfast(TT, NSIDE, batch=(2, 1)).shape == (2, 1, 1, NPIX)
