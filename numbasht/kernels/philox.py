"""Normal numbers from a counter, by Philox4x32-10. Users' keys rely on every constant here."""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht._compiler.language import divide, inline, scaled
from numbasht.kernels.arithmetic import half_turns
from numbasht.kernels.arrays import Numbers, Operand, read_real, write_complex
from numbasht.kernels.products import origin

KEY_NUMBERS = (
    6  # of 16 bits, lowest first, which single precision can hold: 4 of the seed, 2 of the realisation
)
_WORD = 0xFFFFFFFF


class Drawing(NamedTuple):
    keys: Operand
    normals: Numbers  # complex [realisation, field, coefficient]
    L: int
    fields: int
    size: int


@inline
def philox(a: int, b: int, c: int, d: int, low_key: int, high_key: int) -> tuple[int, int, int, int]:
    for _ in range(10):
        first, second = 0xD2511F53 * (a & _WORD), 0xCD9E8D57 * (c & _WORD)
        a, c = ((second >> 32) ^ b ^ low_key) & _WORD, ((first >> 32) ^ d ^ high_key) & _WORD
        b, d = second & _WORD, first & _WORD
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return a, b, c, d


@inline
def _word(keys: Operand, at: int) -> int:
    return int(read_real(keys.numbers, at)) + (int(read_real(keys.numbers, at + 1)) << 16)


@inline
def draw(args: Drawing, l: int, m: int, layer: int) -> None:
    """Box and Muller's pair of normal numbers, from two uniform ones of 52 bits."""
    if l < m:
        return
    number, field = divide(layer, args.fields)
    keys, at = args.keys, number * args.keys.stride
    a, b, c, d = philox(l, m, field, _word(keys, at + 4), _word(keys, at), _word(keys, at + 2))
    # Single precision rounds the uniform number. Near 1, what it drops is much of the logarithm.
    odd = (a << 21) | (b >> 11) | 1
    rounded = float(odd)
    radius = math.sqrt(-2.0 * (math.log(rounded * 2.0**-53) + (odd - int(rounded)) * 2.0**-53))
    direction = half_turns((c << 20) | (d >> 12), 1 << 51)
    write_complex(args.normals, layer * args.size + origin(args.L, m) + l, scaled(direction, radius))
