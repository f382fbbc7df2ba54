"""A GPU, through the CUDA driver: its limits, memory, streams and launches.

Everything happens in the device's primary context, the one that CuPy, PyTorch and JAX use too. It is
retained once and never reset, and the thread's current context is put back after each use.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from numbasht.kernels.binding import Arguments, Build, Kernel, Memory
from numbasht.kernels.cuda.compiler import Bounds, build

_NON_BLOCKING, _NO_TIMING, _PORTABLE = 1, 2, 1
_ABI_VERSION, _LEGACY_STREAM = 12000, 1


class CudaError(RuntimeError):
    pass


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0]:
        error = MemoryError if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else CudaError
        raise error(f"the CUDA driver reported {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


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


class _Handle:
    """Releases a driver object when collected, but not at exit or in a forked child: it is gone by then."""

    def __init__(self, device: Device, value: Any, release: Callable[[Any], Any]) -> None:
        self.value = value
        weakref.finalize(self, self._release, device, value, release, os.getpid()).atexit = False

    @staticmethod
    def _release(device: Device, value: Any, release: Callable[[Any], Any], process: int) -> None:
        if os.getpid() == process:
            with device:
                release(value)


def _free_pinned(address: int) -> None:
    """Pinned buffers are kept, unless a copy is interrupted, so this can afford to wait for everything."""
    driver.cuCtxSynchronize()
    driver.cuMemFreeHost(address)


@cache
def _direct(name: str) -> Any:
    """A function of the driver that takes only ctypes objects. The bindings' conversions double its cost."""
    address = check(driver.cuGetProcAddress(name.encode(), _ABI_VERSION, _LEGACY_STREAM))[0]
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


class _LaunchShape(ctypes.Structure):
    """CUlaunchConfig, with no attributes."""

    _fields_ = ("sizes", ctypes.c_uint * 7), ("stream", ctypes.c_void_p), ("attributes", ctypes.c_void_p * 2)


class Event:
    def __init__(self, device: Device, timing: bool = False) -> None:
        event = check(driver.cuEventCreate(0 if timing else _NO_TIMING))
        self._handle = _Handle(device, event, driver.cuEventDestroy)

    def record(self, stream: int) -> None:
        check(driver.cuEventRecord(self._handle.value, stream))

    def hold_back(self, stream: int) -> None:
        """Make later work on `stream` wait for this event. The host does not wait."""
        check(driver.cuStreamWaitEvent(stream, self._handle.value, 0))

    def wait(self) -> None:
        check(driver.cuEventSynchronize(self._handle.value))

    def seconds_since(self, start: Event) -> float:
        return 1e-3 * float(check(driver.cuEventElapsedTime(start._handle.value, self._handle.value)))


class KernelLaunch:
    """A kernel with its arguments bound once. Calling it with a stream enqueues it."""

    def __init__(
        self, kernel: Kernel, function: Any, args: Any, blocks: int, threads: int, shared: int
    ) -> None:
        self.name, self._function, self._arguments = kernel.name, function, Arguments(args, kernel.single)
        words = range(
            self._arguments.address, self._arguments.address + ctypes.sizeof(self._arguments.words), 8
        )
        self._pointers = (ctypes.c_void_p * len(words))(*words)
        self._shape = _LaunchShape((blocks, 1, 1, threads, 1, 1, shared))
        operands = ctypes.byref(self._shape), ctypes.c_void_p(int(function)), self._pointers, None
        self._enqueue = partial(_direct("cuLaunchKernelEx"), *operands)

    def __call__(self, stream: int) -> None:
        self._arguments.read_parameters()
        self._shape.stream = stream
        if status := self._enqueue():
            check((driver.CUresult(status),))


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
        self._context = check(driver.cuDevicePrimaryCtxRetain(self._device))
        self._push = partial(_direct("cuCtxPushCurrent"), ctypes.c_void_p(int(self._context)))
        self._pop = partial(_direct("cuCtxPopCurrent"), ctypes.byref(ctypes.c_void_p()))
        self._functions: dict[tuple[Kernel, Bounds], Any] = {}
        self._loading = threading.Lock()
        with self:
            self.table_stream, self.host_stream = self.new_stream(), self.new_stream()
            self.upload_stream, self.download_stream = self.new_stream(), self.new_stream()

    def __enter__(self) -> None:
        if status := self._push():
            check((driver.CUresult(status),))

    def __exit__(self, *exception: object) -> None:
        self._pop()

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
        return Memory(address, nbytes, _Handle(self, address, driver.cuMemFree))

    def allocate_pinned(self, nbytes: int) -> Memory:
        address = int(check(driver.cuMemHostAlloc(nbytes, 0)))
        return Memory(address, nbytes, _Handle(self, address, _free_pinned))

    def pin(self, memory: Memory) -> Callable[[], None]:
        """Let every GPU copy straight to and from this host memory, for as long as the result lives.

        Calling that waits for such copies, whoever queued them.
        """

        def release(address: int) -> None:  # it keeps `memory` until then
            driver.cuCtxSynchronize()
            driver.cuMemHostUnregister(memory.address)

        def wait(_handle: _Handle) -> None:
            with self:
                self.wait_for_all_streams()

        with self:
            check(driver.cuMemHostRegister(memory.address, memory.nbytes, _PORTABLE))
        return partial(wait, _Handle(self, memory.address, release))

    def copy_in(self, address: int, host_address: int, nbytes: int, stream: int) -> None:
        check(driver.cuMemcpyHtoDAsync(address, host_address, nbytes, stream))

    def copy_out(self, host_address: int, address: int, nbytes: int, stream: int) -> None:
        check(driver.cuMemcpyDtoHAsync(host_address, address, nbytes, stream))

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
