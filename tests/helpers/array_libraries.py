"""One interface to each library of device arrays, and to the emulated GPU's, so that they share tests."""

import ctypes
import gc
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from numbasht._devices.cuda import devices
from tests.helpers.emulated_streams import EmulatedArray


class Emulated:
    def __init__(self, device):
        self.device, self._handles, self._kept = device, iter(range(0x100000, 1 << 30, 0x100)), []

    def put(self, values, view=lambda xp, array: array):
        """`view` of a device copy of `values`."""
        array = EmulatedArray.empty(self.device, values.shape, values.dtype)
        array.values[...] = values
        self._kept.append(array)  # queued launches hold only addresses
        return EmulatedArray(self.device, view(np, array.values))

    def get(self, array, stream=None):
        self.device.wait(array.stream if stream is None else self.handle(stream))
        return array.values.copy()

    def new_stream(self):
        handle = next(self._handles)
        return SimpleNamespace(__cuda_stream__=lambda: (0, handle))

    def handle(self, stream):
        return stream.__cuda_stream__()[1]

    @contextmanager
    def on(self, stream, array):
        """`array`, in a block where its library works on `stream`."""
        yield EmulatedArray(self.device, array.values, self.handle(stream))

    def copy_later(self, target, source, stream):
        addresses = target.values.ctypes.data, source.values.ctypes.data
        self.device.copy_out(*addresses, source.values.nbytes, self.handle(stream))

    @contextmanager
    def held_up(self, stream):
        """Nothing on `stream` runs during this block. It fails if the block waits for the stream."""
        reached = []
        self.device.queues[self.handle(stream)].work.append(lambda: reached.append(True))
        yield
        assert not reached, "the host waited for the stream"


class _Real:
    def __init__(self):
        self.device = devices.open_device(None)

    def get(self, array, stream=None):
        if stream is not None:
            with self.device:
                self.device.wait(self.handle(stream))
        return self._to_host(array)

    def copy_later(self, target, source, stream):
        from cuda.bindings import driver

        to, origin = (array.__cuda_array_interface__["data"][0] for array in (target, source))
        with self.device:
            assert not driver.cuMemcpyDtoDAsync(to, origin, source.nbytes, self.handle(stream))[0]

    @contextmanager
    def held_up(self, stream):
        """The stream waits on a semaphore, in C so as to need no GIL. A watchdog ends a deadlock."""
        gc.collect()  # freeing device memory would wait
        libc, semaphore, stuck = ctypes.CDLL(None), (ctypes.c_int64 * 8)(), []
        assert libc.sem_init(semaphore, 0, 0) == 0
        with self.device:
            launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
            assert launch(ctypes.c_void_p(self.handle(stream)), libc.sem_wait, semaphore) == 0
        watchdog = threading.Timer(3, lambda: (stuck.append(True), libc.sem_post(semaphore)))
        watchdog.start()
        try:
            yield
        finally:
            watchdog.cancel()
            libc.sem_post(semaphore)
            watchdog.join()
            with self.device:
                self.device.wait(self.handle(stream))
        assert not stuck, "the host waited for the stream"

    def _finish(self):
        with self.device:
            self.device.wait(0)


class CuPy(_Real):
    def __init__(self):
        super().__init__()
        self.xp = pytest.importorskip("cupy")

    def put(self, values, view=lambda xp, array: array):
        array = view(self.xp, self.xp.asarray(values))
        self._finish()
        return array

    def _to_host(self, array):
        return array.get()

    def new_stream(self):
        return self.xp.cuda.Stream(non_blocking=True)

    def handle(self, stream):
        return stream.ptr

    @contextmanager
    def on(self, stream, array):
        with stream:
            yield array


class Torch(_Real):
    def __init__(self):
        super().__init__()
        self.xp = pytest.importorskip("torch")
        if not self.xp.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")

    def put(self, values, view=lambda xp, array: array):
        array = view(self.xp, self.xp.tensor(values, device="cuda"))
        self._finish()
        return array

    def _to_host(self, array):
        return array.cpu().numpy()

    def new_stream(self):
        return self.xp.cuda.Stream()

    def handle(self, stream):
        return stream.cuda_stream

    @contextmanager
    def on(self, stream, array):
        with self.xp.cuda.stream(stream):
            yield array


class Numba(CuPy):
    """Its views are CuPy's, wrapped: Numba has few of its own."""

    def __init__(self):
        super().__init__()
        self.cuda = pytest.importorskip("numba.cuda")

    def put(self, values, view=None):
        array = self.cuda.as_cuda_array(super().put(values, view)) if view else self.cuda.to_device(values)
        self._finish()
        return array

    def _to_host(self, array):
        values = array.copy_to_host()
        if array.stream:
            array.stream.synchronize()
        return values

    def new_stream(self):
        return self.cuda.stream()

    def handle(self, stream):
        return int(stream.handle)

    def on(self, stream, array):
        return nullcontext(array.bind(stream))

    @contextmanager
    def held_up(self, stream):
        with self.cuda.defer_cleanup(), super().held_up(stream):
            yield
