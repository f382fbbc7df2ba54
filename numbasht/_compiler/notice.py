"""Print one line for a person who is waiting for the compiler."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LINE = "numbasht: compiling kernels that are not in the compile cache yet; this takes a few seconds\n"

_patience = 1.0  # seconds of waiting that are left before it is shown, once in a process


def _watched() -> bool:
    """Return whether errors go to a terminal or to a notebook, and not to a log."""
    return type(sys.stderr).__module__.startswith("ipykernel.") or sys.stderr.isatty()


def _show() -> None:
    global _patience
    _patience = float("inf")
    with suppress(AttributeError, OSError, ValueError):  # there is no stream, or it is closed
        if _watched():
            sys.stderr.write(_LINE)
            sys.stderr.flush()


@contextmanager
def waiting() -> Iterator[None]:
    global _patience
    begin = time.monotonic()
    timer = threading.Timer(_patience, _show)
    if _patience < float("inf"):
        with suppress(RuntimeError):  # no thread starts at the system's limit or at exit
            timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _patience -= time.monotonic() - begin
