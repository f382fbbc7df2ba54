"""What `patch` replaces in each library, and which releases of it numbasht matches."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module, metadata
from types import ModuleType
from typing import Any, NamedTuple

from numbasht._checks import warn
from numbasht._patching import ducc0_transforms, healpy_functions, s2fft_transforms
from numbasht._patching.stand_ins import stand_in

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


def _torch_harmonics() -> Counterparts:
    import torch_harmonics.distributed

    import numbasht.torch.distributed

    return {
        torch_harmonics.sht: _public_names(numbasht.torch),
        torch_harmonics.distributed.distributed_sht: _public_names(numbasht.torch.distributed),
    }


LIBRARIES = {
    "healpy": PatchTarget(healpy_functions.replacements, "1.17", "2.0"),
    # Earlier releases analyse maps on CC and F1 by another quadrature.
    "ducc0": PatchTarget(ducc0_transforms.replacements, "0.32", "1.0"),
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
