"""What a CUDA thread can do beyond arithmetic, as inline PTX. Blocks and grids have one dimension.

These functions exist only inside kernels. Call them as `simt.name(...)`, so that the tests can put an
emulation in their place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbasht.kernels.language import F64, I32, I64, Complexes, Longs, Reals, bits_of, compiles

float64, int64 = types.float64, types.int64


def _outside_a_kernel() -> Any:
    raise RuntimeError("this function only exists inside a CUDA kernel")


def _ptx(builder: Any, result: Any, text: str, constraints: str, args: Any, *, volatile: bool = True) -> Any:
    """`constraints` has a letter for each operand: x a real number, r 32 bits, l 64 bits, = for a result.

    In `text`, .real is the type of those real numbers.
    """
    bits = next((bits_of(arg.type) for arg in args if isinstance(arg.type, ir.FloatType | ir.DoubleType)), 64)
    text, constraints = (
        text.replace(".real", f".f{bits}"),
        constraints.replace("x", "d" if bits == 64 else "f"),
    )
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(ir.InlineAsm(kind, text, constraints, side_effect=volatile), args)


def _nvvm(builder: Any, name: str, result: Any, args: Any = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.nvvm.{name}"), args)


def thread() -> int:
    return _outside_a_kernel()


def threads() -> int:
    return _outside_a_kernel()


def block() -> int:
    return _outside_a_kernel()


def blocks() -> int:
    return _outside_a_kernel()


def _special_register(name: str) -> Callable[..., Any]:
    return lambda context, builder, signature, args: builder.zext(
        _nvvm(builder, f"read.ptx.sreg.{name}.x", I32), I64
    )


for _function, _register in (thread, "tid"), (threads, "ntid"), (block, "ctaid"), (blocks, "nctaid"):
    compiles(_function, int64)(_special_register(_register))


def barrier() -> None:
    """Wait for the whole block."""
    _outside_a_kernel()


@compiles(barrier, types.void)
def _barrier(context: Any, builder: Any, signature: Any, args: Any) -> None:
    _nvvm(builder, "barrier0", ir.VoidType())


def shared_complexes() -> Complexes:
    """The block's shared memory, whose size the launch gives."""
    return _outside_a_kernel()


def shared_longs() -> Longs:
    """The same memory."""
    return _outside_a_kernel()


@compiles(shared_longs, types.CPointer(int64))
@compiles(shared_complexes, types.CPointer(types.complex128))
def _shared(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    memory = builder.module.globals.get("shared_memory")
    if memory is None:  # an external array of no length in address space 3 is dynamic shared memory
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(F64, 0), "shared_memory", addrspace=3)
        memory.linkage, memory.align = "external", 16
    generic = builder.addrspacecast(memory, ir.ArrayType(F64, 0).as_pointer())
    return builder.bitcast(generic, context.get_value_type(signature.return_type))


def shuffle(value: float, lane: int) -> float:
    """The `value` of another lane of the warp. All 32 lanes must call it."""
    return _outside_a_kernel()


@compiles(shuffle, lambda value, lane: float64(float64, types.int32))
def _shuffle(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    # A shuffle moves 32 bits, so a double takes two. 31 is the last lane, and -1 the mask of all lanes.
    if args[0].type != F64:
        return _ptx(builder, args[0].type, "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=x,x,r", args)
    text = (
        "{ .reg .b32 low, high; mov.b64 {low, high}, $1;"
        "shfl.sync.idx.b32 low, low, $2, 31, -1; shfl.sync.idx.b32 high, high, $2, 31, -1;"
        "mov.b64 $0, {low, high}; }"
    )
    return _ptx(builder, F64, text, "=x,x,r", args)


def add_to(pointer: Reals, value: float) -> None:
    """Add to global memory without waiting for it."""
    _outside_a_kernel()


@compiles(add_to, lambda pointer, value: types.void(pointer, float64))
def _add_to(context: Any, builder: Any, signature: Any, args: Any) -> None:
    _ptx(
        builder,
        ir.VoidType(),
        "red.global.add.real [$0], $1;",
        "l,x",
        [builder.ptrtoint(args[0], I64), args[1]],
    )


def opaque(value: int) -> int:
    """A 32-bit `value`, hidden from the optimiser, which may else fill the registers with what it implies."""
    return value


@compiles(opaque, lambda value: int64(types.int32))
def _opaque(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.sext(_ptx(builder, I32, "mov.b32 $0, $1;", "=r,r", args), I64)


def keep_rolled() -> None:
    """At the top of a loop, tells the assembler not to unroll it."""


@compiles(keep_rolled, types.void)
def _keep_rolled(context: Any, builder: Any, signature: Any, args: Any) -> None:
    # \22 is LLVM's escape for a double quote.
    _ptx(builder, ir.VoidType(), r".pragma \22nounroll\22;", "", args)


def rough_inverse_root(value: float) -> float:
    """1 / √value, to about 22 bits."""
    return _outside_a_kernel()


@compiles(rough_inverse_root, lambda value: float64(float64))
def _rough_inverse_root(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return _ptx(builder, args[0].type, "rsqrt.approx.ftz.real $0, $1;", "=x,x", args, volatile=False)


def mma_8x8x4(c: Reals, a: float, b: float) -> None:
    """C += A B for a warp. Lane 4 g + t holds A[g, t], B[t, g], and C[g, 2t : 2t + 2] in c[0:2]."""
    _outside_a_kernel()


def mma_16x8x4(c: Reals, a_top: float, a_bottom: float, b: float) -> None:
    """The same with 8 more rows: the lane also holds A[g + 8, t], and C[g + 8, 2t : 2t + 2] in c[2:4]."""
    _outside_a_kernel()


def _mma(shape: str, operands: str, count: int) -> Callable[..., None]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cells = [builder.gep(args[0], [I32(index)]) for index in range(count)]
        inputs = [*args[1:], *(builder.load(cell) for cell in cells)]
        text = f"mma.sync.aligned.{shape}.row.col.f64.f64.f64.f64 {operands};"
        constraints = ",".join(["=x"] * count + ["x"] * len(inputs))
        sums = _ptx(builder, ir.LiteralStructType([F64] * count), text, constraints, inputs)
        for index, cell in enumerate(cells):
            builder.store(builder.extract_value(sums, index), cell)

    return emit


compiles(mma_8x8x4, lambda c, a, b: types.void(c, float64, float64))(
    _mma("m8n8k4", "{$0,$1}, {$2}, {$3}, {$4,$5}", 2)
)
compiles(mma_16x8x4, lambda c, top, bottom, b: types.void(c, float64, float64, float64))(
    _mma("m16n8k4", "{$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10}", 4)
)
