"""Keep compiled kernels on disk. Whatever goes wrong here, the kernel is simply compiled again."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# A kernel's functions and constants must all come from these files, which the architecture's test checks.
KERNEL_SOURCES = "_compiler/*.py", "kernels/**/*.py", "_devices/cpu/native.py", "_geometry/points.py"
_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = 32
MOST_BYTES = 128 << 20  # of kernels, beyond which those unused for longest go
_ABANDONED_SECONDS = 3600
# The folder may be one that the user keeps other files in.
_KERNEL_FILE = re.compile(r"(cpu|cuda)-[0-9a-f]{40}")
_PARTIAL_FILE = re.compile(r"numbasht-\w+\.part")


def folder() -> Path | None:
    if chosen := os.environ.get("NUMBASHT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    if parent := os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"):
        return Path(parent, "numbasht")
    try:
        return Path.home() / ".cache" / "numbasht"
    except RuntimeError:
        return None


def _source_digest() -> bytes | None:
    """Hash all the source that a kernel can include, so that editing any helper retires its callers."""
    try:
        paths = sorted(path for pattern in KERNEL_SOURCES for path in _PACKAGE.glob(pattern))
        sources = [path.read_bytes() for path in paths]
    except OSError:
        return None
    return hashlib.sha256(b"".join(sources)).digest() if sources else None


_imported_digest = _source_digest()


def name_of(device: str, key: tuple[object, ...]) -> str | None:
    """Return the file's name, or None in an install without source, which cannot tell its releases apart."""
    if _imported_digest is None:
        return None
    return f"{device}-{hashlib.sha256(_imported_digest + repr(key).encode()).hexdigest()[:40]}"


def read_file(name: str) -> bytes | None:
    """Return what `write_file` stored under `name`, or None if it is missing or damaged."""
    if (parent := folder()) is None:
        return None
    try:
        stored = (parent / name).read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(parent / name)  # marks it as in use
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(name.encode() + content).digest() == digest else None


def write_file(name: str, content: bytes) -> None:
    """Store `content` in one atomic step, so that other processes see all of it or none."""
    if (parent := folder()) is None:
        return
    with suppress(OSError):
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=parent, prefix="numbasht-", suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(hashlib.sha256(name.encode() + content).digest() + content)
            os.chmod(temporary, 0o644)  # the folder decides who may read
            os.replace(temporary, parent / name)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _prune(parent: Path) -> None:
    """Remove what killed writers left, and the kernels of old releases once there are too many."""
    kernels = []
    for path in parent.iterdir():
        with suppress(OSError):
            if _KERNEL_FILE.fullmatch(path.name):
                kernels.append(((status := path.stat()).st_mtime, status.st_size, path))
            elif (
                _PARTIAL_FILE.fullmatch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS
            ):
                path.unlink()
    total = 0
    for _, size, path in sorted(kernels, reverse=True):
        if (total := total + size) > MOST_BYTES:
            path.unlink(missing_ok=True)


def read(device: str, key: tuple[object, ...]) -> bytes | None:
    name = name_of(device, key)
    return None if name is None else read_file(name)


def write(device: str, key: tuple[object, ...], content: bytes) -> None:
    """Nothing is stored if the source is no longer what this process runs, as after an upgrade."""
    if (name := name_of(device, key)) and (parent := folder()) and _imported_digest == _source_digest():
        write_file(name, content)
        with suppress(OSError):
            _prune(parent)
