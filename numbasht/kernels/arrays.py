"""How a kernel reads and writes a caller's array in either precision, and how it recognises UNSEEN."""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.binding import Memory, Parameter
from numbasht._compiler.language import Complexes, Reals, Singles, inline, load, store


class Numbers(NamedTuple):
    """A caller's array. The three pointers are one address, so that a kernel can read it as any type."""

    reals: Reals
    complexes: Complexes
    singles: Singles
    single: int  # whether the array is in single precision, though the kernel is for double


def numbers(memory: Memory | Parameter, single: bool = False) -> Numbers:
    """Describe the array at an address to a kernel."""
    return Numbers(memory, memory, memory, int(single))


class Operand(NamedTuple):
    """An array that a call takes beside its input, such as a window or a rotation's angles."""

    numbers: Numbers
    stride: int  # real numbers from one map's to the next one's; 0 if all maps share it


UNSEEN = -1.6375e30  # healpy's mark for a pixel with no data
UNSEEN_TOLERANCE = 1e-5 * abs(UNSEEN)  # wide enough for single precision, and for arithmetic on a map


class Marking(NamedTuple):
    source: Numbers  # [map, size]
    original: Operand  # [map, size]: the maps that may hold UNSEEN
    target: Numbers  # [map, size]
    size: int
    mark: float
    copies: int  # 0 if `target` is `source`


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
def is_unseen(value: float) -> bool:
    return abs(value - UNSEEN) <= UNSEEN_TOLERANCE


@inline
def seen_part(value: float) -> float:
    """Return the value, or 0 if it is UNSEEN."""
    return 0.0 if is_unseen(value) else value


@inline
def mark_unseen(args: Marking, index: int, _row: int, map_index: int) -> None:
    """Write `mark` where the original map is UNSEEN, and the source's value elsewhere."""
    at = map_index * args.size + index
    original = args.original
    if is_unseen(read_real(original.numbers, map_index * original.stride + index)):
        write_real(args.target, at, args.mark)
    elif args.copies:
        write_real(args.target, at, read_real(args.source, at))
