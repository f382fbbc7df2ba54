"""A repeated call skips most checks, and on a GPU runs as a graph. Neither may show."""

from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht._runtime import apply, plans
from tests.helpers import array_libraries, references
from tests.helpers.emulated_streams import queued
from tests.helpers.references import error, noise

L, PIXELS = 3, 12
GRID = {"nside": 1, "sampling": "healpix", "reality": True}


class Host:
    def put(self, values, view=lambda xp, array: array):
        return view(np, values.copy())

    def get(self, array):
        return array


@pytest.fixture(
    params=["Host", "Emulated", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("CuPy", "Torch"))]
)
def library(request, empty_cache):
    if request.param == "Emulated":
        with queued() as device:
            yield array_libraries.Emulated(device)
    else:
        yield Host() if request.param == "Host" else getattr(array_libraries, request.param)()


@pytest.fixture
def plan(library):
    plan = numbasht.Plan(L, method="cpu" if isinstance(library, Host) else "cuda", **GRID)
    library.get(plan.forward(library.put(np.ones(PIXELS))))
    return plan


def analysed(f):
    return references.adjoint(f, L, 0, "healpix", weighted=True)


def test_repeated_calls_follow_their_arrays(library, plan, rng):
    f = noise(rng, (4, PIXELS), real=True)
    arrays, out = [library.put(each) for each in f], library.put(np.zeros((L, 2 * L - 1), complex))
    results = [numbasht.forward(arrays[0], L, **GRID)]
    with mock.patch.object(apply, "apply", side_effect=AssertionError("it took the long way")):
        results += [plan.forward(arrays[1]), numbasht.forward(arrays[2], L, **GRID)]
        results.append(plan.forward(arrays[3], out=out))
        results += [plan.forward(each) for each in arrays[:2]]
    assert results[3] is out
    for result, values in zip(results, [*f, *f[:2]], strict=True):
        assert error(library.get(result), analysed(values)) < 1e-14


def test_an_array_of_the_same_shape_may_need_converting(library, plan, rng):
    f = noise(rng, 2 * PIXELS, real=True)
    assert error(library.get(plan.forward(library.put(f, lambda xp, a: a[::2]))), analysed(f[::2])) < 1e-14
    assert error(library.get(plan.forward(library.put(np.arange(12)))), analysed(np.arange(12.0))) < 1e-14


def test_out_is_checked_as_on_the_first_call(library, plan):
    array, shape = library.put(np.ones(PIXELS)), (L, 2 * L - 1)
    for out, message in (
        (library.put(np.zeros(shape, np.complex64)), "must have shape"),
        (library.put(np.zeros(shape[::-1], complex)), "must have shape"),
        (library.put(np.zeros(shape[::-1], complex), lambda xp, a: a.T), "contiguous"),
    ):
        with pytest.raises(ValueError, match=message):
            plan.forward(array, out=out)


def test_an_out_that_overlaps_or_is_read_only_is_refused():
    plan, memory = numbasht.Plan(L, method="cpu", **GRID), np.ones(60)
    out = memory[14:44].view(complex).reshape(L, 2 * L - 1)
    for first in 2, 44:
        plan.forward(memory[first:][:PIXELS], out=out)
    for first in 3, 43:
        with pytest.raises(ValueError, match="must not overlap"):
            plan.forward(memory[first:][:PIXELS], out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="must be writable"):
        plan.forward(memory[:PIXELS], out=out)


def test_a_repeated_call_keeps_its_tables_recent(empty_cache):
    for size in 2, 3, 2:
        numbasht.inverse(np.ones((size, 2 * size - 1), complex), size, method="cpu")
    assert [entry.problem.L for entry in plans._entries.values()] == [3, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("iterations", [0, 3, 9])
def test_a_graph_gives_the_same_bits_and_never_waits(rng, iterations):
    library, plan = array_libraries.CuPy(), numbasht.Plan(600, 0, 512, "healpix", "cuda", layout="packed")
    arrays, stream = [library.put(f) for f in noise(rng, (2, 12 * 512**2), real=True)], library.new_stream()
    expected = [library.get(plan.forward(each, iter=iterations)) for each in arrays]
    outs = [library.put(0 * expected[0]) for _ in range(6)]
    with library.held_up(stream):
        for number, out in enumerate(outs):
            plan.forward(arrays[number // 2 % 2], iter=iterations, out=out, stream=stream)
    for number, out in enumerate(outs):
        np.testing.assert_array_equal(library.get(out), expected[number // 2 % 2])
