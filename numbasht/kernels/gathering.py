"""Copy a strided array of any numeric type into contiguous real or complex numbers, on its own device."""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht._compiler.language import Bytes, Reals, Singles, inline

MAX_AXES = 8
Axes = tuple[int, int, int, int, int, int, int, int]

UNSIGNED, SIGNED, FLOAT, BRAIN_FLOAT = range(4)


class Gathering(NamedTuple):
    raw: Bytes  # the three pointers are the lowest address of the source
    singles: Singles
    reals: Reals
    origin: int  # bytes from there to the first element
    sizes: Axes  # fastest axis first, padded with ones
    strides: Axes  # in bytes
    kind: int
    part_bytes: int
    source_parts: int  # 2 if complex
    real_sign: float  # PyTorch negates and conjugates lazily
    imaginary_sign: float
    target: Reals
    target_parts: int
    first: int  # element of the source that the target starts with
    row_size: int


@inline
def _power_of_two(exponent: int) -> float:
    """Numba's own power would be in double precision."""
    quarter = float(1 << (abs(exponent) >> 2))
    power = (quarter * quarter) * (quarter * quarter) * (1 << (abs(exponent) & 3))
    return power if exponent >= 0 else 1.0 / power


@inline
def _short_float(bits: int, fraction_bits: int) -> float:
    top = (1 << (15 - fraction_bits)) - 1
    exponent, fraction = (
        (bits >> fraction_bits) & top,
        float(bits & ((1 << fraction_bits) - 1)) / (1 << fraction_bits),
    )
    if exponent == top:
        value = math.nan if fraction else math.inf
    else:
        value = (fraction + min(exponent, 1)) * _power_of_two(max(exponent, 1) - (top >> 1))
    return -value if bits >> 15 else value


@inline
def _number(args: Gathering, at: int) -> float:
    if args.kind == FLOAT and args.part_bytes == 8:
        return args.reals[at >> 3]
    if args.kind == FLOAT and args.part_bytes == 4:
        return float(args.singles[at >> 2])
    last = int(args.raw[at + args.part_bytes - 1])
    high = last - 256 if args.kind == SIGNED and last > 127 else last
    low = 0
    for byte in range(args.part_bytes - 1):
        low += int(args.raw[at + byte]) << (8 * byte)
    if args.kind >= FLOAT:
        return _short_float(256 * high + low, 10 if args.kind == FLOAT else 7)
    scale = 1 << (8 * args.part_bytes - 8)
    return float(high * scale + low) if args.kind == SIGNED else float(high) * scale + low


@inline
def gather(args: Gathering, column: int, _row: int, layer: int) -> None:
    index = layer * args.row_size + column
    rest, at = args.first + index, args.origin
    for axis in range(MAX_AXES):
        if args.sizes[axis] > 1:
            at += rest % args.sizes[axis] * args.strides[axis]
            rest //= args.sizes[axis]
    args.target[index * args.target_parts] = args.real_sign * _number(args, at)
    if args.target_parts == 2:
        imaginary = _number(args, at + args.part_bytes) if args.source_parts == 2 else 0.0
        args.target[2 * index + 1] = args.imaginary_sign * imaginary
