"""Refusals, data as users hold it, the caches and the imports."""

import doctest
import gc
import pickle
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht import _threads
from numbasht._operators.spherical import Harmonic
from numbasht._runtime import apply
from numbasht.ducc0 import _rings, sht
from tests.helpers.references import error, noise

RINGS = {"theta": [0.3, 1.0], "nphi": [2, 3], "phi0": [0.0, 0.1], "ringstart": [0, 2]}
POINTS = {"loc": [[0.3, 1.0], [2.0, 5.0]], "epsilon": 1e-8}
# Each function's own keywords, its input and output, and the shape of a map.
CALLS = {
    "synthesis": (RINGS, "alm", "map", (5,)),
    "adjoint_synthesis": (RINGS, "map", "alm", (5,)),
    "synthesis_2d": ({"geometry": "CC"}, "alm", "map", (4, 5)),
    "adjoint_synthesis_2d": ({"geometry": "CC"}, "map", "alm", (4, 5)),
    "analysis_2d": ({"geometry": "CC"}, "map", "alm", (4, 5)),
    "adjoint_analysis_2d": ({"geometry": "CC"}, "alm", "map", (4, 5)),
    "synthesis_general": (POINTS, "alm", "map", (2,)),
    "adjoint_synthesis_general": (POINTS, "map", "alm", (2,)),
}
each_transform = pytest.mark.parametrize("name", CALLS)


def valid(rng, name, batch=()):
    if name == "rotate_alm":
        arrays = {"alm": noise(rng, 6), "out": noise(rng, 6)}
        return {"lmax": 2, "psi": 1, "theta": 2, "phi": 3, **arrays}, "alm", "out"
    own, source, target, shape = CALLS[name]
    arrays = {"alm": noise(rng, (*batch, 1, 6)), "map": noise(rng, (*batch, 1, *shape), real=True)}
    return {"lmax": 2, "spin": 0, **own, **arrays}, source, target


def assert_refused(name, keywords, target, kind, message):
    before = np.array(keywords[target])
    with mock.patch.object(apply, "replay") as kernels, pytest.raises(kind, match=message):
        getattr(sht, name)(**keywords)
    assert np.array_equal(keywords[target], before)
    kernels.assert_not_called()


@each_transform
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"lmax": -1}, ValueError, "lmax must be at least 0"),
        ({"lmax": 2.0}, TypeError, "lmax must be an integer"),
        ({"lmax": 70000}, NotImplementedError, "lmax must be at most"),
        ({"mmax": 3}, ValueError, "mmax must be at most 2"),
        ({"spin": -1}, ValueError, "spin must be at least 0"),
        ({"spin": 3}, ValueError, "spin must be at most lmax"),
        ({"spin": 1}, ValueError, r"must have shape \(..., 2, "),
        ({"mstart": [0, 2], "mmax": 2}, ValueError, "mstart must have mmax"),
        ({"mstart": [0, 2, 3, 3]}, ValueError, "mstart must have 1 to"),
        ({"mstart": [0.0, 2.0]}, TypeError, "mstart must hold integers"),
        ({"mstart": [0, -2]}, ValueError, "mstart and lstride must give no negative"),
        ({"mstart": [0, 2, 4]}, ValueError, "alm must have shape .* 7 or more"),
        ({"lstride": -1}, ValueError, "mstart and lstride must give no negative"),
        ({"lstride": 0}, NotImplementedError, "lstride"),
        ({"nthreads": -1}, ValueError, "nthreads"),
    ],
)
def test_shared_refusals(rng, name, change, kind, message):
    keywords, _, target = valid(rng, name)
    assert_refused(name, keywords | change, target, kind, message)


@pytest.mark.parametrize(
    ("name", "change", "kind", "message"),
    [
        ("synthesis", {"mode": "CURL"}, ValueError, "mode must be one of"),
        ("synthesis", {"mode": "DERIV1"}, ValueError, "spin must be at least 1"),
        ("synthesis", {"theta": []}, ValueError, "theta must have one axis"),
        ("synthesis", {"theta": [0, np.nan]}, ValueError, "theta must be finite"),
        ("synthesis", {"phi0": [0]}, ValueError, "phi0 must have shape"),
        ("synthesis", {"nphi": [0, 3]}, ValueError, "nphi must be at least 1"),
        ("synthesis", {"nphi": [2, 1 << 18]}, NotImplementedError, "nphi must be at most"),
        ("synthesis", {"ringstart": [0, 3]}, ValueError, "map must have shape .* 6 or more"),
        ("synthesis", {"pixstride": -1}, ValueError, "ringstart and pixstride"),
        ("synthesis", {"pixstride": 0}, NotImplementedError, "pixstride"),
        ("synthesis", {"ringfactor": [1, 2, 3]}, ValueError, "ringfactor must have shape"),
        ("adjoint_synthesis", {"map": np.ones((1, 5), complex)}, TypeError, "map must hold real"),
        ("synthesis_2d", {"geometry": "healpix"}, ValueError, "geometry must be one of"),
        ("synthesis_2d", {"ntheta": 5}, ValueError, "map must have shape"),
        ("synthesis_2d", {"map": None, "ntheta": 4}, ValueError, "ntheta and nphi"),
        ("synthesis_2d", {"map": np.ones((4, 5))}, ValueError, "map must have shape"),
        ("synthesis_2d", {"map": np.ones((1, 1, 5))}, ValueError, "ntheta must be at least 2"),
        ("synthesis_2d", {"map": np.ones((1, 1, 5)), "geometry": "DH"}, NotImplementedError, "ntheta"),
        ("synthesis_2d", {"phi0": np.inf}, ValueError, "phi0 must be finite"),
        ("adjoint_analysis_2d", {"geometry": "F2"}, ValueError, "lmax must be at most 1"),
        ("synthesis_general", {"loc": np.ones((2, 3))}, ValueError, "loc must have shape"),
        ("synthesis_general", {"loc": [[0, 0], [1, np.nan]]}, ValueError, "loc must be finite"),
        ("synthesis_general", {"epsilon": 0}, ValueError, "epsilon must be positive"),
        ("synthesis_general", {"epsilon": None}, TypeError, "epsilon must be a number"),
        ("synthesis_general", {"epsilon": 1e-14}, NotImplementedError, "epsilon must be at least"),
        ("rotate_alm", {"mmax_in": 1}, ValueError, r"alm must have shape \(..., 5\)"),
        ("rotate_alm", {"mmax_out": 1}, ValueError, "out must have shape"),
        ("rotate_alm", {"psi": np.nan}, ValueError, "psi must be finite"),
    ],
)
def test_own_refusals(rng, name, change, kind, message):
    keywords, _, target = valid(rng, name)
    assert_refused(name, keywords | change, target, kind, message)


@pytest.mark.parametrize("name", [*CALLS, "rotate_alm"])
def test_outputs_that_cannot_hold_the_result(rng, name):
    keywords, _, target = valid(rng, name)
    out = keywords[target]
    for bad, kind in [
        (out.tolist(), TypeError),
        (np.ma.array(out), TypeError),
        (out.astype(out.dtype.char.replace("d", "f").replace("D", "F")), TypeError),
        (np.broadcast_to(out, out.shape), ValueError),
        (np.stack([out, out]), ValueError),
    ]:
        assert_refused(name, keywords | {target: bad}, target, kind, f"^{target} ")


def test_the_asymmetric_geometries_have_no_weights():
    with pytest.raises(ValueError, match="geometry must be one of"):
        sht.get_gridweights("MW", 5)


@each_transform
@pytest.mark.parametrize("batch", [(0,), (2, 3)])
def test_any_leading_axes_are_a_batch(rng, name, batch):
    keywords, source, target = valid(rng, name, batch)
    result = getattr(sht, name)(**keywords)
    assert result is keywords[target]
    for index in np.ndindex(batch):
        one = {source: keywords[source][index], target: 0 * result[index]}
        assert error(result[index], getattr(sht, name)(**keywords | one)) < 1e-14


@each_transform
def test_inputs_as_users_hold_them(rng, name):
    keywords, source, target = valid(rng, name)
    clean = keywords[source].real.round() * 2
    clean[..., 0] = 0
    expected = getattr(sht, name)(**keywords | {source: clean.astype(keywords[source].dtype)}).copy()
    for values in clean.tolist(), clean.astype(int), clean.astype(">f8"), np.ma.array(clean, mask=False):
        keywords[target][...] = 7
        assert np.array_equal(getattr(sht, name)(**keywords | {source: values}), expected)
    with pytest.raises(ValueError, match=rf"{source} must have no masked entries.*{source}\.filled"):
        getattr(sht, name)(**keywords | {source: np.ma.array(clean, mask=clean == 0)})


def test_angles_may_have_units(rng):
    units = pytest.importorskip("astropy.units")
    for name, key in ("synthesis", "theta"), ("synthesis_general", "loc"), ("rotate_alm", "psi"):
        keywords = valid(rng, name)[0]
        expected = getattr(sht, name)(**keywords).copy()
        assert (
            error(getattr(sht, name)(**keywords | {key: np.degrees(keywords[key]) * units.deg}), expected)
            < 1e-14
        )


def test_the_output_may_share_memory_with_the_input(rng):
    keywords = valid(rng, "synthesis")[0]
    expected = sht.synthesis(**keywords)
    assert np.array_equal(sht.synthesis(**keywords | {"map": keywords["alm"].view(float)})[:, :5], expected)


def test_no_points():
    keywords = {"lmax": 1, "spin": 0, "loc": np.empty((0, 2)), "epsilon": 1e-8}
    assert sht.synthesis_general(alm=np.ones((1, 3)), **keywords).shape == (1, 0)
    assert sht.adjoint_synthesis_general(map=np.empty((1, 0)), **keywords).tolist() == [[0, 0, 0]]


def test_the_gradient_has_spin_one_whatever_is_given(rng):
    keywords = {"alm": noise(rng, (1, 6)), "lmax": 2, "mode": "DERIV1", **POINTS}
    assert np.array_equal(*(sht.synthesis_general(**keywords, spin=spin) for spin in (1, 2)))


@pytest.mark.parametrize(("nthreads", "expected"), [(0, 3), (1, 1), (2, 2), (64, 3)])
def test_nthreads_is_a_limit(rng, monkeypatch, empty_cache, nthreads, expected):
    seen = []
    monkeypatch.setattr(_threads, "_chosen", 3)
    monkeypatch.setattr(apply, "replay", lambda *_: seen.append(_threads.num_threads()))
    for name in "synthesis", "rotate_alm":
        getattr(sht, name)(**valid(rng, name)[0], nthreads=nthreads)
    assert (seen, _threads.num_threads()) == ([expected] * 2, 3)


@each_transform
def test_a_repeated_call_makes_nothing_again(rng, name, empty_cache):
    def called(original):
        return mock.patch.object(Harmonic, original, autospec=True, side_effect=getattr(Harmonic, original))

    with called("make_tables") as tables, called("launches") as launches:
        for _ in range(3):
            getattr(sht, name)(**valid(rng, name)[0])
    assert (tables.call_count, launches.call_count) == (1, 1)


def test_arrays_changed_in_place_are_read_again(rng):
    keywords = valid(rng, "synthesis")[0] | {"map": None, "theta": np.array([0.3, 1.0])}
    first = sht.synthesis(**keywords)
    keywords["theta"][0] = 2.0
    second = sht.synthesis(**keywords)
    assert abs(first - second)[0, :2].min() > 1e-3
    np.testing.assert_allclose(second[0, 2:], first[0, 2:], rtol=1e-13)


def test_clear_cache_frees_the_grids(rng, empty_cache):
    sht.synthesis(**valid(rng, "synthesis")[0])
    gc.collect()
    grid = _rings._grid_and_maps(**RINGS, pixstride=1, ringfactor=None, spin=0)[0]
    copies = [weakref.ref(each) for each in gc.get_objects() if type(each) is type(grid) and each == grid]
    del grid
    numbasht.clear_cache()
    gc.collect()
    assert copies
    assert [copy() for copy in copies] == [None] * len(copies)


@pytest.mark.parametrize("name", sht.__all__)
def test_examples_and_pickles(name):
    function = getattr(sht, name)
    assert pickle.loads(pickle.dumps(function)) is function
    (example,) = doctest.DocTestFinder().find(function, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0


def test_it_is_loaded_on_first_use_and_needs_no_ducc0():
    script = """
import sys
sys.modules["ducc0"] = None
import numbasht
assert [name for name in sys.modules if name.startswith("numbasht.ducc0.")] == []
assert numbasht.ducc0.sht.experimental.get_gridweights("GL", 2).shape == (2,)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=f"{numbasht.__path__[0]}/..")


def test_a_map_may_overwrite_its_positions(monkeypatch, rng):
    monkeypatch.setattr("numbasht.kernels.points.CHUNK", 4)
    monkeypatch.setattr("numbasht._runtime.inputs._SMALL_BYTES", 0)  # small operands are copied anyway
    memory, options = rng.random(24), {"alm": rng.random((1, 6)), "spin": 0, "lmax": 2, "epsilon": 1e-8}
    loc = memory.reshape(2, 12).T
    expected = sht.synthesis_general(loc=loc, **options)
    np.testing.assert_array_equal(sht.synthesis_general(loc=loc, map=memory[None, 6:18], **options), expected)
