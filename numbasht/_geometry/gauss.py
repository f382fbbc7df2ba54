"""Computes Gauss–Legendre nodes and weights, to the last bits and in O(n) time.

Away from the poles they come from Stieltjes's asymptotic series for P_n (Szegő, Orthogonal Polynomials,
theorem 8.21.5). That series fails for the few nodes nearest a pole, where the polynomial itself is
summed in decimal arithmetic instead.
"""

from __future__ import annotations

import math
from decimal import Context, Decimal, localcontext
from fractions import Fraction

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval

from numbasht._geometry.rings import Floats, Integers

# From the 11th node on, the 20th term of the series is below 1e-19 and each iteration gains four digits.
_POLAR_NODES = 10
_SERIES_TERMS = 20
_ITERATIONS = 4

# Cancellation in the polynomial costs up to 13 of these digits.
_DIGITS = 50
_NEGLIGIBLE = Decimal("1e-25")

_PI = Fraction("3.14159265358979323846264338327950288")


def gauss_legendre(n: int) -> tuple[Floats, Floats, Floats]:
    """Return cos θ, sin θ and the weight of each of n nodes, north first. The south mirrors the north."""
    numbers = np.arange(1, (n + 1) // 2 + 1)
    polar = np.transpose([_polar_node(n, int(k)) for k in numbers[:_POLAR_NODES]])
    north = np.hstack([polar, _interior_nodes(n, numbers[_POLAR_NODES:])])
    south = north[:, : n // 2][:, ::-1] * [[-1.0], [1.0], [1.0]]
    cos, sin, weights = np.hstack([north, south]).copy(order="C")
    if n % 2:
        cos[n // 2] = 0.0
    return cos, sin, weights


def _polar_node(n: int, k: int) -> tuple[float, float, float]:
    """Return the k-th node from the pole, found by Newton's method in s = sin²(θ/2)."""
    guess = (k - 0.25) * math.pi / (n + 0.5)
    guess += 1 / (8 * (n + 0.5) ** 2 * math.tan(guess))
    with localcontext(Context(prec=_DIGITS)):
        s = Decimal(math.sin(guess / 2) ** 2)
        while True:
            value, slope = _legendre_polynomial(n, s)
            step = value / slope
            s -= step
            if abs(step) < s * _NEGLIGIBLE:
                quarter_sin_squared = s - s * s
                weight = 2 / (quarter_sin_squared * slope**2)
                return float(1 - 2 * s), float(2 * quarter_sin_squared.sqrt()), float(weight)


def _legendre_polynomial(n: int, s: Decimal) -> tuple[Decimal, Decimal]:
    """Return P_n(1 − 2s) and its derivative in s, from the hypergeometric sum."""
    term, value, slope = Decimal(1), Decimal(1), Decimal(0)
    for j in range(1, n + 1):
        term *= s * ((j - 1 - n) * (j + n)) / (j * j)
        value += term
        slope += j * term
        if abs(term) < _NEGLIGIBLE**2:
            break
    return value, slope / s


def _interior_nodes(n: int, k: Integers) -> tuple[Floats, Floats, Floats]:
    """Return the nodes with the numbers k, the zeros of P_n(cos θ), which is an amplitude times cos ψ.

    The phase is ψ = (n + ½) θ − π/4 + arg S(z), with S a power series in z = (1 − i cot θ) / 2.
    The weight is π sin θ / ψ′, since the Wronskian ties the amplitude to ψ′.
    """
    frequency = n + 0.5
    j = np.arange(1, _SERIES_TERMS)
    series = np.cumprod([1.0, *((j - 0.5) ** 2 / (j * (frequency + j)))])

    # θ = (k − ¼) π / (n + ½) + a small offset. A 24-bit step keeps the first part exact.
    step = _PI / (4 * n + 2)
    coarse_step = float(np.float32(step))
    start = (4 * k - 1) * coarse_step
    remainder = (4 * k - 1) * float(step - Fraction(coarse_step))
    offset = remainder
    for _ in range(_ITERATIONS):
        z = 0.5 - 0.5j / np.tan(start + offset)
        total = polyval(z, series)
        offset = remainder - np.angle(total) / frequency

    # The sum loses the offset's last bits, which a first-order correction puts back.
    theta = start + offset
    rounded_off = offset - (theta - start)
    cos, sin = np.cos(theta), np.sin(theta)
    cos, sin = cos - rounded_off * sin, sin + rounded_off * cos
    excess_slope = (polyval(z, polyder(series)) / total).real / (2 * sin * sin)
    leading = float(4 * step) * sin
    return cos, sin, leading - leading * excess_slope / (frequency + excess_slope)
