"""An operator says what to compute. It holds no memory and belongs to no device: it is handed its tables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

from numbasht._arrays.namespace import Array
from numbasht._devices.base import Backend, Launch
from numbasht._geometry.problem import PRECISIONS, Problem, Space, make_problem
from numbasht.kernels.arrays import Numbers, Operand


class Direction(NamedTuple):
    analyses: bool  # from maps to coefficients
    weighted: bool  # with the grid's quadrature
    plain: bool = False  # the plain transpose that gradients need: see `kernels/sweeps/packing.py`

    @property
    def transposed(self) -> Direction:
        return Direction(not self.analyses, self.weighted, not self.plain)


INVERSE, FORWARD = Direction(False, False), Direction(True, True)
INVERSE_ADJOINT, FORWARD_ADJOINT = Direction(True, False), Direction(False, True)


class Tables(Protocol):
    """What operators need on one backend, and is worth keeping."""

    backend: Backend


class Ends(NamedTuple):
    """A chunk of a call's arrays, as its launches see them."""

    source: Numbers
    target: Numbers
    maps: int
    operands: tuple[Operand, ...] = ()


class Repeated:
    name = "repeated"

    def __init__(self, launches: list[Launch], times: int) -> None:
        self.launches, self.times = launches, times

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
    problem: Problem  # with `transforms`, it chooses the device and the configuration
    transforms = 1  # of `problem`, that one source array is worth
    skips_unseen = False  # whether UNSEEN entries of the source count as zero, so that their gradient is zero
    in_place = False  # whether the target is the source's own memory, which the caller must give as `into`

    @property
    @abstractmethod
    def source(self) -> Space: ...

    @property
    @abstractmethod
    def target(self) -> Space: ...

    @abstractmethod
    def launches(self, tables: Any, ends: Ends) -> list[Launch]: ...

    @abstractmethod
    def workspace_bytes(self, tables: Any, maps: int) -> int: ...

    def missing_table_bytes(self, tables: Any) -> int:
        return 0

    @property
    def leaner(self) -> Operator | None:
        """A slower way to the same result, which may need less memory."""
        return None

    @cached_property
    def key(self) -> str | None:
        """Names its launches, or is None if they cannot serve another call. Text is quick to look up."""
        return repr((self.name, self.arguments))

    # The rest is for operators that are linear over the reals, which are all that a `Call` can hold.

    @property
    def arguments(self) -> dict[str, Any]:
        """The plain data from which its class's `checked` makes it. Saved graphs hold them."""
        raise NotImplementedError

    @property
    def tables_key(self) -> Hashable:
        """Operators with equal keys share their tables."""
        raise NotImplementedError

    def make_tables(self, backend: Backend) -> Tables:
        raise NotImplementedError

    @property
    def transposed(self) -> Operator:
        """With arrays taken as lists of real numbers, and for the same operands."""
        raise NotImplementedError

    @property
    def swapped(self) -> Operator | None:
        """With the source and the operand exchanged, if it is linear in both. Else see the next two."""
        return None

    @property
    def sloped(self) -> tuple[Operator, ...]:
        """If its operands are the positions of a map's values: with those values differentiated in each."""
        return ()

    def source_change(self, array: Array, operands: tuple[Array, ...], changes: tuple[Array, ...]) -> Array:
        """The change of the source that has the effect of small `changes` of the operands, in array code."""
        raise NotImplementedError


class _NoTables:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend


@dataclass(frozen=True)
class Light(Operator):
    """A pass over memory with no tables, which is never worth a copy to a GPU."""

    single: bool = field(default=False, kw_only=True)

    @cached_property
    def problem(self) -> Problem:  # type: ignore[override]
        return make_problem(1, precision=PRECISIONS[self.single])

    @property
    def arguments(self) -> dict[str, Any]:
        own = asdict(self)
        return own | {"precision": "single"} if own.pop("single") else own

    @property
    def tables_key(self) -> Hashable:
        return "light", self.single

    def make_tables(self, backend: Backend) -> Tables:
        return _NoTables(backend)
