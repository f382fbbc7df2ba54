"""Ring FFTs of any length on a CPU, four transforms at a time in the lanes of a vector (a `Quad`).

A task transforms one *bundle* of one map. If a line's length is a multiple of 4, its bundle is that line
alone, and lane r makes the pixels r, r + 4, …. Any other bundle is up to four whole lines of one length.
Each thread has two buffers: the first holds the bundle's bins or pixels, and the second the FFT.

The forward passes leave their results in digit-reversed order. A convolution multiplies them by a spectrum
in that order, conjugates, and runs the transposed passes, which restore the order and leave the conjugate of
the result. Analysis is the conjugate transpose of synthesis, step by step.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler.language import (
    Complexes,
    Ints,
    Longs,
    Reals,
    advance,
    as_uint32,
    conj,
    divide,
    inline,
    load,
    local_complexes,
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
from numbasht.kernels.ring_fft.butterflies import BUTTERFLIES, dft8
from numbasht.kernels.ring_fft.common import (
    LINE_FIELDS,
    Line,
    LineFfts,
    LineModes,
    LinePixels,
    ModeRows,
    PixelPointers,
    line_at,
    masked_pixel,
    modes_of,
    pixels_of,
)
from numbasht.kernels.ring_fft.tables import (
    BUNDLE_FIELDS,
    MIDDLE,
    PASS_FIELDS,
    TRANSPOSED,
    Bundle,
    BundleTable,
    fft_size,
)

_MATRIX_SIZE = 16  # of a bundle's mixing matrix
_NANOSECONDS_PER_POINT = 12.0


class BundleFfts(NamedTuple):
    lines: Longs  # [line, LINE_FIELDS]
    bundles: Longs  # [bundle, BUNDLE_FIELDS]
    passes: Longs  # [pass, PASS_FIELDS]
    constants: Complexes  # twiddle factors, phases and chirps
    positions: Ints  # the digit reversal of each size
    mode_rows: ModeRows
    pixels: LinePixels
    scratch: Complexes  # [thread, 2, capacity, 4]
    scratch_quads: Quads  # the same address
    scratch_reals: Reals  # the same address
    capacity: int
    maps: int


def _pass_of_radix(radix: int) -> Callable[..., None]:
    butterfly = BUTTERFLIES[radix]

    @inline
    def run_pass(work: Quads, size: int, stride: int, twiddles: Complexes, transposed: bool) -> None:
        v = local_quads(radix)
        start = 0
        while start < size:
            for offset in range(stride):
                terms = advance(work, start + offset)
                # powers[q] is the q-th power of this butterfly's root. The table leaves out q = 0.
                powers = advance(twiddles, (radix - 1) * offset - 1)
                for q in range(radix):
                    v[q] = terms[q * stride] * load(powers, q) if q and transposed else terms[q * stride]
                butterfly(v)
                for q in range(radix):
                    terms[q * stride] = v[q] * load(powers, q) if q and offset and not transposed else v[q]
            start += radix * stride

    return run_pass


_pass2, _pass3, _pass4, _pass5, _pass8 = map(_pass_of_radix, (2, 3, 4, 5, 8))


@inline
def _middle_pass(work: Quads, size: int, spectrum: Complexes) -> None:
    """Run a convolution's last forward pass, its product, and its first transposed pass, all in registers."""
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
def _run_passes(args: BundleFfts, bundle: Bundle, work: Quads) -> None:
    size = bundle.size
    fields = advance(args.passes, bundle.passes)
    while fields[0]:
        radix, stride, twiddle_offset, kind = fields[0], fields[1], fields[2], fields[3]
        twiddles = advance(args.constants, twiddle_offset)
        transposed = kind == TRANSPOSED
        if kind == MIDDLE:
            _middle_pass(work, size, advance(args.constants, bundle.table + bundle.bins))
        elif radix == 8:
            _pass8(work, size, stride, twiddles, transposed)
        elif radix == 4:
            _pass4(work, size, stride, twiddles, transposed)
        elif radix == 2:
            _pass2(work, size, stride, twiddles, transposed)
        elif radix == 3:
            _pass3(work, size, stride, twiddles, transposed)
        else:
            _pass5(work, size, stride, twiddles, transposed)
        fields = advance(fields, PASS_FIELDS)


@inline
def _mix_lanes(matrix: tuple[Quad, Quad, Quad, Quad], values: Complexes, stride: int) -> Quad:
    """Return Σ matrix[q][lane] values[q * stride]: a split line's step of radix 4, or else a gather."""
    first_half = matrix[0] * load(values, 0) + matrix[1] * load(values, stride)
    return first_half + (matrix[2] * load(values, 2 * stride) + matrix[3] * load(values, 3 * stride))


@inline
def _fft_result(args: BundleFfts, bundle: Bundle, work: Quads, k: int) -> Quad:
    """Return result k of the passes. That of a convolution still has to be multiplied by the chirp."""
    return conj(work[k]) if bundle.size != bundle.bins else work[args.positions[bundle.table + k]]


@inline
def _times_chirp(args: BundleFfts, bundle: Bundle, value: Quad, k: int) -> Quad:
    """Multiply by entry k of the chirp, if the bundle is a convolution."""
    return value * load(args.constants, bundle.table + k) if bundle.size != bundle.bins else value


@inline
def _fold_line(modes: LineModes, line: Line, bins: Complexes, adjoint: bool) -> None:
    """Add each order to its bin, or for the adjoint, give each order the conjugate of its bin.

    Order m falls in bin m - wrap * length. On a shifted line each wrap adds π to the phase, hence the sign.
    """
    for wrap in range(-((line.limit + line.length - 1) // line.length), line.limit // line.length + 1):
        order_of_bin_0 = wrap * line.length
        sign = alternating(wrap & line.shifted)
        row = modes.minus if wrap < 0 else modes.plus
        step = -1 if wrap < 0 else 1
        low = max(order_of_bin_0, -line.limit)
        high = min(order_of_bin_0 + line.length, line.limit + 1)
        for first in range(low, min(low + 2, high)):  # the orders of one parity lie side by side
            orders = advance(row, column_of(abs(first), modes.half_width))
            their_bins = advance(bins, first - order_of_bin_0)
            for k in range((high - first + 1) >> 1):
                if adjoint:
                    store(orders, step * k, scaled(conj(load(their_bins, 2 * k)), sign))
                else:
                    store(their_bins, 2 * k, load(their_bins, 2 * k) + scaled(load(orders, step * k), sign))
    if adjoint:  # order 0 is stored in both rows
        store(modes.minus, 0, conj(load(bins, 0)))


@inline
def _copy_strided(
    pixels: LinePixels, pointers: PixelPointers, line: Line, buffer: Reals, stride: int, adjoint: bool
) -> None:
    """Write a line's pixels from the buffer, or for the adjoint, read their conjugates into it."""
    for pixel in range(as_uint32(line.length)):
        parts = advance(buffer, 2 * stride * pixel)
        at = as_uint32(pixel * pointers.stride)
        if adjoint:
            value = complex(float(pointers.real[at]), float(pointers.imaginary[at]))
            value = masked_pixel(pixels, line, value)
            parts[0], parts[1] = value.real, -value.imag
        else:
            real, imaginary = parts[0], parts[1]
            pointers.real[at] = real
            if pointers.has_imaginary:
                pointers.imaginary[at] = imaginary


@inline
def _copy_line(
    pixels: LinePixels, pointers: PixelPointers, line: Line, buffer: Reals, stride: int, adjoint: bool
) -> None:
    if stride == 1 and pointers.stride == 1:  # with constant strides, the loop vectorises
        contiguous = PixelPointers(pointers.real, pointers.imaginary, 1, pointers.has_imaginary)
        _copy_strided(pixels, contiguous, line, buffer, 1, adjoint)
    else:
        _copy_strided(pixels, pointers, line, buffer, stride, adjoint)


@inline
def _line_of(args: BundleFfts, bundle: Bundle, number: int) -> Line:
    return line_at(advance(args.lines, LINE_FIELDS * (bundle.first_line + number)))


@inline
def _copy_pixels(args: BundleFfts, bundle: Bundle, map_index: int, buffer: Reals, adjoint: bool) -> None:
    """Copy the pixels of a bundle. A whole line's lie in one lane, and a split line's fill all four."""
    pixels = args.pixels
    for number in range(bundle.lines):
        line = _line_of(args, bundle, number)
        lane = advance(buffer, 2 * number)
        stride = 4 if line.length == bundle.bins else 1
        if pixels.numbers.single:
            singles = pixels_of(pixels.numbers.singles, pixels, line, map_index)
            _copy_line(pixels, singles, line, lane, stride, adjoint)
        else:
            reals = pixels_of(pixels.numbers.reals, pixels, line, map_index)
            _copy_line(pixels, reals, line, lane, stride, adjoint)


@inline
def _fold_modes(args: BundleFfts, bundle: Bundle, map_index: int, bins: Complexes, adjoint: bool) -> None:
    """Fold the modes of a bundle's lines, whose bins lie one line after another."""
    for number in range(bundle.lines):
        line = _line_of(args, bundle, number)
        modes = modes_of(args.mode_rows, line, map_index)
        _fold_line(modes, line, advance(bins, number * line.length), adjoint)


@inline
def _clear(values: Complexes, start: int, end: int) -> None:
    for index in range(start, end):
        store(values, index, 0j)


def ring_ffts(adjoint: bool) -> Callable[[BundleFfts, int, int], None]:
    """Return the task that transforms one bundle of one map."""

    def task(args: BundleFfts, number: int, thread: int) -> None:
        bundle_number, map_index = divide(number, args.maps)
        row = advance(args.bundles, BUNDLE_FIELDS * bundle_number)
        bundle = Bundle(row[0], row[1], row[2], row[3], row[4], row[5], row[6])
        bins = bundle.bins
        buffer = advance(args.scratch, 8 * args.capacity * thread)
        buffer_reals = advance(args.scratch_reals, 16 * args.capacity * thread)
        work = advance(args.scratch_quads, args.capacity * (2 * thread + 1))
        entries = advance(args.constants, bundle.phases + _MATRIX_SIZE * adjoint)
        matrix = load_quad(entries, 0), load_quad(entries, 4), load_quad(entries, 8), load_quad(entries, 12)
        phases = advance(args.constants, bundle.phases + 2 * _MATRIX_SIZE)

        _clear(buffer, 4 * (args.capacity + bins), 4 * (args.capacity + bundle.size))  # this pads `work`
        # Synthesis adds into its bins. Analysis overwrites them, except in the lanes that have no line.
        if not adjoint or (bundle.lines < 4 and _line_of(args, bundle, 0).length == bins):
            _clear(buffer, 0, 4 * bins)
        if adjoint:
            _copy_pixels(args, bundle, map_index, buffer_reals, True)
            for k in range(bins):
                work[k] = _times_chirp(args, bundle, load_quad(buffer, 4 * k), k)
        else:
            _fold_modes(args, bundle, map_index, buffer, False)
            for k in range(bins):
                work[k] = _mix_lanes(matrix, advance(buffer, k), bins) * load_quad(phases, 4 * k)

        _run_passes(args, bundle, work)

        if adjoint:
            lanes = local_complexes(4)
            for k in range(bins):
                store_quad(lanes, 0, _fft_result(args, bundle, work, k) * load_quad(phases, 4 * k))
                store_quad(lanes, 0, _mix_lanes(matrix, lanes, 1))
                for q in range(4):
                    store(buffer, k + q * bins, load(lanes, q))
            _fold_modes(args, bundle, map_index, buffer, True)
        else:
            for k in range(bins):
                store_quad(buffer, 4 * k, _times_chirp(args, bundle, _fft_result(args, bundle, work, k), k))
            _copy_pixels(args, bundle, map_index, buffer_reals, False)

    return task


def scratch_bytes(backend: CpuBackend, longest_line: int) -> int:
    """Estimate the size of all the threads' buffers."""
    size = fft_size(longest_line // 4 if longest_line % 4 == 0 else longest_line)
    return 8 * backend.complex_bytes * size * most_threads()


def line_ffts(backend: CpuBackend, lines: Integers) -> LineFfts:
    """Build the tables for the FFTs of these lines, and return the function that gives their launches."""
    table = BundleTable(lines)
    arrays = lines, table.bundles, table.passes, table.constants, table.positions
    uploaded = [backend.upload(array) for array in arrays]
    # `launches` must not refer to `table`, or it would keep those arrays alive.
    bundle_count = len(table.bundles)
    capacity = table.largest_size
    nanoseconds_per_map = _NANOSECONDS_PER_POINT * table.total_points

    def launches(mode_rows: ModeRows, pixels: LinePixels, maps: int, adjoint: bool) -> list[Launch]:
        tasks = bundle_count * maps
        threads = min(tasks, most_threads())
        scratch = backend.workspace("fft", 8 * backend.complex_bytes * capacity * threads)
        args = BundleFfts._make([*uploaded, mode_rows, pixels, scratch, scratch, scratch, capacity, maps])
        return [Tasks(backend.kernel(ring_ffts, adjoint), args, tasks, nanoseconds_per_map * maps, threads)]

    return launches
