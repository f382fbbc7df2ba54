"""Masked surveys, and the exact fits to them by dense algebra on ducc0's harmonics."""

from functools import lru_cache

import ducc0
import numpy as np
from scipy.linalg import lstsq

import numbasht.grids
from tests.helpers import references


def survey(nside, sky, b_over_e=None):
    """Return the weights and the prior of a survey with uneven depth, for L = 2 nside.

    A "galaxy" or a "patch" has small holes too. The signal falls below the noise near 0.6 L.
    """
    L, rng = 2 * nside, np.random.default_rng(1)
    x, y, z = vectors = ducc0.healpix.Healpix_Base(nside, "RING").pix2vec(np.arange(12 * nside**2)).T
    galaxy = 0.15 + 0.2 * np.clip(x, 0, 1) ** 2 + 0.05 * np.sin(7 * np.arctan2(y, x))
    seen = (z > 0.6) & (x > -0.3) if sky == "patch" else abs(z) > galaxy
    for centre in rng.normal(size=(nside // 2, 3)):
        seen &= centre / np.linalg.norm(centre) @ vectors < np.cos(rng.uniform(2, 8) / nside)
    depth = 1 / np.sqrt(1.002 - (0.5 * y + 0.866 * z) ** 2)
    if sky == "whole":
        seen, depth = True, depth**2
    l = np.arange(L)
    spectrum = 7 * (L / (l + 1.0)) ** 2 * np.exp(-((l / (0.35 * L)) ** 2))
    prior = spectrum if b_over_e is None else np.outer([1, b_over_e], spectrum)
    return seen * depth / depth.mean() * 4 * np.pi / len(z), prior


def unit_coefficients(L, spin):
    """Return the real unknowns of the packed layout: each one's field, entry and value, with a norm of 1."""
    l, m = references.degrees_and_orders(L)
    exists = np.stack([l >= spin, (l >= spin) & (m > 0)], -1)
    field, entry, part = np.nonzero(np.broadcast_to(exists, (2 if spin else 1, *exists.shape)))
    return field, entry, 1j**part / np.sqrt(1 + (m[entry] > 0))


def harmonics(L, spin, grid, chosen=slice(None)):
    """Return packed synthesis on a `Grid`, as a matrix [value of a map, chosen real unknown]."""
    theta, phi = (np.broadcast_to(angle, grid.shape).ravel() for angle in (grid.theta, grid.phi))
    rings, ring = np.unique(theta, return_inverse=True)
    l, m = references.degrees_and_orders(L)
    phases = (1 + (np.arange(L)[:, None] > 0)) * np.exp(1j * np.outer(np.arange(L), phi))
    columns = []
    for field, entry, value in zip(*(each[chosen] for each in unit_coefficients(L, spin)), strict=True):
        alm = np.zeros((2 if spin else 1, L), complex)
        alm[field, l[entry]] = value
        order = {"mval": m[[entry]].astype("u8"), "mstart": np.zeros(1, "u8")}
        modes = ducc0.sht.alm2leg(alm=alm, lmax=L - 1, theta=rings, spin=spin, **order)[:, ring, 0]
        columns.append((modes * phases[m[entry]]).real.ravel())
    return np.array(columns).T


design = lru_cache(32)(harmonics)


def packed(x, L, spin):
    """Return the coefficients that have these real unknowns, as [field, entry]."""
    field, entry, value = unit_coefficients(L, spin)
    alm = np.zeros((2 if spin else 1, L * (L + 1) // 2), complex)
    np.add.at(alm, (field, entry), x * value)
    return alm


def variances(prior, L, spin):
    field, entry, _ = unit_coefficients(L, spin)
    return np.broadcast_to(prior, (2 if spin else 1, L))[field, references.degrees_and_orders(L)[0][entry]]


def symmetry_classes(L):
    """Label the scalar unknowns that stay apart on HEALPix, if the weights depend only on |latitude|."""
    _, entry, value = unit_coefficients(L, 0)
    l, m = (each[entry] for each in references.degrees_and_orders(L))
    return np.minimum(m % 4, -m % 4) + 3 * ((l + m) % 2) + 6 * (value.imag != 0)


def exact_fit(L, spin, grid, f, weights=1.0, prior=np.inf, classes=None):
    """Return the minimiser of least norm. It never forms the normal matrix, which would lose digits."""
    roots = np.sqrt(np.broadcast_to(weights, f.shape)).ravel()
    rows = np.argsort(-roots)[: np.count_nonzero(roots)]  # Heavy rows first keep the factorisation stable.
    variance = variances(prior, L, spin)
    x = np.zeros(len(variance))
    for label in [None] if classes is None else np.unique(classes):
        free = (variance > 0) & (classes == label)
        columns = design(L, spin, grid)[:, free] if classes is None else harmonics(L, spin, grid, free)
        matrix = np.vstack([columns[rows] * roots[rows, None], np.diag(variance[free] ** -0.5)])
        data = np.pad(f.ravel()[rows] * roots[rows], (0, free.sum()))
        x[free] = lstsq(matrix, data, cond=1e-14, lapack_driver="gelsy")[0]
    alm = packed(x, L, spin)
    return alm if spin else alm[0]


def random_fit(seed):
    """Return a plan's arguments, and those of its `solve`, for a problem that may be very hard."""
    rng = np.random.default_rng(seed)
    L, spin = int(rng.choice([4, 9, 16])), int(rng.choice([0, 0, 1, 2]))
    scatter = np.random.default_rng(L)
    grid = [
        numbasht.grids.healpix(L // 2 + 1),
        numbasht.grids.healpix(L // 3),
        numbasht.grids.latlon(np.linspace(90, -90, L + 3), np.arange(2 * L + 2) * 180 / (L + 1)),
        numbasht.grids.points(
            np.arccos(scatter.uniform(-1, 1, 3 * L * L)), scatter.uniform(0, 7, 3 * L * L), epsilon=1e-13
        ),
    ][rng.integers(4)]
    theta, phi = np.broadcast_arrays(grid.theta, grid.phi)
    axis = rng.uniform(0, np.pi)
    height = np.cos(theta) * np.cos(axis) + np.sin(theta) * np.sin(axis) * np.cos(phi)
    size = rng.uniform(0.05, 0.9)
    seen = [height < 2, height < size, abs(height) > size / 2, height > size, rng.random(grid.shape) > size][
        rng.integers(5)
    ]
    contrast = 10 ** rng.uniform(0, 10)
    depth = [
        1.0,
        rng.uniform(0.2, 5, (2, *grid.shape) if spin else grid.shape),
        np.where(height > 0, contrast, 1),
        np.where(rng.random(grid.shape) < 0.01, contrast, 1),
    ][rng.integers(4)]
    l = np.arange(L)
    spectrum = (
        10 ** rng.uniform(-2, 8)
        * (l + 1.0) ** -rng.uniform(0, 4)
        * ([[1], [10 ** rng.uniform(-3, 0)]] if spin else 1)
    )
    prior = [spectrum, spectrum * (l > 1), np.where(l > 1, spectrum, np.inf), None][rng.integers(4)]
    matrix = design(L, spin, grid)
    f = matrix @ (rng.normal(size=matrix.shape[1]) * variances(spectrum, L, spin) ** 0.5)
    f = (f + rng.choice([0, 1]) * rng.normal(size=f.size)).reshape((2,) * bool(spin) + grid.shape)
    plan = {"L": L, "spin": spin, "sampling": grid, "precision": str(rng.choice(["double", "single"]))}
    return plan, {"f": f, "weights": seen * depth, "prior": prior, "tol": 10.0 ** -rng.choice([2, 4, 7, 10])}
