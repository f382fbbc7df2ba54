"""The functions that replace s2fft's transforms inside s2fft.

Their callers were written for the installed release of s2fft. So unlike numbasht's aliases, they take that
release's parameters and defaults, and return double precision in the array library that the function's name
or `method` picks. A valid call that numbasht cannot serve raises NotImplementedError before any work.
Precomputes and kernels are not replaced, because the original needs them for such a call.
"""

from __future__ import annotations

import inspect
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from numbasht._arrays.conversion import host_array
from numbasht._arrays.memory import is_instance
from numbasht._arrays.namespace import as_double
from numbasht._s2fft_aliases import refuse_table
from numbasht._s2fft_aliases.paths import SSHT_SAMPLINGS, TRANSFORMS, Function, module_at

# The method of a function that has no such parameter, by the first of these words that its name contains.
_METHOD_BY_NAME = {
    "ssht": "jax_ssht",
    "healpy": "jax_healpy",
    "jax": "jax",
    "torch": "torch",
    "rotate": "jax",
}


def _as_number(name: str, value: Any) -> Any:
    """Unwrap an array of no axes, which is how s2fft's compiled functions may be given the spin."""
    if is_instance(value, "jax.core", "Tracer"):
        raise NotImplementedError(f"numbasht cannot take a traced {name}")
    return value.item() if getattr(value, "shape", None) == () else value


def _refuse_if_different(method: str, arguments: dict[str, Any]) -> None:
    """Raise NotImplementedError where numbasht would not give s2fft's result."""
    for table in "kernel", "dl_array":
        refuse_table(table, arguments.get(table))
    L = arguments["L"]
    spin = arguments.get("spin", 0)
    sampling = arguments.get("sampling") or SSHT_SAMPLINGS[arguments.get("ssht_sampling", 0)]
    analyses_with_ssht = method == "jax_ssht" and "f" in arguments
    cases = {
        "reality=True with a spin": spin and arguments.get("reality"),
        "a spin with jax_healpy": spin and method == "jax_healpy",
        f"L_lower as {method} takes it": arguments.get("L_lower") and method in ("jax_ssht", "jax_healpy"),
        "a spin of L or more": abs(spin) >= L,
        "N above L": arguments.get("N", 0) > L,
        "masked entries as s2fft takes them": np.ma.is_masked(next(iter(arguments.values()))),
        "a negative iter": (arguments.get("iter") or 0) < 0,
        # The two quadratures differ on maps that are not band-limited.
        f"SSHT's quadrature on {sampling}": analyses_with_ssht and str(sampling).lower() in ("mw", "mwss"),
    }
    for case, applies in cases.items():
        if applies:
            raise NotImplementedError(f"numbasht does not offer {case}")


def _in_library_of(method: str, name: str, array: Any) -> Any:
    """Convert the input to double precision, in the library whose array s2fft would return."""
    if method == "numpy":
        array = host_array(name, array)
    elif method != "torch" and not is_instance(array, "jax", "Array"):
        array = sys.modules["jax.numpy"].asarray(as_double(host_array(name, array)))
    return as_double(array)


def _replacement(name: str, alias: Function, original: Function) -> Function:
    """Return a function that reads its arguments as `original` does, and hands them to `alias`."""
    signature = inspect.signature(original)
    defaults = {key: parameter.default for key, parameter in signature.parameters.items()}
    array_name = next(iter(defaults))
    unknown_names = defaults.keys() - inspect.signature(alias).parameters.keys()
    implied_method = next((method for word, method in _METHOD_BY_NAME.items() if word in name), "numpy")
    # In s2fft 1.1, `iter` defaults to 3 and reaches only healpy's method.
    only_healpy_iterates = defaults.get("iter") == 3

    def replacement(*args: Any, **kwargs: Any) -> Any:
        arguments = defaults | signature.bind(*args, **kwargs).arguments
        for key in unknown_names:
            if not np.array_equal(arguments.pop(key), defaults[key]):
                raise NotImplementedError(f"numbasht does not offer {key}")
        method = arguments.get("method", implied_method)
        if "spin" in arguments:
            arguments["spin"] = _as_number("spin", arguments["spin"])
        if only_healpy_iterates and method != "jax_healpy":
            arguments["iter"] = 0
        _refuse_if_different(method, arguments)
        if arguments.get("method") == "jax_healpy":
            arguments["reality"] = True
        arguments[array_name] = _in_library_of(method, array_name, arguments[array_name])
        return alias(**arguments)

    vars(replacement)["__signature__"] = signature
    return replacement


def replacements() -> dict[ModuleType, dict[str, Function]]:
    """Return the replacements by name, for each module that the installed release has."""
    names_by_path = {path: module_at(path).__all__ for path in TRANSFORMS}
    names_by_path["utils.rotation"] = ["rotate_flms"]
    found = {}
    for path, names in names_by_path.items():
        if find_spec(f"s2fft.{path}"):
            ours = module_at(path)
            theirs = import_module(f"s2fft.{path}")
            found[theirs] = {
                name: _replacement(name, getattr(ours, name), getattr(theirs, name))
                for name in names
                if hasattr(theirs, name)
            }
    return found
