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
from numbasht._backends.base import Backend, Launch, LineFfts
from numbasht._backends.cpu import points
from numbasht._backends.cpu.fft_tables import BundleTable
from numbasht._backends.cpu.memory import free_host_bytes
from numbasht._backends.cpu.teams import Job, Tasks
from numbasht._geometry.rings import Integers
from numbasht._tables.pairs import Tiling
from numbasht._tables.passes import fft_size
from numbasht._tables.working_rings import Costs
from numbasht.kernels import packing
from numbasht.kernels.binding import Kernel, Memory, Parameter
from numbasht.kernels.cpu import elements, legendre, pages, ring_change, rings, rotation, sweeps
from numbasht.kernels.elements import Box, tiles_across
from numbasht.kernels.modes import ModeRows
from numbasht.kernels.pixels import Pixels
from numbasht.kernels.points import Interpolation
from numbasht.kernels.records import Legendre, Sweeps
from numbasht.kernels.ring_change import RingChange, order_tiles
from numbasht.kernels.rotation import QuarterTurn
from numbasht.kernels.simd import host_registers
from numbasht.kernels.sorting import Pass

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


def _most_threads() -> int:
    """That a job bound now may ever use."""
    return max(os.cpu_count() or 1, _threads.num_threads())


class CpuBackend(Backend):
    name, ordinal, group_size = "cpu", None, legendre.GROUP_SIZE
    batch_bytes, host_stream = 32 << 20, 0  # a chunk that stays in the last cache
    change_costs = Costs(ring_change.PAIRS, 1.2, 30.0, 1e7)
    config: CpuConfig
    digits = points.DIGITS

    def __init__(self, config: CpuConfig, single: bool = False) -> None:
        super().__init__(single)
        self.config, self._lanes = config, config.vector_lanes * 8 // self.real_bytes
        self._roots: dict[int, sweeps.Roots] = {}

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
            Kernel(elements.each, (body,), self.single and not double),
            (tiled, args),
            across * down * box[2],
            nanoseconds,
        )

    def tiling(self, adjoint: bool) -> Tiling:
        if self.single:  # in more than 12 steps, a value could grow from too small for a float32 to matter
            return Tiling(legendre.PAIRS, legendre.PAIRS, 4, 1, 12, by_differences=True)
        return Tiling(legendre.PAIRS, legendre.PAIRS, 1, 1, legendre.STEPS)

    def slabs(self, groups: int, pairs: int, channels: int) -> int:
        return 1

    def scratch_bytes(self, groups: int, channels: int, spin: int, longest_line: int) -> int:
        size = fft_size(longest_line // 4 if longest_line % 4 == 0 else longest_line)
        return 8 * self.complex_bytes * size * _most_threads()

    def pack(self, args: Sweeps, layout: packing.Layout, adjoint: bool, swept: bool) -> list[Launch]:
        box = (
            args.groups.total * self.group_size,
            -(-args.L // packing.RUN),
            args.channels // args.groups.spins.signs,
        )
        copy = self.each(
            packing.unpack if adjoint else packing.pack, packing.Packing(args, layout), box, slow=True
        )
        launches = [copy, self.sweeps(args, adjoint)] if swept else [copy]
        return launches[::-1] if adjoint else launches

    def sweeps(self, args: Sweeps, adjoint: bool) -> Launch:
        if args.L not in self._roots:
            tables, top, half = sweeps.root_tables(args.L)
            self._roots[args.L] = sweeps.Roots._make([*map(self.upload, tables), top, half])
        nanoseconds = args.groups.steps * args.channels * (100.0 + 10.0 * args.groups.spins.largest)
        kernel, tasks = self.kernel(sweeps.sweeps, adjoint), args.groups.total * args.channels
        return Tasks(kernel, (args, self._roots[args.L]), tasks, nanoseconds)

    def legendre(self, args: Legendre, adjoint: bool) -> Launch:
        kernel = self.kernel(
            legendre.legendre,
            adjoint,
            self._lanes,
            self.config.vector_registers,
            self.single,
        )
        nanoseconds = 0.7 * args.groups.steps * args.pairs.total * args.channels
        return Tasks(kernel, args, args.groups.total * args.channels, nanoseconds)

    def change_rings(self, args: RingChange) -> Launch:
        kernel = self.kernel(ring_change.change_rings, self._lanes, self.config.vector_registers)
        tasks = 2 * order_tiles(args.highest_order, ring_change.ORDERS) * args.channels
        return Tasks(kernel, args, tasks, 100.0 * args.matrix.entries * tasks)

    def line_ffts(self, lines: Integers) -> LineFfts:
        table = BundleTable(lines)
        tables = [
            self.upload(part)
            for part in (lines, table.bundles, table.passes, table.constants, table.positions)
        ]
        count, capacity, points = len(table.bundles), table.capacity, table.points

        def launches(mode_rows: ModeRows, pixels: Pixels, maps: int, adjoint: bool) -> list[Launch]:
            threads = min(count * maps, _most_threads())
            scratch = self.workspace("fft", 8 * self.complex_bytes * capacity * threads)
            args = rings.RingFfts._make([*tables, mode_rows, pixels, *3 * [scratch], capacity, maps])
            return [
                Tasks(
                    self.kernel(rings.ring_ffts, adjoint), args, count * maps, 12.0 * points * maps, threads
                )
            ]

        return launches

    def first_touch(self, target: Memory | Parameter, nbytes: int) -> list[Launch]:
        if nbytes < _WORTH_TOUCHING:
            return []
        args = pages.Pages._make([target, target, nbytes])
        return [Tasks(Kernel(pages.touch), args, nbytes // pages.HUGE_PAGE + 2, 0.1 * nbytes)]

    def fused(self, launches: list[Launch]) -> list[Launch]:
        runs = groupby(launches, lambda launch: isinstance(launch, Tasks))
        return [
            launch
            for are_tasks, run in runs
            for launch in ([Job(cast(list[Tasks], list(run)))] if are_tasks else run)
        ]

    def sorting_pass(self, args: Pass) -> list[Launch]:
        return points.sorting_pass(self, args)

    def interpolation(self, args: Interpolation, maps: int, adjoint: bool) -> list[Launch]:
        return points.interpolation(self, args, maps, adjoint)

    def quarter_turn(self, args: QuarterTurn) -> Launch:
        L, config = args.source.L, self.config
        kernel = self.kernel(rotation.quarter_turn, self._lanes, config.vector_registers, self.single)
        nanoseconds = args.channels * L * L * (5.0 + 0.12 * L / self._lanes)
        return Tasks(kernel, args, L * args.channels, nanoseconds)
