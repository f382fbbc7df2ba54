"""How a block of the GPU's sweeps divides its columns among its threads, and how they reach global memory.

A block has all the slots of one group, for one or more channels. If the caller's array has a row for each
degree, the block has two groups, whose orders alternate in that row, so that its accesses coalesce. The block
moves along the degrees one *tile* at a time. Thread `columns * j + c` holds *segment* j of column c in its
registers: 8 consecutive degrees, in the order in which the sweeps visit them.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.language import (
    Complexes,
    advance,
    as_uint32,
    divide,
    inline,
    load,
    local_complexes,
    scaled,
    store,
)
from numbasht.kernels.arrays import read_real, write_complex
from numbasht.kernels.legendre.common import NO_ORDER, PADDING_STEPS, orders_of, spin_of
from numbasht.kernels.sweeps.common import Sweeps, corrected, lowest_degree, spin_sine_sign
from numbasht.kernels.sweeps.cuda_scan import shuffle_complex
from numbasht.kernels.sweeps.packing import (
    PackingLayout,
    entries_of,
    mirror_image,
    mix_e_and_b,
    scale_parts,
    unmix_e_and_b,
)

SEGMENT = 8  # degrees
PITCH = SEGMENT + 1  # from one segment to the next in shared memory, so that they fall in different banks


class BlockShape(NamedTuple):
    columns_log2: int  # a block's columns are [channel, slot, group]
    segments_log2: int  # of each column, in a tile
    groups_log2: int  # 0 or 1, so it also serves as a mask
    channel_sets: int  # the blocks that share a group's channels


class SharedOffsets(NamedTuple):
    """Where each array starts in shared memory, in complex numbers. The `Column` records come first."""

    factors: int  # [column]: those of its `ColumnEntries`
    tile_carries: int  # [order sweep, chain, column]: the carries that left the previous tile
    rotations: int  # [table, segment, group, PITCH]: see `fill_tables`
    identity: int  # [SEGMENT]: the rotations that change nothing
    scan_buffer: int
    transpose_buffer: int  # [thread, PITCH], for the packed layout


class BlockSweeps(NamedTuple):
    sweeps: Sweeps
    layout: PackingLayout
    shape: BlockShape
    shared: SharedOffsets
    with_packing: int  # if 0, `layout` describes the groups' coefficients, not a caller's array
    with_sweeps: int  # if 0, the kernel only packs, and `amplitudes` holds the groups' coefficients


class Column(NamedTuple):
    """The facts about one column. They stay in shared memory, as the sweeps need all the registers."""

    origin: int  # this and the next two are from its `ColumnEntries`
    first_degree: int
    window_origin: int
    order: int
    lowest_degree: int  # that is not zero
    base: int  # its group's lowest scalar order, or L + 1 if the group or the channel does not exist
    amplitude_origin: int  # the index that degree 0 would have in the amplitudes
    spin_sweeps: int  # their number, negated if their S is negative
    scalar_order: int


COLUMN_FIELDS = len(Column._fields)


@inline
def first_group_and_channel(args: BlockSweeps) -> tuple[int, int]:
    """Return those of this block. The groups with the most degrees come first, and so start first."""
    shape = args.shape
    group_set, channel_set = divide(simt.block(), shape.channel_sets)
    channels_log2 = shape.columns_log2 - shape.groups_log2 - args.sweeps.groups.size_log2
    return group_set << shape.groups_log2, channel_set << channels_log2


@inline
def thread_column(shape: BlockShape) -> int:
    return as_uint32(simt.thread() & ((1 << shape.columns_log2) - 1))


@inline
def thread_segment(shape: BlockShape) -> int:
    return as_uint32(simt.thread()) >> shape.columns_log2


@inline
def shared_array(offset: int) -> Complexes:
    return advance(simt.shared_complexes(), as_uint32(offset))


@inline
def column_at(index: int) -> Column:
    """Read the record of one of the block's columns. The compiler drops the loads of unused fields."""
    fields = advance(simt.shared_longs(), as_uint32(COLUMN_FIELDS * index))
    return Column(
        origin=fields[0],
        first_degree=as_uint32(fields[1]),
        window_origin=fields[2],
        order=as_uint32(fields[3]),
        lowest_degree=as_uint32(fields[4]),
        base=as_uint32(fields[5]),
        amplitude_origin=fields[6],
        spin_sweeps=fields[7],
        scalar_order=as_uint32(fields[8]),
    )


@inline
def describe_column(args: BlockSweeps, adjoint: bool) -> None:
    """Store the record and the factors of this thread's column. Only the first segment's threads call it."""
    sweeps = args.sweeps
    groups = sweeps.groups
    groups_log2 = args.shape.groups_log2
    index = simt.thread()
    group, channel = first_group_and_channel(args)
    group += index & groups_log2
    channel += index >> (groups_log2 + groups.size_log2)
    slot = (index >> groups_log2) & ((1 << groups.size_log2) - 1)
    exists = channel < sweeps.channels and group < groups.total
    group = min(group, groups.total - 1)
    channel = min(channel, sweeps.channels - 1)

    base = groups.bases[group]
    order = orders_of(groups, group, channel)[slot]
    m = order if exists else NO_ORDER
    spin = abs(spin_of(groups.spins, channel))
    amplitude_row = 2 * (channel * groups.steps + groups.offsets[group]) - base
    amplitude_origin = (amplitude_row << groups.size_log2) + slot
    lowest = lowest_degree(sweeps, channel, m)
    origin, first_degree, window_origin, factors = entries_of(sweeps, args.layout, channel, m, adjoint)
    if not args.with_packing:
        origin, first_degree, window_origin, factors = amplitude_origin, lowest, 0, 1 + 1j
    spin_sweeps = 0 if m == NO_ORDER else min(m, spin)

    fields = advance(simt.shared_longs(), COLUMN_FIELDS * index)
    fields[0] = origin
    fields[1] = first_degree
    fields[2] = window_origin
    fields[3] = m
    fields[4] = lowest
    fields[5] = base if exists else sweeps.L + 1
    fields[6] = amplitude_origin
    fields[7] = -spin_sweeps if spin_sine_sign(sweeps, channel) < 0 else spin_sweeps
    fields[8] = base + 2 * slot
    store(shared_array(args.shared.factors), index, factors)


def _mask_maker(direction: int) -> Callable[[int, int, int], int]:
    @inline
    def mask(l: int, first: int, stop: int) -> int:
        """Return a bit for each degree of the segment that starts at l, set if it is in [first, stop)."""
        low, high = (first - l, stop - l) if direction > 0 else (l - stop + 1, l - first + 1)
        low = min(max(simt.opaque(low), 0), SEGMENT)
        high = min(max(simt.opaque(high), 0), SEGMENT)
        return as_uint32(((1 << as_uint32(high)) - 1) >> as_uint32(low) << as_uint32(low))

    return mask


_mask_downwards = _mask_maker(-1)
_mask_upwards = _mask_maker(1)


# The amplitudes


@inline
def _index_of(sweeps: Sweeps, column: Column, l: int, slab: int) -> int:
    """Return the index of a column's amplitude of degree l. The next degree's is a group's size further."""
    rows = 2 * slab * sweeps.channels * sweeps.groups.steps + l
    return column.amplitude_origin + rows * as_uint32(1 << sweeps.groups.size_log2)


@inline
def read_slab(args: BlockSweeps, values: Complexes, l: int, slab: int) -> None:
    """Load one slab's amplitudes, from degree l upwards. Each slab holds a partial sum."""
    sweeps = args.sweeps
    column = column_at(thread_column(args.shape))
    mask = _mask_upwards(l, column.base, sweeps.L)
    stride = as_uint32(1 << sweeps.groups.size_log2)
    source = advance(sweeps.amplitudes, _index_of(sweeps, column, l, slab))
    for i in range(SEGMENT):
        values[i] = load(source, i * stride) if mask & (1 << i) else 0j


@inline
def add_slabs(args: BlockSweeps, values: Complexes, terms: Complexes, l: int) -> None:
    """Add the second slab, which is in `terms` already, and then read and add any others."""
    slab = 1
    while True:
        simt.keep_rolled()
        for i in range(SEGMENT):
            values[i] += terms[i]
        slab = as_uint32(slab + 1)
        if slab == args.sweeps.slabs:
            break
        read_slab(args, terms, l, slab)


@inline
def correct_segment(args: BlockSweeps, values: Complexes, l: int) -> None:
    """Turn a round trip's coefficients, from degree l upwards, into those of the next estimate."""
    sweeps = args.sweeps
    column = column_at(thread_column(args.shape))
    mask = _mask_upwards(l, column.lowest_degree, sweeps.L)
    stride = as_uint32(1 << sweeps.groups.size_log2)
    first = _index_of(sweeps, column, l, 0)
    # The other degrees are dropped later. They read entry 0, so that no branch keeps the loads apart.
    for i in range(SEGMENT):
        values[i] = corrected(sweeps.correction, first + i * stride if mask & (1 << i) else 0, values[i])


@inline
def write_amplitudes(args: BlockSweeps, values: Complexes, l: int) -> None:
    """Store the amplitudes, from degree l downwards."""
    sweeps = args.sweeps
    column = column_at(thread_column(args.shape))
    mask = _mask_downwards(l, column.base, sweeps.L)
    stride = as_uint32(1 << sweeps.groups.size_log2)
    target = advance(sweeps.amplitudes, _index_of(sweeps, column, l, 0))
    for i in range(SEGMENT):
        if mask & (1 << i):
            store(target, -i * stride, values[i])


@inline
def clear_padding(args: BlockSweeps) -> None:
    """Write zeros after the last degree's amplitudes, where the Legendre product also reads."""
    sweeps = args.sweeps
    column = column_at(thread_column(args.shape))
    l = sweeps.L + thread_segment(args.shape)
    stop = sweeps.L + ((sweeps.L - column.base) & 1) + 2 * PADDING_STEPS
    while column.base < sweeps.L and l < stop:
        store(sweeps.amplitudes, _index_of(sweeps, column, l, 0), 0j)
        l += 1 << args.shape.segments_log2


# The caller's entries
#
# In the packed layout, a column's degrees lie side by side. To coalesce there, each set of 8 threads swaps
# roles through an 8 × 8 transpose in shared memory: thread t accesses degree t of all 8 threads' segments.


@inline
def _transpose_row(args: BlockSweeps) -> Complexes:
    """Return this thread's segment in the transpose buffer."""
    return shared_array(args.shared.transpose_buffer + PITCH * simt.thread())


@inline
def _transpose_column(args: BlockSweeps) -> Complexes:
    """Return the first of the 8 entries that this thread moves for its set. They are `PITCH` apart."""
    return shared_array(args.shared.transpose_buffer + PITCH * (simt.thread() & ~7) + (simt.thread() & 7))


@inline
def _other_channel(args: BlockSweeps) -> tuple[int, bool]:
    """Return the lane that holds the map's other channel, and whether this lane has the negative orders."""
    bit = 1 << (args.shape.groups_log2 + args.sweeps.groups.size_log2)
    return (simt.thread() & 31) ^ bit, simt.thread() & bit != 0


@inline
def _apply_window(
    layout: PackingLayout, values: Complexes, column: Column, l: int, direction: int, mask: int
) -> None:
    """Multiply by the window if there is one, and drop a real field's imaginary parts at m = 0."""
    if layout.real and column.order == 0:
        for i in range(SEGMENT):
            values[i] = complex(values[i].real, 0.0)
    if layout.has_window:
        weights = local_complexes(SEGMENT)
        for i in range(SEGMENT):
            index = column.window_origin + l + direction * i
            weights[i] = complex(read_real(layout.window.numbers, index) if mask & (1 << i) else 0.0, 0.0)
        for i in range(SEGMENT):
            values[i] = scaled(values[i], weights[i].real)


@inline
def _load_entry(layout: PackingLayout, index: int, exists: bool, single: bool) -> complex:
    if not exists:
        return 0j
    if single:
        return complex(float(layout.flm.singles[2 * index]), float(layout.flm.singles[2 * index + 1]))
    return load(layout.flm.complexes, index)


@inline
def _load_from_rows(layout: PackingLayout, values: Complexes, index: int, mask: int, single: bool) -> None:
    for i in range(SEGMENT):
        values[i] = _load_entry(layout, index - i * layout.stride, mask & (1 << i) != 0, single)


@inline
def _load_transposed(args: BlockSweeps, values: Complexes, l: int, single: bool) -> None:
    degree = simt.opaque(l - (simt.thread() & 7))
    first_column = thread_column(args.shape) & ~7
    for i in range(SEGMENT):
        column = column_at(first_column + i)
        values[i] = _load_entry(args.layout, column.origin + degree, degree >= column.first_degree, single)


@inline
def start_reading(args: BlockSweeps, values: Complexes, l: int) -> None:
    """Issue the loads of the entries from degree l downwards. `finish_reading` is the first to use them."""
    layout = args.layout
    column = column_at(thread_column(args.shape))
    index = column.origin + l * layout.stride
    mask = _mask_downwards(l, column.first_degree, args.sweeps.L)
    # The branches stay outside the loops, so that a loop's loads overlap.
    if layout.packed and layout.flm.single:
        _load_transposed(args, values, l, True)
    elif layout.packed:
        _load_transposed(args, values, l, False)
    elif layout.flm.single:
        _load_from_rows(layout, values, index, mask, True)
    else:
        _load_from_rows(layout, values, index, mask, False)


@inline
def finish_reading(args: BlockSweeps, values: Complexes, l: int) -> None:
    """Convert the loaded entries to the column's coefficients. This has a barrier."""
    layout = args.layout
    if layout.packed:
        for i in range(SEGMENT):
            store(_transpose_column(args), PITCH * i, values[i])
    simt.barrier()
    if layout.packed:
        for i in range(SEGMENT):
            values[i] = load(_transpose_row(args), i)
    column = column_at(thread_column(args.shape))
    mask = _mask_downwards(l, column.first_degree, args.sweeps.L)
    if layout.mirrored and column.order:
        index = column.origin + l * layout.stride - 2 * column.order
        for i in range(SEGMENT):
            entry = _load_entry(
                layout, index - i * layout.stride, mask & (1 << i) != 0, layout.flm.single != 0
            )
            values[i] += mirror_image(entry, column.order)
    _apply_window(layout, values, column, l, -1, mask)
    if layout.has_e_and_b:
        other_lane, negative = _other_channel(args)
        for i in range(SEGMENT):
            values[i] = mix_e_and_b(values[i], shuffle_complex(values[i], other_lane), negative)
    factors = load(shared_array(args.shared.factors), thread_column(args.shape))
    for i in range(SEGMENT):
        values[i] = scale_parts(values[i], factors)


@inline
def write_entries(args: BlockSweeps, values: Complexes, l: int) -> None:
    """Convert the coefficients from degree l upwards to entries, and store them. This has a barrier."""
    layout = args.layout
    L = args.sweeps.L
    column = column_at(thread_column(args.shape))
    factors = load(shared_array(args.shared.factors), thread_column(args.shape))
    nonzero = _mask_upwards(l, column.lowest_degree, L)
    for i in range(SEGMENT):
        values[i] = scale_parts(values[i], factors) if nonzero & (1 << i) else 0j
    if layout.has_e_and_b:
        other_lane, negative = _other_channel(args)
        for i in range(SEGMENT):
            values[i] = unmix_e_and_b(values[i], shuffle_complex(values[i], other_lane), negative)
    mask = _mask_upwards(l, column.first_degree, L)
    _apply_window(layout, values, column, l, 1, mask)

    if layout.packed:
        for i in range(SEGMENT):
            store(_transpose_row(args), i, values[i])
        simt.barrier()
        degree = as_uint32(l + (simt.thread() & 7))
        first_column = thread_column(args.shape) & ~7
        for i in range(SEGMENT):
            other = column_at(first_column + i)
            value = load(_transpose_column(args), PITCH * i)
            if (other.first_degree <= degree) & (degree < as_uint32(L)):
                write_complex(layout.flm, other.origin + degree, value)
        return

    index = column.origin + l * layout.stride
    for i in range(SEGMENT):
        if mask & (1 << i):
            write_complex(layout.flm, index + i * layout.stride, values[i])
    if layout.mirrored and column.order:
        for i in range(SEGMENT):
            if mask & (1 << i):
                image = 0j if layout.plain else mirror_image(values[i], column.order)
                write_complex(layout.flm, index + i * layout.stride - 2 * column.order, image)
    simt.barrier()


@inline
def clear_entries(args: BlockSweeps, stop: int) -> None:
    """Write zeros to the entries below degree `stop`, where the block's first tile starts."""
    layout = args.layout
    column = column_at(thread_column(args.shape))
    l = as_uint32(column.first_degree + thread_segment(args.shape))
    while l < as_uint32(stop):
        write_complex(layout.flm, column.origin + l * layout.stride, 0j)
        if layout.mirrored:
            write_complex(layout.flm, column.origin + l * layout.stride - 2 * column.order, 0j)
        l = as_uint32(l + (1 << args.shape.segments_log2))
