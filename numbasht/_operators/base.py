"""The base class of operators, and the small types that they share.

An operator says what to compute. It holds no memory and belongs to no device: it is handed its tables.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Protocol

from numbasht._arrays.namespace import Array
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.problem import PRECISIONS, Problem, Space, make_problem
from numbasht.kernels.arrays import Numbers, Operand


class Direction(NamedTuple):
    """A direction says which of the transforms between maps and coefficients is meant."""

    analyses: bool  # whether it goes from maps to coefficients
    weighted: bool  # whether it applies the grid's quadrature weights
    plain: bool = False  # whether it is the transpose that gradients need: see `kernels/sweeps/packing.py`

    @property
    def transposed(self) -> Direction:
        return Direction(not self.analyses, self.weighted, not self.plain)


INVERSE = Direction(analyses=False, weighted=False)
FORWARD = Direction(analyses=True, weighted=True)
INVERSE_ADJOINT = Direction(analyses=True, weighted=False)
FORWARD_ADJOINT = Direction(analyses=False, weighted=True)


class Tables(Protocol):
    """Whatever an operator works out once on a backend, and keeps for later calls."""

    backend: Backend


class Ends(NamedTuple):
    """The arrays that an operator's launches read and write, for some `maps` of a batch."""

    source: Numbers
    target: Numbers
    maps: int
    operands: tuple[Operand, ...] = ()


class Repeated:
    """A launch that runs some other launches several times."""

    name = "repeated"

    def __init__(self, launches: list[Launch], times: int) -> None:
        self.launches = launches
        self.times = times

    def __call__(self, stream: int) -> None:
        for _ in range(self.times):
            for launch in self.launches:
                launch(stream)


class Operator(ABC):
    """A frozen dataclass for a map from `source` arrays to `target` arrays.

    Its fields are constants to JAX and PyTorch: each new value compiles afresh. What may change from call to
    call, or be traced, is one of its `operands`: an array that serves all the maps of a batch, or has the
    batch's axes too.
    """

    name: ClassVar[str]
    operands: ClassVar[tuple[Space, ...]] = ()
    problem: Problem  # The device and its configuration are chosen for this and for `transforms`.
    transforms = 1  # how many transforms of `problem` one source array costs
    skips_unseen = False  # whether UNSEEN entries of the source count as zero, so that their gradient is zero
    in_place = False  # whether the target is the source's own memory, which the caller must give as `into`

    @property
    @abstractmethod
    def source(self) -> Space: ...

    @property
    @abstractmethod
    def target(self) -> Space: ...

    @abstractmethod
    def launches(self, tables: Any, ends: Ends) -> list[Launch]:
        """Bind the kernels that compute the target, building any tables that they lack."""

    @abstractmethod
    def workspace_bytes(self, tables: Any, maps: int) -> int:
        """Return how much of the backend's workspace the launches for so many maps take."""

    def missing_table_bytes(self, tables: Any) -> int:
        """Estimate the size of the tables that `launches` has still to build."""
        return 0

    @property
    def leaner(self) -> Operator | None:
        """An operator with the same result that is slower but may need less memory, if there is one."""
        return None

    @cached_property
    def key(self) -> str | None:
        """The name under which its launches are kept, or None if they cannot serve another call."""
        return repr((self.name, self.arguments))  # Text is quick to look up.

    # The rest is for operators that are linear over the reals, which are all that a `Call` can hold.

    @property
    def arguments(self) -> dict[str, Any]:
        """The plain data from which its class's `checked` makes this operator. Saved graphs hold them."""
        raise NotImplementedError

    @property
    def tables_key(self) -> Hashable:
        """Operators with equal keys share their tables."""
        raise NotImplementedError

    def make_tables(self, backend: Backend) -> Tables:
        raise NotImplementedError

    @property
    def transposed(self) -> Operator:
        """The transposed operator, for the same operands, where arrays count as lists of real numbers."""
        raise NotImplementedError

    @property
    def swapped(self) -> Operator | None:
        """The operator with its source and its operand exchanged, if it is linear in both.

        Derivatives in other operands come from `sloped` or `source_change`.
        """
        return None

    @property
    def sloped(self) -> tuple[Operator, ...]:
        """The operators that give a map's derivative in each operand, if those are its points' positions."""
        return ()

    def source_change(self, array: Array, operands: tuple[Array, ...], changes: tuple[Array, ...]) -> Array:
        """Return the change of the source that has the same effect as small `changes` of the operands."""
        raise NotImplementedError


@dataclass(frozen=True)
class Light(Operator):
    """An operator that is one pass over memory. It has no tables, and is never worth a copy to a GPU."""

    single: bool = field(default=False, kw_only=True)

    @cached_property
    def problem(self) -> Problem:  # type: ignore[override]
        return make_problem(1, precision=PRECISIONS[self.single])

    @property
    def arguments(self) -> dict[str, Any]:
        fields = asdict(self)
        if fields.pop("single"):
            fields["precision"] = "single"
        return fields

    @property
    def tables_key(self) -> Hashable:
        return "light", self.single

    def make_tables(self, backend: Backend) -> Tables:
        return SimpleNamespace(backend=backend)
