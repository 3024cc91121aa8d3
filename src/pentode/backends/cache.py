"""Compiled kernels on disk.

An entry carries its own checksum and appears by atomic rename, so a damaged, read-only or contended cache costs at
most a recompile.
"""

import hashlib
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

log = logging.getLogger("pentode")

_DIGEST_BYTES = hashlib.sha256().digest_size

# Held while tracing, compiling or loading: the compilers keep global state. A fork waits for it, since the child
# would otherwise inherit a lock whose owner does not exist.
compiler_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=compiler_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


def cache_folder() -> Path:
    if chosen := os.environ.get("PENTODE_CACHE"):
        return Path(os.path.expanduser(chosen))
    user_caches = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(user_caches or os.path.expanduser("~/.cache"), "pentode")


def cached(name: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes that `build` makes. `key` holds whatever they depend on, apart from Pentode's own source."""
    identity = hashlib.sha256(_source_digest() + key.encode()).digest()
    path = cache_folder() / f"{name}-{identity.hex()[:32]}.bin"
    with suppress(OSError):
        entry = path.read_bytes()
        checksum, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if checksum == hashlib.sha256(identity + payload).digest():
            return payload
    _announce(path.parent)
    log.debug("compiling %s", name)
    payload = build()
    try:
        _publish(path, hashlib.sha256(identity + payload).digest() + payload)
    except OSError:
        _warn_unwritable(path.parent)
    return payload


def _publish(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


@cache
def _source_digest() -> bytes:
    """Covers every file that a kernel can be made from, so an edit never runs stale code."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for layer in ("core", "formula", "formats", "ir", "backends"):
        for path in sorted((package / layer).rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.digest()


@cache
def _announce(folder: Path) -> None:
    log.warning("Compiling kernels for this machine; later runs will find them in %s", folder)


@cache
def _warn_unwritable(folder: Path) -> None:
    log.warning("Cannot write to %s, so the next run will compile again: set PENTODE_CACHE to another folder", folder)
