"""One operator for filtering coefficients, drawing correlated ones, and taking their spectra.

All three are derivatives of one sum, which is linear in each of its three arrays:

    Σ_pairs Σ_lm weight(l, m) Re(conj(left[i, lm]) matrix[pair, l] right[j, lm])

`left` and `right` are coefficients, and `matrix` has a row for each pair (i, j) of fields. The derivative
in `left` is the matrix times `right`: a filter, or a Cholesky factor times normal numbers. The derivative in
`matrix` is the spectra of `left` and `right`. So the gradient of each is one of the others.
"""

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
    """Takes the derivative of the module's sum in the array that is `wanted`.

    The array that is `given` is the operator's source, and the third is its operand. `storage` says how
    `right` is held. "planar" has a field's real parts and then its imaginary parts, as generators draw them.
    With "key" it is a seed, from which `kernels/philox.py` draws normal numbers.
    """

    name = "product"
    given: str
    wanted: str
    weights: str  # a key of `_WEIGHTS`
    L: int
    mmax: int
    fields: int
    pairs: int  # the rows of `matrix`, which go by diagonals, the main one first
    degrees: int  # the columns of `matrix`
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
        storage = choice("storage", storage, _STORAGES)
        weights = choice("weights", weights, tuple(_WEIGHTS))
        roles = _ROLES[:2] if storage == "key" else _ROLES
        given = choice("given", given, roles)
        wanted = choice("wanted", wanted, tuple(role for role in roles if role != given))
        L = integer("L", L, 1, MAX_L)
        fields = integer("fields", fields, 1)
        mmax = integer("mmax", mmax, 0, L - 1)
        degrees = integer("degrees", degrees, 1, L)
        pairs = integer("pairs", pairs, 1, fields * (fields + 1) // 2)
        if flag("in_place", in_place) and (given, wanted, storage) != ("right", "left", "complex"):
            raise ValueError(f"in_place must go from complex right to left; got {given!r} to {wanted!r}")
        sizes = L, mmax, fields, pairs, degrees
        layout = flag("complex_matrix", complex_matrix), storage, bool(in_place)
        return cls(given, wanted, weights, *sizes, *layout, single=in_single(precision))

    @property
    def _coefficient_count(self) -> int:
        return products.origin(self.L, self.mmax) + self.L

    @property
    def _operand_role(self) -> str:
        return next(role for role in _ROLES if role not in (self.given, self.wanted))

    def _space(self, role: str) -> Space:
        origin = f"{self.fields} fields with L={self.L}, mmax={self.mmax}"
        if role == "matrix":
            return Space("matrix", (self.pairs, self.degrees), self.complex_matrix, origin)
        if role == "left" or self.storage == "complex":
            return Space("alm", (self.fields, self._coefficient_count), True, origin)
        shape = (
            (self.fields, 2 * self._coefficient_count)
            if self.storage == "planar"
            else (1, philox.KEY_NUMBERS)
        )
        return Space("rng", shape, False, origin)

    @cached_property
    def source(self) -> Space:
        return self._space(self.given)

    @cached_property
    def target(self) -> Space:
        return self._space(self.wanted)

    @cached_property
    def operands(self) -> tuple[Space, ...]:  # type: ignore[override]
        return (self._space(self._operand_role),)

    @property
    def transposed(self) -> Product:
        return replace(self, given=self.wanted, wanted=self.given, in_place=False)

    @property
    def swapped(self) -> Product | None:
        return None if self.storage == "key" else replace(self, given=self._operand_role, in_place=False)

    @property
    def _slabs(self) -> int:
        """Return the number of runs of orders that a spectrum is summed in, each with a partial sum."""
        return min(self.mmax, self.degrees - 1) // products.SLAB + 1

    def _buffer_bytes(self, maps: int) -> tuple[int, int]:
        """Return the bytes of a spectrum's partial sums, and of a key's numbers if they need a buffer."""
        if self.wanted != "matrix":
            return 0, 0
        bytes_per_entry = maps * (4 if self.single else 8)
        normals_bytes = bytes_per_entry * self.source.real_size if self.storage == "key" else 0
        return bytes_per_entry * self.target.real_size * self._slabs, normals_bytes

    def workspace_bytes(self, tables: Tables, maps: int) -> int:
        return sum(self._buffer_bytes(maps))

    def _table(self, role: str, array: Operand) -> Table:
        space = self._space(role)
        planar = role == "right" and self.storage == "planar"
        return Table(
            array.numbers,
            array.stride // 2 if space.is_complex else array.stride,
            space.shape[-1],
            space.is_complex,
            self._coefficient_count if planar else 0,
        )

    def _draw(self, backend: Backend, keys: Operand, normals: Numbers, maps: int) -> Launch:
        args = philox.Drawing(keys, normals, self.L, self.fields, self._coefficient_count)
        return backend.each(philox.draw, args, (self.L, self.mmax + 1, maps * self.fields))

    @property
    def _sizes(self) -> products.ProductSizes:
        return products.ProductSizes(self.L, self.mmax, self.fields, self.pairs, self.degrees)

    def _sum_spectra(
        self, backend: Backend, left: Table, right: Table, matrix: Table, maps: int
    ) -> list[Launch]:
        """Return the launches that sum each run of orders, and then add those sums in a fixed order."""
        partial_sums = backend.workspace("sums", self._buffer_bytes(maps)[0])
        weights = _WEIGHTS[self.weights]
        args = products.Summation(left, right, matrix, self._sizes, weights, partial_sums, self._slabs)
        if backend.ordinal is None:
            box = self.pairs, -(-self.degrees // products.SUM_RUN), maps * self._slabs
            summing = backend.each(products.sum_slab_run, args, box, slow=True)
        else:
            lanes = 1 << products.LANES_LOG2
            padded_degrees = -(-self.degrees // lanes) * lanes
            box = padded_degrees * self.pairs, 1, maps * self._slabs
            summing = backend.each(products.sum_slab, args, box)
        box = self.target.size, 2 if self.complex_matrix else 1, maps
        return [summing, backend.each(products.add_slabs, args, box)]

    def _multiply(self, backend: Backend, left: Table, right: Table, matrix: Table, maps: int) -> Launch:
        """Return the launch that multiplies `right` by the matrix, or `left` by its adjoint."""
        adjoint = self.wanted == "right"
        source, target = (left, right) if adjoint else (right, left)
        # If the matrix mixes the fields, one thread takes them all, so that it can work in place.
        fields_per_thread = self.fields if self.pairs > self.fields else 1
        weights = _WEIGHTS[self.weights]
        args = products.Multiplication(
            source, matrix, target, self._sizes, weights, adjoint, fields_per_thread
        )
        on_cpu = backend.ordinal is None
        kernel, degrees_per_thread = (
            (products.multiply_run, products.RUN) if on_cpu else (products.multiply, 1)
        )
        box = -(-self.L // degrees_per_thread), self.mmax + 1, maps * self.fields // fields_per_thread
        return backend.each(kernel, args, box, slow=on_cpu)

    def launches(self, tables: Tables, ends: Ends) -> list[Launch]:
        backend = tables.backend
        arrays = {
            self.given: Operand(ends.source, self.source.real_size),
            self.wanted: Operand(ends.target, self.target.real_size),
            self._operand_role: ends.operands[0],
        }
        left, matrix, right = (self._table(role, arrays[role]) for role in _ROLES)
        launches = []
        if self.storage == "key":
            # The numbers are drawn into the target if that holds coefficients, and multiplied there.
            normals_bytes = self._buffer_bytes(ends.maps)[1]
            normals = numbers(backend.workspace("normals", normals_bytes)) if normals_bytes else ends.target
            right = left._replace(numbers=normals)
            launches.append(self._draw(backend, ends.operands[0], normals, ends.maps))
        if self.wanted == "matrix":
            return [*launches, *self._sum_spectra(backend, left, right, matrix, ends.maps)]
        return [*launches, self._multiply(backend, left, right, matrix, ends.maps)]
