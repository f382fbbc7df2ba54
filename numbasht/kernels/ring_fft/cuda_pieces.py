"""The GPU's kernel for ring FFTs of any length. `cuda.py` launches it.

A block transforms one *piece* of a line, for one map or for a few side by side, in three steps:

1. `load_rows` reads the input from global memory, sums what aliases, applies phases, and fills shared memory.
2. `run_passes` transforms shared memory in place.
3. `store_results` reads the results in natural order, applies phases, and writes them to global memory.

A long piece has a multiprocessor to itself, which then idles while step 1 waits for memory. So before step 2,
a block asks for the input of a later piece to be brought into the cache.

Most lines are a single piece. One that is too long for shared memory is cut into `splits` independent pieces:
piece r makes the results r, r + splits, …, from the whole input folded onto length / splits points.

A piece lies in shared memory as one row of `bins` entries, or as four. With four, step 1 makes a pass of
radix 4 in registers, and row q then makes the piece's results q, q + 4, …. If `bins` has a prime factor above
5, each row is multiplied by the chirp exp(iπ k² / bins), convolved with the chirp's conjugate, and multiplied
by the chirp again (Bluestein's method). A convolution that is too long for shared memory runs the three steps
once for each of its `parts`, and adds the results. Part h has its frequencies h, h + parts, ….

Synthesis goes from modes to pixels, and analysis from pixels to modes. Both use exp(+2πi jk / n), so result p
of analysis is the order -p. "Ring FFTs" in docs/mathematics.md derives all of this.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.language import (
    Complexes,
    Ints,
    Longs,
    Reals,
    advance,
    conj,
    divide,
    inline,
    load,
    local_complexes,
    one_over,
    scaled,
    store,
)
from numbasht._compiler.unrolling import word
from numbasht.kernels.arithmetic import exp_i_pi
from numbasht.kernels.ring_fft import cuda_registers as registers
from numbasht.kernels.ring_fft.common import (
    LINE_FIELDS,
    Line,
    LinePixels,
    ModeRows,
    line_at,
    modes_of,
    pixels_of,
)
from numbasht.kernels.ring_fft.cuda_passes import MIDDLE_RADIX, Padding, cell_of, quotient, run_passes
from numbasht.kernels.ring_fft.cuda_registers import POINTS, Indices
from numbasht.kernels.ring_fft.cuda_tables import PIECE_FIELDS, Piece

# These are for double precision. Single precision asks for each line twice, which does no harm.
_CACHE_LINE_COMPLEXES = 8
_CACHE_LINE_REALS = 16


class FftTables(NamedTuple):
    """`PieceTable` makes these tables. A `Piece` holds offsets into these."""

    passes: Ints  # [pass, PASS_FIELDS]
    roots: Complexes  # twiddle factors
    result_cells: Ints  # for each direct FFT, [bins]: the cell where each result ends up
    chirps: Complexes  # for each convolution, the chirp [bins] and then its conjugate's spectra [parts, size]


class PieceFfts(NamedTuple):
    pieces: Longs  # [piece, PIECE_FIELDS]
    tables: FftTables
    mode_rows: ModeRows
    pixels: LinePixels
    sums: Complexes  # [block, maps_per_block, sum_length]: the results of a convolution's parts so far
    sum_length: int  # 0 if no piece has more than one part
    piece_count: int
    maps: int
    maps_per_block: int
    threads_per_map: int
    threads_reciprocal: int
    pieces_ahead: int  # A block prefetches for the piece that is so many further on, or if 0, for none.


class ThreadWork(NamedTuple):
    """One thread works on this in steps 1 and 3. In step 2 all the threads serve all the block's maps."""

    line: Line
    piece: Piece
    part: int
    map_index: int  # in the batch
    map_in_block: int
    rank: int  # among the threads of its map
    threads: int  # of its map


@inline
def _thread_work(args: PieceFfts, piece_number: int, first_map: int, part: int) -> ThreadWork:
    """Read the thread's work from the table.

    Each step calls this afresh, and `opaque` stops the optimiser from merging the calls. Otherwise these
    values would occupy registers throughout the passes, which need them all.
    """
    thread = simt.opaque(simt.thread())
    threads = simt.opaque(args.threads_per_map)
    row = advance(args.pieces, word(PIECE_FIELDS * piece_number))
    map_in_block = quotient(thread, args.threads_reciprocal)
    fields = advance(row, LINE_FIELDS)
    line = line_at(row)
    piece = Piece(
        residue=word(fields[0]),
        splits=word(fields[1]),
        rows=word(fields[2]),
        bins=word(fields[3]),
        size=word(fields[4]),
        parts=word(fields[5]),
        pitch=fields[6],
        last_radix_reciprocal=fields[7],
        first_stride_reciprocal=fields[8],
        passes=fields[9],
        table=fields[10],
        aliases=word(fields[11]),
        wraps=word(fields[12]),
    )
    map_index = word(first_map + map_in_block)
    rank = word(thread - map_in_block * threads)
    return ThreadWork(line, piece, part, map_index, map_in_block, rank, threads)


@inline
def _padding(piece: Piece) -> Padding:
    return Padding(piece.pitch, piece.last_radix_reciprocal, piece.first_stride_reciprocal)


@inline
def _cells_of_map(work: ThreadWork) -> Complexes:
    """Return the rows of the thread's map. Shared memory is [maps_per_block, rows, pitch]."""
    return advance(simt.shared_complexes(), word(work.map_in_block * work.piece.rows * work.piece.pitch))


@inline
def _phase(length: int, period: int, a: int, b: int) -> complex:
    """Return exp(iπ a / length) exp(2πi b / period), for a, b >= 0, with one evaluation of sine and cosine.

    The first factor shifts the line along itself, and the second picks one part of a convolution.
    """
    return exp_i_pi(a * period + 2 * b * length, length * period)


def _row_loader(adjoint: bool) -> Callable[..., None]:
    @inline
    def load_rows(args: PieceFfts, work: ThreadWork, cells: Complexes, first_bin: int) -> None:
        """Fill the rows with up to `size` bins, from `first_bin` on.

        If a convolution runs in parts, a row may have more bins than cells. Later calls then add to them.
        """
        line, piece, part = work.line, work.piece, work.part
        values = local_complexes(POINTS)
        phases = local_complexes(3)  # as `apply_phases` takes them
        roots = local_complexes(2)  # as `radix_4_pass` takes them
        phases[0] = phases[1] = phases[2] = roots[0] = roots[1] = 0j
        k = work.rank
        bin_count = min(word(piece.bins - first_bin), piece.size)
        point_count = word(piece.rows * piece.bins)

        # With one row, each of the thread's groups of four points is four bins of that row.
        point_step = bin_step = work.threads
        group_step = word(4 * work.threads)
        row_step = 0
        if piece.rows != 1:  # with four rows, it is a butterfly, which gives one bin to each row
            point_step = piece.bins
            bin_step = 0
            group_step = work.threads
            row_step = word(piece.pitch)
            roots[0] = exp_i_pi(first_bin + k, 2 * piece.bins)
            roots[1] = exp_i_pi(work.threads, 2 * piece.bins)

        # The piece's first result lies so many half steps along the line. That multiplies the input's order
        # or pixel j by exp(iπ half_steps j / length).
        half_steps = word(2 * piece.residue + (0 if adjoint else line.shifted))
        alias_ratio = 1 + 0j
        if half_steps | part:
            # `fold_modes` counts from a negative order. Adding multiples of 2 length changes no phase.
            j = first_bin + k + (0 if adjoint else piece.wraps * (2 * line.length - point_count))
            period = piece.size * piece.parts
            phases[0] = _phase(line.length, period, half_steps * j, part * (first_bin + k))
            phases[1] = _phase(line.length, period, half_steps * point_step, part * bin_step)
            phases[2] = _phase(line.length, period, half_steps * group_step, part * group_step)
            alias_ratio = exp_i_pi(half_steps, piece.splits)

        while k < bin_count:
            simt.keep_rolled()
            points = Indices(first_bin + k, point_step, group_step, point_count)
            if adjoint:
                registers.fold_pixels(args.pixels, line, work.map_index, points, alias_ratio, values)
            else:
                modes = modes_of(args.mode_rows, line, work.map_index)
                registers.fold_modes(modes, line, piece, points, alias_ratio, values)
            bins = Indices(k, bin_step, group_step, bin_count)
            if half_steps | part:
                registers.apply_phases(phases, values)
            if piece.rows != 1:
                registers.radix_4_pass(roots, values)
            if piece.size != piece.bins:
                chirp = advance(args.tables.chirps, piece.table + first_bin)
                registers.multiply_by_array(chirp, bins, values)
            if first_bin:
                registers.add_cells(cells, _padding(piece), bins, row_step, values)
            registers.write_cells(cells, _padding(piece), bins, row_step, values)
            k = word(k + (POINTS // 4) * group_step)

    return load_rows


@inline
def _pad_with_zeros(work: ThreadWork, cells: Complexes) -> None:
    """Clear the entries of a convolution's rows from `bins` to `size`."""
    piece = work.piece
    rows_log2 = piece.rows >> 1  # as there are 1 or 4
    row = advance(cells, (work.rank & (piece.rows - 1)) * piece.pitch)
    k = word(piece.bins + (work.rank >> rows_log2))
    while k < piece.size:
        store(row, cell_of(_padding(piece), k), 0j)
        k = word(k + (work.threads >> rows_log2))


def _result_storer(adjoint: bool) -> Callable[..., None]:
    @inline
    def store_results(args: PieceFfts, work: ThreadWork, cells: Complexes, first_bin: int) -> None:
        """Write the results of up to `size` bins of each row, from `first_bin` on.

        Bin k of row q is the piece's point rows × k + q, and neighbouring threads take neighbouring points.
        Until the last part of a convolution, the results go to `args.sums`.
        """
        line, piece, part = work.line, work.piece, work.part
        values = local_complexes(POINTS)
        phases = local_complexes(3)  # as `apply_phases` takes them
        bin_count = min(word(piece.bins - first_bin), piece.size)
        rows_log2 = piece.rows >> 1  # as there are 1 or 4
        k = word(work.rank >> rows_log2)
        bin_step = word(work.threads >> rows_log2)
        point = word((first_bin << rows_log2) + work.rank)
        row = advance(cells, (work.rank & (piece.rows - 1)) * piece.pitch)
        point_end = word((first_bin + bin_count) << rows_log2)

        # Analysis allows for a shifted line here, as its results are the orders.
        half_steps = word(line.shifted) if adjoint else 0
        result_step = word(piece.splits * work.threads)
        phases[0] = phases[1] = phases[2] = 0j
        if half_steps | part:
            # A part's phase has the opposite sign to that in `load_rows`, so bins count down from `period`.
            period = piece.size * piece.parts
            result = piece.splits * point + piece.residue
            n = line.length
            phases[0] = _phase(n, period, half_steps * result, part * max(period - first_bin - k, 0))
            phases[1] = _phase(n, period, half_steps * result_step, part * max(period - bin_step, 0))
            phases[2] = _phase(n, period, half_steps * 4 * result_step, part * max(period - 4 * bin_step, 0))

        while k < bin_count:
            simt.keep_rolled()
            bins = Indices(k, bin_step, 4 * bin_step, bin_count)
            points = Indices(point, work.threads, 4 * work.threads, point_end)
            if piece.size != piece.bins:
                chirp = advance(args.tables.chirps, piece.table + first_bin)
                registers.read_convolution_results(row, _padding(piece), bins, chirp, values)
            else:
                result_cells = advance(args.tables.result_cells, piece.table)
                registers.read_direct_results(row, result_cells, bins, values)
            if half_steps | part:
                registers.apply_phases(phases, values)
            sums_row = simt.block() * args.maps_per_block + work.map_in_block
            sums = advance(args.sums, sums_row * args.sum_length)
            if part:  # a thread reads only the sums that it wrote itself, so they need no barrier
                registers.add_array(sums, points, values)
            if word(part + 1) != piece.parts:
                registers.write_array(sums, points, values)
            else:
                first_result = word(piece.splits * point + piece.residue)
                results = Indices(first_result, result_step, 4 * result_step, piece.splits * point_end)
                if adjoint:
                    modes = modes_of(args.mode_rows, line, work.map_index)
                    registers.write_modes(modes, line, results, values)
                else:
                    registers.write_pixels(args.pixels, line, work.map_index, results, values)
            k = word(k + POINTS * bin_step)
            point = word(point + POINTS * work.threads)

    return store_results


@inline
def _transform_rows(tables: FftTables, piece: Piece, part: int, rows: int) -> None:
    spectrum = advance(tables.chirps, piece.table + piece.bins + part * piece.size)
    passes = advance(tables.passes, piece.passes)
    run_passes(simt.shared_complexes(), rows, _padding(piece), passes, tables.roots, spectrum)


@inline
def _prefetch_run(pointer: Complexes | Reals, count: int, step: int) -> None:
    """Let the block prefetch `count` numbers, of which `step` fill a line of the cache."""
    index = word(simt.thread() * step)
    while index < count:
        simt.keep_rolled()
        simt.prefetch(advance(pointer, index))
        index = word(index + simt.threads() * step)


def _prefetcher(adjoint: bool) -> Callable[..., None]:
    @inline
    def prefetch_piece(args: PieceFfts, piece_number: int, first_map: int) -> None:
        """Prefetch a piece's chirp and its spectrum, and its input from the first of the block's maps."""
        work = _thread_work(args, piece_number, first_map, 0)
        line, piece = work.line, work.piece
        if piece.size != piece.bins:
            chirp = advance(args.tables.chirps, piece.table)
            _prefetch_run(chirp, word(piece.bins + piece.size), _CACHE_LINE_COMPLEXES)
        if piece.residue:  # The line's first piece has the same input.
            return
        if not adjoint:
            modes = modes_of(args.mode_rows, line, first_map)
            count = word((line.limit >> 1) + 1)
            for parity in range(2):
                _prefetch_run(advance(modes.plus, parity * modes.half_width), count, _CACHE_LINE_COMPLEXES)
                _prefetch_run(advance(modes.minus, parity * modes.half_width), count, _CACHE_LINE_COMPLEXES)
        elif not args.pixels.numbers.single:  # Maps of float32 are not prefetched.
            pixels = pixels_of(args.pixels.numbers.reals, args.pixels, line, first_map)
            _prefetch_run(pixels.real, word(pixels.stride * line.length), _CACHE_LINE_REALS)
            if not args.pixels.interleaved:
                _prefetch_run(pixels.imaginary, line.length, _CACHE_LINE_REALS)

    return prefetch_piece


def _piece_transform(adjoint: bool, name: str) -> Callable[..., int]:
    load_rows = _row_loader(adjoint)
    store_results = _result_storer(adjoint)
    prefetch_piece = _prefetcher(adjoint)

    def transform_piece(args: PieceFfts, piece_number: int, first_map: int, part: int) -> int:
        """Run the three steps for one part of a piece, and return the number of its parts."""
        work = _thread_work(args, piece_number, first_map, part)
        first_bin = 0
        if work.map_index < word(args.maps):
            while True:
                load_rows(args, work, _cells_of_map(work), first_bin)
                work = _thread_work(args, piece_number, first_map, part)
                first_bin = word(first_bin + work.piece.size)
                if first_bin >= work.piece.bins:
                    break
            _pad_with_zeros(work, _cells_of_map(work))

        if word(args.pieces_ahead) and word(piece_number + args.pieces_ahead) < word(args.piece_count):
            prefetch_piece(args, word(piece_number + args.pieces_ahead), first_map)
        work = _thread_work(args, piece_number, first_map, part)
        maps = min(word(args.maps_per_block), word(args.maps - first_map))
        _transform_rows(args.tables, work.piece, part, word(maps * work.piece.rows))

        work = _thread_work(args, piece_number, first_map, part)
        first_bin = 0
        while (first_bin < work.piece.bins) & (work.map_index < word(args.maps)):
            store_results(args, work, _cells_of_map(work), first_bin)
            first_bin = word(first_bin + work.piece.size)
        return work.piece.parts

    # The disk cache and the workers that compile for it find the function by this name.
    transform_piece.__name__ = transform_piece.__qualname__ = name
    return inline(transform_piece)


synthesise_piece = _piece_transform(False, "synthesise_piece")
analyse_piece = _piece_transform(True, "analyse_piece")


@inline
def fill_chirp(args: PieceFfts, piece_number: int, first_map: int, part: int) -> int:
    """Store a convolution's chirp, and one part of its conjugate's spectrum. Return the number of parts.

    The spectrum includes the scale of the inverse FFT, and is in the order that the middle pass reads.
    """
    work = _thread_work(args, piece_number, first_map, part)
    cells = simt.shared_complexes()
    piece = work.piece
    chirp = advance(args.tables.chirps, piece.table)
    period = piece.size * piece.parts
    index = work.rank
    while index < piece.size:
        total = 0j
        position = index
        while position < period:
            lag = min(position, period - position)  # the negative lags wrap round to the end
            if lag < piece.bins:
                value = exp_i_pi(lag * lag, piece.bins)
                total += conj(value) * exp_i_pi(2 * part * position, period)
                if position == lag:
                    store(chirp, lag, value)
            position += piece.size
        store(cells, cell_of(_padding(piece), index), scaled(total, one_over(period)))
        index += work.threads

    _transform_rows(args.tables, piece, part, 1)

    work = _thread_work(args, piece_number, first_map, part)
    piece = work.piece
    spectrum = advance(args.tables.chirps, piece.table + piece.bins + part * piece.size)
    index = work.rank
    while index < piece.size:
        butterfly, term = divide(index, MIDDLE_RADIX)
        butterflies = divide(piece.size, MIDDLE_RADIX)[0]
        store(spectrum, term * butterflies + butterfly, load(cells, cell_of(_padding(piece), index)))
        index += work.threads
    return piece.parts


def ring_ffts(process_piece: Callable[..., int]) -> Callable[[PieceFfts], None]:
    """Return the kernel that runs `synthesise_piece`, `analyse_piece` or `fill_chirp` on every piece.

    A task is one piece for one set of maps, and normally each has a block. But if convolutions run in parts,
    there are only as many blocks as the card holds at once, and each takes one task after another.
    """

    def kernel(args: PieceFfts) -> None:
        task = word(simt.block())
        part = 0
        while True:
            map_set, piece_number = divide(task, simt.opaque(args.piece_count))
            first_map = word(map_set * args.maps_per_block)
            if first_map >= word(args.maps):
                break
            parts = process_piece(args, word(piece_number), first_map, part)
            part = word(part + 1)
            if part == parts:
                if not args.sum_length:
                    break
                task = word(task + simt.blocks())
                part = 0
            simt.barrier()

    return kernel
