"""The operator that copies UNSEEN marks from one map to another, as `smoothing` does for its result."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numbasht._checks import integer
from numbasht._compiler.binding import Parameter
from numbasht._devices.base import Launch
from numbasht._geometry.problem import Space, in_single
from numbasht._operators.base import Ends, Light, Tables
from numbasht.kernels.arrays import UNSEEN, Marking, mark_unseen


@dataclass(frozen=True)
class Marks(Light):
    """Writes UNSEEN into the source wherever the operand has it. It is not linear, and is never traced."""

    name = "marks"
    size: int
    in_place = True

    @classmethod
    def checked(cls, size: Any, precision: Any = "double") -> Marks:
        return cls(integer("size", size, 1), single=in_single(precision))

    @cached_property
    def source(self) -> Space:
        return Space("maps", (self.size,), False, "the original maps")

    @cached_property
    def target(self) -> Space:
        return self.source

    @cached_property
    def operands(self) -> tuple[Space, ...]:  # type: ignore[override]
        return (self.source,)

    def workspace_bytes(self, tables: Tables, maps: int) -> int:
        return 0

    def launches(self, tables: Tables, ends: Ends) -> list[Launch]:
        # A target in the workspace is not the source's own memory, so the other pixels must be copied to it.
        must_copy = not isinstance(ends.target.reals, Parameter)
        args = Marking(ends.source, ends.operands[0], ends.target, self.size, UNSEEN, must_copy)
        return [tables.backend.each(mark_unseen, args, (self.size, 1, ends.maps))]
