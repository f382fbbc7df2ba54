"""The sweeps between coefficients and weights, with each serial chain split over a block by a scan.

A block owns 8 columns of one group, and walks along their degrees a tile at a time: downwards, or
upwards for the adjoint. A thread owns a segment of 8 degrees of one column, in the order of travel.
For each sweep it finds how its segment maps an incoming carry, the first warp chains those maps, and
the thread then rotates its values with the true carry.
"""

from collections.abc import Callable

from numbasht.kernels.arithmetic import scaled
from numbasht.kernels.cuda import simt
from numbasht.kernels.cuda.legendre import block_task, column_at
from numbasht.kernels.language import (
    Complexes,
    Doubles,
    advance,
    inline,
    load,
    local_complexes,
    local_doubles,
    store,
)
from numbasht.kernels.records import NO_ORDER, Sweeps, spin_of
from numbasht.kernels.rotations import lowest_degree, order_rotation, rotated, spin_rotation, spin_sine_sign

SEGMENT = 8
CARRIES = 32  # real numbers that a sweep hands from tile to tile: 8 columns, 2 parities, 2 parts


def shared_bytes(threads: int) -> int:
    return threads * 6 * 8


@inline
def _root_of_ratio(a: float, b: float) -> float:
    product = a * b
    root = simt.rough_inverse_root(product)
    error = 1.0 - (product * root) * root
    rough = a * root
    return rough + (rough * error) * (0.5 + 0.375 * error) if a > 0 else 0.0


@inline
def _cos_sin(squares: tuple[float, float, float]) -> tuple[float, float]:
    cos = _root_of_ratio(squares[0], squares[2]) if squares[1] > 0 else 1.0
    return cos, _root_of_ratio(squares[1], squares[2])


@inline
def _exchange(gains: complex, carries: Complexes, saved: Doubles, first_tile: bool) -> None:
    """Turn each segment's own outgoing carries, one for each parity, into its incoming ones.

    A segment passes on its own carry plus its gain times the one that it receives.
    """
    thread, threads = simt.thread(), simt.threads()
    carry = saved[thread] if thread < CARRIES and not first_tile else 0.0
    store(simt.shared_complexes(), 2 * thread, carries[0])
    store(simt.shared_complexes(), 2 * thread + 1, carries[1])
    store(simt.shared_complexes(), 2 * threads + thread, gains)
    simt.barrier()
    if thread < CARRIES:
        own, gain = local_doubles(8), local_doubles(8)
        for batch in range(threads >> 6):
            cells = advance(simt.shared_doubles(), 8 * CARRIES * batch + thread)
            factors = advance(simt.shared_doubles(), 4 * (threads + CARRIES * batch) + (thread >> 1))
            for segment in range(8):
                own[segment], gain[segment] = cells[CARRIES * segment], factors[(CARRIES >> 1) * segment]
            for segment in range(8):
                cells[CARRIES * segment] = carry
                carry = own[segment] + gain[segment] * carry
        saved[thread] = carry
    simt.barrier()
    carries[0] = load(simt.shared_complexes(), 2 * thread)
    carries[1] = load(simt.shared_complexes(), 2 * thread + 1)


def _sweep(gap: int) -> Callable[..., None]:
    @inline
    def sweep(
        values: Complexes, cos: Doubles, sin: Doubles, active: bool, saved: Doubles, first: bool
    ) -> None:
        carries, gains = local_complexes(2), local_doubles(2)
        for chain in range(2):
            carries[chain], gains[chain] = 0j, 1.0
        for e in range(SEGMENT):
            carries[e & (gap - 1)] = rotated(values[e], carries[e & (gap - 1)], cos[e], sin[e])[1]
            gains[e & (gap - 1)] *= sin[e]
        _exchange(complex(gains[0], gains[1]), carries, saved, first)
        if active:
            for e in range(SEGMENT):
                values[e], carries[e & (gap - 1)] = rotated(values[e], carries[e & (gap - 1)], cos[e], sin[e])

    return sweep


_sweep_neighbours, _sweep_alternate = _sweep(1), _sweep(2)


def sweeps(adjoint: bool) -> Callable[[Sweeps], None]:
    travel = 1 if adjoint else -1

    @inline
    def sweep_spin(
        args: Sweeps, values: Complexes, l: int, m: int, channel: int, saved: Doubles, first: bool
    ) -> None:
        cos, sin, spins = local_doubles(SEGMENT), local_doubles(SEGMENT), args.groups.spins
        for count in range(spins.largest):
            s, sign = abs(spin_of(spins, channel)), spin_sine_sign(args, channel)
            sweep = spins.largest - 1 - count if adjoint else count
            for e in range(SEGMENT):
                cos[e], unsigned = _cos_sin(spin_rotation(l + travel * e, m, s, sweep))
                sin[e] = sign * unsigned
            _sweep_neighbours(
                values, cos, sin, sweep < min(m, s), advance(saved, CARRIES * (8 + sweep)), first
            )

    @inline
    def sweep_orders(args: Sweeps, values: Complexes, l: int, base: int, saved: Doubles, first: bool) -> None:
        """The 8 columns of a segment need the same rotations, so each works out one and shares it."""
        cos, sin = local_doubles(SEGMENT), local_doubles(SEGMENT)
        lane, last_slot = simt.thread() & 31, (1 << args.groups.size_log2) - 1
        for count in range(last_slot):
            sweep = count if adjoint else last_slot - 1 - count
            own = _cos_sin(order_rotation(l + travel * (lane & 7), base + 2 * sweep))
            for e in range(SEGMENT):
                cos[e], sin[e] = simt.shuffle(own[0], (lane & 24) + e), simt.shuffle(own[1], (lane & 24) + e)
            active = sweep < (lane & last_slot)
            _sweep_alternate(values, cos, sin, active, advance(saved, CARRIES * (1 + sweep)), first)

    @inline
    def change_basis(
        values: Complexes, factors: Complexes, row: int, rows: int, saved: Doubles, first: bool
    ) -> None:
        """Between λ_lm and the recurrence's p[k]: an even degree also draws on the next but one."""
        own, carries = local_complexes(SEGMENT), local_complexes(2)
        for e in range(SEGMENT):
            own[e] = load(factors, min(max(row + travel * e, 0), rows - 1))
        for chain in range(2):
            carries[chain] = scaled(values[6 + chain], own[6 + chain].imag if adjoint else 1.0)
        _exchange(0j, carries, saved, first)
        for e in range(SEGMENT):
            incoming = scaled(carries[e & 1], 1.0 if adjoint else own[e].imag)
            carries[e & 1] = scaled(values[e], own[e].imag if adjoint else 1.0)
            values[e] = scaled(values[e], own[e].real) + incoming

    def kernel(args: Sweeps) -> None:
        groups = args.groups
        group, first_channel, _ = block_task(groups, args.channels, 1)
        channel, m, origin = column_at(groups, args.channels, group, first_channel, simt.thread() & 7)
        base, rows = groups.bases[group], 2 * (groups.offsets[group + 1] - groups.offsets[group])
        lowest, end = lowest_degree(args, channel, m) - base, args.L - base
        owned = first_channel + ((simt.thread() & 7) >> groups.size_log2) < args.channels
        m = 0 if m == NO_ORDER else m
        factors = advance(groups.factors, 2 * groups.offsets[group])
        saved = advance(args.carries, simt.block() * CARRIES * (8 + groups.spins.largest))
        slab_stride = (args.channels * groups.steps) << (groups.size_log2 + 1)
        source = advance(args.weights if adjoint else args.coefficients, origin)
        target = advance(args.coefficients if adjoint else args.weights, origin)

        values, travelled = local_complexes(SEGMENT), 0
        while travelled < rows:
            position, first = travelled + SEGMENT * (simt.thread() >> 3), travelled == 0
            row = position if adjoint else rows - 1 - position
            for e in range(SEGMENT):
                values[e] = 0j
            for slab in range(args.slabs if adjoint else 1):
                for e in range(SEGMENT):
                    at = row + travel * e
                    value = load(source, slab * slab_stride + (min(max(at, 0), rows - 1) << groups.size_log2))
                    values[e] += value if (adjoint or at >= lowest) and at < end else 0j
            if adjoint:
                change_basis(values, factors, row, rows, saved, first)
                sweep_orders(args, values, base + row, base, saved, first)
                sweep_spin(args, values, base + row, m, channel, saved, first)
            else:
                sweep_spin(args, values, base + row, m, channel, saved, first)
                sweep_orders(args, values, base + row, base, saved, first)
                change_basis(values, factors, row, rows, saved, first)
            for e in range(SEGMENT):
                at = row + travel * e
                if owned and 0 <= at < rows:
                    kept = not adjoint or lowest <= at < end
                    store(target, at << groups.size_log2, values[e] if kept else 0j)
            travelled += simt.threads()

    return kernel
