"""The sweeps between coefficients and amplitudes, with each serial chain split over a block by a scan.

A block owns 8 columns of one group, and walks along their degrees a tile at a time: downwards, or
upwards for the adjoint. A thread owns a segment of 8 degrees of one column, in the order of travel.
For each sweep it finds how its segment maps an incoming carry, the block chains those maps, and the
thread then rotates its values with the true carry.

Thread 8 j + c has segment j of column c, so a warp holds 4 segments, and lane - 8 has the one before.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht.kernels.arithmetic import scaled
from numbasht.kernels.cuda import simt
from numbasht.kernels.cuda.legendre import Column, block_task, column_at
from numbasht.kernels.language import (
    Complexes,
    Reals,
    advance,
    inline,
    load,
    local_complexes,
    local_reals,
    narrow,
    store,
)
from numbasht.kernels.records import NO_ORDER, PADDING_STEPS, Sweeps, spin_of
from numbasht.kernels.sweeps import lowest_degree, order_rotation, rotated, spin_rotation, spin_sine_sign

SEGMENT = 8
CARRIES = 16  # that a sweep hands from tile to tile: 8 columns of 2 parities
_WARP_LINKS = 24  # complex numbers in which a warp posts its own outgoing carries and its gains
_GAINS = 16  # where the gains start among those: one number a column, with a chain in each part
_LAST_SEGMENT = 24  # the first lane of a warp's last segment
_OWN_SEGMENT = 0b11000  # the bits of a lane that number its segment


class Relay(NamedTuple):
    """A tile makes one exchange for each sweep, numbered in the order that they happen."""

    saved: Complexes  # [exchange]: the carries out of the previous tile
    done: int  # exchanges of earlier tiles


@inline
def exchanges(args: Sweeps) -> int:
    """A tile's size - 1 order sweeps, its change of basis, and its spin sweeps."""
    return (1 << args.groups.size_log2) + args.groups.spins.largest


def shared_bytes(threads: int) -> int:
    return 2 * 16 * _WARP_LINKS * (threads // 32)


@inline
def _root_of_ratio(a: float, b: float) -> float:
    """√(a / b) as a / √(a b), with neither a division nor a full square root, which are slow.

    If root² a b = 1 - error, the exact value is root (1 - error)^(-1/2). Its series,
    1 + error / 2 + 3 error² / 8, is a third-order refinement: it takes 22 good bits past 53 in one step.
    """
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
def _own_column(args: Sweeps, group: int, first_channel: int) -> Column:
    """Looked up anew each time, as the sweeps leave no registers to keep it in."""
    return column_at(args.groups, args.channels, group, first_channel, simt.opaque(simt.thread()) & 7)


@inline
def _clamped(row: int, rows: int) -> int:
    """So that a load past the end needs no branch."""
    return min(narrow(row), narrow(rows - 1)) if row > 0 else 0


@inline
def _shuffled(value: complex, lane: int) -> complex:
    return complex(simt.shuffle(value.real, lane), simt.shuffle(value.imag, lane))


def _exchange(chains: int) -> Callable[..., None]:
    @inline
    def exchange(carries: Complexes, gains: Reals, relay: Relay, number: int) -> None:
        """Turn each segment's own outgoing carries, one for each chain, into its incoming ones.

        A segment passes on its own carry plus its gain times the one that it receives. Such maps
        compose: by shuffles over a warp's 4 segments, and over warps in two buffers used in turn.
        """
        lane, warp, warps = simt.thread() & 31, simt.thread() >> 5, simt.threads() >> 5
        column, incoming = lane & 7, local_complexes(2)
        links = advance(simt.shared_complexes(), _WARP_LINKS * warps * ((relay.done + number) & 1) + column)
        saved = advance(relay.saved, CARRIES * number)
        for chain in range(chains):
            incoming[chain] = 0j if relay.done == 0 else load(saved, 8 * chain + column)
        for level in range(2):  # an inclusive scan: compose with the map 1 segment back, then 2
            for chain in range(chains):
                before = (lane - (8 << level)) & 31
                carry, gain = _shuffled(carries[chain], before), simt.shuffle(gains[chain], before)
                if lane >= 8 << level:
                    carries[chain] += scaled(carry, gains[chain])
                    gains[chain] *= gain
        if lane >= _LAST_SEGMENT:
            for chain in range(chains):
                store(links, _WARP_LINKS * warp + 8 * chain, carries[chain])
            store(links, _WARP_LINKS * warp + _GAINS, complex(gains[0], gains[1]))
        simt.barrier()
        for earlier in range(warp):
            both = load(links, _WARP_LINKS * earlier + _GAINS)
            for chain in range(chains):
                own = load(links, _WARP_LINKS * earlier + 8 * chain)
                incoming[chain] = own + scaled(incoming[chain], both.imag if chain else both.real)
        for chain in range(chains):
            outgoing = carries[chain] + scaled(incoming[chain], gains[chain])
            if simt.thread() >= simt.threads() - 8:  # the tile's last segment
                store(saved, 8 * chain + column, outgoing)
            received = _shuffled(outgoing, (lane - 8) & 31)
            carries[chain] = received if lane >= 8 else incoming[chain]

    return exchange


def _sweep(gap: int) -> Callable[..., None]:
    """A sweep that carries to the degree `gap` further on, and so is `gap` independent chains."""
    exchange = _exchange_two if gap == 2 else _exchange(1)

    @inline
    def sweep(values: Complexes, cos: Reals, sin: Reals, active: bool, relay: Relay, number: int) -> None:
        """A dry run with no incoming carry gives the segment's map, whose gain is the product of its S.

        Columns that are not `active` still take part in the exchange, which has a barrier.
        """
        carries, gains = local_complexes(2), local_reals(2)
        for chain in range(2):
            carries[chain], gains[chain] = scaled(values[chain], cos[chain]), sin[chain]
        for e in range(gap, SEGMENT):
            carries[e & (gap - 1)] = rotated(values[e], carries[e & (gap - 1)], cos[e], sin[e])[1]
            gains[e & (gap - 1)] *= sin[e]
        exchange(carries, gains, relay, number)
        if active:
            for e in range(SEGMENT):
                values[e], carries[e & (gap - 1)] = rotated(values[e], carries[e & (gap - 1)], cos[e], sin[e])

    return sweep


_exchange_two = _exchange(2)
_sweep_neighbours, _sweep_alternate = _sweep(1), _sweep(2)


def sweeps(adjoint: bool) -> Callable[[Sweeps], None]:
    travel = 1 if adjoint else -1

    @inline
    def sweep_spin(args: Sweeps, values: Complexes, l: int, column: Column, relay: Relay) -> None:
        cos, sin, spins = local_reals(SEGMENT), local_reals(SEGMENT), args.groups.spins
        channel, m = column.channel, 0 if column.order == NO_ORDER else narrow(column.order)
        for count in range(spins.largest):
            s, sign = abs(spin_of(spins, channel)), spin_sine_sign(args, channel)
            sweep = spins.largest - 1 - count if adjoint else count
            degree = simt.opaque(l)  # or all 8 degrees would be kept in registers between sweeps
            for e in range(SEGMENT):
                cos[e], unsigned = _cos_sin(spin_rotation(degree + travel * e, m, s, sweep))
                sin[e] = sign * unsigned
            number = count + (1 << args.groups.size_log2 if adjoint else 0)
            _sweep_neighbours(values, cos, sin, sweep < min(m, s), relay, number)

    @inline
    def sweep_orders(args: Sweeps, values: Complexes, l: int, base: int, relay: Relay) -> None:
        """The 8 columns of a segment need the same rotations, so each works out one and shares it."""
        cos, sin = local_reals(SEGMENT), local_reals(SEGMENT)
        lane, last_slot = simt.thread() & 31, (1 << args.groups.size_log2) - 1
        for count in range(last_slot):
            sweep = count if adjoint else last_slot - 1 - count
            own = _cos_sin(order_rotation(l + travel * (lane & 7), base + 2 * sweep))
            for e in range(SEGMENT):
                holder = (lane & _OWN_SEGMENT) + e
                cos[e], sin[e] = simt.shuffle(own[0], holder), simt.shuffle(own[1], holder)
            active = sweep < (lane & last_slot)  # slot j lies j sweeps above the base order
            _sweep_alternate(
                values, cos, sin, active, relay, count + (1 if adjoint else args.groups.spins.largest)
            )

    @inline
    def change_basis(
        args: Sweeps, values: Complexes, factors: Complexes, row: int, rows: int, relay: Relay
    ) -> None:
        """Between λ_lm and the recurrence's p[k]: an even degree also draws on the next but one.

        That is a sweep with no gain: a segment hands on its last two values, whatever it receives.
        """
        carries, gains = local_complexes(2), local_reals(2)
        for chain in range(2):
            given = load(factors, _clamped(row + travel * (6 + chain), rows)).imag if adjoint else 1.0
            carries[chain], gains[chain] = scaled(values[6 + chain], given), 0.0
        _exchange_two(carries, gains, relay, 0 if adjoint else exchanges(args) - 1)
        for e in range(SEGMENT):
            own = load(factors, _clamped(row + travel * e, rows))
            incoming = scaled(carries[e & 1], 1.0 if adjoint else own.imag)
            carries[e & 1] = scaled(values[e], own.imag if adjoint else 1.0)
            values[e] = scaled(values[e], own.real) + incoming

    @inline
    def load_segment(args: Sweeps, values: Complexes, column: Column, base: int, row: int, rows: int) -> None:
        groups = args.groups
        source = advance(args.amplitudes if adjoint else args.coefficients, column.origin)
        lowest = 0 if adjoint else lowest_degree(args, column.channel, column.order) - base
        for e in range(SEGMENT):
            values[e] = 0j
        for _ in range(args.slabs if adjoint else 1):  # analysis leaves a partial sum for each slab
            for e in range(SEGMENT):
                value = load(source, _clamped(row + travel * e, rows) << groups.size_log2)
                values[e] += value if lowest <= row + travel * e < args.L - base else 0j
            source = advance(source, (args.channels * groups.steps) << (groups.size_log2 + 1))

    @inline
    def store_segment(
        args: Sweeps, values: Complexes, column: Column, base: int, row: int, rows: int
    ) -> None:
        target = advance(args.coefficients if adjoint else args.amplitudes, column.origin)
        lowest = lowest_degree(args, column.channel, column.order) - base
        for e in range(SEGMENT):
            at = row + travel * e
            if 0 <= at < rows:
                kept = not adjoint or lowest <= at < args.L - base
                store(target, at << args.groups.size_log2, values[e] if kept else 0j)

    def kernel(args: Sweeps) -> None:
        groups = args.groups
        group, channel, _ = block_task(groups, args.channels, 1)
        base = narrow(groups.bases[group])
        rows = narrow(2 * (groups.offsets[group + 1] - groups.offsets[group] - PADDING_STEPS))
        owned = channel + ((simt.thread() & 7) >> groups.size_log2) < args.channels
        factors = advance(groups.factors, 2 * groups.offsets[group])
        relay = Relay(advance(args.carries, simt.block() * CARRIES * exchanges(args)), 0)

        values, travelled = local_complexes(SEGMENT), 0
        while travelled < rows:
            position = travelled + SEGMENT * (simt.thread() >> 3)
            row = simt.opaque(position if adjoint else rows - 1 - position)
            column = _own_column(args, group, channel)
            load_segment(args, values, column, base, row, rows)
            if adjoint:
                change_basis(args, values, factors, row, rows, relay)
                sweep_orders(args, values, base + row, base, relay)
                sweep_spin(args, values, base + row, _own_column(args, group, channel), relay)
            else:
                sweep_spin(args, values, base + row, column, relay)
                sweep_orders(args, values, base + row, base, relay)
                change_basis(args, values, factors, row, rows, relay)
            if owned:
                store_segment(args, values, _own_column(args, group, channel), base, simt.opaque(row), rows)
            travelled = narrow(travelled + simt.threads())
            relay = Relay(relay.saved, narrow(relay.done + exchanges(args)))
            if exchanges(args) == 1:
                simt.barrier()  # otherwise one lies between saving a carry and loading it

        # The Legendre product runs into the padding, so clear it.
        target = advance(
            args.coefficients if adjoint else args.amplitudes, _own_column(args, group, channel).origin
        )
        row = simt.thread() >> 3
        while owned and row < 2 * PADDING_STEPS:
            store(target, (rows + row) << groups.size_log2, 0j)
            row += simt.threads() >> 3

    return kernel
