"""Carries the UNSEEN pixels of one map over to another."""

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
    """The source, with UNSEEN wherever the operand has it. That is not linear, so it is never traced."""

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
        source, target, maps, (original,) = ends
        staged = not isinstance(target.reals, Parameter)
        args = Marking(source, original, target, self.size, UNSEEN, staged)
        return [tables.backend.each(mark_unseen, args, (self.size, 1, maps))]
