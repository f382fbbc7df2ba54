"""Element kernels: `body(args, column, row, layer)`, run by either device once for each point of a box."""

from __future__ import annotations

from typing import NamedTuple

from numbasht.kernels.language import divide, inline


class Box(NamedTuple):
    """A tile of 2**width_log2 columns by 2**height_log2 rows is the work of one block or one task."""

    columns: int
    rows: int
    layers: int
    width_log2: int
    height_log2: int


@inline
def tiles_across(box: Box) -> tuple[int, int]:
    return ((box.columns - 1) >> box.width_log2) + 1, ((box.rows - 1) >> box.height_log2) + 1


@inline
def tile_corner(box: Box, tile: int) -> tuple[int, int, int]:
    across, down = tiles_across(box)
    rest, column = divide(tile, across)
    layer, row = divide(rest, down)
    return column << box.width_log2, row << box.height_log2, layer
