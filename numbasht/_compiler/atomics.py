"""What a CPU thread can do beyond arithmetic: count atomically, call C, and set its rounding mode."""

from __future__ import annotations

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from numbasht._compiler.language import I32, I64, Longs, compiles

_IS_X86, _IS_ARM = (
    binding.get_process_triple().startswith(names) for names in ("x86_64", ("aarch64", "arm64"))
)
IEEE_MODE = 0x1F80 if _IS_X86 else 0  # rounding to nearest, with no flush to zero, which XLA turns on
FLUSHING_MODE = IEEE_MODE | (0x8040 if _IS_X86 else 1 << 24)  # subnormal numbers count as zero


def _native(*args: int) -> int:
    raise RuntimeError("this function only exists inside a compiled kernel")


def atomic_add(counter: Longs, amount: int) -> int:
    """Add `amount` to the counter, and return its value before."""
    return _native()


@compiles(atomic_add, lambda counter, amount: types.int64(counter, types.int64))
def _add_atomically(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.atomic_rmw("add", *args, "acq_rel")


def atomic_read(counter: Longs) -> int:
    """Read a counter. Whatever the thread that changed it wrote before is then visible too."""
    return _native()


@compiles(atomic_read, lambda counter: types.int64(counter))
def _read_atomically(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load_atomic(args[0], "acquire", 8)


def call_function(function: int, *args: Any) -> int:
    """Call the C function at this address, with integer arguments."""
    return _native()


@compiles(call_function, lambda *args: types.void(*map(types.unliteral, args)))
def _call_address(context: Any, builder: Any, signature: Any, args: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64] * (len(args) - 1))
    builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])


def words_at(address: int) -> Longs:
    """Turn an address into a pointer."""
    return _native()


@compiles(words_at, lambda address: types.CPointer(types.int64)(types.int64))
def _pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.inttoptr(args[0], context.get_value_type(signature.return_type))


def swap_mode(mode: int) -> int:
    """Set this thread's floating-point mode, which it inherited, and return the one before."""
    return _native()


@compiles(swap_mode, lambda mode: types.int64(types.int64))
def _swap_control_register(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    def call(name: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

    if _IS_X86:
        word = cgutils.alloca_once(builder, I32)
        call("llvm.x86.sse.stmxcsr", ir.VoidType(), word)
        before = builder.zext(builder.load(word), I64)
        builder.store(builder.trunc(args[0], I32), word)
        call("llvm.x86.sse.ldmxcsr", ir.VoidType(), word)
    elif _IS_ARM:
        before = call("llvm.aarch64.get.fpcr", I64)
        call("llvm.aarch64.set.fpcr", ir.VoidType(), args[0])
    else:
        before = args[0]
    return before
