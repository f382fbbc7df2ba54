"""The files that `numbasht check` reads, and those that it refuses."""

import bz2
import gzip
import lzma
import os
import re

import numpy as np
import pytest
from astropy.io import fits

from numbasht.__main__ import main
from numbasht._cli import check, map_files, skies
from tests.cli.reports import row
from tests.helpers.peers import healpy

NSIDE = 8
NESTED = healpy.nest2ring(NSIDE, np.arange(12 * NSIDE**2))


@pytest.fixture(scope="module")
def iqu():
    return skies.built_in(NSIDE).maps


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my sky.fits"


def refusal(capfd, path):
    assert main(["check", str(path)]) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    return err


@pytest.mark.parametrize("name", ["wmap_w_iqu.fits", "wmap_w_iqu_unseen.fits", "wmap_mask.fits"])
def test_the_wmap_files(data_folder, capsys, name):
    assert main(["check", str(data_folder / name)]) == 0
    assert max(row(capsys.readouterr().out, "forward, iter=3")) < 1e-12


@pytest.mark.parametrize(
    ("columns", "fields"), [(slice(1), slice(1)), (slice(1, 3), slice(1, 2)), (slice(3), slice(2))]
)
@pytest.mark.parametrize("nest", [False, True])
def test_either_ordering_gives_the_same_residuals(iqu, path, capsys, columns, fields, nest):
    healpy.write_map(path, iqu[columns, NESTED if nest else slice(None)], nest=nest, dtype=np.float64)
    assert main(["check", str(path)]) == 0
    residuals = row(capsys.readouterr().out, "iter=3")
    check.run(skies.built_in(NSIDE))
    assert residuals == row(capsys.readouterr().out, "iter=3")[fields]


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
    sky = map_files.read(path)
    np.testing.assert_array_equal(sky.maps, (iqu * seen).astype(dtype))
    assert sky.nest == options["nest"]
    assert "256 missing pixels" in sky.description


@pytest.mark.parametrize("partial", [False, True])
def test_integer_maps(path, partial):
    hits = np.arange(768, dtype=np.int32)
    healpy.write_map(path, hits, dtype=np.int32, partial=partial)
    np.testing.assert_array_equal(map_files.read(path).maps, [hits])


@pytest.mark.parametrize(
    ("names", "taken"),
    [
        ("I_STOKES Q_STOKES U_STOKES HITS II_COV IQ_COV IU_COV QQ_COV QU_COV UU_COV", [0, 1, 2]),
        ("I_STOKES Q_STOKES U_STOKES TMASK PMASK I_STOKES_INP Q_STOKES_INP U_STOKES_INP", [0, 1, 2]),
        ("TEMPERATURE Q-POLARISATION U-POLARISATION N_OBS", [0, 1, 2]),
        ("t q u", [0, 1, 2]),
        ("StokesI StokesQ StokesU", [0, 1, 2]),
        ("SKY QPOL UPOL", [0, 1, 2]),
        ("HITS I_STOKES Q_STOKES U_STOKES", [1, 2, 3]),
        ("FREQ I Q U", [1, 2, 3]),
        ("U Q I", [2, 1, 0]),
        ("I_RMS I_MEAN Q_RMS Q_MEAN U_RMS U_MEAN", [1, 3, 5]),
        ("Q_POLARISATION U_POLARISATION", [0, 1]),
        ("N_OBS Q U", [1, 2]),
        ("Q_ML U_ML Q_MEAN U_MEAN BETA", [0, 1]),
        ("I SIGMA_Q SIGMA_U", [0]),
        ("I_STOKES Q_STOKES", [0]),
        ("I_STOKES HITS II_COV", [0]),
        ("TEMPERATURE N_OBS", [0]),
        ("N_OBS TEMPERATURE", [1]),
        ("PIXEL SIGNAL", [1]),
        ("II IQ IU QQ QU UU", [0]),
        ("HITS", [0]),
    ],
)
@pytest.mark.filterwarnings("ignore:It is strongly recommended that column names")
def test_columns_are_found_by_name_and_the_rest_are_named(path, rng, names, taken):
    names = names.split()
    columns = rng.normal(size=(len(names), 48))
    healpy.write_map(path, columns, column_names=names, dtype=np.float64)
    sky = map_files.read(path)
    np.testing.assert_array_equal(sky.maps, columns[taken])
    left_out = ", ".join(name for number, name in enumerate(names) if number not in taken)
    assert sky.description.partition("; left out: ")[2] == left_out


@pytest.mark.parametrize(("spelling", "nest"), [("ring", False), ("NEST", True), ("Nested ", True)])
def test_spellings_of_the_ordering(iqu, path, spelling, nest):
    healpy.write_map(path, iqu, dtype=np.float64)
    fits.setval(path, "ORDERING", value=spelling, ext=1)
    sky = map_files.read(path)
    assert sky.nest == nest
    np.testing.assert_array_equal(sky.maps, iqu)


@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
@pytest.mark.parametrize("name", ["sky.fits.gz", "SKY.FIT"])
def test_compression_under_any_name(iqu, path, name, codec):
    healpy.write_map(path, iqu, dtype=np.float64)
    path.with_name(name).write_bytes(codec.compress(path.read_bytes()))
    np.testing.assert_array_equal(map_files.read(path.with_name(name)).maps, iqu)


def test_a_map_in_a_later_extension(iqu, path):
    healpy.write_map(path, iqu, dtype=np.float64)
    with fits.open(path) as hdus:
        hdus.insert(1, fits.ImageHDU(np.ones((2, 2))))
        hdus.writeto(path.with_name("second.fits"))
    np.testing.assert_array_equal(map_files.read(path.with_name("second.fits")).maps, iqu)


DAMAGE = {
    "empty": lambda content: b"",
    "a web page": lambda content: b"<html>\n404\n</html>\n",
    "cut in the header": lambda content: content[:3500],
    "cut in the data": lambda content: content[:-9000],
    "gzip, cut": lambda content: gzip.compress(content)[:-4000],
    "gzip, cut early": lambda content: gzip.compress(content)[:100],
    "bzip2, cut": lambda content: bz2.compress(content)[:-4000],
    "xz, cut": lambda content: lzma.compress(content)[:-4000],
    "cut after a card": lambda content: content[:3200],
    "cut, then gzip": lambda content: gzip.compress(content[:-9000]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_gets_one_line(iqu, path, capfd, damage):
    healpy.write_map(path, iqu, dtype=np.float64)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    message = refusal(capfd, path)
    assert f"cannot read {path} as a HEALPix map" in message
    assert ("cut off" if "cut" in damage else "not FITS") in message


@pytest.mark.parametrize(
    ("keyword", "value", "cause"),
    [
        ("ORDERING", "NUNIQ", "RING or NESTED; got NUNIQ"),
        ("ORDERING", "", "got none"),
        ("NSIDE", 16, "has 768 values, but a map of nside 16 has 3072"),
        ("NSIDE", 0, "positive integer; got 0"),
        ("NSIDE", 8.5, "positive integer; got 8.5"),
        ("INDXSCHM", "SPARSE", "IMPLICIT or EXPLICIT; got SPARSE"),
        ("INDXSCHM", "EXPLICIT", "index column, TEMPERATURE, is no index"),
    ],
)
def test_a_header_that_does_not_describe_the_map(iqu, path, capfd, keyword, value, cause):
    healpy.write_map(path, iqu, dtype=np.float64)
    fits.setval(path, keyword, value=value, ext=1)
    assert cause in refusal(capfd, path)


def test_files_that_hold_no_map(path, capfd):
    assert "Is a directory" in refusal(capfd, path.parent)
    fits.writeto(path, np.ones((12, 4)))
    assert "holds an image" in refusal(capfd, path)
    healpy.write_map(path, np.full(48, healpy.UNSEEN), dtype=np.float64, overwrite=True)
    assert "every pixel is missing" in refusal(capfd, path)


def test_a_file_without_healpy_names_the_extra(path, without_healpy, capfd):
    path.touch()
    assert ".[healpy]" in refusal(capfd, path)


def table(*columns, kind=fits.BinTableHDU, **keywords):
    """A map of nside 2, unless the keywords say otherwise. Those that are None are left out."""
    hdu = kind.from_columns([fits.Column(name, form, array=array) for name, form, array in columns])
    keywords = {"PIXTYPE": "HEALPIX", "ORDERING": "RING", "NSIDE": 2} | keywords
    hdu.header.update({name: value for name, value in keywords.items() if value is not None})
    return hdu


def put_card(path, card):
    """Write a card that astropy would not, over the one of the same name in the first extension."""
    content = path.read_bytes()
    start = next(at for at in range(2880, len(content), 80) if content[at : at + 8] == card[:8].encode())
    path.write_bytes(content[:start] + card.ljust(80).encode("latin-1") + content[start + 80 :])


RAMP = np.arange(48)
SIGNAL = ("SIGNAL", "D", RAMP + 0.5)


@pytest.mark.parametrize(
    "card",
    [
        "TUNIT1  = K_CMB",
        "TUNIT1  = mK, thermodynamic / unit",
        "TUNIT1  = 'µK'",
        "TUNIT1  =",
        "TTYPE1  = I_STOKES",
        "ORDERING= RING",
        "COORDSYS= 'G",
        "BAD_DATA=",
        "BAD_DATA= ''",
        "BAD_DATA= 'none'",
        "BAD_DATA= NaN",
        "BAD_DATA= -1.6375e+30",
        "NSIDE   = '8'",
        "NSIDE   = 8.0",
        "NSIDE   =",
        "PIXTYPE =",
        "INDXSCHM= 'implicit'",
        "INDXSCHM=",
        "OBJECT  = 'PARTIAL'",
        "OBJECT  = 353",
    ],
)
def test_loosely_written_cards(iqu, path, card):
    healpy.write_map(path, iqu, dtype=float, coord="G", column_units="K", extra_header=[("BAD_DATA", -9)])
    put_card(path, card)
    np.testing.assert_array_equal(map_files.read(path).maps, iqu)


@pytest.mark.parametrize("nest", [False, True])
def test_rows_of_1024_values(path, rng, nest):
    healpy.write_map(path, rng.normal(size=(3, 3072)), nest=nest, dtype=np.float32)
    assert fits.getval(path, "TFORM1", ext=1) == "1024E"
    np.testing.assert_array_equal(map_files.read(path).maps, healpy.read_map(path, None, nest=None))


@pytest.mark.parametrize(
    "hdu",
    [
        table(SIGNAL, NSIDE=None, PIXTYPE=None),
        table(("SIGNAL", "48E", [RAMP])),
        table(("SIGNAL", "12E", RAMP.reshape(4, 12)), TDIM1="(4,3)"),
        table(("SIGNAL", "E15.7", RAMP), kind=fits.TableHDU),
        table(("MASK", "L", RAMP % 2 == 0)),
        table(("MASK", "B", RAMP % 2)),
        table(("PIXEL", "D", RAMP[::-1]), SIGNAL, OBJECT="PARTIAL"),
        table(("CELL", "K", RAMP[::-1]), SIGNAL, INDXSCHM="EXPLICIT"),
    ],
)
def test_tables_are_read_as_healpy_reads_them(path, hdu):
    hdu.writeto(path)
    np.testing.assert_array_equal(map_files.read(path).maps, [healpy.read_map(path, dtype=np.float64)])


@pytest.mark.parametrize(
    "keywords",
    [{"INDXSCHM": "EXPLICIT", "OBJECT": "FULLSKY"}, {"INDXSCHM": "explicit"}, {"OBJECT": "Partial"}, {}],
)
@pytest.mark.parametrize("step", [1, -1])
def test_an_index_in_any_column_under_any_keywords(path, rng, keywords, step):
    order = rng.permutation(48)
    table(*[("Pixel", "J", order), ("SIGNAL", "E", order + 0.5)][::step], **keywords).writeto(path)
    np.testing.assert_array_equal(map_files.read(path).maps, [RAMP + 0.5])


@pytest.mark.parametrize("keywords", [{"INDXSCHM": "EXPLICIT"}, {"OBJECT": "PARTIAL"}])
@pytest.mark.parametrize(
    ("form", "first", "cause"),
    [
        ("D", RAMP + 0.5, "not whole numbers"),
        ("D", np.where(RAMP, RAMP, np.nan), "not whole numbers"),
        ("2A", RAMP.astype(str), "not whole numbers"),
        ("J", RAMP - 1, "outside the range of nside 2, 0 to 47"),
        ("J", RAMP + 1, "outside the range"),
        ("E", RAMP % 2, "the same number twice"),
    ],
)
def test_an_index_that_is_no_index(path, capfd, keywords, form, first, cause):
    table(("I", form, first), ("Q", "E", RAMP), ("U", "E", RAMP), **keywords).writeto(path)
    assert re.search(f"index column, I, is no index.*{cause}", refusal(capfd, path))


@pytest.mark.parametrize(
    ("form", "null", "scale", "zero"),
    [("B", 255, 1, 0), ("J", 0, 1, 0), ("K", -(2**63), 1, 0), ("I", -32768, 0.25, 3), ("I", 32767, 1, 32768)],
)
@pytest.mark.parametrize("partial", [False, True])
def test_tnull_marks_stored_integers_as_missing(path, form, null, scale, zero, partial):
    columns = [("PIXEL", "J", RAMP)] * partial + [("SIGNAL", form, np.where(RAMP % 4, RAMP, null))]
    table(*columns).writeto(path)
    for keyword, value in {"TNULL": null, "TSCAL": scale, "TZERO": zero}.items():
        fits.setval(path, f"{keyword}{len(columns)}", value=value, ext=1)
    sky = map_files.read(path)
    np.testing.assert_array_equal(sky.maps, [np.where(RAMP % 4, RAMP * scale + zero, 0)])
    assert "12 missing pixels" in sky.description


def test_tnull_in_an_ascii_table(path):
    table(("SIGNAL", "I6", np.where(RAMP % 4, RAMP, -99)), kind=fits.TableHDU).writeto(path)
    fits.setval(path, "TNULL1", value="-99", ext=1)
    sky = map_files.read(path)
    np.testing.assert_array_equal(sky.maps, [np.where(RAMP % 4, RAMP, 0)])
    assert "12 missing pixels" in sky.description


def test_an_integer_bad_data_spares_its_neighbours(path):
    table(("HITS", "J", 999_999 + RAMP), BAD_DATA=999_999).writeto(path)
    np.testing.assert_array_equal(map_files.read(path).maps, [np.where(RAMP, 999_999 + RAMP, 0)])


def test_keywords_in_the_primary_header(path):
    primary = fits.PrimaryHDU()
    primary.header.update(ORDERING="NESTED", NSIDE=2)
    fits.HDUList([primary, table(SIGNAL, PIXTYPE=None, ORDERING=None, NSIDE=None)]).writeto(path)
    assert map_files.read(path).description == f"{path}: SIGNAL; nside 2; NESTED"


def test_other_hdus_and_columns_of_text_are_named(path):
    beam = table(("BEAM", "E", RAMP[:7]), PIXTYPE=None, ORDERING=None)
    noise = table(("N_OBS", "E", RAMP))
    fits.HDUList([fits.PrimaryHDU(), beam, table(("NAME", "2A", RAMP.astype(str)), SIGNAL), noise]).writeto(
        path
    )
    sky = map_files.read(path)
    np.testing.assert_array_equal(sky.maps, [RAMP + 0.5])
    assert sky.description.endswith("left out: NAME, HDU 1, HDU 3")


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content[: 2 * 2880 + 48 * 8],  # no padding
        lambda content: content + b"\n",
        lambda content: content + bytes(2880),
        lambda content: content + content[2880:3200],
        lambda content: content + content[2880:5800],
    ],
)
def test_damage_after_the_map_does_not_matter(path, change):
    table(SIGNAL).writeto(path)
    path.write_bytes(change(path.read_bytes()))
    np.testing.assert_array_equal(map_files.read(path).maps, [RAMP + 0.5])


@pytest.mark.parametrize("length", [65, 192])  # a map can have 192 values too
@pytest.mark.parametrize("keywords", [{}, {"NSIDE": 64}, {"NSIDE": 64, "ORDERING": "RING"}])
def test_a_spectrum(path, capfd, length, keywords):
    healpy.write_cl(path, np.ones((4, length)))
    for keyword, value in keywords.items():
        fits.setval(path, keyword, value=value, ext=1)
    assert "a spectrum" in refusal(capfd, path).partition("HEALPix map:")[2]


@pytest.mark.parametrize(
    ("hdu", "cause"),
    [
        (fits.PrimaryHDU(), "headers but no data"),
        (fits.ImageHDU(np.ones(48), fits.Header({"NSIDE": 2, "ORDERING": "RING"})), "holds an image"),
        (fits.CompImageHDU(np.ones((8, 8), np.int32)), "holds an image"),
        (table(SIGNAL, PIXTYPE="HEALSPARSE", ORDERING=None), "PIXTYPE is HEALSPARSE"),
        (table(("UNIQ", "K", RAMP + 16), SIGNAL, ORDERING="NUNIQ", NSIDE=None), "multi-order"),
        (table(("SIGNAL", "E", [])), "table is empty"),
        (table(("SIGNAL", "M", RAMP * 1j)), "no column of real numbers"),
        (table(("PIXEL", "J", RAMP)), "no column of real numbers but its index, PIXEL"),
        (table(("PIXEL", "J", RAMP), SIGNAL, NSIDE=None), "partial map with no NSIDE"),
        (
            table(("PIXEL", "J", RAMP), ("T", "2E", np.ones((48, 2)))),
            "96 values, but its index, PIXEL, has 48",
        ),
        (table(("SIGNAL", "E", np.ones(108)), NSIDE=3, ORDERING="NESTED"), "power of"),
        (table(("PIXEL", "K", RAMP), SIGNAL, NSIDE=32768, INDXSCHM="EXPLICIT"), " 32768"),
    ],
)
def test_a_refusal_names_the_cause(path, capfd, hdu, cause):
    hdu.writeto(path)
    assert cause in refusal(capfd, path)


def test_a_small_file_of_a_sky_too_large_for_the_memory(path, capfd, monkeypatch):
    table(("PIXEL", "K", RAMP), SIGNAL, NSIDE=16384, INDXSCHM="EXPLICIT").writeto(path)
    monkeypatch.setattr("numbasht._cli.map_files.free_host_bytes", lambda: 2**37)
    assert re.search(r"nside 16384 needs about \d+ GiB .* 128 GiB are free", refusal(capfd, path))


def test_a_pipe(capfd):
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb"):
        assert "it is a pipe" in refusal(capfd, f"/dev/fd/{reader}")


@pytest.mark.parametrize("card", ["TTYPE1  =", "TTYPE1  = 'HITS'"])
def test_a_column_with_no_name_of_its_own(path, capfd, card):
    table(SIGNAL, ("HITS", "J", RAMP)).writeto(path)
    put_card(path, card)
    assert "needs a name of its own" in refusal(capfd, path)


@pytest.mark.parametrize("unit", [2.0**-600, 2.0**600])
def test_the_units_do_not_matter(iqu, path, capsys, unit):
    residuals = []
    for maps in (iqu, iqu * unit):
        healpy.write_map(path, maps, dtype=np.float64, overwrite=True)
        assert main(["check", str(path)]) == 0
        residuals.append(row(capsys.readouterr().out, "iter=3"))
    assert residuals[0] == residuals[1]
