"""The plan cache, chunks, and running out of memory."""

import gc
import re
import tracemalloc
import weakref

import numpy as np
import pytest

import numbasht
from numbasht import _host_limits as memory
from numbasht._compiler.binding import Parameter
from numbasht._devices.cpu import backend as cpu
from numbasht._devices.cuda import devices
from numbasht._operators.base import INVERSE, Ends
from numbasht._operators.spherical import Harmonic
from numbasht._runtime import plans
from numbasht.kernels.arrays import numbers
from tests.helpers.emulated_streams import queued
from tests.helpers.emulator import emulated
from tests.helpers.references import error, noise, random_flm

BYTES = r"needs (\d+) bytes of (?:host|GPU \d+) memory; (\d+) are free"

pytestmark = pytest.mark.usefixtures("empty_cache")


def synthesise(L, method="cpu"):
    """A constant map of 1."""
    flm = np.zeros((L, 2 * L - 1))
    flm[0, L - 1] = np.sqrt(4 * np.pi)
    return numbasht.inverse(flm, L, sampling="gl", method=method, reality=True)


def cached_band_limits():
    return [entry.problem.L for entry in plans._entries.values()]


def watch_memory(monkeypatch, method):
    """Weak references to all that backends of this method allocate from now on."""
    kind, owners = type(numbasht.Plan(1, method=method)._tables.backend), []

    def watched(function):
        def wrapper(*arguments, **options):
            memory = function(*arguments, **options)
            owners.append(weakref.ref(memory))
            return memory

        return wrapper

    for name in "allocate", "upload":
        monkeypatch.setattr(kind, name, watched(getattr(kind, name)))
    return owners


def use_everything(method):
    plan = numbasht.Plan(9, 1, 4, "healpix", method, nest=True)
    f = plan.inverse(np.ones((2, 9, 17)))
    plan.forward_adjoint(plan.forward(f, iter=2), iter=1)
    plan.solve(f)
    numbasht.forward(synthesise(40, method), 40, method=method)
    numbasht.forward(f, 9, 1, 4, "healpix", method, iter=2)
    return plan


def test_memory_is_freed_at_once_without_the_garbage_collector(method, monkeypatch):
    use_everything(method)  # the compilers leave cycles that reach their callers' frames
    numbasht.clear_cache()
    owners = watch_memory(monkeypatch, method)
    gc.disable()
    try:
        plan = use_everything(method)
        held = sum(memory.nbytes for memory in {owner() for owner in owners} - {None})
        np.testing.assert_allclose(plan.nbytes + plans.cached_bytes(), held, rtol=0.05)
        del plan
        numbasht.clear_cache()
        assert plans.cached_bytes() == 0 and not any(owner() for owner in owners)
    finally:
        gc.enable()


@pytest.mark.gpu
def test_clear_cache_gives_memory_back_to_the_driver(monkeypatch):
    """By this process's own addresses, as the card's free memory depends on other processes."""
    from cuda.bindings import driver

    def allocated():
        with devices.open_device(None):
            return [not driver.cuMemGetAddressRange(address)[0] for address in addresses]

    synthesise(64, "cuda")
    numbasht.clear_cache()
    owners = watch_memory(monkeypatch, "cuda")
    synthesise(64, "cuda")
    addresses = [owner().address for owner in owners if owner()]
    assert addresses and all(allocated())
    numbasht.clear_cache()
    assert not any(allocated())


def test_the_least_recently_used_plans_go_first(method, monkeypatch):
    synthesise(20, method)
    monkeypatch.setenv("NUMBASHT_CACHE_BYTES", str(limit := int(2.5 * plans.cached_bytes())))
    for L in 19, 20, 18:
        np.testing.assert_allclose(synthesise(L, method), 1, rtol=1e-14)
        assert plans.cached_bytes() <= limit
    assert cached_band_limits() == [20, 18]


def test_a_plan_beyond_the_chosen_bound_is_not_kept(monkeypatch):
    synthesise(4)
    monkeypatch.setenv("NUMBASHT_CACHE_BYTES", str(plans.cached_bytes()))
    np.testing.assert_allclose(synthesise(30), 1, rtol=1e-14)
    assert cached_band_limits() == [4]
    monkeypatch.setenv("NUMBASHT_CACHE_BYTES", "1 GB")
    with pytest.raises(ValueError, match="NUMBASHT_CACHE_BYTES must be a whole number"):
        synthesise(5)


def test_the_default_bound_keeps_the_last_two_plans(monkeypatch):
    monkeypatch.setattr(plans, "_HOST_BYTES", 1)
    for L in 9, 8, 7, 6:
        synthesise(L)
    assert cached_band_limits() == [7, 6]


def test_the_number_of_plans_is_bounded(monkeypatch):
    monkeypatch.setattr(plans, "_MOST_ENTRIES", 3)
    for L in range(1, 6):
        synthesise(L)
    assert cached_band_limits() == [3, 4, 5]


def test_each_device_has_its_own_plans_and_bound(monkeypatch):
    synthesise(4)
    with emulated(run=False):
        synthesise(4, "cuda")
    with emulated(run=False):
        synthesise(4, "cuda")
        assert len({entry.backend.ordinal for entry in plans._entries.values()}) == 3
        monkeypatch.setenv("NUMBASHT_CACHE_BYTES", "0")
        synthesise(5, "cuda")
    assert cached_band_limits() == [4, 4]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_large_batch_goes_in_chunks(method, rng, dtype):
    flm = random_flm(rng, 12, 2, batch=(11,)).astype(dtype)
    whole, chunked = (numbasht.Plan(12, 2, 4, "healpix", method, dtype=float) for _ in range(2))
    f = whole.inverse(flm)
    chunked._tables.backend.batch_bytes = whole._tables.backend.workspace_bytes // 3
    assert error(chunked.inverse(flm), f) < 1e-15
    assert chunked._tables.backend.workspace_bytes < whole._tables.backend.workspace_bytes / 2
    assert error(chunked.forward(f, iter=1), whole.forward(f, iter=1)) < 1e-14


def test_many_batch_sizes_leave_memory_flat():
    plan = numbasht.Plan(2, 0, 1, "healpix", "cpu")
    plan.forward(np.ones((100, 12)))
    held = plan.nbytes
    for maps in range(1, 100):
        np.testing.assert_allclose(plan.forward(np.ones((maps, 12)))[:, 0, 1], np.sqrt(4 * np.pi), rtol=1e-14)
    assert plan.nbytes == held and len(plan._tables.backend.programs) <= 64


def refusal(function):
    """The bytes needed and free, and the most that NumPy and Python held meanwhile."""
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=BYTES) as caught:
            function()
        return *map(int, re.search(BYTES, str(caught.value)).groups()), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("grid", [{"nside": 16384, "sampling": "healpix"}, {"sampling": "mw"}], ids=str)
def test_the_largest_problem_is_refused_before_allocating(any_method, monkeypatch, grid):
    backend = type(numbasht.Plan(1, method=any_method)._tables.backend)
    monkeypatch.setattr(backend, "free_bytes", lambda self: 16 << 30)
    owners = watch_memory(monkeypatch, any_method)
    needed, free, peak = refusal(lambda: numbasht.Plan(65536, method=any_method, **grid))
    assert needed > 16 * 65536**2 > free == 16 << 30
    assert peak < 50e6 and not owners
    np.testing.assert_allclose(synthesise(2, any_method), 1, rtol=1e-14)


def test_a_result_larger_than_the_machine_is_refused_before_allocating(method):
    maps = np.broadcast_to(np.float32(1), (10**9, 768))
    for function in (
        lambda: numbasht.forward(maps, 16, 0, 8, "healpix", method),
        lambda: numbasht.Plan(16, 0, 8, "healpix", method).solve(maps),
    ):
        needed, free, peak = refusal(function)
        assert needed >= 10**9 * 16 * 31 * 8 > free and peak < 50e6
    np.testing.assert_allclose(synthesise(2, method), 1, rtol=1e-14)


def test_the_cache_makes_room_when_memory_runs_out(monkeypatch):
    synthesise(60)
    room = int(1.5 * plans.cached_bytes())
    monkeypatch.setattr(cpu, "free_host_bytes", lambda: room - plans.cached_bytes())
    np.testing.assert_allclose(synthesise(59), 1, rtol=1e-14)
    assert cached_band_limits() == [59]


def test_memory_that_another_process_takes_at_the_last_moment(rng):
    f = noise(rng, (4, 12), real=True)
    expected = numbasht.forward(f, 2, 0, 1, "healpix", "cpu", reality=True)
    with queued() as device:
        plan = numbasht.Plan(2, 0, 1, "healpix", "cuda", reality=True)
        plan.forward(f[0])
        one_map = plan._tables.backend.workspace_bytes
        device.taken = device.free_bytes() + one_map // 2
        with pytest.raises(MemoryError, match=BYTES):
            plan.forward(f)
        assert plan._tables.backend.workspace_bytes == 0
        device.taken = device.free_bytes() - 5 * one_map // 2
        assert error(plan.forward(f), expected) < 1e-14
        assert plan._tables.backend.workspace_bytes < 3 * one_map


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "entry"),
    [
        ("0::/", "", "memory.max", "anon"),
        ("0::/slurm/job/step", "slurm/job", "memory.max", "anon"),
        ("5:cpu:/\n4:memory:/docker/id", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_counts_less_what_is_in_use(
    tmp_path, monkeypatch, membership, folder, limit, entry
):
    files = {
        "proc/self/cgroup": membership,
        f"sys/fs/cgroup/{folder}/{limit}": "4000000\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"file 77\n{entry} 3900000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert memory.free_host_bytes() == 100_000


def test_the_estimate_covers_the_scratch_of_high_spins():
    with emulated(run=False):
        tables = numbasht.Plan(512, 511, sampling="gl", method="cuda")._tables
        operator = Harmonic(tables.problem, INVERSE)
        estimate = operator.missing_table_bytes(tables) + operator.workspace_bytes(tables, 1)
        operator.launches(tables, Ends(numbers(Parameter()), numbers(Parameter()), 1))
        assert 0.95 < estimate / tables.backend.nbytes < 1.2
