"""The kernels of least squares: `inputs` reads and writes the caller's arrays, and `solver` iterates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, get_type_hints

from numbasht._devices.base import Backend, Launch
from numbasht.kernels.fitting import inputs, solver

IN_DOUBLE = inputs.survey, inputs.load_weights, inputs.weigh_misfit, inputs.convert
_IN_EITHER = (
    solver.weigh,
    solver.weigh_direction,
    solver.multiply,
    solver.step,
    solver.redirect,
    solver.add_up,
    solver.unit_vectors,
    solver.transfer,
    solver.bump_factors,
    solver.measure_modes,
    solver.remove_modes,
)


def bind(
    backend: Backend, body: Callable[..., None], args: Any, box: tuple[int, int, int], slow: bool = False
) -> Launch:
    return backend.each(body, args, box, slow=slow, double=body in IN_DOUBLE)


def bind_all(backend: Backend) -> None:
    """Have every kernel compiled. A fit's data decide which it binds, so no one call reaches all."""
    for body in (*IN_DOUBLE, *_IN_EITHER):
        record = get_type_hints(body)["args"]
        bind(backend, body, record._make([None] * len(record._fields)), (1, 1, 1))
