"""Filters, spectra, colouring, weights and marks. Each is one pass over its arrays, where they lie."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

from numbasht._arrays.namespace import Array, device_of, namespace, narrowed_if
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.problem import PRECISIONS
from numbasht._runtime.call import DTYPES, Call, checked_call, constant_when_compiled
from numbasht.healpy._triangle import Triangle

_kept_call = lru_cache(256)(partial(checked_call, placement="auto"))


@constant_when_compiled
def _call(operator: str, single: bool, **arguments: Any) -> Call:
    return _kept_call(operator, dtype=DTYPES[single], precision=PRECISIONS[single], **arguments)


def _product(triangle: Triangle, single: bool, **arguments: Any) -> Call:
    return _call("product", single, L=triangle.lmax + 1, mmax=triangle.mmax, **arguments)


def repeated(values: Array, leading: tuple[int, ...]) -> Array:
    """A small array ``[..., entry]``, with these leading axes."""
    if tuple(values.shape[:-1]) == leading:
        return values
    with device_of(values):
        return namespace(values).broadcast_to(values, (*leading, values.shape[-1])) + 0.0  # a plain array


def filtered(alms: Array, triangle: Triangle, window: Array, single: bool, in_place: bool = False) -> Array:
    """Times ``window[..., l]``, whose leading axes broadcast to those of `alms`."""
    fields = alms.shape[-2]
    window = repeated(narrowed_if(single, window), tuple(alms.shape[:-1]) if window.ndim > 2 else (fields,))
    form = {
        "fields": fields,
        "pairs": fields,
        "degrees": triangle.lmax + 1,
        "complex_matrix": has_complex_dtype(window),
    }
    call = _product(
        triangle, single, given="right", wanted="left", weights="filter", in_place=in_place, **form
    )
    return dispatch(call, alms, window, into=alms if in_place else None)


def cross_spectra(
    first: Array, second: Array, triangle: Triangle, count: int, degrees: int, single: bool
) -> Array:
    """The first `count` by diagonals."""
    form = {"fields": first.shape[-2], "pairs": count, "degrees": degrees}
    return dispatch(
        _product(triangle, single, given="right", wanted="matrix", weights="spectrum", **form), first, second
    )


def coloured(
    source: Array, operand: Array, triangle: Triangle, fields: int, storage: str, single: bool
) -> Array:
    """Normal numbers times a lower factor ``[..., pair, l]``.

    For a key the factor is the source. Otherwise the numbers are, and complex ones are coloured in place.
    """
    (given, factor), in_place = (
        ("matrix", source) if storage == "key" else ("right", operand),
        storage == "complex",
    )
    form = {
        "fields": fields,
        "pairs": factor.shape[-2],
        "degrees": triangle.lmax + 1,
        "complex_matrix": has_complex_dtype(factor),
    }
    call = _product(
        triangle,
        single,
        given=given,
        wanted="left",
        weights="noise",
        storage=storage,
        in_place=in_place,
        **form,
    )
    return dispatch(call, source, operand, into=source if in_place else None)


def weighted(maps: Array, weights: Array, nside: int, nest: bool, single: bool) -> Array:
    """Times the pixel weights, with UNSEEN as zero."""
    return dispatch(_call("pixel_weights", single, nside=nside, nest=nest), maps, weights)


def mark_unseen(maps: Array, original: Array, single: bool) -> None:
    """In concrete `maps` of numbasht's own, wherever `original` is UNSEEN."""
    dispatch(_call("marks", single, size=maps.shape[-1]), maps, original, into=maps)
