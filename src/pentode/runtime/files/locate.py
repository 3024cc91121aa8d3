"""From the name that a user gives to a folder, on this machine or on the hub, and perhaps one file in it."""

import os
import posixpath
import re
from pathlib import Path
from typing import NamedTuple

from pentode.core.errors import ArgumentError, ArgumentTypeError, ModelNotFoundError
from pentode.runtime.files.source import Folder, Source
from pentode.runtime.files.tensors import WEIGHT_SUFFIXES

Name = str | os.PathLike[str]

FILE_SUFFIXES = *WEIGHT_SUFFIXES, ".json", ".model", ".spm"
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(/(?P<path>.*))?", re.ASCII)
_REVISION = re.compile(r"\w[^\s\\]*")


class Location(NamedTuple):
    folder: Source
    file: Path | None = None
    commit: str | None = None


def locate(name: Name, revision: str | None = None) -> Location:
    """A path wins over a hub id. A file on the hub is downloaded."""
    if revision is not None and not (
        isinstance(revision, str) and _REVISION.fullmatch(revision) and ".." not in revision
    ):
        raise ArgumentError(f"revision must be a branch, a tag or a commit, not {revision!r}")
    if not (parts := hub_name(name)):
        path = Path(os.path.expanduser(name))
        if not (os.path.isdir(path) or os.path.isfile(path)):
            raise ModelNotFoundError(f"there is no folder or plain file {path}")
        if revision is not None:
            raise ArgumentError(f"a revision is for a model on the hub, and {path} is on this machine")
        return Location(Folder(path)) if path.is_dir() else Location(Folder(path.parent), path)

    from pentode.runtime.files.hub import Hub  # whose client a local model need not wait for

    repository, inside = parts
    try:
        hub = Hub(repository, revision)
    except ModelNotFoundError as error:
        raise ModelNotFoundError(f"there is no folder or plain file {name}. {error}") if inside else error from None
    if not inside.lower().endswith(FILE_SUFFIXES):
        return Location(hub.subfolder(inside), None, hub.commit)
    parent, filename = posixpath.split(inside)
    folder = hub.subfolder(parent)
    return Location(folder, folder.require(filename), hub.commit)


def hub_name(name: Name) -> tuple[str, str] | None:
    """The repository and the path inside it, unless the name is a path on this machine."""
    if not isinstance(name, str | os.PathLike):
        raise ArgumentTypeError(f"a checkpoint is named by a hub id or a path, not by a {type(name).__name__}")
    if name == "":
        raise ModelNotFoundError("the checkpoint's name is empty: give a hub id or a folder")
    if not isinstance(name, str) or os.path.lexists(name) or not (parts := _HUB_NAME.fullmatch(name)):
        return None
    repository, inside = parts["repository"], (parts["path"] or "").rstrip("/")
    is_mistyped_path = repository.endswith(WEIGHT_SUFFIXES) or (inside and os.path.isdir(repository))
    return None if is_mistyped_path else (repository, inside)
