"""HEALPix pixel windows, from the moments of the distance between two points of a pixel.

For points a and b of a pixel with centre c, let u = |a - b|² / 4 and let A be the area of the triangle abc,
by which a spin field's frame turns on the way round. Averaged over the points and the pixels,

    W_l² = Σ_k c_k <(1 - u)^s cos(s A) u^k>
    c_0 = 1,  c_(k+1) = c_k (k - l + s) (k + l + s + 1) / (k + 1)²

which is the series of d^l_ss in u.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from numbasht._geometry.rings import Floats
from numbasht._runtime.call import constant_when_compiled
from numbasht.healpy._arguments import bound, checked_nside, truth
from numbasht.healpy._tables import kept, published

_TERMS = 24  # enough up to l = 4 nside. Far beyond that, the series cancels.
_NODES = 8  # of each Gauss rule. More change a window by under 1e-11.
_SPINS = np.array([[0], [2]])


def _sum_rule(first: float, count: float) -> Iterator[tuple[float, float]]:
    """Gauss's nodes and weights for a sum over first, first + 1, …. A large `count` need not be whole."""
    k = np.arange(1, min(_NODES, round(count)))
    nodes, vectors = np.linalg.eigh(np.diag(k * np.sqrt((count**2 - k**2) / (16.0 * k**2 - 4)), -1))
    return zip(first + (count - 1) / 2 + nodes, count * vectors[0] ** 2, strict=True)


def _sample_pixels(nside: int) -> Iterator[tuple[float, float, float]]:
    """The ring, the place in it, and the number of pixels in a northern quadrant that each stands for."""
    first = 1
    while first < nside:  # shapes change quickly near the pole, so each octave of rings has its own rule
        for ring, rings in _sum_rule(first, min(first, nside - first)):
            yield from ((ring, place, rings * places) for place, places in _sum_rule(0, ring))
        first *= 2
    yield from ((nside, place, places) for place, places in _sum_rule(0, nside))
    if nside > 1:  # along a ring of the belt, all pixels are alike
        yield from ((ring, 0, nside * rings) for ring, rings in _sum_rule(nside + 1, nside - 1))
    yield 2 * nside, 0, nside / 2


def _points(nside: int, ring: float, place: float, down: Any, across: Any) -> Floats:
    """Unit vectors ``[axis, point]``, at offsets from a pixel's centre that count rings and pixels."""
    r = ring + down
    depth = np.where(r < nside, r * r / (3 * nside**2), (2 * r / nside - 1) / 3)  # 1 - cos θ
    phi = np.pi / 2 * (place + 0.5 + across + np.where(r < nside, down / 2, 0)) / np.minimum(r, nside)
    sin = np.sqrt(depth * (2 - depth))
    return np.array([sin * np.cos(phi), sin * np.sin(phi), 1 - depth])


def _moments(nside: int) -> Floats:
    """``[spin, k]``, of u nside². A pixel is two triangles, which meet along its ring."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    width = np.repeat((nodes + 1) / 2, _NODES)
    down, across = np.r_[width - 1, 1 - width], np.tile(width * np.tile(nodes, _NODES) / 2, 2)
    shares = np.tile(width * np.outer(weights, weights).ravel(), 2) / 4
    a, b = np.triu_indices(shares.size)
    pair_shares, total = shares[a] * shares[b] * np.where(a == b, 1, 2), np.zeros((2, _TERMS))
    powers = np.ones((_TERMS, a.size))
    for ring, place, count in _sample_pixels(nside):
        centre = _points(nside, ring, place, np.zeros(1), 0.0)
        offsets = _points(nside, ring, place, down, across) - centre
        u, squares = sum((each[a] - each[b]) ** 2 for each in offsets) / 4, (offsets**2).sum(0)
        volume = np.einsum("xa,xb->ab", np.cross(centre, offsets, axis=0), offsets)[a, b]
        area = 2 * np.arctan2(volume, 4 - 2 * u - (squares[a] + squares[b]) / 2)
        scaled = u * nside**2
        for k in range(1, _TERMS):
            np.multiply(powers[k - 1], scaled, out=powers[k])
        factors = np.array([pair_shares, pair_shares * (1 - u) ** 2 * np.cos(2 * area)])
        total += count * np.einsum("sp,kp->sk", factors, powers)  # BLAS's sums depend on its threads
    return total / (1.5 * nside**2)


@lru_cache(32)
def _computed(nside: int) -> Floats:
    l = np.arange(4.0 * nside + 1)
    squares, factors = np.zeros((2, l.size)), np.ones((2, l.size))
    for k, moments in enumerate(
        kept(f"pixel-moments-1-nside-{nside}", lambda: _moments(nside).T).reshape(-1, 2)
    ):
        squares += moments[:, None] * factors
        factors *= (k - l + _SPINS) * (k + l + _SPINS + 1) / ((k + 1) * nside) ** 2
    squares[0, 0] = 1  # not only to rounding, so that a map's mean is kept
    return np.sqrt(np.where(l >= _SPINS, squares, 0))


@constant_when_compiled
def pixel_windows(nside: int, datapath: Any = None) -> Floats:
    """Temperature's and polarisation's, up to l = 4 nside. Later calls share the array."""
    name = f"pixel_window_functions/pixel_window_n{nside:04d}.fits"
    table = published(datapath, name, (2, 4 * nside + 1))
    return _computed(nside) if table is None else table


def pixwin(nside: int, pol: bool = False, lmax: int | None = None, datapath: Any = None) -> Any:
    """The factor by which averaging over HEALPix pixels damps each degree.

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
    nside, pol = checked_nside("nside", nside), truth("pol", pol)
    degrees = 3 * nside if lmax is None else bound("lmax", lmax, 0) + 1
    temperature, polarisation = (row[:degrees].copy() for row in pixel_windows(nside, datapath))
    return (temperature, polarisation) if pol else temperature
