"""What is replaced in each library."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._patching.stand_ins import Function, stand_in

# For each module or class of a library, numbasht's counterparts by name.
Counterparts = dict[Any, dict[str, Any]]


class Change(NamedTuple):
    owner: Any
    name: str
    original: Any
    replacement: Any


def _public(module: Any) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _as_healpy_reads(value: Any) -> Any:
    if type(value) in (list, tuple) and value and not np.isscalar(value[0]):
        items = [_as_healpy_reads(item) for item in value]
        # The same list if it can be, as healpy's functions may change one in place.
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    if is_instance(value, "jax", "Array") and not is_instance(value, "jax.core", "Tracer"):
        return np.array(value)
    return value.numpy(force=True) if is_tensor(value) and value.is_cpu and not value.requires_grad else value


def _answering_in_numpy(function: Function) -> Function:
    """Where healpy takes JAX arrays and plain tensors it returns NumPy's, and its callers count on that."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        keywords = {name: each if name == "rng" else _as_healpy_reads(each) for name, each in kwargs.items()}
        return function(*map(_as_healpy_reads, args), **keywords)

    return call


def _healpy() -> Counterparts:
    import healpy

    from numbasht.healpy import rotate_alm, sphtfunc
    from numbasht.healpy.rotator import Rotator

    counterparts = {
        healpy.sphtfunc: _public(sphtfunc),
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

    return {ducc0.sht: _public(sht), ducc0.sht.experimental: _public(sht.experimental)}


def _s2fft() -> Counterparts:
    from numbasht._s2fft_aliases.replacements import REPLACEMENTS

    return {import_module(module): functions for module, functions in REPLACEMENTS.items()}


def _torch_harmonics() -> Counterparts:
    import torch_harmonics

    import numbasht.torch

    return {torch_harmonics.sht: _public(numbasht.torch)}


LIBRARIES: dict[str, Callable[[], Counterparts]] = {
    "healpy": _healpy,
    "ducc0": _ducc0,
    "s2fft": _s2fft,
    "torch_harmonics": _torch_harmonics,
}


def changes_to(library: str) -> list[Change]:
    """Imports it, and changes nothing yet. A name that this release of it lacks is left out."""
    import_module(library)
    counterparts, stand_ins = LIBRARIES[library](), {}
    for owner, names in counterparts.items():
        is_module = isinstance(owner, ModuleType)
        module, prefix = (owner.__name__, "") if is_module else (owner.__module__, f"{owner.__name__}.")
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
