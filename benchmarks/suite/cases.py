"""A transform to time, with its input, through the public call that a user would make."""

from __future__ import annotations

import importlib
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import numbasht


def imported(module: str) -> Any:
    """Return the module, or tell asv to skip if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NotImplementedError(str(error)) from None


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
    """Maps are real unless they have spin. A `packed` case uses a Plan with `out=`, and others functions."""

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
            "single precision": self.single,
            "{} {} × {}".format(grid, *self.shape) if self.shape else grid: True,
            f"L {self.L}": True,
            f"spin {self.spin}": self.spin,
            f"iter {self.iter}": self.iter,
            "packed": self.packed,
            "NumPy in and out": self.on_host,
        }
        return ", ".join(note for note, wanted in notes.items() if wanted)

    @property
    def arguments(self) -> dict[str, Any]:
        common = {"L": self.L, "spin": self.spin, "nside": self.nside, "sampling": self.sampling}
        layout = {"layout": "packed", "shape": self.shape} if self.packed else {}
        return (
            common | {"reality": self.spin == 0, "precision": "single" if self.single else "double"} | layout
        )

    def coefficients(self, xp: Any = np) -> Any:
        """Unit Gaussians in every entry, the ignored ones too."""
        if self.packed:
            shape = (*([2] if self.spin else []), self.L * (self.L + 1) // 2)
        else:
            shape = (self.L, 2 * self.L - 1)
        shape = (self.batch, *shape) if self.batch > 1 else shape
        flm = xp.random.default_rng(0).standard_normal((*shape[:-1], 2 * shape[-1])).view(complex)
        return flm.astype(np.complex64) if self.single else flm

    def calls(self, backend: str, config: Any = None) -> dict[str, Callable[[], Any]]:
        """The inverse and the forward transform. Each returns once its result is complete."""
        xp = array_module(backend)
        if self.packed:
            plan = numbasht.Plan(**self.arguments, method=backend, batch=self.batch, config=config)
            inverse, forward = plan.inverse, plan.forward
        else:
            options = self.arguments | {"method": backend}
            inverse, forward = partial(numbasht.inverse, **options), partial(numbasht.forward, **options)
        flm = self.coefficients(np if self.on_host else xp)
        calls = {"inverse": partial(inverse, flm), "forward": partial(forward, inverse(flm), iter=self.iter)}
        if self.packed:
            calls = {name: partial(call, out=call()) for name, call in calls.items()}
        return {name: synchronised(call, backend) for name, call in calls.items()}


def gauss(L: int, **options: Any) -> Case:
    return Case(L, sampling="gl", shape=(L, 2 * L), packed=True, **options)


GPU_CASES = [
    Case(4096, 2048),
    Case(4096, 2048, packed=True),
    Case(4096, 2048, spin=2, packed=True),
    Case(4096, 2048, spin=100, packed=True),
    Case(4096, 2048, iter=3, packed=True),
    Case(4096, 2048, spin=2, iter=3, packed=True),
    Case(6144, 2048, packed=True),
    Case(8192, 4096, packed=True),
    Case(1024, 512, packed=True),
    Case(128, 64, packed=True),
    Case(128, 64, iter=3, packed=True),
    Case(512, 256, batch=64, packed=True),
    *(gauss(L) for L in (8192, 4096, 2048, 1024, 256)),
    gauss(720, batch=64),
    *(Case(L, sampling="mw", packed=True) for L in (4096, 2048, 256)),
    Case(720, sampling="cc", shape=(721, 1440), batch=64, packed=True),
    Case(4096, 2048, packed=True, single=True),
    gauss(4096, single=True),
    gauss(720, batch=64, single=True),
]
CPU_CASES = [
    *(Case(2 * nside, nside, spin=spin, packed=True) for nside in (512, 1024) for spin in (0, 2)),
    Case(128, 64, packed=True),
    Case(1024, 512, packed=True, single=True),
    *(gauss(L, spin=spin) for L, spin in ((400, 30), (512, 200), (512, 500))),
]
