"""Copy a strided array of any numeric type into contiguous real or complex numbers, on its own device."""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht._compiler.language import Bytes, Reals, Singles, inline

MAX_AXES = 8
Axes = tuple[int, int, int, int, int, int, int, int]

# These are the kinds of number. BRAIN_FLOAT is bfloat16.
UNSIGNED, SIGNED, FLOAT, BRAIN_FLOAT = range(4)


class Gathering(NamedTuple):
    raw: Bytes  # the three pointers are the lowest address of the source
    singles: Singles
    reals: Reals
    origin: int  # bytes from there to the first element
    sizes: Axes  # fastest axis first, padded with ones
    strides: Axes  # in bytes
    kind: int
    part_bytes: int  # of a real number, or of one part of a complex one
    source_parts: int  # 2 if complex
    real_sign: float  # PyTorch negates and conjugates lazily
    imaginary_sign: float
    target: Reals  # [layer, row_size, target_parts]
    target_parts: int  # 2 if complex
    first: int  # the element of the source that the target starts with
    row_size: int


@inline
def _power_of_two(exponent: int) -> float:
    """Return 2**exponent. Numba's `**` would use double precision even in a kernel for single."""
    fourth_root = float(1 << (abs(exponent) >> 2))
    power = (fourth_root * fourth_root) * (fourth_root * fourth_root) * (1 << (abs(exponent) & 3))
    return power if exponent >= 0 else 1.0 / power


@inline
def _decode_16_bits(bits: int, fraction_bits: int) -> float:
    """Decode a float16, which has 10 bits of fraction, or a bfloat16, which has 7."""
    top_exponent = (1 << (15 - fraction_bits)) - 1
    exponent = (bits >> fraction_bits) & top_exponent
    fraction = float(bits & ((1 << fraction_bits) - 1)) / (1 << fraction_bits)
    if exponent == top_exponent:
        value = math.nan if fraction else math.inf
    else:
        value = (fraction + min(exponent, 1)) * _power_of_two(max(exponent, 1) - (top_exponent >> 1))
    return -value if bits >> 15 else value


@inline
def _read_number(args: Gathering, offset: int) -> float:
    """Read the real number offset a byte offset. All but float32 and float64 are built from their bytes."""
    if args.kind == FLOAT and args.part_bytes == 8:
        return args.reals[offset >> 3]
    if args.kind == FLOAT and args.part_bytes == 4:
        return float(args.singles[offset >> 2])
    top_byte = int(args.raw[offset + args.part_bytes - 1])
    high = top_byte - 256 if args.kind == SIGNED and top_byte > 127 else top_byte
    low = 0
    for byte in range(args.part_bytes - 1):
        low += int(args.raw[offset + byte]) << (8 * byte)
    if args.kind >= FLOAT:
        return _decode_16_bits(256 * high + low, 10 if args.kind == FLOAT else 7)
    scale = 1 << (8 * args.part_bytes - 8)
    return float(high * scale + low) if args.kind == SIGNED else float(high) * scale + low


@inline
def gather(args: Gathering, column: int, _row: int, layer: int) -> None:
    """Copy one element."""
    index = layer * args.row_size + column
    rest = args.first + index
    offset = args.origin
    for axis in range(MAX_AXES):
        if args.sizes[axis] > 1:
            offset += rest % args.sizes[axis] * args.strides[axis]
            rest //= args.sizes[axis]
    args.target[index * args.target_parts] = args.real_sign * _read_number(args, offset)
    if args.target_parts == 2:
        imaginary = _read_number(args, offset + args.part_bytes) if args.source_parts == 2 else 0.0
        args.target[2 * index + 1] = args.imaginary_sign * imaginary
