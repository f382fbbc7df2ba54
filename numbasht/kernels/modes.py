"""Ring modes: how they are stored, and the lines that the ring FFTs read them as.

A *line* is one complex FFT with modes Z_m, |m| <= limit. For complex maps it is a ring: a pair's two
rows are its north and south rings, with Z_m in one channel and Z_-m in the next. For real maps it is
north + i south, and the two rows are Z_m and Z_-m. A row has the even orders first, then the odd ones,
so that a group's orders lie side by side.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht.kernels.arithmetic import alternating, conj, scaled, times_i
from numbasht.kernels.language import Complexes, Longs, advance, divide, inline, load, store
from numbasht.kernels.records import Legendre, Numbers, Pairs

UNSEEN = -1.6375e30
UNSEEN_TOLERANCE = 1e-5 * abs(UNSEEN)  # wide enough for single precision, and for arithmetic on a map


class Line(NamedTuple):
    length: int
    shifted: int  # 1 if the first pixel is half a step from the origin
    limit: int
    plus: int  # the rows of Z_m and Z_-m, as offsets into a map's modes
    minus: int
    real_part: int  # the first pixel of each part, as an offset into a map's real numbers
    imaginary_part: int  # -1 if there is none


LINE_FIELDS = len(Line._fields)


class Spectra(NamedTuple):
    modes: Complexes
    half_width: int
    map_stride: int


class Pixels(NamedTuple):
    numbers: Numbers
    interleaved: int  # 1 if the array is complex
    map_stride: int  # in real numbers
    skip_unseen: int


class Aliasing(NamedTuple):
    lines: Longs
    spectra: Spectra


@inline
def column_of(m: int, half_width: int) -> int:
    return (m >> 1) + (m & 1) * half_width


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
def store_parts(args: Legendre, channel: int, pair: int, m: int, even: complex, odd: complex) -> None:
    """Store a pair's modes, given the sums of the even and of the odd degrees."""
    pairs = args.pairs
    if m <= pairs.limits[pair]:
        scale = args.pair_scales[pair]
        even, odd = scaled(even, scale), scaled(odd, scale * pairs.cos[pair])
        first, second = rows_from_rings(even + odd, even - odd if pairs.mirrored[pair] else 0j, args.real)
        at = mode_index(pairs, channel, pair, m)
        store(args.modes, at, first)
        store(args.modes, at + 2 * pairs.half_width, second)


@inline
def load_rows(args: Legendre, channel: int, pair: int, m: int) -> tuple[complex, complex]:
    pairs, first, second = args.pairs, 0j, 0j
    if m <= pairs.limits[pair]:
        at = mode_index(pairs, channel, pair, m)
        first, second = load(args.modes, at), load(args.modes, at + 2 * pairs.half_width)
    return first, second


@inline
def parts_from_rows(args: Legendre, pair: int, first: complex, second: complex) -> tuple[complex, complex]:
    """With `load_rows`, the adjoint of `store_parts`."""
    north, south = rings_from_rows(first, second, args.real)
    south = south if args.pairs.mirrored[pair] else 0j
    scale = args.pair_scales[pair]
    return scaled(north + south, scale), scaled(north - south, scale * args.pairs.cos[pair])


@inline
def line_at(row: Longs) -> Line:
    return Line(row[0], row[1], row[2], row[3], row[4], row[5], row[6])


@inline
def line_index(spectra: Spectra, line: Line, map_index: int, m: int) -> int:
    row = line.plus if m >= 0 else line.minus
    return map_index * spectra.map_stride + row + column_of(abs(m), spectra.half_width)


@inline
def first_alias(line: Line, bin_index: int) -> tuple[int, float]:
    """The lowest order that falls in a bin, and its sign relative to the order `bin_index`."""
    wraps = divide(bin_index + line.limit, line.length)[0]
    return bin_index - wraps * line.length, alternating(wraps & line.shifted)


@inline
def spread_bin(spectra: Spectra, line: Line, map_index: int, bin_index: int, value: complex) -> None:
    """Give every order that falls in a bin its value."""
    m, sign = first_alias(line, bin_index)
    while m <= line.limit:
        store(spectra.modes, line_index(spectra, line, map_index, m), scaled(value, sign))
        if m == 0:
            store(spectra.modes, map_index * spectra.map_stride + line.minus, scaled(value, sign))
        m, sign = m + line.length, sign * alternating(line.shifted)


@inline
def alias_modes(args: Aliasing, bin_index: int, line_number: int, map_index: int) -> None:
    """What a ring FFT and its adjoint do to one bin's modes, apart from a factor of the ring's length."""
    line = line_at(advance(args.lines, LINE_FIELDS * line_number))
    if bin_index < line.length:
        total = 0j
        m, sign = first_alias(line, bin_index)
        while m <= line.limit:
            total += scaled(load(args.spectra.modes, line_index(args.spectra, line, map_index, m)), sign)
            m, sign = m + line.length, sign * alternating(line.shifted)
        spread_bin(args.spectra, line, map_index, bin_index, total)


@inline
def read_real(numbers: Numbers, index: int) -> float:
    return float(numbers.singles[index]) if numbers.single else numbers.doubles[index]


@inline
def write_real(numbers: Numbers, index: int, value: float) -> None:
    if numbers.single:
        numbers.singles[index] = value
    else:
        numbers.doubles[index] = value


@inline
def read_complex(numbers: Numbers, index: int) -> complex:
    if numbers.single:
        return complex(read_real(numbers, 2 * index), read_real(numbers, 2 * index + 1))
    return load(numbers.complexes, index)


@inline
def write_complex(numbers: Numbers, index: int, value: complex) -> None:
    if numbers.single:
        numbers.singles[2 * index], numbers.singles[2 * index + 1] = value.real, value.imag
    else:
        store(numbers.complexes, index, value)


@inline
def read_pixel(pixels: Pixels, line: Line, map_index: int, pixel: int) -> complex:
    origin = map_index * pixels.map_stride
    if pixels.interleaved:
        return read_complex(pixels.numbers, ((origin + line.real_part) >> 1) + pixel)
    real = read_real(pixels.numbers, origin + line.real_part + pixel)
    if line.imaginary_part < 0:
        return complex(real, 0.0)
    return complex(real, read_real(pixels.numbers, origin + line.imaginary_part + pixel))


@inline
def seen_part(value: float) -> float:
    return 0.0 if abs(value - UNSEEN) <= UNSEEN_TOLERANCE else value


@inline
def seen(pixels: Pixels, value: complex) -> complex:
    return complex(seen_part(value.real), seen_part(value.imag)) if pixels.skip_unseen else value


@inline
def write_pixel(pixels: Pixels, line: Line, map_index: int, pixel: int, value: complex) -> None:
    origin = map_index * pixels.map_stride
    if pixels.interleaved:
        write_complex(pixels.numbers, ((origin + line.real_part) >> 1) + pixel, value)
    else:
        write_real(pixels.numbers, origin + line.real_part + pixel, value.real)
        if line.imaginary_part >= 0:
            write_real(pixels.numbers, origin + line.imaginary_part + pixel, value.imag)
