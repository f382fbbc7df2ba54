import gc
import os
import signal
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht._devices.cuda import devices
from numbasht._runtime import apply, shortcuts
from tests.helpers.emulator import emulated

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := devices.why_not()):
        pytest.skip(reason)


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """JAX, PyTorch and Numba keep millions of objects, which each later collection would visit again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def rng():
    return np.random.default_rng(2718)


@pytest.fixture(params=["cpu", GPU])
def method(request):
    """The `method` of each real backend."""
    return request.param


@pytest.fixture(params=["cpu", "emulated", GPU])
def any_method(request):
    """The same, and the CUDA kernels in the emulator, which needs tiny sizes."""
    if request.param == "emulated":
        with emulated():
            yield "cuda"
    else:
        yield request.param


@pytest.fixture
def jax():
    """In double precision, on the CPU."""
    jax = pytest.importorskip("jax")
    pytest.importorskip("jax.experimental.buffer_callback")
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def runs():
    """The batches that operators run: how many arrays, and of what shape."""
    batches, replay = [], apply.replay

    def counted(operator, tables, batch, chunk):
        batches.append((batch.maps, operator.source.shape))
        replay(operator, tables, batch, chunk)

    with (
        mock.patch.object(apply, "replay", counted),
        mock.patch.object(shortcuts, "rerun", return_value=False),
    ):
        yield batches


@pytest.fixture
def press_ctrl_c():
    """The handler is set here because a shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def data_folder():
    """The WMAP 7-year W-band maps at nside 32 (NASA / WMAP Science Team), which are not in the repository."""
    folder = os.environ.get("NUMBASHT_TEST_DATA")
    if not folder or not Path(folder, "wmap_w_iqu.fits").exists():
        pytest.skip("NUMBASHT_TEST_DATA does not name a folder with the WMAP maps")
    return Path(folder)


@pytest.fixture
def empty_cache(monkeypatch):
    monkeypatch.delenv("NUMBASHT_CACHE_BYTES", raising=False)
    numbasht.clear_cache()
    yield
    numbasht.clear_cache()
