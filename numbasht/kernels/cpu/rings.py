"""What comes before and after a CPU's ring FFTs: folding aliased orders, the phase shift, and the copies.

Lines go through a thread's buffer a batch at a time. A task is one line of one map: task t of a batch
is line `first_line + t // maps` of map `first_map + t % maps`, so that equal lengths lie side by side.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht.kernels.arithmetic import alternating, conj, half_turns, scaled
from numbasht.kernels.language import Complexes, Longs, advance, inline, load, local_complexes, store
from numbasht.kernels.modes import (
    LINE_FIELDS,
    Line,
    Parts,
    Pixels,
    Spectra,
    cleaned,
    line_at,
    mode_at,
    parts_of,
    read_pixel,
    rows_of,
    write_pixel,
)

_FINE = 32


class RingCopies(NamedTuple):
    lines: Longs
    spectra: Spectra
    pixels: Pixels


class Batch(NamedTuple):
    bins: Complexes
    first_line: int
    lines: int
    first_map: int
    maps: int


@inline
def _shift(bins: Complexes, line: Line, inverse: bool) -> None:
    """Multiply bin k by exp(±iπ k / n), as the product of two short tables."""
    if not line.shifted:
        return
    fine = local_complexes(_FINE)
    for k in range(min(_FINE, line.length)):
        fine[k] = half_turns(2 * line.length - k if inverse else k, line.length)
    for start in range(0, line.length, _FINE):
        if start <= line.limit or start + _FINE > line.length - line.limit:
            coarse = half_turns(start, line.length)
            coarse = conj(coarse) if inverse else coarse
            for k in range(min(_FINE, line.length - start)):
                bins[start + k] *= coarse * fine[k]


@inline
def _wraps(line: Line) -> tuple[int, int]:
    """The range of w for which some order k + w n is held."""
    return -((line.limit + line.length - 1) // line.length), line.limit // line.length + 1


@inline
def fold_modes(args: RingCopies, line: Line, map_index: int, bins: Complexes) -> None:
    rows = rows_of(args.spectra, line, map_index)
    for k in range(line.length):
        store(bins, k, 0j)
    for wrap in range(*_wraps(line)):
        origin, sign = wrap * line.length, alternating(wrap & line.shifted)
        for m in range(max(origin, -line.limit), min(origin + line.length, line.limit + 1)):
            store(bins, m - origin, load(bins, m - origin) + scaled(load(mode_at(rows, m), 0), sign))
    _shift(bins, line, False)


@inline
def unfold_modes(args: RingCopies, line: Line, map_index: int, bins: Complexes) -> None:
    rows = rows_of(args.spectra, line, map_index)
    _shift(bins, line, True)
    for wrap in range(*_wraps(line)):
        origin, sign = wrap * line.length, alternating(wrap & line.shifted)
        for m in range(max(origin, -line.limit), min(origin + line.length, line.limit + 1)):
            store(mode_at(rows, m), 0, scaled(load(bins, m - origin), sign))
    store(rows.minus, 0, load(bins, 0))


@inline
def _write(parts: Parts, line: Line, bins: Complexes) -> None:
    for pixel in range(line.length):
        write_pixel(parts, pixel, load(bins, pixel))


@inline
def write_pixels(args: RingCopies, line: Line, map_index: int, bins: Complexes) -> None:
    if args.pixels.numbers.single:
        _write(parts_of(args.pixels.numbers.singles, args.pixels, line, map_index), line, bins)
    else:
        _write(parts_of(args.pixels.numbers.doubles, args.pixels, line, map_index), line, bins)


@inline
def _read(pixels: Pixels, parts: Parts, line: Line, bins: Complexes) -> None:
    for pixel in range(line.length):
        store(bins, pixel, cleaned(pixels, line, read_pixel(parts, pixel)))


@inline
def read_pixels(args: RingCopies, line: Line, map_index: int, bins: Complexes) -> None:
    pixels = args.pixels
    if pixels.numbers.single:
        _read(pixels, parts_of(pixels.numbers.singles, pixels, line, map_index), line, bins)
    else:
        _read(pixels, parts_of(pixels.numbers.doubles, pixels, line, map_index), line, bins)


def ring_copies(copy: Callable[..., None]) -> Callable[[tuple[Batch, RingCopies], int], None]:
    def task(both: tuple[Batch, RingCopies], _number: int) -> None:
        batch, args = both
        bins = batch.bins
        for number in range(batch.first_line, batch.first_line + batch.lines):
            line = line_at(advance(args.lines, LINE_FIELDS * number))
            for map_index in range(batch.first_map, batch.first_map + batch.maps):
                copy(args, line, map_index, bins)
                bins = advance(bins, line.length)

    return task
