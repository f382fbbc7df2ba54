"""How JAX and its compiler learn that the maps of a batch may be on different devices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from numbasht._arrays.namespace import Array


def of_batch(sharding: Any, batch_axes: int) -> Any:
    """Return a sharding that splits the batch's axes as this one does, and no others."""
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:batch_axes]))


def whole_spheres(array: Array, batch_axes: int) -> Array:
    """Gather any of the sphere's axes that are explicitly sharded, in a way whose transpose scatters."""
    sharding = jax.typeof(array).sharding
    if not any(tuple(sharding.spec)[batch_axes:]):
        return array
    home = jax.sharding if hasattr(jax.sharding, "reshard") else import_module("jax.experimental.shard")
    return home.reshard(array, of_batch(sharding, batch_axes))


def placed_like(array: Array, trues: Array) -> Array:
    """Return `array` with a type that is sharded, and varies in a `shard_map`, wherever `trues` does.

    The two must broadcast. The compiler drops the operation.
    """
    return jnp.where(trues, array, jnp.zeros((), array.dtype))


def spans_devices(context: Any) -> bool:
    """Say whether the program being lowered may run on several devices. A `shard_map` gives no count."""
    return bool(getattr(context.module_context.axis_context, "num_devices", None) != 1)


@cache
def _register(target: str) -> None:
    jax.ffi.register_ffi_target_as_batch_partitionable(target)


def split_by_batch(result: Any, batch_axes: int) -> None:
    """Let the compiler give each device its part of the custom call that makes `result`.

    `custom_partitioning` cannot hold a callback, so this marks the call as JAX marks those of its linear
    algebra. Every operand must have the batch's axes. Other callbacks, being unmarked, stay whole.
    """
    call = result.owner
    _register(call.attributes["call_target_name"].value)
    call.attributes["mhlo.frontend_attributes"] = mlir.ir.DictAttr.get(
        {"num_batch_dims": mlir.ir.StringAttr.get(str(batch_axes))}
    )
    shapes = [value.type.shape for value in (*call.operands, result)]
    call.attributes["sdy.sharding_rule"] = mlir.ir.Attribute.parse(_rule(shapes, batch_axes))


def _rule(shapes: Sequence[Sequence[int]], batch_axes: int) -> str:
    """Return the sharding rule for arrays of these shapes, of which the result is the last.

    Shardy's notation names the axes i to z, and then z_1, z_2 and so on.
    """
    sizes: dict[str, int] = {}

    def name(size: int) -> str:
        axis = chr(ord("i") + len(sizes)) if len(sizes) < 18 else f"z_{len(sizes) - 17}"
        sizes[axis] = size
        return axis

    batch = [name(size) for size in shapes[0][:batch_axes]]
    *inputs, output = (f"[{', '.join([*batch, *map(name, shape[batch_axes:])])}]" for shape in shapes)
    listed = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
    return f"#sdy.op_sharding_rule<({', '.join(inputs)})->({output}) {{{listed}}}, custom>"
