"""The rectangular grids against ducc0, SSHT and s2fft."""

import numpy as np
import pytest

import numbasht
from tests.helpers import references
from tests.helpers.references import error, noise, random_alm, random_flm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:s2fft")

f_shape = numbasht.sampling.s2_samples.f_shape
each_sampling = pytest.mark.parametrize("sampling", ["mw", "mwss", "dh", "gl"])
each_kind_of_field = pytest.mark.parametrize(
    ("spin", "real"), [(0, True), (0, False), (1, False), (-1, False), (2, False), (-5, False)]
)


def with_physical_poles(f, spin):
    """A pole is one point, so a spin field can only turn with φ there."""
    turn = np.exp(2j * np.pi * spin * np.arange(f.shape[1]) / f.shape[1]) if spin else np.ones(f.shape[1])
    return np.vstack([f[0, 0] * turn.conj(), f[1:-1], f[-1, 0] * turn])


@each_sampling
@each_kind_of_field
@pytest.mark.parametrize("L", [16, 37])
def test_against_ducc0(method, rng, sampling, spin, real, L):
    flm = random_flm(rng, L, spin, real)
    whole = references.inverse(flm, spin, sampling, f_shape(L, sampling))
    for L_lower in (0, 7):
        common = (L, spin, None, sampling, method, real, None, False, L_lower)
        kept = flm * (np.arange(L)[:, None] >= L_lower)
        f = numbasht.inverse(flm, *common)
        assert error(f, references.inverse(kept, spin, sampling, f.shape)) < 1e-13
        assert error(numbasht.forward(whole.real if real else whole, *common), kept) < 1e-13


@each_sampling
@each_kind_of_field
@pytest.mark.parametrize("L", [12, 13])
def test_against_ssht(method, rng, sampling, spin, real, L):
    ssht = pytest.importorskip("pyssht")
    options = {"Spin": spin, "Method": sampling.upper(), "Reality": real}
    tolerance = 1e-11 if sampling in ("dh", "gl") else 1e-13  # there SSHT is 2e-12 from a direct sum
    l, m = np.ogrid[:L, 1 - L : L]
    for L_lower in (0, 6):
        common = (L, spin, None, sampling, method, real, None, False, L_lower)
        flm = random_flm(rng, L, spin, real, L_lower)
        f = ssht.inverse(flm[abs(m) <= l], L, **options)
        assert error(numbasht.inverse(flm, *common), f) < tolerance
        assert error(numbasht.forward(f, *common)[abs(m) <= l], ssht.forward(f, L, **options)) < tolerance


@each_sampling
@pytest.mark.parametrize("L", [1, 2, 3, 4, 5])
def test_the_lowest_band_limits_at_every_spin(method, rng, sampling, L):
    for spin in range(1 - L, L):
        flm, plan = random_flm(rng, L, spin), numbasht.Plan(L, spin, sampling=sampling, method=method)
        f = references.inverse(flm, spin, sampling, f_shape(L, sampling))
        assert error(plan.inverse(flm), f) < 1e-14, spin
        assert error(plan.forward(f), flm) < 1e-14, spin


@pytest.mark.parametrize("spin", [7, -7, 14, -14, 20, -20])
def test_mw_round_trips_at_high_spin(method, rng, spin):
    flm = random_flm(rng, 64, spin)
    f = numbasht.inverse(flm, 64, spin, method=method)
    assert error(f, references.inverse(flm, spin, "mw", f.shape)) < 1e-13
    assert error(numbasht.forward(f, 64, spin, method=method), flm) < 1e-13


@each_sampling
@pytest.mark.parametrize(("spin", "mmax"), [(0, 0), (0, 7), (1, 4), (2, 1), (3, 17)])
def test_packed_batches_with_mmax(method, rng, sampling, spin, mmax):
    L = 18
    plan = numbasht.Plan(L, spin, sampling=sampling, method=method, layout="packed", mmax=mmax)
    alm = random_alm(rng, L, spin, mmax, batch=(3,))
    maps = np.array(
        [references.ducc_synthesis(a, L, spin, sampling, f_shape(L, sampling), mmax) for a in alm]
    )
    assert error(plan.inverse(alm), maps) < 1e-13
    assert error(plan.forward(maps), alm) < 1e-13


class TestMapsThatAreNotBandLimited:
    """Here each library's quadrature gives its own answer."""

    @each_sampling
    @pytest.mark.parametrize("L", [8, 11])
    def test_real_noise_gives_what_s2fft_gives(self, rng, sampling, L):
        s2fft = pytest.importorskip("s2fft")
        f = noise(rng, f_shape(L, sampling))
        for L_lower in (0, 3):
            common = {"L": L, "sampling": sampling, "method": "numpy", "L_lower": L_lower}
            real, imaginary = (
                s2fft.forward(part.copy(), reality=True, **common) for part in (f.real, f.imag)
            )
            assert error(numbasht.forward(f.real, reality=True, **common), real) < 1e-12
            assert error(numbasht.forward(f.real, **common), real) < 1e-12
            assert error(numbasht.forward(f, **common), real + 1j * imaginary) < 1e-12

    @each_sampling
    @pytest.mark.parametrize(("L", "spin"), [(8, 1), (9, -2)])
    def test_spin_noise_gives_s2ffts_result_made_symmetric(self, rng, sampling, L, spin):
        # s2fft gives the Nyquist term in θ to one sign of the frequency, and conjugating swaps the signs.
        s2fft = pytest.importorskip("s2fft")
        f = noise(rng, f_shape(L, sampling))
        one_side = s2fft.forward(f.copy(), L, spin, sampling=sampling)
        other_side = (-1) ** spin * references.mirrored(s2fft.forward(f.conj(), L, -spin, sampling=sampling))
        assert error(numbasht.forward(f, L, spin, None, sampling, "cpu"), (one_side + other_side) / 2) < 1e-12

    @pytest.mark.gpu
    @each_sampling
    @pytest.mark.parametrize(("L", "spin", "real"), [(32, 0, True), (33, 0, False), (32, -1, False)])
    def test_the_gpu_gives_what_the_cpu_gives(self, rng, sampling, L, spin, real):
        f = noise(rng, f_shape(L, sampling), real)
        on_gpu, on_cpu = (
            numbasht.forward(f, L, spin, None, sampling, each, real) for each in ("cuda", "cpu")
        )
        assert error(on_gpu, on_cpu) < 1e-13

    @pytest.mark.parametrize("sampling", ["cc", "f1", "gl"])
    @pytest.mark.parametrize(("L", "spin"), [(1, 0), (4, 1), (13, 0), (16, -2), (23, 0)])
    def test_free_grids_give_what_ducc0_gives(self, method, rng, sampling, L, spin):
        fewest = L + (sampling == "cc")
        # The quadrature changes where a grid has about twice as many rings as L.
        for ntheta in {fewest, fewest + 1, *range(max(fewest, 2 * L - 1), 2 * L + 4), 9 * L}:
            shape = ntheta, 2 * L - 1 + ntheta % 3 * 5
            f = noise(rng, shape, real=spin == 0)
            f = with_physical_poles(f, spin) if sampling == "cc" else f
            plan = numbasht.Plan(L, spin, None, sampling, method, spin == 0, shape=shape)
            assert error(plan.forward(f), references.forward(f, L, spin, sampling)) < 1e-13, shape


@pytest.mark.parametrize("sampling", ["cc", "f1", "gl"])
@pytest.mark.parametrize("shape", [(2, 1), (2, 2), (3, 7), (8, 4), (11, 60), (40, 9)])
def test_synthesis_on_any_shape(method, rng, sampling, shape):
    for spin, real in [(0, True), (-1, False)]:
        flm = random_flm(rng, 15, spin, real)
        f = numbasht.Plan(15, spin, None, sampling, method, real, shape=shape).inverse(flm)
        assert error(f, references.inverse(flm, spin, sampling, shape)) < 1e-13


@pytest.mark.parametrize(
    ("sampling", "shape", "largest"),
    [
        ("cc", (10, 40), 9),
        ("f1", (10, 40), 10),
        ("gl", (10, 40), 10),
        ("cc", (40, 14), 7),
        ("gl", (40, 15), 8),
    ],
)
def test_analysis_names_the_largest_band_limit_of_a_grid(method, rng, sampling, shape, largest):
    plan, flm = numbasht.Plan(largest, 1, None, sampling, method, shape=shape), random_flm(rng, largest, 1)
    assert error(plan.forward(plan.inverse(flm)), flm) < 1e-13
    with pytest.raises(ValueError, match=f"L must be at most {largest} "):
        numbasht.Plan(largest + 1, 1, None, sampling, method, shape=shape).forward(np.zeros(shape))


@pytest.mark.parametrize("sampling", ["cc", "f1", "gl"])
def test_mmax_lets_a_grid_have_few_longitudes(method, rng, sampling):
    L, mmax, shape = 20, 3, (25, 7)
    alm = random_alm(rng, L, 2, mmax)
    plan = numbasht.Plan(L, 2, None, sampling, method, shape=shape, layout="packed", mmax=mmax)
    assert error(plan.forward(references.ducc_synthesis(alm, L, 2, sampling, shape, mmax)), alm) < 1e-13


@pytest.mark.parametrize(("L", "spin"), [(720, 0), (720, 1), (361, 0), (360, 0), (21, 0)])
def test_a_quarter_degree_weather_grid(method, rng, L, spin):
    shape = 721, 1440
    plan = numbasht.Plan(L, spin, None, "cc", method, shape=shape, layout="packed")
    alm = random_alm(rng, L, spin)
    maps = plan.inverse(alm)
    assert error(maps, references.ducc_synthesis(alm, L, spin, "cc", shape)) < 1e-11
    assert error(plan.forward(maps), alm) < 2e-13
    maps[..., 1:-1, :] += noise(rng, maps[..., 1:-1, :].shape, real=True)
    assert error(plan.forward(maps), references.ducc_adjoint(maps, L, spin, "cc", weighted=True)) < 1e-11
