"""The *tile product* C[16, 8] += A[16, 4] B[4, 8], which a warp computes together, for each kind of GPU.

All versions have the layout of the tensor cores. Lane 4 g + t holds A[g, t], A[g + 8, t] and B[t, g]. In
c[0:4] it holds the entries of C in the rows g and g + 8, and the columns 2t and 2t + 1.

In single precision each of those entries of A and B stands for four terms of the sum. Each term is split into
a float16 number and a float16 remainder, and three tensor-core products then give 22 bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.language import Reals, advance, inline


@inline
def by_m16n8k4(c: Reals, a_top: float, a_bottom: float, b: float) -> None:
    simt.mma_16x8x4(c, a_top, a_bottom, b)


@inline
def by_m8n8k4(c: Reals, a_top: float, a_bottom: float, b: float) -> None:
    simt.mma_8x8x4(c, a_top, b)
    simt.mma_8x8x4(advance(c, 2), a_bottom, b)


@inline
def by_shuffles(c: Reals, a_top: float, a_bottom: float, b: float) -> None:
    """Multiply without tensor cores. Term k takes A from lane 4 g + k, and B from lane 4 column + k."""
    lane = simt.thread() & 31
    k = 0
    while simt.opaque(k) < 4:
        simt.keep_rolled()  # Otherwise the shuffles of many products would be held in registers at once.
        row_lanes = lane & 0b11100  # 4 g
        column_lanes = 8 * (lane & 3)  # 4 (2 t)
        top, bottom = simt.shuffle(a_top, row_lanes + k), simt.shuffle(a_bottom, row_lanes + k)
        left, right = simt.shuffle(b, column_lanes + k), simt.shuffle(b, column_lanes + 4 + k)
        c[0] += top * left
        c[1] += top * right
        c[2] += bottom * left
        c[3] += bottom * right
        k += 1


TILE_PRODUCTS = {"m16n8k4": by_m16n8k4, "m8n8k4": by_m8n8k4, "shuffle": by_shuffles}


@inline
def _split(terms: Reals) -> None:
    """Replace four float32 numbers by two words of float16 numbers, and two words of their remainders."""
    first = simt.split_into_halves(terms[0], terms[1])
    second = simt.split_into_halves(terms[2], terms[3])
    terms[0], terms[1], terms[2], terms[3] = first.real, second.real, first.imag, second.imag


@inline
def _leave_as_they_are(terms: Reals) -> None:
    pass


@inline
def _by_m16n8k16(c: Reals, a_top: Reals, a_bottom: Reals, b: Reals) -> None:
    top, bottom = complex(a_top[0], a_top[1]), complex(a_bottom[0], a_bottom[1])
    simt.mma_halves_16x8x16(c, top, bottom, complex(b[0], b[1]))


@inline
def _by_m16n8k8(c: Reals, a_top: Reals, a_bottom: Reals, b: Reals) -> None:
    simt.mma_halves_16x8x8(c, a_top[0], a_bottom[0], b[0])
    simt.mma_halves_16x8x8(c, a_top[1], a_bottom[1], b[1])


class TileProduct(NamedTuple):
    """A tile product in either precision."""

    single: bool
    depth: int  # the terms that each entry of A and B stands for
    encode: Callable[[Reals], None]  # It turns `depth` terms into an operand, in place.
    multiply: Callable[[Reals, Reals, Reals, Reals], None]  # It takes c, A's two rows, and B.


def _in_double(body: Callable[[Reals, float, float, float], None]) -> TileProduct:
    @inline
    def multiply(c: Reals, a_top: Reals, a_bottom: Reals, b: Reals) -> None:
        body(c, a_top[0], a_bottom[0], b[0])

    return TileProduct(False, 1, _leave_as_they_are, multiply)


def _in_float16(body: Callable[[Reals, Reals, Reals, Reals], None]) -> TileProduct:
    @inline
    def multiply(c: Reals, a_top: Reals, a_bottom: Reals, b: Reals) -> None:
        """The small products come first, as tensor cores truncate their sums."""
        body(c, advance(a_top, 2), advance(a_bottom, 2), b)
        body(c, a_top, a_bottom, advance(b, 2))
        body(c, a_top, a_bottom, b)

    return TileProduct(True, 4, _split, multiply)


PRODUCTS = {name: _in_double(body) for name, body in TILE_PRODUCTS.items()}
PRODUCTS |= {"m16n8k16": _in_float16(_by_m16n8k16), "m16n8k8": _in_float16(_by_m16n8k8)}
