"""`Key`: Philox's published numbers, and the statistics of the skies drawn from them."""

import dataclasses
import pickle

import numpy as np
import pytest

import numbasht.healpy as hp
from numbasht._frameworks.dispatch import dispatch
from numbasht._frameworks.random import key_numbers
from numbasht._runtime.call import cached_call
from numbasht.kernels.philox import philox
from tests.helpers.healpy_inputs import LMAX, NSIDE, assert_same, spectra
from tests.helpers.references import degrees_and_orders

stats = pytest.importorskip("scipy.stats")

# Counter, key and result, from tests/kat_vectors of Random123.
PUBLISHED = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.mark.parametrize("line", PUBLISHED)
def test_the_generator_gives_the_published_numbers(line):
    words = [int(word, 16) for word in line.split()]
    assert list(philox(*words[:6])) == words[6:]


def documented(seed, realisation, field, l, m):
    a, b, c, d = philox(int(l), int(m), field, realisation, seed % 2**32, seed >> 32)
    u, v = (((a << 32 | b) >> 12) + 0.5) / 2**52, ((c << 32 | d) >> 12) / 2**52
    pair = np.sqrt(-2 * np.log(u)) * np.exp(2j * np.pi * v)
    return pair / np.sqrt(2) if m else pair.real


@pytest.mark.parametrize("seed", [0, 0x299F31D0A4093822, 2**64 - 1])
def test_the_kernel_draws_the_documented_numbers(any_method, seed):
    sizes = {"L": 5, "mmax": 3, "fields": 2, "pairs": 2, "degrees": 5}
    call = cached_call(
        "product", any_method, given="matrix", wanted="left", weights="noise", storage="key", **sizes
    )
    realisations, places = [0, 1, 70001], list(zip(*degrees_and_orders(5, 3), strict=True))
    found = dispatch(call, np.ones((3, 2, 5)), key_numbers(hp.Key(seed), (70002,))[realisations])
    expected = [
        [[documented(seed, r, field, *at) for at in places] for field in (0, 1)] for r in realisations
    ]
    assert_same(found, np.array(expected), 1e-14)


def test_a_sky_is_fixed_by_realisation_field_degree_and_order():
    l, m = degrees_and_orders(31, None)
    large = hp.synalm(spectra(6, 31), new=True, rng=hp.Key(5), batch=(2, 2))
    small = hp.synalm(spectra(6, 31), 9, 4, new=True, rng=hp.Key(5), batch=3)
    np.testing.assert_array_equal(small, large.reshape(4, 3, -1)[:3, :, (l <= 9) & (m <= 4)])
    np.testing.assert_array_equal(hp.synalm(spectra(6, 31)[0], rng=hp.Key(5)), large[0, 0, 0])
    assert hp.synalm(np.ones(3), rng=hp.Key(5))[4] == pytest.approx(documented(5, 0, 0, 2, 1), rel=1e-14)


def unit_normals(seed, L=300):
    """[realisation, field, number], from white spectra."""
    alms = hp.synalm([np.ones(L), np.ones(L), None], new=True, rng=hp.Key(seed), batch=2)
    assert not alms[..., :L].imag.any()
    return np.concatenate([alms[..., :L].real, 2**0.5 * alms[..., L:].real, 2**0.5 * alms[..., L:].imag], -1)


def test_the_numbers_are_normal():
    numbers = unit_normals(1).ravel()
    assert stats.kstest(numbers, "norm").pvalue > 1e-3
    for power, mean, variance in (1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96):
        assert abs(np.mean(numbers**power) - mean) < 4 * np.sqrt(variance / numbers.size)
    assert (
        stats.binomtest(int(np.sum(abs(numbers) > 3.5)), numbers.size, 2 * stats.norm.sf(3.5)).pvalue > 1e-3
    )


def test_neighbouring_keys_fields_realisations_and_coefficients_are_independent():
    rows = np.concatenate([unit_normals(seed).reshape(4, -1) for seed in (0, 1, 2, 2**32, 2**63)])
    size = rows.shape[1]
    rows = np.vstack([rows, *(np.roll(rows[0], lag) for lag in (1, 2, 299, (size - 300) // 2))])
    for values in rows, rows**2:
        scores = np.corrcoef(values)[np.triu_indices(len(rows), 1)] * np.sqrt(size)
        assert np.abs(scores).max() < 4.5 and 0.85 < scores.std() < 1.15


def test_skies_have_the_spectra(method):
    cls, count = spectra(6), 400
    maps, alms = hp.synfast(cls, NSIDE, alm=True, new=True, rng=hp.Key(3), batch=count, method=method)
    assert_same(alms, hp.synalm(cls, new=True, rng=hp.Key(3), batch=count))
    assert_same(maps[-1], pytest.importorskip("healpy").alm2map(alms[-1], NSIDE))
    first, second = [0, 1, 2, 0, 1, 0], [0, 1, 2, 1, 2, 2]
    deviation = np.sqrt((cls[first] * cls[second] + cls**2) / (count * (2 * np.arange(LMAX + 1) + 1)))
    scores = (hp.alm2cl(alms).mean(axis=0) - cls) / deviation
    assert np.abs(scores).max() < 4.5 and 0.75 < scores.std() < 1.25


def test_a_key_is_a_value():
    key = hp.Key(np.uint64(7))
    assert key == hp.Key(7) != hp.Key(8) and len({key, hp.Key(7)}) == 1 and repr(key) == "Key(seed=7)"
    assert pickle.loads(stored := pickle.dumps(key)) == key and b"_key" not in stored
    with pytest.raises(dataclasses.FrozenInstanceError):
        key.seed = 8


@pytest.mark.parametrize(
    ("seed", "error"), [(-1, ValueError), (2**64, ValueError), (1.5, TypeError), (None, TypeError)]
)
def test_bad_seeds(seed, error):
    with pytest.raises(error, match="seed must be"):
        hp.Key(seed)
