"""Transposition in registers. Left to itself, LLVM makes gathers of it, which are several times slower."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from numbasht.kernels.language import F64, I32, I64, Reals, compiles

TILE = 4


def transpose_tile(source: Reals, target: Reals, stride: int) -> None:
    """Of `TILE` by `TILE` numbers. On both sides, rows are `stride` apart."""
    for i in range(TILE):
        target[i * stride : i * stride + TILE] = source[i : i + TILE * stride : stride]


@compiles(transpose_tile, lambda source, target, stride: types.void(source, target, types.int64))
def _transpose_tile(context: Any, builder: Any, signature: Any, args: Any) -> None:
    source, target, stride = args

    def row(pointer: Any, i: int) -> Any:
        start = builder.gep(pointer, [builder.mul(stride, I64(i))], inbounds=True)
        return builder.bitcast(start, ir.VectorType(F64, TILE).as_pointer())

    def shuffled(a: Any, b: Any, lanes: list[int]) -> Any:
        return builder.shuffle_vector(a, b, ir.VectorType(I32, TILE)(lanes))

    a, b, c, d = (builder.load(row(source, i), align=8) for i in range(TILE))
    for i, alternate in enumerate(([0, 4, 2, 6], [1, 5, 3, 7])):
        upper, lower = shuffled(a, b, alternate), shuffled(c, d, alternate)
        builder.store(shuffled(upper, lower, [0, 1, 4, 5]), row(target, i), align=8)
        builder.store(shuffled(upper, lower, [2, 3, 6, 7]), row(target, i + 2), align=8)
