"""HEALPix's bilinear interpolation of a map at any directions, and its transpose.

A direction's value comes from four pixels: the two on either side of it on the ring above, and the two on the
ring below. Beyond the outermost ring, the pole stands in for a ring, with the mean of its four neighbours.

The transpose adds many terms to one pixel. Atomic additions would do that in a different order on each run,
so the terms are sorted by pixel, and each pixel's are added in the order of the points.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from numbasht._compiler.binding import Kernel
from numbasht._compiler.language import Longs, Reals, divide, inline, local_reals
from numbasht._devices.base import Backend, Launch
from numbasht._devices.cpu.teams import Tasks
from numbasht.kernels.arrays import Numbers, Operand, read_real, write_real
from numbasht.kernels.healpix.geometry import (
    Pixelisation,
    half_step_shift,
    index_of_pixel,
    longitude_of,
    pixels_per_quadrant,
    ring_colatitude,
    rings_from_pole,
)
from numbasht.kernels.points.sorting import RadixSort
from numbasht.kernels.trigonometry import cos_and_sin, nearest_integer

# In the transpose, a term's sort key holds its pixel above these bits, and its own number within them.
_TERM_BITS = 24
_CHUNK_POINTS = (1 << _TERM_BITS) // 4
_MAPS_PER_STENCIL = 8  # a thread uses its stencil for this many maps, if they share their points
_STENCIL_NANOSECONDS = 60.0  # roughly, on one CPU thread
_RUN_POINTS = 512  # in a task on a CPU
_RUN_TERMS = 4 * _RUN_POINTS
_BLOCK_TERMS = 1024  # no thread adds more terms than this one after the other

# A direction this close to a ring, or to a pixel's meridian, counts as on it. So the stencil of a pixel's
# centre always starts with that pixel.
_ROUNDING = 2e-15


class Stencil(NamedTuple):
    """A direction's four pixels and their weights, in healpy's order."""

    pixels: tuple[int, int, int, int]
    weights: tuple[float, float, float, float]


class Sampling(NamedTuple):
    """The arguments of the interpolation and of its transpose."""

    pixels: Pixelisation
    maps: Numbers  # [map, pixel]
    values: Numbers  # [map, point]
    theta: Operand
    phi: Operand
    size: int  # the number of points
    map_count: int
    theta_derivatives: int
    phi_derivatives: int


class SortedTerms(NamedTuple):
    """The transpose's terms for a chunk of the points, which has four terms for each point."""

    sampling: Sampling
    keys: Longs  # [term]
    weights: Reals  # [term], in the order of the points
    block_sums: Reals  # [map, block]: the sum of the terms for the block's first pixel
    first_point: int
    first_map: int
    terms: int
    blocks: int


@inline
def _linear_weights(fraction: float, slope: float, derivatives: int) -> tuple[float, float]:
    """Return the weights of an interval's two ends, or their derivatives, given the fraction's `slope`."""
    if derivatives == 0:
        fraction = min(max(fraction, 0.0), 1.0)
        return 1.0 - fraction, fraction
    return (-slope, slope) if derivatives == 1 else (0.0, 0.0)


@inline
def _along_ring(
    pixels: Pixelisation, ring: int, longitude: float, derivatives: int
) -> tuple[int, int, float, float]:
    """Return the ring's pixels to the west and to the east of a longitude, and their weights.

    For a pole they are the two pixels of the nearest ring that lie on the far side.
    """
    nside = pixels.nside
    is_pole = (ring == 0) | (ring == 4 * nside)
    ring = min(max(ring, 1), 4 * nside - 1)
    quarter = pixels_per_quadrant(nside, ring)
    length = 4 * quarter

    steps = longitude * quarter - 0.5 * half_step_shift(nside, ring)
    west = int(steps + _ROUNDING * quarter) if steps >= -_ROUNDING * quarter else -1
    west_weight, east_weight = _linear_weights(steps - west, quarter * (2 / math.pi), derivatives)
    west += 2 if is_pole else 0
    west += length if west < 0 else -length if west >= length else 0
    east = 0 if west == length - 1 else west + 1
    return index_of_pixel(pixels, ring, west), index_of_pixel(pixels, ring, east), west_weight, east_weight


@inline
def find_stencil(
    pixels: Pixelisation, theta: float, phi: float, theta_derivatives: int, phi_derivatives: int
) -> Stencil:
    """Return the stencil of a direction. Angles that are not finite get valid pixels, and NaN for weights."""
    nside = pixels.nside
    if not ((abs(theta) < math.inf) & (abs(phi) < math.inf)):
        return Stencil((0, 0, 0, 0), (math.nan, math.nan, math.nan, math.nan))

    # As in healpy, a colatitude may run on past a pole, and down the opposite meridian.
    theta -= (2 * math.pi) * nearest_integer(theta / (2 * math.pi))
    theta_sign = -1.0 if theta < 0.0 else 1.0
    longitude = longitude_of(phi + math.pi if theta < 0.0 else phi)
    theta = min(abs(theta), math.pi)

    cos, sin = cos_and_sin(theta)
    if abs(cos) <= 2 / 3:
        above = int(nside * (2.0 - 1.5 * cos + _ROUNDING))
    elif cos > 0.0:
        above = int(rings_from_pole(nside, cos, sin) + _ROUNDING * nside)
    else:
        above = 4 * nside - 1 - int(rings_from_pole(nside, cos, sin) - _ROUNDING * nside)
    theta_above = ring_colatitude(nside, above)
    spacing = ring_colatitude(nside, above + 1) - theta_above
    upper, lower = _linear_weights((theta - theta_above) / spacing, theta_sign / spacing, theta_derivatives)

    first, second, first_weight, second_weight = _along_ring(pixels, above, longitude, phi_derivatives)
    third, fourth, third_weight, fourth_weight = _along_ring(pixels, above + 1, longitude, phi_derivatives)
    from_pole_to_all = 0.0
    if above == 0:
        from_pole_to_all = 0.25 * upper if phi_derivatives == 0 else 0.0
        upper = 0.0
    elif above == 4 * nside - 1:
        from_pole_to_all = 0.25 * lower if phi_derivatives == 0 else 0.0
        lower = 0.0
    weights = (
        upper * first_weight + from_pole_to_all,
        upper * second_weight + from_pole_to_all,
        lower * third_weight + from_pole_to_all,
        lower * fourth_weight + from_pole_to_all,
    )
    return Stencil((first, second, third, fourth), weights)


@inline
def _stencil_of_point(args: Sampling, point: int, map_index: int) -> Stencil:
    theta = read_real(args.theta.numbers, map_index * args.theta.stride + point)
    phi = read_real(args.phi.numbers, map_index * args.phi.stride + point)
    return find_stencil(args.pixels, theta, phi, args.theta_derivatives, args.phi_derivatives)


@inline
def _map_start(args: Sampling, map_index: int) -> int:
    return map_index * 12 * args.pixels.nside * args.pixels.nside


@inline
def _maps_per_stencil(args: Sampling) -> int:
    return 1 if args.theta.stride or args.phi.stride else _MAPS_PER_STENCIL


@inline
def _apply_stencil(args: Sampling, stencil: Stencil, point: int, first_map: int) -> None:
    for map_index in range(first_map, min(first_map + _maps_per_stencil(args), args.map_count)):
        start = _map_start(args, map_index)
        total = 0.0
        for corner in range(4):
            total += stencil.weights[corner] * read_real(args.maps, start + stencil.pixels[corner])
        write_real(args.values, map_index * args.size + point, total)


@inline
def interpolate_maps(args: Sampling, point: int, _row: int, group: int) -> None:
    first_map = group * _maps_per_stencil(args)
    _apply_stencil(args, _stencil_of_point(args, point, first_map), point, first_map)


def cpu_interpolation() -> Callable[[Sampling, int, int], None]:
    """Return a CPU kernel that finds a run of stencils before it reads any of their pixels.

    Scattered points of a large map all miss the cache, and this way they wait for memory together.
    """

    def task(args: Sampling, number: int, _thread: int) -> None:
        group, run = divide(number, (args.size + _RUN_POINTS - 1) // _RUN_POINTS)
        first_map = group * _maps_per_stencil(args)
        first_point = run * _RUN_POINTS
        count = min(_RUN_POINTS, args.size - first_point)
        pixels = local_reals(_RUN_TERMS)  # A float holds any index of a map that fits in memory.
        weights = local_reals(_RUN_TERMS)
        for index in range(count):
            stencil = _stencil_of_point(args, first_point + index, first_map)
            for corner in range(4):
                pixels[4 * index + corner] = stencil.pixels[corner]
                weights[4 * index + corner] = stencil.weights[corner]
        for index in range(count):
            at = 4 * index
            stencil = Stencil(
                (int(pixels[at]), int(pixels[at + 1]), int(pixels[at + 2]), int(pixels[at + 3])),
                (weights[at], weights[at + 1], weights[at + 2], weights[at + 3]),
            )
            _apply_stencil(args, stencil, first_point + index, first_map)

    return task


@inline
def clear_map(args: Sampling, pixel: int, _row: int, map_index: int) -> None:
    write_real(args.maps, _map_start(args, map_index) + pixel, 0.0)


@inline
def list_terms(args: SortedTerms, point: int, _row: int, _layer: int) -> None:
    stencil = _stencil_of_point(args.sampling, args.first_point + point, args.first_map)
    for corner in range(4):
        term = 4 * point + corner
        args.keys[term] = (stencil.pixels[corner] << _TERM_BITS) + term
        args.weights[term] = stencil.weights[corner]


@inline
def _sum_within_block(args: SortedTerms, first: int, map_index: int) -> float:
    """Add the sorted terms from `first` on, until the pixel changes or the block ends."""
    pixel = args.keys[first] >> _TERM_BITS
    first_value = (args.first_map + map_index) * args.sampling.size + args.first_point
    total = 0.0
    for rank in range(first, min((first | (_BLOCK_TERMS - 1)) + 1, args.terms)):
        key = args.keys[rank]
        if key >> _TERM_BITS != pixel:
            break
        term = key & ((1 << _TERM_BITS) - 1)
        total += args.weights[term] * read_real(args.sampling.values, first_value + (term >> 2))
    return total


@inline
def sum_block_start(args: SortedTerms, block: int, _row: int, map_index: int) -> None:
    args.block_sums[map_index * args.blocks + block] = _sum_within_block(
        args, block * _BLOCK_TERMS, map_index
    )


@inline
def add_to_pixel(args: SortedTerms, rank: int, _row: int, map_index: int) -> None:
    """The thread of a pixel's first term adds them all, with one sum for each further block."""
    pixel = args.keys[rank] >> _TERM_BITS
    if rank > 0 and args.keys[rank - 1] >> _TERM_BITS == pixel:
        return
    total = _sum_within_block(args, rank, map_index)
    block = rank // _BLOCK_TERMS + 1
    while block < args.blocks and args.keys[block * _BLOCK_TERMS] >> _TERM_BITS == pixel:
        total += args.block_sums[map_index * args.blocks + block]
        block += 1
    at = _map_start(args.sampling, args.first_map + map_index) + pixel
    write_real(args.sampling.maps, at, read_real(args.sampling.maps, at) + total)


def interpolation_launch(backend: Backend, args: Sampling) -> Launch:
    groups = -(-args.map_count // _maps_per_stencil(args))
    if backend.ordinal is not None:
        return backend.each(interpolate_maps, args, (args.size, 1, groups))
    tasks = groups * -(-args.size // _RUN_POINTS)
    return Tasks(Kernel(cpu_interpolation), args, tasks, _STENCIL_NANOSECONDS * args.size * groups)


def _sort_by_pixel(backend: Backend, nside: int) -> RadixSort:
    return RadixSort(backend, [(_TERM_BITS, 12 * nside**2)])


def transpose_buffer_bytes(backend: Backend, nside: int, points: int, maps: int) -> dict[str, int]:
    terms = 4 * min(points, _CHUNK_POINTS)
    return {
        "keys": 8 * terms,
        "spare keys": 8 * terms,
        "digit counts": _sort_by_pixel(backend, nside).count_bytes(terms),
        "weights": 8 * terms,
        "block sums": 8 * maps * -(-terms // _BLOCK_TERMS),
    }


def transpose_launches(backend: Backend, args: Sampling) -> list[Launch]:
    """Return the launches that spread `args.values` onto `args.maps`."""
    nside = args.pixels.nside
    maps = args.map_count
    sizes = transpose_buffer_bytes(backend, nside, args.size, maps)
    keys, spare, counts, weights, block_sums = (backend.workspace(*item) for item in sizes.items())
    sort = _sort_by_pixel(backend, nside)
    maps_per_sort = 1 if args.theta.stride or args.phi.stride else maps

    launches = [backend.each(clear_map, args, (12 * nside**2, 1, maps))]
    for first_map in range(0, maps, maps_per_sort):
        for first_point in range(0, args.size, _CHUNK_POINTS):
            points = min(_CHUNK_POINTS, args.size - first_point)
            terms = 4 * points
            blocks = -(-terms // _BLOCK_TERMS)
            chunk = SortedTerms(args, keys, weights, block_sums, first_point, first_map, terms, blocks)
            launches += [
                backend.each(list_terms, chunk._replace(keys=sort.input_buffer(keys, spare)), (points, 1, 1)),
                *sort.launches(keys, spare, counts, terms),
                backend.each(sum_block_start, chunk, (blocks, 1, maps_per_sort), slow=True),
                backend.each(add_to_pixel, chunk, (terms, 1, maps_per_sort)),
            ]
    return launches
