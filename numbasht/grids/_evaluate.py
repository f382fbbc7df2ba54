"""`evaluate`, which synthesises at points that change from call to call."""

from __future__ import annotations

import json
import sys
from typing import Any

import numpy as np

from numbasht._arrays.conversion import plain_tensor
from numbasht._arrays.memory import is_instance, is_tensor
from numbasht._arrays.namespace import Array, as_complex, constant, device_of, namespace
from numbasht._checks import has_complex_dtype
from numbasht._frameworks.dispatch import dispatch
from numbasht._frameworks.tracking import is_watched
from numbasht._geometry import samplings
from numbasht._operators.base import INVERSE
from numbasht._runtime.call import Call, cached_call, constant_when_compiled
from numbasht.grids._coordinates import check_colatitudes, check_finite, real_array
from numbasht.grids._grid import in_two_parts, needs_split
from numbasht.grids._points import common_shape


def _angles(name: str, value: Any) -> Array:
    """Return the angles in their own library, checked unless they are traced.

    The kernels give NaN for a traced angle that is out of range.
    """
    readable: Array
    if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling() and not is_tensor(value):
        return torch.as_tensor(value, dtype=torch.float64)
    if namespace(value) is np:
        value = readable = real_array(name, value)
    elif has_complex_dtype(value):
        raise TypeError(f"{name} must hold real numbers; got dtype {value.dtype}")
    elif is_tensor(value):
        value = plain_tensor(name, value)
        readable = None if is_watched(value) else value.detach()
    else:
        readable = None if is_instance(value, "jax.core", "Tracer") else value
    if readable is not None:
        with device_of(readable):
            check_finite(name, readable)
            if name == "theta":
                check_colatitudes(readable)
    return value


def _leading_array(flm: Any, theta: Any, phi: Any) -> Any:
    """Return the argument whose library the result takes: the first that is not NumPy's, or else `flm`."""
    leader = flm
    for name, angles in ("theta", theta), ("phi", phi):
        if namespace(angles) is np:
            continue
        if namespace(leader) is np:
            leader = angles
        elif namespace(angles) is not namespace(leader):
            raise TypeError(
                f"{name} must be of the other arrays' library, or NumPy's; got {type(angles).__name__}"
            )
    return leader


def _operand(angles: Array, shape: tuple[int, ...], split: bool, leader: Any) -> Array:
    with device_of(angles):
        if split:
            angles = in_two_parts(angles)
        if tuple(angles.shape) != shape:
            angles = namespace(angles).broadcast_to(angles, shape)
    if is_tensor(leader) and not is_tensor(angles):
        return np.require(angles, requirements="W")  # PyTorch warns of an array that cannot be written to.
    return angles


@constant_when_compiled
def _call(method: Any, epsilon: Any, split: bool, *shape: int, **arguments: Any) -> Call:
    grid = json.dumps(samplings.points(shape, 1, epsilon, split=split).description)
    return cached_call("harmonic", method, direction=INVERSE, grid=grid, **arguments)


def evaluate(
    flm: Any,
    theta: Any,
    phi: Any,
    L: int,
    spin: int = 0,
    *,
    reality: bool = False,
    layout: str = "2d",
    epsilon: float = 1e-10,
    method: str = "auto",
) -> Any:
    """Synthesise at scattered points, which may be device arrays, traced and differentiated.

    For points that serve many calls, `numbasht.grids.points` sorts them only once. The parameters that are
    not listed here are those of `Plan`.

    Parameters
    ----------
    flm : array
        Coefficients, with any leading batch axes.
    theta, phi : array
        Colatitudes from 0 to π, and any longitudes, in radians. They broadcast against each other. Other
        values are refused, or give NaN if they are traced.
    epsilon : float
        Bounds the interpolation's relative L2 error. From 1e-13 to 1e-3.

    Returns
    -------
    array
        The batch's axes, (Q, U) for spin in the packed layout, and then the points' axes. If `flm` is a
        NumPy array, it is of the positions' kind.

    Examples
    --------
    >>> import numpy as np, numbasht
    >>> dipole = np.array([[0, 0, 0], [0, np.sqrt(4 * np.pi / 3), 0]])
    >>> print(numbasht.evaluate(dipole, [0.0, 2.0], 1.0, 2, reality=True).round(8))
    [ 1.         -0.41614684]
    """
    shape = common_shape(theta, phi)
    grid_shape = shape or (1,)
    leader = _leading_array(flm, theta, phi)
    split = needs_split(leader)
    call = _call(method, epsilon, split, *grid_shape, L=L, spin=spin, reality=reality, layout=layout)
    theta = _operand(_angles("theta", theta), grid_shape, split, leader)
    phi = _operand(_angles("phi", phi), grid_shape, split, leader)
    if leader is not flm:
        flm = constant(as_complex("flm", flm), leader)
    values = dispatch(call, flm, theta, phi)
    return values if shape else values[..., 0]


evaluate.__module__ = "numbasht"  # Pickles name this path.
