"""A block's FFTs or convolutions, in place in shared memory, of several rows side by side.

A pass makes butterflies and then multiplies by their twiddle factors. Those of a plain transform take natural
order to a scrambled one. A convolution conjugates its product, and transforms that where it lies, with the
strides in the opposite order. This leads back, to the conjugate of the result.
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
TURN_RADIX = 16
# What a pass's twiddle factors depend on: nothing, or a butterfly's place within or above its stride.
# TURN is the middle of a convolution: the last pass, the product, and the first pass back.
BARE, WITHIN, ABOVE, TURN = range(4)


class Padding(NamedTuple):
    """Spare cells that spread every stride over the banks. They leave a butterfly's cells evenly spaced."""

    pitch: int  # from one row to the next
    per_group: int  # reciprocals: a cell may follow each butterfly of the last pass, and each first stride
    per_stride: int


class Pass(NamedTuple):
    radix: int  # 0 ends the table
    kind: int
    butterflies: int  # in a row
    per_row: int  # its reciprocal
    stride: int
    per_stride: int
    cell_stride: int
    roots: int  # [place, 2]: the twiddle factor w, and w⁴


PASS_FIELDS = len(Pass._fields)


def reciprocal(divisor: int) -> int:
    return (2**32 - 1) // divisor


@unrolled
def quotient(number: int, per_divisor: int) -> int:
    """By one product with a `reciprocal`. The number and the divisor must be below 2**16."""
    return high_product(number + 1, per_divisor)


@unrolled
def cell(padding: Padding, index: int) -> int:
    return index + quotient(index, padding.per_group) + quotient(index, padding.per_stride)


def dft(terms: list[Any]) -> list[Any]:
    """For `unrolled` helpers. Coprime factors need only Good's order of the terms, and no twiddle factors."""
    radix = len(terms)
    if radix in BUTTERFLIES:
        BUTTERFLIES[radix](results := list(terms))
        return results
    height = next(factor for factor in (4, 2, 3) if radix % factor == 0)
    width = radix // height
    step = height if (coprime := math.gcd(height, width) == 1) else 1
    columns = [dft([terms[(width * a + step * b) % radix] for a in range(height)]) for b in range(width)]
    rows = [
        dft([column[a] if coprime else _turned(column[a], a * b / radix) for b, column in enumerate(columns)])
        for a in range(height)
    ]
    return [rows[k % height][k % width if coprime else k // height] for k in range(radix)]


def _turned(value: complex, turns: float) -> complex:
    return (
        value if turns == 0 else times_i(value) if turns == 0.25 else value * cmath.rect(1, math.tau * turns)
    )


def _butterfly(radix: int) -> Callable[..., None]:
    @unrolled
    def begin(v: Complexes, cells: Complexes, stride: int) -> None:
        for q, value in enumerate(dft([cells[stride * q] for q in range(radix)])):
            v[q] = value

    @unrolled
    def twiddle(v: Complexes, root: complex, fourth: complex) -> None:
        """v[q] *= root**q. Powers of the root alone would magnify its rounding up to 15 times."""
        powers = {1: root, 4: fourth}
        for q in range(1, radix):
            if q not in powers:
                low = 1 if q < 4 else q % 4 or 4
                powers[q] = powers[q - low] * powers[low]
            v[q] *= powers[q]

    @unrolled
    def end(v: Complexes, cells: Complexes, stride: int) -> None:
        for q in range(radix):
            cells[stride * q] = v[q]

    @inline
    def run(
        cells: Complexes, stride: int, roots: Complexes, kind: int, spectrum: Complexes, step: int
    ) -> None:
        v, root, fourth = local_complexes(radix), load(roots, 0), load(roots, 1)
        begin(v, cells, stride)
        if radix == TURN_RADIX and kind == TURN:
            _turn(v, spectrum, step)
        if kind != BARE:
            twiddle(v, root, fourth)
        end(v, cells, stride)

    return run


@unrolled
def _turn(v: Complexes, spectrum: Complexes, step: int) -> None:
    for q, value in enumerate(dft([conj(v[q] * spectrum[step * q]) for q in range(TURN_RADIX)])):
        v[q] = value


_by2, _by3, _by4, _by5, _by6, _by8, _by9, _by10, _by12, _by16 = map(_butterfly, RADICES)


@unrolled
def _place(padding: Padding, own: Pass, index: int) -> tuple[int, int, int]:
    """A butterfly's first cell, its twiddle factors, and its number within its row."""
    row = quotient(index, own.per_row)
    number = index - row * own.butterflies
    above = quotient(number, own.per_stride)
    first = row * padding.pitch + cell(padding, number + above * own.stride * (own.radix - 1))
    place = choose(own.kind < ABOVE, number - above * own.stride, above)
    return first, own.roots + choose(own.kind < WITHIN, 0, 2 * place), number


@inline
def _pass(
    work: Complexes, rows: int, padding: Padding, own: Pass, roots: Complexes, spectrum: Complexes
) -> None:
    index, radix = simt.opaque(simt.thread()), own.radix
    while index < word(rows * own.butterflies):
        simt.keep_rolled()
        first, place, number = _place(padding, own, index)
        stride, step = simt.opaque(own.cell_stride), simt.opaque(own.butterflies)
        operands = (
            advance(work, first),
            stride,
            advance(roots, place),
            own.kind,
            advance(spectrum, number),
            step,
        )
        if radix == 16:
            _by16(*operands)
        elif radix == 12:
            _by12(*operands)
        elif radix == 10:
            _by10(*operands)
        elif radix == 9:
            _by9(*operands)
        elif radix == 8:
            _by8(*operands)
        elif radix == 6:
            _by6(*operands)
        elif radix == 5:
            _by5(*operands)
        elif radix == 4:
            _by4(*operands)
        elif radix == 3:
            _by3(*operands)
        else:
            _by2(*operands)
        index = word(index + simt.threads())


@inline
def transform(
    work: Complexes, rows: int, padding: Padding, passes: Ints, roots: Complexes, spectrum: Complexes
) -> None:
    """With barriers before, between and after the passes. `spectrum` is [term of the turn, butterfly]."""
    while True:
        own = Pass(passes[0], passes[1], passes[2], passes[3], passes[4], passes[5], passes[6], passes[7])
        simt.barrier()
        if not own.radix:
            break
        _pass(work, rows, padding, own, roots, spectrum)
        passes = advance(passes, PASS_FIELDS)
