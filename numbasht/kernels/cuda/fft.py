"""A block's in-place FFT, Σ x[j] exp(+2πi j k / size), driven by a table of passes.

The passes of a plain transform take natural order to a scrambled one. A convolution follows them with
their transposes, which lead back, so it never needs to unscramble.
"""

import math
from collections.abc import Callable

from numbasht.kernels.arithmetic import conj, scaled, times_i
from numbasht.kernels.cuda import simt
from numbasht.kernels.language import (
    Complexes,
    Longs,
    advance,
    divide,
    inline,
    load,
    local_complexes,
    narrow,
    store,
)

PASS_FIELDS = 4  # radix, stride, where its twiddle factors start, kind
FORWARD, TRANSPOSED, TURN = 0, 1, 2  # TURN: the last pass, the product with a spectrum, and its transpose

_ROOT_HALF, _SIN_THIRD = math.sqrt(0.5), math.sqrt(0.75)
_COS_FIFTH, _SIN_FIFTH = math.cos(0.4 * math.pi), math.sin(0.4 * math.pi)
_COS_TWO_FIFTHS, _SIN_TWO_FIFTHS = math.cos(0.8 * math.pi), math.sin(0.8 * math.pi)


@inline
def cell(index: int) -> int:
    """Where an element is kept: permuted within its 8, so that every stride meets all the banks."""
    high = narrow(index) >> 3
    high ^= high >> 6
    return narrow(index ^ ((high ^ (high >> 3)) & 7))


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
def _dft8(v: Complexes) -> None:
    even, odd = _four(v[0], v[2], v[4], v[6]), _four(v[1], v[3], v[5], v[7])
    one, three = scaled(odd[1] + times_i(odd[1]), _ROOT_HALF), scaled(times_i(odd[3]) - odd[3], _ROOT_HALF)
    v[0], v[4] = even[0] + odd[0], even[0] - odd[0]
    v[1], v[5] = even[1] + one, even[1] - one
    v[2], v[6] = even[2] + times_i(odd[2]), even[2] - times_i(odd[2])
    v[3], v[7] = even[3] + three, even[3] - three


def _pass(radix: int, butterfly: Callable[[Complexes], None]) -> Callable[..., None]:
    @inline
    def twiddle(v: Complexes, root: complex) -> None:
        square, power = root * root, root
        v[1] *= root
        for q in range(2, radix):
            if q & 1:
                v[q] *= power * root
            else:
                power = square if q == 2 else power * square
                v[q] *= power

    @inline
    def cell_of(first: int, stride: int, q: int) -> int:
        # Odd radices come first, so the others have strides that are powers of two. `cell` is linear in XOR.
        return cell(first + q * stride) if radix & 1 else cell(first) ^ cell(q * stride)

    @inline
    def run(work: Complexes, size: int, stride: int, roots: Complexes, transposed: bool) -> None:
        v, index, count = local_complexes(radix), simt.thread(), divide(size, radix)[0]
        while index < count:
            below = divide(index, stride)[1] if radix & 1 else narrow(index & (stride - 1))
            first, root = narrow((index - below) * radix + below), load(roots, below)
            for q in range(radix):
                v[q] = load(work, cell_of(first, stride, q))
            if transposed:
                twiddle(v, root)
            butterfly(v)
            if stride > 1 and not transposed:
                twiddle(v, root)
            for q in range(radix):
                store(work, cell_of(first, stride, q), v[q])
            index = narrow(index + simt.threads())

    return run


_pass2, _pass3, _pass4, _pass5, _pass8 = (
    _pass(radix, butterfly)
    for radix, butterfly in ((2, _dft2), (3, _dft3), (4, _dft4), (5, _dft5), (8, _dft8))
)


@inline
def spectrum_index(position: int, size: int) -> int:
    """Where a spectrum's entry for a scrambled position is kept, so that `_turn` reads whole lines."""
    return (position & 7) * (size >> 3) + (position >> 3)


@inline
def _turn(work: Complexes, size: int, spectrum: Complexes) -> None:
    """Conjugating here makes the transposed passes an inverse transform, with a conjugated result."""
    v, index = local_complexes(8), simt.thread()
    while index < narrow(size >> 3):
        for q in range(8):
            v[q] = load(work, cell(8 * index) ^ q)
        _dft8(v)
        for q in range(8):
            v[q] = conj(v[q] * load(spectrum, narrow(q * (size >> 3) + index)))
        _dft8(v)
        for q in range(8):
            store(work, cell(8 * index) ^ q, v[q])
        index = narrow(index + simt.threads())


@inline
def transform(work: Complexes, size: int, passes: Longs, roots: Complexes, spectrum: Complexes) -> None:
    """Run the passes up to one of radix 0, with barriers before, between and after."""
    radix, stride, roots_at, kind = passes[0], passes[1], passes[2], passes[3]
    simt.barrier()
    while radix:
        own_roots, transposed = advance(roots, roots_at), kind == TRANSPOSED
        if kind == TURN:
            _turn(work, size, spectrum)
        elif radix == 8:
            _pass8(work, size, stride, own_roots, transposed)
        elif radix == 4:
            _pass4(work, size, stride, own_roots, transposed)
        elif radix == 2:
            _pass2(work, size, stride, own_roots, transposed)
        elif radix == 3:
            _pass3(work, size, stride, own_roots, transposed)
        else:
            _pass5(work, size, stride, own_roots, transposed)
        passes = advance(passes, PASS_FIELDS)
        radix, stride, roots_at, kind = passes[0], passes[1], passes[2], passes[3]
        simt.barrier()
