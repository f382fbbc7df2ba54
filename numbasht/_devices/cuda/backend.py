"""The backend for a GPU. It orders a plan's calls across streams, and lets CUDA graphs capture them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from numpy.typing import NDArray

from numbasht._compiler import elements
from numbasht._compiler.binding import Kernel, Memory
from numbasht._compiler.cuda import Bounds
from numbasht._compiler.elements import Box, tiles_across
from numbasht._devices.base import Backend, Launch
from numbasht._devices.cuda import transfers
from numbasht._devices.cuda.devices import check_not_forked
from numbasht._devices.cuda.queued_work import Capture, QueuedWork, release_destroyed_graphs

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device

_TALL_BOX = 1 << 21


class Limits(NamedTuple):
    """These are the facts about a card that launch configurations depend on."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # One block may ask for this much.
    float64_slowdown: int  # It is 1 at the full rate, which is half of float32's.


def limits_of(device: Device) -> Limits:
    return Limits(device.capability, device.multiprocessors, device.shared_bytes, device.float64_slowdown)


class _Exclusive:
    """This context holds a backend's lock and its device, and orders `stream` after the earlier calls."""

    def __init__(self, backend: CudaBackend, stream: int) -> None:
        self._backend = backend
        self._stream = stream

    def __enter__(self) -> None:
        backend = self._backend
        backend.device.__enter__()
        try:
            backend.lock.acquire()
        except BaseException:
            backend.device.__exit__()
            raise
        try:
            backend.queued.begin_call(self._stream)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        backend = self._backend
        try:
            backend.queued.end_call(self._stream)
        finally:
            backend.lock.release()
            backend.device.__exit__()


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, device: Device, config: Any, single: bool = False) -> None:
        super().__init__(single)
        self.device = device
        self.config = config
        self.limits = limits_of(device)
        self.ordinal = device.ordinal
        self.batch_bytes = min(4 << 30, device.memory_bytes // 16)
        self.host_stream = device.host_stream
        self._capture: Capture | None = None  # It is set while the current call is being captured.
        self._captures: WeakValueDictionary[tuple[int, int], Capture] = WeakValueDictionary()
        with device:
            self.queued = QueuedWork(device)

    def exclusive(self, stream: int) -> AbstractContextManager[None]:
        check_not_forked()
        if stream and stream != self.host_stream:
            with self.device:
                if self.device.is_capturing(stream):
                    return self._captured(stream)
        return _Exclusive(self, stream)

    @contextmanager
    def _captured(self, stream: int) -> Iterator[None]:
        """Swap in the workspace of the graph being captured. No other call uses it, so it needs no event."""
        with self.device, self.lock:
            key = self.device.capture_id(stream), stream
            if (capture := self._captures.get(key)) is None:
                capture = self._captures[key] = Capture(self.device.watch_graph(stream))
            if capture is self._capture:  # This context is nested in another for the same capture.
                yield
                return
            usual = self._workspace, self.workspace_bytes, self.programs
            try:
                self._capture = capture
                self._workspace, self.workspace_bytes, self.programs = capture.workspace
                yield
            finally:
                capture.workspace = self._workspace, self.workspace_bytes, self.programs
                self._workspace, self.workspace_bytes, self.programs = usual
                self._capture = None

    def keep_for_graph(self, program: object) -> None:
        if self._capture:
            self._capture.kept.append(program)

    def fused(self, launches: list[Launch]) -> list[Launch]:
        return launches if self._capture else self.device.chained(launches)

    def start(self, launches: list[Launch], stream: int) -> bool:
        check_not_forked()
        device = self.device
        queued = self.queued
        if not device.is_current():
            with device:
                return self.start(launches, stream)
        if stream and device.is_capturing(stream):
            return False
        try:
            queued.begin_call(stream)
            for launch in launches:
                launch(stream)
        finally:
            queued.end_call(stream)
        return True

    def _refuse_capture(self) -> None:
        if self._capture:
            raise RuntimeError(
                "this call waits for the GPU, as `solve` and calls on host arrays do, so it cannot be "
                "captured in a CUDA graph"
            )

    def wait(self, stream: int) -> None:
        self._refuse_capture()
        self.device.wait(stream)

    def free_bytes(self) -> int:
        release_destroyed_graphs()
        return self.device.free_bytes()

    def allocate(self, nbytes: int) -> Memory:
        release_destroyed_graphs()
        return self.queued.allocate(nbytes)

    def _upload(self, array: NDArray[Any]) -> Memory:
        memory = self.table(array.nbytes)
        self.device.copy_in(memory.address, array.ctypes.data, array.nbytes, self.device.table_stream)
        self.fill_tables([])
        return memory

    def copy_in(self, memory: Memory, host_address: int, nbytes: int, stream: int) -> None:
        device = self.device
        if self._capture:  # The host's memory may be gone at a replay, so the graph keeps a copy on the GPU.
            self._capture.kept.append(constant := device.allocate(nbytes))
            transfers.to_device(device, constant.address, host_address, nbytes, device.table_stream)
            device.wait(device.table_stream)
            device.copy_within(memory.address, constant.address, nbytes, stream)
        else:
            transfers.to_device(device, memory.address, host_address, nbytes, stream)

    def copy_out(self, host_address: int, memory: Memory, nbytes: int, stream: int) -> None:
        self._refuse_capture()
        transfers.to_host(self.device, host_address, memory.address, nbytes, stream)

    def fill_tables(self, launches: list[Launch]) -> None:
        for launch in launches:
            launch(self.device.table_stream)
        self.device.wait(self.device.table_stream)

    def each(
        self,
        body: Callable[..., None],
        args: Any,
        box: tuple[int, int, int],
        *,
        slow: bool = False,
        transposing: bool = False,
        double: bool = False,
        nanoseconds: float = 2.0,
    ) -> Launch:
        # A block takes one tile. These are the base-2 logarithms of its numbers of columns and rows.
        if slow:
            tile = 5, 0
        elif box[1] == 1:
            tile = 8, 0
        elif transposing:
            tile = 2, 6
        elif box[0] * box[1] * box[2] >= _TALL_BOX and box[1] >= 64:
            tile = 4, 6  # Several rows for each thread save index arithmetic, if there are threads to spare.
        else:
            tile = 4, 4
        tiled = Box(*box, *tile)
        threads = 32 if slow else 256
        across, down = tiles_across(tiled)
        kernel = Kernel(elements.each_on_gpu, (body,), self.single and not double)
        return self.device.bind(kernel, (tiled, args), Bounds(256, 1), across * down * box[2], threads, 0)
