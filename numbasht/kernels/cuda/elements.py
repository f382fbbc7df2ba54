"""Run an element kernel on a GPU."""

from collections.abc import Callable
from typing import Any

from numbasht.kernels.cuda import simt
from numbasht.kernels.elements import tile_corner


def each(body: Callable[..., None]) -> Callable[[Any], None]:
    def kernel(boxed: Any) -> None:
        """A block owns a tile, and a thread one column of it in every few rows."""
        box, args = boxed
        column, row, layer = tile_corner(box, simt.block())
        end = min(row + (1 << box.height_log2), box.rows)
        column += simt.thread() & ((1 << box.width_log2) - 1)
        row += simt.thread() >> box.width_log2
        while column < box.columns and row < end:
            body(args, column, row, layer)
            row += simt.threads() >> box.width_log2

    return kernel
