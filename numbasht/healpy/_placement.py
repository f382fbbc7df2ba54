"""Where a function's calls on host arrays run: each as it chooses, or all on a GPU, in one crossing."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from numbasht._arrays.door import host_array
from numbasht._arrays.memory import is_tensor
from numbasht._arrays.namespace import Array
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.dispatch import is_concrete
from numbasht._geometry.problem import PRECISIONS, Problem, make_problem
from numbasht._runtime import selection
from numbasht._runtime.crossing import crossing
from numbasht.healpy._transforms import Setting

_WORTH_STAYING = 2 << 20  # bytes of maps, below which a further copy costs less than a crossing's events


@lru_cache(64)
def _problem(lmax: int, nside: int, single: bool) -> Problem:
    return make_problem(lmax + 1, 0, nside, "healpix", layout="packed", precision=PRECISIONS[single])


def _gpu_for(setting: Setting, maps: int) -> int | None:
    lmax, nside = setting.triangle.lmax, setting.nside
    if (
        96 * nside**2 * maps < _WORTH_STAYING or lmax < 2
    ):  # below that, polarisation is only filled with zeros
        return None
    placement = selection.placement_of(setting.method)
    pays = placement != "auto" or selection.gpu_pays(_problem(lmax, nside, setting.single), maps)
    return selection.choose_ordinal(placement, None) if pays else None


def placed(
    setting: Setting, work: Callable[..., list[Array]], *arrays: Array, window: Any = None
) -> list[Array]:
    """`work(*arrays)`, for arrays ``[batch..., field, entry]``. The later ones may lack the batch's axes."""
    first = arrays[0]
    is_on_host = isinstance(first, np.ndarray) or (
        is_tensor(first) and is_concrete(*arrays, window) and first.is_cpu
    )
    if not is_on_host or (ordinal := _gpu_for(setting, math.prod(first.shape[:-1]))) is None:
        return work(*arrays)
    if first.shape[-1] == 12 * setting.nside**2 and any(map(has_complex_dtype, arrays)):
        return work(*arrays)  # which warns of maps that are not real
    values = [
        np.broadcast_to(host_array("an array", each), (*first.shape[:-2], *each.shape[-2:]))
        for each in arrays
    ]
    results = None
    with suppress(MemoryError):  # one call at a time holds less, and can take the fields in chunks
        results = crossing(work, values, ordinal, 96 * setting.nside**2 * first.shape[-2])
    if results is None:
        return work(*arrays)
    return [*map(sys.modules["torch"].from_numpy, results)] if is_tensor(first) else results


def placed_once(setting: Setting, work: Callable[[Array], Array], fields: Array, window: Any = None) -> Array:
    return placed(setting, lambda own: [work(own)], fields, window=window)[0]
