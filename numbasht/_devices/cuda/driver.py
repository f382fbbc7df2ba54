"""A GPU, through the CUDA driver: its limits, memory, streams and launches.

Everything happens in the device's primary context, the one that CuPy, PyTorch and JAX use too. It is
retained once and never reset, and the thread's current context is put back after each use. So is its mode of
capture: while any stream is captured, the default mode forbids allocating and waiting, even on other streams.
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
from numbasht._devices.cuda.calls import CudaError, Handle, Word, check, direct, must
from numbasht._devices.cuda.launches import KernelLaunch, chained

_NON_BLOCKING, _NO_TIMING, _PORTABLE = 1, 2, 1
_RELAXED_CAPTURE, _NO_DESTRUCTOR_SYNC, _MOVE_REFERENCE = 2, 1, 1


def device_count() -> int:
    check(driver.cuInit(0))
    return int(check(driver.cuDeviceGetCount()))


def driver_version() -> tuple[int, int]:
    version = check(driver.cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


def current_ordinal() -> int:
    """The device of the thread's current context, or else device 0."""
    return int(check(driver.cuCtxGetDevice())) if int(check(driver.cuCtxGetCurrent())) else 0


def _attribute(ordinal: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(driver.cuDeviceGetAttribute(attribute, check(driver.cuDeviceGet(ordinal)))))


def capability_of(ordinal: int) -> tuple[int, int]:
    return _attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"), _attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")


def float64_slowdown_of(ordinal: int) -> int:
    """1 where float64 has half the rate of float32, as on an A100 or H100; 16 on a T4, 32 on an RTX 4090."""
    return max(1, _attribute(ordinal, "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO") // 2)


def name_of(ordinal: int) -> str:
    return str(
        check(driver.cuDeviceGetName(256, check(driver.cuDeviceGet(ordinal)))).split(b"\0")[0].decode()
    )


def ordinal_of(address: int) -> int:
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(driver.cuPointerGetAttribute(attribute, address)))


def _free_pinned(address: int) -> None:
    """Pinned buffers are kept, unless a copy is interrupted, so this can afford to wait for everything."""
    driver.cuCtxSynchronize()
    driver.cuMemFreeHost(address)


class _Signal:
    """A lock that the driver opens from a thread of its own, where Python must not run."""

    _new = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    _take = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
        ("PyThread_acquire_lock", ctypes.pythonapi)
    )
    _free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
    give = ctypes.pythonapi.PyThread_release_lock

    def __init__(self) -> None:
        self.lock, self._given = ctypes.c_void_p(self._new()), False
        self._take(self.lock, 0)

    def was_given(self) -> bool:
        if not self._given and self._take(self.lock, 0):
            self._given = True
            weakref.finalize(self, self._free, self.lock).atexit = False
        return self._given


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.capture_modes: list[Any] = []


class Event:
    def __init__(self, device: Device, timing: bool = False) -> None:
        event = check(driver.cuEventCreate(0 if timing else _NO_TIMING))
        self._handle, self._event = Handle(device, event, driver.cuEventDestroy), ctypes.c_void_p(int(event))
        self._record, self._hold_back = direct("cuEventRecord"), direct("cuStreamWaitEvent")

    def record(self, stream: int) -> None:
        must(self._record(self._event, ctypes.c_void_p(stream)))

    def hold_back(self, stream: int) -> None:
        """Make later work on `stream` wait for this event. The host does not wait."""
        must(self._hold_back(ctypes.c_void_p(stream), self._event, 0))

    def wait(self) -> None:
        check(driver.cuEventSynchronize(self._handle.value))

    def seconds_since(self, start: Event) -> float:
        return 1e-3 * float(check(driver.cuEventElapsedTime(start._handle.value, self._handle.value)))


class Device:
    """Use its methods inside `with device:`."""

    def __init__(self, ordinal: int, obtain: Callable[[Build], bytes]) -> None:
        self.ordinal, self._obtain = ordinal, obtain
        self._device = check(driver.cuDeviceGet(ordinal))
        self.name = name_of(ordinal)
        self.capability = capability_of(ordinal)
        self.float64_slowdown = float64_slowdown_of(ordinal)
        self.multiprocessors = _attribute(ordinal, "MULTIPROCESSOR_COUNT")
        self.shared_bytes = _attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.memory_bytes = int(check(driver.cuDeviceTotalMem(self._device)))
        self._context = int(check(driver.cuDevicePrimaryCtxRetain(self._device)))
        self._push = partial(direct("cuCtxPushCurrent"), ctypes.c_void_p(self._context))
        self._current, self._capturing = direct("cuCtxGetCurrent"), direct("cuStreamIsCapturing")
        self._exchange_mode, self._thread = direct("cuThreadExchangeStreamCaptureMode"), _PerThread()
        self._pop = partial(direct("cuCtxPopCurrent"), ctypes.byref(ctypes.c_void_p()))
        self._functions: dict[tuple[Kernel, Bounds], Any] = {}
        self._loading = threading.Lock()
        with self:
            self.table_stream, self.host_stream = self.new_stream(), self.new_stream()
            self.upload_stream, self.download_stream = self.new_stream(), self.new_stream()

    def __enter__(self) -> None:
        mode = Word(_RELAXED_CAPTURE)
        must(self._push())
        self._thread.capture_modes.append(mode)
        self._exchange_mode(mode)

    def __exit__(self, *exception: object) -> None:
        self._pop()
        self._exchange_mode(self._thread.capture_modes.pop())

    def is_current(self) -> bool:
        """Whether launches and events need no `with device:` on this thread."""
        self._current(context := Word())
        return bool(context[0] == self._context)

    def is_capturing(self, stream: int) -> bool:
        must(self._capturing(ctypes.c_void_p(stream), status := Word()))
        return bool(status[0])

    def _capture(self, stream: int) -> tuple[int, ctypes.c_void_p]:
        status, number, graph = Word(), Word(), Word()
        must(direct("cuStreamGetCaptureInfo")(ctypes.c_void_p(stream), status, number, graph, None, None))
        if not graph[0]:
            raise CudaError("the capture of this stream in a CUDA graph was spoilt by an earlier call")
        return number[0], ctypes.c_void_p(graph[0])

    def capture_id(self, stream: int) -> int:
        return self._capture(stream)[0]

    def watch_graph(self, stream: int) -> Callable[[], bool]:
        """Tells whether the graph that `stream` is captured in is gone, with its copies and their work."""
        graph, signal, watcher = self._capture(stream)[1], _Signal(), ctypes.c_void_p()
        create, retain = direct("cuUserObjectCreate"), direct("cuGraphRetainUserObject")
        must(create(ctypes.byref(watcher), signal.lock, signal.give, 1, _NO_DESTRUCTOR_SYNC))
        must(retain(graph, watcher, 1, _MOVE_REFERENCE))
        return signal.was_given

    def new_stream(self) -> int:
        """A stream for the life of the process, which does not wait for the default one."""
        return int(check(driver.cuStreamCreate(_NON_BLOCKING)))

    def new_event(self, timing: bool = False) -> Event:
        return Event(self, timing)

    def free_bytes(self) -> int:
        return int(check(driver.cuMemGetInfo())[0])

    def allocate(self, nbytes: int) -> Memory:
        """Keep its `owner` until the work that uses it is done: the driver does not promise to wait."""
        address = int(check(driver.cuMemAlloc(max(nbytes, 16))))
        return Memory(address, nbytes, Handle(self, address, driver.cuMemFree))

    def allocate_pinned(self, nbytes: int) -> Memory:
        address = int(check(driver.cuMemHostAlloc(nbytes, 0)))
        return Memory(address, nbytes, Handle(self, address, _free_pinned))

    def pin(self, memory: Memory) -> Callable[[], None]:
        """Let every GPU copy straight to and from this host memory, for as long as the result lives.

        Calling that waits for such copies, whoever queued them.
        """

        def release(address: int) -> None:  # it keeps `memory` until then
            driver.cuCtxSynchronize()
            driver.cuMemHostUnregister(memory.address)

        def wait(_handle: Handle) -> None:
            with self:
                self.wait_for_all_streams()

        with self:
            check(driver.cuMemHostRegister(memory.address, memory.nbytes, _PORTABLE))
        return partial(wait, Handle(self, memory.address, release))

    def copy_in(self, address: int, host_address: int, nbytes: int, stream: int) -> None:
        check(driver.cuMemcpyHtoDAsync(address, host_address, nbytes, stream))

    def copy_out(self, host_address: int, address: int, nbytes: int, stream: int) -> None:
        check(driver.cuMemcpyDtoHAsync(host_address, address, nbytes, stream))

    def copy_within(self, target: int, source: int, nbytes: int, stream: int) -> None:
        check(driver.cuMemcpyDtoDAsync(target, source, nbytes, stream))

    def wait(self, stream: int) -> None:
        check(driver.cuStreamSynchronize(stream))

    def wait_for_all_streams(self) -> None:
        check(driver.cuCtxSynchronize())

    def bind(
        self, kernel: Kernel, args: Any, bounds: Bounds, blocks: int, threads: int, shared: int
    ) -> KernelLaunch:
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
