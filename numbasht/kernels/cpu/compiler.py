"""Compile CPU kernels to C functions, which run without the GIL.

Numba's `parallel=True` is not used: it kills forked children, or aborts on calls from two threads.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
from numba import types
from numba.core import config, serialize
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from numbasht.kernels import disk_cache
from numbasht.kernels.binding import Kernel
from numbasht.kernels.language import inline, numba_type

Compiled = Callable[[int, int, int], None]  # of the arguments' address, the task's number and the thread's
_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

_compiled: dict[Kernel, tuple[Compiled, CFunc]] = {}

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compilation could never compile again.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _DiskCache:
    """Stands in for Numba's cache, which misses edits to helpers and fails where nothing is writable."""

    def __init__(self, kernel: Kernel) -> None:
        versions = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
        host = cpu_target.target_context.codegen().magic_tuple()
        self._key = (kernel.identity, versions, host, int(config.OPT))

    def load_overload(self, signature: Any, context: Any) -> Any:
        stored = disk_cache.read("cpu", self._key)
        if stored is None:
            return None
        context.refresh()
        try:
            return CompileResult._rebuild(context, *pickle.loads(stored))
        except Exception:  # whole, but from packages that differ in a way their versions do not show
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        disk_cache.write("cpu", self._key, serialize.dumps(result._reduce()))


def _compile(kernel: Kernel, args: Any) -> CFunc:
    task = inline(kernel.build())

    def work(arguments: Any, number: int, thread: int) -> None:
        task(arguments[0], number, thread)

    # The symbol's name must tell kernels apart, as they may have been compiled by different processes.
    work.__name__ = work.__qualname__ = kernel.name
    parameters = types.CPointer(numba_type(args)), types.int64, types.int64
    function = CFunc(work, (parameters, types.void), {}, {"error_model": "numpy"})
    function._cache = _DiskCache(kernel)
    # NUMBA_DISABLE_JIT is for debugging the user's own functions. Kernels must be compiled.
    disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
    try:
        function.compile()
    finally:
        config.DISABLE_JIT = disabled
    return function


def compiled(kernel: Kernel, args: Any) -> Compiled:
    """The C function for `kernel`, given an example of its arguments."""
    if kernel not in _compiled:
        with global_compiler_lock:
            if kernel not in _compiled:
                function = _compile(kernel, args)
                _compiled[kernel] = _PROTOTYPE(function.address), function
    return _compiled[kernel][0]
