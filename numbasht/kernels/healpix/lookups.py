"""Kernels that convert arrays of directions or pixel indices, one entry at a time.

An invalid entry gives -1 for an index and NaN for any other result. Short arrays on the host go through the
same functions uncompiled, so no path here may divide by zero or convert a NaN to an integer.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numbasht._compiler.binding import Kernel
from numbasht._compiler.language import Ints, Longs, divide, inline, interleaved
from numbasht._devices.base import Backend, Launch
from numbasht._devices.cpu.teams import Tasks
from numbasht.kernels.arrays import Numbers, read_real, write_real
from numbasht.kernels.healpix.bilinear import find_stencil
from numbasht.kernels.healpix.geometry import (
    Pixelisation,
    index_of_pixel,
    locate_direction,
    locate_pixel,
    longitude_of,
    pixel_phi,
    pixelisation,
    ring_colatitude,
    ring_cos_and_sin,
)
from numbasht.kernels.trigonometry import arctan2, cos_and_sin

LARGEST_THETA = math.pi + 1e-5  # healpy's allowance for rounding
_TASK_ENTRIES = 4096
_ENTRY_NANOSECONDS = 10.0  # roughly, on one CPU thread


class LookupArray(NamedTuple):
    """An array of real numbers or of indices. Where the numbers are single, the indices have 32 bits."""

    numbers: Numbers
    longs: Longs
    ints: Ints
    stride: int  # from one item of a batch to the next, or 0 if they share the array


class LookupArguments(NamedTuple):
    pixels: Pixelisation
    first: LookupArray
    second: LookupArray  # a function with fewer arguments never reads this one or the next
    third: LookupArray
    results: LookupArray  # [item, result, entry]
    size: int  # the number of entries
    lonlat: int  # 1 if the angles are longitude and latitude in degrees


@inline
def _read_number(array: LookupArray, entry: int, item: int) -> float:
    return read_real(array.numbers, item * array.stride + entry)


@inline
def _read_pixel(args: LookupArguments, entry: int, item: int) -> int:
    """Return the first argument's index, or -1 if there is no such pixel."""
    at = item * args.first.stride + entry
    index = int(args.first.ints[at]) if args.first.numbers.single else args.first.longs[at]
    return index if (index >= 0) & (index < 12 * args.pixels.nside * args.pixels.nside) else -1


@inline
def _read_angles(args: LookupArguments, entry: int, item: int) -> tuple[float, float]:
    """Return θ and φ in radians."""
    first = _read_number(args.first, entry, item)
    second = _read_number(args.second, entry, item)
    if not args.lonlat:
        return first, second
    # A GPU fuses the product into the difference, which would put the north pole just below θ = 0.
    theta = 0.0 if second == 90.0 else math.pi / 2 - second * (math.pi / 180)
    return theta, first * (math.pi / 180)


@inline
def _write_number(args: LookupArguments, result: int, entry: int, item: int, value: float) -> None:
    write_real(args.results.numbers, item * args.results.stride + result * args.size + entry, value)


@inline
def _write_index(args: LookupArguments, result: int, entry: int, item: int, index: int) -> None:
    at = item * args.results.stride + result * args.size + entry
    if args.results.numbers.single:
        args.results.ints[at] = index
    else:
        args.results.longs[at] = index


@inline
def angles_to_pixel(args: LookupArguments, entry: int, _row: int, item: int) -> None:
    theta, phi = _read_angles(args, entry, item)
    index = -1
    if (theta >= 0.0) & (theta <= LARGEST_THETA) & (abs(phi) < math.inf):
        cos, sin = cos_and_sin(theta)
        ring, position = locate_direction(args.pixels.nside, cos, sin, longitude_of(phi))
        index = index_of_pixel(args.pixels, ring, position)
    _write_index(args, 0, entry, item, index)


@inline
def vector_to_pixel(args: LookupArguments, entry: int, _row: int, item: int) -> None:
    x = _read_number(args.first, entry, item)
    y = _read_number(args.second, entry, item)
    z = _read_number(args.third, entry, item)
    size = abs(x) + abs(y) + abs(z)
    index = -1
    if (size > 0.0) & (size < math.inf):
        # A power of 2 keeps the squares within range, and changes no digit.
        scale = 2.0**-600 if size > 1e100 else 2.0**600 if size < 1e-100 else 1.0
        x, y, z = scale * x, scale * y, scale * z
        across_squared = x * x + y * y
        inverse_length = 1.0 / math.sqrt(across_squared + z * z)
        cos = z * inverse_length
        sin = math.sqrt(across_squared) * inverse_length
        ring, position = locate_direction(args.pixels.nside, cos, sin, longitude_of(arctan2(y, x)))
        index = index_of_pixel(args.pixels, ring, position)
    _write_index(args, 0, entry, item, index)


@inline
def pixel_to_angles(args: LookupArguments, entry: int, _row: int, item: int) -> None:
    index = _read_pixel(args, entry, item)
    first = second = math.nan
    if index >= 0:
        ring, position = locate_pixel(args.pixels, index)
        theta = ring_colatitude(args.pixels.nside, ring)
        phi = pixel_phi(args.pixels.nside, ring, position)
        first = phi * (180 / math.pi) if args.lonlat else theta
        second = 90.0 - theta * (180 / math.pi) if args.lonlat else phi
    _write_number(args, 0, entry, item, first)
    _write_number(args, 1, entry, item, second)


@inline
def _pixel_centre(pixels: Pixelisation, index: int) -> tuple[float, float, float, float]:
    """Return cos θ, sin θ, cos φ and sin φ."""
    ring, position = locate_pixel(pixels, index)
    cos_theta, sin_theta = ring_cos_and_sin(pixels.nside, ring)
    cos_phi, sin_phi = cos_and_sin(pixel_phi(pixels.nside, ring, position))
    return cos_theta, sin_theta, cos_phi, sin_phi


@inline
def pixel_to_vector(args: LookupArguments, entry: int, _row: int, item: int) -> None:
    index = _read_pixel(args, entry, item)
    x = y = z = math.nan
    if index >= 0:
        z, sin_theta, cos_phi, sin_phi = _pixel_centre(args.pixels, index)
        x = sin_theta * cos_phi
        y = sin_theta * sin_phi
    _write_number(args, 0, entry, item, x)
    _write_number(args, 1, entry, item, y)
    _write_number(args, 2, entry, item, z)


@inline
def pixel_to_other_order(args: LookupArguments, entry: int, _row: int, item: int) -> None:
    pixels = args.pixels
    index = _read_pixel(args, entry, item)
    if index >= 0:
        ring, position = locate_pixel(pixels, index)
        index = index_of_pixel(Pixelisation(pixels.nside, pixels.nside_log2, 1 - pixels.nest), ring, position)
    _write_index(args, 0, entry, item, index)


@inline
def angles_to_stencil(args: LookupArguments, entry: int, _row: int, item: int) -> None:
    theta, phi = _read_angles(args, entry, item)
    stencil = find_stencil(args.pixels, theta, phi, 0, 0)
    for corner in range(4):
        weight = stencil.weights[corner]
        _write_index(args, corner, entry, item, -1 if math.isnan(weight) else stencil.pixels[corner])
        _write_number(args, 4 + corner, entry, item, weight)


@inline
def _rotated(args: LookupArguments, item: int, x: float, y: float, z: float) -> tuple[float, float, float]:
    """Multiply a vector by the first argument, which is a 3 × 3 matrix."""
    matrix = args.first
    return (
        _read_number(matrix, 0, item) * x
        + _read_number(matrix, 1, item) * y
        + _read_number(matrix, 2, item) * z,
        _read_number(matrix, 3, item) * x
        + _read_number(matrix, 4, item) * y
        + _read_number(matrix, 5, item) * z,
        _read_number(matrix, 6, item) * x
        + _read_number(matrix, 7, item) * y
        + _read_number(matrix, 8, item) * z,
    )


@inline
def rotate_pixel(args: LookupArguments, entry: int, _row: int, item: int) -> None:
    """Write θ and φ of the pixel `entry` once it is rotated, and cos 2ψ and sin 2ψ.

    ψ is the angle from the new meridian to the rotated one, from the south towards the east.
    """
    cos_theta, sin_theta, cos_phi, sin_phi = _pixel_centre(args.pixels, entry)
    x, y, z = _rotated(args, item, sin_theta * cos_phi, sin_theta * sin_phi, cos_theta)
    south_x, south_y, south_z = _rotated(args, item, cos_theta * cos_phi, cos_theta * sin_phi, -sin_theta)
    across = math.sqrt(x * x + y * y)
    new_cos_phi = x / across if across > 0.0 else 1.0
    new_sin_phi = y / across if across > 0.0 else 0.0
    cos_psi = z * (south_x * new_cos_phi + south_y * new_sin_phi) - across * south_z
    sin_psi = south_y * new_cos_phi - south_x * new_sin_phi
    _write_number(args, 0, entry, item, arctan2(across, z))
    _write_number(args, 1, entry, item, arctan2(y, x))
    _write_number(args, 2, entry, item, (cos_psi - sin_psi) * (cos_psi + sin_psi))
    _write_number(args, 3, entry, item, 2.0 * cos_psi * sin_psi)


class PixelFunction(NamedTuple):
    kernel: Callable[..., None]
    arguments: tuple[str, ...]  # "ipix" holds indices, and the others real numbers
    index_results: int  # these come first
    number_results: int


# Saved graphs hold these names.
PIXEL_FUNCTIONS = {
    "ang2pix": PixelFunction(angles_to_pixel, ("theta", "phi"), 1, 0),
    "vec2pix": PixelFunction(vector_to_pixel, ("x", "y", "z"), 1, 0),
    "pix2ang": PixelFunction(pixel_to_angles, ("ipix",), 0, 2),
    "pix2vec": PixelFunction(pixel_to_vector, ("ipix",), 0, 3),
    "other_order": PixelFunction(pixel_to_other_order, ("ipix",), 1, 0),
    "interp_weights": PixelFunction(angles_to_stencil, ("theta", "phi"), 4, 4),
    "rotated_pixels": PixelFunction(rotate_pixel, ("matrix",), 0, 4),
}


@inline
def _in_double(array: LookupArray) -> LookupArray:
    numbers = array.numbers
    return LookupArray(
        Numbers(numbers.reals, numbers.complexes, numbers.singles, 0),
        array.longs,
        array.ints,
        array.stride,
    )


def cpu_lookup(body: Callable[..., None], nest: bool, all_double: bool) -> Callable[..., None]:
    """Return a CPU kernel in which the order and the usual precision are constants.

    A vectorised loop would otherwise run both sides of each of those choices.
    """

    def task(args: LookupArguments, number: int, _thread: int) -> None:
        item, block = divide(number, (args.size + _TASK_ENTRIES - 1) // _TASK_ENTRIES)
        fixed = LookupArguments(
            Pixelisation(args.pixels.nside, args.pixels.nside_log2, int(nest)),
            _in_double(args.first) if all_double else args.first,
            _in_double(args.second) if all_double else args.second,
            _in_double(args.third) if all_double else args.third,
            _in_double(args.results) if all_double else args.results,
            args.size,
            args.lonlat,
        )
        entry = block * _TASK_ENTRIES
        stop = min(entry + _TASK_ENTRIES, args.size)
        while entry < stop:
            body(fixed, entry, 0, item)
            entry += 1

    # With AVX2 alone, interleaving makes `vector_to_pixel` slower.
    return task if body is vector_to_pixel else interleaved(task)


def lookup_launch(backend: Backend, function: PixelFunction, args: LookupArguments, items: int) -> Launch:
    if backend.ordinal is not None:
        return backend.each(function.kernel, args, (args.size, 1, items))
    arrays = args.first, args.second, args.third, args.results
    all_double = not any(array.numbers.single for array in arrays)
    kernel = Kernel(cpu_lookup, (function.kernel, bool(args.pixels.nest), all_double))
    tasks = items * -(-args.size // _TASK_ENTRIES)
    return Tasks(kernel, args, tasks, _ENTRY_NANOSECONDS * args.size * items)


def look_up_uncompiled(
    function: PixelFunction, nside: int, arrays: list[NDArray[Any]], nest: bool, lonlat: bool
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Run a kernel as plain Python, on lists. Return its indices and its numbers, as ``[result, entry]``."""

    def from_list(values: list[Any]) -> LookupArray:
        return LookupArray(Numbers(values, None, None, 0), values, None, 0)

    size = arrays[0].size
    kind = np.int64 if function.arguments == ("ipix",) else float
    inputs = [from_list(array.astype(kind).ravel().tolist()) for array in arrays]
    first, second, third = inputs + inputs[:1] * (3 - len(inputs))
    results = [0] * ((function.index_results + function.number_results) * size)
    args = LookupArguments(pixelisation(nside, nest), first, second, third, from_list(results), size, lonlat)
    for entry in range(size):
        function.kernel(args, entry, 0, 0)
    indices = np.array(results[: function.index_results * size], np.int64)
    numbers = np.array(results[function.index_results * size :], float)
    return indices.reshape(function.index_results, size), numbers.reshape(function.number_results, size)
