"""One GPU as the CUDA driver offers it: its limits, memory, streams, events and kernels.

Everything happens in the device's primary context, which CuPy, PyTorch and JAX use too. It is retained once
and never reset, and the thread's current context is put back after each use.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from cuda.bindings import driver

from numbasht._compiler.binding import Build, Kernel, Memory
from numbasht._compiler.cuda import Bounds, build
from numbasht._devices.cuda.calls import Handle, Word, check, check_status, direct
from numbasht._devices.cuda.launches import KernelLaunch, chained
from numbasht._threads import acquire_c_lock, free_c_lock, new_held_c_lock

# These are values of the driver's flags.
_NON_BLOCKING = 1
_NO_TIMING = 2
_RELAXED_CAPTURE = 2
_NO_DESTRUCTOR_SYNC = 1
_MOVE_REFERENCE = 1


def device_count() -> int:
    check(driver.cuInit(0))
    return int(check(driver.cuDeviceGetCount()))


def driver_version() -> tuple[int, int]:
    version = check(driver.cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


def current_ordinal() -> int:
    """Return the device of the thread's current context, or else device 0."""
    return int(check(driver.cuCtxGetDevice())) if int(check(driver.cuCtxGetCurrent())) else 0


def _attribute(ordinal: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(driver.cuDeviceGetAttribute(attribute, check(driver.cuDeviceGet(ordinal)))))


def capability_of(ordinal: int) -> tuple[int, int]:
    return _attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"), _attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")


def float64_slowdown_of(ordinal: int) -> int:
    """Return 1 if float64 has half the rate of float32, as on an H100. A T4 gives 16, an RTX 4090 32."""
    return max(1, _attribute(ordinal, "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO") // 2)


def name_of(ordinal: int) -> str:
    padded = check(driver.cuDeviceGetName(256, check(driver.cuDeviceGet(ordinal))))
    return str(padded.split(b"\0")[0].decode())


def ordinal_of(address: int) -> int:
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(driver.cuPointerGetAttribute(attribute, address)))


class _Signal:
    """The driver sets this flag from a thread of its own, where Python must not run, by releasing a lock."""

    def __init__(self) -> None:
        self.lock = ctypes.c_void_p(new_held_c_lock())
        self._is_set = False

    def is_set(self) -> bool:
        if not self._is_set and acquire_c_lock(self.lock, False):
            self._is_set = True
            weakref.finalize(self, free_c_lock, self.lock).atexit = False
        return self._is_set


class Event:
    def __init__(self, device: Device, timing: bool = False) -> None:
        event = check(driver.cuEventCreate(0 if timing else _NO_TIMING))
        self._handle = Handle(device, event, driver.cuEventDestroy)
        self._event = ctypes.c_void_p(int(event))
        self._record = direct("cuEventRecord")
        self._hold_back = direct("cuStreamWaitEvent")

    def record(self, stream: int) -> None:
        check_status(self._record(self._event, ctypes.c_void_p(stream)))

    def hold_back(self, stream: int) -> None:
        """Make later work on `stream` wait for this event. The host does not wait."""
        check_status(self._hold_back(ctypes.c_void_p(stream), self._event, 0))

    def wait(self) -> None:
        check(driver.cuEventSynchronize(self._handle.value))

    def seconds_since(self, start: Event) -> float:
        return 1e-3 * float(check(driver.cuEventElapsedTime(start._handle.value, self._handle.value)))


class Device:
    """A device's methods must be called inside `with device:`.

    That makes its context current, and relaxes the thread's mode of capture. While any stream is being
    captured in a CUDA graph, the default mode forbids allocating and waiting, even on other streams.
    """

    def __init__(self, ordinal: int, obtain: Callable[[Build], bytes]) -> None:
        self.ordinal = ordinal
        self._obtain = obtain  # It gives a kernel's machine code.
        self._device = check(driver.cuDeviceGet(ordinal))
        self.name = name_of(ordinal)
        self.capability = capability_of(ordinal)
        self.float64_slowdown = float64_slowdown_of(ordinal)
        self.multiprocessors = _attribute(ordinal, "MULTIPROCESSOR_COUNT")
        self.shared_bytes = _attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.memory_bytes = int(check(driver.cuDeviceTotalMem(self._device)))
        self._context = int(check(driver.cuDevicePrimaryCtxRetain(self._device)))
        self._push = partial(direct("cuCtxPushCurrent"), ctypes.c_void_p(self._context))
        self._pop = partial(direct("cuCtxPopCurrent"), ctypes.byref(ctypes.c_void_p()))
        self._get_current = direct("cuCtxGetCurrent")
        self._get_capture_status = direct("cuStreamIsCapturing")
        self._exchange_mode = direct("cuThreadExchangeStreamCaptureMode")
        self._thread = threading.local()
        self._functions: dict[tuple[Kernel, Bounds], Any] = {}
        self._loading = threading.Lock()
        with self:
            self.table_stream = self.new_stream()  # Tables are filled on this one, outside any capture.
            self.host_stream = self.new_stream()  # The kernels of calls on host arrays run on this one.
            self.upload_stream = self.new_stream()
            self.download_stream = self.new_stream()

    def __enter__(self) -> None:
        mode = Word(_RELAXED_CAPTURE)
        earlier_modes = self._thread.__dict__.setdefault("earlier_modes", [])
        check_status(self._push())
        earlier_modes.append(mode)  # The exchange leaves the thread's earlier mode in it.
        self._exchange_mode(mode)

    def __exit__(self, *exception: object) -> None:
        self._pop()
        self._exchange_mode(self._thread.earlier_modes.pop())

    def is_current(self) -> bool:
        """Return whether this thread can queue launches and events without `with device:`."""
        self._get_current(context := Word())
        return bool(context[0] == self._context)

    def is_capturing(self, stream: int) -> bool:
        check_status(self._get_capture_status(ctypes.c_void_p(stream), status := Word()))
        return bool(status[0])

    def _capture(self, stream: int) -> tuple[int, ctypes.c_void_p]:
        """Return the number and the graph of the capture that `stream` is in."""
        status = Word()
        number = Word()
        graph = Word()
        check_status(
            direct("cuStreamGetCaptureInfo")(ctypes.c_void_p(stream), status, number, graph, None, None)
        )
        if not graph[0]:
            raise RuntimeError("the capture of this stream in a CUDA graph was spoilt by an earlier call")
        return number[0], ctypes.c_void_p(graph[0])

    def capture_id(self, stream: int) -> int:
        return self._capture(stream)[0]

    def watch_graph(self, stream: int) -> Callable[[], bool]:
        """Return a test of whether the graph that `stream` is being captured in has been destroyed.

        It becomes true only once the graph's copies are gone too, and all their work has finished.
        """
        _, graph = self._capture(stream)
        signal = _Signal()
        # The graph owns this user object, whose destructor releases the signal's lock.
        watcher = ctypes.c_void_p()
        destructor = ctypes.pythonapi.PyThread_release_lock
        create = direct("cuUserObjectCreate")
        check_status(create(ctypes.byref(watcher), signal.lock, destructor, 1, _NO_DESTRUCTOR_SYNC))
        check_status(direct("cuGraphRetainUserObject")(graph, watcher, 1, _MOVE_REFERENCE))
        return signal.is_set

    def new_stream(self) -> int:
        """Return a stream that lasts as long as the process, and does not wait for the default stream."""
        return int(check(driver.cuStreamCreate(_NON_BLOCKING)))

    def new_event(self, timing: bool = False) -> Event:
        return Event(self, timing)

    def free_bytes(self) -> int:
        return int(check(driver.cuMemGetInfo())[0])

    def allocate(self, nbytes: int) -> Memory:
        """Return GPU memory, which is freed when its `owner` is dropped, with no wait for queued work."""
        address = int(check(driver.cuMemAlloc(max(nbytes, 16))))
        return Memory(address, nbytes, Handle(self, address, driver.cuMemFree))

    def allocate_pinned(self, nbytes: int) -> Memory:
        """Return pinned host memory, which is freed in the same way."""
        address = int(check(driver.cuMemHostAlloc(nbytes, 0)))
        return Memory(address, nbytes, Handle(self, address, driver.cuMemFreeHost))

    def copy_in(self, address: int, host_address: int, nbytes: int, stream: int) -> None:
        check(driver.cuMemcpyHtoDAsync(address, host_address, nbytes, stream))

    def copy_out(self, host_address: int, address: int, nbytes: int, stream: int) -> None:
        check(driver.cuMemcpyDtoHAsync(host_address, address, nbytes, stream))

    def copy_within(self, target: int, source: int, nbytes: int, stream: int) -> None:
        check(driver.cuMemcpyDtoDAsync(target, source, nbytes, stream))

    def wait(self, stream: int) -> None:
        check(driver.cuStreamSynchronize(stream))

    def bind(
        self, kernel: Kernel, args: Any, bounds: Bounds, blocks: int, threads: int, shared: int
    ) -> KernelLaunch:
        """Return a launch of `kernel`, which is loaded first if need be. `shared` is in bytes per block."""
        with self._loading:
            if (kernel, bounds) not in self._functions:
                cubin = self._obtain(build(kernel, args, bounds, self.capability))
                module = check(driver.cuModuleLoadData(cubin))
                function = check(driver.cuModuleGetFunction(module, kernel.name.encode()))
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))
                self._functions[kernel, bounds] = function
        return KernelLaunch(kernel, self._functions[kernel, bounds], args, blocks, threads, shared)

    def chained(self, launches: list[Any]) -> list[Any]:
        return chained(self, launches)
