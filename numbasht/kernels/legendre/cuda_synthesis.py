"""The GPU kernel of the Legendre product that takes amplitudes to ring modes:

    modes[pair, column] = Σ over the steps k of p[k](pair) amplitudes[k, column]

A *pair* is a ring and its mirror image, and *modes* are a ring's Fourier coefficients. A *group* is up to 8
orders m that share one Legendre recurrence p[k], whose step k covers one even and one odd degree. The
*amplitudes* are the harmonic coefficients, rewritten by the sweeps so that they multiply p[k].

A block takes one tile of pairs of rings, for a *set* of 8 columns of one group. In a batch it may take two
sets, which then share each value of the recurrence. Each warp keeps the sums of some of the tile's pairs in
its registers. The sum over k is cut into 4 stretches, which are the inner dimension of the warp's matrix
product: lane 4 g + t runs stretch t, for the g-th eighth of the warp's pairs.

The loop goes in *rounds* of 4 steps of every stretch. In a round, all warps need the same amplitudes, and the
same coefficients of the recurrence. So two warps for each set load these a round ahead, and put them into one
of two buffers in shared memory:

    amplitudes     [set, stretch t, column (8, and 1 of padding)], in entries of 4 complex words for each
                   parity. One word of padding follows in double precision. In single, two words follow, which
                   hold for each parity the inverse scales of columns t and t + 4.
    coefficients   [form, stretch, step (4, and 1 of padding)]. Form 0 of the recurrence is in cos²θ, and
                   form 1, for rings near the poles, is in sin²θ.

In single precision, the operands are scaled by powers of two into the range of float16, and the sums are
multiplied by the inverse scales. `cuda_common.py` explains columns and stretches.
"""

from __future__ import annotations

from collections.abc import Callable

from numbasht._compiler import simt
from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    as_uint32,
    divide,
    inline,
    load,
    local_complexes,
    local_reals,
    store,
)
from numbasht.kernels.legendre.common import Legendre, mode_index, rows_from_parities
from numbasht.kernels.legendre.cuda_common import (
    block_task,
    column_at,
    column_scale,
    fixed_offset,
    is_always,
    operand_column,
    recurrence_scale,
    recurrences,
)
from numbasht.kernels.legendre.cuda_tiles import PRODUCTS

STRETCHES = 4
ROUND_STEPS = 4
_PADDED_COLUMNS = 9
_PADDED_STEPS = ROUND_STEPS + 1
_PREFETCHED = ROUND_STEPS + 1  # A loading lane holds a round's amplitudes, and one coefficient.
_BOTH_PREFETCHED = 2 * _PREFETCHED


def buffer_size(single: bool, column_sets: int) -> int:
    """Return how many complex numbers each of the two buffers in shared memory holds."""
    width = 1 + single
    entry_size = 8 + width
    return column_sets * STRETCHES * _PADDED_COLUMNS * entry_size + 2 * STRETCHES * _PADDED_STEPS * width


@inline
def _sums_of(sums: Reals, r: int, side: int) -> Reals:
    """Point to the sums of the lane's pair r, in column t (side 0) or column t + 4 (side 1).

    `sums` is [r // 2, parity, real or imaginary, r % 2, side], whose last two axes are the sums of one
    matrix product. From the result, the even degrees' parts are at 0 and 4, and the odd ones' at 8 and 12.
    """
    return advance(sums, 16 * (r >> 1) + 2 * (r & 1) + side)


def legendre_synthesis(
    tile_product: str, warp_pairs: int, warps: int, column_sets: int
) -> Callable[[Legendre], None]:
    """Make the kernel for blocks of so many `warps`, each of which takes `warp_pairs` pairs.

    `tile_product` names one of the matrix instructions in `cuda_tiles.PRODUCTS`.
    """
    # One instruction takes `depth` steps of each stretch: 1 in double precision, and 4 in single. `encode`
    # splits float32 numbers into float16 terms and their remainders, and does nothing in double.
    single, depth, encode, multiply = PRODUCTS[tile_product]
    lane_pairs = warp_pairs // 8
    set_sums = 8 * lane_pairs  # In each set a lane has 2 columns, of 2 parities and 2 parts.
    sum_count = column_sets * set_sums
    burst = max(2, depth)  # A lane takes so many steps, and then multiplies all their values.
    p_count = burst * lane_pairs
    keeps_products_together = not single and lane_pairs > 2
    # A step's coefficients are `width` complex words: 1 in double precision, and 2 in single.
    width, coefficients_at, wake, next_state = recurrences(single, lane_pairs, STRETCHES)
    scale_of = column_scale(8, 8)
    buffer_complexes = buffer_size(single, column_sets)
    entry_size = 8 + width  # of one stretch and column, in the buffer
    set_entries = STRETCHES * _PADDED_COLUMNS * entry_size
    coefficients_origin = column_sets * set_entries
    stretch_coefficients = _PADDED_STEPS * width
    form_coefficients = STRETCHES * stretch_coefficients
    loaded_parities = 2 if warps < 2 * column_sets else 1  # by each loading warp
    loaders = 2 * column_sets // loaded_parities

    @inline
    def prefetch(
        prefetched: Complexes, amplitudes: Complexes, group_size: int, coefficients: Complexes
    ) -> None:
        """Start to load the lane's share of a round into its registers."""
        for step in range(ROUND_STEPS):
            prefetched[step] = load(amplitudes, 0)
            amplitudes = advance(amplitudes, 2 * group_size)
        prefetched[ROUND_STEPS] = load(coefficients, 0)

    @inline
    def share_amplitudes(
        entry: Complexes, inverse_scales: Complexes, prefetched: Complexes, inverse_p_scale: float
    ) -> None:
        """Write a round's amplitudes to shared memory. Lane 8 t + c has stretch t of column c."""
        lane = simt.thread() & 31
        terms = local_reals(8)
        for step in range(ROUND_STEPS):
            # Single precision has four real parts and then four imaginary ones. In double they alternate.
            at = step if single else 2 * step
            terms[at], terms[at + depth] = prefetched[step].real, prefetched[step].imag
        if single:
            scale = scale_of(terms)  # The scale and its reciprocal are packed as one complex number.
            for index in range(8):
                terms[index] *= scale.real
            inverse = scale.imag * inverse_p_scale
            # The lanes that read this entry are those of stretch t, whose sums are in columns t and t + 4.
            left, right = simt.shuffle(inverse, lane >> 3), simt.shuffle(inverse, (lane >> 3) + 4)
            store(inverse_scales, 0, complex(left, right))
        for index in range(0, 8, depth):
            encode(advance(terms, index))
        for index in range(4):
            store(entry, index, complex(terms[2 * index], terms[2 * index + 1]))

    @inline
    def add_product(sums: Reals, p: Reals, amplitudes: Reals, inverse_scales: complex) -> None:
        if single:  # A tensor core would truncate the running sum every time, so it is kept apart.
            product = local_reals(4)
            for index in range(4):
                product[index] = 0.0
            multiply(product, p, advance(p, burst), amplitudes)
            for index in range(4):
                sums[index] += product[index] * (inverse_scales.imag if index & 1 else inverse_scales.real)
        else:
            multiply(sums, p, advance(p, burst), amplitudes)

    @inline
    def multiply_burst(sums: Reals, p: Reals, entry: Complexes) -> None:
        """Add the products of p[pair, step] with one set of columns to `sums`."""
        amplitudes = local_reals(16)  # [parity, part, step]
        inverse_scales = (load(entry, 8), load(entry, 9)) if single else (0j, 0j)
        for first in range(0, burst, depth):
            for index in range(2 * depth):
                two_words = load(entry, 4 * (index // depth) + first + index % depth)
                amplitudes[2 * index], amplitudes[2 * index + 1] = two_words.real, two_words.imag
            # A matrix product has 16 rows, so it takes two pairs from each lane.
            for couple in range(lane_pairs // 2):
                for component in range(4):  # 2 * parity + part
                    add_product(
                        advance(sums, 16 * couple + 4 * component),
                        advance(p, 2 * burst * couple + first),
                        advance(amplitudes, depth * component),
                        inverse_scales[1] if component > 1 else inverse_scales[0],
                    )

    @inline
    def run_burst(
        sums: Reals, states: Complexes, u: Reals, entry: Complexes, table: Complexes, step_of_round: int
    ) -> None:
        """Advance the lane's recurrences by a burst of steps, and add their products to `sums`."""
        p = local_reals(p_count)
        coefficients = local_complexes(8)
        for index in range(width * burst):
            coefficients[index] = load(table, index)
        for r in range(lane_pairs):
            p[burst * r] = states[r].imag
            for step in range(1, burst):
                states[r] = next_state(states[r], u[r], advance(coefficients, width * (step - 1)))
                p[burst * r + step] = states[r].imag
            encode(advance(p, burst * r))
        if not keeps_products_together or is_always(step_of_round, 1):
            for column_set in range(column_sets):
                multiply_burst(
                    advance(sums, set_sums * column_set), p, advance(entry, set_entries * column_set)
                )
        for r in range(lane_pairs):
            states[r] = next_state(states[r], u[r], advance(coefficients, width * (burst - 1)))

    @inline
    def store_modes(args: Legendre, group: int, channel: int, pair: int, sums: Reals) -> None:
        """Combine the even and odd degrees into each pair's two rows of modes, and write those."""
        pairs, limits = args.pairs, args.pairs.limits
        left = column_at(args.groups, args.channels, group, channel, simt.thread() & 3)
        right = column_at(args.groups, args.channels, group, channel, (simt.thread() & 3) + 4)
        wanted = 0  # Bit 2 r + side says whether pair r holds that column's order.
        for r in range(lane_pairs):  # All the loads come before the stores, so that they overlap.
            wanted |= ((left.order <= limits[pair + r]) + 2 * (right.order <= limits[pair + r])) << 2 * r
            for side in range(2):
                parts = _sums_of(sums, r, side)
                even, odd = complex(parts[0], parts[4]), complex(parts[8], parts[12])
                first, second = rows_from_parities(args, pair + r, even, odd)
                parts[0], parts[4], parts[8], parts[12] = first.real, first.imag, second.real, second.imag
        for side in range(2):
            column = right if side else left
            modes = advance(args.modes, mode_index(pairs, column.channel, pair, column.order))
            for r in range(lane_pairs):
                parts = _sums_of(sums, r, side)
                if wanted >> (2 * r + side) & 1:
                    store(modes, 4 * r * pairs.half_width, complex(parts[0], parts[4]))
                    store(modes, (4 * r + 2) * pairs.half_width, complex(parts[8], parts[12]))

    def kernel(args: Legendre) -> None:
        groups, starts = args.groups, args.starts
        group, channel, tile = block_task(groups, args.channels, starts.tiles, column_sets)
        lane = simt.thread() & 31
        stretch = simt.thread() & 3
        pair = tile * starts.tile_pairs + (simt.thread() >> 2) * lane_pairs
        length = starts.lengths[group * starts.tiles + tile]
        if length < 0:  # No ring of the tile holds any of the group's orders.
            return

        # The warp of role 0 loads the even degrees and the form in cos²θ, and that of role 1 the odd degrees
        # and the form in sin²θ. Roles rotate from block to block, to spread that work over the schedulers.
        # Lane 8 t + c loads stretch t of column c.
        first_step = starts.firsts[group * starts.tiles + tile] + (lane >> 3) * length
        # The optimiser must not see that this is a power of 2, or it fills registers with its multiples.
        group_size = as_uint32(simt.opaque(1 << groups.size_log2))
        role = divide((simt.thread() >> 5) + simt.block(), warps)[1]
        loaded_set = (role * loaded_parities >> 1) & (column_sets - 1)
        parity = role * loaded_parities & 1
        form = parity  # The two have nothing in common, but the loaders split both jobs in the same way.
        origin = column_at(groups, args.channels, group, channel, 8 * loaded_set + (lane & 7)).origin
        amplitudes = advance(args.amplitudes, origin + group_size * (2 * first_step + parity))
        coefficient = lane & (ROUND_STEPS * width - 1)
        coefficients = advance(coefficients_at(groups, group, form, first_step), coefficient)
        prefetched = local_complexes(_BOTH_PREFETCHED)
        for odd in range(loaded_parities):
            prefetch(
                advance(prefetched, _PREFETCHED * odd),
                advance(amplitudes, odd * group_size),
                group_size,
                advance(coefficients, odd * width * groups.steps),
            )

        # These are the places in a buffer that the lane writes as a loader, and that it reads.
        inverse_p_scale = recurrence_scale(groups, group).imag if single else 1.0
        loaded_entry = set_entries * loaded_set + entry_size * (lane + (lane >> 3))
        amplitudes_to = fixed_offset(loaded_entry + 4 * parity, width)
        scales_to = fixed_offset(loaded_entry + 8 + parity, 1)
        loaded_stretch = STRETCHES * form + (lane >> 3)
        coefficient_to = fixed_offset(
            coefficients_origin + stretch_coefficients * loaded_stretch + coefficient, 1
        )
        amplitudes_from = fixed_offset(entry_size * (_PADDED_COLUMNS * stretch + operand_column(lane)), width)
        read_stretch = STRETCHES * (pair >= starts.polar_from) + stretch
        coefficients_from = fixed_offset(coefficients_origin + stretch_coefficients * read_stretch, width)

        sums = local_reals(sum_count)
        states = local_complexes(lane_pairs)  # Each packs p[k - 1], or a difference, and p[k].
        u = local_reals(lane_pairs)  # cos²θ or sin²θ
        for index in range(sum_count):
            sums[index] = 0.0
        for r in range(lane_pairs):
            states[r] = 0j
            u[r] = starts.variables[pair + r]
        step = 0
        next_wake = 0
        while simt.less_u32(step, length):
            # A pair's recurrence stays at 0 while it is negligible. `wake` loads the start values that are
            # due at this step, and returns the next step at which any are due.
            if not simt.less_u32(step, next_wake):
                next_wake = wake(args, states, group, pair, stretch, length, step)
            # The two buffers alternate, so one barrier in a round is enough.
            buffer = advance(simt.shared_complexes(), buffer_complexes if step & ROUND_STEPS else 0)
            if warps == loaders or role < loaders:
                amplitudes = advance(amplitudes, 2 * group_size * ROUND_STEPS)
                coefficients = advance(coefficients, width * ROUND_STEPS)
                for odd in range(loaded_parities):
                    held = advance(prefetched, _PREFETCHED * odd)
                    share_amplitudes(
                        advance(buffer, amplitudes_to + 4 * odd),
                        advance(buffer, scales_to + odd),
                        held,
                        inverse_p_scale,
                    )
                    store(buffer, coefficient_to + form_coefficients * odd, held[ROUND_STEPS])
                    prefetch(
                        held,
                        advance(amplitudes, odd * group_size),
                        group_size,
                        advance(coefficients, odd * width * groups.steps),
                    )
            simt.barrier()
            for first in range(0, ROUND_STEPS, burst):
                entry = advance(buffer, amplitudes_from + first)
                run_burst(
                    sums, states, u, entry, advance(buffer, coefficients_from + width * first), step + first
                )
            step = as_uint32(step + ROUND_STEPS)
        for column_set in range(column_sets):
            first_channel = channel + (8 * column_set >> groups.size_log2)
            store_modes(args, group, first_channel, pair, advance(sums, set_sums * column_set))

    return kernel
