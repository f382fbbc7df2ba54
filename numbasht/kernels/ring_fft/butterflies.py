"""The FFTs' small transforms, Σ v[j] exp(+2πi j k / radix) in place, and the table of their passes.

The passes of a plain transform take natural order to a scrambled one. A convolution follows them with
their transposes, which lead back, so it never needs to unscramble. It conjugates in between, which makes
those an inverse transform with a conjugated result. A pass of radix 0 ends the table.
"""

from __future__ import annotations

import math

from numbasht._compiler.language import Complexes, inline, scaled, times_i

PASS_FIELDS = 4  # radix, stride, where its twiddle factors start, kind
FORWARD, TRANSPOSED, TURN = 0, 1, 2  # TURN: the last pass, the product with a spectrum, and its transpose

_ROOT_HALF, _SIN_THIRD = math.sqrt(0.5), math.sqrt(0.75)
_COS_FIFTH, _SIN_FIFTH = math.cos(0.4 * math.pi), math.sin(0.4 * math.pi)
_COS_TWO_FIFTHS, _SIN_TWO_FIFTHS = math.cos(0.8 * math.pi), math.sin(0.8 * math.pi)


@inline
def _dft2(v: Complexes) -> None:
    v[0], v[1] = v[0] + v[1], v[0] - v[1]


@inline
def _dft3(v: Complexes) -> None:
    total, turned = v[1] + v[2], times_i(scaled(v[1] - v[2], _SIN_THIRD))
    middle = v[0] - scaled(total, 0.5)
    v[0], v[1], v[2] = v[0] + total, middle + turned, middle - turned


@inline
def _four(a: complex, b: complex, c: complex, d: complex) -> tuple[complex, complex, complex, complex]:
    turned = times_i(b - d)
    return (a + c) + (b + d), (a - c) + turned, (a + c) - (b + d), (a - c) - turned


@inline
def _dft4(v: Complexes) -> None:
    v[0], v[1], v[2], v[3] = _four(v[0], v[1], v[2], v[3])


@inline
def _dft5(v: Complexes) -> None:
    """Terms j and 5 - j share a cosine and have opposite sines, and so do results k and 5 - k."""
    outer, inner = v[1] + v[4], v[2] + v[3]
    outer_odd, inner_odd = times_i(v[1] - v[4]), times_i(v[2] - v[3])
    near = v[0] + scaled(outer, _COS_FIFTH) + scaled(inner, _COS_TWO_FIFTHS)
    far = v[0] + scaled(outer, _COS_TWO_FIFTHS) + scaled(inner, _COS_FIFTH)
    near_odd = scaled(outer_odd, _SIN_FIFTH) + scaled(inner_odd, _SIN_TWO_FIFTHS)
    far_odd = scaled(outer_odd, _SIN_TWO_FIFTHS) - scaled(inner_odd, _SIN_FIFTH)
    v[0], v[1], v[2], v[3], v[4] = (
        v[0] + outer + inner,
        near + near_odd,
        far + far_odd,
        far - far_odd,
        near - near_odd,
    )


@inline
def dft8(v: Complexes) -> None:
    """Two transforms of 4. The odd one is turned by eighths: (1 + i) / √2, i and (i - 1) / √2."""
    even, odd = _four(v[0], v[2], v[4], v[6]), _four(v[1], v[3], v[5], v[7])
    one, three = scaled(odd[1] + times_i(odd[1]), _ROOT_HALF), scaled(times_i(odd[3]) - odd[3], _ROOT_HALF)
    v[0], v[4] = even[0] + odd[0], even[0] - odd[0]
    v[1], v[5] = even[1] + one, even[1] - one
    v[2], v[6] = even[2] + times_i(odd[2]), even[2] - times_i(odd[2])
    v[3], v[7] = even[3] + three, even[3] - three


BUTTERFLIES = {2: _dft2, 3: _dft3, 4: _dft4, 5: _dft5, 8: dft8}
