"""The table of lines, the size and passes of each FFT, and how a CPU bundles four transforms in a vector."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbasht._geometry.problem import Problem
from numbasht._geometry.rings import Circle, Floats, Integers
from numbasht.kernels.legendre.tables import PairTable, half_width
from numbasht.kernels.ring_fft.butterflies import FORWARD, PASS_FIELDS, TRANSPOSED, TURN
from numbasht.kernels.ring_fft.common import Line


def _table(**columns: Integers | int) -> Integers:
    """Longest lines first, so that the short ones fill the gaps at the end."""
    table = np.stack(np.broadcast_arrays(*(columns[name] for name in Line._fields)), axis=1).astype(np.int64)
    return table[np.argsort(-table[:, 0], kind="stable")]


def column(lines: Integers, name: str) -> Integers:
    return lines[:, Line._fields.index(name)]


def ring_lines(problem: Problem, pairs: PairTable) -> Integers:
    grid, width = problem.grid, 2 * pairs.half_width
    if problem.real:
        pair = np.flatnonzero(pairs.rings[:, 0] >= 0)
        ring, partner = pairs.rings[pair].T
        plus, minus = 2 * pair * width, (2 * pair + 1) * width
        real_part, imaginary_part = grid.offsets[ring], np.where(partner < 0, -1, grid.offsets[partner])
    else:
        row = np.flatnonzero(pairs.rings.ravel() >= 0)
        pair, ring = row // 2, pairs.rings.ravel()[row]
        plus, minus = row * width, row * width + pairs.channel_size
        real_part = grid.offsets[ring] * (1 + problem.interleaved)
        imaginary_part = real_part + (1 if problem.interleaved else grid.extent)
    if grid.westward:  # a ring read backwards has its orders' signs changed
        plus, minus = minus, plus
    return _table(
        length=grid.lengths[ring],
        shifted=grid.shifted[ring],
        limit=pairs.limits[pair],
        plus=plus,
        minus=minus,
        real_part=real_part,
        imaginary_part=imaginary_part,
    )


def turns_of(problem: Problem, lines: Integers) -> Floats:
    """What remains of each line's φ₀, beyond the half step that its FFT allows for."""
    grid = problem.grid
    in_order, first_pixels = np.argsort(grid.offsets), column(lines, "real_part") // (1 + problem.interleaved)
    ring = in_order[np.searchsorted(grid.offsets, first_pixels, sorter=in_order)]
    return np.where(grid.shifted, 0.0, grid.turns)[ring]


def circle_lines(circle: Circle, count: int, band: int) -> Integers:
    index, width = np.arange(count), 2 * half_width(band)
    return _table(
        length=circle.points,
        shifted=int(circle.shifted),
        limit=band,
        plus=2 * index * width,
        minus=(2 * index + 1) * width,
        real_part=2 * index * circle.points,
        imaginary_part=2 * index * circle.points + 1,
    )


@cache
def radices(size: int) -> tuple[int, ...] | None:
    """The passes of a plain FFT, ending with those of radix 8, or None if `size` has a prime above 5."""
    factors = []
    for prime in 5, 3:
        while size % prime == 0:
            factors.append(prime)
            size //= prime
    if size & (size - 1):
        return None
    eights, rest = divmod(size.bit_length() - 1, 3)
    return (*factors, *([1 << rest] if rest else []), *[8] * eights)


@cache
def fft_size(bins: int, most: float = math.inf) -> int:
    """`bins` itself, or the cheapest convolution for it, of at most `most` points if there is one."""
    if radices(bins) is not None:
        return bins
    sizes = [odd << max(3, ((2 * bins - 2) // odd).bit_length()) for odd in (1, 3, 5)]
    return min(sizes, key=lambda size: (size > most, size * (len(radices(size) or ()) + 1)))


def _strides(size: int) -> list[tuple[int, int]]:
    factors = radices(size) or ()
    return [(radix, math.prod(factors[index + 1 :])) for index, radix in enumerate(factors)]


def scrambled_positions(size: int) -> Integers:
    positions, rest = np.zeros(size, np.int64), np.arange(size)
    for radix, stride in _strides(size):
        positions += rest % radix * stride
        rest //= radix
    return positions


def half_turns(numerators: Integers, denominator: int) -> NDArray[np.complex128]:
    """exp(iπ numerators / denominator), from angles of at most π / 4, as `arithmetic.half_turns` does."""
    quarters = (4 * numerators + denominator) // (2 * denominator)
    rest = np.exp((2 * numerators - quarters * denominator) * (0.5j * np.pi / denominator))
    return rest * np.array([1, 1j, -1, -1j])[quarters & 3]


class Store:
    """Arrays laid end to end in one table."""

    def __init__(self, dtype: type) -> None:
        self._parts: list[NDArray[Any]] = [np.zeros(1, dtype)]
        self._size = 1

    def add(self, *parts: NDArray[Any]) -> int:
        """Returns where the first one starts."""
        start = self._size
        self._parts += [part.ravel() for part in parts]
        self._size += sum(part.size for part in parts)
        return start

    def joined(self) -> NDArray[Any]:
        return np.concatenate(self._parts, dtype=self._parts[0].dtype, casting="same_kind")


class Schedules:
    """A pass's twiddle factors are its roots w, or with `every_power` rows of w, w², … for each root."""

    def __init__(self, every_power: bool) -> None:
        self.roots, self._every_power = Store(complex), every_power
        self._passes: list[tuple[int, int, int, int]] = []
        self._roots_at: dict[tuple[int, int], int] = {}
        self._passes_at: dict[tuple[int, bool], int] = {}

    def table(self) -> Integers:
        return np.array(self._passes, np.int64)

    def offset(self, size: int, convolution: bool) -> int:
        if (size, convolution) not in self._passes_at:
            self._passes_at[size, convolution] = PASS_FIELDS * len(self._passes)
            passes = [(radix, stride, self._twiddles(radix, stride)) for radix, stride in _strides(size)]
            kinds = [FORWARD] * len(passes)
            if convolution:
                kinds = [*kinds[:-1], TURN, *[TRANSPOSED] * (len(passes) - 1)]
                passes += passes[-2::-1]
            self._passes += [(*step, kind) for step, kind in zip(passes, kinds, strict=True)]
            self._passes.append((0, 0, 0, 0))
        return self._passes_at[size, convolution]

    def _twiddles(self, radix: int, stride: int) -> int:
        if (radix, stride) not in self._roots_at:
            powers = np.outer(np.arange(stride), np.arange(1, radix if self._every_power else 2))
            self._roots_at[radix, stride] = self.roots.add(half_turns(2 * powers, radix * stride))
        return self._roots_at[radix, stride]


class Bundle(NamedTuple):
    first_line: int
    lines: int
    bins: int  # of each lane
    size: int  # of the FFT: `bins` if it is plain, more if it is a convolution
    passes: int  # offsets into the tables
    phases: int  # the mixing matrix [4, 4] and its transpose, then each bin's four phases
    table: int  # the chirp and then its spectrum, or for a plain FFT each bin's scrambled position


BUNDLE_FIELDS = len(Bundle._fields)


class BundleTable:
    """`bundles` has a `Bundle` in each row. The rows of `lines` must have equal lengths side by side."""

    def __init__(self, lines: Integers) -> None:
        self._schedules, self._positions = Schedules(every_power=True), Store(np.int32)
        self._constants, self._positions_at = self._schedules.roots, dict[int, tuple[int, Integers]]()
        kinds: dict[tuple[int, int], Bundle] = {}
        bundles: list[Bundle] = []
        before = None
        for number, kind in enumerate(
            zip(*(column(lines, name).tolist() for name in ("length", "shifted")), strict=True)
        ):
            if kind == before and kind[0] % 4 and bundles[-1].lines < 4:
                bundles[-1] = bundles[-1]._replace(lines=bundles[-1].lines + 1)
            else:
                kinds[kind] = kinds.get(kind) or self._bundle(*kind)
                bundles.append(kinds[kind]._replace(first_line=number))
            before = kind
        self.bundles = np.array(bundles, np.int64)
        self.capacity = max(bundle.size for bundle in kinds.values())
        self.points = sum(bundle.size * (1 + (bundle.size != bundle.bins)) for bundle in bundles)
        self.passes, self.constants, self.positions = (
            self._schedules.table(),
            self._constants.joined(),
            self._positions.joined(),
        )

    def _bundle(self, length: int, shifted: int) -> Bundle:
        """Lane r of a split line makes the pixels r, r + 4, …, so it starts 2 r half steps further on."""
        split = length % 4 == 0
        bins, half_steps = length // 4 if split else length, 2 * np.arange(4) * split + shifted
        size, k = fft_size(bins), np.arange(bins)
        matrix = half_turns(np.outer(np.arange(4), half_steps), 4) if split else np.eye(4)
        numerators = np.outer(k, half_steps) + (length // bins * k * k * (size != bins))[:, None]
        phases = self._constants.add(matrix, matrix.T, half_turns(numerators, length))
        if size not in self._positions_at:
            self._positions_at[size] = self._positions.add(positions := scrambled_positions(size)), positions
        table, positions = self._positions_at[size]
        if size != bins:
            chirp, lags, spectrum = half_turns(k * k, bins), np.zeros(size, complex), np.empty(size, complex)
            lags[k] = lags[-k] = chirp.conj()
            spectrum[positions] = np.fft.ifft(lags)
            table = self._constants.add(chirp, spectrum)
        return Bundle(0, 1, bins, size, self._schedules.offset(size, size != bins), phases, table)
