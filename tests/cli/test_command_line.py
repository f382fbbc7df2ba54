import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import healpy
import numpy as np
import pytest
from astropy.io import fits

import numbasht
from numbasht.__main__ import main
from numbasht._cli import check, skies

NSIDE = 8
NESTED = healpy.nest2ring(NSIDE, np.arange(12 * NSIDE**2))


@pytest.fixture(scope="module")
def iqu():
    return skies.built_in(NSIDE).maps


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my sky.fits"


@pytest.fixture
def small_sky(monkeypatch):
    sky = skies.built_in(32)
    monkeypatch.setattr(skies, "built_in", lambda: sky)


@pytest.fixture
def without_healpy(monkeypatch):
    monkeypatch.setitem(sys.modules, "healpy", None)


def row(report, label):
    return [float(cell) for cell in re.search(rf"^  {label} +(.*)$", report, re.MULTILINE)[1].split()]


def refusal(capfd, path):
    assert main(["check", str(path)]) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    return err


def test_the_module_runs_from_any_folder(tmp_path):
    environment = os.environ | {
        "PYTHONPATH": str(Path(numbasht.__file__).parents[1]),
        "NUMBASHT_METHOD": "cpu",
    }
    done = subprocess.run(
        [sys.executable, "-m", "numbasht", "check", "absent.fits"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "numbasht: cannot read absent.fits: No such file or directory\n"


def test_info_prints_the_configuration(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    numbasht.show_config()
    assert printed == capsys.readouterr().out


def test_the_built_in_sky_converges_and_agrees_with_healpy(method, monkeypatch, capsys):
    monkeypatch.setenv("NUMBASHT_METHOD", method)
    assert main(["check"]) == 0
    report = capsys.readouterr().out
    assert re.search(rf"^Device +{'CPU' if method == 'cpu' else 'GPU'}", report, re.MULTILINE)
    residuals = np.array([row(report, f"iter={n}") for n in range(4)])
    assert residuals.shape == (4, 2)
    assert (residuals[1:] < residuals[:-1] / 4).all()
    assert max(row(report, "forward, iter=3")) < 1e-12


def test_the_built_in_sky_needs_no_healpy(small_sky, without_healpy, capsys):
    assert main(["check"]) == 0
    assert "healpy is not installed" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1 + 1e-8, np.nan])
def test_a_wrong_transform_fails_against_healpy(small_sky, monkeypatch, capsys, factor):
    forward = numbasht.Plan.forward
    monkeypatch.setattr(numbasht.Plan, "forward", lambda *args, **kwargs: factor * forward(*args, **kwargs))
    assert main(["check"]) == 1
    assert "FAILED: the difference from healpy" in capsys.readouterr().out


def test_a_wrong_transform_fails_without_healpy(small_sky, without_healpy, monkeypatch, capsys):
    inverse = numbasht.Plan.inverse
    monkeypatch.setattr(numbasht.Plan, "inverse", lambda *args: 1.001 * inverse(*args))
    assert main(["check"]) == 1
    assert "FAILED: the last residual" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["wmap_w_iqu.fits", "wmap_w_iqu_unseen.fits", "wmap_mask.fits"])
def test_the_wmap_files(data_folder, capsys, name):
    assert main(["check", str(data_folder / name)]) == 0
    assert max(row(capsys.readouterr().out, "forward, iter=3")) < 1e-12


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("nest", [False, True])
def test_either_ordering_gives_the_same_residuals(iqu, path, capsys, columns, nest):
    healpy.write_map(path, iqu[:columns, NESTED if nest else slice(None)], nest=nest, dtype=np.float64)
    assert main(["check", str(path)]) == 0
    residuals = row(capsys.readouterr().out, "iter=3")
    check.run(skies.built_in(NSIDE))
    assert residuals == row(capsys.readouterr().out, "iter=3")[: 1 + columns // 3]


@pytest.mark.parametrize("nside", [1, 2, 3])
def test_tiny_maps_with_no_polarisation(path, rng, nside):
    healpy.write_map(path, rng.normal(size=12 * nside**2) * np.array([[1], [0], [0]]), dtype=np.float64)
    assert main(["check", str(path)]) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", ["UNSEEN", "NaN", "BAD_DATA", "partial", "partial and nested"])
def test_missing_pixels_count_as_zero(iqu, path, form, dtype):
    seen = np.arange(iqu.shape[1]) % 3 > 0
    marked = np.where(seen, iqu, {"NaN": np.nan, "BAD_DATA": -999}.get(form, healpy.UNSEEN))
    header = [("BAD_DATA", -999)] if form == "BAD_DATA" else []
    options = {"partial": "partial" in form, "nest": "nested" in form, "extra_header": header}
    healpy.write_map(path, marked, dtype=dtype, **options)
    sky = skies.read(path)
    np.testing.assert_array_equal(sky.maps, (iqu * seen).astype(dtype))
    assert sky.nest == options["nest"]
    assert "256 missing pixels" in sky.description


@pytest.mark.parametrize("partial", [False, True])
def test_integer_maps(path, partial):
    hits = np.arange(768, dtype=np.int32)
    healpy.write_map(path, hits, dtype=np.int32, partial=partial)
    np.testing.assert_array_equal(skies.read(path).maps, [hits])


@pytest.mark.parametrize(
    ("names", "taken"),
    [
        (["I_STOKES", "Q_STOKES", "U_STOKES", "HITS"], 3),
        (["TEMPERATURE", "Q-POLARISATION", "U-POLARISATION"], 3),
        (["t", "q", "u"], 3),
        (["I_STOKES", "HITS", "II_COV"], 1),
        (["TEMPERATURE", "N_OBS"], 1),
    ],
)
@pytest.mark.filterwarnings("ignore:It is strongly recommended that column names")
def test_only_columns_named_q_and_u_are_polarisation(path, rng, names, taken):
    columns = rng.normal(size=(len(names), 48))
    healpy.write_map(path, columns, column_names=names, dtype=np.float64)
    np.testing.assert_array_equal(skies.read(path).maps, columns[:taken])


@pytest.mark.parametrize(("spelling", "nest"), [("ring", False), ("NEST", True), ("Nested ", True)])
def test_spellings_of_the_ordering(iqu, path, spelling, nest):
    healpy.write_map(path, iqu, dtype=np.float64)
    fits.setval(path, "ORDERING", value=spelling, ext=1)
    sky = skies.read(path)
    assert sky.nest == nest
    np.testing.assert_array_equal(sky.maps, iqu)


@pytest.mark.parametrize("name", ["sky.fits.gz", "SKY.FIT"])
def test_gzip_under_any_name(iqu, path, name):
    healpy.write_map(path, iqu, dtype=np.float64)
    path.with_name(name).write_bytes(gzip.compress(path.read_bytes()))
    np.testing.assert_array_equal(skies.read(path.with_name(name)).maps, iqu)


def test_a_map_in_a_later_extension(iqu, path):
    healpy.write_map(path, iqu, dtype=np.float64)
    with fits.open(path) as hdus:
        hdus.insert(1, fits.ImageHDU(np.ones((2, 2))))
        hdus.writeto(path.with_name("second.fits"))
    np.testing.assert_array_equal(skies.read(path.with_name("second.fits")).maps, iqu)


DAMAGE = {
    "empty": lambda content: b"",
    "a web page": lambda content: b"<html>\n404\n</html>\n",
    "cut in the header": lambda content: content[:3500],
    "cut in the data": lambda content: content[:-9000],
    "gzip, cut": lambda content: gzip.compress(content)[:-4000],
    "cut, then gzip": lambda content: gzip.compress(content[:-9000]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_gets_one_line(iqu, path, capfd, damage):
    healpy.write_map(path, iqu, dtype=np.float64)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert f"cannot read {path} as a HEALPix map" in refusal(capfd, path)


@pytest.mark.parametrize(
    ("keyword", "value", "cause"),
    [
        ("ORDERING", "NUNIQ", "RING or NESTED; got NUNIQ"),
        ("ORDERING", "", "got none"),
        ("NSIDE", 16, "nside"),
    ],
)
def test_a_header_that_does_not_describe_the_map(iqu, path, capfd, keyword, value, cause):
    healpy.write_map(path, iqu, dtype=np.float64)
    fits.setval(path, keyword, value=value, ext=1)
    assert cause in refusal(capfd, path)


def test_files_that_hold_no_map(path, capfd):
    assert "Is a directory" in refusal(capfd, path.parent)
    fits.writeto(path, np.ones((12, 4)))
    assert "no table with PIXTYPE = HEALPIX" in refusal(capfd, path)
    healpy.write_map(path, np.full(48, healpy.UNSEEN), dtype=np.float64, overwrite=True)
    assert "every pixel is missing" in refusal(capfd, path)


def test_a_file_without_healpy_names_the_extra(path, without_healpy, capfd):
    path.touch()
    assert ".[healpy]" in refusal(capfd, path)
