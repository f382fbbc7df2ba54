"""Ring FFTs of any length on a CPU, four transforms at a time in the lanes of a vector.

A task owns one bundle of one map. A bundle is one line whose length is a multiple of 4, as four interleaved
pieces, or else up to four whole lines of one length. The thread's first buffer holds the bundle's bins or
pixels, and its second the transform. Analysis is the conjugate transpose of synthesis, step by step.
"""

from collections.abc import Callable
from typing import NamedTuple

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
    narrow,
    scaled,
    store,
)
from numbasht._compiler.quads import Quad, Quads, load_quad, local_quads, store_quad
from numbasht._devices.base import Launch
from numbasht._devices.cpu.backend import CpuBackend, most_threads
from numbasht._devices.cpu.teams import Tasks
from numbasht._geometry.rings import Integers
from numbasht.kernels.arithmetic import alternating
from numbasht.kernels.legendre.common import column_of
from numbasht.kernels.ring_fft.butterflies import BUTTERFLIES, PASS_FIELDS, TRANSPOSED, TURN, dft8
from numbasht.kernels.ring_fft.common import (
    LINE_FIELDS,
    Line,
    LineFfts,
    LinePixels,
    ModeRows,
    Parts,
    Rows,
    cleaned,
    line_at,
    parts_of,
    read_pixel,
    rows_of,
    write_pixel,
)
from numbasht.kernels.ring_fft.tables import BUNDLE_FIELDS, Bundle, BundleTable, fft_size

_TRANSPOSE, _BIN_PHASES = 16, 32  # where those start, from `Bundle.phases` on


class BundleFfts(NamedTuple):
    lines: Longs
    bundles: Longs
    passes: Longs
    constants: Complexes  # twiddle factors, phases and chirps
    positions: Ints
    mode_rows: ModeRows
    pixels: LinePixels
    scratch: Complexes  # [thread, 2, capacity, 4]
    scratch_quads: Quads  # the same address
    scratch_parts: Reals  # likewise
    capacity: int
    maps: int


def _pass(radix: int) -> Callable[..., None]:
    butterfly = BUTTERFLIES[radix]

    @inline
    def run(work: Quads, size: int, stride: int, roots: Complexes, transposed: bool) -> None:
        v, above = local_quads(radix), 0
        while above < size:
            for below in range(stride):
                # powers[q] is the q-th power of this butterfly's root; the table leaves out q = 0.
                own, powers = advance(work, above + below), advance(roots, (radix - 1) * below - 1)
                for q in range(radix):
                    v[q] = own[q * stride] * load(powers, q) if q and transposed else own[q * stride]
                butterfly(v)
                for q in range(radix):
                    own[q * stride] = v[q] * load(powers, q) if q and below and not transposed else v[q]
            above += radix * stride

    return run


_pass2, _pass3, _pass4, _pass5, _pass8 = map(_pass, (2, 3, 4, 5, 8))


@inline
def _turn(work: Quads, size: int, spectrum: Complexes) -> None:
    """The middle of a convolution: the last pass, the product, and the first pass back."""
    v = local_quads(8)
    for first in range(0, size, 8):
        for q in range(8):
            v[q] = work[first + q]
        dft8(v)
        for q in range(8):
            v[q] = conj(v[q] * load(spectrum, first + q))
        dft8(v)
        for q in range(8):
            work[first + q] = v[q]


@inline
def _transform(args: BundleFfts, bundle: Bundle, work: Quads) -> None:
    passes, size = advance(args.passes, bundle.passes), bundle.size
    while passes[0]:
        radix, stride, roots, transposed = (
            passes[0],
            passes[1],
            advance(args.constants, passes[2]),
            passes[3] == TRANSPOSED,
        )
        if passes[3] == TURN:
            _turn(work, size, advance(args.constants, bundle.table + bundle.bins))
        elif radix == 8:
            _pass8(work, size, stride, roots, transposed)
        elif radix == 4:
            _pass4(work, size, stride, roots, transposed)
        elif radix == 2:
            _pass2(work, size, stride, roots, transposed)
        elif radix == 3:
            _pass3(work, size, stride, roots, transposed)
        else:
            _pass5(work, size, stride, roots, transposed)
        passes = advance(passes, PASS_FIELDS)


@inline
def _mixed(matrix: tuple[Quad, Quad, Quad, Quad], values: Complexes, stride: int) -> Quad:
    """Σ matrix[q][lane] values[q * stride]: the radix-4 step of a split line, and otherwise a gather."""
    first = matrix[0] * load(values, 0) + matrix[1] * load(values, stride)
    return first + (matrix[2] * load(values, 2 * stride) + matrix[3] * load(values, 3 * stride))


@inline
def _result(args: BundleFfts, bundle: Bundle, work: Quads, index: int) -> Quad:
    """Short of the chirp."""
    return conj(work[index]) if bundle.size != bundle.bins else work[args.positions[bundle.table + index]]


@inline
def _chirped(args: BundleFfts, bundle: Bundle, value: Quad, index: int) -> Quad:
    return value * load(args.constants, bundle.table + index) if bundle.size != bundle.bins else value


@inline
def _fold(rows: Rows, line: Line, bins: Complexes, unfold: bool) -> None:
    """Add each order to its bin, or give each order its bin's value.

    Order m falls in bin m - wrap * length. On a shifted line each wrap adds half a turn, hence the sign.
    """
    for wrap in range(-((line.limit + line.length - 1) // line.length), line.limit // line.length + 1):
        origin, sign = wrap * line.length, alternating(wrap & line.shifted)
        row = rows.minus if wrap < 0 else rows.plus
        low, high = max(origin, -line.limit), min(origin + line.length, line.limit + 1)
        for first in range(low, min(low + 2, high)):  # orders of one parity lie side by side
            own, step = advance(row, column_of(abs(first), rows.half_width)), -1 if wrap < 0 else 1
            folded = advance(bins, first - origin)
            for k in range((high - first + 1) >> 1):
                if unfold:
                    store(own, step * k, scaled(conj(load(folded, 2 * k)), sign))
                else:
                    store(folded, 2 * k, load(folded, 2 * k) + scaled(load(own, step * k), sign))
    if unfold:  # order 0 is in both rows
        store(rows.minus, 0, conj(load(bins, 0)))


@inline
def _move_pixels(
    pixels: LinePixels, parts: Parts, line: Line, values: Reals, stride: int, read: bool
) -> None:
    for pixel in range(narrow(line.length)):
        own = advance(values, 2 * stride * pixel)
        if read:
            value = cleaned(pixels, line, read_pixel(parts, pixel))
            own[0], own[1] = value.real, -value.imag
        else:
            write_pixel(parts, pixel, complex(own[0], own[1]))


@inline
def _move_line(pixels: LinePixels, parts: Parts, line: Line, values: Reals, stride: int, read: bool) -> None:
    if stride == 1 and parts.stride == 1:  # with constant strides, the loop vectorises
        _move_pixels(pixels, Parts(parts.real, parts.imaginary, 1, parts.both), line, values, 1, read)
    else:
        _move_pixels(pixels, parts, line, values, stride, read)


@inline
def _line(args: BundleFfts, bundle: Bundle, number: int) -> Line:
    return line_at(advance(args.lines, LINE_FIELDS * (bundle.first_line + number)))


@inline
def _exchange_pixels(args: BundleFfts, bundle: Bundle, map_index: int, values: Reals, read: bool) -> None:
    """A whole line's pixels lie in one lane, and a split one's fill all."""
    pixels, numbers = args.pixels, args.pixels.numbers
    for number in range(bundle.lines):
        line = _line(args, bundle, number)
        own, stride = advance(values, 2 * number), 4 if line.length == bundle.bins else 1
        if numbers.single:
            _move_line(pixels, parts_of(numbers.singles, pixels, line, map_index), line, own, stride, read)
        else:
            _move_line(pixels, parts_of(numbers.reals, pixels, line, map_index), line, own, stride, read)


@inline
def _exchange_modes(args: BundleFfts, bundle: Bundle, map_index: int, bins: Complexes, unfold: bool) -> None:
    for number in range(bundle.lines):
        line = _line(args, bundle, number)
        _fold(rows_of(args.mode_rows, line, map_index), line, advance(bins, number * line.length), unfold)


@inline
def _clear(values: Complexes, start: int, end: int) -> None:
    for index in range(start, end):
        store(values, index, 0j)


def ring_ffts(adjoint: bool) -> Callable[[BundleFfts, int, int], None]:
    def task(args: BundleFfts, number: int, thread: int) -> None:
        bundle_number, map_index = divide(number, args.maps)
        row = advance(args.bundles, BUNDLE_FIELDS * bundle_number)
        bundle = Bundle(row[0], row[1], row[2], row[3], row[4], row[5], row[6])
        values = advance(args.scratch, 8 * args.capacity * thread)
        parts = advance(args.scratch_parts, 16 * args.capacity * thread)
        work, bins = advance(args.scratch_quads, args.capacity * (2 * thread + 1)), bundle.bins
        rows = advance(args.constants, bundle.phases + _TRANSPOSE * adjoint)
        matrix = load_quad(rows, 0), load_quad(rows, 4), load_quad(rows, 8), load_quad(rows, 12)
        phases = advance(args.constants, bundle.phases + _BIN_PHASES)
        _clear(values, 4 * (args.capacity + bins), 4 * (args.capacity + bundle.size))  # the padding of `work`
        # Synthesis adds into its bins. Analysis overwrites them, but for the lanes that have no line.
        if not adjoint or (bundle.lines < 4 and args.lines[LINE_FIELDS * bundle.first_line] == bins):
            _clear(values, 0, 4 * bins)
        if adjoint:
            _exchange_pixels(args, bundle, map_index, parts, True)
        else:
            _exchange_modes(args, bundle, map_index, values, False)
        for k in range(bins):
            if adjoint:
                work[k] = _chirped(args, bundle, load_quad(values, 4 * k), k)
            else:
                work[k] = _mixed(matrix, advance(values, k), bins) * load_quad(phases, 4 * k)
        _transform(args, bundle, work)
        lanes = local_complexes(4)
        for k in range(bins):
            if adjoint:
                store_quad(lanes, 0, _result(args, bundle, work, k) * load_quad(phases, 4 * k))
                store_quad(lanes, 0, _mixed(matrix, lanes, 1))
                for q in range(4):
                    store(values, k + q * bins, load(lanes, q))
            else:
                store_quad(values, 4 * k, _chirped(args, bundle, _result(args, bundle, work, k), k))
        if adjoint:
            _exchange_modes(args, bundle, map_index, values, True)
        else:
            _exchange_pixels(args, bundle, map_index, parts, False)

    return task


def scratch_bytes(backend: CpuBackend, longest_line: int) -> int:
    size = fft_size(longest_line // 4 if longest_line % 4 == 0 else longest_line)
    return 8 * backend.complex_bytes * size * most_threads()


def line_ffts(backend: CpuBackend, lines: Integers) -> LineFfts:
    table = BundleTable(lines)
    tables = [
        backend.upload(part)
        for part in (lines, table.bundles, table.passes, table.constants, table.positions)
    ]
    count, capacity, points = len(table.bundles), table.capacity, table.points

    def launches(mode_rows: ModeRows, pixels: LinePixels, maps: int, adjoint: bool) -> list[Launch]:
        threads = min(count * maps, most_threads())
        scratch = backend.workspace("fft", 8 * backend.complex_bytes * capacity * threads)
        args = BundleFfts._make([*tables, mode_rows, pixels, *3 * [scratch], capacity, maps])
        return [Tasks(backend.kernel(ring_ffts, adjoint), args, count * maps, 12.0 * points * maps, threads)]

    return launches
