"""The lines that the ring FFTs transform, and how both devices reach a line's modes and pixels.

A *line* is one complex FFT with modes Z_m, |m| <= limit. For complex maps it is a ring, with Z_m in one
channel and Z_-m in the next. For real maps it is north + i south, and a pair's two rows are Z_m and Z_-m.
`kernels/legendre/common.py` says how the rows are stored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numbasht._compiler.language import (
    Complexes,
    Longs,
    Reals,
    advance,
    conj,
    divide,
    inline,
    load,
    narrow,
    scaled,
    store,
)
from numbasht._devices.base import Launch
from numbasht.kernels.angles import phase_of
from numbasht.kernels.arithmetic import alternating
from numbasht.kernels.arrays import Numbers, seen_part, write_real
from numbasht.kernels.legendre.common import (
    column_of,
)


class Line(NamedTuple):
    length: int
    shifted: int  # 1 if the first pixel is half a step from the origin
    limit: int
    plus: int  # the rows of Z_m and Z_-m, as offsets into a map's modes
    minus: int
    real_part: int  # the first pixel of each part, as an offset into a map's real numbers
    imaginary_part: int  # -1 if there is none


LINE_FIELDS = len(Line._fields)


class ModeRows(NamedTuple):
    modes: Complexes
    half_width: int
    map_stride: int


class Rows(NamedTuple):
    """One line's modes."""

    plus: Complexes
    minus: Complexes
    half_width: int


class Aliasing(NamedTuple):
    lines: Longs
    mode_rows: ModeRows


class Turning(NamedTuple):
    lines: Longs
    ticks: Longs  # [line]: with `rests`, φ₀ as an `exact_angle`
    rests: Reals
    mode_rows: ModeRows
    adjoint: int


@inline
def line_at(row: Longs) -> Line:
    return Line(narrow(row[0]), narrow(row[1]), narrow(row[2]), row[3], row[4], row[5], row[6])


@inline
def rows_of(mode_rows: ModeRows, line: Line, map_index: int) -> Rows:
    own = advance(mode_rows.modes, map_index * mode_rows.map_stride)
    return Rows(advance(own, line.plus), advance(own, line.minus), mode_rows.half_width)


@inline
def mode_at(rows: Rows, m: int) -> Complexes:
    return advance(rows.plus if m >= 0 else rows.minus, column_of(abs(m), rows.half_width))


@inline
def first_alias(line: Line, bin_index: int) -> tuple[int, float]:
    """The lowest order that falls in a bin, and its sign relative to the order `bin_index`."""
    wraps = divide(bin_index + line.limit, line.length)[0]
    return bin_index - wraps * line.length, alternating(wraps & line.shifted)


@inline
def spread_bin(rows: Rows, line: Line, bin_index: int, value: complex) -> None:
    """Give every order that falls in a bin its value."""
    if bin_index == 0:
        store(rows.minus, 0, value)
    if line.limit < line.length:  # nearly every line: at most one order of each sign
        below = narrow(line.length - bin_index)
        if narrow(bin_index) <= narrow(line.limit):
            store(rows.plus, column_of(bin_index, rows.half_width), value)
        if below <= narrow(line.limit):
            store(rows.minus, column_of(below, rows.half_width), scaled(value, alternating(line.shifted)))
        return
    m, sign = first_alias(line, bin_index)
    while m <= line.limit:
        store(mode_at(rows, m), 0, scaled(value, sign))
        m, sign = m + line.length, sign * alternating(line.shifted)


@inline
def alias_modes(args: Aliasing, bin_index: int, line_number: int, map_index: int) -> None:
    """What a ring FFT and its adjoint do to one bin's modes, apart from a factor of the ring's length."""
    line = line_at(advance(args.lines, LINE_FIELDS * line_number))
    if bin_index < line.length:
        rows, total = rows_of(args.mode_rows, line, map_index), 0j
        m, sign = first_alias(line, bin_index)
        while m <= line.limit:
            total += scaled(load(mode_at(rows, m), 0), sign)
            m, sign = m + line.length, sign * alternating(line.shifted)
        spread_bin(rows, line, bin_index, total)


@inline
def restore_order_zero(args: Aliasing, line_number: int, _row: int, map_index: int) -> None:
    """A westward line's rows are exchanged, but a complex map has order 0 only in its first channel."""
    rows = rows_of(args.mode_rows, line_at(advance(args.lines, LINE_FIELDS * line_number)), map_index)
    store(rows.plus, 0, load(rows.minus, 0))


@inline
def turn_modes(args: Turning, m: int, line_number: int, map_index: int) -> None:
    """Multiply Z_m and Z_-m by exp(±i m φ₀), for a line whose first pixel lies at any φ₀."""
    line = line_at(advance(args.lines, LINE_FIELDS * line_number))
    if 0 < m <= line.limit:
        rows, factor = (
            rows_of(args.mode_rows, line, map_index),
            phase_of(args.ticks[line_number], args.rests[line_number], m),
        )
        plus, minus = mode_at(rows, m), mode_at(rows, -m)
        store(plus, 0, load(plus, 0) * (factor if args.adjoint else conj(factor)))
        store(minus, 0, load(minus, 0) * (conj(factor) if args.adjoint else factor))


class Cut(NamedTuple):
    """Lines' parts that count as zero: those that start less than `length` past these offsets."""

    real_part: int = 0
    imaginary_part: int = 0
    length: int = 0


class LinePixels(NamedTuple):
    numbers: Numbers
    interleaved: int  # 1 if the array is complex
    map_stride: int  # in real numbers
    skip_unseen: int
    cut: Cut = Cut()


# Given (modes, pixels, maps, adjoint), it returns the launches that transform a table of lines.
LineFfts = Callable[[ModeRows, LinePixels, int, bool], list[Launch]]


class Parts(NamedTuple):
    """One line's pixels, in either precision. A line with no imaginary part has its real one twice."""

    real: Any
    imaginary: Any
    stride: int
    both: bool


@inline
def parts_of(numbers: Any, pixels: LinePixels, line: Line, map_index: int) -> Parts:
    """`numbers` is `pixels.numbers.singles` or `reals`, so that a caller chooses outside its loop."""
    own, both = advance(numbers, map_index * pixels.map_stride), line.imaginary_part >= 0
    imaginary = advance(own, line.imaginary_part if both else line.real_part)
    return Parts(advance(own, line.real_part), imaginary, 1 + pixels.interleaved, both)


@inline
def read_pixel(parts: Parts, pixel: int) -> complex:
    at = narrow(pixel * parts.stride)
    return complex(float(parts.real[at]), float(parts.imaginary[at]))


@inline
def cleaned(pixels: LinePixels, line: Line, value: complex) -> complex:
    """What `read_pixel` gave, without UNSEEN values, or a part that the line lacks or that is cut."""
    if pixels.skip_unseen:
        value = complex(seen_part(value.real), seen_part(value.imag))
    cut = pixels.cut
    no_real = (cut.real_part <= line.real_part) & (line.real_part < cut.real_part + cut.length)
    is_cut = (cut.imaginary_part <= line.imaginary_part) & (
        line.imaginary_part < cut.imaginary_part + cut.length
    )
    return complex(0.0 if no_real else value.real, 0.0 if is_cut | (line.imaginary_part < 0) else value.imag)


@inline
def write_pixel(parts: Parts, pixel: int, value: complex) -> None:
    at = narrow(pixel * parts.stride)
    parts.real[at] = value.real
    if parts.both:
        parts.imaginary[at] = value.imag


@inline
def clear_cut(pixels: LinePixels, index: int, part: int, map_index: int) -> None:
    """The transpose of reading with a cut, for maps of real numbers."""
    first = pixels.cut.imaginary_part if part else pixels.cut.real_part
    write_real(pixels.numbers, map_index * pixels.map_stride + first + index, 0.0)
