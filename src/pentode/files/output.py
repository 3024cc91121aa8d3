"""Files that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pentode.core.errors import ArgumentError


def require_writable(path: Path) -> None:
    """To fail before long work."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ArgumentError(f"cannot write {path}: it is not a plain file")
    if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise ArgumentError(f"cannot write {path}: its folder is missing or read-only")


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place, and its permissions, when the block ends well."""
    target = Path(os.path.realpath(path))  # a link stays a link
    partial = target.with_name(f".pentode-{secrets.token_hex(4)}.partial")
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
