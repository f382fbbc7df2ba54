"""A serial chain of carries, split over the segments of a column by a scan in shared memory.

A segment passes on its own carry plus its *gain* times the one that it receives, and such maps compose.
Each thread posts its segment's. Then a lane takes a run of 4 segments of one chain, and shuffles join
the runs.
"""

from collections.abc import Callable

from numbasht._compiler import simt
from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    inline,
    load,
    local_complexes,
    local_reals,
    narrow,
    scaled,
    store,
)

RUN = 4


@inline
def _padded(index: int) -> int:
    """So that neighbouring columns meet different banks, whatever the number of runs."""
    return narrow(index + (index >> 3))


@inline
def _plane(threads: int) -> int:
    """There is one for each segment of a run: [two chains and then the gains, column, run]."""
    return _padded(3 * (threads >> 2))


def link_count(threads: int) -> int:
    return RUN * _plane(threads)


@inline
def shuffled(value: complex, lane: int) -> complex:
    return complex(simt.shuffle(value.real, lane), simt.shuffle(value.imag, lane))


def exchange(chains: int) -> Callable[..., None]:
    @inline
    def read_run(links: Complexes, carries: Complexes, gains: Reals) -> int:
        quarter, plane = simt.threads() >> 2, _plane(simt.threads())
        index = simt.opaque(simt.thread()) & (chains * quarter - 1)  # spare lanes repeat the work of others
        own = advance(links, _padded(index))
        own_gains = advance(links, _padded(2 * quarter + (index & (quarter - 1))))
        for i in range(RUN):
            both = load(own_gains, narrow(i * plane))
            carries[i], gains[i] = load(own, narrow(i * plane)), both.imag if index >= quarter else both.real
        return index

    @inline
    def scan(links: Complexes, runs_log2: int, saved: Complexes) -> None:
        carries, gains = local_complexes(RUN), local_reals(RUN)
        index = read_run(links, carries, gains)
        carry, gain = carries[0], gains[0]
        for i in range(1, RUN):
            carry, gain = carries[i] + scaled(carry, gains[i]), gain * gains[i]
        last = narrow((1 << runs_log2) - 1)
        run, distance = narrow(index & last), 1
        while narrow(distance) <= last:
            simt.keep_rolled()
            before = (simt.thread() - distance) & 31
            earlier, earlier_gain = shuffled(carry, before), simt.shuffle(gain, before)
            if run >= narrow(distance):
                carry, gain = carry + scaled(earlier, gain), gain * earlier_gain
            distance = narrow(2 * distance)
        if run == last:
            store(saved, narrow(index) >> runs_log2, carry)
        carry = shuffled(carry, (simt.thread() - 1) & 31)
        carry = carry if run else 0j
        if chains == 1:  # a spin sweep leaves too few registers to hold the run through the shuffles
            if simt.thread() != index:
                return
            read_run(links, carries, gains)
        for i in range(RUN):
            store(advance(links, _padded(index)), narrow(i * _plane(simt.threads())), carry)
            carry = carries[i] + scaled(carry, gains[i])

    @inline
    def exchange(
        carries: Complexes, gains: Reals, links: Complexes, post: int, runs_log2: int, saved: Complexes
    ) -> None:
        """Turn a segment's own outgoing carries into its incoming ones.

        What leaves the last segment goes to saved[chain, column].
        """
        own, chain_stride = advance(links, post), _padded(simt.threads() >> 2)
        for chain in range(chains):
            store(own, chain * chain_stride, carries[chain])
        store(own, 2 * chain_stride, complex(gains[0], gains[chains - 1]))
        simt.barrier()
        if simt.thread() & ~31 < chains * (simt.threads() >> 2):
            scan(links, runs_log2, saved)
        simt.barrier()
        for chain in range(chains):
            carries[chain] = load(own, chain * chain_stride)

    return exchange


@inline
def post_of(column: int, segment: int, runs_log2: int) -> int:
    """Where a thread posts its links."""
    return narrow((segment & 3) * _plane(simt.threads()) + _padded((column << runs_log2) + (segment >> 2)))
