"""HEALPix's pixel windows, `pixwin`, and the storage of tables that the pixel weights share with them.

healpy downloads its tables. Here a table is read from the caller's `datapath` if it is there, and is
otherwise computed once and kept on disk.

A pixel window follows from the moments of the distance between two points of a pixel. For points a and b of
a pixel with centre c, let u = |a - b|² / 4. Let A be the area of the triangle abc, which is the angle by
which a spin field's frame rotates on the way round it. Averaged over the points and the pixels,

    W_l² = Σ_k c_k <(1 - u)^s cos(s A) u^k>
    c_0 = 1,  c_(k+1) = c_k (k - l + s) (k + l + s + 1) / (k + 1)²

which is the series of Wigner's d^l_ss in u.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numbasht._compiler import disk_cache
from numbasht._geometry.rings import Floats
from numbasht._memo import memoised
from numbasht._runtime.call import constant_when_compiled
from numbasht.healpy._inputs import bound, checked_nside, truth

_TERMS = 24  # This is enough up to l = 4 nside. Far beyond that, the series loses its digits.
_NODES = 8  # Each Gauss rule has this many. More change a window by under 1e-11.
_SPINS = np.array([[0], [2]])

# Reading and keeping tables


def _read_datapath(datapath: Any) -> str:
    if not isinstance(datapath, str | bytes | os.PathLike):
        raise TypeError(f"datapath must be a folder's path, or None; got {datapath!r}")
    folder = os.path.abspath(os.path.expanduser(os.fsdecode(datapath)))
    if not os.path.isdir(folder):
        raise ValueError(f"datapath must be a folder, or None to have the tables computed; got {datapath!r}")
    return folder


@memoised(8)
def _read_table(path: str, shape: tuple[int, int], _version: tuple[int, int]) -> Floats:
    """Read a FITS table. `_version` is only a part of the cache's key, so a changed file is read again."""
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
    """Return HEALPix's table ``[column, row]`` from `datapath`, or None if that has no file of this name.

    Later calls share the array.
    """
    if datapath is None:
        return None
    path = os.path.join(_read_datapath(datapath), name)
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return _read_table(path, shape, (status.st_mtime_ns, status.st_size))


def kept(name: str, compute: Callable[[], Floats]) -> Floats:
    """Return a flat table from the compile cache's folder, and compute it if it is missing or damaged.

    A change to how a table is computed needs a new `name`.
    """
    stored = disk_cache.read_file(name)
    if stored is None:
        stored = compute().astype("<f8").tobytes()
        disk_cache.write_file(name, stored)
    return np.frombuffer(stored, "<f8").astype(float)


# Computing the windows


def _gauss_rule_for_sum(first: float, count: float) -> Iterator[tuple[float, float]]:
    """Return the nodes and weights that replace a sum over `count` terms, at first, first + 1, ….

    A large `count` need not be whole.
    """
    k = np.arange(1, min(_NODES, round(count)))
    nodes, vectors = np.linalg.eigh(np.diag(k * np.sqrt((count**2 - k**2) / (16.0 * k**2 - 4)), -1))
    return zip(first + (count - 1) / 2 + nodes, count * vectors[0] ** 2, strict=True)


def _sample_pixels(nside: int) -> Iterator[tuple[float, float, float]]:
    """Yield a few pixels that stand for a northern quadrant.

    Each is a ring, a position along that ring, and the number of pixels that it stands for.
    """
    first = 1
    while first < nside:  # Shapes change quickly near the pole, so each octave of rings has its own rule.
        for ring, ring_weight in _gauss_rule_for_sum(first, min(first, nside - first)):
            for position, weight in _gauss_rule_for_sum(0, ring):
                yield ring, position, ring_weight * weight
        first *= 2
    for position, weight in _gauss_rule_for_sum(0, nside):
        yield nside, position, weight
    if nside > 1:  # Along a ring of the equatorial belt, all pixels are alike.
        for ring, ring_weight in _gauss_rule_for_sum(nside + 1, nside - 1):
            yield ring, 0, nside * ring_weight
    yield 2 * nside, 0, nside / 2


def _points(nside: int, ring: float, position: float, down: Any, across: Any) -> Floats:
    """Return unit vectors ``[axis, point]``, at offsets from a pixel's centre, in rings and in pixels."""
    r = ring + down
    one_minus_cos = np.where(r < nside, r * r / (3 * nside**2), (2 * r / nside - 1) / 3)
    phi = np.pi / 2 * (position + 0.5 + across + np.where(r < nside, down / 2, 0)) / np.minimum(r, nside)
    sin = np.sqrt(one_minus_cos * (2 - one_minus_cos))
    return np.array([sin * np.cos(phi), sin * np.sin(phi), 1 - one_minus_cos])


def _moments(nside: int) -> Floats:
    """Return the averages ``[spin, k]`` in the module's formula, with u nside² in place of u."""
    # A pixel is two triangles that meet along its ring, and each gets a product of Gauss rules.
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    width = np.repeat((nodes + 1) / 2, _NODES)
    down = np.r_[width - 1, 1 - width]
    across = np.tile(width * np.tile(nodes, _NODES) / 2, 2)
    point_weights = np.tile(width * np.outer(weights, weights).ravel(), 2) / 4

    a, b = np.triu_indices(point_weights.size)
    pair_weights = point_weights[a] * point_weights[b] * np.where(a == b, 1, 2)
    total = np.zeros((2, _TERMS))
    powers = np.ones((_TERMS, a.size))
    for ring, position, count in _sample_pixels(nside):
        centre = _points(nside, ring, position, np.zeros(1), 0.0)
        offsets = _points(nside, ring, position, down, across) - centre
        u = sum((coordinate[a] - coordinate[b]) ** 2 for coordinate in offsets) / 4
        squared_offsets = (offsets**2).sum(0)
        volume = np.einsum("xa,xb->ab", np.cross(centre, offsets, axis=0), offsets)[a, b]
        area = 2 * np.arctan2(volume, 4 - 2 * u - (squared_offsets[a] + squared_offsets[b]) / 2)
        scaled = u * nside**2
        for k in range(1, _TERMS):
            np.multiply(powers[k - 1], scaled, out=powers[k])
        factors = np.array([pair_weights, pair_weights * (1 - u) ** 2 * np.cos(2 * area)])
        # `einsum` keeps out of BLAS, whose sums depend on the number of threads.
        total += count * np.einsum("sp,kp->sk", factors, powers)
    return total / (1.5 * nside**2)


@memoised(32)
def _computed_windows(nside: int) -> Floats:
    moments = kept(f"pixel-moments-1-nside-{nside}", lambda: _moments(nside).T).reshape(-1, 2)
    l = np.arange(4.0 * nside + 1)
    squares = np.zeros((2, l.size))
    c = np.ones((2, l.size))
    for k, moment in enumerate(moments):
        squares += moment[:, None] * c
        c *= (k - l + _SPINS) * (k + l + _SPINS + 1) / ((k + 1) * nside) ** 2
    squares[0, 0] = 1  # This is exact, so that a map's mean is kept.
    return np.sqrt(np.where(l >= _SPINS, squares, 0))


@constant_when_compiled
def pixel_windows(nside: int, datapath: Any = None) -> Floats:
    """Return the windows of temperature and polarisation up to l = 4 nside. Later calls share the array."""
    name = f"pixel_window_functions/pixel_window_n{nside:04d}.fits"
    table = published(datapath, name, (2, 4 * nside + 1))
    return _computed_windows(nside) if table is None else table


def pixwin(nside: int, pol: bool = False, lmax: int | None = None, datapath: Any = None) -> Any:
    """Return the factor by which averaging over HEALPix pixels damps each degree.

    Parameters
    ----------
    nside : int
        It need not be a power of 2.
    pol : bool
        Return polarisation's window too.
    lmax : int, optional
        By default ``3 * nside - 1``. The window ends at ``4 * nside`` whatever this is.
    datapath : path, optional
        A folder of HEALPix's tables. If it has this window, that is read. Otherwise it is computed.

    Returns
    -------
    float64 NumPy array, or with `pol` a tuple of two

    Examples
    --------
    >>> import numbasht.healpy as hp
    >>> hp.pixwin(16, lmax=2).round(6)
    array([1.      , 0.999636, 0.99891 ])
    """
    nside = checked_nside("nside", nside)
    pol = truth("pol", pol)
    degrees = 3 * nside if lmax is None else bound("lmax", lmax, 0) + 1
    temperature, polarisation = (row[:degrees].copy() for row in pixel_windows(nside, datapath))
    return (temperature, polarisation) if pol else temperature
