"""Inputs and the comparison that the tests of `numbasht.healpy` share."""

import numpy as np

from tests.helpers.references import degrees_and_orders, noise

NSIDE, NPIX, LMAX = 8, 768, 16


def random_alms(rng, *leading, lmax=LMAX, mmax=None):
    """Every entry is filled, those that the transforms ignore too."""
    return noise(rng, (*leading, degrees_and_orders(lmax + 1, mmax)[0].size))


def spectra(count, degrees=LMAX + 1):
    """By diagonals, all different, and positive definite."""
    amplitudes = {1: [1], 3: [3, 2, 1], 4: [3, 2, 1, 0.9], 6: [3, 2, 1, 0.9, 0.4, -0.3]}[count]
    return np.array([size / (np.arange(degrees) + 5.0 + row) for row, size in enumerate(amplitudes)])


def assert_same(ours, theirs, tolerance=1e-12):
    """In structure, shape and dtype, and in each row's values relative to that row's largest."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, list | tuple):
        for our_part, their_part in zip(ours, theirs, strict=True):
            assert_same(our_part, their_part, tolerance)
        return
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    np.testing.assert_array_equal(np.ma.getmaskarray(ours), np.ma.getmaskarray(theirs))
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    scale = np.abs(np.where(np.abs(theirs) > 1e29, 0, theirs)).max(axis=-1, keepdims=True)
    assert np.all(np.abs(ours - theirs) <= tolerance * scale), np.abs(ours - theirs).max()
