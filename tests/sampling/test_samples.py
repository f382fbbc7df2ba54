import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from numbasht.sampling import s2_samples, so3_samples
from numbasht.utils import quadrature, signal_generator

RECTANGULAR = ["mw", "mwss", "dh", "gl"]
SAMPLINGS = [*RECTANGULAR, "healpix"]
BAND_LIMITS = [1, 2, 3, 8, 33]

# Each conversion, with its input's shape and its band limits as a function of L.
CONVERSIONS = {
    s2_samples.flm_2d_to_1d: lambda L: ((L, 2 * L - 1), (L,)),
    s2_samples.flm_1d_to_2d: lambda L: ((L * L,), (L,)),
    s2_samples.flm_2d_to_hp: lambda L: ((L, 2 * L - 1), (L,)),
    s2_samples.flm_hp_to_2d: lambda L: ((L * (L + 1) // 2,), (L,)),
    so3_samples.flmn_3d_to_1d: lambda L: ((3, L, 2 * L - 1), (L, 2)),
    so3_samples.flmn_1d_to_3d: lambda L: ((3 * L * L,), (L, 2)),
}
each_conversion = pytest.mark.parametrize("convert", CONVERSIONS)


def in_s2fft(function):
    module = pytest.importorskip(function.__module__.replace("numbasht", "s2fft"))
    return getattr(module, function.__name__)


def assert_like_s2fft(function, *arguments, tolerance=0.0):
    ours, theirs = function(*arguments), in_s2fft(function)(*arguments)
    assert type(ours) is type(theirs)
    assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(), strict=True)


def coefficients_for(convert, L=4, batch=()):
    shape, limits = CONVERSIONS[convert](L)
    real, imaginary = np.random.default_rng(L).standard_normal((2, *batch, *shape))
    return real + 1j * imaginary, limits


@pytest.mark.parametrize("module", [s2_samples, so3_samples, quadrature, signal_generator])
def test_signatures_are_those_of_s2fft(module):
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    for name in module.__all__:
        assert parameters(getattr(module, name)) == parameters(in_s2fft(getattr(module, name))), name


def test_importing_the_packages_exposes_their_modules_and_loads_no_framework():
    script = """
import sys, numbasht.sampling, numbasht.utils
numbasht.sampling.s2_samples.flm_hp_to_2d([1], 1), numbasht.sampling.so3_samples
numbasht.utils.quadrature, numbasht.utils.signal_generator
assert not {"jax", "torch", "cupy", "healpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("L", BAND_LIMITS)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_shapes_and_colatitudes_match_s2fft(sampling, L):
    assert_like_s2fft(s2_samples.f_shape, L, sampling, L)
    assert_like_s2fft(so3_samples.f_shape, L, 3, sampling, L)
    assert_like_s2fft(s2_samples.ntheta, L, sampling, L)
    assert_like_s2fft(s2_samples.thetas, L, sampling, L, tolerance=2e-15)


@pytest.mark.parametrize("L", BAND_LIMITS)
@pytest.mark.parametrize("sampling", RECTANGULAR)
def test_longitudes_match_s2fft(sampling, L):
    assert_like_s2fft(s2_samples.nphi_equiang, L, sampling)
    assert_like_s2fft(s2_samples.phis_equiang, L, sampling, tolerance=1e-15)


@pytest.mark.parametrize("nside", [1, 2, 3, 8])
def test_healpix_longitudes_match_s2fft(nside):
    for t in range(4 * nside - 1):
        assert_like_s2fft(s2_samples.nphi_ring, t, nside)
        assert_like_s2fft(s2_samples.phis_ring, t, nside, tolerance=1e-15)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize(
    "function",
    [s2_samples.f_shape, s2_samples.thetas, quadrature.quad_weights, quadrature.quad_weights_transform],
)
def test_letter_case_is_ignored(function, sampling):
    assert_array_equal(function(5, sampling.upper(), nside=2), function(5, sampling, nside=2))


@pytest.mark.parametrize(
    "function", [s2_samples.f_shape, s2_samples.ntheta, s2_samples.thetas, quadrature.quad_weights]
)
def test_only_healpix_does_without_a_band_limit(function):
    assert_array_equal(function(sampling="HEALPix", nside=3), function(9, "healpix", nside=3))
    with pytest.raises(ValueError, match=r"^L must be given"):
        function(nside=3)


@pytest.mark.parametrize("L", BAND_LIMITS)
@pytest.mark.parametrize("spin", [0, 1, 2, -3])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_weights_match_s2fft(sampling, spin, L):
    assert_like_s2fft(quadrature.quad_weights, L, sampling, spin, L, tolerance=2e-14)
    if sampling != "mw":  # which s2fft refuses
        assert_like_s2fft(quadrature.quad_weights_transform, L, sampling, spin, L, tolerance=2e-14)


@pytest.mark.parametrize("L", [7, 4096])
@pytest.mark.parametrize("sampling", RECTANGULAR)
def test_weights_integrate_powers_of_the_cosine(sampling, L):
    nphi, powers = s2_samples.nphi_equiang(L, sampling), np.arange(7)
    own_rings = s2_samples.thetas(L, sampling)
    transform_rings = np.linspace(0, np.pi, 2 * L + 1) if sampling in ("mw", "mwss") else own_rings
    for weights, theta in [
        (quadrature.quad_weights(L, sampling), own_rings),
        (quadrature.quad_weights_transform(L, sampling), transform_rings),
    ]:
        integrals = nphi * (weights * np.cos(theta) ** powers[:, None]).sum(axis=1)
        assert_allclose(integrals, 4 * np.pi / (powers + 1) * (powers % 2 == 0), rtol=0, atol=2e-14)


@pytest.mark.parametrize("module", [s2_samples, so3_samples])
def test_no_function_of_s2fft_is_missing(module):
    theirs = pytest.importorskip(module.__name__.replace("numbasht", "s2fft"))
    assert [name for name, _ in inspect.getmembers(theirs, inspect.isfunction) if name[0] != "_"] == sorted(
        module.__all__
    )


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_small_helpers_match_s2fft(sampling):
    L, nside = 7, 3
    assert_like_s2fft(s2_samples.ftm_shape, L, sampling, nside)
    assert_like_s2fft(so3_samples.fnab_shape, L, 3, sampling, nside)
    if sampling != "gl":  # which s2fft refuses
        rings = np.arange(s2_samples.ntheta(L, sampling, nside), dtype=float)[::-1]
        assert_like_s2fft(s2_samples.t2theta, rings, L, sampling, nside, tolerance=1e-15)
    if sampling != "healpix":
        assert_like_s2fft(s2_samples.p2phi_equiang, L, np.array([3, -1, 0.5, 40]), sampling, tolerance=1e-15)
    if sampling in ("mw", "mwss"):
        assert_like_s2fft(s2_samples.ntheta_extension, L, sampling)


def test_the_small_healpix_helpers_match_s2fft():
    assert_like_s2fft(s2_samples.nphi_equitorial_band, 3)
    assert_like_s2fft(s2_samples.lm2lm_hp, coefficients_for(s2_samples.flm_1d_to_2d)[0], 4)
    for t in range(11):
        assert_like_s2fft(s2_samples.p2phi_ring, t, np.array([2, 0, 3]), 3, tolerance=1e-15)
        for forward, reality in np.ndindex(2, 2):
            assert_like_s2fft(s2_samples.ring_phase_shift_hp, 6, t, 3, forward, reality, tolerance=4e-15)


@pytest.mark.parametrize("nside", [1, 2, 3, 64])
def test_a_points_pixel_is_healpys(rng, nside):
    healpy = pytest.importorskip("healpy")
    points = [*zip(np.arccos(rng.uniform(-1, 1, 500)), rng.uniform(-7, 14, 500), strict=True)]
    points += [(0.0, 0.0), (np.pi, 5.0), (1e-9, 2.0)]
    assert [s2_samples.hp_ang2pix(nside, *each) for each in points] == [
        healpy.ang2pix(nside, *each) for each in points
    ]


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (s2_samples.t2theta, (-1, 4), "t"),
        (s2_samples.t2theta, ([0, 1.5], 4), "t"),
        (s2_samples.p2phi_ring, (0, 1j, 4), "p"),
        (s2_samples.ntheta_extension, (4, "gl"), "sampling"),
        (s2_samples.hp_ang2pix, (4, 90.0, 0.0), "theta"),
        (s2_samples.lm2lm_hp, (np.ones(5), 2), "flm"),
    ],
)
def test_the_small_helpers_name_a_bad_argument(function, arguments, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        function(*arguments)


def test_indices_match_s2fft():
    L = 6
    assert_like_s2fft(s2_samples.ncoeff, L)
    assert_like_s2fft(s2_samples.flm_shape, L)
    assert_like_s2fft(so3_samples.flmn_shape, L, 3)
    assert_like_s2fft(so3_samples.flmn_shape_1d, L, 3)
    assert_like_s2fft(so3_samples.elmn2ind, 4, -3, np.arange(-2, 3), L, 3)
    for index in range(L * L):
        l, m = s2_samples.ind2elm(index)
        assert type(l) is type(m) is int
        assert (l, m) == in_s2fft(s2_samples.ind2elm)(index)
        assert_like_s2fft(s2_samples.elm2ind, l, m)
        assert_like_s2fft(s2_samples.hp_getidx, L, l, abs(m))


def test_indices_take_arrays_up_to_the_highest_degree():
    l, m = np.array([0, 65535, 65535, 65535]), np.array([0, -65535, 0, 65535])
    assert_array_equal(s2_samples.ind2elm(s2_samples.elm2ind(l, m)), (l, m))
    expected = pytest.importorskip("healpy").Alm.getidx(65535, l, abs(m))
    assert_array_equal(s2_samples.hp_getidx(65536, l, abs(m)), expected)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "name"),
    [
        (s2_samples.thetas, (0,), ValueError, "L"),
        (s2_samples.thetas, (4.0,), TypeError, "L"),
        (s2_samples.thetas, (4, "f2"), ValueError, "sampling"),
        (s2_samples.thetas, (4, "cc"), ValueError, "sampling"),
        (s2_samples.f_shape, (4, "healpix"), ValueError, "nside"),
        (s2_samples.f_shape, (4, "healpix", 0), ValueError, "nside"),
        (s2_samples.phis_equiang, (4, "healpix"), ValueError, "sampling"),
        (s2_samples.nphi_ring, (7, 2), ValueError, "t"),
        (s2_samples.phis_ring, (-1, 2), ValueError, "t"),
        (s2_samples.nphi_ring, (0,), TypeError, "nside"),
        (s2_samples.ind2elm, (-1,), ValueError, "ind"),
        (s2_samples.ind2elm, (1.5,), TypeError, "ind"),
        (s2_samples.flm_1d_to_2d, (["a"], 1), TypeError, "flm_1d"),
        (s2_samples.flm_1d_to_2d, (1.0, 1), ValueError, "flm_1d"),
        (so3_samples.flmn_shape, (4, 0), ValueError, "N"),
        (quadrature.quad_weights, (4, "mw", 0.5), TypeError, "spin"),
        (quadrature.quad_weights_transform, (4, "healpix"), ValueError, "nside"),
    ],
)
def test_errors_name_the_argument(function, arguments, error, name):
    with pytest.raises(error, match=f"^{name} "):
        function(*arguments)


@each_conversion
@pytest.mark.parametrize("L", BAND_LIMITS)
def test_conversions_match_s2fft(convert, L):
    array, limits = coefficients_for(convert, L)
    assert_like_s2fft(convert, array, *limits)


@each_conversion
@pytest.mark.parametrize("batch", [(0,), (1,), (2, 3)])
def test_leading_axes_are_independent(convert, batch):
    array, limits = coefficients_for(convert, batch=batch)
    original = array.copy()
    result = convert(array, *limits)
    assert result.shape[: len(batch)] == batch
    assert result.flags.c_contiguous
    for index in np.ndindex(batch):
        assert_array_equal(result[index], convert(array[index], *limits))
    result[...] = 0
    assert_array_equal(array, original)


@each_conversion
@pytest.mark.parametrize(
    ("given", "returned"), [("i4", "c16"), ("f4", "c8"), ("f8", "c16"), (">c8", "c8"), (">c16", "c16")]
)
def test_results_are_complex_and_keep_single_precision(convert, given, returned):
    array, limits = coefficients_for(convert)
    whole = np.round(10 * array.real)
    result = convert(np.asfortranarray(whole, given), *limits)
    assert_array_equal(result, convert(whole + 0j, *limits).astype(returned), strict=True)


def test_nan_stays_where_it_is():
    flm = s2_samples.flm_1d_to_2d([np.nan, 1, 2, 3], 2)
    assert_array_equal(flm, [[0, np.nan, 0], [1, 2, 3]])
    assert_array_equal(s2_samples.flm_2d_to_1d([[np.nan, 1, np.nan], [2, 3, 4]], 2), [1, 2, 3, 4])


@each_conversion
def test_wrong_shapes_are_refused(convert):
    array, limits = coefficients_for(convert)
    with pytest.raises(ValueError, match=r"^flm\w+ must have shape \(\.\.\., .*got \("):
        convert(array[..., 1:], *limits)


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("no GPU")
    return cupy


@each_conversion
def test_jax_arrays_and_tracers(jax, convert):
    array, limits = coefficients_for(convert, batch=(2,))
    for function in (lambda x: convert(x, *limits), jax.jit(jax.vmap(lambda x: convert(x, *limits)))):
        result = function(jax.numpy.asarray(array))
        assert isinstance(result, jax.Array)
        assert_array_equal(np.asarray(result), convert(array, *limits), strict=True)


@pytest.mark.filterwarnings("error")
def test_jax_gradient_without_double_precision(jax):
    jax.config.update("jax_enable_x64", False)
    gradient = jax.jit(jax.grad(lambda x: s2_samples.flm_hp_to_2d(x, 3).real.sum()))(np.ones(6))
    assert_array_equal(gradient, [1, 1, 1, 0, 0, 2])


@each_conversion
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128, np.float64])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_tensors(convert, dtype, device, request):
    torch = pytest.importorskip("torch")
    if device == "cuda":
        request.getfixturevalue("cupy")
    array, limits = coefficients_for(convert, batch=(2,))
    array = array.real.copy() if dtype is np.float64 else array.astype(dtype)
    tensor = torch.tensor(array, device=device, requires_grad=True)
    result = convert(tensor, *limits)
    assert result.device == tensor.device
    assert result.requires_grad
    assert_array_equal(result.detach().cpu().numpy(), convert(array, *limits), strict=True)


@pytest.mark.gpu
@each_conversion
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_cupy_arrays(cupy, convert, dtype):
    array, limits = coefficients_for(convert, batch=(2,))
    with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1):
        on_device = cupy.asarray(array, dtype)
    result = convert(on_device, *limits)
    assert result.device == on_device.device
    assert_array_equal(result.get(), convert(array.astype(dtype), *limits), strict=True)
