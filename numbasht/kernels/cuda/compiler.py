"""Compile kernels with numba-cuda. All that is particular to that package is here."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from numbasht.kernels import disk_cache
from numbasht.kernels.binding import Kernel
from numbasht.kernels.language import numba_type

_compiling = threading.RLock()


class Bounds(NamedTuple):
    """The compiler fits the registers to this many blocks of this many threads on a multiprocessor."""

    threads: int
    blocks: int


class Compiled(NamedTuple):
    cubin: bytes
    report: str  # registers, stack frame and spills


@contextmanager
def _numba_cuda(capability: tuple[int, int]) -> Iterator[Any]:
    """numba-cuda, set to compile for `capability` without touching a device."""
    # It reads np.row_stack, which NumPy 2.5 removed, when it first compiles.
    missing = {} if "row_stack" in vars(np) else {"row_stack": np.vstack}
    with _compiling:
        vars(np).update(missing)
        try:
            from numba import cuda

            if getattr(cuda, "implementation", None) != "NVIDIA":
                raise ImportError("numba-cuda is not installed")
            dispatcher: Any = sys.modules["numba.cuda.dispatcher"]
            real, compiler = dispatcher.get_current_device, threading.get_ident()
            target = SimpleNamespace(compute_capability=capability)
            dispatcher.get_current_device = lambda: target if threading.get_ident() == compiler else real()
            try:
                yield cuda
            finally:
                dispatcher.get_current_device = real
        finally:
            for name in missing:
                delattr(np, name)


def compile_kernel(kernel: Kernel, args: Any, bounds: Bounds, capability: tuple[int, int]) -> Compiled:
    """Machine code for `kernel`, given an example of its arguments."""
    from cuda.bindings import nvjitlink

    with _numba_cuda(capability) as cuda:
        ptx, _ = cuda.compile(
            kernel.build(),
            (numba_type(args),),
            device=False,
            abi="numba",
            cc=capability,
            launch_bounds=tuple(bounds),
        )
    entry = re.search(r"\.entry\s+([\w$]+)", ptx)
    assert entry is not None
    source = re.sub(rf"(?<![\w$]){re.escape(entry[1])}", kernel.name, ptx).encode()
    options = ["-arch=sm_{}{}".format(*capability), "-verbose", "-Xptxas=-v", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), kernel.name)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        report = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, report)
    finally:
        nvjitlink.destroy(linker)
    return Compiled(bytes(cubin), report.decode().rstrip("\0"))


def cubin(kernel: Kernel, args: Any, bounds: Bounds, capability: tuple[int, int]) -> bytes:
    """`compile_kernel` through the disk cache. Machine code runs on any driver of its major CUDA version."""
    toolkit = metadata.version("numba-cuda"), metadata.version("cuda-bindings").split(".")[0]
    key = (kernel.identity, tuple(bounds), capability, toolkit)
    code = disk_cache.read("cuda", key)
    if code is None:
        code = compile_kernel(kernel, args, bounds, capability).cubin
        disk_cache.write("cuda", key, code)
    return code
