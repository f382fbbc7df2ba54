"""The Legendre product: a group's recurrence, run on the fly, times 8 complex columns of each parity.

The columns are the group's orders, for as many channels as fill them. Lanes run different stretches of
the recurrence from stored start values, so each p goes from its register straight into the tile product.
Each parity's real and imaginary parts take a product each. Lane 4 g + t feeds those column g / 2, plus 4
if g is odd, so that it ends with columns t and t + 4, and neighbouring lanes write neighbouring orders.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.cuda import Bounds
from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    divide,
    inline,
    load,
    local_complexes,
    local_reals,
    narrow,
    store,
)
from numbasht._devices.base import Launch
from numbasht._devices.cuda.backend import CudaBackend, Limits
from numbasht.kernels.legendre.common import (
    NO_ORDER,
    Groups,
    Legendre,
    mode_index,
    orders_of,
    parts_from_rows,
    rows_from_parts,
)
from numbasht.kernels.legendre.cuda_stretches import column_scale, recurrence_scale, recurrences
from numbasht.kernels.legendre.cuda_tiles import PRODUCTS
from numbasht.kernels.legendre.tables import Tiling


class Blocks(NamedTuple):
    """The shape of a Legendre kernel's blocks."""

    warp_pairs: int
    warps: int
    resident: int  # blocks on a multiprocessor, which sets the registers of a thread

    @property
    def pairs(self) -> int:
        return self.warp_pairs * self.warps


def slabs_to_fill(limits: Limits, analysis: Blocks, blocks: int) -> int:
    """Enough for about three rounds of blocks, as the longest takes three times the mean."""
    return -(-3 * limits.multiprocessors * analysis.resident // blocks)


SYNTHESIS_STRETCHES, ANALYSIS_STRETCHES = 4, 8
SYNTHESIS_STEPS, ANALYSIS_STEPS = 4, 2  # in a round, which has one barrier
_ROW = 36  # entries of a warp's 32 lanes, padded so that the readers meet different banks
_PARTIALS = 4 * _ROW * ANALYSIS_STEPS  # complex numbers that one warp of the analysis posts in a round


def synthesis_buffer(single: bool) -> int:
    """Complex numbers that a round has in shared memory, in one of two buffers."""
    return _ROW * (9 + single) + 40 * (1 + single)


def analysis_buffer(single: bool, warps: int) -> int:
    return warps * _PARTIALS + 32 * (1 + single)


class ProductColumn(NamedTuple):
    channel: int
    order: int
    origin: int  # of its amplitudes


@inline
def block_task(groups: Groups, channels: int, parts: int) -> tuple[int, int, int]:
    """The block's group, first channel and part. The longest groups come first."""
    channels_log2 = 3 - groups.size_log2  # of the channels that fill 8 columns
    rest, part = divide(simt.block(), parts)
    group, channel_set = divide(rest, ((channels - 1) >> channels_log2) + 1)
    return group, channel_set << channels_log2, part


@inline
def column_at(groups: Groups, channels: int, group: int, first_channel: int, index: int) -> ProductColumn:
    """One of the block's 8 columns. Past the last channel it is empty, with the first one's amplitudes."""
    slot, channel = index & ((1 << groups.size_log2) - 1), first_channel + (index >> groups.size_log2)
    used = channel < channels
    channel = channel if used else first_channel
    order = orders_of(groups, group, channel)[slot] if used else NO_ORDER
    origin = ((channel * groups.steps + groups.offsets[group]) << (groups.size_log2 + 1)) + slot
    return ProductColumn(channel, order, origin)


@inline
def _fed_column(lane: int) -> int:
    return (lane >> 3) + (lane & 4)


@inline
def _offset(index: int, size: int) -> int:
    """Worked out once, and still known to be a multiple of `size`, so that accesses can be merged."""
    return size * narrow(simt.opaque(index // size))


def legendre_synthesis(tile_product: str, warp_pairs: int, warps: int) -> Callable[[Legendre], None]:
    single, depth, encode, multiply = PRODUCTS[tile_product]
    count, sum_count, buffer_size = warp_pairs // 8, warp_pairs, synthesis_buffer(single)
    width, table, wake, step_on = recurrences(single, count, SYNTHESIS_STRETCHES)
    scale_of = column_scale(8, 8)
    # A slot holds a lane's amplitudes, as [parity, product, part, term], and then its sums' units.
    slot_size, parities = 8 + width, 2 if warps == 1 else 1
    forms = _ROW * slot_size  # where the coefficients of both forms follow

    @inline
    def fetch(held: Complexes, amplitudes: Complexes, row: int, coefficients: Complexes) -> None:
        for step in range(SYNTHESIS_STEPS):
            held[step], amplitudes = load(amplitudes, 0), advance(amplitudes, 2 * row)
        held[SYNTHESIS_STEPS] = load(coefficients, 0)

    @inline
    def post(slot: Complexes, units: Complexes, held: Complexes, recurrence_unit: float) -> None:
        """Lane 8 t + c has stretch t of column c, for one parity."""
        lane, terms = simt.thread() & 31, local_reals(8)
        for step in range(SYNTHESIS_STEPS):
            at = step + (step & -depth)
            terms[at], terms[at + depth] = held[step].real, held[step].imag
        if single:
            scale = scale_of(terms)
            for index in range(8):
                terms[index] *= scale.real
            unit = scale.imag * recurrence_unit
            store(units, 0, complex(simt.shuffle(unit, lane >> 3), simt.shuffle(unit, (lane >> 3) + 4)))
        for index in range(0, 8, depth):
            encode(advance(terms, index))
        for index in range(4):
            store(slot, index, complex(terms[2 * index], terms[2 * index + 1]))

    @inline
    def add_product(sums: Reals, values: Reals, b: Reals, units: complex) -> None:
        if single:  # a tensor core would truncate the running sum every time
            own = local_reals(4)
            for index in range(4):
                own[index] = 0.0
            multiply(own, values, advance(values, depth), b)
            for index in range(4):
                sums[index] += own[index] * (units.imag if index & 1 else units.real)
        else:
            multiply(sums, values, advance(values, depth), b)

    @inline
    def run_round(sums: Reals, p: Complexes, u: Reals, slot: Complexes, posted: Complexes) -> None:
        """Add some steps of all 4 stretches to sums[16 pairs, parity, part, c[0:4]]."""
        b, values, coefficients = local_reals(16), local_reals(8), local_complexes(8)
        units = (load(slot, 8), load(slot, 9)) if single else (0j, 0j)
        for first in range(0, SYNTHESIS_STEPS, depth):
            for index in range(2 * depth):
                words = load(slot, 4 * (index // depth) + first + index % depth)
                b[2 * index], b[2 * index + 1] = words.real, words.imag
            for index in range(width * depth):
                coefficients[index] = load(posted, width * first + index)
            for rows in range(count // 2):
                for half in range(2):
                    r = 2 * rows + half
                    for term in range(depth):
                        values[depth * half + term] = p[r].imag
                        p[r] = step_on(p[r], u[r], advance(coefficients, width * term))
                    encode(advance(values, depth * half))
                for index in range(4):
                    own = advance(sums, 16 * rows + 4 * index)
                    add_product(own, values, advance(b, depth * index), units[1] if index > 1 else units[0])

    @inline
    def store_modes(args: Legendre, group: int, channel: int, pair: int, sums: Reals) -> None:
        pairs, limits = args.pairs, args.pairs.limits
        left = column_at(args.groups, args.channels, group, channel, simt.thread() & 3)
        right = column_at(args.groups, args.channels, group, channel, (simt.thread() & 3) + 4)
        held = 0
        for r in range(count):  # all the loads first, so that they overlap
            held |= ((left.order <= limits[pair + r]) + 2 * (right.order <= limits[pair + r])) << 2 * r
            for side in range(2):
                own = advance(sums, 16 * (r >> 1) + 2 * (r & 1) + side)
                first, second = rows_from_parts(
                    args, pair + r, complex(own[0], own[4]), complex(own[8], own[12])
                )
                own[0], own[4], own[8], own[12] = first.real, first.imag, second.real, second.imag
        for side in range(2):
            column = right if side else left
            modes = advance(args.modes, mode_index(pairs, column.channel, pair, column.order))
            for r in range(count):
                own = advance(sums, 16 * (r >> 1) + 2 * (r & 1) + side)
                if held >> (2 * r + side) & 1:
                    store(modes, 4 * r * pairs.half_width, complex(own[0], own[4]))
                    store(modes, (4 * r + 2) * pairs.half_width, complex(own[8], own[12]))

    def kernel(args: Legendre) -> None:
        """modes[pair, column] = Σ p[k](pair) amplitudes[k, column].

        A block owns a tile of pairs for one group, and a warp `warp_pairs` of them. Lane 4 g + t runs
        stretch t for the g-th eighth of those. Two warps fetch a parity's amplitudes each, a round ahead,
        and post them for all.
        """
        groups, starts = args.groups, args.starts
        group, channel, tile = block_task(groups, args.channels, starts.tiles)
        lane, stretch = simt.thread() & 31, simt.thread() & 3
        pair = tile * starts.tile_pairs + (simt.thread() >> 2) * count
        length = starts.lengths[group * starts.tiles + tile]
        if length < 0:
            return
        first = starts.firsts[group * starts.tiles + tile] + (lane >> 3) * length
        row, role = (
            narrow(simt.opaque(1 << groups.size_log2)),
            divide((simt.thread() >> 5) + simt.block(), warps)[1],
        )
        origin = column_at(groups, args.channels, group, channel, lane & 7).origin
        amplitudes = advance(args.amplitudes, origin + row * (2 * first + (role & 1)))
        coefficients = advance(table(groups, group, role & 1, first), lane & (4 * width - 1))
        held = local_complexes(10)
        for own in range(parities):
            other_form = own * width * groups.steps
            fetch(
                advance(held, 5 * own), advance(amplitudes, own * row), row, advance(coefficients, other_form)
            )

        unit = recurrence_scale(groups, group).imag if single else 1.0
        own_slot, parity = slot_size * (lane + (lane >> 3)), role & 1
        amplitudes_to, units_to = _offset(own_slot + 4 * parity, width), _offset(own_slot + 8 + parity, 1)
        form_to = _offset(forms + 5 * width * (4 * parity + (lane >> 3)) + (lane & (4 * width - 1)), 1)
        slot = _offset(slot_size * (9 * stretch + _fed_column(lane)), width)
        posted = _offset(forms + 5 * width * (4 * (pair >= starts.polar_from) + stretch), width)
        sums, p, u = local_reals(sum_count), local_complexes(count), local_reals(count)
        for index in range(sum_count):
            sums[index] = 0.0
        for r in range(count):
            p[r], u[r] = 0j, starts.variables[pair + r]
        step, next_wake = 0, 0
        while simt.below(step, length):
            if not simt.below(step, next_wake):
                next_wake = wake(args, p, group, pair, stretch, length, step)
            buffer = advance(simt.shared_complexes(), buffer_size if step & SYNTHESIS_STEPS else 0)
            if warps <= 2 or role < 2:
                amplitudes = advance(amplitudes, 2 * row * SYNTHESIS_STEPS)
                coefficients = advance(coefficients, width * SYNTHESIS_STEPS)
                for own in range(parities):
                    post(
                        advance(buffer, amplitudes_to + 4 * own),
                        advance(buffer, units_to + own),
                        advance(held, 5 * own),
                        unit,
                    )
                    store(buffer, form_to + 20 * width * own, held[5 * own + SYNTHESIS_STEPS])
                    other_form = own * width * groups.steps
                    fetch(
                        advance(held, 5 * own),
                        advance(amplitudes, own * row),
                        row,
                        advance(coefficients, other_form),
                    )
            simt.barrier()
            run_round(sums, p, u, advance(buffer, slot), advance(buffer, posted))
            step = narrow(step + SYNTHESIS_STEPS)
        store_modes(args, group, channel, pair, sums)

    return kernel


class Pending(NamedTuple):
    """Where the partial sums in shared memory belong: the first of a thread's two columns, and the second."""

    left: Reals
    right: Reals
    offset: int  # by which those have advanced
    stride: int  # from one of its stretches to the next
    tile: int  # counted from the slab's first, or -1 before that


@inline
def _first_target(args: Legendre, group: int, channel: int, slab_origin: int, side: int) -> Reals:
    """The bits of a lane give the part, the column, the parity and the step."""
    groups, lane = args.groups, simt.thread() & 31
    origin = column_at(groups, args.channels, group, channel, 4 * side + ((lane >> 1) & 3)).origin
    return advance(
        args.amplitude_parts, 2 * (slab_origin + origin + (lane >> 3 << groups.size_log2)) + (lane & 1)
    )


@inline
def _tile_with_work(args: Legendre, group: int, tile: int) -> int:
    """Return the slab's next tile, from `tile` on, that holds any of the group's orders."""
    starts = args.starts
    while tile < starts.tiles and starts.lengths[group * starts.tiles + tile] <= 0:
        simt.keep_rolled()
        tile += args.slabs
    return narrow(tile)


@inline
def _clear_the_rest(args: Legendre, group: int, channel: int, tile: int, slab_origin: int) -> None:
    """Zero the steps that the slab's first tile does not store."""
    groups, starts, index = args.groups, args.starts, simt.thread() & 7
    first, length = 0, 0
    if tile < starts.tiles:
        first = starts.firsts[group * starts.tiles + tile]
        length = starts.lengths[group * starts.tiles + tile] * ANALYSIS_STRETCHES
    own = advance(
        args.amplitudes, slab_origin + column_at(groups, args.channels, group, channel, index).origin
    )
    rows, row = 2 * (groups.offsets[group + 1] - groups.offsets[group] - length), simt.thread() >> 3
    while row < rows and channel + (index >> groups.size_log2) < args.channels:
        store(own, (row if row < 2 * first else row + 2 * length) << groups.size_log2, 0j)
        row += simt.threads() >> 3


def legendre_analysis(tile_product: str, warp_pairs: int, warps: int) -> Callable[[Legendre], None]:
    single, depth, encode, multiply = PRODUCTS[tile_product]
    count, buffer_size, shares = (
        warp_pairs // 4,
        analysis_buffer(single, warps),
        -(-ANALYSIS_STRETCHES // warps),
    )
    width, table, wake, step_on = recurrences(single, count, ANALYSIS_STRETCHES)
    scale_of, fetches = column_scale(2 * count, 1), 2 if single and warps == 1 else 1

    @inline
    def load_column(args: Legendre, column: ProductColumn, pair: int, b: Reals) -> None:
        pairs, row = args.pairs, narrow(simt.opaque(2 * args.pairs.half_width))
        modes = advance(args.modes, mode_index(pairs, column.channel, pair, column.order))
        for r in range(count):
            first, second = 0j, 0j
            if column.order <= pairs.limits[pair + r]:
                first, second = load(modes, 2 * r * row), load(modes, (2 * r + 1) * row)
            b[r], b[count + r] = first.real, first.imag
            b[2 * count + r], b[3 * count + r] = second.real, second.imag

    @inline
    def prepare_column(args: Legendre, group: int, pair: int, b: Reals, units: Complexes) -> None:
        """Turn the rows of the modes into the operands b[parity, part, pair]."""
        for r in range(count):
            first, second = complex(b[r], b[count + r]), complex(b[2 * count + r], b[3 * count + r])
            even, odd = parts_from_rows(args, pair + r, first, second)
            b[r], b[count + r], b[2 * count + r], b[3 * count + r] = even.real, even.imag, odd.real, odd.imag
        if single:
            for parity in range(2):
                own, feeder = advance(b, 2 * count * parity), 8 * (simt.thread() & 3)
                scale = scale_of(own)
                for index in range(2 * count):
                    own[index] *= scale.real
                unit = scale.imag * recurrence_scale(args.groups, group).imag
                units[parity] = complex(simt.shuffle(unit, feeder), simt.shuffle(unit, feeder + 4))
        for index in range(0, 4 * count, depth):
            encode(advance(b, index))

    @inline
    def run_round(
        p: Complexes, u: Reals, b: Reals, units: Complexes, posted: Complexes, partial: Complexes
    ) -> None:
        """A is p[step and stretch, pair]. Pairs near the equator, whose terms are the largest, come last."""
        sums, values, coefficients = local_reals(16), local_reals(8), local_complexes(4)
        for index in range(16):
            sums[index] = 0.0
        for index in range(width * ANALYSIS_STEPS):
            coefficients[index] = load(posted, index)
        for first in range(count - depth, -1, -depth):
            for step in range(ANALYSIS_STEPS):
                for term in range(depth):
                    r = first + term
                    values[depth * step + term] = p[r].imag
                    p[r] = step_on(p[r], u[r], advance(coefficients, width * step))
                encode(advance(values, depth * step))
            for index in range(4):
                multiply(
                    advance(sums, 4 * index),
                    values,
                    advance(values, depth),
                    advance(b, count * index + first),
                )
        for index in range(8):  # 2 * product + step
            left, right = sums[2 * index], sums[2 * index + 1]
            if single:
                left, right = left * units[index >> 2].real, right * units[index >> 2].imag
            store(partial, _ROW * (4 * (index & 1) + (index >> 1)), complex(left, right))

    @inline
    def add_partials(partials: Complexes, totals: Complexes) -> None:
        """Each warp sums some stretches over all the warps."""
        for share in range(shares):
            totals[share] = load(partials, 4 * warps * share)
            for warp in range(1, warps):
                totals[share] += load(partials, 4 * warps * share + warp * _PARTIALS)

    @inline
    def write_totals(totals: Complexes, pending: Pending, columns: int) -> None:
        """`columns` counts from the thread's first to the end of the channels. Those beyond sum to 0."""
        for share in range(shares):
            if (share + 1) * warps <= ANALYSIS_STRETCHES or simt.thread() < 32 * (ANALYSIS_STRETCHES % warps):
                left, right = (
                    advance(pending.left, share * pending.stride),
                    advance(pending.right, share * pending.stride),
                )
                if pending.tile > 0:
                    simt.add_to(left, totals[share].real)
                    simt.add_to(right, totals[share].imag)
                elif pending.tile == 0:
                    if columns > 0:
                        left[0] = totals[share].real
                    if columns > 4:
                        right[0] = totals[share].imag

    @inline
    def own_coefficients(groups: Groups, group: int, first: int, length: int) -> Complexes:
        """A thread's entry of [form, stretch, step, width]."""
        entry = simt.thread() >> width
        own = table(groups, group, (entry >> 3) & 1, first + (entry & 7) * length)
        return advance(own, simt.thread() & (2 * width - 1))

    def kernel(args: Legendre) -> None:
        """amplitudes[slab, k, column] = Σ over the slab's pairs of p[k](pair) modes[pair, column].

        A block owns one slab of one group and takes its tiles in turn, so sums always have the same
        order. A warp keeps the modes of `warp_pairs` pairs in registers. Lane 4 g + t runs stretch g for
        the t-th quarter of those. A round's sums are added up in the shadow of the next one's products.
        """
        groups, starts = args.groups, args.starts
        group, channel, slab = block_task(groups, args.channels, args.slabs)
        lane, warp = simt.thread() & 31, simt.thread() >> 5
        stretch, step_reals = lane >> 2, 4 << groups.size_log2  # 2 parities of 2 parts, for each slot
        slab_origin = (slab * args.channels * groups.steps) << (groups.size_log2 + 1)
        first_tile = _tile_with_work(args, group, slab)
        _clear_the_rest(args, group, channel, first_tile, slab_origin)
        left, right = (
            _first_target(args, group, channel, slab_origin, 0),
            _first_target(args, group, channel, slab_origin, 1),
        )
        pending, totals = Pending(left, right, 0, 0, -1), local_complexes(shares)
        columns = simt.opaque((min(args.channels - channel, 8) << groups.size_log2) - ((lane >> 1) & 3))
        summed = simt.opaque(_ROW * (2 * (lane >> 3) + (lane & 1)) + ((lane >> 1) & 3) + 4 * warp)
        partial = simt.opaque(warp * _PARTIALS + lane)

        p, u, b = local_complexes(count), local_reals(count), local_reals(warp_pairs)
        units, upcoming = local_complexes(2), local_complexes(2)
        tile, turn, shared = first_tile, 0, simt.shared_complexes()
        while tile < starts.tiles:
            first = starts.firsts[group * starts.tiles + tile]
            length = starts.lengths[group * starts.tiles + tile]
            pair = tile * starts.tile_pairs + warp * warp_pairs + (lane & 3) * count
            load_column(args, column_at(groups, args.channels, group, channel, _fed_column(lane)), pair, b)
            coefficients = own_coefficients(groups, group, first, length)
            for own in range(fetches):
                upcoming[own] = load(coefficients, own * width * groups.steps)
            for r in range(count):
                p[r], u[r] = 0j, starts.variables[pair + r]
            step, next_wake = 0, wake(args, p, group, pair, stretch, length, 0)
            prepare_column(args, group, pair, b, units)
            posted = _offset(
                warps * _PARTIALS + 2 * width * (8 * (pair >= starts.polar_from) + stretch), width
            )
            offset, stride = narrow((first + warp * length) * step_reals), narrow(warps * length * step_reals)
            while simt.below(step, length):
                if not simt.below(step, next_wake):
                    next_wake = wake(args, p, group, pair, stretch, length, step)
                buffer, coefficients = advance(shared, turn), advance(coefficients, width * ANALYSIS_STEPS)
                if simt.thread() < 32 * width:
                    for own in range(fetches):
                        store(buffer, warps * _PARTIALS + 32 * own + simt.thread(), upcoming[own])
                        upcoming[own] = load(coefficients, own * width * groups.steps)
                simt.barrier()
                turn = narrow(buffer_size - turn)
                add_partials(advance(shared, turn + summed), totals)
                run_round(p, u, b, units, advance(buffer, posted), advance(buffer, partial))
                write_totals(totals, pending, columns)
                moved = simt.opaque(offset - pending.offset)
                pending = Pending(
                    advance(pending.left, moved),
                    advance(pending.right, moved),
                    offset,
                    stride,
                    tile - first_tile,
                )
                step, offset = narrow(step + ANALYSIS_STEPS), narrow(offset + ANALYSIS_STEPS * step_reals)
            tile = _tile_with_work(args, group, tile + args.slabs)
        simt.barrier()
        add_partials(advance(shared, buffer_size - turn + summed), totals)
        write_totals(totals, pending, columns)

    return kernel


_WAKE_INTERVAL = 16  # in so many steps no recurrence grows from below 2**-100 to more than 2**-28


def group_size(backend: CudaBackend) -> int:
    """Return how many orders share a recurrence."""
    return int(backend.config.group_size)


def _column_sets(backend: CudaBackend, groups: int, channels: int) -> int:
    """Return how many sets of 8 columns the orders of all channels fill. A block takes one set."""
    return groups * -(-channels * group_size(backend) // 8)


def _block_shape(backend: CudaBackend, adjoint: bool) -> Blocks:
    """A product in single precision takes 16 pairs, which a configuration made for double may not fill."""
    blocks = backend.config.analysis if adjoint else backend.config.synthesis
    return blocks._replace(warp_pairs=-(-blocks.warp_pairs // 16) * 16) if backend.single else blocks


def tiling(backend: CudaBackend, adjoint: bool) -> Tiling:
    blocks = _block_shape(backend, adjoint)
    stretches, steps = (
        (ANALYSIS_STRETCHES, ANALYSIS_STEPS) if adjoint else (SYNTHESIS_STRETCHES, SYNTHESIS_STEPS)
    )
    lane_pairs = blocks.warp_pairs * stretches // 32
    return Tiling(blocks.pairs, lane_pairs, stretches, steps, _WAKE_INTERVAL, backend.single)


def slabs(backend: CudaBackend, groups: int, pairs: int, channels: int) -> int:
    blocks = _block_shape(backend, True)
    wanted = slabs_to_fill(backend.limits, blocks, _column_sets(backend, groups, channels))
    return min(backend.config.slabs, wanted, -(-pairs // blocks.pairs))


def launch(backend: CudaBackend, args: Legendre, adjoint: bool) -> Launch:
    config, shape, single = backend.config, _block_shape(backend, adjoint), backend.single
    if adjoint:
        factory, parts = legendre_analysis, args.slabs
        buffer = analysis_buffer(single, shape.warps)
    else:
        factory, parts, buffer = (
            legendre_synthesis,
            args.starts.tiles,
            synthesis_buffer(single),
        )
    product = config.half_product if single else config.tile_product
    kernel = backend.kernel(factory, product, shape.warp_pairs, shape.warps)
    blocks, threads = _column_sets(backend, args.groups.total, args.channels) * parts, 32 * shape.warps
    shared = 2 * backend.complex_bytes * buffer
    return backend.device.bind(kernel, args, Bounds(threads, shape.resident), blocks, threads, shared)
