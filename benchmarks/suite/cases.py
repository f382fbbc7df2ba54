"""A transform to time, with its input, through the public call that a user would make."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import numbasht


def array_module(backend: str) -> Any:
    """NumPy or CuPy. NotImplementedError is how asv is told to skip."""
    if backend == "cpu":
        return np
    try:
        import cupy

        numbasht.Plan(1, method="cuda")
    except (ImportError, RuntimeError) as error:
        raise NotImplementedError(f"no GPU: {error}") from None
    return cupy


def synchronised(call: Callable[[], Any], backend: str) -> Callable[[], Any]:
    if backend == "cpu":
        return call
    wait = array_module(backend).cuda.runtime.deviceSynchronize

    def both() -> Any:
        result = call()
        wait()
        return result

    return both


def quick() -> bool:
    """Whether to keep to the smallest sizes and the CPU, as CI does."""
    return bool(os.environ.get("NUMBASHT_QUICK_BENCHMARKS"))


def median_seconds(call: Callable[[], Any], budget: float = 0.25, fewest: int = 5) -> float:
    """Of warm calls, repeated for about `budget` seconds."""
    times: list[float] = []
    call()
    while len(times) < fewest or (sum(times) < budget and len(times) < 1000):
        begin = time.perf_counter()
        call()
        times.append(time.perf_counter() - begin)
    return statistics.median(times)


@dataclass(frozen=True)
class Case:
    """Maps are real unless they have spin. A `packed` case uses a Plan, and the others the functions."""

    L: int
    nside: int | None = None
    sampling: str = "healpix"
    spin: int = 0
    iter: int = 0
    batch: int = 1
    shape: tuple[int, int] | None = None
    packed: bool = False
    single: bool = False
    on_host: bool = False  # NumPy arrays, even for a GPU

    def __str__(self) -> str:
        grid = f"nside {self.nside}" if self.nside else self.sampling.upper()
        notes = {
            f"{self.batch} maps": self.batch > 1,
            "float32": self.single,
            "{} × {}".format(*self.shape) if self.shape else grid: True,
            f"L {self.L}": True,
            f"spin {self.spin}": self.spin,
            f"iter {self.iter}": self.iter,
            "NumPy in and out": self.on_host,
        }
        return ", ".join(note for note, wanted in notes.items() if wanted)

    @property
    def arguments(self) -> dict[str, Any]:
        common = {"L": self.L, "spin": self.spin, "nside": self.nside, "sampling": self.sampling}
        layout = {"layout": "packed", "shape": self.shape} if self.packed else {}
        return common | {"reality": self.spin == 0} | layout

    def coefficients(self, xp: Any = np) -> Any:
        """Unit Gaussians in every entry, the ignored ones too."""
        if self.packed:
            shape = (*([2] if self.spin else []), self.L * (self.L + 1) // 2)
        else:
            shape = (self.L, 2 * self.L - 1)
        shape = (self.batch, *shape) if self.batch > 1 else shape
        flm = xp.random.default_rng(0).standard_normal((*shape[:-1], 2 * shape[-1])).view(complex)
        return flm.astype(np.complex64) if self.single else flm

    def calls(self, backend: str) -> dict[str, Callable[[], Any]]:
        """The inverse and the forward transform. Each returns once its result is complete."""
        xp = array_module(backend)
        if self.packed:
            plan = numbasht.Plan(**self.arguments, method=backend, batch=self.batch)
            inverse, forward = plan.inverse, plan.forward
        else:
            options = self.arguments | {"method": backend}
            inverse, forward = partial(numbasht.inverse, **options), partial(numbasht.forward, **options)
        flm = self.coefficients(np if self.on_host else xp)
        calls = {"inverse": partial(inverse, flm), "forward": partial(forward, inverse(flm), iter=self.iter)}
        return {name: synchronised(call, backend) for name, call in calls.items()}


GPU_CASES = [
    Case(4096, 2048),
    Case(4096, 2048, spin=2),
    Case(4096, 2048, iter=3),
    Case(6144, 2048),
    Case(8192, 4096),
    Case(1024, 512),
    Case(128, 64),
    Case(128, 64, iter=3),
    Case(512, 256, batch=64),
    Case(2048, sampling="mw"),
    Case(256, sampling="mw"),
    Case(720, sampling="cc", shape=(721, 1440), batch=64, packed=True, single=True),
    Case(4096, 2048, packed=True, on_host=True),
]
CPU_CASES = [Case(2 * nside, nside, spin=spin) for nside in (512, 1024) for spin in (0, 2)] + [Case(128, 64)]
