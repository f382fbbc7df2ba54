"""Applies calls to JAX arrays, as one linear primitive whose kernels run on XLA's buffers and stream."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from numbasht._arrays import memory
from numbasht._arrays.namespace import Array
from numbasht._checks import has_complex_dtype
from numbasht._devices.cuda import devices
from numbasht._frameworks import jax_sharding, rules
from numbasht._geometry.problem import Space
from numbasht._memo import memoised
from numbasht._operators.base import Tables
from numbasht._runtime import selection
from numbasht._runtime.apply import run, run_on_buffers
from numbasht._runtime.call import Call
from numbasht._runtime.program import Access, Batch

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None

_primitive = Primitive("numbasht")


def require_callbacks() -> None:
    if buffer_callback is None:
        raise RuntimeError(
            "jit, grad and vmap need jax.experimental.buffer_callback, which came with JAX 0.6.1; "
            f"got JAX {jax.__version__}, where numbasht takes concrete arrays only"
        )


def apply(call: Call, arrays: tuple[Array, ...], tables: Tables | None = None) -> Array:
    if buffer_callback is not None or any(map(is_traced, arrays)):
        require_callbacks()
        return _compiled(call, *arrays)

    def work(values: Any, single: bool, out: Any) -> Any:
        return run(_in_precision(call, single), values, out, tables=tables)

    return apply_now(work, call.operator.source, call.operator.target, arrays, call.single)


def is_traced(array: Array) -> bool:
    return isinstance(array, jax.core.Tracer)


@memoised(256)
def _in_precision(call: Call, single: bool) -> Call:
    return replace(call, single=single)


def conformed(space: Space, array: Array, single: bool | None) -> tuple[Array, bool]:
    """Return the input in a dtype that the kernels read, and whether the result is in single precision."""
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{space.name} must hold numbers; got dtype {array.dtype}")
    only_single = jax.dtypes.canonicalize_dtype(np.float64) == np.float32  # 64-bit mode is off.
    single_in = only_single or rules.is_single(array) or (bool(single) and array.dtype.itemsize < 4)
    array = array.real if has_complex_dtype(array) and not space.is_complex else array
    return array.astype(space.dtype(single_in)), only_single or (single_in if single is None else single)


def _reachable(space: Space, array: Array) -> Array:
    """Return the array with each sphere whole, and in a device's memory."""
    if "host" in str(getattr(jax.typeof(array), "memory_space", "")).lower():
        array = jax.device_put(array, jax.memory.Space.Device)
    return jax_sharding.whole_spheres(array, len(space.batch_of(array.shape)))


def _bind(call: Call, array: Array, *operands: Array) -> Array:
    source = call.operator.source
    converted = []
    array, single = conformed(source, _reachable(source, array), call.single)
    for space, operand in zip(call.operator.operands, operands, strict=True):
        converted.append(operand := conformed(space, _reachable(space, operand), None)[0])
        if jax.typeof(operand).sharding.mesh.empty:  # The rest would keep JAX from transposing in it.
            continue
        # The result takes its type from `array` alone. An older `ones_like` forgets what varies by device.
        trues = (operand == 0).any(tuple(range(-len(space.shape), 0))) | True
        array = jax_sharding.placed_like(array, jnp.expand_dims(trues, tuple(range(-len(source.shape), 0))))
    return _primitive.bind(array, *converted, call=_in_precision(call, single))


_compiled = jax.jit(_bind, static_argnums=0, inline=True)


def _abstract_result(array: Any, *operands: Any, call: Call) -> Any:
    shape, dtype = rules.result_type(call, array)
    # The batch axes keep what JAX knows of them: how they are sharded, and whether they vary by device.
    sharding = jax_sharding.of_batch(array.sharding, len(shape) - len(call.operator.target.shape))
    return array.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def _jvp(primals: Any, tangents: Any, *, call: Call) -> tuple[Array, Array]:
    array, *operands = primals
    result = _bind(call, *primals)
    moves_operands = any(type(tangent) is not ad.Zero for tangent in tangents[1:])
    if moves_operands and (swapped := rules.swapped(call, rules.is_single(result))):
        moved = _bind(swapped, rules.for_each_map(call, array, tangents[1]), array)
        return result, moved if type(tangents[0]) is ad.Zero else moved + _bind(call, tangents[0], *operands)
    if moves_operands and rules.sloped(call):
        given = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
        terms = [] if given[0] is None else [_bind(call, given[0], *operands)]
        first, *others = terms + rules.moved_with_points(call, _bind, primals, given[1:])
        return result, sum(others, first).astype(result.dtype)
    tangent, *changes = map(ad.instantiate_zeros, tangents)
    if call.operator.skips_unseen:
        tangent = rules.where_seen(array, tangent)
    if moves_operands:
        tangent += call.operator.source_change(array, tuple(operands), tuple(changes))
    return result, _bind(call, tangent, *operands)


def _transpose(cotangent: Any, array: Any, *operands: Array, call: Call) -> list[Array | None]:
    cotangent = jnp.conj(ad.instantiate_zeros(cotangent))
    if not ad.is_undefined_primal(array) and (swapped := rules.swapped(call, False)):
        operand = operands[0].aval
        slope = _bind(rules.transposed(swapped, rules.is_single(operand)), cotangent, array)
        return [None, jnp.conj(slope).sum(tuple(range(slope.ndim - operand.ndim)))]
    transposed = rules.transposed(call, rules.is_single(array.aval))
    return [jnp.conj(_bind(transposed, cotangent, *operands)), *[None] * len(operands)]


def _batched(arrays: Any, axes: Any, *, call: Call) -> tuple[Array, int]:
    return rules.mapped(call, _bind, arrays, axes)


def _check_platform(call: Call, platform: str) -> None:
    """Errors are raised here, since one raised in the callback would come later and in XLA's words."""
    name = call.operator.source.name
    if platform not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be on the CPU or a CUDA device; got an array on {platform}")
    if platform == "cuda" and call.placement == "cpu":
        raise ValueError(f"{name} must be a host array for the CPU backend; got one on a GPU")
    if (platform == "cuda" or call.placement == "cuda") and devices.why_not():
        selection.choose_ordinal("cuda", None)


def _launch(call: Call, platform: str, splits: bool, array: Array, *operands: Array) -> Array:
    """If the compiler `splits` the batch, a callback gets any part of it, so each map needs its operands."""
    operator = call.operator
    target = jax.ShapeDtypeStruct(*rules.result_type(call, array))
    accesses = [Access(rules.is_single(array))]
    inputs = [array]
    for space, operand in zip(operator.operands, operands, strict=True):
        if splits:
            operand = jnp.broadcast_to(operand, operator.source.batch_of(array.shape) + space.shape)
        accesses.append(Access(rules.is_single(operand), shared=operand.shape == space.shape))
        inputs.append(operand)
    accesses.append(Access(rules.is_single(target)))

    def on_cpu(_context: Any, out: Any, *given: Any) -> None:
        run(call, [np.asarray(buffer) for buffer in given], np.asarray(out))

    def on_gpu(context: Any, out: Any, *given: Any) -> None:
        buffers = [buffer.__cuda_array_interface__ for buffer in (*given, out)]
        addresses = [buffer["data"][0] for buffer in buffers]
        count = math.prod(buffers[0]["shape"]) // operator.source.size
        batch = Batch(addresses, tuple(accesses), count, context.stream)
        run_on_buffers(call, devices.ordinal_of(addresses[0]), batch)

    if array.size == 0:
        return jnp.zeros(target.shape, target.dtype)
    return buffer_callback(on_cpu if platform == "cpu" else on_gpu, target)(*inputs)


def _lower(context: Any, *arrays: Any, call: Call) -> Any:
    platform = context.module_context.platforms[0]
    source = context.avals_in[0]
    _check_platform(call, platform)
    batch_axes = len(call.operator.source.batch_of(source.shape))
    splits = bool(batch_axes and source.size) and jax_sharding.spans_devices(context)
    launch = partial(_launch, call, platform, splits)
    results = mlir.lower_fun(launch, multiple_results=False)(context, *arrays)
    if splits:
        jax_sharding.split_by_batch(results[0], batch_axes)
    return results


def _evaluate(*arrays: Array, call: Call) -> Array:
    with jax.disable_jit(False):
        return _compiled(call, *arrays)


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_abstract_result)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batched
mlir.register_lowering(_primitive, _lower)


def is_on_one_gpu(array: Array) -> bool:
    """Say whether the kernels can read a concrete array where it lies."""
    device, *others = array.devices()
    return bool(
        array.size and not (others or device.platform == "cpu" or "host" in str(array.sharding.memory_kind))
    )


def lend(array: Array, shape: tuple[int, ...]) -> memory.InternalArray:
    """Wait for an array on a GPU, and return its memory, which must be in C order, with this shape."""
    address = array.block_until_ready().unsafe_buffer_pointer()
    return memory.InternalArray(memory.View(address, shape, array.dtype, None), devices.ordinal_of(address))


def apply_now(
    work: Callable[[Any, bool, Any], Any],
    source: Space,
    target: Space,
    arrays: tuple[Array, ...],
    single: bool | None,
) -> Array:
    """Call `work(arrays, single, out)` on concrete arrays, outside XLA. This waits before and after."""
    given = arrays[0]
    operands = tuple(map(np.asarray, arrays[1:]))
    batch = source.batch_of(given.shape)
    if hasattr(given.sharding, "spec"):
        home = jax_sharding.of_batch(given.sharding, len(batch))
    else:
        home = next(iter(given.devices()))
    with jax.ensure_compile_time_eval():
        array, single = conformed(source, given, single)
        if not is_on_one_gpu(given):
            return jax.device_put(work((np.asarray(array), *operands), single, None), home)
        flat = array.reshape(-1)  # JAX may keep several axes in any order.
        # No one has seen this array yet, so the kernels may write to it.
        result = jnp.zeros(batch + target.shape, target.dtype(single), device=home)
    out = lend(result, result.shape)
    work((lend(flat, array.shape), *operands), single, out)
    with (gpu := devices.open_device(out.ordinal)):
        gpu.wait(0)
    return result
