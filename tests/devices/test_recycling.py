"""Large results come in blocks that are used again, and are still their owner's alone."""

import gc
import os
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import numbasht
from numbasht._devices import recycling
from tests.helpers.array_libraries import CuPy, Numba, Torch
from tests.helpers.scripts import run_script

NSIDE = 256
NBYTES = 8 * 12 * NSIDE**2

pytestmark = pytest.mark.usefixtures("empty_cache")


def constant(value, method, nside=NSIDE):
    return numbasht.inverse([[value * np.sqrt(4 * np.pi)]], 1, 0, nside, "healpix", method, True)


def is_constant(f, value):
    return np.allclose(f, value, rtol=1e-14, atol=0)


def test_a_block_is_used_again(method):
    addresses = set()
    for value in range(1, 5):
        f = constant(value, method)
        assert is_constant(f, value)
        addresses.add(f.ctypes.data)
        assert (
            abs(numbasht.forward(f, 1, 0, NSIDE, "healpix", method, True) - value * np.sqrt(4 * np.pi))
            < 1e-13
        )
        del f
    assert len(addresses) == 1 and recycling.idle_bytes() == NBYTES
    numbasht.clear_cache()
    assert recycling.idle_bytes() == 0


def test_a_result_that_outlives_clear_cache_does_not_come_back():
    f = constant(1, "cpu")
    numbasht.clear_cache()
    del f
    assert recycling.idle_bytes() == 0


def upload_with(name, f):
    """Start the upload that this library's users would write, and return what reads it back."""
    if name == "Numba":
        return pytest.importorskip("numba.cuda").to_device(f, stream=Numba().new_stream()).copy_to_host
    if name == "Torch":
        return Torch().xp.from_numpy(f).to("cuda", non_blocking=True).cpu
    cupy = CuPy().xp
    if name == "CuPy's asarray":
        return cupy.asarray(f).get
    (on_gpu := cupy.empty_like(f)).set(f)
    return on_gpu.get


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["CuPy's asarray", "CuPy's set", "Numba", "Torch"])
def test_changing_a_result_does_not_change_an_upload_of_it(name):
    """From pinned memory, an upload would still be running when the result is changed."""
    alm = np.array([np.sqrt(4 * np.pi), 0, 0, 0, 0, 0], complex)
    for _ in range(6):
        f = numbasht.healpy.alm2map(alm, 512, method="cuda")
        read_back = upload_with(name, f)
        f[-100000:] = 0
        CuPy().xp.cuda.runtime.deviceSynchronize()
        assert is_constant(np.asarray(read_back()), 1)
        del f, read_back


@pytest.mark.gpu
def test_a_user_may_pin_a_result_or_copy_it_to_pinned_memory():
    cuda, torch = pytest.importorskip("numba.cuda"), Torch().xp
    for _ in range(3):
        f = constant(1, "cuda")
        assert torch.from_numpy(f).pin_memory().data_ptr() != f.ctypes.data
        with cuda.pinned(f):
            assert is_constant(cuda.to_device(f).copy_to_host(), 1)
        del f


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


@pytest.mark.parametrize("past_alignment", [0, 16, 32, 48])
def test_jax_copies_a_result_wherever_its_pages_were_allocated(monkeypatch, past_alignment):
    """JAX shares, and does not copy, an array that starts at a multiple of 64 bytes."""
    jax = pytest.importorskip("jax")

    def placed(nbytes, dtype):
        pages = np.zeros(nbytes + 64, dtype)
        return pages[(past_alignment - pages.ctypes.data) % 64 :][:nbytes]

    monkeypatch.setattr(recycling, "np", SimpleNamespace(**vars(np) | {"empty": placed}))
    f = numbasht.inverse([[np.sqrt(4 * np.pi)]], 1, 0, 2 * NSIDE, "healpix", "cpu", True, dtype="f4")
    copy = jax.device_put(f, jax.devices("cpu")[0]).block_until_ready()
    f[:] = 0
    np.testing.assert_allclose(copy, 1, rtol=1e-7)
