"""Touch the pages of a result before the stages write it, one huge page for each task.

Threads that reach a new huge page together each have the system clear one, and all but one are thrown away.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbasht.kernels.language import Bytes

PAGE, HUGE_PAGE = 4 << 10, 2 << 20


class Pages(NamedTuple):
    target: Bytes
    address: int  # of `target`
    nbytes: int


def touch() -> Callable[[Pages, int, int], None]:
    def task(args: Pages, number: int, _thread: int) -> None:
        first = number * HUGE_PAGE - (args.address & (HUGE_PAGE - 1))
        for at in range(max(first, 0), min(first + HUGE_PAGE, args.nbytes), PAGE):
            args.target[at] = 0

    return task
