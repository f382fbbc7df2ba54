"""Mode-coupling matrices, against ducc0's, sums of 3j symbols, and what they are meant to predict."""

import pickle

import ducc0
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbasht.healpy
from numbasht import coupling_matrix
from numbasht._frameworks.dispatch import dispatch
from numbasht._runtime.call import cached_call

SPINS = [(0, 0), (0, 1), (2, 0), (1, 1), (2, 2), (1, 2), (0, 5), (3, 1), (2, 7)]


def spectrum(rng, degrees, batch=()):
    return rng.uniform(0.5, 1.5, (*batch, degrees)) / (1 + np.arange(degrees)) ** 3


def assert_close(found, expected, tolerance=1e-13):
    assert_allclose(found, expected, rtol=0, atol=tolerance * abs(expected).max(), strict=True)


@pytest.mark.parametrize(("L", "degrees"), [(3, 5), (16, 31), (17, 8), (33, 200), (500, 999)])
def test_it_is_ducc0s_times_2l_plus_1(rng, L, degrees):
    W = spectrum(rng, degrees)
    X = ducc0.misc.experimental.coupling_matrix_rect(np.tile(W, (3, 1)), (0, 1, 4), np.zeros((4, L, L)))
    W = np.pad(W, (0, 2 * L))
    ours = coupling_matrix(W, L), coupling_matrix(W, L, (0, 2)), *coupling_matrix(W, L, (2, 2))
    for found, expected in zip(ours, X * (2 * np.arange(L) + 1), strict=True):
        assert_close(found, expected, 1e-12)


@pytest.mark.parametrize("spins", [*SPINS, (19, 0), (19, 19)])
def test_any_spins_give_the_sums_of_3j_symbols(rng, spins):
    L, (s, t) = 20, spins
    W, expected = rng.normal(size=2 * L - 1), np.zeros((2, L, L))
    for l1 in range(max(spins), L):
        for l2 in range(max(spins), L):
            (first, a), (_, b) = (ducc0.misc.wigner3j_int(l1, l2, spin, -spin) for spin in spins)
            l = first + np.arange(a.size)
            terms = (-1) ** (s + t) * (2 * l2 + 1) * (2 * l + 1) / (4 * np.pi) * W[l] * a * b
            expected[:, l1, l2] = np.bincount((l1 + l2 + l) % 2, terms, 2)
    assert_close(coupling_matrix(W, L, spins), expected if s and t else expected[0])


@pytest.mark.parametrize("spins", [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2)])
def test_it_gives_the_expected_spectrum_of_a_masked_sky(rng, spins):
    """The expectation is exact: a sum over every mode of the sky in turn, through ducc0's transforms."""
    L, grid = 6, {"geometry": "GL", "lmax": 5}
    m, l = np.triu_indices(L)

    def cross(a, b):
        return np.bincount(l, (2 - (m == 0)) * (a * b.conj()).real) / (2 * np.arange(L) + 1)

    def synthesis(alm, spin):
        return ducc0.sht.synthesis_2d(alm=alm, spin=spin, ntheta=12, nphi=24, **grid)

    def masked(E, spin):
        alm = np.array([E * (l >= spin), 0 * E][: 2 if spin else 1])
        return ducc0.sht.analysis_2d(map=mask * synthesis(alm, spin), spin=spin, **grid)

    mask_lm = rng.normal(size=l.size) + 1j * (m > 0) * rng.normal(size=l.size)
    mask, expected = synthesis(mask_lm[None], 0), np.zeros((2, L, L))
    for index, unit in enumerate(np.eye(l.size, dtype=complex)):
        for phase in (np.sqrt(0.5), 1j * np.sqrt(0.5)) if m[index] else (1,):
            for part, pair in enumerate(zip(*(masked(phase * unit, spin) for spin in spins), strict=False)):
                expected[part, :, l[index]] += cross(*pair)
    mask_cl = np.pad(cross(mask_lm, mask_lm), (0, L - 1))
    assert_close(coupling_matrix(mask_cl, L, spins), expected if all(spins) else expected[0])


def test_a_binary_healpix_mask_needs_its_spectrum_to_twice_lmax():
    """The B that leaks from a pure-E sky is summed over every mode, through healpy's transforms."""
    healpy = pytest.importorskip("healpy")
    nside, lmax = 4, 8
    mask = 1.0 * (abs(healpy.pix2ang(nside, np.arange(192), lonlat=True)[1]) > 20)
    m, l = np.triu_indices(lmax + 1)
    ee = (np.arange(lmax + 1) > 1) / (1.0 + np.arange(lmax + 1)) ** 2
    modes = np.diag(np.sqrt(ee[l] / np.where(m, 2, 1))).astype(complex)
    skies = (healpy.alm2map([0 * E, E, 0 * E], nside) for E in (*modes, *1j * modes[m > 0]))
    leaked = sum(healpy.anafast(sky * mask, lmax=lmax, iter=0)[2] for sky in skies)
    mask_cl = numbasht.healpy.anafast(mask, lmax=2 * lmax, iter=0)
    assert_close(coupling_matrix(mask_cl, lmax + 1, (2, 2))[1] @ ee, leaked)
    with pytest.raises(ValueError, match="mask_cl must reach degree 2 L - 2 = 16"):
        coupling_matrix(mask_cl[:-1], lmax + 1, (2, 2))


def test_one_degree():
    assert_close(coupling_matrix([2 * np.pi, 7.0], 1), np.array([[0.5]]))


def test_degrees_that_couple_nothing_are_not_read(rng):
    W = spectrum(rng, 9)
    assert_array_equal(coupling_matrix([*W, np.nan, np.inf], 5, (1, 2)), coupling_matrix(W, 5, (1, 2)))


@pytest.mark.parametrize("spins", [(0, 0), (2, 2)])
def test_batches_and_threads_give_the_same_bits(rng, spins):
    W = spectrum(rng, 399, (2, 3))
    with numbasht._threads.limited_threads(1):
        expected = np.array([[coupling_matrix(each, 200, spins) for each in row] for row in W])
    assert_array_equal(coupling_matrix(W, 200, spins), expected, strict=True)
    assert coupling_matrix(W[:0], 200, spins).shape == (0, *expected.shape[1:])


@pytest.mark.parametrize("spins", SPINS)
@pytest.mark.parametrize(("L", "degrees"), [(16, 31), (37, 20), (9, 40)])
def test_the_transpose(rng, spins, L, degrees):
    jacobian = coupling_matrix(np.eye(degrees, 2 * L - 1), L, spins)
    cotangents = rng.normal(size=(2, *jacobian.shape[1:]))
    call = cached_call("coupling", "cpu", L=L, degrees=degrees, s=spins[0], t=spins[1], backwards=True)
    assert_close(dispatch(call, cotangents), cotangents.reshape(2, -1) @ jacobian.reshape(degrees, -1).T)


def test_arrays_as_users_hold_them():
    W = np.array([8.0, 0, 4, 2, 1, 1, 1])
    expected, masked = coupling_matrix(W, 4, (2, 2)), np.ma.MaskedArray([8.0, 99, 4, 2, 1, 1, 1], W == 0)
    for held in W.tolist(), W.astype(int), W.astype(">f8"), np.repeat(W, 2)[::2], masked:
        assert_array_equal(coupling_matrix(held, np.int64(4), np.array([2, 2])), expected, strict=True)
    assert_array_equal(coupling_matrix(W.astype("f4"), 4, [2, 2]), expected.astype("f4"), strict=True)


def test_jax_compiles_and_differentiates_it(rng):
    jax = pytest.importorskip("jax")
    W, weights = spectrum(rng, 9), rng.normal(size=(2, 5, 5))
    expected = (coupling_matrix(np.eye(9), 5, (2, 2)) * weights).sum((1, 2, 3))
    with jax.enable_x64():
        found = jax.jit(jax.grad(lambda W: (coupling_matrix(W, 5, (2, 2)) * weights).sum()))(W)
        assert_close(np.asarray(found), expected)
        assert_array_equal(coupling_matrix(jax.numpy.asarray(W), 5), coupling_matrix(W, 5))


def test_pytorch_differentiates_it(rng):
    torch = pytest.importorskip("torch")
    W = torch.tensor(spectrum(rng, 7, (2,)), requires_grad=True)
    assert torch.autograd.gradcheck(lambda W: coupling_matrix(W, 4, (1, 2)), W, atol=1e-8, rtol=0)


def test_dask_defers_it(rng):
    array, W = pytest.importorskip("dask.array"), spectrum(rng, 7, (3,))
    found = coupling_matrix(array.from_array(W, (1, 4)), 4, (2, 2))
    assert_array_equal(found.compute(), coupling_matrix(W, 4, (2, 2)), strict=True)


def test_its_pickle_names_the_public_path():
    stored = pickle.dumps(coupling_matrix)
    assert pickle.loads(stored) is coupling_matrix and b"numbasht." not in stored


class OnAGpu:
    __cuda_array_interface__ = property(lambda self: {"data": (0, True), "shape": (3,), "typestr": "<f8"})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1.0], 0), ValueError, "L must be at least 1"),
        (([1.0], 4.0), TypeError, "L must be an integer"),
        (([1.0], 4, 2), TypeError, "spins must be two integers"),
        (([1.0], 4, (0, 2, 2)), TypeError, "spins must be two integers"),
        (([1.0], 4, (0, 2.0)), TypeError, "spins must be an integer"),
        (([1.0], 4, (2, -2)), ValueError, "spins must be at least 0"),
        (([1.0], 4, (0, 4)), ValueError, "spins must be at most 3"),
        ((1.0, 4), ValueError, "mask_cl must have a last axis"),
        (([], 4), ValueError, "mask_cl must have a last axis"),
        (([1j], 4), TypeError, "mask_cl must be a real spectrum"),
        ((["a"], 4), TypeError, "mask_cl must hold numbers"),
        ((OnAGpu(), 4), ValueError, "mask_cl must be a host array"),
        ((np.broadcast_to(1.0, (1000, 1)), 65536), MemoryError, "bytes of host memory"),
    ],
)
def test_bad_arguments_are_named(runs, arguments, error, message):
    with pytest.raises(error, match=message):
        coupling_matrix(*arguments)
    assert runs == []
