"""`numbasht.healpy` from maps to coefficients and back, against healpy."""

import numpy as np
import pytest

import numbasht.healpy as ours
from numbasht._geometry.ring_weights import EXACT_DEGREES
from tests.helpers.healpy_inputs import LMAX, NPIX, NSIDE, assert_same, random_alms

healpy = pytest.importorskip("healpy")


@pytest.mark.parametrize("leading", [(), (1,), (3,)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lmax": 11, "iter": 0},
        {"lmax": 2.0 * NSIDE, "mmax": 5, "iter": 1},
        {"mmax": 0},
        {"pol": False},
        {"use_weights": True, "iter": 0},
        {"use_weights": True, "lmax": 16, "mmax": 9},
        {"gal_cut": 17.5},
        {"gal_cut": 30},
        {"gal_cut": -5},
    ],
    ids=str,
)
def test_map2alm(method, rng, leading, options):
    maps = rng.normal(size=(*leading, NPIX))
    assert_same(ours.map2alm(maps, **options, method=method), healpy.map2alm(maps, **options))


@pytest.mark.parametrize(("nside", "fields"), [(1, 2), (3, 4), (6, 3)])
def test_any_nside_and_number_of_scalar_fields(rng, nside, fields):
    maps = rng.normal(size=(fields, 12 * nside**2))
    alms = ours.map2alm(maps, pol=False)
    assert_same(alms, healpy.map2alm(maps, pol=False))
    assert_same(ours.alm2map(alms, nside, pol=False), healpy.alm2map(alms, nside, pol=False))


def test_the_cuda_kernels_with_ring_weights(any_method, rng):
    maps, options = rng.normal(size=(3, 48)), {"lmax": 4, "iter": 1, "use_weights": True}
    assert_same(ours.map2alm(maps, **options, method=any_method), healpy.map2alm(maps, **options))


@pytest.mark.parametrize("nside", [nside for nside in EXACT_DEGREES if nside <= 512])
def test_ring_weights_are_healpys(rng, nside):
    # Each ring is constant, and the zonal coefficients up to 4 nside fix every ring's weight.
    ring = np.arange(1, 4 * nside)
    sky = np.repeat(rng.normal(size=ring.size), 4 * np.minimum(np.minimum(ring, 4 * nside - ring), nside))
    options = {"lmax": 4 * nside, "mmax": 0, "iter": 0, "use_weights": True}
    assert_same(ours.map2alm(sky, **options), healpy.map2alm(sky, **options), 1e-12 if nside < 128 else 1e-10)


@pytest.mark.parametrize(
    "convert",
    [
        lambda maps: maps.astype("f4"),
        lambda maps: maps.astype(">f4"),
        lambda maps: maps.astype(">f8"),
        lambda maps: (9 * maps).astype("i2"),
        lambda maps: maps > 0,
        np.asfortranarray,
        list,
        tuple,
    ],
)
def test_kinds_of_maps(rng, convert):
    maps = convert(rng.normal(size=(3, NPIX)))
    expected = healpy.map2alm(np.array(maps, float, order="C"))
    assert_same(ours.map2alm(maps), expected)
    assert_same(ours.map2alm(np.array(maps)[0].tolist()), expected[0])
    assert_same(ours.smoothing(maps, 0.2), healpy.smoothing(np.array(maps, float, order="C"), 0.2))


TAKING_MAPS = {
    "map2alm": ours.map2alm,
    "map2alm with pixel weights": lambda sky: ours.map2alm(sky, use_pixel_weights=True),
    "map2alm_spin": lambda sky: ours.map2alm_spin([sky, sky], 1)[0],
    "map2alm_lsq": lambda sky: ours.map2alm_lsq(sky, 2, 2)[0],
    "anafast": ours.anafast,
    "anafast's second map": lambda sky: ours.anafast(sky.real, sky),
    "smoothing": ours.smoothing,
    "harmonic_ud_grade": lambda sky: ours.harmonic_ud_grade(sky, 1),
    "rotate_map_alms": lambda sky: ours.Rotator(coord="GE").rotate_map_alms(sky),
}


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize("name", TAKING_MAPS)
def test_a_complex_map_is_refused_unless_the_host_shows_it_to_be_real(rng, name, library):
    function, asarray = TAKING_MAPS[name], pytest.importorskip(library).asarray
    q, u = rng.normal(size=(2, 48))
    q[0] = ours.UNSEEN
    with pytest.raises(TypeError, match=r"^(m|maps|map[12]|map_in) must .*real"):
        function(asarray(q + 1j * u))
    if library != "jax.numpy":
        np.testing.assert_array_equal(function(asarray(q + 1e-14j * u)), function(asarray(q)), strict=True)


@pytest.mark.parametrize("name", [name for name in TAKING_MAPS if name != "anafast's second map"])
def test_an_xarrays_labels_are_honoured(rng, name):
    xarray, sky, cells = pytest.importorskip("xarray"), rng.normal(size=48), rng.permutation(48)
    shuffled = xarray.DataArray(sky[cells], {"cell": cells})
    np.testing.assert_array_equal(TAKING_MAPS[name](shuffled), TAKING_MAPS[name](sky), strict=True)
    with pytest.raises(ValueError, match="needs nest=True"):
        TAKING_MAPS[name](xarray.DataArray(sky, attrs={"healpix_order": "nest"}))


def test_fields_in_different_units_are_refused(rng):
    units, sky = pytest.importorskip("astropy.units"), rng.normal(size=48)
    with pytest.raises(ValueError, match="maps must be in one unit"):
        ours.map2alm([sky * units.K, sky * units.K, sky * units.mK])
    with pytest.raises(ValueError, match="cls must be in one unit"):
        ours.synalm([np.ones(3) * units.K**2, np.ones(3) * units.mK**2, None], new=True)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("library", ["torch", "pandas", "a file's variable"])
def test_smoothing_marks_every_kind_of_hole(rng, library, as_list):
    sky, holes = rng.normal(size=NPIX), rng.random(NPIX) < 0.2
    if library == "torch":
        torch = pytest.importorskip("torch")
        held = torch.masked.masked_tensor(torch.tensor(sky), torch.tensor(~holes))
    elif library == "pandas":
        held = pytest.importorskip("pandas").Series(sky, dtype="Float64").mask(holes)
    else:
        held = type("Variable", (), {"__array__": lambda *_, **__: np.ma.MaskedArray(sky, holes)})()
    marked = np.where(holes, ours.UNSEEN, sky)
    found = np.asarray(ours.smoothing([held] * 3 if as_list else held, 0.2))
    expected = healpy.smoothing([marked] * 3 if as_list else marked, 0.2)
    assert (found[..., holes] == ours.UNSEEN).all()
    assert_same(found[..., ~holes], expected[..., ~holes])


@pytest.mark.parametrize(
    "hide",
    [
        lambda maps, mask: np.where(mask, ours.UNSEEN, maps),
        lambda maps, mask: np.where(mask, ours.UNSEEN, maps).astype("f4"),
        lambda maps, mask: np.where(mask, ours.UNSEEN * (1 + 2e-6), maps),  # healpy aborts
        lambda maps, mask: healpy.ma(np.where(mask, ours.UNSEEN, maps)),
        np.ma.masked_array,
        lambda maps, mask: list(np.ma.masked_array(maps, mask)),
    ],
)
def test_missing_pixels_count_as_zero(method, rng, hide):
    maps, mask = rng.normal(size=(3, NPIX)).astype("f4").astype(float), rng.random((3, NPIX)) < 0.2
    hidden, zeroed = hide(maps, mask), np.where(mask, 0, maps)
    before = np.array(hidden)
    assert_same(ours.map2alm(hidden, gal_cut=10, method=method), healpy.map2alm(zeroed, gal_cut=10))
    assert_same(ours.map2alm_spin(hidden[1:], 1, method=method), healpy.map2alm_spin(zeroed[1:], 1))
    left_out = ours.map2alm_lsq(maps, 8, 8, weights=~mask, method=method)[0]
    assert_same(ours.map2alm_lsq(hidden, 8, 8, method=method)[0], left_out, 1e-8)
    np.testing.assert_array_equal(np.array(hidden), before)


def test_nan_spreads_unless_it_is_cut(rng):
    sky = rng.normal(size=NPIX)
    expected, sky[NPIX // 2] = healpy.map2alm(sky, gal_cut=20), np.nan
    assert np.isnan(ours.map2alm(sky)).all()
    assert_same(ours.map2alm(sky, gal_cut=20), expected)


@pytest.mark.parametrize("leading", [(), (3,)])
@pytest.mark.parametrize(
    "options", [{}, {"pol": False}, {"fwhm": 0.3}, {"fwhm": 0.3, "sigma": 0.05, "pol": False}], ids=str
)
def test_alm2map(method, rng, leading, options):
    alms = random_alms(rng, *leading)
    before = alms.copy()
    maps = ours.alm2map(alms, NSIDE, **options, method=method)
    np.testing.assert_array_equal(alms, before)
    assert_same(maps, healpy.alm2map(alms, NSIDE, **options))


@pytest.mark.parametrize(
    ("lmax", "mmax", "given"),
    [(40, 40, {}), (9, 3, {"lmax": 9, "mmax": 3}), (9, 9, {"lmax": -1, "mmax": -1}), (9, 9, {"mmax": 20})],
)
def test_the_limits_of_alm2map(rng, lmax, mmax, given):
    alms = random_alms(rng, 3, lmax=lmax, mmax=mmax)
    assert_same(ours.alm2map(alms, 4, **given), healpy.alm2map(alms, 4, lmax, mmax))


def test_alm2map_with_mmax_alone_and_a_beam(rng):
    alms = random_alms(rng, 3, mmax=4)
    padded = np.array(healpy.resize_alm(alms, LMAX, 4, LMAX, LMAX))
    assert_same(ours.alm2map(alms, NSIDE, mmax=4, fwhm=0.2), healpy.alm2map(padded, NSIDE, fwhm=0.2))


@pytest.mark.parametrize("convert", [np.real, lambda a: a.astype("c8"), lambda a: a.astype(">c16"), list])
def test_kinds_of_coefficients(rng, convert):
    alms = convert(random_alms(rng, 3))
    native = np.array(alms, complex)
    assert_same(ours.alm2map(alms, NSIDE), healpy.alm2map(native, NSIDE))
    assert_same(ours.alm2map(alms, NSIDE, fwhm=0.1), healpy.alm2map(native, NSIDE, fwhm=0.1))
    assert_same(ours.alm2cl(alms), healpy.alm2cl(native))


@pytest.mark.parametrize("pol", [True, False])
def test_pixel_windows(rng, pol):
    alms, pair = random_alms(rng, 3), (np.linspace(1, 0.5, 30), np.linspace(0.9, 0.3, 30))
    windowed = np.array([healpy.almxfl(alm, pair[pol and row > 0]) for row, alm in enumerate(alms)])
    expected = healpy.alm2map(windowed, NSIDE, pol=pol, fwhm=0.1)
    assert_same(ours.alm2map(alms, NSIDE, pixwin=pair, pol=pol, fwhm=0.1), expected)
    assert_same(ours.alm2map(alms[0], NSIDE, pixwin=pair[0], fwhm=0.1), expected[0])


def test_alm2map_in_place(rng):
    alms = random_alms(rng, 3)
    theirs = alms.copy()
    options = {"nside": NSIDE, "fwhm": 0.3, "inplace": True}
    assert_same(ours.alm2map(alms, **options), healpy.alm2map(theirs, **options))
    assert_same(alms, theirs)


@pytest.mark.parametrize("spin", [0, 1, 2, 3, 10])
@pytest.mark.parametrize("mmax", [LMAX, 6])
def test_spin_transforms(method, rng, spin, mmax):
    maps, alms = rng.normal(size=(2, NPIX)), random_alms(rng, 2, mmax=mmax)
    options = {"spin": spin, "lmax": LMAX, "mmax": mmax}
    assert_same(ours.map2alm_spin(maps, **options, method=method), healpy.map2alm_spin(maps, **options))
    assert_same(
        ours.alm2map_spin(alms, NSIDE, **options, method=method), healpy.alm2map_spin(alms, NSIDE, **options)
    )


def test_mmax_0_means_what_it_says(rng):
    alms = random_alms(rng, 2, mmax=0)
    padded = healpy.resize_alm(alms, LMAX, 0, LMAX, LMAX)
    assert_same(ours.alm2map_spin(alms, NSIDE, 1, LMAX, 0), healpy.alm2map_spin(padded, NSIDE, 1, LMAX))


@pytest.mark.parametrize("spin", [0, 1, 3])
def test_iter_for_any_spin(rng, spin):
    maps = rng.normal(size=(2, NPIX))
    expected = np.array(healpy.map2alm_spin(maps, spin, LMAX))
    for _ in range(2):
        expected += healpy.map2alm_spin(maps - healpy.alm2map_spin(expected, NSIDE, spin, LMAX), spin, LMAX)
    assert_same(ours.map2alm_spin(maps, spin, LMAX, iter=2), list(expected))


@pytest.mark.parametrize("mmax", [LMAX, 3])
def test_alm2map_der1(method, rng, mmax):
    alm = random_alms(rng, mmax=mmax)
    alm[: LMAX + 1].imag = 0
    expected = healpy.alm2map_der1(alm, NSIDE, LMAX, mmax)
    assert_same(ours.alm2map_der1(alm, NSIDE, LMAX, mmax, method=method), expected)


@pytest.mark.parametrize("lmax", [0, 1])
def test_limits_below_the_spin(rng, lmax):
    """healpy aborts on these, so it is asked for the temperature alone."""
    maps = rng.normal(size=(3, NPIX))
    expected = np.zeros((3, healpy.Alm.getsize(lmax)), complex)
    expected[0] = healpy.map2alm(maps[0], lmax, iter=9)
    assert_same(ours.map2alm(maps, lmax, iter=9), expected)
    assert_same(ours.map2alm_lsq(maps, lmax, lmax)[0], expected, 1e-8)
    assert_same(
        ours.alm2map(expected + np.c_[[0, 1, 1]], 2), np.outer([1, 0, 0], healpy.alm2map(expected[0], 2))
    )
    assert_same(ours.alm2map_der1([np.sqrt(4 * np.pi)], 1), np.outer([1, 0, 0], np.ones(12)))


@pytest.mark.parametrize(("leading", "pol"), [((), True), ((3,), True), ((2,), False)])
@pytest.mark.parametrize("band_limited", [True, False])
def test_map2alm_lsq(method, rng, leading, pol, band_limited):
    maps = healpy.alm2map(random_alms(rng, *leading, lmax=LMAX if band_limited else 23), NSIDE, pol=pol)
    maps *= np.c_[[1, 3, 0.5]][: len(maps)] if leading else 1
    alms, residual, iterations = ours.map2alm_lsq(maps, LMAX, LMAX, pol, method=method)
    their_alms, their_residual, _ = healpy.map2alm_lsq(maps, LMAX, LMAX, pol)
    assert_same(alms, their_alms, 1e-8)
    assert isinstance(residual, float) and residual == pytest.approx(their_residual, rel=1e-10, abs=1e-9)
    assert isinstance(iterations, int) and 0 < iterations < 20


def test_map2alm_lsq_keeps_to_mmax_and_warns_if_cut_short(rng):
    alm = random_alms(rng, mmax=5)
    alm[: LMAX + 1].imag = 0
    sky = healpy.alm2map(alm, NSIDE, LMAX, 5)
    assert_same(ours.map2alm_lsq(sky, LMAX, 5)[0], alm, 1e-8)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert ours.map2alm_lsq(sky, LMAX, 5, maxiter=2)[2] == 2
    assert ours.map2alm_lsq(0 * sky, LMAX, 5)[1] == 0


def test_nested_order(method, rng):
    maps, alms = rng.normal(size=(3, NPIX)), random_alms(rng, 3)
    alms[:, : LMAX + 1].imag = 0
    nested, options = healpy.reorder(maps, r2n=True), {"nest": True, "method": method}

    def in_ring_order(result):
        return healpy.reorder(result, n2r=True)

    for cut in 0, 12, 30, 65:
        assert_same(ours.map2alm(nested, gal_cut=cut, **options), healpy.map2alm(maps, gal_cut=cut))
    assert_same(ours.anafast(nested, **options), healpy.anafast(maps))
    assert_same(ours.map2alm_spin(nested[1:], 1, **options), healpy.map2alm_spin(maps[1:], 1))
    assert_same(ours.map2alm_lsq(nested, 8, 8, **options)[0], healpy.map2alm_lsq(maps, 8, 8)[0], 1e-8)
    assert_same(in_ring_order(ours.alm2map(alms, NSIDE, **options)), healpy.alm2map(alms, NSIDE))
    assert_same(
        in_ring_order(ours.alm2map_der1(alms[0], NSIDE, **options)), healpy.alm2map_der1(alms[0], NSIDE)
    )
    assert_same(
        in_ring_order(ours.alm2map_spin(alms[1:], NSIDE, 3, LMAX, **options)),
        np.array(healpy.alm2map_spin(alms[1:], NSIDE, 3, LMAX)),
    )


@pytest.mark.parametrize("leading", [(), (3,)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fwhm": 0.3},
        {"sigma": 0.1, "pol": False, "iter": 1},
        {"beam_window": np.linspace(1, 0, 12), "fwhm": 0.5},
        {"fwhm": 0.2, "lmax": 12, "mmax": 7, "use_weights": True},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("masked", [False, True])
def test_smoothing(rng, leading, options, masked):
    maps = np.where(rng.random((*leading, NPIX)) < 0.1, ours.UNSEEN, rng.normal(size=(*leading, NPIX)))
    maps = healpy.ma(maps) if masked else maps
    result = ours.smoothing(maps, **options)
    assert_same(result, healpy.smoothing(maps, **options))
    assert not masked or result.fill_value == ours.UNSEEN


def test_smoothing_masks_the_right_pixels(method, rng):
    maps, mask = rng.normal(size=(3, NPIX)), rng.random((3, NPIX)) < [[0.2], [0.2], [0]]
    hidden = np.where(mask, ours.UNSEEN, maps)
    expected = healpy.smoothing(hidden, 0.2)
    nested = ours.smoothing(healpy.reorder(hidden, r2n=True), 0.2, nest=True, method=method)
    assert_same(nested, healpy.reorder(expected, r2n=True))
    assert_same(ours.smoothing(np.ma.masked_array(maps, mask), 0.2, method=method), healpy.ma(expected))
    partly = [np.ma.masked_array(maps[0], mask[0]), hidden[1], maps[2]]
    assert_same(ours.smoothing(partly, 0.2, method=method), healpy.ma(expected))


def test_smoothing_where_healpy_raises(rng):
    maps, options = rng.normal(size=(2, NPIX)), {"fwhm": 0.2, "lmax": 12, "mmax": 4}
    expected = np.array([healpy.smoothing(sky, **options) for sky in maps])
    assert_same(ours.smoothing(maps, pol=False, **options), expected)
    assert_same(ours.smoothing(maps[:1], **options), expected[:1])
