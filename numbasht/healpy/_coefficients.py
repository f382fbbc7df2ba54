"""Callers' sets of coefficients as one array, even where each has an lmax of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, as_complex, constant, device_of, join, take
from numbasht.healpy._fields import alike, as_fields, first_foreign, is_nested, resized
from numbasht.healpy._triangle import Triangle, held_by

# The caller's number of axes, or for a list of different sizes, the limits of each set.
Form = int | list[Triangle]


def refitted(alms: Array, held: Triangle, wanted: Triangle) -> Array:
    """A copy within the `wanted` limits, with zeros for what was not `held`."""
    lmax, source = min(held.lmax, wanted.lmax), np.full(wanted.size, held.size)  # the zero that is appended
    for m in range(min(held.mmax, wanted.mmax) + 1):
        source[wanted.origin(m) + m : wanted.origin(m) + lmax + 1] = held.origin(m) + np.arange(m, lmax + 1)
    grows = wanted.lmax > held.lmax or wanted.mmax > held.mmax
    with device_of(alms):
        return take(resized(alms, held.size + grows), constant(source, alms))


def _is_ragged(value: Any) -> bool:
    if not is_nested(value):
        return False
    shapes = {(len(alm),) if isinstance(alm, (list, tuple)) else getattr(alm, "shape", ()) for alm in value}
    return len(shapes) > 1 and all(len(shape) == 1 and 0 not in shape for shape in shapes)


def _padded(name: str, value: Any, lmax: Any, mmax: Any) -> tuple[Array, Triangle, Form]:
    beside = first_foreign(list(value))
    sets = [as_complex(name, alike(name, item, beside)) for item in value]
    if any(alm.ndim != 1 for alm in sets):
        raise ValueError(f"{name} must be a list of 1-D arrays; got {[tuple(alm.shape) for alm in sets]}")
    triangles = [held_by(name, alm, lmax, mmax) for alm in sets]
    largest = max(triangles)
    rows = [refitted(alm, own, largest)[None] for alm, own in zip(sets, triangles, strict=True)]
    return join(rows), largest, triangles


def read_alms(name: str, value: Any, lmax: Any, mmax: Any) -> tuple[Array, Triangle, Form]:
    """As ``[batch..., field, coefficient]``, with the limits, and what `as_given` needs."""
    if _is_ragged(value):
        return _padded(name, value, lmax, mmax)
    fields, axes = as_fields(name, value)
    return fields, held_by(name, fields, lmax, mmax), axes


def as_given(fields: Array, form: Form) -> Any:
    if isinstance(form, list):
        return [refitted(row, max(form), own) for row, own in zip(fields, form, strict=True)]
    return fields[0] if form == 1 else fields
