"""s2fft's other modules, such as `transforms.spherical`, under numbasht's name.

They have no files of their own. Their transforms differ only in the names and order of their parameters, so
each module is built from the table below when numbasht is imported.
"""

from __future__ import annotations

import sys
from ast import literal_eval
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from inspect import Parameter, Signature
from types import ModuleType
from typing import Any

import numbasht._s2fft_aliases as aliases
import numbasht._transforms as spherical
import numbasht.wigner as wigner
from numbasht._checks import flag, integer, warn
from numbasht.sampling import s2_samples
from numbasht.utils import quadrature

Function = Callable[..., Any]
SSHT_SAMPLINGS = "mw", "mwss", "dh", "gl"

# For each module, the names of its transforms and their parameters after the array. "{}" stands for both
# "forward" and "inverse", and only the forward transform takes `iter`.
TRANSFORMS = {
    "transforms.spherical": {
        "{}": "L, spin=0, nside=None, sampling='mw', method='auto', reality=False, precomps=None, "
        "spmd=False, L_lower=0, iter=None, _ssht_backend=1",
    },
    "transforms.wigner": {
        "{}": "L, N, nside=None, sampling='mw', method='auto', reality=False, precomps=None, L_lower=0, "
        "_ssht_backend=1",
    },
    "transforms.c_backend_spherical": {
        "ssht_{}": "L, spin=0, reality=False, ssht_sampling=0, _ssht_backend=1",
        "healpy_{}": "L, nside, iter=3",
    },
    "precompute_transforms.spherical": {
        "{}": "L, spin=0, kernel=None, sampling='mw', reality=False, method='auto', nside=None, iter=0",
        "{}_transform": "kernel, L, sampling, reality, spin, nside",
    },
    "precompute_transforms.wigner": {
        "{}": "L, N, kernel=None, sampling='mw', reality=False, method='auto', nside=None",
        "{}_transform": "kernel, L, N, sampling, reality, nside",
    },
    "base_transforms.spherical": {
        "{}": "L, spin=0, sampling='mw', nside=None, reality=False, L_lower=0, iter=0",
    },
    "base_transforms.wigner": {
        "{}": "L, N, L_lower=0, sampling='mw', reality=False, nside=None",
    },
}

# Where s2fft's function meets `reality` with a spin, it warns and goes on with a complex transform.
_DROPS_REALITY = {("precompute_transforms.spherical", "{}"), ("base_transforms.spherical", "{}")}


def module_at(path: str) -> ModuleType:
    """Return numbasht's counterpart of the module `s2fft.<path>`."""
    return sys.modules[f"numbasht.{path}"]


def _export(path: str, /, **names: Any) -> ModuleType:
    """Add `names` to the module `numbasht.<path>`, which is created if it does not exist yet."""
    full_name = f"numbasht.{path}"
    parent, _, child = path.rpartition(".")
    if full_name not in sys.modules:
        # `import` looks in `sys.modules` once it has imported the parent, so it needs no file.
        created = module_from_spec(ModuleSpec(full_name, None, is_package=not parent))
        created.__doc__ = f"The names of s2fft.{path}."
        sys.modules[full_name] = created
        if parent:
            _export(parent, **{child: created})
    module = sys.modules[full_name]
    vars(module).update(names)
    vars(module)["__all__"] = sorted({*vars(module).get("__all__", ()), *names})
    return module


def _export_function(path: str, name: str, function: Function) -> None:
    """Export `function`, and make this its own name, which its pickles hold."""
    function.__module__ = _export(path, **{name: function}).__name__
    function.__name__ = function.__qualname__ = name


def _signature(parameters: list[str]) -> Signature:
    parsed = []
    for parameter in parameters:
        name, _, default = parameter.partition("=")
        value = literal_eval(default) if default else Parameter.empty
        parsed.append(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=value))
    return Signature(parsed)


def _translated(path: str, pattern: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Turn the arguments of one of s2fft's transforms into those of numbasht's."""
    arguments.pop("_ssht_backend", None)
    aliases.refuse_table("kernel", arguments.pop("kernel", None))
    if pattern == "ssht_{}":
        number = integer("ssht_sampling", arguments.pop("ssht_sampling"), 0, len(SSHT_SAMPLINGS) - 1)
        arguments["sampling"] = SSHT_SAMPLINGS[number]
    elif pattern == "healpy_{}":
        arguments.update(sampling="healpix", reality=True)
    elif (path, pattern) in _DROPS_REALITY:
        spin = integer("spin", arguments["spin"])
        if flag("reality", arguments["reality"]) and spin:
            warn(f"reality=True needs spin 0, so this transform of spin {spin} is complex")
            arguments["reality"] = False
    return arguments


def _transform(path: str, pattern: str, direction: str) -> Function:
    """Build the forward or inverse transform of one row of `TRANSFORMS`."""
    is_wigner = path.endswith("wigner")
    target = getattr(wigner if is_wigner else spherical, direction)
    parameters = TRANSFORMS[path][pattern].split(", ")
    if direction == "forward":
        signature = _signature(["f", *parameters])
    else:
        parameters = [parameter for parameter in parameters if not parameter.startswith("iter=")]
        signature = _signature(["flmn" if is_wigner else "flm", *parameters])

    def transform(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return target(**_translated(path, pattern, dict(bound.arguments)))

    vars(transform)["__signature__"] = signature
    public_name = f"numbasht.{'wigner.' * is_wigner}{direction}"
    transform.__doc__ = f"Call `{public_name}` with the arguments of this function of s2fft."
    return transform


def _quad_weights(L: int | None = None, sampling: str = "mw", nside: int | None = None) -> Any:
    """Return `quadrature.quad_weights` at spin 0, as a JAX array."""
    from jax.numpy import asarray

    return asarray(quadrature.quad_weights(L, sampling, 0, nside))


def _quad_weights_transform(L: int, sampling: str = "mwss", nside: int = 0) -> Any:
    """Return `quadrature.quad_weights_transform` as a JAX array."""
    from jax.numpy import asarray

    return asarray(quadrature.quad_weights_transform(L, sampling, 0, nside))


def _export_transforms() -> None:
    _export("transforms.wigner", **{name: getattr(wigner, name) for name in wigner.__all__})
    for direction in "forward", "inverse":
        for suffix, alias in ("numpy", "numpy"), ("jax", "jax"), ("torch", "jax"):
            function = getattr(aliases, f"{direction}_{alias}")
            _export("transforms.spherical", **{f"{direction}_{suffix}": function})
        for path, rows in TRANSFORMS.items():
            for pattern in rows:
                name = pattern.format(direction)
                function = _transform(path, pattern, direction)
                _export_function(path, name, function)
                if name.endswith("_transform"):
                    _export(path, **{f"{name}_jax": function, f"{name}_torch": function})


def _export_helpers() -> None:
    for kind in "spin_spherical", "wigner":
        names = [f"{kind}_kernel{suffix}" for suffix in ("", "_jax", "_torch")]
        _export("precompute_transforms.construct", **dict.fromkeys(names, aliases.generate_precomputes))
    names = [name for name in vars(aliases) if name.startswith("generate_precomputes")]
    _export("recursions.price_mcewen", **dict.fromkeys(names, aliases.generate_precomputes))
    for name in "flm_1d_to_2d", "flm_2d_to_1d", "flm_2d_to_hp", "flm_hp_to_2d":
        _export("sampling.reindex", **{f"{name}_fast": getattr(s2_samples, name)})
    _export_function("utils.quadrature_jax", "quad_weights", _quad_weights)
    _export_function("utils.quadrature_jax", "quad_weights_transform", _quad_weights_transform)


_export_transforms()
_export_helpers()

transforms = module_at("transforms")
precompute_transforms = module_at("precompute_transforms")
base_transforms = module_at("base_transforms")
recursions = module_at("recursions")
