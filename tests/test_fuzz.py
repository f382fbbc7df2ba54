"""Arbitrary calls of the public transforms: the right answer, or a ValueError or TypeError that says why."""

import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import numbasht
from numbasht._geometry.problem import make_problem
from numbasht._operators.spherical import refinement_step
from tests.helpers import dense
from tests.helpers.references import mirrored, noise

FUNCTIONS = ["forward", "inverse"]
METHODS = ["plan.forward", "plan.inverse", "plan.forward_adjoint", "plan.inverse_adjoint"]
DTYPES = ["f8", "c16", "f4", "c8", ">f8", ">f4", ">c16", "f2", "g", "G", "i1", ">i4", "i8", "u2", "u8", "?"]

NOT_INTEGERS = [2.0, "3", [2], np.array([1, 2]), 1j, True, np.nan]
NOT_FLAGS = [2, "yes", None, 0.5, np.ones(2)]
WRONG = {
    "L": [0, -1, 2**16 + 1, 10**30, None, *NOT_INTEGERS],
    "spin": [9, -(10**30), None, *NOT_INTEGERS],
    "nside": [-1, 2**14 + 1, *NOT_INTEGERS],
    "sampling": ["", "ring", None, 3, b"mw", ["mw"]],
    "method": ["gpu", "", None, 0, ["cpu"]],
    "reality": NOT_FLAGS,
    "nest": NOT_FLAGS,
    "L_lower": [-1, 9, None, *NOT_INTEGERS],
    "dtype": [int, "f2", object, "nonsense", 3, [1], "f8,f8"],
}
WRONG_FOR_PLANS = {
    "mmax": [-1, 9, *NOT_INTEGERS],
    "layout": ["1d", None, 2],
    "shape": [3, (3,), (0, 3), (2.0, 3), "ab", (2**40, 3)],
    "device": [-1, 10**30, *NOT_INTEGERS],
    "batch": [0, None, *NOT_INTEGERS],
    "config": [3, "fast", {}],
    "tune": NOT_FLAGS,
}
WRONG_FOR_CALLS = {"out": [3, [], np.empty(0), "x"], "stream": [-1, 7, 1.5, "default", True, object()]}
SPOILERS = [
    lambda a: a[..., 1:],
    lambda a: np.concatenate([a, a], axis=-1),
    lambda a: a.astype(str),
    lambda a: a.astype(object),
    lambda a: np.zeros(a.shape, "M8[s]"),
    lambda a: np.zeros(a.shape, [("I", "f8")]),
    lambda a: [a.tolist(), [[1], 2]],
    lambda a: a.sum(),
    lambda a: None,
    lambda a: "map.fits",
    lambda a: {"f": a},
    lambda a: iter(a),
]


def misaligned(a):
    copy = np.empty(a.nbytes + 1, np.uint8)[1:].view(a.dtype).reshape(a.shape)
    copy[...] = a
    return copy


def masked(array):
    return np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) % 3 == 1)


FORMS = [
    np.asarray,
    np.asfortranarray,
    misaligned,
    lambda a: np.flip(np.flip(a).copy()),
    lambda a: np.repeat(a, 3, axis=-1)[..., 1::3],
    lambda a: np.broadcast_to(a[..., :1], a.shape),
    lambda a: list(a) if a.size else a,
]


@st.composite
def calls(draw):
    """The name of a transform, valid options, its `iter`, and a valid array."""
    name, L = draw(st.sampled_from(FUNCTIONS + METHODS)), draw(st.integers(1, 6))
    integer = draw(st.sampled_from([int, np.int64, np.int8]))
    sampling = draw(st.sampled_from(["healpix", "healpix", "mw", "mwss", "dh", "gl"]))
    spin, nside = draw(st.just(0) | st.integers(1 - L, L - 1)), draw(st.integers(1, 3))
    options = {
        "L": integer(L),
        "spin": integer(spin),
        "nside": integer(nside),
        "sampling": draw(st.sampled_from([sampling, sampling.upper()])),
        "reality": spin == 0 and draw(st.booleans()),
        "nest": sampling == "healpix" and nside < 3 and draw(st.booleans()),
        "L_lower": draw(st.just(0) | st.integers(0, L - 1)),
        "dtype": draw(st.sampled_from([None, None, np.float32, float])),
    }
    if name in METHODS:
        options["mmax"] = draw(st.none() | st.integers(0, L - 1))
    takes_maps = name.endswith(("forward", "inverse_adjoint"))
    shape = dense.map_shape(sampling, L, nside) if takes_maps else (L, 2 * L - 1)
    batch, dtype = draw(st.lists(st.integers(0, 3), max_size=3)), np.dtype(draw(st.sampled_from(DTYPES)))
    values = 5 * noise(np.random.default_rng(draw(st.integers(0, 99))), (*batch, *shape), dtype.kind != "c")
    values = values > 0 if dtype.kind == "b" else abs(values) if dtype.kind == "u" else values
    iterations = {"iter": draw(st.integers(0, 2))} if "forward" in name else {}
    refuses_masks = name.endswith("forward") and sampling != "healpix"
    form = draw(st.sampled_from(FORMS if refuses_masks else [*FORMS, masked]))
    return name, options, iterations, form(values.astype(dtype))


def call(name, options, keywords, array):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*imaginary part is ignored")
        if name in FUNCTIONS:
            return getattr(numbasht, name)(array, **options, **keywords)
        return getattr(numbasht.Plan(**options), name.removeprefix("plan."))(array, **keywords)


def by_matrices(name, options, iterations, values):
    L, spin, nside = (int(options[key]) for key in ("L", "spin", "nside"))
    sampling, real = options["sampling"].lower(), options["reality"]
    shape = dense.map_shape(sampling, L, nside)
    kept = dense.valid_entries(L, spin, options["L_lower"], options.get("mmax")).reshape(-1, 1)
    synthesis = dense.harmonics(L, spin, sampling, shape).reshape(kept.size, -1) * kept
    if options["nest"]:
        synthesis = synthesis[:, pytest.importorskip("healpy").nest2ring(nside, np.arange(shape[0]))]
    if sampling == "healpix":
        analysis = first = synthesis.conj().T * 4 * np.pi / shape[0]
        step = refinement_step(make_problem(L, spin, nside, sampling))
        for _ in range(iterations):
            analysis = analysis + step * (first - analysis @ synthesis @ first)
    else:  # Many matrices invert synthesis here, so take the plainest call's and check that it is one.
        pixels = np.eye(np.prod(shape)).reshape(-1, *shape)
        analysis = numbasht.forward(pixels, L, spin, None, sampling, "cpu").reshape(len(pixels), -1) * kept.T
        np.testing.assert_allclose(synthesis @ analysis, np.diagflat(kept), rtol=0, atol=1e-13)
    matrix = analysis if "forward" in name else synthesis
    matrix = matrix.conj().T if "adjoint" in name else matrix
    if name.endswith(("forward", "inverse_adjoint")):
        batch = values.shape[: -len(shape)]
        rows = (values.real if real else values).reshape(-1, len(matrix))
        return (rows @ matrix).reshape(*batch, L, 2 * L - 1)
    if real:
        values = np.where(np.arange(1 - L, L) < 0, mirrored(values), values)
    f = (values.reshape(-1, len(matrix)) @ matrix).reshape(*values.shape[:-2], *shape)
    return f.real if real else f


def fuzzed(test):
    """Seeded. A GPU takes fewer examples, as only its kernels differ."""

    def run(method):
        count = 400 if method == "cpu" else 60
        limits = settings(
            max_examples=count,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        limits(given(calls(), st.data())(lambda drawn, data: test(method, data, *drawn)))()

    return run


@fuzzed
def test_valid_calls_give_the_right_answer(method, data, name, options, keywords, array):
    before = np.ma.getdata(array).copy()
    result = call(name, options | {"method": method}, keywords, array)
    expected = by_matrices(name, options, keywords.get("iter", 0), np.ma.filled(array, 0).astype(complex))
    single = options["dtype"] is np.float32 if options["dtype"] else before.dtype.char in "fF"
    assert type(result) is np.ndarray and result.shape == expected.shape
    assert result.dtype == ({"f": "f4", "c": "c8"}[expected.dtype.kind] if single else expected.dtype)
    scale = max(1, abs(expected).max(initial=0))
    np.testing.assert_allclose(result, expected, rtol=2e-7 if single else 0, atol=1e-12 * scale)
    np.testing.assert_array_equal(np.ma.getdata(array), before)


@fuzzed
def test_a_wrong_argument_is_named(method, data, name, options, keywords, array):
    for_options = WRONG | (WRONG_FOR_PLANS if name in METHODS else {})
    for_call = (WRONG_FOR_CALLS if name in METHODS else {}) | dict.fromkeys(keywords, (-1, *NOT_INTEGERS))
    options = options | {"method": method}
    argument = data.draw(st.sampled_from([*for_options, *for_call]))
    value = data.draw(st.sampled_from((for_options | for_call)[argument]))
    (options if argument in for_options else keywords)[argument] = value
    with pytest.raises((ValueError, TypeError), match=rf"\b{argument}\b"):
        call(name, options, keywords, array)


@fuzzed
def test_a_wrong_array_is_named(method, data, name, options, keywords, array):
    spoilt = data.draw(st.sampled_from(SPOILERS))(np.ma.filled(array, 0))
    with pytest.raises((ValueError, TypeError), match=r"^(f|flm) must"):
        call(name, options | {"method": method}, keywords, spoilt)
