"""`precision="single"` in `numbasht.healpy`."""

import inspect
import math
import re

import ducc0
import numpy as np
import pytest

import numbasht.healpy as ours
from numbasht.healpy._transforms import weighted
from numbasht.kernels import philox
from numbasht.kernels.healpix.pixel_weights import first_orbit
from tests.conftest import GPU
from tests.helpers.healpy_inputs import LMAX, NPIX, NSIDE, assert_same, random_alms, spectra
from tests.helpers.references import error, random_alm

healpy = pytest.importorskip("healpy")

SINGLE = {"precision": "single"}
WINDOW = 1 / (1 + np.arange(LMAX + 1.0))
ROTATOR = ours.Rotator(rot=(10, 50, -20))

# Whether it takes maps, its number of fields, and its other arguments.
CALLS = [
    (ours.map2alm, True, 3, {"lmax": LMAX, "use_weights": True, "gal_cut": 10, "nest": True}),
    (ours.map2alm, True, 1, {"lmax": LMAX, "mmax": 5, "use_pixel_weights": True}),
    (ours.map2alm, True, 3, {"lmax": 1}),
    (ours.map2alm_spin, True, 2, {"spin": 3, "lmax": LMAX, "iter": 1}),
    (ours.anafast, True, 3, {"lmax": LMAX, "alm": True}),
    (ours.smoothing, True, 3, {"fwhm": 0.2, "lmax": LMAX}),
    (ours.smoothing, True, 1, {"beam_window": WINDOW * (1 + 1j), "lmax": LMAX}),
    (ours.harmonic_ud_grade, True, 3, {"nside_out": 4, "fwhm_in": 0.1, "fwhm_out": 0.3}),
    (ROTATOR.rotate_map_alms, True, 3, {"lmax": LMAX}),
    (ours.alm2map, False, 3, {"nside": NSIDE, "fwhm": 0.2, "pixwin": True}),
    (ours.alm2map_spin, False, 2, {"nside": NSIDE, "spin": 0, "lmax": LMAX}),
    (ours.alm2map_der1, False, 1, {"nside": NSIDE}),
    (ROTATOR.rotate_alm, False, 3, {}),
]
each_call = pytest.mark.parametrize(
    ("function", "takes_maps", "fields", "options"), CALLS, ids=[call[0].__name__ for call in CALLS]
)


def narrowed(values):
    if isinstance(values, list | tuple):
        return type(values)(map(narrowed, values))
    return values.astype(np.complex64 if values.dtype.kind == "c" else np.float32)


def inputs(rng, takes_maps, *leading):
    return narrowed(rng.normal(size=(*leading, NPIX)) if takes_maps else random_alms(rng, *leading))


def test_whatever_takes_method_takes_precision(rng):
    functions = [getattr(ours, name) for name in ours.__all__] + [ROTATOR.rotate_alm, ROTATOR.rotate_map_alms]
    parameters = [inspect.signature(each).parameters for each in functions if inspect.isroutine(each)]
    with_method = [each for each in parameters if "method" in each]
    assert len(with_method) == 14 and all(each["precision"].default == "double" for each in with_method)
    for function, takes_maps, fields, options in CALLS:
        for bad, kind in ("half", ValueError), (np.float32, TypeError), (None, TypeError):
            with pytest.raises(kind, match="precision must be one of double, single"):
                function(inputs(rng, takes_maps, fields), **options, precision=bad)


@each_call
@pytest.mark.parametrize("batch", [(), (2,)])
def test_it_is_the_double_result_in_single(method, rng, function, takes_maps, fields, options, batch):
    given = inputs(rng, takes_maps, *batch, fields)
    if takes_maps:
        given[..., 0, 100:110] = ours.UNSEEN
    expected = function(given, **options, method=method)
    assert all(np.asarray(each).dtype.char in "dD" for each in expected)
    for values in given, given.astype(np.result_type(given, float)):
        assert_same(function(values, **options, method=method, **SINGLE), narrowed(expected), 1e-5)


@pytest.mark.gpu
@each_call
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_device_arrays_stay_single(library, rng, function, takes_maps, fields, options):
    xp = pytest.importorskip(library)
    given = inputs(rng, takes_maps, 2, fields)
    put = xp.asarray if library == "cupy" else lambda values: xp.as_tensor(values, device="cuda")
    own = {name: put(narrowed(each)) if name == "beam_window" else each for name, each in options.items()}
    found, expected = function(put(given), **own, **SINGLE), function(given, **options, method="cuda")
    for part, wanted in zip(
        *(each if isinstance(each, tuple) else [each] for each in (found, expected)), strict=True
    ):
        assert_same(part.get() if library == "cupy" else part.cpu().numpy(), narrowed(wanted), 1e-5)


def test_a_pipeline_against_healpy(method, rng):
    np.random.seed(3)  # noqa: NPY002
    sky = ours.synfast(spectra(6), NSIDE, new=True, fwhm=0.1, method=method, **SINGLE)
    np.random.seed(3)  # noqa: NPY002
    theirs = healpy.synfast(spectra(6), NSIDE, new=True, fwhm=0.1)
    assert_same(sky, narrowed(theirs), 1e-5)
    other = rng.normal(size=sky.shape)
    found = ours.anafast(sky, other, lmax=LMAX, method=method, **SINGLE)
    assert_same(found, narrowed(healpy.anafast(theirs, other, lmax=LMAX)), 1e-5)


@pytest.mark.parametrize("seed", [5, ours.Key(2**64 - 3)], ids=["generator", "key"])
def test_a_seed_gives_the_same_sky_in_both_precisions(method, seed):
    options = {"new": True, "alm": True, "batch": 2, "rng": seed, "fwhm": 0.2, "method": method}
    expected = ours.synfast(spectra(6), NSIDE, **options)
    assert_same(ours.synfast(spectra(6), NSIDE, **options, **SINGLE), narrowed(expected), 1e-5)


def test_a_keys_smallest_numbers_keep_their_digits(method):
    """They come from uniform numbers that float32 cannot tell from 1. This seed has one at l = m = 1."""
    seed = 55083134
    assert philox.philox(1, 1, 0, 0, seed, 0)[0] > 2**32 - 2**7
    options = {"alm": True, "rng": ours.Key(seed), "method": method}
    single, double = (ours.synfast(np.ones(2), 1, **options, **each)[1][2] for each in (SINGLE, {}))
    assert 0 < abs(double) < 1e-3 and abs(single / double - 1) < 1e-6


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_spectra_fill_the_range_of_float32(method, rng, scale):
    sky = rng.normal(size=NPIX)
    found = ours.anafast(narrowed(scale * sky), lmax=LMAX, method=method, **SINGLE)
    np.testing.assert_allclose(found, scale**2 * healpy.anafast(sky, lmax=LMAX), rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_least_squares_with_a_mask(method, rng, scale):
    alms = random_alm(rng, LMAX + 1, batch=(3,)) * (healpy.Alm.getlm(LMAX)[0] >= 2)
    maps, weights = healpy.alm2map(alms, NSIDE) + 0.1 * rng.normal(size=(3, NPIX)), rng.random(NPIX) > 0.1
    options = {"weights": weights / scale, "maxiter": 100, "method": method}
    expected, residual, most = ours.map2alm_lsq(maps, LMAX, LMAX, **options)
    given = narrowed(np.where(weights, scale * maps / 100, np.nan))  # well short of UNSEEN
    found, own_residual, iterations = ours.map2alm_lsq(given, LMAX, LMAX, **options, **SINGLE)
    assert found.dtype == np.complex64 and iterations < most
    assert error(found.astype(complex) * 100 / scale, expected) < 1e-4
    assert own_residual == pytest.approx(residual, rel=1e-4)


@pytest.mark.parametrize(
    ("method", "lmax", "scale"),
    [
        *(("cpu", 300, scale) for scale in (1e-30, 1.0, 1e30)),
        *(pytest.param("cuda", *case, marks=GPU.marks) for case in ((300, 1e-30), (300, 1e30), (1500, 1.0))),
    ],
)
def test_rotation_against_ducc0(rng, method, lmax, scale):
    alm, angles = random_alm(rng, lmax + 1), (0.3, 2.0, -1e6)
    rotated = narrowed(scale * alm)
    ours.rotate_alm(rotated, *angles, method=method, **SINGLE)
    expected = ducc0.sht.rotate_alm(
        alm, lmax, *angles[:2], math.remainder(angles[2], 2 * math.pi), nthreads=0
    )
    assert error(rotated.astype(complex) / scale, expected) < 1e-5


def test_in_place_keeps_the_callers_precision(method, rng):
    alm = random_alms(rng)
    filtered, rotated = healpy.almxfl(alm, WINDOW), ROTATOR.rotate_alm(alm)
    for dtype, bound in (np.complex64, 2e-7), (np.complex128, 1e-7):
        ours.alm2map(own := alm.astype(dtype), NSIDE, pixwin=WINDOW, inplace=True, method=method, **SINGLE)
        assert error(own, filtered) < bound
        ROTATOR.rotate_alm(own := alm.astype(dtype), inplace=True, method=method, **SINGLE)
        assert error(own, rotated) < 2e-6


def test_masked_pixels_stay_masked(method, rng):
    sky = np.ma.MaskedArray(inputs(rng, True), rng.random(NPIX) < 0.1)
    expected = ours.smoothing(sky, 0.2, lmax=LMAX, method=method)
    assert_same(ours.smoothing(sky, 0.2, lmax=LMAX, method=method, **SINGLE), narrowed(expected), 1e-5)


@pytest.mark.gpu
def test_pixel_weights_find_their_rings_beyond_the_integers_of_float32():
    cupy, nside = pytest.importorskip("cupy"), 4096
    weights = (cupy.arange(first_orbit(nside, 2 * nside + 1)) % 1000).astype("f")
    ones = cupy.ones(12 * nside**2, "f")
    assert (weighted(ones, weights, nside, False, True) == weighted(ones, weights, nside, False, False)).all()


def power(maps, window, method, precision):
    options = {"lmax": LMAX, "iter": 1, "method": method, "precision": precision}
    return ours.anafast(ours.smoothing(maps, beam_window=window, **options), **options).sum()


def test_pytorch_gradients(method, rng):
    torch = pytest.importorskip("torch")
    given = inputs(rng, True, 3), narrowed(WINDOW)
    gradients = []
    for precision in "single", "double":
        leaves = [torch.tensor(each, device=method, requires_grad=True) for each in given]
        loss = power(*leaves, method, precision)
        assert loss.dtype == (torch.float32 if precision == "single" else torch.float64)
        gradients.append([each.cpu().numpy() for each in torch.autograd.grad(loss, leaves)])
    assert_same(*gradients, 1e-5)


def test_jax_gradients(jax, rng):
    given = inputs(rng, True, 3), narrowed(WINDOW)
    gradient = jax.grad(power, (0, 1))
    text = str(jax.make_jaxpr(gradient, static_argnums=(2, 3))(*given, "cpu", "single"))
    assert "f32[" in text and not re.search(r"(f64|c128)\[\d", text)
    found = [
        [*map(np.asarray, gradient(*map(jax.numpy.asarray, given), "cpu", each))]
        for each in ("single", "double")
    ]
    assert_same(*found, 1e-5)
