"""Get a kernel's machine code from the disk cache, or else have it compiled.

When the cache turns out to be cold, the kernels of a typical first notebook are all compiled side by side.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

from numbasht._compiler import cpu, cuda, notice, workers
from numbasht._compiler.batch import BuildBatch, Capability, store, stored
from numbasht._compiler.binding import Build, Kernel
from numbasht._compiler.claims import Claim

_list_first_builds: Callable[..., list[Build]]
_shows_a_cold_cache: Callable[[Kernel, bool], bool]

_batch: BuildBatch | None = None
_batch_purpose: tuple[Capability, bool] | None = None  # its device, and whether it is in single precision
_tried: set[tuple[Capability, bool] | None] = set()
_has_gpu = False
_expects_single = False


def on_cold_cache(
    list_builds: Callable[..., list[Build]], shows_a_cold_cache: Callable[[Kernel, bool], bool]
) -> None:
    """Say what to compile ahead, and when. The package calls this as it is imported.

    `list_builds(capability, single=...)` runs in a worker. `shows_a_cold_cache(kernel, beside_a_gpu)` says
    whether a cache that lacks this kernel is likely to lack them all.
    """
    global _list_first_builds, _shows_a_cold_cache
    _list_first_builds = list_builds
    _shows_a_cold_cache = shows_a_cold_cache


def expect(single: bool) -> None:
    """Note the coming transform's precision. Its first kernels fill tables in double, so do not show it."""
    global _expects_single
    _expects_single = single


def _forget_batch() -> None:
    global _batch
    _batch = None


@atexit.register
def _stop_batch() -> None:
    if _batch is not None:
        _batch.stop()
    _forget_batch()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_batch)


def _start_batch(build: Build, wait: bool) -> None:
    """Start the workers, once for each device and precision, unless another process does the work first."""
    global _batch, _batch_purpose
    purpose = build.capability, _expects_single
    under_way = _batch is not None and _batch_purpose == purpose
    if under_way or purpose in _tried or (count := workers.affordable()) < 1:
        return
    _stop_batch()
    claim = Claim(build.device, ("first builds", build.capability))
    _batch = BuildBatch(build.capability, partial(_list_first_builds, single=_expects_single), claim)
    _batch_purpose = purpose
    if wait:
        claim.take()
    if (wait or claim.take_if_free()) and stored(build) is None:
        _batch.start(count)
    else:
        _stop_batch()


def _compile_alone(build: Build) -> bytes:
    claim = Claim(build.device, build.key)
    try:
        claim.take()
        return stored(build) or store(build, build.run())
    finally:
        claim.release()


def obtain(build: Build) -> bytes:
    """Return the machine code of a build."""
    if (code := stored(build)) is not None:
        return code
    with global_compiler_lock, notice.waiting():
        try:
            if _shows_a_cold_cache(build.kernel, _has_gpu and build.capability is None):
                _start_batch(build, wait=True)
            if _batch is not None:
                _batch.finish(build)
                _tried.add(_batch_purpose)
        finally:
            _stop_batch()
        return stored(build) or _compile_alone(build)


def compiled(kernel: Kernel, args: Any) -> cpu.Compiled:
    """Return the C function of a CPU kernel, given an example of its arguments."""
    return cpu.compiled(kernel, args, obtain)


def driver_needed(capability: tuple[int, int]) -> int:
    """Return the major CUDA version of the machine code that this environment makes, or raise.

    This compiles a trial kernel. Most of that is loading the compiler, so workers load theirs meanwhile,
    and go on to the kernels of a first transform.
    """
    global _has_gpu
    if (version := stored(trial := cuda.trial_build(capability))) is None:
        with global_compiler_lock, notice.waiting():
            try:
                _start_batch(trial, wait=False)
                version = _compile_alone(trial)
            except BaseException:
                _stop_batch()
                raise
    _has_gpu = True
    return int(version)
