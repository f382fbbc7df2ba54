"""The field's packages give their own results under `patch`, with no download and no fall-back."""

import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

import numbasht
from tests.helpers.references import error, inverse, random_alm, random_flm


@pytest.fixture
def compare(runs, at_any_size):
    """Calls `work`, which gives a list of arrays, without the patch and with it."""

    def check(library, work, tolerance, unpatched=None):
        runs.clear()
        expected = (unpatched or work)()
        assert not runs
        with numbasht.patch(library):
            found = work()
        assert runs
        for ours, theirs in zip(found, expected, strict=True):
            assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
            assert getattr(ours, "unit", None) == getattr(theirs, "unit", None)
            assert error(np.asarray(ours), np.asarray(theirs)) < tolerance

    return check


def test_glass_from_spectra_to_shear(compare, data_folder, monkeypatch):
    glass = pytest.importorskip("glass")
    nside, lmax = 32, 48
    shells = glass.linear_windows(np.linspace(0, 1, 5))
    cl = 1e-2 / (np.arange(lmax + 1) + 10.0) ** 2 * (np.arange(lmax + 1) > 0)
    cls = [cl * 0.3 ** (i - j) for i, j in glass.spectra_indices(len(shells))]
    flat_space = SimpleNamespace(
        Omega_m0=0.3,
        hubble_distance=1.0,
        H_over_H0=np.ones_like,
        transverse_comoving_distance=lambda z, far=None: z if far is None else np.subtract(far, z),
    )

    def simulate():
        fields, convergence = glass.lognormal_fields(shells), glass.MultiPlaneConvergence(flat_space)
        gls = glass.solve_gaussian_spectra(fields, glass.discretized_cls(cls, nside=nside, lmax=lmax))
        matter = glass.generate(fields, gls, nside, rng=np.random.default_rng(1))
        for shell, delta in zip(shells, matter, strict=True):
            convergence.add_window(delta, shell)
        lensing = glass.from_convergence(convergence.kappa, lmax, potential=True, deflection=True, shear=True)
        return [delta, convergence.kappa, *lensing]

    def with_published_tables():
        with monkeypatch.context() as context:
            context.setenv("HEALPY_DATAPATH", str(data_folder))
            return simulate()

    monkeypatch.delenv("HEALPY_DATAPATH", raising=False)
    compare("healpy", simulate, 1e-10, with_published_tables)  # the published windows are rounded


# With no change of nside PySM fits by least squares, to 1e-7. Otherwise it takes the pixel weights.
@pytest.mark.parametrize(("nside", "tolerance"), [(32, 1e-6), (16, 1e-11)])
def test_pysm_smooths_downgrades_and_rotates(compare, data_folder, monkeypatch, rng, nside, tolerance):
    pysm, healpy = pytest.importorskip("pysm3"), import_module("healpy")
    sky = healpy.alm2map(random_alm(rng, 81, batch=(3,)), 32) * pysm.units.uK_RJ
    beam, rotator = 3 * pysm.units.deg, healpy.Rotator(coord="GC")

    def observe():
        transform = partial(pysm.apply_smoothing_and_coord_transform, sky, output_nside=nside)
        return [transform(), transform(fwhm=beam), transform(fwhm=beam, rot=rotator)]

    def with_published_tables():
        with monkeypatch.context() as context:
            context.setattr(healpy, "map2alm", partial(healpy.map2alm, datapath=str(data_folder)))
            return observe()

    compare("healpy", observe, tolerance, with_published_tables)


@pytest.mark.parametrize("epsilon", [1e-5, 1e-7, 1e-11])
def test_lenspyx_lenses_a_sky(compare, rng, epsilon):
    pytest.importorskip("lenspyx")
    alm, deflection = random_alm(rng, 33, batch=(3,)), 1e-4 * random_alm(rng, 33)

    def forget_lenspyx():
        for name in [name for name in sys.modules if name.partition(".")[0] == "lenspyx"]:
            del sys.modules[name]

    def lens():
        forget_lenspyx()  # it imports ducc0's functions by name
        lenspyx = import_module("lenspyx")
        forget_lenspyx()
        return lenspyx.alm2lenmap(alm, deflection, ("healpix", {"nside": 16}), epsilon, nthreads=1)

    compare("ducc0", lens, 2 * epsilon)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-6)])
@pytest.mark.parametrize("region", ["fejer1", "cc", "band"])
def test_pixell_on_a_full_sky_and_a_band(compare, rng, region, dtype, tolerance):
    curvedsky, enmap = (pytest.importorskip(f"pixell.{name}") for name in ("curvedsky", "enmap"))
    lmax, step = 24, np.radians(3)
    if region == "band":
        shape, wcs = enmap.band_geometry(np.radians([-60, 21]), res=step)
    else:
        shape, wcs = enmap.fullsky_geometry(res=step, variant=region)
    alm = random_alm(rng, lmax + 1, batch=(3,)).astype(np.result_type(dtype, 1j))
    noise = enmap.enmap(rng.normal(size=(3, *shape)), wcs, dtype)

    def transform():
        return [
            curvedsky.alm2map(alm, enmap.zeros((3, *shape), wcs, dtype)),
            curvedsky.alm2map(alm[0], enmap.zeros((2, *shape), wcs, dtype), deriv=True),
            curvedsky.map2alm(noise, lmax=lmax),
            curvedsky.map2alm(noise, lmax=lmax, method="cyl", niter=2),
            curvedsky.rotate_alm(alm, 0.1, 0.2, 0.3),
        ]

    compare("ducc0", transform, tolerance)


def test_namaster_decouples_masked_spectra(compare, rng):
    namaster, healpy = pytest.importorskip("pymaster"), import_module("healpy")
    sky = rng.normal(size=(3, 3072))
    mask = healpy.pix2vec(16, np.arange(3072))[0].clip(0) ** 2

    def estimate():
        scalar, polarised = namaster.NmtField(mask, sky[:1]), namaster.NmtField(mask, sky[1:], purify_b=True)
        bins = namaster.NmtBin.from_nside_linear(16, 8)
        pairs = (scalar, scalar), (scalar, polarised), (polarised, polarised)
        return [namaster.compute_full_master(*pair, bins) for pair in pairs]

    compare("ducc0", estimate, 1e-12)


@pytest.mark.parametrize("kind", ["real", "complex"])
def test_pyshtools_expands_and_rotates(compare, kind):
    pyshtools = pytest.importorskip("pyshtools")
    field = pyshtools.SHCoeffs.from_random(np.ones(16), kind=kind, seed=1)

    def transform():
        maps = [field.expand(grid, backend="ducc") for grid in ("DH", "DH2", "GLQ")]
        squares = [(grid * grid).expand(backend="ducc").coeffs for grid in maps]
        return [*(grid.data for grid in maps), *squares, field.rotate(10, 20, 30, backend="ducc").coeffs]

    compare("ducc0", transform, 1e-13)


def test_neuraloperators_sfno_takes_a_training_step(compare, monkeypatch):
    torch, harmonics = pytest.importorskip("torch"), pytest.importorskip("torch_harmonics")
    convolution = pytest.importorskip("neuralop.layers.spherical_convolution")

    def step():
        for name in "RealSHT", "InverseRealSHT":  # It imports these by name.
            monkeypatch.setattr(convolution, name, getattr(harmonics, name))
        torch.manual_seed(0)
        model = import_module("neuralop.models").SFNO((8, 16), 2, 2, hidden_channels=4, n_layers=2)
        result = model(torch.randn(3, 2, 17, 32))
        gradients = torch.autograd.grad(result.square().sum(), list(model.parameters()))
        return [result.detach().numpy(), torch.cat([part.flatten() for part in gradients]).numpy()]

    compare("torch_harmonics", step, 1e-5)


def test_s2wav_goes_there_and_back(compare, jax, rng):
    pytest.importorskip("torch")
    s2wav = pytest.importorskip("s2wav")
    L, N, first_scale = 6, 2, 2
    f = inverse(random_flm(rng, L), 0, "mw", (L, 2 * L - 1))

    def round_trip(analysis, synthesis, **options):
        wavelets, scaling = analysis(f, L, N, first_scale, **options)
        back = synthesis(wavelets, scaling, L, N, first_scale, **options)
        assert error(np.asarray(back), f) < 1e-13
        return [np.asarray(each) for each in (*wavelets, scaling, back)]

    # Unpatched, its JAX functions take a minute to compile, so its NumPy ones are the reference.
    in_numpy = partial(round_trip, s2wav.analysis_base, s2wav.synthesis_base)
    filters = s2wav.filters.filters_directional_vectorised(L, N, first_scale)
    compare("s2fft", in_numpy, 1e-13)
    compare("s2fft", partial(round_trip, s2wav.analysis, s2wav.synthesis, filters=filters), 1e-13, in_numpy)


def test_jax_healpy(compare, jax, rng):
    jax_healpy = pytest.importorskip("jax_healpy")
    alm = jax.numpy.asarray(random_alm(rng, 6))

    def transform():
        sky = jax_healpy.alm2map(alm, 2, lmax=5, healpy_ordering=True, pol=False)
        found = [sky, jax_healpy.map2alm(sky, lmax=5, pol=False)]
        jax.clear_caches()  # compiled code would keep s2fft's transforms
        return found

    compare("s2fft", transform, 1e-12)


def test_jax_healpys_polarisation_becomes_healpys(jax, rng):
    jax_healpy, healpy = pytest.importorskip("jax_healpy"), pytest.importorskip("healpy")
    alm = np.concatenate([random_alm(rng, 6)[None], random_alm(rng, 6, spin=2)])
    with numbasht.patch("s2fft"):
        sky = jax_healpy.alm2map(jax.numpy.asarray(alm), 2, lmax=5, healpy_ordering=True, pol=True)
    jax.clear_caches()
    assert error(np.asarray(sky), healpy.alm2map(alm, 2)) < 1e-13
