"""How much more host memory this process may take."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")
# For control groups of version 2 and 1: the folder, the file with the limit, and the entry for memory in use.
_CONTROLLERS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def _room_in_control_groups() -> Iterator[int]:
    """A container or a Slurm job is limited by its own group, and by each one above it."""
    for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
        _, controller, own = line.split(":", 2)
        if controller in _CONTROLLERS:
            mount, limit, used = _CONTROLLERS[controller]
            group = Path(own.lstrip("/"))
            for folder in (_ROOT / "sys/fs/cgroup" / mount / each for each in (group, *group.parents)):
                with suppress(OSError, ValueError, KeyError):
                    figures = dict(
                        entry.split() for entry in (folder / "memory.stat").read_text().splitlines()
                    )
                    yield int((folder / limit).read_text()) - int(figures[used])


def free_host_bytes() -> int:
    """What can be allocated without swapping, as far as the system says."""
    found = []
    with suppress(OSError, ValueError, IndexError):
        found.append(1024 * int((_ROOT / "proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    with suppress(OSError, ValueError):
        found.extend(_room_in_control_groups())
    with suppress(OSError, ValueError, AttributeError):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return max(0, min(found, default=2**62))
