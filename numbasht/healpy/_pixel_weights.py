"""HEALPix pixel weights: the least change to equal weights that integrates every harmonic to l = 3 nside.

With Y for synthesis, the change is w = Y x, where analysis of 1 + Y x leaves only the monopole. By the
grid's symmetry x is real, with even l and with m a multiple of 4, and the northern rings stand for all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from numbasht._arrays.namespace import narrowed_if
from numbasht._frameworks.dispatch import dispatch
from numbasht._geometry.grids import RingGrid, Tabulated
from numbasht._geometry.problem import make_problem
from numbasht._geometry.rings import Floats
from numbasht._geometry.samplings import make_grid
from numbasht._operators.base import FORWARD, INVERSE, Direction
from numbasht._operators.spherical import Harmonic
from numbasht._runtime.call import Call, constant_when_compiled
from numbasht._runtime.selection import placement_of
from numbasht.healpy._pixel_windows import kept, published
from numbasht.kernels.healpix.pixel_weights import first_orbit

_MOST_ITERATIONS = 5000


def _effort(nside: int) -> tuple[int, int, float]:
    """The highest degree and order of x, and the norm of the residual at which to stop.

    Equal weights err only near the poles, in low orders. Aliasing carries the correction to higher ones, but
    ever more weakly: orders up to 64 leave an error of 6e-7 / nside at lmax = 1.5 nside.
    """
    if nside < 8:  # too few orbits for the last degree, which at nside 4 would take a weight of 40
        return 3 * nside - 1, 3 * nside - 1, 1e-18
    if nside <= 64:
        return 3 * nside, 3 * nside, 1e-18
    return 3 * nside, 96 if nside <= 256 else 64, 1e-10


def _northern_rings(nside: int, longest: int) -> RingGrid:
    """With the weights of the whole sphere. Rings are cut down to `longest` pixels, which weigh more."""
    whole = make_grid("healpix", 1, nside)
    lengths = np.minimum(whole.lengths, longest)
    weights = 4 * np.pi / whole.size * whole.lengths / lengths * np.where(whole.rings.cos > 0, 2, 1)
    phi0 = np.where(whole.phi0 > 0, np.pi / lengths, 0)
    return Tabulated.of(np.c_[whole.rings.cos, whole.rings.sin, lengths, phi0, weights][: 2 * nside])


@contextmanager
def _progress(nside: int, start: float, goal: float) -> Iterator[Callable[[float], object]]:
    """A bar of the digits that a residual has lost, for a person who has waited a second."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        yield lambda residual: None
        return
    layout = (
        f"numbasht: pixel weights of nside {nside}, computed once {{percentage:3.0f}}%|{{bar}}| {{elapsed}}"
    )
    with tqdm(total=math.log(start / goal), bar_format=layout, delay=1, disable=None) as bar:
        yield lambda residual: bar.update(max(math.log(start / max(residual, goal)) - bar.n, 0))


def computed(nside: int, placement: str) -> Floats:
    """By conjugate gradients. `np.sum` keeps out of BLAS, whose sums depend on the number of threads."""
    lmax, mmax, tolerance = _effort(nside)
    m, l = np.triu_indices(mmax + 1, m=lmax + 1)
    free = np.flatnonzero((m % 4 == 0) & (l % 2 == 0))
    counts, alm = np.where(m[free], 2.0, 1.0), np.zeros(m.size, complex)

    def call(grid: RingGrid, direction: Direction) -> Call:
        return Call(
            Harmonic(make_problem(lmax + 1, grid=grid.description, layout="packed", mmax=mmax), direction),
            placement,
        )

    def synthesised(by: Call, x: Floats) -> Floats:
        alm[free] = x
        return dispatch(by, alm)

    # No order aliases on a ring of more than 2 mmax pixels, so all such rings act alike.
    short, full = _northern_rings(nside, 5 * mmax // 2), _northern_rings(nside, 4 * nside)
    synthesis, analysis = call(short, INVERSE), call(short, FORWARD)
    residual = -dispatch(analysis, np.ones(short.size))[free].real
    residual[0] = 0  # equal weights already integrate a constant
    x, direction, misfit = np.zeros(free.size), residual, np.sum(counts * residual**2)
    with _progress(nside, misfit, tolerance**2) as report:
        for _ in range(_MOST_ITERATIONS):
            image = dispatch(analysis, synthesised(synthesis, direction))[free].real
            step = misfit / np.sum(counts * direction * image)
            x, residual = x + step * direction, residual - step * image
            misfit, before = np.sum(counts * residual**2), misfit
            direction = residual + misfit / before * direction
            report(misfit)
            if misfit <= tolerance**2:
                break
        else:
            raise RuntimeError(f"the pixel weights of nside {nside} did not converge")
    pixels = synthesised(call(full, INVERSE), x)
    orbits = np.diff([first_orbit(nside, ring) for ring in range(1, 2 * nside + 2)])
    return np.concatenate([pixels[at : at + count] for at, count in zip(full.offsets, orbits, strict=True)])


@lru_cache(4)
def _kept(nside: int, placement: str, single: bool) -> Floats:
    return narrowed_if(single, kept(f"pixel-weights-1-nside-{nside}", lambda: computed(nside, placement)))


@constant_when_compiled
def pixel_weights(nside: int, datapath: Any, method: str, single: bool = False) -> Floats:
    """w for each orbit, in the order of `kernels/healpix/pixel_weights.py`. Later calls share the array."""
    name = f"full_weights/healpix_full_weights_nside_{nside:04d}.fits"
    table = published(datapath, name, (1, first_orbit(nside, 2 * nside + 1)))
    return _kept(nside, placement_of(method), single) if table is None else narrowed_if(single, table[0])
