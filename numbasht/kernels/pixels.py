"""Callers' numbers, in either precision, and the pixels of a line, with UNSEEN as zero."""

from __future__ import annotations

from typing import Any, NamedTuple

from numbasht.kernels.language import advance, inline, load, narrow, store
from numbasht.kernels.modes import Line
from numbasht.kernels.records import Numbers

UNSEEN = -1.6375e30
UNSEEN_TOLERANCE = 1e-5 * abs(UNSEEN)  # wide enough for single precision, and for arithmetic on a map


class Pixels(NamedTuple):
    numbers: Numbers
    interleaved: int  # 1 if the array is complex
    map_stride: int  # in real numbers
    skip_unseen: int


class Parts(NamedTuple):
    """One line's pixels, in either precision. A line with no imaginary part has its real one twice."""

    real: Any
    imaginary: Any
    stride: int
    both: bool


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
def parts_of(numbers: Any, pixels: Pixels, line: Line, map_index: int) -> Parts:
    """`numbers` is `pixels.numbers.singles` or `doubles`, so that a caller chooses outside its loop."""
    own, both = advance(numbers, map_index * pixels.map_stride), line.imaginary_part >= 0
    imaginary = advance(own, line.imaginary_part if both else line.real_part)
    return Parts(advance(own, line.real_part), imaginary, 1 + pixels.interleaved, both)


@inline
def read_pixel(parts: Parts, pixel: int) -> complex:
    at = narrow(pixel * parts.stride)
    return complex(float(parts.real[at]), float(parts.imaginary[at]))


@inline
def seen_part(value: float) -> float:
    return 0.0 if abs(value - UNSEEN) <= UNSEEN_TOLERANCE else value


@inline
def cleaned(pixels: Pixels, line: Line, value: complex) -> complex:
    """What `read_pixel` gave, without UNSEEN values or a part that the line lacks."""
    if pixels.skip_unseen:
        value = complex(seen_part(value.real), seen_part(value.imag))
    return value if line.imaginary_part >= 0 else complex(value.real, 0.0)


@inline
def write_pixel(parts: Parts, pixel: int, value: complex) -> None:
    at = narrow(pixel * parts.stride)
    parts.real[at] = value.real
    if parts.both:
        parts.imaginary[at] = value.imag
