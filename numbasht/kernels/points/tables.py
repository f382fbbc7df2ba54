"""The Kaiser–Bessel kernel that interpolates to points: its taps as polynomials, and its spectrum."""

from __future__ import annotations

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from numbasht._geometry.points import TAPS, Scattered, even_fast_length
from numbasht._geometry.rings import Circle, Floats, Resampling


def tap_polynomials(grid: Scattered, slope: int) -> Floats:
    """[power, tap], highest power first, of the kernel's derivative of order `slope` in the angle."""
    width, room = grid.width, np.zeros((TAPS + 1) * TAPS)
    table = room[-room.ctypes.data % 64 // 8 :][: TAPS * TAPS].reshape(TAPS, TAPS)  # in whole cache lines

    nodes = chebyshev.chebpts1(width)
    for tap in range(width):
        distance = (width - 1 + nodes - 2 * tap) / width  # in half widths
        values = np.i0(grid.beta * np.sqrt(1 - distance**2)) / np.i0(grid.beta)
        powers = chebyshev.cheb2poly(chebyshev.chebfit(nodes, values, width - 1))
        powers = polynomial.polyder(powers, slope, grid.circle.points / np.pi)
        table[TAPS - len(powers) :, tap] = powers[::-1]
    return table


def sharpening(grid: Scattered) -> Resampling:
    """Its transpose goes from about L working rings to the grid's, and undoes the kernel's smoothing."""
    own, working = grid.circle, Circle(2 * even_fast_length(grid.L), True)
    root = np.sqrt(grid.beta**2 - (np.pi * grid.width * np.arange(grid.L) / own.points) ** 2)
    taper = np.zeros(working.ring_count + 1)
    taper[: grid.L] = root * np.i0(grid.beta) / (grid.width * np.sinh(root))
    return Resampling(own, working, np.zeros(0), taper, own.points / working.points)
