"""Where HEALPix's pixels lie and how they are numbered, after Górski et al. 2005, ApJ 622, 759.

The rings are counted from 1 in the north to 4 nside - 1 in the south. Those from nside to 3 nside form the
equatorial belt, and have 4 nside pixels each. In the polar caps, the ith ring from the pole has 4 i pixels.
Every conversion here goes by way of a pixel's ring and its position along that ring.

RING order numbers the pixels ring by ring. NESTED order divides the sphere into 12 square faces, in three
rows of four. Within a face it interleaves the bits of two coordinates, x towards the north-east and y
towards the north-west, which start from the face's southern corner.

Longitudes are measured in right angles, from 0 up to 4, because the pattern repeats after each.

The functions have no loops and no integer divisions, so that a CPU can run them on vectors.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numbasht._compiler.language import as_uint32, inline
from numbasht.kernels.trigonometry import arcsin, nearest_integer

_INVERSE_ROOT_6 = 6**-0.5


class Pixelisation(NamedTuple):
    """A resolution and an order of the pixels."""

    nside: int
    nside_log2: int  # only NESTED order uses it, and there nside is a power of 2
    nest: int


def pixelisation(nside: int, nest: bool) -> Pixelisation:
    return Pixelisation(nside, nside.bit_length() - 1, nest)


@inline
def pixels_per_quadrant(nside: int, ring: int) -> int:
    """Return a quarter of the ring's length."""
    return min(ring, 4 * nside - ring, nside)


@inline
def half_step_shift(nside: int, ring: int) -> int:
    """Return 1 if the ring's first pixel is centred half a step east of φ = 0, and 0 if it is on it."""
    in_belt = (nside <= ring) & (ring <= 3 * nside)
    return 1 - ((ring - nside) & 1) if in_belt else 1


@inline
def _pixels_before(nside: int, ring: int) -> int:
    # Count the pixels between the ring and its nearer pole. In the south the ring's own are among them.
    is_north = ring <= 2 * nside
    rings_between = ring - 1 if is_north else 4 * nside - ring
    cap_rings = min(rings_between, nside)
    between = 2 * (as_uint32(cap_rings) * as_uint32(2 * rings_between - cap_rings + 1))
    return between if is_north else 12 * nside * nside - between


@inline
def _locate_in_ring_order(nside: int, index: int) -> tuple[int, int]:
    # Solve the count of `_pixels_before` for the ring. Rounding can put the estimate one ring off.
    from_end = 12 * nside * nside - 1 - index
    between = float(min(index, from_end))
    in_cap = 0.5 + math.sqrt(0.25 + 0.5 * between)
    in_belt = between * (0.25 / nside) + 0.5 * (nside + 1)
    from_pole = as_uint32(int(in_cap if in_cap < nside else in_belt))
    ring = from_pole if index <= from_end else 4 * nside - from_pole

    position = index - _pixels_before(nside, ring)
    length = 4 * pixels_per_quadrant(nside, ring)
    if position < 0:
        return ring - 1, position + 4 * pixels_per_quadrant(nside, ring - 1)
    return (ring + 1, position - length) if position >= length else (ring, position)


@inline
def _gather_even_bits(bits: int) -> int:
    """Pack bits 0, 2, 4, … together. Each line closes the gaps between runs twice as long as the last."""
    bits &= 0x5555555555555555
    bits = (bits | (bits >> 1)) & 0x3333333333333333
    bits = (bits | (bits >> 2)) & 0x0F0F0F0F0F0F0F0F
    bits = (bits | (bits >> 4)) & 0x00FF00FF00FF00FF
    bits = (bits | (bits >> 8)) & 0x0000FFFF0000FFFF
    return (bits | (bits >> 16)) & 0xFFFFFFFF


@inline
def _spread_to_even_bits(bits: int) -> int:
    """Undo `_gather_even_bits`."""
    bits = (bits | (bits << 16)) & 0x0000FFFF0000FFFF
    bits = (bits | (bits << 8)) & 0x00FF00FF00FF00FF
    bits = (bits | (bits << 4)) & 0x0F0F0F0F0F0F0F0F
    bits = (bits | (bits << 2)) & 0x3333333333333333
    return (bits | (bits << 1)) & 0x5555555555555555


@inline
def _locate_in_face(nside: int, face: int, within_face: int) -> tuple[int, int]:
    x = _gather_even_bits(within_face)
    y = _gather_even_bits(within_face >> 1)
    face_row = face >> 2  # northern, equatorial or southern
    face_longitude = 2 * (face & 3) + (face_row != 1)  # in units of 45°
    ring = as_uint32(face_row + 2) * as_uint32(nside) - 1 - x - y
    quarter = pixels_per_quadrant(nside, ring)
    half_steps = (
        as_uint32(face_longitude) * as_uint32(quarter) + x - y
    )  # from φ = 0; negative in the western half of face 4
    return ring, (half_steps >> 1) + (4 * quarter if half_steps < 0 else 0)


@inline
def _nested_index(pixels: Pixelisation, ring: int, position: int) -> int:
    """Undo `_locate_in_face`."""
    nside = pixels.nside
    quarter = pixels_per_quadrant(nside, ring)
    half_steps = 2 * position + half_step_shift(nside, ring)
    if quarter < nside:
        face_row = 0 if ring < nside else 2
        face_longitude = 1 + 2 * (
            (position >= quarter) + (position >= 2 * quarter) + (position >= 3 * quarter)
        )
    else:
        # The faces' edges cross the belt as two families of diagonals. Count those that lie to the west.
        falling_edges = (half_steps - ring + 3 * nside - 1) >> (pixels.nside_log2 + 1)
        rising_edges = (half_steps + ring - nside - 1) >> (pixels.nside_log2 + 1)
        face_row = 1 + rising_edges - falling_edges
        face_longitude = rising_edges + falling_edges
    x_plus_y = ((face_row + 2) << pixels.nside_log2) - 1 - ring
    x_minus_y = half_steps - as_uint32(face_longitude) * as_uint32(quarter)
    x_bits = _spread_to_even_bits((x_plus_y + x_minus_y) >> 1)
    y_bits = _spread_to_even_bits((x_plus_y - x_minus_y) >> 1)
    face = 4 * face_row + ((face_longitude >> 1) & 3)
    return (face << (2 * pixels.nside_log2)) + x_bits + 2 * y_bits


@inline
def ring_index(nside: int, face: int, within_face: int) -> int:
    """Return the index in RING order of the pixel that has this NESTED index within this face."""
    ring, position = _locate_in_face(nside, face, within_face)
    return _pixels_before(nside, ring) + position


@inline
def locate_pixel(pixels: Pixelisation, index: int) -> tuple[int, int]:
    """Return a pixel's ring, and its position along the ring."""
    if pixels.nest:
        face = index >> (2 * pixels.nside_log2)
        return _locate_in_face(pixels.nside, face, index & (pixels.nside * pixels.nside - 1))
    return _locate_in_ring_order(pixels.nside, index)


@inline
def index_of_pixel(pixels: Pixelisation, ring: int, position: int) -> int:
    """Undo `locate_pixel`."""
    if pixels.nest:
        return _nested_index(pixels, ring, position)
    return _pixels_before(pixels.nside, ring) + position


@inline
def ring_cos_and_sin(nside: int, ring: int) -> tuple[float, float]:
    """Return cos θ and sin θ of a ring. Rings 0 and 4 nside stand for the poles."""
    from_pole = float(as_uint32(min(ring, 4 * nside - ring)))
    in_cap = from_pole < nside
    # In a cap this is 1 - |cos θ|, and in the belt it is |cos θ|. Neither form suffers from cancellation.
    ratio = (from_pole * from_pole if in_cap else 4.0 * nside - 2.0 * from_pole) / (
        3.0 * nside * nside if in_cap else 3.0 * nside
    )
    height = 1.0 - ratio if in_cap else ratio
    depth = ratio if in_cap else 1.0 - ratio
    return (height if ring <= 2 * nside else -height), math.sqrt(depth * (1.0 + height))


@inline
def ring_colatitude(nside: int, ring: int) -> float:
    from_pole = float(as_uint32(min(ring, 4 * nside - ring)))
    in_cap = from_pole < nside
    # This is half the angle from the pole in a cap, and the angle from the equator in the belt.
    angle = arcsin(
        from_pole * (_INVERSE_ROOT_6 / nside) if in_cap else (2.0 * nside - from_pole) * (2 / 3 / nside)
    )
    northern = 2.0 * angle if in_cap else math.pi / 2 - angle
    return northern if ring <= 2 * nside else math.pi - northern


@inline
def pixel_phi(nside: int, ring: int, position: int) -> float:
    """Return the longitude of a pixel's centre, in radians."""
    half_steps = 2 * position + half_step_shift(nside, ring)
    return float(as_uint32(half_steps)) / float(as_uint32(pixels_per_quadrant(nside, ring))) * (math.pi / 4)


@inline
def longitude_of(phi: float) -> float:
    """Convert any finite φ from radians to right angles, from 0 up to but not including 4."""
    longitude = phi * (2 / math.pi)
    longitude -= 4.0 * nearest_integer(0.25 * longitude)
    longitude += 4.0 if longitude < 0.0 else 0.0
    return longitude if (longitude >= 0.0) & (longitude < 4.0) else 0.0


@inline
def rings_from_pole(nside: int, cos: float, sin: float) -> float:
    """Return nside √(3 (1 - |cos θ|)), which in a cap is i on the ith ring from the pole."""
    return nside * abs(sin) * math.sqrt(3.0 / (1.0 + abs(cos)))


@inline
def locate_direction(nside: int, cos: float, sin: float, longitude: float) -> tuple[int, int]:
    """Return the ring and the position of the pixel that contains a direction.

    The pixels' edges are two families of curves, one rising and one falling towards the east. The numbers
    of those that lie to the west of the direction identify its pixel.
    """
    in_belt = abs(cos) <= 2 / 3
    eastward = nside * (0.5 + longitude)
    northward = nside * cos * 0.75

    # In a cap the curves start afresh at both sides of each quadrant.
    quadrant = int(longitude)
    fraction = longitude - quadrant
    distance = rings_from_pole(nside, cos, sin)
    first_count = int(eastward + northward if in_belt else fraction * distance)
    second_count = int(eastward - northward if in_belt else (1.0 - fraction) * distance)

    if in_belt:
        position = (first_count + second_count + 1 - nside) >> 1
        return 2 * nside + second_count - first_count, position - (4 * nside if position >= 4 * nside else 0)
    from_pole = min(first_count + second_count + 1, nside)
    ring = from_pole if cos > 0.0 else 4 * nside - from_pole
    return ring, quadrant * from_pole + min(first_count, from_pole - 1)
