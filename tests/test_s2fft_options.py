"""s2fft's options and edge cases: those that numbasht copies, and those where it deliberately differs."""

import inspect
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import numbasht
from tests.helpers import references
from tests.helpers.references import error, mirrored, noise, random_flm

L, NSIDE = 10, 4
DEGREES, ORDERS = np.ogrid[:L, 1 - L : L]
ALIASES = ["forward_numpy", "inverse_numpy", "forward_jax", "inverse_jax"]


@pytest.fixture(params=["mw", "mwss", "dh", "gl", "healpix"])
def grid(request, method):
    """The one-call functions on each sampling and backend."""
    options = {"L": L, "nside": NSIDE, "sampling": request.param, "method": method}
    return SimpleNamespace(
        sampling=request.param,
        shape=numbasht.sampling.s2_samples.f_shape(L, request.param, NSIDE),
        forward=partial(numbasht.forward, **options),
        inverse=partial(numbasht.inverse, **options),
    )


def test_real_synthesis_ignores_negative_orders_and_an_imaginary_m_0(grid, rng):
    flm = random_flm(rng, L, real=True)
    spoilt = np.where(ORDERS < 0, np.nan, flm + 5j * (ORDERS == 0))
    f = grid.inverse(spoilt, reality=True)
    assert f.dtype == np.float64
    assert error(f, references.inverse(flm, 0, grid.sampling, grid.shape)) < 1e-13


def test_real_analysis_fills_negative_orders(grid, rng):
    f = noise(rng, grid.shape, real=True)
    flm = grid.forward(f, reality=True)
    np.testing.assert_array_equal(flm, mirrored(flm))
    assert error(flm, grid.forward(f)) < 1e-14


def test_real_analysis_of_a_complex_map_takes_its_real_part(grid, rng):
    f = noise(rng, grid.shape)
    expected = grid.forward(f.real, reality=True)
    with pytest.warns(RuntimeWarning, match="imaginary part"):
        np.testing.assert_array_equal(grid.forward(f, reality=True), expected)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        np.testing.assert_array_equal(grid.forward(f.real + 1e-15j * f.imag, reality=True), expected)


def test_L_lower_cuts_rows_and_keeps_shapes(grid, rng):
    flm, f = random_flm(rng, L, 1), noise(rng, grid.shape)
    cut = grid.inverse(np.where(DEGREES < 4, np.nan, flm), spin=1, L_lower=4)
    assert error(cut, references.inverse(flm * (DEGREES >= 4), 1, grid.sampling, grid.shape)) < 1e-13
    cut = grid.forward(f, spin=1, L_lower=4)
    assert not cut[:4].any()
    assert error(cut[4:], grid.forward(f, spin=1)[4:]) < 1e-14


@pytest.mark.parametrize("spin", [0, 3, -8])
def test_entries_that_name_no_harmonic_are_ignored_and_returned_as_zero(grid, rng, spin):
    valid, flm = np.maximum(abs(ORDERS), abs(spin)) <= DEGREES, random_flm(rng, L, spin)
    f = grid.inverse(np.where(valid, flm, np.nan), spin=spin)
    assert error(f, references.inverse(flm, spin, grid.sampling, grid.shape)) < 1e-13
    np.testing.assert_array_equal(grid.forward(noise(rng, grid.shape), spin=spin) != 0, valid)


def test_iter_is_0_by_default_and_matters_only_on_healpix(grid, rng):
    f = noise(rng, grid.shape)
    np.testing.assert_array_equal(grid.forward(f), grid.forward(f, iter=0))
    assert np.array_equal(grid.forward(f), grid.forward(f, iter=3)) == (grid.sampling != "healpix")


@pytest.mark.parametrize("real", [True, False])
def test_single_precision_is_computed_in_double(grid, rng, real):
    for transform, single in [
        (grid.inverse, random_flm(rng, L, real=real).astype(np.complex64)),
        (grid.forward, noise(rng, grid.shape, real).astype(np.float32 if real else np.complex64)),
    ]:
        double = single.astype(np.promote_types(single.dtype, float))
        exact = transform(double, reality=real)
        rounded = exact.astype(np.float32 if np.isrealobj(exact) else np.complex64)
        for result, expected in [
            (transform(single, reality=real), rounded),
            (transform(double, reality=real, dtype=np.float32), rounded),
            (transform(single, reality=real, dtype=np.float64), exact),
        ]:
            assert result.dtype == expected.dtype
            assert error(result, expected) < 1e-14


@pytest.mark.parametrize("kind", [np.int32, np.uint8, np.float64, ">f8", ">c16", ">i2", list])
def test_other_kinds_of_number_are_converted(grid, rng, kind):
    for transform, shape in [(grid.forward, grid.shape), (grid.inverse, (L, 2 * L - 1))]:
        whole = rng.integers(0, 100, shape)
        result = transform(whole.tolist() if kind is list else whole.astype(kind))
        assert result.dtype == np.complex128
        np.testing.assert_array_equal(result, transform(whole.astype(complex)))


@pytest.mark.parametrize("real", [True, False])
def test_nan_is_not_swallowed(grid, rng, real):
    f, flm = noise(rng, grid.shape, real), random_flm(rng, L, real=real)
    f.flat[f.size // 2] = flm[5, L + 1] = np.nan
    assert np.isnan(grid.forward(f, reality=real)[abs(ORDERS) <= DEGREES]).all()
    assert np.isnan(grid.inverse(flm, reality=real)).mean() > 0.5  # order 2 need not reach the poles


def test_unseen_pixels_count_as_zero(grid, rng):
    f, seen = noise(rng, grid.shape, real=True), rng.random(grid.shape) < 0.7
    marked = np.where(seen, f, -1.6375e30)
    np.testing.assert_array_equal(*(grid.forward(each, reality=True, iter=2) for each in (marked, f * seen)))


def test_shapes_are_checked_and_leading_axes_allowed(grid):
    too_long = (*grid.shape[:-1], grid.shape[-1] + 1)
    with pytest.raises(ValueError, match=rf"f must have shape .*{grid.shape[-1]}\).*got .*{too_long[-1]}"):
        grid.forward(np.zeros(too_long))
    with pytest.raises(ValueError, match="flm must have shape"):
        grid.inverse(np.zeros(L * L))
    assert grid.forward(np.zeros((2, 1, *grid.shape))).shape == (2, 1, L, 2 * L - 1)


def test_one_coefficient_gives_a_constant(grid):
    f = grid.inverse([[2 + 1j]], L=1)
    np.testing.assert_allclose(f, (2 + 1j) / np.sqrt(4 * np.pi), rtol=1e-15)
    np.testing.assert_allclose(grid.forward(f, L=1), [[2 + 1j]], rtol=2e-15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reality": True, "spin": 2}, "reality=True needs spin 0"),
        ({"iter": -1}, "iter must be at least 0"),
        ({"spin": -L}, "must be less than L"),
        ({"method": "fortran"}, "method must be one of"),
    ],
)
def test_contradictions_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        numbasht.forward(np.zeros((L, 2 * L - 1)), L, **options)


@pytest.mark.parametrize("name", ["numpy", "jax", "jax_cuda", "torch", "jax_ssht", "jax_healpy"])
def test_every_method_name_honours_spin_and_iter(rng, name):
    flm, f = random_flm(rng, L, 2), noise(rng, 12 * NSIDE**2)
    common = (L, 2, NSIDE, "healpix", name)
    assert error(numbasht.inverse(flm, *common), references.inverse(flm, 2, "healpix", f.shape)) < 1e-13
    for given, taken in [(None, 3 if name == "jax_healpy" else 0), (0, 0), (1, 1)]:
        expected = references.forward(f, L, 2, "healpix", taken)
        assert error(numbasht.forward(f, *common, iter=given), expected) < 1e-13


@pytest.mark.filterwarnings("ignore::RuntimeWarning:s2fft")
def test_L_lower_with_iter_matches_s2fft(rng):
    s2fft = pytest.importorskip("s2fft")
    f, options = noise(rng, 12 * NSIDE**2, real=True), {"reality": True, "L_lower": 3, "iter": 2}
    ours, theirs = (each.forward(f, L, 0, NSIDE, "healpix", "numpy", **options) for each in (numbasht, s2fft))
    assert error(ours, theirs) < 1e-12


@pytest.mark.parametrize("name", ["forward", "inverse", *ALIASES])
def test_positional_parameters_are_those_of_s2fft(name):
    def positional(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [
            (each.name, None if each.name == "method" else each.default)
            for each in parameters
            if each.kind == each.POSITIONAL_OR_KEYWORD and each.name != "_ssht_backend"
        ]

    assert positional(numbasht) == positional(pytest.importorskip("s2fft"))


@pytest.mark.parametrize("suffix", ["numpy", "jax"])
@pytest.mark.parametrize(("spin", "real"), [(0, True), (-1, False)])
def test_the_aliases_pass_every_option_on(rng, suffix, spin, real):
    forward, inverse = (getattr(numbasht, f"{name}_{suffix}") for name in ("forward", "inverse"))
    flm, common = random_flm(rng, L, spin, real), (L, spin, NSIDE, "healpix", real)
    f = inverse(flm, *common, precomps=numbasht.generate_precomputes(L, spin), L_lower=3)
    assert np.isrealobj(f) == real
    assert error(f, references.inverse(flm * (DEGREES >= 3), spin, "healpix", f.shape)) < 1e-13
    assert error(forward(f, *common, L_lower=5), references.forward(f, L, spin, "healpix", L_lower=5)) < 1e-13


def test_there_is_nothing_to_precompute():
    assert numbasht.generate_precomputes_jax(L, 2, "mw", None, forward=True, betas=None) is None
    assert numbasht.generate_precomputes_wigner(L, 3, reality=True) is None
    assert numbasht.generate_precomputes_wigner_jax(L, 3) is None
    assert numbasht.generate_rotate_dls(L, 0.5) is None
