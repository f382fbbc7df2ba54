"""The operator of graphs saved in format 1, whose tokens are pickles. They can name only these classes."""

from __future__ import annotations

import base64
import io
import math
import pickle
from fractions import Fraction
from functools import lru_cache
from typing import Any

import torch

from numbasht._arrays.namespace import Array
from numbasht._frameworks.torch import apply
from numbasht._operators.base import Direction
from numbasht._runtime.call import DTYPES, Call, checked_call

_TICK = (Fraction(math.pi) + Fraction(math.sin(math.pi))) / 2**44
_FIELDS = {
    "_linear.Call": "linear placement single device config owner",
    "_harmonic.Harmonic": "problem name iter plain",
    "_so3.Wigner": "scalar N reality",
    "_so3.Rotation": "problem angles",
    "_layouts.Problem": "L spin sampling nside shape reality L_lower mmax packed nest spins ring_weights",
    "kernels.euler.Angle": "ticks rest",
    **dict.fromkeys(("_planner.CpuConfig", "_planner.CudaConfig", "_planner.Blocks"), ""),
}


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (fields := _FIELDS.get(f"{module}.{name}".removeprefix("numbasht."))) is None:
            raise ValueError(f"a saved numbasht call cannot name {module}.{name}")
        return type(name, (), {"__new__": lambda _, *values: dict(zip(fields.split(), values, strict=False))})


@lru_cache(256)
def _translated(token: str) -> tuple[Call, list[Fraction]]:
    """With a rotation's turns about z, in the order in which they act."""
    old = _Reader(io.BytesIO(base64.b64decode(token))).load()
    linear, dtype = old["linear"], DTYPES[old["single"]]
    scalar, place = linear.pop("scalar", linear), (old["placement"], dtype, old["device"])
    sizes = {name: value for name, value in scalar["problem"].items() if name not in ("packed", "spins")}
    layout = "packed" if scalar["problem"]["packed"] else "2d"
    if "angles" in linear:
        turns = [each["ticks"] * _TICK + Fraction(each["rest"]) for each in linear["angles"]]
        return checked_call("rotation", *place, L=sizes["L"], layout=layout), turns
    name = scalar["name"]
    direction = Direction(name in ("forward", "inverse_adjoint"), name.startswith("forward"), scalar["plain"])
    sizes |= {"direction": direction, "iter": scalar["iter"]}
    if scalar is linear:
        return checked_call("harmonic", *place, layout=layout, **sizes), []
    del sizes["spin"]
    return checked_call("wigner", *place, **sizes | linear), []


def _apply(array: Array, token: str) -> Array:
    (call, turns), right = _translated(token), 2**43 * _TICK
    if not turns:
        return apply(call, (array,))
    if len(turns) == 2:  # the kernels' bare quarter turn, which is a rotation times (-1)^l
        signs = 1 - 2 * (torch.arange(array.shape[-2], device=array.device) % 2)
        array, turns = array * signs[:, None], [right] * 3
    euler = turns[2] - right, turns[1], turns[0] + right
    parts = [(float(angle), float(angle - Fraction(float(angle)))) for angle in euler]
    return apply(call, (array, torch.tensor(parts, dtype=torch.float64, device="cpu")))


torch.library.define("numbasht::apply", "(Tensor array, str token) -> Tensor")
torch.library.impl("numbasht::apply", "CompositeImplicitAutograd", _apply)
