"""Pixel windows and pixel weights: computed, kept on disk, or read from `datapath`."""

import io
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

import numbasht
import numbasht.healpy as ours
from numbasht.healpy import _pixel_weights, _pixel_windows, _transforms
from numbasht.kernels.healpix.pixel_weights import first_orbit
from tests.helpers.healpy_inputs import assert_same
from tests.helpers.references import ducc_adjoint, ducc_synthesis, error, random_alm

healpy = pytest.importorskip("healpy")
fits = pytest.importorskip("astropy.io.fits")

WINDOW_FILE = "pixel_window_functions/pixel_window_n0001.fits"
WEIGHT_FILE = "full_weights/healpix_full_weights_nside_0001.fits"


def forget():
    _pixel_weights._kept.cache_clear()
    _pixel_windows._computed_windows.cache_clear()


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty folder, once the kernels are loaded."""
    _pixel_weights.computed(2, "cpu")
    tables()
    monkeypatch.setenv("NUMBASHT_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache"
    forget()


def tables(**options):
    weighted = ours.map2alm(np.arange(12.0), use_pixel_weights=True, method="cpu", **options)
    return np.r_[weighted, ours.pixwin(1, **options)]


@pytest.mark.parametrize(("nside", "tolerance"), [(16, 1e-9), (32, 1e-9), (128, 1e-9), (2048, 2e-5)])
def test_windows_match_the_published_ones(data_folder, cache, nside, tolerance):
    for options in {}, {"pol": True, "lmax": 9 * nside}, {"lmax": 3}:
        expected = healpy.pixwin(nside, datapath=data_folder, **options)
        np.testing.assert_allclose(ours.pixwin(nside, **options), expected, rtol=0, atol=tolerance)
        np.testing.assert_array_equal(ours.pixwin(nside, datapath=data_folder, **options), expected)


@pytest.mark.parametrize("nside", [1, 3])
def test_windows_of_any_nside_match_sums_over_subpixels(nside):
    def squared(ratio):
        x, y, face, i, j = np.indices((nside, nside, 2, ratio, ratio)).reshape(5, -1, ratio**2)
        pixels = healpy.xyf2pix(nside * ratio, x * ratio + i, y * ratio + j, 4 * face)
        points = np.stack(healpy.pix2vec(nside * ratio, pixels), -1)
        means = [np.polynomial.legendre.legvander((p @ p.T).ravel(), 4 * nside).mean(0) for p in points]
        return np.average(means, 0, 2 - face[:, 0])  # eight polar faces, and four on the equator

    limit = (64 * squared(16) - 20 * squared(8) + squared(4)) / 45
    np.testing.assert_allclose(ours.pixwin(nside, lmax=99) ** 2, limit, rtol=0, atol=2e-5)


def test_changing_a_window_does_not_change_the_next():
    ours.pixwin(1)[:] = 0
    assert ours.pixwin(1)[0] == 1


@pytest.mark.parametrize("pol", [True, False])
def test_pixwin_true_is_healpys(data_folder, rng, pol):
    alms, cls = random_alm(rng, 48, batch=(3,)), np.outer([3, 2, 1, 0.5], np.ones(40))

    def results(hp):
        np.random.seed(1)  # noqa: NPY002
        options = {"pixwin": True, "pol": pol, "fwhm": 0.02}
        return hp.alm2map(alms, 16, **options), np.array(hp.synfast(cls, 16, new=True, **options))

    window = data_folder / "pixel_window_functions/pixel_window_n0016.fits"
    with mock.patch("astropy.utils.data.get_pkg_data_filename", return_value=str(window)):
        assert_same(results(ours), results(healpy), 1e-10)


def test_pixwin_true_keeps_the_degrees_that_healpy_drops(data_folder, rng):
    alms = random_alm(rng, 65, batch=(3,))
    temperature, polarisation = healpy.pixwin(16, pol=True, lmax=64, datapath=data_folder)
    windowed = list(map(healpy.almxfl, alms, (temperature, polarisation, polarisation)))
    assert_same(ours.alm2map(alms, 16, pixwin=True), healpy.alm2map(windowed, 16), 1e-9)
    with pytest.raises(ValueError, match="pixwin=True needs lmax to be at most 64"):
        ours.synfast(np.ones(66), 16, lmax=65, pixwin=True)


def test_clear_cache_releases_the_tables(data_folder):
    tables = [weakref.ref(_pixel_windows.pixel_windows(16, datapath)) for datapath in (None, data_folder)]
    assert all(table() is not None for table in tables)
    numbasht.clear_cache()
    assert all(table() is None for table in tables)


@pytest.mark.parametrize("nside", [32, 64])
def test_weights_match_the_published_ones(data_folder, method, nside):
    table = fits.getdata(data_folder / f"full_weights/healpix_full_weights_nside_{nside:04d}.fits")
    np.testing.assert_allclose(_pixel_weights.computed(nside, method), table.field(0), rtol=0, atol=1e-11)


def test_the_weights_of_nside_1(any_method):
    """Eight pixels at cos θ = ±2/3 and four on the equator must give cos²θ a mean of 1/3."""
    np.testing.assert_allclose(_pixel_weights.computed(1, any_method), [1 / 8, -1 / 4], rtol=1e-14)


@pytest.mark.parametrize("read", [False, True])
def test_analysis_with_pixel_weights_is_healpys(data_folder, method, read):
    sky = healpy.read_map(data_folder / "wmap_w_iqu_unseen.fits", (0, 1, 2))

    def results(hp, datapath, **own):
        options = {"use_pixel_weights": True, "datapath": datapath, **own}
        return (
            hp.map2alm(sky, iter=5, **options),
            hp.map2alm(healpy.ma(sky[0]), 40, 9, gal_cut=20, **options),
            hp.anafast(sky, sky[::-1], lmax=48, **options),
            hp.smoothing(sky.astype(float), 0.1, **options),
        )

    expected = results(healpy, str(data_folder))
    assert_same(results(ours, data_folder if read else None, method=method), expected, 1e-11)
    nested = ours.map2alm(healpy.reorder(sky, r2n=True), use_pixel_weights=True, nest=True, method=method)
    assert_same(nested, expected[0], 1e-11)


@pytest.mark.parametrize(
    ("nside", "lmax", "tolerance"),
    [
        (1, 1, 1e-14),
        (2, 2, 1e-14),
        (4, 5, 1e-14),
        (7, 10, 1e-14),
        (8, 12, 1e-13),
        (65, 97, 1e-8),
        (257, 385, 1e-8),
    ],
)
def test_weights_make_analysis_accurate_at_any_nside(cache, rng, nside, lmax, tolerance):
    for spin in (0, 2)[: 1 + (lmax >= 2)]:
        alm = random_alm(rng, lmax + 1, spin)
        maps = ducc_synthesis(alm, lmax + 1, spin, "healpix", (12 * nside**2,))
        found = ours.map2alm([maps[0], *maps] if spin else maps, lmax, use_pixel_weights=True)
        assert error(found[1:] if spin else found, alm) < tolerance
        assert error(ducc_adjoint(maps, lmax + 1, spin, "healpix", weighted=True), alm) > 1e-5


@pytest.mark.parametrize("nside", [1, 2, 3, 6, 9])
def test_orbits_are_the_grids_symmetries(nside):
    theta, phi = healpy.pix2ang(nside, np.arange(12 * nside**2))
    folded = np.c_[np.pi / 2 - abs(theta - np.pi / 2), np.pi / 4 - abs(phi % (np.pi / 2) - np.pi / 4)]
    orbits = np.unique(folded.round(9), axis=0, return_inverse=True)[1].ravel()
    numbers = np.arange(float(first_orbit(nside, 2 * nside + 1)))
    assert orbits.max() == numbers[-1]
    np.testing.assert_array_equal(
        _transforms.weighted(np.ones((1, phi.size)), numbers, nside, False, False)[0], 1 + orbits
    )


def test_tables_are_computed_once(cache):
    first = tables()
    forget()
    with mock.patch.object(_pixel_weights, "computed"), mock.patch.object(_pixel_windows, "_moments"):
        np.testing.assert_array_equal(tables(), first)
    assert len(list(cache.iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-8], lambda data: data[:-1] + b"\1"])
def test_damaged_files_are_replaced(cache, damage):
    first, sound = tables(), {path: path.read_bytes() for path in cache.iterdir()}
    for path, data in sound.items():
        path.write_bytes(damage(data))
    forget()
    np.testing.assert_array_equal(tables(), first)
    assert {path: path.read_bytes() for path in cache.iterdir()} == sound


def test_an_unwritable_cache_or_an_interrupt_does_no_harm(cache):
    with (
        mock.patch.object(_pixel_weights, "dispatch", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        tables()
    assert not cache.exists()
    cache.write_text("a file in the folder's place")
    assert np.isfinite(tables()).all() and cache.read_text().startswith("a file")


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_person_who_waits_sees_a_bar(monkeypatch, terminal):
    pytest.importorskip("tqdm")
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: terminal
    monkeypatch.setattr("numbasht._frameworks.fitting.running._QUIET_SECONDS", np.inf)
    _pixel_weights.computed(8, "cpu")
    assert stream.getvalue() == ""
    monkeypatch.setattr("numbasht._frameworks.fitting.running._QUIET_SECONDS", -1)
    _pixel_weights.computed(8, "cpu")
    assert ("pixel weights of nside 8, computed once" in stream.getvalue()) == terminal


def write_table(path, *columns):
    path.parent.mkdir(exist_ok=True)
    table = [fits.Column(f"column{number}", "D", array=values) for number, values in enumerate(columns)]
    fits.BinTableHDU.from_columns(table).writeto(path, overwrite=True)


def test_datapath_is_read_where_it_has_the_table(tmp_path):
    np.testing.assert_array_equal(tables(datapath=tmp_path), tables())
    for value, padding in (0.5, []), (0.25, [np.zeros(2)] * 40):  # a changed file is read again
        write_table(tmp_path / WINDOW_FILE, np.full(5, value), np.zeros(5), *padding)
        write_table(tmp_path / WEIGHT_FILE, np.full(2, value), *padding)
        assert list(ours.pixwin(1, datapath=str(tmp_path))) == [value] * 3
    expected = 1.25 * healpy.map2alm(np.arange(12.0), iter=0)
    np.testing.assert_allclose(tables(datapath=tmp_path)[:6], expected, rtol=1e-13, atol=1e-13)


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
@pytest.mark.parametrize(("name", "rows"), [(WINDOW_FILE, 5), (WEIGHT_FILE, 2)])
@pytest.mark.parametrize("fault", ["empty", "a web page", "cut off", "another size", "NaN", "an image"])
def test_a_bad_file_in_datapath_is_named(tmp_path, name, rows, fault):
    path = tmp_path / name
    write_table(path, *np.full((2, rows + (fault == "another size")), np.nan if fault == "NaN" else 1.0))
    if fault == "an image":
        fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(np.ones(rows))]).writeto(path, overwrite=True)
    content = {"empty": b"", "a web page": b"<html>404</html>", "cut off": path.read_bytes()[:5770]}
    path.write_bytes(content.get(fault, path.read_bytes()))
    with pytest.raises(ValueError, match=f"datapath holds .*{path.name}.*datapath=None"):
        tables(datapath=tmp_path)
