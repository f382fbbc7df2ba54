"""Runs PyTorch programs that were saved in format 1, by translating their tokens into today's calls.

Those tokens are pickles. They are read as plain data, and may name only the classes that format 1 had.
"""

from __future__ import annotations

import base64
import io
import math
import pickle
from fractions import Fraction
from typing import Any

import torch

from numbasht._arrays.namespace import Array
from numbasht._frameworks.torch import apply
from numbasht._memo import memoised
from numbasht._operators.base import Direction
from numbasht._runtime.call import DTYPES, Call, checked_call

# Format 1 held an angle as a whole number of these units, which are π / 2⁴⁴, plus a remainder.
_TICK = (Fraction(math.pi) + Fraction(math.sin(math.pi))) / 2**44
_RIGHT_ANGLE = 2**43 * _TICK
# These are the classes of format 1, with the names of their fields in order.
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
    """Reads each object of a token as a dictionary of its fields."""

    def find_class(self, module: str, name: str) -> Any:
        if (fields := _FIELDS.get(f"{module}.{name}".removeprefix("numbasht."))) is None:
            raise ValueError(f"a saved numbasht call cannot name {module}.{name}")
        return type(name, (), {"__new__": lambda _, *values: dict(zip(fields.split(), values, strict=False))})


@memoised(256)
def _translated(token: str) -> tuple[Call, list[Fraction]]:
    """Return the call, and for a rotation its angles about z, in the order in which they act."""
    old = _Reader(io.BytesIO(base64.b64decode(token))).load()
    linear = old["linear"]
    scalar = linear.pop("scalar", linear)
    place = old["placement"], DTYPES[old["single"]], old["device"]
    sizes = {name: value for name, value in scalar["problem"].items() if name not in ("packed", "spins")}
    layout = "packed" if scalar["problem"]["packed"] else "2d"
    if "angles" in linear:
        angles = [angle["ticks"] * _TICK + Fraction(angle["rest"]) for angle in linear["angles"]]
        return checked_call("rotation", *place, L=sizes["L"], layout=layout), angles
    name = scalar["name"]
    direction = Direction(name in ("forward", "inverse_adjoint"), name.startswith("forward"), scalar["plain"])
    sizes |= {"direction": direction, "iter": scalar["iter"]}
    if scalar is linear:
        return checked_call("harmonic", *place, layout=layout, **sizes), []
    del sizes["spin"]
    return checked_call("wigner", *place, **sizes | linear), []


def _apply(array: Array, token: str) -> Array:
    call, angles = _translated(token)
    if not angles:
        return apply(call, (array,))
    if len(angles) == 2:
        # This was the kernels' bare rotation by a right angle, which is a true rotation times (-1)^l.
        signs = 1 - 2 * (torch.arange(array.shape[-2], device=array.device) % 2)
        array = array * signs[:, None]
        angles = [_RIGHT_ANGLE] * 3
    euler = angles[2] - _RIGHT_ANGLE, angles[1], angles[0] + _RIGHT_ANGLE
    parts = [(float(angle), float(angle - Fraction(float(angle)))) for angle in euler]
    return apply(call, (array, torch.tensor(parts, dtype=torch.float64, device="cpu")))


torch.library.define("numbasht::apply", "(Tensor array, str token) -> Tensor")
torch.library.impl("numbasht::apply", "CompositeImplicitAutograd", _apply)
