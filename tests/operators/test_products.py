"""Filters, colouring and spectra against their form in NumPy, and what is folded into transforms."""

from itertools import permutations

import numpy as np
import pytest

from numbasht._frameworks.dispatch import dispatch
from numbasht._operators.base import FORWARD, INVERSE
from numbasht._runtime.call import Call, cached_call, from_token
from numbasht.kernels.arrays import UNSEEN
from tests.helpers.references import degrees_and_orders, error, noise

FORMS = {
    "filter": {
        "weights": "filter",
        "L": 5,
        "mmax": 4,
        "fields": 2,
        "pairs": 2,
        "degrees": 5,
        "complex_matrix": True,
    },
    "real filter": {"weights": "filter", "L": 1, "mmax": 0, "fields": 1, "pairs": 1, "degrees": 1},
    "noise": {
        "weights": "noise",
        "L": 5,
        "mmax": 2,
        "fields": 3,
        "pairs": 6,
        "degrees": 5,
        "storage": "planar",
    },
    "spectra": {"weights": "spectrum", "L": 6, "mmax": 5, "fields": 4, "pairs": 8, "degrees": 4},
    "complex noise": {
        "weights": "noise",
        "L": 3,
        "mmax": 2,
        "fields": 2,
        "pairs": 3,
        "degrees": 3,
        "complex_matrix": True,
    },
    "few spectra": {"weights": "spectrum", "L": 3, "mmax": 2, "fields": 3, "pairs": 1, "degrees": 3},
    "two slabs": {"weights": "spectrum", "L": 67, "mmax": 65, "fields": 1, "pairs": 1, "degrees": 67},
}


def random_array(rng, space, *batch):
    return noise(rng, batch + space.shape, real=not space.is_complex)


def written_out(form, left, matrix, right):
    l, m = degrees_and_orders(form["L"], form["mmax"])
    if form.get("storage") == "planar":
        right = right[..., : l.size] + 1j * right[..., l.size :]
    if form["weights"] != "filter":
        right = np.where(m == 0, right.real, right)
    off_axis = {"filter": 1, "noise": 0.5**0.5, "spectrum": 2}[form["weights"]]
    weight = (
        np.where(m == 0, 1, off_axis)
        / (2 * l + 1 if form["weights"] == "spectrum" else 1)
        * (l < form["degrees"])
    )
    pairs = [(j + offset, j) for offset in range(form["fields"]) for j in range(form["fields"] - offset)]
    return sum(
        (
            weight * left[..., i, :].conj() * matrix[..., pair, l % form["degrees"]] * right[..., j, :]
        ).real.sum()
        for pair, (i, j) in enumerate(pairs[: form["pairs"]])
    )


@pytest.mark.parametrize("name", FORMS)
def test_each_product_is_a_derivative_of_the_form(any_method, rng, name):
    for number, (given, third, wanted) in enumerate(permutations(("left", "matrix", "right"))):
        call = cached_call("product", any_method, given=given, wanted=wanted, **FORMS[name])
        operator = call.operator
        arrays = {
            given: random_array(rng, operator.source, 2),
            third: random_array(rng, operator.operands[0], *[2] * (number % 2)),
            wanted: random_array(rng, operator.target, 2),
        }
        found = np.vdot(arrays[wanted], dispatch(call, arrays[given], arrays[third])).real
        assert found == pytest.approx(written_out(FORMS[name], **arrays), rel=1e-12)
        assert from_token(call.token).operator == operator


def test_fields_mix_in_place(any_method, rng):
    form = FORMS["noise"] | {"storage": "complex", "given": "right", "wanted": "left"}
    call = cached_call("product", any_method, **form)
    white, factor = random_array(rng, call.operator.source, 2), random_array(rng, call.operator.operands[0])
    expected = dispatch(call, white, factor)
    dispatch(cached_call("product", any_method, in_place=True, **form), white, factor, into=white)
    np.testing.assert_array_equal(white, expected)


def test_a_key_is_transposed_with_the_same_numbers(any_method, rng):
    call = cached_call(
        "product", any_method, given="matrix", wanted="left", **FORMS["noise"] | {"storage": "key"}
    )
    factor, alms = random_array(rng, call.operator.source, 2), random_array(rng, call.operator.target, 2)
    keys = rng.integers(0, 65536, (2, 1, 6)).astype(float)
    slope = dispatch(Call(call.operator.transposed, call.placement), alms, keys)
    assert np.vdot(alms, dispatch(call, factor, keys)).real == pytest.approx(
        np.vdot(slope, factor), rel=1e-13
    )


def test_marks_are_carried_over(any_method, rng):
    maps, original = rng.normal(size=(2, 2, 300))
    original[rng.random(original.shape) < 0.2] = UNSEEN
    expected = np.where(original == UNSEEN, UNSEEN, maps)
    dispatch(cached_call("marks", any_method, size=300), maps, original.astype(np.float32), into=maps)
    np.testing.assert_array_equal(maps, expected)


@pytest.mark.parametrize(("spin", "curl", "nest"), [(0, True, False), (1, False, False), (2, True, True)])
def test_windows_and_cuts_are_folded_into_transforms(any_method, rng, spin, curl, nest):
    healpy = pytest.importorskip("healpy")
    problem = {"L": 4, "spin": spin, "sampling": "healpix", "nside": 2, "layout": "packed", "nest": nest}
    ring = healpy.pix2ring(2, np.arange(48), nest) - 1
    cut, l = (ring >= 2) & (ring < 4), degrees_and_orders(4, None)[0]
    for direction in FORWARD, FORWARD.transposed, INVERSE:
        bare = cached_call("harmonic", "cpu", direction=direction, **problem)
        folds = {"window": True, "curl": curl, "cut_start": 2, "cut_stop": 4}
        call = cached_call("harmonic", any_method, direction=direction, **problem, **folds)
        source, window = (
            random_array(rng, call.operator.source, 2),
            random_array(rng, call.operator.operands[0], 2),
        )
        if direction.analyses:
            expected = dispatch(bare, np.where(cut, 0, source))[:, : None if curl else 1] * window[..., l]
            source[..., cut] = np.nan
        else:
            alms = source * window[..., l]
            expected = np.where(cut, 0, dispatch(bare, alms if curl else np.hstack([alms, 0 * alms])))
        assert error(dispatch(call, source, window), expected) < 1e-14
        assert from_token(call.token).operator == call.operator
