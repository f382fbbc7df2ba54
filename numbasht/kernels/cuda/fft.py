"""A block's in-place FFT or convolution, driven by the table of passes that `butterflies.py` describes."""

from collections.abc import Callable

from numbasht.kernels.arithmetic import conj
from numbasht.kernels.butterflies import BUTTERFLIES, PASS_FIELDS, TRANSPOSED, TURN, dft8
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


@inline
def cell(index: int) -> int:
    """Where an element is kept: permuted within its 8, so that every stride meets all the banks.

    Eight complex numbers span the banks of shared memory. The index's lowest octal digit is XORed with its
    next four, so indices that differ only in three adjacent bits get different last digits.
    """
    high = narrow(index) >> 3
    high ^= high >> 6
    return narrow(index ^ ((high ^ (high >> 3)) & 7))


def _pass(radix: int) -> Callable[..., None]:
    butterfly = BUTTERFLIES[radix]

    @inline
    def twiddle(v: Complexes, root: complex) -> None:
        """v[q] *= root**q. Only the root is loaded; its powers go up by squares, to round less often."""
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
        """Butterfly `index` takes `radix` elements, `stride` apart; `below` is its place within a stride."""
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


_pass2, _pass3, _pass4, _pass5, _pass8 = map(_pass, (2, 3, 4, 5, 8))


@inline
def spectrum_index(position: int, size: int) -> int:
    """Where a spectrum's entry for a scrambled position is kept, so that `_turn` reads whole lines."""
    return (position & 7) * (size >> 3) + (position >> 3)


@inline
def _turn(work: Complexes, size: int, spectrum: Complexes) -> None:
    """The middle of a convolution, in registers: the last pass, the product, and the first pass back."""
    v, index = local_complexes(8), simt.thread()
    while index < narrow(size >> 3):
        for q in range(8):
            v[q] = load(work, cell(8 * index) ^ q)
        dft8(v)
        for q in range(8):
            v[q] = conj(v[q] * load(spectrum, narrow(q * (size >> 3) + index)))
        dft8(v)
        for q in range(8):
            store(work, cell(8 * index) ^ q, v[q])
        index = narrow(index + simt.threads())


@inline
def transform(work: Complexes, size: int, passes: Longs, roots: Complexes, spectrum: Complexes) -> None:
    """With barriers before, between and after the passes."""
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
