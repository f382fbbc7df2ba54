"""Copies between a caller's arrays in double precision and the kernels for single precision.

Those kernels hold no float64 instruction, as many cards run them slowly, so they cannot read such arrays.
"""

from __future__ import annotations

from collections import Counter

from numbasht._devices.base import Launch
from numbasht._geometry.problem import Space
from numbasht._operators.base import Ends, Operator, Tables
from numbasht.kernels.arrays import Numbers, numbers
from numbasht.kernels.vectors import converter


def launches_between(operator: Operator, tables: Tables, ends: Ends) -> list[Launch]:
    """Return the operator's launches, with any copies that its arrays' precisions need before and after."""
    backend = tables.backend
    if not backend.single:
        return operator.launches(tables, ends)
    copies_in: list[Launch] = []
    copies_out: list[Launch] = []
    # A copy is named for its space, so that both directions share it. But one call may use a name twice.
    uses_of_name: Counter[str] = Counter()

    def in_single(array: Numbers, space: Space, maps: int, is_result: bool = False) -> Numbers:
        """Return the array that the kernels take in place of this one. To them, float32 is `Reals`."""
        if space.keeps_digits:
            return array
        if array.single:
            return numbers(array.singles)
        uses_of_name[space.name] += 1
        name = f"{space.name} in single {uses_of_name[space.name]}"
        copy = numbers(backend.workspace(name, 4 * space.real_size * maps), single=True)
        if is_result:
            copies_out.append(converter(backend, copy, array, space.real_size, maps))
        else:
            copies_in.append(converter(backend, array, copy, space.real_size, maps))
        return numbers(copy.singles)

    source = in_single(ends.source, operator.source, ends.maps)
    target = in_single(ends.target, operator.target, ends.maps, is_result=True)
    operands = tuple(
        operand._replace(numbers=in_single(operand.numbers, space, ends.maps if operand.stride else 1))
        for operand, space in zip(ends.operands, operator.operands, strict=True)
    )
    return [*copies_in, *operator.launches(tables, Ends(source, target, ends.maps, operands)), *copies_out]
