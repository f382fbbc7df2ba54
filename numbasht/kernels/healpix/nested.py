"""Copy HEALPix maps between NESTED and RING order."""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import divide, inline
from numbasht.kernels.arrays import Numbers, read_real, write_real


class Reordering(NamedTuple):
    source: Numbers
    target: Numbers
    nside_log2: int
    parts: int  # real numbers in a pixel
    to_ring: int


@inline
def _even_bits(bits: int) -> int:
    """Bits 0, 2, 4, … packed together. Each line closes the gaps between runs twice as long as the last."""
    bits &= 0x55555555
    bits = (bits | (bits >> 1)) & 0x33333333
    bits = (bits | (bits >> 2)) & 0x0F0F0F0F
    bits = (bits | (bits >> 4)) & 0x00FF00FF
    return (bits | (bits >> 8)) & 0xFFFF


@inline
def ring_index(nside: int, face: int, within: int) -> int:
    """Of a face's pixel, whose coordinates from the face's southern corner are `within`'s alternate bits."""
    x, y = _even_bits(within), _even_bits(within >> 1)
    storey = face >> 2  # northern, equatorial or southern
    ring = (storey + 2) * nside - 1 - x - y  # counted from 1 in the north
    quarter = min(ring, 4 * nside - ring, nside)  # of the ring's length
    # The pixels before the ring: cap rings hold 4, 8, 12, …, and those of the belt 4 nside each.
    if ring < nside:
        before = 2 * ring * (ring - 1)
    elif ring <= 3 * nside:
        before = 2 * nside * (2 * ring - nside - 1)
    else:
        before = 12 * nside * nside - 2 * quarter * (quarter + 1)
    centre = 2 * (face & 3) + (storey != 1)  # the face's longitude, in units of 45°
    half_steps = centre * quarter + x - y  # from φ = 0; negative in the western half of face 4
    return before + (half_steps >> 1) + (4 * quarter if half_steps < 0 else 0)


@inline
def reorder(args: Reordering, within: int, _row: int, layer: int) -> None:
    nside, (map_index, face) = 1 << args.nside_log2, divide(layer, 12)
    origin = map_index * 12 * nside * nside
    nested, ring = origin + face * nside * nside + within, origin + ring_index(nside, face, within)
    source, target = (nested, ring) if args.to_ring else (ring, nested)
    for part in range(args.parts):
        write_real(
            args.target, target * args.parts + part, read_real(args.source, source * args.parts + part)
        )
