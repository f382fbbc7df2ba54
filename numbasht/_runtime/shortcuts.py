"""A call on an array that needs no conversion, once an earlier one like it has bound its program.

A small transform takes less time than `apply`'s checks, and all but a few depend only on the array's shape,
dtype and device. This makes those few. It refuses nothing: whatever it is unsure of goes to `apply`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from numbasht._arrays import memory
from numbasht._devices.recycling import WORTH_KEEPING
from numbasht._memo import memoised
from numbasht._operators.base import Tables
from numbasht._runtime import plans, selection
from numbasht._runtime.call import Call
from numbasht._runtime.program import FORMS, program_key, rerun


class _Shortcut(NamedTuple):
    program: Hashable
    tables: str  # their key in the cache
    result: memory.Kind
    source_bytes: int
    result_bytes: int


@memoised(1024)
def _shortcut(call: Call, _operator_key: str, kind: memory.Kind, has_tables: bool) -> _Shortcut | None:
    operator, (shape, dtype, ordinal) = call.operator, kind
    source, target, single = operator.source, operator.target, dtype.char in "fF"
    batch = source.batch_of(shape)
    if operator.operands or dtype != source.dtype(single) or not (count := math.prod(batch)):
        return None
    result_single = single if call.single is None else call.single
    result_dtype = target.dtype(result_single)
    result_bytes = count * target.size * result_dtype.itemsize
    if ordinal is None:
        is_small = call.placement == "auto" and not selection.gpu_pays(
            operator.problem, count * operator.transforms
        )
        if result_bytes >= WORTH_KEEPING or not (is_small or call.placement == "cpu"):
            return None
    elif call.placement == "cpu":
        return None
    if call.ordinal not in (None, ordinal):
        return None
    return _Shortcut(
        program_key(operator, count, (FORMS[single, False, not batch], FORMS[result_single, False, False])),
        "" if has_tables else plans.key_of(call, ordinal, count)[0],
        (batch + target.shape, result_dtype, ordinal),
        count * source.size * dtype.itemsize,
        result_bytes,
    )


def again(call: Call, array: Any, out: Any, stream: Any, tables: Tables | None) -> Any:
    """The result, or None if nothing has been done."""
    kind_of_array: type = type(array)
    library = memory.library_of_type(kind_of_array)
    if library is None or (plain := library.plain(array)) is None:
        return None
    source, kind = plain
    if (shortcut := _shortcut(call, call.operator.key, kind, tables is not None)) is None:
        return None
    program, key, result_kind, source_bytes, result_bytes = shortcut
    if tables is None and (tables := plans.kept(call, key)) is None:
        return None
    backend, (shape, dtype, ordinal) = tables.backend, result_kind
    if backend.ordinal != ordinal or (ordinal is None and stream is not None):
        return None
    handle = library.stream(array) if stream is None else memory.stream_handle(stream)
    if out is None:
        if program not in backend.programs:
            return None
        try:
            result = library.empty(array, shape, dtype, handle, stream)
        except MemoryError:
            return None
        return result if rerun(backend, program, source, library.address(result), handle) else None
    if type(out) is not kind_of_array or (plain := library.plain(out, writable=True)) is None:
        return None
    target, kind = plain
    if stream is None and library.stream(out) != handle:
        return None
    if kind != result_kind or -result_bytes < target - source < source_bytes:
        return None
    if not rerun(backend, program, source, target, handle):
        return None
    memory.note_written(out)
    return out
