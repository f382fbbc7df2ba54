"""Builds that take no compiler. Each one's code is the number of the process that made it."""

import os
import time
from pathlib import Path

from numbasht._compiler import elements
from numbasht._compiler.binding import Build, Kernel
from numbasht.kernels.sweeps import packing

COUNT = 4


def _pretend(kernel):
    """The parent waits for a worker to begin. `WORKER` says what that does next."""
    begun = Path(os.environ["BEGUN"])
    if os.getpid() == int(os.environ["PARENT"]):
        while os.environ["WORKER"] != "is absent" and not begun.exists():
            time.sleep(0.01)
    else:
        begun.touch()
        print("noise", flush=True)
        if os.environ["WORKER"] == "dies":
            os._exit(1)
        if os.environ["WORKER"] == "hangs":
            time.sleep(100)
    return b"%d" % os.getpid()


def build(number):
    return Build("cpu", ("pretended", number), Kernel(elements.each_on_cpu, (packing.pack,)), _pretend, ())


def rehearse(capability, single):
    return list(map(build, range(COUNT)))
