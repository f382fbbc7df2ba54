"""The launches that sort points, interpolate to them and spread from them on a GPU."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from numbasht._backends.base import Launch
from numbasht.kernels.binding import Kernel
from numbasht.kernels.cuda import points, sorting
from numbasht.kernels.cuda.compiler import Bounds
from numbasht.kernels.points import PATCH, ROW_BIT, RUN, Interpolation, runs_of
from numbasht.kernels.sorting import Digits, Pass, over_totals

if TYPE_CHECKING:
    from numbasht._backends.cuda.backend import CudaBackend

DIGITS = Digits(ROW_BIT, sorting.MOST_BITS)
_TAPS = 8, 12, 16  # the widths that have kernels of their own
_RESIDENT = 16


def sorting_pass(backend: CudaBackend, args: Pass) -> list[Launch]:
    def bind(kernel: Kernel, own: Pass, blocks: int) -> Launch:
        lanes = sorting.LANES
        return backend.device.bind(kernel, own, Bounds(lanes, 1), blocks, lanes, 8 * max(args.digits, lanes))

    return [
        bind(Kernel(sorting.rank_entries, (False,)), args, args.blocks),
        bind(Kernel(sorting.sum_counts), args, args.digits),
        bind(Kernel(sorting.sum_counts), over_totals(args), 1),
        bind(Kernel(sorting.rank_entries, (True,)), args, args.blocks),
    ]


def interpolation(backend: CudaBackend, args: Interpolation, maps: int, adjoint: bool) -> list[Launch]:
    order, layers = args.points, maps * args.cells.parts
    taps = next(taps for taps in _TAPS if taps >= args.width)

    def bind(kernel: Kernel, colour: int, blocks: int) -> Launch:
        own, shared = args._replace(colour=colour), points.shared_bytes(backend.real_bytes)
        bounds = Bounds(points.LANES, _RESIDENT)
        return backend.device.bind(kernel, own, bounds, blocks * layers, points.LANES, shared)

    if not adjoint:
        return [bind(backend.kernel(points.interpolate, taps), 0, -(-order.size // points.BLOCK))]
    spread = partial(bind, backend.kernel(points.spread, taps))
    launches: list[Launch] = []
    if order.size >= RUN:
        runs = runs_of(order)
        launches += (
            spread(points.CROWDED, runs),
            backend.each(points.sum_patches, args, (PATCH**2, runs, layers)),
        )
    return launches + [spread(colour, order.tiles_down * order.tiles_across // 4) for colour in range(4)]
