"""Resampling in θ as a matrix product, which on small grids is quicker than its FFTs.

Mirror symmetry splits the matrix in two: one acts on north + south, the other on north - south.
In the tile products of `tiles.py`, A is the matrix, and B holds a *quad* of source pairs for an *octet* of
orders. B is staged in shared memory as [quad, octet, sum or difference, lane], so a warp reads it in a row.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht.kernels.cuda import simt
from numbasht.kernels.cuda.tiles import TILE_PRODUCTS
from numbasht.kernels.language import (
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
from numbasht.kernels.meridians import RingModes, rings_of, write_rings
from numbasht.kernels.modes import load_rows
from numbasht.kernels.records import Pairs, Spins, spin_of

THREADS = 128
TARGET_PAIRS, ORDERS = 128, 16  # that a block owns
SOURCE_PAIRS = 8  # staged at once
_STAGED = 2 * SOURCE_PAIRS * ORDERS
_HALF, _OCTET, _QUAD = 32, 64, 128  # strides of the staged modes
_FRAGMENT, _MATRIX_QUAD, _MATRIX_ROUND = 32, 128, 256  # strides of a warp's strip of the matrix


def shared_bytes(rounds: int) -> int:
    """Two buffers of modes, then `_source_in_shared_memory`'s tables, which loads overrun by two rounds."""
    return 2 * 16 * _STAGED + 16 * SOURCE_PAIRS * (rounds + 2)


class Product(NamedTuple):
    source: RingModes
    target: RingModes
    # [odd in θ, 32 target pairs, 4 source pairs, 16 of the 32, sum or difference, lane]: a lane's two entries
    matrices: Complexes
    spins: Spins
    rounds: int  # of SOURCE_PAIRS; the matrices have one more, of zeros
    target_tiles: int
    order_tiles: int  # for each parity of m


@inline
def _source_in_shared_memory(args: Product) -> RingModes:
    """A load of modes waits for its pair's limit, which the operands would push out of the cache."""
    pairs, count = args.source.pairs, SOURCE_PAIRS * (args.rounds + 2)
    limits = advance(simt.shared_longs(), 4 * _STAGED)  # past both buffers
    mirrored, pair = advance(limits, count), simt.thread()
    while pair < count:
        limits[pair], mirrored[pair] = pairs.limits[pair], pairs.mirrored[pair]
        pair += THREADS
    simt.barrier()
    nearby = Pairs(pairs.cos, pairs.sin, limits, mirrored, pairs.total, pairs.half_width)
    return RingModes(nearby, args.source.modes, args.source.real)


@inline
def _staged_at(pair: int, order: int) -> int:
    """Column g of an octet is its order g // 2 + 4 (g % 2), so that lanes end with neighbouring orders."""
    octet, g = order >> 3, 2 * (order & 3) + ((order >> 2) & 1)
    quad, t = pair >> 2, pair & 3
    return _QUAD * quad + _OCTET * octet + 4 * g + t


@inline
def _stage(source: RingModes, inlet: Complexes, pair: int, rows: tuple[complex, complex]) -> None:
    north, south = rings_of(source, pair, rows)
    store(inlet, 0, north + south)
    store(inlet, _HALF, north - south)


def quadrature_product(tile_product: str) -> Callable[[Product], None]:
    multiply = TILE_PRODUCTS[tile_product]

    @inline
    def accumulate(sums: Reals, entries: Complexes, staged: Complexes) -> None:
        """Add a quad's share to sums[octet, 16 target pairs, sum or difference, part, c[0:4]]."""
        for octet in range(2):
            for half in range(2):
                value = load(staged, _OCTET * octet + _HALF * half)
                for pairs in range(2):
                    entry, own = entries[2 * pairs + half], advance(sums, 32 * octet + 16 * pairs + 8 * half)
                    multiply(own, entry.real, entry.imag, value.real)
                    multiply(advance(own, 4), entry.real, entry.imag, value.imag)

    @inline
    def store_sums(args: Product, sums: Reals, channel: int, pair: int, m: int) -> None:
        """A lane holds four pairs, 8 apart, of four orders, 8 apart: 2 × 2 from each of 2 × 2 tiles."""
        for column in range(4):
            for row in range(4):
                own = advance(sums, 32 * (column >> 1) + 16 * (row >> 1) + 2 * (row & 1) + (column & 1))
                even, odd = complex(own[0], own[4]), complex(own[8], own[12])
                write_rings(args.target, channel, pair + 8 * row, m + 8 * column, (even + odd, even - odd))

    def kernel(args: Product) -> None:
        """A block owns 128 target pairs and 16 orders of one parity, and a warp 32 of the pairs.

        A thread stages one order of one source pair in each round, in two shared buffers used in turn.
        """
        rest, tile = divide(simt.block(), args.target_tiles)
        rest, order_tile = divide(rest, args.order_tiles)
        channel, first_order = rest >> 1, 2 * ORDERS * order_tile + (rest & 1)
        if first_order > args.target.pairs.limits[TARGET_PAIRS * tile]:
            return
        lane, warp = simt.thread() & 31, simt.thread() >> 5
        strip, odd = 4 * tile + warp, (first_order + spin_of(args.spins, channel)) & 1
        strips_before = odd * 4 * args.target_tiles + strip
        matrix = advance(args.matrices, strips_before * (args.rounds + 1) * _MATRIX_ROUND + lane)
        own_pair, own_order = simt.thread() >> 4, lane & 15
        place = _staged_at(own_pair, own_order)
        inlet, outlet = advance(simt.shared_complexes(), place), advance(simt.shared_complexes(), lane)

        sums, entries, upcoming = local_reals(64), local_complexes(4), local_complexes(8)
        for index in range(64):
            sums[index] = 0.0
        for index in range(8):  # the matrix is loaded a round ahead, and the modes two
            upcoming[index] = load(matrix, _FRAGMENT * index)
        source, m = _source_in_shared_memory(args), first_order + 2 * own_order
        _stage(source, inlet, own_pair, load_rows(source.pairs, source.modes, channel, own_pair, m))
        rows = load_rows(source.pairs, source.modes, channel, SOURCE_PAIRS + own_pair, m)
        for round_number in range(args.rounds):
            buffer, pair = narrow(_STAGED * (round_number & 1)), SOURCE_PAIRS * (round_number + 1) + own_pair
            matrix = advance(matrix, _MATRIX_ROUND)
            simt.barrier()
            for quad in range(2):
                for index in range(4):
                    entries[index] = upcoming[4 * quad + index]
                    upcoming[4 * quad + index] = load(matrix, _MATRIX_QUAD * quad + _FRAGMENT * index)
                accumulate(sums, entries, advance(outlet, buffer + _QUAD * quad))
                if quad == 0:  # the next round's, in the shadow of this one's products
                    _stage(source, advance(inlet, _STAGED - buffer), pair, rows)
                    rows = load_rows(source.pairs, source.modes, channel, pair + SOURCE_PAIRS, m)
        store_sums(args, sums, channel, 32 * strip + (lane >> 2), first_order + 2 * (lane & 3))

    return kernel
