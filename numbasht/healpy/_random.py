"""Standard normal numbers from any library's generator, on that generator's device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import Array
from numbasht._checks import integer


def normal_source(rng: Any) -> Callable[[tuple[int, ...]], Array]:
    """A function from a shape to numbers. None stands for NumPy's global state, which healpy draws from."""
    if is_instance(rng, "torch", "Generator"):
        torch = sys.modules["torch"]
        return lambda shape: torch.randn(shape, generator=rng, dtype=torch.float64, device=rng.device)
    if is_instance(rng, "jax", "Array"):
        return lambda shape: sys.modules["jax"].random.normal(rng, shape)
    if isinstance(rng, int | np.integer):
        rng = np.random.default_rng(integer("rng", rng, 0))
    elif isinstance(rng, np.random.SeedSequence | np.random.BitGenerator):
        rng = np.random.default_rng(rng)
    draw = getattr(np.random if rng is None else rng, "standard_normal", None)
    if draw is None:
        raise TypeError(f"rng must be a seed, a NumPy, CuPy or PyTorch generator, or a JAX key; got {rng!r}")
    return lambda shape: draw(size=shape)
