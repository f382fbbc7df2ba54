"""`show_config`, which reports versions and devices, and why a GPU is or is not in use."""

from __future__ import annotations

import os
import platform
from importlib import metadata

from numbasht import _threads
from numbasht._compiler import disk_cache
from numbasht._devices.cpu import backend as cpu
from numbasht._devices.cuda import devices
from numbasht._runtime import plans, selection
from numbasht._version import __version__

SLOW_FLOAT64 = 'This GPU is slow at float64. If 5 digits are enough, pass precision="single".'


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cache_folder() -> str:
    if (folder := disk_cache.folder()) is None:
        return "none; set NUMBASHT_CACHE_DIR"
    nearest = next((path for path in (folder, *folder.parents) if os.path.exists(path)), folder)
    writable = os.path.isdir(nearest) and os.access(nearest, os.W_OK)
    return str(folder) if writable else f"{folder} (not writable; set NUMBASHT_CACHE_DIR)"


@_threads.limited_threads(1)  # or trying a GPU would start workers on a transform's kernels
def _gpu_lines() -> list[tuple[str, str]]:
    if selection.placement_of("auto") == "cpu":
        return [("GPU", "not in use: NUMBASHT_METHOD asks for the CPU")]
    if reason := devices.why_not():
        return [("GPU", f"not in use: {reason}")]
    from numbasht._devices.cuda import driver

    lines = [("CUDA driver", "{}.{}".format(*driver.driver_version()))]
    for ordinal in range(driver.device_count()):
        text = "{}, compute capability {}.{}".format(driver.name_of(ordinal), *driver.capability_of(ordinal))
        if (slowdown := driver.float64_slowdown_of(ordinal)) > 1:
            text += f", float64 at 1/{2 * slowdown} of the rate of float32"
        reason = devices.why_not(ordinal)
        lines.append((f"GPU {ordinal}", f"{text}, not in use: {reason}" if reason else f"{text}, usable"))
        if slowdown > 1 and not reason:
            lines.append(("", SLOW_FLOAT64))
    return lines


def show_config() -> None:
    """Print versions, devices, and why a GPU is or is not in use.

    Examples
    --------
    >>> import numbasht
    >>> numbasht.show_config()  # doctest: +ELLIPSIS
    numbasht ...
    """
    packages = "numpy", "scipy", "numba", "cuda-bindings", "healpy", "jax", "torch"
    lines = [
        ("numbasht", __version__),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *((package, _version(package)) for package in packages),
        ("CPU", f"{_threads.num_threads()} threads, vectors of {cpu.default_config().vector_lanes} float64"),
        *_gpu_lines(),
        ("compile cache", _cache_folder()),
        ("cached plans", f"{plans.cached_bytes() / 1e6:.1f} MB"),
    ]
    for name, value in lines:
        print(f"{name:15}{value}")
