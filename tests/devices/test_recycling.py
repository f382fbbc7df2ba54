"""Large results come in blocks that are used again, and are still their owner's alone."""

import gc
import os
import pickle
import weakref

import numpy as np
import pytest

import numbasht
from numbasht._devices import recycling
from tests.helpers.emulated_streams import queued
from tests.helpers.references import error, noise
from tests.helpers.scripts import run_script

NSIDE = 256
NBYTES = 8 * 12 * NSIDE**2

pytestmark = pytest.mark.usefixtures("empty_cache")


def constant(value, method, nside=NSIDE):
    return numbasht.inverse([[value * np.sqrt(4 * np.pi)]], 1, 0, nside, "healpix", method, True)


def is_constant(f, value):
    return np.allclose(f, value, rtol=1e-14, atol=0)


def test_a_block_is_used_again_and_pinned_for_a_gpu(method):
    addresses = set()
    for value in range(1, 5):
        f = constant(value, method)
        assert is_constant(f, value)
        assert recycling.is_pinned(f.ctypes.data, NBYTES) == (method == "cuda" and value > 1)
        addresses.add(f.ctypes.data)
        assert (
            abs(numbasht.forward(f, 1, 0, NSIDE, "healpix", method, True) - value * np.sqrt(4 * np.pi))
            < 1e-13
        )
        del f
    assert len(addresses) == 1 and recycling.idle_bytes() == NBYTES
    numbasht.clear_cache()
    assert recycling.idle_bytes() == 0 and not recycling.is_pinned(addresses.pop(), NBYTES)


VIEWS = {
    "slice": lambda f: f[5:][::7].reshape(1, -1),
    "buffer": memoryview,
    "masked": np.ma.MaskedArray,
    "DLPack": np.from_dlpack,
    "tensor": lambda f: pytest.importorskip("torch").from_numpy(f)[3:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_it_is_never_used_again_while_any_view_lives(method, view):
    constant(0, method)
    kept = view(constant(1, method))
    gc.collect()
    assert is_constant(constant(2, method), 2) and is_constant(constant(3, method), 3)
    numbasht.clear_cache()
    assert is_constant(np.asarray(kept), 1)


def test_it_is_an_ordinary_array_that_outlives_its_plan(method):
    plan = numbasht.Plan(1, 0, NSIDE, "healpix", method, True)
    plan.inverse([[0.0]])
    f = plan.inverse([[np.sqrt(4 * np.pi)]])
    del plan
    f.flags.writeable = False
    f.flags.writeable = True
    f *= 2
    assert type(f) is np.ndarray and f.flags.c_contiguous and is_constant(pickle.loads(pickle.dumps(f)), 2)


def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setenv("NUMBASHT_CACHE_BYTES", str(2 * NBYTES + 1))
    results = [constant(1, "cpu") for _ in range(4)]
    pages = [weakref.ref(each.base.block.owner) for each in results]
    del results
    assert recycling.idle_bytes() == 2 * NBYTES and sum(each() is not None for each in pages) == 2
    monkeypatch.setenv("NUMBASHT_CACHE_BYTES", "0")
    assert constant(1, "cpu").flags.owndata


def test_idle_blocks_make_room_when_memory_runs_out(monkeypatch):
    constant(1, "cpu")
    monkeypatch.setattr(
        "numbasht._devices.cpu.backend.free_host_bytes", lambda: 0 if recycling.idle_bytes() else 1 << 40
    )
    assert is_constant(constant(2, "cpu", 8), 2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_result_is_private_after_a_fork(method):
    script = """
        import os, sys, numpy as np, numbasht
        plan = numbasht.Plan(1, 0, 256, "healpix", sys.argv[1], True)
        constant = lambda value: plan.inverse([[value * np.sqrt(4 * np.pi)]])
        constant(0)
        f, (reader, writer) = constant(1), os.pipe()
        if os.fork() == 0:
            os.read(reader, 1)
            print(f.mean().round(9), flush=True)
            f[:] = 7
            del f
            os._exit(0)
        f[:] = 2
        os.write(writer, b"!")
        os.wait()
        print(f.mean())
        del f
        print(*(constant(value).mean().round(9) for value in (3, 4, 5)))
    """
    assert run_script(script, method).split() == ["1.0", "2.0", "3.0", "4.0", "5.0"]


def test_a_chunk_leaves_before_the_next_overwrites_it(rng, monkeypatch):
    monkeypatch.setattr(recycling, "WORTH_KEEPING", 1)
    monkeypatch.setattr("numbasht._devices.cuda.transfers._SLICE_BYTES", 64)
    flm = noise(rng, (3, 2, 3))
    expected = numbasht.inverse(flm, 2, 0, 1, "healpix", "cpu").copy()
    with queued() as device:
        plan = numbasht.Plan(2, 0, 1, "healpix", "cuda")
        plan._tables.backend.batch_bytes = 1
        assert error(plan.inverse(flm), expected) < 1e-14 and device.queues[device.download_stream].done > 0


def test_a_queued_upload_of_a_dropped_result_reads_what_it_held(monkeypatch):
    monkeypatch.setattr(recycling, "WORTH_KEEPING", 1)
    with queued() as device:
        constant(0, "cuda", 1)
        f, copy = constant(1, "cuda", 1), np.zeros(12)
        device.copy_out(copy.ctypes.data, f.ctypes.data, f.nbytes, 0x50000)  # as from pinned memory
        del f
        assert is_constant(constant(2, "cuda", 1), 2)
        device.wait(0x50000)
    assert is_constant(copy, 1)


def test_jax_copies_a_result_as_it_does_any_large_array():
    jax = pytest.importorskip("jax")
    f = numbasht.inverse([[np.sqrt(4 * np.pi)]], 1, 0, 2 * NSIDE, "healpix", "cpu", True, dtype="f4")
    copy = jax.device_put(f, jax.devices("cpu")[0]).block_until_ready()
    f[:] = 0
    np.testing.assert_allclose(copy, 1, rtol=1e-7)
