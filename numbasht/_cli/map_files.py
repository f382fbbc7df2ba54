"""Reading the sky in a HEALPix FITS file, for `numbasht check`.

astropy decodes the file. This module finds the map's table among the file's header-data units (HDUs), and
checks that its keywords agree with its data.
"""

from __future__ import annotations

import math
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from numbasht._cli import columns
from numbasht._cli.skies import Sky
from numbasht._geometry.rings import Floats
from numbasht._host_limits import free_host_bytes
from numbasht._plan import Plan

# At its peak a check holds the maps, their coefficients, and healpy's copies of both.
_BYTES_PER_VALUE = 80


def read(path: Path) -> Sky:
    """Read I, or Q and U, or all three. Any fault of the file is a ValueError that names it."""
    try:
        file = path.open("rb")  # astropy would take a missing file's name for a URL.
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    with file, warnings.catch_warnings(action="ignore"):
        try:
            import healpy  # noqa: F401 (it brings astropy, and only its results can judge a file's)
        except ImportError:
            raise ValueError(
                "reading a FITS map needs healpy; run `pip install '.[healpy]'` in a clone of numbasht"
            ) from None
        try:
            with _open(file) as hdus:
                return _sky(path, _whole_hdus(hdus))
        except MemoryError:
            raise
        except Exception as error:  # astropy raises many kinds for a damaged file.
            raise ValueError(f"cannot read {path} as a HEALPix map: {error}") from None


def _open(file: BinaryIO) -> Any:
    from astropy.io import fits

    if not file.seekable():
        raise ValueError("it is a pipe; give the file itself, which may be compressed")
    try:
        # Decompressing piece by piece, astropy would take a cut for the end of the file.
        return fits.open(file, memmap=False, decompress_in_memory=True)
    except EOFError:
        raise ValueError("the compressed file is cut off") from None
    except OSError as error:  # astropy's advice on its own options is of no use here.
        raise ValueError(f"it is not FITS, or is damaged ({str(error).split(',')[0]})") from None


def _whole_hdus(hdus: Any) -> list[Any]:
    """Return the HDUs before any damage, with their cards mended. Damage after a map is harmless."""
    stream = hdus[0].fileinfo()["file"]
    stream.seek(0, os.SEEK_END)
    length = stream.tell()
    whole = []
    with suppress(OSError):  # astropy raises this for a header with no end.
        for hdu in hdus:
            if hdu.fileinfo()["datLoc"] + hdu.size > length:
                break
            for card in hdu.header.cards:
                card.verify("silentfix+ignore")
            whole.append(hdu)
    end = sum(whole[-1].fileinfo()[part] for part in ("datLoc", "datSpan")) if whole else 0
    if end < length and not any(map(_is_marked_as_map, whole)):
        raise ValueError(f"it is cut off or damaged in HDU {len(whole)}")
    return whole


def _keyword(name: str, *hdus: Any) -> str:
    """Return a keyword's text from the first of `hdus` that gives it, or "" if none does."""
    texts = (str(value).strip().upper() for hdu in hdus if (value := hdu.header.get(name)) is not None)
    return next(filter(None, texts), "")


def _is_table(hdu: Any) -> bool:
    return _keyword("XTENSION", hdu) in ("BINTABLE", "A3DTABLE", "TABLE")


def _is_marked_as_map(hdu: Any) -> bool:
    return _is_table(hdu) and (_keyword("PIXTYPE", hdu) == "HEALPIX" or bool(_keyword("ORDERING", hdu)))


def _map_table(hdus: list[Any]) -> Any:
    if marked := next(filter(_is_marked_as_map, hdus), None):
        return marked
    if (scheme := _keyword("PIXTYPE", *hdus)) not in ("", "HEALPIX"):
        raise ValueError(f"its PIXTYPE is {scheme}, not HEALPIX")
    if table := next(filter(_is_table, hdus), None):
        return table
    if any(hdu.size for hdu in hdus):
        raise ValueError("it holds an image, and a HEALPix map is a table")
    raise ValueError("it holds headers but no data")


def _ordering(table: Any, primary: Any) -> str:
    ordering = _keyword("ORDERING", table, primary)
    if ordering in ("RING", "NEST", "NESTED"):
        return "RING" if ordering == "RING" else "NESTED"
    if not ordering and not _keyword("PIXTYPE", table, primary):
        raise ValueError(
            f"its table ({columns.listed(table.columns.names)}) has no PIXTYPE or ORDERING keyword, so it "
            "seems to hold a spectrum, coefficients or a catalogue; a map needs ORDERING = RING or NESTED"
        )
    kind = ", which marks a multi-order map" if ordering == "NUNIQ" else ""
    raise ValueError(f"its ORDERING keyword must be RING or NESTED; got {ordering or 'none'}{kind}")


def _index_column(table: Any, primary: Any) -> str | None:
    """Return the column of pixel numbers, or None if the pixels simply come in order."""
    scheme = _keyword("INDXSCHM", table, primary)
    named = columns.index(table.columns.names)
    if scheme not in ("", "IMPLICIT", "EXPLICIT"):
        raise ValueError(f"its INDXSCHM keyword must be IMPLICIT or EXPLICIT; got {scheme}")
    if scheme == "EXPLICIT" or (not scheme and (named or _keyword("OBJECT", table, primary) == "PARTIAL")):
        return named or table.columns.names[0]
    return None


def _nside(table: Any, primary: Any, count: int, indexed: bool) -> int:
    if stated := _keyword("NSIDE", table, primary):
        if not re.fullmatch(r"0*[1-9]\d*(\.0*)?", stated):
            raise ValueError(f"its NSIDE keyword must be a positive integer; got {stated}")
        return int(float(stated))
    if indexed and _keyword("OBJECT", table, primary) != "FULLSKY":
        raise ValueError("it is a partial map with no NSIDE keyword")
    return max(math.isqrt(count // 12), 1)


def _require_memory(fields: int, nside: int) -> None:
    """Refuse a map that would not fit. A partial map is a small file, but needs a full sky's memory."""
    needed = _BYTES_PER_VALUE * fields * 12 * nside**2
    if needed > (free := free_host_bytes()):
        raise MemoryError(
            f"checking the full sky at nside {nside} needs about {needed / 2**30:.0f} GiB of memory, and "
            f"{free / 2**30:.0f} GiB are free"
        )


def _maps(table: Any, primary: Any, names: list[str], index: str | None, nest: bool) -> Floats:
    """Return the columns spread over the full sky, with NaN for missing pixels."""
    nside = _nside(table, primary, table.data[names[0]].size, indexed=index is not None)
    pixels = slice(None) if index is None else columns.pixels(table, index, nside)
    count = 12 * nside**2 if index is None else table.data[index].size
    for name in names:
        if (size := table.data[name].size) != count:
            raise ValueError(
                f"its column {name} has {size} values, but its index, {index}, has {count}"
                if index
                else f"its column {name} has {size} values, but a map of nside {nside} has {count}: it is "
                "a spectrum, a partial map without INDXSCHM = EXPLICIT, or a map of another nside"
            )
    _require_memory(len(names), nside)
    Plan(1, 0, nside, "healpix", "cpu", nest=nest)  # This refuses an nside that cannot be transformed.
    maps = np.full((len(names), 12 * nside**2), np.nan)
    for row, name in zip(maps, names, strict=True):
        row[pixels] = columns.values(table, name, _keyword("BAD_DATA", table, primary))
    return maps


def _sky(path: Path, hdus: list[Any]) -> Sky:
    table = _map_table(hdus)
    primary = hdus[0]
    if not all(table.columns.names) or len(set(table.columns.names)) < len(table.columns):
        raise ValueError("each of its columns needs a name of its own, in a TTYPE keyword")
    ordering = _ordering(table, primary)
    index = _index_column(table, primary)
    if not table.size:
        raise ValueError("its table is empty")
    others = [name for name in table.columns.names if name != index]
    names = columns.stokes([name for name in others if columns.is_real(table, name)])
    if not names:
        raise ValueError(f"it has no column of real numbers{f' but its index, {index}' if index else ''}")
    maps = _maps(table, primary, names, index, ordering == "NESTED")
    missing = np.isnan(maps)
    if missing.all():
        raise ValueError("every pixel is missing")
    maps[missing] = 0

    sky = Sky(maps, ordering == "NESTED", "", band_limited=False)
    facts = [", ".join(names), f"nside {sky.nside}", ordering]
    if count := missing.any(axis=0).sum():
        facts.append(f"{count} missing pixels taken as zero")
    left_out = [name for name in others if name not in names]
    left_out += [f"HDU {number}" for number, hdu in enumerate(hdus) if hdu.size and hdu is not table]
    if left_out:
        facts.append(f"left out: {columns.listed(left_out)}")
    return sky._replace(description=f"{path}: {'; '.join(facts)}")
