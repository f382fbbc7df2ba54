"""Seeds for the counter-based generator of `kernels/philox.py`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbasht._checks import integer
from numbasht.kernels.philox import KEY_NUMBERS


@dataclass(frozen=True)
class Key:
    """A seed for the `rng` of `synalm` and `synfast`, whose numbers are drawn where they are used.

    Each realisation, field, l and m has its own number. So a sky is the same, to rounding, on every device
    and whatever `lmax` is. A key has no state: it gives the same sky each time, and any other key an
    independent one.

    Parameters
    ----------
    seed : int
        From 0 to ``2**64 - 1``.

    Examples
    --------
    >>> import numpy as np, numbasht.healpy as hp
    >>> coarse, fine = (hp.synalm(np.ones(L), rng=hp.Key(7)) for L in (4, 100))
    >>> np.array_equal(coarse[:4], fine[:4])
    True
    """

    seed: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", integer("seed", self.seed, 0, 2**64 - 1))

    def __reduce__(self) -> tuple[Any, ...]:
        return Key, (self.seed,)


Key.__module__ = "numbasht.healpy"  # for its pickles


def key_numbers(key: Key, batch: tuple[int, ...]) -> NDArray[np.float64]:
    """What the kernel reads for each realisation of a batch."""
    realisations = np.arange(math.prod(batch)).reshape((*batch, 1))
    numbers = np.empty((*batch, 1, KEY_NUMBERS))
    numbers[..., :4] = np.array([(key.seed >> shift) & 0xFFFF for shift in (0, 16, 32, 48)])
    numbers[..., 4], numbers[..., 5] = realisations & 0xFFFF, realisations >> 16
    return numbers
