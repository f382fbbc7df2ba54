"""HEALPix transforms against healpy and ducc0."""

import numpy as np
import pytest

import numbasht
from numbasht._devices.cuda import devices
from numbasht._runtime import apply
from tests.helpers import references
from tests.helpers.peers import healpy
from tests.helpers.references import error, noise, random_alm, random_flm, to_packed


def test_a_script_written_for_s2fft(method, monkeypatch):
    import numbasht as s2fft

    monkeypatch.delenv("NUMBASHT_METHOD", raising=False)
    if method == "cpu" and not devices.why_not():
        monkeypatch.setenv("NUMBASHT_METHOD", "cpu")
    backends, replay = set(), apply.replay

    def recorded(operator, tables, *rest):
        backends.add(tables.backend.name)
        replay(operator, tables, *rest)

    monkeypatch.setattr(apply, "replay", recorded)
    for _ in range(3):
        L, nside = 128, 64
        flm = s2fft.utils.signal_generator.generate_flm(np.random.default_rng(1234), L=L, reality=True)
        kw = dict(L=L, nside=nside, reality=True, method="jax_cuda", sampling="healpix")
        back = s2fft.forward(s2fft.inverse(flm, **kw), iter=3, **kw)
        assert error(back, flm) < 1e-5
    assert backends == {method}
    healpys = healpy.map2alm(healpy.alm2map(to_packed(flm), nside), L - 1, iter=3)
    assert error(to_packed(back), healpys) < 1e-12


@pytest.mark.parametrize("name", ["wmap_w_iqu.fits", "wmap_w_iqu_unseen.fits"])
@pytest.mark.parametrize("iterations", [0, 3])
@pytest.mark.parametrize("L", [64, 96])
def test_wmap_gives_healpys_t_e_and_b(method, data_folder, name, iterations, L):
    iqu = healpy.read_map(data_folder / name, field=(0, 1, 2))
    big_endian_intensity = healpy.read_map(data_folder / name)
    t, e, b = healpy.map2alm(iqu, L - 1, iter=iterations)
    common = {"nside": 32, "sampling": "healpix", "method": method, "dtype": np.float64}

    flm = numbasht.forward(big_endian_intensity, L, reality=True, iter=iterations, **common)
    assert error(to_packed(flm), t) < 1e-12
    our_e, our_b = numbasht.Plan(L, 2, layout="packed", **common).forward(iqu[1:], iter=iterations)
    assert error(our_e, e) < 1e-12
    assert error(our_b, b) < 1e-12
    flm = numbasht.forward(iqu[1] + 1j * iqu[2], L, 2, iter=iterations, **common)
    assert error(flm, -(references.to_2d(e, L) + 1j * references.to_2d(b, L))) < 1e-12


# L runs from 1, through L < 2 nside, to several times round the longest ring.
@pytest.mark.parametrize(
    ("nside", "L"),
    [
        (1, 1),
        (1, 3),
        (1, 10),
        (2, 4),
        (3, 7),
        (4, 20),
        (5, 16),
        (7, 9),
        (12, 61),
        (16, 5),
        (33, 70),
        (128, 256),
    ],
)
def test_any_nside_and_band_limit(method, rng, nside, L):
    shape = (12 * nside**2,)
    for spin, real in [(0, True), (0, False), (1, False), (-2, False), (3, False)]:
        if abs(spin) < L:
            plan = numbasht.Plan(L, spin, nside, "healpix", method, real)
            flm, f = random_flm(rng, L, spin, real), noise(rng, shape, real)
            assert error(plan.inverse(flm), references.inverse(flm, spin, "healpix", shape)) < 1e-12, spin
            assert error(plan.forward(f), references.forward(f, L, spin, "healpix")) < 1e-12, spin


@pytest.mark.parametrize(("nside", "L"), [(1, 3), (6, 18), (16, 33)])
@pytest.mark.parametrize(("spin", "real"), [(0, True), (0, False), (2, False), (-1, False)])
def test_iterations_cut_at_L_lower_in_every_pass(method, rng, nside, L, spin, real):
    f = noise(rng, 12 * nside**2, real)
    for iterations, L_lower in [(1, 0), (2, L // 2), (5, 2)]:
        flm = numbasht.forward(f, L, spin, nside, "healpix", method, real, L_lower=L_lower, iter=iterations)
        assert error(flm, references.forward(f, L, spin, "healpix", iterations, L_lower)) < 1e-12


@pytest.mark.parametrize("mmax", [0, 1, 8, 20])
@pytest.mark.parametrize("spin", [0, 1, 2, 9])
def test_packed_layout_and_mmax(method, rng, spin, mmax):
    L, nside = 21, 8
    plan = numbasht.Plan(L, spin, nside, "healpix", method, layout="packed", mmax=mmax)
    alm = random_alm(rng, L, spin, mmax)
    maps = plan.inverse(alm)
    assert error(maps, references.ducc_synthesis(alm, L, spin, "healpix", (768,), mmax)) < 1e-13
    maps = noise(rng, maps.shape, real=True)
    assert error(plan.inverse_adjoint(maps), references.ducc_adjoint(maps, L, spin, "healpix", mmax)) < 1e-13


@pytest.mark.parametrize("mmax", [0, 5, 15])
def test_iterations_with_mmax_match_healpy(method, rng, mmax):
    iqu = noise(rng, (3, 768), real=True)
    expected = healpy.map2alm(iqu, 15, mmax, iter=3)
    scalar, spinned = (numbasht.Plan(16, s, 8, "healpix", method, layout="packed", mmax=mmax) for s in (0, 2))
    assert error(scalar.forward(iqu[0], iter=3), expected[0]) < 1e-12
    assert error(spinned.forward(iqu[1:], iter=3), expected[1:]) < 1e-12


@pytest.mark.parametrize("spin", [0, -3])
def test_mmax_keeps_the_shape_of_the_2d_layout(method, rng, spin):
    L, mmax = 12, 2
    plan, kept = numbasht.Plan(L, spin, 4, "healpix", method, mmax=mmax), abs(np.arange(1 - L, L)) <= mmax
    flm, f = random_flm(rng, L, spin), noise(rng, 192)
    assert error(plan.inverse(flm), references.inverse(flm * kept, spin, "healpix", f.shape)) < 1e-13
    assert error(plan.forward(f), references.forward(f, L, spin, "healpix") * kept) < 1e-13


@pytest.mark.parametrize("nside", [1, 2, 16])
@pytest.mark.parametrize(("spin", "layout"), [(0, "packed"), (2, "packed"), (1, "2d")])
def test_nested_order(method, rng, nside, spin, layout):
    L = 3 * nside
    ring, nested = (numbasht.Plan(L, spin, nside, "healpix", method, layout=layout, nest=n) for n in (0, 1))
    flm = (random_alm if layout == "packed" else random_flm)(rng, L, spin, batch=(2,))
    f, order = ring.inverse(flm), healpy.nest2ring(nside, np.arange(12 * nside**2))
    assert error(nested.inverse(flm), f[..., order]) < 1e-14
    assert error(nested.forward(f[..., order], iter=2), ring.forward(f, iter=2)) < 1e-14


@pytest.mark.parametrize("batch", [(1,), (2, 3), (17,)])
@pytest.mark.parametrize(("spin", "real"), [(0, True), (-2, False)])
def test_leading_axes_are_independent_transforms(method, rng, batch, spin, real):
    L, common = 14, (spin, 6, "healpix", method, real)
    flm, f = random_flm(rng, L, spin, real, batch=batch), noise(rng, (*batch, 432), real)
    maps, coefficients = numbasht.inverse(flm, L, *common), numbasht.forward(f, L, *common, iter=1)
    assert (maps.shape, coefficients.shape) == (f.shape, flm.shape)
    for at in np.ndindex(batch):
        assert error(maps[at], references.inverse(flm[at], spin, "healpix", (432,))) < 1e-13
        assert error(coefficients[at], references.forward(f[at], L, spin, "healpix", 1)) < 1e-13


@pytest.mark.parametrize("spin", [1, 2, 3])
def test_spin_on_rings_where_a_harmonic_is_exactly_zero(method, rng, spin):
    L, nside = 16, 8
    e, b = random_alm(rng, L, spin)
    q, u = healpy.alm2map_spin([e, b], nside, spin, L - 1)
    flm = -(references.to_2d(e, L) + 1j * references.to_2d(b, L))
    assert error(numbasht.inverse(flm, L, spin, nside, "healpix", method), q + 1j * u) < 1e-12


@pytest.mark.parametrize("spin", [7, -7, 14, -14, 20, -20, 63])
def test_high_spin(method, rng, spin):
    L, nside = 64, 32
    flm, plan = random_flm(rng, L, spin), numbasht.Plan(L, spin, nside, "healpix", method)
    f = references.inverse(flm, spin, "healpix", (12 * nside**2,))
    assert error(plan.inverse(flm), f) < 1e-12
    assert error(plan.forward(f), references.forward(f, L, spin, "healpix")) < 1e-12


def test_real_synthesis_drops_an_imaginary_m_0(method):
    flm = np.zeros((4, 7), complex)
    flm[1, 3] = 1 + 5j
    expected = np.sqrt(3 / (4 * np.pi)) * healpy.pix2vec(8, np.arange(768))[2]
    assert error(numbasht.inverse(flm, 4, 0, 8, "healpix", method, True), expected) < 1e-14
    packed = numbasht.Plan(4, 0, 8, "healpix", method, layout="packed")
    assert error(packed.inverse(to_packed(flm)), expected) < 1e-14


@pytest.mark.parametrize("L", [1, 2, 8])
def test_a_constant_at_low_L(method, L):
    flm = numbasht.forward(np.ones(768), L, 0, 8, "healpix", method, True)
    assert abs(flm[0, L - 1] - np.sqrt(4 * np.pi)) < 1e-14


def test_high_orders_alias_as_in_healpy(method, rng):
    alm = random_alm(rng, 20)
    f = numbasht.inverse(references.to_2d(alm, 20), 20, 0, 4, "healpix", method, True)
    assert error(f, healpy.alm2map(alm, 4)) < 1e-12


def test_a_thousand_calls_give_the_same_bits_in_the_same_memory(method, rng):
    f = noise(rng, 12 * 64**2, real=True)
    plan = numbasht.Plan(128, 0, 64, "healpix", method, layout="packed")
    first, held = plan.forward(f, iter=3), plan.nbytes
    assert error(first, healpy.map2alm(f, 127, iter=3)) < 1e-12
    assert all(plan.forward(f, iter=3).tobytes() == first.tobytes() for _ in range(1000))
    assert plan.nbytes == held
