"""Copy a HEALPix map to another order or resolution.

In NESTED order a pixel's children at any finer resolution are consecutive. So the threads go through that
order, and look up where a RING map keeps each pixel. Neighbouring threads then work on a small diamond of the
sky, whose few rings stay in the cache.
"""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.binding import Memory
from numbasht._compiler.language import (
    Complexes,
    Reals,
    inline,
    load,
    local_reals,
    store,
)
from numbasht._devices.base import Backend, Launch
from numbasht.kernels.arrays import UNSEEN, Numbers, is_unseen, numbers, read_real, write_real
from numbasht.kernels.healpix.geometry import Pixelisation, pixelisation, ring_index

_MOST_LEVELS = 3  # a thread adds at most 4**3 children; a larger reduction takes several launches
_CPU_BLOCK = 256  # pixels that a CPU copies at a time
_PIXEL_NANOSECONDS = 8.0  # roughly, to look up and move one pixel on one CPU thread


class PixelMaps(NamedTuple):
    numbers: Numbers  # [map, pixel, part]
    pixels: Pixelisation


class ParentCopy(NamedTuple):
    source: PixelMaps
    target: PixelMaps
    parts: int  # real numbers in a pixel
    scale: float


class ChildSum(NamedTuple):
    """One step of a reduction. Between steps, a pixel is a sum and a count, kept as one complex number."""

    source: PixelMaps
    target: PixelMaps
    partial_source: Complexes
    partial_target: Complexes
    is_first: int
    is_last: int
    fewest_seen: int  # 0 for a plain sum; otherwise the mean of the seen children, if there are this many
    scale: float


@inline
def _stored_at(maps: PixelMaps, map_index: int, nested_index: int) -> int:
    pixels = maps.pixels
    face_size = pixels.nside * pixels.nside
    index = nested_index
    if not pixels.nest:
        index = ring_index(
            pixels.nside, nested_index >> (2 * pixels.nside_log2), nested_index & (face_size - 1)
        )
    return map_index * 12 * face_size + index


@inline
def _parent_shift(args: ParentCopy) -> int:
    """Return the bits that a NESTED index has beyond its parent's. At one resolution there are none."""
    return 2 * (args.target.pixels.nside_log2 - args.source.pixels.nside_log2)


@inline
def _copy(args: ParentCopy, source: int, target: int) -> None:
    for part in range(args.parts):
        value = read_real(args.source.numbers, args.parts * source + part)
        write_real(args.target.numbers, args.parts * target + part, args.scale * value)


@inline
def copy_from_parent(args: ParentCopy, pixel: int, _row: int, map_index: int) -> None:
    source = _stored_at(args.source, map_index, pixel >> _parent_shift(args))
    _copy(args, source, _stored_at(args.target, map_index, pixel))


@inline
def _find_block(maps: PixelMaps, map_index: int, first: int, count: int, shift: int, indices: Reals) -> None:
    """Write where a block's pixels or parents lie. With the order fixed, each loop can be vectorised."""
    nside, nside_log2, nest = maps.pixels
    if nest:
        nested = PixelMaps(maps.numbers, Pixelisation(nside, nside_log2, 1))
        for offset in range(count):
            indices[offset] = _stored_at(nested, map_index, (first + offset) >> shift)
    else:
        in_rings = PixelMaps(maps.numbers, Pixelisation(nside, nside_log2, 0))
        for offset in range(count):
            indices[offset] = _stored_at(in_rings, map_index, (first + offset) >> shift)


@inline
def copy_block_from_parents(args: ParentCopy, block: int, _row: int, map_index: int) -> None:
    """A CPU finds all of a block's indices before it moves any value, as only the first step vectorises."""
    first = block * _CPU_BLOCK
    count = min(_CPU_BLOCK, 12 * args.target.pixels.nside * args.target.pixels.nside - first)
    sources = local_reals(_CPU_BLOCK)  # a double holds any map's indices exactly
    targets = local_reals(_CPU_BLOCK)
    _find_block(args.source, map_index, first, count, _parent_shift(args), sources)
    _find_block(args.target, map_index, first, count, 0, targets)
    for offset in range(count):
        _copy(args, int(sources[offset]), int(targets[offset]))


@inline
def sum_children(args: ChildSum, pixel: int, _row: int, map_index: int) -> None:
    children = 1 << (2 * (args.source.pixels.nside_log2 - args.target.pixels.nside_log2))
    total = 0.0
    seen = 0.0
    for child in range(pixel * children, (pixel + 1) * children):
        at = _stored_at(args.source, map_index, child)
        if args.is_first:
            value = read_real(args.source.numbers, at)
            # As in healpy, a NaN or an infinity does not count as seen, and still makes the mean NaN.
            weight = 0.0 if (args.fewest_seen != 0) & (is_unseen(value) | (value - value != 0.0)) else 1.0
            total += weight * value
            seen += weight
        else:
            partial = load(args.partial_source, at)
            total += partial.real
            seen += partial.imag

    at = _stored_at(args.target, map_index, pixel)
    if not args.is_last:
        store(args.partial_target, at, complex(total, seen))
    elif args.fewest_seen == 0:
        write_real(args.target.numbers, at, args.scale * total)
    else:
        write_real(args.target.numbers, at, args.scale * total / seen if seen >= args.fewest_seen else UNSEEN)


def copy_launch(
    backend: Backend, source: PixelMaps, target: PixelMaps, maps: int, parts: int = 1, scale: float = 1.0
) -> Launch:
    """Return the launch that copies maps to the same resolution or a finer one."""
    pixels = 12 * target.pixels.nside**2
    if backend.ordinal is not None:
        return backend.each(copy_from_parent, ParentCopy(source, target, parts, scale), (pixels, 1, maps))
    # The indices need a kernel in double precision, which must be told if the maps are in single.
    source, target = (
        side._replace(numbers=numbers(side.numbers.reals, backend.single or bool(side.numbers.single)))
        for side in (source, target)
    )
    args = ParentCopy(source, target, parts, scale)
    blocks = -(-pixels // _CPU_BLOCK), 1, maps
    return backend.each(copy_block_from_parents, args, blocks, slow=True, double=True)


def partial_sum_bytes(nside_in: int, nside_out: int, maps: int) -> dict[int, int]:
    """Return the size of the buffer for each nside that a reduction passes through."""
    sizes = {}
    nside = nside_in >> _MOST_LEVELS
    while nside > nside_out:
        sizes[nside] = 16 * 12 * nside**2 * maps
        nside >>= _MOST_LEVELS
    return sizes


def sum_launches(
    backend: Backend, source: PixelMaps, target: PixelMaps, maps: int, fewest_seen: int, scale: float
) -> list[Launch]:
    """Return the launches that reduce maps to a coarser resolution."""
    steps: list[tuple[PixelMaps, Memory | None]] = []
    for nside, nbytes in partial_sum_bytes(source.pixels.nside, target.pixels.nside, maps).items():
        partial_sums = backend.workspace(f"sums at nside {nside}", nbytes)
        steps.append((target._replace(pixels=pixelisation(nside, True)), partial_sums))

    launches = []
    for (fine, fine_sums), (coarse, coarse_sums) in zip(
        [(source, None), *steps], [*steps, (target, None)], strict=True
    ):
        is_first = fine_sums is None
        is_last = coarse_sums is None
        args = ChildSum(fine, coarse, fine_sums, coarse_sums, is_first, is_last, fewest_seen, scale)
        box = 12 * coarse.pixels.nside**2, 1, maps
        children = (fine.pixels.nside // coarse.pixels.nside) ** 2
        launches.append(backend.each(sum_children, args, box, nanoseconds=children * _PIXEL_NANOSECONDS))
    return launches
