"""The machine that a benchmark ran on, in words."""

from __future__ import annotations

import platform
import re
from pathlib import Path

from numbasht import _threads
from numbasht._devices.cuda import devices


def gpu_name() -> str | None:
    return None if devices.why_not() else devices.open_device(None).name


def description() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (?!unknown)(.+)", info.read_text()) if info.exists() else None
    cpu, threads = model[1] if model else f"an {platform.machine()} CPU", _threads.num_threads()
    return f"{gpu_name() or 'no GPU'}, and {threads} thread{'s' * (threads > 1)} of {cpu}"
