"""Callers' numbers, in either precision, and the pixels of a line, with UNSEEN as zero."""

from __future__ import annotations

from typing import Any, NamedTuple

from numbasht.kernels.language import advance, inline, load, narrow, store
from numbasht.kernels.modes import Line
from numbasht.kernels.records import Numbers, Operand

UNSEEN = -1.6375e30
UNSEEN_TOLERANCE = 1e-5 * abs(UNSEEN)  # wide enough for single precision, and for arithmetic on a map


class Cut(NamedTuple):
    """Lines' parts that count as zero: those that start less than `length` past these offsets."""

    real_part: int = 0
    imaginary_part: int = 0
    length: int = 0


class Pixels(NamedTuple):
    numbers: Numbers
    interleaved: int  # 1 if the array is complex
    map_stride: int  # in real numbers
    skip_unseen: int
    cut: Cut = Cut()


class Marking(NamedTuple):
    source: Numbers
    original: Operand
    target: Numbers
    size: int
    mark: float
    copies: int  # 0 if `target` is `source`


class Parts(NamedTuple):
    """One line's pixels, in either precision. A line with no imaginary part has its real one twice."""

    real: Any
    imaginary: Any
    stride: int
    both: bool


@inline
def read_real(numbers: Numbers, index: int) -> float:
    return float(numbers.singles[index]) if numbers.single else numbers.reals[index]


@inline
def write_real(numbers: Numbers, index: int, value: float) -> None:
    if numbers.single:
        numbers.singles[index] = value
    else:
        numbers.reals[index] = value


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
def parts_of(numbers: Any, pixels: Pixels, line: Line, map_index: int) -> Parts:
    """`numbers` is `pixels.numbers.singles` or `reals`, so that a caller chooses outside its loop."""
    own, both = advance(numbers, map_index * pixels.map_stride), line.imaginary_part >= 0
    imaginary = advance(own, line.imaginary_part if both else line.real_part)
    return Parts(advance(own, line.real_part), imaginary, 1 + pixels.interleaved, both)


@inline
def read_pixel(parts: Parts, pixel: int) -> complex:
    at = narrow(pixel * parts.stride)
    return complex(float(parts.real[at]), float(parts.imaginary[at]))


@inline
def is_unseen(value: float) -> bool:
    return abs(value - UNSEEN) <= UNSEEN_TOLERANCE


@inline
def seen_part(value: float) -> float:
    return 0.0 if is_unseen(value) else value


@inline
def cleaned(pixels: Pixels, line: Line, value: complex) -> complex:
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
def clear_cut(pixels: Pixels, index: int, part: int, map_index: int) -> None:
    """The transpose of reading with a cut, for maps of real numbers."""
    first = pixels.cut.imaginary_part if part else pixels.cut.real_part
    write_real(pixels.numbers, map_index * pixels.map_stride + first + index, 0.0)


@inline
def mark_unseen(args: Marking, index: int, _row: int, map_index: int) -> None:
    at, original = map_index * args.size + index, args.original
    if is_unseen(read_real(original.numbers, map_index * original.stride + index)):
        write_real(args.target, at, args.mark)
    elif args.copies:
        write_real(args.target, at, read_real(args.source, at))
