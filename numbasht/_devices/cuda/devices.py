"""Find out, on first use, whether a GPU can be used, and if not, why not.

`driver.py` is imported only once its packages are known to be there, so that the CPU path loads no CUDA.
"""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING

from numbasht._checks import warn
from numbasht._compiler import cuda as compiler
from numbasht._compiler import supply
from numbasht._threads import new_lock

if TYPE_CHECKING:
    from numbasht._devices.cuda.driver import Device

LOWEST_CAPABILITY = (7, 5)
_FORKED = (
    "this process was forked after CUDA started, and CUDA does not survive a fork; start processes with "
    "multiprocessing.get_context('spawn')"
)
_REFUSAL = "numbasht cannot use a GPU: "
_NO_GPU = "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES"
# The driver says NOT_INITIALIZED in a forked child if another library had started it in the parent.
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
    """Load the driver's library, which does not start CUDA. Return None if there is none."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _driver_major(library: ctypes.CDLL) -> int:
    version = ctypes.c_int(0)
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def extra_for_driver() -> str | None:
    """Return the extra that suits this machine's NVIDIA driver, or None without one for CUDA 12 or later."""
    library = _load_driver()
    major = 0 if library is None else _driver_major(library)
    return None if major < 12 else f"cu{min(major, 13)}"


def _install_command(extra: str) -> str:
    return f"run `pip install '.[{extra}]'` in a clone of numbasht"


def _too_new(toolkit: int, extra: str) -> str:
    # pip would leave CUDA 13's linker beside the older one, and it would still be the one that is loaded.
    return (
        f"the installed CUDA {toolkit} packages are too new for this driver; "
        f"run `pip uninstall nvidia-nvjitlink`, then {_install_command(extra)} "
        f"(a PyTorch for CUDA {toolkit} must be replaced too)"
    )


def _missing_extra(extra: str) -> str | None:
    advice = _install_command(extra)
    try:
        compiler.require_nvvm()
        toolkit = int(metadata.version("cuda-bindings").split(".")[0])
    except ImportError:  # That includes a package that `metadata` does not find.
        return f"there is an NVIDIA driver, but numbasht's CUDA extra is not installed; {advice}"
    return _too_new(toolkit, extra) if toolkit > int(extra[2:]) else None


@cache
def _fault(ordinal: int) -> str | None:
    """Return why no kernel can be built for a GPU that the driver shows, or None if one can."""
    from numbasht._devices.cuda import driver

    if (capability := driver.capability_of(ordinal)) < LOWEST_CAPABILITY:
        found, needed = ("{}.{}".format(*version) for version in (capability, LOWEST_CAPABILITY))
        return f"GPU {ordinal} has compute capability {found}; numbasht needs {needed}"
    extra = extra_for_driver()
    assert extra is not None
    try:
        toolkit = supply.driver_needed(capability)
    except Exception as error:  # Packages that do not fit together can fail in any way.
        cure = _install_command(extra)
        if isinstance(error, compiler.LinkError):
            suffix = "-cu12" if compiler.linker_major() == 12 else ""
            cure = f"run `pip install --upgrade nvidia-nvjitlink{suffix}`"
        return f"no kernel can be built for GPU {ordinal}; {cure}. The cause: {type(error).__name__}: {error}"
    return _too_new(toolkit, extra) if toolkit > driver.driver_version()[0] else None


@cache
def _obstacle() -> tuple[str | None, bool]:
    """Return why no GPU can be used, or None if one can, and whether that is worth a warning."""
    global _started
    if _forked:
        return _FORKED, False
    if (extra := extra_for_driver()) is None:
        return "no NVIDIA driver for CUDA 12 or later was found", False
    if reason := _missing_extra(extra):
        return reason, True
    try:
        from numbasht._devices.cuda import driver
    except ImportError as error:
        return f"numbasht's CUDA extra does not load ({error}); {_install_command(extra)}", True
    _started = True  # This comes first, since another thread may fork while the driver starts.
    try:
        count = driver.device_count()
    except (RuntimeError, MemoryError) as error:
        _started = False
        return next((known for code, known in _REASONS.items() if code in str(error)), str(error)), False
    if not count:
        _started = False
        return _NO_GPU, False
    return (_fault(0), True) if all(map(_fault, range(count))) else (None, False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def why_not(ordinal: int | None = None) -> str | None:
    """Return why that GPU cannot be used, or None if it can. With no `ordinal`, any GPU will do.

    This starts the driver, but makes no context.
    """
    return _obstacle()[0] or (None if ordinal is None else _fault(ordinal))


def float64_slowdown() -> int:
    """Return the float64 slowdown of the thread's current GPU, or 1 without one. This makes no context."""
    if why_not():
        return 1
    from numbasht._devices.cuda import driver

    try:
        return driver.float64_slowdown_of(driver.current_ordinal())
    except RuntimeError:  # Opening the GPU will say what is wrong.
        return 1


@cache
def _warn_once(reason: str) -> None:
    warn(f"numbasht is using the CPU: {reason}")


def _refuse(reason: str | None) -> None:
    if reason:
        raise RuntimeError(_REFUSAL + reason)


def require_gpu() -> None:
    if reason := _obstacle()[0]:
        _refuse(reason)


def open_device(ordinal: int | None) -> Device:
    """Return that GPU, or with None the thread's current one. A RuntimeError says why it cannot be used."""
    require_gpu()
    if ordinal in _devices:
        return _devices[ordinal]
    from numbasht._devices.cuda import driver

    ordinal = driver.current_ordinal() if ordinal is None else ordinal
    with _lock:
        if ordinal not in _devices:
            if ordinal >= (count := driver.device_count()):
                raise ValueError(f"device must be less than {count}, the number of GPUs; got {ordinal}")
            _refuse(_fault(ordinal))
            _devices[ordinal] = driver.Device(ordinal, supply.obtain)
    return _devices[ordinal]


def usable_device() -> Device | None:
    """Return the thread's current GPU, or None. Warn once if there is a GPU that cannot be used."""
    reason, worth_warning = _obstacle()
    if reason:
        if worth_warning:
            _warn_once(reason)
        return None
    try:
        return open_device(None)
    except (RuntimeError, MemoryError) as error:
        _warn_once(str(error).removeprefix(_REFUSAL))
        return None


def ordinal_of(address: int) -> int:
    """Return the GPU that holds this address."""
    require_gpu()
    from numbasht._devices.cuda import driver

    return driver.ordinal_of(address)


def check_not_forked() -> None:
    """Refuse to use a GPU plan that a forked child has inherited."""
    if _forked:
        raise RuntimeError(_REFUSAL + _FORKED)
