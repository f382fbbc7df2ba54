"""Processes that share a cache claim the work that they all need, so that only the first one does it.

A claim is a file that its holder keeps touching. Clusters' file systems often have no locks, and a lock
would stay with a holder that is suspended. Whatever goes wrong, the work is only done twice.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from numbasht._compiler import disk_cache

_PULSE = 0.5  # seconds between touches
_SILENCE = 4.0  # seconds without a touch, after which the holder counts as gone
_POLL = 0.05
_LONGEST_WAIT = 120.0


class Claim:
    def __init__(self, device: str, key: tuple[object, ...]) -> None:
        name = hashlib.sha256(repr((disk_cache.name_of(device, key), key)).encode()).hexdigest()[:40]
        folder = disk_cache.folder()
        self._path = None if folder is None else folder / f"numbasht-{name}.part"
        self._held = False
        self._over = threading.Event()

    def _pulse(self, path: Path) -> None:
        while not self._over.wait(_PULSE):
            with suppress(OSError):
                os.utime(path)

    def take_if_free(self) -> bool:
        """Return whether the work is now this process's. Where no file can be written, it always is."""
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
        """Wait until the claim is free, or its holder has gone silent, and take it.

        Clocks may differ between machines, so this looks for a change in the file's time, not at its age.
        """
        seen = None
        begin = changed = time.monotonic()
        while not self.take_if_free() and self._path and time.monotonic() - begin < _LONGEST_WAIT:
            with suppress(OSError):
                if (touched := self._path.stat().st_mtime_ns) != seen:
                    seen = touched
                    changed = time.monotonic()
                elif time.monotonic() - changed > _SILENCE:
                    self._path.unlink()
            time.sleep(_POLL)

    def release(self) -> None:
        self._over.set()
        held, self._held = self._held, False
        if held and self._path:
            with suppress(OSError):
                self._path.unlink()
