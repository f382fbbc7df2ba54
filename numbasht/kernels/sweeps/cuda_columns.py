"""A block's columns of degrees, and a thread's way to and from the caller's coefficients.

A block owns the slots of one group for a few channels; or those of two groups, whose orders alternate in a
caller's row of one degree. It walks along the degrees a tile at a time. Thread `columns * j + c` owns
segment j of column c: 8 degrees, in the order of travel.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.language import (
    Complexes,
    advance,
    divide,
    inline,
    load,
    local_complexes,
    narrow,
    scaled,
    store,
)
from numbasht.kernels.arrays import read_real, write_complex
from numbasht.kernels.legendre.common import NO_ORDER, orders_of, spin_of
from numbasht.kernels.sweeps.common import Sweeps, lowest_degree, spin_sine_sign
from numbasht.kernels.sweeps.cuda_scan import shuffled
from numbasht.kernels.sweeps.packing import PackingLayout, by_parts, entries_of, mirror_image, mix, unmix

SEGMENT = 8
PITCH = SEGMENT + 1  # of segments in shared memory, so that they meet different banks


class BlockShape(NamedTuple):
    columns_log2: int
    segments_log2: int
    paired: int  # 1 with two groups
    channel_sets: int


class Shared(NamedTuple):
    """Where each array starts, in complex numbers. The columns' records come first."""

    factors: int  # [column]
    saved: int  # [exchange, chain, column]: the carries out of the previous tile
    rotations: int  # [sweep, segment, group, PITCH]
    links: int
    crossing: int  # [thread, PITCH]


class BlockSweeps(NamedTuple):
    sweeps: Sweeps
    layout: PackingLayout
    shape: BlockShape
    shared: Shared
    packs: int  # if not, `layout` only names the groups' own coefficients
    rotates: int  # if not, the amplitudes are those coefficients


class DegreeColumn(NamedTuple):
    """It stays in shared memory, as the sweeps leave no registers to keep it in."""

    origin: int  # with the next two, of its `Entries`
    first: int
    window: int
    order: int
    lowest: int
    base: int  # L + 1 if the group or the channel does not exist
    amplitudes: int  # where degree 0 would be
    spin_sweeps: int  # negative if S is
    scalar_order: int


COLUMN_FIELDS = len(DegreeColumn._fields)


@inline
def block_task(args: BlockSweeps) -> tuple[int, int]:
    """The first group and channel. The longest groups come first."""
    shape, groups = args.shape, args.sweeps.groups
    group, channel_set = divide(simt.block(), shape.channel_sets)
    return group << shape.paired, channel_set << (shape.columns_log2 - shape.paired - groups.size_log2)


@inline
def own_column(shape: BlockShape) -> int:
    return narrow(simt.thread() & ((1 << shape.columns_log2) - 1))


@inline
def own_segment(shape: BlockShape) -> int:
    return narrow(simt.thread()) >> shape.columns_log2


@inline
def shared_array(offset: int) -> Complexes:
    return advance(simt.shared_complexes(), narrow(offset))


@inline
def column_at(index: int) -> DegreeColumn:
    own = advance(simt.shared_longs(), narrow(COLUMN_FIELDS * index))
    first, order, lowest, base = narrow(own[1]), narrow(own[3]), narrow(own[4]), narrow(own[5])
    return DegreeColumn(own[0], first, own[2], order, lowest, base, own[6], own[7], narrow(own[8]))


@inline
def describe_column(args: BlockSweeps, adjoint: bool) -> None:
    """For the threads of the first segment. A column's number is [channel, slot, group]."""
    sweeps, groups, paired, index = args.sweeps, args.sweeps.groups, args.shape.paired, simt.thread()
    group, channel = block_task(args)
    group, channel = group + (index & paired), channel + (index >> (paired + groups.size_log2))
    slot, exists = (index >> paired) & ((1 << groups.size_log2) - 1), channel < sweeps.channels
    group, exists = min(group, groups.total - 1), exists and group < groups.total
    channel = min(channel, sweeps.channels - 1)
    base, order = groups.bases[group], orders_of(groups, group, channel)[slot]
    m, s = order if exists else NO_ORDER, abs(spin_of(groups.spins, channel))
    amplitudes = ((2 * (channel * groups.steps + groups.offsets[group]) - base) << groups.size_log2) + slot
    lowest = lowest_degree(sweeps, channel, m)
    origin, first, window, factors = entries_of(sweeps, args.layout, channel, m, adjoint)
    if not args.packs:
        origin, first, window, factors = amplitudes, lowest, 0, 1 + 1j
    count = 0 if m == NO_ORDER else min(m, s)
    own = advance(simt.shared_longs(), COLUMN_FIELDS * index)
    own[0], own[1], own[2], own[3], own[4] = origin, first, window, m, lowest
    own[5], own[6] = base if exists else sweeps.L + 1, amplitudes
    own[7], own[8] = -count if spin_sine_sign(sweeps, channel) < 0 else count, base + 2 * slot
    store(shared_array(args.shared.factors), index, factors)


def between(travel: int) -> Callable[[int, int, int], int]:
    @inline
    def bits(l: int, first: int, stop: int) -> int:
        """One for each degree of the segment from l on: whether it lies in that range."""
        low, high = (first - l, stop - l) if travel > 0 else (l - stop + 1, l - first + 1)
        low, high = min(max(simt.opaque(low), 0), SEGMENT), min(max(simt.opaque(high), 0), SEGMENT)
        return narrow(((1 << narrow(high)) - 1) >> narrow(low) << narrow(low))

    return bits


@inline
def _own_crossing(args: BlockSweeps) -> Complexes:
    return shared_array(args.shared.crossing + PITCH * simt.thread())


@inline
def _others_crossing(args: BlockSweeps) -> Complexes:
    """The packed layout has a column's degrees side by side. So each of 8 lanes moves one for all 8."""
    return shared_array(args.shared.crossing + PITCH * (simt.thread() & ~7) + (simt.thread() & 7))


@inline
def _partner(args: BlockSweeps) -> tuple[int, bool]:
    """The lane with the map's other channel, and whether this one has the negative orders."""
    bit = 1 << (args.shape.paired + args.sweeps.groups.size_log2)
    return (simt.thread() & 31) ^ bit, simt.thread() & bit != 0


@inline
def _weigh(
    layout: PackingLayout, values: Complexes, column: DegreeColumn, l: int, travel: int, held: int
) -> None:
    if layout.real and column.order == 0:
        for e in range(SEGMENT):
            values[e] = complex(values[e].real, 0.0)
    if layout.windowed:
        window, weights = layout.window.numbers, local_complexes(SEGMENT)
        for e in range(SEGMENT):
            at = column.window + l + travel * e
            weights[e] = complex(read_real(window, at) if held & (1 << e) else 0.0, 0.0)
        for e in range(SEGMENT):
            values[e] = scaled(values[e], weights[e].real)


_down, _up = between(-1), between(1)


@inline
def _fetch(layout: PackingLayout, at: int, wanted: bool, single: bool) -> complex:
    if not wanted:
        return 0j
    if single:
        return complex(float(layout.flm.singles[2 * at]), float(layout.flm.singles[2 * at + 1]))
    return load(layout.flm.complexes, at)


@inline
def _read_rows(layout: PackingLayout, values: Complexes, at: int, held: int, single: bool) -> None:
    for e in range(SEGMENT):
        values[e] = _fetch(layout, at - e * layout.stride, held & (1 << e) != 0, single)


@inline
def _read_across(args: BlockSweeps, values: Complexes, l: int, single: bool) -> None:
    degree, first_column = simt.opaque(l - (simt.thread() & 7)), own_column(args.shape) & ~7
    for e in range(SEGMENT):
        other = column_at(first_column + e)
        values[e] = _fetch(args.layout, other.origin + degree, degree >= other.first, single)


@inline
def start_reading(args: BlockSweeps, values: Complexes, l: int) -> None:
    """The entries from degree l down. Branches stay outside the loops, so that the loads overlap."""
    layout, column = args.layout, column_at(own_column(args.shape))
    at, held = column.origin + l * layout.stride, _down(l, column.first, args.sweeps.L)
    if layout.packed and layout.flm.single:
        _read_across(args, values, l, True)
    elif layout.packed:
        _read_across(args, values, l, False)
    elif layout.flm.single:
        _read_rows(layout, values, at, held, True)
    else:
        _read_rows(layout, values, at, held, False)


@inline
def finish_reading(args: BlockSweeps, values: Complexes, l: int) -> None:
    """Turn the entries into coefficients. It has a barrier."""
    layout = args.layout
    if layout.packed:
        for e in range(SEGMENT):
            store(_others_crossing(args), PITCH * e, values[e])
    simt.barrier()
    if layout.packed:
        for e in range(SEGMENT):
            values[e] = load(_own_crossing(args), e)
    column = column_at(own_column(args.shape))
    held = _down(l, column.first, args.sweeps.L)
    if layout.mirrored and column.order:
        at = column.origin + l * layout.stride - 2 * column.order
        for e in range(SEGMENT):
            other = _fetch(layout, at - e * layout.stride, held & (1 << e) != 0, layout.flm.single != 0)
            values[e] += mirror_image(other, column.order)
    _weigh(layout, values, column, l, -1, held)
    if layout.mixed:
        partner, negative = _partner(args)
        for e in range(SEGMENT):
            values[e] = mix(values[e], shuffled(values[e], partner), negative)
    factors = load(shared_array(args.shared.factors), own_column(args.shape))
    for e in range(SEGMENT):
        values[e] = by_parts(values[e], factors)


@inline
def write_entries(args: BlockSweeps, values: Complexes, l: int) -> None:
    """From the coefficients of degree l and up. It has a barrier."""
    layout, L, column = args.layout, args.sweeps.L, column_at(own_column(args.shape))
    factors, held = load(shared_array(args.shared.factors), own_column(args.shape)), _up(l, column.lowest, L)
    for e in range(SEGMENT):
        values[e] = by_parts(values[e], factors) if held & (1 << e) else 0j
    if layout.mixed:
        partner, negative = _partner(args)
        for e in range(SEGMENT):
            values[e] = unmix(values[e], shuffled(values[e], partner), negative)
    written = _up(l, column.first, L)
    _weigh(layout, values, column, l, 1, written)
    if layout.packed:
        for e in range(SEGMENT):
            store(_own_crossing(args), e, values[e])
        simt.barrier()
        degree, first_column = narrow(l + (simt.thread() & 7)), own_column(args.shape) & ~7
        for e in range(SEGMENT):
            other, value = column_at(first_column + e), load(_others_crossing(args), PITCH * e)
            if (other.first <= degree) & (degree < narrow(L)):
                write_complex(layout.flm, other.origin + degree, value)
        return
    at = column.origin + l * layout.stride
    for e in range(SEGMENT):
        if written & (1 << e):
            write_complex(layout.flm, at + e * layout.stride, values[e])
    if layout.mirrored and column.order:
        for e in range(SEGMENT):
            if written & (1 << e):
                image = 0j if layout.plain else mirror_image(values[e], column.order)
                write_complex(layout.flm, at + e * layout.stride - 2 * column.order, image)
    simt.barrier()


@inline
def clear_entries(args: BlockSweeps, stop: int) -> None:
    """Those below the block's first tile."""
    layout, column = args.layout, column_at(own_column(args.shape))
    l = narrow(column.first + own_segment(args.shape))
    while l < narrow(stop):
        write_complex(layout.flm, column.origin + l * layout.stride, 0j)
        if layout.mirrored:
            write_complex(layout.flm, column.origin + l * layout.stride - 2 * column.order, 0j)
        l = narrow(l + (1 << args.shape.segments_log2))
