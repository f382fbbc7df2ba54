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
    narrow,
    store,
)
from numbasht.kernels.modes import LINE_FIELDS, Line, ModeRows, Rows, column_of, line_at, rows_of, spread_bin
from numbasht.kernels.pixels import Parts, Pixels, cleaned, parts_of, read_pixel, write_pixel

IN_FLIGHT = 4  # loads that a thread issues before it needs the first


class Piece(NamedTuple):
    residue: int
    splits: int
    bins: int
    size: int  # of the FFT: `bins` if it is plain, more if it is a convolution
    passes: int  # offsets into the tables
    chirp_passes: int
    table: int  # the chirp's spectrum, or for a plain FFT the cell where each bin ends up


PIECE_FIELDS = LINE_FIELDS + len(Piece._fields)


class FftTables(NamedTuple):
    passes: Longs
    roots: Complexes
    cells: Ints
    chirp_spectra: Complexes


class RingFfts(NamedTuple):
    pieces: Longs  # [piece]: a Line, then a Piece
    tables: FftTables
    mode_rows: ModeRows
    pixels: Pixels
    scratch: Complexes  # [block, capacity]
    capacity: int
    piece_count: int
    maps: int


@inline
def _piece_at(row: Longs) -> Piece:
    return Piece(
        narrow(row[0]), narrow(row[1]), narrow(row[2]), narrow(row[3]), narrow(row[4]), row[5], row[6]
    )


@inline
def _chirped(piece: Piece) -> bool:
    return piece.size != piece.bins


class Twist(NamedTuple):
    """The phase exp(iπ (offset + slope k) / n) of bin k, times any chirp, exp(iπ k² / bins)."""

    offset: int
    slope: int


@inline
def _bin(first: int, n: int) -> int:
    """A thread's n-th bin after `first`. Neighbouring threads have neighbouring bins."""
    return narrow(first + n * simt.threads())


@inline
def _twist(values: Complexes, state: Complexes, line: Line, piece: Piece, twist: Twist, first: int) -> None:
    """Give a thread's next bins their phases, by a recurrence that starts afresh in every other batch.

    `state` holds the phase, its ratio to the next one, and the ratio of those ratios.
    """
    if not (twist.slope or twist.offset or _chirped(piece)):
        return
    if not first & (IN_FLIGHT * simt.threads()):  # the number of threads is a power of two
        # The angle is π (offset + slope k + curve k²) / n: take its first and second differences in k.
        spacing, curve = simt.threads(), piece.splits if _chirped(piece) else 0
        state[0] = half_turns(twist.offset + (twist.slope + curve * first) * first, line.length)
        state[1] = half_turns((twist.slope + curve * (2 * first + spacing)) * spacing, line.length)
        state[2] = half_turns(2 * curve * spacing * spacing, line.length) if curve else 1 + 0j
    for n in range(IN_FLIGHT):
        values[n] *= state[0]
        state[0] *= state[1]
        state[1] *= state[2]


@inline
def _put(work: Complexes, piece: Piece, first: int, values: Complexes) -> None:
    for n in range(IN_FLIGHT):
        if _bin(first, n) < narrow(piece.bins):
            store(work, cell(_bin(first, n)), values[n])


@inline
def _run(args: RingFfts, work: Complexes, piece: Piece) -> None:
    """Pad the bins with zeros to the FFT's size, and transform or convolve them."""
    index, tables = narrow(piece.bins + simt.thread()), args.tables
    while index < narrow(piece.size):
        store(work, cell(index), 0j)
        index = _bin(index, 1)
    spectrum = advance(tables.chirp_spectra, piece.table if _chirped(piece) else 0)
    transform(work, piece.size, advance(tables.passes, piece.passes), tables.roots, spectrum)


@inline
def _take(args: RingFfts, work: Complexes, piece: Piece, first: int, values: Complexes) -> None:
    """Load a thread's results, short of the chirp."""
    last = narrow(piece.bins - 1)
    if _chirped(piece):
        for n in range(IN_FLIGHT):
            values[n] = conj(load(work, cell(min(_bin(first, n), last))))
    else:
        cells = advance(args.tables.cells, piece.table)
        for n in range(IN_FLIGHT):
            values[n] = load(work, narrow(cells[min(_bin(first, n), last)]))


@inline
def _fold(rows: Rows, line: Line, piece: Piece, first: int, wrap: int, terms: Complexes) -> None:
    """Load the orders k + wrap * bins. Those past the limit read a valid address, to save a branch."""
    row, limit = rows.minus if wrap < 0 else rows.plus, narrow(line.limit)
    origin, direction = abs(wrap) * piece.bins, -1 if wrap < 0 else 1
    for n in range(IN_FLIGHT):
        m = narrow(origin + direction * min(_bin(first, n), narrow(piece.bins - 1)))
        value = load(row, column_of(min(m, limit), rows.half_width))
        terms[n] = value if m <= limit else 0j


@inline
def _write(parts: Parts, piece: Piece, first: int, values: Complexes) -> None:
    for n in range(IN_FLIGHT):
        if _bin(first, n) < narrow(piece.bins):
            write_pixel(parts, piece.splits * _bin(first, n) + piece.residue, values[n])


@inline
def _write_pixels(
    pixels: Pixels, line: Line, piece: Piece, map_index: int, first: int, values: Complexes
) -> None:
    if pixels.numbers.single:
        _write(parts_of(pixels.numbers.singles, pixels, line, map_index), piece, first, values)
    elif not pixels.interleaved:
        _write(parts_of(pixels.numbers.reals, pixels, line, map_index), piece, first, values)
    else:  # whole sectors, where writing each part in turn would write half of each twice
        own = advance(pixels.numbers.complexes, (map_index * pixels.map_stride + line.real_part) >> 1)
        for n in range(IN_FLIGHT):
            if _bin(first, n) < narrow(piece.bins):
                store(own, narrow(piece.splits * _bin(first, n) + piece.residue), values[n])


@inline
def synthesise_piece(args: RingFfts, work: Complexes, line: Line, piece: Piece, map_index: int) -> None:
    values, terms, phases = local_complexes(IN_FLIGHT), local_complexes(IN_FLIGHT), local_complexes(3)
    # The piece's first pixel lies `slope` half steps from φ = 0, which turns order m by π slope m / n.
    rows, slope = rows_of(args.mode_rows, line, map_index), 2 * piece.residue + line.shifted
    # Bin k holds the orders k + wrap * bins, for wrap from -below to above.
    below, above = divide(line.limit + piece.bins - 1, piece.bins)[0], divide(line.limit, piece.bins)[0]
    # The orders that share a bin are summed by Horner's rule, which leaves out the lowest one's phase.
    step = half_turns(slope, piece.splits)
    # That order is k - below * bins. Whole turns, 2 n each, keep its offset positive.
    twist = Twist(slope * below * (2 * line.length - piece.bins), slope)
    first = simt.thread()
    while first < narrow(piece.bins):
        _fold(rows, line, piece, first, above, values)
        for wrap in range(above - 1, -below - 1, -1):
            _fold(rows, line, piece, first, wrap, terms)
            for n in range(IN_FLIGHT):
                values[n] = values[n] * step + terms[n]
        _twist(values, phases, line, piece, twist, first)
        _put(work, piece, first, values)
        first = _bin(first, IN_FLIGHT)
    _run(args, work, piece)
    first = simt.thread()
    while first < narrow(piece.bins):
        _take(args, work, piece, first, values)
        _twist(values, phases, line, piece, Twist(0, 0), first)
        _write_pixels(args.pixels, line, piece, map_index, first, values)
        first = _bin(first, IN_FLIGHT)


@inline
def _read(parts: Parts, piece: Piece, first: int, part: int, terms: Complexes) -> None:
    for n in range(IN_FLIGHT):
        terms[n] = read_pixel(parts, part * piece.bins + min(_bin(first, n), narrow(piece.bins - 1)))


@inline
def analyse_piece(args: RingFfts, work: Complexes, line: Line, piece: Piece, map_index: int) -> None:
    """The adjoint's sign comes from conjugating the pixels on the way in and the modes on the way out."""
    values, terms, phases = local_complexes(IN_FLIGHT), local_complexes(IN_FLIGHT), local_complexes(3)
    pixels, step = args.pixels, half_turns(2 * piece.residue, piece.splits)
    first = simt.thread()
    while first < narrow(piece.bins):
        for n in range(IN_FLIGHT):
            values[n] = 0j
        for part in range(piece.splits - 1, -1, -1):  # Horner's rule, over the pixels `bins` apart
            if pixels.numbers.single:
                _read(parts_of(pixels.numbers.singles, pixels, line, map_index), piece, first, part, terms)
            else:
                _read(parts_of(pixels.numbers.reals, pixels, line, map_index), piece, first, part, terms)
            for n in range(IN_FLIGHT):
                values[n] = values[n] * step + conj(cleaned(pixels, line, terms[n]))
        _twist(values, phases, line, piece, Twist(0, 2 * piece.residue), first)
        _put(work, piece, first, values)
        first = _bin(first, IN_FLIGHT)
    _run(args, work, piece)
    rows, twist = (
        rows_of(args.mode_rows, line, map_index),
        Twist(piece.residue * line.shifted, piece.splits * line.shifted),
    )
    first = simt.thread()
    while first < narrow(piece.bins):
        _take(args, work, piece, first, values)
        _twist(values, phases, line, piece, twist, first)
        for n in range(IN_FLIGHT):
            if _bin(first, n) < narrow(piece.bins):
                spread_bin(rows, line, narrow(piece.splits * _bin(first, n) + piece.residue), conj(values[n]))
        first = _bin(first, IN_FLIGHT)


@inline
def fill_chirp_spectrum(args: RingFfts, work: Complexes, line: Line, piece: Piece, map_index: int) -> None:
    """Transform the conjugate chirp, with negative lags wrapped round, and include the inverse's 1 / size."""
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
            task(args, work, line_at(row), _piece_at(advance(row, LINE_FIELDS)), map_index)
            if in_shared_memory:
                break  # there the launch has a block for each piece
            simt.barrier()
            number += simt.blocks()

    return kernel
