"""Compile kernels with numba-cuda. All that is particular to that package is here."""

from __future__ import annotations

import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.target_extension import target_override

from numbasht._compiler.binding import Build, Kernel, blank
from numbasht._compiler.language import Reals, numba_type
from numbasht._compiler.translation import Function, Translator

_TOOLCHAIN = (
    *("numpy", "numba", "numba-cuda", "cuda-bindings", "cuda-core", "cuda-pathfinder"),
    *("nvidia-nvvm", "nvidia-cuda-nvrtc", "nvidia-nvjitlink"),
    *("nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvrtc-cu12", "nvidia-nvjitlink-cu12"),
)


class CompileError(RuntimeError):
    """NVVM or the linker refused a kernel. The message has its log."""


class LinkError(CompileError):
    pass


def linker_major() -> int:
    """Return the major version of the loaded linker: PyTorch's if that came first, or else the newest."""
    from cuda.bindings import nvjitlink

    return int(nvjitlink.version()[0])


class Bounds(NamedTuple):
    """The compiler fits the registers to this many blocks of this many threads on a multiprocessor."""

    threads: int
    blocks: int


class Compiled(NamedTuple):
    cubin: bytes
    report: str  # registers, stack frame and spills


@contextmanager
def _numba_cuda(capability: tuple[int, int]) -> Iterator[Any]:
    """Yield numba-cuda, set to compile for `capability` without touching a device."""
    # It reads np.row_stack, which NumPy 2.5 removed, when it first compiles.
    missing = {} if "row_stack" in vars(np) else {"row_stack": np.vstack}
    with global_compiler_lock:
        vars(np).update(missing)
        try:
            from numba import cuda

            if getattr(cuda, "implementation", None) != "NVIDIA":
                raise ImportError("numba-cuda is not installed")
            dispatcher: Any = sys.modules["numba.cuda.dispatcher"]
            real = dispatcher.get_current_device
            compiler = threading.get_ident()
            target = SimpleNamespace(compute_capability=capability)
            dispatcher.get_current_device = lambda: target if threading.get_ident() == compiler else real()
            try:
                yield cuda
            finally:
                dispatcher.get_current_device = real
        finally:
            for name in missing:
                delattr(np, name)


def _log(linker: int, size_of: Callable[[int], int], read: Callable[[int, bytearray], None]) -> str:
    text = bytearray(size_of(linker) + 1)
    read(linker, text)
    return text.decode(errors="replace").strip("\0 \n")


def _link(ptx: str, name: str, capability: tuple[int, int]) -> Compiled:
    from cuda.bindings import nvjitlink

    arch = "sm_{}{}".format(*capability)
    source = ptx.encode()
    linker = None
    options = [f"-arch={arch}", "-Xptxas=-v", "-no-cache"]  # with -verbose, version 12.8 prints
    try:
        linker = nvjitlink.create(len(options), options)
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), name)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return Compiled(bytes(cubin), _log(linker, nvjitlink.get_info_log_size, nvjitlink.get_info_log))
    except nvjitlink.nvJitLinkError as error:
        log = _log(linker, nvjitlink.get_error_log_size, nvjitlink.get_error_log) if linker else "no log"
        major, minor = nvjitlink.version()
        raise LinkError(
            f"nvJitLink {major}.{minor} failed on {name} for {arch} with {error}: {log}"
        ) from None
    finally:
        if linker:
            nvjitlink.destroy(linker)


def assemble(ptx: str, name: str, capability: tuple[int, int]) -> Compiled:
    """Turn PTX into machine code.

    NVVM marks its PTX with its own version, and PyTorch may have pinned an older linker. That linker refuses
    only the mark, so it gets the newest that it knows. It still checks every instruction.
    """
    try:
        return _link(ptx, name, capability)
    except LinkError as error:
        if not (newest := re.search(r"Unsupported \.version.*current version is '([\d.]+)'", str(error))):
            raise
    return _link(re.sub(r"(?m)^\.version .*", f".version {newest[1]}", ptx), name, capability)


@cache
def _translator(single: bool) -> Translator:
    from numba.cuda import compiler, lowering
    from numba.cuda.core import callconv

    flags = compiler.CUDAFlags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"

    class CudaTranslator(Translator):
        def interpret(self, identity: Any, code: Any) -> Any:
            return compiler.CUDABytecodeInterpreter(identity).interpret(code)

        def lowering(self, function: Function, describe: Callable[..., Any]) -> Any:
            convention = callconv.CUDACallConv(self.context)
            context = self.context.subtarget(error_model=callconv.create_error_model("numpy", convention))
            descriptor = describe(mangler=convention.mangler, call_conv=convention, abi_info={})
            return lowering.CUDALower(context, function, descriptor, function.code, metadata={})

    return CudaTranslator("numba.cuda.core", compiler.cuda_target, flags, single)


def _modules(kernel: Kernel, args: Any, bounds: Bounds) -> list[str]:
    """Return the LLVM code of the kernel and of all that it calls."""
    from numba.cuda import compiler

    source = kernel.build()
    translator = _translator(kernel.single)
    with translator.translating(), target_override("cuda"):
        function = Function(translator, source, (numba_type(args),))
        name = function.descriptor.llvm_func_name
    entry = function.module.get_global(name)
    entry.attributes.discard("alwaysinline")
    compiler.kernel_fixup(entry, False)
    compiler.nvvm.set_launch_bounds(entry, tuple(bounds))
    callees = dict.fromkeys(module for callee in function.reach() for module in callee.modules)
    for definition in (found for module in callees for found in module.functions if not found.is_declaration):
        definition.linkage = "linkonce_odr"  # so that none is left once it is inlined
    return [str(module) for module in (function.module, *callees)]


def compile_kernel(kernel: Kernel, args: Any, bounds: Bounds, capability: tuple[int, int]) -> Compiled:
    """Return the machine code of `kernel`, given an example of its arguments."""
    from cuda.bindings import nvvm

    with _numba_cuda(capability) as cuda:
        modules = _modules(kernel, args, bounds)
        arch = cuda.cudadrv.nvrtc.get_arch_option(*capability)
        try:
            ptx = cuda.cudadrv.nvvm.compile_ir(modules, arch=arch, opt=3).decode().strip("\0 \n")
        except nvvm.nvvmError as error:
            # numba-cuda does not read the log, which the object that failed still has.
            owners = (frame.f_locals.get("self", ()) for frame, _ in traceback.walk_tb(error.__traceback__))
            log = next((owner.get_log() for owner in owners if hasattr(owner, "get_log")), "no log")
            raise CompileError(f"NVVM failed on {kernel.name} with {error}: {log.strip()}") from error
    entry = re.search(r"\.entry\s+([\w$]+)", ptx)
    assert entry is not None
    return assemble(re.sub(rf"(?<![\w$]){re.escape(entry[1])}", kernel.name, ptx), kernel.name, capability)


@cache
def _toolchain() -> dict[str, str]:
    """Return the packages' versions for the cache's key. Loading their libraries to ask would be slow."""
    versions = {}
    for package in _TOOLCHAIN:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _cubin(kernel: Kernel, args: Any, bounds: Bounds, capability: tuple[int, int]) -> bytes:
    return compile_kernel(kernel, args, bounds, capability).cubin


def build(kernel: Kernel, args: Any, bounds: Bounds, capability: tuple[int, int]) -> Build:
    key = kernel.identity, tuple(bounds), capability, _toolchain()
    return Build("cuda", key, kernel, _cubin, (blank(args), bounds, capability), capability)


class _Trial(NamedTuple):
    values: Reals


def trial() -> Callable[[_Trial], None]:
    def kernel(args: _Trial) -> None:
        args.values[0] += 1.0

    return kernel


def _driver_needed(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    compile_kernel(kernel, _Trial(None), Bounds(32, 1), capability)
    return b"%d" % linker_major()


def trial_build(capability: tuple[int, int]) -> Build:
    """Return a build whose result is the major CUDA version of the code that this environment makes."""
    key = "driver needed", capability, _toolchain()
    return Build("cuda", key, Kernel(trial), _driver_needed, (capability,), capability)
