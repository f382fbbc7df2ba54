"""Time, memory and accuracy of the spherical transforms."""

from __future__ import annotations

from typing import Any

import numpy as np

import numbasht

from . import peers
from .cases import Case, array_module, quick


def sized(*values: object) -> list[object]:
    return list(values[:1] if quick() else values)


BACKENDS, DIRECTIONS = sized("cpu", "cuda"), sized("inverse", "forward")


class _Transform:
    """Subclasses give `params` that end with a direction and a backend, and `case` for the others."""

    timeout = 600

    def case(self, *values: Any) -> Case:
        raise NotImplementedError

    def setup(self, *values: Any) -> None:
        *sizes, direction, backend = values
        self.call = self.case(*sizes).calls(backend)[direction]
        self.call()

    def time_transform(self, *values: Any) -> None:
        self.call()


class Healpix(_Transform):
    param_names = ("nside", "L per nside", "spin", "direction", "backend")
    params = (sized(64, 512, 2048), sized(2, 3), [0, 2], DIRECTIONS, BACKENDS)

    def case(self, nside: int, ratio: int, spin: int) -> Case:
        return Case(ratio * nside, nside, spin=spin)


class Iterations(_Transform):
    param_names = ("nside and L", "spin", "iter", "direction", "backend")
    params = (
        sized((64, 128), (900, 2700), (1024, 2048), (2048, 4096)),
        sized(0, 2),
        sized(3, 0),
        ["forward"],
        BACKENDS,
    )

    def case(self, sizes: tuple[int, int], spin: int, iterations: int) -> Case:
        nside, L = sizes
        return Case(L, nside, spin=spin, iter=iterations, packed=True)


class Samplings(_Transform):
    param_names = ("sampling", "L", "direction", "backend")
    params = (["mw"] if quick() else ["mw", "mwss", "dh", "gl"], sized(256, 2048), DIRECTIONS, BACKENDS)

    def case(self, sampling: str, L: int) -> Case:
        return Case(L, sampling=sampling)


class Batches(_Transform):
    param_names = ("batch", "direction", "backend")
    params = (sized(4, 64), DIRECTIONS, BACKENDS)

    def case(self, batch: int) -> Case:
        return Case(512, 256, batch=batch)


class Memory:
    param_names = ("nside", "backend")
    params = (sized(64, 512, 2048), BACKENDS)
    timeout = 600

    def setup(self, nside: int, backend: str) -> None:
        case = Case(2 * nside, nside)
        self.flm = case.coefficients(array_module(backend))
        self.plan = numbasht.Plan(**case.arguments, method=backend)

    def peakmem_round_trip(self, nside: int, backend: str) -> None:
        self.plan.forward(self.plan.inverse(self.flm))

    def track_plan_bytes(self, nside: int, backend: str) -> int:
        self.plan.forward(self.plan.inverse(self.flm))
        return self.plan.nbytes

    track_plan_bytes.unit = "bytes"


class Accuracy:
    param_names = ("sampling", "L", "spin", "backend")
    params = (
        ["healpix"] if quick() else ["healpix", "mw", "mwss", "dh", "gl"],
        sized(64, 1024),
        [0, 2],
        BACKENDS,
    )
    unit, timeout = "relative error", 600

    def setup(self, sampling: str, L: int, spin: int, backend: str) -> None:
        array_module(backend)

    def track_round_trip(self, sampling: str, L: int, spin: int, backend: str) -> float:
        """HEALPix has nside L / 2 and 3 iterations."""
        plan = numbasht.Plan(L, spin, L // 2, sampling, backend)
        flm = numbasht.utils.signal_generator.generate_flm(np.random.default_rng(0), L, spin=spin)
        return float(np.linalg.norm(plan.forward(plan.inverse(flm), iter=3) - flm) / np.linalg.norm(flm))


class Peers:
    param_names = ("peer", "nside", "direction")
    params = (["ducc0"] if quick() else list(peers.PEERS), sized(64, 512, 2048), DIRECTIONS)
    timeout = 600

    def setup(self, peer: str, nside: int, direction: str) -> None:
        calls = peers.PEERS[peer](Case(2 * nside, nside)) if peer in peers.installed() else None
        if calls is None:
            raise NotImplementedError
        self.call = calls[direction]
        self.call()

    def time_transform(self, peer: str, nside: int, direction: str) -> None:
        self.call()
