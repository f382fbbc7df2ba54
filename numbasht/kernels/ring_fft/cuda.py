"""The launches of the GPU's ring FFTs: which pieces share one, and the shape of its blocks.

The kernel is in `cuda_pieces.py`, and its tables are in `cuda_tables.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._compiler.cuda import Bounds
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend, Limits
from numbasht._geometry.rings import Integers
from numbasht.kernels.arrays import Numbers
from numbasht.kernels.ring_fft.common import LineFfts, LinePixels, ModeRows
from numbasht.kernels.ring_fft.cuda_passes import reciprocal
from numbasht.kernels.ring_fft.cuda_pieces import (
    FftTables,
    PieceFfts,
    analyse_piece,
    fill_chirp,
    ring_ffts,
    synthesise_piece,
)
from numbasht.kernels.ring_fft.cuda_registers import POINTS
from numbasht.kernels.ring_fft.cuda_tables import PIECE_FIELDS, PieceTable, cells_of, factoring_of, field

_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block
_FULL_BLOCK = 128  # threads, which short lines fill with several maps
_CELLS_PER_THREAD = 16  # one butterfly of the largest radix
_FEWEST_WAVES = 2  # of blocks that fill the card, for smaller pieces to be worth a separate launch


class FftClass(NamedTuple):
    """The pieces that share a launch, and the shape of its blocks."""

    pieces: range
    maps_per_block: int
    threads_per_map: int
    resident_blocks: int  # on a multiprocessor


def _blocks_that_fit(shared_bytes: int, limits: Limits) -> int:
    """Return how many blocks with so much shared memory a multiprocessor holds at once."""
    return max(1, (limits.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES))


def _block_shape(
    cells: int, transforms: int, maps: int, cell_bytes: int, threads: int, limits: Limits
) -> tuple[int, int]:
    """Return the maps of a block and the threads of each, for `transforms` pieces of up to `cells`.

    A multiprocessor has registers for `threads` threads, which its blocks must share.
    """
    room = _blocks_that_fit(cell_bytes * cells, limits)
    at_once = min(room, -(-transforms // limits.multiprocessors))
    # If the card is not full, more threads shorten the wait for each line.
    wanted = min(cells // (POINTS if at_once < room else _CELLS_PER_THREAD), threads)
    threads_per_map = max(8, 1 << (max(1, wanted).bit_length() - 1))
    if threads_per_map * at_once > 1.5 * threads and threads_per_map >= 64:
        threads_per_map //= 2
    if room <= 3:
        threads_per_map = max(threads_per_map, threads // room // 32 * 32)
    most_maps = max(1, min(_FULL_BLOCK // threads_per_map, transforms // (4 * limits.multiprocessors), maps))
    maps_per_block = 1 << (most_maps.bit_length() - 1)
    return maps_per_block, max(threads_per_map, 32 // maps_per_block)


def fft_classes(cells: Integers, maps: int, cell_bytes: int, threads: int, limits: Limits) -> list[FftClass]:
    """Divide pieces with so many cells, largest first, among launches.

    Every block of a launch takes the shared memory of the largest piece. So the pieces of half that size or
    less get a further launch, if there are enough of them.
    """
    classes = []
    first = 0
    while first < len(cells):
        largest = int(cells[first])
        transforms = (len(cells) - first) * maps
        maps_per_block, threads_per_map = _block_shape(largest, transforms, maps, cell_bytes, threads, limits)
        by_memory = _blocks_that_fit(cell_bytes * largest * maps_per_block, limits)
        by_registers = max(1, threads // (maps_per_block * threads_per_map))
        resident_blocks = min(by_memory, by_registers)
        stop = int(np.searchsorted(-cells, -(largest // 2)))
        transforms_in_a_wave = limits.multiprocessors * resident_blocks * maps_per_block
        if (len(cells) - stop) * maps < _FEWEST_WAVES * transforms_in_a_wave:
            stop = len(cells)
        classes.append(FftClass(range(first, stop), maps_per_block, threads_per_map, resident_blocks))
        first = stop
    return classes


def _pieces_ahead(kind: FftClass, limits: Limits) -> int:
    """Prefetch half a wave of blocks ahead, unless a multiprocessor has enough to hide each other's waits."""
    return kind.resident_blocks * limits.multiprocessors // 2 if kind.resident_blocks <= 3 else 0


def _most_cells(backend: CudaBackend) -> int:
    return min(backend.config.fft_cells, backend.limits.shared_bytes // backend.complex_bytes)


def scratch_bytes(backend: CudaBackend, longest_line: int) -> int:
    """Estimate the size of the sums that a convolution needs if it runs in parts."""
    factoring = factoring_of(longest_line, _most_cells(backend))
    points = factoring.rows * factoring.bins if factoring.parts > 1 else 0
    return backend.complex_bytes * points * backend.limits.multiprocessors


def _bind(
    backend: CudaBackend, process_piece: Callable[..., int], args: PieceFfts, blocks: int, cells: int
) -> Launch:
    kernel = backend.kernel(ring_ffts, process_piece)
    bounds = Bounds(backend.config.fft_threads, 1)
    threads = args.maps_per_block * args.threads_per_map
    shared_bytes = backend.complex_bytes * cells * args.maps_per_block
    return backend.device.bind(kernel, args, bounds, blocks, threads, shared_bytes)


def _upload_tables(backend: CudaBackend, table: PieceTable) -> FftTables:
    """Copy the tables to the card, and work out the chirps and their spectra there."""
    tables = FftTables(
        passes=backend.upload(table.passes),
        roots=backend.upload(table.roots),
        result_cells=backend.upload(table.result_cells),
        chirps=backend.table(backend.complex_bytes * table.chirp_points),
    )
    if count := len(table.chirp_pieces):
        cells = int(field(table.chirp_pieces, "pitch").max())
        threads = min(backend.config.fft_threads, 32 * -(-cells // (32 * _CELLS_PER_THREAD)))
        args = PieceFfts(
            pieces=backend.upload(table.chirp_pieces),
            tables=tables,
            mode_rows=ModeRows(None, 0, 0),
            pixels=LinePixels(Numbers(None, None, None, 0), 0, 0, 0),
            sums=None,
            sum_length=0,
            piece_count=count,
            maps=1,
            maps_per_block=1,
            threads_per_map=threads,
            threads_reciprocal=reciprocal(threads),
            pieces_ahead=0,
        )
        backend.fill_tables([_bind(backend, fill_chirp, args, count, cells)])
    return tables


def line_ffts(backend: CudaBackend, lines: Integers) -> LineFfts:
    """Build the tables for the FFTs of these lines, and return the function that gives their launches."""
    table = PieceTable(lines, _most_cells(backend))
    tables = _upload_tables(backend, table)
    pieces = backend.upload(table.pieces)
    cells = cells_of(table.pieces)
    points = field(table.pieces, "rows") * field(table.pieces, "bins")
    sum_lengths = np.where(field(table.pieces, "parts") > 1, points, 0)

    def launch(kind: FftClass, mode_rows: ModeRows, pixels: LinePixels, maps: int, adjoint: bool) -> Launch:
        first, stop = kind.pieces.start, kind.pieces.stop
        blocks = len(kind.pieces) * -(-maps // kind.maps_per_block)
        sums = None
        if sum_length := int(sum_lengths[first:stop].max()):
            # With few blocks, their sums stay in the cache.
            blocks = min(blocks, kind.resident_blocks * backend.limits.multiprocessors)
            sums = backend.workspace("fft", backend.complex_bytes * sum_length * kind.maps_per_block * blocks)
        args = PieceFfts(
            pieces=Memory(pieces.address + 8 * PIECE_FIELDS * first, 0, pieces),
            tables=tables,
            mode_rows=mode_rows,
            pixels=pixels,
            sums=sums,
            sum_length=sum_length,
            piece_count=len(kind.pieces),
            maps=maps,
            maps_per_block=kind.maps_per_block,
            threads_per_map=kind.threads_per_map,
            threads_reciprocal=reciprocal(kind.threads_per_map),
            # A convolution in parts takes so long that the cache would lose its prefetches again.
            pieces_ahead=0 if sum_length else _pieces_ahead(kind, backend.limits),
        )
        return _bind(backend, analyse_piece if adjoint else synthesise_piece, args, blocks, int(cells[first]))

    def launches(mode_rows: ModeRows, pixels: LinePixels, maps: int, adjoint: bool) -> list[Launch]:
        classes = fft_classes(cells, maps, backend.complex_bytes, backend.config.fft_threads, backend.limits)
        return [launch(kind, mode_rows, pixels, maps, adjoint) for kind in classes]

    return launches
