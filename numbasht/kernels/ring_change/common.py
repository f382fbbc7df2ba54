"""The matrix of a change of rings as both devices read it, and how they reach the modes on either side.

The matrix takes the modes on *source* pairs of rings to those on *target* pairs. It is the same for all the
orders that are even in θ, and for all that are odd. A *tile* of target pairs lists the sources that reach it,
so a banded matrix costs only its band.

Each pair has two *sides*, and a target's side takes from the same side of its sources. The sides are the two
rings, or if the matrix is `folded`, their sum and their difference.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numbasht._compiler.language import (
    Complexes,
    Longs,
    Reals,
    advance,
    as_uint32,
    divide,
    inline,
    load,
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

SOURCES_AT_ONCE = 8  # A tile's list of sources is padded to a multiple of this.


class Tile(NamedTuple):
    """Some neighbouring target pairs."""

    first: int  # the first of its entries in `Matrix.sources`
    end: int  # one past the last
    source_limit: int  # the highest order of any of its sources
    target_limit: int  # the highest order of any of its targets


TILE_FIELDS = len(Tile._fields)


class Source(NamedTuple):
    """An entry in a tile's list of sources."""

    pair: int
    limit: int  # the highest order that it holds
    mirrored: int  # 1 if it has both rings
    swapped: int  # 1 if its south ring is its first side


class Matrix(NamedTuple):
    """The matrix of a change of rings, tile by tile."""

    tiles: Longs  # [tile, field of `Tile`]
    sources: Longs  # [entry]: see `source_word`
    values: Reals  # [odd in θ, entry, target in the tile, side]
    value_pairs: Complexes  # the same memory, with the two sides as one complex number
    tile_count: int
    entries: int
    folded: int


class RingChange(NamedTuple):
    """The arguments of the kernels that change rings."""

    source: RingModes
    target: RingModes
    source_scales: Reals  # [pair]
    target_scales: Reals
    matrix: Matrix
    spins: Spins
    channels: int
    highest_order: int
    adds: int  # whether the result is added to what the target holds


def source_word(pair: Any, limit: Any, mirrored: Any, swapped: Any) -> Any:
    """Pack a `Source` into one integer, so that loading its modes waits for only one other load."""
    return pair << 32 | (limit + 1) << 2 | mirrored << 1 | swapped


@inline
def source_of(word: int) -> Source:
    """Undo `source_word`."""
    return Source(as_uint32(word >> 32), as_uint32((word & 0xFFFFFFFF) >> 2) - 1, (word >> 1) & 1, word & 1)


@inline
def tile_at(matrix: Matrix, tile: int) -> Tile:
    row = advance(matrix.tiles, TILE_FIELDS * tile)
    return Tile(row[0], row[1], row[2], row[3])


@inline
def last_order(args: RingChange, tile: Tile) -> int:
    """Return the highest order that this tile writes."""
    return min(tile.target_limit, tile.source_limit) if args.adds else tile.target_limit


@inline
def first_entry(args: RingChange, channel: int, m: int) -> int:
    """Return the entry at which the matrix for this order's parity in θ starts."""
    return ((m + spin_of(args.spins, channel)) & 1) * args.matrix.entries


@inline
def order_tiles(highest_order: int, tile_orders: int) -> int:
    """Return how many runs of `tile_orders` orders it takes to cover those of one parity."""
    return divide(highest_order >> 1, tile_orders)[0] + 1


@inline
def source_rows(args: RingChange, source: Source, channel: int, m: int) -> tuple[complex, complex]:
    """Return an order's modes in a source's two rows, or zeros if the source does not hold it."""
    pairs = args.source.pairs
    first, second = 0j, 0j
    if m <= source.limit:
        at = mode_index(pairs, channel, source.pair, m)
        first, second = load(args.source.modes, at), load(args.source.modes, at + 2 * pairs.half_width)
    return first, second


@inline
def sides_from_rows(
    args: RingChange, source: Source, scale: float, first: complex, second: complex
) -> tuple[complex, complex]:
    """Return a source's two sides, scaled, given the modes in its two rows."""
    north, south = rings_from_rows(first, second, args.source.real, scale)
    if not source.mirrored:
        south = scaled(north, 0.0)
    if args.matrix.folded:
        return north + south, north - south
    return (south, north) if source.swapped else (north, south)


@inline
def store_rows(args: RingChange, modes: Complexes, first: complex, second: complex) -> None:
    """Store or add a mode in each of a target's two rows."""
    second_row = 2 * args.target.pairs.half_width
    if args.adds:
        first, second = first + load(modes, 0), second + load(modes, second_row)
    store(modes, 0, first)
    store(modes, second_row, second)


@inline
def rows_from_sides(args: RingChange, scale: float, one: complex, other: complex) -> tuple[complex, complex]:
    """Return the modes for a target's two rows, scaled, given its two sides."""
    north, south = (one + other, one - other) if args.matrix.folded else (one, other)
    return rows_from_rings(scaled(north, scale), scaled(south, scale), args.target.real)
