"""A kernel's machine code: from the disk cache, or else compiled. A cold cache gets the commonest at once."""

from __future__ import annotations

import atexit
import os
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

from numbasht._backends.building import notice, workers
from numbasht._backends.building.batch import Batch, Capability, Workload, store, stored
from numbasht._backends.building.turns import Turn
from numbasht.kernels.binding import Build, Kernel
from numbasht.kernels.cpu import compiler as cpu
from numbasht.kernels.cuda import compiler as cuda

# Every transform starts with kernels of these modules, so a cache that lacks one of them is cold.
_FIRST_MODULES = {"packing", "recurrence", "sweeps"}
# These usually come just before one. But beside a GPU, the CPU runs them without its transforms.
_EARLIER_MODULES = {"philox", "products"}

_batch: Batch | None = None
_tried: set[tuple[Capability, Workload]] = set()
_has_gpu = _expects_single = False


def expect(single: bool) -> None:
    """The coming transform's precision. Its first kernels do not show it, as they fill tables in double."""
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
    """Once for a device and precision, unless another process has done the work before this one's turn."""
    global _batch
    wanted = build.capability, ("notebook", _expects_single)
    under_way = _batch is not None and (_batch.capability, _batch.workload) == wanted
    if under_way or wanted in _tried or (count := workers.affordable()) < 1:
        return
    _stop_batch()
    turn = Turn(build.device, ("notebook", build.capability))
    _batch = Batch(*wanted, turn)
    if wait:
        turn.take()
    if (wait or turn.take_if_free()) and stored(build) is None:
        _batch.start(count)
    else:
        _stop_batch()


def _alone(build: Build) -> bytes:
    turn = Turn(build.device, build.key)
    try:
        turn.take()
        return stored(build) or store(build, build.run())
    finally:
        turn.end()


def _opens_a_transform(build: Build) -> bool:
    modules = {str(module).rpartition(".")[2] for module in build.kernel.identity[1:]}
    beside_a_gpu = _has_gpu and build.capability is None
    return bool(modules & (_FIRST_MODULES if beside_a_gpu else _FIRST_MODULES | _EARLIER_MODULES))


def obtain(build: Build) -> bytes:
    if (code := stored(build)) is not None:
        return code
    with global_compiler_lock, notice.waiting():
        try:
            if _opens_a_transform(build):
                _start_batch(build, wait=True)
            if _batch is not None:
                _batch.finish(build)
                _tried.add((_batch.capability, _batch.workload))
        finally:
            _stop_batch()
        return stored(build) or _alone(build)


def compiled(kernel: Kernel, args: Any) -> cpu.Compiled:
    return cpu.compiled(kernel, args, obtain)


def driver_needed(capability: tuple[int, int]) -> int:
    """The major CUDA version of the machine code that this environment makes. It raises if it makes none.

    Most of a trial is loading the compiler, so workers do that meanwhile, and go on to a transform's kernels.
    """
    global _has_gpu
    if (version := stored(trial := cuda.trial_build(capability))) is None:
        with global_compiler_lock, notice.waiting():
            try:
                _start_batch(trial, wait=False)
                version = _alone(trial)
            except BaseException:
                _stop_batch()
                raise
    _has_gpu = True
    return int(version)
