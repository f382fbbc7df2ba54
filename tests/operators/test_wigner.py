from functools import partial

import ducc0
import numpy as np
import pytest

from numbasht import wigner
from numbasht.sampling import s2_samples, so3_samples
from tests.helpers import references, wigner_matrices
from tests.helpers.emulator import emulated
from tests.helpers.references import error, noise

EXACT = ["mw", "mwss", "dh", "gl"]
realities = pytest.mark.parametrize("reality", [False, True], ids=["complex", "real"])


def random_flmn(rng, L, N, reality=False, batch=()):
    n, l, m = np.ogrid[1 - N : N, :L, 1 - L : L]
    flmn = noise(rng, (*batch, 2 * N - 1, L, 2 * L - 1)) * (l >= np.maximum(abs(m), abs(n)))
    return flmn + np.flip(flmn, (-3, -1)).conj() * (-1.0) ** (m + n) if reality else flmn


def direct_sum(flmn, sampling, nside):
    N, L = (flmn.shape[-3] + 1) // 2, flmn.shape[-2]
    if sampling == "healpix":
        betas, alphas = ducc0.healpix.Healpix_Base(nside, "RING").pix2ang(np.arange(12 * nside**2)).T
    else:
        axes = s2_samples.thetas(L, sampling), s2_samples.phis_equiang(L, sampling)
        betas, alphas = (angles.ravel() for angles in np.meshgrid(*axes, indexing="ij"))
    shape = *flmn.shape[:-3], *so3_samples.f_shape(L, N, sampling, nside)
    return wigner_matrices.signal(flmn, betas, alphas).reshape(shape)


@realities
@pytest.mark.parametrize(("L", "N"), [(1, 1), (6, 1), (7, 3), (9, 9)])
@pytest.mark.parametrize("sampling", [*EXACT, "healpix"])
def test_against_a_sum_over_d_matrices(method, rng, sampling, L, N, reality):
    flmn = random_flmn(rng, L, N, reality, batch=(2,))
    expected = direct_sum(flmn, sampling, 3)
    f = wigner.inverse(flmn, L, N, 3, sampling, method, reality)
    assert f.dtype == (np.float64 if reality else np.complex128)
    assert error(f, expected) < 1e-14
    if sampling in EXACT:
        samples = expected.real if reality else expected
        assert error(wigner.forward(samples, L, N, None, sampling, method, reality), flmn) < 1e-14


@realities
def test_the_cuda_kernels_in_the_emulator(rng, reality):
    flmn = random_flmn(rng, 2, 2, reality)
    with emulated():
        f = wigner.inverse(flmn, 2, 2, sampling="gl", method="cuda", reality=reality)
        back = wigner.forward(f, 2, 2, sampling="gl", method="cuda", reality=reality)
    assert error(f, direct_sum(flmn, "gl", None)) < 1e-14
    assert error(back, flmn) < 1e-14


@realities
@pytest.mark.parametrize("sampling", EXACT)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:s2fft")
def test_against_s2fft(rng, sampling, reality):
    jax, s2fft = pytest.importorskip("jax"), pytest.importorskip("s2fft")
    options = {"L": 8, "N": 3, "sampling": sampling, "reality": reality, "L_lower": 2}
    flmn = random_flmn(rng, 8, 3, reality)
    flmn[:, :2] = 0
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        f = s2fft.wigner.inverse(flmn.copy(), **options)
        back = s2fft.wigner.forward(f.copy(), **options)
    finally:
        jax.config.update("jax_enable_x64", before)
    assert error(wigner.inverse(flmn, **options), f) < 1e-13
    assert error(wigner.forward(f, **options), back) < 1e-13


@realities
@pytest.mark.parametrize("sampling", EXACT)
def test_round_trip_with_every_spin(method, rng, sampling, reality):
    flmn, options = random_flmn(rng, 32, 32, reality), (32, 32, None, sampling, method, reality)
    assert np.abs(wigner.forward(wigner.inverse(flmn, *options), *options) - flmn).max() < 1e-12


@realities
def test_healpix_quadrature_and_its_refinement(method, rng, reality):
    L, N, options = 8, 3, (8, 3, 4, "healpix", method, reality)
    f = noise(rng, (5, 192), reality)
    slices = np.fft.fftshift(np.fft.fft(f, axis=0, norm="forward"), 0)
    norms = np.sqrt((2 * np.arange(L)[:, None] + 1) / (16 * np.pi**3))
    expected = [
        (-1) ** abs(n) * references.adjoint(slices[N - 1 + n], L, -n, "healpix", weighted=True) / norms
        for n in range(1 - N, N)
    ]
    flmn = wigner.forward(f, *options)
    assert error(flmn, np.array(expected)) < 1e-14
    for _ in range(2):
        flmn = flmn + wigner.forward(f - wigner.inverse(flmn, *options), *options)
    assert error(wigner.forward(f, *options, iter=2), flmn) < 1e-14


@realities
def test_entries_that_count_as_zero(method, rng, reality):
    L, N = 6, 4
    n, l, m = np.ogrid[1 - N : N, :L, 1 - L : L]
    flmn, options = random_flmn(rng, L, N, reality), {"method": method, "reality": reality}
    held = l >= np.maximum(np.maximum(abs(m), abs(n)), 2)
    spoilt = np.where(held & ((n > 0) | (n == 0) & (m >= 0) | (not reality)), flmn, np.nan)
    spoilt[N - 1, :, L - 1] += 1j * reality
    f = wigner.inverse(spoilt, L, N, L_lower=2, **options)
    assert error(f, direct_sum(flmn * held, "mw", None)) < 1e-14
    back = wigner.forward(wigner.inverse(flmn, L, N, **options), L, N, L_lower=2, **options)
    assert error(back, flmn * held) < 1e-14
    assert not back[~held].any()


def test_a_real_signal_has_exactly_mirrored_coefficients(method, rng):
    f = noise(rng, (5, 7, 12), real=True)
    flmn = wigner.forward(f, 6, 3, sampling="mwss", method=method, reality=True)
    n, _, m = np.ogrid[-2:3, :6, -5:6]
    np.testing.assert_array_equal(flmn, np.flip(flmn, (0, 2)).conj() * (-1.0) ** (m + n))
    assert error(flmn, wigner.forward(f, 6, 3, sampling="mwss", method=method)) < 1e-14


def test_unseen_samples_count_as_zero(method, rng):
    f, seen = noise(rng, (3, 48), real=True), rng.random((3, 48)) < 0.8
    forward = partial(wigner.forward, L=4, N=2, nside=2, sampling="healpix", method=method, reality=True)
    np.testing.assert_array_equal(forward(np.where(seen, f, -1.6375e30)), forward(f * seen))


@realities
def test_single_precision(method, rng, reality):
    flmn = random_flmn(rng, 7, 3, reality).astype(np.complex64)
    options = {"L": 7, "N": 3, "method": method, "reality": reality}
    expected, f = direct_sum(flmn.astype(complex), "mw", None), wigner.inverse(flmn, **options)
    back = wigner.forward(f, **options)
    assert (f.dtype, back.dtype) == (np.float32 if reality else np.complex64, np.complex64)
    assert error(f, expected) < 1e-7
    assert error(back, flmn) < 2e-7
    assert error(wigner.inverse(flmn, **options, dtype=np.float64), expected) < 1e-14


def test_batches_of_any_shape(rng):
    flmn = random_flmn(rng, 4, 2, batch=(2, 3))
    assert error(wigner.inverse(flmn, 4, 2), direct_sum(flmn, "mw", None)) < 1e-14
    assert wigner.inverse(flmn[:0], 4, 2).shape == (0, 3, 3, 4, 7)


@pytest.mark.gpu
@realities
def test_a_large_device_array_agrees_with_ducc(rng, reality):
    cupy = pytest.importorskip("cupy")
    L, N = 256, 5
    flmn, norms = random_flmn(rng, L, N, reality), np.sqrt((2 * np.arange(L)[:, None] + 1) / (16 * np.pi**3))
    slices = [
        (-1) ** abs(n) * references.inverse(flmn[N - 1 + n] * norms, -n, "mw", (L, 2 * L - 1))
        for n in range(1 - N, N)
    ]
    f = wigner.inverse(cupy.asarray(flmn), L, N, reality=reality)
    assert isinstance(f, cupy.ndarray)
    assert error(f.get(), np.fft.ifft(np.fft.ifftshift(slices, 0), axis=0, norm="forward")) < 1e-12
    assert error(wigner.forward(f, L, N, reality=reality).get(), flmn) < 1e-12


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"N": 5}, ValueError, "N must be at most L=4; got 5"),
        ({"N": 0}, ValueError, "N must be at least 1"),
        ({"N": 2.0}, TypeError, "N must be an integer"),
        ({"N": 3}, ValueError, r"f must have shape \(..., 5, 4, 7\) for sampling mw with L=4 and N=3"),
        ({"sampling": "healpix"}, ValueError, "nside"),
        ({"reality": "yes"}, TypeError, "reality must be True or False"),
        ({"L_lower": 4}, ValueError, "L_lower must be at most 3"),
        ({"iter": -1}, ValueError, "iter must be at least 0"),
        ({"method": "fast"}, ValueError, "method must be one of"),
    ],
)
def test_bad_arguments(changes, kind, message):
    with pytest.raises(kind, match=message):
        wigner.forward(np.zeros((3, 4, 7)), **{"L": 4, "N": 2} | changes)
