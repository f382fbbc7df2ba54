"""Cases for the frameworks' tests, and gradients found without any adjoint: from the dense matrix."""

import numpy as np
import pytest

import numbasht
from tests.helpers.references import noise

METHODS = ("inverse", "forward", "inverse_adjoint", "forward_adjoint")
HEALPIX = {"L": 4, "nside": 2, "sampling": "healpix"}
UNSEEN = -1.6375e30

_PLANS = {
    "real": HEALPIX | {"reality": True},
    "packed nest": HEALPIX | {"layout": "packed", "nest": True, "mmax": 2},
    "packed spin": HEALPIX | {"layout": "packed", "spin": 2},
    "mw spin": {"L": 4, "spin": -1, "sampling": "mw"},
    "mwss real": {"L": 4, "sampling": "mwss", "reality": True, "L_lower": 1},
    "dh": {"L": 3, "sampling": "dh"},
    "gl spin": {"L": 3, "sampling": "gl", "spin": 1},
    "cc packed": {"L": 3, "sampling": "cc", "shape": (5, 6), "layout": "packed"},
    "f1 real": {"L": 3, "sampling": "f1", "shape": (4, 7), "reality": True},
}
PLANS = [pytest.param(options, id=name) for name, options in _PLANS.items()]


def bound(plan, name):
    """A plan's method, with two refinements where it takes any."""
    method = getattr(plan, name)
    return (lambda array: method(array, iter=2)) if name.startswith("forward") else method


def random_input(rng, options, name, batch=()):
    """Noise in every entry, those that the transform ignores too."""
    problem = numbasht.Plan(**options, method="cpu")._problem
    space = problem.maps if name in ("forward", "inverse_adjoint") else problem.coefficients
    return noise(rng, (*batch, *space.shape), real=not space.is_complex)


def noise_like(rng, array):
    return noise(rng, array.shape, real=not np.iscomplexobj(array))


def dense_gradient(function, x, cotangent):
    """Of Re <cotangent, function(x)>, as d/dRe + i d/dIm, for a function that is linear and takes batches."""
    basis = np.eye(x.size).reshape(x.size, *x.shape)

    def slopes(directions):
        return (function(directions).reshape(x.size, -1) @ cotangent.conj().ravel()).real.reshape(x.shape)

    return slopes(basis) + 1j * slopes(1j * basis) if np.iscomplexobj(x) else slopes(basis)
