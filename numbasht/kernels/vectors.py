"""Element kernels that copy and add whole arrays."""

from __future__ import annotations

from typing import NamedTuple

from numbasht._compiler.language import Complexes, Reals, inline, load, store
from numbasht._devices.base import Backend, Launch
from numbasht.kernels.arrays import Numbers, read_real, seen_part, write_real


class Addition(NamedTuple):
    total: Complexes
    term: Complexes
    size: int


class Copy(NamedTuple):
    out: Numbers
    source: Numbers
    size: int
    skip_unseen: int
    gap: int = 0  # between the maps of `out`


@inline
def add(args: Addition, index: int, _row: int, channel: int) -> None:
    at = channel * args.size + index
    store(args.total, at, load(args.total, at) + load(args.term, at))


@inline
def copy(args: Copy, index: int, _row: int, map_index: int) -> None:
    value = read_real(args.source, map_index * args.size + index)
    write_real(
        args.out, map_index * (args.size + args.gap) + index, seen_part(value) if args.skip_unseen else value
    )


class Repetition(NamedTuple):
    out: Reals
    source: Reals
    size: int


@inline
def repeat(args: Repetition, index: int, _row: int, layer: int) -> None:
    args.out[layer * args.size + index] = args.source[index]


def converter(backend: Backend, source: Numbers, target: Numbers, size: int, maps: int = 1) -> Launch:
    """`size` counts the real numbers of one map."""
    return backend.each(copy, Copy(target, source, size, False), (size, 1, maps), double=True)
