"""The CUDA backend: turns a configuration into launches on one device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from numbasht._backends.base import Backend, Launch, LineFfts
from numbasht._backends.cuda import transfers
from numbasht._backends.cuda.config import CudaConfig, Limits, fft_classes, most_sweep_threads, slabs_to_fill
from numbasht._backends.cuda.devices import check_not_forked
from numbasht._backends.cuda.fft_tables import PieceTable, split
from numbasht._backends.cuda.queued_work import QueuedWork
from numbasht._geometry.rings import Integers
from numbasht._tables.pairs import Tiling
from numbasht.kernels.binding import Kernel, Memory
from numbasht.kernels.cuda import elements, legendre, rings, rotation, sweeps
from numbasht.kernels.cuda.compiler import Bounds
from numbasht.kernels.elements import Box, tiles_across
from numbasht.kernels.modes import ModeRows
from numbasht.kernels.pixels import Pixels
from numbasht.kernels.records import Legendre, Numbers, Sweeps
from numbasht.kernels.rotation import QuarterTurn

if TYPE_CHECKING:
    from numbasht.kernels.cuda.driver import Device

_GLOBAL_FFT_THREADS = 256  # its 64-bit addresses need the registers that this leaves
_TALL_BOX = 1 << 21
_NO_MODES, _NO_PIXELS = ModeRows(None, 0, 0), Pixels(Numbers(None, None, None, 0), 0, 0, 0)


def limits_of(device: Device) -> Limits:
    return Limits(device.capability, device.multiprocessors, device.shared_bytes, device.float64_slowdown)


class _Exclusive:
    """Holds the lock and the context. An event hands the workspace on from one stream to the next."""

    def __init__(self, backend: CudaBackend, stream: int) -> None:
        self._backend, self._stream = backend, stream

    def __enter__(self) -> None:
        backend = self._backend
        backend.device.__enter__()
        try:
            backend._lock.acquire()
        except BaseException:
            backend.device.__exit__()
            raise
        try:
            backend.queued.begin_turn(self._stream)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        backend = self._backend
        try:
            backend.queued.end_turn(self._stream)
        finally:
            backend._lock.release()
            backend.device.__exit__()


class CudaBackend(Backend):
    name = "cuda"
    config: CudaConfig

    def __init__(self, device: Device, config: CudaConfig) -> None:
        super().__init__()
        self.device, self.config, self.limits = device, config, limits_of(device)
        self.ordinal, self.group_size = device.ordinal, config.group_size
        self.batch_bytes, self.host_stream = min(4 << 30, device.memory_bytes // 16), device.host_stream
        self.pin = device.pin
        with device:
            self.queued = QueuedWork(device)

    def exclusive(self, stream: int) -> _Exclusive:
        check_not_forked()
        return _Exclusive(self, stream)

    def free_bytes(self) -> int:
        return self.device.free_bytes()

    def allocate(self, nbytes: int) -> Memory:
        return self.queued.allocate(nbytes)

    def upload(self, array: NDArray[Any]) -> Memory:
        array = np.ascontiguousarray(array)
        memory = self.table(array.nbytes)
        self.device.copy_in(memory.address, array.ctypes.data, array.nbytes, self.device.table_stream)
        self.fill_tables([])
        return memory

    def copy_in(self, memory: Memory, host_address: int, nbytes: int, stream: int) -> None:
        transfers.to_device(self.device, memory.address, host_address, nbytes, stream)

    def start_copy_out(self, host_address: int, memory: Memory, nbytes: int, stream: int) -> Any:
        return transfers.to_host(self.device, host_address, memory.address, nbytes, stream)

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
    ) -> Launch:
        # Several rows for each thread save index arithmetic, but only a large box can spare the threads.
        tall = 2 * (box[0] * box[1] * box[2] >= _TALL_BOX and box[1] >= 64)
        shape = (5, 0) if slow else (8, 0) if box[1] == 1 else (2, 6) if transposing else (4, 4 + tall)
        tiled, threads = Box(*box, *shape), 32 if slow else 256
        across, down = tiles_across(tiled)
        kernel = Kernel(elements.each, (body,))
        return self.device.bind(kernel, (tiled, args), Bounds(256, 1), across * down * box[2], threads, 0)

    def tiling(self, adjoint: bool) -> Tiling:
        blocks = self.config.analysis if adjoint else self.config.synthesis
        stretches = legendre.ANALYSIS_STRETCHES if adjoint else legendre.SYNTHESIS_STRETCHES
        return Tiling(
            blocks.pairs, blocks.warp_pairs, stretches, legendre.STEPS_AT_ONCE, legendre.STEPS_AT_ONCE
        )

    def _column_sets(self, groups: int, channels: int) -> int:
        return groups * -(-channels * self.group_size // 8)

    def slabs(self, groups: int, pairs: int, channels: int) -> int:
        wanted = slabs_to_fill(self.limits, self.config.analysis, self._column_sets(groups, channels))
        return min(self.config.slabs, wanted, -(-pairs // self.config.analysis.pairs))

    def scratch_bytes(self, groups: int, channels: int, spin: int, longest_line: int) -> int:
        size = split(longest_line, self.config.fft_points, self.config.fft_shared_points)[1]
        fft = size * self.limits.multiprocessors if size > self.config.fft_shared_points else 0
        return 16 * (fft + sweeps.CARRIES * (self.group_size + spin) * self._column_sets(groups, channels))

    def sweeps(self, args: Sweeps, adjoint: bool) -> Launch:
        blocks, threads = self._column_sets(args.groups.total, args.channels), self.config.sweep_threads
        carries = self.workspace("carries", 16 * sweeps.CARRIES * sweeps.exchanges(args) * blocks)
        kernel, args = Kernel(sweeps.sweeps, (adjoint,)), args._replace(carries=carries)
        return self.device.bind(
            kernel,
            args,
            Bounds(most_sweep_threads(self.limits), 1),
            blocks,
            threads,
            sweeps.shared_bytes(threads),
        )

    def legendre(self, args: Legendre, adjoint: bool) -> Launch:
        shape, product = self.config.analysis if adjoint else self.config.synthesis, self.config.tile_product
        if adjoint:
            kernel = Kernel(legendre.legendre_analysis, (product, shape.warp_pairs, shape.warps))
            parts, shared = args.slabs, legendre.analysis_shared_bytes(shape.warps)
        else:
            kernel = Kernel(legendre.legendre_synthesis, (product, shape.warp_pairs))
            parts, shared = args.starts.tiles, 0
        blocks, threads = self._column_sets(args.groups.total, args.channels) * parts, 32 * shape.warps
        return self.device.bind(kernel, args, Bounds(threads, shape.resident), blocks, threads, shared)

    def line_ffts(self, lines: Integers) -> LineFfts:
        table = PieceTable(lines, self.config.fft_points, self.config.fft_shared_points)
        passes, roots, cells = map(self.upload, (table.passes, table.roots, table.cells))
        tables = rings.FftTables(passes, roots, cells, self.table(16 * table.spectrum_points))
        if len(table.chirps):
            chirps = partial(
                self._fft_launches, tables, self.upload(table.chirps), table.field(table.chirps, "size")
            )
            self.fill_tables(chirps(_NO_MODES, _NO_PIXELS, 1, rings.fill_chirp_spectrum))
        pieces = tables, self.upload(table.pieces), table.field(table.pieces, "size").copy()
        return lambda mode_rows, pixels, maps, adjoint: self._fft_launches(
            *pieces, mode_rows, pixels, maps, rings.analyse_piece if adjoint else rings.synthesise_piece
        )

    def _fft_launches(
        self,
        tables: rings.FftTables,
        pieces: Memory,
        sizes: Integers,
        mode_rows: ModeRows,
        pixels: Pixels,
        maps: int,
        task: Callable[..., None],
    ) -> list[Launch]:
        """One launch for the pieces that shared memory cannot hold, and one for each class of the others."""
        config, launches = self.config, []

        def bind(lowest: int, highest: int, threads: int, in_shared_memory: bool) -> None:
            chosen = np.flatnonzero((sizes > lowest) & (sizes <= highest))
            if chosen.size == 0:
                return
            first, blocks = int(chosen[0]), chosen.size * maps
            capacity, scratch = -(-int(sizes[first]) // 8) * 8, None
            if not in_shared_memory:
                blocks = min(blocks, self.limits.multiprocessors)
                # Tables are filled on another stream, which must keep out of the workspace.
                own = task is rings.fill_chirp_spectrum
                nbytes = 16 * capacity * blocks
                scratch = self.allocate(nbytes) if own else self.workspace("fft", nbytes)
            rows = Memory(pieces.address + 8 * rings.PIECE_FIELDS * first, 0, pieces)
            args = rings.RingFfts(rows, tables, mode_rows, pixels, scratch, capacity, chosen.size, maps)
            kernel, shared = (
                Kernel(rings.ring_ffts, (task, in_shared_memory)),
                16 * capacity * in_shared_memory,
            )
            launches.append(
                self.device.bind(
                    kernel,
                    args,
                    Bounds(config.fft_threads if in_shared_memory else threads, 1),
                    blocks,
                    threads,
                    shared,
                )
            )

        bind(config.fft_shared_points, int(sizes[0]), _GLOBAL_FFT_THREADS, False)
        held = sizes[sizes <= config.fft_shared_points]
        if held.size:
            classes = fft_classes(config, self.limits, int(held[0]), held.size * maps)
            for own, below in zip(classes, [*(each.points for each in classes[1:]), 0], strict=True):
                bind(below, own.points, own.threads, True)
        return list(launches)

    def quarter_turn(self, args: QuarterTurn) -> Launch:
        L, threads = args.source.L, rotation.THREADS
        kernel, blocks = Kernel(rotation.quarter_turn), L * rotation.tiles_of(L) * args.channels
        return self.device.bind(kernel, args, Bounds(threads, 16), blocks, threads, rotation.SHARED_BYTES)
