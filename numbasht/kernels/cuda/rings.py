"""Ring FFTs of any length, with the folding of aliased orders and the phase shift inside the kernel.

A line of n = splits × bins pixels is cut into `splits` independent pieces, and a block owns one piece.
In synthesis piece r makes the pixels r, r + splits, …; in analysis it makes the orders r, r + splits, ….
A piece whose length has a prime factor above 5 is a convolution with a chirp (Bluestein's method). The
work array is in shared memory, or in the block's own part of global memory where that is too small.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht.kernels.arithmetic import conj, half_turns, scaled
from numbasht.kernels.cuda import simt
from numbasht.kernels.cuda.fft import cell, spectrum_index, transform
from numbasht.kernels.language import (
    Complexes,
    Ints,
    Longs,
    advance,
    divide,
    inline,
    load,
    local_complexes,
    store,
)
from numbasht.kernels.modes import (
    LINE_FIELDS,
    Line,
    Pixels,
    Spectra,
    line_at,
    line_index,
    read_pixel,
    seen,
    spread_bin,
    write_pixel,
)

IN_FLIGHT = 4  # loads that a thread issues before it needs the first


class Piece(NamedTuple):
    residue: int
    splits: int
    bins: int
    size: int  # of the FFT: `bins` if it is plain, more if it is a convolution
    passes: int  # offsets into the tables
    chirp_passes: int
    table: int  # the chirp's spectrum, or for a plain FFT each bin's scrambled position


PIECE_FIELDS = LINE_FIELDS + len(Piece._fields)


class FftTables(NamedTuple):
    passes: Longs
    roots: Complexes
    positions: Ints
    chirp_spectra: Complexes


class RingFfts(NamedTuple):
    pieces: Longs  # [piece]: a Line, then a Piece
    tables: FftTables
    spectra: Spectra
    pixels: Pixels
    scratch: Complexes  # [block, capacity]
    capacity: int
    piece_count: int
    maps: int


@inline
def _chirped(piece: Piece) -> bool:
    return piece.size != piece.bins


@inline
def _phase(line: Line, piece: Piece, index: int, half_steps: int) -> complex:
    """exp(iπ half_steps / n), times the chirp exp(iπ index² / bins) if the piece has one."""
    return half_turns(half_steps + (piece.splits * index * index if _chirped(piece) else 0), line.length)


@inline
def _put(work: Complexes, line: Line, piece: Piece, first: int, values: Complexes, slope: int) -> None:
    """Store a thread's bins, each shifted by `slope` half steps for each bin."""
    for n in range(IN_FLIGHT):
        index = first + n * simt.threads()
        if index < piece.bins:
            value = values[n]
            if slope or _chirped(piece):
                value *= _phase(line, piece, index, slope * index)
            store(work, cell(index), value)


@inline
def _run(args: RingFfts, work: Complexes, piece: Piece) -> None:
    index, tables = piece.bins + simt.thread(), args.tables
    while index < piece.size:
        store(work, cell(index), 0j)
        index += simt.threads()
    spectrum = advance(tables.chirp_spectra, piece.table if _chirped(piece) else 0)
    transform(work, piece.size, advance(tables.passes, piece.passes), tables.roots, spectrum)


@inline
def _take(args: RingFfts, work: Complexes, piece: Piece, first: int, values: Complexes) -> None:
    """Load a thread's results, short of the chirp."""
    for n in range(IN_FLIGHT):
        index = min(first + n * simt.threads(), piece.bins - 1)
        if _chirped(piece):
            values[n] = conj(load(work, cell(index)))
        else:
            values[n] = load(work, cell(args.tables.positions[piece.table + index]))


@inline
def synthesise_piece(args: RingFfts, work: Complexes, line: Line, piece: Piece, map_index: int) -> None:
    values, terms = local_complexes(IN_FLIGHT), local_complexes(IN_FLIGHT)
    slope = 2 * piece.residue + line.shifted
    below, above = divide(line.limit + piece.bins - 1, piece.bins)[0], divide(line.limit, piece.bins)[0]
    step = half_turns(slope, piece.splits)  # from one wrap of the orders round the bins to the next
    first = simt.thread()
    while first < piece.bins:
        for n in range(IN_FLIGHT):
            values[n] = 0j
        factor = conj(half_turns(slope * below, piece.splits))
        for wrap in range(-below, above + 1):
            for n in range(IN_FLIGHT):
                m, terms[n] = first + n * simt.threads() + wrap * piece.bins, 0j
                if abs(m) <= line.limit and first + n * simt.threads() < piece.bins:
                    terms[n] = load(args.spectra.modes, line_index(args.spectra, line, map_index, m))
            for n in range(IN_FLIGHT):
                values[n] += terms[n] * factor
            factor *= step
        _put(work, line, piece, first, values, slope)
        first += IN_FLIGHT * simt.threads()
    _run(args, work, piece)
    first = simt.thread()
    while first < piece.bins:
        _take(args, work, piece, first, values)
        for n in range(IN_FLIGHT):
            index = first + n * simt.threads()
            if index < piece.bins:
                value = values[n] * _phase(line, piece, index, 0) if _chirped(piece) else values[n]
                write_pixel(args.pixels, line, map_index, piece.splits * index + piece.residue, value)
        first += IN_FLIGHT * simt.threads()


@inline
def analyse_piece(args: RingFfts, work: Complexes, line: Line, piece: Piece, map_index: int) -> None:
    """The adjoint's sign comes from conjugating the pixels on the way in and the modes on the way out."""
    values, terms = local_complexes(IN_FLIGHT), local_complexes(IN_FLIGHT)
    step = half_turns(2 * piece.residue, piece.splits)
    first = simt.thread()
    while first < piece.bins:
        for n in range(IN_FLIGHT):
            values[n] = 0j
        factor = 1 + 0j
        for part in range(piece.splits):
            for n in range(IN_FLIGHT):
                index = min(first + n * simt.threads(), piece.bins - 1)
                terms[n] = read_pixel(args.pixels, line, map_index, part * piece.bins + index)
            for n in range(IN_FLIGHT):
                values[n] += conj(seen(args.pixels, terms[n])) * factor
            factor *= step
        _put(work, line, piece, first, values, 2 * piece.residue)
        first += IN_FLIGHT * simt.threads()
    _run(args, work, piece)
    first = simt.thread()
    while first < piece.bins:
        _take(args, work, piece, first, values)
        for n in range(IN_FLIGHT):
            index = first + n * simt.threads()
            m = piece.splits * index + piece.residue
            if index < piece.bins and min(m, line.length - m) <= line.limit:
                value = values[n]
                if line.shifted or _chirped(piece):
                    value *= _phase(line, piece, index, m * line.shifted)
                spread_bin(args.spectra, line, map_index, m, conj(value))
        first += IN_FLIGHT * simt.threads()


@inline
def fill_chirp_spectrum(args: RingFfts, work: Complexes, line: Line, piece: Piece, map_index: int) -> None:
    tables, index = args.tables, simt.thread()
    while index < piece.size:
        lag = min(index, piece.size - index)
        store(work, cell(index), conj(half_turns(lag * lag, piece.bins)) if lag < piece.bins else 0j)
        index += simt.threads()
    transform(work, piece.size, advance(tables.passes, piece.chirp_passes), tables.roots, work)
    index = simt.thread()
    while index < piece.size:
        value = scaled(load(work, cell(index)), 1.0 / piece.size)
        store(tables.chirp_spectra, piece.table + spectrum_index(index, piece.size), value)
        index += simt.threads()


def ring_ffts(task: Callable[..., None], in_shared_memory: bool) -> Callable[[RingFfts], None]:
    def kernel(args: RingFfts) -> None:
        if in_shared_memory:
            work = simt.shared_complexes()
        else:
            work = advance(args.scratch, simt.block() * args.capacity)
        number = simt.block()
        while number < args.piece_count * args.maps:
            map_index, piece_number = divide(number, args.piece_count)
            row = advance(args.pieces, PIECE_FIELDS * piece_number)
            own = advance(row, LINE_FIELDS)
            piece = Piece(own[0], own[1], own[2], own[3], own[4], own[5], own[6])
            task(args, work, line_at(row), piece, map_index)
            if in_shared_memory:
                break  # there the launch has a block for each piece
            simt.barrier()
            number += simt.blocks()

    return kernel
