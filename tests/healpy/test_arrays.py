"""CuPy, PyTorch and JAX arrays through `numbasht.healpy`: healpy's numbers, on the array's own device."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytest

import numbasht.healpy as ours
from tests.helpers.healpy_inputs import LMAX, NPIX, NSIDE, assert_same, random_alms, spectra

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other libraries' tests share the GPU
healpy = pytest.importorskip("healpy")


class Library(NamedTuple):
    name: str
    put: Callable[[Any], Any]
    get: Callable[[Any], Any]
    generator: Callable[[int], Any]

    def check(self, result, expected, tolerance=1e-12):
        """That the result is this library's, is on its device, and holds the expected values."""
        if isinstance(expected, list | tuple):
            for part, expected_part in zip(result, expected, strict=True):
                self.check(part, expected_part, tolerance)
        else:
            sample = self.put(np.zeros(1))
            assert type(result) is type(sample) and result.device == sample.device
            assert_same(self.get(result), expected, tolerance)


def on_gpu(name):
    return pytest.param((name, "cuda"), marks=pytest.mark.gpu, id=f"{name}-cuda")


TORCH, JAX = (pytest.param((name, "cpu"), id=f"{name}-cpu") for name in ("torch", "jax"))
LIBRARIES = [TORCH, JAX, on_gpu("cupy"), on_gpu("torch")]
# JAX compiles slowly for a GPU, and runs the same code there as on the CPU.
with_jax_on_a_gpu = pytest.mark.parametrize("library", [*LIBRARIES, on_gpu("jax")], indirect=True)


@pytest.fixture(params=LIBRARIES)
def library(request):
    name, place = request.param
    module = pytest.importorskip(name)
    if name == "cupy":
        yield Library(name, module.array, module.asnumpy, module.random.default_rng)
    elif name == "torch":
        if place == "cuda" and not module.cuda.is_available():
            pytest.skip("this PyTorch was built without CUDA")
        yield Library(
            name,
            lambda values: module.tensor(np.array(values), device=place),
            lambda tensor: tensor.detach().cpu().numpy(),
            lambda seed: module.Generator(place).manual_seed(seed),
        )
    else:
        try:
            device = module.devices(place)[0]
        except RuntimeError:
            pytest.skip("this JAX was built without CUDA")
        before = module.config.jax_enable_x64
        module.config.update("jax_enable_x64", True)
        with module.default_device(device):
            yield Library(name, module.numpy.array, np.array, module.random.key)
        module.config.update("jax_enable_x64", before)


def whole(library, function):
    """JAX would compile each of the function's operations on its own, which takes far longer."""
    return pytest.importorskip("jax").jit(function) if library.name == "jax" else function


@with_jax_on_a_gpu
def test_from_maps(library, rng):
    maps = np.where(rng.random((3, NPIX)) < 0.1, ours.UNSEEN, rng.normal(size=(3, NPIX))).astype(np.float32)

    def results(hp, ring, nested, **nest):
        return (
            *hp.anafast(ring, list(ring), lmax=LMAX, mmax=9, alm=True, gal_cut=20, use_weights=True),
            hp.map2alm(nested[0], gal_cut=30, **nest),
            hp.map2alm_spin(ring[1:], 0, LMAX),
            hp.smoothing(ring, 0.2, lmax=LMAX),
        )

    nested = library.put(maps[:, healpy.nest2ring(NSIDE, np.arange(NPIX))])
    found = whole(library, lambda *both: results(ours, *both, nest=True))(library.put(maps), nested)
    exact = np.where(maps < -1e30, ours.UNSEEN, maps.astype(float))
    library.check(found, results(healpy, exact, exact))


def test_from_coefficients(library, rng):
    alms, window = random_alms(rng, 3), np.linspace(1, 0.5, 12)

    def results(hp, alms, fl):
        return (
            hp.alm2map(alms, NSIDE, fwhm=0.2),
            hp.alm2map_spin([alms[1], alms[2]], NSIDE, 2, LMAX),
            hp.alm2map_der1(alms[0], NSIDE),
            hp.alm2cl(alms, lmax_out=9, nspec=5),
            hp.almxfl(alms[0], fl),
            hp.smoothalm(alms, beam_window=window, inplace=False),
        )

    found = whole(library, lambda *both: results(ours, *both))(library.put(alms), library.put(window))
    library.check(found, results(healpy, alms, window))


@pytest.mark.parametrize("library", [TORCH, *LIBRARIES[2:]], indirect=True)
def test_a_polarised_batch_below_the_lowest_degree_of_spin_2(library, rng):
    alms = random_alms(rng, 2, 3, lmax=1)
    expected = [[healpy.alm2map(each[0], NSIDE), *np.zeros((2, NPIX))] for each in alms]
    library.check(ours.alm2map(library.put(alms), NSIDE), np.array(expected))


def test_a_pair_of_pixel_windows(library, rng):
    alms, pair = random_alms(rng, 3), rng.random((2, 12))
    found = whole(library, lambda alms: ours.alm2map(alms, NSIDE, pixwin=pair))(library.put(alms))
    windowed = [healpy.almxfl(alm, pair[min(row, 1)]) for row, alm in enumerate(alms)]
    library.check(found, healpy.alm2map(windowed, NSIDE))


def test_pixel_weights_resolutions_and_rotations(library, rng):
    maps, alms = (
        np.where(rng.random((3, NPIX)) < 0.1, ours.UNSEEN, rng.normal(size=(3, NPIX))),
        random_alms(rng, 3),
    )
    rotator = ours.Rotator(coord="GC")

    def results(maps, alms):
        return (
            ours.smoothing(maps, 0.1, use_pixel_weights=True),
            ours.harmonic_ud_grade(maps, 4, fwhm_out=None),
            ours.harmonic_ud_grade(alms, 8, 4, lmax=9, input_type="alm"),
            ours.resize_alm(alms, LMAX, LMAX, 20, 5),
            rotator.rotate_alm(alms),
            rotator.rotate_map_alms(maps),
        )

    library.check(whole(library, results)(library.put(maps), library.put(alms)), results(maps, alms))
    single = whole(library, lambda maps: ours.harmonic_ud_grade(maps, 4, dtype="f4"))(library.put(maps))
    library.check(single, ours.harmonic_ud_grade(maps, 4).astype(np.float32), 1e-6)


def test_least_squares(library, rng):
    maps = rng.normal(size=(3, NPIX))
    alms, residual, _ = ours.map2alm_lsq(library.put(maps), LMAX, LMAX)
    their_alms, their_residual, _ = healpy.map2alm_lsq(maps, LMAX, LMAX)
    library.check(alms, their_alms, 1e-8)
    assert residual == pytest.approx(their_residual, rel=1e-10)


def test_in_place(library, rng):
    alms = random_alms(rng, 3)
    array = library.put(alms)
    if library.name != "jax":
        assert ours.smoothalm(array, 0.3) is array
        library.check(array, healpy.smoothalm(alms, 0.3))
        return
    for call in (
        lambda: ours.smoothalm(array, 0.3),
        lambda: ours.smoothalm([array], 0.3),
        lambda: ours.almxfl(array, [1], inplace=True),
        lambda: ours.alm2map(array, NSIDE, fwhm=0.3, inplace=True),
    ):
        with pytest.raises(TypeError, match=r"JAX array.*inplace=False"):
            call()


def test_sets_of_different_sizes(library, rng):
    sets = [random_alms(rng, lmax=lmax) for lmax in (3, 5)]
    arrays = [library.put(alm) for alm in sets]
    smoothed = whole(library, lambda arrays: ours.smoothalm(arrays, 0.3, inplace=False))(arrays)
    library.check(smoothed, healpy.smoothalm([alm.copy() for alm in sets], 0.3))
    if library.name != "jax":
        ours.rotate_alm(arrays, 1, 2, 3)
        for alm, lmax in zip(sets, (3, 5), strict=True):
            alm[: lmax + 1].imag = 0
            healpy.rotate_alm(alm, 1, 2, 3)
        library.check(arrays, sets)


def test_scalars_as_arrays_of_one_entry(library, rng):
    maps = rng.normal(size=(3, NPIX))
    fwhm, lmax, pol = (library.put([value]) for value in (0.2, 9, False))
    found = ours.smoothing(maps, fwhm, lmax=lmax, pol=pol)
    assert_same(found, healpy.smoothing(maps, 0.2, lmax=9, pol=False))


def test_a_masked_array_in_a_list_of_device_arrays(library, rng):
    maps, mask = rng.normal(size=(2, NPIX)), rng.random(NPIX) < 0.3
    smooth = whole(library, lambda first: ours.smoothing([first, np.ma.array(maps[1], mask=mask)], pol=False))
    expected = healpy.smoothing([maps[0], np.where(mask, ours.UNSEEN, maps[1])], pol=False)
    library.check(smooth(library.put(maps[0])), expected)


@pytest.mark.filterwarnings("error:overflow")
def test_half_precision(library, rng):
    maps = rng.normal(size=NPIX).astype(np.float16)
    expected = healpy.smoothing(maps.astype(float), 0.2)
    assert_same(ours.smoothing(maps, 0.2), expected)
    library.check(whole(library, lambda maps: ours.smoothing(maps, 0.2))(library.put(maps)), expected)
    residual = healpy.map2alm_lsq(maps.astype(float), 4, 4)[1]
    assert ours.map2alm_lsq(library.put(maps), 4, 4)[1] == pytest.approx(residual, rel=1e-10)


@pytest.mark.filterwarnings("ignore:the random numbers are drawn once")
def test_spectra_on_a_device_keep_healpys_realisation(library):
    def draw(cls):
        return ours.synalm([*cls[:3], None], new=True, rng=np.random.RandomState(5))

    np.random.seed(5)  # noqa: NPY002
    expected = healpy.synalm([*spectra(3), None], new=True)
    library.check(draw(library.put(spectra(3))), expected)


@with_jax_on_a_gpu
def test_a_key_gives_one_sky_on_every_device(library):
    def draw(cls):
        return ours.synfast(cls, NSIDE, new=True, alm=True, fwhm=0.1, rng=ours.Key(2**63 + 9), batch=2)

    library.check(whole(library, draw)(library.put(spectra(6))), draw(spectra(6)))


@with_jax_on_a_gpu
def test_a_monte_carlo_loop_stays_on_the_device(library, rng):
    count, cls, mask = 50, spectra(6), (rng.random(NPIX) < 0.7).astype(float)
    on_device = library.put(mask)

    def realisations(generator):
        maps, alms = ours.synfast(cls, NSIDE, new=True, alm=True, rng=generator, batch=count)
        return maps, alms, ours.alm2cl(alms), ours.anafast(maps * on_device, lmax=LMAX)

    simulate = whole(library, realisations)
    maps, alms, full_sky, masked = simulate(library.generator(1))
    assert np.array_equal(library.get(simulate(library.generator(1))[3]), library.get(masked))
    assert not np.array_equal(library.get(simulate(library.generator(2))[3]), library.get(masked))
    expected = np.array([healpy.alm2map(each, NSIDE) for each in library.get(alms)[-2:]])
    library.check(maps[-2:], expected)
    library.check(masked[-2:], np.array([healpy.anafast(each * mask, lmax=LMAX) for each in expected]))
    first, second = [0, 1, 2, 0, 1, 0], [0, 1, 2, 1, 2, 2]
    deviation = np.sqrt((cls[first] * cls[second] + cls**2) / (count * (2 * np.arange(LMAX + 1) + 1)))
    scores = (library.get(full_sky).mean(axis=0) - cls) / deviation
    assert np.abs(scores).max() < 5 and 0.7 < scores.std() < 1.3


@pytest.mark.parametrize("library", [TORCH, JAX], indirect=True)
def test_gradients_of_a_spectrum(library, rng):
    (maps, direction), weights = rng.normal(size=(2, 3, NPIX)), rng.normal(size=(6, LMAX + 1))

    def loss(hp, maps, weights):
        return (hp.anafast(hp.smoothing(maps, 0.2, lmax=LMAX), lmax=LMAX, gal_cut=10) * weights).sum()

    arguments = library.put(maps), library.put(weights)
    if library.name == "jax":
        gradient = whole(library, pytest.importorskip("jax").grad(lambda *both: loss(ours, *both)))(
            *arguments
        )
    else:
        loss(ours, arguments[0].requires_grad_(), arguments[1]).backward()
        gradient = arguments[0].grad
    # The loss is quadratic, so a central difference of any size is exact.
    slope = (loss(healpy, maps + direction, weights) - loss(healpy, maps - direction, weights)) / 2
    assert (library.get(gradient) * direction).sum() == pytest.approx(slope, rel=1e-10)


@pytest.mark.parametrize("library", [TORCH, JAX], indirect=True)
def test_gradients_of_a_simulation(library):
    def power(cls):
        return ours.anafast(ours.synfast(cls, NSIDE, new=True, fwhm=0.1, rng=0), lmax=LMAX)[:3].sum()

    cls = library.put(spectra(4))
    if library.name == "jax":
        gradient = whole(library, pytest.importorskip("jax").grad(power))(cls)
    else:
        power(cls.requires_grad_()).backward()
        gradient = cls.grad
    # The power is proportional to the spectra's common amplitude.
    assert (library.get(gradient) * spectra(4)).sum() == pytest.approx(power(spectra(4)), rel=1e-10)


@pytest.mark.parametrize("library", [JAX], indirect=True)
def test_jax_in_single_precision(library, rng):
    pytest.importorskip("jax").config.update("jax_enable_x64", False)
    maps = rng.normal(size=(3, NPIX)).astype(np.float32)
    expected = healpy.anafast(healpy.smoothing(maps, 0.1)).astype(np.float32)
    found = whole(library, lambda maps: ours.anafast(ours.smoothing(maps, 0.1)))(library.put(maps))
    library.check(found, expected, 1e-5)


def test_a_device_refuses_complex_maps_and_exchanges_beams_of_its_own(library, rng):
    sky, beam = rng.normal(size=NPIX), np.exp(-np.arange(12) / 9)
    with pytest.raises(TypeError, match="maps must be real"):
        ours.map2alm(library.put(sky + 1j))
    options = {"fwhm_out": 0.2, "pixwin": False, "use_pixel_weights": False}
    found = ours.harmonic_ud_grade(library.put(sky), 4, beam_window_in=library.put(beam), **options)
    library.check(found, healpy.harmonic_ud_grade(sky, 4, beam_window_in=beam, **options))
