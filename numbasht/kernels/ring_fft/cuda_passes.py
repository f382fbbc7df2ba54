"""The passes of a block's FFTs, which run in place in shared memory on several rows at once.

A *cell* is one complex number of shared memory. In each pass a thread loads the cells of one butterfly,
transforms them in registers, multiplies by twiddle factors, and stores them back. The passes of a direct FFT
(decimation in frequency) leave the results in digit-reversed order. A convolution multiplies them by a
spectrum in that order, conjugates, and runs passes with the strides in the opposite order. Those restore the
natural order, and leave the conjugate of the convolution.

One compiled kernel serves every length, as it reads its passes from a table.
"""

import cmath
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.language import Complexes, Ints, advance, conj, inline, load, local_complexes, times_i
from numbasht._compiler.unrolling import choose, high_product, unrolled, word
from numbasht.kernels.ring_fft.butterflies import BUTTERFLIES

RADICES = 2, 3, 4, 5, 6, 8, 9, 10, 12, 16
MIDDLE_RADIX = 16

# These are the kinds of pass. A row is a series of spans of radix × stride entries, and a butterfly takes
# the entries at one offset within each stride of its span.
NO_TWIDDLES = 0
TWIDDLES_BY_OFFSET = 1  # a forward pass
TWIDDLES_BY_SPAN = 2  # a pass on a convolution's way back
MIDDLE = 3  # a convolution's last forward pass, its product with the spectrum, and its first pass back


class Padding(NamedTuple):
    """Where a row has spare cells, which spread the accesses of every pass over the memory's banks.

    They leave the cells of each butterfly evenly spaced. A reciprocal of 0 means that there are none.
    """

    pitch: int  # cells from one row to the next
    last_radix_reciprocal: int  # a spare cell follows each butterfly of the last pass
    first_stride_reciprocal: int  # and another follows each stride of the first pass


class Pass(NamedTuple):
    """One row of the table of passes."""

    radix: int  # 0 ends the passes of an FFT
    kind: int
    butterflies: int  # in each row
    butterflies_reciprocal: int
    stride: int  # between a butterfly's entries
    stride_reciprocal: int
    cell_stride: int  # the same stride, with the padding
    twiddles: int  # an offset into the table of roots, which has [offset or span, 2]: w and w⁴


PASS_FIELDS = len(Pass._fields)


def reciprocal(divisor: int) -> int:
    """Return the fixed-point number with which `quotient` divides by `divisor`."""
    return (2**32 - 1) // divisor


@unrolled
def quotient(number: int, divisor_reciprocal: int) -> int:
    """Divide with a single multiplication. The number and the divisor must be below 2**16."""
    return high_product(number + 1, divisor_reciprocal)


@unrolled
def cell_of(padding: Padding, index: int) -> int:
    """Return the cell that holds entry `index` of a row."""
    after_butterflies = index + quotient(index, padding.last_radix_reciprocal)
    return after_butterflies + quotient(index, padding.first_stride_reciprocal)


def dft(terms: list[Any]) -> list[Any]:
    """Return the transform of a few terms. It runs while an `unrolled` helper is being compiled.

    A composite length is split in two, as Cooley and Tukey do. If the two factors are coprime, Good's order
    of the terms makes twiddle factors unnecessary.
    """
    radix = len(terms)
    if radix in BUTTERFLIES:
        results = list(terms)
        BUTTERFLIES[radix](results)
        return results
    height = next(factor for factor in (4, 2, 3) if radix % factor == 0)
    width = radix // height
    coprime = math.gcd(height, width) == 1
    step = height if coprime else 1
    columns = [dft([terms[(width * a + step * b) % radix] for a in range(height)]) for b in range(width)]
    rows = [
        dft([_times_root(column[a], 0 if coprime else a * b / radix) for b, column in enumerate(columns)])
        for a in range(height)
    ]
    return [rows[k % height][k % width if coprime else k // height] for k in range(radix)]


def _times_root(value: complex, fraction: float) -> complex:
    """Multiply by the constant exp(2πi fraction)."""
    if fraction == 0:
        return value
    return times_i(value) if fraction == 0.25 else value * cmath.rect(1, math.tau * fraction)


@unrolled
def _multiply_and_transform_back(v: Complexes, spectrum: Complexes, spectrum_stride: int) -> None:
    products = [conj(v[q] * spectrum[spectrum_stride * q]) for q in range(MIDDLE_RADIX)]
    for q, value in enumerate(dft(products)):
        v[q] = value


def _butterfly_of_radix(radix: int) -> Callable[..., None]:
    @unrolled
    def load_and_transform(v: Complexes, cells: Complexes, stride: int) -> None:
        for q, value in enumerate(dft([cells[stride * q] for q in range(radix)])):
            v[q] = value

    @unrolled
    def apply_twiddles(v: Complexes, root: complex, fourth_power: complex) -> None:
        """Multiply v[q] by root**q. Powers of the root alone would magnify its rounding up to 15 times."""
        powers = {1: root, 4: fourth_power}
        for q in range(1, radix):
            if q not in powers:
                low = 1 if q < 4 else q % 4 or 4
                powers[q] = powers[q - low] * powers[low]
            v[q] *= powers[q]

    @unrolled
    def store_results(v: Complexes, cells: Complexes, stride: int) -> None:
        for q in range(radix):
            cells[stride * q] = v[q]

    @inline
    def butterfly(
        cells: Complexes, stride: int, roots: Complexes, kind: int, spectrum: Complexes, spectrum_stride: int
    ) -> None:
        v = local_complexes(radix)
        root, fourth_power = load(roots, 0), load(roots, 1)
        load_and_transform(v, cells, stride)
        if radix == MIDDLE_RADIX and kind == MIDDLE:
            _multiply_and_transform_back(v, spectrum, spectrum_stride)
        if kind != NO_TWIDDLES:
            apply_twiddles(v, root, fourth_power)
        store_results(v, cells, stride)

    return butterfly


_radix2, _radix3, _radix4, _radix5, _radix6, _radix8, _radix9, _radix10, _radix12, _radix16 = map(
    _butterfly_of_radix, RADICES
)


@unrolled
def _locate_butterfly(padding: Padding, fft_pass: Pass, index: int) -> tuple[int, int, int]:
    """Return a butterfly's first cell, the offset of its twiddle factors, and its number within its row."""
    row = quotient(index, fft_pass.butterflies_reciprocal)
    number = index - row * fft_pass.butterflies
    span = quotient(number, fft_pass.stride_reciprocal)
    first_entry = number + span * fft_pass.stride * (fft_pass.radix - 1)
    first_cell = row * padding.pitch + cell_of(padding, first_entry)
    twiddle = choose(fft_pass.kind < TWIDDLES_BY_SPAN, number - span * fft_pass.stride, span)
    return first_cell, fft_pass.twiddles + choose(fft_pass.kind < TWIDDLES_BY_OFFSET, 0, 2 * twiddle), number


@inline
def _run_pass(
    cells: Complexes, rows: int, padding: Padding, fft_pass: Pass, roots: Complexes, spectrum: Complexes
) -> None:
    """Share the butterflies of all the rows among all the block's threads."""
    index = simt.opaque(simt.thread())
    radix = fft_pass.radix
    while index < word(rows * fft_pass.butterflies):
        simt.keep_rolled()
        first_cell, twiddles, number = _locate_butterfly(padding, fft_pass, index)
        # If the optimiser saw these strides, it would keep all their multiples in registers.
        stride = simt.opaque(fft_pass.cell_stride)
        spectrum_stride = simt.opaque(fft_pass.butterflies)
        operands = (
            advance(cells, first_cell),
            stride,
            advance(roots, twiddles),
            fft_pass.kind,
            advance(spectrum, number),
            spectrum_stride,
        )
        if radix == 16:
            _radix16(*operands)
        elif radix == 12:
            _radix12(*operands)
        elif radix == 10:
            _radix10(*operands)
        elif radix == 9:
            _radix9(*operands)
        elif radix == 8:
            _radix8(*operands)
        elif radix == 6:
            _radix6(*operands)
        elif radix == 5:
            _radix5(*operands)
        elif radix == 4:
            _radix4(*operands)
        elif radix == 3:
            _radix3(*operands)
        else:
            _radix2(*operands)
        index = word(index + simt.threads())


@inline
def run_passes(
    cells: Complexes,  # [rows, padding.pitch]
    rows: int,
    padding: Padding,
    passes: Ints,  # [pass, PASS_FIELDS]
    roots: Complexes,
    spectrum: Complexes,  # [MIDDLE_RADIX, butterfly of the middle pass]; a direct FFT does not read it
) -> None:
    """Transform every row. The whole block must call this, as it has a barrier before and after each pass."""
    while True:
        fft_pass = Pass(
            passes[0], passes[1], passes[2], passes[3], passes[4], passes[5], passes[6], passes[7]
        )
        simt.barrier()
        if not fft_pass.radix:
            break
        _run_pass(cells, rows, padding, fft_pass, roots, spectrum)
        passes = advance(passes, PASS_FIELDS)
