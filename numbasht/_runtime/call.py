"""Checks a public function's arguments once, and gives a `Call`: an operator, with where and how to run it.

A call is an immutable value, and its `token` is that value as JSON. JAX keys compiled code on the token, a
PyTorch graph holds it, and Dask sends it to a worker. docs/internals.md declares the format.
"""

from __future__ import annotations

import json
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import Any, TypeVar

import numpy as np

from numbasht._arrays.holes import masked_entries
from numbasht._arrays.memory import is_instance, is_single
from numbasht._checks import choice, integer
from numbasht._geometry.layouts import Square
from numbasht._geometry.problem import Problem
from numbasht._memo import memoised
from numbasht._operators.base import Direction, Operator
from numbasht._operators.coupling import Coupling
from numbasht._operators.lensing import Lensing
from numbasht._operators.marks import Marks
from numbasht._operators.pixel_weights import PixelWeights
from numbasht._operators.pixels import Bilinear, Lookup, Regrade
from numbasht._operators.products import Product
from numbasht._operators.rotation import Rotation
from numbasht._operators.spherical import Harmonic
from numbasht._operators.wigner import Wigner
from numbasht._runtime.selection import PLACEMENTS, placement_of

Result = TypeVar("Result")

FORMAT = 2
DTYPES = {True: "float32", False: "float64", None: None}
OPERATORS: dict[str, Any] = {
    kind.name: kind
    for kind in (
        Harmonic,
        Wigner,
        Rotation,
        Product,
        Marks,
        PixelWeights,
        Coupling,
        Lookup,
        Regrade,
        Bilinear,
        Lensing,
    )
}
_IMMUTABLE_TYPES = int, str, type, NoneType, np.generic, np.dtype, Direction, Square


@dataclass(frozen=True, eq=False)
class Call:
    """An operator, with where it runs and the precision of its result."""

    operator: Operator
    placement: str
    single: bool | None = None  # Whether the result is in single precision. With None it follows the input.
    ordinal: int | None = None  # A plan's call names its GPU,
    config: str | None = None  # and its launch configuration.

    def __post_init__(self) -> None:
        fields = {
            "format": FORMAT,
            "operator": self.operator.name,
            "dtype": DTYPES[self.single],
            "placement": self.placement,
            "device": self.ordinal,
            "config": self.config,
        }
        self.token: str
        object.__setattr__(self, "token", json.dumps(fields | self.operator.arguments, sort_keys=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self.token == other.token

    def __hash__(self) -> int:
        return hash(self.token)


def single_results(dtype: Any, problem: Problem) -> bool | None:
    """Return whether results are in single precision, or None if they follow the input."""
    return True if dtype is None and problem.single else is_single(dtype)


def checked_call(
    operator: str, placement: str, dtype: Any = None, device: Any = None, config: Any = None, **arguments: Any
) -> Call:
    """Make a call from a token's fields, or from a user's arguments."""
    checked = OPERATORS[choice("operator", operator, tuple(OPERATORS))].checked(**arguments)
    ordinal = None if device is None else integer("device", device, 0)
    placement = choice("placement", placement, PLACEMENTS)
    return Call(checked, placement, single_results(dtype, checked.problem), ordinal, config and str(config))


@memoised(1024)
def from_token(token: str) -> Call:
    fields = json.loads(token)
    if (version := fields.pop("format", None)) != FORMAT:
        raise ValueError(f"this numbasht reads format {FORMAT}; got format {version}, so upgrade it")
    return checked_call(**fields)


def check_resolution(call: Call) -> None:
    """Refuse analysis at an L that a reduced or irregular grid cannot hold.

    This is for calls that a user writes. Saved programs and layers that hold such an L must go on giving the
    weighted sum, so tokens are not checked, and a layer is checked only when it is made.
    """
    operator = call.operator
    if isinstance(operator, Harmonic) and operator.direction.weighted and not operator.square:
        operator.problem.check_resolution(refined=operator.iterations > 0)


def check_unmasked(operator: Operator, value: Any, array: Any) -> None:
    """Refuse to analyse masked pixels as zeros, except on HEALPix, where that is the convention.

    `array` is what `as_supported_array` gave for the caller's `value`.
    """
    analyses = isinstance(operator, Harmonic | Wigner) and operator.skips_unseen
    if (
        analyses
        and (mask := masked_entries("f", value, array)) is not None
        and not operator.problem.grid.is_healpix
    ):
        raise ValueError(
            f"f must have no masked pixels on this grid; got {np.count_nonzero(mask)}. Give them a value, as "
            "f.filled(0) does, or leave them out of a fit with Plan.solve"
        )


def _new_call(operator: str, placement: str, names: tuple[str, ...], *values: Any) -> Call:
    call = checked_call(operator, placement, **dict(zip(names, values, strict=True)))
    check_resolution(call)
    return call


@memoised(256, typed=True)
def _memoised_call(operator: str, placement: str, names: tuple[str, ...], *values: Any) -> Call:
    if not all(
        isinstance(value, _IMMUTABLE_TYPES) or is_instance(value, "torch", "dtype") for value in values
    ):
        raise TypeError  # A tensor is hashed by its identity, and may hold another number next time.
    return _new_call(operator, placement, names, *values)


def constant_when_compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """Have `torch.compile` run `function` once, on plain arguments, instead of tracing it."""
    function.__dict__["_dynamo_marked_constant"] = True  # This is `assume_constant_result`, with no import.

    def specialised(*arguments: Any, **options: Any) -> Result:
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            constant_options = {name: _constant(value) for name, value in options.items()}
            return function(*map(_constant, arguments), **constant_options)
        return function(*arguments, **options)

    return specialised


def _constant(value: Any) -> Any:
    """Make an integer a number again, if `torch.compile` has made it a symbol because it changed."""
    return operator.index(value) if type(value) is int else value


@constant_when_compiled
def call_with(operator: str, method: Any, names: tuple[str, ...], *values: Any) -> Call:
    """Do as `cached_call` does, with the arguments in a row. Passing keywords on takes a microsecond."""
    placement = placement_of(method)
    try:
        return _memoised_call(operator, placement, names, *values)
    except TypeError:
        pass  # The arguments may only be unfit to memoise. If they are wrong, the second try says how.
    return _new_call(operator, placement, names, *values)


def cached_call(operator: str, method: Any, **arguments: Any) -> Call:
    """Return the call for a public function's arguments, which are checked only when they are new."""
    return call_with(operator, method, tuple(arguments), *arguments.values())
