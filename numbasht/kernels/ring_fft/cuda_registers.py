"""How a thread of the ring FFTs moves 8 points between memory and its registers, `values`.

Each helper issues the loads of all 8 points before it uses the first, so that their latencies overlap. The
`unrolled` ones compile to predicated instructions, with no loops or branches.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from numbasht._compiler.language import Complexes, Ints, advance, conj, inline, local_complexes, store
from numbasht._compiler.unrolling import choose, joined, read, unrolled, word, write
from numbasht.kernels.arrays import seen_part
from numbasht.kernels.ring_fft.common import Line, LineModes, LinePixels, masked_pixel, pixels_of
from numbasht.kernels.ring_fft.cuda_passes import Padding, cell_of, dft
from numbasht.kernels.ring_fft.cuda_tables import Piece

POINTS = 8


class Indices(NamedTuple):
    """The indices of a thread's points, which form two groups of four.

    Point 4 g + n has the index first + n inner_step + g outer_step. Those from `end` on are read as zero, and
    are not written. Neighbouring threads have consecutive values of `first`, so their accesses coalesce.
    """

    first: int
    inner_step: int
    outer_step: int
    end: int


def _unroll(indices: Indices) -> Iterator[tuple[int, int, Any]]:
    """Yield each point's place in the registers, its index, and whether that is in range."""
    for n in range(POINTS):
        index = indices.first + indices.inner_step * (n & 3) + indices.outer_step * (n >> 2)
        yield n, index, index < indices.end


# Arithmetic in the registers


@unrolled
def _horner_step(values: Complexes, ratio: complex, terms: Complexes) -> None:
    for n in range(POINTS):
        values[n] = values[n] * ratio + terms[n]


@unrolled
def _multiply_below(indices: Indices, stop: int, factor: complex, values: Complexes) -> None:
    for n, index, _ in _unroll(indices):
        values[n] = choose(index < stop, values[n] * factor, values[n])


@unrolled
def _negate(values: Complexes) -> None:
    for n in range(POINTS):
        values[n] = -values[n]


@unrolled
def apply_phases(phases: Complexes, values: Complexes) -> None:
    """Multiply by a phase that is linear in the index, and advance `phases` to the thread's next 8 points.

    `phases` holds the first point's, its ratio over an inner step, and its ratio over an outer step.
    """
    for group in range(0, POINTS, 4):
        phase = phases[0]
        for n in range(group, group + 4):
            values[n] *= phase
            phase *= phases[1]
        phases[0] *= phases[2]


@unrolled
def radix_4_pass(roots: Complexes, values: Complexes) -> None:
    """Make a butterfly of each group of four, with its twiddle factors, and advance `roots`.

    `roots` holds the first group's root of unity, and its ratio from one group to the next.
    """
    for group in range(0, POINTS, 4):
        v = dft([values[group + q] for q in range(4)])
        root = roots[0]
        square = root * root
        for q, value in enumerate((v[0], v[1] * root, v[2] * square, v[3] * (square * root))):
            values[group + q] = value
        roots[0] *= roots[1]


# Complex arrays in global memory


@unrolled
def write_array(target: Complexes, indices: Indices, values: Complexes) -> None:
    for n, index, in_range in _unroll(indices):
        write(target, index, values[n], in_range)


@unrolled
def add_array(source: Complexes, indices: Indices, values: Complexes) -> None:
    terms = [read(source, index, in_range) for _, index, in_range in _unroll(indices)]
    for n in range(POINTS):
        values[n] += terms[n]


@unrolled
def multiply_by_array(source: Complexes, indices: Indices, values: Complexes) -> None:
    factors = [read(source, index, in_range) for _, index, in_range in _unroll(indices)]
    for n in range(POINTS):
        values[n] *= factors[n]


# The rows in shared memory


@unrolled
def write_cells(cells: Complexes, padding: Padding, bins: Indices, row_step: int, values: Complexes) -> None:
    """Store the points in their bins' cells. A `row_step` of the pitch gives each of a group its own row."""
    for n, k, in_range in _unroll(bins):
        write(cells, cell_of(padding, k) + row_step * (n & 3), values[n], in_range, shared=True)


@unrolled
def add_cells(cells: Complexes, padding: Padding, bins: Indices, row_step: int, values: Complexes) -> None:
    """Add to the points what the cells that `write_cells` would fill hold already."""
    for n, k, in_range in _unroll(bins):
        values[n] += read(cells, cell_of(padding, k) + row_step * (n & 3), in_range, shared=True)


@unrolled
def read_convolution_results(
    row: Complexes, padding: Padding, bins: Indices, chirp: Complexes, values: Complexes
) -> None:
    """Load the results of a convolution, which the passes left conjugated, and multiply by the chirp."""
    chirps = [read(chirp, k, in_range) for _, k, in_range in _unroll(bins)]
    for n, k, in_range in _unroll(bins):
        values[n] = conj(read(row, cell_of(padding, k), in_range, shared=True)) * chirps[n]


@unrolled
def read_direct_results(row: Complexes, result_cells: Ints, bins: Indices, values: Complexes) -> None:
    """Load the results of a direct FFT. The table `result_cells` undoes the digit reversal."""
    cells = [read(result_cells, k, in_range) for _, k, in_range in _unroll(bins)]
    for n in range(POINTS):
        values[n] = row[cells[n]]


# A line's modes in global memory


def _column_of(modes: LineModes, m: int) -> int:
    return (m >> 1) + (m & 1) * modes.half_width


@unrolled
def _read_orders(
    modes: LineModes, points: Indices, shift: int, wrap_below: int, limit: int, values: Complexes
) -> None:
    """Read the order p + shift for each point p. Points below `wrap_below` take their next higher alias."""
    for n, point, _ in _unroll(points):
        m = point + choose(point < wrap_below, shift + points.end, shift)
        row = choose(m < 0, modes.minus, modes.plus)
        values[n] = read(row, _column_of(modes, abs(m)), abs(m) <= limit)


@inline
def fold_modes(
    modes: LineModes, line: Line, piece: Piece, points: Indices, ratio: complex, values: Complexes
) -> None:
    """Sum, for each point, the orders that equal its index modulo the piece's length, `points.end`.

    Each alias has `ratio` times the phase of the one below, so the sum is Horner's rule. The result has the
    phase of the order p + lowest_shift, for point p.
    """
    terms = local_complexes(POINTS)
    lowest_shift = word(-piece.wraps * points.end)
    shift = word(lowest_shift + (piece.aliases - 1) * points.end)
    # For the points below this one, the order p + lowest_shift is below -limit. They start an alias higher,
    # which saves a round of loads: where no orders alias, a single round reads both signs of m.
    wrap_below = word(-lowest_shift - line.limit)
    _read_orders(modes, points, shift, wrap_below, line.limit, values)
    while shift != lowest_shift:
        shift = word(shift - points.end)
        _read_orders(modes, points, shift, wrap_below, line.limit, terms)
        _horner_step(values, ratio, terms)
    if word(piece.residue | line.shifted):
        _multiply_below(points, wrap_below, ratio, values)


@unrolled
def _write_negative_orders(modes: LineModes, magnitudes: Indices, limit: int, values: Complexes) -> None:
    for n, m, in_range in _unroll(magnitudes):
        write(modes.minus, _column_of(modes, m), values[n], in_range & (m <= limit))


@unrolled
def _write_positive_orders(
    modes: LineModes, results: Indices, top: int, limit: int, values: Complexes
) -> None:
    """Write each result p to the order top - p."""
    for n, p, in_range in _unroll(results):
        write(modes.plus, _column_of(modes, top - p), values[n], in_range & (top - limit <= p))


@inline
def write_modes(modes: LineModes, line: Line, results: Indices, values: Complexes) -> None:
    """Write each result p to the order -p and to all its aliases, such as length - p."""
    if results.first == 0:  # order 0 is stored in both rows
        store(modes.plus, 0, values[0])
    shift = 0
    while shift <= word(line.limit):
        magnitudes = Indices(
            results.first + shift, results.inner_step, results.outer_step, results.end + shift
        )
        _write_negative_orders(modes, magnitudes, line.limit, values)
        if line.shifted:  # the phases of two orders that are `length` apart differ by π
            _negate(values)
        shift = word(shift + line.length)
        _write_positive_orders(modes, results, shift, line.limit, values)


# A line's pixels in global memory


@unrolled
def _read_real_and_imaginary(
    real: Any, imaginary: Any, indices: Indices, imaginary_end: int, values: Complexes
) -> None:
    for n, index, in_range in _unroll(indices):
        values[n] = joined(read(real, index, in_range), read(imaginary, index, index < imaginary_end))


@unrolled
def _write_real_and_imaginary(
    real: Any, imaginary: Any, indices: Indices, imaginary_end: int, values: Complexes
) -> None:
    for n, index, in_range in _unroll(indices):
        write(real, index, values[n].real, in_range)
        write(imaginary, index, values[n].imag, index < imaginary_end)


@inline
def _read_pixels(
    pixels: LinePixels, line: Line, map_index: int, points: Indices, shift: int, values: Complexes
) -> None:
    """Read the pixel p + shift for each point p."""
    stride = 1 + pixels.interleaved
    # A part that is cut or missing gets an empty range, and so is read as zero.
    is_kept = masked_pixel(pixels, line, 1 + 1j)
    end = stride * line.length
    first = stride * (points.first + shift)
    indices = Indices(
        first, stride * points.inner_step, stride * points.outer_step, end if is_kept.real else 0
    )
    if pixels.numbers.single:
        singles = pixels_of(pixels.numbers.singles, pixels, line, map_index)
        _read_real_and_imaginary(singles.real, singles.imaginary, indices, end if is_kept.imag else 0, values)
    else:
        reals = pixels_of(pixels.numbers.reals, pixels, line, map_index)
        _read_real_and_imaginary(reals.real, reals.imaginary, indices, end if is_kept.imag else 0, values)
    if pixels.skip_unseen:
        for n in range(POINTS):
            values[n] = complex(seen_part(values[n].real), seen_part(values[n].imag))


@inline
def fold_pixels(
    pixels: LinePixels, line: Line, map_index: int, points: Indices, ratio: complex, values: Complexes
) -> None:
    """Sum, for each point p, the pixels p + q `points.end` times ratio**q, by Horner's rule."""
    terms = local_complexes(POINTS)
    shift = word(line.length - points.end)
    _read_pixels(pixels, line, map_index, points, shift, values)
    while shift:
        shift = word(shift - points.end)
        _read_pixels(pixels, line, map_index, points, shift, terms)
        _horner_step(values, ratio, terms)


@inline
def write_pixels(pixels: LinePixels, line: Line, map_index: int, results: Indices, values: Complexes) -> None:
    """Write each result p to the line's pixel p."""
    imaginary_end = results.end if line.imaginary_start >= 0 else 0
    if pixels.numbers.single:
        singles = pixels_of(pixels.numbers.singles, pixels, line, map_index)
        stride = 1 + pixels.interleaved
        first, inner_step, outer_step, end = results
        indices = Indices(stride * first, stride * inner_step, stride * outer_step, stride * end)
        _write_real_and_imaginary(singles.real, singles.imaginary, indices, stride * imaginary_end, values)
    elif not pixels.interleaved:
        reals = pixels_of(pixels.numbers.reals, pixels, line, map_index)
        _write_real_and_imaginary(reals.real, reals.imaginary, results, imaginary_end, values)
    else:  # whole complex numbers fill their sectors of memory, where separate parts would each fill half
        first_pixel = (map_index * pixels.map_stride + line.real_start) >> 1
        write_array(advance(pixels.numbers.complexes, first_pixel), results, values)
