"""Ask the system how much memory this process may take, and what its control groups allow."""

from __future__ import annotations

import ctypes
import math
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_ROOT = Path("/")


def _control_groups(controller: str) -> list[Path]:
    """Return the folders of this process's control groups for "cpu" or "memory", in cgroup v1 and v2.

    A container or a Slurm job is limited by its own group, and by each one above it.
    """
    folders = []
    with suppress(OSError, ValueError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # Version 2 names no controller.
                mount = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(path.lstrip("/"))
                folders += [mount / level for level in (group, *group.parents)]
    return folders


@cache
def cpu_quota() -> int | None:
    """Return the CPUs' worth of time that the control groups allow, rounded up, or None for no limit."""
    quotas = []
    for folder in _control_groups("cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # With no limit, version 2 says "max" and version 1 says -1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def free_host_bytes() -> int:
    """Return how much can be allocated without swapping, as far as the system says."""
    bounds: list[int] = [psutil.virtual_memory().available]
    for folder in _control_groups("memory"):
        for limit_file, in_use in ("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"):
            with suppress(OSError, ValueError, KeyError):
                limit = int((folder / limit_file).read_text())
                figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                bounds.append(limit - int(figures[in_use]))
    return max(0, min(bounds))


def trim_heap() -> None:
    """Hand freed memory back to the system. glibc keeps whatever lies below a block that is still in use."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
