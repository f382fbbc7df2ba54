"""One linear primitive, whose kernels run on XLA's own buffers and stream."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from numbasht._arrays import memory
from numbasht._arrays.namespace import Array
from numbasht._backends.cuda import devices
from numbasht._checks import has_complex_dtype
from numbasht._frameworks import rules
from numbasht._geometry.problem import Space
from numbasht._operators.base import Operator, Tables
from numbasht._runtime import selection
from numbasht._runtime.apply import run, run_on_buffers
from numbasht._runtime.call import Call
from numbasht._runtime.program import Batch, Form

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None

_primitive = Primitive("numbasht")


def apply(call: Call, arrays: tuple[Array, ...], tables: Tables | None = None) -> Array:
    if buffer_callback is not None:
        return _compiled(call, *arrays)
    if any(map(is_traced, arrays)):
        raise RuntimeError(
            "jit, grad and vmap need jax.experimental.buffer_callback, which came with JAX 0.6.1; "
            f"got JAX {jax.__version__}, where numbasht takes concrete arrays only"
        )

    def work(values: Any, single: bool, out: Any) -> None:
        run(_in_precision(call, single), values, out, tables=tables)

    return apply_now(work, call.operator, arrays, call.single)


def is_traced(array: Array) -> bool:
    return isinstance(array, jax.core.Tracer)


@lru_cache(256)
def _in_precision(call: Call, single: bool) -> Call:
    return replace(call, single=single)


def _conformed(space: Space, array: Array, single: bool | None) -> tuple[Array, bool]:
    """The input in a dtype that the kernels read, and whether the result is in single precision."""
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{space.name} must hold numbers; got dtype {array.dtype}")
    only_single = jax.dtypes.canonicalize_dtype(np.float64) == np.float32  # 64-bit mode is off
    single_in = only_single or rules.is_single(array)
    array = array.real if has_complex_dtype(array) and not space.is_complex else array
    return array.astype(space.dtype(single_in)), only_single or (single_in if single is None else single)


def _bind(call: Call, array: Array, *operands: Array) -> Array:
    array, single = _conformed(call.operator.source, array, call.single)
    pairs = zip(call.operator.operands, operands, strict=True)
    return _primitive.bind(
        array, *(_conformed(*pair, None)[0] for pair in pairs), call=_in_precision(call, single)
    )


_compiled = jax.jit(_bind, static_argnums=0, inline=True)


def _abstract_result(array: Any, *operands: Any, call: Call) -> Any:
    shape, dtype = rules.result_type(call, array)
    # The batch axes keep what JAX knows of them: how they are sharded, and whether they vary by device.
    spec, batch = array.sharding.spec, len(shape) - len(call.operator.target.shape)
    sharding = jax.sharding.NamedSharding(array.sharding.mesh, jax.sharding.PartitionSpec(*spec[:batch]))
    return array.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def _jvp(primals: Any, tangents: Any, *, call: Call) -> tuple[Array, Array]:
    (array, *operands), (tangent, *changes) = primals, map(ad.instantiate_zeros, tangents)
    if call.operator.skips_unseen:
        tangent = rules.where_seen(array, tangent)
    if any(type(each) is not ad.Zero for each in tangents[1:]):
        tangent += call.operator.source_change(array, tuple(operands), tuple(changes))
    return _bind(call, *primals), _bind(call, tangent, *operands)


def _transpose(cotangent: Any, array: Any, *operands: Array, call: Call) -> list[Array | None]:
    transposed, cotangent = (
        rules.transposed(call, rules.is_single(array.aval)),
        ad.instantiate_zeros(cotangent),
    )
    return [jnp.conj(_bind(transposed, jnp.conj(cotangent), *operands)), *[None] * len(operands)]


def _batched(arrays: Any, axes: Any, *, call: Call) -> tuple[Array, int]:
    return _bind(call, *rules.batched(call, arrays, axes)), 0


def _on_host(address: int, like: Any) -> Any:
    """A writable view of memory that holds `like`'s shape and dtype, in C order."""
    interface = {"data": (address, False), "shape": like.shape, "typestr": like.dtype.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _on_gpu(address: int, like: Any) -> memory.Borrowed:
    view = memory.View(address, like.shape, like.dtype, None)
    return memory.Borrowed(view, devices.ordinal_of(address))


def _check_platform(call: Call, platform: str) -> None:
    """Errors are raised here, since one raised in the callback would come later and in XLA's words."""
    name = call.operator.source.name
    if platform not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be on the CPU or a CUDA device; got an array on {platform}")
    if platform == "cuda" and call.placement == "cpu":
        raise ValueError(f"{name} must be a host array for the CPU backend; got one on a GPU")
    if (platform == "cuda" or call.placement == "cuda") and devices.why_not():
        selection.choose_ordinal("cuda", None)


def _launch(call: Call, platform: str, array: Array, *operands: Array) -> Array:
    _check_platform(call, platform)
    target = jax.ShapeDtypeStruct(*rules.result_type(call, array))
    count, pairs = array.size // call.operator.source.size, zip(call.operator.operands, operands, strict=True)
    own = [Form(rules.is_single(each), False, each.shape == space.shape) for space, each in pairs]
    forms = Form(rules.is_single(array)), *own, Form(rules.is_single(target))

    def on_cpu(_context: Any, out: Any, *inputs: Any) -> None:
        run(call, [np.asarray(each) for each in inputs], np.asarray(out))

    def on_gpu(context: Any, out: Any, *inputs: Any) -> None:
        addresses = [each.__cuda_array_interface__["data"][0] for each in (*inputs, out)]
        run_on_buffers(call, devices.ordinal_of(addresses[0]), Batch(addresses, forms, count, context.stream))

    if array.size == 0:
        return jnp.zeros(target.shape, target.dtype)
    return buffer_callback(on_cpu if platform == "cpu" else on_gpu, target)(array, *operands)


def _lower(context: Any, *arrays: Any, call: Call) -> Any:
    launch = partial(_launch, call, context.module_context.platforms[0])
    return mlir.lower_fun(launch, multiple_results=False)(context, *arrays)


def _evaluate(*arrays: Array, call: Call) -> Array:
    with jax.disable_jit(False):
        return _compiled(call, *arrays)


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_abstract_result)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batched
mlir.register_lowering(_primitive, _lower)


def apply_now(
    work: Callable[[Any, bool, Any], Any], operator: Operator, arrays: tuple[Array, ...], single: bool | None
) -> Array:
    """`work(arrays, single, out)` on a concrete array's memory, outside XLA. It waits before and after."""
    source, target, (array, *operands) = operator.source, operator.target, arrays
    if len(placed := array.devices()) != 1:
        raise ValueError(f"{source.name} must be on one device; got an array on {len(placed)}")
    (device,), shape = placed, source.batch_of(array.shape) + target.shape
    on_gpu = device.platform != "cpu"
    with jax.ensure_compile_time_eval():
        array, single = _conformed(source, array, single)
        result = jnp.zeros(shape, target.dtype(single), device=device)  # no one has seen it yet
    if array.size:
        values, out = (
            (_on_gpu if on_gpu else _on_host)(each.block_until_ready().unsafe_buffer_pointer(), each)
            for each in (array, result)
        )
        work((values, *map(np.asarray, operands)), single, out)
        if on_gpu:
            with (gpu := devices.open_device(out.ordinal)):
                gpu.wait(0)
    return result
