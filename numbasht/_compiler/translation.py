"""From a kernel's Python to LLVM modules, with those of Numba's passes that the kernels' language needs.

Numba would take each helper through forty passes and, on a CPU, optimise it and make its machine code, only
to inline it and start again. Here a helper is typed once for each set of argument types, and lowered once
if it is called. Optimising is left to the device's compiler, which sees the whole kernel.

For single precision every type is narrowed between typing and lowering, constants and pointers included, so
one source serves both precisions.
"""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from types import SimpleNamespace
from typing import Any, ClassVar

from numba import types
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

_MODULES = (
    *("analysis", "bytecode", "errors", "funcdesc", "ir_utils", "postproc", "rewrites", "ssa"),
    *("targetconfig", "transforms", "typed_passes", "typeinfer"),
)


def narrowed(kind: Any) -> Any:
    """A Numba type's counterpart in single precision. The kernels' own types name theirs."""
    if isinstance(kind, types.Float | types.Complex):
        return types.float32 if isinstance(kind, types.Float) else types.complex64
    if isinstance(kind, types.CPointer):
        return types.CPointer(narrowed(kind.dtype))
    if isinstance(kind, types.BaseTuple) and (parts := tuple(map(narrowed, kind))) != tuple(kind):
        return types.BaseTuple.from_types(parts, getattr(kind, "instance_class", None))
    return getattr(kind, "in_single", kind)


class Translator(ABC):
    """One device's front end. numba-cuda has a copy of each of Numba's modules, in its own `package`."""

    current: ClassVar[Translator]  # while Numba's lock is held

    def __init__(self, package: str, target: Any, flags: Any, single: bool) -> None:
        self.own_type: Callable[[Any], Any] = narrowed if single else lambda kind: kind
        self.numba = SimpleNamespace(**{name: import_module(f"{package}.{name}") for name in _MODULES})
        self.typing, self.context, self.flags = target.typing_context, target.target_context, flags
        self._functions: dict[tuple[Any, ...], Function] = {}
        self._calls: dict[tuple[Any, ...], Any] = {}

    @abstractmethod
    def interpret(self, identity: Any, code: Any) -> Any:
        """Numba's representation of that bytecode."""

    @abstractmethod
    def lowering(self, function: Function, describe: Callable[..., Any]) -> Any:
        """A `Lower` that writes into `function`. `describe` makes a descriptor from the target's options."""

    @contextmanager
    def translating(self) -> Iterator[None]:
        with global_compiler_lock, self.numba.targetconfig.ConfigStack().enter(self.flags):
            # NUMBA_DISABLE_JIT is for debugging the user's own functions. Kernels must be compiled.
            disabled, config.DISABLE_JIT, collecting = config.DISABLE_JIT, False, gc.isenabled()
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
        if (source, args := tuple(map(self.own_type, args))) not in self._functions:
            self._functions[source, args] = Function(self, source, args)
        return self._functions[source, args]

    def resolve_call(self, callee: Any, args: Any, keywords: dict[str, Any]) -> Any:
        """Inference asks about each operator several times, and Numba tries every definition each time."""
        if (key := (callee, tuple(args), *keywords.items())) not in self._calls:
            call = self.typing.resolve_function_type(callee, args, keywords)
            if call and len(call.args) < len(args):  # `max` and `min` take theirs as one tuple
                call = self.typing.resolve_function_type(callee, tuple(map(self.own_type, args)), keywords)
            if call and (own := tuple(map(self.own_type, call.args))) != call.args:
                # Lowering looks a definition up by the types of its arguments. Ours serve any precision.
                found = self.typing.resolve_function_type(callee, own, keywords)
                if definitions := getattr(callee, "_impl_keys", None):
                    definitions[own] = definitions[found.args]
            self._calls[key] = call
        return self._calls[key]


class Function:
    """A Python function with the types of its arguments. To Numba's lowering it is a code library."""

    def __init__(self, translator: Translator, source: Callable[..., Any], args: tuple[Any, ...]) -> None:
        own, numba = translator.own_type, translator.numba
        self._translator, args = translator, tuple(map(own, args))
        identity = numba.bytecode.FunctionIdentity.from_function(source)
        code = translator.interpret(identity, numba.bytecode.ByteCode(identity))
        code.blocks = numba.transforms.canonicalize_cfg(code.blocks)
        numba.analysis.dead_branch_prune(code, args)
        state = SimpleNamespace(func_ir=code, typemap=None, calltypes=None)
        numba.rewrites.rewrite_registry.apply("before-inference", state)  # finds constant indices
        self.code = code = numba.ssa.reconstruct_ssa(code)
        code._definitions = numba.ir_utils.build_definitions(code.blocks)

        warnings = numba.errors.WarningsFixer(numba.errors.NumbaWarning)
        inference = numba.typeinfer.TypeInferer(translator.typing, code, warnings)
        inference.resolve_call = translator.resolve_call
        with translator.typing.callstack.register(translator.context.target, inference, identity, args):
            for index, (name, kind) in enumerate(zip(code.arg_names, args, strict=True)):
                inference.seed_argument(name, index, kind)
            inference.build_constraint()
            inference.propagate()
            kinds, result, calls = inference.unify()
        self._types = {name: own(kind) for name, kind in kinds.items()}
        self._call_types = {
            site: call and call.replace(return_type=own(call.return_type), args=tuple(map(own, call.args)))
            for site, call in calls.items()
        }
        self._result, self.signature = own(result), own(result)(*args)
        self.callees: dict[Any, None] = {}  # functions, and libraries with Numba's own definitions

    @cached_property
    def descriptor(self) -> Any:
        """Asking for it writes `module`."""
        numba = self._translator.numba
        self.code = numba.typed_passes.PreLowerStripPhis()._strip_phi_nodes(self.code)
        numba.postproc.PostProcessor(self.code).run(emit_dels=True)  # as Numba does, for the same code

        def describe(**options: Any) -> Any:
            return numba.funcdesc.PythonFunctionDescriptor.from_specialized_function(
                self.code,
                self._types,
                self._result,
                self._call_types,
                inline=True,
                noalias=False,
                abi_tags=(),
                **options,
            )

        lowering = self._translator.lowering(self, describe)
        with lowering.context.push_code_library(self):
            lowering.lower()
        return lowering.fndesc

    def create_ir_module(self, name: str) -> Any:
        return self._translator.context.create_module(name)

    def add_ir_module(self, module: Any) -> None:
        self.module, self.modules = module, [module]

    def add_linking_library(self, library: Any) -> None:
        self.callees[library] = None

    def reach(self) -> dict[Any, None]:
        """All that it calls, directly or not, each once."""
        found = dict(self.callees)
        for callee in self.callees:
            if isinstance(callee, Function):
                found |= callee.reach()
        return found
