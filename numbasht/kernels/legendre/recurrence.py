"""The two-step Legendre recurrence p[k+1] = (a u + b) p[k] + p[k-1]: its coefficients and start values.

After Ishioka (2018), doi:10.2151/jmsj.2018-019. u is cos²θ, or sin²θ near the poles, where cos²θ has
lost the digits that matter. The tables are filled once for each plan, on its device and in double.

In single precision that form loses its phase where a u + b is near ±2. With ρ_k = p[k+1] / p[k] at u = 0,
it runs by the differences d[k] = p[k] - ρ_(k-1) p[k-1] instead:

    d[k+1] = a u p[k] - d[k] / ρ_(k-1)        p[k+1] = ρ_k p[k] + d[k+1]
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht._compiler.language import Reals, divide, inline, load, store
from numbasht.kernels.arithmetic import Wide, alternating, wide_product, wide_quotient, wide_sum
from numbasht.kernels.arrays import Numbers, write_complex
from numbasht.kernels.legendre.common import NEVER, PADDING_STEPS, Groups, Pairs, Starts

# Powers of two scale exactly, and the product of two values above SMALL is still far from underflow.
LARGE = 2.0**350
SMALL = 2.0**-350
SMALL_SINGLE = 2.0**-100  # The difference d of such a value is still a normal float32.


class DifferenceTable(NamedTuple):
    """The arguments of `fill_differences`."""

    groups: Groups
    ratios: Reals  # [form, step]: ρ_(k-1), or 1 at a group's first step
    differences: Numbers


class StartTable(NamedTuple):
    """The arguments of `fill_starts`."""

    groups: Groups
    pairs: Pairs
    starts: Starts
    norms: Reals  # [group]: λ_mm / sin^m θ
    values: Numbers  # the memory of `starts.values`, in its own precision
    ratios: Reals
    by_differences: int


@inline
def _epsilon_squared(l: int, m: int) -> Wide:
    return wide_quotient((float(l * l - m * m), 0.0), (float(4 * l * l - 1), 0.0))


@inline
def fill_recurrence(groups: Groups, group: int, _row: int, _layer: int) -> None:
    """Write one group's coefficients. They are rational, so each is rounded just once, from double-double.

    With e_j = ε_(m+j), `lower` is e_(2k+1)² and `upper` e_(2k+2)². The signs of α_k run +, +, -, -, ….
    """
    m = groups.bases[group]
    first, end = groups.offsets[group], groups.offsets[group + 1]
    one = (1.0, 0.0)
    lower = _epsilon_squared(m + 1, m)
    alpha_squared = wide_quotient(one, lower)
    for k in range(end - first):
        upper = _epsilon_squared(m + 2 * k + 2, m)
        both = wide_sum(lower, upper)
        used = 1.0 if first + k < end - PADDING_STEPS else 0.0
        sign = used * alternating(k)
        alpha = used * alternating(k >> 1) * math.sqrt(alpha_squared[0])
        a = sign * alpha_squared[0]
        b = -sign * wide_product(alpha_squared, both)[0]
        a_plus_b = sign * wide_product(alpha_squared, wide_sum(one, (-both[0], -both[1])))[0]
        store(groups.recurrence, first + k, complex(a, b))
        store(groups.recurrence, groups.steps + first + k, complex(-a, a_plus_b))
        even = complex(alpha * math.sqrt(lower[0]), alpha * math.sqrt(upper[0]))
        store(groups.factors, 2 * (first + k), even)
        store(groups.factors, 2 * (first + k) + 1, complex(alpha, 0.0))
        lower = _epsilon_squared(m + 2 * k + 3, m)
        alpha_squared = wide_quotient(one, wide_product(wide_product(upper, lower), alpha_squared))


@inline
def fill_differences(args: DifferenceTable, group: int, form: int, _layer: int) -> None:
    """Write one group's coefficients for the recurrence by differences, in one of its two forms."""
    groups = args.groups
    first = form * groups.steps + groups.offsets[group]
    end = form * groups.steps + groups.offsets[group + 1]
    ratio = 1.0
    inverse = 0.0  # of the last step's ratio
    for step in range(first, end):
        ab = load(groups.recurrence, step)
        used = 1.0 if step < end - PADDING_STEPS else 0.0
        args.ratios[step] = ratio
        ratio = ab.imag + inverse
        write_complex(args.differences, 2 * step, complex(ab.real, -used * inverse))
        write_complex(args.differences, 2 * step + 1, complex(used * ratio, 0.0))
        inverse = 1.0 / ratio


@inline
def _rescaled(value: Wide, scale: int) -> tuple[Wide, int]:
    """Keep the number value * SMALL**scale away from underflow."""
    if value[0] < SMALL:
        return (value[0] * LARGE, value[1] * LARGE), scale + 1
    return value, scale


@inline
def _power(base: Wide, exponent: int) -> tuple[float, int]:
    """Return a value and a scale such that base**exponent = value * SMALL**scale."""
    result = (1.0, 0.0)
    scale = 0
    base_scale = 0
    while exponent:
        if exponent & 1:
            result, scale = _rescaled(wide_product(result, base), scale + base_scale)
        base, base_scale = _rescaled(wide_product(base, base), 2 * base_scale)
        exponent >>= 1
    return result[0], scale


@inline
def fill_starts(args: StartTable, pair: int, group: int, _layer: int) -> None:
    """Run one recurrence with a separate exponent, and record it from when it fits in a float."""
    groups, starts = args.groups, args.starts
    tile = group * starts.tiles + divide(pair, starts.tile_pairs)[0]
    entry = group * starts.tiles * starts.tile_pairs + pair
    length = starts.lengths[tile]
    starts.wakes[entry] = NEVER
    if length <= 0 or pair >= args.pairs.total:
        return
    m = groups.bases[group]
    cos, sin = args.pairs.cos[pair], args.pairs.sin[pair]
    # p is the same in both forms, so take the more accurate one. But d must be in the kernel's own form.
    polar = pair >= starts.polar_from if args.by_differences else sin * sin < 0.5
    u = sin * sin if polar else cos * cos
    # p[0] = λ_mm, a multiple of sin^m θ. Take that from the rounded u, so that both belong to one θ.
    current, scale = _power((u, 0.0) if polar else wide_sum((1.0, 0.0), (-u, 0.0)), m >> 1)
    current = current * args.norms[group] * (sin if m & 1 else 1.0)
    previous = 0.0

    step = groups.offsets[group] + (groups.steps if polar else 0)
    first = step + starts.firsts[tile]
    awake = False
    offset = 0  # from the tile's first step to the next at which the state may be stored
    while offset < starts.stretches * length:
        while step < first + offset:
            ab = load(groups.recurrence, step)
            previous, current = current, (ab.real * u + ab.imag) * current + previous
            if scale > 0 and abs(current) > 1.0:
                previous, current = previous * SMALL, current * SMALL
                scale -= 1
            step += 1
        unit = SMALL if scale else 1.0
        if scale > 1 or (args.values.single and not awake and abs(current * unit) < SMALL_SINGLE):
            offset += starts.wake_interval
            continue
        if not awake:
            awake = True
            starts.wakes[entry] = offset
        stretch = divide(offset, length)[0]
        other = current - args.ratios[step] * previous if args.by_differences else previous
        write_complex(args.values, entry * starts.stretches + stretch, complex(other * unit, current * unit))
        offset = (stretch + 1) * length  # From now on, only the start of each stretch is needed.
