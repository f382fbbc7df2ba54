"""The size of each FFT, and its passes and twiddle factors, for both devices."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._geometry.rings import Integers
from numbasht.kernels.butterflies import FORWARD, PASS_FIELDS, TRANSPOSED, TURN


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
