"""Ring FFTs of any length, with the folding of aliased orders and the phase shift inside the kernel.

A line of splits × rows × bins points is cut into `splits` independent pieces, if shared memory needs that.
Piece r makes the results r, r + splits, …. A block owns one piece of some maps, with a *team* of threads for
each. A piece has one row, or four: then its first pass is made on the way in, and they take turns on the way
out. A row whose length has a prime factor above 5 is a convolution with a chirp (Bluestein's method). One
that is too long runs in `parts`, one after another: part h has the frequencies h, h + parts, ….

Analysis is the same transform as synthesis, so its result p is the order -p.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.language import (
    Complexes,
    Ints,
    Longs,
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
from numbasht.kernels.arithmetic import half_turns
from numbasht.kernels.arrays import seen_part
from numbasht.kernels.ring_fft import cuda_batches as batches
from numbasht.kernels.ring_fft.common import (
    LINE_FIELDS,
    Line,
    LinePixels,
    ModeRows,
    Rows,
    cleaned,
    line_at,
    parts_of,
    rows_of,
)
from numbasht.kernels.ring_fft.cuda_batches import BATCH, Walk
from numbasht.kernels.ring_fft.cuda_passes import TURN_RADIX, Padding, cell, quotient, transform


class Piece(NamedTuple):
    residue: int
    splits: int
    rows: int
    bins: int
    size: int  # of the FFT: `bins` if it is plain
    parts: int
    pitch: int  # the fields of `Padding`
    per_group: int
    per_stride: int
    passes: int  # offsets into the tables
    table: int  # the chirp and then each part's spectrum, or for a plain FFT the cell where each bin ends up
    aliases: int  # the most orders that fall on one point
    wraps: int  # how often the points must be taken from point 0 to pass the lowest order


PIECE_FIELDS = LINE_FIELDS + len(Piece._fields)


class FftTables(NamedTuple):
    passes: Ints
    roots: Complexes
    cells: Ints
    chirps: Complexes


class PieceFfts(NamedTuple):
    pieces: Longs  # [piece]: a Line, then a Piece
    tables: FftTables
    mode_rows: ModeRows
    pixels: LinePixels
    sums: Complexes  # [block, team, capacity]: of the parts so far
    capacity: int
    piece_count: int
    maps: int
    teams: int
    team: int  # threads in each
    per_team: int  # its reciprocal


class Share(NamedTuple):
    """A thread's share of one part of a piece."""

    line: Line
    piece: Piece
    part: int
    map_index: int
    member: int  # which team
    lane: int  # within it
    team: int


@inline
def _share(args: PieceFfts, number: int, first_map: int, part: int) -> Share:
    """It is read anew for each phase, which keeps it out of the others' registers."""
    thread, team = simt.opaque(simt.thread()), simt.opaque(args.team)
    row, member = advance(args.pieces, word(PIECE_FIELDS * number)), quotient(thread, args.per_team)
    own, line = advance(row, LINE_FIELDS), line_at(row)
    sizes = word(own[0]), word(own[1]), word(own[2]), word(own[3]), word(own[4]), word(own[5])
    piece = Piece(*sizes, own[6], own[7], own[8], own[9], own[10], word(own[11]), word(own[12]))
    return Share(line, piece, part, word(first_map + member), member, word(thread - member * team), team)


@inline
def _padding(piece: Piece) -> Padding:
    return Padding(piece.pitch, piece.per_group, piece.per_stride)


@inline
def _phase(length: int, cycle: int, half_steps: int, frequency: int) -> complex:
    """Of so many half steps along the line, and so many of the whole convolution's lowest frequency."""
    return half_turns(half_steps * cycle + 2 * frequency * length, length * cycle)


@inline
def _fold_modes(args: PieceFfts, share: Share, walk: Walk, step: complex, values: Complexes) -> None:
    """Sum the orders that share a point. Those one wrap higher have a phase that is `step` further on."""
    line, piece, terms = share.line, share.piece, local_complexes(BATCH)
    rows, last = rows_of(args.mode_rows, line, share.map_index), word(-piece.wraps * walk.end)
    shift, lowest = word(last + (piece.aliases - 1) * walk.end), word(-last - line.limit)
    batches.read_modes(rows, walk, shift, lowest, line.limit, values)
    while shift != last:
        shift = word(shift - walk.end)
        batches.read_modes(rows, walk, shift, lowest, line.limit, terms)
        batches.horner(values, step, terms)
    if word(piece.residue | line.shifted):
        batches.turn_first(walk, lowest, step, values)


@inline
def _read_pixels(
    pixels: LinePixels, line: Line, map_index: int, walk: Walk, start: int, values: Complexes
) -> None:
    stride, kept = 1 + pixels.interleaved, cleaned(pixels, line, 1 + 1j)
    end = stride * line.length
    own = Walk(
        stride * (walk.first + start), stride * walk.inner, stride * walk.outer, end if kept.real else 0
    )
    if pixels.numbers.single:
        singles = parts_of(pixels.numbers.singles, pixels, line, map_index)
        batches.read_parts(singles.real, singles.imaginary, own, end if kept.imag else 0, values)
    else:
        reals = parts_of(pixels.numbers.reals, pixels, line, map_index)
        batches.read_parts(reals.real, reals.imaginary, own, end if kept.imag else 0, values)
    if pixels.skip_unseen:
        for n in range(BATCH):
            values[n] = complex(seen_part(values[n].real), seen_part(values[n].imag))


@inline
def _fold_pixels(args: PieceFfts, share: Share, walk: Walk, step: complex, values: Complexes) -> None:
    terms, start = local_complexes(BATCH), word(share.line.length - walk.end)
    _read_pixels(args.pixels, share.line, share.map_index, walk, start, values)
    while start:
        start = word(start - walk.end)
        _read_pixels(args.pixels, share.line, share.map_index, walk, start, terms)
        batches.horner(values, step, terms)


@inline
def _write_pixels(args: PieceFfts, share: Share, results: Walk, values: Complexes) -> None:
    pixels, line = args.pixels, share.line
    end = results.end if line.imaginary_part >= 0 else 0
    if pixels.numbers.single:
        singles, stride = (
            parts_of(pixels.numbers.singles, pixels, line, share.map_index),
            1 + pixels.interleaved,
        )
        own = Walk(
            stride * results.first, stride * results.inner, stride * results.outer, stride * results.end
        )
        batches.write_parts(singles.real, singles.imaginary, own, stride * end, values)
    elif not pixels.interleaved:
        reals = parts_of(pixels.numbers.reals, pixels, line, share.map_index)
        batches.write_parts(reals.real, reals.imaginary, results, end, values)
    else:  # whole sectors, where writing each part in turn would write half of each twice
        first = (share.map_index * pixels.map_stride + line.real_part) >> 1
        batches.write_points(advance(pixels.numbers.complexes, first), results, values)


@inline
def _write_modes(args: PieceFfts, share: Share, results: Walk, values: Complexes) -> None:
    """Result p goes to the orders -p and length - p, and to their aliases."""
    line, wrapped = share.line, 0
    own = rows_of(args.mode_rows, line, share.map_index)
    rows = Rows(own.minus, own.plus, own.half_width)
    if results.first == 0:
        store(own.plus, 0, values[0])
    while wrapped <= word(line.limit):
        orders = Walk(results.first + wrapped, results.inner, results.outer, results.end + wrapped)
        batches.write_modes(rows, orders, line.limit, values)
        if line.shifted:
            batches.negate(values)
        wrapped = word(wrapped + line.length)
        batches.write_opposite_modes(rows, results, wrapped, line.limit, values)


def _entering(fold: Callable[..., None], adjoint: bool) -> Callable[..., None]:
    @inline
    def enter(args: PieceFfts, share: Share, work: Complexes, origin: int) -> None:
        """Put the bins from `origin` on in their cells, or add them to the earlier ones of a longer row."""
        values, phases, roots = local_complexes(BATCH), local_complexes(3), local_complexes(2)
        line, piece, part, team, k = share.line, share.piece, share.part, share.team, share.lane
        count, points = min(word(piece.bins - origin), piece.size), word(piece.rows * piece.bins)
        # A group of four is one bin of each row, or else four bins of the one row.
        inner, outer, apart, pitch = team, word(4 * team), team, 0
        phases[0] = phases[1] = phases[2] = roots[0] = roots[1] = step = 0j
        if piece.rows != 1:
            inner, outer, apart, pitch = 0, team, piece.bins, word(piece.pitch)
            roots[0], roots[1] = half_turns(origin + k, 2 * piece.bins), half_turns(team, 2 * piece.bins)
        # The piece's first pixel lies `slope` half steps from φ = 0, which turns order m by π slope m / n.
        slope, step = word(2 * piece.residue + (0 if adjoint else line.shifted)), 1 + 0j
        if slope | part:
            # A point's phase is that of its lowest order. Whole turns keep it positive.
            order = origin + k + (0 if adjoint else piece.wraps * (2 * line.length - points))
            cycle = piece.size * piece.parts
            phases[0] = _phase(line.length, cycle, slope * order, part * (origin + k))
            phases[1] = _phase(line.length, cycle, slope * apart, part * inner)
            phases[2] = _phase(line.length, cycle, slope * outer, part * outer)
            step = half_turns(slope, piece.splits)
        while k < count:
            simt.keep_rolled()
            fold(args, share, Walk(origin + k, apart, outer, points), step, values)
            bins = Walk(k, inner, outer, count)
            if slope | part:
                batches.twist(phases, values)
            if piece.rows != 1:
                batches.first_pass(roots, values)
            if piece.size != piece.bins:
                batches.multiply(advance(args.tables.chirps, piece.table + origin), bins, values)
            if origin:
                batches.add_cells(work, _padding(piece), bins, pitch, values)
            batches.put(work, _padding(piece), bins, pitch, values)
            k = word(k + (BATCH // 4) * outer)

    return enter


@inline
def _pad_with_zeros(share: Share, work: Complexes) -> None:
    piece, shift = share.piece, share.piece.rows >> 1
    row, k = (
        advance(work, (share.lane & (piece.rows - 1)) * piece.pitch),
        word(piece.bins + (share.lane >> shift)),
    )
    while k < piece.size:
        store(row, cell(_padding(piece), k), 0j)
        k = word(k + (share.team >> shift))


def _leaving(write: Callable[..., None], adjoint: bool) -> Callable[..., None]:
    @inline
    def leave(args: PieceFfts, share: Share, work: Complexes, origin: int) -> None:
        """Write the results of the bins from `origin` on, or keep them for the next part."""
        values, phases, tables = local_complexes(BATCH), local_complexes(3), args.tables
        line, piece, part, team, lane = share.line, share.piece, share.part, share.team, share.lane
        count, shift = min(word(piece.bins - origin), piece.size), piece.rows >> 1
        k, inner, point = word(lane >> shift), word(team >> shift), word((origin << shift) + lane)
        row, end = advance(work, (lane & (piece.rows - 1)) * piece.pitch), word((origin + count) << shift)
        slope, apart = word(line.shifted) if adjoint else 0, word(piece.splits * team)
        phases[0] = phases[1] = phases[2] = 0j
        if slope | part:
            cycle = piece.size * piece.parts  # frequencies are taken from this, to keep them positive
            result = piece.splits * point + piece.residue
            phases[0] = _phase(line.length, cycle, slope * result, part * max(cycle - origin - k, 0))
            phases[1] = _phase(line.length, cycle, slope * apart, part * max(cycle - inner, 0))
            phases[2] = _phase(line.length, cycle, slope * 4 * apart, part * max(cycle - 4 * inner, 0))
        while k < count:
            simt.keep_rolled()
            bins, points = Walk(k, inner, 4 * inner, count), Walk(point, team, 4 * team, end)
            if piece.size != piece.bins:
                chirp = advance(tables.chirps, piece.table + origin)
                batches.take_convolved(row, _padding(piece), bins, chirp, values)
            else:
                batches.take_scrambled(row, advance(tables.cells, piece.table), bins, values)
            if slope | part:
                batches.twist(phases, values)
            sums = advance(args.sums, (simt.block() * args.teams + share.member) * args.capacity)
            if part:  # a thread reads only what it wrote itself
                batches.add_points(sums, points, values)
            if word(part + 1) != piece.parts:
                batches.write_points(sums, points, values)
            else:
                results = Walk(
                    word(piece.splits * point + piece.residue), apart, 4 * apart, piece.splits * end
                )
                write(args, share, results, values)
            k, point = word(k + BATCH * inner), word(point + BATCH * team)

    return leave


@inline
def _transform(tables: FftTables, piece: Piece, part: int, rows: int) -> None:
    spectrum = advance(tables.chirps, piece.table + piece.bins + part * piece.size)
    passes = advance(tables.passes, piece.passes)
    transform(simt.shared_complexes(), rows, _padding(piece), passes, tables.roots, spectrum)


@inline
def _own_rows(piece: Piece, member: int) -> Complexes:
    return advance(simt.shared_complexes(), word(member * piece.rows * piece.pitch))


def _task(enter: Callable[..., None], leave: Callable[..., None], name: str) -> Callable[..., int]:
    def run(args: PieceFfts, number: int, first_map: int, part: int) -> int:
        share, origin = _share(args, number, first_map, part), 0
        if share.map_index < word(args.maps):
            while True:
                enter(args, share, _own_rows(share.piece, share.member), origin)
                share = _share(args, number, first_map, part)
                origin = word(origin + share.piece.size)
                if origin >= share.piece.bins:
                    break
            _pad_with_zeros(share, _own_rows(share.piece, share.member))
        maps = min(word(args.teams), word(args.maps - first_map))
        _transform(args.tables, share.piece, part, word(maps * share.piece.rows))
        share, origin = _share(args, number, first_map, part), 0
        while (origin < share.piece.bins) & (share.map_index < word(args.maps)):
            leave(args, share, _own_rows(share.piece, share.member), origin)
            origin = word(origin + share.piece.size)
        return share.piece.parts

    run.__name__ = run.__qualname__ = name  # by which it is cached, and pickled for a worker
    return inline(run)


synthesise_piece = _task(_entering(_fold_modes, False), _leaving(_write_pixels, False), "synthesise_piece")
analyse_piece = _task(_entering(_fold_pixels, True), _leaving(_write_modes, True), "analyse_piece")


@inline
def fill_chirp(args: PieceFfts, number: int, first_map: int, part: int) -> int:
    """And the spectrum of its conjugate, with negative lags wrapped round, and the inverse's scale."""
    share, work = _share(args, number, first_map, part), simt.shared_complexes()
    piece, index = share.piece, share.lane
    chirps, cycle = advance(args.tables.chirps, piece.table), piece.size * piece.parts
    while index < piece.size:
        total, at = 0j, index
        while at < cycle:
            lag = min(at, cycle - at)
            if lag < piece.bins:
                chirp = half_turns(lag * lag, piece.bins)
                total += conj(chirp) * half_turns(2 * part * at, cycle)
                if at == lag:
                    store(chirps, lag, chirp)
            at += piece.size
        store(work, cell(_padding(piece), index), scaled(total, one_over(cycle)))
        index += share.team
    _transform(args.tables, piece, part, 1)
    share = _share(args, number, first_map, part)
    piece, index = share.piece, share.lane
    spectrum = advance(args.tables.chirps, piece.table + piece.bins + part * piece.size)
    while index < piece.size:
        butterfly, q = divide(index, TURN_RADIX)
        store(
            spectrum,
            q * divide(piece.size, TURN_RADIX)[0] + butterfly,
            load(work, cell(_padding(piece), index)),
        )
        index += share.team
    return piece.parts


def ring_ffts(run: Callable[..., int]) -> Callable[[PieceFfts], None]:
    def kernel(args: PieceFfts) -> None:
        task, part = word(simt.block()), 0
        while True:
            group, number = divide(task, simt.opaque(args.piece_count))
            if word(group * args.teams) >= word(args.maps):
                break
            parts, part = run(args, word(number), word(group * args.teams), part), word(part + 1)
            if part == parts:
                if not args.capacity:  # there is a block for each task
                    break
                task, part = word(task + simt.blocks()), 0
            simt.barrier()

    return kernel
