"""A *quad* is four complex numbers in one CPU vector. Formulas written for `complex` take quads too."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import register_model

from numbasht._compiler.language import (
    I32,
    Complexes,
    compiles,
    conj,
    local_array,
    local_signature,
    scaled,
    times_i,
)
from numbasht._compiler.simd import Vector, VectorModel, read_lanes, spread, vector_multiply_add, write_lanes
from numbasht._compiler.translation import Translator


class _QuadType(Vector):
    """The Numba type of a quad, whose lanes are alternately real and imaginary parts."""


register_model(_QuadType)(VectorModel)
_QUAD = _QuadType(8)
Quad: TypeAlias = Any
Quads: TypeAlias = Annotated[Any, _QUAD]  # aligned to its size


def _quad_type() -> Any:
    return Translator.current.in_precision(_QUAD)


def _shuffled(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, 8)(lanes))


def _times_i(builder: Any, z: Any) -> Any:
    return builder.fmul(_shuffled(builder, z, z, [1, 0, 3, 2, 5, 4, 7, 6]), z.type([-1.0, 1.0] * 4))


def _product(builder: Any, z: Any, real: Any, imaginary: Any) -> Any:
    return vector_multiply_add(builder, z, real, builder.fmul(_times_i(builder, z), imaginary))


def _times_quad(builder: Any, z: Any, w: Any) -> Any:
    parts = (_shuffled(builder, w, w, [2 * (lane // 2) + part for lane in range(8)]) for part in range(2))
    return _product(builder, z, *parts)


def _times_complex(builder: Any, z: Any, w: Any) -> Any:
    return _product(
        builder, z, *(spread(builder, builder.extract_value(w, part), z.type) for part in range(2))
    )


def _define(function: Any, others: tuple[Any, ...], emit: Callable[..., Any]) -> None:
    kinds = tuple(map(type, (_QUAD, *others)))

    def signature(*args: Any) -> Any:
        return args[0](*args) if tuple(map(type, args)) == kinds else None

    compiles(function, signature, kinds)(lambda context, builder, signature, args: emit(builder, *args))


_define(operator.add, (_QUAD,), lambda builder, z, w: builder.fadd(z, w, flags=["contract"]))
_define(operator.sub, (_QUAD,), lambda builder, z, w: builder.fsub(z, w, flags=["contract"]))
_define(operator.mul, (_QUAD,), _times_quad)
_define(operator.mul, (types.complex128,), _times_complex)
_define(
    scaled,
    (types.float64,),
    lambda builder, z, x: builder.fmul(z, spread(builder, x, z.type), flags=["contract"]),
)
_define(times_i, (), _times_i)
_define(conj, (), lambda builder, z: builder.fmul(z, z.type([1.0, -1.0] * 4)))


def _compiled_only() -> Any:
    raise RuntimeError("this function only exists inside a compiled kernel")


def load_quad(pointer: Complexes | Any, index: int) -> Quad:
    """Read a quad from an array of complex or real numbers, at any alignment."""
    return _compiled_only()


@compiles(load_quad, lambda pointer, index: _quad_type()(pointer, types.int64))
def _load_quad(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return read_lanes(builder, args[0], args[1], context.get_value_type(signature.return_type))


def store_quad(pointer: Complexes | Any, index: int, value: Quad) -> None:
    _compiled_only()


@compiles(store_quad, lambda pointer, index, value: types.void(pointer, types.int64, value))
def _store_quad(context: Any, builder: Any, signature: Any, args: Any) -> None:
    write_lanes(builder, *args)


def local_quads(count: int) -> Quads:
    return _compiled_only()


compiles(local_quads, lambda count: local_signature(_quad_type())(count))(local_array)
