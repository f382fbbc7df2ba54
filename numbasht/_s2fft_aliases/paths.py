"""s2fft's other modules, which have no files of their own: each is made here, when numbasht is imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

import numbasht._s2fft_aliases as top
import numbasht.wigner as wigner
from numbasht._checks import flag, integer, warn
from numbasht._transforms import forward, inverse
from numbasht.sampling import s2_samples
from numbasht.utils import quadrature

Function = Callable[..., Any]
SSHT_SAMPLINGS = "mw", "mwss", "dh", "gl"


def _add(module: ModuleType, names: dict[str, Any]) -> None:
    vars(module).update(names)
    vars(module)["__all__"] = sorted({*vars(module).get("__all__", ()), *names})


def _module(path: str, /, **names: Any) -> ModuleType:
    """`import` looks in `sys.modules` once it has imported the parent, so it needs no file."""
    is_package = "." not in path
    module = module_from_spec(ModuleSpec(f"numbasht.{path}", None, is_package=is_package))
    module.__doc__, sys.modules[module.__name__] = f"The names of s2fft.{path}.", module
    _add(module, names)
    if not is_package:
        parent, name = module.__name__.rsplit(".", 1)
        _add(sys.modules[parent], {name: module})
    return module


def _in(module: ModuleType, name: str, *suffixes: str) -> Callable[[Function], Function]:
    """Give a function a public name, which its pickles hold, and that name with each suffix."""

    def place(function: Function) -> Function:
        function.__module__, function.__name__, function.__qualname__ = module.__name__, name, name
        _add(module, {name + suffix: function for suffix in ("", *suffixes)})
        return function

    return place


transforms = _module("transforms")
precompute_transforms = _module("precompute_transforms")
base_transforms = _module("base_transforms")
recursions = _module("recursions")

_spherical = _module(
    "transforms.spherical",
    forward_numpy=top.forward_numpy, forward_jax=top.forward_jax, forward_torch=top.forward_jax,
    inverse_numpy=top.inverse_numpy, inverse_jax=top.inverse_jax, inverse_torch=top.inverse_jax,
)  # fmt: skip
_wigner = _module("transforms.wigner", **{name: getattr(wigner, name) for name in wigner.__all__})
_c_backend = _module("transforms.c_backend_spherical")
_precompute_spherical = _module("precompute_transforms.spherical")
_precompute_wigner = _module("precompute_transforms.wigner")
_base_spherical = _module("base_transforms.spherical")
_base_wigner = _module("base_transforms.wigner")
_quadrature_jax = _module("utils.quadrature_jax")
_module(
    "precompute_transforms.construct",
    **{
        f"{kind}_kernel{suffix}": top.generate_precomputes
        for kind in ("spin_spherical", "wigner")
        for suffix in ("", "_jax", "_torch")
    },
)
_module(
    "recursions.price_mcewen",
    **{name: function for name, function in vars(top).items() if name.startswith("generate_precomputes")},
)
_module(
    "sampling.reindex",
    **{
        f"flm_{layouts}_fast": getattr(s2_samples, f"flm_{layouts}")
        for layouts in ("1d_to_2d", "2d_to_1d", "2d_to_hp", "hp_to_2d")
    },
)


def _is_real(reality: bool, spin: int) -> bool:
    """Where s2fft goes on with a complex transform, after a warning."""
    if flag("reality", reality) and integer("spin", spin):
        warn(f"reality=True needs spin 0, so this transform of spin {spin} is complex")
        return False
    return reality


def _ssht_sampling(number: int) -> str:
    return SSHT_SAMPLINGS[integer("ssht_sampling", number, 0, len(SSHT_SAMPLINGS) - 1)]


@_in(_spherical, "forward")
def _spherical_forward(
    f: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    method: str = "auto",
    reality: bool = False,
    precomps: Any = None,
    spmd: bool = False,
    L_lower: int = 0,
    iter: int | None = None,
    _ssht_backend: int = 1,
) -> Any:
    """`numbasht.forward`, with the arguments of this module of s2fft."""
    return forward(f, L, spin, nside, sampling, method, reality, L_lower=L_lower, iter=iter)


@_in(_spherical, "inverse")
def _spherical_inverse(
    flm: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    method: str = "auto",
    reality: bool = False,
    precomps: Any = None,
    spmd: bool = False,
    L_lower: int = 0,
    _ssht_backend: int = 1,
) -> Any:
    """`numbasht.inverse`, with the arguments of this module of s2fft."""
    return inverse(flm, L, spin, nside, sampling, method, reality, L_lower=L_lower)


@_in(_wigner, "forward")
def _wigner_forward(
    f: Any,
    L: int,
    N: int,
    nside: int | None = None,
    sampling: str = "mw",
    method: str = "auto",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
    _ssht_backend: int = 1,
) -> Any:
    """`numbasht.wigner.forward`, with the arguments of this module of s2fft."""
    return wigner.forward(f, L, N, nside, sampling, method, reality, L_lower=L_lower)


@_in(_wigner, "inverse")
def _wigner_inverse(
    flmn: Any,
    L: int,
    N: int,
    nside: int | None = None,
    sampling: str = "mw",
    method: str = "auto",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
    _ssht_backend: int = 1,
) -> Any:
    """`numbasht.wigner.inverse`, with the arguments of this module of s2fft."""
    return wigner.inverse(flmn, L, N, nside, sampling, method, reality, L_lower=L_lower)


@_in(_c_backend, "ssht_forward")
def _ssht_forward(
    f: Any, L: int, spin: int = 0, reality: bool = False, ssht_sampling: int = 0, _ssht_backend: int = 1
) -> Any:
    """`numbasht.forward`, with the samplings mw, mwss, dh and gl numbered from 0."""
    return forward(f, L, spin, None, _ssht_sampling(ssht_sampling), reality=reality)


@_in(_c_backend, "ssht_inverse")
def _ssht_inverse(
    flm: Any, L: int, spin: int = 0, reality: bool = False, ssht_sampling: int = 0, _ssht_backend: int = 1
) -> Any:
    """`numbasht.inverse`, with the samplings mw, mwss, dh and gl numbered from 0."""
    return inverse(flm, L, spin, None, _ssht_sampling(ssht_sampling), reality=reality)


@_in(_c_backend, "healpy_forward")
def _healpy_forward(f: Any, L: int, nside: int, iter: int = 3) -> Any:
    """`numbasht.forward` for real HEALPix maps."""
    return forward(f, L, 0, nside, "healpix", reality=True, iter=iter)


@_in(_c_backend, "healpy_inverse")
def _healpy_inverse(flm: Any, L: int, nside: int) -> Any:
    """`numbasht.inverse` for real HEALPix maps."""
    return inverse(flm, L, 0, nside, "healpix", reality=True)


@_in(_precompute_spherical, "forward")
def _precompute_forward(
    f: Any,
    L: int,
    spin: int = 0,
    kernel: Any = None,
    sampling: str = "mw",
    reality: bool = False,
    method: str = "auto",
    nside: int | None = None,
    iter: int = 0,
) -> Any:
    """`numbasht.forward`, with the arguments of this module of s2fft. `kernel` has no effect."""
    return forward(f, L, spin, nside, sampling, method, _is_real(reality, spin), iter=iter)


@_in(_precompute_spherical, "inverse")
def _precompute_inverse(
    flm: Any,
    L: int,
    spin: int = 0,
    kernel: Any = None,
    sampling: str = "mw",
    reality: bool = False,
    method: str = "auto",
    nside: int | None = None,
) -> Any:
    """`numbasht.inverse`, with the arguments of this module of s2fft. `kernel` has no effect."""
    return inverse(flm, L, spin, nside, sampling, method, _is_real(reality, spin))


@_in(_precompute_spherical, "forward_transform", "_jax", "_torch")
def _kernel_forward(
    f: Any, kernel: Any, L: int, sampling: str, reality: bool, spin: int, nside: int | None
) -> Any:
    """`numbasht.forward`, with the arguments of this module of s2fft. `kernel` has no effect."""
    return forward(f, L, spin, nside, sampling, reality=reality)


@_in(_precompute_spherical, "inverse_transform", "_jax", "_torch")
def _kernel_inverse(
    flm: Any, kernel: Any, L: int, sampling: str, reality: bool, spin: int, nside: int | None
) -> Any:
    """`numbasht.inverse`, with the arguments of this module of s2fft. `kernel` has no effect."""
    return inverse(flm, L, spin, nside, sampling, reality=reality)


@_in(_precompute_wigner, "forward")
def _precompute_wigner_forward(
    f: Any,
    L: int,
    N: int,
    kernel: Any = None,
    sampling: str = "mw",
    reality: bool = False,
    method: str = "auto",
    nside: int | None = None,
) -> Any:
    """`numbasht.wigner.forward`, with the arguments of this module of s2fft. `kernel` has no effect."""
    return wigner.forward(f, L, N, nside, sampling, method, reality)


@_in(_precompute_wigner, "inverse")
def _precompute_wigner_inverse(
    flmn: Any,
    L: int,
    N: int,
    kernel: Any = None,
    sampling: str = "mw",
    reality: bool = False,
    method: str = "auto",
    nside: int | None = None,
) -> Any:
    """`numbasht.wigner.inverse`, with the arguments of this module of s2fft. `kernel` has no effect."""
    return wigner.inverse(flmn, L, N, nside, sampling, method, reality)


@_in(_precompute_wigner, "forward_transform", "_jax", "_torch")
def _kernel_wigner_forward(
    f: Any, kernel: Any, L: int, N: int, sampling: str, reality: bool, nside: int | None
) -> Any:
    """`numbasht.wigner.forward`, with the arguments of this module of s2fft. `kernel` has no effect."""
    return wigner.forward(f, L, N, nside, sampling, reality=reality)


@_in(_precompute_wigner, "inverse_transform", "_jax", "_torch")
def _kernel_wigner_inverse(
    flmn: Any, kernel: Any, L: int, N: int, sampling: str, reality: bool, nside: int | None
) -> Any:
    """`numbasht.wigner.inverse`, with the arguments of this module of s2fft. `kernel` has no effect."""
    return wigner.inverse(flmn, L, N, nside, sampling, reality=reality)


@_in(_base_spherical, "forward")
def _base_forward(
    f: Any,
    L: int,
    spin: int = 0,
    sampling: str = "mw",
    nside: int | None = None,
    reality: bool = False,
    L_lower: int = 0,
    iter: int = 0,
) -> Any:
    """`numbasht.forward`, with the arguments of this module of s2fft."""
    return forward(f, L, spin, nside, sampling, reality=_is_real(reality, spin), L_lower=L_lower, iter=iter)


@_in(_base_spherical, "inverse")
def _base_inverse(
    flm: Any,
    L: int,
    spin: int = 0,
    sampling: str = "mw",
    nside: int | None = None,
    reality: bool = False,
    L_lower: int = 0,
) -> Any:
    """`numbasht.inverse`, with the arguments of this module of s2fft."""
    return inverse(flm, L, spin, nside, sampling, reality=_is_real(reality, spin), L_lower=L_lower)


@_in(_base_wigner, "forward")
def _base_wigner_forward(
    f: Any,
    L: int,
    N: int,
    L_lower: int = 0,
    sampling: str = "mw",
    reality: bool = False,
    nside: int | None = None,
) -> Any:
    """`numbasht.wigner.forward`, with the arguments of this module of s2fft."""
    return wigner.forward(f, L, N, nside, sampling, reality=reality, L_lower=L_lower)


@_in(_base_wigner, "inverse")
def _base_wigner_inverse(
    flmn: Any,
    L: int,
    N: int,
    L_lower: int = 0,
    sampling: str = "mw",
    reality: bool = False,
    nside: int | None = None,
) -> Any:
    """`numbasht.wigner.inverse`, with the arguments of this module of s2fft."""
    return wigner.inverse(flmn, L, N, nside, sampling, reality=reality, L_lower=L_lower)


@_in(_quadrature_jax, "quad_weights")
def _quad_weights(L: int | None = None, sampling: str = "mw", nside: int | None = None) -> Any:
    """`quadrature.quad_weights` at spin 0, as a JAX array."""
    from jax.numpy import asarray

    return asarray(quadrature.quad_weights(L, sampling, 0, nside))


@_in(_quadrature_jax, "quad_weights_transform")
def _quad_weights_transform(L: int, sampling: str = "mwss", nside: int = 0) -> Any:
    """`quadrature.quad_weights_transform`, as a JAX array."""
    from jax.numpy import asarray

    return asarray(quadrature.quad_weights_transform(L, sampling, 0, nside))
