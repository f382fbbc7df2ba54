"""How the CUDA driver is called: its errors, its functions' quick form, and the life of its objects."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from cuda.bindings import driver

Word = ctypes.c_uint64 * 1  # for a direct call to write to
Context = AbstractContextManager[None]
_ABI_VERSION, _LEGACY_STREAM = 12000, 1


class CudaError(RuntimeError):
    pass


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0]:
        error = MemoryError if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else CudaError
        raise error(f"the CUDA driver reported {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@cache
def direct(name: str) -> Any:
    """A function of the driver that takes only ctypes objects. The bindings' conversions double its cost."""
    address = check(driver.cuGetProcAddress(name.encode(), _ABI_VERSION, _LEGACY_STREAM))[0]
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def must(status: int) -> None:
    """`check` for a direct call."""
    if status:
        check((driver.CUresult(status),))


class Handle:
    """Releases a driver object when collected, but not at exit or in a forked child: it is gone by then."""

    def __init__(self, device: Context, value: Any, release: Callable[[Any], Any]) -> None:
        self.value = value
        weakref.finalize(self, self._release, device, value, release, os.getpid()).atexit = False

    @staticmethod
    def _release(device: Context, value: Any, release: Callable[[Any], Any], process: int) -> None:
        if os.getpid() == process:
            with device:
                release(value)
