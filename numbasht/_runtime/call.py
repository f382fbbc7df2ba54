"""Descriptions of linear operators, which hold no memory and belong to no device.

A `Linear` says which operator is meant, and a `Call` adds where to run it and in what precision. Both are
hashable and picklable, so JAX can key compiled code on them, a PyTorch graph can name them, and Dask can send
them to a worker. `_dispatch.dispatch(call, array)` applies a call to any kind of array.

To add an operator, write a frozen dataclass that derives from `Linear`, as `_harmonic.Harmonic` does, and a
`memoised` function from the user's plain arguments to a `Call`. Its fields are constants to JAX and PyTorch:
each new value compiles afresh and has no gradient. A field that the tables do not depend on stays out of
`key`. A value that may be traced has to enter through array code around the call.
"""

from __future__ import annotations

import base64
import dataclasses
import io
import math
import operator
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache, wraps
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from numbasht._arrays import memory
from numbasht._arrays.namespace import Array
from numbasht._backends.base import Backend
from numbasht._geometry.problem import Problem, Space
from numbasht._operators.base import Operator
from numbasht._runtime import plans, selection
from numbasht._runtime.apply import apply
from numbasht._runtime.selection import Config

Result = TypeVar("Result")


class Linear(ABC):
    """An operator that is linear over the reals, from `source` arrays to `target` arrays."""

    @property
    @abstractmethod
    def source(self) -> Space: ...

    @property
    @abstractmethod
    def target(self) -> Space: ...

    @property
    @abstractmethod
    def adjoint(self) -> Linear: ...

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """Descriptions with equal keys share what `build` makes."""

    @property
    @abstractmethod
    def workload(self) -> tuple[Problem, int]:
        """A transform, and how many of them one source array is worth. They choose the device and config."""

    @abstractmethod
    def build(self, backend: Backend) -> plans.Tables:
        """The tables to cache."""

    @abstractmethod
    def operator(self, built: Any) -> Operator:
        """This runs on every call, so it must be quick."""

    @property
    def skips_unseen(self) -> bool:
        """Whether UNSEEN entries of the source count as zero, so that their gradient is zero."""
        return False

    @property
    def transposed(self) -> Linear:
        """What gradients run: the adjoint, or else an operator that does the two steps below itself."""
        return self.adjoint

    def before_adjoint(self, cotangent: Array) -> Array:
        """See `after_adjoint`."""
        return cotangent

    def after_adjoint(self, cotangent: Array) -> Array:
        """`after_adjoint(transposed(before_adjoint(y)))` is the transpose, with arrays as lists of reals.

        The two differ from the identity where an array holds a real field's coefficients, which are
        redundant or stand for two. They are array code for JAX and PyTorch alike: see `indices`.
        """
        return cotangent


class _FieldPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Leaves out what a dataclass has cached."""
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return type(value), tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return NotImplemented


@dataclasses.dataclass(frozen=True)
class Call:
    """`kind` comes from `_selection.placement_of`, and `single` from `_arrays.is_single`.

    A plan also fixes `ordinal` and `config`, and `lend`s its tables under the number `owner`.
    `token` is the call as text, from which `from_token` makes it again in any process.
    """

    linear: Linear
    kind: str
    single: bool | None = None
    ordinal: int | None = None
    config: Config | None = None
    owner: int | None = None

    def __post_init__(self) -> None:
        pickler = _FieldPickler(data := io.BytesIO(), 4)
        pickler.fast = True  # no references to earlier objects, so that equal calls give equal text
        pickler.dump(self)
        self.token: str
        object.__setattr__(self, "token", base64.b64encode(data.getvalue()).decode())

    @cached_property
    def loan(self) -> str:
        """Names the owner's tables. Text is far quicker to look up than dataclasses are."""
        return repr((self.owner, self.linear.key, self.ordinal, self.config))

    def __hash__(self) -> int:
        return hash(self.token)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_token, (self.token,)


@lru_cache(1024)
def from_token(token: str) -> Call:
    call: Call = pickle.loads(base64.b64decode(token))
    return call


def constant_when_compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """`torch.compile` runs such a function once, on plain arguments, instead of tracing it."""
    function.__dict__["_dynamo_marked_constant"] = True  # `assume_constant_result`, without the import

    def specialised(*arguments: Any) -> Result:
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            # The compiler makes a symbol of an integer that has changed, and `index` makes it a number again.
            return function(*[operator.index(each) if type(each) is int else each for each in arguments])
        return function(*arguments)

    return specialised


def memoised(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a pure function of a user's unchecked arguments, passed by position."""
    return constant_when_compiled(remembered(function))


def remembered(function: Callable[..., Result]) -> Callable[..., Result]:
    """`lru_cache`, for arguments that may be unhashable."""
    cached = lru_cache(256, typed=True)(function)

    @wraps(function)
    def lookup(*arguments: Any) -> Result:
        try:
            return cached(*arguments)
        except TypeError:  # perhaps only unhashable; if not, the function gives the message
            pass
        return function(*arguments)

    return lookup


_lent: WeakValueDictionary[str, Any] = WeakValueDictionary()


def lend(call: Call, built: plans.Tables) -> None:
    """Calls with this one's owner use `built` while it lives. A compiled function may outlive it."""
    _lent[call.loan] = built


class _Key(tuple[Hashable, ...]):
    """Hashed once, since every call looks it up."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


@lru_cache(256)
def cache_entry(call: Call, ordinal: int | None, count: int) -> tuple[_Key, Callable[[], plans.Tables]]:
    problem, transforms = call.linear.workload
    config = call.config or selection.default_config(problem, ordinal, max(1, count) * transforms)

    def build() -> plans.Tables:
        return call.linear.build(selection.make_backend(ordinal, config))

    return _Key((call.linear.key, ordinal, config)), build


def lent_operator(call: Call) -> Operator | None:
    built = _lent.get(call.loan) if call.owner else None
    return None if built is None else call.linear.operator(built)


def run(call: Call, array: Any, out: Any = None, stream: Any = None) -> Any:
    """Apply a call to an array whose memory is at hand."""
    linear, kind, ordinal = call.linear, call.kind, call.ordinal
    if lent := lent_operator(call):
        return apply(lent, array, call.single, out, stream)
    library = memory.device_library(array)
    if library is None and not memory.is_tensor(array):
        array = memory.host_array(linear.source.name, array)
    count = _size(array, library) // linear.source.size
    if library is not None:
        ordinal = library.ordinal(array) if ordinal is None and kind != "cpu" else ordinal
    elif kind != "auto" or selection.gpu_pays(linear.workload[0], count * linear.workload[1]):
        ordinal = selection.choose_ordinal(kind, ordinal)
    key, make = cache_entry(call, ordinal, count)
    return plans.run_cached(
        key, make, lambda built: apply(linear.operator(built), array, call.single, out, stream)
    )


def _size(array: Any, library: memory.Library | None) -> int:
    if type(size := getattr(array, "size", None)) is int:
        return size
    return math.prod(array.shape if library is None else library.view(array).shape)
