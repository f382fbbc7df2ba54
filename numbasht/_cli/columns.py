"""The columns of a HEALPix table: what their names say that they hold, and their values."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import numpy as np

from numbasht._geometry.rings import Floats
from numbasht.kernels.arrays import UNSEEN

_INDEX = re.compile("(I|HP|HPX|HEAL)?_?PIX(ELS?)?(_?(INDEX|ID|NUM))?", re.IGNORECASE)
# These words name columns that only accompany a map, such as N_OBS, Q_RMS, II_COV and TMASK.
_ANCILLARY = re.compile(
    "N?HITS?|N?OBS|[TP]?MASK|WEIGHTS?|COV|I?VAR(IANCE)?|RMS|SIGMA|STD(DEV)?|S?ERR(OR)?|G?LON|G?LAT|RA|DEC"
)
_MOST_LISTED = 12
_ROUNDING = 1e-5  # Single precision or a header card may have rounded the mark for missing pixels this much.


def _words(name: str) -> set[str]:
    """Split a name into words. Q is in Q_STOKES, Q-POLARISATION, StokesQ and q1, but not in QQ or FREQ."""
    return set(re.findall("[A-Z]+", re.sub("STOKES|POL[A-Z]*", " ", name.upper())))


def _first(names: list[str], *words: str) -> list[str]:
    """Return a list of the first name that has one of these words, or an empty list."""
    return [name for name in names if _words(name).intersection(words)][:1]


def index(names: list[str]) -> str | None:
    """Return the column whose name says that it holds pixel numbers, if there is one."""
    return next(filter(_INDEX.fullmatch, names), None)


def stokes(names: list[str]) -> list[str]:
    """Choose the columns to transform: [I], [Q, U] or [I, Q, U]."""
    maps = [name for name in names if not _INDEX.fullmatch(name)]
    signals = [name for name in maps if not any(map(_ANCILLARY.fullmatch, _words(name)))]
    q, u = _first(signals, "Q"), _first(signals, "U")
    if not q or not u or q == u:
        return (signals or maps)[:1]
    rest = [name for name in signals if not _words(name) & {"Q", "U"}]
    # If no name says which is the intensity, it is taken to stand just before Q.
    before_q = [name for name in rest if names.index(name) + 1 == names.index(q[0])]
    return (_first(rest, "I", "T", "TEMP", "TEMPERATURE", "INTENSITY") or before_q) + q + u


def listed(names: list[str]) -> str:
    """Join names for a message, and cut a long list short."""
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def values(table: Any, name: str, bad_data: str = "") -> Floats:
    """Return a column with TSCAL and TZERO applied, and NaN wherever a value is missing."""
    found = np.array(table.data[name], np.float64).ravel()
    stored = np.asarray(table.data)[name].ravel()
    null = table.columns[name].null
    if stored.dtype.kind == "S":  # An ASCII table stores its numbers as text.
        stored = np.strings.strip(stored)
        null = null and str(null).strip().encode()
    missing = np.isinf(found) | np.isclose(found, UNSEEN, rtol=_ROUNDING, atol=0)
    if null is not None:
        missing |= stored == null  # TNULL is the stored value, before any scaling.
    with suppress(ValueError):  # BAD_DATA may be blank, or a word.
        rtol = 0 if stored.dtype.kind in "iu" else _ROUNDING
        missing |= np.isclose(found, float(bad_data), rtol=rtol, atol=0)
    found[missing] = np.nan
    return found


def pixels(table: Any, name: str, nside: int) -> Any:
    """Return the pixel numbers of an index column, which must be distinct and on the sphere."""
    numbers = values(table, name) if is_real(table, name) else np.array([np.nan])
    if (numbers != np.floor(numbers)).any():
        fault = "values that are not whole numbers"
    elif ((numbers < 0) | (numbers >= 12 * nside**2)).any():
        fault = f"numbers outside the range of nside {nside}, 0 to {12 * nside**2 - 1}"
    elif (np.diff(np.sort(numbers)) == 0).any():
        fault = "the same number twice"
    else:
        return numbers.astype(np.int64)
    raise ValueError(
        f"its index column, {name}, is no index: it holds {fault}. A full sky in pixel order needs "
        "INDXSCHM = IMPLICIT"
    )


def is_real(table: Any, name: str) -> bool:
    return bool(table.data[name].dtype.kind in "biuf")
