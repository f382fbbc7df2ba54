"""What `patch` replaces in each library, and which releases of it numbasht matches."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module, metadata
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._checks import warn
from numbasht._patching import s2fft_transforms
from numbasht._patching.stand_ins import Function, stand_in

# For each module or class of a library, numbasht's counterparts by name.
Counterparts = dict[Any, dict[str, Any]]


class Change(NamedTuple):
    """One attribute of a module or class, before and during a patch."""

    owner: Any
    name: str
    original: Any
    replacement: Any


class PatchTarget(NamedTuple):
    """A library that can be patched, from release `oldest` up to but not including `too_new`."""

    counterparts: Callable[[], Counterparts]
    oldest: str
    too_new: str


def _public_names(module: Any) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _as_healpy_reads(value: Any) -> Any:
    """Convert the JAX arrays and tensors that healpy itself would read as NumPy arrays."""
    if type(value) in (list, tuple) and value and not np.isscalar(value[0]):
        items = [_as_healpy_reads(item) for item in value]
        # Keep the caller's list if nothing was converted, as healpy's functions may change it in place.
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    if is_instance(value, "jax", "Array") and not is_instance(value, "jax.core", "Tracer"):
        return np.array(value)
    return value.numpy(force=True) if is_tensor(value) and value.is_cpu and not value.requires_grad else value


def _answering_in_numpy(function: Function) -> Function:
    """Make `function` return NumPy arrays for JAX arrays and plain tensors, as healpy's callers expect."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        keywords = {
            name: value if name == "rng" else _as_healpy_reads(value) for name, value in kwargs.items()
        }
        return function(*map(_as_healpy_reads, args), **keywords)

    return call


def _healpy() -> Counterparts:
    import healpy

    from numbasht.healpy import rotate_alm, sphtfunc
    from numbasht.healpy.rotator import Rotator

    counterparts = {
        healpy.sphtfunc: _public_names(sphtfunc),
        healpy: {"rotate_alm": rotate_alm},
        healpy.Rotator: {"rotate_alm": Rotator.rotate_alm, "rotate_map_alms": Rotator.rotate_map_alms},
    }
    return {
        owner: {name: _answering_in_numpy(function) for name, function in functions.items()}
        for owner, functions in counterparts.items()
    }


def _ducc0() -> Counterparts:
    import ducc0

    from numbasht.ducc0 import sht

    return {ducc0.sht: _public_names(sht), ducc0.sht.experimental: _public_names(sht.experimental)}


def _torch_harmonics() -> Counterparts:
    import torch_harmonics.distributed

    import numbasht.torch.distributed

    return {
        torch_harmonics.sht: _public_names(numbasht.torch),
        torch_harmonics.distributed.distributed_sht: _public_names(numbasht.torch.distributed),
    }


LIBRARIES = {
    "healpy": PatchTarget(_healpy, "1.17", "2.0"),
    # Earlier releases analyse maps on CC and F1 by another quadrature.
    "ducc0": PatchTarget(_ducc0, "0.32", "1.0"),
    "s2fft": PatchTarget(s2fft_transforms.replacements, "1.0", "2.0"),
    # Its minor releases have changed the default grid, the truncation and the norms.
    "torch_harmonics": PatchTarget(_torch_harmonics, "0.9", "0.10"),
}


def _release_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _installed_version(library: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return getattr(import_module(library), "__version__", None) or metadata.version(library)
    return "of an unknown release"


def is_matched(library: str) -> bool:
    """Import the library, and say whether numbasht gives its results. If not, warn that it is left alone."""
    _, oldest, too_new = LIBRARIES[library]
    version = _installed_version(library)
    if _release_numbers(oldest) <= _release_numbers(version) < _release_numbers(too_new):
        return True
    warn(
        f"numbasht falls back on {library} {version}, and leaves it unpatched: "
        f"it matches the results of {library}>={oldest},<{too_new}"
    )
    return False


def changes_to(library: str) -> list[Change]:
    """List what a patch must change, without changing it. Names that this release lacks are left out."""
    counterparts = LIBRARIES[library].counterparts()
    stand_ins = {}  # The keys are the originals' ids.
    for owner, names in counterparts.items():
        is_module = isinstance(owner, ModuleType)
        module = owner.__name__ if is_module else owner.__module__
        prefix = "" if is_module else f"{owner.__name__}."
        for name, ours in names.items():
            if name in vars(owner) and id(original := vars(owner)[name]) not in stand_ins:
                stand_ins[id(original)] = stand_in(ours, original, module, prefix + name)
    # The library's modules have imported these names from one another.
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == library]
    return [
        Change(owner, name, value, stand_ins[id(value)])
        for owner in {*counterparts, *filter(None, modules)}
        for name, value in vars(owner).items()
        if id(value) in stand_ins
    ]
