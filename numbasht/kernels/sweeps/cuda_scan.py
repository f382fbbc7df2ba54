"""A prefix scan in shared memory, which joins the segments of a sweep that a block's threads ran apart.

The carry that leaves a segment is the one that would leave it if none came in, plus its *gain* times the one
that does come in. Such affine maps compose, so a scan finds the carry that enters every segment. A *chain* is
one sequence of carries: an order sweep has two in each column, for the even and the odd degrees.

Every thread stores its segment's carries and gains. Then one thread composes each *run* of 4 consecutive
segments of a chain, warp shuffles scan across the runs, and that thread stores the carries that enter its 4.
"""

from collections.abc import Callable

from numbasht._compiler import simt
from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    as_uint32,
    inline,
    load,
    local_complexes,
    local_reals,
    scaled,
    store,
)

RUN = 4
ALL_COLUMNS = 0xFFFFFFFF


@inline
def _padded(index: int) -> int:
    """Leave gaps, so that neighbouring columns fall in different banks whether they have few runs or 16."""
    return as_uint32(index + (index >> 3) + (index >> 6))


@inline
def _plane_size(threads: int) -> int:
    """Return the size of a plane. The buffer has one for each of the 4 positions within a run.

    A plane is [3, column, run]: the carries of the two chains, and then both gains as one complex number.
    """
    return _padded(3 * (threads >> 2))


def buffer_size(threads: int) -> int:
    """Return how many complex numbers of shared memory the scan needs in a block of so many threads."""
    return RUN * _plane_size(threads)


@inline
def buffer_index(column: int, segment: int, runs_log2: int) -> int:
    """Return where a segment's first carry lies in the buffer."""
    plane_start = (segment & 3) * _plane_size(simt.threads())
    return as_uint32(plane_start + _padded((column << runs_log2) + (segment >> 2)))


@inline
def shuffle_complex(value: complex, lane: int) -> complex:
    """Return the `value` of another lane of the warp. All 32 lanes must call this."""
    return complex(simt.shuffle(value.real, lane), simt.shuffle(value.imag, lane))


def carry_scan(chains: int) -> Callable[..., None]:
    """Return the function that scans the carries of a sweep with one or two chains in each column."""

    @inline
    def read_run(buffer: Complexes, carries: Complexes, gains: Reals) -> int:
        """Load the segments of this thread's run, and return the run's index in [chain, column, run]."""
        runs_in_block = simt.threads() >> 2
        plane_size = _plane_size(simt.threads())
        # Lanes beyond the last run repeat the work of others, as all must take part in the shuffles.
        index = simt.opaque(simt.thread()) & (chains * runs_in_block - 1)
        run_carries = advance(buffer, _padded(index))
        run_gains = advance(buffer, _padded(2 * runs_in_block + (index & (runs_in_block - 1))))
        for i in range(RUN):
            both_gains = load(run_gains, as_uint32(i * plane_size))
            carries[i] = load(run_carries, as_uint32(i * plane_size))
            gains[i] = both_gains.imag if index >= runs_in_block else both_gains.real
        return index

    @inline
    def scan_runs(buffer: Complexes, runs_log2: int, tile_carries: Complexes) -> None:
        carries = local_complexes(RUN)
        gains = local_reals(RUN)
        index = read_run(buffer, carries, gains)
        carry, gain = carries[0], gains[0]
        for i in range(1, RUN):
            carry, gain = carries[i] + scaled(carry, gains[i]), gain * gains[i]

        last_run = as_uint32((1 << runs_log2) - 1)
        run = as_uint32(index & last_run)
        distance = 1
        while as_uint32(distance) <= last_run:
            simt.keep_rolled()
            earlier_lane = (simt.thread() - distance) & 31
            earlier_carry = shuffle_complex(carry, earlier_lane)
            earlier_gain = simt.shuffle(gain, earlier_lane)
            if run >= as_uint32(distance):
                carry, gain = carry + scaled(earlier_carry, gain), gain * earlier_gain
            distance = as_uint32(2 * distance)
        if run == last_run:
            store(tile_carries, as_uint32(index) >> runs_log2, carry)

        # What enters a run is what left the one before.
        carry = shuffle_complex(carry, (simt.thread() - 1) & 31)
        carry = carry if run else 0j
        if chains == 1:  # a spin sweep leaves too few registers to hold the run through the shuffles
            if simt.thread() != index:
                return
            read_run(buffer, carries, gains)
        for i in range(RUN):
            store(advance(buffer, _padded(index)), as_uint32(i * _plane_size(simt.threads())), carry)
            carry = carries[i] + scaled(carry, gains[i])

    @inline
    def scan(
        carries: Complexes,  # [chain]
        gains: Reals,  # [chain]
        buffer: Complexes,
        index: int,  # from `buffer_index`
        runs_log2: int,  # in each column
        scanned: int,  # a bit for each column modulo 32, which may be clear if all its carries are zero
        tile_carries: Complexes,  # [chain, column]: it receives the carries that leave the last segment
    ) -> None:
        """Replace the carries that leave this thread's segment by those that enter it from earlier ones.

        The whole block must call this, as it has two barriers.
        """
        entries = advance(buffer, index)
        chain_stride = _padded(simt.threads() >> 2)
        for chain in range(chains):
            store(entries, chain * chain_stride, carries[chain])
        store(entries, _padded(simt.threads() >> 1), complex(gains[0], gains[chains - 1]))
        simt.barrier()
        has_run = simt.thread() < chains * (simt.threads() >> 2)
        column = as_uint32(simt.opaque(simt.thread()) & ((simt.threads() >> 2) - 1)) >> runs_log2
        if simt.ballot(has_run & ((scanned >> (column & 31)) & 1 == 1)):
            scan_runs(buffer, runs_log2, tile_carries)
        simt.barrier()
        for chain in range(chains):
            carries[chain] = load(entries, chain * chain_stride)

    return scan


@inline
def shift_carries(
    carries: Complexes,
    gains: Reals,
    buffer: Complexes,
    index: int,
    runs_log2: int,
    scanned: int,
    tile_carries: Complexes,
) -> None:
    """Do what a scan of two chains does if all gains are zero: hand each segment's carries to the next.

    It has the arguments of a scan, but uses the buffer as [chain, thread]. The whole block must call it.
    """
    columns = simt.threads() >> (runs_log2 + 2)
    simt.barrier()  # Other threads may still be reading the buffer.
    for chain in range(2):
        store(buffer, chain * simt.threads() + simt.thread(), carries[chain])
    simt.barrier()
    is_first_segment = simt.thread() < columns
    earlier = as_uint32((simt.thread() - columns) & (simt.threads() - 1))  # The first segment reads the last.
    for chain in range(2):
        carries[chain] = load(buffer, chain * simt.threads() + earlier)
        if is_first_segment:
            store(tile_carries, chain * columns + simt.thread(), carries[chain])
            carries[chain] = 0j
    simt.barrier()
