"""The aliasing of a ring's orders, which stands in for the ring FFTs in a step of `iter`.

A ring's FFT followed by its adjoint leaves each order as it was, but for adding to it the orders that differ
from it by a multiple of the ring's length. So a step of `iter` needs no FFT.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._compiler.language import Complexes, Longs, advance, conj, divide, inline, load, store
from numbasht._devices.base import Launch
from numbasht._geometry.rings import Floats, Integers
from numbasht.kernels.legendre import Rings
from numbasht.kernels.legendre.common import column_of


class AliasedLine(NamedTuple):
    """A ring of a complex map, or a pair of rings of a real one, on which some orders alias."""

    length: int  # in pixels
    limit: int  # the highest order that the ring holds
    first_order: int  # the lowest that the kernel visits
    plus: int  # the offset, within one map's modes, of the row of the orders m >= 0
    minus: int  # the same for the orders -m


_LINE_FIELDS = len(AliasedLine._fields)


class AliasedModes(NamedTuple):
    """The arguments of `add_aliases`."""

    lines: Longs  # [line, field of `AliasedLine`]
    phases: Complexes  # [line]: exp(i length φ₀)
    modes: Complexes
    half_width: int  # of a row of modes
    map_stride: int
    excess_only: int  # whether an order gets its aliases alone, without its own value
    stride: int  # the threads of a line


@inline
def _mode(args: AliasedModes, modes: Complexes, line: AliasedLine, m: int) -> Complexes:
    return advance(modes, (line.plus if m >= 0 else line.minus) + column_of(abs(m), args.half_width))


@inline
def _add_aliases_of(
    args: AliasedModes, modes: Complexes, line: AliasedLine, phase: complex, order: int
) -> None:
    """Give the sum of their modes to one order of a line and to all the orders that alias with it."""
    if order < line.length - line.limit:  # It has no alias, and is visited only because analysis reads it.
        store(_mode(args, modes, line, order), 0, 0j)
        store(modes, line.minus + column_of(order, args.half_width), 0j)
        return
    if line.length > line.limit:  # There is one alias, as on all but the shortest rings. Both loads overlap.
        lower, upper = _mode(args, modes, line, order - line.length), _mode(args, modes, line, order)
        of_lower, of_upper = load(lower, 0), load(upper, 0)
        store(lower, 0, phase * of_upper + (0j if args.excess_only else of_lower))
        store(upper, 0, conj(phase) * of_lower + (0j if args.excess_only else of_upper))
        return

    lowest = order - divide(order + line.limit, line.length)[0] * line.length
    total = 0j
    m = lowest
    factor = complex(1.0, 0.0)
    while m <= line.limit:
        total += factor * load(_mode(args, modes, line, m), 0)
        m += line.length
        factor *= phase

    m = lowest
    while m <= line.limit:
        mode = _mode(args, modes, line, m)
        value = total - load(mode, 0) if args.excess_only else total
        store(mode, 0, value)
        if m == 0:  # Order 0 is in both rows.
            store(modes, line.minus, value)
        m += line.length
        total *= conj(phase)


@inline
def add_aliases(args: AliasedModes, index: int, line_number: int, map_index: int) -> None:
    """Take one order of a line in every `stride`."""
    row = advance(args.lines, _LINE_FIELDS * line_number)
    line = AliasedLine(row[0], row[1], row[2], row[3], row[4])
    phase = load(args.phases, line_number)
    order = line.first_order + index
    while order <= line.limit and order < line.length:
        _add_aliases_of(args, advance(args.modes, map_index * args.map_stride), line, phase, order)
        order += args.stride


class RingAliases:
    """What the ring FFTs and their adjoints do to the modes of some rings, apart from a factor of the length.

    `lengths` and `phi0` have an entry for each ring. A ring of length 0 is left as it is.
    """

    def __init__(self, rings: Rings, lengths: Integers, phi0: Floats) -> None:
        self._rings = rings
        self._lengths = lengths
        self._phi0 = phi0

    @cached_property
    def _tables(self) -> tuple[Memory, Memory, int, int] | None:
        """The lines, their phases, the threads of each, and the number of lines."""
        rings, table = self._rings, self._rings.table
        lengths = np.where(table.rings >= 0, self._lengths[table.rings], 0)
        aliases = (lengths > 0) & (lengths <= 2 * table.limits[:, None])
        aliases[:, 1] &= not rings.problem.real  # One line holds both rings of a real map's pair.
        # The shortest rings have the most aliases to go through, so they start first.
        pair, side = np.argwhere(aliases)[::-1].T
        if pair.size == 0:
            return None
        length = lengths[pair, side]
        limit = table.limits[pair]
        first_order = (
            rings.lowest_orders_read()[pair] if table.aliases_only else np.maximum(length - limit, 0)
        )
        row_size = 2 * table.half_width
        plus = (2 * pair + side) * row_size
        minus = plus + (row_size if rings.problem.real else table.channel_size)
        phi0 = self._phi0[table.rings[pair, side]]
        phases = np.where(phi0 == np.pi / length, -1, np.exp(1j * (phi0.astype(np.longdouble) * length)))
        lines = rings.backend.upload(np.stack([length, limit, first_order, plus, minus], axis=1))
        # With threads for all the orders of the longest line, most would have nothing to do.
        stride = max(1, int((np.minimum(limit + 1, length) - first_order).mean()) // 2)
        return lines, rings.backend.upload(phases.astype(complex)), stride, pair.size

    def launches(self, ring_modes: Memory, maps: int) -> list[Launch]:
        if self._tables is None:
            return []
        lines, phases, stride, line_count = self._tables
        rings, table = self._rings, self._rings.table
        map_stride = table.channel_size * rings.problem.signs
        args = AliasedModes(
            lines, phases, ring_modes, table.half_width, map_stride, table.aliases_only, stride
        )
        return [rings.backend.each(add_aliases, args, (stride, line_count, maps))]
