"""HEALPix pixel weights: the least change to equal weights that integrates every harmonic to l = 3 nside.

With Y for synthesis, the change is w = Y x, where analysis of 1 + Y x leaves only the monopole. By the
grid's symmetry x is real, with even l and with m a multiple of 4, and the northern rings stand for all.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numbasht._arrays.namespace import narrowed_if
from numbasht._frameworks.dispatch import dispatch
from numbasht._frameworks.fitting.arguments import fit_arrays
from numbasht._frameworks.fitting.running import FitCall
from numbasht._geometry.grids import RingGrid, Tabulated
from numbasht._geometry.problem import make_problem
from numbasht._geometry.rings import Floats
from numbasht._geometry.samplings import make_grid
from numbasht._memo import memoised
from numbasht._operators.base import FORWARD, INVERSE, Direction
from numbasht._operators.fitting.equations import FitTerms
from numbasht._operators.fitting.least_squares import Fit
from numbasht._operators.spherical import Harmonic
from numbasht._runtime.call import Call, constant_when_compiled
from numbasht._runtime.selection import placement_of
from numbasht.healpy._pixel_windows import kept, published
from numbasht.kernels.healpix.pixel_weights import first_orbit


def _effort(nside: int) -> tuple[int, int, float]:
    """Return the highest degree and order of x, and the norm of the residual at which to stop.

    Equal weights err only near the poles, in low orders. Aliasing carries the correction to higher ones, but
    ever more weakly: orders up to 64 leave an error of 6e-7 / nside at lmax = 1.5 nside.
    """
    if nside < 8:  # There are too few orbits for the last degree, which at nside 4 would take a weight of 40.
        return 3 * nside - 1, 3 * nside - 1, 1e-18
    if nside <= 64:
        return 3 * nside, 3 * nside, 1e-18
    return 3 * nside, 96 if nside <= 256 else 64, 1e-10


def _northern_rings(nside: int, longest: int) -> RingGrid:
    """Return the northern rings, weighted to stand for the whole sphere.

    Longer rings are cut down to `longest` pixels, which weigh more.
    """
    whole = make_grid("healpix", 1, nside)
    lengths = np.minimum(whole.lengths, longest)
    weights = 4 * np.pi / whole.size * whole.lengths / lengths * np.where(whole.rings.cos > 0, 2, 1)
    phi0 = np.where(whole.phi0 > 0, np.pi / lengths, 0)
    return Tabulated.of(np.c_[whole.rings.cos, whole.rings.sin, lengths, phi0, weights][: 2 * nside])


def computed(nside: int, placement: str) -> Floats:
    """Work the weights out, as a fit whose right-hand side is the error of equal weights."""
    lmax, mmax, tolerance = _effort(nside)
    orders, degrees = np.triu_indices(mmax + 1, m=lmax + 1)
    is_symmetric = (orders % 4 == 0) & (degrees % 2 == 0)

    def call(grid: RingGrid, direction: Direction) -> Call:
        problem = make_problem(lmax + 1, grid=grid.description, layout="packed", mmax=mmax)
        return Call(Harmonic(problem, direction), placement)

    # No order aliases on a ring of more than 2 mmax pixels, so all such rings act alike.
    short, full = _northern_rings(nside, 5 * mmax // 2), _northern_rings(nside, 4 * nside)
    error = -dispatch(call(short, FORWARD), np.ones(short.size)).real * is_symmetric
    error[0] = 0  # Equal weights already integrate a constant.
    counts = 1 + (orders > 0)
    synthesis = call(short, INVERSE)
    relative = tolerance / max(np.sqrt(np.sum(counts * error**2)), tolerance)
    fit = Fit(synthesis.operator.problem, relative, None, by_residual=True)
    terms = FitTerms(
        weights=np.repeat(np.asarray(short.weights), short.lengths),
        prior=np.where(np.arange(lmax + 1) % 2, 0, np.inf),
        forcing=counts * error,
    )
    title = f"numbasht: pixel weights of nside {nside}, computed once"
    x, _ = fit_arrays(FitCall(fit, synthesis, title=title), np.zeros(short.size), terms)
    pixels = dispatch(call(full, INVERSE), x.real * is_symmetric)
    orbits = np.diff([first_orbit(nside, ring) for ring in range(1, 2 * nside + 2)])
    return np.concatenate([pixels[at : at + count] for at, count in zip(full.offsets, orbits, strict=True)])


@memoised(4)
def _kept(nside: int, placement: str, single: bool) -> Floats:
    return narrowed_if(single, kept(f"pixel-weights-1-nside-{nside}", lambda: computed(nside, placement)))


@constant_when_compiled
def pixel_weights(nside: int, datapath: Any, method: str, single: bool = False) -> Floats:
    """Return w for each orbit of `kernels/healpix/pixel_weights.py`. Later calls share the array."""
    name = f"full_weights/healpix_full_weights_nside_{nside:04d}.fits"
    table = published(datapath, name, (1, first_orbit(nside, 2 * nside + 1)))
    return _kept(nside, placement_of(method), single) if table is None else narrowed_if(single, table[0])
