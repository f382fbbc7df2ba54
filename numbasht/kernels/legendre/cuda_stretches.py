"""What both directions of the Legendre product share: a lane's recurrences, and the operands' scales."""

from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.language import (
    Complexes,
    Reals,
    advance,
    inline,
    load,
    narrow,
    scaled,
)
from numbasht.kernels.legendre.common import (
    NEVER,
    Groups,
    Legendre,
)

_HEADROOM = 2.0**-14  # a scaled number stays below 2**15, which float16 holds
_TINIEST = 2.0**-112  # its scale is still a normal float32


@inline
def fitting_scale(largest: float) -> complex:
    """A power of two that brings `largest` to the top of float16's range, and its reciprocal."""
    power = simt.power_of_two(simt.larger_magnitude(largest, _TINIEST) * _HEADROOM)
    return complex(power.imag, power.real)


@inline
def recurrence_scale(groups: Groups, group: int) -> complex:
    """For p, which stays below a quarter of the highest degree."""
    degrees = narrow(groups.bases[group] + 2 * (groups.offsets[group + 1] - groups.offsets[group]))
    return fitting_scale(0.25 * degrees)


def column_scale(count: int, spacing: int) -> Callable[[Reals], complex]:
    @inline
    def scale_of(values: Reals) -> complex:
        """The `fitting_scale` of `count` values from each of 4 lanes, which are `spacing` apart."""
        largest, lane = values[0], simt.thread() & 31
        for index in range(1, count):
            largest = simt.larger_magnitude(largest, values[index])
        for level in range(2):
            largest = simt.larger_magnitude(largest, simt.shuffle(largest, lane ^ (spacing << level)))
        return fitting_scale(largest)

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
    """Functions for a lane's recurrences: one stretch of some neighbouring pairs.

    The state of each is a complex number, with p[k] as its imaginary part.
    """

    width: int  # complex numbers in a step's coefficients
    table: Callable[[Groups, int, int, int], Complexes]
    wake: Callable[..., int]
    step: Callable[[complex, float, Complexes], complex]


def recurrences(single: bool, count: int, stretches: int) -> Recurrences:
    width = 1 + single

    @inline
    def table(groups: Groups, group: int, form: int, step: int) -> Complexes:
        own = groups.differences if single else groups.recurrence
        return advance(own, width * (form * groups.steps + groups.offsets[group] + step))

    @inline
    def wake(
        args: Legendre, p: Complexes, group: int, pair: int, stretch: int, length: int, step: int
    ) -> int:
        """Load the recurrences that start at this step of the stretch, and return when the next one does."""
        starts, soonest, begin = args.starts, NEVER, stretch * length
        entry = group * starts.tiles * starts.tile_pairs + pair
        values, wakes = advance(starts.values, entry * stretches + stretch), advance(starts.wakes, entry)
        gain = recurrence_scale(args.groups, group).real if single else 1.0
        due = -1 if step else -1 - begin
        for r in range(count):
            value = scaled(load(values, r * stretches), gain)
            wait = wakes[r] - (begin + step + 1)  # without its sign, a time that has come is the furthest
            p[r] = p[r] if simt.below(wait, due) else value
            soonest = wait if simt.below(wait, soonest) else soonest
        return narrow(step + 1 + soonest)

    return Recurrences(width, table, wake, _step_by_differences if single else _plain_step)
