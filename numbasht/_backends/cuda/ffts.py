"""The launches of the GPU's line FFTs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from numbasht._backends.base import Launch, LineFfts
from numbasht._backends.cuda.config import CudaConfig, Limits
from numbasht._backends.cuda.fft_tables import PieceTable, split
from numbasht._geometry.rings import Integers
from numbasht.kernels.binding import Memory
from numbasht.kernels.cuda import rings
from numbasht.kernels.cuda.compiler import Bounds
from numbasht.kernels.modes import ModeRows
from numbasht.kernels.pixels import Pixels
from numbasht.kernels.records import Numbers

if TYPE_CHECKING:
    from numbasht._backends.cuda.backend import CudaBackend

_GLOBAL_FFT_THREADS = 256  # its 64-bit addresses need the registers that this leaves
_NO_MODES, _NO_PIXELS = ModeRows(None, 0, 0), Pixels(Numbers(None, None, None, 0), 0, 0, 0)


class FftClass(NamedTuple):
    points: int  # the largest FFT that it takes
    threads: int


def fft_classes(config: CudaConfig, limits: Limits, largest: int, pieces: int) -> list[FftClass]:
    """Size classes for shared memory, largest first, so that short FFTs do not hold a long one's share."""
    classes = []
    points = min(largest, config.fft_shared_points)
    while True:
        resident = max(1, (limits.shared_bytes + 1024) // (16 * points + 1024))
        threads = max(32, min(config.fft_threads // resident, points // 8))
        threads = max(threads, min(points // 8, 128))
        classes.append(FftClass(points, 1 << (threads.bit_length() - 1)))
        if points <= 1024 or pieces <= limits.multiprocessors * resident:
            return classes
        points = 1 << ((points - 1).bit_length() - 1)


def scratch_bytes(backend: CudaBackend, longest_line: int) -> int:
    config = backend.config
    size = split(longest_line, config.fft_points, config.fft_shared_points)[1]
    return (
        backend.complex_bytes * size * backend.limits.multiprocessors
        if size > config.fft_shared_points
        else 0
    )


def line_ffts(backend: CudaBackend, lines: Integers) -> LineFfts:
    table = PieceTable(lines, backend.config.fft_points, backend.config.fft_shared_points)
    passes, roots, cells = map(backend.upload, (table.passes, table.roots, table.cells))
    tables = rings.FftTables(
        passes, roots, cells, backend.table(backend.complex_bytes * table.spectrum_points)
    )
    if len(table.chirps):
        chirps = partial(
            _fft_launches, backend, tables, backend.upload(table.chirps), table.field(table.chirps, "size")
        )
        backend.fill_tables(chirps(_NO_MODES, _NO_PIXELS, 1, rings.fill_chirp_spectrum))
    pieces = tables, backend.upload(table.pieces), table.field(table.pieces, "size").copy()
    return lambda mode_rows, pixels, maps, adjoint: _fft_launches(
        backend, *pieces, mode_rows, pixels, maps, rings.analyse_piece if adjoint else rings.synthesise_piece
    )


def _fft_launches(
    backend: CudaBackend,
    tables: rings.FftTables,
    pieces: Memory,
    sizes: Integers,
    mode_rows: ModeRows,
    pixels: Pixels,
    maps: int,
    task: Callable[..., None],
) -> list[Launch]:
    """One launch for the pieces that shared memory cannot hold, and one for each class of the others."""
    config, launches = backend.config, []

    def bind(lowest: int, highest: int, threads: int, in_shared_memory: bool) -> None:
        chosen = np.flatnonzero((sizes > lowest) & (sizes <= highest))
        if chosen.size == 0:
            return
        first, blocks = int(chosen[0]), chosen.size * maps
        capacity, scratch = -(-int(sizes[first]) // 8) * 8, None
        if not in_shared_memory:
            blocks = min(blocks, backend.limits.multiprocessors)
            # Tables are filled on another stream, which must keep out of the workspace.
            own = task is rings.fill_chirp_spectrum
            nbytes = backend.complex_bytes * capacity * blocks
            scratch = backend.allocate(nbytes) if own else backend.workspace("fft", nbytes)
        rows = Memory(pieces.address + 8 * rings.PIECE_FIELDS * first, 0, pieces)
        args = rings.RingFfts(rows, tables, mode_rows, pixels, scratch, capacity, chosen.size, maps)
        kernel, shared = (
            backend.kernel(rings.ring_ffts, task, in_shared_memory),
            backend.complex_bytes * capacity * in_shared_memory,
        )
        launches.append(
            backend.device.bind(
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
        classes = fft_classes(config, backend.limits, int(held[0]), held.size * maps)
        for own, below in zip(classes, [*(each.points for each in classes[1:]), 0], strict=True):
            bind(below, own.points, own.threads, True)
    return list(launches)
