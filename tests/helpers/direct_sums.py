"""Harmonics and grids from their definitions, in extended precision. They share nothing with numbasht."""

import math

import numpy as np
import pytest

Extended = np.longdouble
PI = 4 * np.arctan(Extended(1))

needs_extended_precision = pytest.mark.skipif(
    np.finfo(Extended).eps > 1e-18, reason="long double is no wider than double here"
)


def harmonics(L, orders, spin, thetas):
    """Yields sYlm(θ, 0) as [ring, order] for l = 0 … L - 1, by the recurrence of Wigner's d in l."""
    n, thetas = -spin, np.asarray(thetas, Extended)[:, None]
    m = np.asarray(orders, Extended)
    lowest = np.maximum(abs(m), abs(n))
    binomials = np.array([Extended(str(math.comb(2 * max(abs(k), abs(n)), abs(k - n)))) for k in orders])
    first = np.sqrt(binomials) * np.sin(thetas / 2) ** abs(m - n) * np.cos(thetas / 2) ** abs(m + n)
    first *= (-1) ** np.maximum(m - n, 0)

    def root(l):
        return np.sqrt(np.where(l > lowest, (l * l - m * m) * (l * l - n * n), 0))

    before = now = np.zeros_like(first)
    for l in np.arange(L, dtype=Extended):
        now = np.where(l == lowest, first, now)
        yield (-1) ** spin * np.sqrt((2 * l + 1) / (4 * PI)) * now
        if l == 0:
            before, now = now, np.cos(thetas) * now
        else:
            numerator = (2 * l + 1) * (l * (l + 1) * np.cos(thetas) - m * n) * now - (l + 1) * root(
                l
            ) * before
            before, now = now, numerator / (l * np.where(l >= lowest, root(l + 1), 1))


def healpix_rings(nside):
    """Each ring's colatitude and its pixels' longitudes."""
    for ring in range(1, 4 * nside):
        i = min(ring, 4 * nside - ring)
        if i < nside:
            theta, count, shift = 2 * np.arcsin(i / (np.sqrt(Extended(6)) * nside)), 4 * i, 0.5
        else:
            theta, count = np.arccos(Extended(4 * nside - 2 * i) / (3 * nside)), 4 * nside
            shift = 0.5 * ((i - nside) % 2 == 0)
        yield theta if ring == i else PI - theta, (np.arange(count) + shift) * 2 * PI / count


def rectangular_rings(sampling, ntheta, nphi):
    t = np.arange(ntheta, dtype=Extended)
    if sampling == "gl":
        x = -np.polynomial.legendre.leggauss(ntheta)[0].astype(Extended)
        series = (np.arange(ntheta + 1) == ntheta).astype(Extended)
        slope = np.polynomial.legendre.legval(x, np.polynomial.legendre.legder(series))
        thetas = np.arccos(x - np.polynomial.legendre.legval(x, series) / slope)
    elif sampling in ("mwss", "cc"):
        thetas = t * PI / (ntheta - 1)
    else:
        thetas = (2 * t + 1) * PI / (2 * ntheta - (sampling == "mw"))
    return [(theta, np.arange(nphi) * 2 * PI / nphi) for theta in thetas]


def synthesis(flm, orders, spin, rings):
    """The pixels of `rings`, one ring after another, from flm[l, order]."""
    thetas, longitudes = zip(*rings, strict=True)
    modes = sum(
        row * values for row, values in zip(flm, harmonics(len(flm), orders, spin, thetas), strict=True)
    )
    return np.concatenate(
        [np.exp(1j * np.outer(phis, orders)) @ ring for phis, ring in zip(longitudes, modes, strict=True)]
    )


def adjoint_synthesis(f, L, spin, rings):
    thetas, longitudes = zip(*rings, strict=True)
    orders = range(1 - L, L)
    by_ring = np.split(f.ravel(), np.cumsum([phis.size for phis in longitudes])[:-1])
    modes = np.array(
        [ring @ np.exp(-1j * np.outer(phis, orders)) for phis, ring in zip(longitudes, by_ring, strict=True)]
    )
    return np.array([(values * modes).sum(axis=0) for values in harmonics(L, orders, spin, thetas)])
