"""The small transforms of which both devices' FFTs are made.

Each replaces v[k] by Σ v[j] exp(+2πi j k / radix), in place.
"""

from __future__ import annotations

import math

from numbasht._compiler.language import Complexes, inline, scaled, times_i

# These are named for fractions of 2π.
_COS_EIGHTH = math.sqrt(0.5)
_SIN_THIRD = math.sqrt(0.75)
_COS_FIFTH, _SIN_FIFTH = math.cos(0.4 * math.pi), math.sin(0.4 * math.pi)
_COS_TWO_FIFTHS, _SIN_TWO_FIFTHS = math.cos(0.8 * math.pi), math.sin(0.8 * math.pi)


@inline
def _dft2(v: Complexes) -> None:
    v[0], v[1] = v[0] + v[1], v[0] - v[1]


@inline
def _dft3(v: Complexes) -> None:
    total = v[1] + v[2]
    sine_part = times_i(scaled(v[1] - v[2], _SIN_THIRD))
    cosine_part = v[0] - scaled(total, 0.5)
    v[0], v[1], v[2] = v[0] + total, cosine_part + sine_part, cosine_part - sine_part


@inline
def _dft4_of(a: complex, b: complex, c: complex, d: complex) -> tuple[complex, complex, complex, complex]:
    sine_part = times_i(b - d)
    return (a + c) + (b + d), (a - c) + sine_part, (a + c) - (b + d), (a - c) - sine_part


@inline
def _dft4(v: Complexes) -> None:
    v[0], v[1], v[2], v[3] = _dft4_of(v[0], v[1], v[2], v[3])


@inline
def _dft5(v: Complexes) -> None:
    # Terms j and 5 - j share a cosine and have opposite sines, and so do results k and 5 - k.
    sum_1, sum_2 = v[1] + v[4], v[2] + v[3]
    difference_1, difference_2 = times_i(v[1] - v[4]), times_i(v[2] - v[3])
    cosines_1 = v[0] + scaled(sum_1, _COS_FIFTH) + scaled(sum_2, _COS_TWO_FIFTHS)
    cosines_2 = v[0] + scaled(sum_1, _COS_TWO_FIFTHS) + scaled(sum_2, _COS_FIFTH)
    sines_1 = scaled(difference_1, _SIN_FIFTH) + scaled(difference_2, _SIN_TWO_FIFTHS)
    sines_2 = scaled(difference_1, _SIN_TWO_FIFTHS) - scaled(difference_2, _SIN_FIFTH)
    v[0], v[1], v[2], v[3], v[4] = (
        v[0] + sum_1 + sum_2,
        cosines_1 + sines_1,
        cosines_2 + sines_2,
        cosines_2 - sines_2,
        cosines_1 - sines_1,
    )


@inline
def dft8(v: Complexes) -> None:
    # The transform of the odd terms takes the twiddle factors 1, (1 + i) / √2, i and (i - 1) / √2.
    even = _dft4_of(v[0], v[2], v[4], v[6])
    odd = _dft4_of(v[1], v[3], v[5], v[7])
    twiddled_1 = scaled(odd[1] + times_i(odd[1]), _COS_EIGHTH)
    twiddled_3 = scaled(times_i(odd[3]) - odd[3], _COS_EIGHTH)
    v[0], v[4] = even[0] + odd[0], even[0] - odd[0]
    v[1], v[5] = even[1] + twiddled_1, even[1] - twiddled_1
    v[2], v[6] = even[2] + times_i(odd[2]), even[2] - times_i(odd[2])
    v[3], v[7] = even[3] + twiddled_3, even[3] - twiddled_3


BUTTERFLIES = {2: _dft2, 3: _dft3, 4: _dft4, 5: _dft5, 8: dft8}
