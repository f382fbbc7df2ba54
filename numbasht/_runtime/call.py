"""A call is an operator, with where to run it and in what precision.

It is a value, whose text is its `token`: JAX keys compiled code on that, a PyTorch graph holds it, and Dask
sends it to a worker. docs/pytorch.md declares the format.
"""

from __future__ import annotations

import json
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from types import NoneType
from typing import Any, TypeVar

import numpy as np

from numbasht._arrays.memory import is_instance, is_single
from numbasht._checks import choice, integer, warn
from numbasht._geometry.layouts import Square
from numbasht._geometry.problem import Problem
from numbasht._operators.base import Direction, Operator
from numbasht._operators.coupling import Coupling
from numbasht._operators.marks import Marks
from numbasht._operators.pixel_weights import PixelWeights
from numbasht._operators.products import Product
from numbasht._operators.rotation import Rotation
from numbasht._operators.spherical import Harmonic
from numbasht._operators.wigner import Wigner
from numbasht._runtime.selection import PLACEMENTS, placement_of

Result = TypeVar("Result")

FORMAT = 2
_UNCHANGING = int, str, type, NoneType, np.generic, np.dtype, Direction, Square
DTYPES = {True: "float32", False: "float64", None: None}
OPERATORS: dict[str, Any] = {
    each.name: each for each in (Harmonic, Wigner, Rotation, Product, Marks, PixelWeights, Coupling)
}


@dataclass(frozen=True, eq=False)
class Call:
    """A plan also fixes `ordinal`, and gives the name of its `config`."""

    operator: Operator
    placement: str
    single: bool | None = None
    ordinal: int | None = None
    config: str | None = None

    def __post_init__(self) -> None:
        fields = {"format": FORMAT, "operator": self.operator.name, "dtype": DTYPES[self.single]}
        fields |= {"placement": self.placement, "device": self.ordinal, "config": self.config}
        self.token: str
        object.__setattr__(self, "token", json.dumps(fields | self.operator.arguments, sort_keys=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self.token == other.token

    def __hash__(self) -> int:
        return hash(self.token)


def single_results(dtype: Any, problem: Problem) -> bool | None:
    """None if that follows the input."""
    return True if dtype is None and problem.single else is_single(dtype)


def checked_call(
    operator: str, placement: str, dtype: Any = None, device: Any = None, config: Any = None, **arguments: Any
) -> Call:
    """From a token's fields, or a user's arguments."""
    described = OPERATORS[choice("operator", operator, tuple(OPERATORS))].checked(**arguments)
    ordinal = None if device is None else integer("device", device, 0)
    placement = choice("placement", placement, PLACEMENTS)
    return Call(
        described, placement, single_results(dtype, described.problem), ordinal, config and str(config)
    )


@lru_cache(256, typed=True)
def _kept_call(operator: str, placement: str, names: tuple[str, ...], *values: Any) -> Call:
    if not all(isinstance(value, _UNCHANGING) or is_instance(value, "torch", "dtype") for value in values):
        raise TypeError  # a tensor is hashed by its identity, and may hold another number next time
    return checked_call(operator, placement, **dict(zip(names, values, strict=True)))


@lru_cache(1024)
def from_token(token: str) -> Call:
    fields = json.loads(token)
    if (version := fields.pop("format", None)) != FORMAT:
        raise ValueError(f"this numbasht reads format {FORMAT}; got format {version}, so upgrade it")
    return checked_call(**fields)


def constant_when_compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """`torch.compile` runs such a function once, on plain arguments, instead of tracing it."""
    function.__dict__["_dynamo_marked_constant"] = True  # `assume_constant_result`, without the import

    def specialised(*arguments: Any, **options: Any) -> Result:
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            return function(
                *map(_constant, arguments), **{name: _constant(each) for name, each in options.items()}
            )
        return function(*arguments, **options)

    return specialised


def _constant(value: Any) -> Any:
    """The compiler makes a symbol of an integer that has changed, and `index` makes it a number again."""
    return operator.index(value) if type(value) is int else value


def warn_if_diverging(call: Call) -> None:
    problem = call.operator.problem
    L, grid = problem.L, problem.grid
    if grid.nside and 3 * grid.nside < L:
        excess = f"L above 3 * nside (L={L}, nside={grid.nside})"
    elif grid.sampling == "rings" and (len(grid.lengths) < L or grid.lengths.max() <= 2 * problem.mmax):
        excess = f"more degrees or orders than the rings resolve (L={L})"
    else:
        return
    warn(f"iter diverges or stalls for {excess}; use iter=0, a lower L, or Plan.solve")


@constant_when_compiled
def call_with(operator: str, method: Any, warns: bool, names: tuple[str, ...], *values: Any) -> Call:
    """`cached_call` with the arguments in a row, as each handing on of keywords takes a microsecond."""
    placement = placement_of(method)
    try:
        call = _kept_call(operator, placement, names, *values)
    except TypeError:  # perhaps only not fit to keep; if not, the second try gives the message
        call = None
    call = call or checked_call(operator, placement, **dict(zip(names, values, strict=True)))
    if warns and "iter" in names and values[names.index("iter")]:
        warn_if_diverging(call)
    return call


def cached_call(operator: str, method: Any, warns: bool = True, **arguments: Any) -> Call:
    """`checked_call`, on every call of a public function."""
    return call_with(operator, method, warns, tuple(arguments), *arguments.values())
