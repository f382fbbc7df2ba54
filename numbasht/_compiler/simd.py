"""Explicit vectors of real numbers. LLVM splits one of any length over the device's registers."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import models, register_model

from numbasht._compiler.language import F64, I32, I64, Reals, bits_of, compiles, inline
from numbasht._compiler.translation import Translator
from numbasht._threads import postponing_ctrl_c


class Registers(NamedTuple):
    lanes: int  # A register holds this many doubles.
    number: int


@cache
def host_registers() -> Registers:
    """Return the shape of the vector registers that kernels are compiled for."""
    with postponing_ctrl_c():
        if llvm.get_process_triple().startswith(("aarch64", "arm64")):  # LLVM lists no features on Apple's.
            return Registers(2, 32)
        features = config.CPU_FEATURES if config.CPU_FEATURES is not None else codegen.get_host_cpu_features()
    for feature, registers in ("+avx512f", (8, 32)), ("+avx", (4, 16)):
        if feature in features.split(","):
            return Registers(*registers)
    return Registers(2, 16)


class Vector(types.Type):
    def __init__(self, lanes: int, real: Any = types.float64) -> None:
        self.lanes = lanes
        self.real = real
        super().__init__(f"numbasht.{type(self).__name__}({lanes}, {real})")

    @property
    def in_single(self) -> Vector:
        return type(self)(self.lanes, types.float32)


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.real].get_value_type(), vector.lanes))


def read_lanes(builder: Any, pointer: Any, index: Any, vector: Any) -> Any:
    address = builder.bitcast(builder.gep(pointer, [index], inbounds=True), vector.as_pointer())
    return builder.load(address, align=bits_of(vector.element) // 8)


def write_lanes(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    address = builder.bitcast(builder.gep(pointer, [index], inbounds=True), value.type.as_pointer())
    builder.store(value, address, align=bits_of(value.type.element) // 8)


def load_vector(pointer: Reals, index: int, lanes: int) -> Any:
    """Return `lanes` numbers from `pointer[index]` on, as a vector. `lanes` must be a bare constant."""
    return np.array([pointer[index + lane] for lane in range(lanes)])


def _load_signature(pointer: Any, index: Any, lanes: Any) -> Any:
    if isinstance(lanes, types.IntegerLiteral):
        return Translator.current.in_precision(Vector(lanes.literal_value))(pointer, types.int64, lanes)
    return None


@compiles(load_vector, _load_signature)
def _load_vector(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return read_lanes(builder, args[0], args[1], context.get_value_type(signature.return_type))


def store_vector(pointer: Reals, index: int, vector: Any) -> None:
    for lane, value in enumerate(vector):
        pointer[index + lane] = value


@compiles(store_vector, lambda pointer, index, vector: types.void(pointer, types.int64, vector))
def _store_vector(context: Any, builder: Any, signature: Any, args: Any) -> None:
    write_lanes(builder, *args)


def prefetch(pointer: Any) -> None:
    """Ask a CPU to bring this cache line into its L2. A GPU does nothing."""


@compiles(prefetch, lambda pointer: types.void(pointer))
def _prefetch(context: Any, builder: Any, signature: Any, args: Any) -> None:
    if builder.module.triple.startswith("nvptx"):
        return
    address = builder.bitcast(args[0], cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    builder.call(
        cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"),
        [address, I32(0), I32(2), I32(1)],
    )


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """Return a b + c, where b is a vector, and a and c are vectors or floats."""
    return a * b + c


@inline
def times(factor: Any, vector: Any) -> Any:
    """Return a float times a vector. Adding -0.0 changes nothing, so this compiles to a bare product."""
    return multiply_add(factor, vector, -0.0)


def spread(builder: Any, value: Any, vector: Any) -> Any:
    if value.type == vector:
        return value
    first = builder.insert_element(vector(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, vector.count)([0] * vector.count))


def vector_multiply_add(builder: Any, *operands: Any) -> Any:
    vector = operands[0].type
    kind = ir.FunctionType(vector, [vector] * 3)
    name = f"llvm.fmuladd.v{vector.count}f{bits_of(vector.element)}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


@compiles(multiply_add, lambda a, b, c: b(a, b, c))
def _multiply_add(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return vector_multiply_add(builder, *(spread(builder, value, args[1].type) for value in args))


TRANSPOSED_SIDE = 4


def transpose_tile(source: Reals, target: Reals, stride: int) -> None:
    """Transpose a square of `TRANSPOSED_SIDE` rows. On both sides, rows are `stride` numbers apart."""
    for i in range(TRANSPOSED_SIDE):
        target[i * stride : i * stride + TRANSPOSED_SIDE] = source[i : i + TRANSPOSED_SIDE * stride : stride]


@compiles(transpose_tile, lambda source, target, stride: types.void(source, target, types.int64))
def _transpose_tile(context: Any, builder: Any, signature: Any, args: Any) -> None:
    source, target, stride = args

    def row(pointer: Any, i: int) -> Any:
        start = builder.gep(pointer, [builder.mul(stride, I64(i))], inbounds=True)
        return builder.bitcast(start, ir.VectorType(F64, TRANSPOSED_SIDE).as_pointer())

    def shuffled(a: Any, b: Any, lanes: list[int]) -> Any:
        return builder.shuffle_vector(a, b, ir.VectorType(I32, TRANSPOSED_SIDE)(lanes))

    a, b, c, d = (builder.load(row(source, i), align=8) for i in range(TRANSPOSED_SIDE))
    for i, alternate in enumerate(([0, 4, 2, 6], [1, 5, 3, 7])):
        upper, lower = shuffled(a, b, alternate), shuffled(c, d, alternate)
        builder.store(shuffled(upper, lower, [0, 1, 4, 5]), row(target, i), align=8)
        builder.store(shuffled(upper, lower, [2, 3, 6, 7]), row(target, i + 2), align=8)
