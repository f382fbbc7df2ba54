"""The CPU backend: compiled tasks shared over a pool of threads."""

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
from numbasht._host_memory import free_host_bytes

_ALIGNMENT = 64
_WORTH_TOUCHING = 4 << 20  # bytes, from which NumPy asks for huge pages


@dataclass(frozen=True)
class CpuConfig:
    """Opaque: print it, or pass it to another plan. Its fields may change in any release."""

    vector_lanes: int
    vector_registers: int


def default_config() -> CpuConfig:
    return CpuConfig(*host_registers())


def check_config(config: CpuConfig) -> None:
    """Other shapes do not divide the Legendre product's tiles."""
    lanes, registers = config.vector_lanes, config.vector_registers
    if not (type(lanes) is type(registers) is int and lanes in (2, 4, 8) and registers in (16, 32)):
        raise ValueError(f"config must have 2, 4 or 8 lanes and 16 or 32 registers; got {config}")


def most_threads() -> int:
    """That a job bound now may ever use."""
    return max(os.cpu_count() or 1, _threads.num_threads())


class CpuBackend(Backend):
    name = "cpu"
    ordinal = None
    batch_bytes, host_stream = 32 << 20, 0  # a chunk that stays in the last cache
    config: CpuConfig

    def __init__(self, config: CpuConfig, single: bool = False) -> None:
        super().__init__(single)
        self.config = config
        self.lanes = config.vector_lanes * 8 // self.real_bytes  # real numbers in a vector register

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

    def start_copy_out(self, host_address: int, memory: Memory, nbytes: int, stream: int) -> None:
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
    ) -> Launch:
        tiled = Box(
            *box, *((4, 0) if slow else (12, 0) if box[1] == 1 else (4, 6) if transposing else (7, 4))
        )
        across, down = tiles_across(tiled)
        nanoseconds = box[0] * box[1] * box[2] * (2000.0 if slow else 2.0)
        return Tasks(
            Kernel(elements.each_on_cpu, (body,), self.single and not double),
            (tiled, args),
            across * down * box[2],
            nanoseconds,
        )

    def first_touch(self, target: Memory | Parameter, nbytes: int) -> list[Launch]:
        if nbytes < _WORTH_TOUCHING:
            return []
        args = Pages._make([target, target, nbytes])
        return [Tasks(Kernel(touch), args, nbytes // HUGE_PAGE + 2, 0.1 * nbytes)]

    def fused(self, launches: list[Launch]) -> list[Launch]:
        runs = groupby(launches, lambda launch: isinstance(launch, Tasks))
        return [
            launch
            for are_tasks, run in runs
            for launch in ([Job(cast(list[Tasks], list(run)))] if are_tasks else run)
        ]
