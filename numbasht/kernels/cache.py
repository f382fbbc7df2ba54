"""Compiled kernels on disk. Whatever goes wrong here, the kernel is simply compiled again."""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path | None:
    if chosen := os.environ.get("NUMBASHT_CACHE_DIR"):
        return Path(chosen)
    if parent := os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"):
        return Path(parent, "numbasht")
    try:
        return Path.home() / ".cache" / "numbasht"
    except RuntimeError:
        return None


@cache
def _source_digest(device: str) -> bytes:
    """Of all that a device's kernels can include, so that editing any helper retires its callers."""
    here = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted([*here.glob("*.py"), *(here / device).glob("*.py")]):
        digest.update(path.read_bytes())
    return digest.digest()


def _name(device: str, key: tuple[object, ...]) -> str:
    return f"{device}-{hashlib.sha256(_source_digest(device) + repr(key).encode()).hexdigest()[:40]}"


def read_file(name: str) -> bytes | None:
    """What `write_file` stored under `name`, or None if it is missing or damaged."""
    if (parent := folder()) is None:
        return None
    try:
        stored = (parent / name).read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(name.encode() + content).digest() == digest else None


def write_file(name: str, content: bytes) -> None:
    """Store `content` in one atomic step, so that other processes see all of it or none."""
    if (parent := folder()) is None:
        return
    with suppress(OSError):
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=parent, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(hashlib.sha256(name.encode() + content).digest() + content)
            os.replace(temporary, parent / name)
        finally:
            Path(temporary).unlink(missing_ok=True)


def read(device: str, key: tuple[object, ...]) -> bytes | None:
    return read_file(_name(device, key))


def write(device: str, key: tuple[object, ...], content: bytes) -> None:
    write_file(_name(device, key), content)
