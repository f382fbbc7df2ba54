"""The GPU kernel of the Legendre product that takes ring modes to amplitudes:

    amplitudes[k, column] = Σ over the pairs of rings of p[k](pair) modes[pair, column]

A block takes 8 columns of one group, and goes through its tiles of pairs one after another, so that the sums
always have the same order. To fill the card, the tiles may be dealt out to several blocks. Each such share
is a *slab*, and has an array of amplitudes to itself. The next stage adds the slabs up.

Each warp keeps the modes of some of the tile's pairs in its registers. The steps k are cut into 8 stretches,
which are the rows of the warp's matrix product, while the pairs are its inner dimension: lane 4 g + t runs
stretch g, for the t-th quarter of the warp's pairs.

The loop goes in *rounds* of 2 steps of every stretch. A round leaves each warp's partial sums in shared
memory, as [warp, step, parity, part, lane (32, and 4 of padding)], each for two columns. Two such buffers
alternate. The next round adds those sums over the warps, and the one after sends them to global memory.

That delay splits a round in two: first all its arithmetic, and then all its traffic with memory. In a block
of 8 warps in double precision, the two warps that share a tensor core then *take turns*, so that it is always
busy. Each half of a round ends at a barrier, and the last four warps run one barrier behind the first four.

`cuda_common.py` explains columns and stretches.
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
from numbasht.kernels.legendre.common import Legendre, mode_index, parities_from_rows
from numbasht.kernels.legendre.cuda_common import (
    PADDED_WARP,
    ProductColumn,
    block_task,
    column_at,
    column_scale,
    is_always,
    operand_column,
    recurrence_scale,
    recurrences,
)
from numbasht.kernels.legendre.cuda_tiles import PRODUCTS

STRETCHES = 8
ROUND_STEPS = 2
_TENSOR_CORES = 4  # of a multiprocessor, which deals the warps out to them in turn
_WARP_PARTIALS = 4 * PADDED_WARP * ROUND_STEPS  # complex numbers of shared memory, in a round


class Analysis(NamedTuple):
    """The kernel's arguments. It has no registers to spare for the strides, and no time to work them out."""

    product: Legendre
    step_reals: int  # A step of the amplitudes has 2 parities of 2 parts, for each order.
    reals_to_right_column: int  # from a lane's left column, which lies 4 columns before


def with_strides(args: Legendre) -> Analysis:
    size = 1 << args.groups.size_log2
    channels_apart, slots_apart = divmod(4, size)
    return Analysis(args, 4 * size, 2 * slots_apart + channels_apart * args.groups.steps * 4 * size)


def buffer_size(warps: int) -> int:
    """Return how many complex numbers each of the two buffers in shared memory holds."""
    return warps * _WARP_PARTIALS


@inline
def _first_destination(args: Legendre, group: int, channel: int, slab_origin: int) -> Reals:
    """Point to the real number of the group's first round that the lane writes, in its left column.

    From the lowest up, the lane's bits give the real or imaginary part, the column (two bits), the parity
    and the step.
    """
    groups = args.groups
    lane = simt.thread() & 31
    origin = column_at(groups, args.channels, group, channel, (lane >> 1) & 3).origin
    amplitude = slab_origin + origin + (lane >> 3 << groups.size_log2)
    return advance(args.amplitude_parts, 2 * amplitude + (lane & 1))


@inline
def _tile_with_work(args: Legendre, group: int, tile: int, skipped: int) -> int:
    """Return the next tile, from `tile` on, that holds any of the group's orders, after `skipped` such tiles.

    Only those are dealt out, so that the slabs get equal shares even if they lie far apart.
    """
    starts = args.starts
    while tile < starts.tiles:
        simt.keep_rolled()
        if starts.lengths[group * starts.tiles + tile] > 0:
            if not skipped:
                break
            skipped = as_uint32(skipped - 1)
        tile = as_uint32(tile + 1)
    return tile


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


def legendre_analysis(tile_product: str, warp_pairs: int, warps: int) -> Callable[[Analysis], None]:
    """Make the kernel for blocks of so many `warps`, each of which takes `warp_pairs` pairs of a tile."""
    single, depth, encode, multiply = PRODUCTS[tile_product]  # A product takes `depth` of a lane's pairs.
    lane_pairs = warp_pairs // 4
    width, coefficients_at, wake, next_state = recurrences(single, lane_pairs, STRETCHES)
    scale_of = column_scale(2 * lane_pairs, 1)
    buffer_complexes = buffer_size(warps)
    takes_turns = not single and warps == 2 * _TENSOR_CORES
    # A turn ends before the products of so many pairs, which cover the time that the next takes to start.
    late_pairs = lane_pairs // 4 if takes_turns else 0
    summed_stretches = -(-STRETCHES // warps)  # by each warp
    term_count = summed_stretches * warps
    p_count = ROUND_STEPS * lane_pairs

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
    def first_step_of_round(states: Complexes, u: Reals, coefficients: Complexes, p: Reals) -> None:
        """Take one step, which gives both of the round's values. `p` is [product, step, pair]."""
        for first in range(0, lane_pairs, depth):
            for term in range(depth):
                r = first + term
                p[2 * first + term] = states[r].imag
                states[r] = next_state(states[r], u[r], coefficients)
                p[2 * first + depth + term] = states[r].imag
            encode(advance(p, 2 * first))
            encode(advance(p, 2 * first + depth))

    @inline
    def multiply_pairs(sums: Reals, p: Reals, operands: Reals, first: int) -> None:
        """Add the terms of `depth` of the lane's pairs, from `first` on."""
        for product in range(4):  # 2 * parity + part
            multiply(
                advance(sums, 4 * product),
                advance(p, 2 * first),
                advance(p, 2 * first + depth),
                advance(operands, lane_pairs * product + first),
            )

    @inline
    def multiply_round(
        p: Reals, operands: Reals, inverse_scales: Complexes, partials: Complexes, step: int
    ) -> None:
        """Write the warp's sums over its pairs to `partials`."""
        sums = local_reals(16)  # [parity, part, step, left or right column]
        for index in range(16):
            sums[index] = 0.0
        # The pairs nearest the equator have the largest terms. They come last, to cost the others no digits.
        for first in range(lane_pairs - depth, late_pairs - 1, -depth):
            multiply_pairs(sums, p, operands, first)
        if takes_turns:
            if not is_always(step, 2):  # Otherwise the assembler moves the barrier before the products.
                return
            simt.staggered_barrier()
            for first in range(late_pairs - depth, -1, -depth):
                multiply_pairs(sums, p, operands, first)
        for index in range(8):  # 2 * product + step
            left, right = sums[2 * index], sums[2 * index + 1]
            if single:
                left, right = left * inverse_scales[index >> 2].real, right * inverse_scales[index >> 2].imag
            store(partials, PADDED_WARP * (4 * (index & 1) + (index >> 1)), complex(left, right))

    @inline
    def has_stretch(share: int) -> bool:
        """Warp w adds up the stretches w, w + warps, …. Return whether it has one with this number."""
        return (share + 1) * warps <= STRETCHES or simt.thread() < 32 * (STRETCHES % warps)

    @inline
    def load_partials(partials: Complexes, terms: Complexes) -> None:
        for share in range(summed_stretches):
            for warp in range(warps):
                index = 4 * warps * share + warp * _WARP_PARTIALS
                terms[warps * share + warp] = load(partials, index) if has_stretch(share) else 0j

    @inline
    def add_partials(terms: Complexes, totals: Complexes) -> None:
        """Add the terms in two chains, to halve the wait for each other's results."""
        for share in range(summed_stretches):
            chains = advance(terms, warps * share)
            for warp in range(2, warps):
                chains[warp & 1] += chains[warp]
            totals[share] = chains[0] + chains[1] if warps > 1 else chains[0]

    @inline
    def write_totals(
        analysis: Analysis, totals: Complexes, destination: Reals, stride: int, columns_left: int, adds: bool
    ) -> None:
        """Store or add a round's totals, whose real and imaginary parts are the left and right columns'.

        `stride` leads to the warp's next stretch. `columns_left` counts from the thread's left column to the
        end of the channels. Columns beyond sum to zero, and so may be added anywhere but not stored.
        """
        has_right = simt.less_u32(4, columns_left)
        to_right = analysis.reals_to_right_column if has_right else 0
        if adds:
            for share in range(summed_stretches):
                if has_stretch(share):
                    simt.add_to(advance(destination, share * stride), totals[share].real)
                    simt.add_to(advance(destination, share * stride + to_right), totals[share].imag)
        else:
            for share in range(summed_stretches):
                if has_stretch(share) & simt.less_u32(0, columns_left):
                    destination[share * stride] = totals[share].real
                if has_stretch(share) & has_right:
                    destination[share * stride + to_right] = totals[share].imag

    def kernel(analysis: Analysis) -> None:
        args, step_reals = analysis.product, analysis.step_reals
        groups, starts = args.groups, args.starts
        group, channel, slab = block_task(groups, args.channels, args.slabs, 1)
        lane = simt.thread() & 31
        warp = simt.thread() >> 5
        stretch = lane >> 2
        slab_origin = (slab * args.channels * groups.steps) << (groups.size_log2 + 1)
        tile = _tile_with_work(args, group, 0, slab)
        _clear_other_steps(args, group, channel, tile, slab_origin)

        columns = min(args.channels - channel, 8) << groups.size_log2  # Any number from 8 on means all.
        columns_left = simt.opaque(max(columns - ((lane >> 1) & 3), 0))
        # These are the places in a buffer from which the lane adds partial sums, and to which it writes them.
        partials_from = simt.opaque(
            PADDED_WARP * (2 * (lane >> 3) + (lane & 1)) + ((lane >> 1) & 3) + 4 * warp
        )
        partials_to = simt.opaque(warp * _WARP_PARTIALS + lane)

        states = local_complexes(lane_pairs)
        u = local_reals(lane_pairs)  # cos²θ or sin²θ
        p = local_reals(p_count)
        operands = local_reals(warp_pairs)
        inverse_scales = local_complexes(2)
        coefficients = local_complexes(4)  # of the round's two steps
        terms = local_complexes(term_count)  # [stretch, warp]: the partial sums that the lane adds
        totals = local_complexes(summed_stretches)
        shared = simt.shared_complexes()
        buffer_offset = 0
        adds = False  # The first tile stores its sums.
        while tile < starts.tiles:
            first_step = starts.firsts[group * starts.tiles + tile]
            length = starts.lengths[group * starts.tiles + tile]
            pair = tile * starts.tile_pairs + warp * warp_pairs + (lane & 3) * lane_pairs
            column = column_at(groups, args.channels, group, channel, operand_column(lane))
            load_modes(args, column, pair, operands)
            table = coefficients_at(groups, group, pair >= starts.polar_from, first_step + stretch * length)
            for index in range(width):
                coefficients[index] = load(table, index)
            for r in range(lane_pairs):
                states[r] = 0j
                u[r] = starts.variables[pair + r]
            step = 0
            next_wake = wake(args, states, group, pair, stretch, length, 0)
            make_operands(args, group, pair, operands, inverse_scales)  # By now the modes have arrived.
            destination = _first_destination(args, group, channel, slab_origin)
            destination = advance(destination, as_uint32((first_step + warp * length) * step_reals))
            stride = as_uint32(warps * length * step_reals)
            if takes_turns and warp >= _TENSOR_CORES:
                simt.staggered_barrier()
            while simt.less_u32(step, length):
                if not simt.less_u32(step, next_wake):
                    next_wake = wake(args, states, group, pair, stretch, length, step)
                first_step_of_round(states, u, coefficients, p)
                for index in range(width):  # These loads for the next two steps overlap with the products.
                    coefficients[width + index] = load(table, width + index)
                    coefficients[index] = load(table, ROUND_STEPS * width + index)
                table = advance(table, ROUND_STEPS * width)
                buffer_offset = as_uint32(buffer_complexes - buffer_offset)
                if single or is_always(step, 1):
                    partials = advance(shared, buffer_offset + partials_to)
                    multiply_round(p, operands, inverse_scales, partials, step)
                if simt.less_u32(ROUND_STEPS, step):
                    write_totals(analysis, totals, destination, stride, columns_left, adds)
                    destination = advance(destination, ROUND_STEPS * step_reals)
                load_partials(advance(shared, buffer_complexes - buffer_offset + partials_from), terms)
                if takes_turns:
                    simt.staggered_barrier()
                else:
                    simt.barrier()
                if not (single or is_always(step, 3)):
                    return
                add_partials(terms, totals)
                for r in range(lane_pairs):
                    states[r] = next_state(states[r], u[r], advance(coefficients, width))
                step = as_uint32(step + ROUND_STEPS)
            if takes_turns and warp < _TENSOR_CORES:
                simt.staggered_barrier()

            # The sums of the last two rounds are still on their way.
            if simt.less_u32(ROUND_STEPS, step):
                write_totals(analysis, totals, destination, stride, columns_left, adds)
                destination = advance(destination, ROUND_STEPS * step_reals)
            load_partials(advance(shared, buffer_offset + partials_from), terms)
            add_partials(terms, totals)
            write_totals(analysis, totals, destination, stride, columns_left, adds)
            tile = _tile_with_work(args, group, tile + 1, args.slabs - 1)
            adds = True

    return kernel
