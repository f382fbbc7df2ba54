"""The launches of the GPU's line FFTs."""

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
    BATCH,
    PIECE_FIELDS,
    FftTables,
    PieceFfts,
    analyse_piece,
    fill_chirp,
    ring_ffts,
    synthesise_piece,
)
from numbasht.kernels.ring_fft.cuda_tables import PieceTable, cells_of, field, shape_of

_RESERVED_BYTES = 1024  # of shared memory, for each block
_FULL_BLOCK = 128  # threads, which short lines fill with several maps
_THREAD_POINTS = 16
_ROUNDS = 2
_NO_MODES, _NO_PIXELS = ModeRows(None, 0, 0), LinePixels(Numbers(None, None, None, 0), 0, 0, 0)


class FftClass(NamedTuple):
    """The pieces that share a launch, and its blocks."""

    pieces: range
    teams: int
    team: int
    resident: int  # blocks on a multiprocessor


def fft_classes(cells: Integers, maps: int, point_bytes: int, threads: int, limits: Limits) -> list[FftClass]:
    """For pieces of these sizes, largest first. Short ones, if many, do not hold a long one's share."""
    classes, first = [], 0
    while first < len(cells):
        largest, lines = int(cells[first]), (len(cells) - first) * maps
        room = max(1, (limits.shared_bytes + _RESERVED_BYTES) // (point_bytes * largest + _RESERVED_BYTES))
        at_once = min(room, -(-lines // limits.multiprocessors))
        wanted = min(largest // (BATCH if at_once < room else _THREAD_POINTS), threads)
        team = max(8, 1 << (max(1, wanted).bit_length() - 1))
        if team * at_once > 1.5 * threads and team >= 64:
            team //= 2
        if room <= 3:
            team = max(team, threads // room // 32 * 32)
        teams = max(1, min(_FULL_BLOCK // team, lines // (4 * limits.multiprocessors), maps))
        teams = 1 << (teams.bit_length() - 1)
        team = max(team, 32 // teams)
        shared = point_bytes * largest * teams + _RESERVED_BYTES
        resident = max(1, min((limits.shared_bytes + _RESERVED_BYTES) // shared, threads // (teams * team)))
        stop = int(np.searchsorted(-cells, -(largest // 2)))
        if (len(cells) - stop) * maps < _ROUNDS * limits.multiprocessors * resident * teams:
            stop = len(cells)
        classes.append(FftClass(range(first, stop), teams, team, resident))
        first = stop
    return classes


def _most_cells(backend: CudaBackend) -> int:
    return min(backend.config.fft_cells, backend.limits.shared_bytes // backend.complex_bytes)


def scratch_bytes(backend: CudaBackend, longest_line: int) -> int:
    shape = shape_of(longest_line, _most_cells(backend))
    points = shape.rows * shape.bins * (shape.parts > 1)
    return backend.complex_bytes * points * backend.limits.multiprocessors


def line_ffts(backend: CudaBackend, lines: Integers) -> LineFfts:
    table = PieceTable(lines, _most_cells(backend))
    passes, roots, cells = map(backend.upload, (table.passes, table.roots, table.cells))
    tables = FftTables(passes, roots, cells, backend.table(backend.complex_bytes * table.chirp_points))
    if count := len(table.chirps):
        largest = int(field(table.chirps, "pitch").max())
        threads = min(backend.config.fft_threads, 32 * -(-largest // 512))
        counts = 0, count, 1, 1, threads, reciprocal(threads)
        args = PieceFfts(backend.upload(table.chirps), tables, _NO_MODES, _NO_PIXELS, None, *counts)
        backend.fill_tables([_bind(backend, fill_chirp, args, count, largest)])
    pieces, sizes = backend.upload(table.pieces), cells_of(table.pieces)
    summed = field(table.pieces, "rows") * field(table.pieces, "bins") * (field(table.pieces, "parts") > 1)

    def launch(own: FftClass, mode_rows: ModeRows, pixels: LinePixels, maps: int, adjoint: bool) -> Launch:
        first, stop, sums = own.pieces.start, own.pieces.stop, None
        blocks = tasks = len(own.pieces) * -(-maps // own.teams)
        if capacity := int(summed[first:stop].max()):  # few blocks, so that their sums stay in the cache
            blocks = min(tasks, own.resident * backend.limits.multiprocessors)
            sums = backend.workspace("fft", backend.complex_bytes * capacity * own.teams * blocks)
        rows = Memory(pieces.address + 8 * PIECE_FIELDS * first, 0, pieces)
        counts = capacity, len(own.pieces), maps, own.teams, own.team, reciprocal(own.team)
        args = PieceFfts(rows, tables, mode_rows, pixels, sums, *counts)
        task = analyse_piece if adjoint else synthesise_piece
        return _bind(backend, task, args, blocks, int(sizes[first]))

    return lambda mode_rows, pixels, maps, adjoint: [
        launch(own, mode_rows, pixels, maps, adjoint)
        for own in fft_classes(sizes, maps, backend.complex_bytes, backend.config.fft_threads, backend.limits)
    ]


def _bind(backend: CudaBackend, task: Callable[..., int], args: PieceFfts, blocks: int, cells: int) -> Launch:
    kernel, bounds = backend.kernel(ring_ffts, task), Bounds(backend.config.fft_threads, 1)
    shared = backend.complex_bytes * cells * args.teams
    return backend.device.bind(kernel, args, bounds, blocks, args.teams * args.team, shared)
