"""One warp's tile product C[16, 8] += A[16, 4] B[4, 8], in three bodies with one layout.

Lane 4 g + t holds A[g, t], A[g + 8, t] and B[t, g], and in c[0:4] the entries of C in rows g and g + 8
and columns 2t and 2t + 1.
"""

from __future__ import annotations

from numbasht.kernels.cuda import simt
from numbasht.kernels.language import Reals, advance, inline


@inline
def by_m16n8k4(c: Reals, a_top: float, a_bottom: float, b: float) -> None:
    simt.mma_16x8x4(c, a_top, a_bottom, b)


@inline
def by_m8n8k4(c: Reals, a_top: float, a_bottom: float, b: float) -> None:
    simt.mma_8x8x4(c, a_top, b)
    simt.mma_8x8x4(advance(c, 2), a_bottom, b)


@inline
def by_shuffles(c: Reals, a_top: float, a_bottom: float, b: float) -> None:
    """For cards without FP64 tensor cores. Term k takes A from lane 4 g + k, and B from 4 column + k."""
    lane = simt.thread() & 31
    k = 0
    while simt.opaque(k) < 4:
        simt.keep_rolled()  # or the shuffles of many products would be held in registers at once
        row_lanes, column_lanes = lane & 0b11100, 8 * (lane & 3)  # 4 g, and 4 (2 t)
        top, bottom = simt.shuffle(a_top, row_lanes + k), simt.shuffle(a_bottom, row_lanes + k)
        left, right = simt.shuffle(b, column_lanes + k), simt.shuffle(b, column_lanes + 4 + k)
        c[0] += top * left
        c[1] += top * right
        c[2] += bottom * left
        c[3] += bottom * right
        k += 1


TILE_PRODUCTS = {"m16n8k4": by_m16n8k4, "m8n8k4": by_m8n8k4, "shuffle": by_shuffles}
