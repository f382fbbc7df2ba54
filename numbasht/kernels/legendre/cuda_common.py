"""What the two GPU kernels of the Legendre product share: a block's task, and a lane's recurrences.

Both kernels multiply the values p[k] of one group's recurrence with 8 complex *columns*. These are the
group's orders, for as many channels as it takes to fill them. Even and odd degrees have columns of their own,
and real and imaginary parts are multiplied apart, so each set of p takes four matrix products.

A recurrence is serial in k, so it is cut into *stretches* that start from stored values. Neighbouring lanes
run different stretches, in the layout that the tensor cores want (`cuda_tiles.py`). So each p goes from the
register in which it was made straight into the product.

In double precision the products shut out all other arithmetic: while a warp has any to issue, the warps that
share its tensor core cannot so much as add. So the kernels take their steps in one batch and their products
in another, and `is_always` stops the assembler from mixing the two.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.language import Complexes, Reals, advance, as_uint32, divide, inline, load, scaled
from numbasht.kernels.legendre.common import NEVER, NO_ORDER, Groups, Legendre, orders_of

PADDED_WARP = 36  # entries of shared memory for a warp's 32 lanes, so that their readers meet different banks
_HEADROOM = 2.0**-14  # A scaled number stays below 2**15, which float16 holds.
_TINIEST = 2.0**-112  # The scale of this number is still a normal float32.


class ProductColumn(NamedTuple):
    """One order of one channel."""

    channel: int
    order: int
    origin: int  # the index of its first amplitude


@inline
def block_task(groups: Groups, channels: int, parts: int, column_sets: int) -> tuple[int, int, int]:
    """Return the block's group, its first channel, and which of the `parts` of the rings it takes.

    The groups with the longest recurrences come first, so that the short ones fill the gaps at the end.
    """
    channels_log2 = 2 + column_sets - groups.size_log2  # So many channels fill one or two sets of 8 columns.
    rest, part = divide(simt.block(), parts)
    group, channel_set = divide(rest, ((channels - 1) >> channels_log2) + 1)
    return group, channel_set << channels_log2, part


@inline
def column_at(groups: Groups, channels: int, group: int, first_channel: int, index: int) -> ProductColumn:
    """Return one of the block's columns.

    A column past the last channel has no order. It points to `first_channel`, which is safe if that exists.
    """
    slot = index & ((1 << groups.size_log2) - 1)
    channel = first_channel + (index >> groups.size_log2)
    exists = channel < channels
    channel = channel if exists else first_channel
    order = orders_of(groups, group, channel)[slot] if exists else NO_ORDER
    origin = ((channel * groups.steps + groups.offsets[group]) << (groups.size_log2 + 1)) + slot
    return ProductColumn(channel, order, origin)


@inline
def operand_column(lane: int) -> int:
    """Return the column that lane 4 g + t supplies to the product: g // 2, plus 4 if g is odd.

    With this shuffle the lane's results are in the columns t and t + 4, so that neighbouring lanes write
    neighbouring orders.
    """
    return (lane >> 3) + (lane & 4)


@inline
def fixed_offset(index: int, alignment: int) -> int:
    """Keep an index in a register, while the compiler still knows its alignment and so merges accesses."""
    return alignment * as_uint32(simt.opaque(index // alignment))


@inline
def is_always(step: int, test: int) -> bool:
    """Return True, in a way that the assembler cannot see. It then moves no code across the branch.

    It would merge two tests of one `step`, so each has its own number, from 1 up.
    """
    return simt.opaque(step) != -test


@inline
def _scale_for_float16(largest: float) -> complex:
    """Return a power of two that brings `largest` to the top of float16's range.

    The scale is the real part of the result, and its reciprocal is the imaginary part.
    """
    power = simt.power_of_two(simt.larger_magnitude(largest, _TINIEST) * _HEADROOM)
    return complex(power.imag, power.real)


@inline
def recurrence_scale(groups: Groups, group: int) -> complex:
    """Return the scale of p for float16, and its reciprocal. p is below a quarter of the highest degree."""
    degrees = as_uint32(groups.bases[group] + 2 * (groups.offsets[group + 1] - groups.offsets[group]))
    return _scale_for_float16(0.25 * degrees)


def column_scale(count: int, lane_spacing: int) -> Callable[[Reals], complex]:
    """Make the function that finds a column's scale for float16, and its reciprocal.

    The column is spread over 4 lanes, `lane_spacing` apart, which hold `count` values each.
    """

    @inline
    def scale_of(values: Reals) -> complex:
        largest = values[0]
        lane = simt.thread() & 31
        for index in range(1, count):
            largest = simt.larger_magnitude(largest, values[index])
        for level in range(2):
            largest = simt.larger_magnitude(largest, simt.shuffle(largest, lane ^ (lane_spacing << level)))
        return _scale_for_float16(largest)

    return scale_of


@inline
def _plain_step(state: complex, u: float, coefficients: Complexes) -> complex:
    ab = coefficients[0]
    return complex(state.imag, (ab.real * u + ab.imag) * state.imag + state.real)


@inline
def _step_by_differences(state: complex, u: float, coefficients: Complexes) -> complex:
    difference = (coefficients[0].real * u) * state.imag + coefficients[0].imag * state.real
    return complex(difference, coefficients[1].real * state.imag + difference)


class Recurrences(NamedTuple):
    """The functions with which a lane runs one stretch of the recurrence, for some neighbouring pairs.

    The state of a recurrence is two real numbers, which are kept as one complex number. Its imaginary part
    is p[k]. Its real part is p[k-1], or in single precision the difference d[k] (see `recurrence.py`).
    """

    width: int  # the complex numbers in one step's coefficients
    coefficients_at: Callable[[Groups, int, int, int], Complexes]
    wake: Callable[..., int]
    next_state: Callable[[complex, float, Complexes], complex]


def recurrences(single: bool, lane_pairs: int, stretches: int) -> Recurrences:
    width = 1 + single

    @inline
    def coefficients_at(groups: Groups, group: int, form: int, step: int) -> Complexes:
        """Point to a step's coefficients. Form 0 is the recurrence in cos²θ, and form 1 that in sin²θ."""
        table = groups.differences if single else groups.recurrence
        return advance(table, width * (form * groups.steps + groups.offsets[group] + step))

    @inline
    def wake(
        args: Legendre, states: Complexes, group: int, pair: int, stretch: int, length: int, step: int
    ) -> int:
        """Load the recurrences that start at this step of the stretch, and return when the next one does.

        A recurrence is zero until it stops being negligible. At step 0, those that woke in an earlier
        stretch start as well.
        """
        starts = args.starts
        soonest = NEVER
        stretch_start = stretch * length
        entry = group * starts.tiles * starts.tile_pairs + pair
        values = advance(starts.values, entry * stretches + stretch)
        wakes = advance(starts.wakes, entry)
        gain = recurrence_scale(args.groups, group).real if single else 1.0
        # `wait` is -1 for a pair that wakes now, and lower for one that is awake. `below` compares without
        # signs, so these count as the longest waits of all, and never become the soonest.
        first_due = -1 if step else -1 - stretch_start
        for r in range(lane_pairs):
            value = scaled(load(values, r * stretches), gain)
            wait = wakes[r] - (stretch_start + step + 1)
            states[r] = states[r] if simt.less_u32(wait, first_due) else value
            soonest = wait if simt.less_u32(wait, soonest) else soonest
        return as_uint32(step + 1 + soonest)

    return Recurrences(width, coefficients_at, wake, _step_by_differences if single else _plain_step)
