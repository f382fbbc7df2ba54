"""A copy from one precision to the other."""

from __future__ import annotations

from numbasht._backends.base import Backend, Launch
from numbasht.kernels import vectors
from numbasht.kernels.records import Numbers


def converter(backend: Backend, source: Numbers, target: Numbers, size: int, maps: int = 1) -> Launch:
    """`size` counts the real numbers of one map."""
    return backend.each(vectors.copy, vectors.Copy(target, source, size, False), (size, 1, maps), double=True)
