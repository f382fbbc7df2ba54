"""Normal random numbers from the counter-based generator Philox4x32-10 (Salmon and others, 2011).

Each coefficient is a function of its key, degree, order and field alone. The realisations that users have
seeded depend on every constant here.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht._compiler.language import divide, inline, scaled
from numbasht.kernels.arithmetic import exp_i_pi
from numbasht.kernels.arrays import Numbers, Operand, read_real, write_complex
from numbasht.kernels.products import origin

# A key is stored as floats of 16 bits each, which single precision holds exactly. The lowest bits come first:
# 4 numbers for the seed, and then 2 for the realisation.
KEY_NUMBERS = 6
_WORD = 0xFFFFFFFF


class Drawing(NamedTuple):
    keys: Operand  # [realisation, KEY_NUMBERS]
    normals: Numbers  # complex [realisation, field, size], in the packed layout
    L: int
    fields: int
    size: int


@inline
def philox(a: int, b: int, c: int, d: int, low_key: int, high_key: int) -> tuple[int, int, int, int]:
    """Return four random words of 32 bits, for the counter (a, b, c, d) and a key of two words."""
    for _ in range(10):
        first, second = 0xD2511F53 * (a & _WORD), 0xCD9E8D57 * (c & _WORD)
        a, c = ((second >> 32) ^ b ^ low_key) & _WORD, ((first >> 32) ^ d ^ high_key) & _WORD
        b, d = second & _WORD, first & _WORD
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return a, b, c, d


@inline
def _word(keys: Operand, at: int) -> int:
    """Join two of a key's numbers into 32 bits."""
    return int(read_real(keys.numbers, at)) + (int(read_real(keys.numbers, at + 1)) << 16)


@inline
def draw(args: Drawing, l: int, m: int, layer: int) -> None:
    """Write one coefficient: Box and Muller's pair of normal numbers, from two uniform ones of 52 bits."""
    if l < m:
        return
    realisation, field = divide(layer, args.fields)
    keys = args.keys
    at = realisation * keys.stride
    a, b, c, d = philox(l, m, field, _word(keys, at + 4), _word(keys, at), _word(keys, at + 2))
    numerator = (a << 21) | (b >> 11) | 1  # over 2**53, and odd so that it is never zero
    # Single precision rounds it. Near 1, what is lost is much of the logarithm, so it is added back.
    rounded = float(numerator)
    radius = math.sqrt(-2.0 * (math.log(rounded * 2.0**-53) + (numerator - int(rounded)) * 2.0**-53))
    direction = exp_i_pi((c << 20) | (d >> 12), 1 << 51)
    write_complex(args.normals, layer * args.size + origin(args.L, m) + l, scaled(direction, radius))
