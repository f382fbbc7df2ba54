"""The values of any library's array on the host, for arguments that are read once and never traced."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._arrays.door import admitted, host_array
from numbasht._arrays.memory import Library, device_library, is_instance
from numbasht._devices.base import Backend
from numbasht._frameworks.dispatch import is_concrete
from numbasht._geometry.problem import Space
from numbasht._runtime.inputs import check_address, check_gpu
from numbasht._runtime.strided import copies_in_single, gatherer


def _downloaded(name: str, array: Any, library: Library, backend: Backend) -> NDArray[Any]:
    view, stream = library.view(array), library.stream(array)
    space = Space(name, (math.prod(view.shape),), view.dtype.kind == "c")
    values = np.empty(view.shape, space.dtype(copies_in_single(backend, view.dtype)))
    if values.size:
        check_address(name, view)
        check_gpu(space, backend, library.ordinal(array))
        with backend.exclusive(stream):
            gathered = backend.workspace(name, values.nbytes)
            gatherer(backend, space, view)(gathered, 0, 1, stream)
            backend.copy_out(values.ctypes.data, gathered, values.nbytes, stream)
    return values


def on_host(name: str, value: Any, backend: Backend) -> NDArray[Any]:
    """It may share `value`'s memory. A device array must be one that `backend` can read."""
    array = admitted(name, value)
    if is_instance(array, "jax", "Array") and not is_instance(array, "jax.core", "Tracer"):
        return host_array(name, array)
    if not is_concrete(array):
        raise TypeError(
            f"{name} must be a concrete array, as this method is not differentiable or lazy; "
            "got one that is differentiated, traced or lazy"
        )
    library = device_library(array)
    return host_array(name, array) if library is None else _downloaded(name, array, library, backend)
