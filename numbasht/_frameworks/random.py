"""Standard normal numbers from whatever a caller passes as `rng`.

That is a seed, a generator of NumPy, CuPy or PyTorch, a JAX key, or numbasht's own `Key`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import Array
from numbasht._checks import integer
from numbasht.kernels.philox import KEY_NUMBERS

# JAX's traces that run the caller's code once for many results: those of `jit` and `scan`, of `vmap`, of
# `shard_map`, and of `pmap`. A plain `grad` runs the code anew each time.
_REPEATING_JAX_TRACES = "DynamicJaxprTrace", "BatchTrace", "ShardMapTrace", "MapTrace"


@dataclass(frozen=True)
class Key:
    """A seed for the `rng` of `synalm` and `synfast`, whose numbers are drawn where they are used.

    Each realisation, field, l and m has its own number. So a sky is the same, to rounding, on every device
    and whatever `lmax` is. A key has no state: it gives the same sky each time, and any other key an
    independent one.

    Parameters
    ----------
    seed : int
        From 0 to ``2**64 - 1``.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> coarse, fine = (hp.synalm(np.ones(L), rng=hp.Key(7)) for L in (4, 100))
    >>> np.array_equal(coarse[:4], fine[:4])
    True
    """

    seed: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", integer("seed", self.seed, 0, 2**64 - 1))

    def __reduce__(self) -> tuple[Any, ...]:
        return Key, (self.seed,)


Key.__module__ = "numbasht.healpy"  # Pickles name this public path.


def key_numbers(key: Key, batch: tuple[int, ...]) -> NDArray[np.float64]:
    """Return what the Philox kernel reads for each realisation of a batch: the seed, and its index.

    Both are cut into pieces of 16 bits, which single precision can hold.
    """
    realisations = np.arange(math.prod(batch)).reshape((*batch, 1))
    numbers = np.empty((*batch, 1, KEY_NUMBERS))
    numbers[..., :4] = np.array([(key.seed >> shift) & 0xFFFF for shift in (0, 16, 32, 48)])
    numbers[..., 4] = realisations & 0xFFFF
    numbers[..., 5] = realisations >> 16
    return numbers


def _jax_would_repeat() -> bool:
    core = sys.modules.get("jax._src.core")  # The public name of `find_top_trace` differs between versions.
    trace = core and core.find_top_trace(())
    while trace and type(trace).__name__ not in _REPEATING_JAX_TRACES:
        trace = getattr(trace, "parent_trace", None)
    return bool(trace)


def _torch_would_repeat(torch: Any) -> bool:
    """Return whether the caller's code is running under `export`, `make_fx`, `jit.trace` or `vmap`."""
    core = torch._C
    if torch.compiler.is_exporting() or core._is_tracing():
        return True
    if core._len_torch_dispatch_stack() and core._get_dispatch_mode(core._TorchDispatchModeKey.PROXY):
        return True
    if not core._are_functorch_transforms_active():
        return False
    return any(level.key().name == "Vmap" for level in core._functorch.get_interpreter_stack())


def _refuse_if_traced(rng: Any) -> None:
    """Raise if a framework is recording this call, and would keep the numbers from `rng` as constants."""
    torch = sys.modules.get("torch")
    if torch and torch.compiler.is_dynamo_compiling():  # `torch.compile` draws anew at each call.
        return
    if _jax_would_repeat():
        framework, remedy = "JAX", "a JAX key"
    elif torch and _torch_would_repeat(torch) and not isinstance(rng, torch.Generator):
        framework, remedy = "PyTorch", "a torch.Generator"
    else:
        return
    given = "None" if rng is None else f"a {type(rng).__name__}"
    raise ValueError(
        f"rng must be {remedy} while {framework} traces this call, or every run would repeat the same "
        f"random numbers; got {given}. If one realisation is what you want, pass an integer seed"
    )


def normal_source(rng: Any) -> Callable[[tuple[int, ...]], Array]:
    """Return a function that draws an array of a given shape, on the generator's own device.

    None stands for NumPy's global state, which healpy draws from. A `Key` is read by a kernel instead.
    """
    if is_instance(rng, "jax", "Array"):
        return lambda shape: sys.modules["jax"].random.normal(rng, shape)
    is_fixed_seed = isinstance(rng, (int, np.integer, np.random.SeedSequence))
    if not is_fixed_seed:
        _refuse_if_traced(rng)
    if rng is None:
        return np.random.standard_normal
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


def is_numpy_generator(rng: Any) -> bool:
    """Return whether NumPy draws for `rng`. Its numbers are the same however many are drawn at a time."""
    kinds = np.random.Generator, np.random.RandomState, np.random.SeedSequence, np.random.BitGenerator
    return rng is None or isinstance(rng, (int, np.integer, *kinds))


def fill_with_normals(values: Array, rng: Any) -> None:
    """Fill a complex NumPy array row by row: all of a row's real parts, and then its imaginary parts."""
    draw = normal_source(rng)
    parts = values.view(float).reshape(*values.shape, 2).swapaxes(-1, -2)
    # Drawing small pieces needs no second array of the full size.
    flags: Any = "external_loop", "buffered", "zerosize_ok"
    pieces: Any = np.nditer(parts, flags, [["writeonly"]], order="C", buffersize=1 << 14)
    with pieces:
        for piece in pieces:
            piece[...] = draw(piece.shape)
