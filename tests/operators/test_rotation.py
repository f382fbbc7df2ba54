from concurrent.futures import ThreadPoolExecutor

import ducc0
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import numbasht
import numbasht.healpy as hp
from numbasht import _threads, rotate_flms
from numbasht._runtime import plans
from numbasht.kernels.rotation import common as rotation
from tests.helpers import direct_sums, wigner_matrices
from tests.helpers.emulator import emulated
from tests.helpers.references import error, random_alm, random_flm, to_2d

ANGLES = 0.3, 1.1, -2.0


def by_ducc(alm, L, phi, theta, psi):
    return ducc0.sht.rotate_alm(alm, L - 1, psi, theta, phi)


@pytest.mark.parametrize("L", [1, 2, 7])
@pytest.mark.parametrize("angles", [ANGLES, (0, 0, 0), (1, np.pi, 2), (-9, -4, 50)])
def test_against_d_matrices(any_method, rng, L, angles):
    flm = random_flm(rng, L, batch=(2,))
    assert (
        error(rotate_flms(flm, L, angles, method=any_method), wigner_matrices.rotated(flm, *angles)) < 1e-13
    )


def test_against_s2fft(rng):
    jax, s2fft = pytest.importorskip("jax"), pytest.importorskip("s2fft")
    flm, before = random_flm(rng, 4), jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        with jax.disable_jit():  # compiled by JAX 0.6.2, s2fft's rotation is wrong
            expected = np.asarray(s2fft.rotate_flms(jax.numpy.asarray(flm), 4, ANGLES))
    finally:
        jax.config.update("jax_enable_x64", before)
    dl_array = numbasht.utils.rotation.generate_rotate_dls(4, ANGLES[1])
    assert error(numbasht.utils.rotation.rotate_flms(flm, 4, ANGLES, dl_array), expected) < 1e-14


@pytest.mark.parametrize("theta", [1.1, 0.0, np.pi])
def test_against_healpy_and_ducc_at_lmax_512(method, rng, theta):
    healpy = pytest.importorskip("healpy")
    alm = random_alm(rng, 513)
    ours, theirs = alm.copy(), alm.copy()
    assert hp.rotate_alm(ours, -2.0, theta, 0.3, method=method) is None
    healpy.rotate_alm(theirs, -2.0, theta, 0.3)
    assert error(ours, theirs) < 1e-13
    assert error(ours, by_ducc(alm, 513, 0.3, theta, -2.0)) < 1e-13


def test_a_complex_field_is_two_real_ones(method, rng):
    parts = random_alm(rng, 300, batch=(2,))
    expected = to_2d(np.array([by_ducc(part, 300, *ANGLES) for part in parts]), 300)
    real, imaginary = to_2d(parts, 300)
    result = rotate_flms(real + 1j * imaginary, 300, ANGLES, method=method)
    assert error(result, expected[0] + 1j * expected[1]) < 1e-13


@direct_sums.needs_extended_precision
def test_a_high_degree_against_extended_precision(method):
    """Here the first entries of the last rows of d(π/2) are below the smallest float."""
    L, orders = 1200, np.arange(1200)
    alm = np.zeros(L * (L + 1) // 2, complex)
    alm[L - 1] = np.sqrt((2 * L - 1) / (4 * np.pi))
    hp.rotate_alm(alm, theta=1.1, method=method)
    *_, expected = direct_sums.harmonics(L, orders.tolist(), 0, [1.1])
    assert error(alm[orders * (2 * L - 1 - orders) // 2 + L - 1], expected[0].astype(float)) < 1e-13


def test_the_emulated_kernel_over_several_tiles(rng):
    alm = random_alm(rng, 131)
    expected = by_ducc(alm, 131, *ANGLES)
    with emulated():
        hp.rotate_alm(alm, *ANGLES[::-1], method="cuda")
    assert error(alm, expected) < 1e-14


@pytest.mark.parametrize("l", [127, 300, 2047, 65535])
def test_rows_start_where_they_are_negligible_and_do_not_overflow(l):
    """Up to the highest degree allowed, where a whole rotation would take hours."""
    ratios = np.ones(2 * l + 1)
    for j in range(2, 2 * l + 1):
        ratios[j] = ratios[j - 2] * (j - 1) / j
    for first in {0, l // 3, 2 * l // 3, l - 127, l - 64, l}:
        start, k = rotation.starting_order(l, first), np.array([first, min(first + 127, l)])
        previous, current, largest = np.zeros(2), np.ones(2), np.ones(2)
        for m in range(start, 0, -1):
            previous, current = current, 2 * k * ratios[l - m] * ratios[l + m] * current - previous
            largest = np.maximum(largest, abs(current))
        assert start == l or largest[0] > 1e17
        assert largest[1] < rotation.SEED**-2


@pytest.mark.parametrize("spin", [0, 2])
def test_a_turn_about_z_shifts_the_map(rng, spin):
    flm = random_flm(rng, 8, spin)
    turned = numbasht.inverse(rotate_flms(flm, 8, (2 * np.pi / 15, 0, 0)), 8, spin)
    assert error(turned, np.roll(numbasht.inverse(flm, 8, spin), 1, axis=1)) < 1e-14


def test_entries_outside_the_triangle_are_ignored_and_the_input_is_kept(method, rng):
    flm = random_flm(rng, 9)
    spoilt = np.where(flm == 0, np.nan, flm)
    result = rotate_flms(spoilt, 9, list(ANGLES), method=method)
    np.testing.assert_array_equal(result, rotate_flms(flm, 9, np.array(ANGLES), method=method))
    np.testing.assert_array_equal(spoilt, np.where(flm == 0, np.nan, flm))
    assert not result[flm == 0].any()


def test_a_nan_stays_in_its_degree(method, rng):
    flm = random_flm(rng, 9)
    flm[4, 8] = np.nan
    spoilt = np.isnan(rotate_flms(flm, 9, ANGLES, method=method)).sum(axis=1)
    assert spoilt.tolist() == [0, 0, 0, 0, 9, 0, 0, 0, 0]


@pytest.mark.parametrize("scale", [2.0**-700, 2.0**700])
def test_the_scale_of_the_data_is_immaterial(method, rng, scale):
    flm = random_flm(rng, 200)
    result = rotate_flms(flm * scale, 200, ANGLES, method=method) / scale
    assert error(result, rotate_flms(flm, 200, ANGLES, method=method)) < 1e-15


def test_single_precision(method, rng):
    flm, alm = random_flm(rng, 20).astype(np.complex64), random_alm(rng, 20).astype(np.complex64)
    result, expected = rotate_flms(flm, 20, ANGLES, method=method), by_ducc(alm.astype(complex), 20, *ANGLES)
    hp.rotate_alm(alm, *ANGLES[::-1], method=method)
    assert result.dtype == np.complex64
    assert error(result, wigner_matrices.rotated(flm, *ANGLES)) < 1e-7
    assert error(alm, expected) < 1e-7


def test_results_do_not_depend_on_the_threads(rng):
    flm, results = random_flm(rng, 150), []
    for threads in 1, 3:
        with _threads.limited_threads(threads):
            results.append(rotate_flms(flm, 150, ANGLES, method="cpu"))
    np.testing.assert_array_equal(*results)


def test_new_angles_need_no_more_memory(rng):
    flm = random_flm(rng, 16)
    numbasht.clear_cache()
    rotate_flms(flm, 16, ANGLES)
    held = plans.cached_bytes()
    for angles in rng.normal(size=(80, 3)):
        result = rotate_flms(flm, 16, angles)
    assert error(result, wigner_matrices.rotated(flm, *angles)) < 1e-13
    assert plans.cached_bytes() == held


def test_new_angles_need_no_new_launches(rng):
    flm = random_flm(rng, 3)
    with emulated() as device:
        rotate_flms(flm, 3, ANGLES, method="cuda")
        device.bound.clear()
        result = rotate_flms(flm, 3, (2.0, 0.4, 1.0), method="cuda")
    assert device.bound == []
    assert error(result, wigner_matrices.rotated(flm, 2.0, 0.4, 1.0)) < 1e-13


def test_threads_keep_their_own_angles(method, rng):
    flm, angles = random_flm(rng, 12), rng.normal(size=(60, 3))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda own: rotate_flms(flm, 12, own, method=method), angles))
    assert error(np.array(results), np.array([wigner_matrices.rotated(flm, *own) for own in angles])) < 1e-13


@pytest.mark.parametrize("theta", [1.1, 2.5, 0.0, 1e-9, np.pi, np.pi - 1e-9])
def test_a_matrix_replaces_the_angles(rng, theta):
    alm = random_alm(rng, 12)
    expected = by_ducc(alm, 12, 0.3, theta, -2.0)
    hp.rotate_alm(alm, 1, 2, 3, matrix=Rotation.from_euler("ZYZ", [0.3, theta, -2.0]).as_matrix())
    assert error(alm, expected) < 1e-14


@pytest.mark.parametrize("form", [lambda alms: alms, list, tuple, lambda alms: alms[None]])
def test_t_e_and_b_rotate_in_place_as_in_healpy(rng, form):
    healpy = pytest.importorskip("healpy")
    matrix, alms = healpy.Rotator(coord=["G", "C"]).mat, np.asfortranarray(random_alm(rng, 12, batch=(3,)))
    expected = alms.copy()
    healpy.rotate_alm(expected, matrix=matrix)
    hp.rotate_alm(form(alms), matrix=matrix, lmax=11, mmax=11)
    assert error(alms, expected) < 1e-14


@pytest.mark.parametrize("theta", [0.0, 1e-4, 1.1, np.pi])
@pytest.mark.parametrize("decimals", [3, 4])
def test_a_rounded_matrix_is_as_good_as_its_digits(rng, theta, decimals):
    alm = random_alm(rng, 5)
    expected = by_ducc(alm, 5, 0.3, theta, -2.0)
    hp.rotate_alm(alm, matrix=Rotation.from_euler("ZYZ", [0.3, theta, -2.0]).as_matrix().round(decimals))
    assert error(alm, expected) < 5 * 10.0**-decimals


def test_a_list_of_different_sizes_is_checked_before_any_is_rotated(method, rng):
    alms = [random_alm(rng, L) for L in (4, 9, 1)]
    expected = [by_ducc(alm, L, *ANGLES) for alm, L in zip(alms, (4, 9, 1), strict=True)]
    with pytest.raises(ValueError, match="alm has 5 coefficients"):
        hp.rotate_alm([*alms, np.ones(5, complex)], *ANGLES[::-1], method=method)
    hp.rotate_alm(alms, *ANGLES[::-1], method=method)
    assert max(map(error, alms, expected)) < 1e-14


def test_imaginary_parts_at_m_0_count_as_zero(rng):
    alm = random_alm(rng, 5)
    expected = by_ducc(alm, 5, *ANGLES)
    alm[:5] += 1j
    hp.rotate_alm(alm, *ANGLES[::-1])
    assert error(alm, expected) < 1e-14
    assert not alm[:5].imag.any()


@pytest.mark.gpu
def test_there_and_back_on_the_device_at_l_4096():
    cupy, L = pytest.importorskip("cupy"), 4096
    alm = cupy.random.default_rng(1).standard_normal(L * (L + 1)).view(complex)
    alm[:L] = alm[:L].real.copy()
    rotated, again = alm.copy(), alm.copy()
    for each in rotated, again:
        hp.rotate_alm(each, -2.0, 1.1, 0.3)
    assert bool((rotated == again).all())
    assert float(abs(rotated - alm).mean()) > 1
    hp.rotate_alm(rotated, -0.3, -1.1, 2.0)
    assert float(abs(rotated - alm).max()) < 1e-11


@pytest.mark.gpu
def test_a_strided_device_array(rng):
    cupy, flm = pytest.importorskip("cupy"), random_flm(rng, 9, batch=(4,))
    result = rotate_flms(cupy.asarray(flm)[::2], 9, ANGLES)
    assert error(result.get(), wigner_matrices.rotated(flm[::2], *ANGLES)) < 1e-14


@pytest.mark.parametrize(
    ("L", "rotation", "kind", "message"),
    [
        (5, ANGLES, ValueError, r"flm must have shape \(..., 5, 9\)"),
        (0, ANGLES, ValueError, "L must be at least 1"),
        (4, (1, 2), TypeError, "rotation must be three angles"),
        (4, 1.0, TypeError, "rotation must be three angles"),
        (4, "123", TypeError, "angle of rotation must be a concrete real number"),
        (4, (1, np.complex128(2j), 3), TypeError, "angle of rotation must be a concrete real number"),
        (4, np.eye(3), TypeError, "angle of rotation must be a concrete real number"),
        (4, (1, np.inf, 3), ValueError, "angle of rotation must be finite"),
    ],
)
def test_bad_arguments_of_rotate_flms(L, rotation, kind, message):
    with pytest.raises(kind, match=message):
        rotate_flms(np.zeros((4, 7)), L, rotation)


@pytest.mark.parametrize(
    ("alm", "options", "kind", "message"),
    [
        (np.ones(10), {}, TypeError, "must be complex"),
        ([1j, 2j, 3j], {}, TypeError, "rotated in place"),
        (np.broadcast_to(1j, 10), {}, ValueError, "must be writable"),
        (np.ones(9, complex), {}, ValueError, "alm has 9 coefficients"),
        (np.ones(9, complex), {"lmax": 3, "mmax": 2}, ValueError, "mmax must equal lmax=3"),
        (np.ones(10, complex), {"theta": np.nan}, ValueError, "theta must be finite"),
        (np.ones(10, complex), {"matrix": np.eye(2)}, ValueError, r"matrix must be real with shape \(3, 3\)"),
        (np.ones(10, complex), {"matrix": 2 * np.eye(3)}, ValueError, "matrix must be a rotation"),
        (np.ones(10, complex), {"matrix": np.eye(3) + 0.01}, ValueError, "matrix must be a rotation"),
        (np.ones(10, complex), {"method": ["cpu"]}, TypeError, "method must be one of"),
        (np.ones(10, complex), {"matrix": -np.eye(3)}, ValueError, "matrix must be a rotation"),
    ],
)
def test_bad_arguments_of_rotate_alm(alm, options, kind, message):
    with pytest.raises(kind, match=message):
        hp.rotate_alm(alm, **options)
