"""Rotation of coefficients by Euler angles, and the steps that make spin transforms into Wigner transforms.

Any rotation is three rotations about z, which are phases, with a rotation by π/2 about y between each. The
matrix of that one is Wigner's Δ = d(π/2).
"""

from __future__ import annotations

from numbasht._devices.base import Backend, Launch
from numbasht.kernels.rotation import cpu, cuda
from numbasht.kernels.rotation.common import DeltaProduct


def delta_product(backend: Backend, args: DeltaProduct) -> Launch:
    """Return the launch that rotates coefficients by π/2 about y, and then by one of the angles about z."""
    return backend.select(cpu=cpu, cuda=cuda).launch(backend, args)
