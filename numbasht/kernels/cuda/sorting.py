"""A pass of the counting sort on a GPU. A warp takes a block of entries, and counts in shared memory."""

from collections.abc import Callable

from numbasht.kernels.cuda import simt
from numbasht.kernels.language import advance, inline, narrow
from numbasht.kernels.sorting import BLOCK, Pass, digit_of, running_sums

LANES = 32
MOST_BITS = 9  # of a digit


@inline
def _peers(digit: int, is_held: bool) -> int:
    """The lanes that hold an entry with this digit, as bits."""
    peers = simt.ballot(is_held)
    for bit in range(MOST_BITS):
        ones = simt.ballot(digit >> bit & 1 != 0)
        peers &= ones if digit >> bit & 1 else ~ones
    return peers


def rank_entries(moves: bool) -> Callable[[Pass], None]:
    def kernel(args: Pass) -> None:
        """Count each digit's entries from zero; or from where they go, and move them there."""
        lane, ranks, counts = (
            simt.thread(),
            simt.shared_longs(),
            advance(args.counts, simt.block() * args.digits),
        )
        for digit in range(lane, args.digits, LANES):
            ranks[digit] = args.totals[digit] + counts[digit] if moves else 0
        first, stop = simt.block() * BLOCK, min((simt.block() + 1) * BLOCK, args.size)
        entry = args.source[min(first + lane, stop - 1)]
        while first < stop:
            upcoming, is_held = args.source[min(first + LANES + lane, stop - 1)], first + lane < stop
            digit = narrow(digit_of(args, entry))
            peers = _peers(digit, is_held)
            simt.barrier()
            rank = ranks[digit] + simt.count_bits(peers & ((1 << lane) - 1))
            simt.barrier()
            if peers >> lane == 1:  # the last of them
                ranks[digit] = rank + 1
            if moves and is_held:
                args.target[rank] = entry
            entry, first = upcoming, first + LANES
        if not moves:
            simt.barrier()
            for digit in range(lane, args.digits, LANES):
                counts[digit] = ranks[digit]

    return kernel


def sum_counts() -> Callable[[Pass], None]:
    def kernel(args: Pass) -> None:
        """A block sums one digit's counts, and each lane a stretch of them."""
        lane, sums, length = simt.thread(), simt.shared_longs(), (args.blocks + LANES - 1) // LANES
        first, total = min(lane * length, args.blocks), 0
        counts, size = (
            advance(args.counts, first * args.digits + simt.block()),
            min(length, args.blocks - first),
        )
        for index in range(size):
            total += counts[index * args.digits]
        sums[lane], before = total, 0
        simt.barrier()
        for other in range(lane):
            before += sums[other]
        total = running_sums(counts, size, args.digits, before)
        if lane == LANES - 1:
            args.totals[simt.block()] = total

    return kernel
