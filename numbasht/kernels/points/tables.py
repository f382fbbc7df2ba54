"""The Kaiser–Bessel kernel that interpolates to points: its taps as polynomials, and its spectrum."""

from __future__ import annotations

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from numbasht._geometry.points import TAPS, Scattered, even_fast_length
from numbasht._geometry.rings import Circle, Floats, Resampling

_CACHE_LINE_BYTES = 64


def tap_polynomials(grid: Scattered, derivatives: int) -> Floats:
    """Return each tap as a polynomial in a point's offset: ``[power, tap]``, highest power first.

    The kernel is differentiated that many times with respect to the angle.
    """
    # A CPU loads whole rows as vectors, which is quicker if they start on cache lines.
    storage = np.zeros((TAPS + 1) * TAPS)
    first_aligned = -storage.ctypes.data % _CACHE_LINE_BYTES // storage.itemsize
    table = storage[first_aligned:][: TAPS * TAPS].reshape(TAPS, TAPS)

    width = grid.width
    nodes = chebyshev.chebpts1(width)
    for tap in range(width):
        distance = (width - 1 + nodes - 2 * tap) / width  # from the kernel's centre, in half widths
        values = np.i0(grid.beta * np.sqrt(1 - distance**2)) / np.i0(grid.beta)
        coefficients = chebyshev.cheb2poly(chebyshev.chebfit(nodes, values, width - 1))
        coefficients = polynomial.polyder(coefficients, derivatives, grid.circle.points / np.pi)
        table[TAPS - len(coefficients) :, tap] = coefficients[::-1]
    return table


def sharpening(grid: Scattered) -> Resampling:
    """Return the resampling whose transpose leads from about L rings to the oversampled ones.

    On the way it divides by the kernel's Fourier transform, which undoes the smoothing of the interpolation.
    """
    oversampled = grid.circle
    working = Circle(2 * even_fast_length(grid.L), True)
    root = np.sqrt(grid.beta**2 - (np.pi * grid.width * np.arange(grid.L) / oversampled.points) ** 2)
    inverse_spectrum = np.zeros(working.ring_count + 1)
    inverse_spectrum[: grid.L] = root * np.i0(grid.beta) / (grid.width * np.sinh(root))
    pole_response = np.zeros((2, working.ring_count))
    gain = oversampled.points / working.points
    return Resampling(oversampled, working, pole_response, inverse_spectrum, gain)
