"""Finds out, on first use, whether a GPU can be used, and if not, why."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING

from numbasht._checks import warn
from numbasht._threads import new_lock

if TYPE_CHECKING:
    from numbasht.kernels.cuda.driver import Device

LOWEST_CAPABILITY = (7, 5)
_FORKED = (
    "this process was forked after CUDA started, and CUDA does not survive a fork; start processes with "
    "multiprocessing.get_context('spawn')"
)
_NO_GPU = "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES"
# The first is how the driver answers a child of a process in which another library had started it.
_REASONS = {"NOT_INITIALIZED": _FORKED, "NO_DEVICE": _NO_GPU}

_lock = new_lock()
_devices: dict[int, Device] = {}
_started = False
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = _started
    _obstacle.cache_clear()


def _load_driver() -> ctypes.CDLL | None:
    """Loading the library starts nothing."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _driver_major(library: ctypes.CDLL) -> int:
    version = ctypes.c_int(0)
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def extra_for_driver() -> str | None:
    """The extra that suits this machine's NVIDIA driver, or None if it has no driver for CUDA 12 or later."""
    library = _load_driver()
    major = 0 if library is None else _driver_major(library)
    return None if major < 12 else f"cu{min(major, 13)}"


def _install_command(extra: str) -> str:
    return f"run `pip install '.[{extra}]'` in a clone of numbasht"


def _missing_extra(extra: str) -> str | None:
    advice = _install_command(extra)
    try:
        metadata.version("numba-cuda")
        toolkit = int(metadata.version("cuda-bindings").split(".")[0])
    except metadata.PackageNotFoundError:
        return f"there is an NVIDIA driver, but numbasht's CUDA extra is not installed; {advice}"
    if toolkit > int(extra[2:]):
        return f"the installed CUDA {toolkit} packages are too new for this driver; {advice}"
    return None


@cache
def _obstacle() -> tuple[str | None, bool]:
    """Why no GPU can be used, and whether installing something would help."""
    global _started
    if _forked:
        return _FORKED, False
    if (extra := extra_for_driver()) is None:
        return "no NVIDIA driver for CUDA 12 or later was found", False
    if reason := _missing_extra(extra):
        return reason, True
    try:
        from numbasht.kernels.cuda import driver
    except ImportError as error:
        return f"numbasht's CUDA extra does not load ({error}); {_install_command(extra)}", True
    _started = True  # already, as another thread may fork while the driver starts
    try:
        reason = None if driver.device_count() else _NO_GPU
    except (RuntimeError, MemoryError) as error:
        reason = next((known for code, known in _REASONS.items() if code in str(error)), str(error))
    _started = reason is None
    return reason, False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def why_not() -> str | None:
    """None if CUDA works. This starts the driver, but makes no context."""
    return _obstacle()[0]


@cache
def _warn_once(reason: str) -> None:
    warn(f"numbasht is using the CPU: {reason}")


def open_device(ordinal: int | None) -> Device:
    """That GPU, or the thread's current one; or a RuntimeError that says why not."""
    if reason := why_not():
        raise RuntimeError(f"numbasht cannot use a GPU: {reason}")
    if ordinal in _devices:
        return _devices[ordinal]
    from numbasht.kernels.cuda import driver

    ordinal = driver.current_ordinal() if ordinal is None else ordinal
    with _lock:
        if ordinal not in _devices:
            if ordinal >= (count := driver.device_count()):
                raise ValueError(f"device must be less than {count}, the number of GPUs; got {ordinal}")
            if (capability := driver.capability_of(ordinal)) < LOWEST_CAPABILITY:
                found, needed = ("{}.{}".format(*each) for each in (capability, LOWEST_CAPABILITY))
                raise RuntimeError(f"GPU {ordinal} has compute capability {found}; numbasht needs {needed}")
            _devices[ordinal] = driver.Device(ordinal)
    return _devices[ordinal]


def usable_device() -> Device | None:
    """The thread's current GPU if it can be used. If only the extra is missing, this warns once."""
    reason, curable = _obstacle()
    if reason:
        if curable:
            _warn_once(reason)
        return None
    try:
        return open_device(None)
    except (RuntimeError, MemoryError) as error:
        _warn_once(str(error))
        return None


def ordinal_of(address: int) -> int:
    from numbasht.kernels.cuda import driver

    return driver.ordinal_of(address)


def check_not_forked() -> None:
    """For plans that a child inherited."""
    if _forked:
        raise RuntimeError(f"numbasht cannot use a GPU: {_FORKED}")
