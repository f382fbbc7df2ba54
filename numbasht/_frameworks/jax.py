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
from numbasht._frameworks.launcher import Launcher
from numbasht._geometry.problem import Space
from numbasht._runtime import selection
from numbasht._runtime.apply import batch_shape, dtype_of
from numbasht._runtime.call import Call, run

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None

_primitive = Primitive("numbasht")


def apply(call: Call, array: Array) -> Array:
    if buffer_callback is not None:
        return _compiled(call, array)
    if is_traced(array):
        raise RuntimeError(
            "jit, grad and vmap need jax.experimental.buffer_callback, which came with JAX 0.6.1; "
            f"got JAX {jax.__version__}, where numbasht takes concrete arrays only"
        )

    def work(values: Any, single: bool, out: Any) -> None:
        run(_in_precision(call, single), values, out)

    return apply_now(work, call.linear.source, call.linear.target, array, call.single)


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
    return array.astype(dtype_of(space, single_in)), only_single or (single_in if single is None else single)


def _bind(call: Call, array: Array) -> Array:
    array, single = _conformed(call.linear.source, array, call.single)
    return _primitive.bind(array, call=_in_precision(call, single))


_compiled = jax.jit(_bind, static_argnums=0, inline=True)


def _abstract_result(array: Any, *, call: Call) -> Any:
    shape, dtype = rules.result_type(call, array)
    # The batch axes keep what JAX knows of them: how they are sharded, and whether they vary by device.
    spec, batch = array.sharding.spec, len(shape) - len(call.linear.target.shape)
    sharding = jax.sharding.NamedSharding(array.sharding.mesh, jax.sharding.PartitionSpec(*spec[:batch]))
    return array.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def _jvp(primals: Any, tangents: Any, *, call: Call) -> tuple[Array, Array]:
    (array,), (tangent,) = primals, tangents
    tangent = ad.instantiate_zeros(tangent)
    if call.linear.skips_unseen:
        tangent = rules.where_seen(array, tangent)
    return _bind(call, array), _bind(call, tangent)


def _transpose(cotangent: Any, array: Any, *, call: Call) -> list[Array]:
    cotangent = jnp.conj(ad.instantiate_zeros(cotangent))
    return [jnp.conj(rules.transpose(_bind, call, cotangent, rules.is_single(array.aval)))]


def _batched(arrays: Any, axes: Any, *, call: Call) -> tuple[Array, int]:
    return _bind(call, jnp.moveaxis(arrays[0], axes[0], 0)), 0


def _on_host(address: int, like: Any) -> Any:
    """A writable view of memory that holds `like`'s shape and dtype, in C order."""
    interface = {"data": (address, False), "shape": like.shape, "typestr": like.dtype.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _on_gpu(address: int, like: Any) -> memory.Borrowed:
    view = memory.View(address, like.shape, like.dtype, None)
    return memory.Borrowed(view, devices.ordinal_of(address), like.size)


def _check_platform(call: Call, platform: str) -> None:
    """Errors are raised here, since one raised in the callback would come later and in XLA's words."""
    name = call.linear.source.name
    if platform not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be on the CPU or a CUDA device; got an array on {platform}")
    if platform == "cuda" and call.kind == "cpu":
        raise ValueError(f"{name} must be a host array for the CPU backend; got one on a GPU")
    if (platform == "cuda" or call.kind == "cuda") and devices.why_not():
        selection.choose_ordinal("cuda", None)


def _launch(call: Call, platform: str, array: Array) -> Array:
    _check_platform(call, platform)
    target = jax.ShapeDtypeStruct(*rules.result_type(call, array))
    count = array.size // call.linear.source.size
    launcher = Launcher(call, count, rules.is_single(array), rules.is_single(target))

    def on_cpu(_context: Any, out: Any, values: Any) -> None:
        run(call, np.asarray(values), np.asarray(out))

    def on_gpu(context: Any, out: Any, values: Any) -> None:
        source = values.__cuda_array_interface__["data"][0]
        launcher(devices.ordinal_of(source), source, out.__cuda_array_interface__["data"][0], context.stream)

    if array.size == 0:
        return jnp.zeros(target.shape, target.dtype)
    return buffer_callback(on_cpu if platform == "cpu" else on_gpu, target)(array)


def _lower(context: Any, array: Any, *, call: Call) -> Any:
    launch = partial(_launch, call, context.module_context.platforms[0])
    return mlir.lower_fun(launch, multiple_results=False)(context, array)


def _evaluate(array: Array, *, call: Call) -> Array:
    with jax.disable_jit(False):
        return _compiled(call, array)


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_abstract_result)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batched
mlir.register_lowering(_primitive, _lower)


def apply_now(
    work: Callable[[Any, bool, Any], Any], source: Space, target: Space, array: Array, single: bool | None
) -> Array:
    """`work(values, single, out)` on a concrete array's memory, outside XLA. It waits before and after."""
    if len(devices := array.devices()) != 1:
        raise ValueError(f"{source.name} must be on one device; got an array on {len(devices)}")
    (device,), shape = devices, batch_shape(source, array.shape) + target.shape
    on_gpu = device.platform != "cpu"
    with jax.ensure_compile_time_eval():
        array, single = _conformed(source, array, single)
        result = jnp.zeros(shape, dtype_of(target, single), device=device)  # no one has seen it yet
    if array.size:
        values, out = (
            (_on_gpu if on_gpu else _on_host)(each.block_until_ready().unsafe_buffer_pointer(), each)
            for each in (array, result)
        )
        work(values, single, out)
        if on_gpu:
            with (gpu := devices.open_device(out.ordinal)):
                gpu.wait(0)
    return result
