"""Small numerical helpers for kernels: signs, roots of unity and double-double numbers."""

from __future__ import annotations

import math

from numbasht._compiler.language import fma, inline, one_over

Wide = tuple[float, float]  # a double-double number: the unevaluated sum of two floats, good to about 1e-31

# These are Taylor coefficients, highest first, which suffice for angles up to π / 4.
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in range(8, -1, -1))
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(8, -1, -1))


@inline
def alternating(n: int) -> float:
    """Return (-1)**n."""
    return -1.0 if n & 1 else 1.0


@inline
def integer_root(n: int) -> int:
    """Return `math.isqrt(n)` for n < 2**44. Neither kernels nor `torch.compile` can always call that."""
    root = int(math.sqrt(float(n)))  # in single precision, this may be one off
    return root - (root * root > n) + ((root + 1) * (root + 1) <= n)


@inline
def exp_i_pi(numerator: int, denominator: int) -> complex:
    """Return exp(iπ numerator / denominator) for numerator >= 0, with the angle reduced exactly."""
    inverse = one_over(denominator)
    right_angles = int(2.0 * numerator * inverse + 0.5)
    angle = (2 * numerator - right_angles * denominator) * inverse * (math.pi / 2)
    cos, sin = _COSINE[0], _SINE[0]
    for n in range(1, 9):
        cos = cos * (angle * angle) + _COSINE[n]
        sin = sin * (angle * angle) + _SINE[n]
    z = complex(-sin * angle, cos) if right_angles & 1 else complex(cos, sin * angle)
    return -z if right_angles & 2 else z


@inline
def _renormalised(high: float, low: float) -> Wide:
    """Return the rounded sum and its error, given that `high` is the larger."""
    total = high + low
    return total, low - (total - high)


@inline
def wide_sum(a: Wide, b: Wide) -> Wide:
    total = a[0] + b[0]
    from_b = total - a[0]
    return _renormalised(total, (a[0] - (total - from_b)) + (b[0] - from_b) + a[1] + b[1])


@inline
def wide_product(a: Wide, b: Wide) -> Wide:
    high = fma(a[0], b[0], 0.0)  # a bare product could be fused into the sum that follows
    return _renormalised(high, fma(a[0], b[0], -high) + (a[0] * b[1] + a[1] * b[0]))


@inline
def wide_quotient(a: Wide, b: Wide) -> Wide:
    high = a[0] / b[0]
    return _renormalised(high, (fma(-high, b[0], a[0]) + a[1] - high * b[1]) / b[0])
