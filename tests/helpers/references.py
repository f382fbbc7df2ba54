"""Outside references, in numbasht's conventions."""

import ducc0
import numpy as np

GEOMETRIES = {"mw": "MW", "mwss": "CC", "dh": "F1", "gl": "GL", "cc": "CC", "f1": "F1"}


def error(result, reference):
    """Relative, in the L2 norm."""
    assert np.shape(result) == np.shape(reference)
    return np.linalg.norm(np.ravel(result - reference)) / np.linalg.norm(np.ravel(reference))


def noise(rng, shape, real=False):
    return rng.normal(size=shape) if real else rng.normal(size=shape) + 1j * rng.normal(size=shape)


def degrees_and_orders(L, mmax=None):
    """Of the packed layout."""
    m, l = np.triu_indices(L if mmax is None else mmax + 1, m=L)
    return l, m


def random_flm(rng, L, spin=0, real=False, L_lower=0, batch=()):
    """Every valid entry is filled, an imaginary m = 0 too unless the map is real."""
    l, m = np.ogrid[:L, 1 - L : L]
    flm = noise(rng, (*batch, L, 2 * L - 1)) * (l >= np.maximum(abs(m), max(abs(spin), L_lower)))
    return (flm + mirrored(flm)) / np.sqrt(2) if real else flm


def random_alm(rng, L, spin=0, mmax=None, batch=()):
    l, m = degrees_and_orders(L, mmax)
    alm = noise(rng, (*batch, *([2] if spin else []), l.size)) * (l >= spin)
    return np.where(m == 0, alm.real, alm)


def mirrored(flm):
    """(-1)^m conj(f[l, -m])."""
    L = flm.shape[-2]
    return flm[..., ::-1].conj() * (-1.0) ** np.arange(1 - L, L)


def to_packed(flm):
    L = flm.shape[-2]
    l, m = degrees_and_orders(L)
    return flm[..., l, L - 1 + m]


def to_2d(alm, L):
    """Of a real field."""
    l, m = degrees_and_orders(L)
    flm = np.zeros((*alm.shape[:-1], L, 2 * L - 1), complex)
    flm[..., l, L - 1 - m] = alm.conj() * (-1.0) ** m
    flm[..., l, L - 1 + m] = alm
    return flm


def _healpix(nside):
    return ducc0.healpix.Healpix_Base(nside, "RING").sht_info()


def ducc_synthesis(alm, L, spin, sampling, shape, mmax=None):
    """Packed coefficients to real maps of `shape`."""
    common = {"alm": np.atleast_2d(alm), "lmax": L - 1, "mmax": mmax, "spin": spin, "nthreads": 0}
    if sampling == "healpix":
        maps = ducc0.sht.synthesis(**common, **_healpix(round((shape[0] / 12) ** 0.5)))
    else:
        maps = ducc0.sht.synthesis_2d(**common, geometry=GEOMETRIES[sampling], ntheta=shape[0], nphi=shape[1])
    return maps if spin else maps[0]


def ducc_adjoint(maps, L, spin, sampling, mmax=None, weighted=False):
    maps = maps if spin else maps[None]
    common = {"map": maps, "lmax": L - 1, "mmax": mmax, "spin": spin, "nthreads": 0}
    if sampling == "healpix":
        alm = ducc0.sht.adjoint_synthesis(**common, **_healpix(round((maps.shape[1] / 12) ** 0.5)))
        alm *= 4 * np.pi / maps.shape[1] if weighted else 1
    else:
        function = ducc0.sht.analysis_2d if weighted else ducc0.sht.adjoint_synthesis_2d
        alm = function(**common, geometry=GEOMETRIES[sampling])
    return alm if spin else alm[0]


def inverse(flm, spin, sampling, shape):
    """A complex map from the 2d layout, by ducc0."""
    L = flm.shape[0]
    if spin < 0:
        return (-1) ** spin * inverse(mirrored(flm), -spin, sampling, shape).conj()
    parts = to_packed(np.stack([flm + mirrored(flm), (flm - mirrored(flm)) / 1j]) / 2)
    if spin:
        q, u = ducc_synthesis(-parts, L, spin, sampling, shape)
    else:
        q, u = (ducc_synthesis(part, L, 0, sampling, shape) for part in parts)
    return q + 1j * u


def adjoint(f, L, spin, sampling, weighted=False):
    """The adjoint of `inverse`, or with `weighted` ducc0's analysis."""
    if spin < 0:
        return (-1) ** spin * mirrored(adjoint(f.conj(), L, -spin, sampling, weighted))
    parts = np.stack([f.real, f.imag])
    if spin:
        e, b = -ducc_adjoint(parts, L, spin, sampling, weighted=weighted)
    else:
        e, b = (ducc_adjoint(part, L, 0, sampling, weighted=weighted) for part in parts)
    return to_2d(e, L) + 1j * to_2d(b, L)


def forward(f, L, spin, sampling, iterations=0, L_lower=0):
    """ducc0's analysis, refined as healpy refines it, with the degrees below `L_lower` cut in every pass."""
    kept = np.arange(L)[:, None] >= L_lower
    flm = kept * adjoint(f, L, spin, sampling, weighted=True)
    for _ in range(iterations):
        flm += kept * adjoint(f - inverse(flm, spin, sampling, f.shape), L, spin, sampling, weighted=True)
    return flm


def inner_product(a, b, weights=1):
    return np.sum(weights * np.conj(a) * b)
