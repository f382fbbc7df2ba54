"""Device memory outlives the work that is queued on it, though the driver may free it at once."""

import ctypes
import threading

import numpy as np
import pytest

import numbasht
from numbasht._devices.cuda import transfers
from tests.helpers import references
from tests.helpers.array_libraries import CuPy, Emulated
from tests.helpers.emulated_streams import queued
from tests.helpers.references import error, noise

L, GRID = 3, {"nside": 1, "sampling": "healpix", "reality": True}


@pytest.fixture
def library():
    with queued() as device:
        yield Emulated(device)


def analysed(f):
    return references.adjoint(f, L, 0, "healpix", weighted=True)


@pytest.mark.parametrize("how", ["deleting the plan", "clearing the cache", "a larger batch"])
def test_freeing_waits_for_the_plans_work_and_no_other(library, rng, how):
    f, stream, foreign = noise(rng, 12, real=True), library.new_stream(), library.new_stream()
    plan = numbasht.Plan(L, method="cuda", **GRID)
    with library.held_up(foreign), library.on(stream, library.put(f)) as array:
        if how == "clearing the cache":
            flm = numbasht.forward(array, L, **GRID)
            numbasht.clear_cache()
        elif how == "deleting the plan":
            flm = plan.forward(array)
            del plan
        else:
            flm = plan.forward(array)
            larger = plan.forward(library.put(np.array([f, -f])), stream=library.new_stream())
            assert error(library.get(larger)[1], -analysed(f)) < 1e-14
        assert error(library.get(flm), analysed(f)) < 1e-14


def queue_a_round_trip(backend, stream):
    """Return the host array that gets 0, 1, 2, 3 back through the workspace."""
    sent, received = np.arange(4.0), np.zeros(4)
    address = backend.workspace("buffer", 32).address
    backend.device.copy_in(address, sent.ctypes.data, 32, stream)
    backend.device.copy_out(received.ctypes.data, address, 32, stream)
    return received


@pytest.mark.parametrize("work", ["the call's", "an interrupted table's"])
def test_freeing_in_the_middle_of_a_call(library, work):
    backend, device = numbasht.Plan(L, method="cuda", **GRID)._tables.backend, library.device
    with backend.exclusive(0x30000):
        free = device.free_bytes()
        received = queue_a_round_trip(backend, 0x30000 if work == "the call's" else device.table_stream)
        backend.release_workspace()
        assert device.free_bytes() == free and received.tolist() == [0, 1, 2, 3]


def test_memory_that_another_thread_drops_is_freed_when_the_call_ends(library):
    backend, device = numbasht.Plan(L, method="cuda", **GRID)._tables.backend, library.device
    free = device.free_bytes()
    with library.held_up(library.new_stream()), backend.exclusive(0x30000):
        received = queue_a_round_trip(backend, 0x30000)
        (thread := threading.Thread(target=backend.release_workspace)).start()
        thread.join()
        assert device.free_bytes() == free - 32
    assert device.free_bytes() == free and received.tolist() == [0, 1, 2, 3]


def test_the_emulation_notices_memory_that_is_freed_too_soon(library):
    device, sent = library.device, np.zeros(4)
    memory = device.allocate(32)
    device.copy_in(memory.address, sent.ctypes.data, 32, 0)
    del memory
    with pytest.raises(AssertionError, match="memory that was freed"):
        device.wait(0)


@pytest.mark.gpu
@pytest.mark.parametrize("in_a_call", [False, True])
def test_a_real_stream_is_idle_before_the_driver_is_asked_to_free(monkeypatch, rng, in_a_call):
    from cuda.bindings import driver

    library, f, statuses, free = CuPy(), noise(rng, 12, real=True), [], driver.cuMemFree
    array, stream = library.put(f), library.new_stream()
    handle = library.handle(stream)

    def watched(address):
        statuses.append(driver.cuStreamQuery(library.handle(stream))[0])  # which keeps the stream alive
        return free(address)

    numbasht.Plan(L, method="cuda", **GRID).forward(array)  # compiling leaves cycles that would hold the plan
    with monkeypatch.context() as patch:
        patch.setattr(driver, "cuMemFree", watched)
        plan = numbasht.Plan(L, method="cuda", **GRID)
        library.get(flm := plan.forward(array, stream=stream), stream)
    statuses.clear()
    backend = plan._tables.backend
    with backend.exclusive(handle):
        launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc  # keeps the stream busy for 0.2 s
        assert launch(ctypes.c_void_p(handle), ctypes.CDLL(None).usleep, ctypes.c_void_p(200_000)) == 0
        if in_a_call:
            backend.release_workspace()
    if not in_a_call:
        plan.forward(array, out=flm, stream=stream)
        del plan, backend
    assert statuses and set(statuses) == {driver.CUresult.CUDA_SUCCESS}
    assert error(library.get(flm, stream), analysed(f)) < 1e-14


@pytest.mark.gpu
def test_clear_cache_frees_the_staging_buffers():
    from cuda.bindings import driver

    device = CuPy().device
    numbasht.forward(np.ones(12 * 256**2), 1, 0, 256, "healpix", "cuda", True)
    addresses = [buffer.address for buffer, _ in transfers._idle_buffers[device]]
    with device:
        assert addresses and not any(driver.cuMemHostGetFlags(address)[0] for address in addresses)
        numbasht.clear_cache()
        assert all(driver.cuMemHostGetFlags(address)[0] for address in addresses)
