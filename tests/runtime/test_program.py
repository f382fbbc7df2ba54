"""The short way that JAX and PyTorch take to a GPU's kernels, on the emulated card."""

import weakref

import numpy as np
import pytest

import numbasht
from numbasht._frameworks.launcher import Launcher
from numbasht._plan import _method_call
from numbasht._runtime import plans
from numbasht._transforms import _call
from numbasht.utils import rotation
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


def launch(library, launcher, values, shape):
    source, target = library.put(values), library.put(np.full(shape, np.nan, complex))
    launcher(library.device.ordinal, source.values.ctypes.data, target.values.ctypes.data, 0)
    return library.get(target)


def check_inverse(library, launcher, rng, count=1):
    flm = random_flm(rng, L, batch=(count,))
    expected = np.array([references.inverse(one, 0, "healpix", (PIXELS,)) for one in flm])
    assert error(launch(library, launcher, flm, expected.shape), expected) < 1e-14


def inverse_launcher():
    return Launcher(_call("inverse", "cuda", 0, None, 0, False, L, 0, 1, "healpix", False), 1, False, False)


def plan_and_launcher(count=1):
    plan = numbasht.Plan(L, 0, 1, "healpix", "cuda")
    return plan, Launcher(_method_call(plan._token, "inverse", 0), count, False, False)


def test_later_calls_take_new_arrays_without_the_operator(library, rng, runs):
    launcher = inverse_launcher()
    for _ in range(3):
        check_inverse(library, launcher, rng)
    assert len(runs) == 1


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
    plan._sphere.backend.batch_bytes = 1
    for _ in range(2):
        check_inverse(library, launcher, rng, 2)


def test_rotations_keep_their_own_angles(library, rng):
    flm, angles = random_flm(rng, L), rng.normal(size=(2, 3))
    launchers = [Launcher(rotation._call("cuda", L, *own), 1, False, False) for own in angles]
    for which in 0, 1, 0, 1:
        expected = wigner_matrices.rotated(flm, *angles[which])
        assert error(launch(library, launchers[which], flm, flm.shape), expected) < 1e-14


def test_buffers_on_another_gpu_are_refused(library, rng):
    _plan, launcher = plan_and_launcher()
    check_inverse(library, launcher, rng)
    with pytest.raises(ValueError, match="must be on the plan's GPU"):
        launcher(library.device.ordinal + 1, 0, 0, 0)
