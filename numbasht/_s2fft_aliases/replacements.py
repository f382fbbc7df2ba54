"""What stands in for s2fft's own transforms, inside s2fft: `REPLACEMENTS[module][name]`.

Their callers were written for s2fft. So unlike the aliases, these return double precision, in the array
library that the name or `method` picks. A valid call that numbasht cannot serve raises NotImplementedError
before any work. Precomputes and kernels are not replaced, as the original needs them for such a call.
"""

from __future__ import annotations

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from numbasht._arrays.door import host_array
from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import as_double
from numbasht._s2fft_aliases.paths import (
    SSHT_SAMPLINGS,
    Function,
    base_transforms,
    precompute_transforms,
    transforms,
)
from numbasht.utils import rotation


def _as_number(name: str, value: Any) -> Any:
    """s2fft's compiled functions take the spin as an array."""
    if is_instance(value, "jax.core", "Tracer"):
        raise NotImplementedError(f"numbasht cannot take a traced {name}")
    return value.item() if getattr(value, "shape", None) == () else value


def _refuse_if_different(method: str, arguments: dict[str, Any]) -> None:
    L, spin, real = arguments["L"], arguments.get("spin", 0), arguments.get("reality")
    sampling = arguments.get("sampling") or SSHT_SAMPLINGS[arguments.get("ssht_sampling", 0)]
    for applies, case in (
        (spin and real, "reality=True with a spin"),
        (spin and method == "jax_healpy", "a spin with jax_healpy"),
        (arguments.get("L_lower") and method in ("jax_ssht", "jax_healpy"), f"L_lower as {method} takes it"),
        (abs(spin) >= L, "a spin of L or more"),
        (arguments.get("N", 0) > L, "N above L"),
        ((arguments.get("iter") or 0) < 0, "a negative iter"),
        # They differ on maps that are not band-limited.
        (
            method == "jax_ssht" and "f" in arguments and str(sampling).lower() in ("mw", "mwss"),
            f"SSHT's quadrature on {sampling}",
        ),
    ):
        if applies:
            raise NotImplementedError(f"numbasht does not offer {case}")


def _converted(name: str, array: Any, method: str) -> Any:
    if method == "numpy":
        array = host_array(name, array)
    elif method != "torch" and not is_instance(array, "jax", "Array"):
        array = sys.modules["jax.numpy"].asarray(as_double(host_array(name, array)))
    return as_double(array)


def _implied_method(name: str, default: str) -> str:
    for mark, method in ("ssht", "jax_ssht"), ("healpy", "jax_healpy"), ("jax", "jax"), ("torch", "torch"):
        if mark in name:
            return method
    return "numpy" if name.endswith(("_numpy", "_transform")) else default


def _replacement(module: ModuleType, name: str, default: str) -> Function:
    """`default` is the method that s2fft's module uses if neither the name nor the call gives one."""
    function, implied = getattr(module, name), _implied_method(name, default)
    signature = inspect.signature(function)
    source = next(iter(signature.parameters))

    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        method = arguments.get("method", implied)
        if "spin" in arguments:
            arguments["spin"] = _as_number("spin", arguments["spin"])
        _refuse_if_different(method, arguments)
        if arguments.get("method") == "jax_healpy":
            arguments["reality"] = True
        arguments[source] = _converted(source, arguments[source], method)
        return function(**arguments)

    # Once it is in place, it pickles as the function that it replaced.
    replacement.__module__, replacement.__name__, replacement.__qualname__ = _in_s2fft(module), name, name
    return replacement


def _in_s2fft(module: ModuleType) -> str:
    return module.__name__.replace("numbasht", "s2fft")


REPLACEMENTS: dict[str, dict[str, Function]] = {
    _in_s2fft(module): {name: _replacement(module, name, default) for name in module.__all__}
    for module, default in (
        (transforms.spherical, "numpy"),
        (transforms.wigner, "numpy"),  # which is s2fft.wigner too
        (transforms.c_backend_spherical, "jax"),
        (precompute_transforms.spherical, "jax"),
        (precompute_transforms.wigner, "jax"),
        (base_transforms.spherical, "numpy"),
        (base_transforms.wigner, "numpy"),
    )
}
REPLACEMENTS["s2fft.utils.rotation"] = {"rotate_flms": _replacement(rotation, "rotate_flms", "jax")}
REPLACEMENTS["s2fft"] = REPLACEMENTS["s2fft.utils.rotation"] | {
    name: function
    for name, function in REPLACEMENTS["s2fft.transforms.spherical"].items()
    if not name.endswith("_torch")
}
