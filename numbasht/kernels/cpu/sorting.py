"""A pass of the counting sort on a CPU, where a task takes whole blocks of entries."""

from __future__ import annotations

from numbasht.kernels.language import advance, inline
from numbasht.kernels.sorting import BLOCK, Pass, digit_of, running_sums


@inline
def count_block(args: Pass, block: int, _row: int, _layer: int) -> None:
    counts = advance(args.counts, block * args.digits)
    for digit in range(args.digits):
        counts[digit] = 0
    for point in range(block * BLOCK, min((block + 1) * BLOCK, args.size)):
        counts[digit_of(args, args.source[point])] += 1


@inline
def sum_blocks(args: Pass, digit: int, _row: int, _layer: int) -> None:
    args.totals[digit] = running_sums(advance(args.counts, digit), args.blocks, args.digits, 0)


@inline
def move_block(args: Pass, block: int, _row: int, _layer: int) -> None:
    counts = advance(args.counts, block * args.digits)
    for point in range(block * BLOCK, min((block + 1) * BLOCK, args.size)):
        entry = args.source[point]
        digit = digit_of(args, entry)
        args.target[args.totals[digit] + counts[digit]] = entry
        counts[digit] += 1
