"""Callers' sets of coefficients as one array, even where each has an lmax of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays.namespace import Array, as_double, constant, device_of, join, take
from numbasht.healpy._fields import alike, as_fields, first_foreign, is_nested, resized
from numbasht.healpy._triangle import Triangle, held_by

# The caller's number of axes, or for a list of different sizes, where each set lies in its padded row.
Form = int | list[Array]


def _is_ragged(value: Any) -> bool:
    if not is_nested(value):
        return False
    shapes = {(len(alm),) if isinstance(alm, (list, tuple)) else getattr(alm, "shape", ()) for alm in value}
    return len(shapes) > 1 and all(len(shape) == 1 and 0 not in shape for shape in shapes)


def _padded(name: str, value: Any, lmax: Any, mmax: Any) -> tuple[Array, Triangle, Form]:
    beside = first_foreign(list(value))
    sets = [as_double(alike(name, item, beside), is_complex=True) for item in value]
    if any(alm.ndim != 1 for alm in sets):
        raise ValueError(f"{name} must be a list of 1-D arrays; got {[tuple(alm.shape) for alm in sets]}")
    triangles = [held_by(name, alm, lmax, mmax) for alm in sets]
    largest, rows, places = max(triangles), [], []
    for alm, own in zip(sets, triangles, strict=True):
        at = np.concatenate([largest.origin(m) + np.arange(m, own.lmax + 1) for m in range(own.mmax + 1)])
        source = np.full(largest.size, own.size)  # the zero that is appended
        source[at] = np.arange(own.size)
        with device_of(alm):
            rows.append(take(resized(alm, own.size + 1), constant(source, alm))[None])
        places.append(constant(at, alm))
    return join(rows), largest, places


def read_alms(name: str, value: Any, lmax: Any, mmax: Any) -> tuple[Array, Triangle, Form]:
    """As ``[batch..., field, coefficient]``, with the limits, and what `as_given` needs."""
    if _is_ragged(value):
        return _padded(name, value, lmax, mmax)
    fields, axes = as_fields(name, value)
    return fields, held_by(name, fields, lmax, mmax), axes


def as_given(fields: Array, form: Form) -> Any:
    if isinstance(form, list):
        with device_of(fields):
            return [take(row, at) for row, at in zip(fields, form, strict=True)]
    return fields[0] if form == 1 else fields
