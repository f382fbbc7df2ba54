"""Wigner's D-matrices from their definition, as exponentials of angular momentum."""

import numpy as np


def small_d(L, betas):
    """d^l_mn(β) = <m| exp(-iβ Jy) |n> as [β, l, L - 1 + m, L - 1 + n]."""
    d = np.zeros((len(betas), L, 2 * L - 1, 2 * L - 1))
    for l in range(L):
        m = np.arange(-l, l)
        raising = np.diag(np.sqrt((l - m) * (l + m + 1)), -1)
        vectors = np.linalg.eigh((raising - raising.T) / 2j)[1]
        phases = np.exp(-1j * np.outer(betas, np.arange(-l, l + 1)))
        held = slice(L - 1 - l, L + l)
        d[:, l, held, held] = ((vectors * phases[:, None]) @ vectors.conj().T).real
    return d


def rotated(flm, alpha, beta, gamma):
    L = flm.shape[-2]
    m = np.arange(1 - L, L)
    turned = np.einsum("lmn,...ln->...lm", small_d(L, [beta])[0], flm * np.exp(-1j * m * gamma))
    return turned * np.exp(-1j * m * alpha)


def signal(flmn, betas, alphas):
    """At the points (β, α), as [..., γ, point]."""
    N, L = (flmn.shape[-3] + 1) // 2, flmn.shape[-2]
    m, n = np.arange(1 - L, L), np.arange(1 - N, N)
    d = small_d(L, betas)[..., L - N : L + N - 1] * ((2 * np.arange(L) + 1) / (8 * np.pi**2))[:, None, None]
    slices = np.einsum("...nlm,plmn,pm->...np", flmn, d, np.exp(1j * np.outer(alphas, m)))
    return np.exp(2j * np.pi * np.outer(np.arange(2 * N - 1), n) / (2 * N - 1)) @ slices
