"""The launches that sort points, interpolate to them and spread from them on a CPU."""

from __future__ import annotations

from numbasht._backends.base import Backend, Launch
from numbasht.kernels.cpu import points, sorting
from numbasht.kernels.points import RUN, TILE_BIT, TILE_ROW_BIT, Interpolation, runs_of
from numbasht.kernels.sorting import Digits, Pass, over_totals

DIGITS = Digits(TILE_BIT, TILE_ROW_BIT - TILE_BIT)


def sorting_pass(backend: Backend, args: Pass) -> list[Launch]:
    return [
        backend.each(sorting.count_block, args, (args.blocks, 1, 1), slow=True, double=True),
        backend.each(sorting.sum_blocks, args, (args.digits, 1, 1), slow=True, double=True),
        backend.each(sorting.sum_blocks, over_totals(args), (1, 1, 1), slow=True, double=True),
        backend.each(sorting.move_block, args, (args.blocks, 1, 1), slow=True, double=True),
    ]


def interpolation(backend: Backend, args: Interpolation, maps: int, adjoint: bool) -> list[Launch]:
    order = args.points
    if not adjoint:
        return [backend.each(points.interpolate, args, (order.size, 1, maps))]
    runs, tiles = runs_of(order), (order.tiles_across // 2, order.tiles_down // 2, maps)
    crowded = [backend.each(points.spread_run, args, (runs, 1, maps), slow=True)] if order.size >= RUN else []
    return crowded + [
        backend.each(points.spread_tile, args._replace(colour=colour), tiles, slow=True)
        for colour in range(4)
    ]
