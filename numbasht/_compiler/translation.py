"""Translate a kernel's Python to LLVM modules, with only those of Numba's passes that kernels need.

Numba would take each helper through forty passes and, on a CPU, optimise it and make its machine code, only
to inline it and start again. Here a helper is typed once for each set of argument types, and lowered once
if it is called. Optimising is left to the device's compiler, which sees the whole kernel.

For single precision every type is narrowed between typing and lowering, constants and pointers included, so
one source serves both precisions.
"""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

from numba import types
from numba.core import (
    analysis,
    bytecode,
    compiler,
    config,
    errors,
    funcdesc,
    interpreter,
    ir,
    ir_utils,
    lowering,
    postproc,
    rewrites,
    ssa,
    targetconfig,
    transforms,
    typed_passes,
    typeinfer,
)
from numba.core.compiler_lock import global_compiler_lock

# Python's builtins that kernels have their own definitions of, as Numba's would be compiled for the host.
SUBSTITUTES: dict[Any, Any] = {}


def _substitute_builtins(code: Any) -> None:
    for block in code.blocks.values():
        for assignment in block.find_insts(ir.Assign):
            if isinstance(found := assignment.value, ir.Global) and callable(found.value):
                found.value = SUBSTITUTES.get(found.value, found.value)


def narrowed(kind: Any) -> Any:
    """Return a Numba type's counterpart in single precision. Our vector types name their own."""
    if isinstance(kind, types.Float | types.Complex):
        return types.float32 if isinstance(kind, types.Float) else types.complex64
    if isinstance(kind, types.CPointer):
        return types.CPointer(narrowed(kind.dtype))
    if isinstance(kind, types.BaseTuple) and (parts := tuple(map(narrowed, kind))) != tuple(kind):
        return types.BaseTuple.from_types(parts, getattr(kind, "instance_class", None))
    return getattr(kind, "in_single", kind)


class _Lowering(lowering.Lower):
    """Numba's lowering, with the schoolbook product of complex numbers.

    From Python 3.14 on, Numba's own product tests each result for NaN and tries to recover an infinity. Those
    branches keep loops from being unrolled or vectorised.
    """

    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Any:
        kind = self.fndesc.calltypes[expr].return_type
        if op is not operator.mul or not isinstance(kind, types.Complex):
            return super().lower_binop(resty, expr, op)
        context, builder = self.context, self.builder
        z, w = (
            context.make_complex(
                builder, kind, context.cast(builder, self.loadvar(name), self.typeof(name), kind)
            )
            for name in (expr.lhs.name, expr.rhs.name)
        )
        a, b, c, d = z.real, z.imag, w.real, w.imag
        ac, bd, ad, bc = (builder.fmul(*pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
        product = context.make_complex(builder, kind)
        product.real = builder.fsub(ac, bd)
        product.imag = builder.fadd(ad, bc)
        return context.cast(builder, product._getvalue(), kind, resty)

    def interleave_loops(self, vectors: int) -> None:
        """Ask LLVM to take so many vectors in each iteration of the loops that have been lowered."""
        module = self.module
        hint = module.add_metadata(
            ["llvm.loop.interleave.count", self.context.get_constant(types.int32, vectors)]
        )
        for header in analysis.compute_cfg_from_blocks(self.blocks).loops():
            identity = module.add_metadata([f"{self.function.name} {header}"])
            identity.operands = identity, hint  # LLVM wants a loop's node to start with itself.
            for block in self.function.blocks:
                if self.blkmap[header] in block.terminator.operands:
                    block.terminator.set_metadata("llvm.loop", identity)


class Translator:
    """The front end for one precision, and for the device that Numba's target `context` describes."""

    current: ClassVar[Translator]  # while Numba's lock is held

    def __init__(self, context: Any, single: bool) -> None:
        self.in_precision: Callable[[Any], Any] = narrowed if single else lambda kind: kind
        self.context = context
        self.typing = context.typing_context
        self._flags = compiler.Flags()
        self._flags.no_cpython_wrapper = self._flags.no_cfunc_wrapper = self._flags.forceinline = True
        self._flags.error_model = "numpy"
        self._functions: dict[tuple[Any, ...], Function] = {}
        self._calls: dict[tuple[Any, ...], Any] = {}

    @contextmanager
    def translating(self) -> Iterator[None]:
        with global_compiler_lock, targetconfig.ConfigStack().enter(self._flags):
            # NUMBA_DISABLE_JIT is for debugging the user's own functions. Kernels must be compiled.
            disabled = config.DISABLE_JIT
            collecting = gc.isenabled()
            config.DISABLE_JIT = False
            gc.disable()  # nearly all that is made here is kept
            try:
                Translator.current = self
                self.typing.refresh()
                self.context.refresh()
                yield
            finally:
                config.DISABLE_JIT = disabled
                if collecting:
                    gc.enable()

    def function(self, source: Callable[..., Any], args: tuple[Any, ...]) -> Function:
        if (source, args := tuple(map(self.in_precision, args))) not in self._functions:
            self._functions[source, args] = Function(self, source, args)
        return self._functions[source, args]

    def resolve_call(self, callee: Any, args: Any, keywords: dict[str, Any]) -> Any:
        """Remember the typing of calls, as inference asks several times and Numba tries every definition."""
        if (key := (callee, tuple(args), *keywords.items())) not in self._calls:
            call = self.typing.resolve_function_type(callee, args, keywords)
            if call and (narrow_args := tuple(map(self.in_precision, call.args))) != call.args:
                # Lowering looks a definition up by the types of its arguments. Ours serve any precision.
                found = self.typing.resolve_function_type(callee, narrow_args, keywords)
                if definitions := getattr(callee, "_impl_keys", None):
                    definitions[narrow_args] = definitions[found.args]
            self._calls[key] = call
        return self._calls[key]


class Function:
    """A Python function with the types of its arguments. To Numba's lowering it is a code library."""

    def __init__(self, translator: Translator, source: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._translator = translator
        self._interleaving = getattr(source, "interleaving", 0)
        in_precision = translator.in_precision
        args = tuple(map(in_precision, args))
        identity = bytecode.FunctionIdentity.from_function(source)
        code = interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))
        _substitute_builtins(code)
        code.blocks = transforms.canonicalize_cfg(code.blocks)
        analysis.dead_branch_prune(code, args)
        state = SimpleNamespace(func_ir=code, typemap=None, calltypes=None)
        rewrites.rewrite_registry.apply("before-inference", state)  # finds constant indices
        self.code = code = ssa.reconstruct_ssa(code)
        code._definitions = ir_utils.build_definitions(code.blocks)

        warnings = errors.WarningsFixer(errors.NumbaWarning)
        inference = typeinfer.TypeInferer(translator.typing, code, warnings)
        inference.resolve_call = translator.resolve_call
        with translator.typing.callstack.register(translator.context.target, inference, identity, args):
            for index, (name, kind) in enumerate(zip(code.arg_names, args, strict=True)):
                inference.seed_argument(name, index, kind)
            inference.build_constraint()
            inference.propagate()
            kinds, result, calls = inference.unify()
        self._types = {name: in_precision(kind) for name, kind in kinds.items()}
        self._call_types = {
            site: call
            and call.replace(
                return_type=in_precision(call.return_type), args=tuple(map(in_precision, call.args))
            )
            for site, call in calls.items()
        }
        self._result = in_precision(result)
        self.signature = self._result(*args)
        self.callees: dict[Any, None] = {}  # functions, and libraries with Numba's own definitions

    @cached_property
    def descriptor(self) -> Any:
        """Lower the function into `module`, and return what a caller needs to call it."""
        self.code = typed_passes.PreLowerStripPhis()._strip_phi_nodes(self.code)
        postproc.PostProcessor(self.code).run(emit_dels=True)  # as Numba does, for the same code
        context = self._translator.context
        descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            self.code,
            self._types,
            self._result,
            self._call_types,
            mangler=context.mangler,
            inline=True,
            noalias=False,
            abi_tags=(),
        )
        lower = _Lowering(context, self, descriptor, self.code, metadata={})
        with lower.context.push_code_library(self):
            lower.lower()
        if self._interleaving:
            lower.interleave_loops(self._interleaving)
        return descriptor

    def call(self, context: Any, builder: Any, args: Any) -> Any:
        """Emit a call of this function from the one that is being lowered."""
        context.add_linking_libs([self])
        return context.call_internal(builder, self.descriptor, self.signature, args)

    def create_ir_module(self, name: str) -> Any:
        return self._translator.context.create_module(name)

    def add_ir_module(self, module: Any) -> None:
        self.module = module

    def add_linking_library(self, library: Any) -> None:
        self.callees[library] = None

    def reach(self) -> dict[Any, None]:
        """Return all that the function calls, directly or not, each once."""
        found = dict(self.callees)
        for callee in self.callees:
            if isinstance(callee, Function):
                found |= callee.reach()
        return found
