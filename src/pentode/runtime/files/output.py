"""Files that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pentode.core.errors import ArgumentError


def require_writable(path: Path, may_replace: bool = True) -> None:
    """To fail before long work."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ArgumentError(f"cannot write {path}: it is not a plain file")
    if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise ArgumentError(f"cannot write {path}: its folder is missing or read-only")
    if target.exists() and not may_replace:
        raise ArgumentError(f"{path} exists: give --overwrite to replace it")


@contextmanager
def locked(path: Path, *, waits: bool) -> Iterator[None]:
    """Holds a lock file, which the system frees however the process ends. Raises TimeoutError if it does not wait."""
    from filelock import FileLock  # it loads here, and not for --help

    with FileLock(path, blocking=waits):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes no open file, so there filelock does it afterwards
                path.unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place, and its permissions, when the block ends well."""
    target = Path(os.path.realpath(path))  # a link stays a link
    _remove_leftovers(target.parent)
    partial = target.with_name(f".pentode-{secrets.token_hex(4)}.partial")
    with locked(partial.with_suffix(".lock"), waits=True):
        try:
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _remove_leftovers(folder: Path) -> None:
    """Of writers that were killed. A live one holds its lock, and another user's files may not be ours to remove."""
    for path in list(folder.glob(f".pentode-{'[0-9a-f]' * 8}.*")):
        with suppress(OSError), locked(path.with_suffix(".lock"), waits=False):
            path.with_suffix(".partial").unlink()
