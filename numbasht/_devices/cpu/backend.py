"""The backend for the CPU. Its memory is NumPy's, and its launches are tasks for a team of threads."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from numbasht import _threads
from numbasht._compiler import elements
from numbasht._compiler.binding import Kernel, Memory, Parameter
from numbasht._compiler.elements import Box, tiles_across
from numbasht._compiler.simd import host_registers
from numbasht._devices.base import Backend, Launch
from numbasht._devices.cpu.native import HUGE_PAGE, Pages, touch
from numbasht._devices.cpu.teams import Job, Tasks
from numbasht._host_limits import free_host_bytes

_ALIGNMENT = 64
_WORTH_TOUCHING = 4 << 20  # NumPy asks for huge pages for arrays of this many bytes or more.


@dataclass(frozen=True)
class CpuConfig:
    """A config may be printed, or passed to another plan. Its fields may change in any release."""

    vector_lanes: int
    vector_registers: int


def default_config() -> CpuConfig:
    return CpuConfig(*host_registers())


def check_config(config: CpuConfig) -> None:
    """Refuse any shape of vector that does not divide the tiles of the Legendre product."""
    lanes = config.vector_lanes
    registers = config.vector_registers
    if not (type(lanes) is type(registers) is int and lanes in (2, 4, 8) and registers in (16, 32)):
        raise ValueError(f"config must have 2, 4 or 8 lanes and 16 or 32 registers; got {config}")


def most_threads() -> int:
    """Return the most threads that a launch bound now may ever use, for sizing its scratch memory."""
    return max(os.cpu_count() or 1, _threads.num_threads())


class CpuBackend(Backend):
    name = "cpu"
    ordinal = None
    batch_bytes = 32 << 20  # A chunk of this size stays in the last level of cache.
    host_stream = 0
    config: CpuConfig

    def __init__(self, config: CpuConfig, single: bool = False) -> None:
        super().__init__(single)
        self.config = config
        self.lanes = config.vector_lanes * 8 // self.real_bytes  # A register holds this many real numbers.

    def exclusive(self, stream: int) -> AbstractContextManager[Any]:
        return self.lock

    def free_bytes(self) -> int:
        return free_host_bytes()

    def allocate(self, nbytes: int) -> Memory:
        block = np.empty(nbytes + _ALIGNMENT, np.uint8)
        return Memory(-(-block.ctypes.data // _ALIGNMENT) * _ALIGNMENT, nbytes, block)

    def _upload(self, array: NDArray[Any]) -> Memory:
        self.table_bytes += array.nbytes
        return Memory(array.ctypes.data, array.nbytes, array)

    def copy_in(self, memory: Memory, host_address: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(memory.address, host_address, nbytes)

    def copy_out(self, host_address: int, memory: Memory, nbytes: int, stream: int) -> None:
        ctypes.memmove(host_address, memory.address, nbytes)

    def fill_tables(self, launches: list[Launch]) -> None:
        for launch in launches:
            launch(0)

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
        # A task is one tile. These are the base-2 logarithms of its numbers of columns and rows.
        if slow:
            tile = 4, 0
        elif box[1] == 1:
            tile = 12, 0
        elif transposing:
            tile = 4, 6
        else:
            tile = 7, 4
        tiled = Box(*box, *tile)
        across, down = tiles_across(tiled)
        total_nanoseconds = box[0] * box[1] * box[2] * (2000.0 if slow else nanoseconds)
        kernel = Kernel(elements.each_on_cpu, (body,), self.single and not double)
        return Tasks(kernel, (tiled, args), across * down * box[2], total_nanoseconds)

    def first_touch(self, target: Memory | Parameter, nbytes: int) -> list[Launch]:
        if nbytes < _WORTH_TOUCHING:
            return []
        args = Pages._make([target, target, nbytes])
        return [Tasks(Kernel(touch), args, nbytes // HUGE_PAGE + 2, 0.1 * nbytes)]

    def fused(self, launches: list[Launch]) -> list[Launch]:
        fused: list[Launch] = []
        for are_tasks, group in groupby(launches, lambda launch: isinstance(launch, Tasks)):
            neighbours = list(group)
            fused += [Job(cast(list[Tasks], neighbours))] if are_tasks else neighbours
        return fused
