"""Compile kernels for a GPU: Numba lowers them to LLVM code, NVVM makes PTX, and nvJitLink machine code.

Numba's own CUDA targets are not used. Kernels need none of their arrays or launches, and this way the same
front end serves both devices, on every Python that Numba runs on.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import callconv
from numba.core.base import BaseContext
from numba.core.registry import cpu_target

from numbasht._compiler import disk_cache
from numbasht._compiler.binding import Build, Kernel, blank
from numbasht._compiler.language import I32, Reals, numba_type
from numbasht._compiler.translation import Function, Translator

_TOOLCHAIN = (
    *("numba", "llvmlite", "cuda-bindings", "nvidia-nvvm", "nvidia-nvjitlink"),
    *("nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12"),
)
_TOOLKIT_VARIABLES = "CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME"
_TRIPLE = "nvptx64-nvidia-cuda"
_DATA_LAYOUT = (
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-"
    "v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)
_IR_VERSION = 2, 0
# Numba calls these as LLVM's intrinsics or as the C library's. NVVM has them in libdevice, as __nv_name.
_MATH = "sqrt|fabs|floor|ceil|trunc|rint|copysign|exp|log|log1p|pow|sin|cos|tan|asin|acos|atan|atan2|hypot"
_MATH_CALL = re.compile(rf'@"(?:llvm\.)?({_MATH})(?:\.f64|(\.f32|f))?"')


class CompileError(RuntimeError):
    """NVVM or the linker refused a kernel. The message has its log."""


class LinkError(CompileError):
    pass


def libdevice_path() -> Path:
    """Find NVVM's library of mathematics, or raise an ImportError if NVVM is not installed."""
    from cuda.pathfinder import BitcodeLibNotFoundError, find_bitcode_lib

    try:
        return Path(find_bitcode_lib("device"))
    except BitcodeLibNotFoundError as error:
        raise ImportError("NVVM is not installed") from error


def require_nvvm() -> None:
    """Raise an ImportError if NVVM is not installed.

    Importing the package that searches for it would add a tenth to a new process's first transform. So the
    compile cache keeps where NVVM was found, under all that steers the search.
    """
    key = "libdevice", sys.prefix, _toolchain(), [os.environ.get(name) for name in _TOOLKIT_VARIABLES]
    if not os.path.isfile(disk_cache.read("cuda", key) or ""):
        disk_cache.write("cuda", key, os.fsencode(libdevice_path()))


def linker_major() -> int:
    """Return the major version of the loaded linker: PyTorch's if that came first, or else the newest."""
    from cuda.bindings import nvjitlink

    return int(nvjitlink.version()[0])


class Bounds(NamedTuple):
    """The compiler fits the registers to this many blocks of this many threads on a multiprocessor."""

    threads: int
    blocks: int


class MachineCode(NamedTuple):
    cubin: bytes
    report: str  # registers, stack frame and spills


def _text(handle: int, size_of: Callable[[int], int], read: Callable[[int, bytearray], None]) -> str:
    text = bytearray(size_of(handle) + 1)
    read(handle, text)
    return text.decode(errors="replace").strip("\0 \n")


def _link(ptx: str, name: str, capability: tuple[int, int]) -> MachineCode:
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
        return MachineCode(bytes(cubin), _text(linker, nvjitlink.get_info_log_size, nvjitlink.get_info_log))
    except nvjitlink.nvJitLinkError as error:
        log = _text(linker, nvjitlink.get_error_log_size, nvjitlink.get_error_log) if linker else "no log"
        major, minor = nvjitlink.version()
        raise LinkError(
            f"nvJitLink {major}.{minor} failed on {name} for {arch} with {error}: {log}"
        ) from None
    finally:
        if linker:
            nvjitlink.destroy(linker)


def assemble(ptx: str, name: str, capability: tuple[int, int]) -> MachineCode:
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


class _NvptxContext(BaseContext):
    """The target that Numba lowers to for a GPU. It shares the CPU's numbers, tuples and ranges."""

    strict_alignment = True

    def init(self) -> None:
        self.error_model = callconv.create_error_model("numpy", self)  # so that dividing checks for no zero

    def load_additional_registries(self) -> None:
        from numba.cpython import mathimpl

        cpu_target.target_context.refresh()  # which imports the modules that define Python's builtins
        self.install_registry(mathimpl.registry)

    @cached_property
    def call_conv(self) -> Any:
        return callconv.MinimalCallConv(self)

    @cached_property
    def target_data(self) -> Any:
        return llvm.create_target_data(_DATA_LAYOUT)

    def codegen(self) -> None:
        """NVVM makes the machine code, so Numba has no generator of its own."""

    def create_module(self, name: str) -> Any:
        module = ir.Module(name)
        module.triple = _TRIPLE
        module.data_layout = _DATA_LAYOUT
        module.add_named_metadata("nvvmir.version", [I32(part) for part in _IR_VERSION])
        return module

    def compile_internal(self, builder: Any, impl: Any, sig: Any, args: Any, locals: Any = None) -> Any:
        """Numba writes a few operators in Python, which are translated as the kernels' helpers are."""
        callee = Translator.current.function(impl, sig.args)
        return self.cast(
            builder, callee.call(self, builder, args), callee.signature.return_type, sig.return_type
        )


@cache
def _translator(single: bool) -> Translator:
    # Kernels are typed as for a CPU. Only their lowering differs.
    return Translator(_NvptxContext(cpu_target.typing_context, "cpu"), single)


def _entry(context: Any, body: Function, name: str, bounds: Bounds) -> Any:
    """Return a module with the kernel itself, which takes each field of `body`'s tuple as a parameter."""
    module = context.create_module(name)
    packer = context.get_arg_packer(body.signature.args)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), packer.argument_types), name)
    builder = ir.IRBuilder(entry.append_basic_block())
    args = packer.from_arguments(builder, entry.args)
    context.call_internal_no_propagate(builder, body.descriptor, body.signature, args)
    builder.ret_void()
    for key, value in ("kernel", 1), ("maxntidx", bounds.threads), ("minctasm", bounds.blocks):
        module.add_named_metadata("nvvm.annotations", [entry, key, I32(value)])
    return module


def _modules(kernel: Kernel, args: Any, bounds: Bounds) -> list[str]:
    """Return the LLVM code of the kernel and of all that it calls."""
    source = kernel.build()
    translator = _translator(kernel.single)
    with translator.translating():
        body = Function(translator, source, (numba_type(args),))
        entry = _entry(translator.context, body, kernel.name, bounds)
    callees = [callee.module for callee in (body, *body.reach())]
    for function in (function for module in callees for function in module.functions):
        if not function.is_declaration:
            function.linkage = "linkonce_odr"  # so that none is left once it is inlined
    return [
        _MATH_CALL.sub(lambda call: f'@"__nv_{call[1]}{"f" if call[2] else ""}"', str(module))
        for module in (entry, *callees)
    ]


def _ptx(modules: list[str], name: str, capability: tuple[int, int]) -> str:
    from cuda.bindings import nvvm

    libdevice = libdevice_path().read_bytes()
    options = ["-arch=compute_{}{}".format(*capability), "-opt=3"]
    program = nvvm.create_program()
    try:
        for module in map(str.encode, modules):
            nvvm.add_module_to_program(program, module, len(module), name)
        nvvm.verify_program(program, len(options), options)
        nvvm.lazy_add_module_to_program(program, libdevice, len(libdevice), "libdevice")
        nvvm.compile_program(program, len(options), options)
        return _text(program, nvvm.get_compiled_result_size, nvvm.get_compiled_result)
    except nvvm.nvvmError as error:
        log = _text(program, nvvm.get_program_log_size, nvvm.get_program_log)
        raise CompileError(f"NVVM failed on {name} with {error}: {log}") from None
    finally:
        nvvm.destroy_program(program)


def compile_kernel(kernel: Kernel, args: Any, bounds: Bounds, capability: tuple[int, int]) -> MachineCode:
    """Return the machine code of `kernel`, given an example of its arguments."""
    return assemble(_ptx(_modules(kernel, args, bounds), kernel.name, capability), kernel.name, capability)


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
