"""Run an element kernel on a CPU. A task owns a tile."""

from collections.abc import Callable
from typing import Any

from numbasht.kernels.elements import tile_corner


def each(body: Callable[..., None]) -> Callable[[Any, int, int], None]:
    def task(boxed: Any, number: int, _thread: int) -> None:
        box, args = boxed
        left, top, layer = tile_corner(box, number)
        for row in range(top, min(top + (1 << box.height_log2), box.rows)):
            for column in range(left, min(left + (1 << box.width_log2), box.columns)):
                body(args, column, row, layer)

    return task
