"""The table of lines that both devices read, and the CPU's tables of passes, twiddle factors and chirps."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Circle, Floats, Integers
from numbasht._memo import memoised
from numbasht.kernels.legendre.tables import PairTable, half_width
from numbasht.kernels.ring_fft.common import Line

# A row of the CPU's table of passes has a radix, a stride, the offset of its twiddle factors, and a kind.
PASS_FIELDS = 4
FORWARD = 0  # butterflies, and then twiddle factors
TRANSPOSED = 1  # twiddle factors, and then butterflies
MIDDLE = 2  # a convolution's last forward pass, its product with the spectrum, and its first transposed pass


def _line_table(**columns: Integers | int) -> Integers:
    """Return a `Line` in each row. The longest come first, so that short ones fill the gaps at the end."""
    table = np.stack(np.broadcast_arrays(*(columns[name] for name in Line._fields)), axis=1).astype(np.int64)
    return table[np.argsort(-table[:, 0], kind="stable")]


def column(lines: Integers, name: str) -> Integers:
    """Return one field of `Line` for every row of a table."""
    return lines[:, Line._fields.index(name)]


def ring_lines(problem: Problem, pairs: PairTable) -> Integers:
    """Return the table of lines for a grid: one for each pair of real rings, or for each complex ring."""
    grid = problem.grid
    row_width = 2 * pairs.half_width
    if problem.real:
        pair = np.flatnonzero(pairs.rings[:, 0] >= 0)
        ring, mirror_ring = pairs.rings[pair].T
        plus = 2 * pair * row_width
        minus = plus + row_width
        real_start = grid.offsets[ring]
        imaginary_start = np.where(mirror_ring < 0, -1, grid.offsets[mirror_ring])
    else:
        row = np.flatnonzero(pairs.rings.ravel() >= 0)
        pair = row // 2
        ring = pairs.rings.ravel()[row]
        plus = row * row_width
        minus = plus + pairs.channel_size
        real_start = grid.offsets[ring] * (1 + problem.interleaved)
        imaginary_start = real_start + (1 if problem.interleaved else grid.extent)
    if grid.westward:  # reading a ring backwards changes the signs of its orders
        plus, minus = minus, plus
    return _line_table(
        length=grid.lengths[ring],
        shifted=grid.shifted[ring],
        limit=pairs.limits[pair],
        plus=plus,
        minus=minus,
        real_start=real_start,
        imaginary_start=imaginary_start,
    )


def residual_longitudes(problem: Problem, lines: Integers) -> Floats:
    """Return the φ₀ of each line, or 0 where it is the half step that the FFT itself allows for."""
    grid = problem.grid
    first_pixels = column(lines, "real_start") // (1 + problem.interleaved)
    rings_by_offset = np.argsort(grid.offsets)
    ring = rings_by_offset[np.searchsorted(grid.offsets, first_pixels, sorter=rings_by_offset)]
    return np.where(grid.shifted, 0.0, grid.phases)[ring]


def circle_lines(circle: Circle, count: int, band: int) -> Integers:
    """Return the table of lines for `count` complex circles through the poles, with frequencies to `band`."""
    index = np.arange(count)
    row_width = 2 * half_width(band)
    return _line_table(
        length=circle.points,
        shifted=int(circle.shifted),
        limit=band,
        plus=2 * index * row_width,
        minus=(2 * index + 1) * row_width,
        real_start=2 * index * circle.points,
        imaginary_start=2 * index * circle.points + 1,
    )


def roots_of_unity(numerators: Integers, denominator: int) -> NDArray[np.complex128]:
    """Return exp(iπ numerators / denominator), with each angle reduced exactly to at most π / 4."""
    right_angles = (4 * numerators + denominator) // (2 * denominator)
    rest = np.exp((2 * numerators - right_angles * denominator) * (0.5j * np.pi / denominator))
    return rest * np.array([1, 1j, -1, -1j])[right_angles & 3]


class Concatenation:
    """A table that is built by laying arrays end to end. It starts with a zero, so it is never empty."""

    def __init__(self, dtype: type) -> None:
        self._arrays: list[NDArray[Any]] = [np.zeros(1, dtype)]
        self._size = 1

    def add(self, *arrays: NDArray[Any]) -> int:
        """Append the arrays, and return the offset of the first."""
        start = self._size
        self._arrays += [array.ravel() for array in arrays]
        self._size += sum(array.size for array in arrays)
        return start

    def joined(self) -> NDArray[Any]:
        return np.concatenate(self._arrays, dtype=self._arrays[0].dtype, casting="same_kind")


@memoised(1 << 15, weighed=False)
def _radices(size: int) -> tuple[int, ...] | None:
    """Return the radices of a CPU's passes, with the 8s last, or None if `size` has a prime above 5."""
    odd_radices = []
    for prime in 5, 3:
        while size % prime == 0:
            odd_radices.append(prime)
            size //= prime
    if size & (size - 1):
        return None
    eights, twos = divmod(size.bit_length() - 1, 3)
    return (*odd_radices, *([1 << twos] if twos else []), *[8] * eights)


@memoised(1 << 15, weighed=False)
def fft_size(bins: int) -> int:
    """Return `bins` if a CPU can transform that length directly, or else the cheapest convolution's size."""
    if _radices(bins) is not None:
        return bins
    sizes = [odd << max(3, ((2 * bins - 2) // odd).bit_length()) for odd in (1, 3, 5)]
    return min(sizes, key=lambda size: size * (len(_radices(size) or ()) + 1))


def _radices_and_strides(size: int) -> list[tuple[int, int]]:
    radices = _radices(size) or ()
    return [(radix, math.prod(radices[index + 1 :])) for index, radix in enumerate(radices)]


def _digit_reversal(size: int) -> Integers:
    """Return the position at which the forward passes leave each result."""
    positions = np.zeros(size, np.int64)
    digits = np.arange(size)
    for radix, stride in _radices_and_strides(size):
        positions += digits % radix * stride
        digits //= radix
    return positions


class Bundle(NamedTuple):
    """Four transforms of one length, which a CPU runs in the lanes of a vector. See `cpu.py`."""

    first_line: int
    lines: int
    bins: int  # the length of each lane's transform
    size: int  # of the FFT: `bins` if it is direct, and more if it is a convolution
    passes: int  # an offset into the table of passes
    phases: int  # an offset into the constants: the mixing matrix [4, 4], its transpose, and phases [bins, 4]
    table: int  # for a convolution, its chirp and spectrum in the constants; else its digit reversal


BUNDLE_FIELDS = len(Bundle._fields)


class BundleTable:
    """The tables of a CPU's FFTs, for lines that are sorted by length. Bundles share all that they can."""

    def __init__(self, lines: Integers) -> None:
        self._passes: list[tuple[int, int, int, int]] = []
        self._constants = Concatenation(complex)
        self._positions = Concatenation(np.int32)
        self._pass_offsets: dict[tuple[int, bool], int] = {}
        self._twiddle_offsets: dict[tuple[int, int], int] = {}
        self._reversals: dict[int, tuple[int, Integers]] = {}
        bundles = self._bundle_lines(lines)
        self.bundles = np.array(bundles, np.int64)  # [bundle, BUNDLE_FIELDS]
        self.passes = np.array(self._passes, np.int64)  # [pass, PASS_FIELDS]
        self.constants = self._constants.joined()
        self.positions = self._positions.joined()
        self.largest_size = max(bundle.size for bundle in bundles)
        # A convolution takes two FFTs.
        self.total_points = sum(bundle.size * (1 + (bundle.size != bundle.bins)) for bundle in bundles)

    def _bundle_lines(self, lines: Integers) -> list[Bundle]:
        """Give a bundle to each line that splits in four, and one to every four equal lines of the others."""
        templates: dict[tuple[int, int], Bundle] = {}
        bundles: list[Bundle] = []
        kinds = list(zip(column(lines, "length").tolist(), column(lines, "shifted").tolist(), strict=True))
        for number, kind in enumerate(kinds):
            length, shifted = kind
            if number and kind == kinds[number - 1] and length % 4 and bundles[-1].lines < 4:
                bundles[-1] = bundles[-1]._replace(lines=bundles[-1].lines + 1)
                continue
            if kind not in templates:
                templates[kind] = self._new_bundle(length, shifted)
            bundles.append(templates[kind]._replace(first_line=number))
        return bundles

    def _new_bundle(self, length: int, shifted: int) -> Bundle:
        is_split = length % 4 == 0
        bins = length // 4 if is_split else length
        size = fft_size(bins)
        is_convolution = size != bins
        k = np.arange(bins)
        # Lane r of a split line makes the pixels r, r + 4, …, so it starts 2 r half steps further on.
        half_steps = 2 * np.arange(4) * is_split + shifted
        matrix = roots_of_unity(np.outer(np.arange(4), half_steps), 4) if is_split else np.eye(4)
        # The phases of a convolution include its chirp.
        numerators = np.outer(k, half_steps) + (length // bins * k * k * is_convolution)[:, None]
        phases = self._constants.add(matrix, matrix.T, roots_of_unity(numerators, length))
        if size not in self._reversals:
            positions = _digit_reversal(size)
            self._reversals[size] = self._positions.add(positions), positions
        table, positions = self._reversals[size]
        if is_convolution:
            chirp = roots_of_unity(k * k, bins)
            lags = np.zeros(size, complex)
            lags[k] = lags[-k] = chirp.conj()
            spectrum = np.empty(size, complex)
            spectrum[positions] = np.fft.ifft(lags)
            table = self._constants.add(chirp, spectrum)
        return Bundle(0, 1, bins, size, self._pass_offset(size, is_convolution), phases, table)

    def _pass_offset(self, size: int, is_convolution: bool) -> int:
        """Return where the passes of an FFT start in their table. A pass of radix 0 ends them."""
        if (size, is_convolution) not in self._pass_offsets:
            self._pass_offsets[size, is_convolution] = PASS_FIELDS * len(self._passes)
            passes = [
                (radix, stride, self._twiddle_offset(radix, stride))
                for radix, stride in _radices_and_strides(size)
            ]
            kinds = [FORWARD] * len(passes)
            if is_convolution:
                kinds = [*kinds[:-1], MIDDLE, *[TRANSPOSED] * (len(passes) - 1)]
                passes += passes[-2::-1]
            self._passes += [(*fields, kind) for fields, kind in zip(passes, kinds, strict=True)]
            self._passes.append((0, 0, 0, 0))
        return self._pass_offsets[size, is_convolution]

    def _twiddle_offset(self, radix: int, stride: int) -> int:
        """Return where a pass's twiddle factors [stride, radix - 1] start in the constants."""
        if (radix, stride) not in self._twiddle_offsets:
            powers = np.outer(np.arange(stride), np.arange(1, radix))
            twiddles = roots_of_unity(2 * powers, radix * stride)
            self._twiddle_offsets[radix, stride] = self._constants.add(twiddles)
        return self._twiddle_offsets[radix, stride]
