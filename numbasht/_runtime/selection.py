"""Choose the device that a transform runs on, and its launch configuration.

A caller's `method` becomes a placement: "cpu", "cuda", "auto" for whichever is quicker, or "gpu" for a GPU at
any size if there is one. A device is then named by its ordinal, which is None for the CPU.
"""

from __future__ import annotations

import hashlib
import os
from typing import TYPE_CHECKING, Any

from numbasht._checks import choice
from numbasht._compiler import supply
from numbasht._devices.base import Backend
from numbasht._devices.cpu import backend as cpu
from numbasht._devices.cpu.backend import CpuConfig
from numbasht._devices.cuda import devices
from numbasht._devices.cuda.backend import CudaBackend, limits_of
from numbasht._geometry.problem import Problem
from numbasht._memo import memoised
from numbasht._planner import CudaConfig, Sizes, check_config, configure
from numbasht._runtime import tuning

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device

Config = CudaConfig | CpuConfig

# Each method has a placement. Those after the first three are s2fft's names for its back ends.
_METHODS = {
    "auto": "auto",
    "cpu": "cpu",
    "cuda": "cuda",
    "numpy": "cpu",
    "jax": "auto",
    "jax_cuda": "gpu",
    "jax_ssht": "auto",
    "jax_healpy": "auto",
    "torch": "auto",
}
METHODS = tuple(_METHODS)
PLACEMENTS = "auto", "cpu", "cuda", "gpu"
_named_configs: dict[str | None, Config] = {}  # Each field has few values, so there are few configs.


def placement_of(method: Any) -> str:
    """Return the placement for `method`. `NUMBASHT_METHOD` decides where the caller left the choice open."""
    placement = (type(method) is str and _METHODS.get(method)) or _METHODS[choice("method", method, METHODS)]
    if placement in ("auto", "gpu") and (replacement := os.environ.get("NUMBASHT_METHOD")):
        replaced = _METHODS[choice("NUMBASHT_METHOD", replacement, METHODS)]
        return placement if replaced == "auto" else replaced
    return placement


def _work_pays(work: int, single: bool) -> bool:
    """Return whether a GPU is quicker than the CPU for host arrays. `work` is L times their pixels.

    With an H100 and 16 cores, the copies outweigh the gain up to nside 128, L 256. We estimate that a card
    whose float64 is some times slower needs as many times more work.
    """
    multiples = work >> 26
    return multiples > 0 and (single or multiples >= devices.float64_slowdown())


def gpu_pays(problem: Problem, maps: int) -> bool:
    """Return whether a GPU is quicker than the CPU for this many maps in host arrays."""
    return _work_pays(problem.L * problem.pixel_work * maps, problem.single)


def takes_gpu(L: int, pixels: int) -> bool:
    """Return whether `method="auto"` would move a transform of that size from the host to a GPU."""
    placement = placement_of("auto")
    if placement == "auto" and not _work_pays(L * pixels, single=False):
        return False
    return choose_ordinal(placement, None) is not None


def choose_ordinal(placement: str, device: int | None) -> int | None:
    """Return the GPU that a placement takes, or None for the CPU."""
    if placement == "cpu":
        if device is not None:
            raise ValueError(f"device must be None with method 'cpu'; got {device}")
        return None
    if placement == "cuda" or device is not None:
        return devices.open_device(device).ordinal
    usable = devices.usable_device()
    return None if usable is None else usable.ordinal


def sizes_of(problem: Problem, batch: int) -> Sizes:
    ring_pairs = (len(problem.grid.rings) + 1) // 2
    return Sizes(problem.L, problem.mmax + 1, ring_pairs, batch * problem.signs, problem.single)


def planned_config(problem: Problem, device: Device, batch: int) -> CudaConfig:
    return configure(sizes_of(problem, batch), limits_of(device))


@memoised(256)
def default_config(problem: Problem, ordinal: int | None, batch: int) -> Config:
    """Return the winner of an earlier tuning of this very problem and batch, or else the planner's choice."""
    if ordinal is None:
        return cpu.default_config()
    device = devices.open_device(ordinal)
    return tuning.remembered(problem, device, batch) or planned_config(problem, device, batch)


def tuned_config(problem: Problem, ordinal: int | None, batch: int) -> Config:
    """Return the fastest configuration, tuning now if that was never done. A CPU has nothing to tune."""
    if ordinal is None:
        return cpu.default_config()
    device = devices.open_device(ordinal)
    if (config := tuning.remembered(problem, device, batch)) is None:
        config = tuning.tune(problem, device, batch, planned_config(problem, device, batch))[0]
        default_config.cache_clear()
    return config


def name_of(config: Config) -> str:
    """Return a name by which this process can find `config` again.

    Saved calls hold only the name, as a config's fields may change in any release, and suit only one card.
    """
    name = hashlib.sha256(repr(config).encode()).hexdigest()[:12]
    _named_configs[name] = config
    return name


config_named = _named_configs.get


def make_backend(ordinal: int | None, config: Any, single: bool = False) -> Backend:
    """Return a new backend, after checking that `config`, which may be a user's, suits the device."""
    if not isinstance(config, CpuConfig | CudaConfig):
        raise TypeError(f"config must be another plan's config; got {config!r}")
    if isinstance(config, CpuConfig) != (ordinal is None):
        raise ValueError(
            f"config must come from a plan on the {'CPU' if ordinal is None else 'GPU'}; got {config}"
        )
    supply.expect(single)
    if isinstance(config, CpuConfig):
        cpu.check_config(config)
        return cpu.CpuBackend(config, single)
    device = devices.open_device(ordinal)
    check_config(config, limits_of(device))
    return CudaBackend(device, config, single)
