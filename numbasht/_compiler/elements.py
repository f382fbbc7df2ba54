"""Element kernels, which call `body(args, column, row, layer)` for each point of a box, on either device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numbasht._compiler import simt
from numbasht._compiler.language import divide, inline


class Box(NamedTuple):
    """A tile of 2**width_log2 columns by 2**height_log2 rows is the work of one block or one task."""

    columns: int
    rows: int
    layers: int
    width_log2: int
    height_log2: int


@inline
def tiles_across(box: Box) -> tuple[int, int]:
    """Return how many tiles the box has across and down."""
    return ((box.columns - 1) >> box.width_log2) + 1, ((box.rows - 1) >> box.height_log2) + 1


@inline
def tile_corner(box: Box, tile: int) -> tuple[int, int, int]:
    """Return the first column, first row and layer of a tile."""
    across, down = tiles_across(box)
    rest, column = divide(tile, across)
    layer, row = divide(rest, down)
    return column << box.width_log2, row << box.height_log2, layer


def each_on_cpu(body: Callable[..., None]) -> Callable[[Any, int, int], None]:
    """Make a CPU kernel whose tasks each run `body` over one tile."""

    def task(boxed: Any, number: int, _thread: int) -> None:
        box, args = boxed
        left, top, layer = tile_corner(box, number)
        for row in range(top, min(top + (1 << box.height_log2), box.rows)):
            for column in range(left, min(left + (1 << box.width_log2), box.columns)):
                body(args, column, row, layer)

    return task


def each_on_gpu(body: Callable[..., None]) -> Callable[[Any], None]:
    """Make a GPU kernel whose blocks each run `body` over one tile."""

    def kernel(boxed: Any) -> None:
        """A thread takes one column of the block's tile, in every few rows."""
        box, args = boxed
        column, row, layer = tile_corner(box, simt.block())
        end = min(row + (1 << box.height_log2), box.rows)
        column += simt.thread() & ((1 << box.width_log2) - 1)
        row += simt.thread() >> box.width_log2
        while column < box.columns and row < end:
            body(args, column, row, layer)
            row += simt.threads() >> box.width_log2

    return kernel
