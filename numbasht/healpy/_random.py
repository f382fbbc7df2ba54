"""Standard normal numbers from any library's generator, on that generator's device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import Array
from numbasht._checks import integer, warn


def _jax_repeats() -> bool:
    """Under `jit`, `scan` or `vmap`. A plain `grad` runs the caller's code anew each time."""
    core = sys.modules.get("jax._src.core")  # the public name of this function differs between versions
    trace = core and core.find_top_trace(())
    while trace and type(trace).__name__ not in ("DynamicJaxprTrace", "BatchTrace"):
        trace = getattr(trace, "parent_trace", None)
    return bool(trace)


def _torch_repeats(torch: Any) -> bool:
    """Under `export`, `make_fx`, `jit.trace` or `vmap`."""
    core = torch._C
    return bool(
        torch.compiler.is_exporting()
        or core._is_tracing()
        or (core._len_torch_dispatch_stack() and core._get_dispatch_mode(core._TorchDispatchModeKey.PROXY))
        or (
            core._are_functorch_transforms_active()
            and any(each.key().name == "Vmap" for each in core._functorch.get_interpreter_stack())
        )
    )


def _warn_if_frozen(rng: Any) -> None:
    """A framework that records the caller's code keeps any numbers that it did not draw itself."""
    torch = sys.modules.get("torch")
    if torch and torch.compiler.is_dynamo_compiling():  # `torch.compile` draws anew at each call
        return
    if _jax_repeats():
        framework, cure = "JAX", "a JAX key"
    elif torch and _torch_repeats(torch) and not isinstance(rng, torch.Generator):
        framework, cure = "PyTorch", "a torch.Generator"
    else:
        return
    warn(
        f"the random numbers are drawn once, while {framework} traces this call, so every run of it will use "
        f"the same ones; pass {cure} as rng, or an integer seed if one realisation is what you want"
    )


def normal_source(rng: Any) -> Callable[[tuple[int, ...]], Array]:
    """A function from a shape to numbers. None stands for NumPy's global state, which healpy draws from."""
    if rng is None:
        _warn_if_frozen(rng)
        return np.random.standard_normal
    if is_instance(rng, "jax", "Array"):
        return lambda shape: sys.modules["jax"].random.normal(rng, shape)
    if not isinstance(rng, (int, np.integer, np.random.SeedSequence)):
        _warn_if_frozen(rng)
    if is_instance(rng, "torch", "Generator"):
        torch = sys.modules["torch"]
        return lambda shape: torch.randn(shape, generator=rng, dtype=torch.float64, device=rng.device)
    if isinstance(rng, int | np.integer):
        rng = np.random.default_rng(integer("rng", rng, 0))
    elif isinstance(rng, np.random.SeedSequence | np.random.BitGenerator):
        rng = np.random.default_rng(rng)
    draw = getattr(rng, "standard_normal", None)
    if draw is None:
        raise TypeError(
            f"rng must be a seed, a Key, a NumPy, CuPy or PyTorch generator, or a JAX key; got {rng!r}"
        )
    return lambda shape: draw(size=shape)


def is_numpys(rng: Any) -> bool:
    """Then the numbers are the same however many are drawn at a time."""
    kinds = np.random.Generator, np.random.RandomState, np.random.SeedSequence, np.random.BitGenerator
    return rng is None or isinstance(rng, (int, np.integer, *kinds))


def fill_with_normals(values: Array, rng: Any) -> None:
    """Row by row of a complex NumPy array: all the real parts, then all the imaginary parts."""
    draw, parts = normal_source(rng), values.view(float).reshape(*values.shape, 2).swapaxes(-1, -2)
    flags: Any = "external_loop", "buffered", "zerosize_ok"
    pieces: Any = np.nditer(parts, flags, [["writeonly"]], order="C", buffersize=1 << 14)
    with pieces:
        for piece in pieces:
            piece[...] = draw(piece.shape)
