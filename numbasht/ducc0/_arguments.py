"""The checks that the functions share."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.door import host_array, is_masked
from numbasht._checks import integer
from numbasht._geometry.rings import Floats, Integers
from numbasht._threads import limited_threads, num_threads
from numbasht.grids._coordinates import real_array

Values = NDArray[Any]


def threads(nthreads: Any) -> AbstractContextManager[None]:
    most = num_threads()
    return limited_threads(min(integer("nthreads", nthreads, 0) or most, most))


def indices(name: str, value: Any) -> Integers:
    """Unsigned ones wrap round, which is how ducc0's callers write a negative `mstart`."""
    values = host_array(name, value)
    if values.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers; got dtype {values.dtype}")
    if values.ndim != 1:
        raise ValueError(f"{name} must have one axis; got shape {values.shape}")
    return values.astype(np.int64)


def for_each_ring(name: str, values: Values, count: int) -> Values:
    if values.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), an entry for each ring; got {values.shape}")
    return values


def ring_factors(ringfactor: Any, count: int) -> Floats | None:
    if ringfactor is None:
        return None
    return for_each_ring("ringfactor", real_array("ringfactor", ringfactor, ""), count)


def source_array(name: str, value: Any, is_complex: bool) -> Values:
    """In native single precision if it came in single, and else in double."""
    values = host_array(name, value)
    if values.dtype.kind == "c" and not is_complex:
        raise TypeError(f"{name} must hold real numbers; got dtype {values.dtype}")
    return values.astype(("df", "DF")[is_complex][values.dtype.char in "fF"], copy=False)


def check_output(name: str, out: Any, dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray) or is_masked(out):
        raise TypeError(f"{name} is written to, so it must be a NumPy array; got {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, for the input's precision; got {out.dtype}")
    if not out.flags.writeable:
        raise ValueError(f"{name} must be writable; got a read-only array")


def can_take_result(target: Values, *sources: Values) -> bool:
    """Whether kernels that read `sources` may write straight into it."""
    overlaps = any(np.may_share_memory(target, source) for source in sources)
    return target.flags.c_contiguous and target.flags.aligned and not overlaps
