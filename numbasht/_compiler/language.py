"""The little language that kernels are written in.

A kernel is a plain Python function of one named tuple, whose fields are integers, floats, raw pointers
or other such tuples. Numba compiles it for either device. Given NumPy arrays in place of the pointers
it also runs as it stands, which is how the CUDA kernels are tested without a GPU.

`float`, `complex`, `Reals` and `Complexes` have the precision that the kernel is compiled for.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from numbasht._compiler.translation import SUBSTITUTES, Translator

Bytes: TypeAlias = Annotated[Any, types.uint8]
Singles: TypeAlias = Annotated[Any, types.float32]
Reals: TypeAlias = Annotated[Any, types.float64]
Complexes: TypeAlias = Annotated[Any, types.complex128]
Ints: TypeAlias = Annotated[Any, types.int32]
Longs: TypeAlias = Annotated[Any, types.int64]

Function = TypeVar("Function", bound=Callable[..., Any])
F64 = ir.DoubleType()
I32 = ir.IntType(32)
I64 = ir.IntType(64)


def compiles(
    function: Callable[..., Any], signature: Callable[..., Any], only_for: tuple[Any, ...] = ()
) -> Callable[[Function], Function]:
    """Decorate `emit(context, builder, signature, args)`, which writes the LLVM code for `function`.

    `signature` maps the arguments' types to the call's signature, or to None if they do not fit. A function
    with several such definitions names each one's argument types in `only_for`.
    """

    class Template(AbstractTemplate):
        key = function

        def generic(self, args: tuple[Any, ...], kws: dict[str, Any]) -> Any:
            return signature(*args)

    def register(emit: Function) -> Function:
        infer_global(function, types.Function(Template))
        lower_builtin(function, *(only_for or [types.VarArg(types.Any)]))(emit)
        return emit

    return register


def inline(function: Function) -> Function:
    """Let kernels call `function`. It stays an ordinary Python function."""

    @compiles(function, lambda *args: Translator.current.function(function, args).signature)
    def call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return Translator.current.function(function, signature.args).call(context, builder, args)

    return function


def interleaved(function: Function) -> Function:
    """Let a CPU take four vectors at once in the `while` loops of `function`.

    That suits a long chain of dependent steps, in which the processor cannot see as far as the next vector.
    LLVM loses the request as it simplifies a `for` loop.
    """
    vars(function)["interleaving"] = 4
    return function


def _define_extreme(builtin: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> None:
    """Give kernels `max` or `min` of several numbers. As in Python, the first of equals wins."""

    def extreme(*values: Any) -> Any:
        return builtin(*values)

    def signature(*kinds: Any) -> Any:
        common = Translator.current.typing.unify_types(*map(types.unliteral, kinds))
        return common(*[common] * len(kinds))

    @compiles(extreme, signature)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        compare = context.get_function(beats, types.boolean(*signature.args[:2]))
        best, *others = args
        for value in others:
            best = builder.select(compare(builder, (value, best)), value, best)
        return best

    SUBSTITUTES[builtin] = extreme


_define_extreme(max, operator.gt)
_define_extreme(min, operator.lt)


def _truncate(value: Any) -> int:
    """Kernels call this for `int`. An integer keeps its width."""
    return int(value)


@compiles(_truncate, lambda value: (value if isinstance(value, types.Integer) else types.int64)(value))
def _emit_truncate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return context.cast(builder, args[0], signature.args[0], signature.return_type)


SUBSTITUTES[int] = _truncate


def field_types(record: type) -> list[Any]:
    return list(get_type_hints(record, include_extras=True).values())


def _annotated_type(annotation: Any) -> Any:
    if hasattr(annotation, "__metadata__"):
        return types.CPointer(annotation.__metadata__[0])
    if get_origin(annotation) is tuple:
        return types.Tuple(list(map(_annotated_type, get_args(annotation))))
    if issubclass(annotation, tuple):
        return types.BaseTuple.from_types(list(map(_annotated_type, field_types(annotation))), annotation)
    return {int: types.int64, float: types.float64}[annotation]


def numba_type(args: tuple[Any, ...]) -> Any:
    """Return the Numba type of a named tuple, from its annotations, or of a plain tuple of named ones."""
    if type(args) is tuple:
        return types.Tuple([numba_type(part) for part in args])
    return _annotated_type(type(args))


def advance(pointer: Any, count: int) -> Any:
    """Return a pointer to the entry that lies `count` further on."""
    return pointer[count:]


@compiles(advance, lambda pointer, count: pointer(pointer, types.int64))
def _advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]], inbounds=True)


def bits_of(real: Any) -> int:
    """Return the width of one of LLVM's two floating-point types."""
    return 64 if real == F64 else 32


def _pair_pointer(builder: Any, pointer: Any, index: Any, real: Any) -> tuple[Any, int]:
    """Return a complex number's address as a vector's, and the alignment that the target may assume."""
    address = builder.bitcast(
        builder.gep(pointer, [index], inbounds=True), ir.VectorType(real, 2).as_pointer()
    )
    return address, bits_of(real) // (4 if builder.module.triple.startswith("nvptx") else 8)


def load(pointer: Complexes, index: int) -> complex:
    """Return `pointer[index]` in one access to memory, where indexing would make two."""
    return complex(pointer[index])


@compiles(load, lambda pointer, index: types.complex128(pointer, types.int64))
def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    real = context.get_value_type(signature.return_type.underlying_float)
    address, alignment = _pair_pointer(builder, args[0], args[1], real)
    pair = builder.load(address, align=alignment)
    return cgutils.pack_struct(builder, [builder.extract_element(pair, I32(part)) for part in range(2)])


def store(pointer: Complexes, index: int, value: complex) -> None:
    pointer[index] = value


@compiles(store, lambda pointer, index, value: types.void(pointer, types.int64, types.complex128))
def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    pair = ir.VectorType(real := args[2].type.elements[0], 2)(ir.Undefined)
    for part in range(2):
        pair = builder.insert_element(pair, builder.extract_value(args[2], part), I32(part))
    address, alignment = _pair_pointer(builder, args[0], args[1], real)
    builder.store(pair, address, align=alignment)


def fma(a: float, b: float, c: float) -> float:
    """Return a b + c, rounded once."""
    return float(Fraction(a) * Fraction(b) + Fraction(c))


@compiles(fma, lambda a, b, c: types.float64(types.float64, types.float64, types.float64))
def _fma(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = ir.FunctionType(real := args[0].type, [real] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.f{bits_of(real)}"), args
    )


def one_over(value: float) -> float:
    """Return 1 / value for a value far from the ends of the range, where a GPU's division calls a routine."""
    return 1.0 / value


@compiles(one_over, lambda value: types.float64(types.float64))
def _one_over(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    real = args[0].type
    one = real(1.0)
    bits = bits_of(real)
    if not builder.module.triple.startswith("nvptx"):
        return builder.fdiv(one, args[0])
    text = f"rcp.approx.ftz.f{bits} $0, $1;"
    constraints = "=d,d" if bits == 64 else "=f,f"
    guess = builder.call(ir.InlineAsm(ir.FunctionType(real, [real]), text, constraints), args)
    for _ in range(3 if bits == 64 else 1):  # Newton's steps
        error = _fma(context, builder, None, (builder.fsub(real(-0.0), args[0]), guess, one))
        guess = _fma(context, builder, None, (guess, error, guess))
    return guess


def divide(a: int, b: int) -> tuple[int, int]:
    """Return `divmod(a, b)` for 0 <= a, b < 2**32. A GPU takes five times as long over 64 bits."""
    if not (0 <= a < 2**32 and 0 < b < 2**32):
        raise OverflowError(f"divide({a}, {b})")
    return divmod(a, b)


@compiles(divide, lambda a, b: types.UniTuple(types.int64, 2)(types.uint32, types.uint32))
def _divide(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    parts = builder.udiv(*args), builder.urem(*args)
    return cgutils.pack_array(builder, [builder.zext(part, I64) for part in parts])


def as_uint32(value: int) -> int:
    """Promise that 0 <= value < 2**32. Numba's integers have 64 bits, which costs a GPU twice the work."""
    if not 0 <= value < 2**32:
        raise OverflowError(f"as_uint32({value})")
    return value


@compiles(as_uint32, lambda value: types.int64(types.uint32))
def _as_uint32(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.zext(args[0], I64)


def local_reals(count: int) -> Reals:
    """Return an array that is private to the thread, and not initialised. `count` must be a constant."""
    return np.full(count, np.nan)


def local_complexes(count: int) -> Complexes:
    return np.full(count, np.nan, complex)


def local_array(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    element = context.get_data_type(signature.return_type.dtype)
    array = cgutils.alloca_once(builder, ir.ArrayType(element, signature.args[0].literal_value))
    if not builder.module.triple.startswith("nvptx"):
        array.align = 64
    return builder.gep(array, [I32(0), I32(0)])


def local_signature(dtype: Any) -> Callable[[Any], Any]:
    return lambda count: types.CPointer(dtype)(count) if isinstance(count, types.IntegerLiteral) else None


compiles(local_reals, local_signature(types.float64))(local_array)
compiles(local_complexes, local_signature(types.complex128))(local_array)


def _like(z: complex, real: float, imag: float) -> complex:
    """Make a complex number of the same kind as `z`, which may be a stand-in of `unrolling.py`."""
    return getattr(z, "from_parts", complex)(real, imag)


def scaled(z: complex, factor: float) -> complex:
    """Multiply z by a real number. Numba's own product would treat the factor as complex."""
    return _like(z, z.real * factor, z.imag * factor)


def times_i(z: complex) -> complex:
    return _like(z, -z.imag, z.real)


def conj(z: complex) -> complex:
    return _like(z, z.real, -z.imag)


def _as_primitive(function: Any, others: tuple[Any, ...], parts: Callable[..., tuple[Any, Any]]) -> None:
    """Compile `function` for complex numbers alone, so that `quads.py` can define it for vectors too."""
    signature = types.complex128(types.complex128, *others)

    @compiles(
        function,
        lambda z, *rest: signature if isinstance(z, types.Complex) else None,
        (types.Complex, *map(type, others)),
    )
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        real, imaginary = (builder.extract_value(args[0], part) for part in range(2))
        return cgutils.pack_struct(builder, parts(builder, real, imaginary, *args[1:]))


_as_primitive(
    scaled, (types.float64,), lambda code, x, y, factor: (code.fmul(x, factor), code.fmul(y, factor))
)
_as_primitive(times_i, (), lambda code, x, y: (code.fsub(y.type(-0.0), y), x))
_as_primitive(conj, (), lambda code, x, y: (x, code.fsub(y.type(-0.0), y)))
