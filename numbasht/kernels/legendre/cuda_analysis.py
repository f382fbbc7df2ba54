"""The GPU kernel of the Legendre product that takes ring modes to amplitudes:

    amplitudes[k, column] = Σ over the pairs of rings of p[k](pair) modes[pair, column]

A block takes 8 columns of one group, and goes through its tiles of pairs one after another, so that the sums
always have the same order. To fill the card, the tiles may be dealt out to several blocks. Each such share
is a *slab*, and has an array of amplitudes to itself. The next stage adds the slabs up.

Each warp keeps the modes of some of the tile's pairs in its registers. The steps k are cut into 8 stretches,
which are the rows of the warp's matrix product, while the pairs are its inner dimension: lane 4 g + t runs
stretch g, for the t-th quarter of the warp's pairs.

The loop goes in *rounds* of 2 steps of every stretch, and uses two buffers in shared memory in turn:

    partial sums   [warp, step, parity, part, lane (32, and 4 of padding)], each for two columns
    coefficients   [form, stretch, step]

A round leaves each warp's partial sums in its buffer. They are added over the warps and sent to global memory
during the next round, while the tensor cores are busy. `cuda_common.py` explains columns and stretches.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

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
    store,
)
from numbasht.kernels.legendre.common import Groups, Legendre, mode_index, parities_from_rows
from numbasht.kernels.legendre.cuda_common import (
    PADDED_WARP,
    ProductColumn,
    block_task,
    column_at,
    column_scale,
    fixed_offset,
    operand_column,
    recurrence_scale,
    recurrences,
)
from numbasht.kernels.legendre.cuda_tiles import PRODUCTS

STRETCHES = 8
ROUND_STEPS = 2
_WARP_PARTIALS = 4 * PADDED_WARP * ROUND_STEPS  # complex numbers of shared memory, in a round


def buffer_size(single: bool, warps: int) -> int:
    """Return how many complex numbers each of the two buffers in shared memory holds."""
    return warps * _WARP_PARTIALS + 2 * STRETCHES * ROUND_STEPS * (1 + single)


class Destination(NamedTuple):
    """A thread writes the last round's sums here, in global memory."""

    left: Reals  # for the first of its two columns
    right: Reals
    offset: int  # how far those two have advanced from the group's first step
    stride: int  # from one of the stretches that the thread's warp adds up to the next
    tile: int  # 0 for the block's first tile, which is stored; more for those that are added; -1 before any


@inline
def _first_destination(args: Legendre, group: int, channel: int, slab_origin: int, side: int) -> Reals:
    """Point to the real number of the group's first round that the lane writes, in its left or right column.

    From the lowest up, the lane's bits give the real or imaginary part, the column (two bits), the parity
    and the step.
    """
    groups = args.groups
    lane = simt.thread() & 31
    origin = column_at(groups, args.channels, group, channel, 4 * side + ((lane >> 1) & 3)).origin
    amplitude = slab_origin + origin + (lane >> 3 << groups.size_log2)
    return advance(args.amplitude_parts, 2 * amplitude + (lane & 1))


@inline
def _tile_with_work(args: Legendre, group: int, tile: int) -> int:
    """Return the slab's next tile, from `tile` on, that holds any of the group's orders."""
    starts = args.starts
    while tile < starts.tiles and starts.lengths[group * starts.tiles + tile] <= 0:
        simt.keep_rolled()
        tile += args.slabs
    return as_uint32(tile)


@inline
def _clear_other_steps(args: Legendre, group: int, channel: int, first_tile: int, slab_origin: int) -> None:
    """Zero the block's amplitudes, but for the steps that its first tile will store."""
    groups, starts = args.groups, args.starts
    column = simt.thread() & 7
    first_step = 0
    stored_steps = 0
    if first_tile < starts.tiles:
        first_step = starts.firsts[group * starts.tiles + first_tile]
        stored_steps = starts.lengths[group * starts.tiles + first_tile] * STRETCHES
    origin = column_at(groups, args.channels, group, channel, column).origin
    amplitudes = advance(args.amplitudes, slab_origin + origin)
    rows = 2 * (groups.offsets[group + 1] - groups.offsets[group] - stored_steps)  # one for each parity
    row = simt.thread() >> 3
    while row < rows and channel + (column >> groups.size_log2) < args.channels:
        store(amplitudes, (row if row < 2 * first_step else row + 2 * stored_steps) << groups.size_log2, 0j)
        row += simt.threads() >> 3


def legendre_analysis(tile_product: str, warp_pairs: int, warps: int) -> Callable[[Legendre], None]:
    """Make the kernel for blocks of so many `warps`, each of which takes `warp_pairs` pairs of a tile."""
    single, depth, encode, multiply = PRODUCTS[tile_product]  # A product takes `depth` of a lane's pairs.
    lane_pairs = warp_pairs // 4
    width, coefficients_at, wake, next_state = recurrences(single, lane_pairs, STRETCHES)
    scale_of = column_scale(2 * lane_pairs, 1)
    buffer_complexes = buffer_size(single, warps)
    coefficients_origin = warps * _WARP_PARTIALS
    summed_stretches = -(-STRETCHES // warps)  # by each warp
    loaded_coefficients = 2 if single and warps == 1 else 1  # by a thread, in a round

    @inline
    def load_modes(args: Legendre, column: ProductColumn, pair: int, operands: Reals) -> None:
        """Load a column's modes on the lane's pairs, as operands[row, real or imaginary part, pair]."""
        pairs = args.pairs
        row_size = as_uint32(simt.opaque(2 * args.pairs.half_width))
        modes = advance(args.modes, mode_index(pairs, column.channel, pair, column.order))
        for r in range(lane_pairs):
            first, second = 0j, 0j
            if column.order <= pairs.limits[pair + r]:
                first, second = load(modes, 2 * r * row_size), load(modes, (2 * r + 1) * row_size)
            operands[r], operands[lane_pairs + r] = first.real, first.imag
            operands[2 * lane_pairs + r], operands[3 * lane_pairs + r] = second.real, second.imag

    @inline
    def make_operands(
        args: Legendre, group: int, pair: int, operands: Reals, inverse_scales: Complexes
    ) -> None:
        """Turn the two rows of modes into what the even and the odd degrees multiply, in place.

        In single precision these are scaled into the range of float16, and `inverse_scales` undo that.
        """
        for r in range(lane_pairs):
            first = complex(operands[r], operands[lane_pairs + r])
            second = complex(operands[2 * lane_pairs + r], operands[3 * lane_pairs + r])
            even, odd = parities_from_rows(args, pair + r, first, second)
            operands[r], operands[lane_pairs + r] = even.real, even.imag
            operands[2 * lane_pairs + r], operands[3 * lane_pairs + r] = odd.real, odd.imag
        if single:
            for parity in range(2):
                values = advance(operands, 2 * lane_pairs * parity)
                supplier = 8 * (simt.thread() & 3)  # This lane supplies our left column, and 4 on the right.
                scale = scale_of(values)
                for index in range(2 * lane_pairs):
                    values[index] *= scale.real
                inverse = scale.imag * recurrence_scale(args.groups, group).imag
                left, right = simt.shuffle(inverse, supplier), simt.shuffle(inverse, supplier + 4)
                inverse_scales[parity] = complex(left, right)
        for index in range(0, 4 * lane_pairs, depth):
            encode(advance(operands, index))

    @inline
    def run_round(
        states: Complexes,
        u: Reals,
        operands: Reals,
        inverse_scales: Complexes,
        round_table: Complexes,
        partials: Complexes,
    ) -> None:
        """Advance the lane's recurrences by a round, and write the warp's sums to `partials`."""
        sums = local_reals(16)  # [parity, part, step, left or right column]
        p = local_reals(8)  # [step, pair]
        coefficients = local_complexes(4)
        for index in range(16):
            sums[index] = 0.0
        for index in range(width * ROUND_STEPS):
            coefficients[index] = load(round_table, index)
        # The pairs nearest the equator have the largest terms. They come last, to cost the others no digits.
        for first in range(lane_pairs - depth, -1, -depth):
            for step in range(ROUND_STEPS):
                for term in range(depth):
                    r = first + term
                    p[depth * step + term] = states[r].imag
                    states[r] = next_state(states[r], u[r], advance(coefficients, width * step))
                encode(advance(p, depth * step))
            for product in range(4):  # 2 * parity + part
                multiply(
                    advance(sums, 4 * product),
                    p,
                    advance(p, depth),
                    advance(operands, lane_pairs * product + first),
                )
        for index in range(8):  # 2 * product + step
            left, right = sums[2 * index], sums[2 * index + 1]
            if single:
                left, right = left * inverse_scales[index >> 2].real, right * inverse_scales[index >> 2].imag
            store(partials, PADDED_WARP * (4 * (index & 1) + (index >> 1)), complex(left, right))

    @inline
    def add_partials(partials: Complexes, totals: Complexes) -> None:
        """Add the partial sums of all the warps. Warp w does that for the stretches w, w + warps, …."""
        for share in range(summed_stretches):
            totals[share] = load(partials, 4 * warps * share)
            for warp in range(1, warps):
                totals[share] += load(partials, 4 * warps * share + warp * _WARP_PARTIALS)

    @inline
    def write_totals(totals: Complexes, destination: Destination, columns_left: int) -> None:
        """Store or add a round's totals, whose real and imaginary parts are the left and right columns'.

        `columns_left` counts from the thread's left column to the end of the channels. Columns beyond sum to
        zero, and so may be added but not stored.
        """
        for share in range(summed_stretches):
            if (share + 1) * warps <= STRETCHES or simt.thread() < 32 * (STRETCHES % warps):
                left = advance(destination.left, share * destination.stride)
                right = advance(destination.right, share * destination.stride)
                if destination.tile > 0:
                    simt.add_to(left, totals[share].real)
                    simt.add_to(right, totals[share].imag)
                elif destination.tile == 0:
                    if columns_left > 0:
                        left[0] = totals[share].real
                    if columns_left > 4:
                        right[0] = totals[share].imag

    @inline
    def thread_coefficient(groups: Groups, group: int, first_step: int, length: int) -> Complexes:
        """Point to the thread's entry in the first round's coefficients[form, stretch, step, width]."""
        entry = simt.thread() >> width
        of_stretch = coefficients_at(groups, group, (entry >> 3) & 1, first_step + (entry & 7) * length)
        return advance(of_stretch, simt.thread() & (ROUND_STEPS * width - 1))

    def kernel(args: Legendre) -> None:
        groups, starts = args.groups, args.starts
        group, channel, slab = block_task(groups, args.channels, args.slabs)
        lane = simt.thread() & 31
        warp = simt.thread() >> 5
        stretch = lane >> 2
        step_reals = 4 << groups.size_log2  # A step has 2 parities of 2 parts, for each order.
        slab_origin = (slab * args.channels * groups.steps) << (groups.size_log2 + 1)
        first_tile = _tile_with_work(args, group, slab)
        _clear_other_steps(args, group, channel, first_tile, slab_origin)

        left = _first_destination(args, group, channel, slab_origin, 0)
        right = _first_destination(args, group, channel, slab_origin, 1)
        destination = Destination(left, right, 0, 0, -1)
        totals = local_complexes(summed_stretches)
        columns_left = simt.opaque((min(args.channels - channel, 8) << groups.size_log2) - ((lane >> 1) & 3))
        # These are the places in a buffer from which the lane adds partial sums, and to which it writes them.
        partials_from = simt.opaque(
            PADDED_WARP * (2 * (lane >> 3) + (lane & 1)) + ((lane >> 1) & 3) + 4 * warp
        )
        partials_to = simt.opaque(warp * _WARP_PARTIALS + lane)

        states = local_complexes(lane_pairs)
        u = local_reals(lane_pairs)  # cos²θ or sin²θ
        operands = local_reals(warp_pairs)
        inverse_scales = local_complexes(2)
        prefetched = local_complexes(2)
        shared = simt.shared_complexes()
        buffer_offset = 0
        tile = first_tile
        while tile < starts.tiles:
            first_step = starts.firsts[group * starts.tiles + tile]
            length = starts.lengths[group * starts.tiles + tile]
            pair = tile * starts.tile_pairs + warp * warp_pairs + (lane & 3) * lane_pairs
            load_modes(
                args, column_at(groups, args.channels, group, channel, operand_column(lane)), pair, operands
            )
            coefficient = thread_coefficient(groups, group, first_step, length)
            for form in range(loaded_coefficients):
                prefetched[form] = load(coefficient, form * width * groups.steps)
            for r in range(lane_pairs):
                states[r] = 0j
                u[r] = starts.variables[pair + r]
            step = 0
            next_wake = wake(args, states, group, pair, stretch, length, 0)
            make_operands(args, group, pair, operands, inverse_scales)  # By now the modes have arrived.
            read_stretch = STRETCHES * (pair >= starts.polar_from) + stretch
            coefficients_from = fixed_offset(coefficients_origin + ROUND_STEPS * width * read_stretch, width)
            offset = as_uint32((first_step + warp * length) * step_reals)
            stride = as_uint32(warps * length * step_reals)
            while simt.less_u32(step, length):
                if not simt.less_u32(step, next_wake):
                    next_wake = wake(args, states, group, pair, stretch, length, step)
                buffer = advance(shared, buffer_offset)
                coefficient = advance(coefficient, width * ROUND_STEPS)
                if simt.thread() < 32 * width:  # Share this round's coefficients, and load the next round's.
                    for form in range(loaded_coefficients):
                        store(buffer, coefficients_origin + 32 * form + simt.thread(), prefetched[form])
                        prefetched[form] = load(coefficient, form * width * groups.steps)
                simt.barrier()
                buffer_offset = as_uint32(
                    buffer_complexes - buffer_offset
                )  # It now names the last round's buffer.
                add_partials(advance(shared, buffer_offset + partials_from), totals)
                run_round(
                    states,
                    u,
                    operands,
                    inverse_scales,
                    advance(buffer, coefficients_from),
                    advance(buffer, partials_to),
                )
                write_totals(totals, destination, columns_left)
                moved = simt.opaque(offset - destination.offset)
                left, right = advance(destination.left, moved), advance(destination.right, moved)
                destination = Destination(left, right, offset, stride, tile - first_tile)
                step = as_uint32(step + ROUND_STEPS)
                offset = as_uint32(offset + ROUND_STEPS * step_reals)
            tile = _tile_with_work(args, group, tile + args.slabs)

        # The sums of the very last round are still in shared memory.
        simt.barrier()
        add_partials(advance(shared, buffer_complexes - buffer_offset + partials_from), totals)
        write_totals(totals, destination, columns_left)

    return kernel
