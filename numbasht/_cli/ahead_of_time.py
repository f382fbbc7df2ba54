"""The command `numbasht compile`, which fills the disk cache, also for GPUs that this machine lacks."""

from __future__ import annotations

import re
import tempfile
import time
from collections.abc import Sequence
from functools import partial

from numbasht import _threads
from numbasht._cli import rehearsal
from numbasht._compiler import cuda as compiler
from numbasht._compiler import disk_cache, workers
from numbasht._compiler.batch import BuildBatch, Capability, store, stored
from numbasht._compiler.binding import Build
from numbasht._compiler.claims import Claim
from numbasht._devices.cuda import devices
from numbasht._runtime import selection


def _capability(target: str) -> Capability:
    if target == "cpu":
        return None
    if (parts := re.fullmatch(r"(\d+)\.(\d)", target)) is None:
        raise ValueError(f"a target must be cpu or a compute capability, such as 9.0; got {target!r}")
    if (capability := (int(parts[1]), int(parts[2]))) < devices.LOWEST_CAPABILITY:
        raise ValueError(
            "numbasht needs compute capability {}.{}; got {}".format(*devices.LOWEST_CAPABILITY, target)
        )
    return capability


def _present() -> list[Capability]:
    if selection.placement_of("auto") == "cpu" or devices.why_not():
        return [None]
    from numbasht._devices.cuda import driver

    usable = (ordinal for ordinal in range(driver.device_count()) if not devices.why_not(ordinal))
    return [*map(driver.capability_of, usable), None]


def _ensure(build: Build) -> None:
    """Compile a build unless it is stored. A failure shows here, where a batch would hide it."""
    if stored(build) is None:
        try:
            store(build, build.run())
        except ImportError as error:
            raise RuntimeError(f"compiling for a GPU needs the cu12 or cu13 extra: {error}") from error
    if disk_cache.read(build.device, build.key) is None:
        raise RuntimeError(f"cannot write to {disk_cache.folder()}; set NUMBASHT_CACHE_DIR")


def _fill(capability: Capability, single: bool) -> int:
    if capability:
        _ensure(compiler.trial_build(capability))
    claim = Claim("cuda" if capability else "cpu", ("everything", capability))
    batch = BuildBatch(capability, partial(rehearsal.all_builds, single=single), claim)
    try:
        claim.take()
        batch.start(workers.affordable())
        batch.finish(None)
    finally:
        batch.stop()
    if not batch.builds:
        raise RuntimeError(f"the process that lists the kernels failed: {batch.failure!r}")
    for build in batch.builds:
        _ensure(build)
    return len(batch.builds)


def fill_cache(targets: Sequence[str], single: bool) -> None:
    capabilities = list(map(_capability, targets))
    if (folder := disk_cache.folder()) is None:
        raise RuntimeError("there is no home folder for the cache; set NUMBASHT_CACHE_DIR")
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)  # an image may be run by another user
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise RuntimeError(f"cannot write to {folder}: {error.strerror}; set NUMBASHT_CACHE_DIR") from error
    with _threads.limited_threads(1):  # or trying a GPU would start workers of its own
        capabilities = capabilities or _present()
    for capability in dict.fromkeys(capabilities):
        begin = time.perf_counter()
        count = _fill(capability, single)
        name = "Compute capability {}.{}".format(*capability) if capability else "CPU"
        print(
            f"{name}: {count} kernels are in {folder}, after {time.perf_counter() - begin:.1f} s", flush=True
        )
