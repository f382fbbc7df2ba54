"""What a CUDA thread can do beyond arithmetic, as inline PTX. Blocks and grids have one dimension.

These functions exist only inside kernels. Call them as `simt.name(...)`, so that the tests can put an
emulation in their place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbasht._compiler.language import F64, I32, I64, Complexes, Longs, Reals, bits_of, compiles

float64, int64 = types.float64, types.int64
_EXPONENT = 0xFF << 23  # the bits of a float32's exponent
_RECIPROCAL = 2 * 127 << 23  # less a power of two's bits, this gives those of its reciprocal


def _outside_a_kernel() -> Any:
    raise RuntimeError("this function only exists inside a CUDA kernel")


def _ptx(builder: Any, result: Any, text: str, constraints: str, args: Any, *, volatile: bool = True) -> Any:
    """Emit inline PTX, in whose `text` .real stands for the type of the real operands.

    `constraints` has a letter for each operand: x for a real number, r for 32 bits and l for 64. A result's
    letter follows an =.
    """
    bits = next((bits_of(arg.type) for arg in args if isinstance(arg.type, ir.FloatType | ir.DoubleType)), 64)
    text = text.replace(".real", f".f{bits}")
    constraints = constraints.replace("x", "d" if bits == 64 else "f")
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(ir.InlineAsm(kind, text, constraints, side_effect=volatile), args)


def _nvvm(builder: Any, name: str, result: Any, args: Any = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.nvvm.{name}"), args)


def thread() -> int:
    """Return CUDA's threadIdx.x."""
    return _outside_a_kernel()


def threads() -> int:
    """Return CUDA's blockDim.x."""
    return _outside_a_kernel()


def block() -> int:
    """Return CUDA's blockIdx.x."""
    return _outside_a_kernel()


def blocks() -> int:
    """Return CUDA's gridDim.x."""
    return _outside_a_kernel()


def _special_register(name: str) -> Callable[..., Any]:
    return lambda context, builder, signature, args: builder.zext(
        _nvvm(builder, f"read.ptx.sreg.{name}.x", I32), I64
    )


for _function, _register in (thread, "tid"), (threads, "ntid"), (block, "ctaid"), (blocks, "nctaid"):
    compiles(_function, int64)(_special_register(_register))


def barrier() -> None:
    """Wait for the whole block, all of whose threads must make this very call."""
    _outside_a_kernel()


@compiles(barrier, types.void)
def _barrier(context: Any, builder: Any, signature: Any, args: Any) -> None:
    _nvvm(builder, "barrier0", ir.VoidType())


def staggered_barrier() -> None:
    """Wait for the whole block, whose warps may each arrive at a different call of this."""
    _outside_a_kernel()


@compiles(staggered_barrier, types.void)
def _staggered_barrier(context: Any, builder: Any, signature: Any, args: Any) -> None:
    _ptx(builder, ir.VoidType(), "barrier.sync 0;", "~{memory}", args)


def shared_complexes() -> Complexes:
    """Return the block's shared memory, whose size the launch gives, as complex numbers."""
    return _outside_a_kernel()


def shared_reals() -> Reals:
    """Return the block's shared memory as real numbers."""
    return _outside_a_kernel()


def shared_longs() -> Longs:
    """Return the block's shared memory as 64-bit integers."""
    return _outside_a_kernel()


@compiles(shared_reals, types.CPointer(float64))
@compiles(shared_longs, types.CPointer(int64))
@compiles(shared_complexes, types.CPointer(types.complex128))
def _shared(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    memory = builder.module.globals.get("shared_memory")
    if memory is None:  # an external array of no length in address space 3 is dynamic shared memory
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(F64, 0), "shared_memory", addrspace=3)
        memory.linkage = "external"
        memory.align = 16
    generic = builder.addrspacecast(memory, ir.ArrayType(F64, 0).as_pointer())
    return builder.bitcast(generic, context.get_value_type(signature.return_type))


def shuffle(value: float, lane: int) -> float:
    """Return the `value` of another lane of the warp. All 32 lanes must call this."""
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


def ballot(vote: bool) -> int:
    """Return every lane's `vote` as one bit. All 32 lanes must call this."""
    return _outside_a_kernel()


@compiles(ballot, lambda vote: int64(types.int32))
def _ballot(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    text = "{ .reg .pred vote; setp.ne.b32 vote, $1, 0; vote.sync.ballot.b32 $0, vote, -1; }"
    return builder.zext(_ptx(builder, I32, text, "=r,r", args), I64)


def count_bits(value: int) -> int:
    """Count the ones in a 32-bit value."""
    return value.bit_count()


@compiles(count_bits, lambda value: int64(types.uint32))
def _count_bits(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.zext(_ptx(builder, I32, "popc.b32 $0, $1;", "=r,r", args, volatile=False), I64)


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


def prefetch(pointer: Any) -> None:
    """Ask for a line of 128 bytes of global memory to be brought into the L2 cache, and do not wait."""


@compiles(prefetch, lambda pointer: types.void(pointer))
def _prefetch(context: Any, builder: Any, signature: Any, args: Any) -> None:
    _ptx(builder, ir.VoidType(), "prefetch.global.L2 [$0];", "l", [builder.ptrtoint(args[0], I64)])


def less_u32(a: int, b: int) -> bool:
    """Return a < b for the lowest 32 bits, without signs. Comparing 64 bits takes two instructions."""
    return a & 0xFFFFFFFF < b & 0xFFFFFFFF


@compiles(less_u32, lambda a, b: types.boolean(types.uint32, types.uint32))
def _less_u32(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.icmp_unsigned("<", *args)


def opaque(value: int) -> int:
    """Hide a 32-bit value from the optimiser, which might otherwise fill registers with what it implies."""
    return value


@compiles(opaque, lambda value: int64(types.int32))
def _opaque(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.sext(_ptx(builder, I32, "mov.b32 $0, $1;", "=r,r", args), I64)


def keep_rolled() -> None:
    """Tell the assembler not to unroll the loop that starts with this call."""


@compiles(keep_rolled, types.void)
def _keep_rolled(context: Any, builder: Any, signature: Any, args: Any) -> None:
    # \22 is LLVM's escape for a double quote.
    _ptx(builder, ir.VoidType(), r".pragma \22nounroll\22;", "", args)


def rough_inverse_root(value: float) -> float:
    """Return 1 / √value, to about 22 bits."""
    return _outside_a_kernel()


@compiles(rough_inverse_root, lambda value: float64(float64))
def _rough_inverse_root(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return _ptx(builder, args[0].type, "rsqrt.approx.ftz.real $0, $1;", "=x,x", args, volatile=False)


def mma_8x8x4(c: Reals, a: float, b: float) -> None:
    """C += A B for a warp. Lane 4 g + t holds A[g, t], B[t, g], and C[g, 2t : 2t + 2] in c[0:2]."""
    _outside_a_kernel()


def mma_16x8x4(c: Reals, a_top: float, a_bottom: float, b: float) -> None:
    """Do as `mma_8x8x4` with 8 more rows. The lane adds A[g + 8, t], and C[g + 8, 2t : 2t + 2] in c[2:4]."""
    _outside_a_kernel()


def _accumulate(builder: Any, c: Any, count: int, text: str, factors: Any, constraint: str) -> None:
    cells = [builder.gep(c, [I32(index)]) for index in range(count)]
    before = [builder.load(cell) for cell in cells]
    constraints = ",".join(["=x"] * count + [constraint] * len(factors) + ["x"] * count)
    sums = _ptx(
        builder, ir.LiteralStructType([before[0].type] * count), text, constraints, [*factors, *before]
    )
    for index, cell in enumerate(cells):
        builder.store(builder.extract_value(sums, index), cell)


def _mma(shape: str, operands: str, count: int) -> Callable[..., None]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        text = f"mma.sync.aligned.{shape}.row.col.f64.f64.f64.f64 {operands};"
        _accumulate(builder, args[0], count, text, args[1:], "x")

    return emit


compiles(mma_8x8x4, lambda c, a, b: types.void(c, float64, float64))(
    _mma("m8n8k4", "{$0,$1}, {$2}, {$3}, {$4,$5}", 2)
)
compiles(mma_16x8x4, lambda c, top, bottom, b: types.void(c, float64, float64, float64))(
    _mma("m16n8k4", "{$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10}", 4)
)


def mma_halves_16x8x8(c: Reals, a_top: float, a_bottom: float, b: float) -> None:
    """Do as `mma_16x8x4` in single precision, where each operand is a word of two float16 terms."""
    _outside_a_kernel()


def mma_halves_16x8x16(c: Reals, a_top: complex, a_bottom: complex, b: complex) -> None:
    """Do as `mma_halves_16x8x8`, with two such words for each operand."""
    _outside_a_kernel()


def _mma_halves(shape: str, operands: str) -> Callable[..., None]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        words = args[1:]
        if isinstance(signature.args[1], types.Complex):
            words = [builder.extract_value(pair, part) for pair in words for part in range(2)]
        text = f"mma.sync.aligned.{shape}.row.col.f32.f16.f16.f32 {operands};"
        _accumulate(builder, args[0], 4, text, [builder.bitcast(word, I32) for word in words], "r")

    return emit


compiles(mma_halves_16x8x8, lambda c, top, bottom, b: types.void(c, top, bottom, b))(
    _mma_halves("m16n8k8", "{$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10}")
)
compiles(mma_halves_16x8x16, lambda c, top, bottom, b: types.void(c, top, bottom, b))(
    _mma_halves("m16n8k16", "{$0,$1,$2,$3}, {$4,$6,$5,$7}, {$8,$9}, {$10,$11,$12,$13}")
)


def split_into_halves(a: float, b: float) -> complex:
    """Return two words: `a` and `b` rounded to float16, and the remainders. This needs single precision."""
    values = np.array([a, b], np.float32)
    high = values.astype(np.float16)
    return complex(*np.concatenate([high, (values - high).astype(np.float16)]).view(np.float32))


@compiles(split_into_halves, lambda a, b: types.complex128(float64, float64))
def _split_into_halves(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    text = (
        "{ .reg .b16 a, b; .reg .f32 x, y;"
        "cvt.rn.f16.f32 a, $2; cvt.rn.f16.f32 b, $3; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"
        "sub.f32 x, $2, x; sub.f32 y, $3, y; mov.b32 $0, {a, b};"
        "cvt.rn.f16.f32 a, x; cvt.rn.f16.f32 b, y; mov.b32 $1, {a, b}; }"
    )
    words = _ptx(builder, ir.LiteralStructType([I32] * 2), text, "=r,=r,x,x", args, volatile=False)
    parts = [builder.bitcast(builder.extract_value(words, part), args[0].type) for part in range(2)]
    return cgutils.pack_struct(builder, parts)


def power_of_two(value: float) -> complex:
    """Return the greatest power of two up to a positive, normal float32, and its reciprocal."""
    bits = int(np.float32(value).view(np.int32)) & _EXPONENT
    return complex(*np.array([bits, _RECIPROCAL - bits], np.int32).view(np.float32))


@compiles(power_of_two, lambda value: types.complex128(float64))
def _power_of_two(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    bits = builder.and_(builder.bitcast(args[0], I32), I32(_EXPONENT))
    parts = bits, builder.sub(I32(_RECIPROCAL), bits)
    return cgutils.pack_struct(builder, [builder.bitcast(part, args[0].type) for part in parts])


def larger_magnitude(a: float, b: float) -> float:
    """Return the larger of |a| and |b|, where NaN counts as the smaller."""
    return float(np.fmax(abs(a), abs(b)))


@compiles(larger_magnitude, lambda a, b: float64(float64, float64))
def _larger_magnitude(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    text = "{ .reg .real a, b; abs.real a, $1; abs.real b, $2; max.real $0, a, b; }"
    return _ptx(builder, args[0].type, text, "=x,x,x", args, volatile=False)
