"""The CPU backend: compiled tasks shared over a pool of threads, and `scipy.fft` for the rings."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from numbasht import _threads
from numbasht._backends.base import Backend, LineFfts, Step
from numbasht._grids import Integers
from numbasht._planner import CpuConfig
from numbasht._tables.lines import column
from numbasht._tables.pairs import Tiling
from numbasht.kernels.binding import Arguments, Kernel, Memory
from numbasht.kernels.cpu import elements, legendre, rings, rotation, sweeps
from numbasht.kernels.cpu.compiler import compiled
from numbasht.kernels.cpu.simd import host_registers
from numbasht.kernels.elements import Box, tiles_across
from numbasht.kernels.euler import QuarterTurn
from numbasht.kernels.modes import Pixels, Spectra
from numbasht.kernels.records import Legendre, Sweeps

_ALIGNMENT = 64
_THREAD_WORTH = 60_000  # nanoseconds of work that pay for waking one more thread
_BATCH_POINTS = 1 << 15  # complex numbers that go through a thread's FFT buffer at once: half of a 1 MB L2

_backends: weakref.WeakSet[CpuBackend] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """A thread that was in a transform does not exist in the child, and would hold its lock for ever."""
    for backend in _backends:
        backend._lock = RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


def default_config() -> CpuConfig:
    return CpuConfig(*host_registers())


def free_host_bytes() -> int:
    """What can be allocated without swapping, within a container's limit too, as far as the system says."""
    found = []
    with suppress(OSError, ValueError, IndexError):
        found.append(1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    with suppress(OSError, ValueError):
        found.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(OSError, ValueError, AttributeError):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(found, default=2**62)


def _threads_for(nanoseconds: float, tasks: int) -> int:
    wanted = min(int(nanoseconds // _THREAD_WORTH), tasks)
    return 1 if wanted < 2 else min(wanted, _threads.num_threads())


class Tasks:
    """A kernel's tasks, which threads claim in turn. Each has its own outputs, so the order is immaterial."""

    def __init__(self, kernel: Kernel, args: Any, count: int, nanoseconds: float) -> None:
        self.name, self._function, self._arguments = kernel.name, compiled(kernel, args), Arguments(args)
        self._count, self._nanoseconds = count, nanoseconds

    def __call__(self, stream: int) -> None:
        self._arguments.read_ports()
        counter, count = ctypes.c_int64(0), self._count
        work = partial(self._function, self._arguments.address, ctypes.addressof(counter), count)
        threads = _threads_for(self._nanoseconds, count)
        if self._nanoseconds < 1e7 and threads == 1:
            work(count)
            return
        # This thread comes back to Python about every 50 ms, where Ctrl-C can reach it.
        budget = max(1, int(count * min(1.0, 5e7 / self._nanoseconds)))
        with _threads.helpers(partial(work, count), threads - 1, partial(setattr, counter, "value", count)):
            while counter.value < count:
                work(budget)


class _FftBatch(NamedTuple):
    place: list[Any]  # a `rings.Batch` without its buffer
    runs: list[tuple[int, int, int]]  # start and end in the buffer, and the length of the lines there


def _fft_batches(lengths: list[int], maps: int, points: int) -> Iterator[_FftBatch]:
    line = 0
    while line < len(lengths):
        together = max(1, min(maps, points // lengths[line]))
        end, total = line + 1, lengths[line]
        while end < len(lengths) and (total + lengths[end]) * maps <= points:
            end, total = end + 1, total + lengths[end]
        for first_map in range(0, maps, together):
            count, runs, at = min(together, maps - first_map), [], 0
            for length, repeats in zip(
                *np.unique(-np.array(lengths[line:end]), return_counts=True), strict=True
            ):
                runs.append((at, at := at - int(length * repeats) * count, -int(length)))
            yield _FftBatch([line, end - line, first_map, count], runs)
        line = end


class RingFfts:
    def __init__(self, args: rings.RingCopies, lengths: list[int], maps: int, adjoint: bool) -> None:
        self.name = "ring_ffts_adjoint" if adjoint else "ring_ffts"
        copies = (
            (rings.read_pixels, rings.unfold_modes) if adjoint else (rings.fold_modes, rings.write_pixels)
        )
        both = rings.Batch(None, 0, 0, 0, 0), args
        self._before, self._after = (compiled(Kernel(rings.ring_copies, (copy,)), both) for copy in copies)
        self._fft = scipy.fft.fft if adjoint else partial(scipy.fft.ifft, norm="forward")
        self._arguments = Arguments(both)
        self._batches = list(_fft_batches(lengths, maps, _BATCH_POINTS))
        self._points = max(batch.runs[-1][1] for batch in self._batches)
        self._nanoseconds = 8.0 * sum(lengths) * maps

    def _work(self, batches: Iterator[_FftBatch]) -> None:
        bins = np.empty(self._points, complex)
        words = type(self._arguments.words).from_buffer_copy(self._arguments.words)
        counter = (ctypes.c_int64 * 2)()
        words[0], arguments, counters = bins.ctypes.data, ctypes.addressof(words), ctypes.addressof(counter)
        for place, runs in batches:
            words[1:5], counter[:] = place, [0, 0]
            self._before(arguments, counters, 1, 1)
            for start, end, length in runs:
                lines = bins[start:end].reshape(-1, length)
                result = self._fft(lines, overwrite_x=True, workers=1)
                if result.base is not bins and not np.may_share_memory(result, lines):
                    lines[:] = result
            self._after(arguments, counters + 8, 1, 1)

    def __call__(self, stream: int) -> None:
        self._arguments.read_ports()
        _threads.share(self._work, self._batches, _threads_for(self._nanoseconds, len(self._batches)))


class CpuBackend(Backend):
    name, ordinal, group_size = "cpu", None, legendre.GROUP_SIZE
    batch_bytes, host_stream = 32 << 20, 0  # a chunk that stays in the last cache
    config: CpuConfig

    def __init__(self, config: CpuConfig) -> None:
        super().__init__()
        self.config = config
        _backends.add(self)

    def turn(self, stream: int) -> AbstractContextManager[Any]:
        return self._lock

    def free_bytes(self) -> int:
        return free_host_bytes()

    def allocate(self, nbytes: int) -> Memory:
        block = np.empty(nbytes + _ALIGNMENT, np.uint8)
        return Memory(-(-block.ctypes.data // _ALIGNMENT) * _ALIGNMENT, nbytes, block)

    def upload(self, array: NDArray[Any]) -> Memory:
        array = np.ascontiguousarray(array)
        self.table_bytes += array.nbytes
        return Memory(array.ctypes.data, array.nbytes, array)

    def copy_in(self, memory: Memory, host_address: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(memory.address, host_address, nbytes)

    def copy_out(self, host_address: int, memory: Memory, nbytes: int, stream: int) -> None:
        ctypes.memmove(host_address, memory.address, nbytes)

    def fill_tables(self, steps: list[Step]) -> None:
        for step in steps:
            step(0)

    def each(
        self,
        body: Callable[..., None],
        args: Any,
        box: tuple[int, int, int],
        *,
        slow: bool = False,
        transposing: bool = False,
    ) -> Step:
        tiled = Box(*box, *((4, 0) if slow else (12, 0) if box[1] == 1 else (5, 6)))
        across, down = tiles_across(tiled)
        nanoseconds = box[0] * box[1] * box[2] * (2000.0 if slow else 2.0)
        return Tasks(Kernel(elements.each, (body,)), (tiled, args), across * down * box[2], nanoseconds)

    def tiling(self, adjoint: bool) -> Tiling:
        return Tiling(legendre.PAIRS, legendre.PAIRS, 1, 1, legendre.STEPS)

    def slabs(self, groups: int, pairs: int, channels: int) -> int:
        return 1

    def sweeps(self, args: Sweeps, adjoint: bool) -> Step:
        nanoseconds = args.groups.steps * args.channels * (100.0 + 50.0 * args.groups.spins.largest)
        return Tasks(Kernel(sweeps.sweeps, (adjoint,)), args, args.groups.total * args.channels, nanoseconds)

    def legendre(self, args: Legendre, adjoint: bool) -> Step:
        kernel = Kernel(legendre.legendre, (adjoint, self.config.vector_lanes, self.config.vector_registers))
        nanoseconds = 1.0 * args.groups.steps * args.pairs.total * args.channels
        return Tasks(kernel, args, args.groups.total * args.channels, nanoseconds)

    def line_ffts(self, lines: Integers) -> LineFfts:
        table, lengths = self.upload(lines), column(lines, "length").tolist()

        def steps(spectra: Spectra, pixels: Pixels, maps: int, adjoint: bool) -> list[Step]:
            return [RingFfts(rings.RingCopies(table, spectra, pixels), lengths, maps, adjoint)]

        return steps

    def quarter_turn(self, args: QuarterTurn) -> Step:
        L, config = args.source.L, self.config
        kernel = Kernel(rotation.quarter_turn, (config.vector_lanes, config.vector_registers))
        nanoseconds = args.channels * L * L * (5.0 + 0.12 * L / config.vector_lanes)
        return Tasks(kernel, args, L * args.channels, nanoseconds)
