"""What a device must provide: memory, element kernels, and the three stages that it runs its own way."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import NDArray

from numbasht._grids import Integers
from numbasht._planner import Config
from numbasht._tables.pairs import Tiling
from numbasht.kernels.binding import Memory, Port
from numbasht.kernels.euler import QuarterTurn
from numbasht.kernels.modes import Pixels, Spectra
from numbasht.kernels.records import Legendre, Sweeps


class Step(Protocol):
    """A launch with its arguments bound."""

    name: str

    def __call__(self, stream: int) -> None: ...


# (spectra, pixels, maps, adjoint) -> the steps that transform a table of lines
LineFfts = Callable[[Spectra, Pixels, int, bool], list[Step]]


class Backend(ABC):
    """One plan's share of a device. All its methods but `turn` are for use inside a turn."""

    name: str
    ordinal: int | None
    group_size: int
    config: Config
    batch_bytes: int  # of workspace, beyond which a batch goes in chunks
    host_stream: int  # for work on host arrays

    def __init__(self) -> None:
        self.table_bytes, self.running = 0, False
        self.programs: dict[Hashable, Any] = {}  # bound steps, dropped when their workspace is retired
        self._workspace: dict[str, Memory] = {}
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return self.table_bytes + sum(memory.nbytes for memory in list(self._workspace.values()))

    def workspace(self, name: str, nbytes: int) -> Memory:
        """The buffer of that name, grown if need be. Its contents last only for one turn."""
        if name in self._workspace and self._workspace[name].nbytes < nbytes:
            del self._workspace[name]
            self.programs.clear()
        if name not in self._workspace:
            self._workspace[name] = self.allocate(nbytes)
        return self._workspace[name]

    @property
    def workspace_bytes(self) -> int:
        return self.nbytes - self.table_bytes

    def release_workspace(self) -> None:
        self._workspace.clear()
        self.programs.clear()

    def table(self, nbytes: int) -> Memory:
        memory = self.allocate(nbytes)
        self.table_bytes += nbytes
        return memory

    def first_touch(self, target: Memory | Port, nbytes: int) -> list[Step]:
        """Steps that make a result quicker to write, and may spoil what it holds."""
        return []

    def fused(self, steps: list[Step]) -> list[Step]:
        """The same work, in fewer steps if that makes it quicker to start."""
        return steps

    @abstractmethod
    def turn(self, stream: int) -> AbstractContextManager[Any]:
        """Sole use of the workspace, for work on `stream`, after all the work of earlier turns."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Memory:
        """A table with these contents."""

    @abstractmethod
    def copy_in(self, memory: Memory, host_address: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def copy_out(self, host_address: int, memory: Memory, nbytes: int, stream: int) -> None:
        """Returns when the copy is complete."""

    @abstractmethod
    def fill_tables(self, steps: list[Step]) -> None:
        """Run steps that write tables, and wait for them."""

    @abstractmethod
    def each(
        self,
        body: Callable[..., None],
        args: Any,
        box: tuple[int, int, int],
        *,
        slow: bool = False,
        transposing: bool = False,
    ) -> Step:
        """`body(args, column, row, layer)` over a box.

        A `slow` body has a long loop of its own. A `transposing` one uses an array whose rows are adjacent.
        """

    @abstractmethod
    def tiling(self, adjoint: bool) -> Tiling: ...

    @abstractmethod
    def slabs(self, groups: int, pairs: int, channels: int) -> int:
        """How many partial sums the adjoint Legendre product leaves for the sweeps to add up."""

    @abstractmethod
    def scratch_bytes(self, groups: int, channels: int, spin: int, longest_line: int) -> int:
        """About what `sweeps` and `line_ffts` add to the workspace."""

    @abstractmethod
    def sweeps(self, args: Sweeps, adjoint: bool) -> Step: ...

    @abstractmethod
    def legendre(self, args: Legendre, adjoint: bool) -> Step: ...

    @abstractmethod
    def line_ffts(self, lines: Integers) -> LineFfts: ...

    @abstractmethod
    def quarter_turn(self, args: QuarterTurn) -> Step: ...
