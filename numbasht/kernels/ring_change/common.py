"""A change of rings: one set's modes from another's, by a matrix that depends only on an order's parity.

A *tile* of target pairs lists the source pairs that reach it, so a banded matrix costs only its band.
Each pair has two *sides*, and a target's side takes from the same side of its sources. Those are the two
rings, or if the matrix is `folded`, their sum and difference.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numbasht._compiler.language import (
    Complexes,
    Longs,
    Reals,
    advance,
    divide,
    inline,
    load,
    narrow,
    scaled,
    store,
)
from numbasht.kernels.legendre.common import (
    RingModes,
    Spins,
    mode_index,
    rings_from_rows,
    rows_from_rings,
    spin_of,
)

ROUND = 8  # a tile's sources come in multiples of this


class Tile(NamedTuple):
    first: int  # of its entries in `sources`
    end: int
    source_limit: int  # the highest order of any of its sources
    target_limit: int


TILE_FIELDS = len(Tile._fields)


class Source(NamedTuple):
    pair: int
    limit: int
    mirrored: int
    swapped: int  # 1 if its south ring is its first side


class Matrix(NamedTuple):
    tiles: Longs  # [tile, field]
    sources: Longs  # [entry]: see `source_word`
    values: Reals  # [odd in θ, entry, target in the tile, side]
    value_pairs: Complexes  # the same address
    tile_count: int
    entries: int
    folded: int


class RingChange(NamedTuple):
    source: RingModes
    target: RingModes
    source_scales: Reals  # [pair]
    target_scales: Reals
    matrix: Matrix
    spins: Spins
    channels: int
    highest_order: int
    adds: int  # to what the target holds


def source_word(pair: Any, limit: Any, mirrored: Any, swapped: Any) -> Any:
    """A `Source` in one integer, so that a load of modes waits for no other."""
    return pair << 32 | (limit + 1) << 2 | mirrored << 1 | swapped


@inline
def source_of(word: int) -> Source:
    return Source(narrow(word >> 32), narrow((word & 0xFFFFFFFF) >> 2) - 1, (word >> 1) & 1, word & 1)


@inline
def tile_at(matrix: Matrix, tile: int) -> Tile:
    row = advance(matrix.tiles, TILE_FIELDS * tile)
    return Tile(row[0], row[1], row[2], row[3])


@inline
def last_order(args: RingChange, tile: Tile) -> int:
    """That a tile writes."""
    return min(tile.target_limit, tile.source_limit) if args.adds else tile.target_limit


@inline
def first_entry(args: RingChange, channel: int, m: int) -> int:
    """Of the values for this order."""
    return ((m + spin_of(args.spins, channel)) & 1) * args.matrix.entries


@inline
def order_tiles(highest_order: int, tile_orders: int) -> int:
    """For each parity of m."""
    return divide(highest_order >> 1, tile_orders)[0] + 1


@inline
def source_rows(args: RingChange, source: Source, channel: int, m: int) -> tuple[complex, complex]:
    first, second, pairs = 0j, 0j, args.source.pairs
    if m <= source.limit:
        at = mode_index(pairs, channel, source.pair, m)
        first, second = load(args.source.modes, at), load(args.source.modes, at + 2 * pairs.half_width)
    return first, second


@inline
def sides_from_rows(
    args: RingChange, source: Source, scale: float, first: complex, second: complex
) -> tuple[complex, complex]:
    north, south = rings_from_rows(first, second, args.source.real)
    north, south = scaled(north, scale), scaled(south if source.mirrored else north, scale * source.mirrored)
    if args.matrix.folded:
        return north + south, north - south
    return (south, north) if source.swapped else (north, south)


@inline
def store_rows(args: RingChange, modes: Complexes, first: complex, second: complex) -> None:
    other = 2 * args.target.pairs.half_width
    if args.adds:
        first, second = first + load(modes, 0), second + load(modes, other)
    store(modes, 0, first)
    store(modes, other, second)


@inline
def rows_from_sides(args: RingChange, scale: float, one: complex, other: complex) -> tuple[complex, complex]:
    north, south = (one + other, one - other) if args.matrix.folded else (one, other)
    return rows_from_rings(scaled(north, scale), scaled(south, scale), args.target.real)
