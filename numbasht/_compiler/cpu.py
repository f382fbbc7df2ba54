"""Compile CPU kernels to C functions, which run without the GIL.

Numba's `parallel=True` is not used: it kills forked children, or aborts on calls from two threads.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import callconv, config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from numbasht._compiler.binding import Build, Kernel, blank
from numbasht._compiler.language import F64, I64, numba_type
from numbasht._compiler.translation import Function, Translator
from numbasht._threads import postponing_ctrl_c

Compiled = Callable[[int, int, int], None]  # It takes the arguments' address, the task and the thread.
_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

_compiled: dict[Kernel, Compiled] = {}

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compilation could never compile again.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@cache
def _translator(single: bool) -> Translator:
    context = cpu_target.target_context
    return Translator(context.subtarget(error_model=callconv.create_error_model("numpy", context)), single)


def _entry(context: Any, task: Function, stored: Any, name: str) -> Any:
    """Return a module with the C function that loads the arguments and calls `task`.

    In memory the arguments have the type `stored`, whose floats are doubles even for a single-precision task.
    """
    module = context.create_module(name)
    pointer = context.get_data_type(stored).as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, I64, I64]), name)
    builder = ir.IRBuilder(function.append_basic_block())
    address, *numbers = function.args
    words = context.get_arg_packer([stored]).as_arguments(
        builder, [context.unpack_value(builder, stored, address)]
    )
    packer = context.get_arg_packer(task.signature.args[:1])
    words = [
        (builder.fptrunc if word.type == F64 else builder.bitcast)(word, kind)
        for word, kind in zip(words, packer.argument_types, strict=True)
    ]
    (args,) = packer.from_arguments(builder, words)
    context.call_internal_no_propagate(builder, task.descriptor, task.signature, [args, *numbers])
    builder.ret_void()
    return module


@cache
def _simplified(function: Function) -> Any:
    # LLVM simplifies a function of no cost again, with its callees, before it inlines it. One that is forced
    # is inlined at once, which gave loops that were up to a tenth slower.
    module = llvm.parse_assembly(str(function.module).replace("alwaysinline", '"function-inline-cost"="0"'))
    passes, builder = cpu_target.target_context.codegen()._function_pass_manager()
    passes.run(module.get_function(function.descriptor.llvm_func_name), builder)
    return module


def _linked(kernel: Kernel, args: Any) -> Any:
    """Return one module with the kernel and every function that it calls."""
    source = kernel.build()
    translator = _translator(kernel.single)
    with translator.translating():
        task = Function(translator, source, (numba_type(args), types.int64, types.int64))
        module = llvm.parse_assembly(str(_entry(translator.context, task, numba_type(args), kernel.name)))
    for part in task, *task.reach():
        part_module = _simplified(part) if isinstance(part, Function) else part._get_module_for_linking()
        module.link_in(part_module, preserve=True)
    for value in *module.functions, *module.global_variables:
        if not value.is_declaration and value.name != kernel.name:
            value.linkage = "internal"  # LLVM then drops it once it is inlined.
    module.verify()
    return module


def compile_kernel(kernel: Kernel, args: Any) -> bytes:
    """Return an object file for this processor, given an example of the kernel's arguments."""
    with global_compiler_lock, postponing_ctrl_c():
        module = _linked(kernel, args)
        codegen = cpu_target.target_context.codegen()
        builder = codegen._pass_builder()
        builder.getModulePassManager().run(module, builder)
        return bytes(codegen._tm.emit_object(module))


def warm_up() -> None:
    """Load what the first compilation would."""
    with _translator(False).translating():
        pass


@cache
def _host() -> tuple[str, ...]:
    """Return the triple, the name and the features of the processor that Numba compiles for."""
    with postponing_ctrl_c():
        return tuple(cpu_target.target_context.codegen().magic_tuple())


def build(kernel: Kernel, args: Any) -> Build:
    """Return the recipe for a kernel's entry in the disk cache."""
    versions = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
    key = kernel.identity, versions, _host(), int(config.OPT)
    return Build("cpu", key, kernel, compile_kernel, (blank(args),))


def _load(name: str, code: bytes) -> Compiled:
    """Load an object file into an execution engine of its own, where no names clash."""
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function = _PROTOTYPE(engine.get_function_address(name))
    engine.detach()  # It must never be freed: launches hold bare addresses, and threads sleep in a kernel.
    return function


def compiled(kernel: Kernel, args: Any, obtain: Callable[[Build], bytes]) -> Compiled:
    """Return the C function for `kernel`, given an example of its arguments."""
    if kernel not in _compiled:
        with global_compiler_lock:
            if kernel not in _compiled:
                code = obtain(build(kernel, args))
                with postponing_ctrl_c():
                    _compiled[kernel] = _load(kernel.name, code)
    return _compiled[kernel]
