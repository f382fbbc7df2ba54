"""Copy coefficients between a caller's layout and the groups' layout, one column of degrees at a time.

An *entry* is a number in the caller's array. A column's entries are those of order m or -m. But in the packed
layout a field with spin is given as E and B: then a map's first channel reads E and its second reads B, and
the two are mixed into the coefficients of m and -m. A CPU runs `pack` and `unpack`. A GPU's sweeps read and
write the entries themselves, with the helpers here.

In a real field, each m > 0 stands for -m too. So the adjoint under the sum over all m differs from the plain
transpose of the stored numbers, which gradients need. With `plain`, each direction is the plain transpose of
what the other direction does without it.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, advance, divide, inline, load, scaled, store, times_i
from numbasht.kernels.arithmetic import alternating
from numbasht.kernels.arrays import Numbers, Operand, read_complex, read_real, write_complex
from numbasht.kernels.legendre.common import NO_ORDER, orders_of, spin_of
from numbasht.kernels.sweeps.common import Sweeps, has_negative_orders, lowest_degree

DEGREES_PER_CALL = 64  # of `pack` or `unpack`


class PackingLayout(NamedTuple):
    """The caller's array of coefficients, and the conventions that it follows."""

    flm: Numbers  # complex [map, component, component_size]
    window: Operand  # [map, component, l]: it multiplies the entries
    has_window: int = 0
    stride: int = 1  # from one degree to the next
    packed: int = 0  # whether the orders lie end to end, each from l = m
    centre: int = 0  # otherwise, the position of m = 0 in a degree's row
    component_size: int = 0
    components: int = 1  # 2 if there is a B as well as an E
    real: int = 0  # whether the entries are those of real fields, which have no imaginary part at m = 0
    has_e_and_b: int = 0  # whether they are E and B, or E alone
    mirrored: int = 0  # whether the entries of a real field's -m are read or written as well
    plain: int = 0
    even_scale: float = 1.0  # it multiplies every even m > 0
    odd_scale: float = 1.0
    halved_order: int = -1  # the Nyquist frequency, under conventions that count it once


class ColumnEntries(NamedTuple):
    """These locate one column's entries in the caller's array."""

    origin: int  # the index that degree 0 would have
    first_degree: int  # to read or write; L if there is none
    window_origin: int
    factors: complex  # two real factors: one for a coefficient's real part, and one for its imaginary part


class UnusedOrders(NamedTuple):
    layout: PackingLayout
    first_order: int


@inline
def _column_factors(layout: PackingLayout, m: int, spin: int, negative: bool) -> complex:
    """Return `ColumnEntries.factors`: the layout's scale, and the sign that the spin sweeps leave out.

    E and B reach the order -m through a complex conjugate.
    """
    factor = alternating(max(m - spin, 0) + spin if negative else max(m + spin, 0) + m)
    factor *= (layout.odd_scale if m & 1 else layout.even_scale) if m else 1.0
    factor *= 0.5 if m == layout.halved_order else 1.0
    if layout.has_e_and_b and negative:
        return scaled(complex(-factor, factor), alternating(m) if m else 0.0)
    return complex(-factor, -factor) if layout.has_e_and_b else complex(factor, factor)


@inline
def entries_of(args: Sweeps, layout: PackingLayout, channel: int, m: int, adjoint: bool) -> ColumnEntries:
    """Locate the entries of one column. The adjoint also writes those that must be zero."""
    spin = spin_of(args.groups.spins, channel)
    negative = has_negative_orders(args, channel)
    map_index = channel >> (args.groups.spins.signs - 1)
    component = 1 if layout.has_e_and_b and negative else 0
    position_in_row = layout.centre + (-m if negative and not layout.has_e_and_b else m)
    origin = (map_index * layout.components + component) * layout.component_size
    origin += (m * (2 * args.L - 1 - m)) >> 1 if layout.packed else position_in_row
    first_degree = (m if layout.packed else 0) if adjoint else max(m, abs(spin), args.L_lower)
    if m == NO_ORDER or component == layout.components or (negative and m == 0 and not layout.has_e_and_b):
        origin = 0
        first_degree = args.L
    window_origin = map_index * layout.window.stride + component * args.L
    return ColumnEntries(origin, first_degree, window_origin, _column_factors(layout, m, spin, negative))


@inline
def scale_parts(value: complex, factors: complex) -> complex:
    """Multiply the real parts together, and the imaginary parts together."""
    return complex(value.real * factors.real, value.imag * factors.imag)


@inline
def mirror_image(value: complex, m: int) -> complex:
    """Return a real field's coefficient of order -m, given that of order m."""
    return scale_parts(value, complex(alternating(m), -alternating(m)))


@inline
def mix_e_and_b(entry: complex, other_entry: complex, negative: bool) -> complex:
    """Return E + i B for a map's first channel, whose `entry` is E, or E - i B for its second."""
    return other_entry - times_i(entry) if negative else entry + times_i(other_entry)


@inline
def unmix_e_and_b(value: complex, other_value: complex, negative: bool) -> complex:
    """Apply the adjoint of `mix_e_and_b`, and return E for a map's first channel or B for its second."""
    return times_i(value - other_value) if negative else value + other_value


@inline
def _apply_window(layout: PackingLayout, entries: ColumnEntries, value: complex, m: int, l: int) -> complex:
    """Multiply by the window if there is one, and drop a real field's imaginary part at m = 0."""
    if layout.real and m == 0:
        value = complex(value.real, 0.0)
    if layout.has_window:
        return scaled(value, read_real(layout.window.numbers, entries.window_origin + l))
    return value


@inline
def _read_entry(layout: PackingLayout, entries: ColumnEntries, m: int, l: int) -> complex:
    if l < entries.first_degree:
        return 0j
    index = entries.origin + l * layout.stride
    value = read_complex(layout.flm, index)
    if layout.mirrored and m:
        value += mirror_image(read_complex(layout.flm, index - 2 * m), m)
    return _apply_window(layout, entries, value, m, l)


@inline
def _write_entry(layout: PackingLayout, entries: ColumnEntries, value: complex, m: int, l: int) -> None:
    if l >= entries.first_degree:
        value = _apply_window(layout, entries, value, m, l)
        index = entries.origin + l * layout.stride
        write_complex(layout.flm, index, value)
        if layout.mirrored and m:
            write_complex(layout.flm, index - 2 * m, 0j if layout.plain else mirror_image(value, m))


@inline
def _locate_column(args: Sweeps, column: int, channel: int) -> tuple[int, Complexes]:
    """Return a column's order, and the address that its degree 0 would have in the groups' layout."""
    groups = args.groups
    group, slot = divide(column, 1 << groups.size_log2)
    row = 2 * (channel * groups.steps + groups.offsets[group]) - groups.bases[group]
    origin = (row << groups.size_log2) + slot
    return orders_of(groups, group, channel)[slot], advance(args.coefficients, origin)


@inline
def pack(arguments: tuple[Sweeps, PackingLayout], column: int, chunk: int, map_index: int) -> None:
    """Copy a chunk of the degrees of orders m and -m from the caller's array to the groups' layout."""
    args, layout = arguments
    signs = args.groups.spins.signs
    size_log2 = args.groups.size_log2
    plus_channel = map_index * signs
    minus_channel = plus_channel + signs - 1  # the same one, for a real map
    m, plus_column = _locate_column(args, column, plus_channel)
    first = max(lowest_degree(args, plus_channel, m), DEGREES_PER_CALL * chunk)
    stop = min(args.L, DEGREES_PER_CALL * (chunk + 1))
    if first >= stop:
        return
    minus_column = _locate_column(args, column, minus_channel)[1]
    plus_entries = entries_of(args, layout, plus_channel, m, False)
    minus_entries = entries_of(args, layout, minus_channel, m, False)
    for l in range(first, stop):
        plus = _read_entry(layout, plus_entries, m, l)
        if signs == 2:
            minus = _read_entry(layout, minus_entries, m, l)
            if layout.has_e_and_b:
                plus, minus = mix_e_and_b(plus, minus, False), mix_e_and_b(minus, plus, True)
            store(minus_column, l << size_log2, scale_parts(minus, minus_entries.factors))
        store(plus_column, l << size_log2, scale_parts(plus, plus_entries.factors))


@inline
def unpack(arguments: tuple[Sweeps, PackingLayout], column: int, chunk: int, map_index: int) -> None:
    """Apply the adjoint of `pack`, and write zeros at the degrees that these orders do not have."""
    args, layout = arguments
    signs = args.groups.spins.signs
    size_log2 = args.groups.size_log2
    plus_channel = map_index * signs
    minus_channel = plus_channel + signs - 1  # the same one, for a real map
    m, plus_column = _locate_column(args, column, plus_channel)
    minus_column = _locate_column(args, column, minus_channel)[1]
    plus_entries = entries_of(args, layout, plus_channel, m, True)
    minus_entries = entries_of(args, layout, minus_channel, m, True)
    lowest = lowest_degree(args, plus_channel, m)
    first = max(plus_entries.first_degree, DEGREES_PER_CALL * chunk)
    stop = min(args.L, DEGREES_PER_CALL * (chunk + 1))
    for l in range(first, stop):
        plus = minus = 0j
        if l >= lowest:
            plus = scale_parts(load(plus_column, l << size_log2), plus_entries.factors)
        if signs == 2:
            if l >= lowest and m:
                minus = scale_parts(load(minus_column, l << size_log2), minus_entries.factors)
            if layout.has_e_and_b:
                plus, minus = unmix_e_and_b(plus, minus, False), unmix_e_and_b(minus, plus, True)
            _write_entry(layout, minus_entries, minus, m, l)
        _write_entry(layout, plus_entries, plus, m, l)


@inline
def clear_orders(args: UnusedOrders, order: int, l: int, component: int) -> None:
    """Write the zeros of one degree at an order above mmax, which no column holds."""
    layout = args.layout
    m = args.first_order + order
    centre = component * layout.component_size + l * layout.stride + layout.centre
    write_complex(layout.flm, centre + m, 0j)
    if layout.centre:
        write_complex(layout.flm, centre - m, 0j)
