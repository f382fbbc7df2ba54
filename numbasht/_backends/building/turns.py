"""Processes that share a cache take turns to make what they all lack, so that only the first does the work.

The turn is a file that its holder keeps touching. Clusters' file systems often have no locks, and a lock
would stay with a holder that is suspended. Whatever goes wrong, the work is only done twice.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from numbasht.kernels import disk_cache

_PULSE, _SILENCE = 0.5, 4.0  # seconds between touches, and without one until the holder counts as gone
_POLL, _LONGEST_WAIT = 0.05, 120.0


class Turn:
    def __init__(self, device: str, key: tuple[object, ...]) -> None:
        name = hashlib.sha256(repr((disk_cache.name_of(device, key), key)).encode()).hexdigest()[:40]
        folder = disk_cache.folder()
        self._path = None if folder is None else folder / f"numbasht-{name}.part"
        self._held, self._over = False, threading.Event()

    def _pulse(self, path: Path) -> None:
        while not self._over.wait(_PULSE):
            with suppress(OSError):
                os.utime(path)

    def take_if_free(self) -> bool:
        """Where the folder cannot be written, it is always everyone's turn."""
        if (path := self._path) is None:
            return True
        with suppress(OSError, RuntimeError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                return not os.access(path.parent, os.W_OK)
            self._held = True
            threading.Thread(target=self._pulse, args=(path,), name="numbasht", daemon=True).start()
        return True

    def take(self) -> None:
        """Clocks may differ between machines, so this looks for a change in the file's time, not its age."""
        seen, begin = None, time.monotonic()
        changed = begin
        while not self.take_if_free() and self._path and time.monotonic() - begin < _LONGEST_WAIT:
            with suppress(OSError):
                if (touched := self._path.stat().st_mtime_ns) != seen:
                    seen, changed = touched, time.monotonic()
                elif time.monotonic() - changed > _SILENCE:
                    self._path.unlink()
            time.sleep(_POLL)

    def end(self) -> None:
        self._over.set()
        held, self._held = self._held, False
        if held and self._path:
            with suppress(OSError):
                self._path.unlink()
