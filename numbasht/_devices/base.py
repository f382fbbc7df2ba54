"""What every device provides to the stages: memory, copies, and launches of element kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from numbasht._compiler.binding import Kernel, Memory, Parameter
from numbasht._devices.recycling import Pin
from numbasht._threads import new_lock


class Launch(Protocol):
    """A launch with its arguments bound."""

    name: str

    def __call__(self, stream: int) -> None: ...


class Backend(ABC):
    """One plan's share of a device. Its methods are for use inside `exclusive`, but for `start`."""

    name: str
    ordinal: int | None
    config: Any  # the planner's choices, which only the stages read
    batch_bytes: int  # of workspace, beyond which a batch goes in chunks
    host_stream: int  # for work on host arrays
    pin: Pin | None = None  # makes host memory quicker to copy, while its result lives

    def __init__(self, single: bool) -> None:
        self.single, self.real_bytes, self.complex_bytes = (True, 4, 8) if single else (False, 8, 16)
        self.table_bytes = self.workspace_bytes = 0
        self.programs: dict[Hashable, Any] = {}  # bound launches, dropped when their workspace is retired
        self._workspace: dict[str, Memory] = {}
        self.lock, self.running = new_lock(), new_lock(reentrant=False)

    @property
    def nbytes(self) -> int:
        return self.table_bytes + self.workspace_bytes

    def workspace(self, name: str, nbytes: int) -> Memory:
        """The buffer of that name, grown if need be. Its contents last only as long as `exclusive`."""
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
        memory = self.allocate(nbytes)
        self.table_bytes += nbytes
        return memory

    def upload(self, array: NDArray[Any], double: bool = False) -> Memory:
        """A table with these contents, in the backend's precision unless it must stay `double`."""
        narrow = self.single and not double and {"f": np.float32, "c": np.complex64}.get(array.dtype.kind)
        return self._upload(np.ascontiguousarray(array, narrow or None))

    def kernel(self, factory: Callable[..., Callable[..., None]], *constants: Any) -> Kernel:
        return Kernel(factory, constants, self.single)

    def select(self, *, cpu: ModuleType, cuda: ModuleType) -> ModuleType:
        """Return whichever of a stage's two modules holds the kernels for this device."""
        return cpu if self.ordinal is None else cuda

    def first_touch(self, target: Memory | Parameter, nbytes: int) -> list[Launch]:
        """Launches that make a result quicker to write, and may spoil what it holds."""
        return []

    def fused(self, launches: list[Launch]) -> list[Launch]:
        """The same work, in fewer launches if that makes it quicker to start."""
        return launches

    def start(self, launches: list[Launch], stream: int) -> bool:
        """A whole turn, for a holder of `lock`. False if it would need `exclusive`, and nothing was done."""
        for launch in launches:
            launch(stream)
        return True

    def keep_for_graph(self, program: object) -> None:  # noqa: B027
        """If this turn is being captured, for as long as its graph lives."""

    @abstractmethod
    def exclusive(self, stream: int) -> AbstractContextManager[Any]:
        """Sole use of the workspace, for work on `stream`, after all the work of earlier holders."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def _upload(self, array: NDArray[Any]) -> Memory: ...

    @abstractmethod
    def copy_in(self, memory: Memory, host_address: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def start_copy_out(self, host_address: int, memory: Memory, nbytes: int, stream: int) -> Any:
        """An event that follows the copy, or None if it is complete."""

    def copy_out(self, host_address: int, memory: Memory, nbytes: int, stream: int) -> None:
        if under_way := self.start_copy_out(host_address, memory, nbytes, stream):
            under_way.wait()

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
    ) -> Launch:
        """`body(args, column, row, layer)` over a box.

        A `slow` body has a long loop of its own. A `transposing` one uses an array whose rows are adjacent.
        A `double` one keeps that precision on a backend for single.
        """
