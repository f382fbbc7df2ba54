"""Call the CUDA driver: turn its statuses into errors, and release its objects when they are dropped."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from cuda.bindings import driver

Word = ctypes.c_uint64 * 1  # A direct call writes an output to one of these.
Context = AbstractContextManager[None]
_ABI_VERSION = 12000
_LEGACY_STREAM = 1  # This asks for the functions that take stream 0 to mean the legacy default stream.


def check(result: tuple[Any, ...]) -> Any:
    """Return what a call through the bindings gave beside its status, or raise if it failed."""
    if result[0]:
        error = MemoryError if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error(f"the CUDA driver reported {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@cache
def direct(name: str) -> Any:
    """Return a driver function that takes ctypes objects. The bindings' conversions would double its cost."""
    address = check(driver.cuGetProcAddress(name.encode(), _ABI_VERSION, _LEGACY_STREAM))[0]
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def check_status(status: int) -> None:
    """Raise if a direct call failed."""
    if status:
        check((driver.CUresult(status),))


class Handle:
    """A handle releases a driver object when dropped, but not at exit or in a forked child, which lack it."""

    def __init__(self, device: Context, value: Any, release: Callable[[Any], Any]) -> None:
        self.value = value
        weakref.finalize(self, self._release, device, value, release, os.getpid()).atexit = False

    @staticmethod
    def _release(device: Context, value: Any, release: Callable[[Any], Any], process: int) -> None:
        if os.getpid() == process:
            with device:
                release(value)
