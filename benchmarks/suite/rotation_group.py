"""Wigner transforms and rotations."""

from __future__ import annotations

from functools import partial

import numbasht

from .cases import Case, array_module, synchronised
from .transforms import BACKENDS, DIRECTIONS, sized


class Wigner:
    param_names = ("L", "N", "direction", "backend")
    params = (sized(32, 256), sized(5, 32), DIRECTIONS, BACKENDS)
    timeout = 600

    def setup(self, L: int, N: int, direction: str, backend: str) -> None:
        values = Case(L, batch=2 * N - 1).coefficients(
            array_module(backend)
        )  # on MW, a map has this shape too
        transform = getattr(numbasht.wigner, direction)
        self.call = synchronised(partial(transform, values, L, N, method=backend), backend)
        self.call()

    def time_transform(self, L: int, N: int, direction: str, backend: str) -> None:
        self.call()


class Rotation:
    param_names = ("L", "backend")
    params = (sized(128, 512, 2048), BACKENDS)
    timeout = 600

    def setup(self, L: int, backend: str) -> None:
        alm = Case(L, packed=True).coefficients(array_module(backend))
        self.call = synchronised(
            partial(numbasht.healpy.rotate_alm, alm, 0.3, 1.1, 2.0, method=backend), backend
        )
        self.call()

    def time_real_field(self, L: int, backend: str) -> None:
        self.call()
