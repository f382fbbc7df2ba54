"""The checks of arguments that the functions of `numbasht.ducc0.sht` share."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.conversion import filled, host_array, host_values, is_masked
from numbasht._checks import Unsupported, integer
from numbasht._geometry.rings import Floats, Integers
from numbasht._threads import limited_threads, num_threads
from numbasht.grids._coordinates import real_array

Values = NDArray[Any]


def thread_limit(nthreads: Any) -> AbstractContextManager[None]:
    """Return a context in which numbasht uses at most `nthreads` threads, or all of its own for 0."""
    most = num_threads()
    return limited_threads(min(integer("nthreads", nthreads, 0) or most, most))


def indices(name: str, value: Any) -> Integers:
    """Return int64 indices. Unsigned ones wrap round, which is how callers write a negative `mstart`."""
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
    """Return the input in native byte order: in single precision if it came so, and otherwise in double."""
    values = host_values(name, value)
    if np.ma.is_masked(values):
        # ducc0 reads the numbers under the mask, so under `patch` the call goes back to it.
        raise Unsupported(f"{name} must have no masked entries; to count them as zero, pass {name}.filled(0)")
    values = filled(values)
    if values.dtype.kind == "c" and not is_complex:
        raise TypeError(f"{name} must hold real numbers; got dtype {values.dtype}")
    single, double = (np.complex64, np.complex128) if is_complex else (np.float32, np.float64)
    return values.astype(single if values.dtype.char in "fF" else double, copy=False)


def check_output(name: str, out: Any, dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray) or is_masked(out):
        raise TypeError(f"{name} is written to, so it must be a NumPy array; got {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, for the input's precision; got {out.dtype}")
    if not out.flags.writeable:
        raise ValueError(f"{name} must be writable; got a read-only array")
