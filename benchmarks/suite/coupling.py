"""Mode-coupling matrices, beside ducc0's on the same number of threads."""

from __future__ import annotations

from functools import partial

import numpy as np

import numbasht
from numbasht._threads import num_threads

from . import peers
from .transforms import sized

DUCC0_KINDS = {(0, 0): 0, (0, 2): 1, (2, 2): 4}


def mask_spectrum(L: int) -> np.ndarray:
    """A sharp edge gives this slope."""
    return 1 / (1 + np.arange(2.0 * L - 1)) ** 3


class Coupling:
    param_names = ("L", "spins")
    params = (sized(256, 1024, 4096), sized(*DUCC0_KINDS))
    timeout = 600

    def setup(self, L: int, spins: tuple[int, int]) -> None:
        self.call = partial(numbasht.coupling_matrix, mask_spectrum(L), L, spins)
        self.call()

    def time_matrix(self, L: int, spins: tuple[int, int]) -> None:
        self.call()

    def peakmem_matrix(self, L: int, spins: tuple[int, int]) -> None:
        self.call()


class CouplingInDucc0:
    """One call is enough, as the largest takes a minute."""

    param_names, params, timeout = Coupling.param_names, Coupling.params, 600
    number = repeat = rounds = 1
    warmup_time = 0

    def setup(self, L: int, spins: tuple[int, int]) -> None:
        if "ducc0" not in peers.installed():
            raise NotImplementedError("ducc0 is not installed")
        from ducc0.misc import experimental

        arguments = mask_spectrum(L)[None], (DUCC0_KINDS[spins],), np.empty((1 + all(spins), L, L))
        self.call = partial(experimental.coupling_matrix_rect_new, *arguments, nthreads=num_threads())

    def time_matrix(self, L: int, spins: tuple[int, int]) -> None:
        self.call()
