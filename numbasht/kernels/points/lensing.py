"""The kernels that lensing adds to interpolation: where each pixel looks, and how Q and U rotate on the way.

A pixel at n shows the sky at the end of the geodesic that leaves n along the deflection vector, and is as
long as that vector. A field with spin is carried back along the geodesic by parallel transport. That rotates
its components by the spin times the angle between the transported meridian and the one at the far end.
The directions and the transport are always computed in double precision.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbasht._compiler.binding import Memory
from numbasht._compiler.language import (
    Complexes,
    Longs,
    Reals,
    advance,
    as_uint32,
    conj,
    inline,
    load,
    scaled,
    store,
)
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.grids import RingGrid
from numbasht.kernels.arrays import Numbers, read_complex, read_real, write_complex, write_real
from numbasht.kernels.points.common import CHUNK, Angles, PointValues, read_angle
from numbasht.kernels.trigonometry import arctan2, cos_and_sin

_CPU_SEGMENT = 256  # pixels in a loop that a CPU can vectorise


class Deflecting(NamedTuple):
    """The deflection field at a chunk of the pixels, and the buffers for where those pixels look."""

    field: Numbers  # [map, southward or eastward, pixel]
    origin: int  # of the chunk's first southward component
    pixels: int  # in a whole map
    theta: Reals  # [pixel of the chunk]
    phi: Reals
    phase_real: Reals  # of the factor by which the transport multiplies a field of spin 1
    phase_imag: Reals


class DeflectingRings(NamedTuple):
    chunk: Deflecting
    starts: Longs  # [ring + 1], with the rings in the order in which the map holds them
    angles: Reals  # [ring, 4]: cos θ, sin θ, the first pixel's φ, and the step in φ
    first_ring: int
    segment_pixels: int  # the neighbours on a ring that one thread takes


class DeflectingPoints(NamedTuple):
    chunk: Deflecting
    theta: Angles
    phi: Angles


class Transport(NamedTuple):
    source: PointValues
    target: PointValues  # it may be the source
    phase_real: Reals
    phase_imag: Reals
    spin: int
    adjoint: int


class FieldCopy(NamedTuple):
    """The arguments that copy one or two of the caller's fields, times a function of the degree."""

    fields: Numbers  # complex [map, field, coefficient]
    copy: Complexes  # [map, part, coefficient]
    window: Reals  # [degree]
    L: int
    field_count: int
    first_field: int
    given_parts: int  # further parts of the copy are zero
    parts: int


class RingChunk(NamedTuple):
    rings: range
    pixels: range
    longest: int


def ring_tables(grid: RingGrid) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the `starts` and the `angles` of `DeflectingRings`."""
    order = np.argsort(grid.offsets)
    steps = (-2 * np.pi if grid.westward else 2 * np.pi) / grid.lengths
    angles = np.stack([grid.rings.cos, grid.rings.sin, grid.phi0, steps], axis=-1)
    return np.append(grid.offsets[order], grid.size), angles[order]


def ring_chunks(starts: NDArray[np.int64]) -> list[RingChunk]:
    """Split a grid into runs of whole rings, each small enough to be sorted at once."""
    chunks = []
    first = 0
    while first < len(starts) - 1:
        stop = int(np.searchsorted(starts, starts[first] + CHUNK, "right")) - 1
        longest = int(np.diff(starts[first : stop + 1]).max())
        chunks.append(RingChunk(range(first, stop), range(int(starts[first]), int(starts[stop])), longest))
        first = stop
    return chunks


@inline
def _deflect(args: Deflecting, pixel: int, cos_theta: float, sin_theta: float, phi: float) -> None:
    southward = read_real(args.field, args.origin + pixel)
    eastward = read_real(args.field, args.origin + args.pixels + pixel)

    # With α the length of the deflection, these are cos α, sin α / α and (1 - cos α) / α².
    length = math.sqrt(southward * southward + eastward * eastward)
    half_cos, half_sin = cos_and_sin(0.5 * length)
    half_sinc = 0.5 if length < 1e-9 else half_sin / length
    cos_length = 1.0 - 2.0 * half_sin * half_sin
    sinc = 2.0 * half_sinc * half_cos
    versine = 2.0 * half_sinc * half_sinc

    # The axes are rotated about the pole so that the pixel has φ = 0. The geodesic then ends at (x, y, z).
    along_meridian = sinc * southward
    x = cos_length * sin_theta + along_meridian * cos_theta
    y = sinc * eastward
    z = cos_length * cos_theta - along_meridian * sin_theta
    across = math.sqrt(x * x + y * y)
    on_axis = across == 0.0
    args.theta[pixel] = arctan2(across, z)
    args.phi[pixel] = phi + (0.0 if on_axis else arctan2(y, x))

    # Transport the pixel's southward unit vector there, and resolve it along the local south and east.
    still_south = 1.0 - versine * southward * southward
    carried_x = still_south * cos_theta - along_meridian * sin_theta
    carried_y = -versine * southward * eastward
    carried_z = -still_south * sin_theta - along_meridian * cos_theta
    inverse_across = 1.0 / (1.0 if on_axis else across)
    cos_phi = 1.0 if on_axis else x * inverse_across
    sin_phi = y * inverse_across
    to_south = z * (carried_x * cos_phi + carried_y * sin_phi) - across * carried_z
    to_east = carried_y * cos_phi - carried_x * sin_phi
    args.phase_real[pixel] = to_south
    args.phase_imag[pixel] = -to_east


@inline
def deflect_ring_pixels(args: DeflectingRings, segment: int, ring_in_chunk: int, _layer: int) -> None:
    ring = args.first_ring + ring_in_chunk
    start = args.starts[ring] - args.starts[args.first_ring]
    length = args.starts[ring + 1] - args.starts[ring]
    angles = advance(args.angles, 4 * ring)
    cos_theta, sin_theta, first_phi, phi_step = angles[0], angles[1], angles[2], angles[3]
    for position in range(segment * args.segment_pixels, min((segment + 1) * args.segment_pixels, length)):
        phi = first_phi + as_uint32(position) * phi_step
        _deflect(args.chunk, start + position, cos_theta, sin_theta, phi)


def ring_deflection_launch(
    backend: Backend, chunk: Deflecting, starts: Memory, angles: Memory, rings: RingChunk
) -> Launch:
    segment = _CPU_SEGMENT if backend.ordinal is None else 1
    args = DeflectingRings(chunk, starts, angles, rings.rings.start, segment)
    box = -(-rings.longest // segment), len(rings.rings), 1
    return backend.each(deflect_ring_pixels, args, box, double=True, nanoseconds=20.0 * segment)


@inline
def deflect_point(args: DeflectingPoints, point: int, _row: int, _layer: int) -> None:
    cos_theta, sin_theta = cos_and_sin(read_angle(args.theta, point))
    _deflect(args.chunk, point, cos_theta, sin_theta, read_angle(args.phi, point))


@inline
def transport(args: Transport, pixel: int, _row: int, map_index: int) -> None:
    """Multiply Q + iU by the pixel's phase, once for each unit of spin."""
    source = args.source
    at = source.origin + map_index * source.map_stride + pixel
    value = complex(read_real(source.numbers, at), read_real(source.numbers, at + source.part_stride))
    phase = complex(args.phase_real[pixel], args.phase_imag[pixel])
    phase = conj(phase) if args.adjoint else phase
    for _ in range(args.spin):
        value *= phase
    target = args.target
    at = target.origin + map_index * target.map_stride + pixel
    write_real(target.numbers, at, value.real)
    write_real(target.numbers, at + target.part_stride, value.imag)


@inline
def _coefficient_indices(args: FieldCopy, degree: int, order: int, map_index: int) -> tuple[int, int, int]:
    """Return where a coefficient's first part lies in the fields and in the copy, and the size of a part."""
    size = args.L * (args.L + 1) >> 1
    index = (order * (2 * args.L - 1 - order) >> 1) + degree
    return (
        (map_index * args.field_count + args.first_field) * size + index,
        map_index * args.parts * size + index,
        size,
    )


@inline
def take_fields(args: FieldCopy, degree: int, order: int, map_index: int) -> None:
    if degree >= order:
        in_fields, in_copy, size = _coefficient_indices(args, degree, order, map_index)
        for part in range(args.parts):
            value = read_complex(args.fields, in_fields + part * size) if part < args.given_parts else 0j
            store(args.copy, in_copy + part * size, scaled(value, args.window[degree]))


@inline
def add_to_fields(args: FieldCopy, degree: int, order: int, map_index: int) -> None:
    """This is the transpose of `take_fields`."""
    if degree >= order:
        in_fields, in_copy, size = _coefficient_indices(args, degree, order, map_index)
        for part in range(args.given_parts):
            term = scaled(load(args.copy, in_copy + part * size), args.window[degree])
            at = in_fields + part * size
            write_complex(args.fields, at, read_complex(args.fields, at) + term)


@inline
def clear_fields(fields: Numbers, index: int, _row: int, _layer: int) -> None:
    write_complex(fields, index, 0j)
