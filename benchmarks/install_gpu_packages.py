"""Where there is an NVIDIA driver, add what the GPU's tests and benchmarks need to this environment."""

import subprocess
import sys
from importlib import metadata

from numbasht._devices.cuda import devices

if extra := devices.extra_for_driver():
    wanted = [line.split(";")[0] for line in metadata.requires("numbasht") if extra in line.partition(";")[2]]
    subprocess.check_call(
        [sys.executable, "-m", "pip", "install", "--quiet", *wanted, f"cupy-cuda{extra[2:]}x"]
    )
