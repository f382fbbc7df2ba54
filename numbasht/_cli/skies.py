"""The maps that `numbasht check` transforms: a seeded sky, or a HEALPix FITS file."""

from __future__ import annotations

import logging
import math
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numbasht._geometry.rings import Floats
from numbasht._plan import Plan
from numbasht.kernels.pixels import UNSEEN


class Sky(NamedTuple):
    maps: Floats  # [I] or [I, Q, U], with missing pixels set to zero
    nest: bool
    description: str
    band_limited: bool  # to `L`, so that iterating must recover it

    @property
    def nside(self) -> int:
        return math.isqrt(self.maps.shape[1] // 12)

    @property
    def L(self) -> int:
        return max(2 * self.nside, 3)  # spin 2 needs 3


def built_in(nside: int = 256) -> Sky:
    """A polarised Gaussian sky with a falling spectrum. It is made on the CPU, so it checks a GPU too."""
    rng, L = np.random.default_rng(1), 2 * nside
    m, l = np.triu_indices(L)
    alm = (rng.normal(size=(3, l.size)) + 1j * (m > 0) * rng.normal(size=(3, l.size))) / (l + 1)
    intensity, polarisation = (Plan(L, spin, nside, "healpix", "cpu", layout="packed") for spin in (0, 2))
    maps = np.concatenate([intensity.inverse(alm[:1]), polarisation.inverse(alm[1:] / 10)])
    return Sky(maps, False, f"built-in sky: I, Q, U; nside {nside}; RING", band_limited=True)


def read(path: Path) -> Sky:
    """The first column, and the next two if they are Q and U. Any fault is a ValueError."""
    try:
        with path.open("rb"):  # astropy would take a missing file's name for an address
            pass
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        import healpy  # noqa: F401
    except ImportError:
        raise ValueError(
            "reading a FITS map needs healpy; run `pip install '.[healpy]'` in a clone of numbasht"
        ) from None
    logger = logging.getLogger("healpy")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "File may have been truncated")
            return _read_table(path)
    except MemoryError:
        raise
    except Exception as error:  # astropy and the decompressors raise many kinds for a damaged file
        raise ValueError(f"cannot read {path} as a HEALPix map: {error}") from None
    finally:
        logger.disabled = was_disabled


def _read_table(path: Path) -> Sky:
    import healpy
    from astropy.io import fits

    with path.open("rb") as file, fits.open(file, memmap=False) as hdus:
        table = _healpix_table(hdus)
        ordering, names = _ordering(table.header), table.columns.names
        partial = (
            _keyword(table.header, "INDXSCHM") == "EXPLICIT" or _keyword(table.header, "OBJECT") == "PARTIAL"
        )
        names = _stokes_columns(names[partial:])
        maps = healpy.read_map(table, field=range(len(names)), dtype=np.float64, nest=None, partial=partial)
        sentinel = table.header.get("BAD_DATA", UNSEEN)
    maps = np.array(maps, np.float64, ndmin=2)
    missing = ~np.isfinite(maps)
    for value in {UNSEEN, float(sentinel)}:
        missing |= np.isclose(maps, value, rtol=1e-5, atol=0)
    if missing.all():
        raise ValueError("every pixel is missing")
    maps[missing] = 0
    facts = [", ".join(names), f"nside {healpy.get_nside(maps[0])}", ordering]
    if count := missing.any(axis=0).sum():
        facts.append(f"{count} missing pixels taken as zero")
    return Sky(maps, ordering == "NESTED", f"{path}: {'; '.join(facts)}", band_limited=False)


def _keyword(header: Any, name: str) -> str:
    return str(header.get(name, "")).strip().upper()


def _healpix_table(hdus: Any) -> Any:
    for hdu in hdus:
        if hasattr(hdu, "columns") and (
            _keyword(hdu.header, "PIXTYPE") == "HEALPIX" or "NSIDE" in hdu.header
        ):
            return hdu
    raise ValueError("it holds no table with PIXTYPE = HEALPIX or an NSIDE")


def _ordering(header: Any) -> str:
    ordering = _keyword(header, "ORDERING")
    if ordering not in ("RING", "NEST", "NESTED"):
        raise ValueError(f"its ORDERING keyword must be RING or NESTED; got {ordering or 'none'}")
    return "RING" if ordering == "RING" else "NESTED"


def _stokes_columns(names: list[str]) -> list[str]:
    """Only names tell Q and U (Q_STOKES, Q-POLARISATION, Stokes Q) from hit counts or variances."""
    words = [re.split("[^A-Z]+", name.upper()) for name in names]
    return names[:3] if len(names) >= 3 and "Q" in words[1] and "U" in words[2] else names[:1]
