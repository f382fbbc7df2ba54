"""The interface that both kinds of device give to the stages of a transform: memory, copies and launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from numbasht._compiler.binding import Kernel, Memory, Parameter
from numbasht._threads import new_lock

_SINGLE_DTYPES = {"f": np.float32, "c": np.complex64}


class Launch(Protocol):
    """A launch is a kernel with its arguments bound. Calling it queues the kernel on a stream.

    On the CPU the stream is ignored, and the kernel has finished when the call returns.
    """

    name: str

    def __call__(self, stream: int) -> None: ...


class Backend(ABC):
    """A backend holds what one plan has on one device: its tables, its workspace and its bound launches.

    Tables are constant, and live as long as the plan. The workspace is the buffers between stages, which
    every call overwrites. So a call must use these methods inside `exclusive`, or else through `start`.
    """

    name: str
    ordinal: int | None  # This is the GPU's number, or None for the CPU.
    config: Any  # The planner chose it, and only the stages read it.
    batch_bytes: int  # A batch that needs more workspace than this goes in chunks.
    host_stream: int  # Calls on host arrays are queued on this stream.

    def __init__(self, single: bool) -> None:
        self.single = single
        self.real_bytes = 4 if single else 8
        self.complex_bytes = 2 * self.real_bytes
        self.table_bytes = 0
        self.workspace_bytes = 0
        self._workspace: dict[str, Memory] = {}
        # Bound launches hold the workspace's addresses, so they are dropped whenever a buffer is.
        self.programs: dict[Hashable, Any] = {}
        self.lock = new_lock()
        # `lock` lets its holder in again, so this one detects a signal handler that interrupts a call.
        self.running = new_lock(reentrant=False)

    @property
    def is_cpu(self) -> bool:
        return self.ordinal is None

    @property
    def nbytes(self) -> int:
        return self.table_bytes + self.workspace_bytes

    def workspace(self, name: str, nbytes: int) -> Memory:
        """Return the buffer of that name, grown if need be. Its contents last only as long as `exclusive`."""
        if name in self._workspace and self._workspace[name].nbytes < nbytes:
            self.workspace_bytes -= self._workspace.pop(name).nbytes
            self.programs.clear()
        if name not in self._workspace:
            self._workspace[name] = self.allocate(nbytes)
            self.workspace_bytes += nbytes
        return self._workspace[name]

    def release_workspace(self) -> None:
        self._workspace.clear()
        self.workspace_bytes = 0
        self.programs.clear()

    def table(self, nbytes: int) -> Memory:
        """Allocate a table for a kernel to fill."""
        memory = self.allocate(nbytes)
        self.table_bytes += nbytes
        return memory

    def upload(self, array: NDArray[Any], double: bool = False) -> Memory:
        """Return a table with these contents, in the backend's precision unless it must stay `double`."""
        dtype = _SINGLE_DTYPES.get(array.dtype.kind) if self.single and not double else None
        return self._upload(np.ascontiguousarray(array, dtype))

    def kernel(self, factory: Callable[..., Callable[..., None]], *constants: Any) -> Kernel:
        return Kernel(factory, constants, self.single)

    def select(self, *, cpu: ModuleType, cuda: ModuleType) -> ModuleType:
        """Return whichever of a stage's two modules holds the kernels for this device."""
        return cpu if self.is_cpu else cuda

    def first_touch(self, target: Memory | Parameter, nbytes: int) -> list[Launch]:
        """Return launches that make `target` quicker to write. They may overwrite what it holds."""
        return []

    def fused(self, launches: list[Launch]) -> list[Launch]:
        """Return the same work as fewer launches, if that makes it quicker to start."""
        return launches

    def start(self, launches: list[Launch], stream: int) -> bool:
        """Queue the launches on `stream`, with less overhead than `exclusive`. The caller must hold `lock`.

        Return False, having done nothing, if this stream needs `exclusive` after all.
        """
        for launch in launches:
            launch(stream)
        return True

    def keep_for_graph(self, program: object) -> None:  # noqa: B027
        """If the current call is being captured in a CUDA graph, keep `program` alive as long as that."""

    @abstractmethod
    def exclusive(self, stream: int) -> AbstractContextManager[Any]:
        """Return a context that has sole use of the workspace, for work on `stream`.

        The device runs that work after all the work that was queued in earlier such contexts.
        """

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def _upload(self, array: NDArray[Any]) -> Memory: ...

    @abstractmethod
    def copy_in(self, memory: Memory, host_address: int, nbytes: int, stream: int) -> None:
        """Queue a copy from the host, whose memory may be dropped as soon as this returns."""

    @abstractmethod
    def copy_out(self, host_address: int, memory: Memory, nbytes: int, stream: int) -> None:
        """Copy to the host what `stream` has written, and wait for it."""

    @abstractmethod
    def fill_tables(self, launches: list[Launch]) -> None:
        """Run launches that write tables, and wait for them."""

    @abstractmethod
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
        """Return a launch that calls `body(args, column, row, layer)` at every point of a box.

        A `slow` body has a long loop of its own. A `transposing` one uses an array in which successive rows,
        not columns, are adjacent. A `double` one keeps double precision on a backend for single.
        `nanoseconds` is a CPU thread's time for one point, from which the number of threads is chosen.
        """
