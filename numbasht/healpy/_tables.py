"""HEALPix's tables: read from `datapath`, or computed once and kept on disk. None is downloaded."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from numbasht._compiler import disk_cache
from numbasht._geometry.rings import Floats


def _folder(datapath: Any) -> str | None:
    if datapath is None:
        return None
    if not isinstance(datapath, str | bytes | os.PathLike):
        raise TypeError(f"datapath must be a folder's path, or None; got {datapath!r}")
    if not os.path.isdir(folder := os.path.abspath(os.path.expanduser(os.fsdecode(datapath)))):
        raise ValueError(f"datapath must be a folder, or None to have the tables computed; got {datapath!r}")
    return folder


@lru_cache(8)
def _read(path: str, shape: tuple[int, int], _version: tuple[int, int]) -> Floats:
    try:
        from astropy.io import fits
    except ImportError as cause:
        raise ImportError(
            f"reading {path} needs astropy; run `pip install astropy`, or pass datapath=None"
        ) from cause
    try:
        with open(path, "rb") as file:
            table = fits.getdata(file, 1, memmap=False)
            columns = np.array([table.field(column).ravel() for column in range(shape[0])], float)
        if columns.shape != shape or not np.isfinite(columns).all():
            raise ValueError(f"each column should have {shape[1]} finite numbers")
    except (OSError, ValueError, TypeError, LookupError, AttributeError, fits.VerifyError) as cause:
        raise ValueError(
            f"datapath holds {path}, which cannot be read ({cause}); "
            "replace that file, or pass datapath=None to have the table computed"
        ) from cause
    return columns


def published(datapath: Any, name: str, shape: tuple[int, int]) -> Floats | None:
    """The table ``[column, row]``, which later calls share, or None if there is no such file."""
    if (folder := _folder(datapath)) is None or not os.path.exists(path := os.path.join(folder, name)):
        return None
    status = os.stat(path)
    return _read(path, shape, (status.st_mtime_ns, status.st_size))


def kept(name: str, compute: Callable[[], Floats]) -> Floats:
    """Flat, from the compile cache, unless missing or damaged there. A new recipe needs a new `name`."""
    if (stored := disk_cache.read_file(name)) is None:
        disk_cache.write_file(name, stored := compute().astype("<f8").tobytes())
    return np.frombuffer(stored, "<f8").astype(float)
