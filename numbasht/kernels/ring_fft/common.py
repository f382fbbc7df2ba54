"""The lines that the ring FFTs transform, and how both devices reach a line's modes and pixels.

A *line* is one complex FFT, with modes Z_m for |m| <= limit. For a complex map it is one ring. For a real map
it is a ring plus i times its mirror image in the equator, so that one FFT serves both. Z_m and Z_-m lie in
two rows, each with its even orders first. A line of n pixels has n frequencies, or *bins*, and order m falls
in bin m mod n.

The kernels here touch each mode or pixel on its own, and run on either device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numbasht._compiler.language import (
    Complexes,
    Longs,
    Reals,
    advance,
    as_uint32,
    conj,
    inline,
    load,
    store,
)
from numbasht._devices.base import Launch
from numbasht.kernels.angles import phase_of
from numbasht.kernels.arrays import Numbers, seen_part, write_real
from numbasht.kernels.legendre.common import column_of


class Line(NamedTuple):
    """One row of a table of lines."""

    length: int  # in pixels
    shifted: int  # 1 if the first pixel is half a step from φ = 0
    limit: int  # the highest order that is not negligible
    plus: int  # the row of Z_m, as an offset into a map's modes
    minus: int  # the row of Z_-m
    real_start: int  # the first pixel's real part, as an offset into a map's real numbers
    imaginary_start: int  # its imaginary part, or -1 for a real ring with no mirror image


LINE_FIELDS = len(Line._fields)


class ModeRows(NamedTuple):
    """The modes of all the lines of a batch of maps."""

    modes: Complexes  # [map, row, parity of m, half_width]
    half_width: int
    map_stride: int


class LineModes(NamedTuple):
    """The modes of one line of one map."""

    plus: Complexes  # [parity of m, half_width]: Z_m
    minus: Complexes  # [parity of m, half_width]: Z_-m
    half_width: int


class ModesOfLines(NamedTuple):
    lines: Longs  # [line, LINE_FIELDS]
    mode_rows: ModeRows


class PhaseShift(NamedTuple):
    lines: Longs  # [line, LINE_FIELDS]
    fixed_angles: Longs  # [line]: the fixed-point part of φ₀, as `exact_angle` gives it
    remainders: Reals  # [line]: the rest of φ₀
    mode_rows: ModeRows
    adjoint: int


@inline
def line_at(row: Longs) -> Line:
    return Line(as_uint32(row[0]), as_uint32(row[1]), as_uint32(row[2]), row[3], row[4], row[5], row[6])


@inline
def modes_of(mode_rows: ModeRows, line: Line, map_index: int) -> LineModes:
    map_modes = advance(mode_rows.modes, map_index * mode_rows.map_stride)
    return LineModes(advance(map_modes, line.plus), advance(map_modes, line.minus), mode_rows.half_width)


@inline
def _mode_address(modes: LineModes, m: int) -> Complexes:
    return advance(modes.plus if m >= 0 else modes.minus, column_of(abs(m), modes.half_width))


@inline
def restore_order_zero(args: ModesOfLines, line_number: int, _row: int, map_index: int) -> None:
    """Copy order 0 to the row where the FFT of a westward line looks for it.

    Such a line has its two rows exchanged, but a complex map stores order 0 only with the positive orders.
    """
    line = line_at(advance(args.lines, LINE_FIELDS * line_number))
    modes = modes_of(args.mode_rows, line, map_index)
    store(modes.plus, 0, load(modes.minus, 0))


@inline
def shift_phases(args: PhaseShift, m: int, line_number: int, map_index: int) -> None:
    """Multiply Z_m and Z_-m by exp(±i m φ₀), for a line whose first pixel lies at any longitude φ₀."""
    line = line_at(advance(args.lines, LINE_FIELDS * line_number))
    if 0 < m <= line.limit:
        modes = modes_of(args.mode_rows, line, map_index)
        phase = phase_of(args.fixed_angles[line_number], args.remainders[line_number], m)
        plus = _mode_address(modes, m)
        minus = _mode_address(modes, -m)
        store(plus, 0, load(plus, 0) * (phase if args.adjoint else conj(phase)))
        store(minus, 0, load(minus, 0) * (conj(phase) if args.adjoint else phase))


class Cut(NamedTuple):
    """Two runs of a map's real numbers that count as zero: one of real parts, and one of imaginary parts."""

    real_start: int = 0
    imaginary_start: int = 0
    length: int = 0  # of each run, which is made of whole rings


class LinePixels(NamedTuple):
    """The pixels of all the lines of a batch of maps."""

    numbers: Numbers  # [map, map_stride]
    interleaved: int  # 1 if real and imaginary parts alternate, as in a complex array
    map_stride: int  # in real numbers
    skip_unseen: int  # whether UNSEEN is read as zero
    cut: Cut = Cut()


# Given (modes, pixels, maps, adjoint), it returns the launches that transform a table of lines.
LineFfts = Callable[[ModeRows, LinePixels, int, bool], list[Launch]]


class PixelPointers(NamedTuple):
    """The pixels of one line of one map, in either precision."""

    real: Any
    imaginary: Any  # the same as `real` if the line has no imaginary part
    stride: int
    has_imaginary: bool


@inline
def pixels_of(numbers: Any, pixels: LinePixels, line: Line, map_index: int) -> PixelPointers:
    """Locate a line in `numbers`, which is `pixels.numbers.singles` or `pixels.numbers.reals`.

    The caller chooses between the two, so that the choice stays outside its loop.
    """
    map_numbers = advance(numbers, map_index * pixels.map_stride)
    has_imaginary = line.imaginary_start >= 0
    imaginary = advance(map_numbers, line.imaginary_start if has_imaginary else line.real_start)
    real = advance(map_numbers, line.real_start)
    return PixelPointers(real, imaginary, 1 + pixels.interleaved, has_imaginary)


@inline
def masked_pixel(pixels: LinePixels, line: Line, value: complex) -> complex:
    """Return a pixel's value with zero for any part that is UNSEEN, is cut, or is missing from the line."""
    if pixels.skip_unseen:
        value = complex(seen_part(value.real), seen_part(value.imag))
    cut = pixels.cut
    real_is_cut = (cut.real_start <= line.real_start) & (line.real_start < cut.real_start + cut.length)
    imaginary_is_cut = (cut.imaginary_start <= line.imaginary_start) & (
        line.imaginary_start < cut.imaginary_start + cut.length
    )
    real = 0.0 if real_is_cut else value.real
    imaginary = 0.0 if imaginary_is_cut | (line.imaginary_start < 0) else value.imag
    return complex(real, imaginary)


@inline
def clear_cut(pixels: LinePixels, index: int, part: int, map_index: int) -> None:
    """Set one number of a cut to zero, which is the transpose of reading it as zero."""
    start = pixels.cut.imaginary_start if part else pixels.cut.real_start
    write_real(pixels.numbers, map_index * pixels.map_stride + start + index, 0.0)
