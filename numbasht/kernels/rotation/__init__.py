"""Rotation of coefficients by Euler angles, and the steps that make spin transforms into Wigner transforms.

Any rotation is three rotations about z, which are phases, with a rotation by π/2 about y between each.
"""

from __future__ import annotations

from numbasht._devices.base import Backend, Launch
from numbasht.kernels.rotation import cpu, cuda
from numbasht.kernels.rotation.common import QuarterTurn


def quarter_turn(backend: Backend, args: QuarterTurn) -> Launch:
    """Return the launch that rotates coefficients by π/2 about y."""
    return backend.select(cpu=cpu, cuda=cuda).launch(backend, args)
