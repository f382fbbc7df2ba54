"""The steps that the functions of `numbasht.healpy` are built from.

A public function checks its arguments into a `Setting`. It then calls `transform_fields`, which treats
I, Q, U as one transform of spin 0 and one of spin 2. It makes those calls inside `run_on_one_device`, so
that host arrays are copied to a GPU only once. All arrays here are ``[batch..., field, entry]``.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from numbasht._arrays import memory
from numbasht._arrays.conversion import host_array
from numbasht._arrays.namespace import Array, device_of, join, namespace, narrowed_if, zeros
from numbasht._checks import Unsupported, check_nest, choice, has_complex_dtype
from numbasht._devices.recycling import new_result
from numbasht._frameworks.dispatch import dispatch, is_concrete
from numbasht._geometry.problem import PRECISIONS, Problem, in_single, make_problem
from numbasht._geometry.ring_weights import EXACT_DEGREES
from numbasht._memo import memoised
from numbasht._operators.base import Direction
from numbasht._runtime import selection
from numbasht._runtime.call import DTYPES, Call, cached_call, checked_call, constant_when_compiled
from numbasht._runtime.pipeline import run_pipelined
from numbasht.healpy._coefficients import Triangle
from numbasht.healpy._inputs import check_field_count, checked_nside, truth, whole

# Below this many bytes of maps, copying them again costs less than the events that keep them on a GPU.
_SMALLEST_BYTES_TO_KEEP_ON_GPU = 2 << 20

# A function like `transform`, with its setting and direction fixed: step(fields, spin, window, into).
Step = Callable[[Array, int, Array | None, Array | None], Array]


class Setting(NamedTuple):
    """The checked options that the transforms of one call share."""

    nside: int
    triangle: Triangle
    nest: bool
    method: str
    single: bool  # whether the arithmetic and the results are in single precision
    iterations: int
    ring_weights: bool
    cut: tuple[int, int] = (0, 0)  # the start and stop of the rings that `gal_cut` sets to zero
    pixel_weights: Any = None  # the table of `_pixel_weights.py`, if they are used


def make_setting(
    nside: Any,
    triangle: Triangle,
    nest: Any,
    method: Any,
    precision: Any,
    iterations: Any = 0,
    use_weights: Any = False,
) -> Setting:
    nside = checked_nside("nside", nside)
    iterations = whole("iter", iterations, 0)
    nest = truth("nest", nest)
    use_weights = truth("use_weights", use_weights)
    check_nest(nest, nside)
    if use_weights and nside not in EXACT_DEGREES:
        raise Unsupported(
            f"use_weights=True needs nside to be a power of 2 from 2 to 8192; got nside={nside}"
        )
    method = choice("method", method, selection.METHODS)
    return Setting(nside, triangle, nest, method, in_single(precision), iterations, use_weights)


def checked_spin(name: str, fields: Array, spin: Any, triangle: Triangle) -> int:
    """Read `spin`, and check that a field with spin comes as two real ones."""
    checked = whole("spin", spin, 0)
    if checked:
        check_field_count(name, fields, 2)
    if checked > triangle.lmax:
        raise ValueError(f"spin must be at most lmax={triangle.lmax}; got {checked}")
    return checked


# Single passes over an array. They run where the array lies, whatever `method` says.

_memoised_call = memoised(256)(partial(checked_call, placement="auto"))


@constant_when_compiled
def one_pass_call(operator: str, single: bool, **arguments: Any) -> Call:
    """Return the `Call` of the operator with this name, for `dispatch` to apply."""
    return _memoised_call(operator, dtype=DTYPES[single], precision=PRECISIONS[single], **arguments)


def product(triangle: Triangle, single: bool, **arguments: Any) -> Call:
    """Return a `Call` of `Product`, the operator behind filters, spectra and random skies."""
    return one_pass_call("product", single, L=triangle.lmax + 1, mmax=triangle.mmax, **arguments)


def repeated(values: Array, leading: tuple[int, ...]) -> Array:
    """Broadcast a small array ``[..., entry]`` to the given leading axes."""
    if tuple(values.shape[:-1]) == leading:
        return values
    with device_of(values):
        # Adding zero turns the broadcast view into a contiguous array, in every library.
        return namespace(values).broadcast_to(values, (*leading, values.shape[-1])) + 0.0


def filtered(alms: Array, triangle: Triangle, window: Array, single: bool, in_place: bool = False) -> Array:
    """Multiply coefficients by ``window[..., l]``, whose leading axes broadcast to those of `alms`."""
    count = alms.shape[-2]
    window = repeated(narrowed_if(single, window), tuple(alms.shape[:-1]) if window.ndim > 2 else (count,))
    call = product(
        triangle,
        single,
        given="right",
        wanted="left",
        weights="filter",
        fields=count,
        pairs=count,
        degrees=triangle.lmax + 1,
        complex_matrix=has_complex_dtype(window),
        in_place=in_place,
    )
    return dispatch(call, alms, window, into=alms if in_place else None)


def weighted(maps: Array, weights: Array, nside: int, nest: bool, single: bool) -> Array:
    """Multiply maps by the pixel weights. UNSEEN pixels become zero."""
    return dispatch(one_pass_call("pixel_weights", single, nside=nside, nest=nest), maps, weights)


# Transforms


def transform(
    setting: Setting,
    direction: Direction,
    fields: Array,
    spin: int = 0,
    window: Array | None = None,
    into: Array | None = None,
) -> Array:
    """Analyse or synthesise fields of one spin, and write the result to `into` if that is given.

    With spin there are two fields, though a synthesis may be given E alone. The coefficients are multiplied
    by ``window[field, l]``, which may have one row for all fields.
    """
    single = setting.single
    if setting.pixel_weights is not None and direction.analyses:
        fields = weighted(fields, setting.pixel_weights, setting.nside, setting.nest, single)

    # The transform applies a real window as it reads or writes the coefficients. One that is complex or
    # traced needs a pass of its own, and only a synthesis has those.
    operands: list[Array] = []
    if window is not None:
        window = narrowed_if(single, window)
        if has_complex_dtype(window) or not is_concrete(window):
            fields = filtered(fields, setting.triangle, window, single)
        elif spin:
            operands = [repeated(window, (fields.shape[-2],))]
        elif len(window) == 1:
            operands = [window[0]]
        else:
            operands = [repeated(window, tuple(fields.shape[:-1]))]

    # Each keyword costs time in every call, so the rare ones are passed only when they matter.
    rare_options: dict[str, Any] = {}
    cut_start, cut_stop = setting.cut
    if operands or cut_stop:
        rare_options = {
            "window": bool(operands),
            "curl": not spin or fields.shape[-2] != 1,
            "cut_start": cut_start,
            "cut_stop": cut_stop,
        }
    call = cached_call(
        "harmonic",
        setting.method,
        direction=direction,
        L=setting.triangle.lmax + 1,
        mmax=setting.triangle.mmax,
        spin=spin,
        sampling="healpix",
        nside=setting.nside,
        iter=setting.iterations,
        nest=setting.nest,
        ring_weights=setting.ring_weights,
        layout="packed",
        dtype=DTYPES[single],
        precision=PRECISIONS[single],
        **rare_options,
    )
    return dispatch(call, fields, *operands, into=into)


def new_fields(like: Array, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool = False) -> Array:
    """Allocate an array in the library and on the device of `like`, which must not be traced."""
    if library := memory.device_library(like):
        result = library.empty(like, shape, dtype, library.stream(like))
    else:
        result = new_result(shape, dtype)
        if memory.is_tensor(like):
            result = sys.modules["torch"].from_numpy(result)
    if zeroed:
        with device_of(result):
            result[...] = 0
    return result


def transform_scalar_and_spin(
    setting: Setting,
    direction: Direction,
    scalar: Array,
    with_spin: Array,
    spin: int,
    windows: tuple[Array | None, Array | None],
    step: Step | None = None,
) -> Array:
    """Transform one scalar field and one field with spin, and return their three results as one array."""
    step = step or partial(transform, setting, direction)
    scalar_window, spin_window = windows
    has_spin_modes = setting.triangle.lmax >= spin  # if not, the last two results are zero

    if not is_concrete(scalar, *windows):
        # A framework's traced arrays cannot be written to, so the results are joined afterwards.
        first = step(scalar, 0, scalar_window, None)
        if has_spin_modes:
            return join([first, step(with_spin, spin, spin_window, None)])
        return join([first, zeros((*first.shape[:-2], 2, first.shape[-1]), first)])

    dtype: np.dtype[Any]
    if direction.analyses:
        size = setting.triangle.size
        dtype = np.dtype(np.complex64 if setting.single else np.complex128)
    else:
        size = 12 * setting.nside**2
        dtype = np.dtype(np.float32 if setting.single else np.float64)
    result = new_fields(scalar, (*scalar.shape[:-2], 3, size), dtype, zeroed=not has_spin_modes)
    scalar_result = result[..., :1, :]
    spin_result = result[..., 1:, :]
    if not has_spin_modes:
        step(scalar, 0, scalar_window, scalar_result)
    elif direction.analyses:
        # For host maps on a GPU, the last transform overlaps no upload, so the shorter one comes last.
        step(with_spin, spin, spin_window, spin_result)
        step(scalar, 0, scalar_window, scalar_result)
    else:
        # Likewise, the scalar map is copied to the host while the GPU makes the other two.
        step(scalar, 0, scalar_window, scalar_result)
        step(with_spin, spin, spin_window, spin_result)
    return result


def transform_fields(
    setting: Setting,
    direction: Direction,
    fields: Array,
    polarised: bool,
    window: Array | None = None,
    step: Step | None = None,
) -> Array:
    """Transform any number of scalar fields, or temperature and polarisation.

    A `step` replaces the plain `transform` of each spin, as when smoothing analyses and then synthesises.
    """
    if not polarised:
        return step(fields, 0, window, None) if step else transform(setting, direction, fields, 0, window)
    windows = (window, window) if window is None or len(window) == 1 else (window[:1], window[1:])
    temperature = fields[..., :1, :]
    polarisation = fields[..., 1:, :]
    return transform_scalar_and_spin(setting, direction, temperature, polarisation, 2, windows, step)


def transform_spin_field(setting: Setting, direction: Direction, fields: Array, spin: int) -> Array:
    """Transform as healpy's spin functions do. At spin 0 their sign is opposite to that of `map2alm`."""
    window = None if spin else np.full((1, setting.triangle.lmax + 1), -1.0)
    return transform(setting, direction, fields, spin, window)


# Keeping a function's intermediate arrays on the GPU


@memoised(64)
def _scalar_problem(lmax: int, nside: int, single: bool) -> Problem:
    return make_problem(lmax + 1, 0, nside, "healpix", layout="packed", precision=PRECISIONS[single])


def _map_bytes(setting: Setting) -> int:
    return 8 * 12 * setting.nside**2


def _choose_gpu(setting: Setting, map_count: int) -> int | None:
    """Return the number of the GPU that should hold this many host maps, or None if none should."""
    lmax = setting.triangle.lmax
    # Below degree 2, polarisation is filled with zeros, which only an ordinary array allows.
    if map_count * _map_bytes(setting) < _SMALLEST_BYTES_TO_KEEP_ON_GPU or lmax < 2:
        return None
    placement = selection.placement_of(setting.method)
    if placement == "auto":
        problem = _scalar_problem(lmax, setting.nside, setting.single)
        if not selection.gpu_pays(problem, map_count):
            return None
    return selection.choose_ordinal(placement, None)


def run_on_one_device(
    setting: Setting, work: Callable[..., list[Array]], *arrays: Array, window: Array | None = None
) -> list[Array]:
    """Return ``work(*arrays)``. Host arrays that are worth it go to a GPU for the whole of `work`.

    Without this, each transform inside `work` would copy its input to the GPU and its result back. The
    arrays after the first may lack the batch's axes. `window` is any other array that `work` reads: if
    PyTorch needs its gradient, everything stays with PyTorch.
    """
    first = arrays[0]
    is_plain_tensor = memory.is_tensor(first) and is_concrete(*arrays, window) and first.is_cpu
    if not (isinstance(first, np.ndarray) or is_plain_tensor):
        return work(*arrays)
    ordinal = _choose_gpu(setting, math.prod(first.shape[:-1]))
    if ordinal is None:
        return work(*arrays)
    batch = first.shape[:-2]
    on_host = [
        np.broadcast_to(host_array("an array", array), (*batch, *array.shape[-2:])) for array in arrays
    ]
    with suppress(MemoryError):
        results = run_pipelined(work, on_host, ordinal, first.shape[-2] * _map_bytes(setting))
        return [*map(sys.modules["torch"].from_numpy, results)] if is_plain_tensor else results
    # The GPU is short of memory. One transform at a time holds less, and can take the fields in chunks.
    return work(*arrays)


def transform_on_one_device(
    setting: Setting, work: Callable[[Array], Array], fields: Array, window: Array | None = None
) -> Array:
    """Call `run_on_one_device` for `work` that takes one array and returns one."""
    return run_on_one_device(setting, lambda array: [work(array)], fields, window=window)[0]
