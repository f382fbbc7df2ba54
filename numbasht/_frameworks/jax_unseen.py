"""A JAX primitive that copies the UNSEEN marks of `smoothing`'s input into its result.

`jnp.where` would do the same, but JAX could not transpose it, because its condition depends on the input.
This primitive tells JAX that it is the identity for a map with no missing pixels. So `smoothing` can be
given to `jax.linear_transpose` and to the iterative solvers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from numbasht._arrays.namespace import Array
from numbasht._frameworks.jax_sharding import placed_like

# A function that returns where a map has missing pixels.
Finder = Callable[[Array], Array]

_primitive = Primitive("numbasht_fill_unseen")


@partial(jax.jit, static_argnums=(2, 3), inline=True)
def fill_unseen(result: Array, source: Array, find: Finder, value: float) -> Array:
    """Return ``where(find(source), value, result)``, for arrays of one shape."""
    result = placed_like(result, jnp.ones_like(source, bool))
    return _primitive.bind(result, source, find=find, value=value)


def _filled(result: Array, source: Array, *, find: Finder, value: float) -> Array:
    return jnp.where(find(source), value, result)


def _jvp(primals: Any, tangents: Any, *, find: Finder, value: float) -> tuple[Array, Array]:
    result, source = primals
    tangent = _filled(ad.instantiate_zeros(tangents[0]), source, find=find, value=0.0)
    return fill_unseen(result, source, find, value), tangent


def _transpose(cotangent: Any, result: Any, source: Any, *, find: Finder, value: float) -> list[Any]:
    # When the whole function is transposed, `source` is a placeholder with no values, so none is missing.
    if not ad.is_undefined_primal(source):
        cotangent = _filled(ad.instantiate_zeros(cotangent), source, find=find, value=0.0)
    return [cotangent if ad.is_undefined_primal(result) else None, None]


def _batched(arrays: Any, axes: Any, *, find: Finder, value: float) -> tuple[Array, int]:
    result, source = (
        array[None] if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(arrays, axes, strict=True)
    )
    return fill_unseen(result, source, find, value), 0


_primitive.def_impl(_filled)
_primitive.def_abstract_eval(lambda result, source, **_: result)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batched
mlir.register_lowering(_primitive, mlir.lower_fun(_filled, multiple_results=False))
