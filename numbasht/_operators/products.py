"""Filters, the colouring of random numbers, and spectra: the derivatives of `kernels/products.py`'s form."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numbasht._checks import MAX_L, choice, flag, integer
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.problem import Space, in_single
from numbasht._operators.base import Ends, Light, Tables
from numbasht.kernels import philox, products
from numbasht.kernels.arrays import Numbers, Operand, numbers
from numbasht.kernels.products import Table, Weights

_ROLES = "left", "matrix", "right"
_WEIGHTS = {
    "filter": Weights(1.0, False, False),
    "noise": Weights(math.sqrt(0.5), True, False),
    "spectrum": Weights(2.0, True, True),
}
_STORAGES = "complex", "planar", "key"


@dataclass(frozen=True)
class Product(Light):
    """Of the form's three arrays, one is `given`, one is `wanted`, and the third is the operand.

    `storage` is that of `right`. "planar" has a field's real parts and then its imaginary parts, as
    generators draw them. A "key" stands for the normal numbers of `kernels/philox.py`.
    """

    name = "product"
    given: str
    wanted: str
    weights: str
    L: int
    mmax: int
    fields: int
    pairs: int
    degrees: int
    complex_matrix: bool
    storage: str
    in_place: bool

    @classmethod
    def checked(
        cls,
        *,
        given: Any,
        wanted: Any,
        weights: Any,
        L: Any,
        mmax: Any,
        fields: Any,
        pairs: Any,
        degrees: Any,
        complex_matrix: Any = False,
        storage: Any = "complex",
        in_place: Any = False,
        precision: Any = "double",
    ) -> Product:
        storage, weights = choice("storage", storage, _STORAGES), choice("weights", weights, tuple(_WEIGHTS))
        roles = _ROLES[:2] if storage == "key" else _ROLES
        given = choice("given", given, roles)
        wanted = choice("wanted", wanted, tuple(role for role in roles if role != given))
        L, fields = integer("L", L, 1, MAX_L), integer("fields", fields, 1)
        mmax, degrees = integer("mmax", mmax, 0, L - 1), integer("degrees", degrees, 1, L)
        pairs = integer("pairs", pairs, 1, fields * (fields + 1) // 2)
        if flag("in_place", in_place) and (given, wanted, storage) != ("right", "left", "complex"):
            raise ValueError(f"in_place must go from complex right to left; got {given!r} to {wanted!r}")
        sizes = L, mmax, fields, pairs, degrees
        form = flag("complex_matrix", complex_matrix), storage, bool(in_place)
        return cls(given, wanted, weights, *sizes, *form, single=in_single(precision))

    @property
    def _size(self) -> int:
        return products.origin(self.L, self.mmax) + self.L

    @property
    def _third(self) -> str:
        return next(role for role in _ROLES if role not in (self.given, self.wanted))

    def _space(self, role: str) -> Space:
        origin = f"{self.fields} fields with L={self.L}, mmax={self.mmax}"
        if role == "matrix":
            return Space("matrix", (self.pairs, self.degrees), self.complex_matrix, origin)
        if role == "left" or self.storage == "complex":
            return Space("alm", (self.fields, self._size), True, origin)
        shape = (self.fields, 2 * self._size) if self.storage == "planar" else (1, philox.KEY_NUMBERS)
        return Space("rng", shape, False, origin)

    @cached_property
    def source(self) -> Space:
        return self._space(self.given)

    @cached_property
    def target(self) -> Space:
        return self._space(self.wanted)

    @cached_property
    def operands(self) -> tuple[Space, ...]:  # type: ignore[override]
        return (self._space(self._third),)

    @property
    def transposed(self) -> Product:
        return replace(self, given=self.wanted, wanted=self.given, in_place=False)

    @property
    def swapped(self) -> Product | None:
        return None if self.storage == "key" else replace(self, given=self._third, in_place=False)

    @property
    def _slabs(self) -> int:
        return min(self.mmax, self.degrees - 1) // products.SLAB + 1

    def _buffer_bytes(self, maps: int) -> tuple[int, int]:
        """Of the partial sums, and of a key's numbers if the target cannot hold them."""
        if self.wanted != "matrix":
            return 0, 0
        width = maps * (4 if self.single else 8)
        return width * self.target.parts * self._slabs, width * self.source.parts * (self.storage == "key")

    def workspace_bytes(self, tables: Tables, maps: int) -> int:
        return sum(self._buffer_bytes(maps))

    def _table(self, role: str, array: Operand) -> Table:
        space = self._space(role)
        planar = role == "right" and self.storage == "planar"
        return Table(
            array.numbers,
            array.stride >> space.is_complex,
            space.shape[-1],
            space.is_complex,
            self._size * planar,
        )

    def _draw(self, backend: Backend, keys: Operand, normals: Numbers, maps: int) -> Launch:
        args = philox.Drawing(keys, normals, self.L, self.fields, self._size)
        return backend.each(philox.draw, args, (self.L, self.mmax + 1, maps * self.fields))

    def launches(self, tables: Tables, ends: Ends) -> list[Launch]:
        backend, maps, launches = tables.backend, ends.maps, []
        arrays = {
            self.given: Operand(ends.source, self.source.parts),
            self.wanted: Operand(ends.target, self.target.parts),
            self._third: ends.operands[0],
        }
        on_cpu = backend.ordinal is None
        left, matrix, right = (self._table(role, arrays[role]) for role in _ROLES)
        sums_bytes, normals_bytes = self._buffer_bytes(maps)
        if self.storage == "key":
            normals = numbers(backend.workspace("normals", normals_bytes)) if normals_bytes else ends.target
            right = left._replace(numbers=normals)
            launches.append(self._draw(backend, ends.operands[0], normals, maps))
        form = (
            products.ProductSizes(self.L, self.mmax, self.fields, self.pairs, self.degrees),
            _WEIGHTS[self.weights],
        )
        if self.wanted == "matrix":
            sums = products.Summation(
                left, right, matrix, *form, backend.workspace("sums", sums_bytes), self._slabs
            )
            columns = (((self.degrees - 1) >> products.LANES_LOG2) + 1) * self.pairs << products.LANES_LOG2
            summer, across = (
                (products.sum_slab_run, (self.pairs, -(-self.degrees // products.SUM_RUN)))
                if on_cpu
                else (products.sum_slab, (columns, 1))
            )
            return [
                *launches,
                backend.each(summer, sums, (*across, maps * self._slabs), slow=on_cpu),
                backend.each(products.add_slabs, sums, (self.target.size, 1 + self.complex_matrix, maps)),
            ]
        adjoint, span = self.wanted == "right", self.fields if self.pairs > self.fields else 1
        source, target = (left, right) if adjoint else (right, left)
        body, run = (products.multiply_run, products.RUN) if on_cpu else (products.multiply, 1)
        args = products.Multiplication(source, matrix, target, *form, adjoint, span)
        box = -(-self.L // run), self.mmax + 1, maps * self.fields // span
        return [*launches, backend.each(body, args, box, slow=on_cpu)]
