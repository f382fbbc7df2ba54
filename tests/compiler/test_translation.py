"""What Numba's passes make of a kernel's Python."""

from typing import NamedTuple

import numpy as np

from numbasht._compiler.binding import Memory
from numbasht._compiler.language import Complexes, inline, load, store
from numbasht._devices.cpu.backend import CpuBackend, default_config


class Factors(NamedTuple):
    left: Complexes
    right: Complexes


@inline
def multiply_in_place(args, index, _row, _layer):
    value = load(args.left, index)
    value *= load(args.right, index)
    store(args.left, index, value * 2.0 if index == 0 else value)


def test_a_complex_product_is_the_schoolbook_one_on_every_python():
    """From 3.14 on, Numba's own would turn the second product back into an infinity, at a cost in speed."""
    left, right = np.array([1 + 2j, complex(np.inf, np.inf)]), np.array([3 - 5j, 1 + 0j])
    args = Factors(*(Memory(array.ctypes.data, array.nbytes) for array in (left, right)))
    CpuBackend(default_config()).each(multiply_in_place, args, (2, 1, 1))(0)
    assert left[0] == 26 + 2j and np.isnan([left[1].real, left[1].imag]).all()
