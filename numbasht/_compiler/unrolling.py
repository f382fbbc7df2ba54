"""Compile a helper that has no branches by tracing it: its arguments are stand-ins that emit LLVM code.

Python itself runs its loops, lists and calls, so a long helper compiles far faster than with `inline`.
Its integers have 32 bits, and an access to memory that may not be wanted is one predicated instruction.
The functions below `unrolled` are for use inside such helpers.
"""

from __future__ import annotations

from functools import partialmethod
from typing import Any, get_args, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbasht._compiler.language import I32, I64, Function, bits_of, compiles, load, store

_SHARED_SPACE = 3


class _Number:
    """The stand-in for a real number, an integer or a condition."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value

    def alike(self, other: Any) -> Any:
        return other.value if isinstance(other, _Number) else self.value.type(other)

    def _with(self, operation: str, other: Any) -> _Number:
        emit = getattr(
            self.builder, operation if isinstance(self.value.type, ir.IntType) else f"f{operation}"
        )
        return _Number(self.builder, emit(self.value, self.alike(other)))

    def _compared(self, relation: str, other: Any) -> _Number:
        return _Number(self.builder, self.builder.icmp_signed(relation, self.value, self.alike(other)))

    __add__ = __radd__ = partialmethod(_with, "add")
    __mul__ = __rmul__ = partialmethod(_with, "mul")
    __sub__ = partialmethod(_with, "sub")
    __and__ = partialmethod(_with, "and_")
    __rshift__ = partialmethod(_with, "ashr")
    __lt__ = partialmethod(_compared, "<")
    __le__ = partialmethod(_compared, "<=")

    def __neg__(self) -> _Number:
        return _Number(self.builder, self.alike(0 if self.value.type == I32 else -0.0)) - self

    def __abs__(self) -> _Number:
        return choose(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("an unrolled helper cannot branch on its arguments")

    def of_type(self, real: Any) -> Any:
        if self.value.type == real:
            return self.value
        return (self.builder.fpext if bits_of(real) == 64 else self.builder.fptrunc)(self.value, real)


class _Complex:
    def __init__(self, real: _Number, imag: _Number) -> None:
        self.real, self.imag = real, imag

    @classmethod
    def from_parts(cls, real: _Number, imag: _Number) -> _Complex:
        return cls(real, imag)

    @classmethod
    def of(cls, builder: Any, value: Any) -> _Complex:
        return cls(*(_Number(builder, builder.extract_value(value, part)) for part in range(2)))

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> _Complex:
        return _Complex(-self.real, -self.imag)

    def __mul__(self, other: _Complex | complex) -> _Complex:
        real, imag = self.real, self.imag
        return _Complex(real * other.real - imag * other.imag, real * other.imag + imag * other.real)


class _Pointer:
    """The stand-in for a pointer. A constant indexes a thread's private array, and a `_Number` memory."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.context = context
        self.builder = builder
        self.kind = kind
        self.value = value
        self.parts = 1 + isinstance(kind.dtype, types.Complex)
        self.part = context.get_value_type(getattr(kind.dtype, "underlying_float", kind.dtype))

    def __getitem__(self, index: int | _Number) -> _Complex:
        builder = self.builder
        kind = self.kind
        if isinstance(index, int):
            return _Complex.of(builder, builder.load(builder.gep(self.value, [I64(index)])))
        emit = self.context.get_function(load, kind.dtype(kind, types.int64))
        return _Complex.of(builder, emit(builder, (self.value, builder.sext(index.value, I64))))

    def __setitem__(self, index: int | _Number, number: _Complex) -> None:
        builder = self.builder
        kind = self.kind
        value = cgutils.pack_struct(builder, [number.real.of_type(self.part), number.imag.of_type(self.part)])
        if isinstance(index, int):
            builder.store(value, builder.gep(self.value, [I64(index)]))
        else:
            emit = self.context.get_function(store, types.void(kind, types.int64, kind.dtype))
            emit(builder, (self.value, builder.sext(index.value, I64), value))

    def access(self, index: _Number, wanted: _Number, shared: bool, stored: list[_Number] | None) -> Any:
        """Load or store if `wanted`. This is PTX, as the optimiser would branch round the whole address."""
        builder = self.builder
        parts = self.parts
        is_int = self.part == I32
        bits = 32 if is_int else bits_of(self.part)
        letter = "r" if is_int else "d" if bits == 64 else "f"
        nbytes = bits // 8 * parts
        if shared:
            base = builder.addrspacecast(self.value, self.value.type.pointee.as_pointer(_SHARED_SPACE))
            origin = builder.ptrtoint(base, I32)
            address = ".reg .b32 a; mad.lo.s32"
        else:
            origin = builder.ptrtoint(self.value, I64)
            address = ".reg .b64 a; mad.wide.s32"
        # The numbers are the first operands, and the address and the condition follow.
        numbers, form = ("{$0, $1}", f".v2.b{bits}") if parts == 2 else ("$0", f".b{bits}")
        space = "shared" if shared else "global"
        constraints = f"r,{'r' if shared else 'l'},r"
        text = f".reg .pred p; setp.ne.b32 p, ${parts + 2}, 0; {address} a, ${parts}, {nbytes}, ${parts + 1};"
        operands = [index.value, origin, builder.zext(wanted.value, I32)]
        if stored is None:
            text += "".join(f"mov.b{bits} ${part}, 0;" for part in range(parts))
            text = f"{text} @p ld.{space}{form} {numbers}, [a];"
            constraints = f"={letter}," * parts + constraints
            result = ir.LiteralStructType([self.part] * 2) if parts == 2 else self.part
        else:
            text = f"{text} @p st.{space}{form} [a], {numbers};"
            constraints = f"{letter}," * parts + constraints
            result = ir.VoidType()
            operands = [*(part.of_type(self.part) for part in stored), *operands]
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        value = builder.call(ir.InlineAsm(kind, f"{{ {text} }}", constraints, side_effect=True), operands)
        if stored is None:
            return _Complex.of(builder, value) if parts == 2 else _Number(builder, value)
        return None


def _stand_in(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseNamedTuple):
        fields = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        return kind.instance_class(*(_stand_in(context, builder, *field) for field in fields))
    if isinstance(kind, types.CPointer):
        return _Pointer(context, builder, kind, value)
    if isinstance(kind, types.Integer):
        return _Number(builder, context.cast(builder, value, kind, types.int32))
    return _Complex.of(builder, value) if isinstance(kind, types.Complex) else _Number(builder, value)


def unrolled(function: Function) -> Function:
    """Let kernels call `function`, which returns nothing, an int or a tuple of them. It stays as it is."""
    returned = get_type_hints(function)["return"]
    count = len(get_args(returned))
    result = types.UniTuple(types.int64, count) if count else types.int64 if returned is int else types.void

    @compiles(function, lambda *args: result(*map(types.unliteral, args)))
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = function(
            *(_stand_in(context, builder, *arg) for arg in zip(signature.args, args, strict=True))
        )
        if count:
            return cgutils.pack_array(builder, [builder.sext(number.value, I64) for number in given])
        return None if given is None else builder.sext(given.value, I64)

    return function


def word(value: int) -> int:
    """Mark a value as a signed 32-bit integer, which unlike after `as_uint32` the optimiser cannot widen."""
    if not -(2**31) <= value < 2**31:
        raise OverflowError(f"word({value})")
    return value


@compiles(word, lambda value: types.int64(types.int32))
def _word(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    same = ir.InlineAsm(ir.FunctionType(I32, [I32]), "mov.b32 $0, $1;", "=r,r")
    return builder.sext(builder.call(same, args), I64)


def choose(condition: Any, chosen: Any, other: Any) -> Any:
    """Return `chosen if condition else other`, without a branch."""
    if not isinstance(condition, _Number):
        return chosen if condition else other
    builder = condition.builder
    if isinstance(chosen, _Complex):
        return _Complex(
            choose(condition, chosen.real, other.real), choose(condition, chosen.imag, other.imag)
        )
    if isinstance(chosen, _Pointer):
        return _Pointer(
            chosen.context, builder, chosen.kind, builder.select(condition.value, chosen.value, other.value)
        )
    number = chosen if isinstance(chosen, _Number) else other
    return _Number(builder, builder.select(condition.value, number.alike(chosen), number.alike(other)))


def high_product(a: Any, b: Any) -> Any:
    """Return the upper 32 bits of the product of two unsigned 32-bit integers."""
    if not isinstance(a, _Number):
        return a * (b & 0xFFFFFFFF) >> 32
    kind = ir.FunctionType(I32, [I32, I32])
    emit = cgutils.get_or_insert_function(a.builder.module, kind, "llvm.nvvm.mulhi.ui")
    return _Number(a.builder, a.builder.call(emit, [a.value, b.value]))


def joined(real: Any, imaginary: Any) -> Any:
    """Make a complex number from its parts."""
    return (_Complex if isinstance(real, _Number) else complex)(real, imaginary)


def read(pointer: Any, index: Any, wanted: Any, shared: bool = False) -> Any:
    """Return an entry of global or `shared` memory if it is `wanted`, and otherwise 0."""
    if isinstance(pointer, _Pointer):
        return pointer.access(index, wanted, shared, None)
    return pointer[index] if wanted else 0


def write(pointer: Any, index: Any, value: Any, wanted: Any, shared: bool = False) -> None:
    """Store an entry in global or `shared` memory if it is `wanted`."""
    if isinstance(pointer, _Pointer):
        pointer.access(index, wanted, shared, [value.real, value.imag] if pointer.parts == 2 else [value])
    elif wanted:
        pointer[index] = value
