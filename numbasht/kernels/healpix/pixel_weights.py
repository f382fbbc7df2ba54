"""Multiply HEALPix maps by weights that have the grid's symmetry.

The grid is unchanged by a rotation of 90°, and by reflection in the equator or in φ = 0. Pixels that these
exchange form an *orbit*. Orbits go ring by ring to the equator, and within a ring from φ = 0 to 45°.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import divide, inline
from numbasht.kernels.arithmetic import integer_root
from numbasht.kernels.arrays import Numbers, Operand, read_real, seen_part, write_real
from numbasht.kernels.healpix.geometry import ring_index


class Weighting(NamedTuple):
    source: Numbers
    weights: Operand  # [orbit]: what each factor exceeds 1 by
    target: Numbers
    nside: int
    nest: int


@inline
def first_orbit(nside: int, ring: int) -> int:
    """Return the number of the first orbit on a northern ring. Rings count from 1.

    Cap ring i has ⌈i / 2⌉ orbits. The belt's rings alternate between ⌈nside / 2⌉ and ⌊nside / 2⌋ + 1.
    """
    in_cap, in_belt = min(ring, nside), max(ring - nside, 0)
    return (in_cap * in_cap >> 2) + (in_belt * (nside + 1) >> 1)


@inline
def orbit_of(nside: int, pixel: int) -> int:
    """Return the orbit of a pixel in RING order."""
    cap = 2 * nside * (nside - 1)
    from_pole = min(pixel, 12 * nside * nside - 1 - pixel)
    if from_pole < cap:
        ring = (1 + integer_root(1 + 2 * from_pole)) >> 1
        place = divide(from_pole - 2 * ring * (ring - 1), ring)[1]
        return first_orbit(nside, ring) + min(place, ring - 1 - place)
    quadrant, place = divide(pixel - cap, nside)
    row = min(quadrant >> 2, 2 * nside - (quadrant >> 2))  # Odd rows have a pixel at φ = 0.
    return first_orbit(nside, nside + row) + min(place, nside - 1 + (row & 1) - place)


@inline
def weigh(args: Weighting, index: int, _row: int, map_index: int) -> None:
    nside = args.nside
    weights = args.weights
    pixel = index
    if args.nest:
        face, within = divide(index, nside * nside)
        pixel = ring_index(nside, face, within)
    at = map_index * 12 * nside * nside + index
    excess = read_real(weights.numbers, map_index * weights.stride + orbit_of(nside, pixel))
    write_real(args.target, at, seen_part(read_real(args.source, at)) * (1.0 + excess))
