"""Coefficients between a caller's layout and the groups' own, one column of degrees at a time.

A column's *entries* are the caller's numbers of its order: those of m or of -m, or with spin in the packed
layout, E for a map's first channel and B for its second. A GPU's sweeps read and write them themselves.

A real field's m > 0 stands for -m too, so the adjoint under the sum over all m is not the plain transpose
that gradients need. With `plain`, each direction is the plain transpose of the other one without it.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, advance, divide, inline, load, scaled, store, times_i
from numbasht.kernels.arithmetic import alternating
from numbasht.kernels.arrays import Numbers, Operand, read_complex, read_real, write_complex
from numbasht.kernels.legendre.common import NO_ORDER, orders_of, spin_of
from numbasht.kernels.sweeps.common import Sweeps, lowest_degree, negative_orders

RUN = 64  # degrees that `pack` and `unpack` take at once


class PackingLayout(NamedTuple):
    flm: Numbers
    window: Operand  # [component, l], which multiplies the entries
    windowed: int = 0
    stride: int = 1  # from one degree to the next
    packed: int = 0  # whether the orders lie end to end, each from l = m
    centre: int = 0  # otherwise, the place of m = 0 in a degree's row
    component_size: int = 0
    components: int = 1
    real: int = 0  # whether the entries are those of real fields, which have no imaginary part at m = 0
    mixed: int = 0  # whether they are E and B, or E alone
    mirrored: int = 0  # whether a real field's -m take part as well
    plain: int = 0
    scale: float = 1.0  # of every m > 0
    odd_scale: float = 1.0
    halved_order: int = -1


class Entries(NamedTuple):
    origin: int  # where degree 0 would be
    first: int  # the first degree to read or write; L if there is none
    window: int
    factors: complex  # one for each part of a coefficient


class Packing(NamedTuple):
    sweeps: Sweeps
    layout: PackingLayout


class Unused(NamedTuple):
    layout: PackingLayout
    first_order: int


@inline
def _factors(layout: PackingLayout, m: int, spin: int, negative: bool) -> complex:
    """The sign is that of ₛY_lm on its way to a scalar order. E and B reach -m by a conjugate."""
    factor = alternating(max(m - spin, 0) + spin if negative else max(m + spin, 0) + m)
    factor *= (layout.odd_scale if m & 1 else layout.scale) if m else 1.0
    factor *= 0.5 if m == layout.halved_order else 1.0
    if layout.mixed and negative:
        return scaled(complex(-factor, factor), alternating(m) if m else 0.0)
    return complex(-factor, -factor) if layout.mixed else complex(factor, factor)


@inline
def entries_of(args: Sweeps, layout: PackingLayout, channel: int, m: int, adjoint: bool) -> Entries:
    spin, negative = spin_of(args.groups.spins, channel), negative_orders(args, channel)
    map_index, component = channel >> (args.groups.spins.signs - 1), 1 if layout.mixed and negative else 0
    place = layout.centre + (-m if negative and not layout.mixed else m)
    origin = (map_index * layout.components + component) * layout.component_size
    origin += (m * (2 * args.L - 1 - m)) >> 1 if layout.packed else place
    first = (m if layout.packed else 0) if adjoint else max(m, abs(spin), args.L_lower)
    if m == NO_ORDER or component == layout.components or (negative and m == 0 and not layout.mixed):
        origin, first = 0, args.L
    window = map_index * layout.window.stride + component * args.L
    return Entries(origin, first, window, _factors(layout, m, spin, negative))


@inline
def by_parts(value: complex, factors: complex) -> complex:
    return complex(value.real * factors.real, value.imag * factors.imag)


@inline
def mirror_image(value: complex, m: int) -> complex:
    """A real field's coefficient of -m."""
    return by_parts(value, complex(alternating(m), -alternating(m)))


@inline
def mix(own: complex, other: complex, negative: bool) -> complex:
    """E ± i B, for the channel whose entry is `own`."""
    return other - times_i(own) if negative else own + times_i(other)


@inline
def unmix(own: complex, other: complex, negative: bool) -> complex:
    """The transpose of `mix`."""
    return times_i(own - other) if negative else own + other


@inline
def _weighted(layout: PackingLayout, entries: Entries, value: complex, m: int, l: int) -> complex:
    if layout.real and m == 0:
        value = complex(value.real, 0.0)
    return scaled(value, read_real(layout.window.numbers, entries.window + l)) if layout.windowed else value


@inline
def _read(layout: PackingLayout, entries: Entries, m: int, l: int) -> complex:
    if l < entries.first:
        return 0j
    value = read_complex(layout.flm, entries.origin + l * layout.stride)
    if layout.mirrored and m:
        value += mirror_image(read_complex(layout.flm, entries.origin + l * layout.stride - 2 * m), m)
    return _weighted(layout, entries, value, m, l)


@inline
def _write(layout: PackingLayout, entries: Entries, value: complex, m: int, l: int) -> None:
    if l >= entries.first:
        value, at = _weighted(layout, entries, value, m, l), entries.origin + l * layout.stride
        write_complex(layout.flm, at, value)
        if layout.mirrored and m:
            write_complex(layout.flm, at - 2 * m, 0j if layout.plain else mirror_image(value, m))


@inline
def _column(args: Sweeps, column: int, channel: int) -> tuple[int, Complexes]:
    """Its order, and where degree 0 would be."""
    groups = args.groups
    group, slot = divide(column, 1 << groups.size_log2)
    row = 2 * (channel * groups.steps + groups.offsets[group]) - groups.bases[group]
    origin = (row << groups.size_log2) + slot
    return orders_of(groups, group, channel)[slot], advance(args.coefficients, origin)


@inline
def pack(both: Packing, column: int, run: int, map_index: int) -> None:
    args, layout = both
    signs, size_log2 = args.groups.spins.signs, args.groups.size_log2
    channel, last = map_index * signs, map_index * signs + signs - 1
    m, pluses = _column(args, column, channel)
    first, stop = max(lowest_degree(args, channel, m), RUN * run), min(args.L, RUN * (run + 1))
    if first >= stop:
        return
    minuses = _column(args, column, last)[1]
    ones, others = entries_of(args, layout, channel, m, False), entries_of(args, layout, last, m, False)
    for l in range(first, stop):
        plus = _read(layout, ones, m, l)
        if signs == 2:
            minus = _read(layout, others, m, l)
            if layout.mixed:
                plus, minus = mix(plus, minus, False), mix(minus, plus, True)
            store(minuses, l << size_log2, by_parts(minus, others.factors))
        store(pluses, l << size_log2, by_parts(plus, ones.factors))


@inline
def unpack(both: Packing, column: int, run: int, map_index: int) -> None:
    """The adjoint of `pack`. It also writes the zeros of these orders."""
    args, layout = both
    signs, size_log2 = args.groups.spins.signs, args.groups.size_log2
    channel, last = map_index * signs, map_index * signs + signs - 1
    (m, pluses), minuses = _column(args, column, channel), _column(args, column, last)[1]
    ones, others = entries_of(args, layout, channel, m, True), entries_of(args, layout, last, m, True)
    lowest = lowest_degree(args, channel, m)
    for l in range(max(ones.first, RUN * run), min(args.L, RUN * (run + 1))):
        plus = by_parts(load(pluses, l << size_log2), ones.factors) if l >= lowest else 0j
        if signs == 2:
            minus = by_parts(load(minuses, l << size_log2), others.factors) if l >= lowest and m else 0j
            if layout.mixed:
                plus, minus = unmix(plus, minus, False), unmix(minus, plus, True)
            _write(layout, others, minus, m, l)
        _write(layout, ones, plus, m, l)


@inline
def clear_orders(args: Unused, order: int, l: int, array: int) -> None:
    """Those above mmax, which no column holds."""
    layout, m = args.layout, args.first_order + order
    centre = array * layout.component_size + l * layout.stride + layout.centre
    write_complex(layout.flm, centre + m, 0j)
    if layout.centre:
        write_complex(layout.flm, centre - m, 0j)
