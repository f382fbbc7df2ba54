"""Programs replayed on JAX's and PyTorch's own buffers, on the emulated card."""

import weakref

import numpy as np
import pytest

import numbasht
from numbasht._operators.base import INVERSE
from numbasht._plan import _method_call
from numbasht._runtime import plans, program
from numbasht._runtime.apply import run_on_buffers
from numbasht._runtime.call import cached_call
from numbasht._runtime.program import Access, Batch
from tests.helpers import references, wigner_matrices
from tests.helpers.array_libraries import Emulated
from tests.helpers.emulated_streams import queued
from tests.helpers.references import error, random_flm

L, PIXELS = 3, 12


@pytest.fixture
def library():
    numbasht.clear_cache()
    with queued() as device:
        yield Emulated(device)
    numbasht.clear_cache()


def launcher_of(call, count=1, operands=()):
    accesses = Access(False), *operands, Access(False)
    return lambda ordinal, addresses: run_on_buffers(call, ordinal, Batch(addresses, accesses, count, 0))


def launch(library, launcher, values, shape, *operands):
    arrays = [library.put(each) for each in (values, *operands, np.full(shape, np.nan, complex))]
    launcher(library.device.ordinal, [each.values.ctypes.data for each in arrays])
    return library.get(arrays[-1])


def check_inverse(library, launcher, rng, count=1):
    flm = random_flm(rng, L, batch=(count,))
    expected = np.array([references.inverse(one, 0, "healpix", (PIXELS,)) for one in flm])
    assert error(launch(library, launcher, flm, expected.shape), expected) < 1e-14


def inverse_launcher():
    return launcher_of(cached_call("harmonic", "cuda", direction=INVERSE, L=L, nside=1, sampling="healpix"))


def plan_and_launcher(count=1):
    plan = numbasht.Plan(L, 0, 1, "healpix", "cuda")
    return plan, launcher_of(_method_call(plan._token, INVERSE, 0), count)


def test_later_calls_bind_nothing(library, rng, monkeypatch):
    check_inverse(library, launcher := inverse_launcher(), rng)
    monkeypatch.delattr(program, "_bind")
    check_inverse(library, launcher, rng)


def test_it_holds_no_memory_and_outlives_the_cache(library, rng):
    check_inverse(library, launcher := inverse_launcher(), rng)
    (backend,) = (weakref.ref(entry.backend) for entry in plans._entries.values())
    numbasht.clear_cache()
    assert backend() is None
    check_inverse(library, launcher, rng)


def test_it_keeps_its_tables_recent_in_the_cache(library, rng):
    check_inverse(library, launcher := inverse_launcher(), rng)
    numbasht.inverse(np.ones((2, 3)), 2, method="cpu")
    check_inverse(library, launcher, rng)
    assert [entry.problem.L for entry in plans._entries.values()] == [2, L]


def test_it_follows_a_plans_workspace_and_outlives_the_plan(library, rng):
    plan, launcher = plan_and_launcher()
    check_inverse(library, launcher, rng)
    plan.inverse(random_flm(rng, L, batch=(3,)))
    check_inverse(library, launcher, rng)
    assert plans.cached_bytes() == 0
    del plan
    check_inverse(library, launcher, rng)
    assert plans.cached_bytes() > 0


def test_a_batch_that_goes_in_chunks(library, rng):
    plan, launcher = plan_and_launcher(2)
    plan._tables.backend.batch_bytes = 1
    for _ in range(2):
        check_inverse(library, launcher, rng, 2)


def test_equal_plans_serve_a_traced_call_for_as_long_as_any_lives(library, rng):
    (first, launcher), (second, _) = plan_and_launcher(), plan_and_launcher()
    assert first._token == second._token
    del first
    check_inverse(library, launcher, rng)
    assert second.nbytes > 0 and plans.cached_bytes() == 0


@pytest.mark.parametrize("shared", [False, True])
def test_operands_follow_the_chunks(library, rng, shared):
    flm, angles = random_flm(rng, L, batch=(3,)), rng.normal(size=(3, 2) if shared else (3, 3, 2))
    launcher = launcher_of(cached_call("rotation", "cuda", L=L), 3, [Access(False, False, shared)])
    each = np.broadcast_to(angles.sum(-1), (3, 3))
    expected = np.array([wigner_matrices.rotated(one, *own) for one, own in zip(flm, each, strict=True)])
    for _ in range(2):
        assert error(launch(library, launcher, flm, flm.shape, angles), expected) < 1e-14
        (backend,) = (entry.backend for entry in plans._entries.values())
        backend.batch_bytes = 1
        backend.release_workspace()


def test_buffers_on_another_gpu_are_refused(library, rng):
    _plan, launcher = plan_and_launcher()
    check_inverse(library, launcher, rng)
    with pytest.raises(ValueError, match="must be on the plan's GPU"):
        launcher(library.device.ordinal + 1, (0, 0))
