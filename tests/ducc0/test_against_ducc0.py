"""Every function against ducc0's own, on seeded random arguments."""

import inspect
import re

import ducc0
import numpy as np
import pytest

from numbasht import _threads
from numbasht.ducc0 import sht
from numbasht.ducc0._layouts import PIECE
from tests.helpers.references import degrees_and_orders, error, noise

GEOMETRIES = "CC", "F1", "MW", "MWflip", "GL", "DH", "F2"
UNTOUCHED = 7.0


def pick(rng, *options):
    return options[rng.integers(len(options))]


def scattered_runs(rng, lengths):
    """Starts and a stride, in any order and perhaps with gaps, and the entries that they need."""
    stride, gap = pick(rng, 1, 1, 2, -1, -3), pick(rng, 0, 0, 3)
    order = pick(rng, np.arange(len(lengths)), rng.permutation(len(lengths)))
    spans = abs(stride) * lengths[order] + gap
    starts = np.empty_like(lengths)
    starts[order] = np.cumsum(spans) - spans + gap
    return starts + (stride < 0) * abs(stride) * (lengths - 1), stride, spans.sum()


def coefficients(rng, lmax, modes=True):
    """Keywords, and the shapes of one item's coefficients and of its maps' components."""
    spin = min(lmax, pick(rng, 0, 0, 1, 2, 3, lmax))
    mode = pick(rng, "STANDARD", "GRAD_ONLY", "DERIV1") if spin and modes else "STANDARD"
    mmax = pick(rng, lmax, int(rng.integers(lmax + 1)))
    keywords = {"lmax": lmax, "spin": 1 if mode == "DERIV1" else spin} | ({"mode": mode} if modes else {})
    m = np.arange(mmax + 1)
    if rng.random() < 0.5:
        starts, lstride, size = scattered_runs(rng, lmax + 1 - m)
        keywords |= {"mstart": (starts - m * lstride).astype(np.uint64), "lstride": lstride}
        keywords |= pick(rng, {}, {"mmax": mmax})
    else:
        size = (lmax + 1 - m).sum() + pick(rng, 0, 0, 2)
        keywords |= {} if mmax == lmax else {"mmax": mmax}
    return keywords, (2 if spin and mode == "STANDARD" else 1, size), 2 if spin else 1


def ringfactor(rng, count):
    return pick(rng, {}, {"ringfactor": rng.normal(size=count)})


def held(rng, array):
    """Whole, or as a view with other strides."""
    return pick(rng, array, array, np.asfortranarray(array), array[..., ::-1].copy()[..., ::-1])


def compare(rng, name, keywords, alm_shape, map_shape, single, tolerance, reference=None):
    """With a new result, and with one of the caller's whose other entries must stay."""
    analyses = name.startswith(("adjoint_synthesis", "analysis"))
    ends = [("alm", alm_shape, "F" if single else "D"), ("map", map_shape, "f" if single else "d")]
    (source, shape, dtype), (target, out_shape, out_dtype) = ends[::-1] if analyses else ends
    given = held(rng, noise(rng, shape, real=analyses).astype(dtype))
    before = given.copy()
    expected, out = (held(rng, np.full(out_shape, UNTOUCHED, out_dtype)) for _ in range(2))
    theirs = getattr(ducc0.sht, name)
    theirs(**keywords | (reference or {}), **{source: given, target: expected})
    assert getattr(sht, name)(**keywords, **{source: given, target: out}) is out
    written = expected != UNTOUCHED
    assert np.array_equal(out != UNTOUCHED, written)
    # The values may all be small by chance, but rounding is on the scale of the terms.
    term = keywords["lmax"] if keywords.get("mode") == "DERIV1" else 1
    scale = max(np.linalg.norm(expected[written]), term * np.sqrt(written.sum()))
    assert np.linalg.norm(out - expected) <= tolerance * scale

    new, their_new = (function(**keywords, **{source: given}) for function in (getattr(sht, name), theirs))
    assert (new.shape, new.dtype) == (their_new.shape, their_new.dtype)
    assert np.array_equal(new, np.where(written, out, 0)[..., : new.shape[-1]])
    assert np.array_equal(given, before)


@pytest.mark.parametrize("seed", range(60))
def test_rings(seed):
    rng = np.random.default_rng(seed)
    keywords, alm_shape, components = coefficients(rng, int(rng.integers(24)))
    count, single, batch = int(rng.integers(1, 12)), rng.random() < 0.25, pick(rng, (), (), (1,), (3,))
    ends = (0, np.pi) if keywords["spin"] else (-7, 7)  # with spin, ducc0 reflects θ at the poles
    theta = pick(rng, rng.uniform(*ends, count), np.linspace(0, np.pi, count))
    nphi = pick(rng, rng.integers(1, 40, count), np.full(count, 16))
    starts, pixstride, size = scattered_runs(rng, nphi)
    keywords |= {"theta": theta, "nphi": nphi.astype(np.uint64), "ringstart": starts.astype(np.uint64)}
    keywords |= {
        "phi0": pick(rng, 0 * theta, np.pi / nphi, rng.uniform(-7, 7, count)),
        "pixstride": pixstride,
    }
    keywords |= ringfactor(rng, count)
    shapes = (*batch, *alm_shape), (*batch, components, size)
    for name in "synthesis", "adjoint_synthesis":
        compare(rng, name, keywords, *shapes, single, 1e-6 if single else 1e-13)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("pair", ["synthesis_2d", "analysis_2d"])
def test_geometries(pair, geometry, seed):
    """The maps are noise, so this also checks what analysis does beyond the band limit."""
    rng = np.random.default_rng([seed, GEOMETRIES.index(geometry)])
    ntheta, single = int(rng.integers(2, 30)), rng.random() < 0.25
    highest = ducc0.sht.maximum_safe_l(geometry, ntheta) if pair == "analysis_2d" else 24
    lmax = pick(rng, highest, int(rng.integers(highest + 1)))
    nphi = pick(rng, 2 * lmax + 1, 2 * lmax + 2, int(rng.integers(1, 60)))
    keywords, alm_shape, components = coefficients(rng, lmax, modes=pair == "synthesis_2d")
    keywords |= {"geometry": geometry, "phi0": pick(rng, 0.0, np.pi / nphi, -np.pi, rng.normal())}
    keywords |= ringfactor(rng, ntheta)
    for name in pair, f"adjoint_{pair}":
        sides = {"ntheta": ntheta, "nphi": nphi} if name in ("synthesis_2d", "adjoint_analysis_2d") else {}
        shapes = alm_shape, (components, ntheta, nphi)
        compare(rng, name, keywords | sides, *shapes, single, 1e-6 if single else 1e-13)


@pytest.mark.parametrize("seed", range(40))
def test_points(seed):
    rng = np.random.default_rng(seed)
    keywords, alm_shape, components = coefficients(rng, int(rng.integers(24)))
    count, single = int(rng.integers(50, 200)), rng.random() < 0.25
    loc = rng.uniform(0, [np.pi, 2 * np.pi], (count, 2))
    loc[:2, 0] = 0, np.pi
    epsilon = pick(rng, 1e-2, 1e-4) if single else pick(rng, 0.1, 1e-5, 1e-10, 1e-12)
    keywords |= {"loc": held(rng, loc), "epsilon": epsilon}
    finest = {"epsilon": 3e-6 if single else 1e-13}
    for name in "synthesis_general", "adjoint_synthesis_general":
        compare(rng, name, keywords, alm_shape, (components, count), single, min(epsilon, 1e-3), finest)


@pytest.mark.parametrize("spin", range(4))
def test_any_angles_continue_the_field_round_the_meridian(rng, spin):
    """It is a trigonometric polynomial in θ, so ducc0's values from pole to pole fix it everywhere."""
    alm, theta, known = noise(rng, (2 if spin else 1, 15)), rng.uniform(-8, 8, 30), np.linspace(0, np.pi, 40)

    def meridian(angles):
        ones = np.ones(len(angles), np.uint64)
        rings = {"theta": angles, "phi0": -7.5 * ones, "nphi": ones, "ringstart": ones.cumsum() - ones}
        return {"alm": alm, "lmax": 4, "spin": spin, **rings}

    def waves(angles):
        return np.exp(1j * np.outer(angles, np.arange(-4, 5)))

    series = np.linalg.lstsq(waves(known), ducc0.sht.synthesis(**meridian(known)).T)[0]
    expected, loc = (waves(theta) @ series).real.T, np.column_stack([theta, np.full(30, -7.5)])
    assert error(sht.synthesis(**meridian(theta)), expected) < 1e-11
    assert error(sht.synthesis_general(alm=alm, lmax=4, spin=spin, loc=loc, epsilon=1e-12), expected) < 1e-11


@pytest.mark.parametrize("seed", range(20))
def test_rotations(seed):
    rng = np.random.default_rng(seed)
    lmax, dtype = int(rng.integers(24)), pick(rng, "D", "D", "F")
    limits = {name: pick(rng, None, int(rng.integers(lmax + 1))) for name in ("mmax_in", "mmax_out")}
    _, m = degrees_and_orders(lmax + 1, limits["mmax_in"])
    alm = noise(rng, (*pick(rng, (), (3,)), m.size))
    alm = held(rng, np.where(m, alm, alm.real).astype(dtype))
    arguments = alm, lmax, rng.normal(), pick(rng, 0.0, np.pi, 4 * rng.normal()), rng.normal()
    expected, rotated = ducc0.sht.rotate_alm(*arguments, **limits), sht.rotate_alm(*arguments, **limits)
    assert rotated.dtype == expected.dtype
    assert error(rotated, expected) < (1e-6 if dtype == "F" else 1e-13)
    out = alm if alm.shape == expected.shape else np.empty_like(expected)
    assert sht.rotate_alm(*arguments, **limits, out=out) is out
    assert np.array_equal(out, rotated)


@pytest.mark.parametrize("geometry", ["CC", "F1", "GL", "DH", "F2"])
def test_weights(geometry):
    for ntheta in [*range(1 + (geometry in ("CC", "DH")), 20), 360, 721]:
        expected = ducc0.sht.get_gridweights(geometry, ntheta)
        weights = sht.get_gridweights(geometry, ntheta)
        np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-14 * expected.max())
        weights /= 2  # as pixell does, which must not reach the next call
        np.testing.assert_array_equal(sht.get_gridweights(geometry, ntheta), 2 * weights)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_analysis_stops_at_the_same_degree(geometry):
    for ntheta in range(2, 9):
        lmax = ducc0.sht.maximum_safe_l(geometry, ntheta)
        with pytest.raises(ValueError, match=f"lmax must be at most {lmax} "):
            sht.analysis_2d(map=np.ones((1, ntheta, 20)), spin=0, lmax=lmax + 1, geometry=geometry)


@pytest.mark.parametrize(
    ("geometry", "spin", "lmax", "ntheta"),
    [
        ("CC", 2, 127, 129),
        ("F1", 1, 127, 600),
        ("MW", 0, 600, 601),
        ("MWflip", 1, 100, 520),
        ("CC", 1, 100, 721),
    ],
)
def test_sizes_at_which_ducc0_changes_its_method(rng, geometry, spin, lmax, ntheta):
    keywords = {"spin": spin, "lmax": lmax, "mmax": 20, "geometry": geometry}
    f = noise(rng, (2 if spin else 1, ntheta, 48), real=True)
    for name in "analysis_2d", "adjoint_synthesis_2d":
        alm = getattr(ducc0.sht, name)(map=f, **keywords)
        assert error(getattr(sht, name)(map=f, **keywords), alm) < 1e-12
    for name in "synthesis_2d", "adjoint_analysis_2d":
        ours, theirs = (getattr(each, name)(alm=alm, map=0 * f, **keywords) for each in (sht, ducc0.sht))
        assert error(ours, theirs) < 1e-12


def test_on_each_backend(rng, any_method, monkeypatch):
    """The analysis aliases, which no other public function allows."""
    monkeypatch.setenv("NUMBASHT_METHOD", any_method)
    keywords = {"map": noise(rng, (2, 5, 4), real=True), "lmax": 3, "spin": 1, "geometry": "CC", "phi0": 0.3}
    assert error(sht.analysis_2d(**keywords), ducc0.sht.analysis_2d(**keywords)) < 1e-13


@pytest.mark.parametrize("name", sht.__all__)
def test_parameters_have_the_same_names_kinds_and_defaults(name):
    declared = re.search(rf"^{name}\((.*)\) ->", getattr(ducc0.sht, name).__doc__, re.MULTILINE)[1]
    theirs = eval(f"lambda {re.sub(r': [^=,]*', '', declared)}: None")
    ours = inspect.signature(getattr(sht, name)).parameters.values()
    assert [each.replace(annotation=each.empty) for each in ours] == [
        *inspect.signature(theirs).parameters.values()
    ]
    assert hasattr(sht.experimental, name) == hasattr(ducc0.sht.experimental, name)
    assert getattr(sht.experimental, name, sht.rotate_alm) is getattr(sht, name)


def test_large_strided_arrays_are_copied_in_pieces_by_several_threads(rng, monkeypatch):
    """As lenspyx holds them: positions in a table of three columns, and Q and U as one complex array."""
    monkeypatch.setattr(_threads, "_chosen", 3)
    count = 2 * PIECE + 5
    table = rng.uniform(0, np.pi, (count, 3))
    keywords = {"lmax": 4, "spin": 1, "loc": table[:, :2], "epsilon": 1e-10, "nthreads": 0}
    alm, values = noise(rng, (2, 15)), np.empty((count, 2)).T
    expected = ducc0.sht.synthesis_general(alm=alm, **keywords)
    expected_alm = ducc0.sht.adjoint_synthesis_general(map=expected, **keywords)
    # The last point moves to the same place by way of the pole, which reverses its basis.
    table[-1, :2] = -table[-1, 0], table[-1, 1] + np.pi
    expected[:, -1] *= -1
    assert sht.synthesis_general(alm=alm, map=values, **keywords) is values
    assert abs(values - expected).max() < 1e-8
    assert error(sht.adjoint_synthesis_general(map=values, **keywords), expected_alm) < 1e-9
    table[PIECE + 1, 1] = np.nan
    with pytest.raises(ValueError, match="loc must be finite"):
        sht.synthesis_general(alm=alm, **keywords)

    keywords = {"lmax": 4, "spin": 1, "geometry": "CC", "ringfactor": rng.normal(size=300), "nthreads": 0}
    maps = np.empty((2, 300, 1000))[:, ::-1, ::-1]
    sht.synthesis_2d(alm=alm, map=maps, **keywords)
    assert error(maps, ducc0.sht.synthesis_2d(alm=alm, ntheta=300, nphi=1000, **keywords)) < 1e-13
    assert error(*(module.analysis_2d(map=maps, **keywords) for module in (sht, ducc0.sht))) < 1e-13
