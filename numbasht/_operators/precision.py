"""Kernels for single precision hold no float64 instruction, so arrays in double reach them through a copy."""

from __future__ import annotations

from numbasht._devices.base import Launch
from numbasht._geometry.problem import Space
from numbasht._operators.base import Ends, Operator, Tables
from numbasht.kernels.arrays import Numbers, numbers
from numbasht.kernels.vectors import converter


def launches_between(operator: Operator, tables: Tables, ends: Ends) -> list[Launch]:
    """The operator's launches, for ends in either precision."""
    backend = tables.backend
    if not backend.single:
        return operator.launches(tables, ends)
    before: list[Launch] = []
    after: list[Launch] = []
    names: list[str] = []  # both directions share the copies, but two arrays of one call may share a name

    def own(end: Numbers, space: Space, maps: int, copies: list[Launch]) -> Numbers:
        """As these kernels take it: float32 is their `Reals`."""
        if space.keeps_digits:
            return end
        if end.single:
            return numbers(end.singles)
        names.append(space.name)
        name = f"{space.name} in single {names.count(space.name)}"
        copy = numbers(backend.workspace(name, 4 * space.parts * maps), single=True)
        copies.append(
            converter(backend, *((end, copy) if copies is before else (copy, end)), space.parts, maps)
        )
        return numbers(copy.singles)

    source, target = (
        own(ends.source, operator.source, ends.maps, before),
        own(ends.target, operator.target, ends.maps, after),
    )
    operands = tuple(
        each._replace(numbers=own(each.numbers, space, ends.maps if each.stride else 1, before))
        for each, space in zip(ends.operands, operator.operands, strict=True)
    )
    return [*before, *operator.launches(tables, Ends(source, target, ends.maps, operands)), *after]
