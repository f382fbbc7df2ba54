"""Worker processes that compile for this one. Numba's front end holds the GIL, so threads cannot.

They are plain subprocesses. `multiprocessing` would run the user's script again, or fork beside threads,
and a daemonic process may not use it at all.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numbasht import _threads
from numbasht._host_limits import free_host_bytes

_MOST_WORKERS = 11  # with more, the largest kernel alone sets the time
_WORKER_BYTES = 512 << 20
# A worker lives for seconds, so it collects no garbage.
_PROGRAM = f"""
import gc, sys
gc.disable()
sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve()
"""


def affordable() -> int:
    """Return how many workers may run beside this process."""
    return min(_threads.num_threads() - 1, _MOST_WORKERS, free_host_bytes() // _WORKER_BYTES - 1)


def serve() -> None:
    """Answer the parent's calls. This ends with an error when the parent closes the pipes, or dies."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = function(*arguments)
        except Exception as error:
            reply = RuntimeError(f"{type(error).__name__}: {error}")
        pickle.dump(reply, replies)
        replies.flush()


class Worker:
    def __init__(self) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this application has no Python interpreter to start")
        path = [*(entry for entry in sys.path if isinstance(entry, str)), str(Path(__file__).parents[2])]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(pickle.dumps((function, arguments)))
        self._process.stdin.flush()
        if isinstance(reply := pickle.load(self._process.stdout), Exception):
            raise reply
        return reply

    def kill(self) -> None:
        """End the process. Any thread may call this, and a call that is under way then fails."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        with suppress(OSError), self._process:
            pass
