"""Ring modes: how they are stored, and the lines that the ring FFTs read them as.

A *line* is one complex FFT with modes Z_m, |m| <= limit. For complex maps it is a ring: a pair's two
rows are its north and south rings, with Z_m in one channel and Z_-m in the next. For real maps it is
north + i south, and the two rows are Z_m and Z_-m. A row has the even orders first, then the odd ones,
so that a group's orders lie side by side.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht.kernels.angles import phase_of
from numbasht.kernels.arithmetic import alternating, conj, scaled, times_i
from numbasht.kernels.language import Complexes, Longs, Reals, advance, divide, inline, load, narrow, store
from numbasht.kernels.records import Legendre, Pairs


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
def column_of(m: int, half_width: int) -> int:
    return narrow((narrow(m) >> 1) + (m & 1) * half_width)


@inline
def mode_index(pairs: Pairs, channel: int, pair: int, m: int) -> int:
    """Of a pair's first row; the second is 2 * half_width further on."""
    return (channel * pairs.total + pair) * 4 * pairs.half_width + column_of(m, pairs.half_width)


@inline
def rows_from_rings(north: complex, south: complex, real: int) -> tuple[complex, complex]:
    if real:
        return north + times_i(south), conj(north) + times_i(conj(south))
    return north, south


@inline
def rings_from_rows(first: complex, second: complex, real: int) -> tuple[complex, complex]:
    if real:
        return scaled(first + conj(second), 0.5), scaled(times_i(conj(second) - first), 0.5)
    return first, second


@inline
def rows_from_parts(args: Legendre, pair: int, even: complex, odd: complex) -> tuple[complex, complex]:
    """A pair's modes, given the sums of the even and of the odd degrees."""
    scale = args.pair_scales[pair]
    even, odd = scaled(even, scale), scaled(odd, scale * args.pairs.cos[pair])
    return rows_from_rings(
        even + odd, even - odd if args.pairs.mirrored[pair] else scaled(even, 0.0), args.real
    )


@inline
def store_parts(args: Legendre, channel: int, pair: int, m: int, even: complex, odd: complex) -> None:
    pairs = args.pairs
    if m <= pairs.limits[pair]:
        first, second = rows_from_parts(args, pair, even, odd)
        at = mode_index(pairs, channel, pair, m)
        store(args.modes, at, first)
        store(args.modes, at + 2 * pairs.half_width, second)


@inline
def load_rows(pairs: Pairs, modes: Complexes, channel: int, pair: int, m: int) -> tuple[complex, complex]:
    first, second = 0j, 0j
    if m <= pairs.limits[pair]:
        at = mode_index(pairs, channel, pair, m)
        first, second = load(modes, at), load(modes, at + 2 * pairs.half_width)
    return first, second


@inline
def parts_from_rows(args: Legendre, pair: int, first: complex, second: complex) -> tuple[complex, complex]:
    """With `load_rows`, the adjoint of `store_parts`."""
    north, south = rings_from_rows(first, second, args.real)
    south = south if args.pairs.mirrored[pair] else scaled(north, 0.0)
    scale = args.pair_scales[pair]
    return scaled(north + south, scale), scaled(north - south, scale * args.pairs.cos[pair])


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
