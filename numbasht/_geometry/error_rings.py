"""The few rings on which HEALPix's quadrature differs from an integral. docs/mathematics.md derives them.

That quadrature is one trapezoidal rule in each cap and another in the belt. So its error in θ comes only from
the ends of those rules: the poles, and the junctions at cos θ = ±2/3. The belt's aliases mostly cancel too.
"""

from __future__ import annotations

import numpy as np
from numpy.polynomial.chebyshev import chebval
from numpy.typing import NDArray

from numbasht._geometry.rings import Floats
from numbasht._memo import memoised

ComplexNumbers = NDArray[np.complex128]

# The rings that are needed grow without bound as L approaches 3.51 nside. Here there are about 400.
LARGEST_L_OVER_NSIDE = 3.25
_MOST_TERMS = 160
# These are the spacings that are tried, in units of the widest step between HEALPix's rings.
_SPACINGS = 0.44, 0.46, 0.48, 0.5
# These margins are empirical. They allow for a frequency that changes under the window of `alias_shares`.
_USABLE_FREQUENCY = 0.7
_AIRY_MARGIN = 1.2


def _abel_plana_rule() -> tuple[ComplexNumbers, ComplexNumbers]:
    """Return points z and factors c for the error of the trapezoidal rule at the lower end of its range.

    For a polynomial p, that end adds Σ c p(z) to the amount by which p(0) / 2 + p(1) + … exceeds the
    integral. This is the Abel-Plana formula, whose own integral is taken by a double-exponential rule.
    """
    spacing = 1 / 16
    u = np.arange(-3.5, 4.7, spacing)
    y = np.exp(u - np.exp(-u))
    factors = 1j * spacing * y * (1 + np.exp(-u)) / np.expm1(2 * np.pi * y)
    return np.r_[1j * y, -1j * y], np.r_[factors, -factors]


def _arcsine_change(sine: float, change: ComplexNumbers) -> ComplexNumbers:
    """Return arcsin(sine + change) - arcsin(sine), without the cancellation of that difference."""
    moved = sine + change
    return np.arcsin(change * (moved + sine) / (moved * np.sqrt(1 - sine**2) + sine * np.sqrt(1 - moved**2)))


def _chebyshev_series(values: Floats) -> Floats:
    """Return the series through each row's values at Chebyshev's nodes.

    This is SciPy's `dct`, but importing that would double the time of a new process's first call.
    """
    count = values.shape[1]
    spectrum = np.fft.rfft(np.hstack([values, values[:, ::-1]]))[:, :count]
    series: Floats = (spectrum * np.exp(-0.5j * np.pi * np.arange(count) / count)).real / count
    series[:, 0] /= 2
    return series


def _real_rule(
    points: ComplexNumbers, factors: ComplexNumbers, band: float, tolerance: float
) -> tuple[Floats, Floats]:
    """Return nodes ±1/2, ±3/2, … and weights that stand for Σ factors g(points), for any g within the band.

    On g(t) = exp(ikt), such nodes give cos(k / 2) P(cos k) + i sin(k / 2) Q(cos k), with polynomials P and Q.
    These are the Chebyshev series of the wanted response over |k| <= `band`, cut off at `tolerance`. Nothing
    here calls BLAS, whose sums depend on the number of threads.
    """
    edge = np.sin(band / 2)
    half_k = np.arcsin(edge * np.sin(np.pi * (np.arange(_MOST_TERMS) + 0.5) / (2 * _MOST_TERMS)))
    response = (factors * np.exp(2j * np.outer(half_k, points))).sum(axis=1)
    series = _chebyshev_series(np.array([response.real / np.cos(half_k), response.imag / np.sin(half_k)]))
    terms = 1 + np.flatnonzero(abs(series).max(axis=0) > tolerance).max(initial=0)

    # The weights are the Fourier coefficients of that response, continued beyond the band.
    k = np.pi * (np.arange(terms) + 0.5) / terms
    even, odd = chebval(1 - 2 * (np.sin(k / 2) / edge) ** 2, series[:, :terms].T)
    nodes = np.arange(-terms, terms) + 0.5
    phases = np.outer(nodes, k)
    weights = even * np.cos(k / 2) * np.cos(phases) + odd * np.sin(k / 2) * np.sin(phases)
    return nodes, weights.mean(axis=1)


def _rings_at_spacing(nside: int, L: int, tolerance: float, spacing: float) -> tuple[Floats, Floats]:
    z, factors = _abel_plana_rule()
    pixel_area = np.pi / (3 * nside**2)
    band = 2 * L * spacing

    # Ring i of a cap has 4 i pixels, and sin(θ / 2) = i / (√6 nside).
    cap_change = z / (np.sqrt(6) * nside)
    nodes, weights = _real_rule(2 * np.arcsin(cap_change) / spacing, factors * z, band, tolerance)
    # g is even about the pole, so each node also serves for its negative.
    pole_theta = spacing * nodes[nodes > 0]
    pole_weights = 2 * 4 * pixel_area * weights[nodes > 0]

    # The cap's rule ends on ring nside. The belt's starts there, and cos θ falls by 2 / (3 nside) a ring.
    in_cap = 2 * _arcsine_change(1 / np.sqrt(6), cap_change)
    in_belt = -_arcsine_change(2 / 3, -2 * z / (3 * nside))
    both_factors = np.r_[-factors * (1 + z / nside), factors]
    nodes, weights = _real_rule(np.r_[in_cap, in_belt] / spacing, both_factors, band, tolerance)
    junction_theta = np.arccos(2 / 3) + spacing * nodes
    junction_weights = 4 * nside * pixel_area * weights
    return np.r_[pole_theta, junction_theta], np.r_[pole_weights, junction_weights]


def belt_ring_weight(nside: int) -> float:
    return 4 * np.pi / (3 * nside)


@memoised(16)
def error_rings(nside: int, L: int, tolerance: float) -> tuple[Floats, Floats]:
    """Return the colatitudes and weights of the northern rings. The southern ones are their mirror images.

    For a product g of two harmonics of one order, Σ weight g(θ) is HEALPix's sum of g less its integral.
    `tolerance` is relative to the weight of one of HEALPix's own rings nearby. On a tiny grid,
    θ may lie beyond a pole or the equator.

    The closer the rings are, the fewer it takes, but the larger their weights, which cancel. So this takes
    the closest whose weights are small enough to cost no digits.
    """
    # A rule also holds for any lower L. On a narrow band, rounding would hide where its series may be cut.
    L = max(L, nside)
    widest_step = 2 / (np.sqrt(5) * nside)
    for spacing in _SPACINGS:
        theta, weights = _rings_at_spacing(nside, L, tolerance, spacing * widest_step)
        if abs(weights).max() < belt_ring_weight(nside) / 2:
            break
    return theta, weights


def _aliases_cancel(nside: int, highest_frequency: float | Floats, tolerance: float) -> NDArray[np.bool_]:
    """Return whether a product has nothing at the frequency of the aliases' sign, which is π radians a ring.

    Beyond its highest frequency, the product's spectrum dies away like an Airy function.
    """
    airy_exponent = nside * np.maximum(np.pi - highest_frequency, 0) ** 1.5
    return np.asarray(airy_exponent >= -_AIRY_MARGIN * np.log(tolerance))


def highest_uncancelled_order(nside: int, L: int, spin: int, tolerance: float) -> int:
    """Return the order above which the belt's aliases cancel, if it dies out before the belt ends.

    Order m aliases with 4 nside - m. The further apart those two are, the more slowly their product varies.
    """
    orders = np.arange(2 * nside, L)
    inverse_sin_squared = 1 / (1 - np.linspace(0, 2 / 3, 33)[:, None] ** 2)
    frequencies = np.zeros((len(inverse_sin_squared), len(orders)))  # in cos θ
    for order in orders, 4 * nside - orders:
        in_theta_squared = L**2 - np.maximum(order - spin, 0) ** 2 * inverse_sin_squared
        frequencies += np.sqrt(np.maximum(in_theta_squared, 0) * inverse_sin_squared)
    ring_step = 2 / (3 * nside)  # in cos θ
    cancel = _aliases_cancel(nside, ring_step * frequencies.max(axis=0), tolerance)
    return int(orders[~cancel].max(initial=0))


def alias_shares(nside: int, L: int, tolerance: float) -> Floats:
    """Return a factor for the aliases on each ring. It is 1 in the caps, and may be 0 in most of the belt.

    In the belt, two orders alias with a sign that alternates from ring to ring. Up to L = 3.07 nside their
    product varies more slowly than that, and so its sum cancels under any window that is smooth enough. Only
    the rings near the junctions are left, under a Kaiser window's integral.
    """
    # The product has order 4 nside and a degree below 2 L. Its highest frequency is in radians for each ring.
    degree = 2 * L
    order = 4 * nside
    ring_step = 2 / (3 * nside)  # in cos θ
    highest = ring_step * degree**2 / (2 * order)
    inverse_sin_squared = 1 / (1 - (2 / 3 - ring_step * np.arange(nside)) ** 2)
    local_squared = ring_step**2 * inverse_sin_squared * (degree**2 - order**2 * inverse_sin_squared)
    # This is a smooth bound on the local frequency, and the window may have the rest of the way to π.
    spare = np.pi - highest * np.exp((local_squared / highest**2 - 1) / 2)

    beta = -np.log(tolerance)
    position = _USABLE_FREQUENCY * (np.cumsum(spare) - spare / 2) / beta - 1  # The window runs from -1 to 1.
    shares = np.ones(4 * nside - 1)
    if _aliases_cancel(nside, highest, tolerance) and position[-1] >= 1:
        window = np.where(position < 1, spare * np.i0(beta * np.sqrt(1 - np.minimum(position, 1) ** 2)), 0)
        northern_belt = np.cumsum(window[::-1])[::-1] / window.sum()
        shares[nside - 1 : 3 * nside] = np.r_[northern_belt, 0, northern_belt[::-1]]
    return shares
